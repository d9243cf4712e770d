"""Classification metrics.

`true_classes` and `predicted_classes` are (images,) class indexes, and `probabilities` is (images, classes).
A true class may lie beyond the last column. It is a label that the model never learned, and always a miss.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from taxastream.models.manifest import CHANCE_SIGNIFICANCE_LEVEL

_BOOTSTRAP_SAMPLE_COUNT = 1000
_PERMUTATION_COUNT = 2000
_MIN_CHANCE_TEST_IMAGE_COUNT = 20


@dataclass(frozen=True)
class ClassScores:
    """Each field is (classes,)."""

    support: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class ReliabilityBins:
    """Each field has one entry per non-empty bin."""

    image_counts: np.ndarray
    mean_scores: np.ndarray
    accuracies: np.ndarray


def compute_accuracy(true_classes: np.ndarray, predicted_classes: np.ndarray) -> float:
    return float(np.mean(true_classes == predicted_classes))


def compute_class_scores(
    true_classes: np.ndarray, predicted_classes: np.ndarray, min_class_count: int = 0
) -> ClassScores:
    class_count = max(min_class_count, true_classes.max() + 1, predicted_classes.max() + 1)
    true_counts = np.bincount(true_classes, minlength=class_count)
    predicted_counts = np.bincount(predicted_classes, minlength=class_count)
    correct_counts = np.bincount(true_classes[true_classes == predicted_classes], minlength=class_count)
    return ClassScores(
        support=true_counts,
        precision=correct_counts / predicted_counts.clip(min=1),
        recall=correct_counts / true_counts.clip(min=1),
        f1=2 * correct_counts / (true_counts + predicted_counts).clip(min=1),
    )


def compute_macro_f1(true_classes: np.ndarray, predicted_classes: np.ndarray, min_support: int = 1) -> float:
    """Average F1 over the classes with at least `min_support` true images. Return NaN if there are none."""
    class_scores = compute_class_scores(true_classes, predicted_classes)
    supported_f1 = class_scores.f1[class_scores.support >= min_support]
    return float(supported_f1.mean()) if supported_f1.size else float("nan")


def select_top_k_predictions(true_classes: np.ndarray, probabilities: np.ndarray, k: int) -> np.ndarray:
    """Return (images,): the true class where it is among the top `k`, and the top class elsewhere."""
    top_classes = np.argsort(-probabilities, axis=1, kind="stable")[:, :k]
    is_hit = (top_classes == true_classes[:, None]).any(axis=1)
    return np.where(is_hit, true_classes, top_classes[:, 0])


def compute_top_k_accuracy(true_classes: np.ndarray, probabilities: np.ndarray, k: int) -> float:
    return compute_accuracy(true_classes, select_top_k_predictions(true_classes, probabilities, k))


def compute_log_loss(true_classes: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the mean loss in nats, without the images of unlearned classes, whose loss is infinite."""
    scored_rows = np.flatnonzero(true_classes < probabilities.shape[1])
    true_probabilities = probabilities[scored_rows, true_classes[scored_rows]]
    return float(-np.log(true_probabilities.clip(min=1e-12)).mean())


def compute_reliability_bins(
    scores: np.ndarray, is_correct: np.ndarray, bin_count: int = 15
) -> ReliabilityBins:
    """Group the images into equal-width bins of `scores`, which is (images,) in 0..1."""
    bin_indexes = (scores * bin_count).astype(int).clip(0, bin_count - 1)
    all_counts = np.bincount(bin_indexes)
    is_occupied = all_counts > 0
    image_counts = all_counts[is_occupied]
    return ReliabilityBins(
        image_counts=image_counts,
        mean_scores=np.bincount(bin_indexes, scores)[is_occupied] / image_counts,
        accuracies=np.bincount(bin_indexes, is_correct)[is_occupied] / image_counts,
    )


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the expected calibration error of the (images,) `confidences`."""
    bins = compute_reliability_bins(confidences, is_correct)
    return float(np.average(np.abs(bins.mean_scores - bins.accuracies), weights=bins.image_counts))


def compute_bootstrap_interval(
    metric: Callable[[np.ndarray, np.ndarray], float], true_classes: np.ndarray, predicted_classes: np.ndarray
) -> tuple[float, float]:
    """Return the 95% percentile interval of `metric` over resamples of the images."""
    rng = np.random.default_rng(0)
    image_count = len(true_classes)
    resampled_scores = []
    for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
        rows = rng.integers(image_count, size=image_count)
        resampled_scores.append(metric(true_classes[rows], predicted_classes[rows]))
    lower_bound, upper_bound = np.quantile(resampled_scores, [0.025, 0.975])
    return float(lower_bound), float(upper_bound)


def compute_chance_scores(true_classes: np.ndarray, predicted_classes: np.ndarray) -> dict[str, float]:
    """Test whether the predictions depend on the true classes at all.

    Returns:
        The manifest scores `chance_accuracy` and `chance_p_value`. Empty if there are so few images that
        a useful model could fail the test.
    """
    if len(true_classes) < _MIN_CHANCE_TEST_IMAGE_COUNT:
        return {}
    _, perfect_p_value = _run_permutation_test(true_classes, true_classes)
    if perfect_p_value > CHANCE_SIGNIFICANCE_LEVEL:
        return {}
    chance_accuracy, p_value = _run_permutation_test(true_classes, predicted_classes)
    return {"chance_accuracy": chance_accuracy, "chance_p_value": p_value}


def _run_permutation_test(true_classes: np.ndarray, predicted_classes: np.ndarray) -> tuple[float, float]:
    """Return the mean accuracy of shuffled predictions, and the share of shuffles that do at least as well.

    Shuffling keeps the class frequencies, so always predicting the commonest class is no better than chance.
    """
    rng = np.random.default_rng(0)
    shuffled_correct_counts = np.array(
        [np.sum(rng.permutation(predicted_classes) == true_classes) for _ in range(_PERMUTATION_COUNT)]
    )
    correct_count = np.sum(predicted_classes == true_classes)
    p_value = (1 + np.sum(shuffled_correct_counts >= correct_count)) / (1 + _PERMUTATION_COUNT)
    return float(shuffled_correct_counts.mean() / len(true_classes)), float(p_value)
