"""The inputs of the SQL that gives each row its local time, period and duty status.

The deployments' dates and outages are compiled into `CASE` expressions here. Those run once per image, where
a binary search over constants is faster than a join on ranges.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.domain.deployment import Deployment, merge_spans
from taxastream.domain.records import CAMERA

PERIOD_FORMATS = {
    "hour": "%Y-%m-%dT%H:00",
    "day": "%Y-%m-%d",
    "week": "%Y-%m-%d",
    "month": "%Y-%m",
    "year": "%Y",
    "hour-of-day": "%H:00",
}

_SECOND = timedelta(seconds=1)
_DAY_S = 86_400
# Local times are counted in seconds from this origin, so that they are positive and integer division floors.
_TIMELINE_ORIGIN = datetime(1200, 1, 1)
_TIMELINE_END = datetime(3000, 1, 1)
# Each deployment has a segment of this length on one timeline, so one search covers all deployments.
_SEGMENT_LENGTH_S = 2**36
EPOCH_OFFSET_US = (datetime(1970, 1, 1) - _TIMELINE_ORIGIN) // timedelta(microseconds=1)

# These stand in for a missing bound of the scanned range, and keep its arithmetic from overflowing.
_MIN_SCANNED_TIME = datetime(1800, 1, 1)
_MAX_SCANNED_TIME = datetime(2400, 1, 1)
_SCAN_MARGIN = timedelta(days=2)

_DEGREES_PER_HOUR = 15
# Nearer to Greenwich, UTC is within an hour and a half of solar time.
_MIN_SOLAR_LONGITUDE = 22.5


def get_period_step(selection: Selection) -> str:
    """Return the longest unit of time that never straddles two periods of `selection`."""
    return {"hour-of-day": "hour", "all": "year", "sample": "year"}.get(selection.by, selection.by)


def get_tally_step(selection: Selection) -> str:
    """Return the unit of time by which predictions are summed: `hour` or `day`."""
    return "hour" if get_period_step(selection) == "hour" else "day"


def list_scanned_deployments(session: AnalysisSession) -> list[str] | None:
    """Return the selected deployments and the others at their locations, or None if all are selected."""
    selected_names = set(session.selection.deployments)
    if not selected_names:
        return None
    deployments = session.declared_deployments
    locations = {deployments[name].location for name in selected_names} - {None}
    neighbour_names = {name for name, deployment in deployments.items() if deployment.location in locations}
    return sorted(selected_names | neighbour_names)


def compute_scanned_time_range(session: AnalysisSession) -> list[datetime] | None:
    """Return the first and last `captured_at` that can affect the selection, or None if any time can.

    The range covers whole samples, and the start of each event that reaches into the selection.
    """
    selection = session.selection
    if not (selection.since or selection.until):
        return None
    # The images of these samples can lie at any distance from the sample's own time.
    if session.has_rows("FROM samples WHERE instrument = ? OR list_contains(edited, 'started_at')", CAMERA):
        return None
    margin = _SCAN_MARGIN + timedelta(minutes=selection.event_gap_min)
    since = max(selection.since or datetime.min, _MIN_SCANNED_TIME)
    until = min(selection.until or datetime.max, _MAX_SCANNED_TIME)
    [time_range] = session.query_rows(
        "overlapping_sample_range",
        range_start=since.replace(tzinfo=UTC) - margin,
        range_end=until.replace(tzinfo=UTC) + margin,
    )
    return list(time_range)


def derive_solar_offsets(session: AnalysisSession) -> list[tuple[str, str]]:
    """Return the rows of `solar_offsets`, which has any only for a selection by `hour-of-day`.

    Times with a zone are stored as instants, so their local hour is unknown without an offset. Times without
    a zone are local already, so a deployment with any of those gets no offset.
    """
    if session.selection.by != "hour-of-day":
        return []
    offsets_h = {
        name: round(deployment.longitude / _DEGREES_PER_HOUR)
        for name, deployment in session.declared_deployments.items()
        if not deployment.is_utc_offset_known
        and deployment.longitude is not None
        and abs(deployment.longitude) > _MIN_SOLAR_LONGITUDE
    }
    if not offsets_h:
        return []
    zoned_names = session.fetch_column(
        """SELECT deployment FROM predictions WHERE deployment IN ? AND captured_at NOT NULL
           GROUP BY ALL HAVING bool_and(clock_has_zone)""",
        list(offsets_h),
    )
    return [(name, f"{offsets_h[name]:+03}:00") for name in zoned_names]


def build_calendar_rows(session: AnalysisSession) -> Iterator[tuple[str, int, int, int, int]]:
    """Yield the rows of `deployment_calendars`."""
    for index, deployment in enumerate(session.localized_deployments.values()):
        utc_offset_us = deployment.offset // timedelta(microseconds=1)
        yield deployment.name, index * _SEGMENT_LENGTH_S, utc_offset_us, *deployment.active_window_s


def build_operating_span_predicate(session: AnalysisSession) -> str:
    """Return SQL for whether the column `timeline_s` is within its deployment's dates and in no outage."""
    boundaries_s = [
        index * _SEGMENT_LENGTH_S + boundary_s
        for index, deployment in enumerate(session.localized_deployments.values())
        for boundary_s in _list_duty_boundaries_s(deployment)
    ]
    if not boundaries_s:
        return "true"
    return f"timeline_s IS NULL OR {_build_binary_search('timeline_s', boundaries_s)} % 2 = 0"


