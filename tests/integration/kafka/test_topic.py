import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import ConfigResource

from infra.harness.processes import wait_until
from taxastream.core.logging import logger
from taxastream.domain.records import ImageRecord, ReadFailure
from taxastream.errors import UserError
from taxastream_services.kafka.feeder import feed_records
from taxastream_services.kafka.topic import BrokerError, Topic
from tests.support.kafka import (
    consume_through_image,
    create_kafka_source,
    list_image_sources,
    open_plain_producer,
    send_images,
)

pytestmark = pytest.mark.timeout(120)
DAY_MS = 86_400_000


def create_topic_with_configs(admin, topic, configs):
    admin.create_topics({topic.name: {"configs": configs}}, wait_for_metadata=True)


def fetch_durability_config_values(admin, topic):
    names = ["message.timestamp.type", "flush.messages", "min.insync.replicas"]
    configs = admin.describe_configs([ConfigResource("topic", topic.name, names)], config_filter="all")
    return [configs["topic"][topic.name][name]["value"] for name in names]


def test_compacted_topic_is_refused(topic, admin):
    create_topic_with_configs(admin, topic, {"cleanup.policy": "compact"})

    with pytest.raises(UserError, match="is compacted"):
        topic.ensure_exists()


def test_new_topic_has_three_replicas_given_enough_brokers(topic, monkeypatch):
    monkeypatch.setattr(KafkaAdminClient, "describe_cluster", lambda _: {"brokers": range(5)})

    with pytest.raises(BrokerError, match="replication factor of 3"):
        topic.ensure_exists()


def test_no_client_makes_the_broker_create_a_missing_topic(topic, admin, writer, monkeypatch):
    monkeypatch.setattr(Topic, "ensure_exists", lambda _: "the id of a topic that was just deleted")
    monkeypatch.setitem(KafkaProducer.DEFAULT_CONFIG, "max_block_ms", 1000)

    with pytest.raises(BrokerError):
        send_images(topic, "a")
    with closing(create_kafka_source(topic, writer).read_batches()) as batches:
        next(batches)

    assert topic.name not in admin.list_topics()


@pytest.mark.parametrize(
    ("existing_configs", "expected_flush_count"),
    [
        pytest.param(None, "1", id="new"),
        pytest.param({"retention.ms": str(90 * DAY_MS)}, "1", id="released"),
        pytest.param({"flush.messages": "500"}, "500", id="tuned"),
    ],
)
def test_topic_uses_the_broker_clock_and_flushes(topic, admin, existing_configs, expected_flush_count):
    if existing_configs:
        create_topic_with_configs(admin, topic, existing_configs)

    topic.ensure_exists()

    expected_values = ["LogAppendTime", expected_flush_count, "1"]
    wait_until(lambda: fetch_durability_config_values(admin, topic) == expected_values, timeout_s=20)
    with open_plain_producer(topic) as producer:
        for clock_error_ms in (DAY_MS, -100 * DAY_MS):
            now_ms = int(time.time() * 1000)
            metadata = producer.send(topic.name, b"x", timestamp_ms=now_ms + clock_error_ms).get()
            assert metadata.timestamp == pytest.approx(now_ms, abs=600_000)


def test_unalterable_topic_gets_one_warning_and_messages_without_timestamps(topic, admin, monkeypatch):
    warnings = []
    create_topic_with_configs(admin, topic, {})
    refusal = {"topic": {topic.name: "TopicAuthorizationFailedError"}}
    monkeypatch.setattr(KafkaAdminClient, "alter_configs", lambda *_, **__: refusal)
    monkeypatch.setattr(logger, "warning", warnings.append)

    send_images(topic, "a")
    send_images(topic, "b")

    with closing(KafkaConsumer(topic.name, **topic.client_options, auto_offset_reset="earliest")) as consumer:
        assert next(consumer).timestamp == -1
    (warning,) = warnings
    assert "message.timestamp.type=LogAppendTime" in warning


def test_only_images_too_large_for_the_topic_become_rejects(topic, admin, writer):
    create_topic_with_configs(admin, topic, {"max.message.bytes": "100000"})
    sizes_by_source = {"a": 10, "large": 2**20, "b": 10, "c": 90_000, "d": 90_000, "medium": 120_000, "e": 10}
    records = [ImageRecord("lake", source, bytes(size)) for source, size in sizes_by_source.items()]

    with pytest.raises(UserError, match="refused 2 images as too large, such as large"):
        feed_records(topic, records)
    send_images(topic, "f")

    inputs = consume_through_image(topic, writer, "f")
    rejects = [record for record in inputs if isinstance(record, ReadFailure)]
    assert list_image_sources(inputs) == list("abcdef")
    assert [(reject.source, reject.data) for reject in rejects] == [("large", b""), ("medium", b"")]
    assert "max.message.bytes is too small" in rejects[0].reason
