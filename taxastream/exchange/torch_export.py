"""Converts a torch module to ONNX."""

import logging
import warnings

import onnx
import torch

from taxastream.errors import UserError, get_first_line
from taxastream.exchange.onnx_graphs import MAX_GRAPH_BYTES, OPSET_VERSION, remove_metadata

OUTPUT_NAME = "logits"


class _LogitsModule(torch.nn.Module):
    """Keeps only the logits of a module that returns them first, or by that name."""

    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs = self.classifier(images)
        if isinstance(outputs, dict):
            return outputs["logits"]
        return outputs[0] if isinstance(outputs, tuple) else outputs


def convert_to_onnx(classifier: torch.nn.Module, input_shape: list[int], source_name: str) -> onnx.ModelProto:
    """Return a graph with no metadata, from float32 of exactly `input_shape` to `OUTPUT_NAME`."""
    weight_bytes = sum(tensor.nbytes for tensor in classifier.state_dict().values())
    if weight_bytes > MAX_GRAPH_BYTES:
        raise UserError(
            f"{source_name} has {weight_bytes >> 20:,} MB of weights, and an ONNX graph holds at most "
            f"{MAX_GRAPH_BYTES >> 20:,} MB. Use a smaller model."
        )
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _LogitsModule(classifier).eval(),
                (torch.zeros(input_shape),),
                output_names=[OUTPUT_NAME],
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot convert {source_name} to ONNX for inputs of {input_shape}: "
            f"{get_first_line(error.__cause__ or error)} Check the input size, or use another architecture."
        ) from error
    assert program is not None
    graph: onnx.ModelProto = program.model_proto
    remove_metadata(graph)
    return graph
