"""The consumer's positions, which are stored with `predictions`, and their validation against Kafka's log.

Each value is a marker: a Delta application transaction, committed atomically with a batch.

    kafka:TOPIC_ID:PARTITION           the next offset to read
    kafka-checksum:TOPIC_ID:PARTITION  the CRC of the record batch before that offset
    kafka-end:TOPIC_ID:PARTITION       the end of the log, when the consumer was last behind it
    kafka-receipt:TOPIC_ID:PARTITION   a hash of the last lost receipt that has been reported
    kafka-topic:TOPIC_NAME             a hash of the topic's id
    kafka-group:TOPIC_NAME             the suffix of the consumer group's name
"""

import secrets
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum

from kafka.errors import KafkaError

from taxastream.domain.records import ReadFailure
from taxastream.storage.writer import BatchWriter
from taxastream_services.kafka.message import create_loss_notice, format_message_position
from taxastream_services.kafka.receipts import (
    RECEIPT_TIMEOUT_S,
    Receipt,
    create_lost_receipt_notice,
    fetch_receipts,
    find_lost_receipts,
)
from taxastream_services.kafka.record_batches import LogEntry
from taxastream_services.kafka.topic import Topic

_CHECKSUM_BITS = 32
_OFFSET_TAG_MODULUS = 2**31


class _PartitionMarker(StrEnum):
    NEXT_OFFSET = "kafka"
    CHECKSUM = "kafka-checksum"
    END_OFFSET = "kafka-end"
    LOST_RECEIPT = "kafka-receipt"


def read_consumer_group_id(writer: BatchWriter, topic: Topic) -> str:
    """Return the group id that all consumers of one set of tables share, on any machine."""
    suffix = writer.get_next_offset(_format_group_marker_name(topic))
    group_id = f"taxastream-{writer.table_id}"
    return f"{group_id}-{suffix:x}" if suffix else group_id


def create_group_change_marker(topic: Topic) -> dict[str, int]:
    """Return the marker that moves a workspace's consumers to a new, random group once it is stored."""
    return {_format_group_marker_name(topic): 1 + secrets.randbits(48)}


def _format_group_marker_name(topic: Topic) -> str:
    return f"kafka-group:{topic.name}"


@dataclass(frozen=True)
class LossReport:
    notices: list[ReadFailure] = field(default_factory=list)
    markers: Mapping[str, int] = field(default_factory=dict)
    """Stored with the notices, they keep each loss from being reported again."""

    def __add__(self, later: LossReport) -> LossReport:
        """Merge two reports. A position has one reject, so a `later` notice replaces an earlier one there."""
        later_positions = {notice.source for notice in later.notices}
        earlier_notices = [notice for notice in self.notices if notice.source not in later_positions]
        return LossReport(earlier_notices + later.notices, {**self.markers, **later.markers})


@dataclass
class PartitionPosition:
    next_offset: int
    start_offset: int
    end_offset: int
    """With `start_offset`, the bounds of the log when the position was loaded."""
    expected_checksum: int | None = None
    """The CRC that the record batch before `next_offset` must have. None once it has been compared."""


