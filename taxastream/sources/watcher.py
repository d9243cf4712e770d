"""A source that follows directories while an instrument writes to them.

It polls, because network shares, to which instruments often write, send no change events.
"""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from taxastream.core.clock import SYSTEM_CLOCK, Clock, IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.settings import Settings
from taxastream.domain.records import UNFINISHED_FLAGS, DetectionUpdate, ReadFailure, Record, SampleRecord
from taxastream.errors import BadImageError
from taxastream.media.containers import has_end_marker
from taxastream.media.decoding import decode_image
from taxastream.sources.base import Source, SourceBatch, split_into_batches
from taxastream.sources.files import FileListing
from taxastream.sources.journal import BundleState, WatchJournal
from taxastream.sources.scanner import Bundle, InputScanner, ScanResult, warn_about_skipped_files

STALL_TIMEOUT_FACTOR = 12
"""An unfinished bundle is deferred until it has been unchanged for this many times `watch_settle_s`."""
_IDLE_BATCH_INTERVAL_S = 5
_SKIPPED_WARNING_INTERVAL_S = 600
# A huge directory is polled less often, to leave the processor to the models.
_MIN_PAUSE_TO_SCAN_RATIO = 10
_UNWRITTEN_BLOCK = bytes(4096)


@dataclass(frozen=True)
class _Snapshot:
    scan_result: ScanResult
    states: dict[Path, BundleState]
    """By bundle path."""
    listing_failures: list[ReadFailure]
    """One for each directory that cannot be listed, unless an earlier snapshot reported it."""


class _DirectoryPoller:
    def __init__(self, paths: Sequence[Path], scanner: InputScanner, deployment: str, clock: Clock) -> None:
        self._paths = paths
        self._scanner = scanner
        self._deployment = deployment
        self._warning_timer = IntervalTimer(_SKIPPED_WARNING_INTERVAL_S, clock)
        self._reported_skipped_count = 0
        self._reported_errors: set[str] = set()

    def take_snapshot(self) -> _Snapshot:
        listing = FileListing(path for path in self._paths if path.exists())
        scan_result = self._scanner.group_files(listing.files)
        skipped_count = scan_result.skipped_suffix_counts.total()
        if skipped_count > self._reported_skipped_count and self._warning_timer.is_due():
            warn_about_skipped_files(scan_result.skipped_suffix_counts)
            self._reported_skipped_count = skipped_count
        states = {}
        for bundle in scan_result.bundles:
            with suppress(OSError):
                states[bundle.path] = _read_bundle_state(bundle)
        return _Snapshot(scan_result, states, self._report_new_listing_errors(listing.directory_errors))

    def _report_new_listing_errors(self, directory_errors: list[str]) -> list[ReadFailure]:
        failures = []
        for directory_error in directory_errors:
            if directory_error not in self._reported_errors:
                self._reported_errors.add(directory_error)
                reason = f"A watched directory cannot be listed: {directory_error}"
                logger.warning(reason)
                failures.append(ReadFailure(self._deployment, directory_error, reason=reason))
        return failures


@dataclass
class _Deferral:
    state: BundleState
    started_at_s: float
    is_failure_reported: bool = False


class StableFileReader:
    """Reads bundles that have stopped changing, and defers those whose content looks unfinished."""

    def __init__(self, scanner: InputScanner, deployment: str, stall_timeout_s: float, clock: Clock) -> None:
        self._scanner = scanner
        self._deployment = deployment
        self._stall_timeout_s = stall_timeout_s
        self._clock = clock
        self._deferrals: dict[Path, _Deferral] = {}
        self._completed_states: dict[Path, BundleState] = {}

    def read_stable_bundles(
        self, scan_result: ScanResult, stable_states: Mapping[Path, BundleState]
    ) -> Iterator[Record]:
        """Yield the records of the bundles whose paths are in `stable_states`."""
        self._scanner.read_errors.clear()
        self._deferrals = {
            path: deferral
            for path, deferral in self._deferrals.items()
            if stable_states.get(path) == deferral.state
        }
        for bundle in scan_result.bundles:
            state = stable_states.get(bundle.path)
            if state is None:
                continue
            is_complete = yield from self._read_or_defer_bundle(bundle, scan_result, state)
            if is_complete:
                self._completed_states[bundle.path] = state

    def pop_completed_states(self) -> dict[Path, BundleState]:
        """Return the bundles that were completed since the last call.

        A bundle is complete only after its last record was consumed, so it is never journaled ahead of the
        batch that holds this record.
        """
        completed_states = self._completed_states
        self._completed_states = {}
        return completed_states

    def _read_or_defer_bundle(
        self, bundle: Bundle, scan_result: ScanResult, state: BundleState
    ) -> Generator[Record, None, bool]:
        """Yield the bundle's records, and return whether it needs no further attempt."""
        deferral = self._deferrals.get(bundle.path)
        if deferral and self._clock.monotonic() - deferral.started_at_s < self._stall_timeout_s:
            return False
        has_failed = False
        for record in self._scanner.read_bundle(bundle, scan_result, self._deployment):
            if not deferral and _is_possibly_unfinished(record, bundle):
                self._deferrals[bundle.path] = _Deferral(state, self._clock.monotonic())
                return False
            if isinstance(record, ReadFailure):
                has_failed = True
                if deferral and deferral.is_failure_reported:
                    continue
            yield record
        if not (has_failed and deferral):
            return True

        # A failure is reported once. An image is then retried on every poll, and another bundle once more.
        if not bundle.is_image:
            if deferral.is_failure_reported:
                return True
            deferral.started_at_s = self._clock.monotonic()
        deferral.is_failure_reported = True
        return False


