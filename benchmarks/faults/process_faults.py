"""Faults of processes, of the consumer group and of local storage.

Each function injects one fault into the running system, and returns once the cause is gone.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from signal import SIGCONT, SIGKILL, SIGSTOP

from kafka import KafkaConsumer

from infra.harness.camera import DEPLOYMENT
from infra.harness.processes import LoggedProcess, kill_process_tree, signal_processes, wait_until
from infra.harness.system import StreamingSystem
from taxastream.storage.delta_tables import open_existing_table
from taxastream.storage.writer import BatchWriter
from taxastream_services.kafka.positions import read_consumer_group_id

# Longer than the consumers' session timeout, so that the broker reassigns their partitions.
_CONSUMER_PAUSE_S = 20
_DISK_FULL_MESSAGE = "No space left"


def kill_feeder(system: StreamingSystem, random: Random) -> None:
    kill_process_tree(system.feeder)
    system.start_feeder()


def kill_consumer(system: StreamingSystem, random: Random) -> None:
    random.choice(system.wait_for_replicas("Intake")).kill()


def kill_ensemble_replica(system: StreamingSystem, random: Random) -> None:
    random.choice(system.wait_for_replicas("EnsembleReplica")).kill()


def kill_worker_node(system: StreamingSystem, random: Random) -> None:
    system.cluster.replace_worker_node()


def kill_service_and_cluster(system: StreamingSystem, random: Random) -> None:
    system.cluster.close()
    kill_process_tree(system.service)
    system.start_cluster()
    system.start_service()


def kill_consumers_between_commits(system: StreamingSystem, random: Random) -> None:
    """Kill the consumers after a commit to `images`, and before the matching one to `predictions`."""
    wait_until(lambda: _try_kill_consumers_between_commits(system))


def _try_kill_consumers_between_commits(system: StreamingSystem) -> bool:
    """Freeze the consumers at the next commit to `images`. Resume them if `predictions` has followed."""
    log_directory = Path(system.workspace.tables) / "images" / "_delta_log"
    images = open_existing_table(system.workspace.tables, "images")
    earlier_surplus = max(images.count() - system.count_predictions(), 0)
    consumers = system.wait_for_replicas("Intake")
    next_commit_path = log_directory / f"{images.version() + 1:020}.json"
    wait_until(next_commit_path.exists, interval_s=0.0005)
    signal_processes(consumers, SIGSTOP)
    images.update_incremental()
    is_between_commits = images.count() - system.count_predictions() > earlier_surplus
    signal_processes(consumers, SIGKILL if is_between_commits else SIGCONT)
    return is_between_commits


def pause_consumer(system: StreamingSystem, random: Random) -> None:
    consumer = random.choice(system.wait_for_replicas("Intake"))
    signal_processes([consumer], SIGSTOP)
    time.sleep(_CONSUMER_PAUSE_S)
    signal_processes([consumer], SIGCONT)


def force_group_rebalance(system: StreamingSystem, random: Random) -> None:
    """Join the consumer group, take partitions and messages from it, and leave without storing any."""
    topic = system.topic
    group_id = read_consumer_group_id(BatchWriter(system.workspace.tables), topic)
    consumer = KafkaConsumer(topic.name, group_id=group_id, enable_auto_commit=False, **topic.client_options)
    with closing(consumer):
        wait_until(lambda: consumer.poll(250) or consumer.assignment(), interval_s=0)
        consumer.poll(500)


def add_partition(system: StreamingSystem, random: Random) -> None:
    with system.topic.open_admin() as admin:
        partition_count = len(admin.describe_topics([system.topic.name])[0]["partitions"])
        admin.create_partitions({system.topic.name: partition_count + 1})


def kill_and_restart_broker(system: StreamingSystem, random: Random) -> None:
    system.broker.process.kill()
    system.start_broker()


def fill_disk(system: StreamingSystem, random: Random) -> None:
    """Fill the tables' file system until the service reports that it is full."""
    filler_path = Path(system.workspace.tables) / "filler"
    earlier_failure_count = system.service.read_log().count(_DISK_FULL_MESSAGE)
    with filler_path.open("wb", buffering=0) as file:
        with suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler_path).free - 2**20)
        file.seek(0, os.SEEK_END)
        # The remaining space is less than a few commits need, so that one fails partway.
        with suppress(OSError):
            file.write(bytes(shutil.disk_usage(filler_path).free - random.randrange(2**16)))
    wait_until(lambda: system.service.read_log().count(_DISK_FULL_MESSAGE) > earlier_failure_count)
    filler_path.unlink()


def hide_tables_for_a_minute(system: StreamingSystem, random: Random) -> None:
    _hide_tables(system, duration_s=60)


def hide_tables_briefly(system: StreamingSystem, random: Random) -> None:
    _hide_tables(system, duration_s=random.uniform(0.2, 3))


def _hide_tables(system: StreamingSystem, duration_s: float) -> None:
    """Mount an empty, writable directory over the tables, which is how an unmounted share looks."""
    subprocess.run(["mount", "-t", "tmpfs", "empty", system.workspace.tables], check=True)
    time.sleep(duration_s)
    subprocess.run(["umount", "--lazy", system.workspace.tables], check=True)


def maintain_and_vacuum_tables(system: StreamingSystem, random: Random) -> None:
    wait_for_command_success(system.start_command("maintain"))
    for table_name in ("images", "predictions"):
        # Without `full`, this deletes only compacted files, and none that a writer is about to commit.
        table = open_existing_table(system.workspace.tables, table_name)
        table.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)


def classify_same_files_concurrently(system: StreamingSystem, random: Random) -> None:
    """Give the same new files to two `classify` commands and to the service at once."""
    paths = system.camera.write_images(200)
    commands = [system.start_command("classify", *paths, "--deployment", DEPLOYMENT) for _ in range(2)]
    for command in commands:
        wait_for_command_success(command)


def send_poison_image(system: StreamingSystem, random: Random) -> None:
    """Write an image that kills each replica that decodes it, and wait for its reject."""
    system.camera.write_images(1, is_poison=True)
    wait_until(lambda: system.camera.poison_ids <= set(system.read_image_ids("rejects")), interval_s=2)


def wait_for_command_success(command: LoggedProcess) -> None:
    """Wait for `command`, and exit with a failure unless its exit status is 0."""
    if exit_status := command.wait():
        sys.exit(f"FAILED: a command exited with status {exit_status}. See {command.log_path}")
