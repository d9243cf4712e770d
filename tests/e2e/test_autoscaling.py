from contextlib import closing
from signal import SIGCONT, SIGSTOP

import pytest

from infra.harness.camera import SimulatedCamera
from infra.harness.processes import signal_processes, wait_until
from infra.harness.system import StreamingSystem
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from tests.support.tables import open_writer

pytestmark = pytest.mark.ray

SETTINGS = """
[kafka]
topic = "scaling"
[serving]
console = ""
batch_images = 16
replicas = 1
max_replicas = 2
cpus_per_replica = 1
scale_up_after_s = 0.5
"""


def test_backlog_adds_a_replica_on_the_second_node_until_it_is_stored(kafka_address, workspace, tmp_path):
    (workspace / SETTINGS_FILE).write_text(SETTINGS)
    open_writer(workspace)
    camera = SimulatedCamera(tmp_path / "camera", seed=0)
    camera.write_images(200)
    with closing(StreamingSystem(Workspace.open(workspace), camera, tmp_path, kafka_address)) as system:

        def count_nodes_with_replicas():
            return len({replica.ppid() for replica in system.wait_for_replicas("EnsembleReplica")})

        system.start_cluster()
        system.start_service()
        wait_until(lambda: "Serving." in system.service.read_log(), system.service)
        assert count_nodes_with_replicas() == 1

        # With the first replica suspended, a small backlog lasts until a second replica is up.
        first_replicas = system.wait_for_replicas("EnsembleReplica")
        signal_processes(first_replicas, SIGSTOP)
        assert system.start_feed_command().wait() == 0
        wait_until(lambda: count_nodes_with_replicas() == 2, system.service, interval_s=0.25)
        signal_processes(first_replicas, SIGCONT)

        wait_until(
            lambda: system.count_predictions() >= len(camera.valid_ids), system.service, interval_s=0.25
        )
        wait_until(lambda: count_nodes_with_replicas() == 1, system.service, interval_s=0.25)
        assert sorted(system.read_image_ids("predictions")) == sorted(camera.valid_ids)
