"""Typed wrappers around kafka-python's consumer and producer. All use of its private API is here.

Run the tests in tests/integration/kafka when upgrading the library.
"""

import socket
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kafka import ConsumerRebalanceListener, KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import CorruptRecordError, InvalidRecordError, KafkaError, KafkaTimeoutError, UnknownError

from taxastream_services.kafka.message import MAX_MESSAGE_BYTES
from taxastream_services.kafka.record_batches import (
    LogEntry,
    PartitionEntry,
    create_unreadable_entry,
    decode_log_entries,
)

_POLL_TIMEOUT_MS = 250
_JOIN_TIMEOUT_MS = 4000
_OFFSET_FETCH_TIMEOUT_MS = 2000
_RECEIVE_IDLE_TIMEOUT_S = 15
_KEEPALIVE_IDLE_S = 60
_KEEPALIVE_INTERVAL_S = 15
# The broker answers with these when it meets a batch header with an invalid length or magic byte.
_DAMAGED_LOG_ERROR_CODES = (CorruptRecordError.errno, InvalidRecordError.errno)
_DAY_MS = 86_400_000
# Kafka does not compare this timestamp with its clock, and retains such messages by their file's age.
_NO_TIMESTAMP = -1


class _AssignmentListener(ConsumerRebalanceListener):
    """Runs on the client's I/O thread, so it only sets an event."""

    def __init__(self, assignment_event: threading.Event) -> None:
        self._assignment_event = assignment_event

    def on_partitions_revoked(self, revoked: object) -> None:
        pass

    def on_partitions_assigned(self, assigned: object) -> None:
        self._assignment_event.set()


