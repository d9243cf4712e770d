"""Injects seeded faults into a running system, and exits with an error unless each image is stored once."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from random import Random

from benchmarks.faults.catalog import FAULTS_BY_NAME, Fault, draw_fault_mix
from benchmarks.faults.process_faults import wait_for_command_success
from infra.harness.camera import SimulatedCamera
from infra.harness.object_store import BUCKET, ObjectStore, run_object_store
from infra.harness.processes import wait_until
from infra.harness.system import StreamingSystem
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.storage.repository_set import RepositorySet

_SETTINGS_TEMPLATE = """
watch_settle_s = 0.5
[serving]
batch_images = {batch_size}
flush_interval_s = 0.5
consumers = 2
replicas = 2
cpus_per_replica = 1
"""
_NAMESPACE_VARIABLE = "TAXASTREAM_FAULTS_NAMESPACE"
_CAMERA_WRITES_PER_S = 5
_POLL_INTERVAL_S = 0.25


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path, help="holds a small model; it is only read")
    parser.add_argument("scratch", type=Path, help="a new directory, which keeps the logs and the tables")
    parser.add_argument("--faults", type=int, default=100, help="the number of faults from the default mix")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=FAULTS_BY_NAME,
        default=[],
        help="inject these instead, in this order; an s3_ fault needs SeaweedFS",
    )
    parser.add_argument("--images", type=int, default=100_000, help="the minimum number of images")
    parser.add_argument("--images-per-s", type=int, default=100)
    parser.add_argument("--batch", type=int, default=128, help="serving.batch_images")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    requirements = {FAULTS_BY_NAME[name].requirement for name in arguments.only}
    if {"s3", "local_storage"} <= requirements:
        names = [name for name, fault in FAULTS_BY_NAME.items() if fault.requirement == "local_storage"]
        parser.error(f"an s3_ fault puts the tables on S3, so it cannot be combined with {', '.join(names)}")
    return arguments


def restart_in_mount_namespace() -> None:
    """Replace this process with a copy whose mounts are private, need no privileges, and end with it."""
    if _NAMESPACE_VARIABLE not in os.environ:
        os.environ[_NAMESPACE_VARIABLE] = "1"
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", *sys.orig_argv])


def create_workspace(
    template_root: Path, root: Path, batch_size: int, store: ObjectStore | None
) -> Workspace:
    """Copy the models of `template_root`, and create the tables: in `store`, or else on a small tmpfs."""
    shutil.copytree(template_root / "cache", root / "cache")
    settings = _SETTINGS_TEMPLATE.format(batch_size=batch_size)
    models_directory = template_root.absolute() / "models"
    if store:
        os.environ.update(store.get_environment())
        store.upload_directory(models_directory, "models")
        settings = f'storage = "s3://{BUCKET}"{settings}'
    else:
        shutil.copytree(models_directory, root / "models")
        (root / "tables").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500m", "tables", root / "tables"], check=True)
    (root / SETTINGS_FILE).write_text(settings)
    workspace = Workspace.open(root)
    RepositorySet(workspace.tables)
    return workspace


def start_system(system: StreamingSystem) -> None:
    # The broker and the cluster are independent, and each takes seconds to start.
    with ThreadPoolExecutor(1) as pool:
        broker_start = pool.submit(system.start_broker)
        system.start_cluster()
        broker_start.result()
    system.start_feeder()
    system.start_service()


@contextmanager
def write_images_in_background(camera: SimulatedCamera, images_per_s: int) -> Generator[None]:
    stop_event = threading.Event()

    def write_images_until_stopped() -> None:
        while not stop_event.wait(1 / _CAMERA_WRITES_PER_S):
            camera.write_images(images_per_s // _CAMERA_WRITES_PER_S)

    thread = threading.Thread(target=write_images_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def inject_faults(system: StreamingSystem, faults: Sequence[Fault], random: Random) -> None:
    """Inject each fault as soon as new rows have been stored after the previous one."""
    wait_until(system.count_predictions, system.service, interval_s=_POLL_INTERVAL_S)
    for fault_number, fault in enumerate(faults, start=1):
        started_at = time.monotonic()
        fault.inject(system, random)
        row_count = system.count_predictions()
        wait_until(lambda count=row_count: system.count_predictions() > count, interval_s=_POLL_INTERVAL_S)
        duration_s = time.monotonic() - started_at
        print(f"{fault_number:3} {fault.name:22} {duration_s:5.1f} s {row_count:9,} rows", flush=True)
        system.camera.delete_stored_directories(read_stored_and_rejected_ids(system))


def read_stored_and_rejected_ids(system: StreamingSystem) -> set[str]:
    return {*system.read_image_ids("predictions"), *system.read_image_ids("rejects")}


def drain_and_stop_system(system: StreamingSystem) -> None:
    """Wait until every image has a row, and check that SIGTERM ends the feeder, service and replicas."""
    camera = system.camera
    expected_ids = camera.valid_ids | camera.damaged_ids | camera.poison_ids
    wait_until(lambda: expected_ids <= read_stored_and_rejected_ids(system), interval_s=1)
    replicas = system.wait_for_replicas("")
    for process in (system.feeder, system.service):
        process.send_signal(signal.SIGTERM)
        wait_for_command_success(process)
    wait_until(lambda: not any(replica.is_running() for replica in replicas))


def find_tables_with_wrong_ids(
    system: StreamingSystem, classified_ids: set[str], rejected_ids: set[str]
) -> list[str]:
    """Print how each table's ids differ from the expected ones, and return the names of those that do."""
    expected_ids_by_table = {"predictions": classified_ids, "images": classified_ids, "rejects": rejected_ids}
    wrong_table_names = []
    for table_name, expected_ids in expected_ids_by_table.items():
        stored_counts = Counter(system.read_image_ids(table_name))
        expected_counts = Counter(expected_ids)
        lost_count = (expected_counts - stored_counts).total()
        extra_count = (stored_counts - expected_counts).total()
        print(f"{table_name}: {len(expected_ids):,} expected, {lost_count} lost, {extra_count} too many")
        if lost_count or extra_count:
            wrong_table_names.append(table_name)
    return wrong_table_names


