"""Turns a decoded image into a model's input. Training and serving share this one implementation.

A model's manifest stores its `Preprocessing`, so the pixels that given parameters produce must not change.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import ConfigDict, Field

from taxastream.core.toml_files import StrictModel
from taxastream.media.decoding import DecodedImage
from taxastream.media.scale_bar import remove_footer

# A crop a sixteenth as long as `reference_px` is drawn half as long: enlarged, yet visibly small.
SIZE_CUE_EXPONENT = 0.25
_REFERENCE_SIZE_QUANTILE = 0.85
_THUMBNAIL_PX = 256
BORDER_TOLERANCE_LEVELS = 12
_MIN_PLAIN_BORDER_FRACTION = 0.8
OBJECT_CONTRAST_LEVELS = 12
# The margin keeps the parts of an object that are fainter than `OBJECT_CONTRAST_LEVELS`.
OBJECT_MARGIN_FACTOR = 1.08
OBJECT_MARGIN_PX = 2
_MIN_SQUARE_FRAME_FRACTION = 0.9
_PROFILE_BAND_COUNT = 16
_MIN_PROFILE_COUNT = 50
_MAX_PROFILE_ASYMMETRY = 0.35


class Preprocessing(StrictModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    kind: Literal["crop", "frame"]
    """A crop is one object on a plain background. A frame is a whole scene."""
    is_upright: bool = Field(validation_alias="upright", serialization_alias="upright")
    """The images have a fixed up direction, so augmentation may mirror them but not rotate them."""
    reference_px: int
    """Crops this long or longer fill the input."""
    footer_px: int | None = None
    """The height to remove from the bottom. With None, a crop's scale bar is detected and removed."""

    def create_model_input(self, decoded: DecodedImage, size_px: int) -> np.ndarray:
        """Return (size_px, size_px, 3) uint8. A frame is stretched, and a crop keeps its aspect ratio."""
        decoded = self._remove_footer(decoded)
        if self.kind == "frame":
            resized = decoded.image.resize((size_px, size_px), Image.Resampling.BILINEAR, reducing_gap=1.5)
            return np.asarray(resized)
        decoded = _trim_margins(decoded)
        longest_side_px = max(decoded.full_size)
        size_cue = min(1.0, longest_side_px / self.reference_px) ** SIZE_CUE_EXPONENT
        scale = size_px / longest_side_px * size_cue
        width, height = (max(1, round(side_px * scale)) for side_px in decoded.full_size)
        pixels = np.asarray(decoded.image.resize((width, height), Image.Resampling.BILINEAR))
        return _pad_to_square(pixels, size_px)

    def measure_diameter_px(self, decoded: DecodedImage) -> float | None:
        """Return the full-size diameter of a circle with the object's area, or None if there is no object."""
        if self.kind == "frame":
            return None
        area_px = np.count_nonzero(_compute_object_mask(self._remove_footer(decoded).image))
        if not area_px:
            return None
        return 2 * (area_px / np.pi) ** 0.5 * decoded.full_size[0] / decoded.image.width

    def _remove_footer(self, decoded: DecodedImage) -> DecodedImage:
        if self.kind == "crop" or self.footer_px:
            return remove_footer(decoded, self.footer_px)
        return decoded


def infer_preprocessing(sample: Sequence[DecodedImage]) -> Preprocessing:
    """Choose the preprocessing that suits a random `sample` of the training images."""
    plain_border_fraction = np.mean([_has_plain_border(decoded.image) for decoded in sample])
    has_varied_sizes = len({decoded.full_size for decoded in sample}) > len(sample) / 4
    # Frames with dark info strips or taken at night have fairly plain borders too, but few sizes.
    is_crop = plain_border_fraction > (0.5 if has_varied_sizes else 0.9)
    object_sizes_px = [max(_trim_margins(decoded).full_size) for decoded in sample]
    return Preprocessing(
        kind="crop" if is_crop else "frame",
        is_upright=not is_crop and _has_fixed_up_direction(sample),
        reference_px=int(np.quantile(object_sizes_px, _REFERENCE_SIZE_QUANTILE)),
    )


