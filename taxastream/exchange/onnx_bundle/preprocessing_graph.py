"""`Preprocessing`, the scale bar detection and the TTA views, expressed as ONNX operations.

A bundle runs without our code, so this repeats `media`. Tests compare the two pixel by pixel.
"""

import numpy as np

from taxastream.exchange.onnx_bundle.graph_builder import Tensor
from taxastream.exchange.onnx_bundle.image_ops import (
    convert_to_grey,
    crop_image,
    get_image_size,
    pad_image,
    resize_image,
)
from taxastream.media import scale_bar
from taxastream.media.preprocessing import (
    BORDER_TOLERANCE_LEVELS,
    OBJECT_CONTRAST_LEVELS,
    OBJECT_MARGIN_FACTOR,
    OBJECT_MARGIN_PX,
    SIZE_CUE_EXPONENT,
    Preprocessing,
)
from taxastream.media.tta import VIEW_COUNTS, ViewSet, list_window_bounds


def build_views(image: Tensor, preprocessing: Preprocessing, size_px: int, view_set: ViewSet) -> list[Tensor]:
    """Return the (3, size_px, size_px) views of the (3, height, width) `image`, as `TtaBatchBuilder` does."""
    reversed_indexes = np.arange(size_px)[::-1]
    plain_view = _create_model_input(image, preprocessing, size_px)
    if view_set == "whole":
        return [plain_view]
    has_windows = view_set in ("windows-12", "windows-24")
    if has_windows or preprocessing.is_upright:
        windows = _crop_windows(image, view_set) if has_windows else []
        views = [plain_view, *(_create_model_input(window, preprocessing, size_px) for window in windows)]
        return [variant for view in views for variant in (view, view.take(reversed_indexes, axis=2))]
    rotated_view = plain_view.take(reversed_indexes, axis=1).take(reversed_indexes, axis=2)
    views = [plain_view, rotated_view.transpose(0, 2, 1), rotated_view, plain_view.transpose(0, 2, 1)]
    return views[: VIEW_COUNTS[view_set]]


def _crop_windows(image: Tensor, view_set: ViewSet) -> list[Tensor]:
    def list_bounds(width: int, height: int) -> np.ndarray:
        return np.array(list_window_bounds((width, height), view_set))

    # For each orientation the bounds are linear in the width and height, so two sizes give their factors.
    width, height = get_image_size(image)
    landscape_factors = list_bounds(3, 1) - list_bounds(2, 1)
    landscape_bounds = width * landscape_factors + height * (list_bounds(2, 1) - 2 * landscape_factors)
    portrait_factors = list_bounds(1, 3) - list_bounds(1, 2)
    portrait_bounds = height * portrait_factors + width * (list_bounds(1, 2) - 2 * portrait_factors)
    bounds = (height > width).choose(portrait_bounds, landscape_bounds)
    return [
        crop_image(image, *(bounds.take(window_index).take(side_index) for side_index in range(4)))
        for window_index in range(len(landscape_factors))
    ]


def _create_model_input(image: Tensor, preprocessing: Preprocessing, size_px: int) -> Tensor:
    image = _remove_footer(image, preprocessing)
    if preprocessing.kind == "frame":
        return resize_image(image, size_px, size_px, reducing_gap=1.5).reshape(3, size_px, size_px)
    image = _trim_margins(image)
    width, height = get_image_size(image)
    longest_side = width.clip(minimum=height)
    size_cue = (longest_side / preprocessing.reference_px).clip(maximum=1).apply("Pow", SIZE_CUE_EXPONENT)
    scale = size_px / longest_side * size_cue
    new_width, new_height = ((side * scale).round().clip(minimum=1) for side in (width, height))
    resized_image = resize_image(image, new_width, new_height)
    border = _sort_border_pixels(resized_image)
    background = border.take(border.get_length(1) / 2, axis=1)
    return pad_image(resized_image, size_px, size_px, background.reshape(3, 1, 1))


def _sort_border_pixels(image: Tensor) -> Tensor:
    """Return (channels, border pixels), each channel in ascending order."""
    edges = [image.take(index, axis) for axis in (1, 2) for index in (0, image.get_length(axis) - 1)]
    return image.builder.concatenate(edges, axis=1).sort(axis=1)


