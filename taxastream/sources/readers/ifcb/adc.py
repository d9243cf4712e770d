"""A bin's `.adc` file, which has a line per target, and the images that it locates in the `.roi` file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from taxastream.core.text_files import read_limited_bytes
from taxastream.errors import UserError
from taxastream.media.decoding import MAX_PIXELS

TRIGGER_COLUMN = 0
_OLD_STYLE_COLUMN_COUNT = 15
_NEW_STYLE_MIN_COLUMN_COUNT = 18
# Trigger, x, y, width, height and byte offset.
_OLD_STYLE_TARGET_COLUMNS = [TRIGGER_COLUMN, *range(9, 14)]
_NEW_STYLE_TARGET_COLUMNS = [TRIGGER_COLUMN, *range(13, 18)]
# A stitched image spans up to three times this, and must not exceed `MAX_PIXELS`.
_MAX_COORDINATE_PX = MAX_PIXELS**0.5 / 3
_STITCH_OVERLAP_PX = 2


class Target(NamedTuple):
    """A rectangle of a camera frame, whose pixels are stored in the `.roi` file."""

    number: int
    """Its line in the `.adc` file, from 1."""
    trigger: int
    x: int
    y: int
    width: int
    height: int
    offset_bytes: int

    @property
    def size_bytes(self) -> int:
        return self.width * self.height


@dataclass(frozen=True, kw_only=True)
class AdcTable:
    values: np.ndarray
    """(lines, columns), with NaN for each cell that is not a finite number."""
    is_old_style: bool
    is_truncated: bool
    """The last line is cut short, and is not in `values`."""

    @property
    def target_values(self) -> np.ndarray:
        """(lines, 6): the fields of `Target` after `number`."""
        return self.values[:, _OLD_STYLE_TARGET_COLUMNS if self.is_old_style else _NEW_STYLE_TARGET_COLUMNS]

    def list_targets(self) -> list[Target]:
        """Return the targets that have an image."""
        rows = self.target_values.astype(int).tolist()
        targets = (Target(number, *row) for number, row in enumerate(rows, start=1))
        return [
            target
            for target in targets
            if target.width > 0 and target.height > 0 and target.offset_bytes >= 0
        ]


def read_adc_table(adc_file: Path | None, *, is_old_style: bool) -> AdcTable:
    """Parse `adc_file`, or return an empty table if it is None. Raise UserError if a target is invalid."""
    content = read_limited_bytes(adc_file) if adc_file else b""
    rows = [line.rstrip(b", ").split(b",") for line in content.rstrip(b"\0\x1a\r\n ").splitlines()]
    column_count = _OLD_STYLE_COLUMN_COUNT if is_old_style else _NEW_STYLE_MIN_COLUMN_COUNT
    is_truncated = False
    if rows:
        column_count = max(column_count, len(rows[0]))
        is_truncated = len(rows[-1]) < column_count
    complete_rows = rows[:-1] if is_truncated else rows
    try:
        values = _parse_numeric_rows([row[:column_count] for row in complete_rows]).reshape(-1, column_count)
        table = AdcTable(values=values, is_old_style=is_old_style, is_truncated=is_truncated)
        target_values = table.target_values
        if not np.isfinite(target_values).all() or (np.abs(target_values[:, 1:5]) > _MAX_COORDINATE_PX).any():
            raise ValueError("a target's position or size is impossible")
    except ValueError as error:
        raise UserError(
            f"{adc_file} is damaged: its lines are not valid IFCB trigger data. Copy it again."
        ) from error
    return table


def _parse_numeric_rows(rows: list[list[bytes]]) -> np.ndarray:
    """Convert invalid cells to NaN, so that a corrupt clock value does not cost the bin its images."""
    try:
        values = np.array(rows, float)
    except ValueError:
        values = np.array([[_parse_float_or_nan(cell) for cell in row] for row in rows], float)
    return np.where(np.isfinite(values), values, math.nan)


def _parse_float_or_nan(cell: bytes) -> float:
    try:
        return float(cell)
    except ValueError:
        return math.nan


def group_overlapping_targets(targets: list[Target]) -> Iterator[list[Target]]:
    """Yield each object's one or two targets. Old instruments split an organism into two that overlap."""
    index = 0
    while index < len(targets):
        group = targets[index : index + 2]
        if len(group) == 2 and not _is_split_object(*group):
            group = group[:1]
        yield group
        index += len(group)


def _is_split_object(first: Target, second: Target) -> bool:
    overlap_px = min(
        first.x + first.width - second.x,
        second.x + second.width - first.x,
        first.y + first.height - second.y,
        second.y + second.height - first.y,
    )
    return first.trigger == second.trigger and overlap_px > _STITCH_OVERLAP_PX


def read_object_pixels(roi_stream: BinaryIO, targets: list[Target]) -> np.ndarray:
    """Return the (height, width) uint8 image of one object, stitched if it has several `targets`."""
    images = []
    for target in targets:
        roi_stream.seek(target.offset_bytes)
        pixels = np.frombuffer(roi_stream.read(target.size_bytes), np.uint8)
        images.append(pixels.reshape(target.height, target.width))
    return _stitch_images(targets, images) if len(targets) > 1 else images[0]


def _stitch_images(targets: list[Target], images: list[np.ndarray]) -> np.ndarray:
    """Paste `images` at their targets' positions, and fill the gaps with the mean grey of their border."""
    left = min(target.x for target in targets)
    top = min(target.y for target in targets)
    right = max(target.x + target.width for target in targets)
    bottom = max(target.y + target.height for target in targets)
    canvas = np.zeros((bottom - top, right - left), np.uint8)
    is_gap = np.ones(canvas.shape, bool)
    for target, image in zip(targets, images, strict=True):
        rows = slice(target.y - top, target.y - top + target.height)
        columns = slice(target.x - left, target.x - left + target.width)
        canvas[rows, columns] = image
        is_gap[rows, columns] = False
    padded_gaps = np.pad(is_gap, 1)
    has_gap_neighbour = (
        padded_gaps[:-2, 1:-1] | padded_gaps[2:, 1:-1] | padded_gaps[1:-1, :-2] | padded_gaps[1:-1, 2:]
    )
    is_border = ~is_gap & has_gap_neighbour
    if is_border.any():
        canvas[is_gap] = round(canvas[is_border].mean())
    return canvas
