import numpy as np
import pytest

from taxastream.retraining.comparison import compare_models


def compare_wins_and_losses(win_count, loss_count, lost_label="common", *, are_losses_random=False):
    """Compare two models that are both correct on 101 random images, and differ on some more."""
    # The columns: the true label, is the champion correct, is the challenger correct, is it a random image.
    rows = [("common", True, True, True)] * 100 + [("rare", True, True, True)]
    rows += [("common", False, True, False)] * win_count
    rows += [(lost_label, True, False, are_losses_random)] * loss_count
    true_labels, *masks = zip(*rows, strict=True)
    return compare_models(true_labels, *np.array(masks))


def test_challenger_that_wins_clearly_passes():
    assert compare_wins_and_losses(20, 4).has_passed


@pytest.mark.parametrize(
    ("win_count", "loss_count", "lost_label", "are_losses_random", "expected_reason"),
    [
        (6, 4, "common", False, "does not show"),
        (0, 0, "common", False, "does not show"),
        (20, 4, "rare", False, "lost most of rare"),
        (20, 4, "common", True, "worse on the audited"),
    ],
)
def test_challenger_must_win_clearly_and_lose_no_class(
    win_count, loss_count, lost_label, are_losses_random, expected_reason
):
    comparison = compare_wins_and_losses(
        win_count, loss_count, lost_label, are_losses_random=are_losses_random
    )
    assert not comparison.has_passed
    assert expected_reason in comparison.reason


def test_challenger_that_lacks_one_of_the_champions_classes_is_rejected():
    all_true = np.ones(20, bool)
    comparison = compare_models(["common"] * 20, ~all_true, all_true, all_true, dropped_labels=["rare"])
    assert not comparison.has_passed
    assert "no images of rare" in comparison.reason
