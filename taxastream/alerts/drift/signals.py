"""Statistical tests on the latest images. Each returns a `DriftSignal`, or None if the data are too few.

An array axis of length 2 holds the quality features: sharpness, then contrast.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from taxastream.alerts.drift.features import ImageObservation

MIN_REFERENCE_GROUP_SIZE = 5
_HIGH_NOVELTY_THRESHOLD = 0.9

# For a normal distribution: the standard deviation over the median absolute deviation, and the standard
# error of a median over that of a mean.
_MAD_TO_STANDARD_DEVIATION = 1.48
_MEDIAN_ERROR_FACTOR = 1.25

# A fault affects every taxon and a bloom only one, so no taxon weighs more than this many images.
_MAX_GROUP_WEIGHT = 8
_MIN_GROUP_COUNT = 3

_FIELD_SHIFT_THRESHOLDS = np.array([0.17, 0.17])
_FIELD_SHIFT_STANDARD_ERRORS = 5.0

_PATCH_SHIFT_THRESHOLDS = np.array([0.38, 0.38])
_PATCH_SHIFT_STANDARD_ERRORS = 6.5
_PATCH_SURPRISE_THRESHOLD_NATS = 12
_PATCH_SIZES = (10, 20, 40)
_PATCH_REFERENCE_NEIGHBOUR_COUNT = 20
_PATCH_CANDIDATE_COUNT = 5

_STUCK_IMAGE_THRESHOLD = 12
_STUCK_RADIUS_PX = 15

_FRAME_LOSS_THRESHOLDS = np.array([0.3, 1.1])
_MIN_FRAME_GROUP_SIZE = 8

_AGREEMENT_LOSS_THRESHOLD = 0.25
_HIGH_NOVELTY_GAIN_THRESHOLD = 0.35

# By feature: for a fall, and for a rise.
_SHIFT_ADJECTIVES = (("less sharp", "sharper"), ("fainter", "brighter"))


class DriftSignal(NamedTuple):
    """The detector's state stores it as an array, so the order of the fields is a stored format."""

    strength: float
    """The test's statistic over its threshold, so 1 or more is an alarm."""
    description: str = ""
    observations: Sequence[ImageObservation] = ()
    """The most affected images first."""


class QualityFeatures(NamedTuple):
    observations: list[ImageObservation]
    offsets: np.ndarray
    """(images, 2): each image's features, less the reference median of its group."""

    def select_images(self, indexes: Sequence[int]) -> Self:
        return self._replace(
            observations=[self.observations[index] for index in indexes], offsets=self.offsets[list(indexes)]
        )


def compute_quality_features(
    window: Sequence[ImageObservation], reference: Mapping[str, Sequence[ImageObservation]]
) -> tuple[QualityFeatures, QualityFeatures]:
    """Return the features of `window` and of `reference`. Both are empty until a group has a reference."""
    reference_groups = {
        group: observations
        for group, observations in reference.items()
        if len(observations) >= MIN_REFERENCE_GROUP_SIZE
    }
    medians = {
        group: _compute_median_quality(observations) for group, observations in reference_groups.items()
    }
    if not medians:
        return _subtract_group_medians([], {}), _subtract_group_medians([], {})

    # A new group may resemble any reference group. Only what lies beyond them all counts as a change.
    lowest_medians = np.min(list(medians.values()), axis=0)
    highest_medians = np.max(list(medians.values()), axis=0)
    for group in {observation.group for observation in window} - medians.keys():
        group_observations = [observation for observation in window if observation.group == group]
        medians[group] = _compute_median_quality(group_observations).clip(lowest_medians, highest_medians)

    reference_observations = [observation for group in reference_groups.values() for observation in group]
    return _subtract_group_medians(window, medians), _subtract_group_medians(reference_observations, medians)


