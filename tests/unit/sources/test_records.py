"""The record types, their message header and their batches."""

from datetime import UTC, datetime

import pytest

from taxastream.domain.records import (
    Box,
    DetectionUpdate,
    ImageRecord,
    PersonLabel,
    ReadFailure,
    SampleRecord,
    UnreadMessage,
)
from taxastream.sources.base import InMemorySource
from taxastream.sources.message import decode_message, parse_header, serialize_header

BOXES = (Box("animal", 0.9, 0.1, 0.2, 0.3, 0.4),)
LABELS = (PersonLabel("fox", author="Ann", labelled_at=datetime(2024, 5, 1, tzinfo=UTC)),)


@pytest.mark.parametrize(
    ("record", "expected_header"),
    [
        (
            ImageRecord("lake", "a.jpg", b"x", labels=LABELS),
            '{"version":1,"deployment":"lake","source":"a.jpg","labels":[{"label":"fox","by":"Ann",'
            '"at":"2024-05-01T00:00:00+00:00","hierarchy":null,"individual_count":null,"is_inferred":false}]}',
        ),
        (
            DetectionUpdate("lake", "a.jpg", boxes=(), has_person_category=False),
            '{"version":1,"deployment":"lake","source":"a.jpg","boxes":[],"detects_people":false}',
        ),
        (
            ReadFailure("lake", "a.jpg", sample_id="net", instrument="ifcb", reason="locked"),
            '{"version":1,"deployment":"lake","source":"a.jpg","sample":"net","problem":"locked",'
            '"instrument":"ifcb"}',
        ),
        (
            SampleRecord("lake", "net", source="a.tsv", imaged_share=None),
            '{"version":1,"kind":"sample","deployment":"lake","sample":"net","source":"a.tsv",'
            '"imaged_share":null}',
        ),
    ],
)
def test_header_keeps_released_format_and_round_trips(record, expected_header):
    assert serialize_header(record) == expected_header
    assert parse_header(expected_header, getattr(record, "data", b""), "") == record


def test_python_field_names_are_not_header_keys():
    header = (
        '{"version":1,"deployment":"lake","reason":"routine","has_person_category":false,"sample_id":"a"}'
    )
    assert parse_header(header, b"x", "kafka:0") == ImageRecord("lake", "kafka:0", b"x")


def test_invalid_message_keeps_header_and_data():
    message = decode_message(b'{"version":9}', b"x", "kafka:0")
    assert isinstance(message, UnreadMessage)
    assert (message.source, message.data) == ("kafka:0", b"x")
    assert serialize_header(message).endswith(r',"header":"{\"version\":9}"}')


def test_record_type_follows_data_and_failure():
    update = DetectionUpdate("lake", "a.jpg", boxes=BOXES)
    image = update.replace_data(b"x")
    assert image == ImageRecord("lake", "a.jpg", b"x", boxes=BOXES)
    assert image.replace_data(b"") == update
    failure = image.to_failure("too large")
    assert failure == ReadFailure("lake", "a.jpg", b"x", boxes=BOXES, reason="too large")
    assert failure.replace_data(b"") == ReadFailure("lake", "a.jpg", boxes=BOXES, reason="too large")


def test_in_memory_source_resumes_from_offset():
    records = [ImageRecord("lake", f"{index}.jpg", b"x") for index in range(4)]
    batches = list(InMemorySource(records, batch_size=2, start_offset=1).read_batches())
    assert [batch.records for batch in batches] == [records[1:3], records[3:]]
    assert [batch.next_offsets for batch in batches] == [{"memory": 3}, {"memory": 4}]
    assert [batch.has_more for batch in batches] == [True, False]
