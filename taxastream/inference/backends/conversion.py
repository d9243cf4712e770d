"""Converts a member to an OpenVINO graph, at the lowest precision that keeps its labels on this CPU."""

import contextlib
import io
import logging
import warnings
from dataclasses import dataclass

import numpy as np
import openvino
import torch

from taxastream.core.hardware import has_native_bf16
from taxastream.inference.backends.base import split_into_padded_chunks
from taxastream.inference.backends.openvino_backend import CHUNK_SIZE, OpenVinoBackend
from taxastream.inference.backends.precision_check import MIN_LABEL_AGREEMENT, PrecisionCheck
from taxastream.models.network import Network

# About this many of the check images set the activation ranges of INT8.
_CALIBRATION_IMAGE_COUNT = 128


@dataclass(frozen=True)
class ConvertedGraph:
    graph: openvino.Model
    precision: str
    label_agreements: dict[str, float]
    """The share of FP32 labels kept, by each lower precision that was tried."""


def convert_network(network: Network, size_px: int, width_px: int | None = None) -> openvino.Model:
    """Return the FP32 graph of `network`, for (CHUNK_SIZE, size_px, `width_px` or size_px, 3) uint8."""
    input_shape = [CHUNK_SIZE, size_px, width_px or size_px, 3]
    with warnings.catch_warnings(action="ignore"):
        # The batch size is traced as a variable, so that the graph can be reshaped for a single image.
        exported_program = torch.export.export(
            network,
            (torch.zeros(input_shape, dtype=torch.uint8),),
            dynamic_shapes=({0: torch.export.Dim.AUTO},),
        )
        graph = openvino.convert_model(exported_program)
        graph.reshape(input_shape)
    return graph


def select_precision(network: Network, check_pixels: np.ndarray, thread_count: int) -> ConvertedGraph:
    """Try INT8, then native bf16, on (images, size, size, 3) `check_pixels`. Fall back to FP32."""
    stride = max(1, len(check_pixels) // _CALIBRATION_IMAGE_COUNT)
    calibration_chunks = split_into_padded_chunks(check_pixels[::stride].copy(), CHUNK_SIZE)
    fp32_graph = convert_network(network, check_pixels.shape[1])
    candidate_graphs = {
        "int8": quantize_graph(fp32_graph, calibration_chunks, is_transformer=network.is_transformer)
    }
    if has_native_bf16("cpu"):
        candidate_graphs["bf16"] = fp32_graph

    precision_check = PrecisionCheck(OpenVinoBackend(fp32_graph, "fp32", thread_count), check_pixels)
    label_agreements = {}
    for precision, graph in candidate_graphs.items():
        backend = OpenVinoBackend(graph, precision, thread_count)
        label_agreements[precision] = precision_check.measure_label_agreement(backend)
        if label_agreements[precision] >= MIN_LABEL_AGREEMENT:
            return ConvertedGraph(graph, precision, label_agreements)
    return ConvertedGraph(fp32_graph, "fp32", label_agreements)


def quantize_graph(
    fp32_graph: openvino.Model, calibration_chunks: list[np.ndarray], *, is_transformer: bool
) -> openvino.Model:
    """Return an INT8 copy of `fp32_graph`, calibrating its activation ranges on `calibration_chunks`."""
    # NNCF draws progress bars on standard output, which is reserved for results.
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        import nncf

        logging.getLogger("nncf").setLevel(logging.ERROR)
        layers = fp32_graph.get_ordered_ops()
        convolutions = [layer for layer in layers if layer.get_type_name() == "Convolution"]
        matmuls = [layer for layer in layers if layer.get_type_name() == "MatMul"]
        stem_and_head_names = [layer.get_friendly_name() for layer in convolutions[:1] + matmuls[-1:]]
        return nncf.quantize(
            fp32_graph,
            nncf.Dataset(calibration_chunks),
            subset_size=len(calibration_chunks),
            model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
            preset=nncf.QuantizationPreset.MIXED,
            # These two options halve the error of a DeiT's logits, and cost a tenth of its speed.
            ignored_scope=nncf.Scope(names=stem_and_head_names, validate=False),
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=0.5)
            ),
        )
