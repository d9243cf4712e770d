"""Corrects one cell's counts for the classifier's errors, and forecasts the audit size for a precision.

Labels that people chose to give are known values, and no sample. Errors that they removed after a draw are
among those that the draw measures, so they are subtracted from its estimate.
"""

from dataclasses import dataclass

import numpy as np

from taxastream.analytics.allocation import BAND_COUNT, compute_inclusion_probabilities
from taxastream.analytics.error_model import (
    AuditAnswers,
    ErrorModel,
    ErrorMoments,
    Interval,
    Strata,
    compute_gamma_interval,
    divide_or_zero,
    stack_error_sources,
)

# A forecast starts from these error rates by band, which have the weight of this many answers.
_FORECAST_PRIOR_ERROR_RATES = (0.35, 0.06, 0.01)
_FORECAST_PRIOR_ANSWER_COUNT = 5.0
_FORECAST_STEP_COUNT = 24


@dataclass(frozen=True)
class ChosenLabels:
    """Validated images outside the random sample, in groups of equal images. Each array is (groups,)."""

    stratum_indices: np.ndarray
    true_labels: np.ndarray
    image_counts: np.ndarray
    total_weights: np.ndarray
    exposures: np.ndarray
    """In [0, 1], the share of the answers whose draw could have taken these images."""


_NO_CHOSEN_LABELS = ChosenLabels(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros(0), np.zeros(0))


def estimate_totals(
    strata: Strata,
    answers: AuditAnswers,
    label_values: np.ndarray,
    chosen_labels: ChosenLabels = _NO_CHOSEN_LABELS,
) -> Interval:
    """Estimate each taxon's true total.

    The estimate moves unlabelled images between labels and never creates or drops one, so the totals add up.

    Args:
        answers: Any stratum, or all, may be without an answer.
        label_values: (labels, taxa), what one image of a true label adds to each taxon; not negative.
    """
    label_values = np.asarray(label_values, float)
    unlabelled_model = ErrorModel(_remove_chosen_images(strata, chosen_labels), answers, label_values)
    # The answers say nothing more about a stratum in which every image is validated.
    has_unlabelled_images = unlabelled_model.unaudited_weights[chosen_labels.stratum_indices] > 0
    exposures = chosen_labels.exposures * has_unlabelled_images
    exposed_weights = chosen_labels.total_weights * exposures
    # This model is of the images that the draws could take, which include those that were chosen later.
    sampled_model = unlabelled_model
    if exposures.any():
        sampled_strata = _remove_chosen_images(strata, chosen_labels, 1 - exposures)
        sampled_model = ErrorModel(sampled_strata, answers, label_values)

    remaining_errors = _subtract_known_errors(sampled_model, chosen_labels, exposed_weights)
    remaining_errors = _cap_losses_per_label(remaining_errors, unlabelled_model)
    gains, losses = remaining_errors @ sampled_model.value_changes

    chosen_totals = _sum_taxon_values(chosen_labels.true_labels, chosen_labels.total_weights, label_values)
    exposed_totals = _sum_taxon_values(chosen_labels.true_labels, exposed_weights, label_values)
    min_totals = unlabelled_model.min_totals + chosen_totals
    max_totals = unlabelled_model.max_totals + chosen_totals
    estimates = np.clip(
        unlabelled_model.plain_totals + chosen_totals + gains - losses, min_totals, max_totals
    )

    sampled_interval = sampled_model.compute_interval()
    low = np.clip(sampled_interval.low + chosen_totals - exposed_totals, min_totals, estimates)
    high = np.clip(sampled_interval.high + chosen_totals - exposed_totals, estimates, max_totals)
    if exposures.any():
        # Known errors can use up the sample's whole margin, while others are still undetected.
        missed_errors = unlabelled_model.estimate_missed_errors(
            unlabelled_model.unaudited_weights,
            unlabelled_model.answer_spacings,
            sampled_model.sum_errors_by_band(remaining_errors),
        )
        no_errors = ErrorMoments(np.zeros_like(missed_errors.mean), np.zeros_like(missed_errors.mean))
        minimal_interval = compute_gamma_interval(
            estimates,
            no_errors,
            missed_errors,
            min_totals,
            max_totals,
            unlabelled_model.continuity_corrections,
        )
        low = np.minimum(low, minimal_interval.low)
        high = np.maximum(high, minimal_interval.high)
    return Interval(estimates, low, high)


def _sum_taxon_values(labels: np.ndarray, weights: np.ndarray, label_values: np.ndarray) -> np.ndarray:
    """Return (taxa,): what images with `labels` and `weights` add to each taxon."""
    return np.bincount(labels, weights, len(label_values)) @ label_values


