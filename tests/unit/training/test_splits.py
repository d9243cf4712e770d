from dataclasses import replace
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from taxastream.training.examples import Example, ExampleMetadata
from taxastream.training.splits import assign_folds, generate_groupings, select_holdout

DAY_S = 86_400
TIMED_EXAMPLES = [Example(Path(f"{row}.jpg"), "") for row in range(603)]


def simulate_timed_images(seed, day_count):
    """Return classes and metadata. Images 0 and 1 are duplicates, and the last three are tiny classes."""
    rng = np.random.default_rng(seed)
    classes = np.concatenate([rng.integers(4, size=600), [4, 5, 5]])
    capture_times_s = rng.uniform(0, day_count, len(classes)) * DAY_S
    metadata = [ExampleMetadata(str(row), time_s) for row, time_s in enumerate(capture_times_s.tolist())]
    metadata[1] = replace(metadata[1], content_hash=metadata[0].content_hash)
    return classes, metadata


@given(st.integers(0, 999))
def test_a_day_is_held_out_whole_and_tiny_classes_stay_in_training(seed):
    classes, metadata = simulate_timed_images(seed, day_count=60)
    groupings = generate_groupings(TIMED_EXAMPLES, metadata, has_numbered_bursts=False)

    grouping_name, is_held_out = select_holdout(classes, groupings, 60)

    days = np.array([entry.capture_time_s // DAY_S for entry in metadata])
    assert grouping_name == "days"
    assert not set(days[is_held_out]) & set(days[~is_held_out])
    assert is_held_out[0] == is_held_out[1]
    assert 36 <= is_held_out.sum() <= 66
    assert not is_held_out[-3:].any()


def test_the_images_of_a_single_day_are_split_by_bursts():
    classes, metadata = simulate_timed_images(0, day_count=1)
    groupings = generate_groupings(TIMED_EXAMPLES, metadata, has_numbered_bursts=False)

    grouping_name, is_held_out = select_holdout(classes, groupings, 60)

    times_s = np.array([entry.capture_time_s for entry in metadata])
    assert grouping_name == "bursts"
    assert np.abs(times_s[is_held_out, None] - times_s[~is_held_out]).min() > 60


def test_untimed_frames_with_consecutive_numbers_share_a_fold():
    examples = [
        Example(Path(f"{label}/CAM_{100 * burst + frame:05}.jpg"), label)
        for label in "ab"
        for burst in range(10)
        for frame in range(3)
    ]
    classes = np.repeat([0, 1], 30)
    metadata = [ExampleMetadata(str(row)) for row in range(60)]

    _, fold_indexes = assign_folds(
        classes, generate_groupings(examples, metadata, has_numbered_bursts=True), 5
    )

    assert (fold_indexes.reshape(-1, 3) == fold_indexes[::3, None]).all()
    assert np.bincount(fold_indexes * 2 + classes).tolist() == [6] * 10
