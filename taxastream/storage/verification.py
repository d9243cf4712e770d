"""Checks each table's log against its files, and `predictions` against `images`.

It writes nothing, and is safe with concurrent writers: each table is checked on one snapshot, whose files
are kept for 24 hours, and `predictions` is opened before `images`, which commits first.
"""

from collections.abc import Callable, Collection

from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.storage.accounting import UnreferencedFiles, classify_unreferenced_files
from taxastream.storage.delta_tables import is_created_in_format_1, open_verified_table
from taxastream.storage.expiry import find_missing_images
from taxastream.storage.findings import Finding, FindingStatus, create_table_finding
from taxastream.storage.schemas import SCHEMAS
from taxastream.storage.table_directory import (
    LOST_FILES_RECORD,
    LOST_IMAGES_RECORD,
    DamagedTableError,
    TableDirectory,
    format_file_problems,
)

ModelVerifier = Callable[[Workspace], list[Finding]]
"""`taxastream.models.verification.verify_models`, which is in a higher layer."""

_MAX_NAMED_ID_COUNT = 3


def verify_workspace(
    workspace: Workspace, verify_models: ModelVerifier, *, should_decode: bool = True
) -> list[Finding]:
    """Return at least one finding per table and model version.

    Args:
        should_decode: Decode every page of every data file, instead of parsing only the footers.
    """
    findings = _verify_all_tables(workspace, should_decode=should_decode) + verify_models(workspace)
    if not findings:
        raise UserError(f"There are no tables or models in {workspace.root}. Check --workspace.")
    return findings


def verify_table(workspace: Workspace, table_name: str, *, should_decode: bool) -> list[Finding]:
    """Return at least one finding, unless the table was never created."""
    directory = TableDirectory(workspace.tables, table_name)
    try:
        table = open_verified_table(workspace.tables, table_name, should_decode=should_decode)
        if table is None:
            return []
        unreferenced_files = classify_unreferenced_files(workspace, directory, table)
        check_no_rows_are_detached(directory, table, unreferenced_files)
    except DamagedTableError as error:
        if error.location == directory.location:
            return [create_table_finding(table_name, FindingStatus.DAMAGED, error.problem)]
        detail = f"its unreferenced files cannot be checked until {error.location} is repaired."
        return [create_table_finding(table_name, FindingStatus.NOTICE, detail)]
    notices = []
    lost_files = directory.read_record(LOST_FILES_RECORD)
    if lost_files:
        notices.append(f"a repair found that {format_file_problems(lost_files)}")
    unaccounted_count = len(unreferenced_files.unaccounted_files)
    if unaccounted_count and may_have_unrecorded_commits(directory, table):
        notices.append(
            f"{unaccounted_count:,} data files hold rows that the log does not name, left by a crash or by "
            "a lost log entry. They are kept, and `taxastream verify --repair` adds their rows."
        )
    if not notices:
        return [create_table_finding(table_name, FindingStatus.OK, f"version {table.version():,}")]
    return [create_table_finding(table_name, FindingStatus.NOTICE, notice) for notice in notices]


def verify_predictions_have_images(
    workspace: Workspace, damaged_table_names: Collection[str]
) -> Finding | None:
    """Return a finding if a prediction's image is missing and has not expired."""
    missing_ids = find_missing_images(workspace, damaged_table_names)
    if not missing_ids:
        return None
    known_lost_ids = TableDirectory(workspace.tables, "images").read_record(LOST_IMAGES_RECORD)
    unexplained_ids = [image_id for image_id in missing_ids if image_id not in known_lost_ids]
    if unexplained_ids:
        return create_table_finding("images", FindingStatus.DAMAGED, format_missing_images(unexplained_ids))
    detail = f"a repair found that {format_missing_images(missing_ids)}"
    return create_table_finding("images", FindingStatus.NOTICE, detail)


def may_have_unrecorded_commits(directory: TableDirectory, table: DeltaTable) -> bool:
    """Return whether the version file cannot show a lost log entry. Release 0.1.0 did not write one."""
    return is_created_in_format_1(table) or directory.read_committed_version() is None


def check_no_rows_are_detached(
    directory: TableDirectory, table: DeltaTable, unreferenced_files: UnreferencedFiles
) -> None:
    """Raise `DamagedTableError` for unreferenced files that a crash cannot have left."""
    may_be_recreated = is_created_in_format_1(table)
    created_us = (table.metadata().created_time or 0) * 1000
    lost_files = directory.read_record(LOST_FILES_RECORD)
    problems = {}
    for path, oldest_row_us in unreferenced_files.unaccounted_files.items():
        if oldest_row_us is None:
            continue
        if path in lost_files:
            problems[path] = "has been restored, but is not in the log"
        elif may_be_recreated and 0 < oldest_row_us < created_us:
            problems[path] = "holds rows from before the table was recreated, which are not in the log"
    directory.raise_for_file_problems(problems)


def format_missing_images(image_ids: list[str]) -> str:
    examples = ", ".join(image_ids[:_MAX_NAMED_ID_COUNT])
    return f"{len(image_ids):,} rows of `predictions` have no row in `images`, such as {examples}."


def _verify_all_tables(workspace: Workspace, *, should_decode: bool) -> list[Finding]:
    findings_by_table = {name: verify_table(workspace, name, should_decode=should_decode) for name in SCHEMAS}
    damaged_table_names = {
        table_name
        for table_name, findings in findings_by_table.items()
        if any(finding.is_failure for finding in findings)
    }
    if findings_by_table["predictions"] and not damaged_table_names & {"predictions", "images"}:
        image_finding = verify_predictions_have_images(workspace, damaged_table_names)
        if image_finding:
            notices = [
                finding for finding in findings_by_table["images"] if finding.status != FindingStatus.OK
            ]
            findings_by_table["images"] = [*notices, image_finding]
    return [finding for findings in findings_by_table.values() for finding in findings]
