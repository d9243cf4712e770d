"""Renames and merges taxa, and undoes that. Each operation appends one row to `taxon_changes`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from taxastream.catalog.label_resolver import ResolvedLabel
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.catalog.taxon_change_planner import PLANNER_RELATION_NAMES, TaxonChangePlanner
from taxastream.core.logging import logger
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.domain.taxon_names import TaxonChange
from taxastream.models.registry import ModelRegistry
from taxastream.storage.query import open_connection
from taxastream.storage.repositories.taxon_changes import TaxonChangeRepository, read_taxon_names
from taxastream.storage.schemas import TIMESTAMP

_HISTORY_SCHEMA = pa.schema(
    [
        ("change", pa.int64()),
        ("changed_at", TIMESTAMP),
        ("action", pa.string()),
        ("old", pa.string()),
        ("new", pa.string()),
        ("undone_at", TIMESTAMP),
    ]
)


@dataclass(frozen=True)
class AppliedChange:
    change: TaxonChange
    taxon: ResolvedLabel
    """What `change.new_label` now resolves to."""


def rename_taxon(workspace: Workspace, old_label: str, new_label: str) -> AppliedChange:
    """Give a taxon, in all results, a name that no other taxon has."""
    return _apply_change(workspace, "rename", [old_label], new_label)


def merge_taxa(workspace: Workspace, labels: Sequence[str], new_label: str) -> AppliedChange:
    """Report `labels` as one taxon in all results. `new_label` may be a new name or an existing taxon."""
    return _apply_change(workspace, "merge", labels, new_label)


def undo_taxon_change(workspace: Workspace, change_number: int | None = None) -> TaxonChange:
    """Withdraw a rename or a merge, by default the latest that is in effect, and return it."""

    def plan_undo(planner: TaxonChangePlanner) -> tuple[TaxonChange, TaxonChange]:
        undo = planner.plan_undo(change_number)
        changes_by_id = {change.change_id: change for change in planner.names.changes}
        return undo, changes_by_id[undo.undone_change_id or ""]

    _, undone_change = _append_planned_change(workspace, plan_undo)
    if len(undone_change.old_labels) > 1:
        logger.info(
            f"Labels that were given as {undone_change.new_label!r} keep that name, and so does the class of "
            "a model that was trained since the merge."
        )
    return undone_change


def list_taxon_changes(workspace: Workspace) -> pa.Table:
    """Return the rows of `taxa history`: each rename and merge, oldest first."""
    changes = read_taxon_names(workspace).changes
    undo_times = {change.undone_change_id: change.stored_at for change in changes}
    rows = [
        {
            "change": change.number,
            "changed_at": change.stored_at,
            "action": change.action,
            "old": ", ".join(change.replaced_labels),
            "new": change.new_label,
            "undone_at": undo_times.get(change.change_id),
        }
        for change in changes
        if change.action != "undo"
    ]
    return pa.Table.from_pylist(rows, _HISTORY_SCHEMA)


def _apply_change(
    workspace: Workspace, action: Literal["rename", "merge"], labels: Sequence[str], new_label: str
) -> AppliedChange:
    change, taxon = _append_planned_change(
        workspace, lambda planner: planner.plan_change(action, labels, new_label)
    )
    _warn_about_alert_rules(workspace, change)
    return AppliedChange(change, taxon)


def _warn_about_alert_rules(workspace: Workspace, change: TaxonChange) -> None:
    """Warn of each limit or watch that covers other labels after `change`."""
    rule_taxa = sorted(workspace.settings.alerts.rule_taxa)
    if not rule_taxa:
        return
    resolver = load_workspace_resolver(workspace)
    for rule_taxon in rule_taxa:
        if resolver.names.find_current_name(rule_taxon) == change.new_label:
            effect = "now cover all of" if len(change.old_labels) > 1 else None
        else:
            is_moved_out = change.new_label in resolver.list_former_members(rule_taxon)
            effect = "no longer cover" if is_moved_out else None
        if effect:
            logger.warning(
                f"The alert rules on {rule_taxon!r} in {SETTINGS_FILE} {effect} {change.new_label!r}. "
                "Check that they still apply as intended."
            )


def _append_planned_change[Result](
    workspace: Workspace, plan_change: Callable[[TaxonChangePlanner], tuple[TaxonChange, Result]]
) -> tuple[TaxonChange, Result]:
    """Store a change directly after those that it was validated against. After a conflict, plan it again."""
    while True:
        manifests = ModelRegistry(workspace).load_manifests()
        with open_connection(workspace, PLANNER_RELATION_NAMES) as connection:
            change, result = plan_change(TaxonChangePlanner(connection, manifests))
        if TaxonChangeRepository(workspace.tables).append_change(change):
            return change, result
