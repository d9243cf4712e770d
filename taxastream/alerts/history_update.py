"""Decides which days of which deployments a check recomputes, and in which batches."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, date, timedelta
from itertools import batched

from taxastream.alerts.changes import ChangeSet, read_changes
from taxastream.alerts.history_batch import HistoryBatch
from taxastream.alerts.sessions import HISTORY_DURATION, MAX_CAPTURE_LEAD, CheckContext
from taxastream.alerts.state import CheckProgress, DeploymentHistory
from taxastream.domain.deployment import Deployments

# These bound the memory of one session and of the histories that are loaded for it.
_MAX_BATCH_DEPLOYMENTS = 25
_MAX_BATCH_DEPLOYMENT_DAYS = 280


def update_histories(
    context: CheckContext, progress: CheckProgress, deployments: Deployments, *, is_full_scan: bool
) -> CheckProgress:
    """Fold the rows that are new since `progress` into the stored histories, and return the new progress.

    It is idempotent, so a crash before the progress is saved loses nothing.

    Args:
        is_full_scan: Treat all captures of the last `HISTORY_DAYS` as new.
    """
    changes = read_changes(context, progress, is_full_scan=is_full_scan)
    updater = _HistoryUpdater(context, deployments, changes)
    updater.update_changed_days()
    updater.update_untimed_images()

    matched_taxa = set(updater.matched_taxa)
    if not changes.is_full_scan:
        matched_taxa.update(progress.matched_taxa)
    deployment_names = {*progress.deployment_names, *changes.first_changed_times, *updater.untimed_names}
    return progress.model_copy(
        update={
            "stored_until": changes.stored_until,
            "skipped_row_counts": changes.skipped_row_counts,
            "matched_taxa": sorted(matched_taxa),
            "deployment_names": sorted(deployment_names),
        }
    )


class _HistoryUpdater:
    """Applies one `ChangeSet`. Call `update_changed_days` first, since it adds to `untimed_names`."""

    def __init__(self, context: CheckContext, deployments: Deployments, changes: ChangeSet) -> None:
        self._context = context
        self._workspace = context.workspace
        self._deployments = deployments
        self._changes = changes
        self.matched_taxa: set[str] = set()
        self.untimed_names = set(changes.untimed_deployment_names)

    def update_changed_days(self) -> None:
        names_by_first_day = defaultdict(list)
        for name in self._changes.first_changed_times:
            history = DeploymentHistory.load_state(self._workspace, name)
            names_by_first_day[self._get_first_changed_day(name, history)].append(name)
            if history.untimed_sightings:
                # Their images may have received a capture time since.
                self.untimed_names.add(name)

        # The latest days come first, since they may show that a deployment's earlier days are outdated too.
        while names_by_first_day:
            first_day = max(names_by_first_day)
            names = sorted(names_by_first_day.pop(first_day))
            day_count = max((self._context.now.date() - first_day).days + 1, 1)
            batch_size = min(_MAX_BATCH_DEPLOYMENT_DAYS // day_count, _MAX_BATCH_DEPLOYMENTS)
            for batch_names in batched(names, batch_size, strict=False):
                for outdated_name in self._recompute_batch(batch_names, first_day):
                    names_by_first_day[self._get_first_retained_day(outdated_name)].append(outdated_name)

    def update_untimed_images(self) -> None:
        for batch_names in batched(sorted(self.untimed_names), _MAX_BATCH_DEPLOYMENTS, strict=False):
            histories = {name: DeploymentHistory.load_state(self._workspace, name) for name in batch_names}
            batch = HistoryBatch(self._context, histories)
            batch.recompute_untimed_images()
            self.matched_taxa |= batch.matched_taxa
            for name, history in batch.histories.items():
                history.save_state(self._workspace, name)

    def _recompute_batch(self, deployment_names: Iterable[str], first_day: date) -> list[str]:
        """Recompute and save histories. Return, unsaved, the deployments whose earlier days are outdated."""
        batch = HistoryBatch(
            self._context, {name: self._load_advanced_history(name) for name in deployment_names}
        )
        previous_states = {name: _get_counting_state(history) for name, history in batch.histories.items()}
        batch.recompute_days(first_day)
        self.matched_taxa |= batch.matched_taxa

        outdated_names = []
        for name, history in batch.histories.items():
            has_earlier_days = first_day > self._get_first_retained_day(name)
            if has_earlier_days and _get_counting_state(history) != previous_states[name]:
                outdated_names.append(name)
            else:
                history.save_state(self._workspace, name)
        return outdated_names

    def _load_advanced_history(self, deployment_name: str) -> DeploymentHistory:
        """Return the stored history with the new capture times, and without the expired days."""
        now = self._context.now
        history = DeploymentHistory.load_state(self._workspace, deployment_name)
        stored_times = [] if self._changes.is_full_scan else history.hourly_capture_times
        new_times = self._changes.new_capture_times.get(deployment_name, [])
        last_time_by_hour = {
            time.timestamp() // 3600: time.astimezone(UTC)
            for time in sorted([*stored_times, *new_times])
            if now - HISTORY_DURATION <= time <= now + MAX_CAPTURE_LEAD
        }
        history.hourly_capture_times = list(last_time_by_hour.values())
        history.last_captured_at = max(history.hourly_capture_times, default=history.last_captured_at)
        first_retained_day = self._get_first_retained_day(deployment_name)
        history.readings = [reading for reading in history.readings if reading.day >= first_retained_day]
        return history

    def _get_first_retained_day(self, deployment_name: str) -> date:
        """Return the first local day that lies wholly within the last `HISTORY_DAYS`."""
        deployment = self._deployments[deployment_name]
        return deployment.convert_to_local(self._context.now - HISTORY_DURATION).date() + timedelta(days=1)

    def _get_first_changed_day(self, deployment_name: str, history: DeploymentHistory) -> date:
        first_retained_day = self._get_first_retained_day(deployment_name)
        if self._changes.is_full_scan or not history.last_captured_at:
            return first_retained_day
        # The days since its last image are zeros, which have no readings yet.
        first_changed_time = min(self._changes.first_changed_times[deployment_name], history.last_captured_at)
        first_changed_day = self._deployments[deployment_name].convert_to_local(first_changed_time).date()
        return max(first_changed_day, first_retained_day)


def _get_counting_state(history: DeploymentHistory) -> tuple[bool, frozenset[str]]:
    """Return the properties of a whole deployment that change how each of its days is counted."""
    return history.is_incomplete, frozenset(history.out_of_domain_models)
