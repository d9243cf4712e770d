from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taxastream.embeddings import clustering
from taxastream.embeddings.clustering import cluster_images, rank_by_similarity, split_cluster
from taxastream.embeddings.representation import normalize_rows
from taxastream.embeddings.vectors import ImageVectors

FEATURE_COUNT = 16


def create_vectors(class_sizes, noise=0.05, embedder_id="embedder"):
    """Return vectors around one axis per class, whose ids are CLASS-NUMBER."""
    classes = np.repeat(np.arange(len(class_sizes)), class_sizes)
    offsets = np.random.default_rng(0).normal(0, noise, (len(classes), FEATURE_COUNT))
    image_ids = [f"{class_index}-{row}" for row, class_index in enumerate(classes)]
    matrix = normalize_rows(np.eye(FEATURE_COUNT)[classes] + offsets)
    return ImageVectors(embedder_id, image_ids, [None] * len(classes), matrix)


def count_classes(image_ids):
    return Counter(image_id.partition("-")[0] for image_id in image_ids)


@settings(max_examples=15)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=4), st.sampled_from([0, 0.05, 2]))
def test_each_image_is_in_exactly_one_cluster(class_sizes, noise):
    vectors = create_vectors(class_sizes, noise)

    for clusters in (cluster_images(vectors), split_cluster(vectors)):
        clustered_ids = [image_id for cluster in clusters for image_id in cluster.image_ids]
        assert sorted(clustered_ids) == sorted(vectors.image_ids)
        assert all(cluster.image_ids and 0 <= cluster.cohesion <= 1 for cluster in clusters)
    assert len(split_cluster(vectors)) == min(2, sum(class_sizes))


@pytest.mark.parametrize("max_partition_size", [3000, 100])
def test_rare_class_gets_a_pure_cluster_beside_common_ones(max_partition_size, monkeypatch):
    monkeypatch.setattr(clustering, "_MAX_PARTITION_SIZE", max_partition_size)
    vectors = create_vectors([90, 80, 8])

    clusters = cluster_images(vectors)

    assert {"2": 8} in [count_classes(cluster.image_ids) for cluster in clusters]
    assert len(count_classes(clusters[0].image_ids)) == 1
    assert cluster_images(vectors) == clusters


def test_split_separates_two_classes_and_lists_the_larger_first():
    clusters = split_cluster(create_vectors([6, 20]))

    assert [count_classes(cluster.image_ids) for cluster in clusters] == [{"1": 20}, {"0": 6}]


def test_outlier_is_last_in_its_cluster():
    [cluster] = cluster_images(create_vectors([1, 7]))

    assert cluster.image_ids[-1] == "0-0"


def test_class_of_two_forms_grows_by_both_and_never_by_its_members():
    vectors = create_vectors([5, 5, 5])
    members = vectors.select_images(["0-0", "0-1", "0-2", "1-5", "1-6", "1-7"])

    ranking = rank_by_similarity(vectors, members)

    assert {image_id for image_id, _ in ranking[:4]} == {"0-3", "0-4", "1-8", "1-9"}
    assert len(ranking) == 9
    assert ranking[3][1] > 0.9 > 0.3 > ranking[4][1]


def test_vectors_of_different_embedders_are_not_compared():
    with pytest.raises(ValueError, match="cannot be compared"):
        rank_by_similarity(create_vectors([3]), create_vectors([3], embedder_id="other"))
