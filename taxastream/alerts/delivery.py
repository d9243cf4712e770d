"""Delivers the notifications in the column `unsent`, and schedules a retry of those that fail.

A sender first claims a row by advancing its `retry_at`, so that no concurrent sender takes it too. If the
sender dies before it records the result, the claim expires and the notification is sent again, with the
same id.
"""

import uuid
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import cast

from taxastream.alerts.channels import DeliveryError, Notification, send_notification
from taxastream.alerts.episodes import Alert, AlertEvent
from taxastream.alerts.evidence import load_thumbnails
from taxastream.core.alert_settings import Channel
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger
from taxastream.core.workspace import SETTINGS_FILE, Workspace
from taxastream.errors import UserError
from taxastream.storage.repositories.alerts import AlertRepository, read_alerts
from taxastream.storage.schemas import Row

_CLAIM_DURATION = timedelta(minutes=15)
_MAX_RETRY_DELAY_MIN = 60


def deliver_notifications(workspace: Workspace, now: datetime) -> datetime | None:
    """Send every notification that is due. Return the time of the next retry, or None if none is left."""
    delivery_round = _DeliveryRound(workspace, now)
    retry_times = []
    for row in read_alerts(workspace, is_unsent_only=True).to_pylist():
        if _is_delivery_due(row, now):
            row = delivery_round.claim_and_deliver(row["alert_id"]) or row
        if row["unsent"]:
            retry_times.append(row["retry_at"] or now)
    for error in delivery_round.errors_by_channel.values():
        logger.warning(f"An alert was not delivered, and will be retried. {error}")
    return min(retry_times, default=None)


def send_test_notification(workspace: Workspace, *, clock: Clock = SYSTEM_CLOCK) -> dict[Channel, str]:
    """Send a message on each configured channel, storing nothing. Return the error of each that failed."""
    channels = workspace.settings.alerts.channels
    if not channels:
        raise UserError(
            f"{workspace.root / SETTINGS_FILE} names no webhook or mail server under [alerts], so alerts are "
            "only stored. docs/alerts.md describes the settings."
        )
    alert = Alert(
        alert_id=f"test-{uuid.uuid4().hex}",
        kind="test",
        message="This is a test. Alerts from taxastream will arrive here.",
        # Only this alert, which is never stored or evaluated, has observed nothing.
        observed_at=cast(datetime, None),
        raised_at=clock.now(),
    )
    errors_by_channel = {}
    for channel in channels:
        try:
            send_notification(workspace, channel, Notification(AlertEvent.RAISED, alert, {}))
        except DeliveryError as error:
            errors_by_channel[channel] = _describe_failure(channel, error)
    return errors_by_channel


class _DeliveryRound:
    """One pass over the queued notifications.

    A channel that fails is skipped for the rest of the round, so an all-clear never precedes its alert.
    """

    def __init__(self, workspace: Workspace, now: datetime) -> None:
        self._workspace = workspace
        self._now = now
        self.errors_by_channel: dict[str, str] = {}

    def claim_and_deliver(self, alert_id: str) -> Row | None:
        """Return the alert's row with the result recorded, or None if another sender has claimed it."""
        repository = AlertRepository(self._workspace.tables)
        claimed_row = repository.update_alert(alert_id, partial(_compute_claim_columns, self._now))
        if claimed_row is None:
            return None
        finished_entries = self._send_queued_entries(Alert.from_row(claimed_row))
        compute_result = partial(_compute_result_columns, self._now, finished_entries, self.errors_by_channel)
        return repository.update_alert(alert_id, compute_result)

    def _send_queued_entries(self, alert: Alert) -> list[str]:
        """Return the entries of `alert.unsent` that were sent, or whose channel is no longer configured."""
        finished_entries = []
        thumbnails = None
        for entry in alert.unsent:
            event, channel = entry.split()
            if channel in self.errors_by_channel:
                continue
            if channel in self._workspace.settings.alerts.channels:
                notification = Notification(AlertEvent(event), alert, {})
                if event == AlertEvent.RAISED:
                    if thumbnails is None:
                        thumbnails = load_thumbnails(self._workspace, alert.evidence)
                    notification = Notification(AlertEvent.RAISED, alert, thumbnails)
                try:
                    send_notification(self._workspace, channel, notification)
                except DeliveryError as error:
                    self.errors_by_channel[channel] = _describe_failure(channel, error)
                    continue
            finished_entries.append(entry)
        return finished_entries


def _is_delivery_due(row: Row, now: datetime) -> bool:
    delay = (row["retry_at"] or now) - now
    # No sender schedules a retry that far ahead, unless the clock has stepped back since.
    is_delay_implausible = delay > timedelta(minutes=_MAX_RETRY_DELAY_MIN) + _CLAIM_DURATION
    return bool(row["unsent"]) and (delay <= timedelta() or is_delay_implausible)


def _compute_claim_columns(now: datetime, row: Row) -> Row | None:
    return {"retry_at": now + _CLAIM_DURATION} if _is_delivery_due(row, now) else None


def _compute_result_columns(
    now: datetime, finished_entries: Collection[str], errors_by_channel: Mapping[str, str], row: Row
) -> Row:
    """Return the columns that release the claim, with an exponential backoff if a channel of `row` failed."""
    unsent_entries = [entry for entry in row["unsent"] if entry not in finished_entries]
    unsent_channels = {entry.split()[1] for entry in unsent_entries}
    errors = [error for channel, error in errors_by_channel.items() if channel in unsent_channels]
    if not errors:
        return {"unsent": unsent_entries, "retry_at": None, "delivery_error": None}
    return {
        "unsent": unsent_entries,
        "attempts": row["attempts"] + 1,
        "retry_at": now + timedelta(minutes=min(2 ** row["attempts"], _MAX_RETRY_DELAY_MIN)),
        "delivery_error": " ".join(errors),
    }


def _describe_failure(channel: str, error: DeliveryError) -> str:
    return f"The {channel} failed: {error}"
