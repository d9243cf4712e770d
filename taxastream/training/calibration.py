"""Fits temperatures, member weights, roll-up thresholds and the exit gate on the validation images.

`true_classes` is always (images,), and `member_probabilities` is (members, images, classes).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, softmax, stdtrit

from taxastream.core.settings import MeanType
from taxastream.inference.cascade import compute_early_exit_mask, compute_weighted_uncertainty
from taxastream.inference.combination import (
    average_probabilities,
    average_with_calibration,
    compute_member_probabilities,
    compute_uncertainty,
)
from taxastream.inference.ensemble import CalibratedEnsemble
from taxastream.inference.members import EnsembleOutputs
from taxastream.inference.novelty import UNKNOWN_NOVELTY_THRESHOLD
from taxastream.models.manifest import Calibration, CascadeCalibration, ExitGate, MeanCalibration, RollUpPoint
from taxastream.models.metrics import compute_log_loss
from taxastream_taxonomy.rollup import AncestorSelector, find_first_confident_level

# From 0.5, below which two taxa could both qualify, to 0.9999.
_ROLL_UP_THRESHOLDS = 1 - np.geomspace(0.5, 1e-4, 80)
_OOD_QUANTILE_COUNT = 201
# Fewer images give no estimate of the spread of the OOD score, so novelty is not measured.
_MIN_NOVELTY_IMAGE_COUNT = 10
# With fewer images, their highest OOD score is typically below the quantile that marks an image as unknown.
_MIN_EMPIRICAL_TAIL_IMAGE_COUNT = 100
_MAX_TAIL_LEVEL = 0.998
# The weight of uncertainty in the OOD score relative to distance, each in its own standard deviations.
_RELATIVE_UNCERTAINTY_WEIGHT = 0.5
_LOG_TEMPERATURE_BOUNDS = (np.log(0.05), np.log(20))
# The standard deviation of the prior on a log temperature, which matters only with a few images.
_TEMPERATURE_PRIOR_STD = 1.0
# A prior towards equal member weights, in nats, so that a few validation images cannot zero a member.
_WEIGHT_PRIOR_NATS = 1.0
_WEIGHT_FIT_CLASS_COUNT = 50
# The standard deviation of the prior on the change of a refitted log temperature.
_REFIT_PRIOR_STD = 0.3

# The share of the full ensemble's labels that the cascade must reproduce.
_MIN_CASCADE_AGREEMENT = 0.998
# To leave a margin for new images, the validation images may use only half of the allowed label changes,
# and must do so at twice the gate's uncertainty limit.
_GATE_SAFETY_FACTOR = 2
# The gate's uncertainty limit is at most this, and proportionally less with fewer validation images.
_MAX_GATE_UNCERTAINTY = 0.2
_SUFFICIENT_IMAGE_COUNT = 1000
# The first tier detects novelty less well, so it escalates far more images than will be called unknown.
_MAX_GATE_NOVELTY = 0.95
_MAX_RIVAL_WEIGHT = 4


@dataclass(frozen=True)
class CascadeFit:
    calibration: CascadeCalibration
    served_probabilities: np.ndarray
    """(images, classes) of the validation images, as the cascade would serve them."""
    early_exit_share: float


def fit_calibration(
    member_logits: np.ndarray,
    distances: np.ndarray | None,
    true_classes: np.ndarray,
    ancestor_selector: AncestorSelector,
    *,
    should_fit_weights: bool = False,
) -> Calibration:
    """Calibrate a group of members for every type of mean.

    Args:
        member_logits: (members, images, classes).
        distances: (images,), from the group's `MahalanobisScorer`. None if it has no embeddings.
        should_fit_weights: Whether to fit the members' weights in the mean, which are otherwise equal.
    """
    member_temperatures = [
        _fit_temperature(partial(_apply_softmax_temperature, logits), true_classes)
        for logits in member_logits
    ]
    member_probabilities = compute_member_probabilities(member_logits, member_temperatures)
    uncertainty_weight = 0.0
    ood_score_quantiles = []
    is_in_distribution = np.ones(len(true_classes), bool)
    if distances is not None and len(distances) >= _MIN_NOVELTY_IMAGE_COUNT:
        uncertainties = compute_uncertainty(member_probabilities)
        uncertainty_weight = float(
            _RELATIVE_UNCERTAINTY_WEIGHT * distances.std() / (uncertainties.std() + 1e-3)
        )
        ood_scores = distances + uncertainty_weight * uncertainties
        ood_score_quantiles = _estimate_quantiles(ood_scores, np.linspace(0, 1, _OOD_QUANTILE_COUNT)).tolist()
        is_in_distribution = ood_scores <= _estimate_quantiles(
            ood_scores, np.array(UNKNOWN_NOVELTY_THRESHOLD)
        )

    mean_calibrations = {}
    for mean in get_args(MeanType):
        if should_fit_weights:
            weights = _fit_member_weights(member_probabilities, mean, true_classes)
        else:
            weights = [1 / len(member_logits)] * len(member_logits)
        average_at_temperature = partial(
            average_probabilities, member_probabilities, mean, member_weights=weights
        )
        temperature = _fit_temperature(average_at_temperature, true_classes)
        probabilities = average_at_temperature(temperature)
        roll_up_curve = _compute_roll_up_curve(
            probabilities[is_in_distribution], true_classes[is_in_distribution], ancestor_selector
        )
        mean_calibrations[mean] = MeanCalibration(
            weights=weights, temperature=temperature, roll_up_curve=roll_up_curve
        )
    return Calibration(
        member_temperatures=member_temperatures,
        means=mean_calibrations,
        uncertainty_weight=uncertainty_weight,
        ood_score_quantiles=ood_score_quantiles,
    )


def fit_cascade(
    first_tier: CalibratedEnsemble,
    first_tier_outputs: EnsembleOutputs,
    full_ensemble: CalibratedEnsemble,
    full_outputs: EnsembleOutputs,
    true_classes: np.ndarray,
    class_sizes: np.ndarray,
) -> CascadeFit:
    """Fit the exit gate and each route's calibration, for every type of mean.

    Args:
        class_sizes: (classes,) counts of training images.
    """
    member_probabilities = full_ensemble.compute_member_probabilities(full_outputs)
    is_in_distribution = ~(
        full_ensemble.compute_predictions(full_outputs).novelty > UNKNOWN_NOVELTY_THRESHOLD
    )
    gates = {}
    first_tier_means = {}
    escalated_means = {}
    probabilities_by_mean = {}
    early_exit_shares = {}
    for mean, first_tier_mean in first_tier.calibration.means.items():
        first_tier_predictions = replace(first_tier, mean=mean).compute_predictions(first_tier_outputs)
        full_probabilities = average_with_calibration(member_probabilities, full_ensemble.calibration, mean)
        gates[mean] = fit_exit_gate(
            first_tier_predictions.probabilities, full_probabilities.argmax(axis=1), class_sizes
        )
        is_early_exit = compute_early_exit_mask(gates[mean], first_tier_predictions)
        early_exit_shares[mean] = float(is_early_exit.mean())

        escalated_mean = _refit_temperature(
            full_ensemble.calibration.means[mean],
            mean,
            member_probabilities[:, ~is_early_exit],
            true_classes[~is_early_exit],
        )
        escalated_probabilities = average_probabilities(
            member_probabilities, mean, escalated_mean.temperature, escalated_mean.weights
        )
        served_probabilities = np.where(
            is_early_exit[:, None], first_tier_predictions.probabilities, escalated_probabilities
        )
        probabilities_by_mean[mean] = served_probabilities

        # `taxon_error_rate` applies to all predictions together, so the routes share one roll-up curve.
        can_have_taxon = is_early_exit | is_in_distribution
        roll_up_curve = _compute_roll_up_curve(
            served_probabilities[can_have_taxon],
            true_classes[can_have_taxon],
            full_ensemble.ancestor_selector,
        )
        first_tier_means[mean] = first_tier_mean.model_copy(update={"roll_up_curve": roll_up_curve})
        escalated_means[mean] = escalated_mean.model_copy(update={"roll_up_curve": roll_up_curve})
    calibration = CascadeCalibration(
        gates=gates,
        first_tier=first_tier.calibration.model_copy(update={"means": first_tier_means}),
        escalated=full_ensemble.calibration.model_copy(update={"means": escalated_means}),
    )
    return CascadeFit(
        calibration, probabilities_by_mean[full_ensemble.mean], early_exit_shares[full_ensemble.mean]
    )


def fit_exit_gate(
    first_tier_probabilities: np.ndarray, full_ensemble_classes: np.ndarray, class_sizes: np.ndarray
) -> ExitGate:
    """Limit the labels that early exits change, and allow none where the full ensemble gives a rare class.

    Args:
        first_tier_probabilities: (images, classes).
        full_ensemble_classes: (images,).
        class_sizes: (classes,) counts of training images. A class below their mean is rare.
    """
    image_count = len(full_ensemble_classes)
    rival_weights = np.sqrt(class_sizes.mean() / class_sizes.clip(min=1e-9)).clip(1, _MAX_RIVAL_WEIGHT)
    uncertainties = compute_weighted_uncertainty(first_tier_probabilities, rival_weights)
    is_changed = full_ensemble_classes != first_tier_probabilities.argmax(axis=1)
    is_rare = rival_weights[full_ensemble_classes] > 1
    allowed_change_count = int(image_count * (1 - _MIN_CASCADE_AGREEMENT) / _GATE_SAFETY_FACTOR)
    uncertainties_to_escalate = [
        *np.sort(uncertainties[is_changed])[allowed_change_count:],
        *uncertainties[is_changed & is_rare],
    ]
    observed_limit = min(uncertainties_to_escalate, default=np.inf) / _GATE_SAFETY_FACTOR
    sample_size_limit = _MAX_GATE_UNCERTAINTY * min(1, image_count / _SUFFICIENT_IMAGE_COUNT)
    return ExitGate(
        rival_weights=rival_weights.tolist(),
        max_uncertainty=min(observed_limit, sample_size_limit),
        max_novelty=_MAX_GATE_NOVELTY,
    )


def _estimate_quantiles(scores: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Return the values below which the score of a new image falls with the probabilities `levels`.

    A new score exceeds all of n others with the probability 1 / (n + 1). So for a small n, the levels beyond
    that come from the prediction interval of a normal distribution.
    """
    image_count = len(scores)
    if image_count >= _MIN_EMPIRICAL_TAIL_IMAGE_COUNT:
        return np.quantile(scores, levels)
    quantiles = np.quantile(scores, levels, method="weibull")
    prediction_std = scores.std(ddof=1) * np.sqrt(1 + 1 / image_count)
    t_values = stdtrit(image_count - 1, levels.clip(0.5, _MAX_TAIL_LEVEL))
    tail_quantiles = np.maximum(quantiles, scores.mean() + t_values * prediction_std)
    return np.where(levels > image_count / (image_count + 1), tail_quantiles, quantiles)


