"""Decides whether a challenger is better than the champion, on the same test images."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binom

from taxastream.retraining.decisions import ClassResult, ModelComparison

_IMPROVEMENT_SIGNIFICANCE = 0.05
# Lax on purpose: weak evidence of harm on the randomly sampled images is enough to reject a challenger.
_HARM_SIGNIFICANCE = 0.2
_MIN_CORRECT_COUNT_FOR_COLLAPSE = 3


def compare_models(
    true_labels: Sequence[str],
    is_champion_correct: np.ndarray,
    is_challenger_correct: np.ndarray,
    is_random_sample: np.ndarray,
    dropped_labels: Sequence[str] = (),
) -> ModelComparison:
    """Pass the challenger if it is significantly more accurate and has lost no class.

    Images that were reviewed because the champion was uncertain favour any other model. So the challenger
    must also not be worse on the randomly sampled images alone.

    Args:
        is_champion_correct: (images,) booleans, like the next two.
        dropped_labels: The champion's classes that the challenger lacks. No test image may show that loss.
    """
    is_win = is_challenger_correct & ~is_champion_correct
    is_loss = is_champion_correct & ~is_challenger_correct
    win_count = int(is_win.sum())
    loss_count = int(is_loss.sum())
    p_value = _compute_sign_test_p_value(win_count, loss_count)
    harm_p_value = _compute_sign_test_p_value(
        int(is_loss[is_random_sample].sum()), int(is_win[is_random_sample].sum())
    )
    class_results = _count_correct_by_class(true_labels, is_champion_correct, is_challenger_correct)
    collapsed_labels = [result.label for result in class_results if _has_class_collapsed(result)]

    rejection_cause = None
    if p_value >= _IMPROVEMENT_SIGNIFICANCE:
        rejection_cause = f"which does not show that it is better (p = {p_value:.2g})"
    elif dropped_labels:
        rejection_cause = f"but it had no images of {', '.join(dropped_labels)}, and no longer knows them"
    elif collapsed_labels:
        rejection_cause = f"but it lost most of {', '.join(collapsed_labels)}"
    elif harm_p_value < _HARM_SIGNIFICANCE:
        rejection_cause = "but it seems worse on the audited and validation images"
    summary = (
        f"It alone was right on {win_count:,} of {len(true_labels):,} images, "
        f"and the current model alone on {loss_count:,}"
    )
    return ModelComparison(
        has_passed=rejection_cause is None,
        reason=f"{summary}, {rejection_cause}." if rejection_cause else f"{summary} (p = {p_value:.2g}).",
        test_image_count=len(true_labels),
        only_champion_correct_count=loss_count,
        only_challenger_correct_count=win_count,
        champion_accuracy=float(is_champion_correct.mean()),
        challenger_accuracy=float(is_challenger_correct.mean()),
        p_value=p_value,
        class_results=class_results,
    )


def _compute_sign_test_p_value(success_count: int, failure_count: int) -> float:
    """Return the p-value of McNemar's exact one-sided test that successes outnumber failures."""
    return float(binom.sf(success_count - 1, success_count + failure_count, 0.5))


def _count_correct_by_class(
    true_labels: Sequence[str], is_champion_correct: np.ndarray, is_challenger_correct: np.ndarray
) -> list[ClassResult]:
    label_array = np.array(true_labels)
    class_results = []
    for label in sorted(set(true_labels)):
        is_in_class = label_array == label
        class_results.append(
            ClassResult(
                label=label,
                image_count=int(is_in_class.sum()),
                champion_correct_count=int(is_champion_correct[is_in_class].sum()),
                challenger_correct_count=int(is_challenger_correct[is_in_class].sum()),
            )
        )
    return class_results


def _has_class_collapsed(result: ClassResult) -> bool:
    """Return whether the challenger is correct on under half as many images of a class as the champion."""
    if result.champion_correct_count < _MIN_CORRECT_COUNT_FOR_COLLAPSE:
        return False
    return result.challenger_correct_count < result.champion_correct_count / 2