def run_final_checks(system: StreamingSystem) -> list[str]:
    """Return the names of the checks that fail."""
    camera = system.camera
    rejected_ids = camera.damaged_ids | camera.poison_ids
    failures = find_tables_with_wrong_ids(system, camera.valid_ids, rejected_ids)
    loss_notices = system.read_loss_notices()
    for position, reason in loss_notices.items():
        print(f"Reported at {position}: {reason}")
    if loss_notices and not system.is_loss_expected:
        failures.append("loss notices")
    if camera.poison_ids:
        print("After `retry`, in a process that the poison images do not kill:")
        system.start_command("retry").wait()
        failures += find_tables_with_wrong_ids(system, camera.valid_ids | camera.poison_ids, rejected_ids)
    return failures


def main() -> None:
    arguments = parse_arguments()
    restart_in_mount_namespace()
    random = Random(arguments.seed)
    faults = [FAULTS_BY_NAME[name] for name in arguments.only] or draw_fault_mix(arguments.faults, random)
    requirements = {fault.requirement for fault in faults}
    scratch_directory = arguments.scratch.absolute()
    with ExitStack() as stack:
        store = None
        if "s3" in requirements:
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
            store = stack.enter_context(run_object_store(scratch_directory / "s3"))
        workspace = create_workspace(
            arguments.workspace, scratch_directory / "workspace", arguments.batch, store
        )
        camera = SimulatedCamera(scratch_directory / "camera", arguments.seed)
        system = stack.enter_context(closing(StreamingSystem(workspace, camera, scratch_directory)))
        if store:
            system.enable_store_proxy(store)
        if "link_proxy" in requirements:
            system.enable_link_proxy()
        if "clock_offset" in requirements:
            system.enable_clock_offset()
        start_system(system)
        with write_images_in_background(camera, arguments.images_per_s):
            inject_faults(system, faults, random)
        camera.write_images(max(0, arguments.images - len(camera.valid_ids)))
        drain_and_stop_system(system)
        failures = run_final_checks(system)
    if not store:
        shutil.copytree(workspace.tables, scratch_directory / "result" / "tables")
    if failures:
        sys.exit(f"FAILED: {', '.join(failures)} differ from what was expected.")
    print(f"Passed, with {len(faults)} faults.")


if __name__ == "__main__":
    main()
