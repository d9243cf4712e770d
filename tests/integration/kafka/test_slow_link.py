"""Sending and reading through a proxy that throttles or drops the connections."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from kafka import KafkaConsumer, KafkaProducer
from kafka.cluster import ClusterMetadata

from infra.harness.processes import wait_until
from infra.harness.proxies import ThrottlingProxy, run_server_thread
from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.logging import logger
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.domain.records import ImageRecord
from taxastream_services.kafka.feeder import DirectoryFeeder
from taxastream_services.kafka.sender import DeliveryLimits, RecordSender
from tests.support.kafka import consume_through_image

pytestmark = pytest.mark.timeout(120)
SHORT_LIMITS = DeliveryLimits(outage_timeout_s=1)


@pytest.fixture
def link_proxy(kafka_address, monkeypatch):
    """A proxy that all clients use, as if the broker advertised its port."""
    get_broker_metadata = ClusterMetadata.broker_metadata
    with run_server_thread(ThrottlingProxy(int(kafka_address.rpartition(":")[2]))) as proxy:

        def get_proxied_broker_metadata(cluster, node_id):
            broker = get_broker_metadata(cluster, node_id)
            if broker is not None:
                broker.port = proxy.server_address[1]
            return broker

        monkeypatch.setattr(ClusterMetadata, "broker_metadata", get_proxied_broker_metadata)
        yield proxy


def test_frame_that_takes_longer_than_every_timeout_is_transferred_once(
    topic, writer, link_proxy, monkeypatch
):
    frame = bytes(2**20)
    monkeypatch.setitem(KafkaProducer.DEFAULT_CONFIG, "request_timeout_ms", 500)
    monkeypatch.setitem(KafkaProducer.DEFAULT_CONFIG, "delivery_timeout_ms", 1000)
    monkeypatch.setitem(KafkaConsumer.DEFAULT_CONFIG, "request_timeout_ms", 1500)
    link_proxy.bytes_per_s = len(frame) / 2

    with closing(RecordSender(topic, limits=SHORT_LIMITS)) as sender:
        sender.send_records([ImageRecord("lake", "frame", frame)])

    assert len(frame) < link_proxy.uploaded_bytes < 1.1 * len(frame)
    (record,) = consume_through_image(topic, writer, "frame", stall_s=0.8)
    assert record.data == frame


def test_feeder_does_not_resend_what_arrived_before_an_outage(
    topic, admin, link_proxy, tmp_path, monkeypatch
):
    camera_directory = tmp_path / "camera"
    camera_directory.mkdir()
    for index in range(6):
        frame = encode_image(create_noise_image(index, (400, 300)), "BMP")
        (camera_directory / f"{index}.bmp").write_bytes(frame)
    (tmp_path / SETTINGS_FILE).write_text("watch_settle_s = 0.1")
    warnings = []
    monkeypatch.setattr(logger, "warning", warnings.append)
    link_proxy.bytes_per_s = 2**20
    stop_event = threading.Event()
    feeder = DirectoryFeeder(
        Workspace.open(tmp_path), [camera_directory], "lake", topic, limits=SHORT_LIMITS, retry_interval_s=0.1
    )

    with ThreadPoolExecutor(1) as pool:
        sent_count = pool.submit(feeder.feed_until_stopped, stop_event)
        try:
            wait_until(lambda: link_proxy.uploaded_bytes > 2.3 * len(frame), interval_s=0.01, timeout_s=60)
            link_proxy.is_link_down = True
            wait_until(lambda: warnings, timeout_s=60)
            link_proxy.is_link_down = False
            link_proxy.bytes_per_s = None
            wait_until(lambda: link_proxy.uploaded_bytes > 6 * len(frame), timeout_s=60)
        finally:
            stop_event.set()

    assert sent_count.result() == 6
    # The frame in transit may have arrived without its acknowledgement.
    assert topic.fetch_end_offsets(admin, [0])[0] in (6, 7)
