"""Selects the current version of each row from a damaged table's data files, and commits that selection."""

import json
import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import DeltaTable
from deltalake.transaction import AddAction, RemoveAction

from taxastream.core.workspace import Workspace
from taxastream.storage.accounting import load_row_versions, read_removals
from taxastream.storage.expiry import compute_expiry_cutoff, read_applied_cutoff_us, read_retained_image_ids
from taxastream.storage.keyed_table import build_append_properties
from taxastream.storage.query import open_connection, open_scratch_database
from taxastream.storage.schemas import BACKFILL, SCHEMAS, get_key_column
from taxastream.storage.table_directory import TableDirectory, get_active_files

_CREATE_ALL_VERSIONS = """
    CREATE TABLE all_versions AS
    SELECT *, count(*) OVER (PARTITION BY path) AS file_row_count
    FROM (SELECT *, true AS is_active FROM active_versions UNION ALL SELECT *, false FROM inactive_versions)
    LEFT JOIN file_times USING (path)"""
# A row of an active file was current at the log's last commit, so only a later removal or version can
# overrule it. An earlier removal is the copy that a crashed revision left in the `past_` table.
# A rename keeps the times in `audits` and `rejects`, so only `modified_at` orders those versions.
_CREATE_SELECTED_VERSIONS = """
    CREATE TABLE selected_versions AS
    FROM all_versions AS candidate
    WHERE (is_active AND $is_log_complete) OR (
        NOT EXISTS (
            FROM removals AS removal
            WHERE removal.key = candidate.key
                AND (candidate.written_us = removal.written_us OR candidate.written_us < removal.removed_us)
                AND (NOT candidate.is_active OR removal.removed_us >= $last_commit_us))
        AND (is_active OR written_us >= $expired_before_us OR key IN (FROM retained_keys)))
    QUALIFY row_number() OVER (
        PARTITION BY key
        ORDER BY (is_active AND $is_log_complete) DESC, written_us DESC, modified_at DESC,
                 is_active DESC, file_row_count DESC, path) = 1"""


@dataclass(frozen=True)
class RowSelection:
    """The rows of which the repaired table consists."""

    complete_paths: set[str]
    """The files of which every row is selected."""
    partial_row_indexes: dict[str, list[int]]
    """For each other file with a selected row, the indexes of those rows."""
    recovered_row_count: int
    """How many selected rows have a key that was in no readable active file."""


def select_current_rows(
    workspace: Workspace,
    directory: TableDirectory,
    active_paths: Collection[str],
    inactive_paths: Collection[str],
    last_commit_us: int,
    *,
    is_log_complete: bool,
) -> RowSelection:
    """Select the latest version of each key that was not removed, replaced or expired.

    Args:
        active_paths: The readable data files that the log references.
        inactive_paths: Other readable data files, from which rows may be recovered.
        last_commit_us: The Unix time of the log's last commit.
    """
    expired_before_us = _compute_expired_before_us(workspace, directory)
    retained_ids = read_retained_image_ids(workspace) if expired_before_us else set()
    with open_scratch_database(workspace) as connection:
        load_row_versions(connection, "active_versions", directory, active_paths)
        load_row_versions(connection, "inactive_versions", directory, inactive_paths)
        if directory.table_name == "backfill":
            removals = _find_adopted_results(workspace, directory, [*active_paths, *inactive_paths])
        else:
            removals = read_removals(directory)
        connection.register("removals", removals)
        connection.register("retained_keys", pa.table({"key": pa.array(list(retained_ids), pa.string())}))
        connection.register("file_times", _read_file_times(directory))
        connection.execute(_CREATE_ALL_VERSIONS)
        parameters = {
            "is_log_complete": is_log_complete,
            "last_commit_us": last_commit_us,
            "expired_before_us": expired_before_us,
        }
        connection.execute(_CREATE_SELECTED_VERSIONS, parameters)
        complete_files = connection.sql(
            "SELECT path FROM selected_versions GROUP BY path HAVING count(*) = any_value(file_row_count)"
        ).fetchall()
        partial_files = connection.sql(
            """SELECT path, list(row_index ORDER BY row_index) FROM selected_versions
               GROUP BY path HAVING count(*) < any_value(file_row_count)"""
        ).fetchall()
        [(recovered_row_count,)] = connection.sql(
            "SELECT count(*) FROM selected_versions ANTI JOIN active_versions USING (key)"
        ).fetchall()
    return RowSelection({path for (path,) in complete_files}, dict(partial_files), recovered_row_count)


