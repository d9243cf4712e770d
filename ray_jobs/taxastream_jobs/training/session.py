"""Connects the library's training run to a Ray session."""

from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.models.layout import ModelVersion
from taxastream.training.inputs import TrainingInputs
from taxastream.training.recipe import Recipe, load_recipe
from taxastream.training.recipe_choice import choose_default_recipe
from taxastream_jobs.cluster import open_ray_session
from taxastream_jobs.training.driver import count_cluster_gpus, fit_members_on_ray


@dataclass(frozen=True)
class TrainingSession:
    """Trains models with one recipe. Ray must be running."""

    recipe: Recipe

    def train_model(
        self, workspace: Workspace, model_name: str, inputs: TrainingInputs, started_at: float
    ) -> ModelVersion:
        """Train and register a version within the recipe's `minutes` after `started_at` (Unix time)."""
        # This loads torch, which takes seconds.
        from taxastream.training.runner import train_model

        deadline = None if self.recipe.minutes is None else started_at + 60 * self.recipe.minutes
        return train_model(workspace, model_name, inputs, self.recipe, fit_members_on_ray, deadline=deadline)


@contextmanager
def open_training_session(
    recipe_name: str,
    minutes: float | None = None,
    *,
    add_students: bool = False,
    inputs: TrainingInputs | None = None,
) -> Generator[TrainingSession]:
    """Start or join Ray, and load the recipe for its hardware. `minutes` overrides the recipe's.

    With `inputs`, the recipe "default" is chosen to suit them.
    """
    load_recipe(recipe_name)  # Reports an invalid recipe without waiting for Ray.
    logger.info("Starting Ray.")
    with open_ray_session():
        has_gpu = count_cluster_gpus() > 0
        if inputs and recipe_name == "default":
            recipe = choose_default_recipe(inputs, has_gpu=has_gpu)
        else:
            recipe = load_recipe(recipe_name, has_gpu=has_gpu)
        if add_students:
            recipe = recipe.add_students()
        yield TrainingSession(recipe.model_copy(update={"minutes": minutes or recipe.minutes}))
