import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taxastream.domain.records import ImageRecord
from taxastream_services.kafka.message import build_message_headers, parse_message

CAPTURE_TIMES = st.datetimes(datetime(1990, 1, 1), datetime(2100, 1, 1), timezones=st.none() | st.just(UTC))


@given(st.binary(), st.text(min_size=1), st.none() | CAPTURE_TIMES)
def test_record_round_trips_through_message(data, source, capture_time):
    record = ImageRecord("Zürich 1", source, data, capture_time, "sample-1")

    assert parse_message(data, build_message_headers(record), "position") == record


@pytest.mark.parametrize(
    ("meta_header", "expected_reason"),
    [
        pytest.param(None, "no meta header", id="none"),
        pytest.param(b"\xff{", "not valid", id="binary"),
        pytest.param(b"[" * 5000, "not valid", id="nested"),
        pytest.param(b" " * 70_000, "larger than the limit", id="huge"),
        pytest.param(b'{"version": 2, "deployment": "a"}', "upgrade taxastream", id="newer"),
        pytest.param(
            b'{"version": 1, "deployment": "a", "time": "01/02/2024"}', "time:", id="ambiguous-date"
        ),
        pytest.param(b'{"version": 1, "deployment": "a", "source": "\\ud800"}', "not valid", id="surrogate"),
    ],
)
def test_malformed_message_keeps_its_bytes_and_gets_a_reason(meta_header, expected_reason):
    failure = parse_message(b"pixels", [("meta", meta_header)], "position")

    assert (failure.data, failure.source) == (b"pixels", "position")
    assert expected_reason in failure.reason


@pytest.mark.parametrize("time_text", ["20240501", "20240501T000000", "2024-05-01 00:00"])
def test_time_is_parsed_in_any_iso_format(time_text):
    meta_header = json.dumps({"version": 1, "deployment": "a", "time": time_text}).encode()

    assert parse_message(b"", [("meta", meta_header)], "position").time == datetime(2024, 5, 1)
