"""Builds one ONNX graph from SPARROW's input to the calibrated logits of a whole ensemble."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from taxastream.core.settings import MeanType
from taxastream.exchange.onnx_bundle.graph_builder import GraphBuilder, Tensor, get_opset_version
from taxastream.exchange.onnx_bundle.image_ops import apply_input_transform, convert_to_grey
from taxastream.exchange.onnx_bundle.preprocessing_graph import build_views
from taxastream.exchange.onnx_bundle.source_recovery import CANVAS_TRANSFORM, PAD_LEVEL, recover_source_image
from taxastream.exchange.onnx_graphs import OPSET_VERSION, get_shape, list_inputs
from taxastream.inference.cascade import Cascade
from taxastream.inference.ensemble import CalibratedEnsemble
from taxastream.media.input_transform import InputTransform
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import (
    Architecture,
    Calibration,
    ExitGate,
    ExternalMember,
    Manifest,
    OnnxGraph,
)

_MIN_PROBABILITY = 1e-30
# The largest float32 below 1.
_MAX_PROBABILITY = 1 - 2**-24
_PORTABLE_INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "cv2_bilinear")


@dataclass(frozen=True)
class EnsembleGraph:
    model: onnx.ModelProto
    """From (1, 3, height, width) RGB levels of 0 to 255, to (1, classes) logits."""
    transform: InputTransform
    """What SPARROW must do to an image before the graph."""
    has_sigmoid_outputs: bool


def build_ensemble_graph(cascade: Cascade) -> EnsembleGraph:
    """Return the graph of the model that `cascade` serves. It runs every member and view on every image."""
    model = cascade.model
    manifest = model.manifest
    onnx_members = {
        index: onnx.load_model_from_string(model.get_graph_path(index).read_bytes())
        for index, member in enumerate(manifest.members)
        if member.is_onnx
    }
    builder = GraphBuilder(max([OPSET_VERSION, *map(get_opset_version, onnx_members.values())]))
    transform, views_by_member = _build_member_inputs(builder, manifest)

    has_sigmoid_outputs = manifest.calibration is None and manifest.members[0].has_sigmoid_outputs
    member_logits = []
    for index, (member, views) in enumerate(zip(manifest.members, views_by_member, strict=True)):
        if isinstance(member, ExternalMember) and member.onnx:
            scores = _add_onnx_member(onnx_members[index], member.onnx, views[0], member.input_shape)
            member_logits.append(_convert_to_logits(scores, member.onnx, has_sigmoid_outputs))
        else:
            member_logits.append(_add_timm_member(model, index, views))
    logits = _combine_members(member_logits, cascade) if manifest.calibration else member_logits[0]
    graph = builder.build_model(logits, "logits", [1, len(manifest.labels)])
    return EnsembleGraph(graph, transform, has_sigmoid_outputs)


def _build_member_inputs(
    builder: GraphBuilder, manifest: Manifest
) -> tuple[InputTransform, list[list[Tensor]]]:
    """Return SPARROW's transform, and for each member its (3, height, width) views."""
    shared_transform = _find_shared_transform(manifest)
    transform = shared_transform or CANVAS_TRANSFORM
    image_shape = [3, transform.height_px, transform.width_px]
    sparrow_input = builder.add_input("image", [1, *image_shape]).reshape(*image_shape)
    if shared_transform:
        if transform.method == "letterbox":
            # SPARROW pads all channels with one value.
            pad_color = np.reshape(transform.pad_color, (3, 1, 1))
            sparrow_input = (sparrow_input > PAD_LEVEL).choose(sparrow_input, pad_color)
        sparrow_fields = {"runtime": "sparrow", "pad_color": CANVAS_TRANSFORM.pad_color}
        return transform.model_copy(update=sparrow_fields), [[sparrow_input]] * len(manifest.members)

    image = recover_source_image(sparrow_input)
    views_by_input = {}
    views_by_member = []
    for member in manifest.members:
        preprocessing = member.get_preprocessing(manifest.preprocessing)
        input_key = (preprocessing, member.size_px, member.views)
        if input_key not in views_by_input:
            if isinstance(preprocessing, InputTransform):
                views_by_input[input_key] = [apply_input_transform(image, preprocessing)]
            else:
                views_by_input[input_key] = build_views(image, preprocessing, member.size_px, member.views)
        views_by_member.append(views_by_input[input_key])
    return transform, views_by_member


def _find_shared_transform(manifest: Manifest) -> InputTransform | None:
    """Return the transform of all members, if they were imported with the same one and SPARROW has it."""
    preprocessing, *others = {member.get_preprocessing(manifest.preprocessing) for member in manifest.members}
    if others or not isinstance(preprocessing, InputTransform):
        return None
    if preprocessing.should_crop_square and preprocessing.method != "resize_crop":
        return None
    is_portable = (
        preprocessing.runtime == "sparrow" or preprocessing.interpolation in _PORTABLE_INTERPOLATIONS
    )
    return preprocessing if is_portable else None