def _remove_chosen_images(
    strata: Strata, chosen_labels: ChosenLabels, removed_shares: np.ndarray | float = 1.0
) -> Strata:
    """Return `strata` without `removed_shares`, (groups,), of each group of `chosen_labels`."""
    stratum_count = len(strata.predicted_labels)
    indices = chosen_labels.stratum_indices
    removed_counts = np.bincount(indices, chosen_labels.image_counts * removed_shares, stratum_count)
    removed_weights = np.bincount(indices, chosen_labels.total_weights * removed_shares, stratum_count)
    return Strata(
        strata.predicted_labels,
        strata.bands,
        strata.image_counts - removed_counts,
        strata.total_weights - removed_weights,
    )


def _subtract_known_errors(
    model: ErrorModel, chosen_labels: ChosenLabels, exposed_weights: np.ndarray
) -> np.ndarray:
    """Return (errors,): the weight that each wrong answer represents, less the errors that people removed.

    An error type is a stratum and a true label. No type goes below zero, which alone would overstate the sum,
    so a band's excess of known errors is taken from its other types, by at most one standard error each.
    """
    is_relabelled = chosen_labels.true_labels != model.predicted_labels[chosen_labels.stratum_indices]
    is_known_error = is_relabelled & (exposed_weights > 0)
    if not is_known_error.any():
        return model.expanded_error_weights
    label_count = len(model.memberships)
    answer_keys = model.error_strata * label_count + model.error_true_labels
    known_keys = (chosen_labels.stratum_indices * label_count + chosen_labels.true_labels)[is_known_error]
    type_keys, type_indices = np.unique(np.concatenate([answer_keys, known_keys]), return_inverse=True)
    answer_types, known_types = np.split(type_indices, [len(answer_keys)])
    type_count = len(type_keys)
    type_bands = model.bands[type_keys // label_count]

    estimated_weights = np.bincount(answer_types, model.expanded_error_weights, type_count)
    known_weights = np.bincount(known_types, exposed_weights[is_known_error], type_count)
    remaining_weights = np.maximum(estimated_weights - known_weights, 0)
    standard_errors = np.sqrt(np.bincount(answer_types, model.expanded_error_weights**2, type_count))
    reducible_weights = np.minimum(remaining_weights, standard_errors)
    band_excesses = np.bincount(type_bands, np.maximum(known_weights - estimated_weights, 0), BAND_COUNT)
    band_reducible_weights = np.bincount(type_bands, reducible_weights, BAND_COUNT)
    reduced_shares = np.minimum(divide_or_zero(band_excesses, band_reducible_weights), 1)
    remaining_weights -= reducible_weights * reduced_shares[type_bands]
    return model.expanded_error_weights * divide_or_zero(remaining_weights, estimated_weights)[answer_types]


def _cap_losses_per_label(error_weights: np.ndarray, model: ErrorModel) -> np.ndarray:
    """Scale `error_weights`, (errors,), so that no label loses more than its unaudited weight in `model`."""
    label_count = len(model.memberships)
    losing_labels = model.predicted_labels[model.error_strata]
    lost_weights = np.bincount(losing_labels, error_weights, label_count)
    available_weights = np.bincount(model.predicted_labels, model.unaudited_weights, label_count)
    return error_weights * np.minimum(divide_or_zero(available_weights, lost_weights), 1)[losing_labels]


def forecast_required_answers(
    strata: Strata,
    answers: AuditAnswers,
    label_values: np.ndarray,
    relative_half_width: float,
    chosen_labels: ChosenLabels = _NO_CHOSEN_LABELS,
) -> np.ndarray:
    """Forecast how many more answers bring each taxon's half-width to `relative_half_width` of its estimate.

    It assumes that the images are allocated by `compute_inclusion_probabilities`, and are wrong as often and
    in the same ways as the answers so far. With few answers the forecast is rough.

    Returns:
        (taxa,), from 0 to the number of unaudited images; NaN where the estimate is 0.
    """
    if not relative_half_width > 0:
        raise ValueError(f"relative_half_width must be above 0, not {relative_half_width}.")
    model = ErrorModel(_remove_chosen_images(strata, chosen_labels), answers, label_values)
    current_interval = estimate_totals(strata, answers, label_values, chosen_labels)
    # The forecast is for the images that are left once the chosen ones are removed.
    chosen_totals = _sum_taxon_values(chosen_labels.true_labels, chosen_labels.total_weights, label_values)
    unlabelled_estimates = current_interval.estimate - chosen_totals
    target_widths = 2 * relative_half_width * current_interval.estimate
    unaudited_count = int(model.unaudited_counts.sum())

    previous_answer_count = 0.0
    previous_widths = current_interval.high - current_interval.low
    required_counts = np.where(previous_widths <= target_widths, 0.0, np.inf)
    for answer_count in _list_forecast_steps(unaudited_count):
        if np.isfinite(required_counts[target_widths > 0]).all():
            break
        interval = _forecast_interval(model, int(answer_count), unlabelled_estimates)
        widths = interval.high - interval.low
        is_newly_met = np.isinf(required_counts) & (widths <= target_widths)
        step_fractions = divide_or_zero(previous_widths - target_widths, previous_widths - widths)
        interpolated_counts = previous_answer_count + step_fractions * (answer_count - previous_answer_count)
        required_counts[is_newly_met] = np.ceil(interpolated_counts)[is_newly_met]
        previous_answer_count = answer_count
        previous_widths = widths
    return np.where(current_interval.estimate > 0, np.minimum(required_counts, unaudited_count), np.nan)


def _list_forecast_steps(unaudited_count: int) -> np.ndarray:
    """Return increasing audit sizes, dense where the width changes fast: at the start and near a census."""
    early_steps = np.geomspace(1, max(unaudited_count, 1), _FORECAST_STEP_COUNT)
    late_steps = unaudited_count * (1 - 0.7 ** np.arange(1, 12))
    return np.unique(np.rint([*early_steps, *late_steps]).clip(1, None))


def _forecast_interval(model: ErrorModel, new_answer_count: int, estimates: np.ndarray) -> Interval:
    """Return the interval to expect around `estimates` after `new_answer_count` more answers."""
    drawn_shares = compute_inclusion_probabilities(
        model.unaudited_counts, model.bands, np.zeros_like(model.bands), new_answer_count
    )
    drawn_counts = drawn_shares * model.unaudited_counts
    unaudited_weights = model.unaudited_weights * (1 - drawn_shares)
    effective_answer_counts = divide_or_zero(model.unaudited_weights, model.answer_spacings) + drawn_counts
    spacings = divide_or_zero(unaudited_weights, effective_answer_counts)
    band_weights = model.sum_by_band(unaudited_weights)

    # Errors of the types that have been observed.
    error_weights = model.expanded_error_weights * (1 - drawn_shares[model.error_strata])
    error_spacings = spacings[model.error_strata] + model.error_weights
    observed_means = error_weights @ model.value_changes
    observed_variances = (error_weights * error_spacings) @ model.squared_value_changes

    band_answer_counts = model.sum_by_band(model.answer_counts)
    credibilities = band_answer_counts / (band_answer_counts + _FORECAST_PRIOR_ANSWER_COUNT)
    prior_rates = np.array(_FORECAST_PRIOR_ERROR_RATES)[:, None]
    band_error_weights = (
        credibilities * model.sum_errors_by_band(error_weights)
        + (1 - credibilities) * prior_rates * band_weights
    )

    # Errors of other types will appear: a proportional share of the band's, but at most what a spacing hides.
    taxon_weights = model.sum_by_band_and_taxon(unaudited_weights)
    taxon_shares = (model.memberships.mean(axis=0) + divide_or_zero(taxon_weights, band_weights)) / 2
    proportional_errors = np.minimum(
        band_error_weights * taxon_shares * (1 - taxon_shares),
        stack_error_sources(band_weights, taxon_weights),
    )
    hidden_weights = divide_or_zero(
        model.sum_by_band(unaudited_weights * model.answer_spacings),
        model.sum_by_band(model.unaudited_weights),
    )
    hidden_errors = divide_or_zero(proportional_errors * hidden_weights, proportional_errors + hidden_weights)
    final_answer_counts = model.sum_by_band(model.answer_counts + drawn_counts)
    new_answer_shares = 1 - divide_or_zero(band_answer_counts, final_answer_counts)
    new_errors = new_answer_shares * hidden_errors * model.value_ranges
    new_errors *= np.maximum(1 - divide_or_zero(observed_means, new_errors.sum(axis=1)), 0)[:, None]
    band_spacing_sums = model.sum_by_band(unaudited_weights * (spacings + model.mean_weights))
    new_error_spacings = divide_or_zero(band_spacing_sums, band_weights) * model.value_ranges

    expected_errors = ErrorMoments(
        observed_means + new_errors.sum(axis=1),
        observed_variances + (new_errors * new_error_spacings).sum(axis=1),
    )
    remaining_share = divide_or_zero(unaudited_weights.sum(), model.unaudited_weights.sum())
    return compute_gamma_interval(
        estimates,
        expected_errors,
        model.estimate_missed_errors(unaudited_weights, spacings, band_error_weights),
        estimates - remaining_share * (estimates - model.min_totals),
        estimates + remaining_share * (model.max_totals - estimates),
        model.continuity_corrections,
    )
