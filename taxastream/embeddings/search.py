"""Finds the stored images that are most similar to a file, to a stored image or to a class's members."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.embeddings.clustering import compute_centroids, rank_by_similarity
from taxastream.embeddings.embedder import resolve_embedder
from taxastream.embeddings.extractor import ProgressCallback
from taxastream.embeddings.regions import (
    PredictionSnapshot,
    create_no_images_error,
    create_unknown_image_error,
    decode_regions,
    resolve_model_name,
    select_images,
    select_images_with_regions,
)
from taxastream.embeddings.store import embed_missing_on_demand, ensure_embedded
from taxastream.embeddings.vectors import ImageVectors, read_image_vectors
from taxastream.errors import BadImageError, UserError
from taxastream.media.decoding import decode_image
from taxastream.sources.files import read_image_bytes
from taxastream.storage.schemas import Row, replace_column

_RESULT_SCHEMA = pa.schema(
    {
        "image_id": pa.string(),
        "source": pa.string(),
        "similarity": pa.float64(),
        "deployment": pa.string(),
        "detection_id": pa.string(),
    }
)
# Each of these scans the index. A class's members are reduced to this many centroids.
_MAX_QUERY_COUNT = 4
_OVERFETCH_FACTOR = 4


@dataclass(frozen=True)
class SimilarImages:
    rows: pa.Table
    """`image_id`, `source`, `similarity`, `deployment` and `detection_id` of each image, nearest first."""
    missing_count: int
    """How many images of the model name were not searched, since they have no embedding yet."""

    @property
    def notice(self) -> str | None:
        if not self.missing_count:
            return None
        return (
            f"{self.missing_count:,} images have no embedding yet, and were not searched. "
            "`taxastream embed` computes them, as does a running `serve`."
        )


class _Search:
    """One query on the images of a model name. Creating it embeds what is missing, within the limit."""

    def __init__(
        self,
        snapshot: PredictionSnapshot,
        model_name: str,
        deployments: Collection[str],
        on_progress: ProgressCallback | None,
    ) -> None:
        self._snapshot = snapshot
        self._on_progress = on_progress
        self._deployments = deployments
        self.embedder = resolve_embedder(snapshot.workspace, model_name, on_progress=on_progress)
        self.index, self.missing_count = embed_missing_on_demand(self.embedder, snapshot, on_progress)
        if not self.index.vector_count:
            raise create_no_images_error(snapshot.workspace, model_name)

    def load_query_vectors(self, images: pa.Table) -> ImageVectors:
        """Return the vectors of stored `images`. If all are frames with no animal box, embed them whole."""
        embeddable_images = select_images_with_regions(images)
        embedder_id = self.embedder.embedder_id
        if embeddable_images:
            self.index = ensure_embedded(self.embedder, self.index, embeddable_images, self._on_progress)
            return read_image_vectors(embedder_id, self.index, embeddable_images)
        whole_frames = replace_column(images, "boxes_id", None)
        frames = list(decode_regions(self._snapshot.workspace, whole_frames, self.embedder.input_px))
        matrix = self.embedder.embed_images([frame.regions[0] for frame in frames]) if frames else np.empty(0)
        return ImageVectors(embedder_id, [frame.image_id for frame in frames], [None] * len(frames), matrix)

    def find_nearest_images(
        self, queries: np.ndarray, top_count: int, excluded_ids: Collection[str] = ()
    ) -> list[Row]:
        """Return each image's prediction with `similarity` and `detection_id` of its nearest region."""
        neighbor_count = 2 * top_count
        allowed_ids = None
        while True:
            neighbors = self.index.search_neighbors(queries, neighbor_count, excluded_ids, allowed_ids)
            predictions = self._snapshot.read_by_ids([item.image_id for item in neighbors], ["source"])
            predictions = select_images(predictions, self.embedder.model_name, self._deployments)
            unmatched_rows = {(row["image_id"], row["boxes_id"]): row for row in predictions.to_pylist()}
            rows = []
            for neighbor in neighbors:
                # An entry has no prediction if its image was merged, or has received other boxes.
                if row := unmatched_rows.pop((neighbor.image_id, neighbor.boxes_id), None):
                    similarity = round(min(1.0, max(-1.0, neighbor.similarity)), 6)
                    rows.append(row | {"similarity": similarity, "detection_id": neighbor.detection_id})
            if len(rows) < top_count and self._deployments and allowed_ids is None:
                # Listing a deployment's images scans the table, so it is only the second resort.
                allowed_ids = _list_image_ids(self._snapshot, self.embedder.model_name, self._deployments)
            elif len(rows) >= top_count or len(neighbors) < neighbor_count:
                return sorted(rows, key=lambda row: (-row["similarity"], row["image_id"]))[:top_count]
            else:
                neighbor_count *= _OVERFETCH_FACTOR

    def find_nearest_to_members(
        self, members: ImageVectors, top_count: int, excluded_ids: Collection[str]
    ) -> list[Row]:
        """Search around the members' centroids, and rank the results by their nearest members."""
        queries = members.matrix
        if len(queries) > _MAX_QUERY_COUNT:
            queries = compute_centroids(queries, _MAX_QUERY_COUNT)
        rows = self.find_nearest_images(queries, _OVERFETCH_FACTOR * top_count, excluded_ids)
        images = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(("image_id", "boxes_id"), pa.string())))
        candidates = read_image_vectors(members.embedder_id, self.index, images)
        detection_ids = dict(zip(candidates.image_ids, candidates.detection_ids, strict=True))
        rows_by_id = {row["image_id"]: row for row in rows}
        return [
            rows_by_id[image_id] | {"similarity": similarity, "detection_id": detection_ids[image_id]}
            for image_id, similarity in rank_by_similarity(candidates, members)[:top_count]
        ]

    def create_result(self, rows: list[Row]) -> SimilarImages:
        return SimilarImages(pa.Table.from_pylist(rows, _RESULT_SCHEMA), self.missing_count)


