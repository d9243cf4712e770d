import numpy as np
import pytest
from PIL import ExifTags

from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.media.containers import has_end_marker, strip_metadata
from taxastream.media.decoding import decode_image, open_image, read_exif
from taxastream.media.hashing import compute_content_hash

CAPTURE_TIME = "2020:01:02 03:04:05"


@pytest.mark.parametrize(("image_format", "expected_suffix"), [("JPEG", "jpg"), ("PNG", "png")])
def test_strip_metadata_keeps_the_encoded_pixels(image_format, expected_suffix):
    data = encode_image(create_noise_image(), image_format, exif=create_exif(CAPTURE_TIME)) + b"trailer"

    stripped, suffix = strip_metadata(data)

    assert suffix == expected_suffix
    assert CAPTURE_TIME.encode() not in stripped
    assert b"trailer" not in stripped
    assert compute_content_hash(stripped) == compute_content_hash(data)


def test_strip_metadata_removes_a_comment_between_jpeg_scans():
    data = encode_image(create_noise_image(), progressive=True)
    last_scan_offset = data.rindex(b"\xff\xda")
    commented = data[:last_scan_offset] + b"\xff\xfe\0\x07ridge" + data[last_scan_offset:]
    assert strip_metadata(commented) == (data, "jpg")


@pytest.mark.parametrize(
    ("image_format", "expected_tags"), [("JPEG", {ExifTags.Base.Orientation}), ("TIFF", set())]
)
def test_stripped_image_decodes_to_the_same_upright_pixels(image_format, expected_tags):
    data = encode_image(create_noise_image(), image_format, exif=create_exif(CAPTURE_TIME, orientation=6))

    stripped, _ = strip_metadata(data)

    assert set(read_exif(open_image(stripped))) == expected_tags
    np.testing.assert_array_equal(decode_image(stripped).image, decode_image(data).image)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_only_a_complete_file_has_its_end_marker(image_format):
    data = encode_image(create_noise_image(), image_format)
    assert has_end_marker(data + b"trailer") is True
    assert has_end_marker(data[:-1]) is False


def test_end_marker_is_unknown_for_a_format_without_one():
    assert has_end_marker(encode_image(create_noise_image(), "BMP")) is None
