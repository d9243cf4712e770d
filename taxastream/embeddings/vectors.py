"""Returns one vector per stored image as a matrix, and computes those that are missing."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from taxastream.core.workspace import Workspace
from taxastream.embeddings.embedder import Embedder, resolve_embedder
from taxastream.embeddings.extractor import ProgressCallback
from taxastream.embeddings.index import VectorIndex
from taxastream.embeddings.regions import PredictionSnapshot, select_images_with_regions
from taxastream.embeddings.representation import normalize_rows
from taxastream.embeddings.store import ensure_embedded


@dataclass(frozen=True)
class ImageVectors:
    embedder_id: str
    image_ids: list[str]
    detection_ids: list[str | None]
    """The box behind each row, which has the frame's highest detector score. None for a whole image."""
    matrix: np.ndarray
    """(images, features) float32, with unit rows."""

    def select_images(self, image_ids: Iterable[str]) -> ImageVectors:
        """Return the rows of `image_ids` in that order, without the unknown ones."""
        indexes_by_id = {image_id: index for index, image_id in enumerate(self.image_ids)}
        row_indexes = [indexes_by_id[image_id] for image_id in image_ids if image_id in indexes_by_id]
        return ImageVectors(
            self.embedder_id,
            [self.image_ids[index] for index in row_indexes],
            [self.detection_ids[index] for index in row_indexes],
            self.matrix[row_indexes],
        )


def load_vectors(
    workspace: Workspace,
    model_name: str,
    image_ids: Iterable[str],
    *,
    use_backbone: bool = False,
    on_progress: ProgressCallback | None = None,
) -> ImageVectors:
    """Return a row for each of `image_ids`, in order, from the current embedder of `model_name`.

    Unknown ids, expired and undecodable images, and frames with no animal box are left out.
    """
    unique_ids = list(dict.fromkeys(image_ids))
    embedder = resolve_embedder(workspace, model_name, use_backbone=use_backbone, on_progress=on_progress)
    images = select_images_with_regions(PredictionSnapshot(workspace).read_by_ids(unique_ids))
    return _embed_and_read(embedder, images, on_progress).select_images(unique_ids)


def sample_vectors(
    workspace: Workspace,
    model_name: str,
    max_image_count: int | None = None,
    *,
    seed: int = 0,
    deployments: Collection[str] = (),
    excluded_ids: Collection[str] = (),
    use_backbone: bool = False,
    on_progress: ProgressCallback | None = None,
) -> ImageVectors:
    """Return a random sample of the model name's images, by default as many as a query would embed.

    The sample changes little as the workspace grows, and a smaller one is a prefix of a larger one.
    """
    embedder = resolve_embedder(workspace, model_name, use_backbone=use_backbone, on_progress=on_progress)
    sample_size = embedder.on_demand_limit if max_image_count is None else max_image_count
    snapshot = PredictionSnapshot(workspace)
    images = snapshot.sample_images(model_name, sample_size, seed, deployments, excluded_ids)
    return _embed_and_read(embedder, images, on_progress)


def read_image_vectors(embedder_id: str, index: VectorIndex, images: pa.Table) -> ImageVectors:
    """Return the vectors of those of `images` that `index` has, in order."""
    stored_vectors = index.read_vectors(images)
    image_ids = [image_id for image_id in images["image_id"].to_pylist() if image_id in stored_vectors]
    rows = [stored_vectors[image_id] for image_id in image_ids]
    # Rounding to float16 has changed the lengths slightly.
    matrix = normalize_rows(np.stack([row.vector for row in rows])) if rows else np.empty((0, 0), np.float32)
    return ImageVectors(embedder_id, image_ids, [row.detection_id for row in rows], matrix)


def _embed_and_read(
    embedder: Embedder, images: pa.Table, on_progress: ProgressCallback | None
) -> ImageVectors:
    index = VectorIndex(embedder.workspace, embedder.embedder_id)
    index = ensure_embedded(embedder, index, images, on_progress)
    return read_image_vectors(embedder.embedder_id, index, images)
