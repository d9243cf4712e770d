"""Deletes the bytes of old images, and tells an expired image from one that was lost."""

from collections.abc import Collection
from datetime import UTC, datetime, time, timedelta

from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.domain.label_kinds import UNCLASSIFIED
from taxastream.storage.delta_tables import WRITER_PROPERTIES
from taxastream.storage.predicates import build_in_predicate, quote_literal
from taxastream.storage.query import Connection, open_connection
from taxastream.storage.repositories.aliases import AliasRepository
from taxastream.storage.table_directory import EXPIRY_RECORD, TableDirectory

RETAINING_TABLE_NAMES = ("labels", "audits")
"""An image with a row in one of these tables never expires."""

# An image commits before its prediction, so the two may fall on either side of the cutoff's midnight.
_MAX_COMMIT_DELAY = timedelta(hours=1)
# Delta parses a predicate's ids one by one. The others expire in the next run.
_MAX_LISTED_ID_COUNT = 50_000
_ANNOTATED_IDS_QUERY = "SELECT image_id FROM labels UNION SELECT image_id FROM audits"
_UNCLASSIFIED_IDS_QUERY = f"SELECT image_id FROM predictions WHERE route = '{UNCLASSIFIED}'"


def compute_expiry_cutoff(workspace: Workspace) -> datetime | None:
    """Return the time before which images expire, or None if `keep_images_days` is not set.

    It is a midnight, so that the file on the boundary is rewritten only once a day.
    """
    retention_days = workspace.settings.keep_images_days
    if not retention_days:
        return None
    return _truncate_to_midnight(datetime.now(UTC)) - timedelta(days=retention_days)


def read_applied_cutoff_us(directory: TableDirectory) -> int:
    """Return the Unix time in microseconds before which the table's rows have expired, or 0 if none has."""
    stored_before = directory.read_record(EXPIRY_RECORD).get("stored_before")
    return int(datetime.fromisoformat(stored_before).timestamp() * 1e6) if stored_before else 0


def read_retained_image_ids(workspace: Workspace) -> set[str]:
    """Return the images that do not expire: labelled by people, drawn by an audit, or unclassified."""
    with open_connection(workspace, ["predictions", *RETAINING_TABLE_NAMES]) as connection:
        rows = connection.sql(f"{_ANNOTATED_IDS_QUERY} UNION {_UNCLASSIFIED_IDS_QUERY}").fetchall()
    return {image_id for (image_id,) in rows}


def expire_images(workspace: Workspace, images: DeltaTable, cutoff: datetime) -> int:
    """Delete the rows of `images` stored before the midnight `cutoff`, unless retained. Return how many."""
    with open_connection(workspace, ["predictions", "images", *RETAINING_TABLE_NAMES]) as connection:
        connection.execute(
            f"""CREATE TEMP TABLE expiring_images AS
                SELECT image_id FROM images
                ANTI JOIN ({_ANNOTATED_IDS_QUERY} UNION ALL {_UNCLASSIFIED_IDS_QUERY}) USING (image_id)
                WHERE stored_at < $1""",
            [cutoff],
        )
        if not connection.sql("FROM expiring_images LIMIT 1").fetchall():
            return 0
        last_arrival_time = _find_last_expiring_arrival(connection) or cutoff
        predicate = _build_expiry_predicate(connection, cutoff)
    directory = TableDirectory(workspace.tables, "images")
    # Recorded first, so that a concurrent `verify` never takes the expired images for lost ones.
    record = directory.read_record(EXPIRY_RECORD)
    for key, new_bound in (("stored_before", cutoff), ("arrived_until", last_arrival_time)):
        previous_bound = datetime.fromisoformat(record[key]) if key in record else new_bound
        record[key] = max(new_bound, previous_bound).isoformat()
    directory.write_record(EXPIRY_RECORD, record)

    AliasRepository(workspace.tables).preserve_content_hashes(images, predicate)
    metrics = images.delete(predicate, writer_properties=WRITER_PROPERTIES)
    directory.record_commit(images.version())
    return metrics.get("num_deleted_rows", 0)


