"""Models the classifier's errors among the unaudited images of one cell, and bounds each taxon's total.

A taxon's total is its plain count, plus the images that it gains from other labels, less those that it loses.
Gains and losses are each a weighted count of rare events, so each is bounded by a gamma distribution. A
normal interval would collapse whenever the audit found no error for the taxon.

An array whose first axis has length 2 holds the gains and then the losses.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from taxastream.analytics.allocation import BAND_COUNT

_TAIL_PROBABILITY = 0.025

# The next four constants are the prior for errors that the audit missed. It widens the interval and never
# moves the estimate. On top of its share of the images, a taxon may gain, and lose, these shares of a band's
# errors. Losses get more, because one leak from a bloom can put most of the errors under a single label.
_PRIOR_GAIN_SHARE = 0.1
_PRIOR_LOSS_SHARE = 0.6
# A gamma shape under 1 says that most taxa get far less than expected, and a few far more.
_PRIOR_GAMMA_SHAPE = 0.3
# Each band's error rate is computed as if this many more answers had been wrong.
_PRIOR_ERROR_COUNT = 1.0

# With fewer answers expected, a stratum is often empty, and scaling its answers to its size would be biased.
_MIN_EXPECTED_ANSWERS_TO_SCALE = 3.0


@dataclass(frozen=True)
class Strata:
    """The classified images of one cell, by predicted label and confidence band. Each array is (strata,)."""

    predicted_labels: np.ndarray
    bands: np.ndarray
    image_counts: np.ndarray
    """Includes the audited and the chosen images."""
    total_weights: np.ndarray


@dataclass(frozen=True)
class AuditAnswers:
    """The audited images, each once. Each array is (answers,)."""

    stratum_indices: np.ndarray
    true_labels: np.ndarray
    """May include labels that are never predicted."""
    weights: np.ndarray
    probabilities: np.ndarray
    """The probability that the image had of being audited, in (0, 1]."""


class Interval(NamedTuple):
    """Totals with their 95% bounds, each (taxa,)."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


class ErrorMoments(NamedTuple):
    """The gains and losses among unaudited images, each (2, taxa)."""

    mean: np.ndarray
    variance: np.ndarray


