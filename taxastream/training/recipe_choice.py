"""Chooses the recipe of a run that names none."""

from taxastream.training.inputs import TrainingInputs
from taxastream.training.recipe import Recipe, load_recipe

# Fine-tuning on a CPU overtakes frozen networks at a few thousand labelled images.
_MAX_FROZEN_IMAGE_COUNT = 3000


def choose_default_recipe(inputs: TrainingInputs, *, has_gpu: bool) -> Recipe:
    """Continue as the parent was trained, or else freeze the networks if a workspace has few labels."""
    if inputs.parent:
        if parent_recipe := inputs.parent.manifest.training.get("recipe"):
            return Recipe.model_validate(parent_recipe).derive_fine_tuning_recipe()
    elif inputs.preprocessing and len(inputs.train) < _MAX_FROZEN_IMAGE_COUNT:
        return load_recipe(f"frozen-{inputs.preprocessing.kind}s")
    return load_recipe("default", has_gpu=has_gpu)
