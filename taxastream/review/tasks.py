"""Runs slow work in background threads, so that a request can return its progress instead of waiting."""

import secrets
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, wait
from time import monotonic

from cachetools import LRUCache

from taxastream.embeddings.extractor import ProgressCallback
from taxastream.errors import UserError

_MAX_RUNNING_TASKS = 16
_MAX_RETAINED_TASKS = 2 * _MAX_RUNNING_TASKS
_POLL_TIMEOUT_S = 10.0


class BackgroundTask[Result]:
    """One call of a function, whose result or exception `future` receives."""

    def __init__(self) -> None:
        self.task_id = secrets.token_hex(8)
        self.future: Future[Result] = Future()
        self.progress = (0, 0)
        """The completed and the total number of images. The total is 0 until it is known."""
        self.polled_at_s = monotonic()

    def wait_until_done(self, timeout_s: float) -> bool:
        """Return whether the task has ended within `timeout_s`. The call counts as a poll."""
        self.polled_at_s = monotonic()
        return bool(wait([self.future], timeout_s).done)


class TaskRunner[Result]:
    """Starts tasks and retains the latest ones. Thread-safe.

    A task that no client has polled for `poll_timeout_s` continues, since its embeddings are stored for the
    next one. It is cancelled only if it competes with a task that is still polled.
    """

    def __init__(self, poll_timeout_s: float = _POLL_TIMEOUT_S) -> None:
        self._poll_timeout_s = poll_timeout_s
        self._lock = threading.Lock()
        self._running_tasks: dict[Hashable, BackgroundTask[Result]] = {}
        self._tasks_by_id: LRUCache[str, BackgroundTask[Result]] = LRUCache(_MAX_RETAINED_TASKS)
        self._is_closed = False

    def start_task(
        self, key: Hashable, compute: Callable[[ProgressCallback], Result]
    ) -> BackgroundTask[Result]:
        """Call `compute` in a new thread, unless a task with an equal `key` is running. Return the task.

        The callback that `compute` receives raises `CancelledError` to stop it.
        """
        with self._lock:
            task = self._running_tasks.get(key)
            if task is None:
                if len(self._running_tasks) >= _MAX_RUNNING_TASKS:
                    raise UserError(f"{_MAX_RUNNING_TASKS} searches are running. Try again in a minute.")
                task = self._running_tasks[key] = BackgroundTask()
                arguments = (key, task, compute)
                threading.Thread(target=self._run_task, args=arguments, name="review", daemon=True).start()
            self._tasks_by_id[task.task_id] = task
        return task

    def get_task(self, task_id: str) -> BackgroundTask[Result]:
        with self._lock:
            task = self._tasks_by_id.get(task_id)
        if task is None:
            raise UserError("The console has no such search, as after a restart. Reload this page.")
        return task

    def cancel_tasks(self, timeout_s: float) -> None:
        """Stop every task at its next progress report, and wait up to `timeout_s` for that."""
        with self._lock:
            self._is_closed = True
            futures = [task.future for task in self._running_tasks.values()]
        wait(futures, timeout_s)

    def _run_task(
        self, key: Hashable, task: BackgroundTask[Result], compute: Callable[[ProgressCallback], Result]
    ) -> None:
        def record_progress(completed_count: int, total_count: int) -> None:
            task.progress = (completed_count, total_count)
            if self._should_cancel(task):
                raise CancelledError

        try:
            try:
                result = compute(record_progress)
            finally:
                # This precedes the result, so that a request that follows it starts a new task.
                with self._lock:
                    del self._running_tasks[key]
        except CancelledError:
            task.future.set_exception(UserError("The search was interrupted. Reload this page to resume it."))
        except Exception as error:
            task.future.set_exception(error)
        else:
            task.future.set_result(result)

    def _should_cancel(self, task: BackgroundTask[Result]) -> bool:
        cutoff_s = monotonic() - self._poll_timeout_s
        with self._lock:
            has_polled_task = any(other.polled_at_s > cutoff_s for other in self._running_tasks.values())
            return self._is_closed or (has_polled_task and task.polled_at_s <= cutoff_s)
