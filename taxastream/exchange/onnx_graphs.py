"""Loads, inspects and cleans ONNX graphs. It loads no torch."""

import math
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf import message as protobuf_message  # type: ignore[import-untyped]

from taxastream.errors import UserError, get_first_line

# The limit of a protobuf message, which must hold the graph together with its external data.
MAX_GRAPH_BYTES = 2**31 - 2**20
OPSET_VERSION = 18
_EMBEDDING_OUTPUT_NAME = "taxastream_embedding"
_RESHAPING_OPS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout"}
_ACTIVATION_OPS = {"Softmax", "LogSoftmax", "Sigmoid"}
LINEAR_OPS = {"Gemm", "MatMul", "Conv"}


def load_graph(path: Path, source_name: str) -> onnx.ModelProto:
    """Return the graph with its external data, which must lie in or below the graph's directory."""
    try:
        _check_graph_size(path.stat().st_size, source_name)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node or not model.graph.output:
            raise ValueError("it has no operations or no outputs")
        # Many tensors can refer to one file, so the sizes of the files prove nothing.
        external_bytes = sum(
            _count_external_bytes(tensor, path.parent) for tensor in _list_external_tensors(model)
        )
        _check_graph_size(path.stat().st_size + external_bytes, source_name)
        # onnx refuses an absolute location, one with `..`, and a link.
        for tensor in _list_external_tensors(model):
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
    except (protobuf_message.Error, ValueError, OSError, onnx.checker.ValidationError) as error:
        raise UserError(
            f"Cannot read {source_name} as ONNX: {get_first_line(error)} "
            "Copy it again, with any external data file in the same directory."
        ) from error
    return model


def check_self_contained(path: Path, source_name: str) -> None:
    """Raise `UserError` unless the file at `path` is a graph that refers to no other file."""
    try:
        has_external_data = bool(_list_external_tensors(onnx.load_model_from_string(path.read_bytes())))
    except protobuf_message.Error as error:
        raise UserError(f"{path.name} in {source_name} is not ONNX. Ask for a new export.") from error
    if has_external_data:
        raise UserError(f"{path.name} in {source_name} refers to other files. Ask for a new export.")


def remove_metadata(model: onnx.ModelProto) -> None:
    """Remove all annotations, in which exporters leave stack traces with paths and user names."""
    for message in _walk_messages(model):
        for field_name in ("doc_string", "metadata_props"):
            if field_name in message.DESCRIPTOR.fields_by_name:
                message.ClearField(field_name)
    model.graph.name = "classifier"


def list_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """List the inputs that must be fed. Old exporters also declare each weight as an input."""
    weight_names = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weight_names]


def get_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    """Return the declared dimensions, with None for a dynamic one."""
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def trace_classifier_head(model: onnx.ModelProto, output_name: str) -> list[onnx.NodeProto]:
    """Follow `output_name` backwards, past reshapes and biases.

    Returns:
        Any final activations, the last one first, and then the operation that computes the scores.
    """
    producers = {name: node for node in model.graph.node for name in node.output}
    constant_names = {tensor.name for tensor in model.graph.initializer}
    constant_names.update(node.output[0] for node in model.graph.node if node.op_type == "Constant")
    head_nodes = []
    tensor_name = output_name
    # Removing each visited node ends the loop on a cyclic graph too.
    while node := producers.pop(tensor_name, None):
        variable_names = [name for name in node.input if name not in constant_names]
        is_bias = node.op_type == "Add" and len(variable_names) == 1
        if not (is_bias or node.op_type in _RESHAPING_OPS):
            head_nodes.append(node)
            if node.op_type not in _ACTIVATION_OPS:
                break
        tensor_name = variable_names[0] if variable_names else ""
    return head_nodes


def add_embedding_output(model: onnx.ModelProto, output_name: str) -> str | None:
    """Expose the input of the final linear layer as an output, and return its name. None if there is none."""
    head_nodes = trace_classifier_head(model, output_name)
    if not head_nodes or head_nodes[-1].op_type not in LINEAR_OPS:
        return None
    if not any(value.name == _EMBEDDING_OUTPUT_NAME for value in model.graph.output):
        features_name = head_nodes[-1].input[0]
        float_type = onnx.TensorProto.FLOAT
        model.graph.node.append(
            onnx.helper.make_node("Cast", [features_name], [_EMBEDDING_OUTPUT_NAME], to=float_type)
        )
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(_EMBEDDING_OUTPUT_NAME, float_type, None)
        )
    return _EMBEDDING_OUTPUT_NAME


def _check_graph_size(size_bytes: int, source_name: str) -> None:
    if size_bytes > MAX_GRAPH_BYTES:
        raise UserError(
            f"{source_name} has {size_bytes >> 20:,} MB of weights, and the limit is "
            f"{MAX_GRAPH_BYTES >> 20:,} MB. Convert it to float16, or use a smaller model."
        )


def _count_external_bytes(tensor: onnx.TensorProto, directory: Path) -> int:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if not (directory / location).resolve().is_relative_to(directory.resolve()):
        raise ValueError(f"its external data {str(location)!r} lies outside its directory")
    if "length" in entries:
        return abs(int(entries["length"]))
    return max(math.prod(tensor.dims), (directory / location).stat().st_size)


def _list_external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [
        message
        for message in _walk_messages(model)
        if isinstance(message, onnx.TensorProto) and message.data_location == onnx.TensorProto.EXTERNAL
    ]


def _walk_messages(message: protobuf_message.Message) -> Iterator[protobuf_message.Message]:
    """Yield `message` and every message in it, including those of subgraphs and functions."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        if field.is_repeated:
            for child in getattr(message, field.name):
                yield from _walk_messages(child)
        elif message.HasField(field.name):
            yield from _walk_messages(getattr(message, field.name))