def measure_field_shift(
    current: QualityFeatures, reference: QualityFeatures, *, is_alarm_raised: bool
) -> DriftSignal | None:
    """Test for blur or dimming of the whole field of view.

    Args:
        is_alarm_raised: Clearing an alarm needs evidence too, so neither new groups nor a large standard
            error may then lower the strength.
    """
    if is_alarm_raised:
        reference_groups = {observation.group for observation in reference.observations}
        current = current.select_images(
            [
                index
                for index, observation in enumerate(current.observations)
                if observation.group in reference_groups
            ]
        )
    group_sizes = Counter(observation.group for observation in current.observations)
    weights = np.array(
        [min(1, _MAX_GROUP_WEIGHT / group_sizes[observation.group]) for observation in current.observations]
    )
    if weights.sum() < _MIN_GROUP_COUNT * _MAX_GROUP_WEIGHT - 1e-6:
        return None

    shifts = np.quantile(current.offsets, 0.5, axis=0, weights=weights, method="inverted_cdf")
    thresholds = _FIELD_SHIFT_THRESHOLDS
    if not is_alarm_raised:
        standard_errors = (
            _MEDIAN_ERROR_FACTOR * _estimate_standard_deviations(reference) / np.sqrt(weights.sum())
        )
        thresholds = np.maximum(thresholds, _FIELD_SHIFT_STANDARD_ERRORS * standard_errors)
    strengths = np.abs(shifts) / thresholds
    feature_index = int(strengths.argmax())
    description = f"across {len(group_sizes)} labels, they are {_describe_shift(shifts, feature_index)}"
    return DriftSignal(strengths[feature_index], description, current.observations[::-1])


def measure_degraded_patch(current: QualityFeatures, reference: QualityFeatures) -> DriftSignal | None:
    """Test each image's nearest neighbours for lower quality than the rest of the field, as under a smear."""
    current = _select_positioned_images(current)
    reference = _select_positioned_images(reference)
    if min(len(current.observations), len(reference.observations)) < 2 * max(_PATCH_SIZES):
        return None
    positions = _stack_positions(current.observations)
    offsets = _subtract_field_pattern(current, reference)
    standard_deviations = _estimate_standard_deviations(reference)
    neighbours_by_distance = _compute_distances(positions, positions).argsort(axis=1)

    strongest_signal = DriftSignal(0)
    for patch_size in _PATCH_SIZES:
        patches = neighbours_by_distance[:, :patch_size]
        shifts = np.median(offsets[patches], axis=1)
        strengths = _compute_patch_strengths(offsets, patches, shifts, standard_deviations)
        for patch_index in np.argsort(-strengths.max(axis=1))[:_PATCH_CANDIDATE_COUNT]:
            feature_index = int(strengths[patch_index].argmax())
            strength = strengths[patch_index, feature_index]
            degraded_observations = [
                current.observations[index]
                for index in patches[patch_index]
                if offsets[index, feature_index] < shifts[patch_index, feature_index] / 2
            ]
            group_count = len({observation.group for observation in degraded_observations})
            if strength > strongest_signal.strength and group_count >= _MIN_GROUP_COUNT:
                x_px, y_px = positions[patches[patch_index]].mean(axis=0)
                change = _describe_shift(shifts[patch_index], feature_index)
                description = f"around x={x_px:.0f}, y={y_px:.0f} in the field, they are {change}"
                strongest_signal = DriftSignal(strength, description, degraded_observations)
    return strongest_signal


