"""The whole streaming system as real processes: a broker, two Ray nodes, a service and a feeder."""

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pyarrow as pa

from infra.harness.camera import DEPLOYMENT, SimulatedCamera
from infra.harness.injection import CLOCK_FILE_VARIABLE, CLOCK_PATH, POISON_PATH, build_python_path
from infra.harness.object_store import ObjectStore
from infra.harness.processes import LoggedProcess, kill_process_tree, wait_until
from infra.harness.proxies import StoreProxy, ThrottlingProxy, run_server_thread
from infra.harness.ray_cluster import TwoNodeCluster
from infra.local_kafka import LOOPBACK, LocalBroker, find_free_port, run_local_kafka
from taxastream.core.workspace import Workspace
from taxastream.storage.delta_tables import open_existing_table
from taxastream_services.kafka.topic import Topic

_LOSS_NOTICE_PREDICATE = "starts_with(source, 'kafka:')"


class StreamingSystem:
    """Each `start_` method sets the attribute of its component, and replaces one that has been killed."""

    broker: LocalBroker
    cluster: TwoNodeCluster
    service: LoggedProcess
    feeder: LoggedProcess
    link_proxy: ThrottlingProxy | None = None
    store_proxy: StoreProxy | None = None

    def __init__(
        self, workspace: Workspace, camera: SimulatedCamera, scratch_directory: Path, broker_address: str = ""
    ) -> None:
        """Start nothing yet. Given the `broker_address` of a running broker, omit `start_broker`."""
        self.workspace = workspace
        self.camera = camera
        self.kafka_log_directory = scratch_directory / "kafka" / "log"
        self.clock_offset_path = scratch_directory / "clock-offset"
        self.is_loss_expected = False
        """A fault has destroyed messages, so loss notices are correct."""
        self._scratch_directory = scratch_directory
        self._broker_port = find_free_port()
        broker_address = broker_address or f"{LOOPBACK}:{self._broker_port}"
        self.topic = Topic.from_address(broker_address, workspace.settings.kafka)
        self._environment: dict[str, str] = {}
        self._injection_paths: list[Path] = []
        self._process_stack = ExitStack()
        self._broker_stack = ExitStack()
        self._proxy_stack = ExitStack()

    def enable_link_proxy(self) -> None:
        """Route Kafka's clients through `link_proxy`. Call it before `start_broker`."""
        proxy = ThrottlingProxy(self._broker_port)
        self.link_proxy = self._proxy_stack.enter_context(run_server_thread(proxy))

    def enable_store_proxy(self, store: ObjectStore) -> None:
        """Route the product's S3 requests through `store_proxy`. The harness reads the store directly."""
        proxy = StoreProxy(store.port)
        self.store_proxy = self._proxy_stack.enter_context(run_server_thread(proxy))
        self._environment |= store.get_environment(proxy.server_port)

    def enable_clock_offset(self) -> None:
        """Shift the wall clock of processes started from now on by the seconds in `clock_offset_path`."""
        self._injection_paths.append(CLOCK_PATH)
        self._environment[CLOCK_FILE_VARIABLE] = str(self.clock_offset_path)

    def start_broker(self) -> None:
        self._broker_stack.close()
        extra_properties = ""
        if self.link_proxy:
            proxy_port = self.link_proxy.server_address[1]
            extra_properties = f"advertised.listeners=PLAINTEXT://{LOOPBACK}:{proxy_port}\n"
        broker = run_local_kafka(self.kafka_log_directory.parent, self._broker_port, extra_properties)
        self.broker = self._broker_stack.enter_context(broker)

    def start_cluster(self) -> None:
        """Start the two Ray nodes, whose workers die on a poison image."""
        python_path = build_python_path(*self._injection_paths, POISON_PATH)
        environment = self._environment | {"PYTHONPATH": python_path}
        cluster = TwoNodeCluster(self._scratch_directory / "ray.log", environment)
        self.cluster = self._process_stack.enter_context(closing(cluster))

    def start_service(self) -> None:
        self.service = self.start_command(
            "serve", "--kafka", *self.topic.brokers, environment=self.cluster.client_environment
        )

    def start_feeder(self) -> None:
        self.feeder = self.start_feed_command("--watch")

    def start_feed_command(self, *options: str) -> LoggedProcess:
        """Start `taxastream feed` on the camera's directory."""
        destination_options = ["--deployment", DEPLOYMENT, "--kafka", *self.topic.brokers]
        return self.start_command("feed", self.camera.directory, *destination_options, *options)

    def start_command(
        self, command_name: str, *arguments: str | Path, environment: Mapping[str, str] | None = None
    ) -> LoggedProcess:
        """Start a taxastream command, which logs to COMMAND_NAME.log in the scratch directory."""
        variables = {**os.environ, **self._environment, **(environment or {})}
        if self._injection_paths:
            variables["PYTHONPATH"] = build_python_path(*self._injection_paths)
        program = [sys.executable, "-m", "taxastream_services", "--workspace", self.workspace.root]
        log_path = self._scratch_directory / f"{command_name}.log"
        process = LoggedProcess([*program, command_name, *arguments], log_path, env=variables)
        self._process_stack.callback(kill_process_tree, process)
        return process

    def wait_for_replicas(self, deployment_prefix: str) -> list[psutil.Process]:
        """Return the replicas of the matching Serve deployments, once there is at least one."""
        return wait_until(lambda: self.cluster.find_serve_replicas(deployment_prefix), interval_s=0.25)

    def read_image_ids(self, table_name: str) -> list[str]:
        """Return the `image_id` of each row, except those of loss notices."""
        predicate = f"NOT {_LOSS_NOTICE_PREDICATE}" if table_name == "rejects" else None
        table = open_existing_table(self.workspace.tables, table_name)
        return pa.table(table.scan(columns=["image_id"], predicate=predicate))["image_id"].to_pylist()

    def read_loss_notices(self) -> dict[str, str]:
        """Return the reasons of the rejects that name a Kafka position, by position."""
        rejects = open_existing_table(self.workspace.tables, "rejects")
        rows = pa.table(rejects.scan(columns=["source", "reason"], predicate=_LOSS_NOTICE_PREDICATE))
        return {row["source"]: row["reason"] for row in rows.to_pylist()}

    def count_predictions(self) -> int:
        return open_existing_table(self.workspace.tables, "predictions").count()

    def close(self) -> None:
        """Kill every process that this object has started, and stop the proxies."""
        self._process_stack.close()
        self._broker_stack.close()
        self._proxy_stack.close()
