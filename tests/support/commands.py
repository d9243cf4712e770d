"""Runs the `taxastream` command, in this process or in a subprocess."""

import json
import logging
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from io import BytesIO, StringIO, TextIOWrapper
from pathlib import Path

from typer.main import get_command

from infra.harness.processes import LoggedProcess, kill_process_tree
from taxastream.core.logging import logger
from taxastream_services.cli.main import app, exit_on_user_error

COMMAND = [sys.executable, "-m", "taxastream_services"]


def run_command(workspace, *arguments, should_succeed=True):
    """Run the command in a subprocess, and assert its exit status."""
    result = subprocess.run(
        [*COMMAND, *_build_arguments(workspace, arguments)], capture_output=True, text=True
    )
    return _check_command_result(result, should_succeed)


def invoke_command(workspace, *arguments, should_succeed=True):
    """Run the command in this process, which saves its imports, and assert its exit status."""
    command_arguments = _build_arguments(workspace, arguments)
    stdout = TextIOWrapper(BytesIO(), encoding="utf-8", write_through=True)
    stderr = StringIO()
    exit_status = 0
    try:
        with redirect_stdout(stdout), redirect_stderr(stderr), _copy_log_to(stderr), exit_on_user_error():
            _build_click_command().main(command_arguments, "taxastream")
    except SystemExit as exit_request:
        exit_status = exit_request.code or 0
    if isinstance(exit_status, str):
        print(exit_status, file=stderr)
        exit_status = 1
    result = subprocess.CompletedProcess(
        command_arguments, exit_status, stdout.buffer.getvalue().decode(), stderr.getvalue()
    )
    return _check_command_result(result, should_succeed)


def read_command_rows(workspace, *arguments):
    """Invoke a command that prints rows, and return them as dictionaries."""
    return json.loads(invoke_command(workspace, *arguments, "--format", "json").stdout)


@contextmanager
def start_command(workspace, *arguments, prefix=()):
    """Yield a background process that logs to `process.log_path`. On exit, kill it and its children."""
    log_path = Path(workspace).with_name(f"{arguments[0]}-{time.monotonic_ns()}.log")
    process = LoggedProcess([*prefix, *COMMAND, *_build_arguments(workspace, arguments)], log_path)
    try:
        yield process
    finally:
        kill_process_tree(process)
        print(process.read_log())


@cache
def _build_click_command():
    return get_command(app)


def _build_arguments(workspace, arguments):
    return ["--workspace", str(workspace), *map(str, arguments)]


def _check_command_result(result, should_succeed):
    assert (result.returncode == 0) == should_succeed, result.stderr
    assert "Traceback" not in result.stderr
    return result


@contextmanager
def _copy_log_to(stream):
    handler = logging.StreamHandler(stream)
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
