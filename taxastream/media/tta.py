"""Builds the test-time augmentation (TTA) views of a batch, over which a member's outputs are averaged."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from taxastream.media.decoding import DecodedImage, PixelBounds
from taxastream.media.input_transform import InputTransform
from taxastream.media.preprocessing import Preprocessing

ViewSet = Literal["whole", "two-turns", "four-turns", "windows-12", "windows-24"]
"""These names are stored in manifests and recipes."""
VIEW_COUNTS: dict[ViewSet, int] = {
    "whole": 1,
    "two-turns": 2,
    "four-turns": 4,
    "windows-12": 12,
    "windows-24": 24,
}

type MemberPreprocessing = Preprocessing | InputTransform
type _Anchor = tuple[float, float]
"""A window's horizontal and vertical position, in fractions of the space that it leaves free."""

_WINDOW_SIDE_FRACTION = 0.875
_CORNERS: list[_Anchor] = [(0, 0), (1, 0), (0, 1), (1, 1)]
_CENTRE_AND_CORNERS: list[_Anchor] = [(0.5, 0.5), *_CORNERS]


class TtaBatchBuilder:
    """Builds the model inputs for one batch, and resizes once for all members that share an input.

    Each method takes the `preprocessing` of a member that does not use the batch's default one.
    """

    def __init__(self, images: Sequence[DecodedImage], preprocessing: Preprocessing) -> None:
        self._images = images
        self._preprocessing = preprocessing
        self._plain_views: dict[tuple[int, MemberPreprocessing], np.ndarray] = {}

    def select_images(self, indexes: np.ndarray) -> TtaBatchBuilder:
        """Return a builder for the images at `indexes`, which inherits their cached plain views."""
        subset = TtaBatchBuilder([self._images[index] for index in indexes], self._preprocessing)
        subset._plain_views = {key: view[indexes] for key, view in self._plain_views.items()}
        return subset

    def build_plain_view(self, size_px: int, preprocessing: MemberPreprocessing | None = None) -> np.ndarray:
        """Return the images with no augmentation, as (images, height, width, 3). It is cached."""
        preprocessing = preprocessing or self._preprocessing
        key = (size_px, preprocessing)
        if key not in self._plain_views:
            self._plain_views[key] = np.stack(
                [preprocessing.create_model_input(image, size_px) for image in self._images]
            )
        return self._plain_views[key]

    def build_views(
        self, size_px: int, view_set: ViewSet, preprocessing: MemberPreprocessing | None = None
    ) -> list[np.ndarray]:
        """Return one (images, height, width, 3) array per view, with the plain view first."""
        preprocessing = preprocessing or self._preprocessing
        plain_view = self.build_plain_view(size_px, preprocessing)
        if view_set == "whole" or isinstance(preprocessing, InputTransform):
            return [plain_view]
        if view_set in ("windows-12", "windows-24"):
            return _add_mirror_images(
                [plain_view, *self._build_window_views(size_px, view_set, preprocessing)]
            )
        if preprocessing.is_upright:
            return _add_mirror_images([plain_view])
        transposed_view = plain_view.transpose(0, 2, 1, 3)
        views = [plain_view, transposed_view[:, ::-1, ::-1], plain_view[:, ::-1, ::-1], transposed_view]
        return views[: VIEW_COUNTS[view_set]]

    def _build_window_views(
        self, size_px: int, view_set: ViewSet, preprocessing: Preprocessing
    ) -> list[np.ndarray]:
        windows_by_image = [list_window_bounds(image.image.size, view_set) for image in self._images]
        views = []
        for view_windows in zip(*windows_by_image, strict=True):
            crops = (image.crop(bounds) for image, bounds in zip(self._images, view_windows, strict=True))
            views.append(np.stack([preprocessing.create_model_input(crop, size_px) for crop in crops]))
        return views


def _add_mirror_images(views: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Follow each of `views` with its horizontal flip."""
    return [variant for view in views for variant in (view, view[:, :, ::-1])]


def list_window_bounds(image_size: tuple[int, int], view_set: ViewSet) -> list[PixelBounds]:
    """List windows at the centre and the corners of an image.

    `windows-24` adds six squares, at the top of a portrait image or at the sides of a landscape one.
    """
    width, height = image_size
    window_size = (width * _WINDOW_SIDE_FRACTION, height * _WINDOW_SIDE_FRACTION)
    windows = _position_windows(window_size, image_size, _CENTRE_AND_CORNERS)
    if view_set != "windows-24":
        return windows
    side = min(image_size)
    large_square = (side, side)
    small_square = (side * _WINDOW_SIDE_FRACTION, side * _WINDOW_SIDE_FRACTION)
    if height > width:
        windows += _position_windows(large_square, image_size, [(0, 0)])
        windows += _position_windows(small_square, large_square, _CENTRE_AND_CORNERS)
    else:
        windows += _position_windows(large_square, image_size, [(0, 0), (1, 0)])
        windows += _position_windows(small_square, image_size, _CORNERS)
    return windows


def _position_windows(
    window_size: tuple[float, float], region_size: tuple[float, float], anchors: Sequence[_Anchor]
) -> list[PixelBounds]:
    """Return the bounds of a window at each of `anchors`, in a region that starts at the top left."""
    window_width, window_height = window_size
    region_width, region_height = region_size
    windows = []
    for anchor_x, anchor_y in anchors:
        left = (region_width - window_width) * anchor_x
        top = (region_height - window_height) * anchor_y
        windows.append((left, top, left + window_width, top + window_height))
    return windows
