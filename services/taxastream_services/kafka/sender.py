"""Sends records to Kafka, and waits until the broker has acknowledged each one."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kafka.errors import KafkaError, KafkaTimeoutError, MessageSizeTooLargeError

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.domain.records import AnyInputRecord, ReadFailure, Record, SampleRecord
from taxastream.sources.base import SourceBatch, split_into_batches
from taxastream_services.kafka.client import PendingMessage, RecordProducer
from taxastream_services.kafka.message import (
    MAX_MESSAGE_BYTES,
    build_message_headers,
    compute_message_key,
    get_message_value,
)
from taxastream_services.kafka.receipts import RECEIPT_TIMEOUT_S, ReceiptTracker
from taxastream_services.kafka.topic import Topic

# The producer's queue has no bound of its own.
_MAX_PENDING_MESSAGES = 2000
_POLL_INTERVAL_S = 0.25
_WARNING_INTERVAL_S = 120
_RECEIPT_INTERVAL_S = 5
_OVERSIZED_REASON = "the topic's max.message.bytes is too small for it"


@dataclass(frozen=True)
class DeliveryLimits:
    """When to stop waiting for the next acknowledgement."""

    outage_timeout_s: float = 120
    """The longest total time without a request in flight."""
    min_bytes_per_s: float = 2000
    """A request in flight may take as long as its bytes need at this rate, plus `outage_timeout_s`."""


class RecordSender:
    def __init__(
        self, topic: Topic, receipts: ReceiptTracker | None = None, limits: DeliveryLimits | None = None
    ) -> None:
        """Create the topic if necessary, and connect. Raises BrokerError, as `send_records` does."""
        self.sent_count = 0
        """The acknowledged inputs, without samples and oversized images."""
        self.acknowledged_records: list[Record] = []
        """After a BrokerError: the records of the interrupted batch that did arrive."""
        self._topic = topic
        self._limits = limits or DeliveryLimits()
        self._progress_timer = IntervalTimer()
        self._warning_timer = IntervalTimer(_WARNING_INTERVAL_S)
        self._receipt_timer = IntervalTimer(_RECEIPT_INTERVAL_S)
        self._is_interrupted = False
        self._receipts = receipts or ReceiptTracker(topic)
        self._receipts.set_topic_id(topic.ensure_exists())
        with topic.translate_kafka_errors():
            self._producer = RecordProducer(topic.client_options, topic.name)

    def send_records(self, records: Iterable[Record]) -> list[str]:
        """Wait until the broker has acknowledged all `records`.

        Returns:
            The `source` of each image that is too large for the topic. It was sent as a reject instead.
        """
        oversized_sources = []
        self._is_interrupted = True
        with self._topic.translate_kafka_errors():
            for batch in split_into_batches(records, _MAX_PENDING_MESSAGES):
                oversized_sources += self._send_batch(batch)
        self._is_interrupted = False
        return oversized_sources

    def close(self) -> None:
        """Publish the last receipts, unless sending was interrupted, and discard unacknowledged messages."""
        try:
            if self._receipts.has_unpublished_receipts and not self._is_interrupted:
                with suppress(KafkaError):
                    self._receipts.verify_and_publish_receipts(self._send_loss_notices, RECEIPT_TIMEOUT_S)
        finally:
            self._producer.close()

    def _send_batch(self, batch: SourceBatch) -> list[str]:
        """Return the `source` of each oversized image."""
        inputs = batch.inputs
        oversized_inputs = self._deliver_records([*batch.samples, *inputs])
        self.sent_count += len(inputs) - len(oversized_inputs)
        rejects = [record.to_failure(_OVERSIZED_REASON).replace_data(b"") for record in oversized_inputs]
        self._deliver_records(rejects)
        if self._receipts.has_unpublished_receipts and self._receipt_timer.is_due():
            self._receipts.verify_and_publish_receipts(self._send_loss_notices, timeout_s=0)
        self.acknowledged_records = []
        if inputs and self._progress_timer.is_due():
            logger.info(f"Sent {self.sent_count:,} images.")
        return [record.source for record in oversized_inputs]

    def _deliver_records(self, records: Sequence[Record]) -> list[AnyInputRecord]:
        """Send `records`, wait for each acknowledgement, and return those refused as too large."""
        oversized_inputs = []
        while records:
            delivered_count = self._deliver_until_size_error(records)
            if delivered_count == len(records):
                break
            # One oversized message fails all that are queued with its error, so this one is retried alone.
            failed_record = records[delivered_count]
            if len(records) == 1 or not self._deliver_until_size_error([failed_record]):
                # Without an image to drop, its reject would be refused too.
                if isinstance(failed_record, SampleRecord) or not failed_record.data:
                    raise MessageSizeTooLargeError(f"the header of {failed_record.source} is too large")
                oversized_inputs.append(failed_record)
            records = records[delivered_count + 1 :]
        return oversized_inputs

    def _deliver_until_size_error(self, records: Sequence[Record]) -> int:
        """Send `records`, and return how many were acknowledged before the first that failed as too large."""
        pending_messages = []
        byte_count = 0
        for record in records:
            value = get_message_value(record)
            byte_count += len(value)
            pending_messages.append(
                self._producer.send_message(compute_message_key(record), value, build_message_headers(record))
            )
        self._producer.start_flush()
        # Requests for other partitions may be ahead of the awaited message, so all of the bytes count.
        transfer_timeout_s = byte_count / self._limits.min_bytes_per_s
        for index, (record, message) in enumerate(zip(records, pending_messages, strict=True)):
            try:
                self._wait_for_acknowledgement(message, transfer_timeout_s)
            except MessageSizeTooLargeError:
                # An idempotent producer stays in its error state, and would fail every later message.
                self._producer.close()
                self._producer = RecordProducer(self._topic.client_options, self._topic.name)
                return index
            self.acknowledged_records.append(record)
        return len(records)

    def _wait_for_acknowledgement(self, message: PendingMessage, transfer_timeout_s: float) -> None:
        """Record the receipt of `message`, or raise KafkaTimeoutError when a delivery limit is exceeded."""
        outage_timeout_s = self._limits.outage_timeout_s
        started_at = time.monotonic()
        outage_s = 0.0
        while (acknowledgement := message.wait_for_acknowledgement(_POLL_INTERVAL_S)) is None:
            if not self._producer.has_request_in_flight():
                outage_s += _POLL_INTERVAL_S
            waited_s = time.monotonic() - started_at
            if outage_s > outage_timeout_s or waited_s > outage_timeout_s + transfer_timeout_s:
                raise KafkaTimeoutError(f"no acknowledgement for {waited_s:.0f} seconds")
            if waited_s > _WARNING_INTERVAL_S and self._warning_timer.is_due():
                logger.warning(f"Kafka has not acknowledged a message for {waited_s:.0f} seconds. Waiting.")
        self._receipts.record_acknowledgement(acknowledgement)

    def _send_loss_notices(self, notices: list[ReadFailure]) -> None:
        for notice in notices:
            logger.warning(f"IMAGES MAY BE MISSING: {notice.reason}.")
        self._deliver_records(notices)


def describe_oversized_images(topic: Topic, oversized_sources: Sequence[str]) -> str:
    """Return the message for users about the non-empty result of `send_records`."""
    return (
        f"The topic {topic.name} refused {len(oversized_sources)} images as too large, such as "
        f"{oversized_sources[0]}. Set its max.message.bytes to {MAX_MESSAGE_BYTES} and feed them again."
    )
