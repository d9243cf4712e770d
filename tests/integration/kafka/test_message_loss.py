"""Each way in which Kafka can lose or damage messages ends as a loss notice, and the rest is read."""

from contextlib import closing
from pathlib import Path

import pytest
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition

from infra.harness.kafka_logs import (
    DAMAGEABLE_BYTE_INDEXES,
    find_last_log_segment,
    invert_file_byte,
    read_batch_byte_ranges,
)
from taxastream.domain.records import ImageRecord, ReadFailure
from taxastream.storage.writer import BatchRows
from taxastream_services.kafka.sender import RecordSender
from taxastream_services.kafka.topic import Topic
from tests.support.kafka import (
    build_image_headers,
    consume_inputs,
    consume_through_image,
    delete_topic,
    list_failure_reasons,
    list_image_sources,
    open_plain_producer,
    send_images,
)

pytestmark = pytest.mark.timeout(120)


def publish_receipt(topic, admin, next_offset, timestamp_ms):
    """Store what a sender leaves behind when the broker later loses its acknowledged messages."""
    receipt = OffsetAndMetadata(next_offset, f"{topic.ensure_exists()} {timestamp_ms}")
    admin.alter_group_offsets(f"taxastream-receipts-{topic.name}", {TopicPartition(topic.name, 0): receipt})


@pytest.mark.parametrize(("start_offset", "remaining_sources"), [(4, ["e", "f"]), (6, [])])
def test_messages_that_expired_unread_are_reported(topic, admin, writer, start_offset, remaining_sources):
    send_images(topic, "abcdef")
    consume_inputs(topic, writer, 2)
    admin.delete_records({TopicPartition(topic.name, 0): start_offset})

    notice, *images = consume_inputs(topic, writer, 1 + len(remaining_sources))

    assert f"deleted offsets 2 to {start_offset - 1}" in notice.reason
    assert [image.source for image in images] == remaining_sources


def test_recreated_topic_is_reported_once_and_read_from_its_start(topic, admin, writer):
    send_images(topic, "ab")
    consume_inputs(topic, writer, 2)
    delete_topic(admin, topic)
    send_images(topic, "cdef")

    notice, *images = consume_inputs(topic, writer, 3)
    images += consume_inputs(topic, writer, 2)

    assert "was recreated" in notice.reason
    assert [image.source for image in images] == list("cdef")


def test_log_shorter_than_the_stored_offset_is_reported_and_read_again(topic, writer):
    send_images(topic, "ab")
    writer.commit_batch(BatchRows(), {f"kafka:{topic.ensure_exists()}:0": 9})

    notice, *images = consume_inputs(topic, writer, 3)

    assert "ends at offset 2, though we had read to 9" in notice.reason
    assert [image.source for image in images] == ["a", "b"]


def test_batches_damaged_on_disk_are_reported_and_the_others_are_read(topic, admin, writer):
    # Each batch is larger than the broker's index interval, so it can be found after a damaged one.
    with closing(RecordSender(topic)) as sender:
        for source in "abcdefghi":
            sender.send_records([ImageRecord("lake", source, source.encode() * 5000)])
    (broker,) = admin.describe_log_dirs()
    segment_path = find_last_log_segment(Path(broker["log_dirs"][0]["log_dir"]), topic.name, 0)
    byte_ranges = read_batch_byte_ranges(segment_path)
    damaged_offsets = (1, 3, 5, 7)
    for offset, byte_index in zip(damaged_offsets, DAMAGEABLE_BYTE_INDEXES, strict=True):
        invert_file_byte(segment_path, byte_ranges[offset].start + byte_index)

    inputs = consume_through_image(topic, writer, "i")

    notices = [record for record in inputs if isinstance(record, ReadFailure)]
    topic_id = topic.ensure_exists()
    assert list_image_sources(inputs) == list("acegi")
    assert [notice.source for notice in notices] == [
        f"kafka:{topic_id}:0:{offset}" for offset in damaged_offsets
    ]
    assert notices[0].data == segment_path.read_bytes()[byte_ranges[1]]


def test_log_refilled_with_other_messages_is_reported_and_read_again(topic, admin, writer, monkeypatch):
    # A recreated topic that keeps its id is equivalent to a log that was truncated to nothing.
    topic_id = topic.ensure_exists()
    ensure_exists = Topic.ensure_exists
    monkeypatch.setattr(Topic, "ensure_exists", lambda self: ensure_exists(self) and topic_id)
    send_images(topic, "ab")
    consume_through_image(topic, writer, "b")
    delete_topic(admin, topic)
    send_images(topic, "cde")

    inputs = consume_through_image(topic, writer, "e")

    assert list_image_sources(inputs) == ["c", "d", "e"]
    (reason,) = list_failure_reasons(inputs)
    assert "offset 1 of Kafka's log no longer holds the message" in reason


def test_consumer_reports_once_a_lost_tail_that_it_had_never_seen(topic, admin, writer):
    send_images(topic, "ab")
    group_id = f"taxastream-receipts-{topic.name}"
    (receipt,) = admin.list_group_offsets(group_id)[group_id].values()
    assert receipt.offset == 2
    publish_receipt(topic, admin, next_offset=5, timestamp_ms=int(receipt.metadata.split()[1]) + 1)

    (reason,) = list_failure_reasons(consume_through_image(topic, writer, "b"))

    assert "lost messages that it had acknowledged, up to offset 4" in reason
    with open_plain_producer(topic) as producer:
        producer.send(topic.name, b"x", headers=build_image_headers("c")).get()
    assert list_failure_reasons(consume_through_image(topic, writer, "c")) == []


def test_sender_reports_a_lost_tail_whose_offsets_it_has_refilled(topic, admin, writer):
    send_images(topic, "a")
    with closing(KafkaConsumer(topic.name, **topic.client_options, auto_offset_reset="earliest")) as consumer:
        first_timestamp_ms = next(consumer).timestamp
    publish_receipt(topic, admin, next_offset=1, timestamp_ms=first_timestamp_ms + 1)
    send_images(topic, "bc")
    send_images(topic, "d")

    inputs = consume_through_image(topic, writer, "d")

    assert list_image_sources(inputs) == ["a", "b", "c", "d"]
    (reason,) = list_failure_reasons(inputs)
    assert "lost messages that it had acknowledged, up to offset 0" in reason


def test_lost_tail_that_the_consumer_had_seen_but_not_read_is_reported(topic, writer):
    send_images(topic, "abcdefghij")
    end_marker = f"kafka-end:{topic.ensure_exists()}:0"
    consume_through_image(topic, writer, "a")
    assert writer.get_next_offset(end_marker) == 10
    writer.commit_batch(BatchRows(), {end_marker: 14})

    (reason,) = list_failure_reasons(consume_through_image(topic, writer, "j"))

    assert "lost offsets 10 to 13 before they were read" in reason
