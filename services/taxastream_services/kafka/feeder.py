"""Sends files to Kafka: once, or continuously from watched directories and through broker outages."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Record
from taxastream.errors import UserError
from taxastream.sources.base import SourceBatch
from taxastream.sources.journal import open_journal
from taxastream.sources.watcher import DirectoryWatcher
from taxastream_services.kafka.receipts import ReceiptTracker
from taxastream_services.kafka.sender import DeliveryLimits, RecordSender, describe_oversized_images
from taxastream_services.kafka.topic import BrokerError, Topic

_OUTAGE_WARNING_INTERVAL_S = 600


def feed_records(topic: Topic, records: Iterable[Record]) -> int:
    """Send `records` and return the number of inputs. Raises UserError if any is too large for the topic."""
    with closing(RecordSender(topic)) as sender:
        oversized_sources = sender.send_records(records)
        if oversized_sources:
            raise UserError(describe_oversized_images(topic, oversized_sources))
    return sender.sent_count


class DirectoryFeeder:
    """Sends the new files under `paths`. The files are the queue, so an outage costs one batch of memory."""

    def __init__(
        self,
        workspace: Workspace,
        paths: Sequence[Path],
        deployment: str,
        topic: Topic,
        *,
        limits: DeliveryLimits | None = None,
        retry_interval_s: float = 5,
    ) -> None:
        self._workspace = workspace
        self._paths = paths
        self._deployment = deployment
        self._topic = topic
        self._limits = limits
        self._retry_interval_s = retry_interval_s
        self._receipts = ReceiptTracker(topic)
        self._sent_count = 0
        self._outage_warning_timer: IntervalTimer | None = None
        # The journal confirms whole batches. On a slow and unreliable link, no batch might ever be complete.
        self._records_delivered_before_outage: set[Record] = set()

    def feed_until_stopped(self, stop_event: threading.Event) -> int:
        """Return the number of inputs that were sent."""
        while not stop_event.is_set():
            try:
                self._connect_and_feed(stop_event)
            except BrokerError as error:
                self._warn_of_outage(error)
                stop_event.wait(self._retry_interval_s)
        return self._sent_count

    def _connect_and_feed(self, stop_event: threading.Event) -> None:
        """Resume from the journal, and send until `stop_event` is set or a BrokerError is raised."""
        # This text enters the journal's file name.
        destination = f"{self._topic.brokers} {self._topic.name}"
        with (
            open_journal(self._workspace.cache, self._paths, self._deployment, destination) as journal,
            closing(RecordSender(self._topic, self._receipts, self._limits)) as sender,
        ):
            settings = self._workspace.settings
            watcher = DirectoryWatcher(self._paths, self._deployment, settings, journal, stop_event)
            for batch in watcher.read_batches():
                self._send_undelivered_records(sender, batch)
                if batch.next_offsets:
                    journal.confirm_batch(batch.next_offsets[journal.offset_key])

    def _send_undelivered_records(self, sender: RecordSender, batch: SourceBatch) -> None:
        delivered_records = self._records_delivered_before_outage
        records = batch.records
        if delivered_records:
            records = [record for record in records if record not in delivered_records]
        try:
            oversized_sources = sender.send_records(records)
        except BrokerError:
            delivered_records.update(sender.acknowledged_records)
            raise
        if oversized_sources:
            logger.warning(describe_oversized_images(self._topic, oversized_sources))
        if batch.records:
            self._sent_count += len(batch.inputs) - len(oversized_sources)
            self._outage_warning_timer = None
            delivered_records.clear()

    def _warn_of_outage(self, error: BrokerError) -> None:
        """Warn at the start of an outage, and then at intervals."""
        if self._outage_warning_timer is None:
            self._outage_warning_timer = IntervalTimer(_OUTAGE_WARNING_INTERVAL_S)
        elif not self._outage_warning_timer.is_due():
            return
        logger.warning(f"{error} The files will be sent when the broker is available.")
