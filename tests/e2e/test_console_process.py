"""The console in a process of its own."""

import re
import subprocess
import sys

from infra.harness.processes import wait_until
from tests.support.commands import start_command
from tests.support.console import ConsoleClient, store_hourly_predictions

PRINT_HEAVY_MODULES_SCRIPT = """
import pathlib, sys, urllib.request
from taxastream.core.workspace import Workspace
from taxastream_services.console.server import run_console

with run_console(Workspace.open(pathlib.Path(sys.argv[1])), "127.0.0.1:0", "default") as startup_url:
    opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
    url = opener.open(startup_url).url
    for route in ("overview", "models", "taxa", "review/doubtful"):
        opener.open(f"{url}api/{route}?line=default")
print({"torch", "ray", "openvino"} & sys.modules.keys())
"""


def test_command_serves_an_empty_workspace_and_stops_cleanly(tmp_path):
    with start_command(tmp_path / "new", "console", "--address", "127.0.0.1:0") as process:
        wait_until(lambda: "Ctrl-C" in process.read_log(), process)
        [startup_url] = re.findall(r"http://\S+", process.read_log())

        overview = ConsoleClient(startup_url, is_signed_in=True).get("/api/overview").json

        assert overview["deployments"] == []
        process.terminate()
        assert process.wait(20) == 0


def test_reviewing_imports_no_inference_library(workspace):
    store_hourly_predictions(workspace, ["dirt"])

    output = subprocess.check_output([sys.executable, "-c", PRINT_HEAVY_MODULES_SCRIPT, workspace], text=True)

    assert output == "set()\n"
