"""Registers another tool's classifier as a model version with one member and no calibration."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

import numpy as np

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_last_line
from taxastream.inference.backends.base import Backend, OnnxMemberError
from taxastream.media.input_transform import InputTransform
from taxastream.media.preprocessing import Preprocessing
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import ExternalMember, Manifest, OnnxGraph
from taxastream.models.registry import ModelRegistry, create_draft
from taxastream_taxonomy.lineages import Taxonomy, normalize_name

if TYPE_CHECKING:
    from torch import Tensor

_MAX_MEMBER_NAME_LENGTH = 60
_NO_ORIGIN: dict[str, object] = {"data": [], "validation": None, "boxes": False, "recipe": None}


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """What an importer knows about a classifier, apart from its weights."""

    labels: Sequence[str]
    """In the order of the outputs."""
    transform: InputTransform
    source: str
    """The name of the file or of the hub's model. It is shared with the model, so it holds no path."""
    kind: Literal["crop", "frame"] = "frame"
    """Decides whether diameters are measured and originals are stored. It never changes the model's input."""
    taxonomy: Taxonomy | None = None
    license: str | None = None


def register_onnx_model(
    workspace: Workspace,
    model_name: str,
    graph_content: bytes,
    graph: OnnxGraph,
    description: ModelDescription,
) -> ModelVersion:
    """Register `graph_content`, a serialized graph with no external data, if it runs as `graph` describes."""
    from taxastream.inference.backends.onnx_backend import OnnxBackend

    _validate_labels(description)
    member_name = re.sub(r"[^\w-]+", "_", description.source.rpartition("/")[2].partition(".")[0])
    member = _create_member(member_name[:_MAX_MEMBER_NAME_LENGTH] or "onnx", description.transform, graph)
    with create_draft(workspace) as draft:
        graph_path = draft.get_graph_path(0)
        graph_path.write_bytes(graph_content)
        try:
            _probe_backend(OnnxBackend(graph_path, member, thread_count=1), description)
        except OnnxMemberError as error:
            raise UserError(
                f"Cannot import {description.source}: {error} "
                "Check that it is an image classifier with the given preprocessing and outputs."
            ) from error
        return _register_draft(workspace, model_name, draft, member, description)


def register_timm_model(
    workspace: Workspace,
    model_name: str,
    timm_name: str,
    state_dict: Mapping[str, Tensor],
    description: ModelDescription,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> ModelVersion:
    """Register the timm model `timm_name` with the weights `state_dict`, which has timm's own keys.

    Args:
        mean: Per RGB channel, on a scale of 0 to 1, like `std`. By default, those of timm's configuration.
    """
    from taxastream.inference.backends.torch_backend import TorchBackend
    from taxastream.models.network import Network

    _validate_labels(description)
    if not description.transform.has_uint8_output:
        raise UserError(f"Cannot import {description.source}: pad_color must be whole levels from 0 to 255.")
    if not re.fullmatch(r"[\w.-]+", timm_name):
        raise UserError(f"timm has no model named {timm_name!r}. Choose one from `timm.list_pretrained()`.")
    member = _create_member(timm_name, description.transform)
    try:
        network = Network(member, len(description.labels))
        for name in network.head_parameter_names:
            head_tensor = state_dict.get(name.removeprefix("backbone."))
            if head_tensor is not None:
                _check_output_count(len(head_tensor), description)
        network.backbone.load_state_dict(state_dict)
        network.set_normalization(mean, std)
        _probe_backend(TorchBackend(network, "cpu", use_bf16=False, is_interactive=True), description)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{description.source} does not fit timm's {timm_name} at {description.transform.width_px} x "
            f"{description.transform.height_px} px: {get_last_line(error)[:300]} "
            "Give the architecture and the input size that it was trained with."
        ) from error
    with create_draft(workspace) as draft:
        network.save_weights(draft.get_weights_path(0))
        return _register_draft(workspace, model_name, draft, member, description)


def _validate_labels(description: ModelDescription) -> None:
    if len(description.labels) < 2:
        raise UserError(f"{description.source} has fewer than two labels. Give one label per output.")
    indexes_by_key: dict[str, int] = {}
    for index, label in enumerate(description.labels):
        if not label.strip():
            raise UserError(f"Output {index} of {description.source} has an empty label. Give it a name.")
        first_index = indexes_by_key.setdefault(normalize_name(label), index)
        if first_index != index:
            raise UserError(
                f"Outputs {first_index} and {index} of {description.source} have the same label, {label!r}. "
                "Give them different labels. `taxastream taxa merge` can join them afterwards."
            )


def _create_member(name: str, transform: InputTransform, graph: OnnxGraph | None = None) -> ExternalMember:
    size_px = max(transform.width_px, transform.height_px)
    return ExternalMember(model=name, size_px=size_px, preprocessing=transform, onnx=graph)


def _probe_backend(backend: Backend, description: ModelDescription) -> None:
    """Run one image of noise, so that a model that cannot serve is never registered."""
    transform = description.transform
    levels = np.random.default_rng(0).integers(256, size=(1, transform.height_px, transform.width_px, 3))
    outputs = backend.run_inference(levels.astype(np.uint8 if transform.has_uint8_output else np.float32))
    _check_output_count(outputs.logits.shape[1], description)
    if not (np.isfinite(outputs.logits).all() and np.isfinite(outputs.embeddings).all()):
        raise UserError(
            f"{description.source} outputs NaN or infinity. Check its weights, and its mean and std."
        )


def _check_output_count(output_count: int, description: ModelDescription) -> None:
    if output_count != len(description.labels):
        raise UserError(
            f"{description.source} has {output_count:,} outputs, but {len(description.labels):,} labels. "
            "Give the labels that were saved with these weights."
        )


def _register_draft(
    workspace: Workspace,
    model_name: str,
    draft: ModelVersion,
    member: ExternalMember,
    description: ModelDescription,
) -> ModelVersion:
    taxonomy = (description.taxonomy or Taxonomy({})).select_labels(description.labels)
    is_frame = description.kind == "frame"
    manifest = Manifest(
        version=draft.version,
        created_at=datetime.now(UTC),
        labels=list(description.labels),
        lineages=dict(taxonomy.lineages),
        non_living=sorted(taxonomy.non_living),
        preprocessing=Preprocessing(kind=description.kind, is_upright=is_frame, reference_px=1),
        members=[member],
        mean="geometric",
        calibration=None,
        cascade=None,
        scores={},
        training={"origin": _NO_ORIGIN, "source": description.source, "license": description.license},
    )
    draft.write_content_hashes({"train": [], "validation": []})
    draft.write_manifest(manifest)
    return ModelRegistry(workspace).register_model(draft, model_name)
