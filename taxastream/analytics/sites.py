"""The rows of the relations that say where each deployment is reported, and when it had effort."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from taxastream.analytics.effort_rules import (
    EffortSpan,
    assign_station_names,
    find_stations,
    infer_outages,
    is_camera_trap,
    merge_effort_spans,
)
from taxastream.analytics.session import AnalysisSession
from taxastream.domain.deployment import Deployment, Outage, TimeSpan

_LITRES_PER_DAY_AT_1_ML_PER_S = 86.4


@dataclass(frozen=True)
class _LiveActivity:
    deployment: Deployment
    start: datetime
    last_capture: datetime
    inferred_outages: list[Outage]


def build_declared_site_rows(session: AnalysisSession) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `declared_sites`."""
    selection = session.selection
    deployments = session.localized_deployments
    locations = {}
    camera_names = set()
    water_sampler_names = set()
    for name, has_camera_images, has_plankton_images, has_water_samples in session.query_rows(
        "deployment_instruments"
    ):
        locations[name] = deployments[name].location or name
        has_plankton_data = has_plankton_images or has_water_samples
        if is_camera_trap(
            deployments[name], has_camera_images=has_camera_images, has_plankton_data=has_plankton_data
        ):
            camera_names.add(name)
        if has_water_samples:
            water_sampler_names.add(name)
    station_names = _find_station_names(session, camera_names, locations)

    for name, location in locations.items():
        deployment = deployments[name]
        site = location if selection.per == "location" else station_names.get(name, name)
        is_camera = name in camera_names
        daily_effort = _compute_daily_effort(
            session, deployment, is_camera=is_camera, has_water_samples=name in water_sampler_names
        )
        is_selected = not selection.deployments or name in selection.deployments
        yield (
            name,
            site,
            location,
            station_names.get(name),
            is_camera,
            daily_effort,
            deployment.excluded,
            is_selected,
            deployment.depth_m,
            deployment.pixel_um,
            deployment.latitude,
            deployment.longitude,
        )


def _find_station_names(
    session: AnalysisSession, camera_names: Collection[str], location_by_deployment: Mapping[str, str]
) -> dict[str, str]:
    """Return the name of the station of each selected camera that is pooled with another."""
    if not session.should_pool_stations:
        return {}
    selected_names = session.selection.deployments or camera_names
    cameras = [session.localized_deployments[name] for name in camera_names if name in selected_names]
    included_cameras = [camera for camera in cameras if not camera.excluded]
    return assign_station_names(find_stations(included_cameras, session.now), location_by_deployment)


def _compute_daily_effort(
    session: AnalysisSession, deployment: Deployment, *, is_camera: bool, has_water_samples: bool
) -> float | None:
    """Return the trap-days or litres of one active day, or None if the effort does not come from time."""
    if session.selection.by == "sample" or not deployment.list_operating_spans(session.now):
        return None
    if is_camera:
        return deployment.duty_cycle
    if has_water_samples or not (deployment.ml_per_frame and deployment.frames_per_s):
        return None
    ml_per_s = deployment.ml_per_frame * deployment.frames_per_s
    return ml_per_s * _LITRES_PER_DAY_AT_1_ML_PER_S * deployment.duty_cycle


def build_inferred_outage_rows(session: AnalysisSession) -> list[tuple[str, datetime, datetime]]:
    return [
        (activity.deployment.name, outage.start, outage.end)
        for activity in _read_live_activity(session)
        for outage in activity.inferred_outages
    ]


def build_live_site_rows(session: AnalysisSession) -> Iterator[tuple[str, float, bool]]:
    selection = session.selection
    for activity in _read_live_activity(session):
        deployment = activity.deployment
        selection_start = selection.since or activity.start
        selection_end = min(deployment.convert_to_local(session.now), selection.until or datetime.max)
        silence = min(selection_end, deployment.end or datetime.max) - activity.last_capture
        # The last outage is the time since the last image, which `silence` reports.
        has_gap = any(
            outage.end > selection_start and outage.start < selection_end
            for outage in activity.inferred_outages[:-1]
        )
        yield deployment.name, silence / timedelta(days=1), has_gap


def _read_live_activity(session: AnalysisSession) -> Iterator[_LiveActivity]:
    """Yield the last capture and the inferred outages of each live deployment that has effort."""
    if not session.get_parameter("has_live_deployments"):
        return
    daily_captures: dict[str, list[TimeSpan]] = defaultdict(list)
    for name, first_capture, last_capture in session.fetch_rows("FROM daily_captures"):
        daily_captures[name].append((first_capture, last_capture))

    for name, is_camera in session.fetch_rows(
        "SELECT deployment, is_camera FROM sites WHERE daily_effort NOT NULL AND NOT is_excluded"
    ):
        deployment = session.localized_deployments[name]
        if not (deployment.live and deployment.start):
            continue
        last_capture = max((day_end for _, day_end in daily_captures[name]), default=deployment.start)
        # A camera trap fires only when an animal passes, so its silence is an observation and stays effort.
        outages = [] if is_camera else infer_outages(deployment.start, daily_captures[name])
        yield _LiveActivity(deployment, deployment.start, last_capture, outages)


def build_active_span_rows(session: AnalysisSession) -> list[tuple[Any, ...]]:
    """Return the rows of `active_spans`. Two cameras that watch one site at once make one trap-day a day."""
    since = session.selection.since or datetime.min
    until = session.selection.until or datetime.max
    spans_by_group: dict[tuple[str, float | None, str], list[EffortSpan]] = defaultdict(list)
    for name, site, depth_m, daily_effort, is_camera in session.fetch_rows(
        """SELECT deployment, site, depth_m, daily_effort, is_camera FROM sites
           WHERE daily_effort NOT NULL AND is_selected AND NOT is_excluded"""
    ):
        # Plankton cameras image different water, so their volumes add up and their spans are not merged.
        group_key = (site, depth_m, "" if is_camera else name)
        for start, end in session.effective_deployments[name].list_active_spans(session.now):
            selected_span = EffortSpan(max(start, since), min(end, until), daily_effort)
            if selected_span.start < selected_span.end:
                spans_by_group[group_key].append(selected_span)
    return [
        (site, depth_m, *span)
        for (site, depth_m, _), spans in spans_by_group.items()
        for span in merge_effort_spans(spans)
    ]
