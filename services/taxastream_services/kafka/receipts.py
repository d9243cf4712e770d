"""Detects messages that Kafka acknowledged and then lost, even if no consumer had seen them.

A receipt is the position of a sender's last acknowledged message in a partition. The sender stores it as
the committed offset of a consumer group without members, which Kafka keeps in another log than the
topic's. Senders and consumers then check that the topic still has that message.
"""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition
from kafka.errors import GroupAuthorizationFailedError, KafkaError, RetriableError

from taxastream.domain.records import ReadFailure
from taxastream_services.kafka.client import Acknowledgement
from taxastream_services.kafka.message import create_loss_notice, format_message_position
from taxastream_services.kafka.topic import Topic

RECEIPT_TIMEOUT_S = 10
"""How long to wait for the receipt group, where a later call cannot repeat the check."""
_RETRY_INTERVAL_S = 0.2


class Receipt(NamedTuple):
    """The order of the fields enters a stored hash; see `positions`."""

    partition: int
    next_offset: int
    timestamp_ms: int
    """When the broker appended the message before `next_offset`, or -1 if that is not known."""


def create_lost_receipt_notice(topic_id: str, receipt: Receipt) -> ReadFailure:
    description = (
        f"Kafka lost messages that it had acknowledged, up to offset {receipt.next_offset - 1} "
        f"of partition {receipt.partition}"
    )
    if receipt.timestamp_ms > 0:
        append_time = time.gmtime(receipt.timestamp_ms // 1000)
        description += time.strftime(", sent until %Y-%m-%d %H:%M:%S UTC", append_time)
    position = format_message_position(topic_id, receipt.partition, receipt.next_offset)
    return create_loss_notice(position, description)


def fetch_receipts(admin: KafkaAdminClient, topic: Topic, topic_id: str, timeout_s: float) -> list[Receipt]:
    """Return the published receipts for `topic_id`, or none if the login may not read their group.

    Raises:
        KafkaError: The group is still unavailable after `timeout_s`.
    """
    group_id = _get_receipt_group_id(topic)
    deadline = time.monotonic() + timeout_s
    committed_offsets = None
    while committed_offsets is None:
        try:
            committed_offsets = admin.list_group_offsets(group_id)[group_id]
        except GroupAuthorizationFailedError:
            return []
        except RetriableError:
            # A broker creates its log of group offsets on first use, and loads it after each start.
            if time.monotonic() >= deadline:
                raise
            time.sleep(_RETRY_INTERVAL_S)
    receipts = []
    for key, committed_offset in committed_offsets.items():
        receipt_topic_id, _, timestamp_ms = (committed_offset.metadata or "").partition(" ")
        if receipt_topic_id == topic_id:
            receipts.append(Receipt(key.partition, committed_offset.offset, int(timestamp_ms)))
    return receipts


def find_lost_receipts(admin: KafkaAdminClient, topic: Topic, receipts: Collection[Receipt]) -> list[Receipt]:
    """Return those of `receipts`, one per partition, whose message is gone without having expired."""
    partitions = [receipt.partition for receipt in receipts]
    timestamps_ms = {
        receipt.partition: receipt.timestamp_ms for receipt in receipts if receipt.timestamp_ms > 0
    }
    end_offsets = topic.fetch_end_offsets(admin, partitions, is_committed_only=False)
    # New messages that have refilled the offsets were appended later than the lost ones.
    offsets_at_time = topic.fetch_offsets_by_time(admin, timestamps_ms)
    start_offsets = topic.fetch_start_offsets(admin, partitions)
    lost_receipts = []
    for receipt in receipts:
        is_expired = receipt.next_offset <= start_offsets[receipt.partition]
        is_truncated = receipt.next_offset > end_offsets[receipt.partition]
        is_replaced = not 0 <= offsets_at_time.get(receipt.partition, 0) < receipt.next_offset
        if is_truncated or (is_replaced and not is_expired):
            lost_receipts.append(receipt)
    return lost_receipts


class ReceiptTracker:
    """The receipts of one sender. It may outlive a connection to the broker."""

    def __init__(self, topic: Topic) -> None:
        self.has_unpublished_receipts = False
        self._topic = topic
        self._topic_id = ""
        self._receipts_by_partition: dict[int, Receipt] = {}
        self._lost_receipts: set[Receipt] = set()
        self._reported_receipts: set[Receipt] = set()

    def set_topic_id(self, topic_id: str) -> None:
        """If the id has changed, forget the deleted topic's receipts. The consumer reports that loss."""
        if topic_id != self._topic_id:
            self._topic_id = topic_id
            self._receipts_by_partition = {}

    def record_acknowledgement(self, acknowledgement: Acknowledgement) -> None:
        """Update the partition's receipt. Call this in the order in which the messages were sent."""
        partition, offset, timestamp_ms = acknowledgement
        # The broker may acknowledge a duplicate of a retried message without an offset.
        if offset < 0:
            return
        previous_receipt = self._receipts_by_partition.get(partition)
        if previous_receipt and offset < previous_receipt.next_offset:
            self._lost_receipts.add(previous_receipt)
        self._receipts_by_partition[partition] = Receipt(partition, offset + 1, timestamp_ms)
        self.has_unpublished_receipts = True

    def verify_and_publish_receipts(
        self, send_loss_notices: Callable[[list[ReadFailure]], object], timeout_s: float
    ) -> None:
        """Verify the published receipts and report their losses, and only then overwrite them.

        Args:
            timeout_s: How long to wait for the group. If it stays unavailable, a later call repeats the work.
        """
        is_verified = False
        with suppress(KafkaError), self._topic.open_admin() as admin:
            published_receipts = set(fetch_receipts(admin, self._topic, self._topic_id, timeout_s))
            unpublished_receipts = set(self._receipts_by_partition.values()) - published_receipts
            for receipts in (published_receipts, unpublished_receipts):
                if receipts:
                    self._lost_receipts.update(find_lost_receipts(admin, self._topic, receipts))
            is_verified = True
        unreported_receipts = sorted(self._lost_receipts - self._reported_receipts)
        if unreported_receipts:
            notices = [create_lost_receipt_notice(self._topic_id, receipt) for receipt in unreported_receipts]
            send_loss_notices(notices)
            self._reported_receipts.update(unreported_receipts)
        if is_verified:
            self._publish_receipts()

    def _publish_receipts(self) -> None:
        offsets = {
            TopicPartition(self._topic.name, receipt.partition): OffsetAndMetadata(
                receipt.next_offset, f"{self._topic_id} {receipt.timestamp_ms}"
            )
            for receipt in self._receipts_by_partition.values()
            if receipt not in self._lost_receipts
        }
        try:
            with self._topic.open_admin() as admin:
                error_types = admin.alter_group_offsets(_get_receipt_group_id(self._topic), offsets).values()
        except KafkaError as error:
            error_types = [type(error)]
        # A login without the permission keeps its receipts in memory only.
        self.has_unpublished_receipts = any(
            issubclass(error_type, RetriableError) for error_type in error_types
        )


def _get_receipt_group_id(topic: Topic) -> str:
    return f"taxastream-receipts-{topic.name}"
