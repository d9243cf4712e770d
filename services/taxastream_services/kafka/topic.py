"""A Kafka topic: the options for connecting to its brokers, its creation and configuration, its offsets."""

import logging
import os
import re
import ssl
from collections.abc import Collection, Generator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import KafkaError, TopicAlreadyExistsError

from taxastream.core.logging import logger
from taxastream.core.settings import KafkaSettings
from taxastream.errors import UserError
from taxastream_services.kafka.message import MAX_MESSAGE_BYTES

_BROKER_PATTERN = re.compile(r"(?:[\w.-]+|\[[0-9A-Fa-f:]+\]):(?P<port>\d{1,5})")
_USERNAME_VARIABLE = "TAXASTREAM_KAFKA_USERNAME"
_PASSWORD_VARIABLE = "TAXASTREAM_KAFKA_PASSWORD"
_RETENTION_MS = 90 * 86_400_000
# Kafka's default is one replica, however many brokers there are.
_MAX_REPLICATION_FACTOR = 3
_TIMESTAMP_TYPE_CONFIG = "message.timestamp.type"
_MIN_REPLICAS_CONFIG = "min.insync.replicas"
_CLEANUP_POLICY_CONFIG = "cleanup.policy"

# kafka-python logs every retry. The failures that matter reach the caller as exceptions.
logging.getLogger("kafka").setLevel(logging.CRITICAL)


class BrokerError(UserError):
    """The broker is unreachable, or has refused a request."""


@dataclass(frozen=True)
class Topic:
    brokers: list[str]
    settings: KafkaSettings
    connect_timeout_ms: int = 8000

    @classmethod
    def from_address(cls, address: str, settings: KafkaSettings) -> Self:
        """Parse `address`, which is one HOST:PORT or several separated by commas. Does not connect."""
        brokers = [broker.strip() for broker in address.split(",")]
        for broker in brokers:
            match = _BROKER_PATTERN.fullmatch(broker)
            if not match or not 0 < int(match["port"]) < 2**16:
                raise UserError(
                    f"{address!r} is not a Kafka address. Write HOST:PORT, such as localhost:9092."
                )
        return cls(brokers, settings)

    @property
    def name(self) -> str:
        return self.settings.topic

    @property
    def client_options(self) -> dict[str, object]:
        """The options of every kafka-python client. They hold the password, so never log or pickle them."""
        options: dict[str, object] = {
            "bootstrap_servers": self.brokers,
            "bootstrap_timeout_ms": self.connect_timeout_ms,
            "client_id": "taxastream",
            "security_protocol": self.settings.security,
        }
        if self.settings.security != "PLAINTEXT":
            options["ssl_context"] = _create_tls_context(self.settings)
        if self.settings.security == "SASL_SSL":
            options |= _read_sasl_options(self.settings)
        return options

    def open_admin(self) -> closing[KafkaAdminClient]:
        return closing(KafkaAdminClient(**self.client_options))

    @contextmanager
    def translate_kafka_errors(self) -> Generator[None]:
        """Raise a KafkaError from the block as a BrokerError that names the topic and the brokers."""
        try:
            yield
        except KafkaError as error:
            raise BrokerError(
                f"Cannot use the topic {self.name} on Kafka at {','.join(self.brokers)} ({error}). "
                "Check --kafka, that the broker is running, and the [kafka] settings for TLS and SASL."
            ) from error

    def ensure_exists(self) -> str:
        """Create or reconfigure the topic, and return its id, which changes if it is recreated."""
        with self.translate_kafka_errors(), self.open_admin() as admin:
            if self.name not in admin.list_topics():
                self._create_topic(admin)
            description = admin.describe_topics([self.name])[0]
            replica_counts = [len(partition["replica_nodes"]) for partition in description["partitions"]]
            self._apply_durability_configs(admin, min(replica_counts, default=1))
            return str(description["topic_id"])

    def fetch_start_offsets(self, admin: KafkaAdminClient, partitions: Collection[int]) -> dict[int, int]:
        return self._fetch_offsets(admin, dict.fromkeys(partitions, OffsetSpec.EARLIEST), "read_uncommitted")

    def fetch_end_offsets(
        self, admin: KafkaAdminClient, partitions: Collection[int], *, is_committed_only: bool = True
    ) -> dict[int, int]:
        """Return each partition's end: with `is_committed_only`, the start of its first open transaction."""
        isolation_level = "read_committed" if is_committed_only else "read_uncommitted"
        return self._fetch_offsets(admin, dict.fromkeys(partitions, OffsetSpec.LATEST), isolation_level)

    def fetch_offsets_by_time(
        self, admin: KafkaAdminClient, timestamps_ms: Mapping[int, int]
    ) -> dict[int, int]:
        """Return each partition's first offset whose timestamp is at least that in `timestamps_ms`, or -1."""
        return self._fetch_offsets(admin, timestamps_ms, "read_uncommitted")

    def _fetch_offsets(
        self, admin: KafkaAdminClient, offset_specs: Mapping[int, int], isolation_level: str
    ) -> dict[int, int]:
        query = {TopicPartition(self.name, partition): spec for partition, spec in offset_specs.items()}
        results = admin.list_partition_offsets(query, isolation_level)
        return {key.partition: result.offset for key, result in results.items()}

    def _create_topic(self, admin: KafkaAdminClient) -> None:
        broker_count = len(admin.describe_cluster()["brokers"])
        replica_count = min(_MAX_REPLICATION_FACTOR, broker_count)
        options = {
            "num_partitions": self.settings.partitions,
            "replication_factor": replica_count,
            "configs": {
                "max.message.bytes": str(MAX_MESSAGE_BYTES),
                "retention.ms": str(_RETENTION_MS),
                "retention.bytes": "-1",
                _CLEANUP_POLICY_CONFIG: "delete",
                **_build_durability_configs(replica_count),
            },
        }
        with suppress(TopicAlreadyExistsError):
            admin.create_topics({self.name: options})
        admin.wait_for_topics([self.name])

    def _apply_durability_configs(self, admin: KafkaAdminClient, replica_count: int) -> None:
        """Refuse a compacted topic, and alter the configs under which Kafka could lose messages.

        A login that may not describe the configs receives none, and then nothing is checked.
        """
        expected_configs = _build_durability_configs(replica_count)
        resource = ConfigResource("topic", self.name, [_CLEANUP_POLICY_CONFIG, *expected_configs])
        configs = admin.describe_configs([resource], config_filter="all")["topic"][self.name]
        if "compact" in configs.get(_CLEANUP_POLICY_CONFIG, {}).get("value", ""):
            raise UserError(
                f"The topic {self.name} is compacted, so Kafka would drop images that share a key. "
                "Set its cleanup.policy to delete."
            )
        changes = {
            config_name: expected_value
            for config_name, expected_value in expected_configs.items()
            if config_name in configs
            and _should_change_config(config_name, configs[config_name], expected_value)
        }
        if not changes:
            return
        resource = ConfigResource("topic", self.name, changes)
        result = admin.alter_configs([resource], raise_on_unknown=False)["topic"][self.name]
        if result != "OK":
            assignments = ",".join(f"{config_name}={value}" for config_name, value in changes.items())
            _warn_once(
                f"Cannot configure the topic {self.name} ({result}). Kafka may lose messages in a power cut, "
                f"or from a sender with a wrong clock. Have its administrator set {assignments}."
            )


