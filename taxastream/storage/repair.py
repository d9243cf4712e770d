"""Makes damaged tables usable again, and recovers their rows from the data files that remain.

No data file is deleted or changed. Offsets never move forward, and a replayed message is dropped by its key.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.storage.accounting import classify_unreferenced_files, read_superseded_files
from taxastream.storage.delta_tables import check_path_is_supported, get_table_id, open_table, table_exists
from taxastream.storage.expiry import find_missing_images
from taxastream.storage.findings import Finding, FindingStatus, create_table_finding
from taxastream.storage.log_repair import read_commit_time_us, restart_log, truncate_log
from taxastream.storage.row_recovery import RowSelection, commit_row_selection, select_current_rows
from taxastream.storage.schemas import PAST_TABLE_NAMES, SCHEMAS
from taxastream.storage.table_directory import (
    LOST_FILES_RECORD,
    LOST_IMAGES_RECORD,
    REPAIR_IN_PROGRESS_VERSION,
    SUPERSEDED_FILES_RECORD,
    TableDirectory,
    format_file_problems,
    get_active_files,
)
from taxastream.storage.verification import (
    ModelVerifier,
    format_missing_images,
    may_have_unrecorded_commits,
    verify_table,
    verify_workspace,
)

_UNUSED_FILE_RETENTION_S = 24 * 3600
_RESEND_ADVICE = "Restore a backup, or send the inputs again."
_ADVICE_BY_TABLE = dict.fromkeys(("embedders", "embeddings"), "Run `taxastream embed` to compute them again.")
# `past_` tables say which rows were removed, and `labels` and `audits` which images did not expire.
_REPAIR_ORDER = sorted(SCHEMAS, key=lambda name: (name not in PAST_TABLE_NAMES.values(), name == "images"))


@dataclass(frozen=True)
class _FileInventory:
    """The state of a table's data files. An active file is one that the truncated log references."""

    has_data_files: bool
    intact_active_paths: set[str]
    intact_inactive_paths: set[str]
    """The files from which rows may be recovered."""
    active_file_problems: dict[str, str]
    inactive_file_problems: dict[str, str]
    """Superseded files are left out, since their rows were rewritten."""
    superseded_files: dict[str, float]


def repair_workspace(workspace: Workspace, verify_models: ModelVerifier) -> list[Finding]:
    """Repair each damaged table. Return what was repaired or lost, then the findings of a new check."""
    check_path_is_supported(workspace.tables)
    repair_findings = []
    for table_name in _REPAIR_ORDER:
        findings = verify_table(workspace, table_name, should_decode=True)
        if any(finding.is_failure for finding in findings):
            repair_findings.append(_repair_table(workspace, table_name))
        elif _may_have_lost_last_log_entry(workspace, table_name):
            repair_findings.append(_repair_table(workspace, table_name, may_lack_commits=True))
    if table_exists(workspace.tables, "predictions"):
        image_finding = _recover_missing_images(workspace)
        if image_finding:
            repair_findings.append(image_finding)
    repaired_subjects = {finding.subject for finding in repair_findings}
    remaining_findings = [
        finding
        for finding in verify_workspace(workspace, verify_models, should_decode=False)
        if finding.is_failure or finding.subject not in repaired_subjects
    ]
    return repair_findings + remaining_findings


def _may_have_lost_last_log_entry(workspace: Workspace, table_name: str) -> bool:
    directory = TableDirectory(workspace.tables, table_name)
    table = open_table(workspace.tables, table_name)
    if table is None or not may_have_unrecorded_commits(directory, table):
        return False
    return bool(classify_unreferenced_files(workspace, directory, table).unaccounted_files)


def _recover_missing_images(workspace: Workspace) -> Finding | None:
    """Look for predictions' missing images in superseded files, and record the rest as lost."""
    directory = TableDirectory(workspace.tables, "images")
    known_lost_ids = directory.read_record(LOST_IMAGES_RECORD)
    if not set(find_missing_images(workspace)) - known_lost_ids.keys():
        return None
    repair_finding = _repair_table(workspace, "images", should_use_superseded_files=True)
    lost_ids = sorted(set(find_missing_images(workspace)) - known_lost_ids.keys())
    if not lost_ids:
        return repair_finding
    directory.write_record(LOST_IMAGES_RECORD, known_lost_ids | dict.fromkeys(lost_ids, True))
    directory.start_new_generation()
    detail = f"{format_missing_images(lost_ids)} They still count. Only a backup can restore the images."
    return create_table_finding("images", FindingStatus.LOST, detail)


