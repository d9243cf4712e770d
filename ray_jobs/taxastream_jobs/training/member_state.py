"""What the driver and a member's workers exchange: a task, and files in the shared run directory."""

import json
from dataclasses import astuple, dataclass
from pathlib import Path

from taxastream.core.atomic_io import write_atomically
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.training.job import MemberJob
from taxastream.training.time_budget import compute_partial_deadline

# The stored names of the fields of `MemberStatus`, in order.
_STATUS_KEYS = ("stage", "done", "loss", "images_seen", "resumed_at", "deadline", "end")


@dataclass(frozen=True)
class WorkerTask:
    job: MemberJob
    run_directory: Path
    round_deadline: float | None
    """In Unix time."""
    time_share: float
    """The share of the round after which this member stops."""
    thread_count: int
    use_gpu: bool


@dataclass(frozen=True)
class MemberStatus:
    stage_index: int
    completed_fraction: float
    """Of the current stage."""
    smoothed_loss: float
    seen_image_count: int
    resumed_image_count: int
    """The `seen_image_count` of the checkpoint from which the worker started, or 0."""
    round_deadline: float | None
    member_deadline: float | None


@dataclass(frozen=True)
class MemberFiles:
    run_directory: Path
    member_index: int

    @property
    def weights_path(self) -> Path:
        """Exists once the member is fully trained."""
        return self.run_directory / f"member-{self.member_index}.safetensors"

    @property
    def status_path(self) -> Path:
        return self.run_directory / f"member-{self.member_index}.json"

    def read_status(self) -> MemberStatus | None:
        if not self.status_path.exists():
            return None
        document = json.loads(self.status_path.read_text())
        return MemberStatus(*(document[key] for key in _STATUS_KEYS))

    def write_status(self, status: MemberStatus) -> None:
        write_atomically(self.status_path, json.dumps(dict(zip(_STATUS_KEYS, astuple(status), strict=True))))

    def resolve_member_deadline(
        self, round_deadline: float | None, time_share: float, clock: Clock = SYSTEM_CLOCK
    ) -> float | None:
        """Return the Unix time at which the member's `time_share` of the round ends.

        The share counts from the worker's first start, since in a short run starting it could take all of the
        share. A worker that restarts within the same round keeps its earlier deadline.
        """
        status = self.read_status()
        if status and status.round_deadline == round_deadline:
            return status.member_deadline
        return compute_partial_deadline(round_deadline, time_share, clock)
