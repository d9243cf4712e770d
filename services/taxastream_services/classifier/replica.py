"""The Serve deployment that decodes and classifies batches, and its health check."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.workspace import Workspace
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.model_lookup import ModelStoreUnavailableError
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.writer import BatchRows

_IDLE_STALL_TIMEOUT_S = 5 * 60
# Large members on a CPU can spend a long time on the images that they have already decoded.
_BUSY_STALL_TIMEOUT_S = 60 * 60
_MIN_BUSY_CORES = 0.1


class StallWatchdog:
    """Distinguishes a process that hangs from one that is slow, by its use of the CPU."""

    def __init__(
        self,
        *,
        is_on_gpu: bool,
        clock: Clock = SYSTEM_CLOCK,
        get_cpu_time_s: Callable[[], float] = time.process_time,
    ) -> None:
        self._is_on_gpu = is_on_gpu
        self._clock = clock
        self._get_cpu_time_s = get_cpu_time_s
        self._checked_at = clock.monotonic()
        self._cpu_time_s = get_cpu_time_s()

    def raise_if_hung(self, stall_duration_s: float) -> None:
        """Raise TimeoutError if `stall_duration_s` is too long, given the CPU use since the last call."""
        now = self._clock.monotonic()
        cpu_time_s = self._get_cpu_time_s()
        is_cpu_busy = cpu_time_s - self._cpu_time_s > _MIN_BUSY_CORES * (now - self._checked_at)
        self._checked_at = now
        self._cpu_time_s = cpu_time_s
        # A thread that waits for a GPU spins, so there a busy CPU proves nothing.
        is_computing = is_cpu_busy and not self._is_on_gpu
        timeout_s = _BUSY_STALL_TIMEOUT_S if is_computing else _IDLE_STALL_TIMEOUT_S
        if stall_duration_s > timeout_s:
            raise TimeoutError(f"A batch has made no progress for {stall_duration_s:.0f} seconds")


class EnsembleReplica:
    def __init__(
        self, workspace: Workspace, default_model_name: str, thread_count: int | None, *, is_on_gpu: bool
    ) -> None:
        """Load the default model and those that deployments name, so that no batch waits for them."""
        # The driver imports this module too, and needs no inference library.
        from taxastream.pipeline.classifier import BatchClassifier

        self._classifier = BatchClassifier(workspace, default_model_name, thread_count)
        self._watchdog = StallWatchdog(is_on_gpu=is_on_gpu)
        deployments = read_declared_deployments(workspace).values()
        deployment_model_names = {deployment.model for deployment in deployments if deployment.model}
        for model_name in {default_model_name} | deployment_model_names:
            # A batch that needs this model raises the error again, and other deployments can be served.
            with suppress(ModelStoreUnavailableError):
                self._classifier.load_cascade(model_name)

    async def classify_records(self, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
        return await asyncio.to_thread(self._classifier.classify_records, inputs)

    async def check_health(self) -> None:
        """Raise if a batch hangs. Serve then replaces the replica, and the intake looks for the cause."""
        self._watchdog.raise_if_hung(self._classifier.stall_duration_s)