class RecordConsumer:
    """A member of a consumer group on one topic, whose caller decides the positions."""

    def __init__(self, client_options: Mapping[str, object], topic_name: str, group_id: str) -> None:
        self.positions_invalidated = threading.Event()
        """Set when the assignment or the log may have changed. The caller then discards what it polled,
        clears the event, and seeks."""
        self._topic_name = topic_name
        self._stable_offsets: dict[int, int] = {}
        self._offsets_after_damage: dict[int, int] = {}
        self._was_disconnected = False
        self._consumer = KafkaConsumer(
            **client_options,
            group_id=group_id,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            session_timeout_ms=15_000,
            max_poll_interval_ms=3_600_000,
            fetch_max_wait_ms=_POLL_TIMEOUT_MS,
            # A topic may allow larger messages than ours. Refusing the response would stall every partition.
            receive_message_max_bytes=2**31 - 1,
        )
        _forbid_topic_creation(self._consumer._cluster)
        self._install_client_hooks()
        self._consumer.subscribe([topic_name], listener=_AssignmentListener(self.positions_invalidated))

    def poll_entries(self, max_count: int) -> list[PartitionEntry]:
        """Return up to `max_count` (partition, entry) pairs, in offset order within each partition."""
        # kafka-python forgets a rejoin that outlasts one poll, and then never takes up its partitions.
        coordinator = self._consumer._coordinator
        if coordinator.rejoining and not coordinator.need_rejoin():
            coordinator.request_rejoin()
        timeout_ms = _JOIN_TIMEOUT_MS if coordinator.rejoining else _POLL_TIMEOUT_MS
        entries_by_partition = self._consumer.poll(timeout_ms, max_records=max_count)
        return [(key.partition, entry) for key, entries in entries_by_partition.items() for entry in entries]

    def get_assignment(self) -> set[int]:
        return {key.partition for key in self._consumer.assignment()}

    def seek(self, partition: int, offset: int) -> None:
        self._stable_offsets.pop(partition, None)
        self._consumer.seek(self._create_topic_partition(partition), offset)

    def get_high_watermark(self, partition: int) -> int:
        """Return the end of the log as of the last fetch, or 0 before the first."""
        return self._consumer.highwater(self._create_topic_partition(partition)) or 0

    def get_stable_offset(self, partition: int) -> int:
        """Return the end of the committed messages as of the last fetch, or 0 if none followed the seek."""
        return self._stable_offsets.get(partition, 0)

    def is_receiving_response(self) -> bool:
        """Return whether a response is partly received and its bytes are still arriving."""
        return any(map(_is_connection_receiving, list(self._consumer._manager._conns.values())))

    def commit_offsets(self, offsets: Mapping[int, int]) -> None:
        """Commit the next offset of each partition to the group, without waiting for the result."""
        group_offsets = {
            self._create_topic_partition(partition): OffsetAndMetadata(offset)
            for partition, offset in offsets.items()
        }
        if group_offsets:
            self._consumer.commit_async(group_offsets)

    def fetch_peer_offsets(self) -> dict[int, int]:
        """Return the group's committed offsets for the partitions that are not assigned to this member."""
        partitions: Collection[int] = self._consumer._cluster.partitions_for_topic(self._topic_name) or ()
        peer_partitions = set(map(self._create_topic_partition, partitions)) - self._consumer.assignment()
        if not peer_partitions:
            return {}
        coordinator = self._consumer._coordinator
        try:
            group_offsets = coordinator.fetch_committed_offsets(peer_partitions, _OFFSET_FETCH_TIMEOUT_MS)
        except KafkaTimeoutError:
            return {}
        return {key.partition: metadata.offset for key, metadata in (group_offsets or {}).items()}

    def close(self) -> None:
        self._consumer.close()

    def _create_topic_partition(self, partition: int) -> TopicPartition:
        return TopicPartition(self._topic_name, partition)

    def _install_client_hooks(self) -> None:
        fetcher = self._consumer._fetcher
        fetcher._parse_fetched_data = partial(self._parse_fetched_data, fetcher._parse_fetched_data)
        fetcher._handle_fetch_response = partial(self._handle_fetch_response, fetcher._handle_fetch_response)
        fetcher._handle_fetch_error = partial(self._handle_fetch_error, fetcher._handle_fetch_error)
        manager = self._consumer._manager
        manager.get_connection = partial(_get_connection_with_idle_timeout, manager.get_connection)

    def _handle_fetch_error(self, original_handler: Any, node_id: int, error: Exception) -> None:
        self._was_disconnected = True
        original_handler(node_id, error)

    def _handle_fetch_response(self, original_handler: Any, *arguments: Any) -> None:
        # The broker may have restarted with a shorter log. An error for the whole response means that it has
        # lost the fetch session, which shows a restart that happened while no request was in flight.
        response = arguments[-1]
        if self._was_disconnected or response.error_code:
            self._was_disconnected = False
            self.positions_invalidated.set()
        original_handler(*arguments)

    def _parse_fetched_data(self, original_parser: Any, completed_fetch: Any) -> Any:
        """Let the library check the position and the error code, and replace its record decoder."""
        partition_data = completed_fetch.partition_data
        record_bytes = partition_data.records or b""
        partition_data.records = b""
        partition = completed_fetch.topic_partition.partition
        fetch_offset = completed_fetch.fetched_offset
        error_code = partition_data.error_code
        # An unknown error may also be an outage, in which no message may be skipped.
        is_after_damage = self._offsets_after_damage.get(partition) == fetch_offset
        is_corrupt = error_code in _DAMAGED_LOG_ERROR_CODES or (
            error_code == UnknownError.errno and is_after_damage
        )
        if is_corrupt:
            partition_data.error_code = 0
        elif error_code:
            # Such as an offset out of range, or a new leader.
            self.positions_invalidated.set()
        try:
            partition_records = original_parser(completed_fetch)
        except UnknownError as error:
            raise KafkaError(
                f"The broker cannot read offset {fetch_offset} of partition {partition} of "
                f"{self._topic_name}. The broker's log has the cause."
            ) from error
        if partition_records is None:
            return None

        if is_corrupt:
            entries = iter([create_unreadable_entry(fetch_offset)])
        else:
            self._stable_offsets[partition] = partition_data.last_stable_offset
            aborted_transactions = [
                (transaction.first_offset, transaction.producer_id)
                for transaction in partition_data.aborted_transactions or ()
            ]
            entries = decode_log_entries(
                record_bytes, fetch_offset, partition_data.high_watermark, aborted_transactions
            )
        # The library rotates the partitions for fairness only if bytes were read.
        partition_records.bytes_read = len(record_bytes)
        partition_records.record_iterator = self._track_fetch_offset(partition, partition_records, entries)
        return partition_records

    def _track_fetch_offset(
        self, partition: int, partition_records: Any, entries: Iterator[LogEntry]
    ) -> Iterator[LogEntry]:
        """Yield `entries`, and advance the library's fetch position past each one."""
        for entry in entries:
            partition_records.next_fetch_offset = entry.last_offset + 1
            if entry.checksum is None:
                self._offsets_after_damage[partition] = entry.last_offset + 1
            yield entry
        partition_records.drain()


