"""The interface between an ensemble and whatever runs its members.

This module must load on a host that has only Python 3.12, torch and timm.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from taxastream.errors import UserError


class OnnxMemberError(UserError):
    """An ONNX graph cannot be run, or does not behave as its description says. The message names no file."""


class MemberOutputs(NamedTuple):
    """One member's outputs for a batch of images."""

    logits: np.ndarray
    """(images, classes)"""
    embeddings: np.ndarray
    """(images, features), with no features if the member has no embeddings."""

    @classmethod
    def concatenate(cls, batches: Sequence["MemberOutputs"]) -> "MemberOutputs":
        return cls(
            logits=np.concatenate([batch.logits for batch in batches]),
            embeddings=np.concatenate([batch.embeddings for batch in batches]),
        )

    def select_images(self, rows: np.ndarray | slice) -> "MemberOutputs":
        return MemberOutputs(self.logits[rows], self.embeddings[rows])


class Backend(Protocol):
    """Runs one member. Several threads may call it at once."""

    precision: str
    """One of "fp32", "bf16" and "int8"."""

    def run_inference(self, pixels: np.ndarray) -> MemberOutputs:
        """Run on (images, height, width, 3) levels. An image's outputs must not depend on the others."""


def split_into_padded_chunks(pixels: np.ndarray, chunk_size: int) -> list[np.ndarray]:
    """Split into chunks of exactly `chunk_size` images, so that the same kernels compute every image."""
    chunks = [pixels[start : start + chunk_size] for start in range(0, len(pixels), chunk_size)]
    chunks[-1] = np.resize(chunks[-1], (chunk_size, *pixels.shape[1:]))
    return chunks
