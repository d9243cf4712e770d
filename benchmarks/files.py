"""Times each reader and each export on simulated inputs, at a typical size and at ten times that.

Only the workspace's models are used, and it is not changed. A ratio over 10 indicates superlinear cost.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pyarrow as pa

from infra.simulated_files import (
    create_exif,
    create_noise_image,
    encode_image,
    write_detector_file,
    write_ecotaxa_table,
    write_ifcb_bin,
)
from taxastream import exports
from taxastream.catalog.deployment_sheet import read_deployment_sheet
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.domain.records import CAMERA, SampleRecord, build_clock_columns
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.identification import identify_record
from taxastream.review.label_import import import_labels
from taxastream.sources.scanner import InputScanner
from taxastream.storage.schemas import IMAGES, PREDICTIONS
from taxastream.storage.writer import BatchRows, BatchWriter
from taxastream.training.inputs import read_examples

_JPEG = encode_image(create_noise_image(), exif=create_exif("2024:05:01 10:00:00"))
_START_TIME = datetime(2024, 5, 1)
_IMAGES_PER_SAMPLE = 1000
_FRAMES_PER_CARD = 100
_ROWS_PER_COMMIT = 5000
_EXPORT_FORMATS = ("dwca", "camtrap_dp", "ecotaxa", "megadetector")
_DATASET_TOML = """title = "Simulated"
description = "Simulated."
license = "CC0-1.0"
sampling_design = "targeted"
capture_method = "activityDetection"
contact.organization = "Simulated"
"""

type InputWriter = Callable[[Path, int], None]
type Job = Callable[[Path], object]


class JobCost(NamedTuple):
    cpu_s: float
    added_peak_mb: float


def format_frame_path(frame_index: int) -> str:
    """Return a relative path whose file name repeats on every card."""
    card_index, index_on_card = divmod(frame_index, _FRAMES_PER_CARD)
    return f"card{card_index}/IMG{index_on_card}.JPG"


def compute_frame_time(frame_index: int) -> datetime:
    return _START_TIME + timedelta(minutes=7 * frame_index)


def write_identical_jpegs(directory: Path, relative_paths: Iterable[str]) -> None:
    for relative_path in relative_paths:
        file = directory / relative_path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(_JPEG)


def write_text_table(file: Path, header: str, lines: Iterable[str]) -> None:
    file.write_text("\n".join([header, *lines]) + "\n")


def write_camera_frames(directory: Path, image_count: int) -> None:
    write_identical_jpegs(directory, map(format_frame_path, range(image_count)))


def write_zipped_frames(directory: Path, image_count: int) -> None:
    cards_directory = directory / "cards"
    write_camera_frames(cards_directory, image_count)
    shutil.make_archive(str(cards_directory), "zip", cards_directory)
    shutil.rmtree(cards_directory)


def write_spc_images(directory: Path, image_count: int) -> None:
    file_names = (
        f"SPCP2-{1_500_000_000 + index}-{index}-000-10-10-40-30.jpg" for index in range(image_count)
    )
    write_identical_jpegs(directory, file_names)


def write_ifcb_bins(directory: Path, image_count: int) -> None:
    for indexes in batched(range(image_count), _IMAGES_PER_SAMPLE, strict=False):
        write_ifcb_bin(directory, f"D{compute_frame_time(indexes[0]):%Y%m%dT%H%M%S}_IFCB001", len(indexes))


def write_ecotaxa_export(directory: Path, image_count: int) -> None:
    features = {f"object_feature{index}": 1.2345 for index in range(60)}
    objects = [{"sample_id": f"net{index // _IMAGES_PER_SAMPLE}"} for index in range(image_count)]
    write_ecotaxa_table(directory, objects, object_area=120, acq_sub_part=8, sample_tot_vol=20, **features)


def write_flowcam_run(directory: Path, image_count: int) -> None:
    """Write collages with 10 x 10 particles each, and their list."""
    for collage_index in range(image_count // 100 + 1):
        create_noise_image(collage_index, (400, 300)).save(directory / f"run_{collage_index}.tif")
    field_names = ["id", "collage_file", "image_x", "image_y", "image_w", "image_h", "timestamp"]
    header = "\n".join(["017", f"num-fields|{len(field_names)}", *(f"{name}|string" for name in field_names)])
    lines = (
        f"{index}|run_{index // 100}.tif|{index % 10 * 40}|{index // 10 % 10 * 30}|40|30|{_START_TIME}"
        for index in range(image_count)
    )
    write_text_table(directory / "run.lst", header, lines)


def write_camtrap_dp_package(directory: Path, image_count: int) -> None:
    write_camera_frames(directory, image_count)
    deployment_lines = []
    media_lines = []
    observation_lines = []
    for index in range(image_count):
        deployment = f"d{index // _FRAMES_PER_CARD}"
        timestamp = f"{compute_frame_time(index).isoformat()}Z"
        if index % _FRAMES_PER_CARD == 0:
            deployment_lines.append(f"{deployment},46,9,{timestamp},2030-01-01T00:00:00Z")
        media_lines.append(f"m{index},{deployment},{timestamp},{format_frame_path(index)}")
        observation_lines.append(f"{deployment},{timestamp},{timestamp},event,animal,Vulpes vulpes")
    tables = {
        "deployments": ("deploymentID,latitude,longitude,deploymentStart,deploymentEnd", deployment_lines),
        "media": ("mediaID,deploymentID,timestamp,filePath", media_lines),
        "observations": (
            "deploymentID,eventStart,eventEnd,observationLevel,observationType,scientificName",
            observation_lines,
        ),
    }
    for table_name, (header, lines) in tables.items():
        write_text_table(directory / f"{table_name}.csv", header, lines)
    resources = [{"name": table_name, "path": f"{table_name}.csv"} for table_name in tables]
    (directory / "datapackage.json").write_text(json.dumps({"resources": resources}))


def write_frames_with_detector_file(directory: Path, image_count: int) -> None:
    """The detector's paths are absolute and from another machine, so frames are matched by path suffix."""
    write_camera_frames(directory / "survey" / "2024", image_count)
    detections = [(1, 0.9), (1, 0.05), (2, 0.02)]
    detections_by_frame = {f"D:/cards/{format_frame_path(index)}": detections for index in range(image_count)}
    write_detector_file(directory / "md.json", detections_by_frame)


