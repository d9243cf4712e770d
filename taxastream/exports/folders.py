"""A directory of images per label, as `train` reads it, with an index that says who gave each label."""

import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from taxastream.analytics.selection import Selection
from taxastream.analytics.session import AnalysisSession
from taxastream.analytics.sql_session import Rows, SqlCatalog
from taxastream.core.workspace import Workspace
from taxastream.exports.deployments import DeploymentPolicy
from taxastream.exports.destination import ExportDestination
from taxastream.exports.plan import ExportPlan, format_count_notes
from taxastream.exports.privacy import Privacy
from taxastream.exports.scope import (
    DEFAULT_PRIVACY,
    DEFAULT_SELECTION,
    EXPORTS_CATALOG,
    SQL_DIRECTORY,
    ExportScope,
    open_export_scope,
)
from taxastream.exports.streaming import copy_images, read_available_images, write_relation_as_csv
from taxastream.parsing.cells import clean_name
from taxastream.sources.files import is_system_name
from taxastream_taxonomy.lineages import normalize_name

INDEX_FILE_NAME = "images.csv"
# File systems allow 255 bytes, and a suffix may follow.
_MAX_NAME_BYTES = 200
# What a file system forbids, a start that hides a directory or makes a formula, and an end that is dropped.
_UNSAFE_CHARACTER = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f]|^[.=+@-]|[. ]$')
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_EXPORTABLE_IMAGES = "image_labels WHERE omission IS NULL AND status IS NULL"
_OMISSION_REASONS = {
    "unclassified": "they have no label yet",
    "out_of_domain": "they are outside their model's domain, and have no human label",
    "multiple_labels": "they show several taxa",
}


def assign_directory_names(labels: Iterable[str]) -> dict[str, str]:
    """Return a name per label that is valid on any file system, and that `train` tells from the others.

    A label that is a valid name keeps it, unless an earlier one differs from it only in case or separators.
    """
    safe_names = {label: _make_safe_name(label) for label in sorted(labels)}
    used_keys = {normalize_name(INDEX_FILE_NAME)}
    directory_names = {}
    for label in sorted(safe_names, key=lambda label: safe_names[label] != label):
        name = safe_names[label]
        suffix_numbers = count(2)
        while normalize_name(name) in used_keys:
            name = f"{safe_names[label]} ({next(suffix_numbers)})"
        used_keys.add(normalize_name(name))
        directory_names[label] = name
    return directory_names


def _make_safe_name(label: str) -> str:
    truncated_label = clean_name(label).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = _UNSAFE_CHARACTER.sub("_", truncated_label)
    if not name or is_system_name(name) or _WINDOWS_DEVICE_NAME.match(name):
        return f"_{name}"
    return name


def _build_label_directory_rows(session: AnalysisSession) -> Rows:
    return assign_directory_names(session.fetch_column("SELECT DISTINCT label FROM filed_images")).items()


FOLDERS_CATALOG = SqlCatalog(
    SQL_DIRECTORY / "folders",
    parent=EXPORTS_CATALOG,
    row_providers={
        "available_images": lambda session: read_available_images(
            session, f"SELECT image_id FROM {_EXPORTABLE_IMAGES}"
        ),
        "label_directories": _build_label_directory_rows,
    },
)


def export_folders(
    workspace: Workspace | Path | str,
    out: Path | str,
    selection: Selection = DEFAULT_SELECTION,
    *,
    validated_only: bool = False,
    privacy: Privacy = DEFAULT_PRIVACY,
    dry_run: bool = False,
) -> ExportPlan:
    """Write a zip if `out` ends with .zip, and else a directory.

    Args:
        validated_only: Write only the images that a person has labelled directly.
    """
    destination = ExportDestination(out)
    policy = DeploymentPolicy.ALL
    with open_export_scope(workspace, destination, selection, privacy, FOLDERS_CATALOG, policy) as scope:
        scope.session.bind(is_validated_only=validated_only)
        plan = _create_plan(scope, validated_only=validated_only)
        plan.log_and_validate()
        if not dry_run:
            _write_package(scope.session, destination)
    return plan


def _create_plan(scope: ExportScope, *, validated_only: bool) -> ExportPlan:
    directory_names = dict(scope.session.fetch_rows("FROM label_directories"))
    image_count = scope.count_rows("FROM filed_images")
    validated_count = scope.count_rows("FROM filed_images WHERE is_validated")
    missing = []
    if not image_count:
        requirement = "that a person has labelled" if validated_only else "with a label"
        missing.append(
            f"a stored image {requirement} that may be published: label some in `taxastream console`, or "
            "select other deployments or dates"
        )

    notes = _list_omission_notes(scope)
    notes += format_count_notes(
        {
            f"Images that no person has validated, which {INDEX_FILE_NAME} marks and --validated-only "
            "omits": image_count - validated_count,
            "Frames that are written as their reduced copies": scope.count_rows(
                "FROM filed_images WHERE is_reduced"
            ),
        }
    )
    if any(label != name for label, name in directory_names.items()):
        notes.append(
            f"Some directories cannot have their label's name. To keep those, train on {INDEX_FILE_NAME}."
        )
    return scope.create_plan(
        contents={"labels": len(directory_names), "images": image_count, "validated": validated_count},
        published=directory_names,
        notes=notes,
        missing=missing,
    )


def _list_omission_notes(scope: ExportScope) -> list[str]:
    omission_counts = scope.session.fetch_rows(
        "SELECT omission, count(*) FROM image_labels WHERE omission NOT NULL GROUP BY 1 ORDER BY 1"
    )
    counts_by_reason = {_OMISSION_REASONS[omission]: image_count for omission, image_count in omission_counts}
    exportable_count = scope.count_rows(f"FROM {_EXPORTABLE_IMAGES}")
    counts_by_reason["they have expired"] = exportable_count - scope.count_rows("FROM available_images")
    notes = scope.describe_nonpublic_frames(
        "FROM image_labels WHERE omission IS NULL AND status NOT NULL", "omitted"
    )
    return notes + format_count_notes(
        {f"Images omitted, because {reason}": image_count for reason, image_count in counts_by_reason.items()}
    )


def _write_package(session: AnalysisSession, destination: ExportDestination) -> None:
    file_stem_query = """SELECT image_id, directory_name || '/' || public_id
                         FROM filed_images JOIN label_directories USING (label)"""
    with destination.open_package() as package:
        copy_images(session, file_stem_query, package)
        with package.open_file(INDEX_FILE_NAME) as file:
            write_relation_as_csv(session, "index_rows", file)
