"""Compacts, vacuums and checkpoints the tables, safely with any number of concurrent writers."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError, DeltaError

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger
from taxastream.core.workspace import StorageLocation, Workspace
from taxastream.errors import UserError, get_first_line
from taxastream.storage.accounting import classify_unreferenced_files, read_superseded_files
from taxastream.storage.delta_tables import (
    WRITER_PROPERTIES,
    check_path_is_supported,
    open_table,
    open_verified_table,
    translate_damage_errors,
)
from taxastream.storage.expiry import RETAINING_TABLE_NAMES, compute_expiry_cutoff, expire_images
from taxastream.storage.file_store import FileStore, StorageUnavailableError
from taxastream.storage.orphaned_embeddings import remove_orphaned_embeddings
from taxastream.storage.schemas import SCHEMAS
from taxastream.storage.table_directory import (
    SUPERSEDED_FILES_RECORD,
    DamagedTableError,
    TableDirectory,
    get_active_files,
)
from taxastream.storage.verification import check_no_rows_are_detached, verify_predictions_have_images

# Files move up one size tier at a time, once enough have accumulated, so a row is rewritten only a few times.
_TIER_SIZE_RATIO = 8
_TIER_SIZES_BYTES = (2**20, _TIER_SIZE_RATIO * 2**20, _TIER_SIZE_RATIO**2 * 2**20)
_INCREMENTAL_MIN_FILE_COUNT = 64
# Every commit lists the log, so a table that commits each second cannot keep 24 hours of entries.
_MAX_LOG_ENTRIES = 3000
_MIN_LOG_AGE_S = 2 * 3600
# A file is decoded again at this age, shortly before the files that it replaced are deleted.
_SECOND_DECODE_AGE_S = 23 * 3600
_CLOCK_TOLERANCE_S = 3600
# After this long, whatever was written before a clock step has truly reached the age for a vacuum.
_DELETION_SUSPENSION_S = 24 * 3600
_CLOCK_PROBE_FILE_NAME = ".clock"


@dataclass
class MaintenanceResult:
    """The fields are the output columns of `taxastream maintain`."""

    table: str
    files_merged: int = 0
    rows_expired: int = 0
    files_deleted: int = 0


class MaintenanceError(UserError):
    """Some tables were skipped. `results` reports on the others."""

    def __init__(self, message: str, results: list[MaintenanceResult] | None = None) -> None:
        super().__init__(message)
        self.results = results or []


class ClockGuard:
    """Suspends deletion by age while the system clock may be ahead.

    It sees a clock step only within its own lifetime. To a new process, a step looks like time passing.
    """

    def __init__(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self._clock = clock
        self._wall_clock_offset_s = clock.now().timestamp() - clock.monotonic()
        self._suspended_until = float("-inf")

    def find_clock_problem(self, tables_location: StorageLocation) -> str | None:
        """Describe why ages computed from the system clock cannot be trusted now, if they cannot."""
        monotonic_time = self._clock.monotonic()
        wall_clock_offset_s = self._clock.now().timestamp() - monotonic_time
        if wall_clock_offset_s - self._wall_clock_offset_s > _CLOCK_TOLERANCE_S:
            self._suspended_until = monotonic_time + _DELETION_SUSPENSION_S
        self._wall_clock_offset_s = wall_clock_offset_s
        if monotonic_time < self._suspended_until:
            return "the system clock stepped forward in the last 24 hours"
        # An object store or a file server dates the files by a clock of its own.
        store = FileStore(tables_location)
        store.write_bytes(_CLOCK_PROBE_FILE_NAME, b"0")
        probe_status = store.get_statuses("", [_CLOCK_PROBE_FILE_NAME])[_CLOCK_PROBE_FILE_NAME]
        lead_s = self._clock.now().timestamp() - probe_status.modified_at
        if lead_s > _CLOCK_TOLERANCE_S:
            return f"the system clock is {lead_s / 3600:,.1f} hours ahead of that of {tables_location}"
        return None


class _DecodeCheck(NamedTuple):
    path: str
    modified_at: float
    is_second_check: bool


_PROCESS_CLOCK_GUARD = ClockGuard()
_passed_checks_by_table: dict[str, set[_DecodeCheck]] = {}


def compact_tables(
    workspace: Workspace,
    max_log_entries: int = _MAX_LOG_ENTRIES,
    tier_sizes_bytes: Sequence[int] = _TIER_SIZES_BYTES,
    table_names: Iterable[str] = SCHEMAS,
) -> None:
    """Compact and trim logs only where due, which is cheap enough for every minute. Delete no data file."""

    def compact_table(directory: TableDirectory, table: DeltaTable) -> None:
        _compact_small_files(directory, table, _INCREMENTAL_MIN_FILE_COUNT, tier_sizes_bytes)
        _trim_log(directory, max_log_entries)

    _apply_to_each_table(workspace, compact_table, table_names)


def maintain_tables(
    workspace: Workspace, clock_guard: ClockGuard = _PROCESS_CLOCK_GUARD
) -> list[MaintenanceResult]:
    """Vacuum, expire images if the settings ask for it, compact, checkpoint and trim each table's log.

    Raises:
        MaintenanceError: After all other tables are done, if one is damaged. Nothing in it was deleted.
    """
    if not FileStore(workspace.tables).list_directories(""):
        return []
    clock_problem = clock_guard.find_clock_problem(workspace.tables)
    if clock_problem:
        logger.warning(f"No file is vacuumed and no image expires, since {clock_problem}.")

    def maintain_table(directory: TableDirectory, table: DeltaTable) -> MaintenanceResult:
        return _maintain_table(workspace, directory, table, is_deletion_allowed=clock_problem is None)

    return _apply_to_each_table(workspace, maintain_table)


def _apply_to_each_table(
    workspace: Workspace,
    operation: Callable[[TableDirectory, DeltaTable], MaintenanceResult | None],
    table_names: Iterable[str] = SCHEMAS,
) -> list[MaintenanceResult]:
    """Run `operation` on each existing table. Then raise `MaintenanceError` if it failed on any."""
    check_path_is_supported(workspace.tables)
    results = []
    failure_messages = []
    for table_name in table_names:
        try:
            with translate_damage_errors(workspace.tables, [table_name]):
                table = open_table(workspace.tables, table_name)
                if table is None:
                    continue
                result = operation(TableDirectory(workspace.tables, table_name), table)
            if result is not None:
                results.append(result)
        except StorageUnavailableError:
            raise
        except UserError as error:
            failure_messages.append(f"Skipped {table_name}. {error}")
        except (DeltaError, OSError, pa.ArrowException) as error:
            failure_messages.append(f"Skipped {table_name}: {get_first_line(error)} Run `taxastream verify`.")
    if failure_messages:
        raise MaintenanceError("\n".join(failure_messages), results)
    return results


def _maintain_table(
    workspace: Workspace, directory: TableDirectory, table: DeltaTable, *, is_deletion_allowed: bool
) -> MaintenanceResult:
    result = MaintenanceResult(directory.table_name)
    unreferenced_files = classify_unreferenced_files(workspace, directory, table)
    check_no_rows_are_detached(directory, table, unreferenced_files)
    if is_deletion_allowed:
        result.files_deleted = _vacuum_table(workspace, directory, table, unreferenced_files.disposable_paths)
        expiry_cutoff = compute_expiry_cutoff(workspace)
        if directory.table_name == "images" and expiry_cutoff:
            result.rows_expired = expire_images(workspace, table, expiry_cutoff)
        if directory.table_name == "embeddings":
            result.rows_expired = remove_orphaned_embeddings(workspace)
            table.update_incremental()
    result.files_merged = _compact_small_files(directory, table, 2, _TIER_SIZES_BYTES)
    table.update_incremental()
    _record_superseded_files(directory, table)
    table.create_checkpoint()
    if is_deletion_allowed:
        table.cleanup_metadata()
        _trim_log(directory, _MAX_LOG_ENTRIES)
    return result


def _vacuum_table(
    workspace: Workspace, directory: TableDirectory, table: DeltaTable, disposable_paths: set[str]
) -> int:
    """Delete those of `disposable_paths` that are past Delta's retention, and return how many."""
    old_paths = set(table.vacuum(dry_run=True, full=True))
    if not old_paths:
        return 0
    # These checks read every file, so they run only when one of the old files could be needed again.
    open_verified_table(workspace.tables, directory.table_name)
    if directory.table_name == "images":
        _check_no_image_is_missing(workspace, directory)
    due_paths = old_paths & disposable_paths
    if due_paths:
        _check_replacement_files_decode(directory, table, due_paths)
    for path in due_paths:
        directory.delete_data_file(path)
    return len(due_paths)


