"""Decides whether a data file that the log does not reference holds rows that exist nowhere else.

A row version is a key and the time at which it was written. Records in the table's directory keep what
Delta forgets: which files were superseded, which were lost, and how far images have expired.
"""

import time
from collections.abc import Collection, Iterator
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import open_table, open_verified_table
from taxastream.storage.expiry import read_applied_cutoff_us
from taxastream.storage.indexes import COMPARED_KEY_LENGTH
from taxastream.storage.query import Connection, open_scratch_database
from taxastream.storage.schemas import (
    DERIVED_TABLE_NAMES,
    PAST_TABLE_NAMES,
    SCHEMAS,
    TIMESTAMP,
    get_key_column,
)
from taxastream.storage.table_directory import (
    LOST_FILES_RECORD,
    PENDING_RECORD_PREFIX,
    REMOVAL_RECORD_PREFIX,
    SUPERSEDED_FILES_RECORD,
    TableDirectory,
    get_active_files,
)

# The first of these that a table has is the time at which a row was written.
_TIME_COLUMNS = ("replaced_at", "stored_at", "rejected_at", "classified_at")
_ROW_VERSIONS_SCHEMA = pa.schema(
    [("path", pa.string()), ("row_index", pa.int64()), ("key", pa.string()), ("written_us", pa.int64())]
)
_REMOVALS_SCHEMA = pa.schema([("key", pa.string()), ("written_us", pa.int64()), ("removed_us", pa.int64())])
_UNACCOUNTED_FILES_QUERY = """
    WITH latest_known AS (
        SELECT key, max(written_us) AS known_until_us
        -- A row that was written at `removed_us` is the replacement, not the removed row.
        FROM (SELECT key, written_us FROM active_versions
              UNION ALL SELECT key, removed_us - 1 FROM removals)
        SEMI JOIN candidates USING (key) GROUP BY key)
    SELECT path, min(written_us) FILTER (known_until_us IS NULL)
    FROM candidates LEFT JOIN latest_known USING (key)
    WHERE (known_until_us IS NULL OR written_us > known_until_us) AND written_us >= $expired_before_us
    GROUP BY path"""


class UnreferencedFiles(NamedTuple):
    disposable_paths: set[str]
    """Superseded, or holding only rows that the table holds or has removed."""
    unaccounted_files: dict[str, int | None]
    """By path, when its oldest row of an unknown key was written, in microseconds. None if there is none."""


def classify_unreferenced_files(
    workspace: Workspace, directory: TableDirectory, table: DeltaTable
) -> UnreferencedFiles:
    """Sort the data files that the loaded version does not reference, including those of later commits."""
    unreferenced_paths = directory.list_data_files().keys() - get_active_files(table).keys()
    if not unreferenced_paths:
        return UnreferencedFiles(set(), {})
    superseded_files = read_superseded_files(directory, table)
    now = time.time()
    deletable_superseded_paths = {
        path for path in unreferenced_paths & superseded_files.keys() if superseded_files[path] <= now
    }
    uncommitted_paths = unreferenced_paths - superseded_files.keys()
    unaccounted_files: dict[str, int | None] = {}
    candidate_versions = []
    for path in uncommitted_paths:
        try:
            candidate_versions.append(_read_row_versions(directory, path))
        except pa.ArrowException, OSError, KeyError:
            unaccounted_files[path] = None
    if candidate_versions:
        candidates = pa.concat_tables(candidate_versions)
        unaccounted_files |= _find_files_with_unknown_rows(workspace, directory, table, candidates)
    disposable_paths = deletable_superseded_paths | (uncommitted_paths - unaccounted_files.keys())
    return UnreferencedFiles(disposable_paths, unaccounted_files)


def read_superseded_files(directory: TableDirectory, table: DeltaTable | None) -> dict[str, float]:
    """Return the files that a commit has removed, each with the Unix time from which it may be deleted.

    Delta drops its tombstones just as they fall due, so they are combined with a record.
    """
    superseded_files = directory.read_record(SUPERSEDED_FILES_RECORD)
    if table is not None:
        tombstones = table.vacuum(0, dry_run=True, enforce_retention_duration=False, full=False)
        superseded_files = dict.fromkeys(map(unquote, tombstones), 0.0) | superseded_files
    lost_files = directory.read_record(LOST_FILES_RECORD)
    return {path: deletable_at for path, deletable_at in superseded_files.items() if path not in lost_files}


def load_row_versions(
    connection: Connection, relation_name: str, directory: TableDirectory, paths: Collection[str]
) -> None:
    """Create the table `relation_name` from the row versions in `paths`, one file in memory at a time."""
    connection.from_arrow(_ROW_VERSIONS_SCHEMA.empty_table()).create(relation_name)
    for path in paths:
        connection.from_arrow(_read_row_versions(directory, path)).insert_into(relation_name)


