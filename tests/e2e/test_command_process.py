"""What only a real process shows of a command: its imports, exit status and error output."""

import subprocess
import sys

import pytest

from tests.support.commands import COMMAND, run_command
from tests.support.tables import store_predictions


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["counts", "--rank", "order"]])
def test_queries_load_neither_torch_nor_ray_nor_pandas(workspace, arguments):
    store_predictions(workspace, "lake", [("2024-05-01", "daphnia")])
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--workspace", workspace, *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported_modules & {"typer", "torch", "ray", "openvino", "pandas.core"} == {"typer"}


def test_a_user_error_is_one_line_with_exit_status_1(workspace):
    result = run_command(workspace, "counts", "--rank", "tribe", should_succeed=False)
    [message] = result.stderr.splitlines()
    assert (result.returncode, message.startswith("Error: ")) == (1, True)


def test_classify_stores_images_and_prints_its_summary(workspace, simulated_lake):
    result = run_command(workspace, "classify", simulated_lake / "val", "--deployment", "lake")
    assert result.stdout == "60 classified, 0 rejected, 0 already stored.\n"
