"""Combines the members' probabilities into one distribution, and measures how much the members agree.

`member_probabilities` is always (members, images, classes), summing to 1 over classes. The measures of
agreement need at least two members.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, softmax

from taxastream.core.settings import MeanType
from taxastream.models.manifest import Calibration

# Added to a probability before its logarithm is taken.
_EPSILON = 1e-30


def compute_member_probabilities(member_logits: np.ndarray, temperatures: Sequence[float]) -> np.ndarray:
    """Apply softmax to (members, images, classes) logits in float64, with one temperature per member."""
    return softmax(member_logits.astype(np.float64) / np.array(temperatures)[:, None, None], axis=2)


def average_probabilities(
    member_probabilities: np.ndarray,
    mean: MeanType,
    temperature: float = 1.0,
    member_weights: Sequence[float] | None = None,
) -> np.ndarray:
    """Return the (images, classes) mean over members.

    Args:
        temperature: Changes the confidence, and never the top class.
        member_weights: One per member, positive, on any scale. By default the members count equally.
    """
    if mean == "geometric":
        log_means = np.average(np.log(member_probabilities + _EPSILON), axis=0, weights=member_weights)
    else:
        log_means = np.log(np.average(member_probabilities, axis=0, weights=member_weights) + _EPSILON)
    return softmax(log_means / temperature, axis=1)


def average_with_calibration(
    member_probabilities: np.ndarray,
    calibration: Calibration,
    mean: MeanType,
    member_indexes: Sequence[int] | None = None,
) -> np.ndarray:
    """Return the (images, classes) mean with the fitted weights, over all members or `member_indexes`."""
    mean_calibration = calibration.means[mean]
    indexes = list(member_indexes or range(len(member_probabilities)))
    weights = [mean_calibration.weights[index] for index in indexes]
    return average_probabilities(member_probabilities[indexes], mean, mean_calibration.temperature, weights)


def compute_agreement(member_probabilities: np.ndarray) -> np.ndarray:
    """Return (images,): the mean dot product over pairs of members, S in Kyathanahally et al. (2022)."""
    member_count = len(member_probabilities)
    all_products = (member_probabilities.sum(axis=0) ** 2).sum(axis=1)
    self_products = (member_probabilities**2).sum(axis=(0, 2))
    return ((all_products - self_products) / (member_count * (member_count - 1))).clip(0, 1)


def compute_vote_share(member_probabilities: np.ndarray, predicted_classes: np.ndarray) -> np.ndarray:
    """Return (images,): the share of members whose top class is the one in `predicted_classes`."""
    return (member_probabilities.argmax(axis=2) == predicted_classes).mean(axis=0)


def compute_uncertainty(member_probabilities: np.ndarray) -> np.ndarray:
    """Return (images,): the entropy in nats of the members' unweighted mean."""
    return entr(member_probabilities.mean(axis=0)).sum(axis=1)


def compute_divergence(member_probabilities: np.ndarray) -> np.ndarray:
    """Return (images,): the Jensen-Shannon divergence, scaled so that disjoint distributions give 1."""
    mean_member_entropy = entr(member_probabilities).sum(axis=2).mean(axis=0)
    divergence_nats = compute_uncertainty(member_probabilities) - mean_member_entropy
    return (divergence_nats / np.log(len(member_probabilities))).clip(0, 1)
