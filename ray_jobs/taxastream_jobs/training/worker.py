"""What each Ray Train worker runs: the library's trainer, with checkpoints and a status file."""

import tempfile
from pathlib import Path

import ray.train
import torch

from taxastream.training.trainer import Checkpoint, MemberTrainer
from taxastream_jobs.training.member_state import MemberFiles, MemberStatus, WorkerTask
from taxastream_jobs.training.process_group import join_process_group

_STATUS_INTERVAL_S = 2.0
_CHECKPOINT_FILE_NAME = "snapshot.pt"


def run_worker_task(task: WorkerTask) -> None:
    torch.set_num_threads(task.thread_count)
    device = torch.device("cpu")
    if task.use_gpu:
        from ray.train.torch import get_device

        device = get_device()
        torch.cuda.set_device(device)
    with join_process_group(task.run_directory, use_gpu=task.use_gpu):
        _MemberWorker(task, device).train_member()


class _MemberWorker:
    """One rank of a member's training. Only rank 0 writes files."""

    def __init__(self, task: WorkerTask, device: torch.device) -> None:
        self._task = task
        self._files = MemberFiles(task.run_directory, task.job.member_index)
        self._is_rank_zero = ray.train.get_context().get_world_rank() == 0
        self._trainer = MemberTrainer(task.job, device, _load_latest_checkpoint())
        self._resumed_image_count = self._trainer.progress.seen_image_count
        self._member_deadline = self._files.resolve_member_deadline(task.round_deadline, task.time_share)
        self._status_written_at = 0.0
        self._checkpoint_interval_started_at: float | None = None

    def train_member(self) -> None:
        self._trainer.run_stages(self._member_deadline, self._save_state_if_due)
        if self._is_rank_zero:
            self._write_status()
            self._trainer.network.save_weights(self._files.weights_path)

    def _save_state_if_due(self, now: float) -> None:
        """Write the status and a checkpoint, each at its own interval. `now` is the same on every rank."""
        if self._is_rank_zero and now - self._status_written_at >= _STATUS_INTERVAL_S:
            self._status_written_at = now
            self._write_status()
        if self._checkpoint_interval_started_at is None:
            self._checkpoint_interval_started_at = now
        if now - self._checkpoint_interval_started_at >= self._task.job.recipe.checkpoint_interval_s:
            # The interval restarts at the next step, so that a slow checkpoint cannot starve training.
            self._checkpoint_interval_started_at = None
            self._report_checkpoint()

    def _write_status(self) -> None:
        progress = self._trainer.progress
        self._files.write_status(
            MemberStatus(
                stage_index=progress.stage_index,
                completed_fraction=progress.completed_fraction,
                smoothed_loss=progress.smoothed_loss,
                seen_image_count=progress.seen_image_count,
                resumed_image_count=self._resumed_image_count,
                round_deadline=self._task.round_deadline,
                member_deadline=self._member_deadline,
            )
        )

    def _report_checkpoint(self) -> None:
        """Hand a checkpoint to Ray Train. Every rank must call this, since reporting is a barrier."""
        if not self._is_rank_zero:
            ray.train.report({}, checkpoint=None)
            return
        with tempfile.TemporaryDirectory() as directory:
            torch.save(self._trainer.create_checkpoint(), Path(directory) / _CHECKPOINT_FILE_NAME)
            ray.train.report({}, checkpoint=ray.train.Checkpoint(directory))


def _load_latest_checkpoint() -> Checkpoint | None:
    ray_checkpoint = ray.train.get_checkpoint()
    if not ray_checkpoint:
        return None
    with ray_checkpoint.as_directory() as directory:
        return torch.load(Path(directory) / _CHECKPOINT_FILE_NAME, map_location="cpu", weights_only=True)