class ErrorModel:
    """One cell's audit answers, expanded to the unaudited images that they represent.

    Args:
        label_values: (labels, taxa), what one image of a true label adds to each taxon; not negative.

    Attributes:
        answer_counts, unaudited_counts, unaudited_weights: (strata,).
        mean_weights: (strata,), of an unaudited image.
        answer_spacings: (strata,), the unaudited weight between one answer and the next. A group of errors
            of that weight can go unnoticed.
        error_strata, error_true_labels, error_weights: (errors,), of the answers that contradict the model.
        expanded_error_weights: (errors,), the unaudited weight that each of those represents.
        value_changes: (2, errors, taxa), what each adds to and removes from each taxon.
        value_ranges: (taxa,), the difference between the highest and lowest value of a label.
        memberships: (labels, taxa), `label_values` scaled to [0, 1].
        plain_totals: (taxa,), with audited images by their answers and the others by their predictions.
        min_totals, max_totals: (taxa,), the limits that the answers leave possible.
        continuity_corrections: (taxa,), half an image. Images are whole, and the gamma distribution is not.
    """

    def __init__(self, strata: Strata, answers: AuditAnswers, label_values: np.ndarray) -> None:
        self.predicted_labels = np.asarray(strata.predicted_labels, int)
        self.bands = np.asarray(strata.bands, int)
        self._answer_strata = np.asarray(answers.stratum_indices, int)
        true_labels = np.asarray(answers.true_labels, int)
        label_values = np.asarray(label_values, float)
        label_count = len(label_values)

        self.answer_counts = self._sum_answers_by_stratum(np.ones(len(true_labels)))
        self.unaudited_counts = np.maximum(strata.image_counts - self.answer_counts, 0)
        leftover_weights = np.maximum(strata.total_weights - self._sum_answers_by_stratum(answers.weights), 0)
        self.unaudited_weights = leftover_weights * (self.unaudited_counts > 0)
        self.mean_weights = divide_or_zero(self.unaudited_weights, self.unaudited_counts)
        expanded_weights = self._expand_answer_weights(strata, answers)
        self.answer_spacings = self._compute_answer_spacings(expanded_weights)

        is_error = true_labels != self.predicted_labels[self._answer_strata]
        self.error_strata = self._answer_strata[is_error]
        self.error_true_labels = true_labels[is_error]
        self.error_weights = answers.weights[is_error]
        self.expanded_error_weights = expanded_weights[is_error]
        net_changes = (
            label_values[self.error_true_labels] - label_values[self.predicted_labels[self.error_strata]]
        )
        self.value_changes = np.stack([np.maximum(net_changes, 0), np.maximum(-net_changes, 0)])
        self.squared_value_changes = self.value_changes**2

        min_values = label_values.min(axis=0)
        self.value_ranges = label_values.max(axis=0) - min_values
        self.memberships = (label_values - min_values) / np.where(self.value_ranges > 0, self.value_ranges, 1)
        self._squared_memberships = self.memberships**2

        audited_totals = np.bincount(true_labels, answers.weights, label_count) @ label_values
        predicted_totals = (
            np.bincount(self.predicted_labels, self.unaudited_weights, label_count) @ label_values
        )
        unaudited_weight = self.unaudited_weights.sum()
        self.plain_totals = audited_totals + predicted_totals
        self.min_totals = audited_totals + unaudited_weight * min_values
        self.max_totals = self.min_totals + unaudited_weight * self.value_ranges
        mean_weight = divide_or_zero(unaudited_weight, self.unaudited_counts.sum())
        self.continuity_corrections = self.value_ranges * mean_weight / 2
        self._prior_error_shares = self._compute_prior_error_shares(strata)

    def compute_interval(self) -> Interval:
        expanded_weights = self.expanded_error_weights
        observed_errors = ErrorMoments(
            expanded_weights @ self.value_changes,
            (expanded_weights * (expanded_weights + self.error_weights)) @ self.squared_value_changes,
        )
        missed_errors = self.estimate_missed_errors(
            self.unaudited_weights, self.answer_spacings, self.sum_errors_by_band(expanded_weights)
        )
        gains, losses = observed_errors.mean
        return compute_gamma_interval(
            self.plain_totals + gains - losses,
            observed_errors,
            missed_errors,
            self.min_totals,
            self.max_totals,
            self.continuity_corrections,
        )

    def estimate_missed_errors(
        self, unaudited_weights: np.ndarray, answer_spacings: np.ndarray, band_error_weights: np.ndarray
    ) -> ErrorMoments:
        """Return the allowance for errors that no answer revealed.

        It is about one answer spacing where the band has many errors, and less where it has few.

        Args:
            unaudited_weights, answer_spacings: (strata,).
            band_error_weights: (bands, 1), the estimated weight of each band's errors.
        """
        spacing_sums = unaudited_weights * answer_spacings
        band_weights = self.sum_by_band(unaudited_weights)
        band_spacing_sums = self.sum_by_band(spacing_sums)
        band_spacings = divide_or_zero(band_spacing_sums, band_weights)
        band_errors = np.minimum(band_error_weights + _PRIOR_ERROR_COUNT * band_spacings, band_weights)

        taxon_weights = self.sum_by_band_and_taxon(unaudited_weights)
        source_weights = stack_error_sources(band_weights, taxon_weights)
        source_spacing_sums = stack_error_sources(band_spacing_sums, self.sum_by_band_and_taxon(spacing_sums))
        source_spacings = divide_or_zero(source_spacing_sums, source_weights)
        prior_errors = np.minimum(band_errors * self._prior_error_shares, source_weights)
        missed_errors = divide_or_zero(
            _PRIOR_GAMMA_SHAPE * prior_errors * source_spacings,
            _PRIOR_GAMMA_SHAPE * source_spacings + prior_errors,
        )

        squared_weights = self._sum_by_band_and_label(unaudited_weights) @ self._squared_memberships
        loss_shares = divide_or_zero(squared_weights, taxon_weights)
        error_sizes = self.value_ranges * np.stack([np.ones_like(taxon_weights), loss_shares])
        band_mean_weights = divide_or_zero(
            self.sum_by_band(unaudited_weights * self.mean_weights), band_weights
        )
        variances = missed_errors * (missed_errors / _PRIOR_GAMMA_SHAPE + band_mean_weights) * error_sizes
        return ErrorMoments(
            missed_errors.sum(axis=1) * self.value_ranges, variances.sum(axis=1) * self.value_ranges
        )

    def sum_by_band(self, stratum_amounts: np.ndarray) -> np.ndarray:
        """Sum (strata,) to (bands, 1)."""
        return np.bincount(self.bands, stratum_amounts, BAND_COUNT)[:, None]

    def sum_errors_by_band(self, error_amounts: np.ndarray) -> np.ndarray:
        """Sum (errors,) to (bands, 1)."""
        return np.bincount(self.bands[self.error_strata], error_amounts, BAND_COUNT)[:, None]

    def sum_by_band_and_taxon(self, stratum_amounts: np.ndarray) -> np.ndarray:
        """Sum (strata,) to (bands, taxa), over the strata that are predicted to be of each taxon."""
        return self._sum_by_band_and_label(stratum_amounts) @ self.memberships

    def _sum_by_band_and_label(self, stratum_amounts: np.ndarray) -> np.ndarray:
        label_count = len(self.memberships)
        flat_indices = self.bands * label_count + self.predicted_labels
        sums = np.bincount(flat_indices, stratum_amounts, BAND_COUNT * label_count)
        return sums.reshape(BAND_COUNT, label_count)

    def _sum_answers_by_stratum(self, answer_amounts: np.ndarray) -> np.ndarray:
        return np.bincount(self._answer_strata, answer_amounts, len(self.predicted_labels)).astype(float)

    def _expand_answer_weights(self, strata: Strata, answers: AuditAnswers) -> np.ndarray:
        """Return (answers,): the unaudited weight that each represents.

        Where that is unbiased, the weights of a stratum are scaled to sum to its unaudited weight.
        """
        expanded_weights = answers.weights * (1 / answers.probabilities - 1)
        represented_counts = self._sum_answers_by_stratum(1 / answers.probabilities)
        expected_answer_counts = strata.image_counts * divide_or_zero(self.answer_counts, represented_counts)
        should_scale = (expected_answer_counts >= _MIN_EXPECTED_ANSWERS_TO_SCALE) | (
            self.unaudited_counts == 0
        )
        scales = divide_or_zero(self.unaudited_weights, self._sum_answers_by_stratum(expanded_weights))
        return expanded_weights * np.where(should_scale, scales, 1)[self._answer_strata]

    def _compute_answer_spacings(self, expanded_weights: np.ndarray) -> np.ndarray:
        """Return (strata,). A stratum without answers gets its band's spacing, or its weight if larger."""
        represented_weights = self._sum_answers_by_stratum(expanded_weights)
        mean_spacings = divide_or_zero(self._sum_answers_by_stratum(expanded_weights**2), represented_weights)
        shortfall_factors = np.maximum(divide_or_zero(self.unaudited_weights, represented_weights), 1)
        band_answer_counts = np.maximum(self.sum_by_band(self.answer_counts), 1)
        band_spacings = self.sum_by_band(self.unaudited_weights) / band_answer_counts
        fallback_spacings = np.maximum(self.unaudited_weights, band_spacings[self.bands, 0])
        return np.where(represented_weights > 0, mean_spacings * shortfall_factors, fallback_spacings)

    def _compute_prior_error_shares(self, strata: Strata) -> np.ndarray:
        """Return (2, 1, taxa): the share of a band's errors that each taxon may gain and lose."""
        taxon_weights = self.sum_by_band_and_taxon(strata.total_weights).sum(axis=0)
        image_shares = divide_or_zero(taxon_weights, np.sum(strata.total_weights))
        # Among a few labels, each must draw a large share of the errors.
        extra_shares = np.maximum([_PRIOR_GAIN_SHARE, _PRIOR_LOSS_SHARE], 2 / len(self.memberships))
        return np.minimum(image_shares + extra_shares[:, None, None], 1)


