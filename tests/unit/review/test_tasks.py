"""Background tasks: their progress, their reuse and their cancellation."""

import threading

import pytest

from taxastream.errors import UserError
from taxastream.review.tasks import TaskRunner

TIMEOUT_S = 30


def test_running_task_reports_progress_and_is_shared_until_it_ends():
    runner = TaskRunner()
    has_reported = threading.Event()
    may_finish = threading.Event()

    def compute_result(on_progress):
        on_progress(3, 10)
        has_reported.set()
        may_finish.wait(TIMEOUT_S)
        return "first"

    task = runner.start_task("key", compute_result)
    has_reported.wait(TIMEOUT_S)

    assert (task.wait_until_done(0), task.progress) == (False, (3, 10))
    assert runner.start_task("key", lambda _: "unused") is task
    may_finish.set()
    assert runner.get_task(task.task_id).future.result(TIMEOUT_S) == "first"
    assert runner.start_task("key", lambda _: "second").future.result(TIMEOUT_S) == "second"
    with pytest.raises(UserError, match="no such search"):
        runner.get_task("unknown")


def test_abandoned_task_is_cancelled_only_for_a_polled_one_or_at_shutdown():
    runner = TaskRunner(poll_timeout_s=TIMEOUT_S)

    def report_until_cancelled(on_progress):
        while True:
            on_progress(0, 1)
            threading.Event().wait(0.001)

    abandoned_task = runner.start_task("abandoned", report_until_cancelled)
    abandoned_task.polled_at_s -= TIMEOUT_S
    with pytest.raises(TimeoutError):
        abandoned_task.future.result(0.05)

    polled_task = runner.start_task("polled", report_until_cancelled)

    assert "interrupted" in str(abandoned_task.future.exception(TIMEOUT_S))
    assert not polled_task.future.done()
    runner.cancel_tasks(TIMEOUT_S)
    assert "interrupted" in str(polled_task.future.exception(0))
