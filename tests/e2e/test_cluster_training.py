from contextlib import closing, suppress
from ipaddress import ip_address

import psutil
import pytest
import torch
from safetensors.torch import load_file

from infra.harness.processes import kill_process_tree, wait_until
from infra.harness.ray_cluster import TwoNodeCluster
from taxastream.training.dataset import build_dataset
from taxastream.training.inputs import read_training_inputs
from taxastream.training.job import MemberJob
from taxastream.training.recipe import load_recipe
from taxastream_jobs.training.member_state import MemberFiles
from tests.support.commands import start_command
from tests.support.models import fit_members_in_process

pytestmark = pytest.mark.ray

BATCH_SIZE = 8
MEMBER = (
    '[[members]]\nmodel = "deit_tiny_patch16_224.fb_in1k"\nsize_px = 32\nblocks = 1\nbf16_on_cpu = false\n'
)
RECIPE = f"""
checkpoint_interval_s = 0.5
[[stages]]
optimiser = "sgd"
learning_rate = 0.003
batch_size = {BATCH_SIZE}
steps = 300
{MEMBER}workers = 2
{MEMBER}{MEMBER}"""


@pytest.fixture
def two_node_cluster(tmp_path, monkeypatch):
    """Two Ray nodes of one CPU each, which the commands of the test join."""
    with closing(TwoNodeCluster(tmp_path / "cluster.log")) as cluster:
        for name, value in cluster.client_environment.items():
            monkeypatch.setenv(name, value)
        yield cluster


def list_worker_listen_addresses(cluster):
    """Return the IP address of every listening socket of the Ray Train workers."""
    addresses = []
    for process in cluster.process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                sockets = [socket for socket in process.net_connections() if socket.status == "LISTEN"]
                addresses += [ip_address(socket.laddr.ip.removeprefix("::ffff:")) for socket in sockets]
    return addresses


def test_a_killed_and_resumed_run_on_two_nodes_matches_one_process(
    two_node_cluster, simulated_lake, tmp_path
):
    """The first member spans both nodes, and the other two then take one node each."""
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text(RECIPE)
    workspace_root = tmp_path / "workspace"
    train_arguments = ("train", simulated_lake / "val", "--recipe", recipe_path)

    with start_command(workspace_root, *train_arguments) as killed_command:
        wait_until(lambda: any(workspace_root.glob("runs/*/member-0/checkpoint_*")), killed_command)
        [run_directory] = workspace_root.glob("runs/default-*")
        member_files = [MemberFiles(run_directory, index) for index in range(3)]
        wait_until(lambda: member_files[0].read_status().seen_image_count > BATCH_SIZE, killed_command)
        listen_addresses = list_worker_listen_addresses(two_node_cluster)
        kill_process_tree(killed_command)
    assert listen_addresses
    assert all(address.is_loopback for address in listen_addresses)
    assert not member_files[0].weights_path.exists()

    with start_command(workspace_root, *train_arguments) as resumed_command:
        wait_until(lambda: member_files[0].read_status().resumed_image_count, resumed_command)
        # Calibration takes as long again, and is the same as on one node.
        wait_until(lambda: "Calibrating" in resumed_command.read_log(), resumed_command)
    assert (
        "Training deit_tiny_patch16_224@32, deit_tiny_patch16_224@32 on the CPU" in resumed_command.read_log()
    )

    recipe = load_recipe(str(recipe_path))
    dataset = build_dataset(read_training_inputs([simulated_lake / "val"]), recipe, tmp_path)
    # The last two members are equal, so they share their initial weights.
    initial_paths = [run_directory / f"start-{index}.safetensors" for index in (0, 1, 1)]
    jobs = [
        MemberJob(recipe, index, dataset.image_sets, dataset.preprocessing, dataset.taxonomy, initial_path)
        for index, initial_path in enumerate(initial_paths)
    ]
    expected_weights = [
        load_file(member.weights_path) for member in fit_members_in_process(jobs, tmp_path, None)
    ]
    cluster_weights = [load_file(files.weights_path) for files in member_files]
    torch.testing.assert_close(cluster_weights, expected_weights, atol=1e-4, rtol=0)
    assert cluster_weights[0]["backbone.head.bias"].abs().max() > 1e-3
