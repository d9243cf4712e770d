from datetime import datetime

import duckdb
import pytest

from taxastream.domain.image_id import SQL_MACROS, ImageId, hash_deployment

CAPTURE_TIME = datetime(2024, 5, 1, 12, 30, 15)
IMAGE_ID = ImageId.compute("lake", CAPTURE_TIME, "7", "content")


def test_properties_split_the_id_into_its_parts():
    assert IMAGE_ID.clock_prefix == "20240501T123015"
    assert IMAGE_ID.hour_prefix == "20240501T12"
    assert f"{IMAGE_ID.base_id}-{hash_deployment('lake')}" == IMAGE_ID
    assert IMAGE_ID.has_capture_time
    assert not ImageId.compute("lake", None, None, "content").has_capture_time


def test_with_deployment_equals_the_id_computed_under_that_deployment():
    assert IMAGE_ID.with_deployment("pond") == ImageId.compute("pond", CAPTURE_TIME, "7", "content")


def test_sql_macros_agree_with_the_properties():
    with duckdb.connect() as connection:
        connection.execute(SQL_MACROS)
        query = "SELECT get_clock_prefix($1), get_base_id($1), get_deployment_hash($1)"
        parts = connection.execute(query, [IMAGE_ID]).fetchone()
    assert parts == (IMAGE_ID.clock_prefix, IMAGE_ID.base_id, IMAGE_ID.deployment_hash)


def test_parse_accepts_an_id_with_or_without_its_deployment_hash():
    assert ImageId.parse(IMAGE_ID) == IMAGE_ID
    assert ImageId.parse(IMAGE_ID.base_id).deployment_hash == ""


@pytest.mark.parametrize("text", ["", "IMG0001", f"{IMAGE_ID}.jpg", IMAGE_ID.upper()])
def test_parse_returns_none_for_other_text(text):
    assert ImageId.parse(text) is None


def test_content_hash_matcher_accepts_only_the_inputs_of_the_id():
    assert IMAGE_ID.build_content_hash_matcher(CAPTURE_TIME, "7")("content")
    assert not IMAGE_ID.build_content_hash_matcher(CAPTURE_TIME, "7")("other")
    assert not IMAGE_ID.build_content_hash_matcher(CAPTURE_TIME, None)("content")
