"""Groups files into bundles, the units that are read together, and reads each with its format's reader."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from taxastream.core.logging import logger
from taxastream.domain.records import UNKNOWN_DEPLOYMENT, DetectionUpdate, ReadFailure, Record, SampleRecord
from taxastream.errors import UserError
from taxastream.sources import registry
from taxastream.sources.archives import (
    DEFAULT_ARCHIVE_LIMITS,
    MAX_NESTING_DEPTH,
    ArchiveExtractor,
    ArchiveLimits,
    is_archive,
)
from taxastream.sources.detections import FrameDetections, FrameMatcher
from taxastream.sources.files import (
    IMAGE_SUFFIXES,
    OTHER_IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    find_files,
    format_source,
    read_image_file,
    resolve_parent,
)
from taxastream.sources.readers.base import BundleReader

_JPEG_SUFFIXES = (".jpg", ".JPG", ".jpeg", ".JPEG")
_MAX_REPORTED_ERRORS = 5
_MAX_REPORTED_SUFFIXES = 8


@dataclass(slots=True)
class Bundle:
    """A single image or clip, a zip, a detector file, or the files of one instrument run."""

    path: Path
    files: list[Path]
    """The scanned files that it depends on. If one changes, the bundle must be read again."""
    reader: BundleReader | None = None
    unmatched_detections: dict[str, FrameDetections] | None = None
    """Only for a detector file: its frames that are not among the scanned files, by path."""

    @property
    def is_detector_file(self) -> bool:
        return self.unmatched_detections is not None

    @property
    def is_image(self) -> bool:
        is_container = self.reader or self.is_detector_file or is_archive(self.path)
        return not (is_container or self.path.suffix.lower() in VIDEO_SUFFIXES)

    @property
    def is_deployment_required(self) -> bool:
        """Whether it is certain, before reading it, that its records need the user to name a deployment."""
        if self.reader and self.reader.has_deployment_names:
            return False
        yields_no_records = self.is_detector_file and not self.unmatched_detections
        return not (yields_no_records or is_archive(self.path))


@dataclass
class ScanResult:
    bundles: list[Bundle]
    skipped_suffix_counts: Counter[str]
    """The files that are no inputs, counted by lower-case suffix."""
    detections_by_source: dict[str, FrameDetections]


@dataclass(frozen=True)
class _EnclosingArchives:
    extractor: ArchiveExtractor
    depth: int


class _ParseCache:
    """Keeps each parse result until its file changes, or until a whole scan has not used it."""

    def __init__(self) -> None:
        self._current_results: dict[tuple[Any, ...], Any] = {}
        self._previous_results: dict[tuple[Any, ...], Any] = {}

    def start_scan(self) -> None:
        self._previous_results = self._current_results
        self._current_results = {}

    def get_or_parse[Result](
        self, parse: Callable[[Path], Result], file: Path, *dependencies: Path
    ) -> Result:
        statuses = [path.stat() for path in (file, *dependencies) if path.exists()]
        key = (parse, file, *((status.st_size, status.st_mtime_ns) for status in statuses))
        if key not in self._current_results:
            is_cached = key in self._previous_results
            self._current_results[key] = self._previous_results[key] if is_cached else parse(file)
        return self._current_results[key]


class InputScanner:
    """Scans paths into bundles, and reads bundles into records.

    A watched directory is scanned on every poll, so tables and detector files are parsed again only after
    they change.
    """

    def __init__(
        self, detection_threshold: float | None = None, archive_limits: ArchiveLimits = DEFAULT_ARCHIVE_LIMITS
    ) -> None:
        self._detection_threshold = detection_threshold
        self._archive_limits = archive_limits
        self._parse_cache = _ParseCache()
        self.read_errors: list[str] = []
        """The error message of each bundle that could not be read."""

    def scan_paths(self, paths: Sequence[Path], *, is_empty_allowed: bool = False) -> ScanResult:
        """Scan files and directories, and warn of skipped files. A file in `paths` is never skipped."""
        scan_result = self.group_files(find_files(paths), explicit_files=set(map(resolve_parent, paths)))
        if scan_result.skipped_suffix_counts:
            warn_about_skipped_files(scan_result.skipped_suffix_counts)
        if not (scan_result.bundles or is_empty_allowed):
            raise UserError(f"There are no images in {', '.join(map(str, paths))}. Check the path.")
        return scan_result

    def group_files(self, files: Sequence[Path], explicit_files: Collection[Path] = ()) -> ScanResult:
        """Return the instrument bundles first, then the single files, then the detector files."""
        self._parse_cache.start_scan()
        scanned_files = set(files)

        # 1. Each reader recognizes its own files, and then claims those that its tables refer to.
        bundles, loose_files = _group_by_reader(files)
        for bundle in bundles:
            member_files = self._find_member_files(bundle, scanned_files, loose_files)
            bundle.files = sorted({*bundle.files, *member_files}, key=str)
        detector_files = [file for file in loose_files if registry.is_detector_file(file)]
        claimed_files = {file for bundle in bundles for file in bundle.files}
        claimed_files.update(detector_files)
        bundle_paths = [bundle.path for bundle in bundles]
        for reader in registry.BUNDLE_READERS:
            claimed_files.update(reader.find_exported_images(bundle_paths, loose_files))

        # 2. Every other input is a bundle of its own.
        skipped_suffix_counts: Counter[str] = Counter()
        for file in loose_files:
            if file in claimed_files:
                continue
            if _is_input_file(file, scanned_files) or file in explicit_files:
                bundles.append(Bundle(file, [file]))
            else:
                skipped_suffix_counts[file.suffix.lower()] += 1

        # 3. A detector file adds boxes to scanned frames. It adds no frames, which could be another camera's.
        scan_result = ScanResult(bundles, skipped_suffix_counts, {})
        return self._match_detector_files(scan_result, detector_files) if detector_files else scan_result

    def read_records(self, scan_result: ScanResult, deployment: str | None) -> Iterator[Record]:
        """Read all bundles. If `deployment` is None, raise UserError unless every record names its own."""
        if deployment is None:
            for bundle in scan_result.bundles:
                if bundle.is_deployment_required:
                    raise _build_missing_deployment_error(bundle.path)
        for bundle in scan_result.bundles:
            for record in self.read_bundle(bundle, scan_result, deployment or UNKNOWN_DEPLOYMENT):
                if deployment is None and record.deployment == UNKNOWN_DEPLOYMENT:
                    self.raise_read_errors()
                    raise _build_missing_deployment_error(record.source)
                yield record

    def read_bundle(
        self,
        bundle: Bundle,
        scan_result: ScanResult,
        deployment: str,
        enclosing_archives: _EnclosingArchives | None = None,
    ) -> Iterator[Record]:
        """Yield a bundle's records. If it is unreadable, end with a `ReadFailure` instead of raising."""
        try:
            if bundle.is_detector_file:
                yield from self._read_detection_updates(bundle, deployment)
            elif is_archive(bundle.path):
                yield from self._read_archive(bundle.path, deployment, enclosing_archives)
            else:
                yield from _read_images_and_samples(bundle, scan_result, deployment)
        except (UserError, OSError) as error:
            self.read_errors.append(str(error))
            yield ReadFailure(deployment, format_source(bundle.path), reason=str(error))

    def raise_read_errors(self) -> None:
        """Raise one UserError that quotes the first `read_errors`, if there are any."""
        if not self.read_errors:
            return
        lines = self.read_errors[:_MAX_REPORTED_ERRORS]
        if len(self.read_errors) > _MAX_REPORTED_ERRORS:
            lines.append(f"and {len(self.read_errors) - _MAX_REPORTED_ERRORS:,} more.")
        raise UserError("\n".join(lines))

    def _find_member_files(
        self, bundle: Bundle, scanned_files: set[Path], loose_files: list[Path]
    ) -> set[Path]:
        assert bundle.reader
        directory = bundle.path.parent
        try:
            member_files = self._parse_cache.get_or_parse(
                bundle.reader.list_member_files, bundle.path, directory
            )
        except UserError, OSError:
            # Claim all nearby images. Without their table, they would be stored with no time and no sample.
            return {
                file
                for file in loose_files
                if file.is_relative_to(directory) and file.suffix.lower() in IMAGE_SUFFIXES
            }
        return member_files & scanned_files

    def _match_detector_files(self, scan_result: ScanResult, detector_files: list[Path]) -> ScanResult:
        """Return `scan_result` with its frames' detections, and with a bundle for each detector file."""
        bundles = [replace(bundle, files=list(bundle.files)) for bundle in scan_result.bundles]
        matcher = FrameMatcher((file, bundle) for bundle in bundles for file in bundle.files)
        detections_by_source = {}
        for detector_file in detector_files:
            try:
                detections_by_path = self._parse_cache.get_or_parse(self._parse_detector_file, detector_file)
            except UserError, OSError:
                # `read_bundle` reports the error.
                detections_by_path = {}
            matches = matcher.match_paths(detections_by_path, detector_file.parent)
            unmatched_detections = {}
            for frame_path, detections in detections_by_path.items():
                if frame_path not in matches:
                    unmatched_detections[frame_path] = detections
                    continue
                frame_file, frame_bundle = matches[frame_path]
                detections_by_source[format_source(frame_file)] = detections
                if frame_bundle.files[-1] != detector_file:
                    frame_bundle.files.append(detector_file)
            bundles.append(Bundle(detector_file, [detector_file], unmatched_detections=unmatched_detections))
        return replace(scan_result, bundles=bundles, detections_by_source=detections_by_source)

    def _parse_detector_file(self, file: Path) -> dict[str, FrameDetections]:
        return registry.read_detections(file, self._detection_threshold)

    def _read_detection_updates(self, bundle: Bundle, deployment: str) -> Iterator[Record]:
        # This raises the parse error that the scan suppressed, if there was one.
        self._parse_cache.get_or_parse(self._parse_detector_file, bundle.path)
        for frame_path, detections in (bundle.unmatched_detections or {}).items():
            yield detections.attach_to_record(DetectionUpdate(deployment, frame_path))

    def _read_archive(
        self, archive_path: Path, deployment: str, enclosing_archives: _EnclosingArchives | None
    ) -> Iterator[Record]:
        """Yield the records in a zip, with the zip's path in place of the temporary directory's."""
        if enclosing_archives is None:
            enclosing_archives = _EnclosingArchives(ArchiveExtractor(archive_path, self._archive_limits), 0)
        if enclosing_archives.depth >= MAX_NESTING_DEPTH:
            raise UserError(
                f"{archive_path} is nested deeper than the limit of a zip in a zip. Extract the outer one."
            )
        inner_archives = replace(enclosing_archives, depth=enclosing_archives.depth + 1)
        with enclosing_archives.extractor.extract_temporarily(archive_path) as directory:
            temporary_prefix = f"{directory}/"
            archive_prefix = f"{format_source(archive_path)}/"
            inner_scanner = InputScanner(self._detection_threshold)
            scan_result = inner_scanner.scan_paths([directory], is_empty_allowed=True)
            for bundle in scan_result.bundles:
                for record in inner_scanner.read_bundle(bundle, scan_result, deployment, inner_archives):
                    yield _replace_path_prefix(record, temporary_prefix, archive_prefix)
            for message in inner_scanner.read_errors:
                self.read_errors.append(message.replace(temporary_prefix, archive_prefix))