def _trim_margins(decoded: DecodedImage) -> DecodedImage:
    """Crop to the square in which the object can rotate freely.

    Instruments leave wide empty margins, on which a model would spend most of its pixels.
    """
    is_object = _compute_object_mask(decoded.image)
    rows = np.flatnonzero(is_object.any(axis=1))
    if len(rows) < 2:
        return decoded
    height, width = is_object.shape
    left_edges = is_object[rows].argmax(axis=1)
    right_edges = width - is_object[rows, ::-1].argmax(axis=1)
    centre_x = (left_edges.min() + right_edges.max()) / 2
    centre_y = (rows[0] + rows[-1] + 1) / 2
    horizontal_distances = np.maximum(centre_x - left_edges, right_edges - centre_x)
    object_radius = np.hypot(horizontal_distances, rows + 0.5 - centre_y).max()
    radius = object_radius * OBJECT_MARGIN_FACTOR + OBJECT_MARGIN_PX
    left = max(centre_x - radius, 0)
    top = max(centre_y - radius, 0)
    return decoded.crop((left, top, min(centre_x + radius, width), min(centre_y + radius, height)))


def _pad_to_square(pixels: np.ndarray, size_px: int) -> np.ndarray:
    """Centre (height, width, 3) `pixels` on a square that has the median colour of their border."""
    height, width, _ = pixels.shape
    border = _extract_border_pixels(pixels)
    background = np.sort(border, axis=0)[len(border) // 2]
    canvas = np.tile(background, (size_px, size_px, 1))
    top = (size_px - height) // 2
    left = (size_px - width) // 2
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def _compute_object_mask(image: Image.Image) -> np.ndarray:
    """Return (height, width) bool, true where `image` contrasts with its border."""
    grey_levels = np.asarray(image.convert("L"))
    border = np.sort(_extract_border_pixels(grey_levels)).astype(int)
    median = border[len(border) // 2]
    # Without clipping, an object that crosses the border would count as background.
    background = border.clip(median - BORDER_TOLERANCE_LEVELS, median + BORDER_TOLERANCE_LEVELS)
    outlier_count = len(border) // 20
    dark_threshold = int(background[outlier_count]) - OBJECT_CONTRAST_LEVELS
    bright_threshold = int(background[-1 - outlier_count]) + OBJECT_CONTRAST_LEVELS
    return (grey_levels < dark_threshold) | (grey_levels > bright_threshold)


def _extract_border_pixels(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _has_plain_border(image: Image.Image) -> bool:
    border = _extract_border_pixels(np.asarray(image.convert("L"))).astype(int)
    is_near_median = np.abs(border - np.median(border)) <= BORDER_TOLERANCE_LEVELS
    return bool(np.mean(is_near_median) > _MIN_PLAIN_BORDER_FRACTION)


def _has_fixed_up_direction(frames: Sequence[DecodedImage]) -> bool:
    """Return whether a rotated frame would show something that the camera never sees.

    Only square frames can be rotated. Among those, a sky or an info strip makes the mean frame differ from
    its vertical flip, while a reef that is seen from above does not.
    """
    square_fraction = np.mean([frame.full_size[0] == frame.full_size[1] for frame in frames])
    if square_fraction < _MIN_SQUARE_FRAME_FRACTION or len(frames) < _MIN_PROFILE_COUNT:
        return True
    profiles = np.stack([_compute_vertical_brightness_profile(frame.image) for frame in frames])
    flip_differences = profiles - profiles[:, ::-1]
    asymmetry = np.abs(flip_differences.mean(axis=0)) / (flip_differences.std(axis=0) + 1)
    return bool(asymmetry.max() > _MAX_PROFILE_ASYMMETRY)


def _compute_vertical_brightness_profile(image: Image.Image) -> np.ndarray:
    """Return (bands,) float, the mean grey level of each horizontal band from top to bottom."""
    column = image.convert("L").resize((1, _PROFILE_BAND_COUNT), Image.Resampling.BOX)
    return np.asarray(column)[:, 0].astype(float)


def create_thumbnail(decoded_image: DecodedImage, footer_px: int | None) -> DecodedImage:
    """Return a reduced, footerless image for `infer_preprocessing`. May resize `decoded_image` in place."""
    thumbnail = remove_footer(decoded_image, footer_px)
    thumbnail.image.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
    return thumbnail
