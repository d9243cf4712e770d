"""Starts one Ray Train run per member, and reports their progress. Ray is imported only inside functions."""

import logging
import time
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.errors import UserError, get_last_line
from taxastream.training.job import MemberJob, TrainedMember
from taxastream.training.time_budget import compute_partial_deadline
from taxastream_jobs.cluster import get_shared_cluster_address
from taxastream_jobs.ray_compat import create_lean_trainer
from taxastream_jobs.training.member_state import MemberFiles, WorkerTask
from taxastream_jobs.training.placement import TrainingRound, plan_rounds

_MAX_WORKER_RESTARTS = 2
# Each attempt waits a minute for free CPUs or GPUs. By default Ray Train retries indefinitely.
_MAX_START_ATTEMPTS = 10
_POLL_INTERVAL_S = 0.2
_LOG_INTERVAL_S = 15


def count_cluster_gpus() -> int:
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def fit_members_on_ray(
    jobs: Sequence[MemberJob], run_directory: Path, deadline: float | None
) -> list[TrainedMember]:
    """Implement `FitMembers` on the current Ray session. Members that are already trained are skipped."""
    member_files = [MemberFiles(run_directory, job.member_index) for job in jobs]
    if any(files.status_path.exists() for files in member_files):
        logger.info("Resuming an earlier run from its checkpoints.")
    pending_jobs = [
        job for job, files in zip(jobs, member_files, strict=True) if not files.weights_path.exists()
    ]
    if pending_jobs:
        worker_counts = [job.member.workers for job in pending_jobs]
        rounds = plan_rounds(worker_counts, _list_node_cpu_counts(), count_cluster_gpus())
        for round_index, training_round in enumerate(rounds):
            round_jobs = [pending_jobs[index] for index in training_round.member_indexes]
            round_deadline = compute_partial_deadline(deadline, 1 / (len(rounds) - round_index))
            _run_round(training_round, round_jobs, run_directory, round_deadline)
    return [_read_trained_member(files) for files in member_files]


def _list_node_cpu_counts() -> list[float]:
    import ray

    return [
        node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
    ]


def _run_round(
    training_round: TrainingRound,
    jobs: Sequence[MemberJob],
    run_directory: Path,
    round_deadline: float | None,
) -> None:
    """Train `jobs` concurrently, and raise as soon as any of them fails."""
    member_names = ", ".join(job.member.name for job in jobs)
    logger.info(f"Training {member_names} on the {'GPU' if training_round.use_gpu else 'CPU'}.")
    max_time_share = max(job.member.time_share for job in jobs)
    trainers = []
    for job in jobs:
        # Stopping a member early helps the others only if it frees a core that they share.
        time_share = job.member.time_share / max_time_share if training_round.is_sharing_cores else 1
        task = WorkerTask(
            job,
            run_directory,
            round_deadline,
            time_share,
            training_round.thread_count,
            training_round.use_gpu,
        )
        trainers.append(_create_ray_trainer(task, training_round.cpus_per_worker))

    log_timer = IntervalTimer(_LOG_INTERVAL_S)
    # Unlike an executor's, these threads are daemons, so Ctrl-C does not wait for the training to end.
    with ThreadPool(len(jobs)) as pool:
        pending_results = [
            pool.apply_async(_run_ray_trainer, (trainer, job.member.name))
            for trainer, job in zip(trainers, jobs, strict=True)
        ]
        while pending_results:
            time.sleep(_POLL_INTERVAL_S)
            for finished_result in [result for result in pending_results if result.ready()]:
                finished_result.get()
                pending_results.remove(finished_result)
            if log_timer.is_due():
                logger.info("; ".join(_format_member_progress(job, run_directory) for job in jobs))


def _create_ray_trainer(task: WorkerTask, cpus_per_worker: float) -> Any:
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig

    from taxastream_jobs.training.process_group import SharedGpuBackendConfig

    logging.getLogger("ray.train").setLevel(logging.ERROR)
    return create_lean_trainer(
        _import_and_run_worker,
        is_cluster_shared=get_shared_cluster_address() is not None,
        train_loop_config={"task": task},
        backend_config=SharedGpuBackendConfig(),
        scaling_config=ScalingConfig(
            num_workers=task.job.member.workers,
            use_gpu=task.use_gpu,
            resources_per_worker={"CPU": cpus_per_worker},
        ),
        # A run with the same name and storage path resumes from its last checkpoint.
        run_config=RunConfig(
            name=f"member-{task.job.member_index}",
            storage_path=str(task.run_directory),
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            failure_config=FailureConfig(
                max_failures=_MAX_WORKER_RESTARTS, controller_failure_limit=_MAX_START_ATTEMPTS
            ),
        ),
    )


def _run_ray_trainer(trainer: Any, member_name: str) -> None:
    from ray.train import TrainingFailedError

    try:
        trainer.fit()
    except TrainingFailedError as error:
        raise UserError(
            f"Training {member_name} failed: {get_last_line(error)} Check that the workers have memory and "
            "free CPUs or GPUs, and can reach the workspace. Repeat the command to resume the run."
        ) from error


def _import_and_run_worker(train_loop_config: dict[str, Any]) -> None:
    """Run in each Ray Train worker. The import is here so that Ray Train's controllers do not load torch."""
    from taxastream_jobs.training.worker import run_worker_task

    run_worker_task(train_loop_config["task"])


def _format_member_progress(job: MemberJob, run_directory: Path) -> str:
    status = MemberFiles(run_directory, job.member_index).read_status()
    if status is None:
        return f"{job.member.name} starting"
    stage_text = f" of stage {status.stage_index + 1}" if len(job.stages) > 1 else ""
    # A ridge stage computes no loss.
    loss_text = f", loss {status.smoothed_loss:.2f}" if status.smoothed_loss else ""
    return f"{job.member.name} {status.completed_fraction:.0%}{stage_text}{loss_text}"


def _read_trained_member(files: MemberFiles) -> TrainedMember:
    status = files.read_status()
    assert status is not None, "a worker writes its status before its weights"
    return TrainedMember(files.weights_path, status.seen_image_count)
