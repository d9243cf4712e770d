"""Writes each member's initial weights into the run directory, and measures its speed on this machine."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError
from safetensors import SafetensorError

from taxastream.core.hardware import has_cuda
from taxastream.core.logging import logger
from taxastream.errors import UserError, format_validation_error, get_first_line
from taxastream.inference.backends.torch_backend import TorchBackend
from taxastream.media.preprocessing import Preprocessing
from taxastream.models.label_matching import match_labels
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import FIRST_TIER_MEMBER_COUNT, Architecture
from taxastream.models.network import Network, load_with_new_head
from taxastream.training.recipe import Member, Recipe


@dataclass(frozen=True)
class InitialWeights:
    path: Path | None
    """None for a random initialization."""
    view_duration_s: float
    """The member's time for one view of one image, in eager FP32."""


def fetch_initial_weights(recipe: Recipe, run_directory: Path) -> list[InitialWeights]:
    """Get the pretrained weights of each member of `recipe`. Identical members share one file.

    Call this before any slow work, so that a member that cannot be built fails at once.
    """
    logger.info("Fetching the members' initial weights.")
    weights_by_member = {
        member: _fetch_pretrained_weights(member, _get_initial_weights_path(run_directory, index))
        for index, member in enumerate(dict.fromkeys(recipe.members))
    }
    return [weights_by_member[member] for member in recipe.members]


def validate_parent(parent: ModelVersion, footer_px: int | None) -> None:
    """Raise `UserError` if `parent` cannot be trained, or if its preprocessing would override `footer_px`."""
    preprocessing = get_parent_preprocessing(parent)
    if preprocessing and footer_px not in (None, preprocessing.footer_px):
        raise UserError(
            f"--footer-px {footer_px} differs from the preprocessing of version {parent.version}, which "
            "--init keeps. Omit one of the two options."
        )


def adapt_recipe_to_parent(recipe: Recipe, parent: ModelVersion) -> Recipe:
    """Return `recipe` with the members that start from `parent`. Raise `UserError` if none can.

    A member keeps the training settings that `parent` records for it. An imported one gets the defaults.
    """
    parent_members = parent.manifest.members
    member_indexes = _list_inherited_member_indexes(parent)
    architectures = [_get_trainable_architecture(parent_members[index]) for index in member_indexes]
    if [member.architecture for member in recipe.flatten_students().members] == architectures:
        return recipe
    if onnx_names := [member.name for member in parent_members if member.is_onnx]:
        logger.warning(f"Leaving out the ONNX members, which cannot be trained: {', '.join(onnx_names)}.")
    recorded_recipe = parent.manifest.training.get("recipe") or {}
    recorded_members = dict(enumerate(recorded_recipe.get("members", [])))
    members = [
        Member.model_validate(recorded_members.get(index, {}) | architecture.model_dump())
        for index, architecture in zip(member_indexes, architectures, strict=True)
    ]
    # The parent's worker counts suit the batch sizes and the cluster of another run.
    members = [member.model_copy(update={"workers": 1}) for member in members]
    if not any(member.judges_novelty for member in members):
        members = [member.model_copy(update={"judges_novelty": True}) for member in members]
    is_weighted = recipe.weighted or recorded_recipe.get("weighted", False)
    return recipe.model_copy(update={"members": members, "students": None, "weighted": is_weighted})


def get_parent_preprocessing(parent: ModelVersion) -> Preprocessing | None:
    """Return the preprocessing to inherit, or None if the first inherited member is an imported one."""
    member = parent.manifest.members[_list_inherited_member_indexes(parent)[0]]
    preprocessing = member.get_preprocessing(parent.manifest.preprocessing)
    return preprocessing if isinstance(preprocessing, Preprocessing) else None


def inherit_parent_weights(
    parent: ModelVersion, labels: Sequence[str], run_directory: Path, rename_label: Callable[[str], str] = str
) -> list[InitialWeights]:
    """Copy the members of `parent` that `adapt_recipe_to_parent` lists, with heads for `labels`.

    A class gets the head row of the same label, or else the mean of the rows that `rename_label` gives its
    name. A new class gets the mean of all rows, so that it starts with a low probability.
    """
    parent_labels = parent.manifest.labels
    parent_rows_by_class = [
        rows or list(range(len(parent_labels))) for rows in match_labels(labels, parent_labels, rename_label)
    ]
    initial_weights = []
    for index, parent_index in enumerate(_list_inherited_member_indexes(parent)):
        member = parent.manifest.members[parent_index]
        network = load_with_new_head(member, parent.get_weights_path(parent_index), parent_rows_by_class)
        weights_path = _get_initial_weights_path(run_directory, index)
        network.save_weights(weights_path)
        initial_weights.append(InitialWeights(weights_path, _measure_view_duration_s(network, member)))
    return initial_weights


def _list_inherited_member_indexes(parent: ModelVersion) -> list[int]:
    """List the members that can be trained. A single one is listed twice, since agreement needs two."""
    member_indexes = [index for index, member in enumerate(parent.manifest.members) if not member.is_onnx]
    if not member_indexes:
        raise UserError(
            f"Model version {parent.version} has only ONNX members, which can be served but not trained. "
            "Import its timm checkpoint instead, or train a new model with `taxastream train` and join the "
            "two with `taxastream models combine`."
        )
    return member_indexes * FIRST_TIER_MEMBER_COUNT if len(member_indexes) == 1 else member_indexes


def _get_trainable_architecture(member: Architecture) -> Architecture:
    """Drop the member's own preprocessing, since all members of a training run share one."""
    try:
        return Architecture(**member.model_dump(include=set(Architecture.model_fields)))
    except ValidationError as error:
        raise UserError(
            f"{member.name} cannot be trained: {format_validation_error(error)}. Choose another version."
        ) from error


def _get_initial_weights_path(run_directory: Path, file_index: int) -> Path:
    return run_directory / f"start-{file_index}.safetensors"


def _fetch_pretrained_weights(member: Member, weights_path: Path) -> InitialWeights:
    """Save the member's pretrained weights, if it has any, to `weights_path` without their head."""
    try:
        network = Network(member, class_count=2, pretrained=member.pretrained)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"Cannot get the pretrained weights of {member.model}: {get_first_line(error)} "
            "Check the connection to the model hub, or set the member's `pretrained` to a weights file."
        ) from error
    view_duration_s = _measure_view_duration_s(network, member)
    if not member.pretrained:
        return InitialWeights(None, view_duration_s)
    network.save_weights(weights_path, excluded_names=network.head_parameter_names)
    return InitialWeights(weights_path, view_duration_s)


def _measure_view_duration_s(network: Network, member: Architecture) -> float:
    """Time one chunk after a warm-up run, and return the seconds per image."""
    backend = TorchBackend(network, "cuda" if has_cuda() else "cpu", use_bf16=False)
    pixels = np.zeros((backend.chunk_size, member.size_px, member.size_px, 3), np.uint8)
    try:
        backend.run_inference(pixels)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{member.model} cannot run at {member.size_px} px: {get_first_line(error)} Change its size_px."
        ) from error
    started_at = time.perf_counter()
    backend.run_inference(pixels)
    return (time.perf_counter() - started_at) / len(pixels)
