"""Reading from a healthy log: offsets, codecs, transactions and consumer groups."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest
from kafka import KafkaConsumer, TopicPartition
from kafka.coordinator.base import BaseCoordinator

from infra.harness.kafka_logs import send_message_with_invalid_header_name
from infra.harness.processes import wait_until
from taxastream.storage.writer import BatchRows, BatchWriter
from taxastream_services.kafka.message import parse_message
from taxastream_services.kafka.positions import read_consumer_group_id
from tests.support.kafka import (
    build_image_headers,
    consume_inputs,
    consume_through_image,
    consume_until,
    create_kafka_source,
    create_unique_topic,
    list_image_sources,
    open_plain_producer,
    send_images,
)

pytestmark = pytest.mark.timeout(120)


def test_consumer_resumes_from_stored_offsets_and_not_from_what_it_had_read(topic, writer, tmp_path):
    send_images(topic, "abcdef")

    assert list_image_sources(consume_inputs(topic, writer, 2)) == list("ab")
    assert list_image_sources(consume_inputs(topic, writer, 4, should_commit=False)) == list("cdef")
    assert list_image_sources(consume_inputs(topic, writer, 4)) == list("cdef")
    assert list_image_sources(consume_inputs(topic, BatchWriter(tmp_path / "other"), 6)) == list("abcdef")


def test_messages_are_read_with_every_compression_codec(topic, writer):
    topic.ensure_exists()
    values_by_codec = {codec: codec.encode() * 999 for codec in ("gzip", "snappy", "lz4", "zstd")}
    for codec, value in values_by_codec.items():
        with open_plain_producer(topic, compression_type=codec) as producer:
            producer.send(topic.name, value).get()

    assert [record.data for record in consume_inputs(topic, writer, 4)] == list(values_by_codec.values())


def test_frame_of_30_mb_is_delivered(topic, writer):
    send_images(topic, ["frame"], bytes(30 * 2**20))

    assert [len(record.data) for record in consume_through_image(topic, writer, "frame")] == [30 * 2**20]


def test_header_name_that_is_not_utf_8_is_ignored(topic, writer):
    topic_id = topic.ensure_exists()
    send_message_with_invalid_header_name(topic, b"first", build_image_headers("a"))
    send_message_with_invalid_header_name(topic, b"second", [])
    send_images(topic, "c")

    inputs = consume_through_image(topic, writer, "c")

    assert [(record.source, record.data, getattr(record, "reason", None)) for record in inputs] == [
        ("a", b"first", None),
        (f"kafka:{topic_id}:0:1", b"second", "the message has no meta header"),
        ("c", b"x", None),
    ]


def test_transactions_leave_no_lag_no_aborted_message_and_no_false_loss(topic, admin, writer):
    offset_marker = f"kafka:{topic.ensure_exists()}:0"
    with open_plain_producer(topic, transactional_id=topic.name) as producer:
        producer.init_transactions()
        for image_source, should_commit in (("a", True), ("b", False), ("c", True), ("d", False)):
            producer.begin_transaction()
            producer.send(topic.name, b"x", headers=build_image_headers(image_source)).get()
            if should_commit:
                producer.commit_transaction()
            else:
                producer.abort_transaction()
    source = create_kafka_source(topic, writer, group_s=0)

    inputs = consume_until(
        source, writer, lambda _: writer.get_next_offset(offset_marker) == 8 and source.lag == 0
    )

    assert list_image_sources(inputs) == ["a", "c"]
    admin.delete_records({TopicPartition(topic.name, 0): 8})
    send_images(topic, "e")
    assert [record.source for record in consume_through_image(topic, writer, "e")] == ["e"]


def test_consumer_that_stops_fetching_raises_timeout(topic, writer, monkeypatch):
    poll = KafkaConsumer.poll

    def poll_and_discard_entries(consumer, *arguments, **options):
        for partition, entries in poll(consumer, *arguments, **options).items():
            consumer.seek(partition, entries[0].first_offset)
        return {}

    send_images(topic, "ab")
    monkeypatch.setattr(KafkaConsumer, "poll", poll_and_discard_entries)

    with pytest.raises(TimeoutError, match=f"{topic.name} has unread messages at kafka:.*:0:0,"):
        list(create_kafka_source(topic, writer, stall_s=0.5).read_batches())


def test_rebalance_that_outlasts_a_poll_is_completed(topic, writer, monkeypatch):
    join_group = BaseCoordinator._do_join_and_sync_async

    async def join_group_slowly(coordinator):
        await coordinator._manager._net.sleep(0.6)
        return await join_group(coordinator)

    send_images(topic, "ab")
    monkeypatch.setattr(BaseCoordinator, "_do_join_and_sync_async", join_group_slowly)

    assert list_image_sources(consume_inputs(topic, writer, 2)) == ["a", "b"]


def test_messages_about_one_file_name_share_a_partition(kafka_address):
    """Otherwise a detector's boxes could overtake their frame."""
    topic = create_unique_topic(kafka_address, partition_count=4)
    directories = ("/card/", "D:\\survey\\")
    send_images(topic, [f"{directory}{number}.jpg" for directory in directories for number in range(20)])

    with closing(KafkaConsumer(**topic.client_options, auto_offset_reset="earliest")) as consumer:
        consumer.assign([TopicPartition(topic.name, partition) for partition in range(4)])
        names_with_partitions = {
            (parse_message(message.value, message.headers, "").file_name, message.partition)
            for message in islice(consumer, 40)
        }

    assert len(names_with_partitions) == 20
    assert len({partition for _, partition in names_with_partitions}) == 4


