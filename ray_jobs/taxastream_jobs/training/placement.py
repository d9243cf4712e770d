"""Divides a cluster's CPUs or GPUs among the members to be trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from taxastream.errors import UserError

# Members that share cores finish together, and leave no core idle in a last round.
_MAX_MEMBERS_PER_CORE = 2


@dataclass(frozen=True)
class TrainingRound:
    """Members that train at the same time, and the resources of each of their workers."""

    member_indexes: list[int]
    use_gpu: bool
    cpus_per_worker: float
    thread_count: int

    @property
    def is_sharing_cores(self) -> bool:
        return 0 < self.cpus_per_worker < 1


def plan_rounds(
    worker_counts: Sequence[int], node_cpu_counts: Sequence[float], gpu_count: int
) -> list[TrainingRound]:
    """Group the members into consecutive rounds. A worker gets one GPU, or an equal share of the cores.

    Args:
        worker_counts: Each member's number of data-parallel workers.
    """
    workers_per_core = _MAX_MEMBERS_PER_CORE if max(worker_counts) == 1 else 1
    slot_count = gpu_count or int(sum(node_cpu_counts)) * workers_per_core
    if max(worker_counts) > slot_count:
        raise UserError(
            f"A member asks for {max(worker_counts)} workers, but the cluster can run {slot_count}. "
            "Lower `workers` in the recipe."
        )
    rounds = []
    for member_indexes in _group_members_into_rounds(worker_counts, slot_count):
        worker_count = sum(worker_counts[index] for index in member_indexes)
        cpu_share = _compute_max_cpus_per_worker(worker_count, node_cpu_counts)
        # Ray accepts a whole number of CPUs, or a fraction of one.
        requested_cpus = int(cpu_share) or math.floor(cpu_share * 100) / 100
        rounds.append(
            TrainingRound(
                member_indexes=member_indexes,
                use_gpu=gpu_count > 0,
                cpus_per_worker=0 if gpu_count else requested_cpus,
                thread_count=max(1, int(cpu_share)),
            )
        )
    return rounds


def _group_members_into_rounds(worker_counts: Sequence[int], slot_count: int) -> list[list[int]]:
    """Split the member indexes, in order, into rounds with about equal numbers of workers."""
    min_round_count = math.ceil(sum(worker_counts) / slot_count)
    workers_per_round = math.ceil(sum(worker_counts) / min_round_count)
    groups: list[list[int]] = []
    for member_index, worker_count in enumerate(worker_counts):
        if not groups or sum(worker_counts[index] for index in groups[-1]) + worker_count > workers_per_round:
            groups.append([])
        groups[-1].append(member_index)
    return groups


def _compute_max_cpus_per_worker(worker_count: int, node_cpu_counts: Sequence[float]) -> float:
    """Return the most CPUs that every worker can have, given that none can span two nodes."""
    possible_shares = [
        cpu_count / workers_on_node
        for cpu_count in node_cpu_counts
        for workers_on_node in range(1, worker_count + 1)
    ]
    return sorted(possible_shares, reverse=True)[worker_count - 1]
