"""Recovers the original image inside a graph, from the fixed-size input that SPARROW makes of it.

Our preprocessing depends on an image's size in pixels, which SPARROW does not pass on. So the bundle asks for
a large letterbox with nearest-neighbour interpolation, and with padding that no pixel can equal. That only
repeats rows and columns, and the positions at which they change reveal the original size. A larger image than
the canvas stays subsampled, and counts as having the size of the canvas.
"""

import numpy as np

from taxastream.exchange.onnx_bundle.graph_builder import Tensor
from taxastream.media.input_transform import InputTransform

CANVAS_PX = 1024
PAD_LEVEL = -1.0
CANVAS_TRANSFORM = InputTransform(
    width_px=CANVAS_PX,
    height_px=CANVAS_PX,
    method="letterbox",
    interpolation="nearest",
    runtime="sparrow",
    pad_color=(PAD_LEVEL, PAD_LEVEL, PAD_LEVEL),
)
# Below 1 / CANVAS_PX, so it matters only where an index is a whole number, which float32 may round off.
_INDEX_TOLERANCE = 4e-4
# A weighted sum of 3 * CANVAS_PX levels then stays below 2**24, so it is exact in float32 in any order.
_MAX_CHECKSUM_WEIGHT = 16


def recover_source_image(canvas: Tensor) -> Tensor:
    """Map (3, CANVAS_PX, CANVAS_PX), as `CANVAS_TRANSFORM` makes it, to (3, height, width)."""
    weights = np.random.default_rng(0).integers(1, _MAX_CHECKSUM_WEIGHT + 1, (3, 1, CANVAS_PX))
    left, column_checksums = _remove_padding(canvas.builder.add_constant(weights) @ canvas, weights)
    top, row_checksums = _remove_padding(canvas @ weights.transpose(0, 2, 1), weights)
    width = column_checksums.get_length(0)
    height = row_checksums.get_length(0)

    # One candidate for each length that the longer side may have had. The largest fits every image.
    candidate_fractions = np.arange(1, CANVAS_PX + 1) / CANVAS_PX
    candidate_widths = (width * candidate_fractions).round().clip(minimum=1)
    candidate_heights = (height * candidate_fractions).round().clip(minimum=1)
    column_conflict_counts = _count_conflicts(column_checksums, candidate_widths)
    row_conflict_counts = _count_conflicts(row_checksums, candidate_heights)
    candidate_index = (column_conflict_counts + row_conflict_counts < 1).find_first()

    rows = top + _locate_source_pixels(candidate_heights.take(candidate_index), height)
    columns = left + _locate_source_pixels(candidate_widths.take(candidate_index), width)
    return canvas.take(rows, axis=1).take(columns, axis=2)


def _remove_padding(weighted_sums: Tensor, weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the index of the first line that is not all padding, and a checksum of each such line."""
    checksums = weighted_sums.reshape(3, CANVAS_PX).sum(0)
    is_content = checksums > PAD_LEVEL * weights.sum()
    return is_content.find_first(), checksums.take(is_content.find_all())


def _count_conflicts(checksums: Tensor, candidate_lengths: Tensor) -> Tensor:
    """Return (candidates,): how many differing neighbours in `checksums` each would make one source pixel."""
    length = checksums.get_length(0)
    all_indexes = checksums.builder.add_range(length)
    # The first line always counts as changed, and conflicts with no candidate.
    previous_checksums = checksums.take((all_indexes - 1).clip(minimum=0)) + (all_indexes < 1)
    indexes = (checksums - previous_checksums).find_all()
    scales = (candidate_lengths / length).reshape(-1, 1)
    # Along the longer side the scales are exact, since CANVAS_PX is a power of two.
    tolerance = (length < CANVAS_PX) * _INDEX_TOLERANCE
    is_same_pixel = (scales * indexes + tolerance).floor() <= scales * (indexes - 1) - tolerance
    return is_same_pixel.sum(1)


def _locate_source_pixels(source_length: Tensor, length: Tensor) -> Tensor:
    """Return (source_length,): the index of the central copy of each source pixel."""
    centres = (source_length.builder.add_range(source_length) + 0.5) * (length / source_length)
    return (centres + (0.5 - _INDEX_TOLERANCE)).floor().clip(maximum=length - 1)