def build_interval_index(session: AnalysisSession) -> str:
    """Return SQL for an index of `captured_at` that rises wherever any deployment's treatment of it changes.

    That is at the start of each local tally step, at each change of duty, and at the selection's bounds. Rows
    with one index can therefore be summed first and localized afterwards, which saves a join per image.
    """
    selection = session.selection
    step_s = 3600 if get_tally_step(selection) == "hour" else _DAY_S
    selection_bounds_s = [_to_timeline_s(bound) for bound in (selection.since, selection.until) if bound]
    undeclared_deployment = session.localized_deployments[""]

    cycles: set[tuple[int, int]] = set()
    utc_boundaries_s: set[int] = set()
    for deployment in (*session.localized_deployments.values(), undeclared_deployment):
        offset_s = deployment.offset // _SECOND
        cycles.add((offset_s % step_s, step_s))
        if deployment.active_hours:
            active_start_s, active_duration_s = deployment.active_window_s
            for second_of_day in (active_start_s, active_start_s + active_duration_s):
                cycles.add(((offset_s - second_of_day) % _DAY_S, _DAY_S))
        local_boundaries_s = (*_list_duty_boundaries_s(deployment), *selection_bounds_s)
        utc_boundaries_s.update(boundary_s - offset_s for boundary_s in local_boundaries_s)

    time_us = "epoch_us(captured_at)"
    cycle_counts = [
        f"({time_us} + {EPOCH_OFFSET_US + phase_s * 10**6}) // {length_s * 10**6}"
        for phase_s, length_s in sorted(cycles)
    ]
    boundaries_us = sorted(boundary_s * 10**6 - EPOCH_OFFSET_US for boundary_s in utc_boundaries_s)
    return " + ".join([*cycle_counts, _build_binary_search(time_us, boundaries_us)])


def _list_duty_boundaries_s(deployment: Deployment) -> list[int]:
    """Return the local timeline seconds at which `deployment` alternately stops and starts."""
    off_spans = [(outage.start, outage.end) for outage in deployment.outages]
    if deployment.start:
        off_spans.append((_TIMELINE_ORIGIN, deployment.start))
    if deployment.end:
        # An image from the very last second still counts.
        off_spans.append((deployment.end + _SECOND, _TIMELINE_END))
    return [_to_timeline_s(boundary) for span in merge_spans(off_spans) for boundary in span]


def _to_timeline_s(local_time: datetime) -> int:
    return (local_time - _TIMELINE_ORIGIN) // _SECOND


def _build_binary_search(value_sql: str, boundaries: Sequence[int], passed_count: int = 0) -> str:
    """Return SQL for `passed_count` plus the number of sorted `boundaries` that are at most `value_sql`."""
    if not boundaries:
        return str(passed_count)
    middle = len(boundaries) // 2
    lower_search = _build_binary_search(value_sql, boundaries[:middle], passed_count)
    upper_search = _build_binary_search(value_sql, boundaries[middle + 1 :], passed_count + middle + 1)
    return f"CASE WHEN {value_sql} < {boundaries[middle]} THEN {lower_search} ELSE {upper_search} END"
