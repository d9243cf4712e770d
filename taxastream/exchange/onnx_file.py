"""Reads a bare ONNX file, taking from the graph only what it states beyond doubt."""

import math
from pathlib import Path
from typing import Any

import onnx

from taxastream.errors import UserError
from taxastream.exchange import onnx_graphs
from taxastream.exchange.foreign_model import (
    ForeignModel,
    OnnxWeights,
    OutputKind,
    SourceOverrides,
    reject_detector,
)
from taxastream.exchange.input_spec import InputSpec

_OUTPUT_KINDS_BY_FINAL_OP: dict[str, OutputKind] = {
    "Softmax": "probabilities",
    "Sigmoid": "sigmoid_probabilities",
    "LogSoftmax": "logits",
    **dict.fromkeys(onnx_graphs.LINEAR_OPS, "logits"),
}
_CHANNEL_COUNTS = (1, 3)


def read_onnx_file(path: Path, overrides: SourceOverrides) -> ForeignModel:
    graph = onnx_graphs.load_graph(path, str(path))
    input_spec = _describe_graph_input(path, graph).apply_overrides(overrides.input_spec)
    score_outputs = _list_score_outputs(path, graph)
    labels = overrides.select_labels(None, str(path))
    # Some graphs also output their features, or the index of the top class.
    matching_outputs = [value for value in score_outputs if len(labels) in onnx_graphs.get_shape(value)]
    output_name = (matching_outputs or score_outputs)[0].name
    metadata = {entry.key.lower(): entry.value for entry in graph.metadata_props}
    return ForeignModel(
        name=path.name,
        weights=OnnxWeights(graph, _select_output_kind(path, graph, output_name, overrides), output_name),
        labels=labels,
        input_spec=input_spec,
        license=metadata.get("license") or metadata.get("model_license"),
    )


def detect_output_kind(graph: onnx.ModelProto, output_name: str) -> OutputKind | None:
    """Return what the final operation outputs, or None if that operation does not tell."""
    head_nodes = onnx_graphs.trace_classifier_head(graph, output_name)
    return _OUTPUT_KINDS_BY_FINAL_OP.get(head_nodes[0].op_type) if head_nodes else None


def _describe_graph_input(path: Path, graph: onnx.ModelProto) -> InputSpec:
    inputs = onnx_graphs.list_inputs(graph)
    shapes = [onnx_graphs.get_shape(value) for value in inputs]
    if len(shapes) != 1 or len(shapes[0]) not in (0, 4):
        raise UserError(
            f"{path} has inputs of the shapes {shapes}. "
            "Give an image classifier, whose only input is a batch of images with 4 dimensions."
        )
    if not shapes[0]:
        return InputSpec()
    _, *axes = shapes[0]
    is_nhwc = axes[2] in _CHANNEL_COUNTS and axes[0] not in _CHANNEL_COUNTS
    channel_count, height_px, width_px = (axes[2], axes[0], axes[1]) if is_nhwc else axes
    fields: dict[str, Any] = {
        "layout": "nhwc" if is_nhwc else "nchw",
        "channel_order": "grey" if channel_count == 1 else "rgb",
        "input_size": (width_px, height_px) if width_px and height_px else None,
    }
    return InputSpec(**fields)


def _list_score_outputs(path: Path, graph: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """List the outputs that have one vector per image."""
    score_outputs = []
    for value in graph.graph.output:
        axis_lengths = [length or math.inf for length in onnx_graphs.get_shape(value)[1:]]
        if sum(length > 1 for length in axis_lengths) <= 1:
            score_outputs.append(value)
    if not score_outputs:
        reject_detector(path, f"its output has the shape {onnx_graphs.get_shape(graph.graph.output[0])}")
    return score_outputs


def _select_output_kind(
    path: Path, graph: onnx.ModelProto, output_name: str, overrides: SourceOverrides
) -> OutputKind:
    detected_kind = detect_output_kind(graph, output_name)
    output_kind = overrides.output_kind or detected_kind
    if output_kind is None:
        raise UserError(
            f"{path} ends in neither a linear layer nor a softmax, so the meaning of its output is unknown. "
            "Pass --outputs logits or --outputs probabilities."
        )
    if detected_kind and detected_kind.endswith("probabilities") and output_kind.endswith("logits"):
        raise UserError(f"{path} ends in a softmax or a sigmoid, so it outputs no logits. Remove --outputs.")
    return output_kind
