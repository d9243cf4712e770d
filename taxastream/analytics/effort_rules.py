"""Corrections to the declared effort: silences of live instruments, and cameras that share a station."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import combinations
from typing import NamedTuple

from taxastream.domain.deployment import Deployment, Outage, TimeSpan
from taxastream.domain.records import CAMERA

_END_OF_TIME = datetime(2999, 1, 1)
_ONE_DAY = timedelta(days=1)
# Consecutive deployments with bare dates overlap by their changeover day, and are no pair.
_MIN_OVERLAP_SHARE = 0.5


class EffortSpan(NamedTuple):
    start: datetime
    end: datetime
    daily_effort: float


def is_camera_trap(deployment: Deployment, *, has_camera_images: bool, has_plankton_data: bool) -> bool:
    """Return whether the declared kind is a camera trap, or else whether its fields and data imply that."""
    if deployment.kind:
        return deployment.kind == CAMERA
    if has_plankton_data or deployment.ml_per_frame:
        return False
    return has_camera_images or deployment.start is not None


def infer_outages(start: datetime, daily_captures: Iterable[TimeSpan]) -> list[Outage]:
    """Return the spans in which a live plankton camera was not running, ending with one that never ends.

    Water is never empty for a whole day, so a silence of 24 hours or more is an outage. So is the time after
    the last image, because later images may be in transit. The hour of an image counts as running.

    Args:
        start: The declared start, in local time.
        daily_captures: The local times of the first and last image of each day that has any.
    """
    outages = []
    running_until = start
    for first_capture, last_capture in sorted(daily_captures):
        if last_capture < start:
            continue
        if first_capture - running_until >= _ONE_DAY:
            outages.append(Outage(start=running_until, end=_truncate_to_hour(first_capture)))
        running_until = _truncate_to_hour(last_capture) + timedelta(hours=1)
    outages.append(Outage(start=running_until, end=_END_OF_TIME))
    return outages


def _truncate_to_hour(time: datetime) -> datetime:
    return time.replace(minute=0, second=0, microsecond=0)


def find_stations(cameras: Iterable[Deployment], now: datetime) -> list[list[str]]:
    """Return the names in each group of two or more `cameras` that watch one location at the same time."""
    spans_by_location: dict[str, dict[str, list[TimeSpan]]] = defaultdict(dict)
    for camera in cameras:
        if operating_spans := camera.list_operating_spans(now):
            spans_by_location[camera.location or camera.name][camera.name] = operating_spans

    stations: set[frozenset[str]] = set()
    for spans_by_name in spans_by_location.values():
        station_by_name = {name: frozenset([name]) for name in spans_by_name}
        for first_name, second_name in combinations(spans_by_name, 2):
            if _are_spans_simultaneous(spans_by_name[first_name], spans_by_name[second_name]):
                merged_station = station_by_name[first_name] | station_by_name[second_name]
                station_by_name |= dict.fromkeys(merged_station, merged_station)
        stations.update(station_by_name.values())
    return sorted(sorted(station) for station in stations if len(station) > 1)


def _are_spans_simultaneous(first_spans: Sequence[TimeSpan], second_spans: Sequence[TimeSpan]) -> bool:
    overlap = _sum_durations(
        (max(first_start, second_start), min(first_end, second_end))
        for first_start, first_end in first_spans
        for second_start, second_end in second_spans
    )
    durations = (_sum_durations(first_spans), _sum_durations(second_spans))
    # An overlap of up to a day may be a changeover, even if it covers all of the shorter deployment.
    reference_duration = min(durations) if overlap > _ONE_DAY else max(durations)
    return overlap > _MIN_OVERLAP_SHARE * reference_duration


def _sum_durations(spans: Iterable[TimeSpan]) -> timedelta:
    return sum((end - start for start, end in spans if end > start), timedelta())


def assign_station_names(
    stations: Sequence[Sequence[str]], location_by_deployment: Mapping[str, str]
) -> dict[str, str]:
    """Map each camera of `stations` to its location, or to its station's cameras where that is ambiguous."""
    station_locations = [location_by_deployment[station[0]] for station in stations]
    station_names: dict[str, str] = {}
    for station, location in zip(stations, station_locations, strict=True):
        is_other_deployment = location in location_by_deployment and location not in station
        is_ambiguous = is_other_deployment or station_locations.count(location) > 1
        station_names |= dict.fromkeys(station, " + ".join(station) if is_ambiguous else location)
    return station_names


def merge_effort_spans(spans: Iterable[EffortSpan]) -> list[EffortSpan]:
    """Return disjoint spans, each with the highest `daily_effort` of the `spans` that cover it."""
    starting_efforts: dict[datetime, list[float]] = defaultdict(list)
    ending_efforts: dict[datetime, list[float]] = defaultdict(list)
    for span in spans:
        starting_efforts[span.start].append(span.daily_effort)
        ending_efforts[span.end].append(span.daily_effort)

    disjoint_spans = []
    active_efforts: list[float] = []
    previous_time = datetime.min
    for time in sorted(starting_efforts.keys() | ending_efforts.keys()):
        if active_efforts:
            disjoint_spans.append(EffortSpan(previous_time, time, max(active_efforts)))
        active_efforts += starting_efforts[time]
        for daily_effort in ending_efforts[time]:
            active_efforts.remove(daily_effort)
        previous_time = time
    return disjoint_spans