def _repair_table(
    workspace: Workspace,
    table_name: str,
    *,
    may_lack_commits: bool = False,
    should_use_superseded_files: bool = False,
) -> Finding:
    """Repair one table, whose `past_` table must be intact.

    Args:
        may_lack_commits: Commits may be missing from the log even though nothing shows it.
        should_use_superseded_files: Take rows from files that a commit removed, even if no file is damaged.
    """
    directory = TableDirectory(workspace.tables, table_name)

    # 1. Mark the table as under repair, so that it stays damaged if the repair is interrupted.
    committed_version = directory.read_committed_version() or 0
    directory.write_committed_version(REPAIR_IN_PROGRESS_VERSION)

    # 2. Truncate the log at its last complete version.
    expected_version = max(committed_version, directory.list_log().last_version or 0)
    table = truncate_log(directory)
    is_log_complete = not may_lack_commits and table is not None and table.version() >= expected_version

    # 3. Select one row per key from all readable data files.
    inventory = _inspect_data_files(directory, table, should_use_superseded_files=should_use_superseded_files)
    selection = select_current_rows(
        workspace,
        directory,
        inventory.intact_active_paths,
        inventory.intact_inactive_paths,
        last_commit_us=read_commit_time_us(directory, table.version()) if table else 0,
        is_log_complete=is_log_complete,
    )

    # 4. Record the damaged files before the commit, whose tombstones would let a vacuum delete them.
    lost_files = _record_lost_files(
        directory, inventory, selection, complete_table=table if is_log_complete else None
    )
    was_table_gone = table is None and not inventory.has_data_files
    if lost_files or was_table_gone:
        directory.start_new_generation()

    # 5. If predictions may be lost, start a log with no offsets, so that the consumers read them again.
    has_new_id = False
    if table is None or (lost_files and table_name == "predictions"):
        table_id = get_table_id(table) if table else directory.read_table_id()
        has_new_id = table_id is None
        table = restart_log(directory, table_id)

    # 6. Commit the selected rows, and clear the mark.
    commit_row_selection(directory, table, selection)
    _mark_unused_files_as_superseded(directory, inventory, selection)
    directory.write_committed_version(table.version())

    if was_table_gone:
        detail = f"it was gone, and is now empty. {_ADVICE_BY_TABLE.get(table_name, _RESEND_ADVICE)}"
        return create_table_finding(table_name, FindingStatus.LOST, detail)
    return _create_recovery_finding(table_name, selection, lost_files, has_new_id=has_new_id)


def _inspect_data_files(
    directory: TableDirectory, table: DeltaTable | None, *, should_use_superseded_files: bool
) -> _FileInventory:
    """Decode the data files. Superseded ones are used only on request, or if a file or the log is lost."""
    active_files = get_active_files(table) if table else {}
    all_paths = directory.list_data_files().keys()
    superseded_files = read_superseded_files(directory, table)
    inactive_paths = all_paths - active_files.keys()

    active_problems = directory.find_incomplete_files(active_files)
    complete_active_paths = active_files.keys() - active_problems.keys()
    active_problems |= directory.find_unreadable_files(complete_active_paths, should_decode=True)

    uncommitted_paths = inactive_paths - superseded_files.keys()
    inactive_problems = directory.find_unreadable_files(uncommitted_paths, should_decode=True)
    intact_inactive_paths = uncommitted_paths - inactive_problems.keys()
    if active_problems or inactive_problems or should_use_superseded_files or table is None:
        superseded_paths = inactive_paths & superseded_files.keys()
        superseded_problems = directory.find_unreadable_files(superseded_paths, should_decode=True)
        intact_inactive_paths |= superseded_paths - superseded_problems.keys()
    return _FileInventory(
        has_data_files=bool(all_paths),
        intact_active_paths=active_files.keys() - active_problems.keys(),
        intact_inactive_paths=intact_inactive_paths,
        active_file_problems=active_problems,
        inactive_file_problems=inactive_problems,
        superseded_files=superseded_files,
    )


def _record_lost_files(
    directory: TableDirectory,
    inventory: _FileInventory,
    selection: RowSelection,
    complete_table: DeltaTable | None,
) -> dict[str, str]:
    """Update the record of damaged files, and return the problems of those whose rows may now be lost.

    Args:
        complete_table: The table, if its log lacks no commit.
    """
    previous_record = directory.read_record(LOST_FILES_RECORD)
    active_problems = inventory.active_file_problems
    if complete_table is None:
        # Any damaged file may have been added by a lost commit.
        inactive_problems = inventory.inactive_file_problems
        new_paths = inactive_problems.keys() - previous_record.keys()
        lost_files = active_problems | {path: inactive_problems[path] for path in new_paths}
    elif selection.recovered_row_count < _count_logged_rows(complete_table, active_problems):
        lost_files = active_problems
    else:
        lost_files = {}
    unrestored_paths = previous_record.keys() - inventory.intact_inactive_paths
    unrestored_files = {path: previous_record[path] for path in unrestored_paths}
    directory.write_record(LOST_FILES_RECORD, unrestored_files | active_problems | lost_files)
    return lost_files


def _count_logged_rows(table: DeltaTable, paths: Collection[str]) -> int:
    """Return how many rows the log states for `paths`, counting a file with no statistics as one."""
    actions = pa.table(table.get_add_actions()).select(["path", "num_records"]).to_pylist()
    return sum(action["num_records"] or 1 for action in actions if unquote(action["path"]) in paths)


def _mark_unused_files_as_superseded(
    directory: TableDirectory, inventory: _FileInventory, selection: RowSelection
) -> None:
    """Let a vacuum delete the readable files that the repaired table does not use, after a day."""
    intact_paths = inventory.intact_active_paths | inventory.intact_inactive_paths
    deletable_at = time.time() + _UNUSED_FILE_RETENTION_S
    deletion_times = inventory.superseded_files | dict.fromkeys(intact_paths, deletable_at)
    unused_paths = deletion_times.keys() - selection.complete_paths
    directory.write_record(SUPERSEDED_FILES_RECORD, {path: deletion_times[path] for path in unused_paths})


def _create_recovery_finding(
    table_name: str, selection: RowSelection, lost_files: Mapping[str, str], *, has_new_id: bool
) -> Finding:
    detail = f"recovered {selection.recovered_row_count:,} rows."
    if table_name == "predictions" and has_new_id:
        detail += " The table has a new id, so the ids in Darwin Core exports will change."
    if not lost_files:
        return create_table_finding(table_name, FindingStatus.REPAIRED, detail)
    advice = _ADVICE_BY_TABLE.get(table_name, _RESEND_ADVICE)
    detail += f" Rows may be lost, since {format_file_problems(lost_files)} {advice}"
    return create_table_finding(table_name, FindingStatus.LOST, detail)