def find_similar_to_ids(
    workspace: Workspace,
    image_ids: Sequence[str],
    top_count: int,
    *,
    model_name: str | None = None,
    excluded_ids: Collection[str] = (),
    deployments: Collection[str] = (),
    on_progress: ProgressCallback | None = None,
) -> SimilarImages:
    """Return the images nearest to one stored image, or to several of a class, which are left out.

    Args:
        model_name: Whose images to search. By default, the name that most of `image_ids` have.
    """
    snapshot = PredictionSnapshot(workspace)
    images = snapshot.read_by_ids(image_ids).sort_by("image_id")
    if not images:
        raise create_unknown_image_error(workspace, image_ids[0])
    model_names = images["model_name"].to_pylist()
    model_name = model_name or max(sorted(set(model_names)), key=model_names.count)
    search = _Search(snapshot, model_name, deployments, on_progress)
    members = search.load_query_vectors(images)
    if not members.image_ids:
        raise UserError(
            f"The image {image_ids[0]} has expired or cannot be decoded, so it has no embedding. "
            "Pass its original file instead."
        )
    all_excluded_ids = {*image_ids, *excluded_ids}
    if len(members.image_ids) == 1:
        return search.create_result(search.find_nearest_images(members.matrix, top_count, all_excluded_ids))
    return search.create_result(search.find_nearest_to_members(members, top_count, all_excluded_ids))


def find_similar_to_file(
    workspace: Workspace,
    path: Path,
    top_count: int,
    *,
    model_name: str | None = None,
    deployments: Collection[str] = (),
    on_progress: ProgressCallback | None = None,
) -> SimilarImages:
    """Return the stored images nearest to the whole image in `path`, which is not stored."""
    snapshot = PredictionSnapshot(workspace)
    try:
        data = read_image_bytes(path)
        # Before any slow work, so that a bad file fails at once.
        decode_image(data)
    except BadImageError as error:
        raise UserError(f"Cannot use {path}: {error}. Pass an image file or a stored image's id.") from error
    model_name = model_name or resolve_model_name(workspace, deployments)
    search = _Search(snapshot, model_name, deployments, on_progress)
    query = search.embedder.embed_images([decode_image(data, search.embedder.input_px)])
    return search.create_result(search.find_nearest_images(query, top_count))


def _list_image_ids(snapshot: PredictionSnapshot, model_name: str, deployments: Collection[str]) -> list[str]:
    image_ids = []
    for path in snapshot.list_data_files():
        image_ids += snapshot.read_embeddable_images(path, model_name, deployments)["image_id"].to_pylist()
    if not image_ids:
        raise create_no_images_error(snapshot.workspace, model_name, deployments)
    return image_ids
