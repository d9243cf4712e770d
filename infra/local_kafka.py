"""Runs a one-node Apache Kafka on loopback, from its Maven artifacts. Needs Java 25 and Maven 3.10.

python3 infra/local_kafka.py [--port 9092] [--data kafka-data]
"""

import argparse
import base64
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

LOOPBACK = "127.0.0.1"
_POM_PATH = Path(__file__).parent / "kafka" / "pom.xml"
_CLASS_PATH_CACHE = _POM_PATH.parent / "target" / "class-path"
_JVM_OPTIONS = ("-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
_START_TIMEOUT_S = 120
_POLL_INTERVAL_S = 0.05


class KafkaUnavailableError(Exception):
    """The local broker cannot be started."""


@dataclass(frozen=True)
class LocalBroker:
    address: str
    process: subprocess.Popen[bytes]


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def has_kafka_tools() -> bool:
    """Return whether Java and Maven are on PATH."""
    return bool(shutil.which("java") and shutil.which("mvn"))


@contextmanager
def run_local_kafka(
    data_directory: Path, port: int, extra_properties: str = "", format_options: Sequence[str] = ()
) -> Generator[LocalBroker]:
    """Yield the broker once it accepts connections, and shut it down after the block.

    Args:
        data_directory: Holds the messages and `kafka.log`. A later broker resumes from it.
        extra_properties: Lines of broker properties, which override the defaults.
        format_options: Options for formatting a new storage directory, such as the initial logins.
    """
    if not has_kafka_tools():
        raise KafkaUnavailableError("A local Kafka needs Java 25 and Maven 3.10. Install them and try again.")
    if _is_port_listening(port):
        raise KafkaUnavailableError(f"Port {port} is in use. Choose another with --port.")
    data_directory = data_directory.resolve()
    data_directory.mkdir(parents=True, exist_ok=True)
    properties_path = data_directory / "server.properties"
    properties_path.write_text(_format_broker_properties(data_directory, port) + extra_properties)
    java_command = ["java", *_JVM_OPTIONS, "-cp", _resolve_class_path(data_directory)]
    if not (data_directory / "log" / "meta.properties").exists():
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        format_arguments = ["format", f"--cluster-id={cluster_id}", "-c", str(properties_path)]
        _run_tool([*java_command, "kafka.tools.StorageTool", *format_arguments, *format_options])

    log_path = data_directory / "kafka.log"
    broker_command = [*java_command, "kafka.Kafka", str(properties_path)]
    with (
        log_path.open("ab") as log_file,
        subprocess.Popen(broker_command, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not _is_port_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise KafkaUnavailableError(f"Kafka did not start. See {log_path}")
                time.sleep(_POLL_INTERVAL_S)
            yield LocalBroker(f"{LOOPBACK}:{port}", process)
        finally:
            process.terminate()


def _resolve_class_path(scratch_directory: Path) -> str:
    """Return the broker's Java class path. Maven takes seconds, so its result is cached."""
    with suppress(OSError):
        cached_class_path = _CLASS_PATH_CACHE.read_text()
        has_all_jars = all(Path(jar).is_file() for jar in cached_class_path.split(os.pathsep))
        if has_all_jars and _CLASS_PATH_CACHE.stat().st_mtime >= _POM_PATH.stat().st_mtime:
            return cached_class_path
    output_path = scratch_directory / "class-path"
    maven_goal = ["dependency:build-classpath", f"-Dmdep.outputFile={output_path}"]
    _run_tool(["mvn", "-q", "-B", "-f", str(_POM_PATH), *maven_goal])
    # The checkout may be read-only, and two brokers may start at once.
    with suppress(OSError):
        _CLASS_PATH_CACHE.parent.mkdir(exist_ok=True)
        temporary_path = _CLASS_PATH_CACHE.with_suffix(f".{os.getpid()}")
        shutil.copy(output_path, temporary_path)
        temporary_path.replace(_CLASS_PATH_CACHE)
    return output_path.read_text()


def _format_broker_properties(data_directory: Path, port: int) -> str:
    controller_address = f"{LOOPBACK}:{find_free_port()}"
    return f"""process.roles=broker,controller
node.id=1
controller.quorum.voters=1@{controller_address}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://{LOOPBACK}:{port},CONTROLLER://{controller_address}
advertised.listeners=PLAINTEXT://{LOOPBACK}:{port}
log.dirs={(data_directory / "log").as_posix()}
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
log.cleaner.dedupe.buffer.size=8000000
"""


def _run_tool(command: list[str]) -> None:
    """Raise KafkaUnavailableError, with the end of the output, if `command` fails."""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        output = result.stdout + result.stderr
        raise KafkaUnavailableError(f"{command[0]} failed:\n{output[-2000:]}")


def _is_port_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description="Run Apache Kafka on loopback until Ctrl-C.")
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--data", type=Path, default=Path("kafka-data"), help="directory for the messages")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), run_local_kafka(arguments.data, arguments.port) as broker:
            print(f"Kafka is listening on {broker.address}. Press Ctrl-C to stop it.", flush=True)
            sys.exit(broker.process.wait())
    except KafkaUnavailableError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
