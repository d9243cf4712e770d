"""A zip that EcoTaxa imports: a table with a row per image, and the images."""

import codecs
from pathlib import Path

import pyarrow as pa

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import UNCLASSIFIED_LABEL, AnalysisSession
from taxastream.analytics.sql_session import SqlCatalog
from taxastream.core.workspace import Workspace
from taxastream.exports.deployments import DeploymentPolicy
from taxastream.exports.destination import ExportDestination
from taxastream.exports.plan import ExportPlan, format_count_notes, format_name_notes
from taxastream.exports.privacy import Privacy
from taxastream.exports.scope import (
    DEFAULT_PRIVACY,
    DEFAULT_SELECTION,
    EXPORTS_CATALOG,
    SQL_DIRECTORY,
    ExportScope,
    open_export_scope,
)
from taxastream.exports.streaming import (
    copy_images,
    read_available_images,
    read_column_types,
    write_relation_as_csv,
)


def _read_stored_object_ids(session: AnalysisSession) -> pa.Table:
    """Provide the relation `stored_object_ids`."""
    return read_available_images(session, "SELECT image_id FROM objects WHERE status IS NULL").select([0])


ECOTAXA_CATALOG = SqlCatalog(
    SQL_DIRECTORY / "ecotaxa",
    parent=EXPORTS_CATALOG,
    row_providers={"stored_object_ids": _read_stored_object_ids},
)


def export_ecotaxa(
    workspace: Workspace | Path | str,
    out: Path | str,
    selection: Selection = DEFAULT_SELECTION,
    *,
    privacy: Privacy = DEFAULT_PRIVACY,
    dry_run: bool = False,
) -> ExportPlan:
    """Write a zip if `out` ends with .zip, and else a directory."""
    destination = ExportDestination(out)
    policy = DeploymentPolicy.PREFER_PLANKTON
    with open_export_scope(workspace, destination, selection, privacy, ECOTAXA_CATALOG, policy) as scope:
        plan = _create_plan(scope)
        plan.log_and_validate()
        if not dry_run:
            _write_package(scope.session, destination)
    return plan


def _create_plan(scope: ExportScope) -> ExportPlan:
    image_count = scope.count_rows("FROM exported_objects")
    labels = scope.list_distinct_values("SELECT label FROM exported_objects")
    return scope.create_plan(
        contents={
            "samples": scope.count_rows("SELECT DISTINCT sample_number FROM exported_objects"),
            "images": image_count,
            "validated": scope.count_rows("FROM exported_objects WHERE is_validated"),
        },
        published={label: "no category" if label == UNCLASSIFIED_LABEL else label for label in labels},
        notes=_list_notes(scope),
        missing=[]
        if image_count
        else ["a stored image that may be published: select other deployments or dates"],
    )


def _list_notes(scope: ExportScope) -> list[str]:
    expired_count = scope.count_rows(
        "FROM objects ANTI JOIN stored_object_ids USING (image_id) WHERE status IS NULL"
    )
    undated_hauls = scope.list_distinct_values("SELECT haul FROM exported_objects WHERE is_analysis_time")
    zoneless_deployments = scope.list_distinct_values(
        "SELECT deployment FROM exported_objects WHERE collected_at NOT NULL AND NOT is_time_utc"
    )
    multiple_label_count = scope.count_rows(
        "SELECT DISTINCT image_id FROM published_sightings WHERE NOT is_first_of_image"
    )
    empty_haul_count = scope.count_rows("FROM hauls_without_objects")

    notes = scope.describe_nonpublic_frames("FROM objects WHERE status NOT NULL", "omitted")
    notes += format_count_notes(
        {"Images omitted, because they have expired; their samples get no volume": expired_count}
    )
    notes += format_name_notes(
        {
            "Samples with no date, because their files give only the laboratory's run date; give it with "
            "`taxastream samples set SAMPLE started_at=...`": undated_hauls,
            "Deployments with no time of day, which EcoTaxa takes in UTC; give utc_offset with "
            "`taxastream deployments set`": zoneless_deployments,
        }
    )
    notes += format_count_notes(
        {
            "Images with several labels or boxes, of which EcoTaxa can store one": multiple_label_count,
            "Samples with no image, which EcoTaxa cannot store, nor their volume": empty_haul_count,
        }
    )
    return notes


def _write_package(session: AnalysisSession, destination: ExportDestination) -> None:
    with destination.open_package() as package:
        copy_images(session, "SELECT image_id, public_id FROM exported_objects", package, "images")
        column_types = read_column_types(session, "ecotaxa_rows")
        type_markers = ["[t]" if type_name == "VARCHAR" else "[f]" for type_name in column_types.values()]
        with package.open_file("ecotaxa_taxastream.tsv") as file:
            # Without the byte order mark, the server reads Latin-1.
            file.write(codecs.BOM_UTF8)
            for header_cells in (list(column_types), type_markers):
                file.write("\t".join(header_cells).encode() + b"\n")
            write_relation_as_csv(session, "ecotaxa_rows", file, delimiter="\t", has_header=False)