def commit_row_selection(directory: TableDirectory, table: DeltaTable, selection: RowSelection) -> None:
    """Make `selection` the table's contents. Complete files stay in place, so terabytes are not copied."""
    active_paths = get_active_files(table).keys()
    added_paths = sorted(selection.complete_paths - active_paths)
    for path, row_indexes in selection.partial_row_indexes.items():
        added_paths.append(_copy_rows_to_new_file(directory, path, row_indexes))
    now_ms = int(time.time() * 1000)
    statuses = directory.store.get_statuses(directory.table_name, added_paths)
    actions: list[AddAction | RemoveAction] = []
    for path in added_paths:
        statistics = _compute_file_statistics(directory, path)
        actions.append(AddAction(quote(path), statuses[path].size_bytes, {}, now_ms, True, statistics))
    for path in active_paths - selection.complete_paths:
        actions.append(RemoveAction(path=quote(path), data_change=True, deletion_timestamp=now_ms))
    if not actions:
        return
    # Like any append, so that a writer which checked its keys before this commit checks them again.
    properties = build_append_properties(table, markers={})
    table.create_write_transaction(actions, "append", table.schema(), commit_properties=properties)
    table.update_incremental()


def _compute_expired_before_us(workspace: Workspace, directory: TableDirectory) -> int:
    """Return the Unix time before which the table's rows have expired or are due to, or 0."""
    if directory.table_name != "images":
        return 0
    cutoff = compute_expiry_cutoff(workspace)
    configured_cutoff_us = int(cutoff.timestamp() * 1e6) if cutoff else 0
    return max(read_applied_cutoff_us(directory), configured_cutoff_us)


def _read_file_times(directory: TableDirectory) -> pa.Table:
    """Return `path` and `modified_at` of each data file."""
    statuses = directory.list_data_files()
    modification_times = pa.array([status.modified_at for status in statuses.values()], pa.float64())
    return pa.table({"path": pa.array(list(statuses), pa.string()), "modified_at": modification_times})


def _find_adopted_results(
    workspace: Workspace, backfill_directory: TableDirectory, paths: Collection[str]
) -> pa.Table:
    """Return, as removals, the rows of `backfill` that `--adopt` has since copied into `predictions`."""
    columns = ["backfill_id", "image_id", "model_version", "classified_at"]
    with open_connection(workspace, ["predictions", "past_predictions"]) as connection:
        connection.from_arrow(BACKFILL.empty_table().select(columns)).create("results")
        for path in paths:
            with backfill_directory.open_parquet_file(path) as file:
                connection.from_arrow(file.read(columns)).insert_into("results")
        return connection.sql(
            """SELECT backfill_id AS key, epoch_us(classified_at) AS written_us,
                      epoch_us(stored_at) AS removed_us
               FROM results
               JOIN (SELECT image_id, model_version, stored_at FROM predictions UNION ALL
                     SELECT image_id, model_version, stored_at FROM past_predictions)
               USING (image_id, model_version)
               WHERE stored_at >= classified_at"""
        ).to_arrow_table()


def _copy_rows_to_new_file(directory: TableDirectory, source_path: str, row_indexes: list[int]) -> str:
    """Write the given rows of a data file to a new data file, and return its path."""
    with directory.open_parquet_file(source_path) as file:
        rows = file.read()
    # deltalake may write string views, which `take` does not support.
    schema = pa.schema(map(SCHEMAS[directory.table_name].field, rows.column_names))
    statistics_columns = [name for name in rows.column_names if name != "bytes"]
    buffer = pa.BufferOutputStream()
    pq.write_table(rows.cast(schema).take(row_indexes), buffer, write_statistics=statistics_columns)
    new_path = f"part-00000-{uuid.uuid4()}-repaired.snappy.parquet"
    directory.store.write_bytes(f"{directory.table_name}/{new_path}", buffer.getvalue().to_pybytes())
    return new_path


def _compute_file_statistics(directory: TableDirectory, path: str) -> str:
    """Return Delta's JSON statistics with the file's row count and key range, by which lookups skip it."""
    key_column = get_key_column(directory.table_name)
    with directory.open_parquet_file(path) as file:
        keys = file.read([key_column])[key_column].cast(pa.string())
    key_range = pc.min_max(keys).as_py()
    return json.dumps(
        {
            "numRecords": len(keys),
            "minValues": {key_column: key_range["min"]},
            "maxValues": {key_column: key_range["max"]},
            "nullCount": {key_column: keys.null_count},
        }
    )
