"""The four measurements, each on its own copy of a model and its own topic, and their simulated inputs."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import duckdb
import numpy as np
import pyarrow as pa
from deltalake import write_deltalake
from PIL import Image

from benchmarks.speed import baselines
from benchmarks.speed.service_runs import measure_backlog_processing, measure_live_feed, send_backlog
from taxastream.core.hardware import count_cpu_cores
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.inference.cascade import Route
from taxastream.pipeline.identification import identify_record
from taxastream.sources.files import find_images, format_source, read_image_file
from taxastream.storage.query import run_query
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import SCHEMAS

_DISTINCT_FRAME_COUNT = 96
_FRAME_SIZE_PX = (3264, 2448)
_ROWS_PER_FILE = 50_000
_SIMULATED_IDS_QUERY = """
SELECT strftime($first_time + ($last_time - $first_time) * (range / $row_count), '%Y%m%dT%H%M%S-')
           || md5(range::TEXT) AS image_id,
       'simulated' AS deployment
FROM range($start_index, $end_index)
"""


@dataclass(frozen=True)
class _CropBaselines:
    paper_rate: float
    full_ensemble_rate: float
    full_ensemble_labels: list[str]
    decoded_cascade_rate: float


class SpeedBenchmark:
    """Each baseline runs before and after the service, because a machine's speed drifts."""

    def __init__(
        self, crops_directory: Path, crops_workspace_root: Path, scratch_directory: Path, broker_address: str
    ) -> None:
        self._crop_paths = find_images(crops_directory)
        self._crops_workspace_root = crops_workspace_root
        self._scratch_directory = scratch_directory
        self._broker_address = broker_address

    def report_crop_throughput(self, image_count: int) -> None:
        workspace = self._copy_workspace(self._crops_workspace_root, "backlog")
        send_backlog(workspace, self._broker_address, self._crop_paths, image_count)
        before = self._measure_crop_baselines(workspace)
        result = measure_backlog_processing(workspace, self._broker_address, image_count)
        after = self._measure_crop_baselines(workspace)
        baseline_rates = {
            "The paper's pipeline": (before.paper_rate, after.paper_rate),
            "Every member and view in OpenVINO": (before.full_ensemble_rate, after.full_ensemble_rate),
            "The cascade alone": (before.decoded_cascade_rate, after.decoded_cascade_rate),
        }
        for baseline_name, rates in baseline_rates.items():
            print_rate_comparison(baseline_name, rates, result.images_per_s)
        self._print_label_statistics(workspace, before.full_ensemble_labels)
        fifths = np.array_split(result.memory_samples_gb, 5)
        peaks = ", ".join(f"{samples_gb.max():.2f}" for samples_gb in fifths if len(samples_gb))
        print(f"Peak GB in each fifth of {image_count:,} images: {peaks}")

    def report_frame_throughput(self, frames_directory: Path, workspace_root: Path, image_count: int) -> None:
        workspace = self._copy_workspace(workspace_root, "frames")
        small_paths = find_images(frames_directory)
        step = max(1, len(small_paths) // _DISTINCT_FRAME_COUNT)
        paths = write_enlarged_frames(small_paths[::step], self._scratch_directory / "large")
        send_backlog(workspace, self._broker_address, paths, image_count)

        def measure_baseline_rates() -> list[float]:
            return [
                call_in_new_process(baselines.measure_torchvision_rate, workspace, paths, reader_count)
                for reader_count in (1, count_cpu_cores())
            ]

        rates_before = measure_baseline_rates()
        result = measure_backlog_processing(workspace, self._broker_address, image_count)
        rates_after = measure_baseline_rates()
        single_reader_rates, threaded_rates = zip(rates_before, rates_after, strict=True)
        print_rate_comparison("A PIL and torchvision loop", single_reader_rates, result.images_per_s)
        print_rate_comparison("That loop, reading on every core", threaded_rates, result.images_per_s)
        size_mb = mean(path.stat().st_size for path in paths) / 1e6
        print(f"Frames of {size_mb:.1f} MB; peak {max(result.memory_samples_gb):.2f} GB")

    def report_live_latency(self, duration_s: int) -> None:
        workspace = self._copy_workspace(self._crops_workspace_root, "live")
        shuffled_paths = list(np.random.default_rng(0).permutation(self._crop_paths))
        result = measure_live_feed(workspace, self._broker_address, shuffled_paths, duration_s)
        median_s, p99_s, max_s = np.quantile(result.latencies_s, [0.5, 0.99, 1])
        print(f"Seconds until queryable: median {median_s:.2f}, 99% {p99_s:.2f}, maximum {max_s:.2f}")
        print(f"Cores in use when idle: {result.idle_core_count:.3f}")

    def report_large_table_throughput(self, row_count: int, image_count: int) -> None:
        workspace = self._copy_workspace(self._crops_workspace_root, "table")
        capture_times = [
            identify_record(read_image_file(path, "")).metadata.time for path in self._crop_paths
        ]
        naive_times = [time.replace(tzinfo=None) for time in capture_times if time] or [datetime(2020, 1, 1)]
        write_simulated_rows(workspace, row_count, min(naive_times), max(naive_times))
        send_backlog(workspace, self._broker_address, self._crop_paths, image_count)

        def measure_empty_table_rate(copy_name: str) -> float:
            empty_workspace = self._copy_workspace(self._crops_workspace_root, copy_name, topic_name="table")
            return measure_backlog_processing(empty_workspace, self._broker_address, image_count).images_per_s

        rate_before = measure_empty_table_rate("before")
        result = measure_backlog_processing(workspace, self._broker_address, image_count)
        rate_after = measure_empty_table_rate("after")
        baseline_name = f"Empty tables, against {row_count:,} rows"
        print_rate_comparison(baseline_name, [rate_before, rate_after], result.images_per_s)
        print(f"Peak with those rows: {max(result.memory_samples_gb):.2f} GB")

    def _measure_crop_baselines(self, workspace: Workspace) -> _CropBaselines:
        paths = self._crop_paths
        paper_rate = call_in_new_process(baselines.measure_paper_pipeline_rate, paths)
        full_ensemble_rate, labels = call_in_new_process(
            baselines.measure_full_ensemble_rate, workspace, paths
        )
        decoded_cascade_rate = call_in_new_process(baselines.measure_decoded_cascade_rate, workspace, paths)
        return _CropBaselines(paper_rate, full_ensemble_rate, labels, decoded_cascade_rate)

    def _print_label_statistics(self, workspace: Workspace, full_ensemble_labels: Sequence[str]) -> None:
        """Compare the first round's stored labels with the full ensemble's and the true ones."""
        query = "SELECT source, label, route FROM predictions WHERE deployment = 'round-0'"
        rows = run_query(workspace, query).to_pylist()
        labels_by_source = dict(zip(map(format_source, self._crop_paths), full_ensemble_labels, strict=True))
        print(f"The same labels: {mean(row['label'] == labels_by_source[row['source']] for row in rows):.2%}")
        print(f"Accuracy: {mean(row['label'] == Path(row['source']).parent.name for row in rows):.4f}")
        print(f"Early exits: {mean(row['route'] == Route.EARLY_EXIT for row in rows):.1%}")

    def _copy_workspace(self, original_root: Path, copy_name: str, topic_name: str = "") -> Workspace:
        """Copy the models and the cache. The copy's topic is `topic_name`, or else `copy_name`."""
        # Compiling in the original's cache keeps that time out of this run and the next.
        call_in_new_process(baselines.compile_default_model, Workspace.open(original_root))
        root = self._scratch_directory / copy_name
        for directory_name in ("models", "cache"):
            shutil.copytree(original_root / directory_name, root / directory_name)
        (root / SETTINGS_FILE).write_text(f'kafka.topic = "{topic_name or copy_name}"')
        return Workspace.open(root)


def call_in_new_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Return the function's result. Its threads and memory are gone before the next measurement starts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_rate_comparison(baseline_name: str, baseline_rates: Sequence[float], service_rate: float) -> None:
    rates = " and ".join(f"{rate:.4g}" for rate in baseline_rates)
    ratio = service_rate / mean(baseline_rates)
    print(f"{baseline_name}: {rates} a second; the service {service_rate:.4g}, {ratio:.3g} times their mean")


def write_enlarged_frames(small_paths: Sequence[Path], output_directory: Path) -> list[Path]:
    """Enlarge frames to 8 megapixels, with noise that makes the files as large as a camera's."""
    output_directory.mkdir()
    width, height = _FRAME_SIZE_PX
    noise = np.random.default_rng(0).normal(0, 5, (height, width, 1)).astype(np.int16)
    for index, path in enumerate(small_paths):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB").resize(_FRAME_SIZE_PX)) + noise
        frame = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        frame.save(output_directory / f"{index}.jpg", quality=88)
    return sorted(output_directory.iterdir())


def write_simulated_rows(
    workspace: Workspace, row_count: int, first_time: datetime, last_time: datetime
) -> None:
    """Fill `images` and `predictions` with ids over the whole period, so that no file can be pruned."""
    RepositorySet(workspace.tables)
    for start_index in range(0, row_count, _ROWS_PER_FILE):
        parameters = {
            "first_time": first_time,
            "last_time": last_time,
            "row_count": row_count,
            "start_index": start_index,
            "end_index": min(row_count, start_index + _ROWS_PER_FILE),
        }
        ids = duckdb.sql(_SIMULATED_IDS_QUERY, params=parameters).to_arrow_table()
        for table_name in ("images", "predictions"):
            schema = SCHEMAS[table_name]
            columns = [
                ids[field.name] if field.name in ids.column_names else pa.nulls(len(ids), field.type)
                for field in schema
            ]
            write_deltalake(workspace.tables / table_name, pa.table(columns, schema=schema), mode="append")
