import os
import subprocess
import sys

import pytest

from infra.harness.processes import wait_until
from taxastream.core.workspace import Workspace
from taxastream_services.scheduler import run_embedding_job
from tests.support.commands import run_command

CHECK_INTERVAL_S = 0.01


@pytest.fixture
def replace_interpreter(tmp_path, monkeypatch):
    """Return a function that makes a shell script the job's command. Its output goes to the returned path."""

    def write_script(commands):
        script_path = tmp_path / "interpreter"
        script_path.write_text(f"#!/bin/sh\nexec >>{tmp_path}/output\n{commands}\n")
        script_path.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(script_path))
        return tmp_path / "output"

    return write_script


def test_job_runs_at_idle_priority_and_ends_with_the_service(tmp_path, replace_interpreter):
    output_path = replace_interpreter('echo "$$ $5 $6 $7 $8"; exec sleep 600')

    with run_embedding_job(Workspace.open(tmp_path), CHECK_INTERVAL_S):
        wait_until(lambda: output_path.exists() and output_path.read_text())
        process_id, *arguments = output_path.read_text().split()
        wait_until(lambda: os.getpriority(os.PRIO_PROCESS, int(process_id)) == 19)

    assert arguments == ["embed", "--background", "--parent-pid", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(process_id), 0)


def test_failed_job_is_a_warning(tmp_path, replace_interpreter, caplog):
    replace_interpreter("exit 1")

    with run_embedding_job(Workspace.open(tmp_path), CHECK_INTERVAL_S):
        wait_until(lambda: "tried again in an hour" in caplog.text)


def test_job_exits_if_its_service_is_dead(tmp_path):
    with subprocess.Popen(["true"]) as service:
        pass

    result = run_command(tmp_path, "embed", "--background", "--parent-pid", service.pid, should_succeed=False)

    assert (result.returncode, result.stderr) == (1, "")
