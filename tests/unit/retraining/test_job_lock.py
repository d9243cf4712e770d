import pytest

from infra.harness.processes import wait_until
from taxastream.core.clock import SYSTEM_CLOCK
from taxastream.core.settings import Settings
from taxastream.core.workspace import Workspace
from taxastream.retraining.job_lock import (
    BACKFILL_JOB,
    LEASE_DURATION_S,
    RETRAIN_JOB,
    JobAlreadyRunningError,
    JobLease,
    acquire_job_lock,
)
from taxastream.storage.repositories.retraining import read_decision_marker
from tests.support.clock import FakeClock


@pytest.fixture
def shared_storage_workspaces(tmp_path):
    """Two workspaces that share only their storage. A local URL replaces the bucket."""
    (tmp_path / "bucket" / "tables" / "decisions").mkdir(parents=True)
    settings = Settings().model_copy(update={"storage": (tmp_path / "bucket").as_uri()})
    return Workspace(tmp_path / "first", settings), Workspace(tmp_path / "second", settings)


def can_lock_retraining(workspace, clock=SYSTEM_CLOCK):
    try:
        with acquire_job_lock(workspace, RETRAIN_JOB, clock=clock):
            return True
    except JobAlreadyRunningError:
        return False


def test_runs_do_not_overlap_in_one_directory_or_on_one_storage(shared_storage_workspaces, tmp_path):
    first_workspace, second_workspace = shared_storage_workspaces
    local_workspace = Workspace.open(tmp_path / "local")
    workspaces = [first_workspace, second_workspace, local_workspace]

    with (
        acquire_job_lock(first_workspace, RETRAIN_JOB),
        acquire_job_lock(local_workspace, RETRAIN_JOB),
        acquire_job_lock(second_workspace, BACKFILL_JOB),
    ):
        assert not any(map(can_lock_retraining, workspaces))

    assert all(map(can_lock_retraining, workspaces))


def test_long_run_renews_its_lease(shared_storage_workspaces):
    first_workspace, second_workspace = shared_storage_workspaces
    clock = FakeClock()

    with acquire_job_lock(first_workspace, RETRAIN_JOB, clock=clock, renewal_interval_s=0.05):
        first_end_ns = read_decision_marker(first_workspace, "lease:retrain")
        clock.advance(0.75 * LEASE_DURATION_S)
        wait_until(lambda: read_decision_marker(first_workspace, "lease:retrain") > first_end_ns)
        clock.advance(0.75 * LEASE_DURATION_S)

        assert not can_lock_retraining(second_workspace, clock)


def test_lease_of_a_killed_run_expires(shared_storage_workspaces):
    first_workspace, second_workspace = shared_storage_workspaces
    clock = FakeClock()
    assert JobLease(first_workspace.tables, RETRAIN_JOB, clock).try_acquire_or_renew(LEASE_DURATION_S)
    assert not can_lock_retraining(second_workspace, clock)

    clock.advance(LEASE_DURATION_S + 1)

    assert can_lock_retraining(second_workspace, clock)
