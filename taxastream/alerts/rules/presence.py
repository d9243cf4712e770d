"""The rules for an instrument that has stopped sending, and for a sighting of a watched taxon."""

from datetime import datetime, timedelta
from itertools import pairwise

from taxastream.alerts.episodes import Alert, AlertFiring, AlertResolved, RuleResult
from taxastream.alerts.rules.inputs import RuleInputs
from taxastream.alerts.state import SightingSummary
from taxastream.domain.deployment import Deployment

_PLANKTON_SILENCE_TIMEOUT_H = 6
# A camera trap takes a picture only when something passes.
_CAMERA_SILENCE_TIMEOUT_H = 7 * 24
_MIN_RECURRING_GAP_COUNT = 3


def evaluate_silence(inputs: RuleInputs, latest_alert: Alert | None) -> RuleResult:
    deployment = inputs.deployment
    open_alert = latest_alert if latest_alert and latest_alert.is_open else None
    has_ended = deployment.end is not None and deployment.end <= deployment.convert_to_local(inputs.now)
    if not deployment.live or has_ended:
        return (
            AlertResolved(f"{deployment.name} is no longer expected to send images.") if open_alert else None
        )
    last_captured_at = inputs.history.last_captured_at
    if last_captured_at is None:
        return None

    silence_h = _count_active_hours(deployment, last_captured_at, inputs.now)
    timeout_h = _compute_silence_timeout_h(inputs)
    last_capture_note = f"Its last capture is of {_format_local_time(deployment, last_captured_at)}."
    if open_alert:
        # A backlog that is still hours behind does not clear the alert.
        if silence_h >= timeout_h / 2:
            return None
        cause = "is sending again" if last_captured_at > open_alert.observed_at else "was not due to send"
        return AlertResolved(f"{deployment.name} {cause}. {last_capture_note}")
    if silence_h <= timeout_h:
        return None
    message = (
        f"{deployment.name} has been silent for {silence_h:,.1f} working hours. {last_capture_note} "
        "Check its power and its link, or declare an outage."
    )
    return AlertFiring(message, last_captured_at, value=silence_h, threshold=timeout_h, unit="hours")


def evaluate_watched_taxon(inputs: RuleInputs, taxon: str, latest_alert: Alert | None) -> RuleResult:
    """Raise or clear the sighting of `taxon`. An image without a usable capture time is dated by arrival."""
    history = inputs.history
    fresh_since = inputs.fresh_since
    sightings = list(history.sightings.get(taxon, {}).values())
    if taxon in history.untimed_sightings:
        sightings.append(history.untimed_sightings[taxon])
    last_seen_at = max((sighting.last_seen_at for sighting in sightings), default=None)

    if last_seen_at and last_seen_at >= fresh_since:
        is_reported = latest_alert and (latest_alert.is_open or last_seen_at <= latest_alert.observed_at)
        if is_reported:
            return None
        fresh_sightings = [sighting for sighting in sightings if sighting.last_seen_at >= fresh_since]
        fresh_image_count = sum(sighting.image_count for sighting in fresh_sightings)
        return _build_sighting_firing(inputs, taxon, SightingSummary(fresh_image_count, last_seen_at))

    if latest_alert is None or not latest_alert.is_open:
        return None
    name = inputs.deployment.name
    if latest_alert.observed_at >= fresh_since:
        return AlertResolved(
            f"No image at {name} is now labelled {taxon}: the sighting is withdrawn.", fresh_since
        )
    # An instrument that has sent nothing since could not have seen the taxon.
    if history.has_images_since(fresh_since) and not _has_fresh_unclassified_images(inputs):
        message = f"{taxon} has not been seen at {name} for {inputs.settings.fresh_h:g} hours."
        return AlertResolved(message, last_seen_at)
    return None


def _has_fresh_unclassified_images(inputs: RuleInputs) -> bool:
    """Such an image may show any taxon."""
    last_arrival_time = inputs.history.last_untimed_unclassified_at
    if last_arrival_time and last_arrival_time >= inputs.fresh_since:
        return True
    return any(reading.has_unclassified for reading in inputs.fresh_readings)


def _build_sighting_firing(inputs: RuleInputs, taxon: str, summary: SightingSummary) -> AlertFiring:
    noun = "images" if summary.image_count > 1 else "image"
    message = (
        f"{taxon} was seen at {inputs.deployment.name}, in {summary.image_count:,} {noun}, "
        f"last at {_format_local_time(inputs.deployment, summary.last_seen_at)}."
    )
    untimed = inputs.history.untimed_sightings.get(taxon)
    if untimed and untimed.last_seen_at >= inputs.fresh_since:
        message += f" For {untimed.image_count:,} with no usable capture time, the time of arrival is used."
    return AlertFiring(message, summary.last_seen_at, value=summary.image_count, unit="images")


def _compute_silence_timeout_h(inputs: RuleInputs) -> float:
    """Return the configured timeout, or else the instrument's default, extended by its recurring gaps."""
    configured = inputs.settings.silent_after_h
    configured_timeout_h = (
        configured.get(inputs.deployment.name) if isinstance(configured, dict) else configured
    )
    if configured_timeout_h:
        return configured_timeout_h

    default_timeout_h = _CAMERA_SILENCE_TIMEOUT_H if inputs.history.is_camera else _PLANKTON_SILENCE_TIMEOUT_H
    gaps_h = sorted(
        _count_active_hours(inputs.deployment, gap_start, gap_end)
        for gap_start, gap_end in pairwise(inputs.history.hourly_capture_times)
        if gap_end - gap_start > timedelta(hours=default_timeout_h / 2)
    )
    if len(gaps_h) < _MIN_RECURRING_GAP_COUNT:
        return default_timeout_h
    # A gap that recurs is the instrument's schedule, such as one profile a day.
    return max(default_timeout_h, 2 * gaps_h[-_MIN_RECURRING_GAP_COUNT])


def _count_active_hours(deployment: Deployment, start: datetime, end: datetime) -> float:
    """Return the hours from `start` to `end` in which `deployment` was declared to be active."""
    local_start = max(deployment.convert_to_local(start), deployment.start or datetime.min)
    active_spans = deployment.model_copy(update={"start": local_start}).list_active_spans(end)
    active_duration = sum((span_end - span_start for span_start, span_end in active_spans), timedelta())
    return active_duration / timedelta(hours=1)


def _format_local_time(deployment: Deployment, time: datetime) -> str:
    return f"{deployment.convert_to_local(time):%Y-%m-%d %H:%M} local time"
