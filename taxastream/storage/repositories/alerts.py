"""The table `alerts`, with one row per episode. docs/alerts.md describes its columns."""

from collections.abc import Callable, Collection

import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import open_table
from taxastream.storage.keyed_table import KeyedDeltaTable, Revision
from taxastream.storage.predicates import build_equality_predicate, build_in_predicate
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.storage.schemas import ALERTS, Row, replace_column


class AlertRepository(KeyedDeltaTable):
    table_name = "alerts"

    def update_alert(self, alert_id: str, compute_changes: Callable[[Row], Row | None]) -> Row | None:
        """Update one row atomically. Return the updated row, or None if nothing was changed.

        Args:
            compute_changes: Gets the stored row, and returns the columns to set. It is called again if
                another writer commits first, so that writer's change is never lost.
        """
        updated_rows: list[Row] = []

        def apply_changes(stored_rows: pa.Table) -> Revision:
            nonlocal updated_rows
            [stored_row] = stored_rows.to_pylist()
            changes = compute_changes(stored_row)
            updated_rows = [stored_row | changes] if changes else []
            return Revision(pa.Table.from_pylist(updated_rows, ALERTS))

        changed_count = self.revise_rows(build_equality_predicate("alert_id", alert_id), apply_changes)
        return updated_rows[0] if changed_count else None


def read_alerts(
    workspace: Workspace,
    *,
    alert_ids: Collection[str] | None = None,
    deployment_name: str | None = None,
    is_open_only: bool = False,
    is_unsent_only: bool = False,
    should_use_current_names: bool = True,
) -> pa.Table:
    """Return the alerts that pass all given filters, oldest first.

    Args:
        is_open_only: Leave out the alerts that have been cleared.
        is_unsent_only: Leave out the alerts whose messages have all been delivered.
        should_use_current_names: Apply renames and merges to the column `taxon`.
    """
    conditions = []
    if alert_ids is not None:
        if not alert_ids:
            return ALERTS.empty_table()
        conditions.append(build_in_predicate("alert_id", alert_ids))
    if deployment_name:
        conditions.append(build_equality_predicate("deployment", deployment_name))
    if is_open_only:
        conditions.append("cleared_at IS NULL")
    if is_unsent_only:
        conditions.append("cardinality(unsent) > 0")
    table = open_table(workspace.tables, "alerts")
    if table is None:
        return ALERTS.empty_table()
    rows = pa.table(table.scan(predicate=" AND ".join(conditions) or None)).cast(ALERTS)
    if should_use_current_names and (names := read_taxon_names(workspace)):
        taxa = [taxon and names.get_current_name(taxon) for taxon in rows["taxon"].to_pylist()]
        rows = replace_column(rows, "taxon", pa.array(taxa, pa.string()))
    return rows.sort_by([("raised_at", "ascending"), ("alert_id", "ascending")])
