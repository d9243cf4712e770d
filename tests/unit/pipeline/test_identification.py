from contextlib import suppress
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, PngImagePlugin

from infra.simulated_files import create_exif, create_noise_image, encode_image
from taxastream.domain.records import ImageRecord
from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_image
from taxastream.pipeline.identification import identify_record

EXIF_TIME = "2020:01:02 03:04:05"
IMAGE = create_noise_image()
UNTIMED_JPEG = encode_image(IMAGE)
TIMED_JPEG = encode_image(IMAGE, exif=create_exif(EXIF_TIME))


def compute_image_id(data, source="a.jpg", deployment="lake", sender_time=None):
    time = sender_time and datetime.fromisoformat(sender_time)
    return identify_record(ImageRecord(deployment, source, data, time)).image_id


def test_id_equals_that_of_released_workspaces():
    image_id = compute_image_id(b"BM", "SPCP2-1500817910-129078-001-1-1-40-30.bmp")
    assert image_id == "20170723T135150-ef399c06ae4eac4116b10b93-6f021f02"


def test_id_is_unchanged_by_a_photo_tagger_and_a_new_path():
    tagged_jpeg = encode_image(IMAGE, exif=create_exif(EXIF_TIME, "+02:00"), comment="fox") + b"trailer"
    assert compute_image_id(tagged_jpeg, r"D:\copy\b.JPG") == compute_image_id(TIMED_JPEG)

    png_text = PngImagePlugin.PngInfo()
    png_text.add_text("Keywords", "fox")
    tagged_png = encode_image(IMAGE, "PNG", pnginfo=png_text)
    assert compute_image_id(tagged_png) == compute_image_id(encode_image(IMAGE, "PNG"))

    tagged_tiff = encode_image(IMAGE, "TIFF", description="fox")
    assert compute_image_id(tagged_tiff) == compute_image_id(encode_image(IMAGE, "TIFF"))


def test_id_depends_on_content_time_deployment_and_object_number():
    image_ids = [
        compute_image_id(UNTIMED_JPEG),
        compute_image_id(encode_image(create_noise_image(seed=1))),
        compute_image_id(TIMED_JPEG),
        compute_image_id(UNTIMED_JPEG, deployment="pond"),
        compute_image_id(UNTIMED_JPEG, "SPCP2-1500817910-129078-001-1-1-40-30.jpg"),
        compute_image_id(UNTIMED_JPEG, "SPCP2-1500817910-129078-002-1-1-40-30.jpg"),
    ]
    assert len(set(image_ids)) == len(image_ids)


def test_sender_time_is_ignored_for_a_file_with_its_own_time():
    assert compute_image_id(TIMED_JPEG, sender_time="2024-05-01T07:30Z") == compute_image_id(TIMED_JPEG)


def test_sender_time_counts_as_an_instant_in_any_zone():
    image_id = compute_image_id(UNTIMED_JPEG, sender_time="2024-05-01T07:30Z")
    assert compute_image_id(UNTIMED_JPEG, sender_time="2024-05-01T09:30+02:00") == image_id
    assert compute_image_id(UNTIMED_JPEG, sender_time="2024-05-01T07:31Z") != image_id


@given(st.sampled_from(["JPEG", "PNG", "TIFF"]), st.integers(0, 300), st.binary(min_size=1, max_size=6))
def test_damaged_header_gets_an_id_and_raises_at_most_bad_image_error(image_format, offset, random_bytes):
    intact = encode_image(IMAGE, image_format, exif=create_exif(EXIF_TIME))
    damaged = intact[:offset] + random_bytes + intact[offset + len(random_bytes) :]
    assert len(compute_image_id(damaged)) == 49
    with suppress(BadImageError):
        assert decode_image(damaged).image.mode == "RGB"


@pytest.mark.parametrize("is_big_tiff", [False, True])
def test_tiff_stack_is_a_read_failure_with_another_id_than_its_first_page(is_big_tiff):
    later_pages = [create_noise_image(seed) for seed in (1, 2)]
    stack_data = encode_image(IMAGE, "TIFF", save_all=True, append_images=later_pages, big_tiff=is_big_tiff)
    page_data = encode_image(IMAGE, "TIFF", big_tiff=is_big_tiff)

    stack = identify_record(ImageRecord("lake", "stack.tif", stack_data))
    first_page = identify_record(ImageRecord("lake", "page.tif", page_data))

    assert "stack of 3 pages" in stack.record.reason
    assert isinstance(first_page.record, ImageRecord)
    assert stack.image_id != first_page.image_id


def test_tiff_thumbnail_does_not_count_as_a_page():
    thumbnail = create_noise_image(size=(4, 3))
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    data = encode_image(IMAGE, "TIFF", save_all=True, append_images=[thumbnail])
    assert isinstance(identify_record(ImageRecord("lake", "a.tif", data)).record, ImageRecord)
