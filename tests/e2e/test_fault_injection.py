"""A short run of the fault harness, as the command in docs/reliability.md."""

import subprocess
import sys

import pytest

from tests.support.environment import REPOSITORY_ROOT, require_kafka_tools, skip_or_fail

pytestmark = pytest.mark.ray

FAULT_NAMES = [
    "kill_feeder",
    "kill_replica",
    "add_partition",
    "maintain",
    "classify_twice",
    "storage_blink",
    "fill_disk",
    "rebalance",
    "kill_between_commits",
    "kill_node",
]


def test_each_image_is_stored_once_despite_faults_on_two_ray_nodes(synthetic_template, tmp_path):
    require_kafka_tools()
    if subprocess.run("unshare --map-root-user --mount true", shell=True).returncode:
        skip_or_fail("the harness needs Linux user namespaces")
    options = ["--images", "600", "--images-per-s", "25", "--only", *FAULT_NAMES]

    result = subprocess.run(
        [sys.executable, "-m", "benchmarks.faults", synthetic_template, tmp_path / "run", *options],
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
    )

    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(" 0 lost, 0 too many") == 3
