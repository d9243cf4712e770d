"""A private Ray cluster of two nodes with one CPU each, which commands join as a shared cluster.

A child process owns the nodes, so that its private environment does not leak into the caller. It prints
one JSON line when it is ready, and replaces the worker node for each line of input.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from infra.harness.processes import LoggedProcess, kill_process_tree
from taxastream_jobs.cluster import use_private_ray_environment
from taxastream_jobs.ray_compat import skip_unused_daemons

_REPOSITORY_ROOT = Path(__file__).parents[2]
_NODE_OPTIONS = {"num_cpus": 1, "object_store_memory": 100 * 2**20}


class TwoNodeCluster:
    def __init__(self, log_path: Path, environment: Mapping[str, str] | None = None) -> None:
        """Start both nodes, with `environment` added to that of this process, and wait until they are up."""
        self.process = LoggedProcess(
            [sys.executable, "-m", __name__],
            log_path,
            cwd=_REPOSITORY_ROOT,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        try:
            self.client_environment = self._read_reply()
            """The variables with which a command joins the cluster."""
        except BaseException:
            self.close()
            raise

    def replace_worker_node(self) -> None:
        """Kill the node that is not the head, and start another without waiting for it."""
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        self._read_reply()

    def find_serve_replicas(self, deployment_prefix: str) -> list[psutil.Process]:
        """Return the processes of the Serve deployments whose names start with `deployment_prefix`."""
        replicas = []
        for process in self.process.children(recursive=True):
            with suppress(psutil.Error):
                title = " ".join(process.cmdline())
                if "ServeReplica" in title and f":{deployment_prefix}" in title:
                    replicas.append(process)
        return replicas

    def close(self) -> None:
        """Kill every process of the cluster."""
        kill_process_tree(self.process)
        self.process.stdin.close()
        self.process.stdout.close()

    def _read_reply(self) -> dict[str, str]:
        for line in self.process.stdout:
            # Ray also prints to standard output.
            if line.startswith(b"{"):
                return json.loads(line)
        raise ChildProcessError(f"The Ray cluster has exited:\n{self.process.read_log()}")


def run_nodes_until_input_closes() -> None:
    with use_private_ray_environment(), skip_unused_daemons():
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args=_NODE_OPTIONS | {"include_dashboard": False})
        worker_node = cluster.add_node(**_NODE_OPTIONS)
        ray_variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        print(json.dumps(ray_variables | {"RAY_ADDRESS": cluster.address}), flush=True)
        for _ in sys.stdin:
            cluster.remove_node(worker_node, allow_graceful=False)
            worker_node = cluster.add_node(**_NODE_OPTIONS, wait=False)
            print("{}", flush=True)
        cluster.shutdown()


if __name__ == "__main__":
    run_nodes_until_input_closes()
