"""Traces every socket call of a default run, in a network namespace that has only loopback."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from infra.harness.processes import wait_until
from taxastream.core.workspace import Workspace
from taxastream.sources import simulator
from taxastream.storage.delta_tables import count_rows, open_table
from taxastream.training.initial_weights import fetch_initial_weights
from taxastream.training.recipe import load_recipe
from tests.support.commands import COMMAND, start_command
from tests.support.environment import skip_or_fail

pytestmark = pytest.mark.ray

LOOPBACK_ADDRESSES = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
NAMESPACE_PREFIX = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
STRACE_OPTIONS = "-f --seccomp-bpf -qq -s0 -e trace=connect,bind,sendto,sendmsg,sendmmsg -e signal=none -A"
TRACE_FILE_NAME = "trace"
# Any outbound call would come from a library, and the smallest ensemble uses the same ones as the default.
RECIPE = """
stages = [{steps = 2}]
members = [
    {model = "deit_tiny_patch16_224.fb_in1k", blocks = 1, size_px = 32, target = "contextual"},
    {model = "deit_tiny_patch16_224.fb_in1k", blocks = 1, size_px = 32},
]
"""


@pytest.fixture
def recipe_path(tmp_path, monkeypatch):
    """Downloads the recipe's weights. That is the one allowed call, so it precedes `tracing_prefix`."""
    path = tmp_path / "recipe.toml"
    path.write_text(RECIPE)
    fetch_initial_weights(load_recipe(str(path)), tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return path


@pytest.fixture
def tracing_prefix(tmp_path, monkeypatch):
    """A command prefix that isolates the network, and appends socket calls to the trace in `tmp_path`."""
    has_tools = all(map(shutil.which, ("strace", "unshare", "ip")))
    if not has_tools or subprocess.run([*NAMESPACE_PREFIX, "true"]).returncode:
        skip_or_fail("needs strace, iproute2 and network namespaces")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
    # Libraries omit telemetry on a build server, behind a local proxy, or given a file in the home directory.
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in os.environ:
        if name in ("CI", "NNCF_CI", "RAY_USAGE_STATS_ENABLED") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return [*NAMESPACE_PREFIX, "strace", *STRACE_OPTIONS.split(), "-o", str(tmp_path / TRACE_FILE_NAME)]


def read_traced_addresses(trace_directory):
    """Return every IP address in the trace, and "DNS" if a name was looked up."""
    trace = (trace_directory / TRACE_FILE_NAME).read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    # The resolver may be on loopback.
    if "htons(53)" in trace:
        addresses.add("DNS")
    return addresses


def test_trace_shows_a_socket_that_is_not_on_loopback(tracing_prefix, tmp_path):
    script = "import socket; socket.socket().bind(('', 0))"

    subprocess.run([*tracing_prefix, sys.executable, "-c", script], check=True)

    assert read_traced_addresses(tmp_path) - LOOPBACK_ADDRESSES == {"0.0.0.0"}


def test_default_run_uses_only_loopback(recipe_path, tracing_prefix, tmp_path):
    workspace = tmp_path / "workspace"
    images_directory = tmp_path / "images"
    simulator.write_class_directories(images_directory, images_per_class=3)

    def run_traced_command(*arguments):
        result = subprocess.run(
            [*tracing_prefix, *COMMAND, "--workspace", workspace, *arguments], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result

    def has_predictions():
        predictions = open_table(Workspace.open(workspace).tables, "predictions")
        return predictions and count_rows(predictions)

    training = run_traced_command("train", images_directory, "--recipe", recipe_path)
    assert "No taxonomy was given" in training.stderr
    # After two steps the model may be at chance level, and is then not current.
    run_traced_command("models", "promote", training.stdout.split()[-1])
    run_traced_command("evaluate", images_directory)
    serve_arguments = ["serve", "--watch", images_directory, "--deployment", "lake"]
    with start_command(workspace, *serve_arguments, prefix=tracing_prefix) as tracer:
        wait_until(lambda: "Serving." in tracer.read_log() and has_predictions(), tracer)
        tracer.children()[0].send_signal(signal.SIGTERM)
        # While Ray's processes are being killed, strace itself sometimes fails with this error and status 1.
        assert tracer.wait() == 0 or "strace: ptrace(PTRACE_LISTEN" in tracer.read_log()
        assert "Stopped: 15 classified" in tracer.read_log()
    assert "lake" in run_traced_command("counts").stdout

    assert {"127.0.0.1"} <= read_traced_addresses(tmp_path) <= LOOPBACK_ADDRESSES
    assert not {".ray", "intel", "ray_bootstrap_config.yaml"} & {path.name for path in tmp_path.iterdir()}
