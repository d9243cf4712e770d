"""Builds the Serve application from its two deployments, `Intake` and `EnsembleReplica`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray import serve

from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.storage.repository_set import RepositorySet
from taxastream_jobs.cluster import WORKER_ENVIRONMENT
from taxastream_services.classifier.intake import Intake
from taxastream_services.classifier.plan import (
    BATCHES_PER_REPLICA,
    ReplicaPlan,
    ServicePlan,
    check_service_prerequisites,
    plan_replicas,
)
from taxastream_services.classifier.replica import EnsembleReplica
from taxastream_services.kafka.topic import Topic

# Users' Serve configs refer to these names; see infra/kuberay/service.yaml.
_INTAKE_DEPLOYMENT_NAME = "Intake"
_ENSEMBLE_DEPLOYMENT_NAME = "EnsembleReplica"
_COMMON_DEPLOYMENT_OPTIONS = {
    "logging_config": {"enable_access_log": False},
    "graceful_shutdown_wait_loop_s": 0.1,
    "health_check_period_s": 3,
}


def from_arguments(arguments: Mapping[str, str]) -> Any:
    """Build the application from a Serve config's `workspace`, `kafka` and, optionally, `model`."""
    workspace = Workspace.open(Path(arguments["workspace"]))
    topic = Topic.from_address(arguments["kafka"], workspace.settings.kafka)
    plan = ServicePlan(workspace, arguments.get("model", DEFAULT_MODEL_NAME), topic)
    check_service_prerequisites(plan)
    return build_application(plan)


def build_application(plan: ServicePlan) -> Any:
    """Return the primary intake, bound to the ensemble and to one peer for each further Kafka consumer."""
    # The tables are created here, because an intake never creates them.
    RepositorySet(plan.workspace.tables)
    serving = plan.workspace.settings.serving
    resources = ray.cluster_resources()
    replica_plan = plan_replicas(serving, int(resources.get("CPU", 1)), has_gpu=bool(resources.get("GPU")))
    ensemble = _bind_ensemble_deployment(plan, replica_plan)
    intake_deployment = serve.deployment(
        Intake,
        name=_INTAKE_DEPLOYMENT_NAME,
        ray_actor_options=_build_actor_options(num_cpus=0),
        **_COMMON_DEPLOYMENT_OPTIONS,
    )
    max_in_flight = replica_plan.batches_per_intake
    peers = []
    if plan.topic:
        peer_plan = replace(plan, watched_directories=None)
        for peer_number in range(1, serving.consumers):
            peer_deployment = intake_deployment.options(name=f"{_INTAKE_DEPLOYMENT_NAME}-{peer_number}")
            peers.append(peer_deployment.bind(peer_plan, ensemble, max_in_flight, is_primary=False))
    return intake_deployment.bind(plan, ensemble, max_in_flight, peers, is_primary=True)


def _bind_ensemble_deployment(plan: ServicePlan, replica_plan: ReplicaPlan) -> Any:
    actor_options = _build_actor_options(
        num_cpus=replica_plan.cpus_per_replica, num_gpus=replica_plan.gpus_per_replica
    )
    deployment = serve.deployment(
        EnsembleReplica,
        name=_ENSEMBLE_DEPLOYMENT_NAME,
        max_ongoing_requests=BATCHES_PER_REPLICA,
        ray_actor_options=actor_options,
        **_build_scaling_options(replica_plan, plan.workspace.settings.serving.scale_up_after_s),
        **_COMMON_DEPLOYMENT_OPTIONS,
    )
    return deployment.bind(
        plan.workspace,
        plan.default_model_name,
        replica_plan.thread_count,
        is_on_gpu=replica_plan.gpus_per_replica > 0,
    )


def _build_actor_options(**resources: float) -> dict[str, Any]:
    return {**resources, "runtime_env": {"env_vars": WORKER_ENVIRONMENT}}


def _build_scaling_options(replica_plan: ReplicaPlan, scale_up_after_s: float) -> dict[str, Any]:
    if replica_plan.min_count == replica_plan.max_count:
        return {"num_replicas": replica_plan.min_count}
    # Intakes queue batches only during a backlog, and then as many as `max_count` replicas could take.
    autoscaling_config = {
        "min_replicas": replica_plan.min_count,
        "max_replicas": replica_plan.max_count,
        "target_ongoing_requests": 1,
        "look_back_period_s": scale_up_after_s,
        "metrics_interval_s": scale_up_after_s / 4,
        "upscale_delay_s": scale_up_after_s,
        "downscale_delay_s": 10 * scale_up_after_s,
    }
    return {"autoscaling_config": autoscaling_config}
