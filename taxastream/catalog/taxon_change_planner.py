"""Validates a rename, a merge or an undo against one snapshot of the workspace, and builds its log row."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from taxastream.catalog.label_resolver import ResolvedLabel
from taxastream.catalog.taxa import load_label_resolver
from taxastream.domain.label_kinds import UNCLASSIFIED
from taxastream.domain.taxon_names import TaxonChange, TaxonNames
from taxastream.errors import UserError
from taxastream.models.manifest import Manifest
from taxastream.parsing.cells import clean_name
from taxastream.storage.current_names import parse_taxon_changes
from taxastream.storage.query import Connection
from taxastream_taxonomy.lineages import normalize_name

PLANNER_RELATION_NAMES = ("predictions", "detections", "labels", "current_labels", "taxa", "alerts")
_MAX_NAME_LENGTH = 200
# Counts report it for the images outside their model's domain.
_UNIDENTIFIED_KEY = "unidentified"
_STORED_LABELS_QUERY = """
    FROM (SELECT label FROM predictions UNION SELECT label FROM detections UNION SELECT label FROM labels)
    WHERE label NOT NULL"""


class TaxonChangePlanner:
    """Each `plan_` method raises `UserError`, or returns the next row of the log. None writes anything.

    Attributes:
        names: The names before that row.
    """

    def __init__(self, connection: Connection, manifests: Mapping[str, Manifest]) -> None:
        """`connection` must have `PLANNER_RELATION_NAMES`, and stay open while the planner is used."""
        self._connection = connection
        self._manifests = manifests
        self.names = parse_taxon_changes(connection.sql("FROM taxon_changes").to_arrow_table())
        self._resolver = load_label_resolver(connection, self._manifests, names=self.names)
        self._next_change_id = f"{len(self.names.changes) + 1:06}"
        self._class_keys_by_version = {
            version: {normalize_name(self.names.get_current_name(label)) for label in manifest.labels}
            for version, manifest in sorted(self._manifests.items(), reverse=True)
        }
        self._used_labels = {label for manifest in self._manifests.values() for label in manifest.labels}
        self._used_labels.update(self._fetch_labels(_STORED_LABELS_QUERY))
        self._taxa_by_stored_label = {
            label: self._resolve_label(label)
            for label in sorted(self._used_labels.union(self._fetch_labels("SELECT label FROM taxa")))
        }

    def plan_change(
        self, action: Literal["rename", "merge"], labels: Sequence[str], new_label: str
    ) -> tuple[TaxonChange, ResolvedLabel]:
        """Return the row, and what its `new_label` will resolve to."""
        new_label = _validate_new_name(new_label)
        if not labels:
            raise UserError(f"No label is given to merge into {new_label!r}. Name at least one.")
        old_taxa = {normalize_name(taxon.label): taxon for taxon in map(self._find_taxon, labels)}
        if target := self._find_other_taxon(new_label, old_taxa, action):
            new_label = target.label
            old_taxa[normalize_name(new_label)] = target
        old_labels = [taxon.label for taxon in old_taxa.values()]
        if old_labels == [new_label]:
            raise UserError(f"The taxon already has the name {new_label!r}. Give another name.")

        old_spellings = [
            label
            for label, taxon in self._taxa_by_stored_label.items()
            if normalize_name(taxon.label) in old_taxa and self.names.find_current_name(label) is None
        ]
        change = TaxonChange(
            change_id=self._next_change_id,
            action=action,
            old_labels=old_labels,
            new_label=new_label,
            old_spellings=old_spellings,
        )
        new_names = TaxonNames([*self.names.changes, change])
        new_resolver = load_label_resolver(self._connection, self._manifests, names=new_names)
        new_taxon = new_resolver.resolve_label(None, new_label)
        _validate_kinds(list(old_taxa.values()), new_taxon)
        return change, new_taxon

    def plan_undo(self, change_number: int | None) -> TaxonChange:
        """Withdraw a change. If its new name was stored in the meantime, the row says what that now means."""
        change = self._find_undoable_change(change_number)
        assert change.new_label is not None
        undo = TaxonChange(
            change_id=self._next_change_id,
            action="undo",
            old_labels=[],
            new_label=None,
            old_spellings=[],
            undone_change_id=change.change_id,
        )
        names_after_undo = TaxonNames([*self.names.changes, undo])
        was_existing_taxon = normalize_name(change.new_label) in map(normalize_name, change.old_labels)
        if was_existing_taxon and len(change.old_labels) > 1:
            self._check_sensitivity_is_kept(change, names_after_undo)
            return undo
        later_labels = self._list_labels_stored_since(change, names_after_undo)
        if not later_labels:
            return undo
        if len(change.old_labels) == 1:
            [old_label] = change.old_labels
            return replace(
                undo,
                old_labels=[change.new_label, old_label],
                new_label=old_label,
                old_spellings=later_labels,
            )
        # Nobody knows which of the merged taxa such a label means, so it stays, with what it has inherited.
        return replace(undo, new_label=change.new_label)

    def _check_sensitivity_is_kept(self, merge: TaxonChange, names_after_undo: TaxonNames) -> None:
        """Refuse to unprotect the labels that an existing taxon got while a sensitive one was part of it."""
        label = merge.new_label
        assert label is not None
        assert merge.stored_at is not None
        if not self._resolve_label(label).is_sensitive:
            return
        resolver = load_label_resolver(self._connection, self._manifests, names=names_after_undo)
        if "sensitive" in resolver.get_stated_attributes(label) or any(
            resolver.resolve_label(version, label).is_sensitive for version in (None, *self._manifests)
        ):
            return
        later_labels = self._fetch_labels(
            "SELECT DISTINCT label FROM labels WHERE stored_at >= $1", merge.stored_at
        )
        for manifest in self._manifests.values():
            if manifest.created_at >= merge.stored_at:
                later_labels += manifest.labels
        if any(self._resolve_label(later_label).label == label for later_label in later_labels):
            raise UserError(
                f"Images that were labelled {label!r} since change {merge.number} may show a sensitive "
                f"taxon, and exports would no longer protect them. First state `sensitive` for {label!r}, as "
                "true or false, with `taxastream taxa import`."
            )

    def _resolve_label(self, label: str) -> ResolvedLabel:
        """Resolve `label` by the newest model version that has a class for it, if there is one."""
        for version, class_keys in self._class_keys_by_version.items():
            taxon = self._resolver.resolve_label(version, label)
            if normalize_name(taxon.label) in class_keys:
                return taxon
        return self._resolver.resolve_label(None, label)

    def _find_taxon(self, label: str) -> ResolvedLabel:
        label = clean_name(label)
        if self.names.is_former_name(label):
            raise UserError(
                f"{label!r} is now {self.names.get_current_name(label)!r}. Give that name, or undo the "
                "change that `taxastream taxa history` lists."
            )
        taxon = self._resolve_label(label)
        labels_by_key = {
            normalize_name(known.label): known.label for known in self._taxa_by_stored_label.values()
        }
        if normalize_name(taxon.label) in labels_by_key:
            return taxon
        if self._resolver.has_own_lineage(label):
            raise UserError(
                f"{label!r} is no label, but a name in the lineages of labels. Change those with "
                "`taxastream taxa import`."
            )
        similar_keys = difflib.get_close_matches(normalize_name(label), labels_by_key)
        suggestion = " or ".join(repr(labels_by_key[key]) for key in similar_keys)
        raise UserError(
            f"No model, label or imported taxon has the name {label[:_MAX_NAME_LENGTH]!r}. "
            + (f"Did you mean {suggestion}?" if suggestion else "`taxastream taxa list` shows the names.")
        )

    def _find_other_taxon(
        self, new_label: str, old_taxa: dict[str, ResolvedLabel], action: str
    ) -> ResolvedLabel | None:
        """Return the taxon, besides `old_taxa`, that `new_label` names. Only a merge may have one."""
        taxon = self._resolve_label(new_label)
        taxon_key = normalize_name(taxon.label)
        if self.names.is_former_name(new_label):
            # A taxon may take a former name again, unless that stood for only a part of it.
            if list(old_taxa) != [taxon_key] or self._was_merged_away(new_label):
                raise UserError(
                    f"{new_label!r} is a former name of {taxon.label!r}, and still stands for it. "
                    "Give another name, or undo the change that `taxastream taxa history` lists."
                )
            return None
        # A row of `taxa` alone only prepares a name.
        used_keys = {normalize_name(self._taxa_by_stored_label[label].label) for label in self._used_labels}
        is_used = taxon_key in used_keys or self.names.find_current_name(new_label) is not None
        if taxon_key in old_taxa or not is_used:
            return None
        if action == "rename":
            raise UserError(
                f"The taxon {taxon.label!r} exists already. Give another name, or join the two with "
                "`taxastream taxa merge OLD --into NEW`."
            )
        return taxon

    def _was_merged_away(self, label: str) -> bool:
        for change in self.names.active_changes:
            if change.action == "merge" and len(change.old_labels) > 1:
                earlier_name = TaxonNames(self.names.changes[: change.number - 1]).get_current_name(label)
                if normalize_name(earlier_name) in map(normalize_name, change.replaced_labels):
                    return True
        return False

    def _find_undoable_change(self, change_number: int | None) -> TaxonChange:
        changes = [change for change in self.names.active_changes if change.action != "undo"]
        if not changes:
            raise UserError("No rename or merge is in effect, so there is nothing to undo.")
        if change_number is None:
            return changes[-1]
        change = next((change for change in changes if change.number == change_number), None)
        if change is None:
            raise UserError(f"No change {change_number} is in effect. `taxastream taxa history` lists them.")
        for later_change in reversed(changes):
            if later_change.number > change_number and later_change.name_keys & change.name_keys:
                raise UserError(
                    f"Change {later_change.number} depends on change {change_number}. "
                    f"Run `taxastream taxa undo {later_change.number}` first."
                )
        return change

    def _list_labels_stored_since(self, change: TaxonChange, names_after_undo: TaxonNames) -> list[str]:
        """Return the stored labels that belong to the taxon `change.new_label` only through `change`."""
        # An alert's episode and a sheet's attributes under the new name follow an undone rename too.
        annotated_labels = self._fetch_labels(
            """SELECT label FROM taxa WHERE stored_at >= $1
               UNION SELECT taxon FROM alerts WHERE stored_at >= $1""",
            change.stored_at,
        )
        candidate_labels = self._used_labels.union(annotated_labels if len(change.old_labels) == 1 else ())
        return sorted(
            label
            for label in candidate_labels
            if self._resolve_label(label).label == change.new_label
            and label not in change.old_spellings
            and names_after_undo.get_current_name(label) not in change.old_labels
        )

    def _fetch_labels(self, query: str, *parameters: object) -> list[str]:
        return [label for (label,) in self._connection.execute(query, parameters).fetchall() if label]


def _validate_new_name(text: str) -> str:
    name = clean_name(text)
    if not normalize_name(name) or not name.isprintable() or len(name) > _MAX_NAME_LENGTH:
        raise UserError(
            f"{text[:_MAX_NAME_LENGTH]!r} cannot be a taxon's name. "
            f"Give 1 to {_MAX_NAME_LENGTH} printable characters."
        )
    if normalize_name(name).strip("()") == UNCLASSIFIED:
        raise UserError(
            f"{name!r} is reserved for the images that no model has classified. Give another name."
        )
    return name


def _validate_kinds(old_taxa: Sequence[ResolvedLabel], new_taxon: ResolvedLabel) -> None:
    """Refuse a change that would release withheld images, or count images as what they are not."""
    withheld_taxa = [taxon for taxon in old_taxa if _is_withheld(taxon)]
    other_taxa = [taxon for taxon in old_taxa if not _is_withheld(taxon)]
    if withheld_taxa and other_taxa:
        raise UserError(
            f"{withheld_taxa[0].label!r} names people or vehicles, whose images are withheld, and "
            f"{other_taxa[0].label!r} does not, so they cannot be one taxon. If a kind is wrong, set it with "
            "`taxastream taxa import` first."
        )
    for taxon in withheld_taxa:
        if not _is_withheld(new_taxon) or taxon.kind == "human" != new_taxon.kind:
            raise UserError(
                f"{taxon.label!r} names people or vehicles, whose images are withheld, but the taxa sheet "
                f"makes {new_taxon.label!r} {new_taxon.kind}. Give another name."
            )
    if new_taxon.kind != "unidentified":
        for taxon in other_taxa:
            if _UNIDENTIFIED_KEY in map(normalize_name, (taxon.label, taxon.conventional_name or "")):
                raise UserError(
                    f"{taxon.label!r} also counts the images outside a model's domain, so it cannot become "
                    f"{new_taxon.label!r}, which is of the kind {new_taxon.kind}. Label its images instead."
                )


def _is_withheld(taxon: ResolvedLabel) -> bool:
    return taxon.kind == "human" or taxon.is_vehicle
