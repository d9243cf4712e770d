"""The safeguards and the cleanup of a private cluster. A stub replaces Ray, so no cluster is started."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from infra.harness.processes import has_process_exited, wait_until
from taxastream_jobs import ray_compat
from taxastream_jobs.cluster import open_ray_session
from tests.support.signals import restore_signal_handlers_and_environment

FAKE_RAYLET_SCRIPT = """
import subprocess
agent = subprocess.Popen(["sleep", "60"])
print(agent.pid, flush=True)
agent.wait()
"""


@pytest.fixture
def ray_stub(monkeypatch):
    """The module that `import ray` returns. Each test sets its `init`."""
    stub = SimpleNamespace(shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", stub)
    monkeypatch.setattr(ray_compat, "block_ray_sigterm_handler", nullcontext)
    monkeypatch.setattr(ray_compat, "skip_unused_daemons", nullcontext)
    with restore_signal_handlers_and_environment():
        os.environ.pop("RAY_ADDRESS", None)
        yield stub


@pytest.mark.parametrize("ray_address", ["", "local"])
def test_every_request_for_a_new_cluster_gets_the_safeguards(ray_stub, ray_address):
    os.environ["RAY_ADDRESS"] = ray_address
    real_home = Path.home()

    def assert_private_environment():
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
        assert os.environ["RAY_AUTH_MODE"] == "token"
        assert os.environ["RAY_AUTH_TOKEN"]
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert os.environ["RAY_ENABLE_AUTO_CONNECT"] == "0"

    def check_init_arguments(address, *, runtime_env, include_dashboard, **_):
        assert_private_environment()
        assert (address, include_dashboard) == ("local", False)
        assert runtime_env["worker_process_setup_hook"].endswith(".bind_replicas_to_loopback")

    ray_stub.init = check_init_arguments
    with open_ray_session():
        assert_private_environment()
    assert Path.home() == real_home


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_during_start_leaves_no_agent(ray_stub, signal_number):
    processes = SimpleNamespace()

    def start_raylet_and_interrupt(*_, **__):
        processes.raylet = subprocess.Popen(
            [sys.executable, "-c", FAKE_RAYLET_SCRIPT], stdout=subprocess.PIPE
        )
        with processes.raylet.stdout as output:
            processes.agent = psutil.Process(int(output.readline()))
        signal.raise_signal(signal_number)

    def kill_raylet():
        processes.raylet.kill()
        processes.raylet.wait()

    ray_stub.init = start_raylet_and_interrupt
    ray_stub.shutdown = kill_raylet
    with pytest.raises(KeyboardInterrupt), open_ray_session():
        pytest.fail("the interrupt was lost")
    wait_until(lambda: has_process_exited(processes.agent), timeout_s=10)
