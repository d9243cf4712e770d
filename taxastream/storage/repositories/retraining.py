"""The tables `decisions`, with one row per retraining, and `backfill`, with results not yet adopted."""

from collections.abc import Collection
from datetime import datetime

from deltalake import CommitProperties, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError

from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import open_existing_table, table_exists
from taxastream.storage.keyed_table import KeyedDeltaTable
from taxastream.storage.predicates import build_equality_predicate
from taxastream.storage.query import open_connection, run_query
from taxastream.storage.schemas import DECISIONS, Row


class DecisionRepository(KeyedDeltaTable):
    """Its markers also hold each decision's progress and each job's lease."""

    table_name = "decisions"

    def try_write_marker(self, marker_name: str, value: int) -> bool:
        """Set the marker, unless another writer has set it since the last refresh. Return whether it did."""
        properties = CommitProperties(app_transactions=[Transaction(marker_name, value)])
        try:
            write_deltalake(self.delta, DECISIONS.empty_table(), mode="append", commit_properties=properties)
        except CommitFailedError:
            return False
        return True


class BackfillRepository(KeyedDeltaTable):
    table_name = "backfill"

    def remove_results(self, model_version: str, retained_keys: Collection[str]) -> None:
        """Remove the results of `model_version`, except those whose `backfill_id` is in `retained_keys`."""
        predicate = build_equality_predicate("model_version", model_version)
        if retained_keys:
            predicate += f" AND NOT ({self._build_key_predicate(retained_keys)})"
        self.remove_rows(predicate)


def read_decision_marker(workspace: Workspace, marker_name: str) -> int | None:
    return open_existing_table(workspace.tables, "decisions").transaction_version(marker_name)


def read_recent_decisions(workspace: Workspace, max_count: int) -> list[Row]:
    """Return the latest decisions of all model names, newest first."""
    if not table_exists(workspace.tables, "decisions"):
        return []
    return run_query(workspace, f"FROM decisions ORDER BY started_at DESC LIMIT {max_count:d}").to_pylist()


def read_last_passed_decision(workspace: Workspace, model_name: str) -> Row | None:
    with open_connection(workspace, ["decisions"]) as connection:
        query = "FROM decisions WHERE line = $1 AND passed ORDER BY started_at DESC LIMIT 1"
        rows = connection.sql(query, params=[model_name]).to_arrow_table().to_pylist()
    return rows[0] if rows else None


def read_last_retraining_time(
    workspace: Workspace, model_name: str, *, must_have_challenger: bool = False
) -> datetime | None:
    """Return when retraining last started, optionally counting only the runs that trained a challenger.

    A run dated in the future, as after the system clock stepped back, is ignored: it would hide newer labels.
    """
    with open_connection(workspace, ["decisions"]) as connection:
        [(started_at,)] = connection.execute(
            """SELECT max(started_at) FROM decisions
               WHERE line = $1 AND (challenger NOT NULL OR NOT $2)
                   AND started_at <= now() + INTERVAL 1 MINUTE""",
            [model_name, must_have_challenger],
        ).fetchall()
    return started_at
