import numpy as np
import pytest

from taxastream.models import metrics


def test_metrics_match_a_manually_computed_case():
    true_classes = np.array([0, 0, 0, 1, 3])
    predicted_classes = np.array([0, 0, 1, 1, 2])

    assert metrics.compute_accuracy(true_classes, predicted_classes) == 0.6
    assert metrics.compute_macro_f1(true_classes, predicted_classes) == pytest.approx((0.8 + 2 / 3 + 0) / 3)
    assert metrics.compute_macro_f1(true_classes, predicted_classes, min_support=2) == pytest.approx(0.8)
    assert metrics.compute_top_k_accuracy(np.array([1, 2]), np.array([[0.5, 0.3, 0.2]] * 2), 2) == 0.5


@pytest.mark.parametrize(
    ("true_classes", "predicted_classes", "is_at_chance_level"),
    [
        ([0] * 95 + [1] * 5, [0] * 100, True),
        ([0] * 95 + [1] * 5, [0] * 90 + [1] * 10, False),
        ([0, 1] * 20, [0, 0, 1, 1] * 10, True),
        ([0, 1], [0, 0], False),
    ],
)
def test_chance_level_follows_the_class_frequencies_and_needs_enough_images(
    true_classes, predicted_classes, is_at_chance_level
):
    scores = metrics.compute_chance_scores(np.array(true_classes), np.array(predicted_classes))

    assert (scores.get("chance_p_value", 0) > 0.01) == is_at_chance_level
