"""Active learning: picks the unlabelled images whose labels would teach a model most.

The least certain images are clustered, and the most typical one of each cluster is suggested.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from taxastream.catalog.direct_labels import read_direct_labels
from taxastream.catalog.taxa import load_workspace_resolver
from taxastream.core.workspace import Workspace
from taxastream.embeddings.clustering import compute_centroids
from taxastream.embeddings.embedder import resolve_embedder
from taxastream.embeddings.extractor import ProgressCallback
from taxastream.embeddings.kernel_classifier import (
    MAX_LABELLED_COUNT,
    predict_labels,
    select_balanced_indexes,
)
from taxastream.embeddings.regions import PredictionSnapshot, create_no_images_error, list_model_names
from taxastream.embeddings.vectors import ImageVectors, load_vectors, sample_vectors
from taxastream.review.sessions import open_review_session, read_labelled_or_drawn_ids

# Clustering several candidates per suggestion keeps one confusable pair of classes from filling the list.
_CANDIDATES_PER_IMAGE = 10
# With fewer labels, the least certain images are merely the outliers.
_MIN_LABELLED_COUNT = 50


def suggest_images(
    workspace: Workspace,
    image_count: int,
    *,
    model_name: str,
    deployments: Collection[str] = (),
    on_progress: ProgressCallback | None = None,
) -> list[str]:
    """Return the ids of up to `image_count` images with no label and no audit, the most useful first."""
    embedder = resolve_embedder(workspace, model_name, on_progress=on_progress)
    with open_review_session(workspace) as session:
        excluded_ids = read_labelled_or_drawn_ids(session)
    pool_size = max(embedder.on_demand_limit, image_count)
    sample = sample_vectors(
        workspace,
        model_name,
        pool_size,
        deployments=deployments,
        excluded_ids=excluded_ids,
        on_progress=on_progress,
    )
    if not sample.image_ids and model_name not in list_model_names(workspace, deployments):
        raise create_no_images_error(workspace, model_name, deployments)
    if len(sample.image_ids) <= image_count:
        return sample.image_ids
    margin_estimates = [
        _read_model_margins(workspace, sample.image_ids),
        _estimate_label_margins(workspace, model_name, sample, embedder.on_demand_limit, on_progress),
    ]
    rows = select_informative_rows(
        sample.matrix, image_count, [margins for margins in margin_estimates if margins is not None]
    )
    return [sample.image_ids[row] for row in rows]


def read_suggestion_sheet(workspace: Workspace, image_ids: Sequence[str]) -> pa.Table:
    """Return `image_id` and `source` for each of `image_ids`, in order."""
    rows = PredictionSnapshot(workspace).read_by_ids(image_ids, extra_columns=["source"])
    sources = dict(zip(rows["image_id"].to_pylist(), rows["source"].to_pylist(), strict=True))
    columns = {"image_id": image_ids, "source": [sources[image_id] for image_id in image_ids]}
    return pa.table(columns, pa.schema(dict.fromkeys(columns, pa.string())))


def select_informative_rows(
    matrix: np.ndarray, image_count: int, margin_estimates: Sequence[np.ndarray]
) -> list[int]:
    """Return `image_count` distinct rows of `matrix`, those that stand for the most candidates first.

    Args:
        matrix: (images, features) with unit rows, and at least `image_count` images.
        margin_estimates: Each is (images,), and low where a classifier is undecided. With none, every row
            is a candidate.
    """
    candidate_rows = np.arange(len(matrix))
    if margin_estimates:
        # Ranks put the margins of different classifiers on one scale.
        rank_sums = np.sum([margins.argsort(stable=True).argsort() for margins in margin_estimates], axis=0)
        candidate_rows = rank_sums.argsort(stable=True)[: _CANDIDATES_PER_IMAGE * image_count]
    candidates = matrix[candidate_rows]
    similarities = candidates @ compute_centroids(candidates, image_count).T
    assignments = similarities.argmax(axis=1)
    cluster_sizes = np.bincount(assignments)
    medoids = []
    for cluster in (-cluster_sizes).argsort(stable=True)[: np.count_nonzero(cluster_sizes)]:
        members = np.flatnonzero(assignments == cluster)
        medoids.append(int(candidate_rows[members[similarities[members, cluster].argmax()]]))
    # The least certain candidates make up for any empty cluster.
    return list(dict.fromkeys([*medoids, *candidate_rows.tolist()]))[:image_count]


def _read_model_margins(workspace: Workspace, image_ids: Sequence[str]) -> np.ndarray | None:
    """Return each prediction's lead over its runner-up, or None if no image has been classified."""
    rows = PredictionSnapshot(workspace).read_by_ids(image_ids, extra_columns=["top_probabilities"])
    margins_by_id = {
        row["image_id"]: probabilities[0] - sum(probabilities[1:2])
        for row in rows.select(["image_id", "top_probabilities"]).to_pylist()
        if (probabilities := row["top_probabilities"])
    }
    if not margins_by_id:
        return None
    neutral_margin = np.median(list(margins_by_id.values()))
    return np.array([margins_by_id.get(image_id, neutral_margin) for image_id in image_ids])


def _estimate_label_margins(
    workspace: Workspace,
    model_name: str,
    pool: ImageVectors,
    max_embedded_count: int,
    on_progress: ProgressCallback | None,
) -> np.ndarray | None:
    """Return the margins on `pool` of a classifier fitted to people's labels, or None if they are too few."""
    direct_labels = read_direct_labels(workspace, load_workspace_resolver(workspace), model_version=None)
    rows = PredictionSnapshot(workspace).read_by_ids(direct_labels).to_pylist()
    image_ids = sorted(row["image_id"] for row in rows if row["model_name"] == model_name)
    if len(image_ids) < _MIN_LABELLED_COUNT:
        return None
    indexes = select_balanced_indexes(
        [direct_labels[image_id].label for image_id in image_ids], min(MAX_LABELLED_COUNT, max_embedded_count)
    )
    labelled = load_vectors(
        workspace, model_name, [image_ids[index] for index in indexes], on_progress=on_progress
    )
    # Images may have expired, and a model may have been promoted since the pool was read.
    if len(labelled.image_ids) < _MIN_LABELLED_COUNT or labelled.embedder_id != pool.embedder_id:
        return None
    labels = [direct_labels[image_id].label for image_id in labelled.image_ids]
    return predict_labels(labelled.matrix, labels, pool.matrix).margins
