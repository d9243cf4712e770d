"""Imports and lists the `taxa` table: what users state about a label, beyond what its model records."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.catalog.renaming_resolver import RenamingResolver
from taxastream.catalog.taxa_sheet import MODEL_INDEPENDENT_FIELDS, read_sheet_fields, read_taxa_sheet
from taxastream.core.logging import warn_with_examples
from taxastream.core.workspace import Workspace
from taxastream.domain.taxon_names import TaxonNames
from taxastream.errors import UserError
from taxastream.models.manifest import Manifest
from taxastream.models.registry import ModelRegistry
from taxastream.storage.current_names import parse_taxon_changes
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.query import Connection, open_connection, run_query
from taxastream.storage.repositories.annotations import TaxonRepository
from taxastream_taxonomy.lineages import (
    NO_LINEAGE,
    RANKS,
    Lineage,
    Taxonomy,
    normalize_name,
    truncate_lineage,
)

_LISTED_ATTRIBUTES = (
    "scientific_name",
    "scientific_name_id",
    "sensitive",
    "cells_per_image",
    "biovolume_um3",
)
_LONGEST_HIERARCHY_BY_LABEL_QUERY = """
    SELECT label, arg_max(hierarchy, (length(hierarchy), hierarchy)) FILTER (hierarchy NOT NULL)
    FROM current_labels GROUP BY label ORDER BY min(stored_at), label"""


def load_label_resolver(
    connection: Connection,
    manifests: Mapping[str, Manifest],
    taxonomy_override: Taxonomy | None = None,
    *,
    load_all_manifests: Callable[[], Mapping[str, Manifest]] | None = None,
    names: TaxonNames | None = None,
) -> LabelResolver:
    """Build a resolver from `taxa` and `current_labels`, which `connection` must have.

    Args:
        load_all_manifests: For a `manifests` with only some versions. A renamed taxon inherits from all.
        names: Replaces the stored renames and merges.
    """
    taxon_rows = connection.sql("FROM taxa").to_arrow_table().to_pylist()
    person_labels = dict(connection.sql(_LONGEST_HIERARCHY_BY_LABEL_QUERY).fetchall())
    if names is None:
        names = parse_taxon_changes(connection.sql("FROM taxon_changes").to_arrow_table())
    if not names:
        return LabelResolver(manifests, taxon_rows, taxonomy_override, person_labels)
    all_manifests = load_all_manifests() if load_all_manifests else manifests
    return RenamingResolver(
        manifests, taxon_rows, taxonomy_override, person_labels, names=names, all_manifests=all_manifests
    )


def load_workspace_resolver(workspace: Workspace) -> LabelResolver:
    """Build the label resolver for all of the workspace's model versions."""
    manifests = ModelRegistry(workspace).load_manifests()
    if not any(table_exists(workspace.tables, name) for name in ("taxa", "labels", "taxon_changes")):
        return LabelResolver(manifests, [])
    with open_connection(workspace, ["taxa", "current_labels"]) as connection:
        return load_label_resolver(connection, manifests)


def describe_labels(workspace: Workspace) -> pa.Table:
    """Return the rows of `taxa list`: each label in use, with its kind, taxon and attributes."""
    resolver = load_workspace_resolver(workspace)
    versions_by_label = {
        label: version for version, manifest in resolver.manifests.items() for label in manifest.labels
    }
    newest_version = max(resolver.manifests, default=None)
    stored_labels = run_query(workspace, "SELECT label FROM current_labels UNION SELECT label FROM taxa")
    rows_by_label = {}
    for label in sorted({*versions_by_label, *stored_labels["label"].to_pylist()}, key=normalize_name):
        resolved_label = resolver.resolve_label(versions_by_label.get(label) or newest_version, label)
        taxon = resolved_label.get_taxon_at(RANKS[-1])
        row: dict[str, Any] = {
            "label": resolved_label.label,
            "kind": resolved_label.kind,
            "taxon": taxon.name if taxon.rank else None,
            "rank": taxon.rank,
        }
        row |= {name: resolved_label.attributes.get(name) for name in _LISTED_ATTRIBUTES}
        row["sensitive"] = resolved_label.is_sensitive
        rows_by_label[resolved_label.label] = row
    return pa.Table.from_pylist(list(rows_by_label.values()))


