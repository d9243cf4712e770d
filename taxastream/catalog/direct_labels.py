"""The labels that people gave to single images, from which a classifier can learn."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import table_exists
from taxastream.storage.query import open_connection


@dataclass(frozen=True, slots=True)
class DirectLabel:
    label: str
    """Its current name, in one spelling for all images."""
    hierarchy: str | None


def read_direct_labels(
    workspace: Workspace, resolver: LabelResolver, model_version: str | None
) -> dict[str, DirectLabel]:
    """Return the label of each image that has exactly one, by image id, spelled as in `model_version`.

    A label that was inferred from a camera event is left out, since the frame itself may show no animal.
    """
    if not table_exists(workspace.tables, "labels"):
        return {}
    with open_connection(workspace, ["current_labels"]) as connection:
        rows = connection.sql(
            "SELECT image_id, label, hierarchy FROM current_labels WHERE is_inferred IS NOT TRUE ORDER BY ALL"
        ).fetchall()

    @cache
    def resolve_name(label: str, hierarchy: str | None) -> str:
        return resolver.resolve_label(model_version, label, hierarchy).label

    hierarchies_by_image: dict[str, dict[str, str | None]] = defaultdict(dict)
    for image_id, label, hierarchy in rows:
        hierarchies_by_image[image_id].setdefault(resolve_name(label, hierarchy), hierarchy)
    return {
        image_id: DirectLabel(*hierarchies.popitem())
        for image_id, hierarchies in hierarchies_by_image.items()
        if len(hierarchies) == 1
    }
