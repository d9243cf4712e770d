"""A Camtrap DP 1.0 package: three tables, their descriptor, and the frames that may be copied."""

import json
from pathlib import Path
from typing import Any, Literal, get_args

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.sql_session import Rows, SqlCatalog
from taxastream.core.workspace import Workspace
from taxastream.domain.deployment import Deployment
from taxastream.errors import UserError
from taxastream.exports.deployments import DeploymentPolicy, clip_span_to_selection
from taxastream.exports.destination import ExportDestination
from taxastream.exports.metadata import CheckedMetadata, DatasetMetadata, Party, read_and_check_metadata
from taxastream.exports.plan import ExportPlan, format_count_notes, format_missing_field, format_name_notes
from taxastream.exports.privacy import Privacy
from taxastream.exports.scientific_names import MISSING_NAME_REMEDY
from taxastream.exports.scope import (
    DEFAULT_PRIVACY,
    DEFAULT_SELECTION,
    EXPORTS_CATALOG,
    SOFTWARE_VERSION,
    SQL_DIRECTORY,
    ExportScope,
    open_export_scope,
)
from taxastream.exports.streaming import copy_images, write_relation_as_csv

MediaMode = Literal["safe", "all", "none"]
_STANDARD_URL = "https://raw.githubusercontent.com/tdwg/camtrap-dp"
# camtraptor 0.28 compares the profile with this exact URL. The 1.0.2 schemas are corrections of the same
# tables, and the package is valid under both profiles.
_PROFILE_URL = f"{_STANDARD_URL}/1.0/camtrap-dp-profile.json"
_SCHEMAS_URL = f"{_STANDARD_URL}/1.0.2"
_REQUIRED_METADATA = ("title", "license", "sampling_design", "capture_method")
_RELATIONS_BY_TABLE = {
    "deployments": "camtrap_deployments",
    "media": "camtrap_media",
    "observations": "camtrap_observations",
}


def _build_operating_span_rows(session: AnalysisSession) -> Rows:
    rows = []
    for name in session.fetch_column("SELECT deployment FROM exported_deployments"):
        deployment = session.effective_deployments[name]
        for span_number, span in enumerate(deployment.list_operating_spans(session.now), 1):
            start, end = clip_span_to_selection(span, session.selection)
            if start < end:
                name_suffix = f"~{span_number}" if span_number > 1 else ""
                rows.append((name, name_suffix, start, end, _describe_schedule(deployment)))
    return rows


def _describe_schedule(deployment: Deployment) -> str | None:
    """Return a comment on the active hours and duty cycle, for which the standard has no column."""
    parts = []
    if deployment.active_hours:
        parts.append(f"active {deployment.active_hours}")
    if deployment.duty_cycle < 1:
        parts.append(f"duty cycle {deployment.duty_cycle:g}")
    return "; ".join(parts) or None


CAMTRAP_DP_CATALOG = SqlCatalog(
    SQL_DIRECTORY / "camtrap_dp",
    parent=EXPORTS_CATALOG,
    row_providers={"operating_spans": _build_operating_span_rows},
)


def export_camtrap_dp(
    workspace: Workspace | Path | str,
    out: Path | str,
    selection: Selection = DEFAULT_SELECTION,
    *,
    metadata: Path | str | None = None,
    media: MediaMode = "safe",
    privacy: Privacy = DEFAULT_PRIVACY,
    dry_run: bool = False,
) -> ExportPlan:
    """Write a zip if `out` ends with .zip, and else a directory.

    Args:
        metadata: A file to read in place of the workspace's dataset.toml.
        media: Which frames' files are copied. The others are only listed. `safe` omits those that may show a
            person or name a blurred location.
    """
    if media not in get_args(MediaMode):
        raise UserError(f"media cannot be {media!r}. Use one of: {', '.join(get_args(MediaMode))}.")
    destination = ExportDestination(out)
    policy = DeploymentPolicy.CAMERAS_ONLY
    with open_export_scope(workspace, destination, selection, privacy, CAMTRAP_DP_CATALOG, policy) as scope:
        session = scope.session
        checked_metadata = read_and_check_metadata(session.workspace, metadata, _REQUIRED_METADATA)
        session.bind(media_mode=media, capture_method=checked_metadata.dataset.capture_method)
        plan = _create_plan(scope, checked_metadata, media)
        plan.log_and_validate()
        if not dry_run:
            _write_package(session, destination, checked_metadata.dataset, privacy)
    return plan


def _create_plan(scope: ExportScope, metadata: CheckedMetadata, media_mode: MediaMode) -> ExportPlan:
    published_names = {}
    for label, name, observation_type in scope.session.fetch_rows(
        """SELECT get_current_name(label), name, observation_type
           FROM observed_labels ORDER BY model_version, label"""
    ):
        is_unnamed_animal = observation_type == "animal" and not name
        if is_unnamed_animal:
            published_names[label] = f"an animal with no name; {MISSING_NAME_REMEDY}"
        else:
            published_names[label] = name or observation_type
    return scope.create_plan(
        contents={
            "deployments": scope.count_rows("FROM package_deployments"),
            "frames": scope.count_rows("FROM timed_frames"),
            "events": scope.count_rows("FROM visits"),
        },
        published=published_names,
        notes=_list_notes(scope, media_mode),
        missing=[*metadata.missing, *_list_missing_data(scope)],
        template=metadata.template,
    )


