"""Calibrates and scores a draft from its members' outputs, for training and for recalibration alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from taxastream.core.settings import MeanType, Settings
from taxastream.inference.ensemble import CalibratedEnsemble
from taxastream.inference.members import EnsembleOutputs, stack_member_logits
from taxastream.inference.novelty import MahalanobisScorer
from taxastream.models import metrics
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import Calibration, CascadeCalibration
from taxastream.training.calibration import fit_calibration, fit_cascade
from taxastream_taxonomy.rollup import AncestorSelector


@dataclass(frozen=True)
class TierSample:
    """One tier's outputs on the calibration images."""

    outputs: EnsembleOutputs
    scorer: MahalanobisScorer | None = None
    """None if no member of the tier has embeddings."""
    distances: np.ndarray | None = None
    """(images,), each from a scorer that was not fitted on that image."""

    @classmethod
    def measure_distances(cls, outputs: EnsembleOutputs, scorer: MahalanobisScorer) -> TierSample:
        """Build the sample for a `scorer` that was fitted on other images."""
        return cls(outputs, scorer, scorer.compute_distances(outputs))


@dataclass(frozen=True)
class DraftCalibration:
    """The manifest's fields of the same names."""

    calibration: Calibration
    cascade: CascadeCalibration | None
    scores: dict[str, float]


def calibrate_draft(
    draft: ModelVersion,
    first_tier_candidates: Sequence[TierSample],
    full_sample: TierSample,
    true_classes: np.ndarray,
    ancestor_selector: AncestorSelector,
    *,
    class_sizes: np.ndarray,
    mean: MeanType,
    should_fit_weights: bool,
) -> DraftCalibration:
    """Calibrate both tiers and the gate, and save in `draft` the scorers that the result needs.

    Args:
        first_tier_candidates: The first tier's sample with each scorer that it could use.
        class_sizes: (classes,) counts of training images, or all equal if they are unknown.
    """

    def fit_ensemble(sample: TierSample) -> CalibratedEnsemble:
        calibration = fit_calibration(
            stack_member_logits(sample.outputs),
            sample.distances,
            true_classes,
            ancestor_selector,
            should_fit_weights=should_fit_weights,
        )
        scorer = sample.scorer if calibration.has_novelty else None
        return CalibratedEnsemble(calibration, scorer, ancestor_selector, mean, Settings().taxon_error_rate)

    full_ensemble = fit_ensemble(full_sample)
    if full_ensemble.scorer:
        full_ensemble.scorer.save_tensors(draft.full_scorer_path)
    if len(full_sample.outputs) == 1:
        probabilities = full_ensemble.compute_predictions(full_sample.outputs).probabilities
        return DraftCalibration(full_ensemble.calibration, None, _compute_scores(true_classes, probabilities))

    # A small member can fail to detect novelty, so the first tier uses the one most like the full ensemble.
    first_tier_sample = max(
        first_tier_candidates, key=lambda sample: _correlate_distances(sample, full_sample)
    )
    first_tier = fit_ensemble(first_tier_sample)
    if first_tier.scorer:
        first_tier.scorer.save_tensors(draft.first_tier_scorer_path)
    cascade_fit = fit_cascade(
        first_tier, first_tier_sample.outputs, full_ensemble, full_sample.outputs, true_classes, class_sizes
    )
    scores = _compute_scores(true_classes, cascade_fit.served_probabilities, cascade_fit.early_exit_share)
    return DraftCalibration(full_ensemble.calibration, cascade_fit.calibration, scores)


def _correlate_distances(sample: TierSample, reference: TierSample) -> float:
    """Return the correlation times a factor of `reference` alone. It is defined for one image too."""
    if sample.distances is None or reference.distances is None:
        return -np.inf
    deviations = sample.distances - sample.distances.mean()
    return float(deviations @ reference.distances / (deviations.std() + 1e-9))


def _compute_scores(
    true_classes: np.ndarray, served_probabilities: np.ndarray, early_exit_share: float = 0.0
) -> dict[str, float]:
    predicted_classes = served_probabilities.argmax(axis=1)
    return {
        "images": len(true_classes),
        "accuracy": metrics.compute_accuracy(true_classes, predicted_classes),
        "macro_f1": metrics.compute_macro_f1(true_classes, predicted_classes),
        "log_loss": metrics.compute_log_loss(true_classes, served_probabilities),
        "settled_share": early_exit_share,
        **metrics.compute_chance_scores(true_classes, predicted_classes),
    }
