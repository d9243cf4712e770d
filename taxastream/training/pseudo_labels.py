"""Self-training: labels some of a workspace's unlabelled images from their labelled neighbours.

Pseudo-labels serve one training run, and are never stored.
"""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import batched

import numpy as np

from taxastream.core.workspace import Workspace
from taxastream.embeddings.embedder import Embedder
from taxastream.embeddings.kernel_classifier import (
    MAX_LABELLED_COUNT,
    KernelPredictions,
    predict_labels,
    select_balanced_indexes,
)
from taxastream.embeddings.vectors import ImageVectors, load_vectors, sample_vectors
from taxastream.errors import BadImageError
from taxastream.training.examples import Example, iterate_with_progress, read_image

# Only classes with fewer images than this are topped up. Taking all confident predictions instead would
# add mostly to the common classes, and lower the recall of the rare ones.
_TARGET_CLASS_SIZE = 80
_MIN_MARGIN = 0.1
_FIRST_POOL_SIZE = 256
_EMBEDDING_BATCH_SIZE = 64


def choose_pseudo_labels(
    workspace: Workspace,
    backbone: Embedder,
    examples: Sequence[Example],
    excluded_ids: Collection[str],
    deadline: float,
) -> dict[str, str]:
    """Return a predicted label for some stored images of the backbone's model name, by image id.

    Args:
        backbone: The pretrained embedder. A trained one would leak the labels of the validation images.
        examples: The labelled training images.
        deadline: The Unix time after which no further part of the workspace is embedded.
    """
    labels = [example.label for example in examples]
    if min(Counter(labels).values()) >= _TARGET_CLASS_SIZE:
        return {}
    pool = _sample_pool(workspace, backbone, excluded_ids, deadline)
    if not pool.image_ids:
        return {}
    indexes = select_balanced_indexes(labels, min(MAX_LABELLED_COUNT, backbone.on_demand_limit))
    matrix, matrix_labels = _embed_examples(workspace, backbone, [examples[index] for index in indexes])
    predictions = predict_labels(matrix, matrix_labels, pool.matrix)
    return {pool.image_ids[row]: predictions.labels[row] for row in select_top_up_rows(predictions, labels)}


def select_top_up_rows(predictions: KernelPredictions, true_labels: Sequence[str]) -> list[int]:
    """Return the first confident rows of each class, until it has enough with those of `true_labels`."""
    class_sizes = Counter(true_labels)
    rows = []
    for row in np.flatnonzero(predictions.margins > _MIN_MARGIN).tolist():
        label = predictions.labels[row]
        if class_sizes[label] < _TARGET_CLASS_SIZE:
            class_sizes[label] += 1
            rows.append(row)
    return rows


def _sample_pool(
    workspace: Workspace, backbone: Embedder, excluded_ids: Collection[str], deadline: float
) -> ImageVectors:
    """Double a random sample until `deadline`. Images that are already embedded take almost no time."""
    pool_size = _FIRST_POOL_SIZE
    while True:
        pool = sample_vectors(
            workspace, backbone.model_name, pool_size, excluded_ids=excluded_ids, use_backbone=True
        )
        is_exhausted = len(pool.image_ids) <= pool_size // 2 or pool_size >= backbone.on_demand_limit
        if is_exhausted or time.time() > deadline:
            return pool
        pool_size = min(2 * pool_size, backbone.on_demand_limit)


def _embed_examples(
    workspace: Workspace, backbone: Embedder, examples: Sequence[Example]
) -> tuple[np.ndarray, list[str]]:
    """Return (images, features) vectors and their labels. Stored images reuse their stored vectors."""
    stored_labels: dict[str, str] = {
        example.image_id: example.label for example in examples if example.image_id
    }
    stored = load_vectors(workspace, backbone.model_name, stored_labels, use_backbone=True)
    matrices = [stored.matrix] if stored.image_ids else []
    labels = [stored_labels[image_id] for image_id in stored.image_ids]
    file_examples = [example for example in examples if not example.image_id]
    logged_examples = iterate_with_progress(file_examples, "Embedding the labelled files")
    for batch in batched(logged_examples, _EMBEDDING_BATCH_SIZE, strict=False):
        images = []
        for example in batch:
            # `build_dataset` reports the files that cannot be decoded.
            with suppress(BadImageError):
                images.append(read_image(example.path, backbone.input_px))
                labels.append(example.label)
        if images:
            matrices.append(backbone.embed_images(images))
    return np.concatenate(matrices), labels
