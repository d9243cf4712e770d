"""DuckDB connections on a snapshot of the tables, now or at an earlier time."""

import glob
import re
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import duckdb
import pyarrow as pa
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import SQL_MACROS
from taxastream.domain.taxon_names import TaxonNames
from taxastream.errors import UserError, get_first_line
from taxastream.storage.current_names import (
    CURRENT_NAME_COLUMNS,
    build_current_name_macro,
    parse_taxon_changes,
)
from taxastream.storage.delta_tables import open_table, open_verified_table, table_exists
from taxastream.storage.predicates import quote_literal
from taxastream.storage.schemas import (
    CORE_SCHEMAS,
    LAZY_SCHEMAS,
    PAST_TABLE_NAMES,
    SCHEMAS,
    TABLES_WITH_ADDED_COLUMNS,
    get_key_column,
)
from taxastream.storage.table_directory import get_active_files

Connection = duckdb.DuckDBPyConnection

_VIEW_QUERIES = {
    "open_rejects": "FROM rejects ANTI JOIN predictions USING (image_id)",
    # Rows of one moment are one judgement, such as of two species in a frame. A null label withdraws it.
    # Labels that were inferred from an event hold only where no direct label does.
    "current_labels": """
        FROM (FROM labels QUALIFY rank() OVER (PARTITION BY image_id, is_inferred IS TRUE
                  ORDER BY coalesce(labelled_at, stored_at) DESC, stored_at DESC) = 1)
        WHERE label IS NOT NULL
        QUALIFY is_inferred IS NOT TRUE OR bool_and(is_inferred IS TRUE) OVER (PARTITION BY image_id)""",
}
_PUBLIC_RELATION_NAMES = (*CORE_SCHEMAS, *LAZY_SCHEMAS, *_VIEW_QUERIES)
_CATALOG_KEYWORDS = {"show", "information_schema", "duckdb_views", "duckdb_columns"}
# For the tables that have no `stored_at`.
_WRITE_TIME_COLUMNS = {"rejects": "rejected_at", "backfill": "classified_at"}
_FILE_ERROR_PATTERN = re.compile(r"parquet|TProtocolException|snappy|arrow_scan", re.IGNORECASE)
_STATUS_QUERY = """
    SELECT deployment, coalesce(images, 0) AS images, coalesce(open_rejects, 0) AS open_rejects,
           last_captured_at, last_classified_at, mean_agreement, model_version,
           coalesce(audits, 0) AS audits, audit_change_share, coalesce(unclassified, 0) AS unclassified
    FROM (SELECT deployment, count(*) AS images, max(captured_at) AS last_captured_at,
                 max(classified_at) AS last_classified_at, avg(agreement) AS mean_agreement,
                 arg_max(model_version, classified_at) AS model_version,
                 count(*) FILTER (route = 'audit') AS audits,
                 avg((label != quorum_label)::INT) FILTER (route = 'audit') AS audit_change_share,
                 count(*) FILTER (route = 'unclassified') AS unclassified
          FROM predictions GROUP BY ALL)
    FULL JOIN (SELECT deployment, count(*) AS open_rejects FROM open_rejects GROUP BY ALL)
    USING (deployment)
    ORDER BY deployment"""


@contextmanager
def open_scratch_database(workspace: Workspace) -> Generator[Connection]:
    """Yield an empty in-memory DuckDB database, which spills to the workspace's cache."""
    config: dict[str, str | bool | int | float | list[str]] = {
        # By default DuckDB downloads any extension that a query names.
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
        "temp_directory": str(workspace.cache / "spill"),
    }
    with duckdb.connect(config=config) as connection:
        connection.execute("SET enable_progress_bar = false")
        yield connection


