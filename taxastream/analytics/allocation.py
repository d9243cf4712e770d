"""Allocates an audit's images to its strata."""

import numpy as np

CONFIDENCE_THRESHOLDS = (0.9, 0.98)
"""An image's confidence band is the number of these that its confidence reaches."""
BAND_COUNT = len(CONFIDENCE_THRESHOLDS) + 1

# The relative probability of being drawn, by confidence band. The ratios are flatter than calibrated error
# rates would make optimal, because a model in the field is also wrong where it is confident.
_BAND_WEIGHTS = (6.0, 2.5, 1.0)
# Small strata are favoured only mildly, because a rare taxon's missing images are in the large ones.
_STRATUM_SIZE_EXPONENT = 0.85
# Halfway between the same number for every cell, best for each, and the same rate, best for their sum.
_CELL_SIZE_EXPONENT = 0.5


def compute_inclusion_probabilities(
    stratum_sizes: np.ndarray, bands: np.ndarray, cell_ids: np.ndarray, sample_size: int
) -> np.ndarray:
    """Return, for each stratum, the probability that one of its images is drawn.

    Args:
        stratum_sizes: (strata,), the number of images to draw from.
        bands: (strata,), the confidence band, 0 for the least confident.
        cell_ids: (strata,), equal for the strata of one deployment and period.
        sample_size: The number of images to draw, at least 1. There may be more strata than that.

    Returns:
        (strata,) in (0, 1], with `probabilities @ stratum_sizes == min(sample_size, stratum_sizes.sum())`.
    """
    if sample_size < 1:
        raise ValueError(f"sample_size must be at least 1, not {sample_size}.")
    sizes = np.asarray(stratum_sizes, dtype=float)
    if sample_size >= sizes.sum():
        return np.ones(len(sizes))
    _, cell_indices = np.unique(cell_ids, return_inverse=True)
    image_weights = np.take(_BAND_WEIGHTS, bands) * np.maximum(sizes, 1) ** (_STRATUM_SIZE_EXPONENT - 1)
    cell_sizes = np.maximum(np.bincount(cell_indices, sizes), 1)
    cell_weights = np.bincount(cell_indices, image_weights * sizes)
    cell_scales = cell_sizes**_CELL_SIZE_EXPONENT / np.where(cell_weights > 0, cell_weights, 1)
    image_weights *= cell_scales[cell_indices]

    # A stratum that is drawn completely passes the rest of its allocation on to the others.
    is_census = np.zeros(len(sizes), dtype=bool)
    while True:
        remaining_sample_size = sample_size - sizes[is_census].sum()
        probabilities = image_weights * remaining_sample_size / (image_weights * sizes)[~is_census].sum()
        is_overallocated = (probabilities > 1) & ~is_census
        if not is_overallocated.any():
            return np.where(is_census, 1.0, probabilities)
        is_census |= is_overallocated


def draw_sample_sizes(
    probabilities: np.ndarray, stratum_sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Round each stratum's expected number of images up or down at random, keeping the total.

    Args:
        probabilities: (strata,), from `compute_inclusion_probabilities`.
        stratum_sizes: (strata,), the number of images to draw from.

    Returns:
        (strata,) integers, at most `stratum_sizes`, whose expectation is `probabilities * stratum_sizes`.
    """
    expected_sizes = probabilities * stratum_sizes
    sample_sizes = np.floor(expected_sizes).astype(np.int64)
    remainder = round(float(expected_sizes.sum())) - int(sample_sizes.sum())
    if remainder:
        # Systematic sampling of the fractional parts, shuffled so that no pattern in the strata biases it.
        shuffled_strata = rng.permutation(np.flatnonzero(expected_sizes > sample_sizes))
        cumulative_fractions = np.cumsum((expected_sizes - sample_sizes)[shuffled_strata])
        sampling_points = rng.random() + np.arange(remainder)
        hit_indices = np.searchsorted(cumulative_fractions[:-1], sampling_points, side="right")
        sample_sizes[shuffled_strata[hit_indices]] += 1
    return sample_sizes