def _compute_object_mask(image: Tensor) -> Tensor:
    width, height = get_image_size(image)
    grey_levels = convert_to_grey(image)
    border = _sort_border_pixels(grey_levels.reshape(1, height, width)).take(0)
    border_length = border.get_length(0)
    median = border.take(border_length / 2)
    background = border.clip(median - BORDER_TOLERANCE_LEVELS, median + BORDER_TOLERANCE_LEVELS)
    outlier_count = ((border_length + 0.5) / 20).floor()
    dark_threshold = background.take(outlier_count) - OBJECT_CONTRAST_LEVELS
    bright_threshold = background.take(border_length - 1 - outlier_count) + OBJECT_CONTRAST_LEVELS
    return (grey_levels < dark_threshold) + (grey_levels > bright_threshold)


def _trim_margins(image: Tensor) -> Tensor:
    width, height = get_image_size(image)
    columns = image.builder.add_range(width)
    rows = image.builder.add_range(height)
    is_object = _compute_object_mask(image)
    is_object_row = is_object.max(1)
    left_edges = is_object.choose(columns, width).min(1)
    right_edges = (is_object * (columns + 1)).max(1)
    centre_x = (left_edges.min(0) + right_edges.max(0)) / 2
    centre_y = (is_object_row.find_first() + (is_object_row * (rows + 1)).max(0)) / 2
    horizontal_distances = (centre_x - left_edges).clip(minimum=right_edges - centre_x)
    vertical_distances = rows + 0.5 - centre_y
    squared_distances = horizontal_distances * horizontal_distances + vertical_distances * vertical_distances
    object_radius = (squared_distances * is_object_row).max(0).apply("Sqrt")
    has_object = is_object_row.sum(0) >= 2
    radius = has_object.choose(object_radius * OBJECT_MARGIN_FACTOR + OBJECT_MARGIN_PX, width + height)
    return crop_image(
        image,
        (centre_x - radius).clip(minimum=0),
        (centre_y - radius).clip(minimum=0),
        (centre_x + radius).clip(maximum=width),
        (centre_y + radius).clip(maximum=height),
    )


def _remove_footer(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    if preprocessing.footer_px:
        footer_height = image.builder.add_constant(preprocessing.footer_px)
    elif preprocessing.footer_px is None and preprocessing.kind == "crop":
        footer_height = _detect_footer_height(image)
    else:
        return image
    width, height = get_image_size(image)
    return crop_image(image, 0, 0, width, height - footer_height * (footer_height < height))


def _detect_footer_height(image: Tensor) -> Tensor:
    """Return the height of the scale bar and its caption, or 0. Rows are counted from the bottom."""
    width, height = get_image_size(image)
    strip_height = scale_bar.MAX_FOOTER_PX
    rows = image.builder.add_range(strip_height)
    columns = image.builder.add_range(width)
    strip_image = image.take((height - 1 - rows).clip(minimum=0), axis=1)
    strip = convert_to_grey(strip_image)
    is_black = strip < scale_bar.BLACK_THRESHOLD
    is_white = strip > scale_bar.WHITE_THRESHOLD

    def take_row(mask: Tensor, row: Tensor) -> Tensor:
        return mask.take(row.clip(0, strip_height - 1))

    start_row = (is_black * (columns < scale_bar.MAX_BAR_INDENT_PX)).max(1).find_first()
    is_black_in_start_row = take_row(is_black, start_row)
    start_column = is_black_in_start_row.find_first()
    end_column = ((1 - is_black_in_start_row) * (columns >= start_column)).find_first()
    is_bar_column = (columns >= start_column) * (columns < end_column)
    bar_length = end_column - start_column
    end_row = (((is_black * is_bar_column).sum(1) < bar_length) * (rows >= start_row)).find_first()
    white_counts = (is_white * is_bar_column).sum(1)
    conditions = [
        height > strip_height,
        strip_image.take(0, axis=1).take(0, axis=1).min(0) >= scale_bar.MIN_CORNER_LEVEL,
        start_row > 0,
        end_row < strip_height,
        bar_length >= scale_bar.MIN_BAR_LENGTH_PX,
        end_row - start_row <= scale_bar.MAX_BAR_THICKNESS_PX,
        take_row(white_counts, start_row - 1) >= bar_length,
        take_row(white_counts, end_row) > bar_length * scale_bar.MIN_WHITE_FRACTION_ABOVE_BAR,
    ]

    is_white_row = is_white.min(1)
    caption_start_row = ((1 - is_white_row) * (rows >= end_row)).find_first()
    caption_end_row = (is_white_row * (rows >= caption_start_row)).find_first()
    gap_height = caption_start_row - end_row
    has_caption = (caption_start_row < strip_height) * (gap_height <= scale_bar.MAX_CAPTION_GAP_PX)
    footer_height = has_caption.choose(caption_end_row, end_row) + scale_bar.FOOTER_MARGIN_PX
    return footer_height.clip(maximum=strip_height) * image.builder.add_node("Min", *conditions)