def _add_timm_member(model: ModelVersion, member_index: int, views: Sequence[Tensor]) -> Tensor:
    """Return (views, classes) logits."""
    from taxastream.exchange.torch_export import convert_to_onnx
    from taxastream.models.network import load_network

    member: Architecture = model.manifest.members[member_index]
    network = load_network(member, len(model.manifest.labels), model.get_weights_path(member_index))
    graph = convert_to_onnx(network, [len(views), *member.input_shape, 3], member.name)
    builder = views[0].builder
    pixels = builder.concatenate([view.reshape(1, 3, *member.input_shape) for view in views])
    return builder.add_model(graph, pixels.transpose(0, 2, 3, 1), output_name=None)


def _add_onnx_member(
    graph: onnx.ModelProto, description: OnnxGraph, image: Tensor, input_shape: tuple[int, int]
) -> Tensor:
    """Return the graph's (1, classes) scores, fed as by `OnnxBackend`."""
    mean = np.reshape(description.mean, (3, 1, 1)) * 255
    std = np.reshape(description.std, (3, 1, 1)) * 255
    if description.channels == "grey":
        normalized_image = (convert_to_grey(image) - mean[:1]) / std[:1]
    else:
        normalized_image = (image - mean) / std
    if description.channels == "bgr":
        normalized_image = normalized_image.take([2, 1, 0])
    [graph_input] = list_inputs(graph)
    if np.issubdtype(
        onnx.helper.tensor_dtype_to_np_dtype(graph_input.type.tensor_type.elem_type), np.integer
    ):
        normalized_image = normalized_image.round()
    batch_size = next(iter(get_shape(graph_input)), None) or 1
    batch = normalized_image.reshape(1, -1, *input_shape).take([0] * batch_size)
    if description.layout == "nhwc":
        batch = batch.transpose(0, 2, 3, 1)
    scores = image.builder.add_model(graph, batch, description.output_name).reshape(batch_size, -1).take([0])
    return scores if description.class_indexes is None else scores.take(description.class_indexes, axis=1)


def _convert_to_logits(scores: Tensor, description: OnnxGraph, is_for_sigmoid: bool) -> Tensor:
    """Return the logits of a softmax, as `OnnxBackend` does, or with `is_for_sigmoid` those of a sigmoid."""
    if description.output_kind == "logits":
        return scores
    if description.output_kind == "sigmoid_logits":
        return scores if is_for_sigmoid else (scores * -1).apply("Softplus") * -1
    probabilities = scores.clip(_MIN_PROBABILITY, _MAX_PROBABILITY)
    return (probabilities / (1 - probabilities) if is_for_sigmoid else probabilities).apply("Log")


def _combine_members(member_logits: Sequence[Tensor], cascade: Cascade) -> Tensor:
    """Map each member's (views, classes) logits to the (classes,) logits of the calibrated mean."""
    first_tier, last_tier = cascade.tiers[0], cascade.tiers[-1]
    assert isinstance(first_tier.ensemble, CalibratedEnsemble)
    assert isinstance(last_tier.ensemble, CalibratedEnsemble)
    builder = member_logits[0].builder
    averaged_logits = builder.concatenate(
        [logits.apply("LogSoftmax").reduce("ReduceLogSumExp", 0).reshape(1, -1) for logits in member_logits]
    )
    full_logits = _average_members(averaged_logits, last_tier.ensemble.calibration, cascade.mean)
    if first_tier.exit_gate is None or last_tier.escalated_ensemble is None:
        return full_logits
    # The cascade has a separate calibration for hard images, which can change their labels.
    plain_logits = builder.concatenate(
        [logits.take([0]) for logits in member_logits[: first_tier.member_count]]
    )
    first_tier_logits = _average_members(plain_logits, first_tier.ensemble.calibration, cascade.mean)
    escalated_logits = _average_members(
        averaged_logits, last_tier.escalated_ensemble.calibration, cascade.mean
    )
    is_easy = _evaluate_exit_gate(first_tier.exit_gate, plain_logits, first_tier_logits)
    return is_easy.choose(full_logits, escalated_logits)


def _average_members(logits: Tensor, calibration: Calibration, mean: MeanType) -> Tensor:
    """Map (members, classes) logits to (classes,), as `average_with_calibration` does."""
    mean_calibration = calibration.means[mean]
    weights = np.reshape(mean_calibration.weights, (-1, 1)) / sum(mean_calibration.weights)
    temperatures = np.reshape(calibration.member_temperatures, (-1, 1))
    log_probabilities = (logits / temperatures).apply("LogSoftmax").clip(minimum=np.log(_MIN_PROBABILITY))
    if mean == "geometric":
        log_means = (log_probabilities * weights).sum(0)
    else:
        log_weights = np.log(weights.clip(min=_MIN_PROBABILITY))
        log_means = (log_probabilities + log_weights).reduce("ReduceLogSumExp", 0)
    return log_means / mean_calibration.temperature


def _evaluate_exit_gate(gate: ExitGate, member_logits: Tensor, mean_logits: Tensor) -> Tensor:
    """Return whether the first tier is unanimous and certain enough. The graph has no novelty to test."""
    is_top_class = mean_logits >= mean_logits.max(0)
    is_member_top_class = member_logits >= member_logits.max(1).reshape(-1, 1)
    is_unanimous = (is_member_top_class * is_top_class).max(1).min(0)
    uncertainty = (mean_logits.apply("Softmax") * gate.rival_weights * (1 - is_top_class)).sum(0)
    return is_unanimous * (uncertainty <= gate.max_uncertainty)
