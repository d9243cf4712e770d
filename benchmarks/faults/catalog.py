"""The faults by the names that `--only` takes, with their frequency in the default mix."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from random import Random
from typing import Literal

from benchmarks.faults import process_faults, stream_faults
from infra.harness.system import StreamingSystem

Requirement = Literal["local_storage", "s3", "link_proxy", "clock_offset"]


@dataclass(frozen=True)
class Fault:
    name: str
    inject: Callable[[StreamingSystem, Random], None]
    count_per_hundred: int = 0
    requirement: Requirement | None = None


_FAULTS = (
    Fault("kill_feeder", process_faults.kill_feeder, 14),
    Fault("kill_consumer", process_faults.kill_consumer, 8),
    Fault("kill_replica", process_faults.kill_ensemble_replica, 14),
    Fault("kill_node", process_faults.kill_worker_node, 3),
    Fault("kill_service", process_faults.kill_service_and_cluster, 3),
    Fault("kill_between_commits", process_faults.kill_consumers_between_commits, 4, "local_storage"),
    Fault("pause_consumer", process_faults.pause_consumer, 3),
    Fault("rebalance", process_faults.force_group_rebalance, 8),
    Fault("add_partition", process_faults.add_partition, 6),
    Fault("restart_broker", process_faults.kill_and_restart_broker, 3),
    Fault("fill_disk", process_faults.fill_disk, 4, "local_storage"),
    Fault("storage_away", process_faults.hide_tables_for_a_minute, 1, "local_storage"),
    Fault("storage_blink", process_faults.hide_tables_briefly, 6, "local_storage"),
    Fault("maintain", process_faults.maintain_and_vacuum_tables, 12),
    Fault("classify_twice", process_faults.classify_same_files_concurrently, 10),
    Fault("poison", process_faults.send_poison_image, 1),
    Fault("malformed_batch", stream_faults.send_malformed_batches),
    Fault("transactional_sender", stream_faults.commit_and_abort_transactions),
    Fault("truncate_log", stream_faults.truncate_partition_logs),
    Fault("slow_link", stream_faults.send_frame_over_slow_link, requirement="link_proxy"),
    Fault("step_clock", stream_faults.step_wall_clock, requirement="clock_offset"),
    Fault("s3_outage", stream_faults.inject_s3_outage, requirement="s3"),
    Fault("s3_server_errors", stream_faults.inject_s3_server_errors, requirement="s3"),
    Fault("s3_lost_responses", stream_faults.drop_s3_commit_responses, requirement="s3"),
)
FAULTS_BY_NAME = {fault.name: fault for fault in _FAULTS}


def draw_fault_mix(fault_count: int, random: Random) -> list[Fault]:
    """Shuffle the default mix of a hundred faults, and repeat or truncate it to `fault_count`."""
    counts = [fault.count_per_hundred for fault in _FAULTS]
    shuffled_faults = random.sample(_FAULTS, sum(counts), counts=counts)
    return list(islice(cycle(shuffled_faults), fault_count))