@contextmanager
def open_connection(
    workspace: Workspace,
    relation_names: Iterable[str],
    as_of: datetime | None = None,
    *,
    should_use_current_names: bool = False,
) -> Generator[Connection]:
    """Yield a DuckDB connection on one snapshot of the named tables and views, as they were at `as_of`.

    Other names are ignored, and a table that was never created is empty. With `taxa`, the connection also
    has `taxon_changes` and the macro `get_current_name(label)`.

    Args:
        should_use_current_names: Apply renames and merges to the labels. Such rows must not be stored again.
    """
    locations = (workspace.tables, workspace.models)
    if not any(isinstance(location, str) or location.exists() for location in locations):
        raise UserError(
            f"There are no tables or models in {workspace.root}. "
            "Check --workspace, or store images with `taxastream classify`."
        )
    requested_names = set(relation_names)
    view_queries = {name: query for name, query in _VIEW_QUERIES.items() if name in requested_names}
    requested_names |= _extract_identifiers(" ".join(view_queries.values()))
    needs_taxon_names = should_use_current_names or "taxa" in requested_names
    if needs_taxon_names:
        requested_names.add("taxon_changes")
    table_names = [name for name in SCHEMAS if name in requested_names]
    with open_scratch_database(workspace) as connection:
        connection.execute("SET TimeZone = 'UTC'; SET parquet_metadata_cache = true")
        connection.execute(SQL_MACROS)
        try:
            queries = {
                name: _build_snapshot_query(connection, workspace, name, as_of) for name in table_names
            }
            if needs_taxon_names:
                names = _define_current_name_macro(connection, queries["taxon_changes"])
                if names and should_use_current_names:
                    for name in queries.keys() & CURRENT_NAME_COLUMNS:
                        queries[name] = (
                            f"SELECT * REPLACE ({CURRENT_NAME_COLUMNS[name]}) FROM ({queries[name]})"
                        )
            for table_name, query in queries.items():
                connection.execute(f"CREATE TEMP VIEW {table_name} AS {query}")
            for view_name, query in view_queries.items():
                connection.execute(f"CREATE TEMP VIEW {view_name} AS {query}")
            yield connection
        except duckdb.Error as error:
            if not _is_file_read_error(error):
                raise
            for table_name in table_names:
                open_verified_table(workspace.tables, table_name)
            raise UserError(
                f"Cannot read a file: {get_first_line(error)} "
                f"If it is in {workspace.tables}, run `taxastream verify`."
            ) from error


def run_query(workspace: Workspace, query: str, as_of: datetime | None = None) -> pa.Table:
    """Run a user's SQL on the tables that it names. Raise `UserError` if the query is invalid."""
    identifiers = _extract_identifiers(query)
    is_catalog_query = bool(identifiers & _CATALOG_KEYWORDS)
    relation_names = _PUBLIC_RELATION_NAMES if is_catalog_query else identifiers
    with open_connection(workspace, relation_names, as_of, should_use_current_names=True) as connection:
        try:
            if not connection.extract_statements(query):
                raise UserError('The query is empty. Try "select count(*) from predictions".')
            result = connection.sql(query)
            return pa.table({}) if result is None else result.to_arrow_table()
        except duckdb.Error as error:
            if _is_file_read_error(error):
                raise
            raise UserError(
                f"{error}\nThe tables are {', '.join(_PUBLIC_RELATION_NAMES)}; "
                "`describe NAME` lists their columns."
            ) from error


def read_deployment_status(workspace: Workspace) -> pa.Table:
    """Return the counts and latest activity of each deployment that has a prediction or an open reject."""
    return run_query(workspace, _STATUS_QUERY)


def count_unclassified_images(workspace: Workspace) -> dict[str, int]:
    """Return the number of unclassified images of each deployment that has any, sorted by name."""
    if not table_exists(workspace.tables, "predictions"):
        return {}
    with open_connection(workspace, ["predictions"]) as connection:
        rows = connection.sql(
            """SELECT deployment, count(*) FROM predictions
               WHERE model_version IS NULL AND route = 'unclassified' GROUP BY ALL ORDER BY ALL"""
        ).fetchall()
    return dict(rows)


def read_latest_image_ids(workspace: Workspace, model_versions: Sequence[str], max_count: int) -> list[str]:
    """Return the most recently stored images that one of `model_versions` has classified."""
    if not table_exists(workspace.tables, "predictions"):
        return []
    with open_connection(workspace, ["predictions"]) as connection:
        rows = connection.execute(
            """SELECT image_id FROM predictions
               WHERE list_contains($1, model_version) AND route IS DISTINCT FROM 'detector'
               ORDER BY stored_at DESC, image_id LIMIT $2""",
            [list(model_versions), max_count],
        ).fetchall()
    return [image_id for (image_id,) in rows]


