"""Runs `taxastream serve` as a user would, and measures it from outside."""

import signal
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.domain.records import AnyInputRecord
from taxastream.sources.files import read_image_file
from taxastream.storage.query import run_query
from taxastream.storage.repository_set import RepositorySet
from taxastream_services.kafka.sender import RecordSender
from taxastream_services.kafka.topic import Topic

# Batches overlap, so the first and last commits follow each other faster than the rest.
_EDGE_COMMIT_COUNT = 3
_MEMORY_SAMPLE_INTERVAL_S = 5
_READER_POLL_INTERVAL_S = 0.05
_LIVE_IMAGES_PER_S = 10
_ROW_COUNT_QUERY = """
SELECT count(*) AS row_count, count(DISTINCT image_id) AS id_count
FROM predictions WHERE deployment LIKE 'round-%'
"""


@dataclass(frozen=True)
class BacklogResult:
    images_per_s: float
    memory_samples_gb: list[float]
    """The PSS of all the service's processes together, every few seconds from the first commit on."""


@dataclass(frozen=True)
class LiveFeedResult:
    latencies_s: np.ndarray
    """Per image, from sending until a reader sees its row."""
    idle_core_count: float


def send_backlog(workspace: Workspace, broker_address: str, paths: Sequence[Path], image_count: int) -> None:
    with _open_sender(workspace, broker_address) as sender:
        sender.send_records(_generate_distinct_records(paths, image_count))


def measure_backlog_processing(workspace: Workspace, broker_address: str, image_count: int) -> BacklogResult:
    """Serve until the `image_count` messages in the topic are stored, and check that each became one row."""
    predictions = _open_predictions(workspace)
    first_version = predictions.version()
    earlier_row_count = predictions.count()
    memory_samples_gb = []
    with _run_service(workspace, broker_address) as service:
        while predictions.count() < earlier_row_count + image_count:
            if service.poll() is not None:
                sys.exit("The service exited before it had stored every image.")
            time.sleep(_MEMORY_SAMPLE_INTERVAL_S)
            predictions.update_incremental()
            if predictions.count() > earlier_row_count:
                memory_bytes = _sum_over_process_tree(service, lambda process: process.memory_full_info().pss)
                memory_samples_gb.append(memory_bytes / 1e9)
    (counts,) = run_query(workspace, _ROW_COUNT_QUERY).to_pylist()
    if counts != {"row_count": image_count, "id_count": image_count}:
        sys.exit(f"The table does not hold each of {image_count} images once: {counts}")
    return BacklogResult(_compute_commit_rate(predictions, first_version), memory_samples_gb)


def _compute_commit_rate(predictions: DeltaTable, first_version: int) -> float:
    """Return the rows per second after `first_version`, from the times of the commits in the Delta log."""
    commits = sorted(
        (entry["timestamp"] / 1000, entry["operationMetrics"]["num_added_rows"])
        for entry in predictions.history(predictions.version() - first_version)
        if entry["operation"] == "WRITE" and entry["operationMetrics"]["num_added_rows"]
    )
    commit_times_s, row_counts = zip(*commits[_EDGE_COMMIT_COUNT:-_EDGE_COMMIT_COUNT], strict=True)
    return sum(row_counts[1:]) / (commit_times_s[-1] - commit_times_s[0])


def measure_live_feed(
    workspace: Workspace, broker_address: str, paths: Sequence[Path], duration_s: int
) -> LiveFeedResult:
    """Send 10 images a second for `duration_s`, and then leave the service idle for half as long."""
    predictions = _open_predictions(workspace)
    warm_up_record, *records = [
        replace(record, source=f"{index}/{record.file_name}")
        for index, record in enumerate(_generate_distinct_records(paths, 1 + duration_s * _LIVE_IMAGES_PER_S))
    ]
    with (
        _open_sender(workspace, broker_address) as sender,
        _run_service(workspace, broker_address) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        sender.send_records([warm_up_record])
        _poll_row_visibility_times(predictions, row_count=1)
        reader = pool.submit(_poll_row_visibility_times, predictions, 1 + len(records))
        started_at = time.monotonic()
        send_times = {}
        for index, record in enumerate(records):
            send_times[record.source] = started_at + index / _LIVE_IMAGES_PER_S
            time.sleep(max(0, send_times[record.source] - time.monotonic()))
            sender.send_records([record])
        visibility_times = reader.result()
        idle_core_count = _measure_cores_in_use(service, duration_s / 2)
    latencies_s = np.array([visibility_times[source] - sent_at for source, sent_at in send_times.items()])
    return LiveFeedResult(latencies_s, idle_core_count)


def _poll_row_visibility_times(predictions: DeltaTable, row_count: int) -> dict[str, float]:
    """Poll until the table has `row_count` rows, and return when each `source` first appeared."""
    visibility_times: dict[str, float] = {}
    scanned_version = -1
    while len(visibility_times) < row_count:
        time.sleep(_READER_POLL_INTERVAL_S)
        predictions.update_incremental()
        if predictions.version() != scanned_version:
            scanned_version = predictions.version()
            sources = pa.table(predictions.scan(columns=["source"]))["source"]
            now = time.monotonic()
            for source in sources.to_pylist():
                visibility_times.setdefault(source, now)
    return visibility_times


def _measure_cores_in_use(service: psutil.Process, duration_s: float) -> float:
    def get_cpu_time_s(process: psutil.Process) -> float:
        cpu_times = process.cpu_times()
        return cpu_times.user + cpu_times.system

    earlier_cpu_time_s = _sum_over_process_tree(service, get_cpu_time_s)
    time.sleep(duration_s)
    return (_sum_over_process_tree(service, get_cpu_time_s) - earlier_cpu_time_s) / duration_s


def _sum_over_process_tree(root: psutil.Process, measure: Callable[[psutil.Process], float]) -> float:
    total = 0.0
    for process in [root, *root.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def _generate_distinct_records(paths: Sequence[Path], image_count: int) -> Iterator[AnyInputRecord]:
    """Cycle through `paths` under a new deployment in each round, so that every image has a new id."""
    for index, path in enumerate(islice(cycle(paths), image_count)):
        yield read_image_file(path, f"round-{index // len(paths)}")


def _open_sender(workspace: Workspace, broker_address: str) -> closing[RecordSender]:
    return closing(RecordSender(Topic.from_address(broker_address, workspace.settings.kafka)))


def _open_predictions(workspace: Workspace) -> DeltaTable:
    """Create the tables if necessary, and return a separate reader of `predictions`."""
    RepositorySet(workspace.tables)
    return DeltaTable(workspace.tables / "predictions")


@contextmanager
def _run_service(workspace: Workspace, broker_address: str) -> Generator[psutil.Popen]:
    program = [sys.executable, "-m", "taxastream_services", "--workspace", str(workspace.root)]
    with psutil.Popen([*program, "serve", "--kafka", broker_address]) as service:
        try:
            yield service
        finally:
            service.send_signal(signal.SIGTERM)
