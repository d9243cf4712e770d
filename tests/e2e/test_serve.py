"""`taxastream serve` on a private Ray cluster, with every kind of input."""

import ipaddress
import json
import shutil
import signal
from contextlib import closing
from datetime import UTC, datetime
from http.client import HTTPConnection

import pytest
from kafka import KafkaProducer

from infra.harness.processes import has_process_exited, kill_process_tree, wait_until
from infra.local_kafka import find_free_port
from infra.simulated_files import create_noise_image, encode_image, write_ifcb_bin
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.storage.delta_tables import count_rows, open_table
from taxastream.survey import Selection, Survey
from tests.support.commands import invoke_command, start_command
from tests.support.models import write_synthetic_model
from tests.support.tables import query_rows

pytestmark = pytest.mark.ray

SETTINGS_TEMPLATE = """
watch_settle_s = 0.5
[serving]
batch_images = 16
embed = false
monitor = "{monitor_address}"
"""
UNCLASSIFIED_QUERY = "SELECT deployment FROM predictions WHERE label IS NULL"


def count_table_rows(workspace, table_name):
    table = open_table(Workspace.open(workspace).tables, table_name)
    return count_rows(table) if table else 0


def query_tuples(workspace, query):
    return [tuple(row.values()) for row in query_rows(workspace, query)]


def send_third_party_messages(kafka_address):
    """Send one valid image for the deployment `buoy`, and one message without a header."""
    meta = {"version": 1, "deployment": "buoy", "time": "2024-06-01T12:00:00+02:00", "sample": "cast-7"}
    messages = [(encode_image(create_noise_image()), [("meta", json.dumps(meta).encode())]), (b"junk", [])]
    with closing(KafkaProducer(bootstrap_servers=kafka_address)) as producer:
        for value, headers in messages:
            producer.send("taxastream-images", value, key=b"any", headers=headers).get()


def fetch_metric_lines(monitor_address):
    with closing(HTTPConnection(monitor_address)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()


def list_listening_addresses(processes):
    addresses = [
        ipaddress.ip_address(connection.laddr.ip)
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    return [getattr(address, "ipv4_mapped", None) or address for address in addresses]


def test_several_deployments_are_stored_once_through_one_service_despite_a_kill(
    kafka_address, workspace, simulated_lake, simulated_season, tmp_path
):
    monitor_address = f"127.0.0.1:{find_free_port()}"
    (workspace / SETTINGS_FILE).write_text(SETTINGS_TEMPLATE.format(monitor_address=monitor_address))
    invoke_command(workspace, "deployments", "set", "pond", "model=pond")
    invoke_command(workspace, "deployments", "set", "buoy", "model=late")
    season_directory = simulated_lake / "season"
    pond_directory = simulated_lake / "val"
    inbox = tmp_path / "inbox"
    inbox.mkdir()
    kafka_options = ["--kafka", kafka_address]
    pond_paths = list(pond_directory.glob("*/*"))
    lake_paths = [*simulated_season, *pond_directory.glob("dirt/*")]
    # The first bin has three images, and the third party sends one.
    expected_count = len(lake_paths) + len(pond_paths) + 4

    def is_everything_stored():
        return (
            count_table_rows(workspace, "predictions") >= expected_count
            and count_table_rows(workspace, "rejects")
            and count_table_rows(workspace, "samples") == 2
        )

    invoke_command(workspace, "feed", season_directory, "--deployment", "lake", *kafka_options)
    with start_command(workspace, "serve", *kafka_options) as service:
        wait_until(lambda: count_table_rows(workspace, "predictions"), service)
        kill_process_tree(service)

    invoke_command(workspace, "feed", season_directory, "--deployment", "lake", *kafka_options)
    write_ifcb_bin(tmp_path / "bins", "D20240501T100000_IFCB001", image_count=3)
    write_ifcb_bin(tmp_path / "bins", "D20240502T100000_IFCB001", image_count=0)
    invoke_command(workspace, "feed", tmp_path / "bins", "--deployment", "pier", *kafka_options)
    send_third_party_messages(kafka_address)
    with (
        start_command(
            workspace, "serve", *kafka_options, "--watch", inbox, "--deployment", "lake"
        ) as service,
        start_command(
            workspace, "feed", pond_directory, "--deployment", "pond", *kafka_options, "--watch"
        ) as feeder,
    ):
        shutil.copytree(season_directory, inbox / "again")
        shutil.copytree(pond_directory / "dirt", inbox / "new")
        wait_until(is_everything_stored, service, interval_s=0.25)
        wait_until(lambda: "Serving." in service.read_log(), service)
        assert query_tuples(workspace, UNCLASSIFIED_QUERY) == [("buoy",)]
        write_synthetic_model(workspace, "late")
        wait_until(
            lambda: "taxastream_backlog_images_total 1.0" in fetch_metric_lines(monitor_address),
            service,
            interval_s=0.5,
        )
        assert query_tuples(workspace, UNCLASSIFIED_QUERY) == []
        metric_lines = fetch_metric_lines(monitor_address)
        service_processes = [service, *service.children(recursive=True)]
        listening_addresses = list_listening_addresses(service_processes)
        for process in (feeder, service):
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 0
        wait_until(lambda: all(map(has_process_exited, service_processes)), timeout_s=30)

    assert {'taxastream_images_total{outcome="rejected"} 1.0', "taxastream_healthy 1.0"} <= set(metric_lines)
    assert {address.is_loopback for address in listening_addresses} == {True}
    stored_files = query_tuples(
        workspace,
        "SELECT deployment, parse_filename(source) FROM predictions WHERE deployment NOT IN ('buoy', 'pier')",
    )
    sent_files = [("lake", path.name) for path in lake_paths] + [("pond", path.name) for path in pond_paths]
    assert sorted(stored_files) == sorted(sent_files)
    assert query_tuples(workspace, "SELECT image_id FROM images ORDER BY 1") == query_tuples(
        workspace, "SELECT image_id FROM predictions ORDER BY 1"
    )
    assert query_tuples(
        workspace, "SELECT DISTINCT deployment, label IN ('flea', 'speck') FROM predictions ORDER BY 1"
    ) == [("buoy", False), ("lake", False), ("pier", False), ("pond", True)]
    pier_counts = Survey(workspace).counts(Selection(deployments=["pier"]))
    daily_totals = pier_counts.group_by("period", use_threads=False).aggregate([("abundance", "sum")])
    assert daily_totals["abundance_sum"].to_pylist() == pytest.approx([750, 0])
    assert query_tuples(
        workspace, "SELECT captured_at, sample_id FROM predictions WHERE deployment = 'buoy'"
    ) == [(datetime(2024, 6, 1, 10, tzinfo=UTC), "cast-7")]
    assert query_tuples(workspace, "SELECT reason, bytes FROM open_rejects") == [
        ("the message has no meta header", b"junk")
    ]
