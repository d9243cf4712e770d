"""What a worker receives to train one member, and what it returns. Pixels stay on disk."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from taxastream.media.preprocessing import Preprocessing
from taxastream.training.recipe import Member, Recipe, Stage
from taxastream_taxonomy.lineages import Taxonomy


def get_pixels_path(cache_directory: Path, size_px: int) -> Path:
    return cache_directory / f"pixels-{size_px}.npy"


@dataclass(frozen=True)
class ImageSet:
    """A labelled subset of the rows of a pixel cache."""

    cache_directory: Path
    rows: np.ndarray
    classes: np.ndarray
    """The class index of each of `rows`."""
    labels: tuple[str, ...]

    def map_pixels(self, size_px: int) -> np.ndarray:
        """Memory-map the whole cache as (images, size_px, size_px, 3) uint8, to be indexed by `rows`."""
        return np.load(get_pixels_path(self.cache_directory, size_px), mmap_mode="r")


def join_training_sets(image_sets: Mapping[str, ImageSet]) -> ImageSet:
    """Return the set "train", followed by any pseudo-labelled images."""
    train_set = image_sets["train"]
    if "pseudo" not in image_sets:
        return train_set
    return replace(
        train_set,
        rows=np.concatenate([train_set.rows, image_sets["pseudo"].rows]),
        classes=np.concatenate([train_set.classes, image_sets["pseudo"].classes]),
    )


@dataclass(frozen=True)
class MemberJob:
    recipe: Recipe
    member_index: int
    image_sets: Mapping[str, ImageSet]
    """By the `data` of a stage, "validation" and perhaps "pseudo"."""
    preprocessing: Preprocessing
    taxonomy: Taxonomy
    initial_weights_path: Path | None
    """In the run directory, so that workers need no model hub. None for a random initialization."""
    soft_targets_path: Path | None = None
    """For a student: its teachers' (training images, classes) probabilities, zero where there are none."""

    @property
    def member(self) -> Member:
        return self.recipe.members[self.member_index]

    @property
    def stages(self) -> list[Stage]:
        """The recipe's stages that have images."""
        return [stage for stage in self.recipe.stages if stage.data in self.image_sets]

    def get_stage_images(self, stage: Stage) -> ImageSet:
        return join_training_sets(self.image_sets) if stage.data == "train" else self.image_sets[stage.data]

    def count_steps(self, stage: Stage, length: float | None = None) -> int:
        """Count the steps in all of `stage`, or in a `length` given in the stage's unit, epochs or steps."""
        if stage.epochs is None:
            return int(length or stage.steps or 0)
        image_count = len(self.get_stage_images(stage).rows)
        return math.ceil((length or stage.epochs) * image_count / stage.batch_size)


@dataclass(frozen=True)
class TrainedMember:
    weights_path: Path
    seen_image_count: int


type FitMembers = Callable[[Sequence[MemberJob], Path, float | None], list[TrainedMember]]
"""Trains the jobs in a run directory by a deadline in Unix time, resuming from any checkpoints there."""
