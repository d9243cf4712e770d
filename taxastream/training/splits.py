"""Splits that keep correlated images on one side, so that a validation score predicts new days."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from taxastream.training.examples import Example, ExampleMetadata, encode_labels

_HOLDOUT_SHARE = 0.1
_MAX_HOLDOUT_COUNT = 1000
_MAX_BURST_GAP_S = 60
_MAX_BURST_NUMBER_GAP = 2
_MAX_HELD_OUT_CLASS_SHARE = 0.34
_DAY_S = 86_400

type _Link = tuple[int, int]
"""The indexes of two images that must be in one group."""


@dataclass(frozen=True)
class Grouping:
    name: str
    """What each group keeps together: "days", "bursts" or "identical images"."""
    group_ids: np.ndarray
    """(images,), numbered from 0."""


class _NumberedFile(NamedTuple):
    directory: str
    name_prefix: str
    number: int
    image_index: int


def generate_groupings(
    examples: Sequence[Example], metadata: Sequence[ExampleMetadata], *, has_numbered_bursts: bool
) -> Iterator[Grouping]:
    """Yield the possible groupings of the images, from the coarsest to the finest.

    Args:
        has_numbered_bursts: Whether files with no capture time and consecutive numbers form a burst.
    """
    image_count = len(metadata)
    duplicate_links = _link_equal_keys([entry.content_hash for entry in metadata])
    capture_times_s = [entry.capture_time_s for entry in metadata]
    burst_links = _link_close_times(capture_times_s)
    if has_numbered_bursts:
        burst_links += _link_consecutive_file_numbers(examples, capture_times_s)
    annotated_group_links = _link_equal_keys([example.group for example in examples])
    burst_links += [(first, second) for first, second in annotated_group_links if first != second]

    if any(time_s is not None for time_s in capture_times_s):
        day_links = _link_equal_keys(
            [None if time_s is None else time_s // _DAY_S for time_s in capture_times_s]
        )
        yield Grouping("days", _compute_component_ids(image_count, duplicate_links + burst_links + day_links))
    if burst_links:
        yield Grouping("bursts", _compute_component_ids(image_count, duplicate_links + burst_links))
    yield Grouping("identical images", _compute_component_ids(image_count, duplicate_links))


def select_validation_images(
    examples: Sequence[Example],
    metadata: Sequence[ExampleMetadata],
    *,
    has_numbered_bursts: bool,
    trained_hashes: Collection[str] = (),
) -> tuple[str, np.ndarray]:
    """Hold out about a tenth of the images, but none whose content is in `trained_hashes`.

    Returns:
        How they were chosen, in words, and an (images,) mask of them.
    """
    is_held_out = np.zeros(len(examples), dtype=bool)
    rows = [row for row, entry in enumerate(metadata) if entry.content_hash not in trained_hashes]
    if not rows:
        return "none", is_held_out
    classes, labels = encode_labels(examples)
    groupings = generate_groupings(
        [examples[row] for row in rows],
        [metadata[row] for row in rows],
        has_numbered_bursts=has_numbered_bursts,
    )
    target_count = min(_MAX_HOLDOUT_COUNT, max(round(len(examples) * _HOLDOUT_SHARE), len(labels)))
    grouping_name, is_held_out[rows] = select_holdout(classes[rows], groupings, target_count)
    return f"held out, keeping {grouping_name} together", is_held_out


def select_holdout(
    classes: np.ndarray, groupings: Iterable[Grouping], target_count: int
) -> tuple[str, np.ndarray]:
    """Hold out about `target_count` images, by the coarsest grouping that gives a representative sample.

    No class loses much more than a third of its images, so a class of one or two images keeps them all.

    Returns:
        The grouping's name, and an (images,) mask of the held-out images.
    """
    # These classes would have at least two images in a proportional sample.
    expected_class_count = np.count_nonzero(np.bincount(classes) * target_count >= 2 * len(classes))
    for grouping in groupings:
        is_held_out = _hold_out_groups(classes, grouping.group_ids, target_count)
        has_enough_images = is_held_out.sum() >= target_count * 0.6
        has_enough_classes = len(np.unique(classes[is_held_out])) >= 0.75 * expected_class_count
        if has_enough_images and has_enough_classes:
            break
    return grouping.name, is_held_out


def assign_folds(
    classes: np.ndarray, groupings: Iterable[Grouping], fold_count: int
) -> tuple[str, np.ndarray]:
    """Assign the images to folds, by the coarsest grouping that leaves most classes in several groups.

    Returns:
        The grouping's name, and (images,) fold indexes.
    """
    for grouping in groupings:
        class_group_pairs = np.unique(np.stack([classes, grouping.group_ids]), axis=1)
        groups_per_class = np.bincount(class_group_pairs[0])
        has_enough_groups = grouping.group_ids.max() + 1 >= 2 * fold_count
        if has_enough_groups and np.mean(groups_per_class[classes] >= 3) >= 0.9:
            break
    fold_class_counts = np.zeros((fold_count, classes.max() + 1))
    class_weights = 1 / np.bincount(classes).clip(min=1)
    fold_indexes = np.empty(len(classes), dtype=int)
    # Largest group first, each to the fold that has the least of its classes, and then the fewest images.
    for rows in sorted(_list_shuffled_groups(grouping.group_ids), key=len, reverse=True):
        class_overlaps = fold_class_counts[:, classes[rows]] @ class_weights[classes[rows]] ** 2
        fold_index = np.lexsort((fold_class_counts.sum(axis=1), class_overlaps))[0]
        np.add.at(fold_class_counts[fold_index], classes[rows], 1)
        fold_indexes[rows] = fold_index
    return grouping.name, fold_indexes


def select_balanced_subset(classes: np.ndarray) -> np.ndarray:
    """Return an (images,) mask of two thirds of a class-balanced subset, which empties no class."""
    class_sizes = np.bincount(classes)
    class_quotas = np.minimum(class_sizes, np.median(class_sizes[class_sizes > 0])) * 2 // 3
    return rank_within_class(classes) < class_quotas[classes]


def rank_within_class(classes: np.ndarray) -> np.ndarray:
    """Return (images,): each image's position, from 0, in a seeded random order of its class."""
    order = np.lexsort((np.random.default_rng(0).random(len(classes)), classes))
    sorted_classes = classes[order]
    ranks = np.empty(len(classes), dtype=int)
    ranks[order] = np.arange(len(classes)) - np.searchsorted(sorted_classes, sorted_classes)
    return ranks


