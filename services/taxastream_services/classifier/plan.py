"""What one service reads, which models it needs, and how many replicas it runs."""

import math
from dataclasses import dataclass
from pathlib import Path

from taxastream.core.logging import logger
from taxastream.core.settings import ServingSettings
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.pipeline.backlog_notices import describe_missing_model
from taxastream.pipeline.model_lookup import ModelLookup, check_model_name
from taxastream.sources.scanner import InputScanner
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream_services.kafka.topic import Topic
from taxastream_services.tokens import get_configured_token

# A replica decodes one batch while its members classify the other.
BATCHES_PER_REPLICA = 2
_MAX_DEFAULT_REPLICA_COUNT = 4
_CPUS_PER_CPU_REPLICA = 4
# Python decodes on about one core per process, so several replicas share a GPU to keep it busy.
_CPUS_PER_GPU_REPLICA = 2


@dataclass(frozen=True)
class WatchedDirectories:
    paths: list[Path]
    deployment: str


@dataclass(frozen=True)
class ServicePlan:
    """A service reads `topic`, `watched_directories`, or both."""

    workspace: Workspace
    default_model_name: str
    topic: Topic | None = None
    watched_directories: WatchedDirectories | None = None


def check_service_prerequisites(plan: ServicePlan) -> None:
    """Raise UserError for a missing token, directory or broker, or a damaged model, before Ray starts.

    The topic is created last, if it does not exist.
    """
    monitor_address = plan.workspace.settings.serving.monitor
    if monitor_address:
        get_configured_token(monitor_address.rpartition(":")[0])
    deployments = read_declared_deployments(plan.workspace)
    served_deployments = []
    if plan.topic:
        served_deployments += [deployment for deployment in deployments.values() if not deployment.end]
    if plan.watched_directories:
        served_deployments.append(deployments[plan.watched_directories.deployment])
        _check_watched_directories(plan.watched_directories.paths)
    model_names = {deployment.model or plan.default_model_name for deployment in served_deployments}
    check_model_name(plan.workspace, plan.default_model_name)
    for model_name in sorted(model_names) or [plan.default_model_name]:
        if model := ModelLookup(plan.workspace).find_current_model(model_name):
            # Reading the manifest raises if it is damaged.
            _ = model.manifest
        else:
            logger.info(f"Storing images unclassified. {describe_missing_model(plan.workspace, model_name)}")
    if plan.topic:
        plan.topic.ensure_exists()


def _check_watched_directories(paths: list[Path]) -> None:
    for path in paths:
        if not path.is_dir():
            raise UserError(f"There is no directory at {path} to watch. Check --watch.")
    InputScanner().scan_paths(paths, is_empty_allowed=True)


@dataclass(frozen=True)
class ReplicaPlan:
    min_count: int
    max_count: int
    cpus_per_replica: int
    gpus_per_replica: float
    thread_count: int | None
    """Of one replica. None stands for all cores."""
    batches_per_intake: int
    """How many batches each intake keeps in flight."""


def plan_replicas(serving: ServingSettings, cpu_count: int, *, has_gpu: bool) -> ReplicaPlan:
    """Size the ensemble's replicas for a cluster, where `serving` leaves that open."""
    default_count = cpu_count // (_CPUS_PER_GPU_REPLICA if has_gpu else _CPUS_PER_CPU_REPLICA)
    min_count = serving.replicas or max(1, min(default_count, _MAX_DEFAULT_REPLICA_COUNT))
    max_count = max(min_count, serving.max_replicas or 0)
    gpus_per_replica = serving.gpus_per_replica
    if gpus_per_replica is None:
        gpus_per_replica = 1 / max_count if has_gpu else 0.0
    thread_count = serving.cpus_per_replica
    if thread_count is None and max_count > 1:
        thread_count = max(1, cpu_count // max_count)
    batches_per_intake = math.ceil(BATCHES_PER_REPLICA * max_count / serving.consumers)
    return ReplicaPlan(
        min_count=min_count,
        max_count=max_count,
        # By default no CPU is reserved, so that training can run beside the service on a small machine.
        cpus_per_replica=serving.cpus_per_replica or 0,
        gpus_per_replica=gpus_per_replica,
        thread_count=thread_count,
        batches_per_intake=max(BATCHES_PER_REPLICA, batches_per_intake),
    )
