"""Runs a member's OpenVINO graph on the CPU."""

import hashlib
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import openvino

from taxastream.core.atomic_io import write_atomically
from taxastream.inference.backends.base import MemberOutputs, split_into_padded_chunks

# The static batch size of every converted graph.
CHUNK_SIZE = 8
_CHECKSUM_BYTES = 4

type _CompileOptions = dict[str, int | str]


class OpenVinoBackend:
    def __init__(
        self, graph: openvino.Model | Path, precision: str, thread_count: int, *, is_interactive: bool = False
    ) -> None:
        """Compile `graph`. For the path of an XML file, the result is cached beside it as a blob.

        Args:
            graph: Has a static batch size. Its outputs are the logits and, optionally, the embeddings.
            is_interactive: Run a few images one by one instead of padding them, and compile on first use.
        """
        self.precision = precision
        self._graph = graph
        self._thread_count = thread_count
        self._is_interactive = is_interactive
        self._lock = threading.Lock()
        if not is_interactive:
            _ = self._chunk_queue

    def run_inference(self, pixels: np.ndarray) -> MemberOutputs:
        with self._lock:
            is_small_batch = self._is_interactive and len(pixels) <= CHUNK_SIZE // 2
            request_queue = self._single_image_queue if is_small_batch else self._chunk_queue
            chunks = split_into_padded_chunks(pixels, request_queue[0].get_input_tensor().shape[0])
            output_buffers: list[list[np.ndarray]] = [[] for _ in chunks]
            for chunk, output_buffer in zip(chunks, output_buffers, strict=True):
                request_queue.start_async(chunk, output_buffer)
            request_queue.wait_all()
        chunk_outputs = [
            MemberOutputs(logits, embeddings[0] if embeddings else logits[:, :0])
            for logits, *embeddings in output_buffers
        ]
        return MemberOutputs.concatenate(chunk_outputs).select_images(slice(len(pixels)))

    @cached_property
    def _chunk_queue(self) -> openvino.AsyncInferQueue:
        return self._create_queue(is_single_image=False)

    @cached_property
    def _single_image_queue(self) -> openvino.AsyncInferQueue:
        try:
            return self._create_queue(is_single_image=True)
        except RuntimeError:
            # The batch size is a constant inside some graphs, such as the transformers of release 0.1.0.
            return self._chunk_queue

    def _create_queue(self, *, is_single_image: bool) -> openvino.AsyncInferQueue:
        options: _CompileOptions = {
            # One chunk per core is faster than all cores on one chunk.
            "NUM_STREAMS": self._thread_count,
            "INFERENCE_NUM_THREADS": self._thread_count,
            "ENABLE_CPU_PINNING": False,
            # By default OpenVINO drops to 16 bits on some processors, with no check of the labels.
            "INFERENCE_PRECISION_HINT": "bf16" if self.precision == "bf16" else "f32",
        }

        def compile_graph() -> openvino.CompiledModel:
            graph = _reshape_for_single_image(self._graph) if is_single_image else self._graph
            return get_core().compile_model(graph, "CPU", options)

        if isinstance(self._graph, Path):
            variant = f"{self.precision}-{self._thread_count}{'-single' if is_single_image else ''}"
            blob_path = self._graph.with_suffix(f".{variant}.blob")
            compiled_model = _compile_with_blob_cache(compile_graph, blob_path, options)
        else:
            compiled_model = compile_graph()
        request_queue = openvino.AsyncInferQueue(compiled_model, 2 * self._thread_count)
        request_queue.set_callback(_copy_request_outputs)
        return request_queue


def compute_processor_key() -> str:
    """Hash the processor and the OpenVINO release: INT8 results depend on both, so each pair is checked."""
    property_names = ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
    cpu_properties = [get_core().get_property("CPU", name) for name in property_names]
    return hashlib.sha256(repr([openvino.__version__, cpu_properties]).encode()).hexdigest()[:12]


@cache
def get_core() -> openvino.Core:
    return openvino.Core()


def _reshape_for_single_image(graph: openvino.Model | Path) -> openvino.Model:
    """Return a copy of `graph` with the batch size 1, or raise `RuntimeError`."""
    reshaped_graph = get_core().read_model(graph) if isinstance(graph, Path) else graph.clone()
    _, *image_shape = reshaped_graph.input().shape
    reshaped_graph.reshape([1, *image_shape])
    if any(output.shape[0] != 1 for output in reshaped_graph.outputs):
        raise RuntimeError("the outputs keep the batch size of the original graph")
    return reshaped_graph


def _compile_with_blob_cache(
    compile_graph: Callable[[], openvino.CompiledModel], blob_path: Path, options: _CompileOptions
) -> openvino.CompiledModel:
    """Import `blob_path`, which takes half the time of compiling, or compile the graph and write the blob.

    OpenVINO's own CACHE_DIR is not used, because it lets another process read a half-written blob.
    """
    with suppress(FileNotFoundError, RuntimeError):
        content = blob_path.read_bytes()
        # OpenVINO does not validate a blob, so each ends with a checksum of the preceding bytes.
        if _compute_crc32(memoryview(content)[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]:
            return get_core().import_model(content[:-_CHECKSUM_BYTES], "CPU", options)
    compiled_model = compile_graph()
    with suppress(OSError):  # A read-only cache only makes the next load slower.
        content = compiled_model.export_model().getvalue()
        write_atomically(blob_path, content + _compute_crc32(content))
    return compiled_model


def _compute_crc32(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


def _copy_request_outputs(request: openvino.InferRequest, output_buffer: list[np.ndarray]) -> None:
    """Append copies of the output tensors to `output_buffer`, since the queue reuses `request`."""
    output_buffer.extend(tensor.data.copy() for tensor in request.output_tensors)