def _check_no_image_is_missing(workspace: Workspace, images_directory: TableDirectory) -> None:
    """Raise `DamagedTableError` if a prediction lacks an image, which an old file may still hold."""
    damaged_table_names = []
    for table_name in ("predictions", *RETAINING_TABLE_NAMES):
        try:
            open_table(workspace.tables, table_name)
        except DamagedTableError:
            damaged_table_names.append(table_name)
    if "predictions" in damaged_table_names:
        return
    finding = verify_predictions_have_images(workspace, damaged_table_names)
    if finding and finding.is_failure:
        raise DamagedTableError(images_directory.location, finding.detail)


def _check_replacement_files_decode(
    directory: TableDirectory, table: DeltaTable, due_paths: set[str]
) -> None:
    """Decode the active files that may have replaced `due_paths`, at most twice each per process."""
    statuses = directory.list_data_files()
    oldest_due_time = min((statuses[path].modified_at for path in due_paths & statuses.keys()), default=0)
    second_check_before = time.time() - _SECOND_DECODE_AGE_S
    required_checks = set()
    for path in get_active_files(table).keys() & statuses.keys():
        modified_at = statuses[path].modified_at
        if modified_at >= oldest_due_time:
            required_checks.add(_DecodeCheck(path, modified_at, modified_at < second_check_before))
    new_checks = required_checks - _passed_checks_by_table.get(directory.location, set())
    problems = directory.find_unreadable_files([check.path for check in new_checks], should_decode=True)
    directory.raise_for_file_problems(problems)
    _passed_checks_by_table[directory.location] = required_checks


