import numpy as np
import pytest
from PIL import Image, ImageOps

from infra.simulated_files import create_noise_image, encode_image
from taxastream.media.decoding import DecodedImage, decode_image
from taxastream.media.preprocessing import Preprocessing
from taxastream.media.tta import VIEW_COUNTS, TtaBatchBuilder

CROP_PREPROCESSING = Preprocessing(kind="crop", is_upright=False, reference_px=256)


def create_red_object_crop(object_size, margin_px, background_colour):
    image = ImageOps.expand(Image.new("RGB", object_size, "red"), margin_px, background_colour)
    return decode_image(encode_image(image, "PNG"))


def measure_red_object_size(pixels):
    """Return the width and height of the red region in (height, width, 3) `pixels`."""
    is_red = pixels[..., 0].astype(int) - pixels[..., 1] > 128
    return is_red.any(axis=0).sum(), is_red.any(axis=1).sum()


@pytest.mark.parametrize("background_colour", ["black", "white", "grey"])
def test_crop_keeps_its_aspect_ratio_and_background_and_shows_its_size(background_colour):
    small_crop = create_red_object_crop((32, 16), 4, background_colour)
    large_crop = create_red_object_crop((256, 128), 32, background_colour)

    small_input = CROP_PREPROCESSING.create_model_input(small_crop, 128)
    large_input = CROP_PREPROCESSING.create_model_input(large_crop, 128)

    assert tuple(small_input[0, 0]) == small_crop.image.getpixel((0, 0))
    assert tuple(large_input[0, 0]) == large_crop.image.getpixel((0, 0))
    small_width, _ = measure_red_object_size(small_input)
    large_width, large_height = measure_red_object_size(large_input)
    assert large_width / large_height == pytest.approx(2, abs=0.1)
    assert 32 < small_width < 0.7 * large_width


@pytest.mark.parametrize("background_colour", ["black", "white"])
def test_margin_width_does_not_change_the_model_input(background_colour):
    narrow_crop = create_red_object_crop((60, 20), 40, background_colour)
    wide_crop = create_red_object_crop((60, 20), 150, background_colour)
    np.testing.assert_array_equal(
        CROP_PREPROCESSING.create_model_input(narrow_crop, 64),
        CROP_PREPROCESSING.create_model_input(wide_crop, 64),
    )


def test_object_that_crosses_the_border_is_not_trimmed():
    pixels = np.zeros((40, 200, 3), np.uint8)
    pixels[10:30] = 120
    pixels[17:23, 97:103] = 200
    filament = DecodedImage(Image.fromarray(pixels), (200, 40))

    model_input = Preprocessing(kind="crop", is_upright=False, reference_px=1).create_model_input(
        filament, 100
    )

    assert np.count_nonzero(model_input[:, 10, 0] > 60) == 10
    assert np.count_nonzero(model_input[50, :, 0] > 60) == 100


def test_stored_keys_are_those_of_released_manifests():
    stored_fields = {"kind": "crop", "upright": False, "reference_px": 256, "footer_px": None}
    assert CROP_PREPROCESSING.model_dump() == stored_fields
    assert Preprocessing.model_validate(stored_fields) == CROP_PREPROCESSING


@pytest.mark.parametrize("view_set", VIEW_COUNTS)
@pytest.mark.parametrize("image_size", [(80, 50), (50, 80)])
def test_all_tta_views_of_an_image_differ(view_set, image_size):
    decoded = decode_image(encode_image(create_noise_image(size=image_size)))
    views = TtaBatchBuilder([decoded], CROP_PREPROCESSING).build_views(32, view_set)
    assert len({view.tobytes() for view in views}) == len(views) == VIEW_COUNTS[view_set]
