"""Turns the outputs of an embedder's networks into one short unit vector per image.

The outputs are first joined into features. A `Projection`, which is fitted on a sample of the stored images,
then reduces them to their principal components.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.numpy

if TYPE_CHECKING:
    from taxastream.inference.backends.base import MemberOutputs

REPRESENTATION_VERSION = 1
"""Part of each embedder's definition. Raise it with any change to the vectors that given outputs produce."""

MIN_PROJECTION_SAMPLE_SIZE = 16

_BACKBONE_COMPONENT_COUNT = 256
_MODEL_COMPONENT_COUNT = 128
_MAX_CLASS_FEATURE_COUNT = 128
# Each component is divided by its variance to this power. Full whitening, at 0.5, amplifies noise.
_WHITENING_EXPONENT = 0.25
# This share of the mean variance is added to each, since a small sample has components with none.
_VARIANCE_SHRINKAGE = 0.3
_STD_SHRINKAGE = 0.01
# Class probabilities tell known classes apart, and the embeddings keep a new organism near its own kind.
_CLASS_FEATURE_WEIGHT = 1.0


class Features(NamedTuple):
    embeddings: np.ndarray
    """(images, features), of all networks."""
    class_features: np.ndarray
    """(images, classes), the square roots of a model's probabilities. A backbone has no classes."""

    @classmethod
    def concatenate(cls, batches: Sequence[Features]) -> Features:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))


@dataclass(frozen=True)
class Projection:
    center: np.ndarray
    """(features,)"""
    matrix: np.ndarray
    """(features, components)"""
    class_matrix: np.ndarray
    """(classes, class components)"""

    @classmethod
    def fit_to_features(cls, sample: Features) -> Projection:
        embeddings = sample.embeddings.astype(np.float64)
        class_count = sample.class_features.shape[1]
        center = embeddings.mean(axis=0)
        scales = np.ones_like(center)
        if not class_count:
            # A backbone's features come from several layers, and differ in scale.
            stds = embeddings.std(axis=0)
            scales = stds + _STD_SHRINKAGE * stds.mean() + 1e-6
        standardized = (embeddings - center) / scales
        variances, axes = np.linalg.eigh(standardized.T @ standardized / len(standardized))
        component_count = _MODEL_COMPONENT_COUNT if class_count else _BACKBONE_COMPONENT_COUNT
        variances = variances[::-1][:component_count].clip(min=0)
        axes = axes[:, ::-1][:, :component_count]
        divisors = (variances + _VARIANCE_SHRINKAGE * variances.mean() + 1e-9) ** _WHITENING_EXPONENT
        tensors = (center, axes / divisors / scales[:, None], _build_class_matrix(class_count))
        return cls(*(np.ascontiguousarray(tensor, np.float32) for tensor in tensors))

    @classmethod
    def from_bytes(cls, content: bytes) -> Projection:
        return cls(**safetensors.numpy.load(content))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(vars(self))


def join_backbone_outputs(member_outputs: Sequence[MemberOutputs]) -> Features:
    embeddings = np.hstack([outputs.embeddings for outputs in member_outputs])
    return Features(embeddings, np.empty((len(embeddings), 0), np.float32))


def join_model_outputs(member_outputs: Sequence[MemberOutputs]) -> Features:
    """Give each member's embedding equal weight, and take the geometric mean of their probabilities."""
    embeddings = np.hstack([normalize_rows(outputs.embeddings) for outputs in member_outputs])
    logits = np.mean([outputs.logits for outputs in member_outputs], axis=0)
    class_features = normalize_rows(np.exp((logits - logits.max(axis=1, keepdims=True)) / 2))
    return Features(embeddings, class_features)


def compute_vectors(features: Features, projection: Projection | None) -> np.ndarray:
    """Return (images, components) float32 with unit rows."""
    embeddings, class_features = features
    if projection:
        embeddings = (embeddings - projection.center) @ projection.matrix
        class_features = class_features @ projection.class_matrix
    parts = [normalize_rows(embeddings), _CLASS_FEATURE_WEIGHT * normalize_rows(class_features)]
    return normalize_rows(np.hstack(parts))


def normalize_rows(matrix: np.ndarray) -> np.ndarray:
    """Scale each row of (rows, features) to unit length, as float32. A zero row stays zero."""
    return (matrix / np.linalg.norm(matrix, axis=1, keepdims=True).clip(min=1e-12)).astype(np.float32)


def _build_class_matrix(class_count: int) -> np.ndarray:
    """Reduce many classes at random, since principal components would drop those that the sample lacks."""
    if class_count <= _MAX_CLASS_FEATURE_COUNT:
        return np.eye(class_count)
    return np.random.default_rng(0).standard_normal((class_count, _MAX_CLASS_FEATURE_COUNT))
