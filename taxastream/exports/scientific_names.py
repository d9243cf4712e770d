"""The scientific name under which each label is published."""

from typing import NamedTuple

from taxastream.analytics.session import UNCLASSIFIED_LABEL, AnalysisSession
from taxastream.analytics.sql_session import Rows
from taxastream.catalog.label_resolver import ResolvedLabel
from taxastream.domain.label_kinds import UNCLASSIFIED
from taxastream_taxonomy.lineages import NO_LINEAGE, RANKS, Lineage, get_finest_name, truncate_lineage

MISSING_NAME_REMEDY = "give it a scientific_name or a lineage with `taxastream taxa import`"
_UNCLASSIFIED_RESOLUTION = ResolvedLabel(
    UNCLASSIFIED_LABEL,
    NO_LINEAGE,
    "unidentified",
    is_sensitive=False,
    attributes={"scientific_name": None, "scientific_name_id": None},
)


class _ScientificName(NamedTuple):
    name: str | None = None
    name_id: str | None = None
    rank: str | None = None
    lineage: Lineage = NO_LINEAGE


def build_scientific_label_rows(session: AnalysisSession) -> Rows:
    """Provide the relation `scientific_labels`."""
    hierarchies = dict(session.query_rows("label_hierarchies"))
    rows = []
    for version, label, kind, is_learned in session.fetch_rows(
        "SELECT model_version, label, kind, is_learned FROM label_taxa"
    ):
        if kind == UNCLASSIFIED:
            resolution = _UNCLASSIFIED_RESOLUTION
        else:
            resolution = session.label_resolver.resolve_label(version, label, hierarchies.get(label))
        name, name_id, rank, lineage = _choose_scientific_name(session, version, resolution)
        implied_names = [implied_name for implied_name in (*lineage, name) if implied_name] if name else []
        higher_taxa = lineage[:-1]
        rows.append(
            (
                version,
                label,
                UNCLASSIFIED if kind == UNCLASSIFIED else resolution.kind,
                resolution.is_vehicle,
                resolution.is_empty,
                is_learned,
                name,
                name_id,
                rank,
                implied_names,
                *higher_taxa,
                resolution.attributes.get("cells_per_image"),
                resolution.attributes.get("biovolume_um3"),
            )
        )
    return rows


def _choose_scientific_name(
    session: AnalysisSession, model_version: str, resolution: ResolvedLabel
) -> _ScientificName:
    """Return the label's stated name or its lineage's finest, rolled up to the selection's rank."""
    if resolution.kind == "non-living" or resolution.is_camera_handling:
        return _ScientificName()
    lineage = resolution.lineage
    name = resolution.attributes["scientific_name"] or get_finest_name(lineage) or None
    name_id = resolution.attributes["scientific_name_id"]
    if resolution.kind == "human" and not name:
        return _ScientificName("Homo sapiens", name_id, "species")

    rank_index = RANKS.index(session.selection.rank or RANKS[-1])
    reaches_rank = any(lineage[rank_index:])
    rolled_up_lineage = truncate_lineage(lineage, rank_index + 1)
    if rank_index < len(RANKS) - 1 and reaches_rank and any(rolled_up_lineage):
        lineage = rolled_up_lineage
        if get_finest_name(lineage) != name:
            name = get_finest_name(lineage)
            name_id = None

    if name and not name_id:
        # The taxon may have a row of its own in `taxa`, under its scientific name.
        attributes = session.label_resolver.resolve_label(model_version, name).attributes
        name_id = attributes["scientific_name_id"] if attributes["scientific_name"] in (None, name) else None
    ranks_by_name = {
        ranked_name: rank for rank, ranked_name in zip(RANKS, lineage, strict=True) if ranked_name
    }
    return _ScientificName(name, name_id, ranks_by_name.get(name or ""), lineage)