def measure_stuck_object(window: Sequence[ImageObservation]) -> DriftSignal | None:
    """Test for an object on the viewport, which is cropped from frame after frame at one position."""
    observations = [observation for observation in window if observation.centre_x_px is not None]
    if not observations:
        return None
    positions = _stack_positions(observations)
    distances = _compute_distances(positions, positions)
    is_within_radius = distances <= _STUCK_RADIUS_PX
    inner_counts = is_within_radius.sum(axis=1)
    surrounding_counts = (distances <= 4 * _STUCK_RADIUS_PX).sum(axis=1) - inner_counts
    # In a narrow field, chance alone puts a sixteenth of the outer circle's images in the inner one.
    excess_counts = inner_counts - surrounding_counts / 5

    centre_index = int(excess_counts.argmax())
    stuck_observations = [observations[index] for index in np.flatnonzero(is_within_radius[centre_index])]
    x_px, y_px = positions[centre_index]
    description = (
        f"{len(stuck_observations)} of the last {len(observations)} are of something stuck at "
        f"x={x_px:.0f}, y={y_px:.0f} in the field"
    )
    return DriftSignal(
        excess_counts[centre_index] / _STUCK_IMAGE_THRESHOLD, description, stuck_observations[::-1]
    )


def measure_frame_degradation(current: QualityFeatures) -> DriftSignal | None:
    """Test a camera trap's frames for a large loss of quality, by day and by night alike.

    Weather and seasons change a scene, so a gain or a loss in only one group does not count.
    """
    groups = np.array([observation.group for observation in current.observations])
    group_shifts = [
        np.median(current.offsets[groups == group], axis=0)
        for group, group_size in Counter(groups).items()
        if group_size >= _MIN_FRAME_GROUP_SIZE
    ]
    if not group_shifts:
        return None
    shifts = np.max(group_shifts, axis=0)
    strengths = -shifts / _FRAME_LOSS_THRESHOLDS
    feature_index = int(strengths.argmax())
    description = f"they are {_describe_shift(shifts, feature_index)}"
    return DriftSignal(strengths[feature_index], description, current.observations[::-1])


