from datetime import UTC, datetime

import pytest

from taxastream.errors import UserError
from taxastream_jobs.training.member_state import MemberFiles, MemberStatus
from taxastream_jobs.training.placement import plan_rounds
from tests.support.clock import FakeClock


@pytest.mark.parametrize(
    ("worker_counts", "node_cpu_counts", "gpu_count", "expected_rounds"),
    [
        ([1, 1, 1], [2], 0, [([0, 1, 2], 0.66, 1)]),
        ([1, 1, 1], [16], 0, [([0, 1, 2], 5, 5)]),
        ([1, 1, 1], [4, 4], 0, [([0, 1, 2], 2, 2)]),
        ([1] * 5, [2], 0, [([0, 1, 2], 0.66, 1), ([3, 4], 1, 1)]),
        ([2, 1, 1], [1, 1], 0, [([0], 1, 1), ([1, 2], 1, 1)]),
        ([1, 1], [16], 1, [([0], 0, 16), ([1], 0, 16)]),
    ],
)
def test_members_share_the_available_hardware(worker_counts, node_cpu_counts, gpu_count, expected_rounds):
    rounds = plan_rounds(worker_counts, node_cpu_counts, gpu_count)

    assert [
        (plan.member_indexes, plan.cpus_per_worker, plan.thread_count) for plan in rounds
    ] == expected_rounds


def test_a_member_with_more_workers_than_the_cluster_can_run_is_refused():
    with pytest.raises(UserError, match="asks for 4 workers"):
        plan_rounds([4, 1], [2], 0)


def test_a_restarted_worker_keeps_its_deadline_and_a_new_command_gets_a_new_one(tmp_path):
    clock = FakeClock(datetime.fromtimestamp(1000, UTC))
    files = MemberFiles(tmp_path, 0)
    first_deadline = files.resolve_member_deadline(1100, 0.5, clock)
    files.write_status(MemberStatus(0, 0.0, 0.0, 0, 0, round_deadline=1100, member_deadline=first_deadline))

    clock.advance(40)

    assert files.resolve_member_deadline(1100, 0.5, clock) == 1050
    assert files.resolve_member_deadline(1140, 0.5, clock) == 1090