def has_taxon_attributes(path: Path) -> bool:
    """Return whether a taxonomy file also has kinds, sensitive taxa or factors, which no model stores."""
    with suppress(UserError):  # iNaturalist's categories are not a sheet.
        return not read_sheet_fields(path).isdisjoint(MODEL_INDEPENDENT_FIELDS)
    return False


def import_taxa(workspace: Workspace, path: Path) -> int:
    """Store a sheet of taxa, and return its row count. A field without a column keeps its value."""
    rows = read_taxa_sheet(path)
    resolver = load_workspace_resolver(workspace)
    if resolver.manifests:
        warn_with_examples(
            [row["label"] for row in rows if not resolver.is_known_label(row["label"])],
            "rows name nothing that a model knows, and are added as new taxa; check their spelling",
        )
    warn_with_examples(
        [row["label"] for row in rows if _is_sensitivity_inherited(row, rows, resolver)],
        "rows cannot remove `sensitive`, which the taxon has under another of its names; "
        "set it to false there too, by the names in `taxastream taxa history`",
    )
    for row in rows:
        if any(rank in row for rank in RANKS):
            row |= dict(zip(RANKS, _complete_lineage(row, resolver), strict=True))
    store_taxa(workspace, rows)
    return len(rows)


def store_taxa(workspace: Workspace, rows: list[dict[str, Any]]) -> None:
    """Merge partial rows into the `taxa` table, by `label_key`."""
    TaxonRepository(workspace.tables).merge_rows(rows)


def _is_sensitivity_inherited(
    row: dict[str, Any], rows: list[dict[str, Any]], resolver: LabelResolver
) -> bool:
    """Return whether `row` clears `sensitive` while a former or later name of its taxon keeps the flag."""
    if row.get("sensitive") is not False:
        return False
    cleared_keys = {other_row["label_key"] for other_row in rows if other_row.get("sensitive") is False}
    return any(
        resolver.get_stated_attributes(name).get("sensitive") and normalize_name(name) not in cleared_keys
        for name in resolver.names.list_stored_names(row["label"])
    )


def _complete_lineage(row: dict[str, Any], resolver: LabelResolver) -> Lineage:
    """Fill the ranks that the sheet has no column for, from the label's previous lineage.

    A label that moves to another taxon takes that taxon's known ancestors and loses its former descendants.
    """
    label = row["label"]
    versions = [version for version in resolver.manifests if _is_label_in_model(resolver, version, label)]
    previous_lineage = resolver.resolve_label(max(versions, default=None), label).lineage
    lineage = [row.get(rank) for rank in RANKS]
    named_depths = [depth for depth, name in enumerate(lineage) if name]
    if not named_depths:
        # Only a sheet that has every rank can erase a lineage.
        return NO_LINEAGE if all(rank in row for rank in RANKS) else previous_lineage

    finest_depth = named_depths[-1]
    finest_name = row[RANKS[finest_depth]]
    previous_name = previous_lineage[finest_depth] or finest_name
    is_moved = normalize_name(previous_name) != normalize_name(finest_name)
    candidates = [] if is_moved else [previous_lineage]
    candidates += [resolver.get_ancestors(row[RANKS[depth]], depth) for depth in reversed(named_depths)]
    if is_moved and len(named_depths) == 1 and not any(candidates[0]):
        # A name that is new to every lineage is a corrected spelling or a synonym, so its ancestors stay.
        candidates.append(truncate_lineage(previous_lineage, finest_depth))
    for depth, rank in enumerate(RANKS):
        if rank not in row:
            lineage[depth] = next((candidate[depth] for candidate in candidates if candidate[depth]), None)
    return tuple(lineage)


def _is_label_in_model(resolver: LabelResolver, version: str, label: str) -> bool:
    class_names = map(resolver.names.get_current_name, resolver.manifests[version].labels)
    return resolver.resolve_label(version, label).label in class_names