def list_local_data_files(workspace: Workspace, table_name: str, table: DeltaTable) -> list[str] | None:
    """Return the paths of the active files, or None if DuckDB cannot read them as plain Parquet.

    Its reader is several times faster than Delta's, but supports neither S3 here nor later Delta features.
    """
    if not isinstance(workspace.tables, Path) or table.protocol().min_reader_version != 1:
        return None
    table_path = workspace.tables / table_name
    return [str(table_path / path) for path in get_active_files(table)]


def build_parquet_scan(paths: Iterable[str], *, should_union_by_name: bool = False) -> str:
    """Return a call of DuckDB's `read_parquet` on exactly these files."""
    quoted_paths = ", ".join(quote_literal(glob.escape(path)) for path in paths)
    options = f"hive_partitioning = false, union_by_name = {should_union_by_name}"
    return f"read_parquet([{quoted_paths}], {options})"


def _define_current_name_macro(connection: Connection, taxon_change_query: str) -> TaxonNames:
    names = parse_taxon_changes(connection.sql(taxon_change_query).to_arrow_table())
    connection.execute(build_current_name_macro(names))
    return names


def _build_snapshot_query(
    connection: Connection, workspace: Workspace, table_name: str, as_of: datetime | None
) -> str:
    """Return a query for the table's rows at `as_of`, or now if that is None."""
    current_query = _register_table_scan(connection, workspace, table_name)
    if as_of is None:
        return current_query
    timestamp = f"TIMESTAMPTZ '{as_of.isoformat()}'"
    write_time_column = _WRITE_TIME_COLUMNS.get(table_name, "stored_at")
    unchanged_query = f"{current_query} WHERE {write_time_column} <= {timestamp}"
    if table_name not in PAST_TABLE_NAMES:
        return unchanged_query
    past_query = _register_table_scan(connection, workspace, PAST_TABLE_NAMES[table_name])
    key_column = get_key_column(table_name)
    # A revision that failed or crashed left copies of rows that it did not replace.
    return f"""{unchanged_query} UNION ALL
        SELECT DISTINCT ON ({key_column}) * EXCLUDE (replaced_at)
        FROM ({past_query} WHERE stored_at <= {timestamp} AND {timestamp} < replaced_at)
        ANTI JOIN ({unchanged_query}) USING ({key_column})"""


def _register_table_scan(connection: Connection, workspace: Workspace, table_name: str) -> str:
    """Make the table's current snapshot readable on `connection`, and return the query that reads it."""
    table = open_table(workspace.tables, table_name)
    paths = [] if table is None else list_local_data_files(workspace, table_name, table)
    has_added_columns = table_name in TABLES_WITH_ADDED_COLUMNS
    if paths:
        query = f"FROM {build_parquet_scan(paths, should_union_by_name=has_added_columns)}"
    else:
        rows = table.to_pyarrow_dataset() if table and paths is None else SCHEMAS[table_name].empty_table()
        connection.register(f"stored_{table_name}", rows)
        query = f"FROM stored_{table_name}"
    if not has_added_columns:
        return query
    connection.register(f"schema_of_{table_name}", SCHEMAS[table_name].empty_table())
    return f"FROM (FROM schema_of_{table_name} UNION ALL BY NAME {query})"


def _extract_identifiers(query: str) -> set[str]:
    """Return every word of `query` in lower case, which is a superset of the relations that it reads."""
    return set(re.findall(r"\w+", query.lower()))


def _is_file_read_error(error: duckdb.Error) -> bool:
    """Tell a corrupt Parquet file from an invalid query. DuckDB has several exception types for each."""
    if isinstance(error, duckdb.IOException):
        return True
    if isinstance(error, duckdb.ParserException | duckdb.BinderException | duckdb.CatalogException):
        return False
    return bool(_FILE_ERROR_PATTERN.search(str(error)))
