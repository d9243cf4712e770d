"""The preprocessing inside an exported graph, run by ONNX Runtime, against our own."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from taxastream.exchange.onnx_bundle.graph_builder import GraphBuilder
from taxastream.exchange.onnx_bundle.image_ops import apply_input_transform
from taxastream.exchange.onnx_bundle.preprocessing_graph import build_views
from taxastream.exchange.onnx_bundle.source_recovery import CANVAS_PX, CANVAS_TRANSFORM, recover_source_image
from taxastream.exchange.onnx_graphs import OPSET_VERSION
from taxastream.media.decoding import DecodedImage
from taxastream.media.input_transform import InputTransform
from taxastream.media.preprocessing import Preprocessing
from taxastream.media.scale_bar import remove_footer
from taxastream.media.tta import TtaBatchBuilder
from taxastream.sources import simulator
from tests.support.foreign_models import run_onnx_runtime

_CROP = Preprocessing(kind="crop", is_upright=False, reference_px=114)
_FRAME = Preprocessing(kind="frame", is_upright=True, reference_px=1)


def run_graph_function(build_output, images, input_shape=(3, "height", "width")):
    """Return the flat output for each (height, width, 3) image."""
    builder = GraphBuilder(OPSET_VERSION)
    output = build_output(builder.add_input("image", [1, *input_shape]).take(0))
    graph = builder.build_model(output, "output", [-1])
    return run_onnx_runtime(graph, [np.asarray(image).transpose(2, 0, 1) for image in images])


def draw_noise_image(width, height):
    return Image.fromarray(
        np.random.default_rng(width).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def draw_scanned_object(has_caption):
    image = Image.new("RGB", (90, 120), "white")
    drawing = ImageDraw.Draw(image)
    drawing.ellipse((30, 20, 70, 50), fill="grey")
    drawing.rectangle((6, 112, 50, 113), fill="black")
    if has_caption:
        drawing.rectangle((8, 100, 20, 107), fill="black")
    assert remove_footer(DecodedImage(image, image.size), None).image.height < image.height
    return image


def draw_test_images():
    rng = np.random.default_rng(0)
    organisms = [simulator.draw_organism(label, rng) for label in simulator.LABELS]
    degenerate_images = [Image.new("RGB", (40, 50)), draw_noise_image(1, 1), draw_noise_image(200, 3)]
    scans = [draw_scanned_object(has_caption) for has_caption in (False, True)]
    return [*organisms, *degenerate_images, *scans, draw_noise_image(131, 203)]


def assert_levels_close(levels, expected_levels):
    """Pillow's fixed-point weights round some levels the other way."""
    errors = np.abs(levels - expected_levels.ravel())
    assert errors.max() <= 2
    assert errors.mean() < 0.25


def test_source_image_is_recovered_exactly_from_the_canvas():
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (2, 900), (CANVAS_PX, 37), (1023, 1000), (512, 256), *rng.integers(8, 700, (10, 2))]
    images = [draw_noise_image(*size) for size in sizes]
    images += [simulator.draw_organism(label, rng) for label in simulator.LABELS]
    canvases = [CANVAS_TRANSFORM.create_model_input(DecodedImage(image, image.size)) for image in images]

    recovered_images = run_graph_function(recover_source_image, canvases, (3, CANVAS_PX, CANVAS_PX))

    for image, levels in zip(images, recovered_images, strict=True):
        np.testing.assert_array_equal(levels, np.asarray(image).transpose(2, 0, 1).ravel())


@pytest.mark.parametrize(
    ("preprocessing", "view_set"),
    [
        (_CROP, "four-turns"),
        (_CROP.model_copy(update={"footer_px": 9}), "windows-12"),
        (_FRAME, "two-turns"),
        (_FRAME, "windows-24"),
    ],
)
def test_views_equal_those_that_are_served(preprocessing, view_set):
    images = draw_test_images()

    outputs = run_graph_function(
        lambda image: image.builder.concatenate(build_views(image, preprocessing, 32, view_set)), images
    )

    view_builder = TtaBatchBuilder([DecodedImage(image, image.size) for image in images], preprocessing)
    expected_views = np.stack(view_builder.build_views(32, view_set)).transpose(1, 0, 4, 2, 3)
    for levels, expected_levels in zip(outputs, expected_views, strict=True):
        assert_levels_close(levels, expected_levels)


@pytest.mark.parametrize(
    "fields",
    [
        {"method": "letterbox", "runtime": "sparrow", "pad_color": (10, 20, 30)},
        {"method": "resize_crop", "shorter_side_px": 35, "interpolation": "bicubic"},
        {
            "method": "resize_crop",
            "resize_px": (39, 27),
            "interpolation": "lanczos",
            "runtime": "transformers",
        },
        {"should_crop_square": True, "interpolation": "cv2_bilinear", "runtime": "sparrow"},
        {"interpolation": "hamming"},
    ],
)
def test_imported_transform_equals_the_one_that_is_served(fields):
    transform = InputTransform(width_px=32, height_px=24, **fields)
    images = [draw_noise_image(*size) for size in ((131, 203), (90, 47), (20, 17))]

    outputs = run_graph_function(lambda image: apply_input_transform(image, transform), images)

    for image, levels in zip(images, outputs, strict=True):
        expected_levels = transform.create_model_input(DecodedImage(image, image.size))
        assert_levels_close(levels, expected_levels.transpose(2, 0, 1))
