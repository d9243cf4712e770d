import numpy as np
import pytest

from taxastream.embeddings.kernel_classifier import predict_labels, select_balanced_indexes
from taxastream.review.suggestions import select_informative_rows


def draw_unit_vectors(classes, seed=0):
    """Return a vector near the axis of each of `classes`."""
    vectors = np.eye(16)[classes] + np.random.default_rng(seed).normal(0, 0.03, (len(classes), 16))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("seed", range(10))
def test_the_requested_number_of_distinct_rows_is_returned_even_for_identical_images(seed):
    rng = np.random.default_rng(seed)
    matrix = draw_unit_vectors(np.arange(4))[rng.integers(4, size=40)]
    image_count = int(rng.integers(1, 41))

    rows = select_informative_rows(matrix, image_count, [rng.random(40) for _ in range(seed % 3)])

    assert len(set(rows)) == len(rows) == image_count


def test_a_class_with_no_label_is_suggested_before_the_labelled_ones():
    labelled_classes = np.repeat([0, 1], 30)
    pool_classes = np.repeat([0, 1, 2], [500, 500, 30])
    pool = draw_unit_vectors(pool_classes, seed=1)
    predictions = predict_labels(draw_unit_vectors(labelled_classes), list(map(str, labelled_classes)), pool)

    rows = select_informative_rows(pool, 3, [predictions.margins])

    assert predictions.labels[:1000] == ["0"] * 500 + ["1"] * 500
    assert pool_classes[rows].tolist() == [2, 2, 2]


def test_a_balanced_subset_keeps_the_rare_labels():
    labels = ["common"] * 100 + ["rare"] * 2

    assert (
        sorted(labels[index] for index in select_balanced_indexes(labels, 6)) == ["common"] * 4 + ["rare"] * 2
    )
