"""Starts child processes with a log file, waits for conditions on them, and kills them."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL, Signals
from typing import Any

import psutil


class LoggedProcess(psutil.Popen):
    """A child process whose stdout and stderr go to the end of `log_path`, unless `popen_options` differ."""

    def __init__(self, command: Sequence[str | Path], log_path: Path, **popen_options: Any) -> None:
        with log_path.open("ab") as log_file:
            options = {"stdout": log_file, "stderr": log_file} | popen_options
            super().__init__(list(map(os.fspath, command)), **options)
        self.log_path = log_path

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")


def wait_until[Result](
    condition: Callable[[], Result],
    process: LoggedProcess | None = None,
    timeout_s: float = 240,
    interval_s: float = 0.1,
) -> Result:
    """Poll `condition`, and return its first true result.

    Raises:
        ChildProcessError: `process` has exited. The message is its log.
        TimeoutError: `timeout_s` has passed.
    """
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if process and process.poll() is not None:
            raise ChildProcessError(process.read_log())
        if time.monotonic() > deadline:
            raise TimeoutError(f"The condition was still false after {timeout_s} s.")
        time.sleep(interval_s)
    return result


def signal_processes(processes: Iterable[psutil.Process], signal_number: Signals) -> None:
    """Send the signal to each of `processes` that still exists."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def kill_process_tree(process: psutil.Popen) -> None:
    """Kill `process` and its descendants, and wait for it. Does nothing if it has already been waited for."""
    if process.returncode is not None:
        return
    with suppress(psutil.NoSuchProcess):
        signal_processes([process, *process.children(recursive=True)], SIGKILL)
    process.wait()


def has_process_exited(process: psutil.Process) -> bool:
    """Return whether `process` is gone, or is a zombie that its parent has not waited for."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