def read_removals(directory: TableDirectory) -> pa.Table:
    """Return `key`, `written_us` and `removed_us` of each row version that was removed or replaced."""
    parts = [_REMOVALS_SCHEMA.empty_table(), *_read_past_table_removals(directory)]
    pending_times_us = []
    for record_name in directory.list_record_names():
        if record_name.startswith(PENDING_RECORD_PREFIX):
            pending_times_us.append(directory.read_record(record_name).get("removed_us", 0))
        elif record_name.startswith(REMOVAL_RECORD_PREFIX):
            record = directory.read_record(record_name)
            removals = [
                {"key": key, "written_us": written_us, "removed_us": record["removed_us"]}
                for key, written_us in record.get("written_us", {}).items()
            ]
            parts.append(pa.Table.from_pylist(removals, _REMOVALS_SCHEMA))
    is_pending = pc.field("removed_us").isin(pa.array(pending_times_us, pa.int64()))
    return pa.concat_tables(parts).filter(~is_pending)


def _read_past_table_removals(directory: TableDirectory) -> Iterator[pa.Table]:
    """Yield the removals in each data file of the table's `past_` table, if it has one."""
    past_table_name = PAST_TABLE_NAMES.get(directory.table_name)
    if past_table_name is None:
        return
    past_table = open_table(directory.tables_location, past_table_name)
    if past_table is None:
        return
    past_directory = TableDirectory(directory.tables_location, past_table_name)
    key_column = get_key_column(past_table_name)
    for path in get_active_files(past_table):
        try:
            with past_directory.open_parquet_file(path) as file:
                rows = file.read([key_column, "stored_at", "replaced_at"], use_threads=False)
        except pa.ArrowException, OSError:
            open_verified_table(directory.tables_location, past_table_name, should_decode=True)
            raise
        written_us = _convert_to_microseconds(rows["stored_at"])
        removed_us = _convert_to_microseconds(rows["replaced_at"])
        yield pa.table([rows[key_column].cast(pa.string()), written_us, removed_us], schema=_REMOVALS_SCHEMA)


def _find_files_with_unknown_rows(
    workspace: Workspace, directory: TableDirectory, table: DeltaTable, candidates: pa.Table
) -> dict[str, int | None]:
    """Return the files of the row versions `candidates` that the table neither holds nor has removed."""
    if directory.table_name in DERIVED_TABLE_NAMES or not candidates:
        return {}
    overlapping_paths = _select_overlapping_files(table, directory.table_name, candidates["key"])
    with open_scratch_database(workspace) as connection:
        connection.register("candidates", candidates)
        load_row_versions(connection, "active_versions", directory, overlapping_paths)
        connection.register("removals", read_removals(directory))
        parameters = {"expired_before_us": read_applied_cutoff_us(directory)}
        return dict(connection.execute(_UNACCOUNTED_FILES_QUERY, parameters).fetchall())


def _select_overlapping_files(table: DeltaTable, table_name: str, keys: pa.ChunkedArray) -> list[str]:
    """Return the active files whose key range overlaps that of `keys`."""
    actions = pa.table(table.get_add_actions(flatten=True))
    key_column = get_key_column(table_name)
    # The keys of a `past_` table's row versions are not those in its statistics.
    if f"min.{key_column}" not in actions.column_names or table_name in PAST_TABLE_NAMES.values():
        return list(get_active_files(table))
    key_range = pc.min_max(keys).as_py()
    is_disjoint = pc.or_(
        pc.greater(actions[f"min.{key_column}"].cast(pa.string()), key_range["max"]),
        pc.less(actions[f"max.{key_column}"].cast(pa.string()), key_range["min"][:COMPARED_KEY_LENGTH]),
    )
    paths = actions["path"].cast(pa.string()).filter(pc.invert(is_disjoint.fill_null(False)))
    return [unquote(path) for path in paths.to_pylist()]


def _read_row_versions(directory: TableDirectory, path: str) -> pa.Table:
    """Return `path`, `row_index`, `key` and `written_us` for each row of a data file."""
    key_column = get_key_column(directory.table_name)
    time_columns = [name for name in _TIME_COLUMNS if name in SCHEMAS[directory.table_name].names]
    with directory.open_parquet_file(path) as file:
        rows = file.read([key_column, *time_columns], use_threads=False)
    keys = rows[key_column].cast(pa.string())
    times_us = [_convert_to_microseconds(rows[name]) for name in time_columns]
    if directory.table_name in PAST_TABLE_NAMES.values():
        # A key has one row here for each time that it was revised.
        keys = pc.binary_join_element_wise(keys, *(column.cast(pa.string()) for column in times_us), " ")
    columns = [pa.repeat(path, len(rows)), pa.arange(0, len(rows)), keys, times_us[0]]
    return pa.table(columns, schema=_ROW_VERSIONS_SCHEMA)


def _convert_to_microseconds(timestamps: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return Unix times in microseconds, with 0 for null."""
    return timestamps.cast(TIMESTAMP).cast(pa.int64()).fill_null(0)
