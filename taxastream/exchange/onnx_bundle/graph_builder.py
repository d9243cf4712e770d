"""Records NumPy-like expressions as the nodes of an ONNX graph.

Every tensor is float32, even a size, an index, or a mask of 0 and 1. Shapes may depend on the input.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from taxastream.exchange.onnx_graphs import list_inputs

type Operand = Tensor | float | Sequence[float] | np.ndarray

# The first IR version that has the opset 18.
_MIN_IR_VERSION = 8


class GraphBuilder:
    def __init__(self, opset_version: int) -> None:
        self._graph = onnx.GraphProto(name="classifier")
        self._opset_versions = {"": opset_version}
        self._ir_version = _MIN_IR_VERSION

    def add_input(self, name: str, shape: Sequence[int]) -> Tensor:
        self._graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return Tensor(self, name)

    def add_constant(self, values: Operand, dtype: type = np.float32) -> Tensor:
        """Return `values` as a tensor. A `Tensor` is returned as it is."""
        if isinstance(values, Tensor):
            return values
        name = f"constant_{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return Tensor(self, name)

    def add_node(self, op_type: str, *inputs: Operand, output_count: int = 1, **attributes: Any) -> Tensor:
        """Add an operation, and return its first output."""
        input_names = [self.add_constant(operand).name for operand in inputs]
        output_names = [f"{op_type}_{len(self._graph.node)}_{index}" for index in range(output_count)]
        self._graph.node.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return Tensor(self, output_names[0])

    def add_integers(self, values: Sequence[Tensor | float]) -> Tensor:
        """Return the scalars `values` as the int64 vector that ONNX takes for shapes and bounds."""
        numbers = [value for value in values if not isinstance(value, Tensor)]
        if len(numbers) == len(values):
            return self.add_constant(numbers, np.int64)
        vectors = [self.add_constant(value).reshape(1) for value in values]
        return self.concatenate(vectors).cast(TensorProto.INT64)

    def add_range(self, length: Tensor | float) -> Tensor:
        # ONNX Runtime fails to load a float Range whose limit it can derive from a static shape.
        start, step = (self.add_constant(value, np.int64) for value in (0, 1))
        limit = self.add_constant(length).cast(TensorProto.INT64)
        return self.add_node("Range", start, limit, step).cast(TensorProto.FLOAT)

    def concatenate(self, tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
        return self.add_node("Concat", *tensors, axis=axis)

    def add_model(self, model: onnx.ModelProto, model_input: Tensor, output_name: str | None) -> Tensor:
        """Inline `model`, which has one input. Return the output `output_name`, or by default the first."""
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        if get_opset_version(model) != self._opset_versions[""]:
            model = onnx.version_converter.convert_version(model, self._opset_versions[""])
        prefix = f"member_{len(self._graph.node)}_"
        output_name = output_name or model.graph.output[0].name
        model = onnx.compose.add_prefix(model, prefix)
        [graph_input] = list_inputs(model)
        input_type = graph_input.type.tensor_type.elem_type
        self._graph.node.append(
            helper.make_node("Cast", [model_input.name], [graph_input.name], to=input_type)
        )
        self._graph.node.extend(model.graph.node)
        self._graph.initializer.extend(model.graph.initializer)
        self._ir_version = max(self._ir_version, model.ir_version)
        for opset in model.opset_import:
            self._opset_versions.setdefault(opset.domain, opset.version)
        return Tensor(self, prefix + output_name).cast(TensorProto.FLOAT)

    def build_model(self, output: Tensor, name: str, shape: Sequence[int]) -> onnx.ModelProto:
        self._graph.node.append(helper.make_node("Identity", [output.reshape(*shape).name], [name]))
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opset_versions.items()]
        return helper.make_model(
            self._graph, opset_imports=opsets, ir_version=self._ir_version, producer_name="taxastream"
        )


def get_opset_version(model: onnx.ModelProto) -> int:
    return max(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))


@dataclass(frozen=True, eq=False)
class Tensor:
    builder: GraphBuilder
    name: str

    def apply(self, op_type: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Return the result of the ONNX operation `op_type`, with this tensor as its first input."""
        return self.builder.add_node(op_type, self, *operands, **attributes)

    def __add__(self, other: Operand) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.apply("Sub", other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.builder.add_node("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.apply("Div", other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.builder.add_node("Div", other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return self.apply("MatMul", other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.apply("Less", other).cast(TensorProto.FLOAT)

    def __gt__(self, other: Operand) -> Tensor:
        return self.apply("Greater", other).cast(TensorProto.FLOAT)

    def __le__(self, other: Operand) -> Tensor:
        return self.apply("LessOrEqual", other).cast(TensorProto.FLOAT)

    def __ge__(self, other: Operand) -> Tensor:
        return self.apply("GreaterOrEqual", other).cast(TensorProto.FLOAT)

    def cast(self, element_type: int) -> Tensor:
        return self.apply("Cast", to=element_type)

    def floor(self) -> Tensor:
        return self.apply("Floor")

    def round(self) -> Tensor:
        """Round ties to the even number, as Python does."""
        return self.apply("Round")

    def clip(self, minimum: Operand | None = None, maximum: Operand | None = None) -> Tensor:
        clipped = self if minimum is None else self.apply("Max", minimum)
        return clipped if maximum is None else clipped.apply("Min", maximum)

    def choose(self, where_true: Operand, where_false: Operand) -> Tensor:
        """Select by this mask."""
        return self.cast(TensorProto.BOOL).apply("Where", where_true, where_false)

    def min(self, *axes: int) -> Tensor:
        return self.reduce("ReduceMin", *axes)

    def max(self, *axes: int) -> Tensor:
        return self.reduce("ReduceMax", *axes)

    def sum(self, *axes: int) -> Tensor:
        return self.reduce("ReduceSum", *axes)

    def reduce(self, op_type: str, *axes: int) -> Tensor:
        return self.apply(op_type, self.builder.add_integers(axes), keepdims=0)

    def reshape(self, *shape: Tensor | int) -> Tensor:
        return self.apply("Reshape", self.builder.add_integers(shape))

    def transpose(self, *axes: int) -> Tensor:
        return self.apply("Transpose", perm=axes)

    def get_length(self, axis: int) -> Tensor:
        return self.apply("Shape").cast(TensorProto.FLOAT).take(axis)

    def take(self, indexes: Operand, axis: int = 0) -> Tensor:
        """Select `indexes` along `axis`. A scalar index removes the axis."""
        if isinstance(indexes, Tensor):
            return self.apply("Gather", indexes.cast(TensorProto.INT64), axis=axis)
        return self.apply("Gather", self.builder.add_constant(indexes, np.int64), axis=axis)

    def sort(self, axis: int) -> Tensor:
        length = self.builder.add_integers([self.get_length(axis)])
        return self.apply("TopK", length, axis=axis, largest=0, output_count=2)

    def find_first(self) -> Tensor:
        """Return the index of the first 1 in this vector, or its length if it has none."""
        length = self.get_length(0)
        return self.choose(self.builder.add_range(length), length).min(0)

    def find_all(self) -> Tensor:
        """Return the indexes of the entries of this vector that are not 0."""
        return self.apply("NonZero").cast(TensorProto.FLOAT).reshape(-1)