def _compact_small_files(
    directory: TableDirectory, table: DeltaTable, min_file_count: int, tier_sizes_bytes: Sequence[int]
) -> int:
    """Merge into each tier once smaller files fill it or number `min_file_count`. Return the files merged."""
    merged_count = 0
    for tier_size in tier_sizes_bytes:
        file_sizes = pa.table(table.get_add_actions())["size_bytes"].to_numpy()
        small_file_sizes = file_sizes[file_sizes <= tier_size // _TIER_SIZE_RATIO]
        is_tier_filled = small_file_sizes.sum() >= tier_size
        # The last tier rewrites its unfilled file, so it always waits for a whole file's worth.
        has_many_files = len(small_file_sizes) >= min_file_count and tier_size != tier_sizes_bytes[-1]
        if not (is_tier_filled or has_many_files):
            continue
        # The commit fails when another process has just merged the same files.
        with suppress(CommitFailedError):
            metrics = table.optimize.compact(
                target_size=tier_size, max_concurrent_tasks=1, writer_properties=WRITER_PROPERTIES
            )
            merged_count += metrics["numFilesRemoved"]
        table.update_incremental()
        directory.record_commit(table.version())
    return merged_count


def _record_superseded_files(directory: TableDirectory, table: DeltaTable) -> None:
    """Save the tombstones of files that still exist, before a checkpoint can drop them."""
    superseded_files = read_superseded_files(directory, table)
    existing_paths = superseded_files.keys() & directory.list_data_files().keys()
    record = {path: superseded_files[path] for path in existing_paths}
    if record != directory.read_record(SUPERSEDED_FILES_RECORD):
        directory.write_record(SUPERSEDED_FILES_RECORD, record)


def _trim_log(directory: TableDirectory, max_entries: int) -> None:
    """Delete what precedes the last checkpoint that is both `max_entries` commits and two hours old."""
    listing = directory.list_log()
    last_expendable_version = (listing.last_version or 0) - max_entries
    checkpoint_versions = {
        part_names[0]: version
        for version, part_names in listing.checkpoints.items()
        if version <= last_expendable_version
    }
    statuses = directory.store.get_statuses(directory.log_path, checkpoint_versions.keys())
    old_before = time.time() - _MIN_LOG_AGE_S
    old_versions = [
        checkpoint_versions[file_name]
        for file_name, status in statuses.items()
        if status.modified_at < old_before
    ]
    first_retained_version = max(old_versions, default=0)
    for file_name in listing.get_file_names(0, first_retained_version - 1):
        directory.delete_log_file(file_name)
