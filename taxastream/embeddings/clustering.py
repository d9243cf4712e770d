"""Groups and ranks images by their vectors, in memory. Equal input gives equal output.

As in MorphoCluster, HDBSCAN finds small dense clusters, which are nearly pure. k-means groups the rest.
"""

import math
from dataclasses import dataclass

import faiss
import numpy as np

from taxastream.embeddings.representation import normalize_rows
from taxastream.embeddings.vectors import ImageVectors

# HDBSCAN's time is quadratic, so a larger set is first divided by k-means.
_MAX_PARTITION_SIZE = 3000
_DENSITY_COMPONENT_COUNT = 32
_SMOOTHING_NEIGHBOR_COUNT = 5
_MIN_CLUSTER_SIZE_RANGE = (5, 12)
_IMAGES_PER_MIN_CLUSTER_SIZE = 200
_MEAN_SPARSE_CLUSTER_SIZE = 25
_NEAREST_MEMBER_COUNT = 3

type _RowGroups = list[np.ndarray]
"""Disjoint, non-empty arrays of row indexes."""


@dataclass(frozen=True)
class Cluster:
    image_ids: list[str]
    """The most typical first, so that outliers are last."""
    cohesion: float
    """The mean similarity of two of its images, from 0 to 1. It is 0 for a single image."""


def cluster_images(vectors: ImageVectors) -> list[Cluster]:
    """Assign each image to one cluster. Dense clusters come first, and then cohesive and large ones."""
    dense_groups: _RowGroups = []
    sparse_groups: _RowGroups = []
    for rows in _divide_into_partitions(vectors.matrix, np.arange(len(vectors.image_ids))):
        points = _smooth_over_neighbors(vectors.matrix[rows])
        assignments = _find_dense_clusters(points)
        dense_groups += _group_rows(rows[assignments >= 0], assignments[assignments >= 0])
        is_sparse = assignments < 0
        cluster_count = math.ceil(is_sparse.sum() / _MEAN_SPARSE_CLUSTER_SIZE)
        sparse_groups += _group_by_kmeans(points[is_sparse], rows[is_sparse], cluster_count)
    return _create_sorted_clusters(vectors, dense_groups) + _create_sorted_clusters(vectors, sparse_groups)


def split_cluster(vectors: ImageVectors) -> list[Cluster]:
    """Divide the images into two clusters, unless there is only one image."""
    rows = np.arange(len(vectors.image_ids))
    return _create_sorted_clusters(vectors, _bisect_rows(vectors.matrix, rows) if len(rows) else [])


def rank_by_similarity(candidates: ImageVectors, members: ImageVectors) -> list[tuple[str, float]]:
    """Return each candidate that is no member with its mean similarity to its nearest members, best first."""
    if candidates.embedder_id != members.embedder_id:
        raise ValueError(f"Vectors of {candidates.embedder_id} and {members.embedder_id} cannot be compared.")
    if not (candidates.image_ids and members.image_ids):
        return []
    neighbor_count = min(_NEAREST_MEMBER_COUNT, len(members.image_ids))
    similarities, _ = faiss.knn(candidates.matrix, members.matrix, neighbor_count, faiss.METRIC_INNER_PRODUCT)
    scores = similarities.mean(axis=1).clip(-1, 1)
    member_ids = set(members.image_ids)
    ranking = [(candidates.image_ids[row], float(scores[row])) for row in (-scores).argsort(stable=True)]
    return [(image_id, score) for image_id, score in ranking if image_id not in member_ids]


def compute_centroids(points: np.ndarray, centroid_count: int) -> np.ndarray:
    """Return (centroid_count, features) unit vectors, by spherical k-means on (images, features)."""
    kmeans = faiss.Kmeans(
        points.shape[1], centroid_count, nredo=3, spherical=True, min_points_per_centroid=1, seed=0
    )
    kmeans.train(points)
    return np.asarray(kmeans.centroids)


def _divide_into_partitions(matrix: np.ndarray, rows: np.ndarray) -> _RowGroups:
    partitions = []
    pending_groups = [rows] if len(rows) else []
    while pending_groups:
        group = pending_groups.pop()
        if len(group) > _MAX_PARTITION_SIZE:
            pending_groups += _bisect_rows(matrix, group)
        else:
            partitions.append(group)
    return partitions


def _bisect_rows(matrix: np.ndarray, rows: np.ndarray) -> _RowGroups:
    if len(rows) == 1:
        return [rows]
    points = matrix[rows]
    groups = _group_by_kmeans(normalize_rows(points - points.mean(axis=0)), rows, cluster_count=2)
    # k-means cannot separate identical vectors.
    return groups if len(groups) == 2 else np.array_split(rows, 2)


def _smooth_over_neighbors(points: np.ndarray) -> np.ndarray:
    """Average each point with its nearest neighbors, which widens the gaps between clusters."""
    neighbor_count = min(_SMOOTHING_NEIGHBOR_COUNT, len(points) // (4 * _SMOOTHING_NEIGHBOR_COUNT))
    _, neighbor_rows = faiss.knn(points, points, neighbor_count + 1, faiss.METRIC_INNER_PRODUCT)
    return normalize_rows(points[neighbor_rows].sum(axis=1))


def _find_dense_clusters(points: np.ndarray) -> np.ndarray:
    """Return (points,): each point's cluster index, or -1 if it is in none."""
    # scikit-learn takes a second to import, which a search does not need.
    from sklearn.cluster import HDBSCAN

    min_size = int(np.clip(len(points) // _IMAGES_PER_MIN_CLUSTER_SIZE, *_MIN_CLUSTER_SIZE_RANGE))
    if len(points) < 2 * min_size:
        return np.full(len(points), -1)
    centered_points = points - points.mean(axis=0)
    _, axes = np.linalg.eigh(centered_points.T @ centered_points)
    components = centered_points @ axes[:, -_DENSITY_COMPONENT_COUNT:]
    hdbscan = HDBSCAN(min_size, min_samples=2, cluster_selection_method="leaf", copy=False)
    return hdbscan.fit_predict(components)


def _group_by_kmeans(points: np.ndarray, rows: np.ndarray, cluster_count: int) -> _RowGroups:
    if not cluster_count:
        return []
    return _group_rows(rows, (points @ compute_centroids(points, cluster_count).T).argmax(axis=1))


def _group_rows(rows: np.ndarray, assignments: np.ndarray) -> _RowGroups:
    return [rows[assignments == cluster_index] for cluster_index in np.unique(assignments)]


def _create_sorted_clusters(vectors: ImageVectors, groups: _RowGroups) -> list[Cluster]:
    clusters = []
    for rows in groups:
        points = vectors.matrix[rows]
        # Each point's mean similarity to the others, which leaves out the 1 to itself.
        typicality = (points @ points.sum(axis=0) - 1) / max(1, len(rows) - 1)
        image_ids = [vectors.image_ids[row] for row in rows[(-typicality).argsort(stable=True)]]
        clusters.append(Cluster(image_ids, float(np.clip(typicality.mean(), 0, 1))))
    return sorted(clusters, key=lambda cluster: -cluster.cohesion * math.log1p(len(cluster.image_ids)))
