"""Limits and blooms. A period is one local day of a plankton instrument, or a camera trap's last seven."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from statistics import median

from taxastream.alerts.episodes import Alert, AlertFiring, AlertResolved, RuleResult
from taxastream.alerts.rules.inputs import RuleInputs
from taxastream.alerts.state import DailyReading, TaxonAmount, build_limit_key
from taxastream.core.alert_settings import HISTORY_DAYS, AbundanceLimit

CAMERA_PERIOD_DAYS = 7
# An alert clears below this fraction of the threshold that raised it.
_LIMIT_CLEAR_FRACTION = 0.7
_BLOOM_CLEAR_FRACTION = 0.5
_MIN_BASELINE_PERIODS = 3
_MIN_BLOOM_IMAGE_COUNT = 30
_MIN_BLOOM_EVENT_COUNT = 10
_MIN_PARTIAL_PERIOD_COUNT = 5
_MIN_DAILY_EFFORT_FRACTION = 0.5
_NEW_MODEL_BLOOM_FACTOR = 2


@dataclass(frozen=True, kw_only=True)
class _PeriodLevel:
    """One taxon at one depth layer, in the period that ends with `last_day`."""

    last_day: date
    layer: str
    sighting_count: int
    other_taxa_count: int
    effort: float | None
    value: float
    """The abundance, or `sighting_count` if `effort` is not known."""
    unit: str
    model_versions: str | None
    is_full_period: bool
    """False for a camera trap whose history is shorter than a period."""
    is_lower_bound: bool
    """`value` omits unread or unidentified images, or labels that have no conversion factor."""
    has_unclassified: bool
    """`value` may be any share of the true level, so it is no baseline."""


class AbundanceRules:
    """Evaluates limits and blooms. Times in this class are local, unless they go into a result."""

    def __init__(self, inputs: RuleInputs) -> None:
        self._deployment = inputs.deployment
        self._history = inputs.history
        self._bloom_factor = inputs.settings.bloom_factor
        self._period = timedelta(days=CAMERA_PERIOD_DAYS if inputs.history.is_camera else 1)
        self._fresh_since = inputs.deployment.convert_to_local(inputs.fresh_since)
        # A day is finished once a later image has come. By the clock alone, a lagging feed would look like
        # a fall in abundance.
        self._last_capture_time = datetime.min
        if inputs.history.last_captured_at:
            self._last_capture_time = inputs.deployment.convert_to_local(inputs.history.last_captured_at)

    def evaluate_limit(self, limit: AbundanceLimit, latest_alert: Alert | None) -> RuleResult:
        limit_key = build_limit_key(limit)
        levels = self._compute_levels(lambda reading: reading.limit_amounts.get(limit_key), limit)
        levels = [level for level in levels if level.effort]
        if latest_alert and latest_alert.is_open:
            clear_below = _LIMIT_CLEAR_FRACTION * limit.above
            return self._evaluate_decline(limit.taxon, levels, latest_alert, clear_below)
        for level in self._select_unreported_levels(levels, latest_alert):
            if level.value > limit.above and not self._is_rate_premature(level):
                return self._build_firing(
                    limit.taxon, level, limit.above, f"above the limit of {limit.above:,g}"
                )
        return None

    def list_bloom_candidates(self, open_blooms: Iterable[Alert]) -> list[str]:
        """Return the taxa that are numerous enough to bloom now, and those whose bloom may end."""
        readings = self._history.readings
        baseline_end = self._fresh_since.date() - self._period
        recent_counts: Counter[str] = Counter()
        for reading in readings:
            if reading.day > baseline_end:
                for taxon, amount in reading.taxon_amounts.items():
                    recent_counts[taxon] += amount.sighting_count
        candidates = {taxon for taxon, count in recent_counts.items() if count >= _MIN_BLOOM_EVENT_COUNT}

        # A bloom with no amount, as after a change of model, is no candidate, which clears it. Incomplete
        # days do not show that there is none.
        has_incomplete_days = any(reading.is_lower_bound for reading in readings)
        for alert in open_blooms:
            assert alert.taxon is not None
            has_amount = any(self._history.get_amount(reading, alert.taxon) for reading in readings)
            if has_amount or (has_incomplete_days and not self._is_older_than_history(alert)):
                candidates.add(alert.taxon)
        return sorted(candidates)

    def evaluate_bloom(self, taxon: str, latest_alert: Alert | None) -> RuleResult:
        levels = self._compute_levels(lambda reading: self._history.get_amount(reading, taxon))
        if latest_alert and latest_alert.is_open:
            return self._evaluate_open_bloom(taxon, levels, latest_alert)

        min_count = _MIN_BLOOM_EVENT_COUNT if self._history.is_camera else _MIN_BLOOM_IMAGE_COUNT
        for level in self._select_unreported_levels(levels, latest_alert):
            baseline_levels = self._select_baseline_levels(levels, level)
            if level.sighting_count < min_count or len(baseline_levels) < _MIN_BASELINE_PERIODS:
                continue
            baseline_value = median(baseline_level.value for baseline_level in baseline_levels)
            bloom_value = self._bloom_factor * baseline_value
            value_at_min_count = level.value * min_count / level.sighting_count
            threshold = max(bloom_value, value_at_min_count)
            if level.value >= max(threshold, _compute_threshold_factor(level, baseline_levels) * bloom_value):
                comparison = f"where {_format_value(baseline_value)} is usual"
                return self._build_firing(taxon, level, threshold, comparison)
        return None

    def _evaluate_open_bloom(self, taxon: str, levels: Sequence[_PeriodLevel], alert: Alert) -> RuleResult:
        if levels and self._is_older_than_history(alert):
            # An alert that stayed open indefinitely would hide the next bloom.
            description = self._describe_level(taxon, levels[-1])
            message = f"{description}, and has been high for so long that this is usual."
            return AlertResolved(message, self._history.last_captured_at)
        assert alert.threshold is not None
        comparable_levels = [level for level in levels if level.unit == alert.unit]
        return self._evaluate_decline(
            taxon, comparable_levels, alert, _BLOOM_CLEAR_FRACTION * alert.threshold
        )

    def _evaluate_decline(
        self, taxon: str, levels: Sequence[_PeriodLevel], open_alert: Alert, clear_below: float
    ) -> RuleResult:
        """Resolve `open_alert` if a finished day and all later levels are below `clear_below`."""
        alert_day = self._deployment.convert_to_local(open_alert.observed_at).date()
        readings = self._history.readings
        is_out_of_domain = any(reading.is_out_of_domain for reading in readings if reading.day == alert_day)
        if is_out_of_domain and not any(level.last_day == alert_day for level in levels):
            return AlertResolved(
                f"The alert on {taxon} at {self._deployment.name} is withdrawn: its images lie outside the "
                "model's domain and count as unidentified. The true abundance is not known."
            )

        finished_levels = [
            level
            for level in levels
            if alert_day <= level.last_day < self._last_capture_time.date()
            and not self._has_low_effort(level)
        ]
        if not finished_levels:
            return None
        last_finished_level = finished_levels[-1]
        # At every depth, on the last finished day and on what has come of the next.
        current_levels = [level for level in levels if level.last_day >= last_finished_level.last_day]
        if all(level.value < clear_below and not level.is_lower_bound for level in current_levels):
            observed_at = self._deployment.convert_to_utc(self._get_period_end(last_finished_level))
            return AlertResolved(f"{self._describe_level(taxon, last_finished_level)} again.", observed_at)
        return None

    def _compute_levels(
        self, get_amount: Callable[[DailyReading], TaxonAmount | None], limit: AbundanceLimit | None = None
    ) -> list[_PeriodLevel]:
        """Return a level for each reading that has an amount, ordered by day and layer.

        Args:
            limit: The limit whose amounts `get_amount` returns. Without one, they are in images.
        """
        entries_by_layer = defaultdict(list)
        for reading in self._history.readings:
            if reading.day <= self._last_capture_time.date() and (amount := get_amount(reading)):
                entries_by_layer[reading.layer].append((reading, amount))
        levels = [
            self._sum_period(layer_entries, last_reading, limit)
            for layer_entries in entries_by_layer.values()
            for last_reading, _ in layer_entries
        ]
        return sorted(levels, key=lambda level: (level.last_day, level.layer))

    def _sum_period(
        self,
        layer_entries: Sequence[tuple[DailyReading, TaxonAmount]],
        last_reading: DailyReading,
        limit: AbundanceLimit | None,
    ) -> _PeriodLevel:
        """Pool those of `layer_entries` that lie in the period that ends with `last_reading`."""
        last_day = last_reading.day
        first_day = last_day - self._period + timedelta(days=1)
        entries = [
            (reading, amount) for reading, amount in layer_entries if first_day <= reading.day <= last_day
        ]
        readings = [reading for reading, _ in entries]
        sighting_count = sum(amount.sighting_count for _, amount in entries)

        effort = None
        value = float(sighting_count)
        unit = "events in a week" if self._history.is_camera else "images in a day"
        if all(reading.effort and amount.abundance is not None for reading, amount in entries):
            effort = sum(reading.effort or 0 for reading in readings)
            value = (
                sum((amount.abundance or 0) * (reading.effort or 0) for reading, amount in entries) / effort
            )
            unit = last_reading.units.get(limit.measure if limit else "images") or unit

        is_lower_bound = any(reading.is_lower_bound for reading in readings)
        if limit:
            limit_key = build_limit_key(limit)
            is_lower_bound |= any(limit_key in reading.labels_without_factor for reading in readings)
        first_layer_reading, _ = layer_entries[0]
        return _PeriodLevel(
            last_day=last_day,
            layer=last_reading.layer,
            sighting_count=sighting_count,
            other_taxa_count=sum(reading.total_count for reading in readings) - sighting_count,
            effort=effort,
            value=value,
            unit=unit,
            model_versions=last_reading.model_versions,
            is_full_period=first_layer_reading.day <= first_day,
            is_lower_bound=is_lower_bound,
            has_unclassified=any(reading.has_unclassified for reading in readings),
        )

    def _select_unreported_levels(
        self, levels: Sequence[_PeriodLevel], latest_alert: Alert | None
    ) -> list[_PeriodLevel]:
        """Return the fresh levels that are later than `latest_alert`, the latest first."""
        last_reported_day = date.min
        if latest_alert:
            last_reported_day = self._deployment.convert_to_local(latest_alert.observed_at).date()
        return [
            level
            for level in reversed(levels)
            if level.last_day > last_reported_day and self._get_period_end(level) >= self._fresh_since
        ]

    def _select_baseline_levels(
        self, levels: Sequence[_PeriodLevel], current_level: _PeriodLevel
    ) -> list[_PeriodLevel]:
        """Return the full periods that end before `current_level` begins and are comparable with it."""
        return [
            level
            for level in levels
            if level.last_day <= current_level.last_day - self._period
            and level.is_full_period
            and not level.has_unclassified
            and level.layer == current_level.layer
            and level.unit == current_level.unit
            and level.is_lower_bound == current_level.is_lower_bound
        ]

    def _is_rate_premature(self, level: _PeriodLevel) -> bool:
        """Return whether `level` is a few sightings in part of a period, which can make a huge rate."""
        if not self._history.has_continuous_effort or level.sighting_count >= _MIN_PARTIAL_PERIOD_COUNT:
            return False
        if self._history.is_camera:
            return not level.is_full_period
        return level.last_day == self._last_capture_time.date() or self._has_low_effort(level)

    def _has_low_effort(self, level: _PeriodLevel) -> bool:
        """Return whether a plankton camera was down for most of that day, whose rate is then unreliable."""
        if self._history.is_camera or not self._history.has_continuous_effort or not level.effort:
            return False
        full_daily_effort = max(reading.effort or 0 for reading in self._history.readings)
        return level.effort < _MIN_DAILY_EFFORT_FRACTION * full_daily_effort

    def _is_older_than_history(self, alert: Alert) -> bool:
        alert_age = self._last_capture_time - self._deployment.convert_to_local(alert.observed_at)
        return alert_age > timedelta(days=HISTORY_DAYS)

    def _get_period_end(self, level: _PeriodLevel) -> datetime:
        """Return the end of the level's last day, or the last capture if that day is unfinished."""
        return min(datetime.combine(level.last_day, time.max), self._last_capture_time)

    def _build_firing(
        self, taxon: str, level: _PeriodLevel, threshold: float, comparison: str
    ) -> AlertFiring:
        return AlertFiring(
            f"{self._describe_level(taxon, level)}, {comparison}.",
            self._deployment.convert_to_utc(self._get_period_end(level)),
            value=level.value,
            threshold=threshold,
            unit=level.unit,
        )

    def _describe_level(self, taxon: str, level: _PeriodLevel) -> str:
        period = f"in the week to {level.last_day}" if self._history.is_camera else f"on {level.last_day}"
        site = f"{self._deployment.name}, {level.layer}," if level.layer else self._deployment.name
        return f"{taxon} at {site} stood at {_format_value(level.value)} {level.unit} {period}"


def _compute_threshold_factor(level: _PeriodLevel, baseline_levels: Sequence[_PeriodLevel]) -> float:
    """Return the factor, 1 or more, by which `level` may exceed its baseline without a bloom."""
    if level.effort:
        # Part of a day must hold a whole day's bloom, or every nightly ascent would be one.
        sampling_ratio = median(baseline.effort or 0 for baseline in baseline_levels) / level.effort
    else:
        # If all other taxa have risen too, the instrument has only sampled for longer.
        baseline_other_count = median(baseline.other_taxa_count for baseline in baseline_levels)
        sampling_ratio = level.other_taxa_count / max(baseline_other_count, 1)
    factor = max(sampling_ratio, 1)

    # A new model puts a step in the series.
    same_model_count = sum(
        baseline.model_versions in (level.model_versions, None) for baseline in baseline_levels
    )
    if 2 * same_model_count < len(baseline_levels):
        factor *= _NEW_MODEL_BLOOM_FACTOR
    return factor


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
