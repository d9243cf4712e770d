"""Computes the teachers' soft targets, from which the students are distilled."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import softmax

from taxastream.core.atomic_io import sync_file
from taxastream.core.hardware import has_cuda, has_native_bf16
from taxastream.core.logging import logger
from taxastream.inference.backends.torch_backend import TorchBackend
from taxastream.models.network import load_network
from taxastream.training.job import ImageSet, TrainedMember
from taxastream.training.recipe import Member
from taxastream.training.splits import order_round_robin_by_class
from taxastream.training.step import DISTILLATION_TEMPERATURE

_BATCH_SIZE = 128


def write_soft_targets(
    output_path: Path,
    teachers: Sequence[Member],
    trained_teachers: Sequence[TrainedMember],
    image_set: ImageSet,
    deadline: float | None,
) -> None:
    """Write the teachers' softened mean for `image_set` as an (images, classes) float16 `.npy` file.

    The images are taken round-robin by class until `deadline` (Unix time). The remaining rows stay zero, so
    those images train the students by their labels alone.
    """
    device = "cuda" if has_cuda() else "cpu"
    class_count = len(image_set.labels)
    backends = [
        TorchBackend(
            load_network(teacher, class_count, trained.weights_path), device, use_bf16=has_native_bf16(device)
        )
        for teacher, trained in zip(teachers, trained_teachers, strict=True)
    ]
    draft_path = output_path.with_suffix(".draft")
    soft_targets = np.lib.format.open_memmap(draft_path, "w+", np.float16, (len(image_set.rows), class_count))
    image_order = order_round_robin_by_class(image_set.classes)
    written_count = 0
    for start in range(0, len(image_order), _BATCH_SIZE):
        batch = image_order[start : start + _BATCH_SIZE]
        teacher_logits = [
            backend.run_inference(image_set.map_pixels(teacher.size_px)[image_set.rows[batch]]).logits
            for teacher, backend in zip(teachers, backends, strict=True)
        ]
        soft_targets[batch] = softmax(np.mean(teacher_logits, axis=0) / DISTILLATION_TEMPERATURE, axis=1)
        written_count += len(batch)
        if deadline is not None and time.time() > deadline:
            break
    logger.info(f"Computed the teachers' soft targets for {written_count:,} of {len(image_order):,} images.")
    soft_targets.flush()
    sync_file(draft_path)
    draft_path.replace(output_path)