def order_round_robin_by_class(classes: np.ndarray) -> np.ndarray:
    """Return image indexes that cycle through the classes, so that any prefix covers them evenly."""
    return np.argsort(rank_within_class(classes), kind="stable")


def _hold_out_groups(classes: np.ndarray, group_ids: np.ndarray, target_count: int) -> np.ndarray:
    """Return an (images,) mask of whole random groups, with about `target_count` images in all."""
    class_sizes = np.bincount(classes)
    # Twice a class's proportional share admits whole days, yet keeps one bloom from filling the sample.
    remaining_quotas = np.minimum(
        np.ceil(2 * class_sizes * target_count / len(classes)),
        np.floor(class_sizes * _MAX_HELD_OUT_CLASS_SHARE),
    )
    is_held_out = np.zeros(len(classes), dtype=bool)
    held_out_count = 0
    for rows in _list_shuffled_groups(group_ids):
        group_classes, class_counts = np.unique(classes[rows], return_counts=True)
        is_within_target = held_out_count + len(rows) <= target_count * 1.1
        if is_within_target and (class_counts <= remaining_quotas[group_classes]).all():
            remaining_quotas[group_classes] -= class_counts
            is_held_out[rows] = True
            held_out_count += len(rows)
            if held_out_count >= target_count:
                break
    return is_held_out


def _list_shuffled_groups(group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the image indexes of each group, with the groups in a seeded random order."""
    group_ends = np.cumsum(np.bincount(group_ids))
    groups = np.split(np.argsort(group_ids, kind="stable"), group_ends[:-1])
    return [groups[group_id] for group_id in np.random.default_rng(0).permutation(len(groups))]


def _link_equal_keys(keys: Sequence[Hashable | None]) -> list[_Link]:
    """Link each image that has a key to the first image with that key, which may be itself."""
    first_indexes: dict[Hashable, int] = {}
    return [
        (first_indexes.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None
    ]


def _link_close_times(capture_times_s: Sequence[float | None]) -> list[_Link]:
    timed_images = sorted(
        (time_s, index) for index, time_s in enumerate(capture_times_s) if time_s is not None
    )
    return [
        (earlier_index, later_index)
        for (earlier_s, earlier_index), (later_s, later_index) in pairwise(timed_images)
        if later_s - earlier_s <= _MAX_BURST_GAP_S
    ]


def _link_consecutive_file_numbers(
    examples: Sequence[Example], capture_times_s: Sequence[float | None]
) -> list[_Link]:
    """Link the images with no capture time whose names, in one directory, differ only by a small count."""
    numbered_files = []
    for index, (example, time_s) in enumerate(zip(examples, capture_times_s, strict=True)):
        path = Path(example.source or example.path)
        if time_s is None and (match := re.fullmatch(r"(.*?)(\d+)\D*", path.stem)):
            numbered_files.append(_NumberedFile(str(path.parent), match[1], int(match[2]), index))
    return [
        (earlier.image_index, later.image_index)
        for earlier, later in pairwise(sorted(numbered_files))
        if (earlier.directory, earlier.name_prefix) == (later.directory, later.name_prefix)
        and later.number - earlier.number <= _MAX_BURST_NUMBER_GAP
    ]


def _compute_component_ids(image_count: int, links: list[_Link]) -> np.ndarray:
    """Return (images,): the index of each image's connected component in the graph of `links`."""
    edge_coordinates = tuple(np.array(links).T)
    graph = coo_array((np.ones(len(links), dtype=bool), edge_coordinates), shape=(image_count, image_count))
    _, component_ids = connected_components(graph, directed=False)
    return component_ids
