"""Opens, checks, creates and migrates the Delta tables, in a local directory or on S3."""

import re
from collections.abc import Generator, Iterable
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from deltalake import ColumnProperties, CommitProperties, DeltaTable, Schema, WriterProperties
from deltalake.exceptions import CommitFailedError, DeltaError
from filelock import FileLock

from taxastream.core.workspace import StorageLocation
from taxastream.errors import UserError, check_format_version, get_first_line
from taxastream.storage.schemas import FORMAT_PROPERTY, SCHEMAS, TABLE_FORMAT, get_key_column
from taxastream.storage.table_directory import (
    LOG_DIRECTORY,
    DamagedTableError,
    TableDirectory,
    get_active_files,
    has_any_data_files,
)

WRITER_PROPERTIES = WriterProperties(
    compression="SNAPPY",
    column_properties=dict.fromkeys(
        ("bytes", "vector", "projection"),
        ColumnProperties(dictionary_enabled=False, statistics_enabled="NONE"),
    ),
)
LOG_RETENTION_PROPERTY = "delta.logRetentionDuration"
FILE_RETENTION_PROPERTY = "delta.deletedFileRetentionDuration"
# Absent from tables that release 0.1.0 created, which it also did over the files of a table with no log.
_CREATED_FORMAT_PROPERTY = "taxastream.createdFormat"
# A query or a backup may take this long, and an open snapshot reads its log entries again.
_RETENTION = "interval 24 hours"
_FORMAT_1_LOG_RETENTION = "interval 2 hours"
_OPEN_ATTEMPT_COUNT = 3
# Up to about this version, one S3 request lists all the data files that a table has ever had.
_MAX_SINGLE_PAGE_VERSION = 1000
# deltalake resolves symbolic links, puts the path in a host name, and panics on these characters.
_UNSUPPORTED_PATH_CHARACTER = re.compile(r"[\[\]|\x00-\x1f\x7f\ud800-\udfff]")


class TableVersion(NamedTuple):
    """Identifies a table's contents, even if the table is deleted and created again."""

    table_id: str
    version: int


def open_table(location: StorageLocation, table_name: str) -> DeltaTable | None:
    """Return the table's current snapshot, or None if it was never created.

    Raises:
        DamagedTableError: The log has lost entries, or a data file is missing or truncated.
    """
    directory = TableDirectory(location, table_name)
    # A listing is not atomic, so a concurrent commit or cleanup can look like damage once.
    for _ in range(_OPEN_ATTEMPT_COUNT - 1):
        with suppress(DamagedTableError):
            return _load_checked_snapshot(directory)
    return _load_checked_snapshot(directory)


def open_existing_table(location: StorageLocation, table_name: str) -> DeltaTable:
    """Like `open_table`, but raise `UserError` if there is no table."""
    table = open_table(location, table_name)
    if table is None:
        raise UserError(
            f"The table {location}/{table_name} is gone. Check that its storage is mounted and reachable."
        )
    return table


def open_verified_table(
    location: StorageLocation, table_name: str, *, should_decode: bool = False
) -> DeltaTable | None:
    """Like `open_table`, and also parse the footer, or with `should_decode` all, of each data file."""
    table = open_table(location, table_name)
    if table is None:
        return None
    directory = TableDirectory(location, table_name)
    active_files = get_active_files(table)
    problems = directory.find_incomplete_files(active_files)
    if not problems:
        problems = directory.find_unreadable_files(active_files, should_decode=should_decode)
    if problems:
        # A file that was compacted away and vacuumed meanwhile is no damage.
        table.update_incremental()
        damaged_paths = problems.keys() & get_active_files(table).keys()
        directory.raise_for_file_problems({path: problems[path] for path in damaged_paths})
    return table


def load_snapshot(directory: TableDirectory) -> tuple[DeltaTable, dict[str, int]]:
    """Return the table and the sizes of its active files, with no integrity check beyond Delta's own."""
    try:
        table = DeltaTable(_get_table_uri(directory))
        check_table_format(table, directory)
        return table, get_active_files(table)
    except (DeltaError, OSError) as error:
        # Reading the same files tells a denied or failed request, which raises here, from damage.
        listing = directory.list_log()
        for file_name in listing.get_file_names(listing.last_checkpoint_version, listing.last_version or 0):
            directory.read_log_file(file_name)
        problem = f"its log does not load: {get_first_line(error)}"
        raise DamagedTableError(directory.location, problem) from error


@contextmanager
def translate_damage_errors(location: StorageLocation, table_names: Iterable[str]) -> Generator[None]:
    """Replace the error of a failed read or write by `DamagedTableError`, if a named table is damaged."""
    try:
        yield
    except CommitFailedError:
        raise
    except DeltaError, OSError, pa.ArrowException:
        for table_name in table_names:
            open_verified_table(location, table_name)
        raise


def table_exists(location: StorageLocation, table_name: str) -> bool:
    return open_table(location, table_name) is not None


def read_table_version(location: StorageLocation, table_name: str) -> TableVersion | None:
    table = open_table(location, table_name)
    return None if table is None else TableVersion(get_table_id(table), table.version())


def read_change_token(location: StorageLocation, table_name: str) -> str:
    """Return a string that changes with each commit. It is empty if there is no table."""
    if isinstance(location, Path):
        # Listing the log costs a fraction of opening the table.
        entry_paths = (location / table_name / LOG_DIRECTORY).glob("*.json")
        return max((path.name for path in entry_paths), default="")
    table = open_table(location, table_name)
    return "" if table is None else str(table.version())


def get_table_id(table: DeltaTable) -> str:
    return str(table.metadata().id)


