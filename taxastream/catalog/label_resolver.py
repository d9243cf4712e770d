"""Resolves a label to its taxon, from the models' taxonomies, the `taxa` table and people's labels.

Counts, exports, alerts, the console, imports and retraining all resolve labels here, so they agree on which
spellings are one taxon and on which labels are people.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from taxastream.domain.label_kinds import LabelKind, infer_label_kind, is_vehicle_label
from taxastream.domain.person_terms import is_camera_handling_label
from taxastream.domain.scientific_names import (
    ANIMAL_KINGDOM_NAMES,
    infer_is_animal,
    infer_scientific_name,
    is_life_stage_or_part,
    parse_label,
    remove_possible_author,
    repair_stored_name_id,
)
from taxastream.domain.taxon_names import TaxonNames
from taxastream.models.manifest import Manifest
from taxastream_taxonomy.lineages import (
    NO_LINEAGE,
    RANKS,
    Lineage,
    Taxonomy,
    get_finest_name,
    normalize_name,
    truncate_lineage,
)
from taxastream_taxonomy.rollup import Taxon, roll_up_label

_GENUS_INDEX = RANKS.index("genus")
_EMPTY_LABEL = re.compile("empty|blank|nothing|no.animal|false.trigger|misfire|background", re.IGNORECASE)

TaxonRow = Mapping[str, Any]
"""A row of the `taxa` table."""


@dataclass(frozen=True)
class ResolvedLabel:
    label: str
    """The current name, in its canonical spelling: a model's, else the `taxa` table's, else the simplest."""
    lineage: Lineage
    kind: LabelKind
    is_sensitive: bool
    attributes: Mapping[str, Any]
    """From the `taxa` table: the label's own, or else its nearest ancestor's."""
    conventional_name: str | None = None
    """For a renamed taxon, the former name whose words decide the properties below."""

    @property
    def is_camera_handling(self) -> bool:
        """A label such as `Setup`. Its kind is `human`, though nobody may be in the picture."""
        return self.kind == "human" and is_camera_handling_label(self.conventional_name or self.label)

    @property
    def is_vehicle(self) -> bool:
        return self.kind == "non-living" and is_vehicle_label(self.conventional_name or self.label)

    @property
    def is_empty(self) -> bool:
        """Whether the label says that a frame shows nothing."""
        return bool(_EMPTY_LABEL.fullmatch(self.conventional_name or self.label))

    def get_taxon_at(self, rank: str | None) -> Taxon:
        """Roll the label up to `rank`. With None it keeps its name, and gets its finest known rank."""
        non_living = frozenset([self.label] if self.kind == "non-living" else [])
        taxonomy = Taxonomy({self.label: self.lineage}, non_living)
        taxon = roll_up_label(taxonomy, self.label, rank or RANKS[-1])
        return taxon if rank else Taxon(self.label, taxon.rank, taxon.ancestors, is_label=True)


class LabelResolver:
    """Knows of no rename or merge. `catalog.taxa` loads a `RenamingResolver` if the workspace has any."""

    names = TaxonNames()

    def __init__(
        self,
        manifests: Mapping[str, Manifest],
        taxon_rows: Iterable[TaxonRow],
        taxonomy_override: Taxonomy | None = None,
        person_labels: Mapping[str, str | None] | None = None,
    ) -> None:
        """Index all known names.

        Args:
            manifests: By model version.
            taxonomy_override: Takes precedence over all stored lineages.
            person_labels: The hierarchy of each label that people have given, oldest label first.
        """
        self.manifests = manifests
        taxonomy_override = taxonomy_override or Taxonomy({})
        self._rows_by_label_key = {row["label_key"]: row for row in taxon_rows}
        self._non_living_keys = {normalize_name(label) for label in taxonomy_override.non_living}
        self._stated_lineages: dict[str, Lineage] = {}
        for key, row in self._rows_by_label_key.items():
            if any(lineage := tuple(row[rank] for rank in RANKS)):
                self._stated_lineages[key] = lineage
        self._stated_lineages |= {
            normalize_name(label): lineage for label, lineage in taxonomy_override.lineages.items()
        }
        self._lineages_by_name = self._index_lineages_by_name()
        self._model_spellings: dict[str | None, dict[str, str]] = {}
        self._person_labels = person_labels or {}
        self._homonym_keys = self._find_homonyms()

        self._rows_by_taxon_key: dict[str, list[TaxonRow]] = defaultdict(list)
        for row in sorted(self._rows_by_label_key.values(), key=lambda row: row["label_key"]):
            self._rows_by_taxon_key[self._get_taxon_key(row["label"])].append(row)
        self._hierarchies: dict[str, str] = {}
        for label, hierarchy in self._person_labels.items():
            key = self._get_taxon_key(label)
            if hierarchy and len(hierarchy) > len(self._hierarchies.get(key, "")):
                self._hierarchies[key] = hierarchy
        self._shared_spellings = self._index_shared_spellings()

    @property
    def has_ranks(self) -> bool:
        return bool(self._lineages_by_name)

    def is_known_label(self, label: str) -> bool:
        """Return whether a model, a lineage or the `taxa` table has this taxon, in any spelling."""
        keys = {normalize_name(label), self._get_taxon_key(label)}
        indexes: list[Container[str]] = [self._rows_by_taxon_key, self._lineages_by_name]
        indexes += map(self._get_model_spellings, self.manifests)
        return any(key in index for key in keys for index in indexes)

    def has_own_lineage(self, label: str) -> bool:
        """Return whether a model or a sheet gives `label` a lineage, or has it as a name in one."""
        key = normalize_name(label)
        if key in self._stated_lineages or self._get_taxon_key(label) in self._lineages_by_name:
            return True
        return any(
            normalize_name(name) == key and any(lineage)
            for manifest in self.manifests.values()
            for name, lineage in manifest.lineages.items()
        )

    def get_stated_attributes(self, label: str) -> dict[str, Any]:
        """Return the values that the `taxa` table has for this name itself, in any spelling."""
        return _coalesce_rows(self._get_taxon_rows([label], [self._get_taxon_key(label)]))

    def list_known_names(self) -> list[str]:
        """Return the labels of all models and of the `taxa` table, and every name in their lineages."""
        labels = {label for manifest in self.manifests.values() for label in manifest.labels}
        taxon_names = {
            get_finest_name(lineage) for lineages in self._lineages_by_name.values() for lineage in lineages
        }
        return sorted(labels | taxon_names | {row["label"] for row in self._rows_by_label_key.values()})

    def list_person_labels(self) -> list[str]:
        """Return the current name of each label that people have given."""
        return sorted(set(map(self.names.get_current_name, self._person_labels)))

    def list_former_members(self, name: str) -> list[str]:
        """Return the current names of the taxa that a rename or a merge has moved out of the taxon `name`."""
        return []

    def get_ancestors(self, name: str, depth: int) -> Lineage:
        """Return the lineage that ends with `name` at the rank `RANKS[depth]`, if exactly one is known."""
        lineages = [
            lineage
            for lineage in self._lineages_by_name.get(normalize_name(name), ())
            if lineage[depth] and not any(lineage[depth + 1 :]) and any(lineage[:depth])
        ]
        return lineages[0] if len(lineages) == 1 else NO_LINEAGE

    def resolve_label(self, version: str | None, label: str, hierarchy: str | None = None) -> ResolvedLabel:
        """Resolve a label of the model `version`, or a person's label on one of that model's images."""
        manifest = self.manifests.get(version or "")
        taxon_key = self._get_taxon_key(label, hierarchy)
        model_spellings = self._get_model_spellings(version)
        spelling = model_spellings.get(normalize_name(label)) or model_spellings.get(taxon_key)
        if not spelling:
            spelling = self._shared_spellings.get(taxon_key, label)
            spelling = model_spellings.get(normalize_name(spelling), spelling)
        spelling_key = self._get_taxon_key(spelling, hierarchy)
        # Every spelling of a taxon must get the same lineage and kind, so they share one hierarchy.
        hierarchy = self._hierarchies.get(spelling_key) or self._hierarchies.get(taxon_key) or hierarchy

        taxon_rows = self._get_taxon_rows([spelling, label], [spelling_key, taxon_key])
        lineage = self._resolve_lineage(manifest, spelling, taxon_rows, hierarchy)
        attributes = self._collect_attributes(spelling, taxon_rows, lineage, hierarchy)
        kind = self._resolve_kind(manifest, spelling, taxon_rows, lineage, hierarchy)
        is_sensitive = any(row["sensitive"] for row in taxon_rows) or self._has_sensitive_name(
            [
                *lineage,
                attributes["scientific_name"],
                parse_label(spelling).name,
                *(hierarchy or "").split(">"),
            ]
        )
        return ResolvedLabel(spelling, lineage, kind, is_sensitive, attributes)

    def _index_lineages_by_name(self) -> dict[str, set[Lineage]]:
        """Map each name in any lineage to the lineages that end with it."""
        lineages = set(self._stated_lineages.values())
        for manifest in self.manifests.values():
            lineages.update(manifest.lineages.values())
        lineages_by_name = defaultdict(set)
        for lineage in lineages:
            for depth, name in enumerate(lineage, start=1):
                if name:
                    lineages_by_name[normalize_name(name)].add(truncate_lineage(lineage, depth))
        return dict(lineages_by_name)

    def _find_homonyms(self) -> set[str]:
        """Return the names that people's labels use under several parents, as for two unrelated taxa."""
        parents_by_name: dict[str, dict[str, bool | None]] = defaultdict(dict)
        for label, hierarchy in self._person_labels.items():
            parsed = parse_label(label)
            if parsed.parent:
                parents_by_name[normalize_name(parsed.name)][normalize_name(parsed.parent)] = infer_is_animal(
                    parsed, hierarchy
                )
        return {
            key
            for key, kingdoms in parents_by_name.items()
            if len(kingdoms) > 1 and set(kingdoms.values()) not in ({True}, {False})
        }

    def _get_taxon_key(self, label: str, hierarchy: str | None = None) -> str:
        """Return a key that is equal for all spellings of one taxon."""
        parsed = parse_label(label)
        key = normalize_name(parsed.name)
        if not parsed.parent:
            species_key = normalize_name(remove_possible_author(parsed.name))
            return species_key if species_key in self._lineages_by_name else key
        # An animal and a non-animal may share a name: Ctenophora is also a diatom.
        is_animal = infer_is_animal(parsed, self._person_labels.get(label) or hierarchy)
        kingdoms = {
            normalize_name(lineage[0]) for lineage in self._lineages_by_name.get(key, ()) if lineage[0]
        }
        if is_animal is not None and kingdoms:
            is_same_taxon = all((kingdom in ANIMAL_KINGDOM_NAMES) == is_animal for kingdom in kingdoms)
        else:
            is_same_taxon = key not in self._homonym_keys
        return key if is_same_taxon else normalize_name(label)

    def _get_model_spellings(self, version: str | None) -> dict[str, str]:
        """Map keys to a model's labels: by their own name, and by a species that only one stands for."""
        if version not in self._model_spellings:
            manifest = self.manifests.get(version or "")
            self._model_spellings[version] = self._index_model_spellings(manifest) if manifest else {}
        return self._model_spellings[version]

    def _index_model_spellings(self, manifest: Manifest) -> dict[str, str]:
        taxonomy = manifest.taxonomy
        species_by_label = {
            label: (self._stated_lineages.get(normalize_name(label)) or taxonomy.get_lineage(label))[-1]
            for label in manifest.labels
            if label not in taxonomy.non_living
        }
        labels_by_taxon = defaultdict(list)
        for label in manifest.labels:
            labels_by_taxon[self._get_taxon_key(label)].append(label)
        spellings = _index_labels_by_species(species_by_label)
        spellings |= {key: labels[0] for key, labels in labels_by_taxon.items() if len(labels) == 1}
        return spellings | {normalize_name(label): label for label in manifest.labels}

    def _index_shared_spellings(self) -> dict[str, str]:
        """Choose the spelling of each taxon, for the models that have no label for it."""
        model_labels = [
            label for version in sorted(self.manifests)[::-1] for label in self.manifests[version].labels
        ]
        taxa_labels = [row["label"] for rows in self._rows_by_taxon_key.values() for row in rows]
        spellings: dict[str, str] = {}
        for labels in (model_labels, taxa_labels):
            for label in sorted(labels, key=self._has_qualifier):
                spellings.setdefault(self._get_taxon_key(label), label)
        species_by_label = {
            row["label"]: parse_label(row["scientific_name"] or row["species"] or "").name
            for row in self._rows_by_label_key.values()
            if row["living"] is not False
        }
        for key, label in _index_labels_by_species(species_by_label).items():
            spellings.setdefault(key, spellings[self._get_taxon_key(label)])
            if key in self._hierarchies:
                self._hierarchies.setdefault(self._get_taxon_key(label), self._hierarchies[key])
        for label in sorted(self._person_labels, key=self._has_qualifier):
            spellings.setdefault(self._get_taxon_key(label), label)
        return spellings

    def _has_qualifier(self, label: str) -> bool:
        return self._get_taxon_key(label) != normalize_name(label)

    def _get_taxon_rows(self, labels: Iterable[str], taxon_keys: Iterable[str]) -> list[TaxonRow]:
        """Return the rows of one taxon, with those of the exact spellings first."""
        exact_rows = [
            self._rows_by_label_key[key]
            for key in map(normalize_name, labels)
            if key in self._rows_by_label_key
        ]
        return exact_rows + [row for key in taxon_keys for row in self._rows_by_taxon_key.get(key, ())]

    def _resolve_lineage(
        self, manifest: Manifest | None, label: str, taxon_rows: list[TaxonRow], hierarchy: str | None
    ) -> Lineage:
        candidates = [
            self._stated_lineages.get(normalize_name(label)),
            manifest.lineages.get(label) if manifest else None,
        ]
        candidates += [self._stated_lineages.get(row["label_key"]) for row in taxon_rows]
        for lineage in candidates:
            if lineage and any(lineage):
                return lineage
        return self._infer_lineage(label, hierarchy)

    def _infer_lineage(self, label: str, hierarchy: str | None) -> Lineage:
        """Derive a lineage for a label that no model has, from the finest of its names that is known."""
        parsed = parse_label(label)
        child, _, parent = parsed.name.partition("<")
        genus, _, epithet = child.replace("_", " ").partition(" ")
        is_binomial = (
            epithet.isalpha() and epithet not in ("sp", "spp") and not is_life_stage_or_part(epithet)
        )
        taxon_key = self._get_taxon_key(label, hierarchy)
        names = [taxon_key, child]
        if is_binomial or is_life_stage_or_part(epithet):
            names.append(genus)
        names += [parsed.parent or parent, *reversed((hierarchy or "").split(">"))]
        if parsed.parent and taxon_key == normalize_name(label):
            # A known lineage of this name is that of its homonym.
            names = [name for name in names if normalize_name(name) != normalize_name(child)]

        nearest = self._find_first_unambiguous_lineage(names)
        is_known_genus = nearest[_GENUS_INDEX] == genus.capitalize()
        if is_binomial and not nearest[-1] and (is_known_genus or infer_scientific_name(label, hierarchy)):
            return (*nearest[:_GENUS_INDEX], genus.capitalize(), f"{genus} {epithet}".capitalize())
        return nearest

    def _find_first_unambiguous_lineage(self, names: Iterable[str]) -> Lineage:
        for name in names:
            lineages = self._lineages_by_name.get(normalize_name(name), ())
            if len(lineages) == 1:
                return next(iter(lineages))
        return NO_LINEAGE

    def _collect_attributes(
        self, label: str, taxon_rows: list[TaxonRow], lineage: Lineage, hierarchy: str | None
    ) -> dict[str, Any]:
        ancestor_keys = [normalize_name(name) for name in reversed(lineage) if name]
        attributes = _coalesce_rows([*taxon_rows, *self._get_taxon_rows([], ancestor_keys)])
        # A genus's name and id are not those of its species.
        taxon_attributes = _coalesce_rows(taxon_rows)
        name = taxon_attributes.get("scientific_name") or infer_scientific_name(label, hierarchy)
        name_id = taxon_attributes.get("scientific_name_id")
        return attributes | {
            "scientific_name": name,
            "scientific_name_id": name_id and repair_stored_name_id(name_id),
        }

    def _resolve_kind(
        self,
        manifest: Manifest | None,
        label: str,
        taxon_rows: list[TaxonRow],
        lineage: Lineage,
        hierarchy: str | None,
    ) -> LabelKind:
        attributes = _coalesce_rows(taxon_rows)
        if "kind" in attributes:
            return attributes["kind"]
        kind = infer_label_kind(label, hierarchy)
        genera = (lineage[_GENUS_INDEX] or "", attributes.get("scientific_name", "").partition(" ")[0])
        if kind == "human" or "homo" in map(normalize_name, genera):
            return "human"
        if "living" in attributes:
            if not attributes["living"]:
                return "non-living"
            if kind == "non-living":
                return "organism"
        elif normalize_name(label) in self._non_living_keys or (
            manifest and label in manifest.taxonomy.non_living
        ):
            return "non-living"
        return "organism" if kind == "unidentified" and any(lineage) else kind

    def _has_sensitive_name(self, names: Iterable[str | None]) -> bool:
        keys = {normalize_name(name) for name in names if name}
        # The first word of a binomial is its genus.
        keys |= {key.partition(" ")[0] for key in keys}
        return any(row["sensitive"] for row in self._get_taxon_rows([], keys))


def _coalesce_rows(rows: list[TaxonRow]) -> dict[str, Any]:
    """Take each column from the first row that has a value."""
    return {column: value for row in reversed(rows) for column, value in row.items() if value is not None}


def _index_labels_by_species(species_by_label: Mapping[str, str | None]) -> dict[str, str]:
    """Map each species to its label, if it has exactly one that is not narrower, as `deer_fawn` is."""
    labels_by_species = defaultdict(list)
    for label, species in species_by_label.items():
        is_whole_organism = not is_life_stage_or_part(label) and infer_label_kind(label) != "non-living"
        if species and " " in species and is_whole_organism:
            labels_by_species[normalize_name(species)].append(label)
    return {key: labels[0] for key, labels in labels_by_species.items() if len(labels) == 1}
