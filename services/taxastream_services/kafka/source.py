"""Reads batches from Kafka, starting at the offsets that are stored with `predictions`."""

import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.settings import ServingSettings
from taxastream.domain.records import Record
from taxastream.sources.base import MAX_BATCH_BYTES, SourceBatch
from taxastream.storage.writer import BatchWriter
from taxastream_services.kafka.client import RecordConsumer
from taxastream_services.kafka.message import create_loss_notice, format_message_position, parse_message
from taxastream_services.kafka.positions import (
    LossReport,
    PartitionPosition,
    PositionStore,
    create_group_change_marker,
    read_consumer_group_id,
)
from taxastream_services.kafka.quarantine import MessageQuarantine
from taxastream_services.kafka.record_batches import LogEntry, PartitionEntry
from taxastream_services.kafka.topic import Topic


@dataclass(frozen=True)
class CheckIntervals:
    group_s: float = 5
    """Between updates of the lag and of the group's offsets, and checks for a copied workspace."""
    stall_s: float = 20
    """Between checks that the client still fetches."""
    broker_s: float = 30
    """Between checks that the broker and the topic still exist."""


class KafkaSource:
    """A `Source` on one topic.

    The caller must store a batch whose `has_more` is False, and all before it, before requesting the next.
    """

    _consumer: RecordConsumer

    def __init__(
        self,
        topic: Topic,
        writer: BatchWriter,
        serving: ServingSettings,
        stop_event: threading.Event,
        *,
        quarantine: MessageQuarantine | None = None,
        intervals: CheckIntervals | None = None,
    ) -> None:
        self.lag = 0
        """The number of messages in the assigned partitions that are not stored yet."""
        self.last_loss = ""
        """The reason of the last loss notice."""
        self._topic = topic
        self._writer = writer
        self._serving = serving
        self._stop_event = stop_event
        self._quarantine = quarantine or MessageQuarantine()
        self._intervals = intervals or CheckIntervals()
        self._position_store = PositionStore(writer, topic, topic_id="")
        self._positions: dict[int, PartitionPosition] = {}
        self._replaced_partition: int | None = None
        self._waiting_offsets: dict[int, int] = {}
        """The next offset of each partition that had unread messages at the last stall check."""

    def read_batches(self) -> Generator[SourceBatch]:
        while not self._stop_event.is_set():
            group_id = read_consumer_group_id(self._writer, self._topic)
            self._positions = {}
            self._consumer = RecordConsumer(self._topic.client_options, self._topic.name, group_id)
            with closing(self._consumer):
                yield from self._read_as_group_member(group_id)

    def _read_as_group_member(self, group_id: str) -> Iterator[SourceBatch]:
        """Yield batches until the stop event is set or the workspace has moved to another consumer group."""
        group_timer = IntervalTimer(self._intervals.group_s)
        stall_timer = IntervalTimer(self._intervals.stall_s)
        broker_timer = IntervalTimer(self._intervals.broker_s)
        flush_interval_s = self._serving.flush_interval_s
        timeout_s = flush_interval_s
        while not self._stop_event.is_set():
            entries, is_full = self._poll_batch_entries(timeout_s)
            polled_at = time.monotonic()
            for chunk in self._quarantine.split_into_chunks(entries):
                yield self._build_batch(chunk.entries, has_more=is_full and not chunk.is_isolated)
            # Images that arrived while this batch was stored have already waited for part of the interval.
            waited_s = 0 if is_full else time.monotonic() - polled_at
            timeout_s = max(flush_interval_s - waited_s, flush_interval_s / 2)

            # With no batch in flight, all that was read is stored, so no such offset is mistaken for lost.
            if not is_full and self._consumer.positions_invalidated.is_set():
                yield from self._seek_to_stored_offsets()
            if stall_timer.is_due():
                self._raise_if_stalled()
            if group_timer.is_due():
                self._update_lag_and_group_offsets()
                if self._is_group_shared_with_workspace_copy():
                    logger.info(
                        f"A copy of this workspace also uses the consumer group {group_id}. "
                        "Moving to a new group."
                    )
                    yield SourceBatch([], create_group_change_marker(self._topic))
                if read_consumer_group_id(self._writer, self._topic) != group_id:
                    # The empty batch flushes those in flight before the consumer is replaced.
                    yield SourceBatch([])
                    return
            # The client waits silently for a dead broker. This call raises, and detects a recreated topic.
            if broker_timer.is_due() and self._topic.ensure_exists() != self._position_store.topic_id:
                self._consumer.positions_invalidated.set()

    def _poll_batch_entries(self, timeout_s: float) -> tuple[list[PartitionEntry], bool]:
        """Return the entries of one batch, and whether they reached its limit in messages or bytes."""
        entries: list[PartitionEntry] = []
        byte_count = 0
        max_count = self._serving.batch_images
        deadline = time.monotonic() + timeout_s
        while not self._stop_event.is_set() and time.monotonic() < deadline:
            for partition, entry in self._consumer.poll_entries(max_count - len(entries)):
                if self._advance_position_if_next(partition, entry):
                    entries.append((partition, entry))
                    byte_count += len(entry.value)
            if self._consumer.positions_invalidated.is_set():
                break
            if len(entries) >= max_count or byte_count >= MAX_BATCH_BYTES:
                return entries, True
        return entries, False

    def _advance_position_if_next(self, partition: int, entry: LogEntry) -> bool:
        """Return whether `entry` is the partition's next one. An unexpected one invalidates the positions."""
        positions_invalidated = self._consumer.positions_invalidated
        position = self._positions.get(partition)
        if position is None or positions_invalidated.is_set():
            positions_invalidated.set()
            return False
        if position.expected_checksum is not None:
            # This is the last stored entry again. If it has been damaged since, it proves nothing.
            if entry.checksum not in (position.expected_checksum, None):
                self._replaced_partition = partition
                positions_invalidated.set()
                return False
            position.expected_checksum = None
            if entry.last_offset < position.next_offset:
                return False
        elif entry.first_offset != position.next_offset:
            positions_invalidated.set()
            return False
        position.next_offset = entry.last_offset + 1
        return True

    def _build_batch(self, entries: list[PartitionEntry], *, has_more: bool) -> SourceBatch:
        records = [
            self._convert_entry_to_record(partition, entry)
            for partition, entry in entries
            if not entry.is_skipped
        ]
        markers: dict[str, int] = {}
        for partition, last_entry in dict(entries).items():
            end_offset = self._consumer.get_stable_offset(partition)
            markers |= self._position_store.build_progress_markers(partition, last_entry, end_offset)
        return SourceBatch(records, markers, has_more=has_more)

    def _convert_entry_to_record(self, partition: int, entry: LogEntry) -> Record:
        position = format_message_position(self._position_store.topic_id, partition, entry.first_offset)
        if reject := self._quarantine.create_reject_if_quarantined(partition, entry, position):
            return reject
        if entry.failure_reason is None:
            return parse_message(entry.value, entry.headers, position)
        description = (
            f"offsets {entry.first_offset} to {entry.last_offset} of partition {partition} cannot be read: "
            f"{entry.failure_reason}"
        )
        notice = create_loss_notice(position, description, entry.value)
        self.last_loss = notice.reason
        return notice

    def _seek_to_stored_offsets(self) -> Iterator[SourceBatch]:
        """Reload the positions, and yield a notice of each loss with the markers that move past it."""
        if self._replaced_partition is not None:
            partition = self._replaced_partition
            self._replaced_partition = None
            losses = self._position_store.build_replaced_log_report(partition, self._positions[partition])
            yield self._build_loss_batch(losses)
        self._consumer.positions_invalidated.clear()
        self._position_store = PositionStore(self._writer, self._topic, self._topic.ensure_exists())
        self._positions, losses = self._position_store.load_positions(self._consumer.get_assignment())
        for partition, position in self._positions.items():
            # The last stored entry is fetched again, because new messages may have refilled a truncated log.
            overlap_count = 0 if position.expected_checksum is None else 1
            self._consumer.seek(partition, position.next_offset - overlap_count)
        self.lag = sum(position.end_offset - position.next_offset for position in self._positions.values())
        if losses.markers:
            yield self._build_loss_batch(losses)

    def _build_loss_batch(self, losses: LossReport) -> SourceBatch:
        if losses.notices:
            self.last_loss = losses.notices[-1].reason
        return SourceBatch(list(losses.notices), losses.markers)

    def _raise_if_stalled(self) -> None:
        """Raise TimeoutError if the same messages were unread at the previous call.

        A client that has stopped fetching still sends heartbeats and looks idle. A new client recovers.
        """
        partitions = self._get_positioned_partitions()
        if not partitions or self._consumer.is_receiving_response():
            self._waiting_offsets = {}
            return
        with self._topic.translate_kafka_errors(), self._topic.open_admin() as admin:
            end_offsets = self._topic.fetch_end_offsets(admin, partitions)
        waiting_offsets = {
            partition: self._positions[partition].next_offset
            for partition in partitions
            if self._positions[partition].next_offset < end_offsets[partition]
        }
        if waiting_offsets and waiting_offsets == self._waiting_offsets:
            positions = ", ".join(
                format_message_position(self._position_store.topic_id, partition, offset)
                for partition, offset in sorted(waiting_offsets.items())
            )
            raise TimeoutError(
                f"The topic {self._topic.name} has unread messages at {positions}, "
                f"but the consumer received none for {self._intervals.stall_s:g} seconds"
            )
        self._waiting_offsets = waiting_offsets

    def _update_lag_and_group_offsets(self) -> None:
        """Recompute `lag`, and commit the stored offsets to the group, for lag monitors and for peers."""
        stored_offsets = {}
        lag = 0
        for partition in self._get_positioned_partitions():
            stored_offset = self._position_store.read_stored_offset(partition)
            end_offset = self._consumer.get_high_watermark(partition) or self._positions[partition].end_offset
            lag += max(0, end_offset - stored_offset)
            stored_offsets[partition] = stored_offset
        self.lag = lag
        self._consumer.commit_offsets(stored_offsets)

    def _is_group_shared_with_workspace_copy(self) -> bool:
        """Return whether another member has committed an offset beyond what these tables have stored.

        Members commit only what they have stored, so that member writes to other tables. No path or id could
        show this, since a restored disk image has the same ones. A false positive only costs a rebalance.
        """
        if not self._position_store.topic_id:
            return False
        return any(
            peer_offset > self._position_store.read_stored_offset(partition)
            for partition, peer_offset in self._consumer.fetch_peer_offsets().items()
        )

    def _get_positioned_partitions(self) -> set[int]:
        """Return the assigned partitions whose positions have been loaded."""
        return self._consumer.get_assignment() & self._positions.keys()