class PositionStore:
    """Reads and builds the markers of one topic id. The caller commits them."""

    def __init__(self, writer: BatchWriter, topic: Topic, topic_id: str) -> None:
        self.topic_id = topic_id
        self._writer = writer
        self._topic = topic

    def read_stored_offset(self, partition: int) -> int:
        """Return the offset after the last stored message of `partition`, or 0."""
        return self._read_marker(_PartitionMarker.NEXT_OFFSET, partition) or 0

    def build_progress_markers(self, partition: int, last_entry: LogEntry, end_offset: int) -> dict[str, int]:
        """Return the markers to store with `last_entry`, given the log's `end_offset` as last seen."""
        next_offset = last_entry.last_offset + 1
        values = {_PartitionMarker.NEXT_OFFSET: next_offset}
        if last_entry.checksum is not None:
            # The tag invalidates the checksum when the offset moves without it, as under an earlier release.
            offset_tag = next_offset % _OFFSET_TAG_MODULUS
            values[_PartitionMarker.CHECKSUM] = offset_tag << _CHECKSUM_BITS | last_entry.checksum
        if end_offset > next_offset:
            values[_PartitionMarker.END_OFFSET] = end_offset
        return self._build_partition_markers(partition, values)

    def load_positions(self, partitions: Collection[int]) -> tuple[dict[int, PartitionPosition], LossReport]:
        """Return where to read each partition from, and the losses that the log's bounds show."""
        losses = self._detect_recreated_topic()
        # These are read before the log's bounds, which a previous owner's last commit could otherwise exceed.
        stored_offsets = {partition: self.read_stored_offset(partition) for partition in partitions}
        seen_end_offsets = {
            partition: self._read_marker(_PartitionMarker.END_OFFSET, partition) or 0
            for partition in partitions
        }
        with self._topic.translate_kafka_errors(), self._topic.open_admin() as admin:
            start_offsets = self._topic.fetch_start_offsets(admin, partitions)
            end_offsets = self._topic.fetch_end_offsets(admin, partitions)
            # A lookup by time fails on a damaged segment, which must not stop the other partitions.
            with suppress(KafkaError):
                receipts = fetch_receipts(admin, self._topic, self.topic_id, RECEIPT_TIMEOUT_S)
                assigned_receipts = [receipt for receipt in receipts if receipt.partition in partitions]
                for receipt in find_lost_receipts(admin, self._topic, assigned_receipts):
                    losses += self._build_receipt_report_if_new(receipt)

        positions = {}
        for partition, stored_offset in stored_offsets.items():
            position = PartitionPosition(stored_offset, start_offsets[partition], end_offsets[partition])
            losses += self._detect_offsets_out_of_bounds(partition, position, seen_end_offsets[partition])
            if not position.start_offset <= stored_offset <= position.end_offset:
                position.next_offset = position.start_offset
            if position.next_offset > position.start_offset:
                position.expected_checksum = self._read_checksum(partition, position.next_offset)
            positions[partition] = position
        return positions, losses

    def build_replaced_log_report(self, partition: int, position: PartitionPosition) -> LossReport:
        """Report that the message before `position` is not the one that was stored, and rewind."""
        description = (
            f"offset {position.next_offset - 1} of Kafka's log no longer holds the message that was read "
            "there, so it lost messages and is read again from its start"
        )
        return self._build_rewind_report(partition, position, description)

    def _detect_recreated_topic(self) -> LossReport:
        marker_name = f"kafka-topic:{self._topic.name}"
        current_hash = zlib.crc32(self.topic_id.encode())
        stored_hash = self._writer.get_next_offset(marker_name)
        if stored_hash == current_hash:
            return LossReport()
        markers = {marker_name: current_hash}
        if stored_hash is None:
            return LossReport([], markers)
        description = (
            f"the topic {self._topic.name} was recreated, and any unread messages went with the old one"
        )
        return LossReport([create_loss_notice(f"kafka:{self.topic_id}", description)], markers)

    def _detect_offsets_out_of_bounds(
        self, partition: int, position: PartitionPosition, seen_end_offset: int
    ) -> LossReport:
        """Compare the stored offset in `position`, and `seen_end_offset`, with the log's current bounds."""
        stored_offset = position.next_offset
        end_offset = position.end_offset
        if stored_offset > end_offset:
            description = (
                f"Kafka's log now ends at offset {end_offset}, though we had read to {stored_offset}, "
                "so it lost messages and is read again from its start"
            )
            return self._build_rewind_report(partition, position, description)
        losses = LossReport()
        if seen_end_offset > end_offset:
            description = f"Kafka lost offsets {end_offset} to {seen_end_offset - 1} before they were read"
            losses += self._build_loss_report(
                partition, seen_end_offset, description, {_PartitionMarker.END_OFFSET: 0}
            )
        if stored_offset < position.start_offset:
            description = (
                f"Kafka deleted offsets {stored_offset} to {position.start_offset - 1} before they were read"
            )
            losses += self._build_rewind_report(partition, position, description)
        return losses

    def _build_receipt_report_if_new(self, receipt: Receipt) -> LossReport:
        receipt_hash = zlib.crc32(repr(tuple(receipt)).encode())
        if self._read_marker(_PartitionMarker.LOST_RECEIPT, receipt.partition) == receipt_hash:
            return LossReport()
        markers = self._build_partition_markers(
            receipt.partition, {_PartitionMarker.LOST_RECEIPT: receipt_hash}
        )
        return LossReport([create_lost_receipt_notice(self.topic_id, receipt)], markers)

    def _build_rewind_report(
        self, partition: int, position: PartitionPosition, description: str
    ) -> LossReport:
        """Return a notice at `position`, and the markers that move the partition to the log's start."""
        marker_values = {_PartitionMarker.NEXT_OFFSET: position.start_offset, _PartitionMarker.END_OFFSET: 0}
        return self._build_loss_report(partition, position.next_offset, description, marker_values)

    def _build_loss_report(
        self, partition: int, offset: int, description: str, marker_values: Mapping[_PartitionMarker, int]
    ) -> LossReport:
        notice = create_loss_notice(format_message_position(self.topic_id, partition, offset), description)
        return LossReport([notice], self._build_partition_markers(partition, marker_values))

    def _read_checksum(self, partition: int, next_offset: int) -> int | None:
        """Return the stored CRC of the record batch before `next_offset`, or None if there is none."""
        tagged_checksum = self._read_marker(_PartitionMarker.CHECKSUM, partition)
        if tagged_checksum is None:
            return None
        offset_tag, checksum = divmod(tagged_checksum, 2**_CHECKSUM_BITS)
        return checksum if offset_tag == next_offset % _OFFSET_TAG_MODULUS else None

    def _read_marker(self, kind: _PartitionMarker, partition: int) -> int | None:
        return self._writer.get_next_offset(self._format_marker_name(kind, partition))

    def _build_partition_markers(
        self, partition: int, values: Mapping[_PartitionMarker, int]
    ) -> dict[str, int]:
        return {self._format_marker_name(kind, partition): value for kind, value in values.items()}

    def _format_marker_name(self, kind: _PartitionMarker, partition: int) -> str:
        return f"{kind}:{self.topic_id}:{partition}"
