"""Runs a member in torch: on CUDA, and on a CPU when there is no time to compile it for OpenVINO.

This module must load on a host that has only Python 3.12, torch and timm.
"""

import gc
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from taxastream.core.hardware import can_compile_for_cuda
from taxastream.inference.backends.base import MemberOutputs, split_into_padded_chunks
from taxastream.models.network import Network

type ForwardFunction = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]

_CPU_CHUNK_SIZE = 16
_CUDA_CHUNK_SIZE = 128
_WARM_UP_RUN_COUNT = 3


class TorchBackend:
    def __init__(
        self,
        network: Network,
        device: str,
        *,
        use_bf16: bool,
        should_compile: bool = False,
        is_interactive: bool = False,
    ) -> None:
        """Move `network` to `device`.

        Args:
            should_compile: Applies only on CUDA, and takes about a minute.
            is_interactive: Run less than a chunk of images eagerly, instead of padding them.
        """
        is_cuda = device == "cuda"
        self.precision = "bf16" if use_bf16 else "fp32"
        self.chunk_size = _CUDA_CHUNK_SIZE if is_cuda else _CPU_CHUNK_SIZE
        forward: ForwardFunction = network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        self._device = device
        self._is_interactive = is_interactive
        self._run_eagerly = partial(_run_with_autocast, forward, device=device, use_bf16=use_bf16)
        if is_cuda and should_compile and can_compile_for_cuda():
            forward = torch.compile(forward, dynamic=False)
        autocast_forward = partial(_run_with_autocast, forward, device=device, use_bf16=use_bf16)
        self._run_chunk: ForwardFunction = _CudaGraphRunner(autocast_forward) if is_cuda else autocast_forward
        self._lock = threading.Lock()

    def run_inference(self, pixels: np.ndarray) -> MemberOutputs:
        with self._lock, torch.no_grad():
            if self._is_interactive and len(pixels) < self.chunk_size:
                chunk_outputs = [self._run_eagerly(torch.from_numpy(pixels).to(self._device))]
            else:
                chunks = split_into_padded_chunks(pixels, self.chunk_size)
                chunk_outputs = [self._run_chunk(torch.from_numpy(chunk)) for chunk in chunks]
            logits, embeddings = (
                torch.cat(tensors)[: len(pixels)].float().cpu().numpy()
                for tensors in zip(*chunk_outputs, strict=True)
            )
        return MemberOutputs(logits, embeddings)


def _run_with_autocast(
    forward: ForwardFunction, pixels: torch.Tensor, *, device: str, use_bf16: bool
) -> tuple[torch.Tensor, ...]:
    # A captured graph must not point into autocast's cache, which is freed when the block ends.
    with torch.autocast(device, torch.bfloat16, enabled=use_bf16, cache_enabled=False):
        return forward(pixels)


class _CudaGraphRunner:
    """Replays a forward pass of one shape. A call only queues work, so the next upload overlaps it."""

    # torch allows one capture at a time in a process.
    _capture_lock = threading.Lock()

    def __init__(self, forward: ForwardFunction) -> None:
        self._forward = forward
        self._upload_stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, chunk: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._graph is None:
            self._graph = self._capture_graph(chunk)
        main_stream = torch.cuda.current_stream()
        with torch.cuda.stream(self._upload_stream):
            uploaded_chunk = chunk.pin_memory().cuda(non_blocking=True)
        main_stream.wait_stream(self._upload_stream)
        uploaded_chunk.record_stream(main_stream)
        self._static_input.copy_(uploaded_chunk)
        self._graph.replay()
        return tuple(output.clone() for output in self._static_outputs)

    def _capture_graph(self, chunk: torch.Tensor) -> torch.cuda.CUDAGraph:
        with self._capture_lock:
            gc.collect()  # An unreferenced graph must not be freed in the middle of a capture.
            self._static_input = chunk.cuda()
            graph = torch.cuda.CUDAGraph()
            # A capture needs a warm-up on a side stream.
            side_stream = torch.cuda.Stream()
            side_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream):
                for _ in range(_WARM_UP_RUN_COUNT):
                    self._forward(self._static_input)
            torch.cuda.current_stream().wait_stream(side_stream)
            with torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
                self._static_outputs = self._forward(self._static_input)
        return graph