def _create_tls_context(settings: KafkaSettings) -> ssl.SSLContext:
    pem_path = settings.ca_file
    try:
        context = ssl.create_default_context(cafile=pem_path)
        if settings.certificate_file:
            pem_path = settings.certificate_file
            # The empty password keeps OpenSSL from prompting for that of an encrypted key.
            context.load_cert_chain(pem_path, password="")
    except OSError as error:
        raise UserError(
            f"Cannot use {pem_path}: {error.strerror}. "
            "Set kafka.ca_file and kafka.certificate_file to PEM files."
        ) from error
    return context


def _read_sasl_options(settings: KafkaSettings) -> dict[str, str]:
    """Return the client options for the SASL login in the environment."""
    username = os.environ.get(_USERNAME_VARIABLE)
    password = os.environ.get(_PASSWORD_VARIABLE)
    if not (username and password):
        raise UserError(
            f"Kafka's SASL needs a login. Set {_USERNAME_VARIABLE} and {_PASSWORD_VARIABLE} "
            "in the environment."
        )
    return {
        "sasl_mechanism": settings.sasl_mechanism,
        "sasl_plain_username": username,
        "sasl_plain_password": password,
    }


def _build_durability_configs(replica_count: int) -> dict[str, str]:
    return {
        # With CreateTime, a sender's clock decides whether a message is accepted and when it expires.
        _TIMESTAMP_TYPE_CONFIG: "LogAppendTime",
        _MIN_REPLICAS_CONFIG: str(min(2, replica_count)),
        # Without it, a broker acknowledges messages that are only in its page cache.
        "flush.messages": "1",
    }


def _should_change_config(config_name: str, current_config: Mapping[str, str], expected_value: str) -> bool:
    current_value = current_config["value"]
    if current_value == expected_value:
        return False
    if config_name == _TIMESTAMP_TYPE_CONFIG:
        return True
    if config_name == _MIN_REPLICAS_CONFIG and int(current_value) > int(expected_value):
        return False
    # An operator may trade durability for speed or availability by setting a value on the topic itself.
    return current_config["config_source"] != "DYNAMIC_TOPIC_CONFIG"


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