def _apply_softmax_temperature(logits: np.ndarray, temperature: float) -> np.ndarray:
    return softmax(logits / temperature, axis=1)


def _fit_temperature(compute_probabilities: Callable[[float], np.ndarray], true_classes: np.ndarray) -> float:
    """Return the temperature at which the (images, classes) result of `compute_probabilities` fits best."""

    def compute_loss(log_temperature: float) -> float:
        probabilities = compute_probabilities(np.exp(log_temperature))
        prior_penalty = (log_temperature / _TEMPERATURE_PRIOR_STD) ** 2 / 2
        return len(true_classes) * _compute_regularized_log_loss(true_classes, probabilities) + prior_penalty

    return float(np.exp(minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, method="bounded").x))


def _refit_temperature(
    calibration: MeanCalibration, mean: MeanType, member_probabilities: np.ndarray, true_classes: np.ndarray
) -> MeanCalibration:
    """Return `calibration` with its temperature refitted. Few images leave it near the old value."""
    if not len(true_classes):
        return calibration

    def compute_loss(log_factor: float) -> float:
        temperature = calibration.temperature * np.exp(log_factor)
        probabilities = average_probabilities(member_probabilities, mean, temperature, calibration.weights)
        prior_penalty = (log_factor / _REFIT_PRIOR_STD) ** 2 / 2
        return len(true_classes) * compute_log_loss(true_classes, probabilities) + prior_penalty

    factor = np.exp(minimize_scalar(compute_loss, bounds=(-1, 1), method="bounded").x)
    return calibration.model_copy(update={"temperature": float(calibration.temperature * factor)})