def measure_community_change(
    observations: Sequence[ImageObservation], reference_agreement: float, reference_high_novelty_share: float
) -> DriftSignal:
    """Test images that one model version scored for a fall in agreement or a rise in novelty."""
    agreement = np.mean([observation.agreement or 0 for observation in observations])
    high_novelty_share = np.mean([has_high_novelty(observation) for observation in observations])
    strength = max(
        (reference_agreement - agreement) / _AGREEMENT_LOSS_THRESHOLD,
        (high_novelty_share - reference_high_novelty_share) / _HIGH_NOVELTY_GAIN_THRESHOLD,
    )

    least_typical_first = sorted(
        observations, key=lambda observation: (observation.agreement or 0) - (observation.novelty or 0)
    )
    least_typical_third = least_typical_first[: len(observations) // 3]
    label_counts = Counter(observation.label for observation in least_typical_third)
    common_labels = " or ".join(label for label, _ in label_counts.most_common(2))
    findings = []
    if observations[0].agreement is not None:
        findings.append(f"the members' agreement is {agreement:.2f} where {reference_agreement:.2f} is usual")
    if observations[0].novelty is not None:
        findings.append(
            f"{high_novelty_share:.0%} of the images have a high novelty where "
            f"{reference_high_novelty_share:.0%} is usual"
        )
    description = f"{', and '.join(findings)}. The least typical are mostly labelled {common_labels}"
    return DriftSignal(float(strength), description, least_typical_first)


def has_scores(observation: ImageObservation) -> bool:
    """A single member has no agreement, and an uncalibrated one has no novelty either."""
    return observation.agreement is not None or observation.novelty is not None


def has_high_novelty(observation: ImageObservation) -> bool:
    return (observation.novelty or 0) > _HIGH_NOVELTY_THRESHOLD


def _stack_quality(observations: Sequence[ImageObservation]) -> np.ndarray:
    """Return (images, 2): sharpness and contrast."""
    return np.array([(observation.sharpness, observation.contrast) for observation in observations]).reshape(
        -1, 2
    )


def _stack_positions(observations: Sequence[ImageObservation]) -> np.ndarray:
    """Return (images, 2): x and y in pixels."""
    return np.array([(observation.centre_x_px, observation.centre_y_px) for observation in observations])


def _compute_median_quality(observations: Sequence[ImageObservation]) -> np.ndarray:
    return np.median(_stack_quality(observations), axis=0)


def _subtract_group_medians(
    observations: Sequence[ImageObservation], medians_by_group: Mapping[str, np.ndarray]
) -> QualityFeatures:
    medians = np.reshape([medians_by_group[observation.group] for observation in observations], (-1, 2))
    return QualityFeatures(list(observations), _stack_quality(observations) - medians)


def _select_positioned_images(features: QualityFeatures) -> QualityFeatures:
    return features.select_images(
        [
            index
            for index, observation in enumerate(features.observations)
            if observation.centre_x_px is not None
        ]
    )


def _estimate_standard_deviations(reference: QualityFeatures) -> np.ndarray:
    """Return (2,), from the median absolute deviation, and never zero."""
    return _MAD_TO_STANDARD_DEVIATION * np.median(np.abs(reference.offsets), axis=0) + 1e-3


def _subtract_field_pattern(current: QualityFeatures, reference: QualityFeatures) -> np.ndarray:
    """Return (images, 2): the offsets of `current`, relative to their position and to the whole field."""
    # The corners of a field may always have been darker.
    distances = _compute_distances(
        _stack_positions(current.observations), _stack_positions(reference.observations)
    )
    neighbour_count = _PATCH_REFERENCE_NEIGHBOUR_COUNT
    nearest_references = distances.argpartition(neighbour_count, axis=1)[:, :neighbour_count]
    local_offsets = current.offsets - np.median(reference.offsets[nearest_references], axis=1)
    return local_offsets - np.median(local_offsets, axis=0)


def _compute_patch_strengths(
    offsets: np.ndarray, patches: np.ndarray, patch_shifts: np.ndarray, standard_deviations: np.ndarray
) -> np.ndarray:
    """Return (patches, 2): the lesser of each patch's loss of quality and its improbability by chance.

    Args:
        offsets: (images, 2).
        patches: (patches, patch_size), indexes into `offsets`.
        patch_shifts: (patches, 2), the median offset in each patch.
        standard_deviations: (2,), of one image's offset.
    """
    patch_size = patches.shape[1]
    error_bounds = (
        _PATCH_SHIFT_STANDARD_ERRORS * _MEDIAN_ERROR_FACTOR * standard_deviations / np.sqrt(patch_size)
    )
    shift_strengths = -patch_shifts / np.maximum(_PATCH_SHIFT_THRESHOLDS, error_bounds)

    # Where a bloom brings faint images all over the field, some are neighbours by chance.
    is_degraded = offsets < -_PATCH_SHIFT_THRESHOLDS / 2
    patch_shares = is_degraded[patches].mean(axis=1).clip(0.01, 0.99)
    field_shares = is_degraded.mean(axis=0)
    divergences = _compute_bernoulli_divergence(patch_shares, field_shares.clip(0.01, 0.99))
    surprises_nats = np.where(patch_shares > field_shares, patch_size * divergences, 0)
    return np.minimum(shift_strengths, surprises_nats / _PATCH_SURPRISE_THRESHOLD_NATS)


def _compute_distances(positions: np.ndarray, other_positions: np.ndarray) -> np.ndarray:
    """Return (m, n) Euclidean distances between (m, 2) and (n, 2) positions."""
    return np.hypot(positions[:, :1] - other_positions[:, 0], positions[:, 1:] - other_positions[:, 1])


def _compute_bernoulli_divergence(share: np.ndarray, expected_share: np.ndarray) -> np.ndarray:
    """Return the Kullback-Leibler divergence of `share` from `expected_share`, in nats."""
    return share * np.log(share / expected_share) + (1 - share) * np.log((1 - share) / (1 - expected_share))


def _describe_shift(shifts: np.ndarray, feature_index: int) -> str:
    shift = shifts[feature_index]
    adjective = _SHIFT_ADJECTIVES[feature_index][int(shift > 0)]
    return f"{abs(np.expm1(shift)):.0%} {adjective} than usual"