class DirectoryWatcher(Source):
    """Yields each new or changed bundle below `paths`, once two consecutive polls have found it unchanged.

    A batch's offset is its number in `journal`. Reading resumes after `confirmed_batch`, which by default is
    the last batch that was confirmed in the journal.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        deployment: str,
        settings: Settings,
        journal: WatchJournal,
        stop_event: threading.Event,
        *,
        confirmed_batch: int | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self._settle_s = settings.watch_settle_s
        self._batch_size = settings.serving.batch_images
        self._journal = journal
        self._stop_event = stop_event
        self._confirmed_batch = confirmed_batch
        self._clock = clock
        scanner = InputScanner(settings.detection_threshold)
        self._poller = _DirectoryPoller(paths, scanner, deployment, clock)
        self._reader = StableFileReader(scanner, deployment, STALL_TIMEOUT_FACTOR * self._settle_s, clock)
        self._delivered_states: dict[Path, BundleState] = {}

    def read_batches(self) -> Generator[SourceBatch]:
        self._delivered_states = self._journal.roll_back_unconfirmed(self._confirmed_batch)
        previous_states: dict[Path, BundleState] = {}
        while not self._stop_event.is_set():
            scan_started_at_s = self._clock.monotonic()
            snapshot = self._poller.take_snapshot()
            scan_duration_s = self._clock.monotonic() - scan_started_at_s
            pause_s = max(self._settle_s, _MIN_PAUSE_TO_SCAN_RATIO * scan_duration_s)
            next_poll_at_s = self._clock.monotonic() + pause_s

            self._remove_deleted_bundles(snapshot.states)
            stable_states = {
                path: state
                for path, state in snapshot.states.items()
                if state == previous_states.get(path) and state != self._delivered_states.get(path)
            }
            records = self._reader.read_stable_bundles(snapshot.scan_result, stable_states)
            for batch in split_into_batches(chain(snapshot.listing_failures, records), self._batch_size):
                yield replace(batch, next_offsets=self._journal_completed_bundles())
                if self._stop_event.is_set():
                    return
            previous_states = snapshot.states
            yield from self._yield_idle_batches_until(next_poll_at_s)

    def _remove_deleted_bundles(self, current_states: Mapping[Path, BundleState]) -> None:
        # A disconnected share looks empty, and must not be read again when it returns.
        if not current_states:
            return
        deleted_paths = self._delivered_states.keys() - current_states.keys()
        if deleted_paths:
            self._journal.remove_entries(deleted_paths)
            for path in deleted_paths:
                del self._delivered_states[path]

    def _journal_completed_bundles(self) -> dict[str, int]:
        """Record the newly completed bundles, and return the offsets of the batch that completes them."""
        completed_states = self._reader.pop_completed_states()
        if not completed_states:
            return {}
        self._delivered_states |= completed_states
        return {self._journal.offset_key: self._journal.append_batch(completed_states)}

    def _yield_idle_batches_until(self, deadline_s: float) -> Iterator[SourceBatch]:
        while True:
            timeout_s = min(_IDLE_BATCH_INTERVAL_S, deadline_s - self._clock.monotonic())
            if self._stop_event.wait(timeout_s) or self._clock.monotonic() >= deadline_s:
                return
            yield SourceBatch([])


def _read_bundle_state(bundle: Bundle) -> BundleState:
    statuses = [file.stat() for file in bundle.files]
    # A sum and not a maximum, because a copied file may keep an old modification time.
    modified_ns_sum = sum(status.st_mtime_ns for status in statuses) % 2**63
    return BundleState(sum(status.st_size for status in statuses), modified_ns_sum)


def _is_possibly_unfinished(record: Record, bundle: Bundle) -> bool:
    """Return whether `record` could come from a file that is still being written."""
    if isinstance(record, SampleRecord):
        return record.flag in UNFINISHED_FLAGS
    if isinstance(record, ReadFailure):
        return True
    if isinstance(record, DetectionUpdate):
        return False
    is_terminated = has_end_marker(record.data)
    if is_terminated is not None:
        return not is_terminated
    try:
        decode_image(record.data)
    except BadImageError:
        return True
    # A preallocated TIFF or BMP decodes even before its pixels are written.
    return bundle.is_image and record.data.endswith(_UNWRITTEN_BLOCK)