def send_to_two_consumers(topic, table_directories, image_sources, expected_total_count):
    """Send once both consumers are in one group, and return the sources that each has received."""
    group_id = read_consumer_group_id(BatchWriter(table_directories[0]), topic)
    stop_event = threading.Event()
    sources_per_consumer = ([], [])

    def consume_until_stopped(consumer_index):
        writer = BatchWriter(table_directories[consumer_index])
        for batch in create_kafka_source(topic, writer, stop_event=stop_event, group_s=0.2).read_batches():
            if batch.next_offsets:
                writer.commit_batch(BatchRows(), batch.next_offsets)
            sources_per_consumer[consumer_index].extend(list_image_sources(batch.inputs))

    def has_two_stable_members():
        group = admin.describe_groups([group_id])[group_id]
        return group["group_state"] == "Stable" and len(group["members"]) == 2

    topic.ensure_exists()
    with ThreadPoolExecutor(2) as pool, topic.open_admin() as admin:
        consumers = [pool.submit(consume_until_stopped, consumer_index) for consumer_index in range(2)]
        try:
            wait_until(has_two_stable_members, timeout_s=60)
            send_images(topic, image_sources)
            wait_until(lambda: sum(map(len, sources_per_consumer)) >= expected_total_count, timeout_s=60)
        finally:
            stop_event.set()
    for consumer in consumers:
        consumer.result()
    return sources_per_consumer


def test_consumers_of_one_workspace_share_the_images(kafka_address, writer, tmp_path):
    topic = create_unique_topic(kafka_address, partition_count=4)
    group_id = read_consumer_group_id(writer, topic)
    sources = [f"{number}.jpg" for number in range(40)]

    first_sources, second_sources = send_to_two_consumers(topic, [tmp_path / "tables"] * 2, sources, 40)

    assert first_sources
    assert second_sources
    assert sorted(first_sources + second_sources) == sorted(sources)
    assert read_consumer_group_id(writer, topic) == group_id


@pytest.mark.usefixtures("writer")
def test_workspace_and_its_copy_each_get_every_image(kafka_address, tmp_path):
    topic = create_unique_topic(kafka_address, partition_count=4)
    table_directories = [tmp_path / "tables", shutil.copytree(tmp_path / "tables", tmp_path / "copy")]
    sources = [f"{number}.jpg" for number in range(40)]

    original_sources, copy_sources = send_to_two_consumers(topic, table_directories, sources, 80)

    assert sorted(original_sources) == sorted(copy_sources) == sorted(sources)