def find_missing_images(workspace: Workspace, damaged_table_names: Collection[str] = ()) -> list[str]:
    """Return the sorted ids of the predictions whose image is neither stored nor expired."""
    retaining_names = [name for name in RETAINING_TABLE_NAMES if name not in damaged_table_names]
    with open_connection(workspace, ["predictions", "images", *retaining_names]) as connection:
        connection.execute(
            """CREATE TEMP TABLE imageless_predictions AS
               SELECT image_id, coalesce(arrived_at, stored_at) AS arrived_at, route
               FROM predictions ANTI JOIN images USING (image_id)"""
        )
        if not connection.sql("FROM imageless_predictions LIMIT 1").fetchall():
            return []
        anti_joins = " ".join(f"ANTI JOIN {name} USING (image_id)" for name in retaining_names)
        oldest_query = f"SELECT min(stored_at) FROM (FROM images {anti_joins})"
        oldest_stored_at = connection.sql(oldest_query).to_arrow_table()[0][0].as_py()
        rows = connection.execute(
            "SELECT image_id FROM imageless_predictions WHERE arrived_at > $1 OR route = $2 ORDER BY 1",
            [_compute_last_expirable_arrival(workspace, oldest_stored_at), UNCLASSIFIED],
        ).fetchall()
    return [image_id for (image_id,) in rows]


def _find_last_expiring_arrival(connection: Connection) -> datetime | None:
    """Return when the last prediction of `expiring_images` arrived, or None if they have no prediction."""
    query = """SELECT max(coalesce(arrived_at, stored_at))
               FROM predictions SEMI JOIN expiring_images USING (image_id)"""
    return connection.sql(query).to_arrow_table()[0][0].as_py()


def _build_expiry_predicate(connection: Connection, cutoff: datetime) -> str:
    """Return a Delta predicate on `images` that matches only rows of `expiring_images`.

    Unclassified images can be too many to list. So their deployments are excluded by the id's suffix, and
    the ids that do expire there are listed instead.
    """

    def fetch_column(query: str, *parameters: object) -> list[str]:
        return [value for (value,) in connection.execute(query, parameters).fetchall()]

    conditions = [f"stored_at < '{cutoff:%Y-%m-%d}T00:00:00Z'"]
    if annotated_ids := fetch_column(_ANNOTATED_IDS_QUERY):
        conditions.append(f"image_id NOT IN ({', '.join(map(quote_literal, annotated_ids))})")
    suffixes = fetch_column(f"SELECT DISTINCT get_deployment_hash(image_id) FROM ({_UNCLASSIFIED_IDS_QUERY})")
    if suffixes:
        has_suffix = " OR ".join(f"ends_with(image_id, {quote_literal(suffix)})" for suffix in suffixes)
        listed_ids = fetch_column(
            "FROM expiring_images WHERE list_contains($1, get_deployment_hash(image_id)) LIMIT $2",
            suffixes,
            _MAX_LISTED_ID_COUNT,
        )
        is_listed = build_in_predicate("image_id", listed_ids) if listed_ids else "false"
        conditions.append(f"(NOT ({has_suffix}) OR ({is_listed}))")
    return " AND ".join(conditions)


def _compute_last_expirable_arrival(workspace: Workspace, oldest_stored_at: datetime | None) -> datetime:
    """Return the last arrival time at which a prediction's image may have expired.

    Release 0.1.0 kept no record of expiry, and `keep_images_days` may have been unset since. It expired
    whole days, oldest first, so all days before `oldest_stored_at`, that of the oldest image that is not
    retained, may have expired.
    """
    upper_bounds = [_truncate_to_midnight(oldest_stored_at or datetime.now(UTC))]
    cutoff = compute_expiry_cutoff(workspace)
    if cutoff:
        upper_bounds.append(cutoff + _MAX_COMMIT_DELAY)
    record = TableDirectory(workspace.tables, "images").read_record(EXPIRY_RECORD)
    if record.get("arrived_until"):
        upper_bounds.append(datetime.fromisoformat(record["arrived_until"]))
    return max(upper_bounds)


def _truncate_to_midnight(utc_time: datetime) -> datetime:
    return datetime.combine(utc_time, time.min, UTC)
