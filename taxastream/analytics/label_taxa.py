"""The rows of the relations that map labels to taxa."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from taxastream.analytics.session import UNCLASSIFIED_LABEL, AnalysisSession
from taxastream.catalog.label_resolver import ResolvedLabel
from taxastream.catalog.taxa import load_label_resolver
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.domain.label_kinds import UNCLASSIFIED
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream_taxonomy.lineages import normalize_name
from taxastream_taxonomy.rollup import Taxon

_FACTOR_ATTRIBUTES = {"cells": "cells_per_image", "biovolume": "biovolume_um3"}


class _ReportedTaxon(NamedTuple):
    """The columns of `reported_taxa`. Labels that agree in all of them are counted together."""

    name: str
    rank: str | None
    kind: str
    path: str
    lineage: str


def find_duplicate_labels(session: AnalysisSession) -> list[tuple[str]]:
    """Return the rows of `duplicate_labels`. The label with the highest individual count is no duplicate."""
    if not session.has_rows("SELECT image_id FROM current_labels GROUP BY ALL HAVING count(*) > 1"):
        return []
    rows = session.query_rows("multiple_labels")
    label_keys = {(version, label) for _, _, version, label in rows}
    manifests = ModelRegistry(session.workspace).load_manifests({version for version, _ in label_keys})
    resolver = load_label_resolver(session.connection, manifests)
    canonical_labels = {key: resolver.resolve_label(*key).label for key in label_keys}

    duplicate_rows = []
    seen_image_labels = set()
    for label_id, image_id, version, label in rows:
        image_label = (image_id, canonical_labels[version, label])
        if image_label in seen_image_labels:
            duplicate_rows.append((label_id,))
        seen_image_labels.add(image_label)
    return duplicate_rows


def build_deployment_model_rows(session: AnalysisSession) -> list[tuple[str, str]]:
    rows = session.fetch_rows("SELECT DISTINCT deployment, model_version FROM unfiltered_tallies")
    used_versions = {version for _, version in rows}
    registry = ModelRegistry(session.workspace)
    for name in session.fetch_column(
        "SELECT deployment FROM sites ANTI JOIN unfiltered_tallies USING (deployment)"
    ):
        model_versions = registry.list_versions(
            session.declared_deployments[name].model or DEFAULT_MODEL_NAME
        )
        assumed_versions = used_versions.intersection(model_versions) or model_versions[:1]
        rows += [(name, version) for version in assumed_versions]
    return rows


def build_resolved_label_rows(session: AnalysisSession) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `resolved_labels`.

    Raises:
        UserError: The selection has a rank, and no label has a lineage.
    """
    resolver = session.label_resolver
    selection = session.selection
    # The audit's strata need the model's label even where people have replaced it on every image.
    tallied_labels = session.fetch_rows(
        """SELECT model_version, label FROM unfiltered_tallies WHERE label NOT NULL
           UNION SELECT model_version, model_label FROM unfiltered_tallies WHERE model_label NOT NULL"""
    )
    unclassified_key = ("", UNCLASSIFIED_LABEL)
    has_unclassified_images = unclassified_key in tallied_labels
    if has_unclassified_images:
        tallied_labels.remove(unclassified_key)
    if selection.rank and tallied_labels and not resolver.has_ranks:
        cause = "the model was trained without a taxonomy, so its" if resolver.manifests else "the"
        raise UserError(
            f"Cannot roll up to the rank {selection.rank!r}: {cause} labels have no ranks. "
            "Pass a taxonomy as --taxonomy, or store one with `taxastream taxa import`."
        )
    learned_labels = {
        (version, label) for version, manifest in resolver.manifests.items() for label in manifest.labels
    }
    taxon_ids: dict[_ReportedTaxon, int] = {}
    for version, label in sorted(learned_labels.union(tallied_labels), key=str):
        resolved_label = resolver.resolve_label(version, label)
        taxon = _build_reported_taxon(resolved_label, selection.rank)
        yield (
            version,
            label,
            taxon_ids.setdefault(taxon, len(taxon_ids)),
            _get_species_name(resolved_label),
            taxon.kind,
            resolved_label.is_sensitive,
            _get_measure_factor(resolved_label, selection.measure),
            (version, label) in learned_labels,
            taxon.name,
            taxon.rank,
            taxon.path,
            taxon.lineage,
        )
    if has_unclassified_images:
        yield _build_unclassified_row(len(taxon_ids), selection.measure)


def _build_unclassified_row(taxon_id: int, measure: str) -> tuple[Any, ...]:
    """Return the placeholder's row. It bypasses the resolver, so that no taxon or rename can claim it."""
    measure_factor = 1.0 if measure == "images" else None
    path = f"{UNCLASSIFIED_LABEL}/"
    label_columns = ("", UNCLASSIFIED_LABEL, taxon_id, UNCLASSIFIED_LABEL, UNCLASSIFIED)
    return (*label_columns, False, measure_factor, False, UNCLASSIFIED, None, path, path)


def _build_reported_taxon(resolved_label: ResolvedLabel, selected_rank: str | None) -> _ReportedTaxon:
    taxon = resolved_label.get_taxon_at(selected_rank)
    path = _format_taxon_path(taxon)
    if selected_rank:
        return _ReportedTaxon(taxon.name, taxon.rank, resolved_label.kind, path, lineage=path)
    finest_taxon = resolved_label.get_taxon_at("species")
    rank = taxon.rank if _is_name_of_taxon(taxon.name, finest_taxon) else None
    return _ReportedTaxon(taxon.name, rank, resolved_label.kind, path, _format_taxon_path(finest_taxon))


def _format_taxon_path(taxon: Taxon) -> str:
    return "".join(f"{name}/" for name in (*taxon.ancestors, taxon.name) if name)


def _is_name_of_taxon(label: str, taxon: Taxon) -> bool:
    """A common name can stand for a species, but a life stage such as `nauplius` is not its genus."""
    return taxon.rank == "species" or normalize_name(label.partition("<")[0]) == normalize_name(taxon.name)


def _get_species_name(resolved_label: ResolvedLabel) -> str:
    """Males and females are one species, but two labels of one family are not, so those keep their label."""
    finest_taxon = resolved_label.get_taxon_at("species")
    return finest_taxon.name if finest_taxon.rank == "species" else resolved_label.label


def _get_measure_factor(resolved_label: ResolvedLabel, measure: str) -> float | None:
    if measure == "images":
        return 1.0
    return resolved_label.attributes.get(_FACTOR_ATTRIBUTES[measure])
