"""What 0.1.0 stored opens whole, and its documented commands and calls give the results that they gave."""

import hashlib
import json
import logging
import lzma
import os
import re
import shutil
import sqlite3
import tarfile
import threading
from contextlib import chdir, closing
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from kafka import KafkaProducer

from taxastream.alerts.checker import check_alerts
from taxastream.core.settings import KafkaSettings
from taxastream.core.workspace import Workspace
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.runner import run_pipeline
from taxastream.sources.journal import open_journal
from taxastream.sources.watcher import DirectoryWatcher
from taxastream.storage.writer import BatchWriter
from taxastream_services.kafka.source import KafkaSource
from taxastream_services.kafka.topic import Topic
from tests.integration.released import calls
from tests.integration.released.corrections import apply_corrections, renumber_occurrences
from tests.support.tables import query_rows

_DIRECTORY = Path(__file__).parent
RECORDED = apply_corrections(json.loads(lzma.decompress((_DIRECTORY / "0.1.0.json.xz").read_bytes())))
VARIABLES = RECORDED["variables"]


def extract_fixture(root):
    with tarfile.open(_DIRECTORY / "0.1.0.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="module")
def compiled_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("compiled")


@pytest.fixture
def root(tmp_path, compiled_directory):
    """A new copy of the fixture. The copies share their compiled models, which take seconds to build."""
    cache = open_workspace(extract_fixture(tmp_path)).cache
    cache.mkdir()
    (cache / "compiled").symlink_to(compiled_directory)
    return tmp_path


@pytest.fixture(scope="module")
def shared_root(tmp_path_factory):
    """For queries, which do not write, and so read the tables in format 1."""
    return extract_fixture(tmp_path_factory.mktemp("released"))


def open_workspace(root):
    return Workspace.open(root / calls.WORKSPACE)


def assert_matches(actual, expected, path=""):
    """Columns and keys may have been added. Rows, and the order of the recorded columns, may not change."""
    if isinstance(expected, dict):
        assert [key for key in actual if key in expected] == list(expected), path
        for key, value in expected.items():
            assert_matches(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_matches(actual[index], value, f"{path}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-6), path
    else:
        assert actual == expected, path


def test_the_fixture_has_every_table_and_no_absolute_path(root):
    tables = {path.name for path in open_workspace(root).tables.glob("[!.]*")}
    assert tables == {*calls.TABLES, "images"} - {"current_labels", "open_rejects"}
    for file in filter(Path.is_file, root.rglob("*")):
        content = (
            str(pq.read_table(file).to_pylist()).encode() if file.suffix == ".parquet" else file.read_bytes()
        )
        assert not re.search(rb"/(tmp|home|root|var|Users)/|/fixture/", content), file


def test_every_command_still_takes_its_options():
    options = calls.list_options()
    for command, expected in RECORDED["options"].items():
        assert set(expected) <= set(options[command]), command


@pytest.mark.parametrize("command", calls.QUERIES)
def test_a_query_gives_its_recorded_rows(shared_root, command):
    assert_matches(calls.run_command(shared_root, command, VARIABLES), RECORDED["queries"][command])


def test_the_migration_keeps_every_row_and_verify_finds_no_damage(root):
    BatchWriter(open_workspace(root).tables)
    for command in calls.QUERIES:
        if command.startswith("sql"):
            assert_matches(calls.run_command(root, command, VARIABLES), RECORDED["queries"][command])
    calls.run_command(root, "verify", VARIABLES)


@pytest.mark.parametrize("command", calls.EXPORTS)
def test_an_export_writes_its_recorded_tables(root, command):
    assert_matches(renumber_occurrences(calls.run_export(root, command)), RECORDED["exports"][command])


def test_the_python_calls_give_their_recorded_results(root):
    assert_matches(calls.run_python_calls(root, VARIABLES), RECORDED["python"])


def test_the_commands_that_write_have_their_recorded_effects(root):
    for command, expected in zip(calls.UPDATES, RECORDED["updates"], strict=True):
        assert_matches(calls.run_command(root, command, VARIABLES), expected, command)


def test_the_model_gives_its_stored_labels_again(root):
    for command in ("models rollback", "classify inputs/watched --deployment again"):
        calls.run_command(root, command, VARIABLES)
    pairs = query_rows(
        root / calls.WORKSPACE,
        """SELECT old.label = new.label AS is_same, abs(old.confidence - new.confidence) AS difference
           FROM predictions old
           JOIN predictions new ON parse_filename(old.source) = parse_filename(new.source)
           WHERE old.deployment = 'lake' AND new.deployment = 'again' AND old.confidence > 0.8""",
    )
    assert len(pairs) > 50
    assert all(pair["is_same"] for pair in pairs)
    # Another processor may run the members in another precision.
    assert sum(pair["difference"] for pair in pairs) / len(pairs) < 0.02


def test_the_alert_state_is_read_and_no_alert_is_raised_twice(root, caplog):
    workspace = open_workspace(root)
    expected_alerts = query_rows(workspace.root, "SELECT alert_id, cleared_at FROM alerts ORDER BY ALL")
    assert expected_alerts
    with caplog.at_level(logging.WARNING, "taxastream"):
        check_alerts(workspace, datetime.fromisoformat(VARIABLES["alerts_checked_at"]) + timedelta(hours=1))
    assert "damaged" not in caplog.text
    assert (
        query_rows(workspace.root, "SELECT alert_id, cleared_at FROM alerts ORDER BY ALL") == expected_alerts
    )


def test_a_watch_resumes_from_its_journal(root):
    workspace = open_workspace(root)
    directories = [root / "inputs" / "watched"]
    writer = BatchWriter(workspace.tables)
    # A journal's name and rows hold absolute paths, so they are completed here, as 0.1.0 formed them.
    name = hashlib.sha256(
        json.dumps([1, [str(directories[0])], "lake", writer.table_id]).encode()
    ).hexdigest()[:16]
    (workspace.cache / "watched").mkdir(parents=True)
    journal_file = shutil.copy(root / "watch-journal.sqlite", workspace.cache / "watched" / f"{name}.sqlite")
    with closing(sqlite3.connect(journal_file, autocommit=True)) as database:
        database.execute("UPDATE files SET path = CAST(? || path AS BLOB)", [os.fsencode(f"{root}/")])
    new_file = Path(shutil.copy(min((root / "inputs" / "later").glob("*/*")), directories[0]))

    with open_journal(workspace.cache, directories, "lake", writer.table_id) as journal:
        watcher = DirectoryWatcher(
            directories,
            "lake",
            workspace.settings,
            journal,
            threading.Event(),
            confirmed_batch=writer.get_next_offset(journal.offset_key),
        )
        batch = next(batch for batch in watcher.read_batches() if batch.records)

    assert [record.file_name for record in batch.inputs] == [new_file.name]


def test_its_kafka_messages_stream_into_it_once(root, kafka_address):
    workspace = open_workspace(root)
    topic = Topic.from_address(kafka_address, KafkaSettings(topic="released-0.1.0"))
    topic.ensure_exists()
    with closing(KafkaProducer(bootstrap_servers=kafka_address)) as producer:
        for message in json.loads((root / "kafka-messages.json").read_text()):
            value = bytes.fromhex(message["value"])
            key = bytes.fromhex(message["key"])
            producer.send(topic.name, value, key, [("meta", message["meta"].encode())]).get()
    writer = BatchWriter(workspace.tables)
    metrics = PipelineMetrics()
    stop_event = threading.Event()

    def read_until_all_are_stored():
        for batch in KafkaSource(topic, writer, workspace.settings.serving, stop_event).read_batches():
            yield batch
            input_count = metrics.classified_count + metrics.already_stored_count + metrics.rejected_count
            if metrics.sample_count == 2 and input_count >= 6:
                stop_event.set()

    with chdir(root):
        classifier = BatchClassifier(workspace, "default")
        run_pipeline(read_until_all_are_stored(), classifier.classify_records, writer, metrics)

    assert (metrics.classified_count, metrics.already_stored_count, metrics.rejected_count) == (3, 3, 0)
    assert {key: writer.get_next_offset(key) for key in VARIABLES["offsets"]} == VARIABLES["offsets"]
    counts = calls.run_command(root, "counts --by sample --sparse --deployment pier", VARIABLES)
    assert [(row["taxon"], row["abundance"]) for row in counts if row["period"] == "cast-2"] == [
        ("asterionella", 200),
        ("daphnia", 200),
    ]
    assert query_rows(
        workspace.root, "SELECT count(*) AS n FROM current_labels WHERE label = 'cyclops' AND origin = 'file'"
    ) == [{"n": 2}]
