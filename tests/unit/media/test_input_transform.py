import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError

from taxastream.media.decoding import DecodedImage
from taxastream.media.input_transform import InputTransform


def create_noise_images(image_count):
    rng = np.random.default_rng(0)
    for _ in range(image_count):
        image = Image.fromarray(rng.integers(256, size=(*rng.integers(5, 120, 2), 3), dtype=np.uint8))
        yield DecodedImage(image, image.size)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_resize_and_centre_crop_equal_torchvision_at_any_size(interpolation):
    from torchvision import transforms

    resize = transforms.Resize(37, transforms.InterpolationMode(interpolation))
    transform = InputTransform(
        width_px=32, height_px=30, method="resize_crop", shorter_side_px=37, interpolation=interpolation
    )

    for decoded in create_noise_images(30):
        expected_pixels = np.asarray(transforms.CenterCrop((30, 32))(resize(decoded.image)))
        np.testing.assert_array_equal(transform.create_model_input(decoded), expected_pixels)


@pytest.mark.parametrize(
    ("interpolation", "torch_options"),
    [
        ("cv2_bilinear", {"mode": "bilinear"}),
        ("bicubic", {"mode": "bicubic", "antialias": True}),
        ("nearest", {"mode": "nearest"}),
    ],
)
def test_sparrow_filters_round_only_the_final_levels(interpolation, torch_options):
    import torch

    transform = InputTransform(width_px=24, height_px=40, interpolation=interpolation, runtime="sparrow")

    for decoded in create_noise_images(20):
        planes = torch.tensor(np.asarray(decoded.image)).permute(2, 0, 1)[None].float()
        resized = torch.nn.functional.interpolate(planes, (40, 24), **torch_options)
        expected_levels = resized[0].permute(1, 2, 0).clip(0, 255).numpy()
        assert np.abs(transform.create_model_input(decoded) - expected_levels).max() < 0.51


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(1, 1), (3, 500), (24, 40), (48, 80), (901, 703)])
def test_sparrow_filters_equal_pillow_in_floating_point_across_strips(interpolation, size):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    )
    transform = InputTransform(width_px=24, height_px=40, interpolation=interpolation, runtime="sparrow")

    levels = transform.create_model_input(DecodedImage(image, size))

    resampling = Image.Resampling[interpolation.upper()]
    bands = [band.convert("F").resize((24, 40), resampling) for band in image.split()]
    assert np.abs(levels - np.stack(bands, axis=2).clip(0, 255)).max() < 0.501


def test_letterbox_keeps_the_aspect_ratio_and_a_fractional_pad_color():
    transform = InputTransform(width_px=8, height_px=7, method="letterbox", pad_color=(123.675, 0, -3))

    pixels = transform.create_model_input(DecodedImage(Image.new("RGB", (20, 10), "white"), (20, 10)))

    assert np.flatnonzero((pixels == 255).all(axis=(1, 2))).tolist() == [1, 2, 3, 4]
    assert pixels[0, 0].tolist() == pytest.approx([123.675, 0, -3])


def test_a_sliver_is_cropped_without_resizing_its_whole_length():
    image = Image.new("RGB", (1, 60_000))
    image.paste("white", (0, 29_990, 1, 30_010))
    transform = InputTransform(width_px=224, height_px=224, method="resize_crop", shorter_side_px=256)

    assert transform.create_model_input(DecodedImage(image, image.size)).min() == 255


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"method": "resize_crop"}, "needs either"),
        ({"shorter_side_px": 40}, "no other method"),
        ({"method": "resize_crop", "shorter_side_px": 31}, "smaller than the centre crop"),
    ],
)
def test_inconsistent_sizes_are_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        InputTransform(width_px=32, height_px=32, **fields)