def warn_about_skipped_files(suffix_counts: Counter[str]) -> None:
    summary = ", ".join(
        f"{count:,} {suffix or 'with no suffix'}"
        for suffix, count in suffix_counts.most_common(_MAX_REPORTED_SUFFIXES)
    )
    logger.warning(
        f"Skipped files that are neither JPEG, PNG, TIFF or BMP images nor instrument files: {summary}."
    )


def _group_by_reader(files: Iterable[Path]) -> tuple[list[Bundle], list[Path]]:
    """Return the bundles of the files that a reader recognizes, and all other files."""
    bundles_by_path: dict[Path, Bundle] = {}
    loose_files = []
    for file in files:
        for reader in registry.BUNDLE_READERS:
            if bundle_path := reader.find_bundle_path(file):
                bundles_by_path.setdefault(bundle_path, Bundle(bundle_path, [], reader)).files.append(file)
                break
        else:
            loose_files.append(file)
    return list(bundles_by_path.values()), loose_files


def _is_input_file(file: Path, scanned_files: set[Path]) -> bool:
    """Clips and undecodable image formats are inputs too, so that a reject accounts for each."""
    suffix = file.suffix.lower()
    if suffix in OTHER_IMAGE_SUFFIXES:
        # A camera that saves raw files writes a JPEG of the same exposure beside each.
        return scanned_files.isdisjoint(map(file.with_suffix, _JPEG_SUFFIXES))
    return suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES or is_archive(file)


def _read_images_and_samples(bundle: Bundle, scan_result: ScanResult, deployment: str) -> Iterator[Record]:
    records: Iterable[Record]
    if bundle.reader:
        records = bundle.reader.read_records(bundle.path, deployment)
    else:
        records = [read_image_file(bundle.path, deployment)]
    for record in records:
        if not isinstance(record, SampleRecord) and record.source in scan_result.detections_by_source:
            yield scan_result.detections_by_source[record.source].attach_to_record(record)
        else:
            yield record


def _replace_path_prefix(record: Record, old_prefix: str, new_prefix: str) -> Record:
    source = (record.source or "").replace(old_prefix, new_prefix)
    if isinstance(record, ReadFailure):
        return replace(record, source=source, reason=record.reason.replace(old_prefix, new_prefix))
    return replace(record, source=source)


def _build_missing_deployment_error(source: Path | str | None) -> UserError:
    return UserError(f"{source} does not name its deployment. Pass --deployment NAME.")
