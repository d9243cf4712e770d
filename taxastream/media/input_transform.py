"""Reproduces the resizing and cropping of the runtime that an imported classifier came from.

A model's manifest stores its `InputTransform`, so the pixels that given parameters produce must not change.
"""

import math
from collections.abc import Callable
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field, model_validator

from taxastream.core.toml_files import StrictModel
from taxastream.media import resampling
from taxastream.media.decoding import MAX_PIXELS, DecodedImage
from taxastream.media.resampling import Size

MAX_INPUT_SIDE_PX = 4096

type _SidePx = Annotated[int, Field(ge=1, le=MAX_INPUT_SIDE_PX)]
type _Window = tuple[int, int, int, int]
"""Left, top, right and bottom, in the pixels of a resized image."""

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming", "cv2_bilinear"]
"""Pillow's filters, which antialias, and OpenCV's INTER_LINEAR, which does not."""

# Only a sliver of an image, such as 2 x 5,000 pixels, grows past this when its shorter side is resized.
_MAX_RESIZED_PIXELS = MAX_PIXELS // 2


class InputTransform(StrictModel):
    width_px: _SidePx
    height_px: _SidePx
    method: Literal["resize", "resize_crop", "letterbox"] = "resize"
    interpolation: Interpolation = "bilinear"
    runtime: Literal["torchvision", "transformers", "sparrow"] = "torchvision"
    """Whose rounding of sizes, offsets and levels to follow. timm uses torchvision."""
    shorter_side_px: _SidePx | None = None
    """For `resize_crop`: the length of the shorter side before the centre crop."""
    resize_px: tuple[_SidePx, _SidePx] | None = None
    """For `resize_crop`, instead of `shorter_side_px`: the width and height before the centre crop."""
    should_crop_square: bool = False
    """Whether the central square is cut out before anything else."""
    pad_color: tuple[float, float, float] = (0, 0, 0)
    """For `letterbox`: RGB levels. They may be fractional, since some runtimes pad after normalizing."""

    @model_validator(mode="after")
    def _check_resize_fields(self) -> Self:
        given_count = (self.shorter_side_px is not None) + (self.resize_px is not None)
        if given_count != (self.method == "resize_crop"):
            raise ValueError("resize_crop, and no other method, needs either shorter_side_px or resize_px")
        if self.method == "resize_crop":
            width, height = self._compute_size_before_crop((1, 1))
            if width < self.width_px or height < self.height_px:
                raise ValueError(
                    f"the resized image, {width} x {height}, is smaller than the centre crop, "
                    f"{self.width_px} x {self.height_px}"
                )
        return self

    @property
    def has_uint8_output(self) -> bool:
        """False if no uint8 holds a level of the padding, so that the output is float32."""
        return self.method != "letterbox" or all(level in range(256) for level in self.pad_color)

    def create_model_input(self, decoded: DecodedImage, size_px: int = 0) -> np.ndarray:
        """Return (height_px, width_px, 3) RGB levels. Unlike `Preprocessing`, it ignores `size_px`."""
        image = decoded.image
        if self.should_crop_square:
            side_px = min(image.size)
            image = image.crop(_locate_central_window(image.size, (side_px, side_px), math.floor))
        input_size = (self.width_px, self.height_px)
        if self.method == "letterbox":
            return self._letterbox_image(image)
        if self.method == "resize":
            return self._resize_image(image, input_size)
        resized_size = self._compute_size_before_crop(image.size)
        round_offset = math.floor if self.runtime == "transformers" else round
        left, top, right, bottom = _locate_central_window(resized_size, input_size, round_offset)
        if math.prod(resized_size) > _MAX_RESIZED_PIXELS:
            scale = image.width / resized_size[0]
            source_bounds = (left * scale, top * scale, right * scale, bottom * scale)
            return self._resize_image(DecodedImage(image, image.size).crop(source_bounds).image, input_size)
        return self._resize_image(image, resized_size)[top:bottom, left:right]

    def _compute_size_before_crop(self, image_size: Size) -> Size:
        if self.resize_px:
            return self.resize_px
        shorter_side_px = self.shorter_side_px or 1
        width, height = (int(shorter_side_px * side_px / min(image_size)) for side_px in image_size)
        return width, height

    def _letterbox_image(self, image: Image.Image) -> np.ndarray:
        scale = min(np.float32(self.width_px) / image.width, np.float32(self.height_px) / image.height)
        # SPARROW multiplies in float32, and rounds halves up.
        width, height = (max(1, math.floor(float(side_px * scale) + 0.5)) for side_px in image.size)
        left = (self.width_px - width) // 2
        top = (self.height_px - height) // 2
        dtype = np.uint8 if self.has_uint8_output else np.float32
        canvas = np.full((self.height_px, self.width_px, 3), self.pad_color, dtype)
        canvas[top : top + height, left : left + width] = self._resize_image(image, (width, height))
        return canvas

    def _resize_image(self, image: Image.Image, size: Size) -> np.ndarray:
        """Return (height, width, 3) uint8."""
        if self.interpolation == "cv2_bilinear":
            return resampling.resize_without_antialiasing(np.asarray(image), size)
        if self.runtime == "sparrow" and self.interpolation == "nearest":
            return resampling.resize_by_preceding_pixel(np.asarray(image), size)
        if self.runtime == "sparrow" and self.interpolation in resampling.FILTER_RADII:
            return resampling.resize_with_final_rounding(np.asarray(image), size, self.interpolation)
        return np.asarray(image.resize(size, Image.Resampling[self.interpolation.upper()]))


def _locate_central_window(
    image_size: Size, window_size: Size, round_offset: Callable[[float], int]
) -> _Window:
    left = round_offset((image_size[0] - window_size[0]) / 2)
    top = round_offset((image_size[1] - window_size[1]) / 2)
    return left, top, left + window_size[0], top + window_size[1]
