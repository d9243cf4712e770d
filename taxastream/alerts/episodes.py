"""Episodes: a row of the `alerts` table is raised once and cleared once, however many processes check."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Self

from taxastream.core.alert_settings import Channel
from taxastream.core.workspace import Workspace
from taxastream.storage.repositories.alerts import AlertRepository, read_alerts
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.storage.schemas import Row


class AlertKind(StrEnum):
    """The values of the column `kind`. docs/alerts.md gives the rule of each."""

    SILENCE = "silence"
    LIMIT = "limit"
    BLOOM = "bloom"
    SIGHTING = "sighting"
    INACTIVE_RULE = "inactive rule"
    OUT_OF_DOMAIN = "out of domain"
    IMAGE_DRIFT = "image drift"
    COMMUNITY_DRIFT = "community drift"
    NOTICE = "notice"


class AlertEvent(StrEnum):
    RAISED = "raised"
    CLEARED = "cleared"


class AlertSubject(NamedTuple):
    """What an alert is about. A subject has at most one open episode."""

    deployment: str | None
    kind: AlertKind
    taxon: str | None = None
    qualifier: str = ""
    """Distinguishes two limits on one taxon, or two notices."""

    @property
    def key(self) -> str:
        """The first part of each `alert_id`, so the fields' order and values are a stored format."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class AlertFiring:
    """A rule's condition holds. The fields are columns of the `alerts` table."""

    message: str
    observed_at: datetime
    evidence: Sequence[str] = ()
    """Image ids, the most relevant first."""
    value: float | None = None
    threshold: float | None = None
    unit: str | None = None


@dataclass(frozen=True)
class AlertResolved:
    """A rule's condition is known not to hold."""

    message: str
    observed_at: datetime | None = None
    """Replaces the episode's `observed_at`, after which a later episode must begin."""
    should_notify: bool = True


type RuleResult = AlertFiring | AlertResolved | None
"""None changes nothing: the data are insufficient, or lie between the raising and the clearing threshold."""


@dataclass(frozen=True, kw_only=True)
class Alert:
    """A row of the `alerts` table. docs/alerts.md describes the columns."""

    alert_id: str
    deployment: str | None = None
    kind: str
    taxon: str | None = None
    message: str
    observed_at: datetime
    raised_at: datetime
    cleared_at: datetime | None = None
    all_clear: str | None = None
    evidence: Sequence[str] = ()
    value: float | None = None
    threshold: float | None = None
    unit: str | None = None
    unsent: Sequence[str] = ()
    """An entry `EVENT CHANNEL` for each notification that is still to be delivered, oldest first."""
    attempts: int = 0
    retry_at: datetime | None = None

    @classmethod
    def from_row(cls, row: Row) -> Self:
        return cls(**{column.name: row[column.name] for column in fields(cls)})

    @property
    def is_open(self) -> bool:
        return self.cleared_at is None

    @property
    def subject_key(self) -> str:
        return self.alert_id.partition("-")[0]

    @property
    def episode_number(self) -> int:
        return int(self.alert_id.partition("-")[2])


def list_unsent_entries(event: AlertEvent, channels: Sequence[Channel]) -> list[str]:
    return [f"{event} {channel}" for channel in channels]


class EpisodeLog:
    """The latest episode of each subject, with the writes that raise and clear alerts at the time `now`.

    A subject includes the episodes that were raised under a former name of its taxon, so a rename or a merge
    neither clears an alert nor raises it again.

    Attributes:
        changed_alert_ids: The alerts that this instance, and no concurrent one, raised or cleared.
    """

    def __init__(self, workspace: Workspace, now: datetime) -> None:
        self._workspace = workspace
        self._now = now
        # Only today's channels are queued, so that a new webhook does not receive all past alerts.
        self._channels = workspace.settings.alerts.channels
        self.taxon_names = read_taxon_names(workspace)
        rows = read_alerts(workspace, should_use_current_names=False).sort_by("alert_id").to_pylist()
        self._latest_alerts = {alert.subject_key: alert for alert in map(Alert.from_row, rows)}
        self._stored_names_by_current_name: dict[str, set[str]] = defaultdict(set)
        for alert in self._latest_alerts.values():
            if alert.taxon and (current_name := self.taxon_names.find_current_name(alert.taxon)):
                self._stored_names_by_current_name[current_name].add(alert.taxon)
        self.changed_alert_ids: list[str] = []

    @cached_property
    def _repository(self) -> AlertRepository:
        # Opening it creates the table, which a check that raises nothing must not do.
        return AlertRepository(self._workspace.tables)

    def list_subject_keys(self, subject: AlertSubject) -> set[str]:
        """Return the key of `subject`, and those that it has under the other names of its taxon."""
        current_name = self.taxon_names.get_current_name(subject.taxon or "")
        stored_names = self._stored_names_by_current_name.get(current_name, ())
        return {subject.key, *(subject._replace(taxon=name).key for name in stored_names)}

    def get_latest_alert(self, subject: AlertSubject) -> Alert | None:
        """Return an open episode of `subject` if it has one, and else the one that was observed last."""
        keys = sorted(self.list_subject_keys(subject) & self._latest_alerts.keys())
        alerts = [self._latest_alerts[key] for key in keys]
        return max(alerts, key=lambda alert: (alert.is_open, alert.observed_at), default=None)

    def list_open_alerts(self) -> list[Alert]:
        return [alert for alert in self._latest_alerts.values() if alert.is_open]

    def has_open_alert(self, subject: AlertSubject) -> bool:
        latest_alert = self.get_latest_alert(subject)
        return latest_alert is not None and latest_alert.is_open

    def raise_alert(self, subject: AlertSubject, firing: AlertFiring) -> None:
        """Store the next episode of `subject`, and queue its notifications."""
        latest_alert = self._latest_alerts.get(subject.key)
        episode_number = latest_alert.episode_number + 1 if latest_alert else 1
        alert = Alert(
            # Concurrent checks derive the same id, and the table stores each id once.
            alert_id=f"{subject.key}-{episode_number:06}",
            deployment=subject.deployment,
            kind=subject.kind,
            taxon=subject.taxon,
            raised_at=self._now,
            unsent=list_unsent_entries(AlertEvent.RAISED, self._channels),
            **asdict(firing),
        )
        if self._repository.append_rows([asdict(alert)]).num_rows:
            self.changed_alert_ids.append(alert.alert_id)
        self._latest_alerts[subject.key] = alert

    def clear_subject(self, subject: AlertSubject, resolution: AlertResolved) -> None:
        """Close the open episodes of `subject`, of which a merged taxon may have several."""
        for key in sorted(self.list_subject_keys(subject) & self._latest_alerts.keys()):
            if self._latest_alerts[key].is_open:
                self.clear_alert(key, resolution)

    def clear_alert(self, subject_key: str, resolution: AlertResolved) -> None:
        """Close the latest episode of the subject with `subject_key`, unless it is closed by now."""
        channels = self._channels if resolution.should_notify else []

        def compute_clearing_columns(row: Row) -> Row | None:
            if row["cleared_at"]:
                return None
            return {
                "cleared_at": self._now,
                "all_clear": resolution.message,
                "observed_at": resolution.observed_at or row["observed_at"],
                "unsent": row["unsent"] + list_unsent_entries(AlertEvent.CLEARED, channels),
            }

        alert_id = self._latest_alerts[subject_key].alert_id
        if updated_row := self._repository.update_alert(alert_id, compute_clearing_columns):
            self.changed_alert_ids.append(alert_id)
            self._latest_alerts[subject_key] = Alert.from_row(updated_row)
