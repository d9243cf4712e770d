"""Lets only one retraining, and one backfill, run at a time on a set of tables."""

import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress

from deltalake.exceptions import DeltaError
from filelock import FileLock, Timeout

from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger
from taxastream.core.workspace import StorageLocation, Workspace
from taxastream.errors import UserError
from taxastream.storage.repositories.retraining import DecisionRepository

RETRAIN_JOB = "retrain"
BACKFILL_JOB = "backfill"
LEASE_DURATION_S = 300


class JobAlreadyRunningError(UserError):
    """Another process holds the job's lock."""


class JobLease:
    """A lock for machines that share only a bucket, which expires if its holder is killed.

    It is a marker in `decisions`, whose value is the Unix time in nanoseconds at which the lease ends.
    """

    def __init__(self, tables_location: StorageLocation, job_name: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._decisions = DecisionRepository(tables_location)
        self._marker_name = f"lease:{job_name}"
        self._clock = clock
        self._attempted_end_times_ns: set[int] = set()

    def try_acquire_or_renew(self, duration_s: int) -> bool:
        """Take or renew the lease until `duration_s` from now. Return False if another process has it."""
        stored_end_ns = self._decisions.read_marker(self._marker_name) or 0
        now_ns = round(self._clock.now().timestamp() * 10**6) * 1000
        if stored_end_ns > now_ns and stored_end_ns not in self._attempted_end_times_ns:
            return False
        end_ns = now_ns + duration_s * 10**9
        # Recorded first, since an error does not prove that the commit failed.
        self._attempted_end_times_ns.add(end_ns)
        return self._decisions.try_write_marker(self._marker_name, end_ns)


@contextmanager
def acquire_job_lock(
    workspace: Workspace, job_name: str, *, clock: Clock = SYSTEM_CLOCK, renewal_interval_s: float = 60
) -> Generator[None]:
    """Hold the job's lock for the duration of the context. Raise `JobAlreadyRunningError` if it is taken."""
    lock_directory = workspace.root / "runs"
    lock_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_directory / f"{job_name}.lock", blocking=False))
        except Timeout as error:
            raise JobAlreadyRunningError(
                f"Another {job_name} is running in {workspace.root}. Wait for it to end."
            ) from error
        if workspace.settings.storage:
            stack.enter_context(_hold_renewed_lease(workspace.tables, job_name, clock, renewal_interval_s))
        yield


@contextmanager
def _hold_renewed_lease(
    tables_location: StorageLocation, job_name: str, clock: Clock, renewal_interval_s: float
) -> Generator[None]:
    """Take the job's lease, renew it in a thread, and release it when the context ends."""
    lease = JobLease(tables_location, job_name, clock)
    if not lease.try_acquire_or_renew(LEASE_DURATION_S):
        raise JobAlreadyRunningError(
            f"Another {job_name} is running on {tables_location}. Wait for it to end, "
            f"or for {LEASE_DURATION_S // 60} minutes if it was killed."
        )
    stop_event = threading.Event()

    def renew_until_stopped() -> None:
        while not stop_event.wait(renewal_interval_s):
            is_renewed = False
            with suppress(DeltaError, OSError, UserError):
                is_renewed = lease.try_acquire_or_renew(LEASE_DURATION_S)
            if not is_renewed:
                logger.warning(
                    f"Cannot renew this {job_name}'s lease in {tables_location}, "
                    "so another may start at the same time."
                )

    renewal_thread = threading.Thread(target=renew_until_stopped, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        renewal_thread.join()
        # If the release fails, the lease expires by itself.
        with suppress(DeltaError, OSError, UserError):
            lease.try_acquire_or_renew(0)