def _is_connection_receiving(connection: Any) -> bool:
    transport = connection.transport
    if transport is None or not connection.parser._receiving:
        return False
    return bool(time.monotonic() - transport.last_read < _RECEIVE_IDLE_TIMEOUT_S)


def _get_connection_with_idle_timeout(original_getter: Any, *arguments: Any, **options: Any) -> Any:
    """Postpone request timeouts while bytes arrive, or a slow link would repeat a large fetch forever."""
    connection = original_getter(*arguments, **options)
    if "_request_timed_out" in vars(connection):
        return connection
    expire_request = connection._request_timed_out

    def expire_request_if_idle(future: Any, *timeout_details: float) -> None:
        if _is_connection_receiving(connection) and not future.is_done:
            connection.net.call_at(
                time.monotonic() + 1, lambda: expire_request_if_idle(future, *timeout_details)
            )
        else:
            expire_request(future, *timeout_details)

    connection._request_timed_out = expire_request_if_idle
    return connection


class Acknowledgement(NamedTuple):
    partition: int
    offset: int
    timestamp_ms: int
    """When the broker appended the message, or -1 on a topic with `CreateTime`."""


class PendingMessage:
    """A message that is queued or in flight."""

    def __init__(self, future: Any) -> None:
        self._future = future

    def wait_for_acknowledgement(self, timeout_s: float) -> Acknowledgement | None:
        """Return None after `timeout_s`. Raises a KafkaError if the broker has refused the message."""
        if not self._future.is_done:
            with suppress(KafkaTimeoutError):
                self._future.get(timeout_s)
            if not self._future.is_done:
                return None
        metadata = self._future.get()
        return Acknowledgement(metadata.partition, metadata.offset, metadata.timestamp)


class RecordProducer:
    """An idempotent producer on one topic, whose caller decides when a delivery has timed out."""

    def __init__(self, client_options: Mapping[str, object], topic_name: str) -> None:
        self._topic_name = topic_name
        self._producer = KafkaProducer(
            **client_options,
            acks="all",
            max_request_size=MAX_MESSAGE_BYTES,
            batch_size=2**18,
            linger_ms=20,
            # These count the time in the queue and on the wire, so any fixed value is a minimum bandwidth.
            request_timeout_ms=7 * _DAY_MS,
            delivery_timeout_ms=14 * _DAY_MS,
            connections_max_idle_ms=_DAY_MS,
            socket_options=_build_socket_options(),
        )
        _forbid_topic_creation(self._producer._metadata)

    def send_message(self, key: bytes, value: bytes, headers: Sequence[tuple[str, bytes]]) -> PendingMessage:
        future = self._producer.send(self._topic_name, value, key, headers, timestamp_ms=_NO_TIMESTAMP)
        return PendingMessage(future)

    def start_flush(self) -> None:
        """Send the queued messages without waiting for `linger_ms`."""
        # `flush` raises UnknownError if the broker refuses a batch as too large meanwhile, and the producer
        # splits it. Each message's own future reports its outcome.
        with suppress(KafkaTimeoutError, UnknownError):
            self._producer.flush(timeout=0.1)

    def has_request_in_flight(self) -> bool:
        connections = list(self._producer._sender._client._manager._conns.values())
        return any(connection.connected and connection.in_flight_requests for connection in connections)

    def close(self) -> None:
        """Disconnect, and discard the messages that are not acknowledged."""
        # `KafkaProducer.close` raises if any are left, and its thread then goes on sending them.
        sender_thread = self._producer._sender
        sender_thread.force_close()
        sender_thread.join(timeout=5)
        with suppress(KafkaTimeoutError):
            self._producer.close(timeout=0)


def _build_socket_options() -> list[tuple[int, int, int]]:
    """Enable keepalive probes, which end a connection that a router has dropped before the response."""
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    # macOS has no such option, and sends the first probe after two hours.
    if hasattr(socket, "TCP_KEEPIDLE"):
        options.append((socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_S))
        options.append((socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _KEEPALIVE_INTERVAL_S))
    return options


def _forbid_topic_creation(cluster_metadata: Any) -> None:
    """Keep the broker from recreating a deleted topic with its defaults: a week of retention, and 1 MB."""
    # kafka-python accepts `allow_auto_create_topics`, and does not pass it on to the metadata.
    cluster_metadata.config["allow_auto_create_topics"] = False
