import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from infra.local_kafka import find_free_port, run_local_kafka
from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.settings import KafkaSettings
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream_services.kafka.topic import BrokerError, Topic
from tests.support.commands import invoke_command
from tests.support.environment import require_kafka_tools
from tests.support.kafka import consume_until, create_kafka_source

PASSWORD = "correct-horse-battery"
SETTINGS_TEMPLATE = '[kafka]\nsecurity = "sasl_ssl"\nsasl_mechanism = "{mechanism}"\nca_file = "{ca_path}"\n'


@dataclass(frozen=True)
class SecureBroker:
    address: str
    ca_path: Path


@pytest.fixture(scope="module")
def secure_broker(tmp_path_factory):
    """A broker whose second listener accepts only TLS with a login."""
    require_kafka_tools()
    directory = tmp_path_factory.mktemp("secure")
    keystore_path = directory / "store.p12"
    ca_path = directory / "ca.pem"
    keystore_options = ["-keystore", keystore_path, "-storepass", "throwaway", "-alias", "broker"]
    for keytool_arguments in (
        ["-genkeypair", "-keyalg", "EC", "-dname", "CN=test", "-ext", "SAN=ip:127.0.0.1"],
        ["-exportcert", "-rfc", "-file", ca_path],
    ):
        subprocess.run(["keytool", *keytool_arguments, *keystore_options], check=True, capture_output=True)
    plaintext_port, tls_port, controller_port = (find_free_port() for _ in range(3))
    listeners = f"PLAINTEXT://127.0.0.1:{plaintext_port},SASL_SSL://127.0.0.1:{tls_port}"
    java_package = "org.apache.kafka.common.security"
    extra_properties = f"""
controller.quorum.voters=1@127.0.0.1:{controller_port}
listeners={listeners},CONTROLLER://127.0.0.1:{controller_port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
advertised.listeners={listeners}
ssl.keystore.location={keystore_path}
ssl.keystore.password=throwaway
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config={java_package}.plain.PlainLoginModule required \
user_camera="{PASSWORD}";
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={java_package}.scram.ScramLoginModule required;
"""
    format_options = [f"--add-scram=SCRAM-SHA-512=[name=camera,password={PASSWORD}]"]
    with run_local_kafka(directory, plaintext_port, extra_properties, format_options) as broker:
        yield SecureBroker(f"127.0.0.1:{tls_port}", ca_path)
        # Its data is discarded, so a controlled shutdown would only cost time.
        broker.process.kill()


@pytest.fixture(autouse=True)
def set_sasl_login(monkeypatch):
    monkeypatch.setenv("TAXASTREAM_KAFKA_USERNAME", "camera")
    monkeypatch.setenv("TAXASTREAM_KAFKA_PASSWORD", PASSWORD)


def capture_connection_error_message(address, ca_path=None):
    settings = KafkaSettings(security="SASL_SSL", sasl_mechanism="PLAIN", ca_file=ca_path)
    # The client retries until the timeout.
    topic = Topic([address], settings, connect_timeout_ms=2000)
    with pytest.raises(BrokerError) as raised:
        topic.ensure_exists()
    return str(raised.value)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_image_is_delivered_through_tls_and_sasl(secure_broker, writer, tmp_path, mechanism):
    image_bytes = encode_image(create_noise_image())
    (tmp_path / "a.jpg").write_bytes(image_bytes)
    settings = SETTINGS_TEMPLATE.format(mechanism=mechanism, ca_path=secure_broker.ca_path)
    (tmp_path / SETTINGS_FILE).write_text(settings)

    invoke_command(
        tmp_path, "feed", tmp_path / "a.jpg", "--deployment", "lake", "--kafka", secure_broker.address
    )

    topic = Topic.from_address(secure_broker.address, Workspace.open(tmp_path).settings.kafka)
    inputs = consume_until(create_kafka_source(topic, writer), writer, is_finished=bool)
    assert inputs[0].data == image_bytes
    assert PASSWORD not in repr(topic)


def test_wrong_password_is_refused_and_not_shown(secure_broker, monkeypatch):
    monkeypatch.setenv("TAXASTREAM_KAFKA_PASSWORD", "wrong-secret")

    message = capture_connection_error_message(secure_broker.address, secure_broker.ca_path)

    assert "SASL" in message
    assert "wrong-secret" not in message


def test_broker_with_untrusted_certificate_is_refused(secure_broker):
    assert "TLS" in capture_connection_error_message(secure_broker.address)