def stack_error_sources(band_amounts: np.ndarray, taxon_amounts: np.ndarray) -> np.ndarray:
    """Return (2, bands, taxa): a taxon gains from the rest of each band, and loses from its own part.

    Args:
        band_amounts: (bands, 1).
        taxon_amounts: (bands, taxa).
    """
    return np.stack([np.maximum(band_amounts - taxon_amounts, 0), taxon_amounts])


def compute_gamma_interval(
    estimates: np.ndarray,
    observed_errors: ErrorMoments,
    missed_errors: ErrorMoments,
    min_totals: np.ndarray,
    max_totals: np.ndarray,
    continuity_corrections: np.ndarray,
) -> Interval:
    """Bound gains and losses separately, and combine their margins in quadrature (Zou and Donner's MOVER)."""
    upper_quantiles = _compute_gamma_quantile(
        observed_errors.mean + missed_errors.mean,
        observed_errors.variance + missed_errors.variance,
        1 - _TAIL_PROBABILITY,
    )
    lower_quantiles = _compute_gamma_quantile(
        observed_errors.mean, observed_errors.variance, _TAIL_PROBABILITY
    )
    more_gains, more_losses = np.maximum(upper_quantiles - observed_errors.mean, 0)
    fewer_gains, fewer_losses = observed_errors.mean - lower_quantiles
    # Clipping the estimate first keeps an extreme one from pinning both bounds to the same limit.
    clipped_estimates = np.clip(estimates, min_totals, max_totals)
    low = clipped_estimates - np.hypot(fewer_gains, more_losses) - continuity_corrections
    high = clipped_estimates + np.hypot(more_gains, fewer_losses) + continuity_corrections
    return Interval(clipped_estimates, np.maximum(low, min_totals), np.minimum(high, max_totals))


def _compute_gamma_quantile(mean: np.ndarray, variance: np.ndarray, probability: float) -> np.ndarray:
    from scipy.special import gammaincinv  # Slow to import, and uncorrected counts do not need it.

    shape = np.maximum(divide_or_zero(mean**2, variance), 1e-9)
    return gammaincinv(shape, probability) * mean / shape


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, giving 0 where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
