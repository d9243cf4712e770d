"""Inference loops with no broker and no tables. Every rate is in images per second."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision.transforms import functional

from taxastream.core.hardware import count_cpu_cores, has_native_bf16
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.inference.backends.graph_cache import get_compiled_directory, get_graph_path
from taxastream.inference.backends.openvino_backend import OpenVinoBackend
from taxastream.inference.backends.precision_check import (
    MIN_LABEL_AGREEMENT,
    PrecisionCheck,
    find_check_images,
    preprocess_check_images,
)
from taxastream.inference.cascade import Cascade
from taxastream.media.decoding import DecodedImage
from taxastream.media.tta import VIEW_COUNTS
from taxastream.models.network import load_network
from taxastream.models.registry import ModelRegistry
from taxastream.training.examples import read_image

_TORCH_BATCH_SIZE = 32
_TORCH_WARM_UP_SIZE = 8
_CASCADE_BATCH_SIZE = 256


def load_default_cascade(workspace: Workspace) -> Cascade:
    return Cascade(ModelRegistry(workspace).get_current_model(DEFAULT_MODEL_NAME), workspace)


def compile_default_model(workspace: Workspace) -> None:
    """Fill the workspace's cache of compiled graphs."""
    load_default_cascade(workspace)


def measure_paper_pipeline_rate(paths: Sequence[Path]) -> float:
    """Time three DeiT-Base at 224 px in FP32. Their weights do not affect the speed, so they are random."""
    members = [timm.create_model("deit_base_distilled_patch16_224").eval() for _ in range(3)]

    def classify_batch(batch_paths: Sequence[Path]) -> None:
        pixels = _read_resized_batches(batch_paths, {224}, count_cpu_cores())[224] / 255
        sum(member(pixels).softmax(dim=1) for member in members).argmax(dim=1)

    return _measure_torch_rate(classify_batch, paths[:_TORCH_BATCH_SIZE])


def measure_torchvision_rate(workspace: Workspace, paths: Sequence[Path], reader_count: int) -> float:
    """Time the model's members and TTA views in FP32 torch, with PIL reading in `reader_count` threads."""
    model = ModelRegistry(workspace).get_current_model(DEFAULT_MODEL_NAME)
    manifest = model.manifest
    networks = [
        load_network(member, len(manifest.labels), model.get_weights_path(member_index))
        for member_index, member in enumerate(manifest.members)
    ]
    sizes_px = {member.size_px for member in manifest.members}

    def classify_batch(batch_paths: Sequence[Path]) -> None:
        pixels_by_size = _read_resized_batches(batch_paths, sizes_px, reader_count)
        for member, network in zip(manifest.members, networks, strict=True):
            pixels = pixels_by_size[member.size_px].permute(0, 2, 3, 1)
            view_count = VIEW_COUNTS[member.views]
            if manifest.preprocessing.is_upright:
                view_count = min(view_count, 2)
            for view_index in range(view_count):
                network(pixels.flip(2) if view_index else pixels)

    return _measure_torch_rate(classify_batch, paths)


def measure_full_ensemble_rate(workspace: Workspace, paths: Sequence[Path]) -> tuple[float, list[str]]:
    """Time every member and TTA view on every image, at its fastest precision. Also return the labels."""
    settings = workspace.settings.model_copy(update={"cascade": False})
    cascade = load_default_cascade(replace(workspace, settings=settings))
    backends = list(cascade.member_runner.backends)
    for member_index, member in enumerate(cascade.manifest.members):
        # The layers that INT8 leaves alone can run in bf16, which the product does not try.
        if backends[member_index].precision != "int8" or not has_native_bf16("cpu"):
            continue
        graph_path = get_graph_path(get_compiled_directory(cascade.model, workspace.cache), member_index)
        mixed_backend = OpenVinoBackend(graph_path, "bf16", count_cpu_cores())
        images = find_check_images(workspace, cascade.model, cascade.input_px)
        pixels = preprocess_check_images(images, member.size_px, cascade.manifest.preprocessing)
        precision_check = PrecisionCheck(backends[member_index], pixels)
        if precision_check.measure_label_agreement(mixed_backend) >= MIN_LABEL_AGREEMENT:
            backends[member_index] = mixed_backend
    cascade.member_runner.backends = backends
    return _measure_rate_and_labels(cascade, paths, partial(read_image, input_px=cascade.input_px))


def measure_decoded_cascade_rate(workspace: Workspace, paths: Sequence[Path]) -> float:
    """Time the cascade as it is served, on images that are already decoded."""
    cascade = load_default_cascade(workspace)
    images_by_path = {path: read_image(path, cascade.input_px) for path in paths}
    rate, _ = _measure_rate_and_labels(cascade, [*paths, *paths], images_by_path.__getitem__)
    return rate


def _measure_rate_and_labels(
    cascade: Cascade, paths: Sequence[Path], load_image: Callable[[Path], DecodedImage]
) -> tuple[float, list[str]]:
    def predict_classes(batch_paths: Sequence[Path]) -> np.ndarray:
        return cascade.predict(map(load_image, batch_paths)).served.classes

    predict_classes(paths[:_CASCADE_BATCH_SIZE])
    started_at = time.perf_counter()
    # With two batches in flight, the cores never wait for Python.
    with ThreadPoolExecutor(2) as pool:
        class_batches = list(pool.map(predict_classes, batched(paths, _CASCADE_BATCH_SIZE, strict=False)))
    rate = len(paths) / (time.perf_counter() - started_at)
    return rate, [cascade.manifest.labels[class_index] for class_index in np.concatenate(class_batches)]


def _measure_torch_rate(classify_batch: Callable[[Sequence[Path]], None], paths: Sequence[Path]) -> float:
    with torch.inference_mode():
        classify_batch(paths[:_TORCH_WARM_UP_SIZE])
        started_at = time.perf_counter()
        for batch_paths in batched(paths, _TORCH_BATCH_SIZE, strict=False):
            classify_batch(batch_paths)
    return len(paths) / (time.perf_counter() - started_at)


def _read_resized_batches(
    paths: Sequence[Path], sizes_px: set[int], reader_count: int
) -> dict[int, torch.Tensor]:
    """Return a uint8 tensor of (images, 3, size, size) for each of `sizes_px`."""

    def read_resized_images(path: Path) -> dict[int, torch.Tensor]:
        with Image.open(path) as image:
            rgb_image = image.convert("RGB")
        return {
            size: functional.pil_to_tensor(functional.resize(rgb_image, [size, size])) for size in sizes_px
        }

    with ThreadPoolExecutor(reader_count) as pool:
        resized_images = list(pool.map(read_resized_images, paths))
    return {size: torch.stack([tensors[size] for tensors in resized_images]) for size in sizes_px}
