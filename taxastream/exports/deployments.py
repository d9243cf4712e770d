"""Chooses the deployments of an export, and gives each a key that its published ids derive from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.sql_session import Rows
from taxastream.domain.deployment import TimeSpan
from taxastream.domain.image_id import hash_deployment
from taxastream.errors import UserError
from taxastream.exports.plan import format_name_list


class DeploymentPolicy(Enum):
    """The kinds of deployment that a format exports."""

    ALL = auto()
    CAMERAS_ONLY = auto()
    PREFER_CAMERAS = auto()
    """Plankton too, if the selection names deployments or there is no camera trap."""
    PREFER_PLANKTON = auto()
    """Camera traps too, if the selection names deployments or there is no plankton."""


@dataclass(frozen=True)
class DeploymentChoice:
    exported_names: list[str]
    omitted_names: list[str]
    """Those that are selected, but of a kind that the format is not for."""


def choose_deployments(session: AnalysisSession, policy: DeploymentPolicy) -> DeploymentChoice:
    """Apply `policy` to the selected deployments that sampled within the selected dates."""
    is_camera_by_name = dict(
        session.fetch_rows("SELECT deployment, is_camera FROM sites WHERE is_selected AND NOT is_excluded")
    )
    names = sorted(_find_sampling_deployments(session) & is_camera_by_name.keys())
    if not names:
        raise UserError("There is nothing to export. Classify some images, or select other dates.")
    if policy is DeploymentPolicy.ALL:
        return DeploymentChoice(names, [])

    camera_names = [name for name in names if is_camera_by_name[name]]
    plankton_names = [name for name in names if not is_camera_by_name[name]]
    if policy is DeploymentPolicy.PREFER_PLANKTON:
        choice = DeploymentChoice(plankton_names, camera_names)
    else:
        choice = DeploymentChoice(camera_names, plankton_names)

    if policy is DeploymentPolicy.CAMERAS_ONLY:
        if not camera_names:
            raise UserError(
                f"This format is for camera traps, and none of {format_name_list(names)} is one. "
                "If one is, declare it with `taxastream deployments set NAME kind=camera`."
            )
    elif session.selection.deployments or not choice.exported_names:
        return DeploymentChoice(names, [])
    return choice


def build_deployment_detail_rows(session: AnalysisSession, deployment_names: Sequence[str]) -> Rows:
    """Return the rows of the relation `deployment_details`."""
    stable_keys = _assign_keys_after_renames(session)
    rows = []
    for name in deployment_names:
        deployment = session.effective_deployments[name]
        rows.append(
            (
                name,
                stable_keys.get(name) or hash_deployment(name),
                deployment.utc_offset,
                deployment.offset // timedelta(seconds=1),
                deployment.is_utc_offset_known,
                deployment.coordinate_uncertainty_m,
            )
        )
    return rows


def clip_span_to_selection(span: TimeSpan, selection: Selection) -> TimeSpan:
    """Return the part of a local time span within the selected dates. Its length may be negative."""
    start, end = span
    return max(start, selection.since or start), min(end, selection.until or end)


def _find_sampling_deployments(session: AnalysisSession) -> set[str]:
    """Return the deployments with an image, a sample or declared effort within the selected dates."""
    names = set(
        session.fetch_column(
            "SELECT deployment FROM tallies UNION SELECT deployment FROM counted_water_samples"
        )
    )
    for name in session.fetch_column("SELECT deployment FROM sites WHERE daily_effort NOT NULL"):
        for span in session.effective_deployments[name].list_operating_spans(session.now):
            start, end = clip_span_to_selection(span, session.selection)
            if start < end:
                names.add(name)
    return names


def _assign_keys_after_renames(session: AnalysisSession) -> dict[str, str]:
    """Return a unique key for each deployment, or nothing if none was renamed, when a name's hash serves.

    An image's id ends with a hash of the name that it was first stored under, which no rename changes. So a
    deployment keeps the hash of its first image. One that reuses a freed name also gets a number.
    """
    deployments = session.declared_deployments
    if not any(deployment.former_names for deployment in deployments.values()):
        return {}
    first_hashes = dict(session.query_rows("first_deployment_hashes"))
    sample_deployment_names = session.fetch_column("SELECT DISTINCT deployment FROM samples ORDER BY 1")

    keys = {}
    use_counts: Counter[str] = Counter()
    for name in dict.fromkeys([*first_hashes, *sorted(deployments), *sample_deployment_names]):
        original_name = next(iter(deployments[name].former_names), name)
        name_hash = first_hashes.get(name) or hash_deployment(original_name)
        keys[name] = f"{name_hash}-{use_counts[name_hash]}" if use_counts[name_hash] else name_hash
        use_counts[name_hash] += 1
    return keys