def _list_notes(scope: ExportScope, media_mode: MediaMode) -> list[str]:
    untimed_count = scope.count_rows(
        "FROM published_sightings WHERE is_first_of_image AND local_time IS NULL"
    )
    split_names = scope.list_distinct_values("SELECT deployment FROM operating_spans WHERE name_suffix != ''")
    scheduled_names = scope.list_distinct_values(
        "SELECT deployment FROM operating_spans WHERE schedule_comment NOT NULL"
    )

    notes = scope.describe_withheld_events()
    notes += format_count_notes({"Frames omitted, because they have no time": untimed_count})
    notes += format_name_notes(
        {
            "Deployments split at their outages, into NAME, NAME~2 and so on": split_names,
            "Deployments whose active hours or duty cycle only a comment can state, so readers will "
            "overstate their effort": scheduled_names,
        }
    )
    if media_mode == "safe":
        notes += scope.describe_nonpublic_frames(
            "FROM timed_frames WHERE NOT is_copied", "listed without their files (--media all copies them)"
        )
    notes += scope.describe_nonpublic_frames(
        "FROM timed_frames WHERE is_copied AND status NOT NULL", "copied and marked as not public"
    )
    return notes


def _list_missing_data(scope: ExportScope) -> list[str]:
    missing = format_missing_field(
        "latitude and longitude",
        scope.list_distinct_values("SELECT deployment FROM exported_deployments WHERE latitude IS NULL"),
        "`taxastream deployments set NAME latitude=... longitude=...`",
    )
    missing += format_missing_field(
        "start and end",
        scope.list_distinct_values(
            "SELECT deployment FROM exported_deployments ANTI JOIN operating_spans USING (deployment)"
        ),
        "`taxastream deployments set NAME start=... end=...`, or live=yes in place of an end",
    )
    return missing + scope.list_missing_utc_offsets()


def _write_package(
    session: AnalysisSession, destination: ExportDestination, dataset: DatasetMetadata, privacy: Privacy
) -> None:
    # It is the step that may run out of memory, so it precedes the long copy.
    session.require("unsorted_observations")
    with destination.open_package() as package:
        copy_images(
            session, "SELECT image_id, media_id FROM package_frames WHERE is_copied", package, "media"
        )
        for table_name, relation_name in _RELATIONS_BY_TABLE.items():
            with package.open_file(f"{table_name}.csv") as file:
                write_relation_as_csv(session, relation_name, file)
        descriptor = _build_package_descriptor(session, dataset, privacy)
        package.write_file("datapackage.json", json.dumps(descriptor, indent=2, ensure_ascii=False).encode())


def _build_package_descriptor(
    session: AnalysisSession, dataset: DatasetMetadata, privacy: Privacy
) -> dict[str, Any]:
    [(west, south, east, north, first_day, last_day, is_blurred)] = session.query_rows("camtrap_coverage")
    outline = [[west, south], [east, south], [east, north], [west, north], [west, south]]
    contributors = [_build_contributor(dataset.contact, "contact")]
    contributors += [_build_contributor(creator, "contributor") for creator in dataset.creators]
    descriptor = {
        "profile": _PROFILE_URL,
        "id": dataset.id,
        "created": f"{session.now:%Y-%m-%dT%H:%M:%SZ}",
        "title": dataset.title,
        "description": dataset.description,
        "contributors": contributors,
        "sources": [{"title": "taxastream", "version": SOFTWARE_VERSION}],
        "licenses": [
            {"name": dataset.license, "scope": "data"},
            {"name": dataset.media_license or dataset.license, "scope": "media"},
        ],
        "bibliographicCitation": dataset.citation,
        "project": {
            "title": dataset.title,
            "samplingDesign": dataset.sampling_design,
            "captureMethod": [dataset.capture_method],
            "individualAnimals": False,
            "observationLevel": ["media", "event"],
        },
        "coordinatePrecision": privacy.blur_degrees if is_blurred else None,
        "spatial": {"type": "Polygon", "bbox": [west, south, east, north], "coordinates": [outline]},
        "temporal": {"start": first_day, "end": last_day},
        "taxonomic": [_drop_null_values(taxon) for taxon in session.query_table("camtrap_taxa").to_pylist()],
        "resources": [_build_resource_descriptor(table_name) for table_name in _RELATIONS_BY_TABLE],
    }
    return _drop_null_values(descriptor)


def _build_resource_descriptor(table_name: str) -> dict[str, str]:
    return {
        "name": table_name,
        "path": f"{table_name}.csv",
        "profile": "tabular-data-resource",
        "format": "csv",
        "mediatype": "text/csv",
        "encoding": "utf-8",
        "schema": f"{_SCHEMAS_URL}/{table_name}-table-schema.json",
    }


def _build_contributor(party: Party, role: str) -> dict[str, Any]:
    return _drop_null_values(
        {"title": party.display_name, "email": party.email, "organization": party.organization, "role": role}
    )


def _drop_null_values(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
