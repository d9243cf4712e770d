"""Other runtimes' ways to resize, which Pillow lacks. Each maps (height, width, 3) uint8 to the same."""

import math
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Size = tuple[int, int]
"""Width and height, in pixels."""

FILTER_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
# A strip of this many source pixels stays in the processor's cache as float32.
_STRIP_PIXELS = 200_000


def resize_by_preceding_pixel(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize (height, width, 3) as torch's "nearest" does, which aligns pixel corners and not centres."""
    for axis, new_length in ((1, size[0]), (0, size[1])):
        positions = np.arange(new_length, dtype=np.float32) * np.float32(pixels.shape[axis] / new_length)
        pixels = pixels.take(positions.astype(int), axis, mode="clip")
    return pixels


def resize_without_antialiasing(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize (height, width, 3) by blending the four pixels nearest to each new centre."""
    for axis, new_length in ((1, size[0]), (0, size[1])):
        length = pixels.shape[axis]
        centres = (np.arange(new_length, dtype=np.float32) + 0.5) * np.float32(length / new_length) - 0.5
        indexes = np.floor(centres).astype(int)
        weights = (centres - np.floor(centres)).reshape((-1, 1) if axis else (-1, 1, 1))
        preceding = pixels.take(indexes, axis, mode="clip")
        following = pixels.take(indexes + 1, axis, mode="clip")
        pixels = preceding * (1 - weights) + following * weights
    return _round_levels(pixels)


def resize_with_final_rounding(pixels: np.ndarray, size: Size, filter_name: str) -> np.ndarray:
    """Resize with one of `FILTER_RADII`, as SPARROW does. Pillow also rounds and clips between its passes.

    Pillow's mode F gives the same levels, but takes two to three times as long on a large frame.
    """
    source_height, source_width, _ = pixels.shape
    width, height = size
    column_matrix = _build_sparse_matrix(*_compute_filter_taps(source_width, width, filter_name))
    row_indexes, row_weights = _compute_filter_taps(source_height, height, filter_name)
    source_rows = pixels.reshape(source_height, -1)
    strip_height = math.ceil(_STRIP_PIXELS / (source_width * max(source_height / height, 1)))
    resized = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, strip_height):
        strip = slice(top, top + strip_height)
        first_row = row_indexes[strip].min()
        row_matrix = _build_sparse_matrix(row_indexes[strip] - first_row, row_weights[strip])
        rows = row_matrix @ source_rows[first_row : first_row + row_matrix.shape[1]].astype(np.float32)
        columns = column_matrix @ rows.T.reshape(source_width, -1)
        resized[strip] = _round_levels(columns).reshape(width, 3, -1).transpose(2, 0, 1)
    return resized


def _compute_filter_taps(source_length: int, length: int, filter_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return (length, taps) source indexes, and their weights, which sum to 1 in each row."""
    radius = FILTER_RADII[filter_name]
    scale = source_length / length
    filter_scale = max(scale, 1)
    centres = (np.arange(length)[:, None] + 0.5) * scale
    first_indexes = np.floor(centres - radius * filter_scale + 0.5).astype(int)
    indexes = first_indexes + np.arange(math.ceil(2 * radius * filter_scale))
    distances = np.abs(indexes + 0.5 - centres) / filter_scale
    if filter_name == "bilinear":
        weights = 1 - distances
    elif filter_name == "bicubic":
        # The Catmull-Rom spline.
        inner_weights = np.polyval([1.5, -2.5, 0, 1], distances)
        weights = np.where(distances < 1, inner_weights, np.polyval([-0.5, 2.5, -4, 2], distances))
    else:
        weights = np.sinc(distances) * np.sinc(distances / radius)
    weights *= (distances < radius) & (indexes >= 0) & (indexes < source_length)
    weights /= weights.sum(axis=1, keepdims=True)
    return indexes.clip(0, source_length - 1), weights.astype(np.float32)


def _build_sparse_matrix(indexes: np.ndarray, weights: np.ndarray) -> csr_array:
    """Return the matrix with `weights` in the columns `indexes`, and no column after the last of those."""
    from scipy.sparse import csr_array

    row_starts = np.arange(0, indexes.size + 1, indexes.shape[1])
    return csr_array((weights.ravel(), indexes.ravel(), row_starts), shape=(len(indexes), indexes.max() + 1))


def _round_levels(levels: np.ndarray) -> np.ndarray:
    return np.floor(levels.clip(0, 255) + 0.5).astype(np.uint8)
