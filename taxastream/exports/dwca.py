"""A Darwin Core Archive for OBIS and GBIF: events, with their occurrences and measurements."""

from collections.abc import Mapping
from pathlib import Path

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.sql_session import Rows, SqlCatalog
from taxastream.core.workspace import Workspace
from taxastream.exports.deployments import DeploymentPolicy, clip_span_to_selection
from taxastream.exports.destination import ExportDestination
from taxastream.exports.dwca_xml import ARCHIVE_TABLES, EML_FILE_NAME, build_eml_xml, build_meta_xml
from taxastream.exports.metadata import CheckedMetadata, DatasetMetadata, read_and_check_metadata
from taxastream.exports.plan import ExportPlan, format_count_notes, format_missing_field, format_name_notes
from taxastream.exports.privacy import Privacy
from taxastream.exports.scientific_names import MISSING_NAME_REMEDY
from taxastream.exports.scope import (
    DEFAULT_PRIVACY,
    DEFAULT_SELECTION,
    EXPORTS_CATALOG,
    SQL_DIRECTORY,
    ExportScope,
    open_export_scope,
)
from taxastream.exports.streaming import read_column_types, write_relation_as_csv

_REQUIRED_METADATA = ("title", "description", "license")
# Why a label of each kind has no scientific name.
_OMISSION_REASONS = {
    "non-living": "not living",
    "unidentified": "unidentified",
    "unclassified": "no model has classified them, so their surveys have no absences and no densities",
    "human": "someone handling the camera",
    "organism": f"no scientific name; {MISSING_NAME_REMEDY}",
}


def _build_declared_period_rows(session: AnalysisSession) -> Rows:
    rows = []
    for name, deployment in session.effective_deployments.items():
        if spans := deployment.list_operating_spans(session.now):
            first_start, _ = spans[0]
            _, last_end = spans[-1]
            rows.append((name, *clip_span_to_selection((first_start, last_end), session.selection)))
    return rows


DWCA_CATALOG = SqlCatalog(
    SQL_DIRECTORY / "dwca",
    parent=EXPORTS_CATALOG,
    parameters={
        "visit_remarks": lambda session: (
            "One species at one location, until it has been away for "
            f"{session.selection.event_gap_min:g} minutes"
        ),
        "blur_remarks": lambda session: (
            f"Coordinates rounded to {session.get_parameter('blur_degrees'):g} degrees"
        ),
    },
    row_providers={"declared_periods": _build_declared_period_rows},
)


def export_dwca(
    workspace: Workspace | Path | str,
    out: Path | str,
    selection: Selection = DEFAULT_SELECTION,
    *,
    metadata: Path | str | None = None,
    absences: bool = True,
    privacy: Privacy = DEFAULT_PRIVACY,
    dry_run: bool = False,
) -> ExportPlan:
    """Write a zip if `out` ends with .zip, and else a directory.

    Args:
        metadata: A file to read in place of the workspace's dataset.toml.
        absences: Also list the taxa that could have been seen and were not.
    """
    destination = ExportDestination(out)
    with open_export_scope(
        workspace, destination, selection, privacy, DWCA_CATALOG, DeploymentPolicy.ALL
    ) as scope:
        session = scope.session
        checked_metadata = read_and_check_metadata(
            session.workspace, metadata, _REQUIRED_METADATA, needs_gbif_license=True
        )
        session.bind(should_list_absences=absences, default_identifier=checked_metadata.dataset.identified_by)
        plan = _create_plan(scope, checked_metadata, privacy)
        plan.log_and_validate()
        if not dry_run:
            _write_archive(session, destination, checked_metadata.dataset)
    return plan


def _create_plan(scope: ExportScope, metadata: CheckedMetadata, privacy: Privacy) -> ExportPlan:
    published_names: dict[str, str] = {}
    omission_reasons = {}
    for label, kind, name, name_id in scope.session.query_rows("dwca_label_names"):
        if kind == "human" and not privacy.include_people:
            omission_reasons[label] = "people"
        elif not name:
            omission_reasons[label] = _OMISSION_REASONS[kind]
        else:
            full_name = f"{name} ({name_id})" if name_id else name
            if label in published_names:
                # Two models may mean different taxa by one label.
                full_name = f"{published_names[label]}, or {full_name}"
            published_names[label] = full_name
    return scope.create_plan(
        contents={
            "events": scope.count_rows(
                "SELECT survey_id FROM surveys UNION SELECT event_id FROM occurrences"
            ),
            "occurrences": scope.count_rows("FROM occurrences WHERE image_count > 0"),
            "absences": scope.count_rows("FROM occurrences WHERE image_count = 0"),
        },
        published=published_names,
        left_out=omission_reasons,
        notes=_list_notes(scope),
        missing=[*metadata.missing, *_list_missing_data(scope)],
        template=metadata.template,
    )


