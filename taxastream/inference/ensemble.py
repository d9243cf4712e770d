"""Turns the outputs of a group of members into predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from taxastream.core.settings import MeanType
from taxastream.inference.combination import (
    average_with_calibration,
    compute_agreement,
    compute_divergence,
    compute_member_probabilities,
    compute_vote_share,
)
from taxastream.inference.members import EnsembleOutputs, stack_member_logits
from taxastream.inference.novelty import UNKNOWN_NOVELTY_THRESHOLD, MahalanobisScorer, compute_novelty
from taxastream.models.manifest import Calibration
from taxastream_taxonomy.rollup import UNKNOWN_TAXON, AncestorSelector


@dataclass(frozen=True)
class PredictionBatch:
    """The predictions for some images. Every field has one entry per image, NaN where it was not measured."""

    probabilities: np.ndarray
    """(images, classes)"""
    member_classes: np.ndarray
    """Per image, an array with the top class of each member that ran."""
    agreement: np.ndarray
    vote_share: np.ndarray
    divergence: np.ndarray
    novelty: np.ndarray
    taxa: np.ndarray
    """Per image, the roll-up `Taxon`."""

    def __len__(self) -> int:
        return len(self.probabilities)

    @property
    def classes(self) -> np.ndarray:
        """(images,) indexes of the most probable classes."""
        return self.probabilities.argmax(axis=1)

    @property
    def confidences(self) -> np.ndarray:
        """(images,) probabilities of the most probable classes."""
        return self.probabilities.max(axis=1)

    @classmethod
    def concatenate(cls, batches: Sequence[PredictionBatch]) -> PredictionBatch:
        return cls(
            *(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls))
        )

    def replace_rows(self, rows: np.ndarray, replacements: PredictionBatch) -> PredictionBatch:
        """Return a copy in which the predictions at the indexes `rows` are `replacements`, in order."""
        columns = {}
        for field in fields(self):
            columns[field.name] = getattr(self, field.name).copy()
            columns[field.name][rows] = getattr(replacements, field.name)
        return PredictionBatch(**columns)


@dataclass(frozen=True)
class CalibratedEnsemble:
    """The calibration of a group of members, such as the first tier or the full ensemble."""

    calibration: Calibration
    scorer: MahalanobisScorer | None
    """None if `calibration` has no novelty."""
    ancestor_selector: AncestorSelector
    mean: MeanType
    max_taxon_error_rate: float

    def compute_member_probabilities(self, ensemble_outputs: EnsembleOutputs) -> np.ndarray:
        """Return (members, images, classes), each member at its fitted temperature."""
        member_logits = stack_member_logits(ensemble_outputs)
        return compute_member_probabilities(member_logits, self.calibration.member_temperatures)

    def compute_predictions(self, ensemble_outputs: EnsembleOutputs) -> PredictionBatch:
        member_probabilities = self.compute_member_probabilities(ensemble_outputs)
        probabilities = average_with_calibration(member_probabilities, self.calibration, self.mean)
        novelty = np.full(len(probabilities), np.nan)
        if self.scorer:
            distances = self.scorer.compute_distances(ensemble_outputs)
            novelty = compute_novelty(distances, member_probabilities, self.calibration)
        taxa = self._select_roll_up_taxa(probabilities, novelty)
        return _build_predictions(probabilities, member_probabilities, novelty, taxa)

    def _select_roll_up_taxa(self, probabilities: np.ndarray, novelty: np.ndarray) -> np.ndarray:
        """Return (images,) `Taxon` objects: the deepest confident ancestor, or unknown for a novel image."""
        threshold = self.calibration.means[self.mean].find_roll_up_threshold(self.max_taxon_error_rate)
        confident_taxa = self.ancestor_selector.select_taxa(probabilities, threshold)
        is_unknown = novelty > UNKNOWN_NOVELTY_THRESHOLD
        return np.fromiter(
            (UNKNOWN_TAXON if is_unknown[row] else taxon for row, taxon in enumerate(confident_taxa)), object
        )


@dataclass(frozen=True)
class UncalibratedMember:
    """An imported classifier that serves alone, with the probabilities of its source runtime."""

    has_sigmoid_outputs: bool
    ancestor_selector: AncestorSelector

    def compute_member_probabilities(self, ensemble_outputs: EnsembleOutputs) -> np.ndarray:
        """Return (1, images, classes). Sigmoids, whose log the backend returns, do not sum to 1."""
        member_logits = stack_member_logits(ensemble_outputs)
        if self.has_sigmoid_outputs:
            return np.exp(member_logits.astype(np.float64))
        return compute_member_probabilities(member_logits, temperatures=[1])

    def compute_predictions(self, ensemble_outputs: EnsembleOutputs) -> PredictionBatch:
        member_probabilities = self.compute_member_probabilities(ensemble_outputs)
        probabilities = member_probabilities[0]
        # No threshold has a known error rate, so each taxon is the label itself.
        taxa = np.fromiter(self.ancestor_selector.select_taxa(probabilities, threshold=0), object)
        return _build_predictions(probabilities, member_probabilities, np.full(len(taxa), np.nan), taxa)


def _build_predictions(
    probabilities: np.ndarray, member_probabilities: np.ndarray, novelty: np.ndarray, taxa: np.ndarray
) -> PredictionBatch:
    if len(member_probabilities) > 1:
        agreement = compute_agreement(member_probabilities)
        vote_share = compute_vote_share(member_probabilities, probabilities.argmax(axis=1))
        divergence = compute_divergence(member_probabilities)
    else:
        agreement, vote_share, divergence = np.full((3, len(probabilities)), np.nan)
    return PredictionBatch(
        probabilities=probabilities,
        member_classes=np.fromiter(member_probabilities.argmax(axis=2).T, object),
        agreement=agreement,
        vote_share=vote_share,
        divergence=divergence,
        novelty=novelty,
        taxa=taxa,
    )