def _fit_member_weights(
    member_probabilities: np.ndarray, mean: MeanType, true_classes: np.ndarray
) -> list[float]:
    """Return one weight per member, summing to 1, fitted jointly with a temperature that is discarded."""
    # Only each image's most probable classes affect the weights, and thousands would make the search slow.
    # They are sorted so that the true class is in column 0.
    class_priorities = member_probabilities.mean(axis=0)
    class_priorities[np.arange(len(true_classes)), true_classes] = np.inf
    top_classes = np.argsort(-class_priorities)[None, :, :_WEIGHT_FIT_CLASS_COUNT]
    top_probabilities = np.take_along_axis(member_probabilities, top_classes, axis=2)
    true_columns = np.zeros_like(true_classes)

    def compute_loss(parameters: np.ndarray) -> float:
        """`parameters` is the log temperature, followed by one logit per member."""
        log_weights = log_softmax(parameters[1:])
        probabilities = average_probabilities(
            top_probabilities, mean, np.exp(parameters[0]), np.exp(log_weights).tolist()
        )
        total_loss = len(true_classes) * _compute_regularized_log_loss(true_columns, probabilities)
        return total_loss - _WEIGHT_PRIOR_NATS * log_weights.sum()

    bounds = [_LOG_TEMPERATURE_BOUNDS, *[(-5, 5)] * len(member_probabilities)]
    best_parameters = minimize(compute_loss, np.zeros(len(bounds)), bounds=bounds, tol=1e-5).x
    return softmax(best_parameters[1:]).tolist()