def _list_notes(scope: ExportScope) -> list[str]:
    names_without_id = scope.list_distinct_values(
        "SELECT name FROM scientific_taxa SEMI JOIN occurrences USING (name) WHERE name_id IS NULL"
    )
    untimed_count = scope.count_rows(
        """SELECT DISTINCT image_id FROM published_sightings
           WHERE captured_at IS NULL AND (haul IS NULL OR is_camera)"""
    )
    anonymous_count = scope.count_rows("FROM occurrences WHERE is_validated AND labelled_by IS NULL")
    imageless_count = scope.count_rows(
        "FROM surveys ANTI JOIN survey_tallies USING (survey_id) WHERE survey_type != 'sample'"
    )
    incomplete_count = scope.count_rows("FROM incomplete_surveys")

    notes = scope.describe_withheld_events()
    notes += format_name_notes(
        {
            "Names with no scientific_name_id, which OBIS matches by; add it with "
            "`taxastream taxa import`": names_without_id
        }
    )
    notes += format_count_notes(
        {
            "Images omitted, because they have no time": untimed_count,
            "Validated occurrences with no identifiedBy, which OBIS asks for; give identified_by in the "
            "metadata file": anonymous_count,
            "Cameras and days with effort and no image, which get no absences": imageless_count,
            "Samples and cameras whose images are incomplete or outside the model's domain, which get no "
            "absences": incomplete_count,
        }
    )
    return notes


def _list_missing_data(scope: ExportScope) -> list[str]:
    missing = format_missing_field(
        "latitude and longitude",
        scope.list_distinct_values(
            "SELECT deployment FROM surveys WHERE latitude IS NULL OR longitude IS NULL"
        ),
        "`taxastream deployments set NAME latitude=... longitude=...`, or `samples set` for one sample",
    )
    missing += format_missing_field(
        "the time",
        scope.list_distinct_values(
            "SELECT haul || ' in ' || deployment FROM surveys WHERE starts_at IS NULL"
        ),
        "`taxastream samples set SAMPLE started_at=...`",
    )
    missing += format_missing_field(
        "the collection time",
        scope.list_distinct_values(
            "SELECT haul || ' in ' || deployment FROM haul_samples WHERE is_analysis_time"
        ),
        "its files give only the laboratory's run date, so declare when the sample was taken with "
        "`taxastream samples set SAMPLE started_at=...`",
    )
    missing += scope.list_missing_utc_offsets()
    # An incomplete survey may have no occurrence although every label has a name. Its event is still valid.
    if not scope.session.has_rows("SELECT 1 FROM occurrences UNION ALL SELECT 1 FROM incomplete_surveys"):
        missing.append(
            f"an occurrence: it takes an image with a time, and for its label, {MISSING_NAME_REMEDY}"
        )
    return missing


def _write_archive(
    session: AnalysisSession, destination: ExportDestination, dataset: DatasetMetadata
) -> None:
    column_types = {table: read_column_types(session, table.relation_name) for table in ARCHIVE_TABLES}
    with destination.open_package() as package:
        package.write_file("meta.xml", build_meta_xml(column_types))
        package.write_file(EML_FILE_NAME, build_eml_xml(session, dataset))
        for table in ARCHIVE_TABLES:
            with package.open_file(table.file_name) as file:
                select_list = _build_single_line_select_list(column_types[table])
                write_relation_as_csv(session, table.relation_name, file, select_list=select_list)


def _build_single_line_select_list(column_types: Mapping[str, str]) -> str:
    """Return SQL that replaces line breaks in text columns. Readers split lines before they parse quotes."""
    return ", ".join(
        rf"""regexp_replace("{name}", '[\r\n]+', ' ', 'g') AS "{name}" """
        if type_name == "VARCHAR"
        else f'"{name}"'
        for name, type_name in column_types.items()
    )
