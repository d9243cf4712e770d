"""Crops, resizes and pads inside a graph, as Pillow does. An image is (3, height, width) levels."""

import math

import numpy as np

from taxastream.exchange.onnx_bundle.graph_builder import Operand, Tensor
from taxastream.inference.backends.onnx_backend import GREY_WEIGHTS
from taxastream.media.input_transform import InputTransform, Interpolation

type Scalar = Tensor | float

# Above the float32 error of a quotient of two sizes, and below the distance between two such quotients.
_ROUNDING_TOLERANCE = 2e-4
_LANCZOS_LOBE_COUNT = 3


def get_image_size(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the width and height."""
    return image.get_length(2), image.get_length(1)


def crop_image(image: Tensor, left: Scalar, top: Scalar, right: Scalar, bottom: Scalar) -> Tensor:
    """Return the region with these bounds, rounded as in `DecodedImage.crop`."""
    builder = image.builder
    starts = [builder.add_constant(bound).floor() for bound in (top, left)]
    ends = [
        builder.add_constant(bound).round().clip(minimum=start + 1)
        for bound, start in zip((bottom, right), starts, strict=True)
    ]
    axes = builder.add_integers([1, 2])
    return image.apply("Slice", builder.add_integers(starts), builder.add_integers(ends), axes)


def convert_to_grey(image: Tensor) -> Tensor:
    """Return (height, width) levels."""
    return ((image * GREY_WEIGHTS.reshape(3, 1, 1)).sum(0) + 0.5).floor()


def resize_image(
    image: Tensor,
    width: Scalar,
    height: Scalar,
    interpolation: Interpolation = "bilinear",
    reducing_gap: float | None = None,
) -> Tensor:
    """Resize by two matrix products, since runtimes do not agree on the antialiasing of ONNX's Resize."""
    source_width, source_height = get_image_size(image)
    horizontal_scale = source_width / width
    vertical_scale = source_height / height
    if reducing_gap:
        block_width, block_height = (
            (scale / reducing_gap + _ROUNDING_TOLERANCE).floor().clip(minimum=1)
            for scale in (horizontal_scale, vertical_scale)
        )
        image = _average_blocks(image, block_width, block_height)
        horizontal_scale = horizontal_scale / block_width
        vertical_scale = vertical_scale / block_height
    column_weights = _build_resampling_matrix(image.get_length(2), width, horizontal_scale, interpolation)
    row_weights = _build_resampling_matrix(image.get_length(1), height, vertical_scale, interpolation)
    narrowed_image = _round_levels(image @ column_weights.transpose(1, 0))
    return _round_levels(row_weights @ narrowed_image)


def pad_image(image: Tensor, width: int, height: int, color: Operand) -> Tensor:
    """Centre `image` on a canvas of the (3, 1, 1) `color`."""
    image_width, image_height = get_image_size(image)
    left = ((width - image_width) / 2).floor()
    top = ((height - image_height) / 2).floor()
    pads: list[Scalar] = [0, top, left, 0, height - image_height - top, width - image_width - left]
    padded_image = (image - color).apply("Pad", image.builder.add_integers(pads))
    return padded_image.reshape(3, height, width) + color


def apply_input_transform(image: Tensor, transform: InputTransform) -> Tensor:
    """Return (3, height_px, width_px), as `InputTransform.create_model_input` does."""
    width, height = get_image_size(image)
    if transform.should_crop_square:
        side = width.clip(maximum=height)
        image = _crop_centre(image, side, side, should_round=transform.runtime == "torchvision")
        width, height = side, side
    if transform.method == "letterbox":
        scale = (transform.width_px / width).clip(maximum=transform.height_px / height)
        new_width, new_height = ((side * scale + 0.5).floor().clip(minimum=1) for side in (width, height))
        return pad_image(
            resize_image(image, new_width, new_height, transform.interpolation),
            transform.width_px,
            transform.height_px,
            np.reshape(transform.pad_color, (3, 1, 1)),
        )
    resized_size: tuple[Scalar, ...] = transform.resize_px or (transform.width_px, transform.height_px)
    if transform.shorter_side_px:
        shorter_side = width.clip(maximum=height)
        resized_size = tuple(
            (side * transform.shorter_side_px / shorter_side + _ROUNDING_TOLERANCE).floor()
            for side in (width, height)
        )
    resized_image = resize_image(image, resized_size[0], resized_size[1], transform.interpolation)
    cropped_image = _crop_centre(
        resized_image,
        transform.width_px,
        transform.height_px,
        should_round=transform.runtime != "transformers",
    )
    return cropped_image.reshape(3, transform.height_px, transform.width_px)


def _crop_centre(image: Tensor, width: Scalar, height: Scalar, *, should_round: bool) -> Tensor:
    image_width, image_height = get_image_size(image)
    offsets = ((image_width - width) / 2, (image_height - height) / 2)
    left, top = (offset.round() if should_round else offset.floor() for offset in offsets)
    return crop_image(image, left, top, left + width, top + height)


def _average_blocks(image: Tensor, block_width: Tensor, block_height: Tensor) -> Tensor:
    """Reduce `image` as Pillow's `reduce` does. Its rounding shifts the levels enough to change labels."""
    column_membership = _build_block_membership(image.get_length(2), block_width)
    row_membership = _build_block_membership(image.get_length(1), block_height)
    sums = row_membership @ (image @ column_membership.transpose(1, 0))
    pixel_counts = row_membership.sum(1).reshape(-1, 1) * column_membership.sum(1)
    return _round_levels(sums / pixel_counts + _ROUNDING_TOLERANCE)


def _build_block_membership(length: Tensor, block_length: Tensor) -> Tensor:
    """Return a (blocks, length) mask. The last block may be shorter."""
    block_indexes = ((length.builder.add_range(length) + 0.5) / block_length).floor()
    all_block_indexes = length.builder.add_range(block_indexes.max(0) + 1).reshape(-1, 1)
    return (block_indexes - all_block_indexes).apply("Abs") < 1


def _build_resampling_matrix(
    source_length: Tensor, length: Scalar, scale: Tensor, interpolation: Interpolation
) -> Tensor:
    """Return (length, source_length) weights, with rows that sum to 1. `scale` is in source pixels."""
    builder = source_length.builder
    centres = (builder.add_range(length).reshape(-1, 1) + 0.5) * scale
    offsets = builder.add_range(source_length) + 0.5 - centres
    if interpolation not in ("nearest", "cv2_bilinear"):
        offsets = offsets / scale.clip(minimum=1)
    weights = _evaluate_filter(offsets, interpolation)
    return weights / weights.sum(1).reshape(-1, 1)


def _evaluate_filter(offsets: Tensor, interpolation: Interpolation) -> Tensor:
    distances = offsets.apply("Abs")
    if interpolation in ("nearest", "box"):
        return distances <= 0.5 + _ROUNDING_TOLERANCE
    if interpolation == "bicubic":
        # The Catmull-Rom spline.
        inner_weights = (distances * 1.5 - 2.5) * distances * distances + 1
        outer_weights = ((distances * -0.5 + 2.5) * distances - 4) * distances + 2
        return (distances < 1).choose(inner_weights, outer_weights * (distances < 2))
    if interpolation == "lanczos":
        window = _evaluate_sinc(distances / _LANCZOS_LOBE_COUNT) * (distances < _LANCZOS_LOBE_COUNT)
        return _evaluate_sinc(distances) * window
    if interpolation == "hamming":
        window = ((distances * math.pi).apply("Cos") * 0.46 + 0.54) * (distances < 1)
        return _evaluate_sinc(distances) * window
    return (1 - distances).clip(minimum=0)


def _evaluate_sinc(distances: Tensor) -> Tensor:
    angles = (distances * math.pi).clip(minimum=_ROUNDING_TOLERANCE)
    return angles.apply("Sin") / angles


def _round_levels(levels: Tensor) -> Tensor:
    return (levels + 0.5).floor().clip(0, 255)
