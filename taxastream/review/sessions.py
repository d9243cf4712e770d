"""SQL sessions on the tables that reviewing reads, and the lookups that several services share."""

from collections.abc import Collection, Generator, Iterable
from contextlib import contextmanager
from pathlib import Path

from taxastream.analytics.abundance_chart import CHART_CATALOG
from taxastream.analytics.sql_session import SqlCatalog, SqlSession
from taxastream.core.workspace import Workspace
from taxastream.storage.predicates import build_in_predicate
from taxastream.storage.query import open_connection

REVIEW_CATALOG = SqlCatalog(Path(__file__).parent / "sql" / "queues", parent=CHART_CATALOG)


@contextmanager
def open_review_session(workspace: Workspace, extra_tables: Iterable[str] = ()) -> Generator[SqlSession]:
    """Yield a session on one snapshot of `labels`, `current_labels`, `audits` and `extra_tables`."""
    with open_connection(workspace, ["labels", "current_labels", "audits", *extra_tables]) as connection:
        yield SqlSession(connection, REVIEW_CATALOG)


def read_pending_audit_ids(session: SqlSession) -> set[str]:
    """Return the drawn images that have no answer yet. No output of a model may be shown for them."""
    return set(session.fetch_column("SELECT image_id FROM pending_audits"))


def read_drawn_ids(session: SqlSession) -> set[str]:
    """Return the images of every audit, whether they are answered or pending."""
    return set(session.fetch_column("SELECT image_id FROM audits"))


def read_labelled_or_drawn_ids(session: SqlSession) -> set[str]:
    """Return the images that a queue of unlabelled images must leave out."""
    return read_drawn_ids(session).union(session.fetch_column("SELECT image_id FROM current_labels"))


def read_column_by_image(
    session: SqlSession, table_name: str, column_name: str, image_ids: Collection[str]
) -> dict[str, str]:
    """Return `column_name` by image id, for those of `image_ids` that have a row in `table_name`."""
    if not image_ids:
        return {}
    # The predicate is generated, since its literal id range lets the scan skip whole files.
    predicate = build_in_predicate("image_id", image_ids)
    rows = session.connection.sql(f"SELECT image_id, {column_name} FROM {table_name} WHERE {predicate}")
    return dict(rows.fetchall())
