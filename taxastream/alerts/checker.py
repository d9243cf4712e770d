"""Runs one alert check: updates the histories, evaluates the rules, and delivers the notifications."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
from filelock import FileLock

from taxastream.alerts.changes import APPENDED_TABLES
from taxastream.alerts.delivery import deliver_notifications
from taxastream.alerts.drift.detector import DRIFT_KINDS, DriftDetector
from taxastream.alerts.episodes import AlertFiring, AlertKind, AlertResolved, AlertSubject, EpisodeLog
from taxastream.alerts.evaluation import evaluate_all_rules
from taxastream.alerts.history_update import update_histories
from taxastream.alerts.renamed_rules import apply_current_names_to_rules
from taxastream.alerts.sessions import CheckContext
from taxastream.alerts.state import CheckProgress, get_state_directory
from taxastream.core.alert_settings import AlertSettings
from taxastream.core.clock import SYSTEM_CLOCK, Clock
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.storage.delta_tables import read_change_token
from taxastream.storage.repositories.alerts import read_alerts
from taxastream.storage.repositories.deployments import read_declared_deployments
from taxastream.storage.schemas import ALERTS

_INPUT_TABLES = (*APPENDED_TABLES, "deployments", "taxa", "taxon_changes", "alerts")
# A change to one of these alters what old rows mean.
_FULL_SCAN_INPUTS = frozenset({"deployments", "taxa", "taxon_changes", "settings"})
_MAX_IDLE_INTERVAL = timedelta(minutes=10)
_MIN_CLOCK_STEP = timedelta(minutes=1)


def check_alerts(
    workspace: Workspace, now: datetime | None = None, *, clock: Clock = SYSTEM_CLOCK
) -> pa.Table:
    """Return the alerts that this call raised or cleared. Any number of processes may call it at once.

    Args:
        now: The time as of which the rules are evaluated; UTC if it has no zone. By default, `clock`'s.
    """
    if not any(read_change_token(workspace.tables, name) for name in ("predictions", "alerts")):
        return ALERTS.empty_table()
    with _create_state_lock(workspace):
        # The time is read after the wait for the lock, so that it cannot precede the last check's.
        changed_alert_ids = _run_check_if_due(workspace, _convert_to_utc(now or clock.now()), clock)
    return read_alerts(workspace, alert_ids=changed_alert_ids)


def raise_notice(workspace: Workspace, key: str, message: str, *, clock: Clock = SYSTEM_CLOCK) -> None:
    """Store and send a notice, once per `key`. If it cannot be sent now, `check_alerts` retries."""
    now = clock.now()
    subject = AlertSubject(None, AlertKind.NOTICE, qualifier=key)
    episodes = EpisodeLog(workspace, now)
    if episodes.get_latest_alert(subject) is None:
        episodes.raise_alert(subject, AlertFiring(message, now))
        deliver_notifications(workspace, now)


def reset_drift_reference(workspace: Workspace, deployment_name: str, *, clock: Clock = SYSTEM_CLOCK) -> None:
    """Make a deployment's next images its drift reference, and clear its drift alerts."""
    if not DriftDetector.get_file_path(workspace, deployment_name).exists():
        raise UserError(
            f"The deployment {deployment_name!r} has no drift reference to reset, since none of its images "
            "has been examined. `taxastream status` lists the deployments."
        )
    with _create_state_lock(workspace):
        now = clock.now()
        detector = DriftDetector.load_state(workspace, deployment_name)
        detector.copy_without_reference().save_state(workspace, deployment_name)

        episodes = EpisodeLog(workspace, now)
        resolution = AlertResolved(f"The images of {deployment_name} were accepted as they are.")
        for kind in DRIFT_KINDS:
            subject = AlertSubject(deployment_name, kind)
            if episodes.has_open_alert(subject):
                episodes.clear_alert(subject.key, resolution)
        deliver_notifications(workspace, now)


def _run_check_if_due(workspace: Workspace, now: datetime, clock: Clock) -> list[str]:
    """Return the ids of the alerts that were raised or cleared. The caller holds the state lock."""
    progress = CheckProgress.load_state(workspace)
    # Read before the rows, so that what is committed during this check is a change to the next one.
    input_versions = _read_input_versions(workspace)
    changed_inputs = {
        name for name in input_versions if input_versions[name] != progress.input_versions.get(name)
    }
    if not changed_inputs and not _is_check_due(progress, now):
        return []

    clock_step_back = (progress.checked_at or now) - now
    has_clock_stepped_back = clock_step_back > _MIN_CLOCK_STEP
    if has_clock_stepped_back:
        logger.warning(
            f"The system clock was set back by {clock_step_back}. Reading the recent captures again."
        )
        progress.clock_step_back_s += clock_step_back.total_seconds()

    context = CheckContext(apply_current_names_to_rules(workspace), now, progress.clock_step_back_s, clock)
    deployments = read_declared_deployments(workspace)
    is_full_scan = has_clock_stepped_back or bool(changed_inputs & _FULL_SCAN_INPUTS)
    has_new_rows = bool(changed_inputs.intersection(APPENDED_TABLES))
    if input_versions["predictions"] and (is_full_scan or has_new_rows):
        progress = update_histories(context, progress, deployments, is_full_scan=is_full_scan)
    changed_alert_ids = evaluate_all_rules(context, progress, deployments)
    next_retry_at = deliver_notifications(workspace, now)

    idle_until = now + _compute_idle_interval(workspace.settings.alerts)
    progress.input_versions = input_versions
    progress.checked_at = now
    progress.due_at = min(idle_until, next_retry_at or idle_until)
    progress.save_state(workspace)
    return changed_alert_ids


def _read_input_versions(workspace: Workspace) -> dict[str, str]:
    versions = {name: read_change_token(workspace.tables, name) for name in _INPUT_TABLES}
    versions["settings"] = workspace.settings.alerts.model_dump_json(exclude={"webhook", "email"})
    return versions


def _is_check_due(progress: CheckProgress, now: datetime) -> bool:
    """Return whether the time alone calls for a check: it has passed `due_at`, or has gone backwards."""
    if progress.checked_at is None or progress.due_at is None:
        return True
    return not progress.checked_at <= now < progress.due_at


def _compute_idle_interval(settings: AlertSettings) -> timedelta:
    """Return how long checks may be skipped while no input changes, when only a silence can begin."""
    timeouts_h = settings.silent_after_h
    if isinstance(timeouts_h, dict):
        shortest_timeout_h = min(timeouts_h.values(), default=None)
    else:
        shortest_timeout_h = timeouts_h
    if shortest_timeout_h is None:
        return _MAX_IDLE_INTERVAL
    return min(_MAX_IDLE_INTERVAL, timedelta(hours=shortest_timeout_h / 10))


def _convert_to_utc(time: datetime) -> datetime:
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _create_state_lock(workspace: Workspace) -> FileLock:
    """Return the lock on the state files. The `alerts` table needs none, even between hosts."""
    state_directory = get_state_directory(workspace)
    state_directory.mkdir(parents=True, exist_ok=True)
    return FileLock(state_directory / ".lock")
