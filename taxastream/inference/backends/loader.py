"""Gives each member the fastest backend that keeps its labels on this machine.

torch and OpenVINO are imported where they are used: a CPU service with a warm cache never loads torch, and a
CUDA one loads OpenVINO only for an ONNX member. An imported member always runs in FP32, since keeping its
labels would not keep the probabilities of its source runtime.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from taxastream.core.hardware import has_cuda, has_native_bf16
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.inference.backends.base import Backend
from taxastream.inference.backends.precision_check import (
    MIN_LABEL_AGREEMENT,
    MIN_STORED_IMAGE_COUNT,
    PrecisionCheck,
    find_check_images,
    preprocess_check_images,
)
from taxastream.media.preprocessing import Preprocessing
from taxastream.models.layout import CHECK_IMAGES_FILE_NAME, ModelVersion
from taxastream.models.manifest import Architecture

if TYPE_CHECKING:
    from taxastream.models.network import Network


@dataclass(frozen=True)
class BackendRequest:
    """The members to load. It repeats parts of the manifest, since calibration runs before there is one."""

    workspace: Workspace
    model: ModelVersion
    members: Sequence[Architecture]
    class_count: int
    preprocessing: Preprocessing
    thread_count: int
    is_interactive: bool = False
    """Whether the latency of a few images matters, so that they must not be padded to a chunk."""

    @cached_property
    def check_images(self) -> list[bytes]:
        input_px = max(member.size_px for member in self.members)
        return find_check_images(self.workspace, self.model, input_px)

    def lacks_check_images(self, member_index: int) -> bool:
        """Return whether only the lack of check images keeps the member from trying a lower precision."""
        return not self.members[member_index].is_imported and not self.check_images

    def build_check_pixels(self, member_index: int) -> np.ndarray | None:
        """Return the check images as (images, size, size, 3) for the member, or None if it stays in FP32."""
        member = self.members[member_index]
        # Release 0.1.0 kept the check images with the model, and calibrated it after a check on any number.
        is_released_layout = (self.model.path / CHECK_IMAGES_FILE_NAME).exists()
        min_image_count = 1 if is_released_layout else MIN_STORED_IMAGE_COUNT
        if member.is_imported or len(self.check_images) < min_image_count:
            return None
        preprocessing = member.get_preprocessing(self.preprocessing)
        return preprocess_check_images(self.check_images, member.size_px, preprocessing)

    def load_member_network(self, member_index: int) -> Network:
        from taxastream.models.network import load_network

        weights_path = self.model.get_weights_path(member_index)
        return load_network(self.members[member_index], self.class_count, weights_path)


@dataclass(frozen=True)
class LoadedBackends:
    backends: list[Backend]
    """One per member."""
    is_precision_checked: bool = True
    """False if a member runs in FP32 only because there were no check images."""


type BackendLoader = Callable[[BackendRequest], LoadedBackends]


def load_backends(request: BackendRequest) -> LoadedBackends:
    """Load the members for serving: in torch on CUDA if it is available, and otherwise in OpenVINO."""
    return _load_cuda_backends(request) if has_cuda() else _load_openvino_backends(request)


def load_eager_backends(request: BackendRequest) -> LoadedBackends:
    """Load the timm members in FP32 torch, spending no time on compiling or checking."""
    device = "cuda" if has_cuda() else "cpu"
    return LoadedBackends(
        [
            _load_onnx_backend(request, index)
            if member.is_onnx
            else select_torch_backend(request.load_member_network(index), None, device)
            for index, member in enumerate(request.members)
        ]
    )


def select_torch_backend(
    network: Network, check_pixels: np.ndarray | None, device: str, *, is_interactive: bool = False
) -> Backend:
    """Return a bf16 backend if it keeps the labels on `check_pixels`, and otherwise an FP32 one."""
    from taxastream.inference.backends.torch_backend import TorchBackend

    create_backend = partial(TorchBackend, network, device, is_interactive=is_interactive)
    fp32_backend = create_backend(use_bf16=False)
    if check_pixels is None or not has_native_bf16(device):
        return fp32_backend
    # torch keeps its own cache of compiled kernels.
    bf16_backend = create_backend(use_bf16=True, should_compile=True)
    label_agreement = PrecisionCheck(fp32_backend, check_pixels).measure_label_agreement(bf16_backend)
    return bf16_backend if label_agreement >= MIN_LABEL_AGREEMENT else fp32_backend


def _load_cuda_backends(request: BackendRequest) -> LoadedBackends:
    def load_backend(member_index: int) -> Backend:
        if request.members[member_index].is_onnx:
            return _load_onnx_backend(request, member_index)
        network = request.load_member_network(member_index)
        check_pixels = request.build_check_pixels(member_index)
        return select_torch_backend(network, check_pixels, "cuda", is_interactive=request.is_interactive)

    member_indexes = range(len(request.members))
    is_precision_checked = not any(request.lacks_check_images(index) for index in member_indexes)
    return LoadedBackends([load_backend(index) for index in member_indexes], is_precision_checked)


def _load_onnx_backend(request: BackendRequest, member_index: int) -> Backend:
    from taxastream.inference.backends.onnx_backend import OnnxBackend

    member = request.members[member_index]
    return OnnxBackend(request.model.get_graph_path(member_index), member, request.thread_count)


def _load_openvino_backends(request: BackendRequest) -> LoadedBackends:
    from taxastream.inference.backends import graph_cache

    compiled_directory = graph_cache.get_compiled_directory(request.model, request.workspace.cache)
    graph_paths = {}
    is_precision_checked = True
    for member_index, member in enumerate(request.members):
        if member.is_onnx:
            continue
        graph_path = graph_cache.get_graph_path(compiled_directory, member_index)
        is_cached = graph_cache.is_graph_cached(graph_path)
        if not is_cached and request.lacks_check_images(member_index):
            is_precision_checked = False
            graph_path = graph_cache.get_graph_path(
                compiled_directory, member_index, is_precision_checked=False
            )
            is_cached = graph_cache.is_graph_cached(graph_path)
        # The lock is taken only on a miss, so that a warm cache may be read-only.
        if not is_cached:
            compiled_directory.mkdir(parents=True, exist_ok=True)
            with FileLock(compiled_directory / ".lock"):
                if not graph_cache.is_graph_cached(graph_path):
                    _compile_member_graph(request, member_index, graph_path)
        graph_paths[member_index] = graph_path

    def load_backend(member_index: int) -> Backend:
        if member_index not in graph_paths:
            return _load_onnx_backend(request, member_index)
        return graph_cache.load_cached_backend(
            graph_paths[member_index], request.thread_count, is_interactive=request.is_interactive
        )

    with ThreadPoolExecutor(request.thread_count) as pool:
        return LoadedBackends(list(pool.map(load_backend, range(len(request.members)))), is_precision_checked)


def _compile_member_graph(request: BackendRequest, member_index: int, graph_path: Path) -> None:
    """Convert the member to OpenVINO at the lowest precision that passes the check, and cache it."""
    from taxastream.inference.backends.conversion import convert_network, select_precision
    from taxastream.inference.backends.graph_cache import save_graph

    member = request.members[member_index]
    logger.info(f"Compiling {member.name} for this processor.")
    network = request.load_member_network(member_index)
    check_pixels = request.build_check_pixels(member_index)
    if check_pixels is None:
        save_graph(graph_path, convert_network(network, *member.input_shape), "fp32", label_agreements={})
        if request.lacks_check_images(member_index) and not request.is_interactive:
            logger.info(
                f"{member.name} runs in FP32 until {MIN_STORED_IMAGE_COUNT} images that this model "
                "classified are stored."
            )
        return
    converted = select_precision(network, check_pixels, request.thread_count)
    save_graph(graph_path, converted.graph, converted.precision, converted.label_agreements)
    agreements_text = ", ".join(
        f"{share:.1%} in {precision.upper()}" for precision, share in converted.label_agreements.items()
    )
    logger.info(f"{member.name} runs in {converted.precision.upper()}. Labels kept: {agreements_text}.")
