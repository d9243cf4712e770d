"""Sends to and reads from a topic on a real broker, with no classification."""

import threading
import uuid
from contextlib import closing

from kafka import KafkaProducer

from infra.harness.processes import wait_until
from taxastream.core.settings import KafkaSettings, ServingSettings
from taxastream.domain.records import ImageRecord, ReadFailure
from taxastream.storage.writer import BatchRows
from taxastream_services.kafka.message import build_message_headers
from taxastream_services.kafka.sender import RecordSender
from taxastream_services.kafka.source import CheckIntervals, KafkaSource
from taxastream_services.kafka.topic import Topic


def create_unique_topic(broker_address, partition_count=1):
    """Return a topic with a random name, which does not exist on the broker yet."""
    return Topic.from_address(
        broker_address, KafkaSettings(topic=uuid.uuid4().hex, partitions=partition_count)
    )


def delete_topic(admin, topic):
    admin.delete_topics([topic.name])
    wait_until(lambda: topic.name not in admin.list_topics())


def send_images(topic, sources, data=b"x"):
    """Send one image for each of `sources` as `feed` does. A string stands for its letters."""
    with closing(RecordSender(topic)) as sender:
        sender.send_records(ImageRecord("lake", source, data) for source in sources)


def open_plain_producer(topic, **options):
    """Return a context manager for a producer like those of other programs, which leaves no receipts."""
    return closing(KafkaProducer(**topic.client_options, **options))


def build_image_headers(source):
    return build_message_headers(ImageRecord("lake", source, b""))


def create_kafka_source(topic, writer, *, batch_size=8, stop_event=None, **check_intervals_s):
    serving = ServingSettings(batch_images=batch_size, flush_interval_s=0.1)
    intervals = CheckIntervals(**check_intervals_s)
    return KafkaSource(topic, writer, serving, stop_event or threading.Event(), intervals=intervals)


def consume_until(source, writer, is_finished):
    """Commit each batch's markers, unless `writer` is None, and return once `is_finished(inputs)`."""
    inputs = []
    with closing(source.read_batches()) as batches:
        for batch in batches:
            inputs += batch.inputs
            if writer and batch.next_offsets:
                writer.commit_batch(BatchRows(), batch.next_offsets)
            if is_finished(inputs):
                break
    return inputs


def consume_inputs(topic, writer, input_count, *, should_commit=True):
    """Start a consumer, and return its inputs, read in batches of two, once there are `input_count`."""
    source = create_kafka_source(topic, writer, batch_size=2)
    return consume_until(source, writer if should_commit else None, lambda inputs: len(inputs) >= input_count)


def consume_through_image(topic, writer, last_source, **check_intervals_s):
    """Start a consumer, and return its inputs up to the batch with the image `last_source`."""
    source = create_kafka_source(topic, writer, **check_intervals_s)
    return consume_until(source, writer, lambda inputs: last_source in list_image_sources(inputs))


def list_image_sources(inputs):
    return [record.source for record in inputs if not isinstance(record, ReadFailure)]


def list_failure_reasons(inputs):
    return [record.reason for record in inputs if isinstance(record, ReadFailure)]
