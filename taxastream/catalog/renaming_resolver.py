"""Resolves labels through renames and merges. A new name inherits from the taxa that it replaces.

Nothing is copied when a name changes. The inheritance is computed from the log, so an undo restores it, and
a later `taxa import` under either name still applies.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from taxastream.catalog.label_resolver import LabelResolver, ResolvedLabel, TaxonRow
from taxastream.domain.label_kinds import LabelKind
from taxastream.domain.taxon_names import TaxonNames
from taxastream.models.manifest import Manifest
from taxastream_taxonomy.lineages import Lineage, Taxonomy, find_common_lineage, normalize_name

_FACTOR_ATTRIBUTES = ("cells_per_image", "biovolume_um3")
_NAME_ATTRIBUTES = ("scientific_name", "scientific_name_id")


class RenamingResolver(LabelResolver):
    def __init__(
        self,
        manifests: Mapping[str, Manifest],
        taxon_rows: Iterable[TaxonRow],
        taxonomy_override: Taxonomy | None,
        person_labels: Mapping[str, str | None],
        *,
        names: TaxonNames,
        all_manifests: Mapping[str, Manifest],
    ) -> None:
        """Apply the active changes of `names`. The other arguments are those of `LabelResolver`.

        Args:
            all_manifests: A former taxon's lineage may be only in a version that `manifests` lacks.
        """
        taxon_rows = list(taxon_rows)
        super().__init__(manifests, taxon_rows, taxonomy_override, person_labels)
        self.names = names
        self._stored_resolver = LabelResolver(all_manifests, taxon_rows, taxonomy_override, person_labels)
        self._versions_by_class_key = {
            normalize_name(label): version
            for version in sorted(all_manifests)
            for label in all_manifests[version].labels
        }
        self._replays_by_log_length: dict[int, dict[str, ResolvedLabel]] = {}
        self._taxa_by_key = self._replay_changes(len(names.changes))

    def is_known_label(self, label: str) -> bool:
        return self.names.find_current_name(label) is not None or super().is_known_label(label)

    def list_known_names(self) -> list[str]:
        current_names = set(map(self.names.get_current_name, super().list_known_names()))
        return sorted(current_names.union(self.names.current_names.values()))

    def list_former_members(self, name: str) -> list[str]:
        def is_member(taxon: ResolvedLabel) -> bool:
            return normalize_name(name) in map(normalize_name, filter(None, taxon.lineage))

        current_names = {
            current_name
            for label, current_name in self.names.current_names.items()
            if is_member(self._resolve_stored_name(label))
            and not is_member(self._taxa_by_key[normalize_name(current_name)])
        }
        return sorted(current_names)

    def resolve_label(self, version: str | None, label: str, hierarchy: str | None = None) -> ResolvedLabel:
        stored = super().resolve_label(version, label, hierarchy)
        spellings = [label, stored.label]
        # `Ceratium sp.` follows `ceratium`, unless it is a class of its own.
        if normalize_name(stored.label) not in self._versions_by_class_key:
            spellings.append(self._get_taxon_key(label, hierarchy))
        current_name = next(filter(None, map(self.names.find_current_name, spellings)), None)
        if current_name is None:
            return stored

        taxon = self._taxa_by_key[normalize_name(current_name)]
        # Merged classes keep their own factors, unless the new name has one.
        factors = _select_stated_values(stored.attributes, _FACTOR_ATTRIBUTES)
        taxon = replace(
            taxon,
            attributes=factors | dict(taxon.attributes),
            is_sensitive=taxon.is_sensitive or stored.is_sensitive,
        )
        # `hierarchy` or this version's lineage may be all that makes the label a person.
        if stored.kind == "human" != taxon.kind and "kind" not in self.get_stated_attributes(current_name):
            return replace(taxon, kind="human", conventional_name=stored.label)
        return taxon

    def _replay_changes(self, log_length: int) -> dict[str, ResolvedLabel]:
        """Return the changed taxa by normalized name, after the first `log_length` rows of the log."""
        if log_length in self._replays_by_log_length:
            return self._replays_by_log_length[log_length]
        taxa: dict[str, ResolvedLabel] = {}
        for change in TaxonNames(self.names.changes[:log_length]).active_changes:
            assert change.new_label is not None
            new_key = normalize_name(change.new_label)
            old_taxa = {}
            for label in change.old_labels:
                old_key = normalize_name(label)
                old_taxa[old_key] = taxa.pop(old_key) if old_key in taxa else self._resolve_stored_name(label)
            if old_taxa:
                taxa[new_key] = self._combine_taxa(
                    change.new_label, [*old_taxa.values()], old_taxa.get(new_key)
                )
            else:
                # The name of an undone merge is still in use, and stays what it was before the undo.
                taxa[new_key] = self._replay_changes(change.number - 1)[new_key]
        self._replays_by_log_length[log_length] = taxa
        return taxa

    def _resolve_stored_name(self, label: str) -> ResolvedLabel:
        """Resolve `label` without any change, by the newest model version that has it as a class."""
        version = self._versions_by_class_key.get(normalize_name(label))
        return self._stored_resolver.resolve_label(version, label)

    def _combine_taxa(
        self, new_label: str, old_taxa: Sequence[ResolvedLabel], target: ResolvedLabel | None
    ) -> ResolvedLabel:
        """Return the taxon that replaces `old_taxa`. `target` is the one that has `new_label` already."""
        new_taxon = self._resolve_stored_name(new_label)
        stated_attributes = self.get_stated_attributes(new_label)
        lineage = self._choose_lineage(new_taxon, old_taxa, target)

        attributes: dict[str, Any] = {name: new_taxon.attributes[name] for name in _NAME_ATTRIBUTES}
        # A scientific name holds only for the lineage that it was given with.
        inherited_taxa = [target] if target else old_taxa
        has_same_lineage = all(taxon.lineage == lineage for taxon in inherited_taxa)
        if has_same_lineage and "scientific_name" not in stated_attributes:
            attributes |= _find_common_values(inherited_taxa, _NAME_ATTRIBUTES)
        attributes |= _select_stated_values(new_taxon.attributes, stated_attributes.keys() & _NAME_ATTRIBUTES)
        attributes |= _find_common_values(inherited_taxa, _FACTOR_ATTRIBUTES)
        attributes |= _select_stated_values(stated_attributes, _FACTOR_ATTRIBUTES)

        kind = _choose_kind(new_taxon, stated_attributes, old_taxa, target)
        if "kind" in stated_attributes or any("kind" in taxon.attributes for taxon in old_taxa):
            attributes["kind"] = kind
        is_sensitive = (
            new_taxon.is_sensitive
            or any(taxon.is_sensitive for taxon in old_taxa)
            or self._has_sensitive_name([*lineage, attributes["scientific_name"]])
        )
        conventional_name = _choose_conventional_name(new_taxon, old_taxa, kind)
        return ResolvedLabel(new_label, lineage, kind, is_sensitive, attributes, conventional_name)

    def _choose_lineage(
        self, new_taxon: ResolvedLabel, old_taxa: Sequence[ResolvedLabel], target: ResolvedLabel | None
    ) -> Lineage:
        """Prefer what is known of the new name itself to the common ancestor of `old_taxa`."""
        if any(new_taxon.lineage) and self._stored_resolver.has_own_lineage(new_taxon.label):
            return new_taxon.lineage
        if target and any(target.lineage):
            return target.lineage
        # A binomial that is replaced by another of a known genus is a new species name, not a new label.
        are_binomials = all(
            normalize_name(taxon.lineage[-1] or "") == normalize_name(taxon.label) for taxon in old_taxa
        )
        common_lineage = find_common_lineage([taxon.lineage for taxon in old_taxa])
        if (are_binomials and new_taxon.lineage[-1]) or not any(common_lineage):
            return new_taxon.lineage
        return common_lineage


def _choose_kind(
    new_taxon: ResolvedLabel,
    stated_attributes: Mapping[str, Any],
    old_taxa: Sequence[ResolvedLabel],
    target: ResolvedLabel | None,
) -> LabelKind:
    """Return the kind of a new name. `new_taxon` is its resolution without any change."""
    old_kinds = {taxon.kind for taxon in old_taxa}
    if "kind" in stated_attributes:
        return new_taxon.kind
    if "human" in (new_taxon.kind, *old_kinds):
        return "human"
    if target:
        return new_taxon.kind if "living" in stated_attributes else target.kind
    if len(old_kinds) > 1 or "living" in stated_attributes:
        return new_taxon.kind
    # Where only its words gave the old name a kind, the new name may say more, as `detritus` does.
    is_old_kind_established = any(
        "kind" in taxon.attributes or any(taxon.lineage) or taxon.is_vehicle for taxon in old_taxa
    )
    is_identified = old_kinds == {"unidentified"} and any(new_taxon.lineage)
    if not is_old_kind_established and (new_taxon.kind != "organism" or is_identified):
        return new_taxon.kind
    return old_taxa[0].kind


def _choose_conventional_name(
    new_taxon: ResolvedLabel, old_taxa: Sequence[ResolvedLabel], kind: LabelKind
) -> str:
    """Return the name that protects most: a person's before `Setup`, and a vehicle's before any other."""
    candidates = [taxon for taxon in old_taxa if taxon.kind == kind]
    if new_taxon.kind == kind and (not candidates or kind == "human" or new_taxon.is_vehicle):
        candidates.append(new_taxon)
    if not candidates:
        return new_taxon.label
    chosen = min(
        candidates, key=lambda taxon: (taxon.is_camera_handling, not taxon.is_vehicle, taxon.is_empty)
    )
    return chosen.conventional_name or chosen.label


def _find_common_values(taxa: Sequence[ResolvedLabel], attribute_names: Iterable[str]) -> dict[str, Any]:
    """Return those of `attribute_names` for which all `taxa` have one value."""
    values = _select_stated_values(taxa[0].attributes, attribute_names)
    return {
        name: value
        for name, value in values.items()
        if all(taxon.attributes.get(name) == value for taxon in taxa)
    }


def _select_stated_values(attributes: Mapping[str, Any], attribute_names: Iterable[str]) -> dict[str, Any]:
    return {name: attributes[name] for name in attribute_names if attributes.get(name) is not None}