def _compute_regularized_log_loss(true_classes: np.ndarray, probabilities: np.ndarray) -> float:
    """Add one pseudo-error to the log loss, so that a small error-free set does not fit total certainty."""
    runner_up_probabilities = np.partition(probabilities, -2, axis=1)[:, -2]
    pseudo_error_loss = -np.log(runner_up_probabilities.clip(min=1e-300)).mean() / (len(true_classes) + 1)
    return compute_log_loss(true_classes, probabilities) + pseudo_error_loss


def _compute_roll_up_curve(
    probabilities: np.ndarray, true_classes: np.ndarray, ancestor_selector: AncestorSelector
) -> list[RollUpPoint]:
    """Estimate the roll-up taxa's error rate at each threshold, from (images, classes) `probabilities`."""
    ancestor_probabilities = ancestor_selector.compute_ancestor_probabilities(probabilities)
    ancestor_hits = ancestor_selector.compute_ancestor_hits(probabilities.argmax(axis=1), true_classes)
    curve = []
    for threshold in _ROLL_UP_THRESHOLDS:
        levels = find_first_confident_level(ancestor_probabilities, threshold)
        confident_rows = np.flatnonzero(levels >= 0)
        error_count = np.count_nonzero(~ancestor_hits[confident_rows, levels[confident_rows]])
        observed_rate = error_count / max(len(confident_rows), 1)
        # One more error than was observed allows for a small set. Calibration bounds the rate as well.
        smoothed_rate = min((error_count + 1) / (len(confident_rows) + 1), 1 - threshold)
        curve.append(RollUpPoint(threshold=threshold, error_rate=max(observed_rate, smoothed_rate)))
    return curve
