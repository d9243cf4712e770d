"""Runs an imported ONNX graph on the CPU, in OpenVINO and always in FP32. It loads no torch."""

from pathlib import Path

import numpy as np
import openvino
from openvino import opset13 as ops

from taxastream.errors import get_last_line
from taxastream.inference.backends.base import MemberOutputs, OnnxMemberError
from taxastream.inference.backends.openvino_backend import OpenVinoBackend, get_core
from taxastream.media.input_transform import InputTransform
from taxastream.models.manifest import Architecture, ExternalMember, OnnxGraph

# Pillow's weights of red, green and blue in a grey level.
GREY_WEIGHTS = np.array([19595, 38470, 7471], np.float32) / 65536
_MIN_PROBABILITY = 1e-30
# float16 graphs round each output to about 3 digits.
_PROBABILITY_TOLERANCE = 0.01


class OnnxBackend:
    """Returns the log of the graph's probabilities or sigmoids as the member's logits."""

    precision = "fp32"

    def __init__(self, graph_path: Path, member: Architecture, thread_count: int) -> None:
        match member:
            case ExternalMember(onnx=OnnxGraph() as description, preprocessing=InputTransform() as transform):
                self._description = description
            case _:
                raise ValueError(f"{member.name} is not an ONNX member")
        try:
            # Read from bytes, so that a graph can refer to no file beside it.
            graph = get_core().read_model(graph_path.read_bytes())
            served_graph = _adapt_graph(graph, description, transform)
            self._backend = OpenVinoBackend(served_graph, self.precision, thread_count)
        except (
            RuntimeError,
            openvino.frontend.GeneralFailure,
            openvino.frontend.OpConversionFailure,
        ) as error:
            raise OnnxMemberError(f"OpenVINO cannot load the graph: {_describe_failure(error)}") from error

    def run_inference(self, pixels: np.ndarray) -> MemberOutputs:
        scores, embeddings = self._backend.run_inference(pixels)
        logits = self._convert_to_logits(scores)
        if self._description.class_indexes is not None:
            logits = logits[:, self._description.class_indexes]
        return MemberOutputs(logits, embeddings)

    def _convert_to_logits(self, scores: np.ndarray) -> np.ndarray:
        output_kind = self._description.output_kind
        if output_kind == "logits":
            return scores
        if output_kind == "sigmoid_logits":
            return -np.logaddexp(0, -scores)
        if scores.min() < -_PROBABILITY_TOLERANCE or scores.max() > 1 + _PROBABILITY_TOLERANCE:
            raise OnnxMemberError(
                f"the graph's outputs range from {scores.min():.3g} to {scores.max():.3g}, "
                "so they are logits and not probabilities."
            )
        sums = scores.sum(axis=1)
        if output_kind == "probabilities" and np.abs(sums - 1).max() > _PROBABILITY_TOLERANCE:
            raise OnnxMemberError(
                f"the graph's outputs sum to {sums[np.abs(sums - 1).argmax()]:.3g}, "
                "so they are not the probabilities of a softmax."
            )
        return np.log(scores.clip(_MIN_PROBABILITY, 1))


def _adapt_graph(graph: openvino.Model, description: OnnxGraph, transform: InputTransform) -> openvino.Model:
    """Return a graph from (batch, height, width, 3) RGB levels to flat float32 scores and embeddings."""
    if len(graph.inputs) != 1:
        raise OnnxMemberError(f"the graph has {len(graph.inputs)} inputs, and an image classifier has one.")
    [parameter] = graph.get_parameters()
    declared_shape = parameter.get_partial_shape()
    has_fixed_batch = declared_shape.rank == 4 and declared_shape[0].is_static
    # Exporters often declare a dynamic batch and yet bake the size 1 into the graph.
    batch_size = declared_shape[0].get_length() if has_fixed_batch else 1
    image_shape = [transform.height_px, transform.width_px]
    channel_count = 1 if description.channels == "grey" else 3
    if description.layout == "nchw":
        input_shape = [batch_size, channel_count, *image_shape]
    else:
        input_shape = [batch_size, *image_shape, channel_count]
    if not declared_shape.compatible(openvino.PartialShape(input_shape)):
        raise OnnxMemberError(
            f"the graph's input has the shape {declared_shape}, but the preprocessing gives {input_shape} "
            f"({description.layout}, {description.channels})."
        )
    graph.reshape(input_shape)

    pixels = ops.parameter(
        [batch_size, *image_shape, 3], np.uint8 if transform.has_uint8_output else np.float32
    )
    graph_input = _build_normalization(pixels, description)
    if parameter.get_element_type().is_integral():
        graph_input = ops.round(graph_input, "half_to_even")
    parameter.output(0).replace(ops.convert(graph_input, parameter.get_element_type()).output(0))

    outputs = [_find_output(graph, description.output_name)]
    if description.embedding_name:
        outputs.append(_find_output(graph, description.embedding_name))
    flat_outputs = [
        ops.convert(ops.reshape(output, [batch_size, -1], False), np.float32) for output in outputs
    ]
    return openvino.Model([node.output(0) for node in flat_outputs], [pixels])


def _build_normalization(pixels: openvino.Node, description: OnnxGraph) -> openvino.Node:
    """Map (batch, height, width, 3) RGB levels to the float32 tensor that the graph expects."""
    levels = ops.convert(pixels, np.float32)
    mean = np.array(description.mean, np.float32)
    std = np.array(description.std, np.float32)
    if description.channels == "grey":
        weighted_sum = ops.reduce_sum(ops.multiply(levels, GREY_WEIGHTS), [3], keep_dims=True)
        levels = ops.round(weighted_sum, "half_away_from_zero")
        mean = mean[:1]
        std = std[:1]
    normalized = ops.divide(ops.subtract(levels, 255 * mean), 255 * std)
    if description.channels == "bgr":
        normalized = ops.gather(normalized, [2, 1, 0], 3)
    return ops.transpose(normalized, [0, 3, 1, 2]) if description.layout == "nchw" else normalized


def _find_output(graph: openvino.Model, output_name: str | None) -> openvino.Output:
    """Return the tensor behind the output `output_name`, or by default behind the first output."""
    for output in graph.outputs:
        if output_name is None or output_name in output.get_names():
            return output.get_node().input_value(0)
    output_names = ", ".join(output.get_any_name() for output in graph.outputs)
    raise OnnxMemberError(f"the graph has no output named {output_name!r}, only: {output_names}.")


def _describe_failure(error: Exception) -> str:
    """Return the line of OpenVINO's message that lists unsupported operations, or else the last one."""
    for line in str(error).splitlines():
        if "No conversion rule" in line:
            return line.strip("- .") + "."
    return get_last_line(error)
