import re
import signal
import subprocess
import sys
from importlib.metadata import packages_distributions, requires

from infra.harness.processes import wait_until
from infra.harness.proxies import ThrottlingProxy, run_server_thread
from infra.local_kafka import find_free_port
from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import SETTINGS_FILE
from tests.support.commands import start_command
from tests.support.environment import REPOSITORY_ROOT
from tests.support.kafka import consume_inputs, create_unique_topic
from tests.support.tables import open_writer

IMAGE_BYTES = encode_image(create_noise_image())


def parse_distribution_names(requirement_lines):
    """Return the normalized names of the requirements that belong to no extra."""
    return {
        re.match(r"[\w-]+", line)[0].lower().replace("_", "-")
        for line in requirement_lines
        if "extra ==" not in line
    }


def test_feeder_waits_for_the_broker_and_after_a_restart_sends_only_new_files(kafka_address, tmp_path):
    topic = create_unique_topic(kafka_address)
    topic.ensure_exists()
    camera_directory = tmp_path / "camera"
    camera_directory.mkdir()
    workspace = tmp_path / "feeder"
    workspace.mkdir()
    (workspace / SETTINGS_FILE).write_text(f'watch_settle_s = 0.2\nkafka.topic = "{topic.name}"')
    # The broker becomes reachable when a proxy to it starts on this port.
    port = find_free_port()
    arguments = ["feed", camera_directory, "--deployment", "a", "--kafka", f"127.0.0.1:{port}", "--watch"]

    def assert_feeder_sends_one_image(feeder, expected_end_offset):
        with topic.open_admin() as admin:
            wait_until(lambda: topic.fetch_end_offsets(admin, [0])[0] >= expected_end_offset, feeder)
        feeder.send_signal(signal.SIGTERM)
        assert feeder.wait() == 0
        assert "1 sent" in feeder.read_log()

    (camera_directory / "before-the-broker.jpg").write_bytes(IMAGE_BYTES)
    with start_command(workspace, *arguments) as first_feeder:
        wait_until(lambda: "when the broker is available" in first_feeder.read_log(), first_feeder)
        with run_server_thread(ThrottlingProxy(int(kafka_address.rpartition(":")[2]), port)):
            assert_feeder_sends_one_image(first_feeder, expected_end_offset=1)
            (camera_directory / "while-stopped.jpg").write_bytes(IMAGE_BYTES)
            with start_command(workspace, *arguments) as second_feeder:
                assert_feeder_sends_one_image(second_feeder, expected_end_offset=2)

    inputs = consume_inputs(topic, open_writer(workspace), 2)
    assert [record.file_name for record in inputs] == ["before-the-broker.jpg", "while-stopped.jpg"]


def test_feed_runs_with_only_its_listed_requirements_and_no_posix_module(kafka_address, tmp_path):
    _comment, *feed_requirements = (
        (REPOSITORY_ROOT / "infra" / "feed-requirements.txt").read_text().splitlines()
    )
    other_names = parse_distribution_names(requires("taxastream")) - parse_distribution_names(
        feed_requirements
    )
    blocked_modules = [
        module_name
        for module_name, distribution_names in packages_distributions().items()
        if parse_distribution_names(distribution_names) & other_names
    ]
    assert {"torch", "ray", "pyarrow"} <= set(blocked_modules)
    blocked_modules += ["fcntl", "termios"]
    # A module that is None in sys.modules cannot be imported.
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}));"
        "from taxastream_services.cli.main import main; main()"
    )
    (tmp_path / "a.jpg").write_bytes(IMAGE_BYTES)
    (tmp_path / SETTINGS_FILE).write_text('kafka.topic = "minimal"')
    options = ["--deployment", "a", "--kafka", kafka_address, "--workspace", tmp_path]

    result = subprocess.run(
        [sys.executable, "-c", script, "feed", tmp_path / "a.jpg", *options], capture_output=True, text=True
    )

    assert result.stdout == "1 sent to minimal.\n", result.stderr