def count_rows(table: DeltaTable) -> int:
    """Sum the row counts in the log of the loaded version, without reading a data file."""
    row_counts = pa.table(table.get_add_actions())["num_records"].to_pylist()
    return sum(row_count or 0 for row_count in row_counts)


def is_created_in_format_1(table: DeltaTable) -> bool:
    """Return whether release 0.1.0 created the table, even if it has been migrated since."""
    return _CREATED_FORMAT_PROPERTY not in table.metadata().configuration


def check_table_format(table: DeltaTable, directory: TableDirectory) -> None:
    """Raise `UserError` if a newer release has written the table."""
    check_format_version(directory.location, _get_format_version(table), TABLE_FORMAT)


def check_path_is_supported(location: StorageLocation) -> None:
    """Raise `UserError` if a local path has a character with which deltalake cannot write."""
    if not isinstance(location, Path):
        return
    resolved_path = str(location.resolve())
    match = _UNSUPPORTED_PATH_CHARACTER.search(resolved_path)
    if match:
        raise UserError(
            f"Delta tables cannot be written in {resolved_path!r}, since the path contains "
            f"{match[0]!r}. Rename that directory, or move the workspace to a path without [, ] and |."
        )


def open_or_create_table(location: StorageLocation, table_name: str) -> DeltaTable:
    """Return the table, created or migrated if necessary. A damaged table is never created again."""
    check_path_is_supported(location)
    directory = TableDirectory(location, table_name)
    with ExitStack() as stack:
        if isinstance(location, Path):
            location.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(location / ".lock"))
        table = open_table(location, table_name)
        if table is None:
            _delete_stale_version_files(directory)
            create_empty_table(directory)
            directory.record_commit(0)
            table = open_existing_table(location, table_name)
        else:
            _migrate_table(table, table_name)
        if table_name == "predictions":
            directory.write_table_id(get_table_id(table))
        return table


def create_empty_table(directory: TableDirectory) -> None:
    """Write version 0 of the table's log, unless another writer has."""
    schema = SCHEMAS[directory.table_name]
    # Statistics on other columns would put image bytes and paths in the log.
    time_columns = [name for name in ("captured_at", "stored_at") if name in schema.names]
    statistics_columns = [get_key_column(directory.table_name), *time_columns]
    configuration = {
        FORMAT_PROPERTY: str(TABLE_FORMAT),
        _CREATED_FORMAT_PROPERTY: str(TABLE_FORMAT),
        "delta.dataSkippingStatsColumns": ",".join(statistics_columns),
        LOG_RETENTION_PROPERTY: _RETENTION,
        FILE_RETENTION_PROPERTY: _RETENTION,
    }
    if isinstance(directory.tables_location, Path):
        (directory.tables_location / directory.table_name).mkdir(parents=True, exist_ok=True)
    with suppress(CommitFailedError):
        DeltaTable.create(
            _get_table_uri(directory),
            schema,
            mode="ignore",
            name=directory.table_name,
            configuration=configuration,
            raise_if_key_not_exists=False,
            # Of two writers that create it at once, the second must not replace the first one's id.
            commit_properties=CommitProperties(max_commit_retries=0),
        )


def _load_checked_snapshot(directory: TableDirectory) -> DeltaTable | None:
    committed_version = directory.read_committed_version()
    listing = directory.list_log()
    log_problem = directory.find_log_problem(listing, committed_version)
    if log_problem:
        raise DamagedTableError(directory.location, log_problem)
    if listing.last_version is None:
        return None
    table, active_files = load_snapshot(directory)
    is_listing_cheap = directory.store.is_local or table.version() < _MAX_SINGLE_PAGE_VERSION
    if is_listing_cheap:
        directory.raise_for_file_problems(directory.find_incomplete_files(active_files))
    return table


def _delete_stale_version_files(missing_directory: TableDirectory) -> None:
    """Start afresh if all tables were removed on purpose, as by `rm -r tables/*`, which skips dotfiles."""
    location = missing_directory.tables_location
    if missing_directory.read_committed_version() is not None and not has_any_data_files(location):
        for table_name in SCHEMAS:
            TableDirectory(location, table_name).delete_version_and_id_files()


def _migrate_table(table: DeltaTable, table_name: str) -> None:
    """Bring a table of an earlier format to `TABLE_FORMAT`. No data file is rewritten.

    The format version is raised last, so the next writer finishes an interrupted migration.
    """
    while _get_format_version(table) < TABLE_FORMAT:
        stored_columns = {field.name for field in table.schema().fields}
        expected_fields = Schema.from_arrow(SCHEMAS[table_name]).fields
        missing_fields = [field for field in expected_fields if field.name not in stored_columns]
        properties = {FORMAT_PROPERTY: str(TABLE_FORMAT)}
        if table.metadata().configuration.get(LOG_RETENTION_PROPERTY) == _FORMAT_1_LOG_RETENTION:
            properties[LOG_RETENTION_PROPERTY] = _RETENTION
        # A conflict means that another writer has committed, which may be the same migration.
        with suppress(CommitFailedError):
            if missing_fields:
                table.alter.add_columns(missing_fields)
            table.alter.set_table_properties(properties, raise_if_not_exists=False)
        table.update_incremental()


def _get_format_version(table: DeltaTable) -> int:
    return int(table.metadata().configuration.get(FORMAT_PROPERTY, 1))


def _get_table_uri(directory: TableDirectory) -> str:
    if isinstance(directory.tables_location, Path):
        return (directory.tables_location / directory.table_name).as_uri()
    return directory.location
