"""Runs a service's background jobs in subprocesses, so that their faults and memory spare the service."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream.retraining.schedule import find_due_models
from taxastream.storage.delta_tables import read_change_token

_CHECK_INTERVAL_S = 60
_RETRY_DELAY_S = 3600
_TERMINATION_TIMEOUT_S = 30
_PROCESS_POLL_INTERVAL_S = 1
_LOWEST_NICE_PRIORITY = 19


def run_retraining_scheduler(workspace: Workspace) -> AbstractContextManager[None]:
    """Retrain in the background for the duration of the context, if the settings have a trigger for it."""
    settings = workspace.settings.retrain
    if not (settings.schedule or settings.after_labels):
        return nullcontext()
    return _run_in_thread(lambda stop_event: _retrain_whenever_due(workspace, stop_event))


def run_embedding_job(
    workspace: Workspace, check_interval_s: float = _CHECK_INTERVAL_S
) -> AbstractContextManager[None]:
    """Embed new images at idle priority for the duration of the context, unless the settings turn it off."""
    if not workspace.settings.serving.embed:
        return nullcontext()
    return _run_in_thread(lambda stop_event: _embed_after_changes(workspace, stop_event, check_interval_s))


@contextmanager
def _run_in_thread(run_until_stopped: Callable[[threading.Event], None]) -> Generator[None]:
    stop_event = threading.Event()
    thread = threading.Thread(target=run_until_stopped, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _retrain_whenever_due(workspace: Workspace, stop_event: threading.Event) -> None:
    delay_s = 0
    while not stop_event.wait(delay_s):
        delay_s = _CHECK_INTERVAL_S
        try:
            if not find_due_models(workspace):
                continue
            exit_code = _run_subprocess(workspace, ["retrain", "--if-due"], stop_event)
        except Exception as error:
            # A storage outage must not end the schedule.
            is_unexpected = not isinstance(error, UserError)
            logger.warning(f"Cannot tell whether retraining is due: {error}", exc_info=is_unexpected)
            continue
        if exit_code != 0 and not stop_event.is_set():
            logger.warning("Retraining failed. If it is still due in an hour, it will be tried again.")
            delay_s = _RETRY_DELAY_S


def _embed_after_changes(workspace: Workspace, stop_event: threading.Event, check_interval_s: float) -> None:
    """Run `embed --background` whenever images or a current model have changed since its last success."""
    embedded_state = None
    delay_s = check_interval_s
    while not stop_event.wait(delay_s):
        delay_s = check_interval_s
        try:
            registry = ModelRegistry(workspace)
            current_versions = [registry.get_current_version(name) for name in registry.list_model_names()]
            state = (read_change_token(workspace.tables, "predictions"), current_versions)
            if state == embedded_state:
                continue
            arguments = ["embed", "--background", "--parent-pid", str(os.getpid())]
            exit_code = _run_subprocess(workspace, arguments, stop_event, is_idle_job=True)
        except Exception as error:
            is_unexpected = not isinstance(error, UserError)
            logger.warning(f"Cannot start the embedding job: {error}", exc_info=is_unexpected)
            continue
        if exit_code == 0:
            embedded_state = state
        elif not stop_event.is_set():
            logger.warning(
                "Embedding failed, which affects only similarity search. It will be tried again in an hour. "
                "To turn it off, set `embed = false` under [serving]."
            )
            delay_s = _RETRY_DELAY_S


def _run_subprocess(
    workspace: Workspace, arguments: Sequence[str], stop_event: threading.Event, *, is_idle_job: bool = False
) -> int:
    """Run a command until it exits or `stop_event` is set, and return its exit code.

    Args:
        is_idle_job: Give it only processor time that no other process wants. A GPU has no such priority, so
            it gets none.
    """
    command = [sys.executable, "-m", "taxastream_services", "--workspace", str(workspace.root), *arguments]
    idle_variables = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    environment = os.environ | idle_variables if is_idle_job else None
    # In a process group of its own, Ctrl-C reaches only the service, which then ends the job.
    process_group = 0 if is_idle_job else None
    with subprocess.Popen(
        command, stdout=sys.__stderr__, env=environment, process_group=process_group
    ) as process:
        if is_idle_job:
            _set_idle_priority(process.pid)
        while process.poll() is None:
            if stop_event.wait(_PROCESS_POLL_INTERVAL_S):
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_TERMINATION_TIMEOUT_S)
                process.kill()
    return process.returncode


def _set_idle_priority(process_id: int) -> None:
    """Call this before the process starts threads, which inherit its priority."""
    # The process may have exited, and some sandboxes refuse a scheduling policy.
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, process_id, _LOWEST_NICE_PRIORITY)
        if hasattr(os, "SCHED_IDLE"):
            os.sched_setscheduler(process_id, os.SCHED_IDLE, os.sched_param(0))