def write_frames_with_training_list(directory: Path, image_count: int) -> None:
    write_camera_frames(directory, image_count)
    lines = (f"{format_frame_path(index)},c{index % 30}" for index in range(image_count))
    write_text_table(directory / "list.csv", "path,label", lines)


def write_deployment_sheet(directory: Path, image_count: int) -> None:
    """Write one deployment for every ten images."""
    lines = (
        f"card{index};46,5;9,5;+01:00;01.05.2024;31.12.2026" for index in range(max(1, image_count // 10))
    )
    write_text_table(directory / "sheet.csv", "deployment;latitude;longitude;utc_offset;start;end", lines)


def write_classified_workspace(models_directory: Path, directory: Path, image_count: int) -> None:
    """Create a workspace of classified frames in `directory`, with a `labels.csv` that labels each."""
    shutil.copytree(models_directory, directory / "models")
    (directory / "dataset.toml").write_text(_DATASET_TOML)
    workspace = Workspace.open(directory)
    writer = BatchWriter(workspace.tables)
    write_deployment_sheet(directory, image_count * 10 // _FRAMES_PER_CARD)
    writer.repositories.declare_deployments(read_sheet_deployments(directory))
    model = ModelRegistry(workspace).get_current_model("default")
    labels = model.manifest.labels
    classified_at = datetime.now(UTC)
    for indexes in batched(range(image_count), _ROWS_PER_COMMIT, strict=False):
        rows = []
        for index in indexes:
            card_index = index // _FRAMES_PER_CARD
            capture_time = compute_frame_time(index)
            rows.append(
                {
                    "image_id": f"{capture_time:%Y%m%dT%H%M%S}-{index:024x}-{card_index:08x}",
                    "deployment": f"card{card_index}",
                    "source": f"/cards/{format_frame_path(index)}",
                    "instrument": CAMERA,
                    "label": labels[index % len(labels)],
                    "confidence": 0.9,
                    "model_version": model.version,
                    "classified_at": classified_at,
                    "content_hash": f"{index:032x}",
                    "bytes": _JPEG,
                    **build_clock_columns(capture_time),
                }
            )
        batch_rows = BatchRows(pa.Table.from_pylist(rows, PREDICTIONS), pa.Table.from_pylist(rows, IMAGES))
        writer.commit_batch(batch_rows, {})
    lines = (
        f"{format_frame_path(index)},{labels[0]},{compute_frame_time(index)}" for index in range(image_count)
    )
    write_text_table(directory / "labels.csv", "path,label,labelled_at", lines)


def read_and_identify_inputs(directory: Path) -> None:
    """Do all that `classify` does with files before it decodes them."""
    scanner = InputScanner()
    for record in scanner.read_records(scanner.scan_paths([directory]), "simulated"):
        if not isinstance(record, SampleRecord):
            identify_record(record)
    scanner.raise_read_errors()


def read_training_list(directory: Path) -> None:
    read_examples(directory / "list.csv")


def read_sheet_deployments(directory: Path) -> list[Deployment]:
    return [row.deployment for row in read_deployment_sheet(directory / "sheet.csv", Deployments())]


def import_label_sheet(workspace_directory: Path) -> None:
    import_labels(Workspace.open(workspace_directory), workspace_directory / "labels.csv")


def export_workspace(format_name: str, workspace_directory: Path) -> None:
    export = getattr(exports, f"export_{format_name}")
    output_path = workspace_directory / f"{format_name}.zip"
    export(workspace_directory, output_path, privacy=exports.Privacy(include_people=True))


def get_peak_memory_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_job_cost(job: Job, directory: Path) -> JobCost:
    start_cpu_s = time.process_time()
    start_peak_mb = get_peak_memory_mb()
    job(directory)
    return JobCost(time.process_time() - start_cpu_s, get_peak_memory_mb() - start_peak_mb)


def run_in_forked_process[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """A new process has its own peak memory, and a fork does not repeat the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def print_job_scaling(write_inputs: InputWriter, jobs: Mapping[str, Job], image_count: int) -> None:
    """Print each job's cost on inputs of `image_count` images and of ten times that."""
    with TemporaryDirectory() as small_directory, TemporaryDirectory() as large_directory:
        run_in_forked_process(write_inputs, Path(small_directory), image_count)
        run_in_forked_process(write_inputs, Path(large_directory), 10 * image_count)
        for job_name, job in jobs.items():
            small_s, small_mb = run_in_forked_process(measure_job_cost, job, Path(small_directory))
            large_s, large_mb = run_in_forked_process(measure_job_cost, job, Path(large_directory))
            print(
                f"{job_name:<26}{small_s:7.2f}{large_s:7.2f}{large_s / small_s:7.1f}"
                f"{small_mb:7.0f}{large_mb:7.0f}{large_mb / max(small_mb, 1):7.1f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("--images", type=int, default=1000, help="The typical number of images.")
    parser.add_argument("--only", default="", help="Time only the jobs whose name contains this text.")
    arguments = parser.parse_args()
    jobs_by_input_writer: dict[InputWriter, dict[str, Job]] = {
        write_camera_frames: {"plain files": read_and_identify_inputs, "class directories": read_examples},
        write_zipped_frames: {"zip": read_and_identify_inputs},
        write_spc_images: {"SPC": read_and_identify_inputs},
        write_ifcb_bins: {"IFCB": read_and_identify_inputs},
        write_ecotaxa_export: {"EcoTaxa": read_and_identify_inputs},
        write_flowcam_run: {"FlowCam": read_and_identify_inputs},
        write_camtrap_dp_package: {"Camtrap DP": read_and_identify_inputs},
        write_frames_with_detector_file: {"MegaDetector": read_and_identify_inputs},
        write_frames_with_training_list: {"training list": read_training_list},
        write_deployment_sheet: {"deployment sheet": read_sheet_deployments},
        partial(write_classified_workspace, arguments.workspace / "models"): {
            **{f"export {name}": partial(export_workspace, name) for name in _EXPORT_FORMATS},
            "labels import": import_label_sheet,
        },
    }
    title = f"{arguments.images:,} and {10 * arguments.images:,} images"
    print(f"{title:<26}{'CPU s':>14}{'ratio':>7}{'MB':>14}{'ratio':>7}")
    for write_inputs, jobs in jobs_by_input_writer.items():
        selected_jobs = {name: job for name, job in jobs.items() if arguments.only in name}
        if selected_jobs:
            print_job_scaling(write_inputs, selected_jobs, arguments.images)


if __name__ == "__main__":
    main()
