"""Recomputes the histories of several deployments at once, from the relations that `counts` uses."""

from collections.abc import Mapping, Sequence
from datetime import date

from taxastream.alerts.daily_counts import DailyCounts, read_bloom_names, read_daily_counts
from taxastream.alerts.drift.sampling import update_drift_detector
from taxastream.alerts.sessions import (
    CheckContext,
    find_covered_taxon_ids,
    open_recent_session,
    open_untimed_session,
)
from taxastream.alerts.state import DeploymentHistory, SightingSummary, build_limit_key
from taxastream.analytics.session import AnalysisSession


class HistoryBatch:
    """Owns the histories that share one analysis session. The caller saves them.

    Attributes:
        histories: By deployment name. A session may also read other deployments at their locations, whose
            rows are ignored.
        matched_taxa: The taxa of limits and watches that cover a label in any session so far.
    """

    def __init__(self, context: CheckContext, histories: Mapping[str, DeploymentHistory]) -> None:
        self._context = context
        self._settings = context.workspace.settings.alerts
        self.histories = histories
        self.matched_taxa: set[str] = set()

    def recompute_days(self, first_day: date) -> None:
        """Replace the readings and sightings from `first_day` on, and update the drift detectors."""
        deployment_names = list(self.histories)
        with open_recent_session(self._context, deployment_names, first_day) as session:
            daily_counts = read_daily_counts(session)
            self._replace_readings(session, daily_counts, first_day)
            self._update_limit_taxa(session)
            self._add_limit_amounts(session, daily_counts)
            self._replace_sightings(session, first_day)
            self._update_domain_state(session)
            self._add_matched_taxa(session)
            if self._settings.drift:
                for name, history in self.histories.items():
                    update_drift_detector(session, name, self._context.clock, is_camera=history.is_camera)

        for measure in {limit.measure for limit in self._settings.limits} - {"images"}:
            with open_recent_session(self._context, deployment_names, first_day, measure) as session:
                self._add_limit_amounts(session, read_daily_counts(session))

    def recompute_untimed_images(self) -> None:
        """Replace what is known of the fresh images that are dated by their arrival."""
        with open_untimed_session(self._context, list(self.histories)) as session:
            self._replace_untimed_sightings(session)
            self._update_domain_state(session)
            self._add_matched_taxa(session)

    def _replace_readings(
        self, session: AnalysisSession, daily_counts: Sequence[DailyCounts], first_day: date
    ) -> None:
        sites = session.fetch_rows("SELECT deployment, is_camera, daily_effort, is_incomplete FROM sites")
        for name, is_camera, daily_effort, is_incomplete in sites:
            if history := self.histories.get(name):
                history.is_camera = is_camera
                history.has_continuous_effort = daily_effort is not None
                history.is_incomplete = is_incomplete
                history.readings = [reading for reading in history.readings if reading.day < first_day]

        bloom_names = read_bloom_names(session)
        for day_counts in daily_counts:
            history = self.histories[day_counts.deployment]
            is_plankton_camera = history.has_continuous_effort and not history.is_camera
            if is_plankton_camera and not day_counts.counts.any():
                # Water is never empty for a whole day: the instrument was down, which is no low abundance.
                continue
            taxon_set_key = history.register_taxon_set(day_counts.list_countable_taxa(bloom_names))
            history.readings.append(day_counts.build_reading(bloom_names, taxon_set_key))

        for history in self.histories.values():
            history.remove_unused_taxon_sets()

    def _update_limit_taxa(self, session: AnalysisSession) -> None:
        for history in self.histories.values():
            history.limit_taxa = set()
        for taxon in {limit.taxon for limit in self._settings.limits}:
            taxon_ids = find_covered_taxon_ids(session, taxon)
            for (name,) in session.query_rows("deployments_with_taxa", taxon_ids=taxon_ids):
                if name in self.histories:
                    self.histories[name].limit_taxa.add(taxon)

    def _add_limit_amounts(self, session: AnalysisSession, daily_counts: Sequence[DailyCounts]) -> None:
        """Add the amounts of the limits in the session's measure to the existing readings."""
        measure = session.selection.measure
        taxon_ids_by_limit = {
            build_limit_key(limit): find_covered_taxon_ids(session, limit.taxon)
            for limit in self._settings.limits
            if limit.measure == measure
        }
        taxon_names = dict(session.fetch_rows("SELECT taxon_id, taxon FROM reported_taxa"))
        readings = {
            (name, reading.day, reading.layer): reading
            for name, history in self.histories.items()
            for reading in history.readings
        }
        for day_counts in daily_counts:
            reading = readings.get((day_counts.deployment, day_counts.day, day_counts.layer))
            if reading is None:
                continue
            reading.units[measure] = day_counts.unit
            needs_factors = measure != "images" and bool(day_counts.effort)
            for limit_key, taxon_ids in taxon_ids_by_limit.items():
                if amount := day_counts.sum_taxa(taxon_ids):
                    reading.limit_amounts[limit_key] = amount
                ids_without_factor = day_counts.find_taxa_without_factor(taxon_ids) if needs_factors else []
                if ids_without_factor:
                    labels = {taxon_names[taxon_id] for taxon_id in ids_without_factor}
                    reading.labels_without_factor[limit_key] = sorted(labels)

    def _replace_sightings(self, session: AnalysisSession, first_day: date) -> None:
        for history in self.histories.values():
            earlier_sightings = {}
            for taxon in self._settings.watch:
                summaries = history.sightings.get(taxon, {})
                earlier_sightings[taxon] = {day: summaries[day] for day in summaries if day < first_day}
            history.sightings = earlier_sightings

        for taxon in self._settings.watch:
            rows = session.query_rows("daily_sightings", taxon_ids=find_covered_taxon_ids(session, taxon))
            for name, day, image_count, last_captured_at in rows:
                if name in self.histories:
                    self.histories[name].sightings[taxon][day] = SightingSummary(
                        image_count, last_captured_at
                    )

    def _replace_untimed_sightings(self, session: AnalysisSession) -> None:
        now = self._context.now
        last_arrival_times = dict(session.query_rows("last_arrival_times"))
        unclassified_arrival_times = dict(session.query_rows("last_unclassified_arrivals"))
        for name, history in self.histories.items():
            history.untimed_sightings = {}
            history.last_untimed_unclassified_at = unclassified_arrival_times.get(name)
            if name in last_arrival_times:
                history.last_untimed_at = min(last_arrival_times[name], now)

        for taxon in self._settings.watch:
            rows = session.query_rows("untimed_sightings", taxon_ids=find_covered_taxon_ids(session, taxon))
            for name, image_count, last_arrival_time in rows:
                if name in self.histories:
                    self.histories[name].untimed_sightings[taxon] = SightingSummary(
                        image_count, min(last_arrival_time, now)
                    )

    def _update_domain_state(self, session: AnalysisSession) -> None:
        """Record the mismatches that `analytics.model_domain` finds, and when each last affected an image."""
        mismatches = session.fetch_rows("SELECT deployment, model_version FROM domain_mismatches")
        last_image_times = dict(session.query_rows("last_out_of_domain_times")) if mismatches else {}
        for name, history in self.histories.items():
            history.out_of_domain_models = {
                version for deployment, version in mismatches if deployment == name
            }
            times = [time for time in (history.last_out_of_domain_at, last_image_times.get(name)) if time]
            history.last_out_of_domain_at = min(max(times), self._context.now) if times else None

    def _add_matched_taxa(self, session: AnalysisSession) -> None:
        for taxon in self._settings.rule_taxa:
            if find_covered_taxon_ids(session, taxon):
                self.matched_taxa.add(taxon)
