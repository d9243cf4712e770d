"""Pixel formats, orientations, and files that are damaged or would exhaust time or memory."""

import struct

import numpy as np
import pytest
from PIL import ExifTags, Image, TiffImagePlugin

from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_image, encode_stored_copy
from taxastream.sources.registry import read_capture_metadata

GREY_LEVEL = 102
GREY_IMAGE = Image.new("RGB", (9, 7), (GREY_LEVEL,) * 3)
GREY_16_BIT_IMAGE = Image.fromarray(np.full((7, 9), GREY_LEVEL * 257, np.uint16))
GREY_12_BIT_IMAGE = Image.fromarray(np.full((7, 9), GREY_LEVEL * 16, np.uint16))
NOISE_JPEG = encode_image(create_noise_image())
# What a camera stores under each EXIF orientation, for upright pixels of (rows, columns, 3).
STORAGE_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def build_exif_with_overlapping_tags(tag_count, size_bytes):
    """Return a TIFF directory in which every tag claims the whole file."""
    tags = b"".join(struct.pack("<HHII", 1000 + index, 7, size_bytes - 8, 8) for index in range(tag_count))
    return (b"II*\0\x08\0\0\0" + struct.pack("<H", tag_count) + tags).ljust(size_bytes, b"\0")


@pytest.mark.parametrize(
    ("image", "image_format"),
    [
        pytest.param(GREY_IMAGE.convert("L"), "PNG", id="grey"),
        pytest.param(GREY_IMAGE.convert("LA"), "PNG", id="grey with alpha"),
        pytest.param(GREY_IMAGE.convert("P"), "PNG", id="palette"),
        pytest.param(GREY_IMAGE.convert("RGBA"), "PNG", id="RGBA"),
        pytest.param(GREY_16_BIT_IMAGE, "PNG", id="16-bit PNG"),
        pytest.param(GREY_16_BIT_IMAGE, "TIFF", id="16-bit TIFF"),
        pytest.param(GREY_12_BIT_IMAGE, "TIFF", id="12-bit TIFF"),
        pytest.param(GREY_IMAGE.convert("CMYK"), "JPEG", id="CMYK"),
        pytest.param(GREY_IMAGE, "BMP", id="BMP"),
    ],
)
def test_every_pixel_format_decodes_to_the_same_rgb_level(image, image_format):
    decoded = decode_image(encode_image(image, image_format))
    np.testing.assert_allclose(decoded.image, np.full((7, 9, 3), GREY_LEVEL), atol=1)


@pytest.mark.parametrize(
    ("saturated_region", "tags", "expected_background_level"),
    [
        pytest.param(np.s_[:0], {}, 125, id="12 bits"),
        pytest.param(np.s_[5, 5], {}, 125, id="hot pixel"),
        pytest.param(np.s_[0, :20], {}, 125, id="embedded counter"),
        pytest.param(np.s_[5:11, 5:11], {}, 7, id="small object in 16 bits"),
        pytest.param(np.s_[5:11, 5:11], {ExifTags.Base.MaxSampleValue: 4095}, 125, id="declared 12 bits"),
    ],
)
def test_outliers_do_not_change_the_scale_of_12_bit_data(saturated_region, tags, expected_background_level):
    levels = np.full((100, 100), 2000, np.uint16)
    levels[saturated_region] = 65_535
    directory = TiffImagePlugin.ImageFileDirectory_v2()
    directory.update(tags)

    decoded = decode_image(encode_image(Image.fromarray(levels), "TIFF", tiffinfo=directory))

    pixels = np.asarray(decoded.image)
    assert pixels[50, 50, 0] == expected_background_level
    assert (pixels[saturated_region] == 255).all()


@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(image_format, orientation):
    blocks = create_noise_image(size=(5, 4)).resize((40, 32), Image.Resampling.NEAREST)
    upright_pixels = np.asarray(blocks.convert("L").convert("RGB"))
    stored_image = Image.fromarray(STORAGE_TRANSFORMS[orientation](upright_pixels))

    decoded = decode_image(
        encode_image(stored_image, image_format, exif=create_exif(orientation=orientation))
    )

    assert decoded.full_size == (40, 32)
    np.testing.assert_allclose(decoded.image, upright_pixels, atol=3)


def test_large_frame_is_reduced_but_reports_its_full_size():
    data = encode_image(Image.linear_gradient("L").resize((3264, 2448)))
    decoded = decode_image(data, 128)
    assert decoded.full_size == (3264, 2448)
    assert decode_image(encode_stored_copy(data, decoded)).full_size == (816, 612)


@pytest.mark.parametrize(
    ("data", "expected_reason"),
    [
        pytest.param(b"", "empty", id="empty"),
        pytest.param(b"a shopping list", "not a JPEG", id="text"),
        pytest.param(NOISE_JPEG[:900], "incomplete", id="truncated JPEG"),
        pytest.param(encode_image(create_noise_image(), "PNG")[:900], "incomplete", id="truncated PNG"),
    ],
)
def test_bad_image_error_states_the_reason(data, expected_reason):
    with pytest.raises(BadImageError, match=expected_reason):
        decode_image(data)


@pytest.mark.parametrize(
    ("size", "expected_reason"),
    [
        ((9000, 9000), "past the limit of 80,000,000"),
        ((1, 65_536), "65,535 on each side"),
        ((65_536, 1), "65,535 on each side"),
    ],
)
def test_oversized_image_is_refused(size, expected_reason):
    with pytest.raises(BadImageError, match=expected_reason):
        decode_image(encode_image(Image.new("1", size), "PNG"))


def test_progressive_jpeg_with_too_many_scans_is_refused():
    data = encode_image(Image.new("L", (2000, 2000)), progressive=True)
    assert decode_image(data).full_size == (2000, 2000)

    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(BadImageError, match="scans are past the limit of 640"):
        decode_image(data[:-2] + last_scan * 700 + data[-2:])


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"\xff\xd8" + b"\xff\xfe\0\x03x" * 10**6 + NOISE_JPEG[2:], id="comment segments"),
        pytest.param(b"\xff\xd8" + b"\xff" * 10**7, id="fill bytes"),
    ],
)
def test_jpeg_with_too_many_segments_has_no_metadata_and_is_refused(data):
    assert read_capture_metadata("a.jpg", data).time is None
    with pytest.raises(BadImageError, match="past the limit"):
        decode_image(data)


def test_exif_that_would_exhaust_memory_is_ignored():
    exif = build_exif_with_overlapping_tags(60_000, 10**6)
    payloads = [b"Exif\0\0" + exif[offset : offset + 50_000] for offset in range(0, len(exif), 50_000)]
    segments = b"".join(b"\xff\xe1" + (len(payload) + 2).to_bytes(2) + payload for payload in payloads)
    jpeg = b"\xff\xd8" + segments + NOISE_JPEG[2:]
    png = encode_image(create_noise_image(), "PNG", exif=exif)

    for data in (jpeg, png):
        assert read_capture_metadata("a", data).time is None
        assert decode_image(data).full_size == (40, 30)
