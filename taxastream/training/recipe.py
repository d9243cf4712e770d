"""Recipes: which members to train, and how. The fields are the TOML keys that docs/training.md lists."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from taxastream.core.settings import MeanType
from taxastream.core.toml_files import StrictModel, read_toml
from taxastream.errors import UserError
from taxastream.models.manifest import FIRST_TIER_MEMBER_COUNT, Architecture

_BUILT_IN_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
# Trained members are already near a good solution, and the full learning rate would discard that.
_FINE_TUNING_RATE_FACTOR = 0.3


class Augmentation(StrictModel):
    """The maximum of each random change. Images are always mirrored, and rotated unless they are upright."""

    zoom: float = Field(default=0.1, ge=0, lt=1)
    shift: float = Field(default=0.03, ge=0, lt=0.5)
    shear: float = Field(default=0.0, ge=0, lt=1)
    brightness: float = Field(default=0.15, ge=0, lt=1)
    blur_px: float = Field(default=0.0, ge=0, le=3)


class Stage(StrictModel):
    """One phase of a member's training, with its own image set, optimizer and schedule."""

    data: Literal["train", "related", "balanced"] = "train"
    optimiser: Literal["adamw", "rmsprop", "sgd", "ridge"] = "adamw"
    """With "ridge", the network is frozen and its head is solved for, with `weight_decay` as the penalty."""
    learning_rate: float | None = Field(default=None, gt=0)
    head_learning_rate: float | None = Field(default=None, gt=0)
    weight_decay: float = Field(default=0.03, ge=0)
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    batch_size: int = Field(default=32, ge=2)
    epochs: float | None = Field(default=None, gt=0)
    steps: int | None = Field(default=None, gt=0)
    balance: float = Field(default=0.0, ge=0, le=1)
    """0 samples images uniformly, and 1 samples classes uniformly."""
    class_weights: bool = False
    validate_every: int | None = Field(default=None, gt=0)
    """In the stage's unit, epochs or steps. The weights with the best validation score are kept."""
    best_by: Literal["macro_f1", "top3"] = "macro_f1"
    patience: int | None = Field(default=None, gt=0)
    """The number of validations without improvement after which the learning rate is divided by 10."""
    rate_cuts: int = Field(default=2, ge=0)
    """The number of such divisions. The next plateau ends the stage."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either epochs or steps")
        if self.patience and not self.validate_every:
            raise ValueError("patience needs validate_every")
        if self.validate_every and self.optimiser == "ridge":
            raise ValueError("a ridge stage has a single solution, so remove validate_every")
        if self.validate_every and self.data == "related":
            raise ValueError("related images have no validation set, so remove validate_every")
        return self


class Member(Architecture):
    """An architecture, with the settings that train it."""

    target: Literal["one-hot", "uniform", "contextual"] = "uniform"
    smoothing: float = Field(default=0.1, gt=0, lt=1)
    learning_rate: float = Field(default=1e-4, gt=0)
    """Used in the stages that set none."""
    pretrained: bool | Path = True
    workers: int = Field(default=1, ge=1)
    time_share: float = Field(default=1.0, gt=0, le=1)
    """If members share cores, this one stops after this share of the training time."""
    bf16_on_cpu: bool = True

    @property
    def architecture(self) -> Architecture:
        return Architecture(**self.model_dump(include=set(Architecture.model_fields)))


class Recipe(StrictModel):
    format: Literal[1] = 1
    mean: MeanType = "geometric"
    weighted: bool = False
    """Whether to fit each member's weight in the mean on the validation images."""
    minutes: float | None = Field(default=None, gt=0)
    checkpoint_interval_s: float = Field(default=60, gt=0)
    size_cue: bool = True
    """Whether a small object fills less of the input than a large one."""
    seed: int = Field(default=0, ge=0)
    compile: bool = False
    augmentation: Augmentation = Augmentation()
    stages: list[Stage] = Field(min_length=1)
    members: list[Member] = Field(min_length=2, max_length=32)
    students: Recipe | None = None
    """Small members that are distilled from `members`, and served as the first tier."""

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if self.stages[-1].data == "related":
            raise ValueError("the last stage must train on the images to be classified")
        if not any(member.judges_novelty for member in self.members):
            raise ValueError("at least one member must have judges_novelty = true")
        if any(stage.batch_size % member.workers for stage in self.stages for member in self.members):
            raise ValueError("each batch_size must be a multiple of each member's workers")
        if self.students and (
            self.students.students or len(self.students.members) != FIRST_TIER_MEMBER_COUNT
        ):
            raise ValueError(
                f"students must be {FIRST_TIER_MEMBER_COUNT} members, with no students of their own"
            )
        return self

    def flatten_students(self) -> Recipe:
        """Return the recipe as it is served: with any students as its first members.

        The members' weights in the mean are then fitted, so that the students do not dilute their teachers.
        """
        if not self.students:
            return self
        students = [member.model_copy(update={"judges_novelty": False}) for member in self.students.members]
        return self.model_copy(
            update={"members": [*students, *self.members], "weighted": True, "students": None}
        )

    def derive_fine_tuning_recipe(self) -> Recipe:
        """Return the recipe for trained members: its last stage on "train", with lower learning rates."""

        def lower_learning_rate(member: Member) -> Member:
            return member.model_copy(
                update={"learning_rate": member.learning_rate * _FINE_TUNING_RATE_FACTOR}
            )

        stage = next((stage for stage in reversed(self.stages) if stage.data == "train"), self.stages[-1])
        if stage.learning_rate:
            stage = stage.model_copy(update={"learning_rate": stage.learning_rate * _FINE_TUNING_RATE_FACTOR})
        return self.map_members(lower_learning_rate).model_copy(update={"stages": [stage]})

    def add_students(self) -> Recipe:
        """Return a copy with the built-in students, unless the recipe has its own."""
        return self.model_copy(update={"students": self.students or load_recipe("students")})

    def map_members(self, transform: Callable[[Member], Member]) -> Recipe:
        """Return a copy with `transform` applied to every member and student."""
        members = [transform(member) for member in self.members]
        students = self.students.map_members(transform) if self.students else None
        return self.model_copy(update={"members": members, "students": students})


def load_recipe(name_or_path: str, *, has_gpu: bool = False) -> Recipe:
    """Load a built-in recipe or a TOML file. With `has_gpu`, the name "default" selects "gpu"."""
    built_in_paths = {path.stem: path for path in _BUILT_IN_RECIPE_DIRECTORY.glob("*.toml")}
    recipe_name = "gpu" if has_gpu and name_or_path == "default" else name_or_path
    recipe_path = built_in_paths.get(recipe_name, Path(name_or_path))
    if not recipe_path.is_file():
        raise UserError(
            f"There is no recipe {name_or_path!r}. "
            f"Give a TOML file, or one of: {', '.join(sorted(built_in_paths))}."
        )
    recipe = read_toml(recipe_path, Recipe, "docs/training.md")
    recipe_directory = recipe_path.absolute().parent
    return recipe.map_members(lambda member: _resolve_pretrained_path(member, recipe_directory))


def _resolve_pretrained_path(member: Member, recipe_directory: Path) -> Member:
    if not isinstance(member.pretrained, Path):
        return member
    return member.model_copy(update={"pretrained": recipe_directory / member.pretrained.expanduser()})
