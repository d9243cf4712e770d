"""Copies a workspace, with any number of concurrent writers, to a directory that opens as a workspace."""

import json
import re
import shutil
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from taxastream.core.atomic_io import write_atomically
from taxastream.core.text_files import read_text
from taxastream.core.workspace import SETTINGS_FILE, TRAINING_RECORDS_DIRECTORY, Workspace
from taxastream.errors import UserError, check_format_version
from taxastream.storage.backup_directory import BackupDirectory
from taxastream.storage.delta_tables import get_table_id, open_table
from taxastream.storage.file_store import FileStore
from taxastream.storage.schemas import SCHEMAS
from taxastream.storage.table_directory import (
    PENDING_RECORD_PREFIX,
    DamagedTableError,
    TableDirectory,
    get_active_files,
)

ModelCopier = Callable[[Workspace, BackupDirectory], list[str]]
"""`taxastream.models.backup.copy_models`, which is in a higher layer."""

_STATE_FILE_NAME = ".backup.json"
_LOCK_FILE_NAME = ".backup.lock"
_STATE_FORMAT = 1
_SKIPPED_ROOT_NAMES = {
    # Copied from the storage, which may be S3.
    *("tables", "models", TRAINING_RECORDS_DIRECTORY),
    # Regenerated, and the token is a secret.
    *("cache", "runs", "console.token", _STATE_FILE_NAME, _LOCK_FILE_NAME),
}
_TEMPORARY_FILE_NAME = re.compile(r"\.[0-9a-f]{32}")
_STORAGE_SETTING = re.compile(r"""^[ \t]*(["']?)storage\1[ \t]*=""", re.MULTILINE)
_NEW_DESTINATION_ADVICE = "Nothing in its tables was changed. Back up into a new directory."


class _TableState(NamedTuple):
    """What the state file holds for each table, as a list in this order."""

    table_id: str
    generation_id: str | None
    version: int


@dataclass(frozen=True)
class _TableSnapshot:
    directory: TableDirectory
    state: _TableState
    log_files: dict[str, bytes]
    """The content of each log file since the last checkpoint, by name."""
    data_file_sizes: dict[str, int]


def back_up_workspace(
    workspace: Workspace, output_directory: Path, copy_models: ModelCopier
) -> BackupDirectory:
    """Create a backup in `output_directory`, or update an earlier backup of the same workspace there."""
    output_directory = output_directory.expanduser().resolve()
    _check_output_directory(workspace, output_directory)
    if not any(FileStore(location).list_directories("") for location in (workspace.tables, workspace.models)):
        raise UserError(f"There are no tables or models in {workspace.root}. Check --workspace.")
    if not output_directory.exists():
        output_directory.mkdir(parents=True)
        # The backup holds what the workspace holds, so it must not be open to more accounts.
        common_mode = workspace.root.stat().st_mode & output_directory.stat().st_mode
        output_directory.chmod(common_mode | 0o700)
    backup = BackupDirectory(output_directory)
    try:
        with FileLock(output_directory / _LOCK_FILE_NAME, blocking=False):
            _copy_workspace(workspace, backup, copy_models)
    except Timeout as error:
        raise UserError(f"Another backup is writing to {output_directory}. Wait for it to end.") from error
    return backup


def _copy_workspace(workspace: Workspace, backup: BackupDirectory, copy_models: ModelCopier) -> None:
    previous_states = _read_state_file(backup)
    _write_state_file(backup, previous_states)
    # An early check, so that another workspace's settings never overwrite those of the backup.
    _check_backup_is_ancestor(backup, previous_states, _read_table_snapshots(workspace))

    # 1. Settings and alert state. State that is older than the tables only makes the next check read more.
    _copy_local_files(workspace, backup)

    # 2. Read the logs into memory in the reverse of the commit order, `predictions` first and `past_`
    #    tables last. So the backup is in a state that a crash could have left.
    snapshots = _read_table_snapshots(workspace)
    _check_backup_is_ancestor(backup, previous_states, snapshots)

    # 3. Models, which are registered before any row names them.
    model_problems = copy_models(workspace, backup)

    # 4. The data files that those logs reference, and that the backup lacks.
    for snapshot in snapshots:
        _copy_data_files(snapshot, backup)
        _copy_records(snapshot.directory, backup)

    # 5. The logs, in the commit order. Until now, an earlier backup in the directory is intact.
    _write_state_file(backup, {snapshot.directory.table_name: snapshot.state for snapshot in snapshots})
    for snapshot in reversed(snapshots):
        _replace_log(snapshot, backup)

    # 6. Delete the files that only the earlier backup needed.
    for snapshot in snapshots:
        _delete_unreferenced_files(snapshot, backup)

    if model_problems:
        raise UserError(
            f"All but these damaged models were backed up: {'; '.join(model_problems)}. "
            "Restore them from a backup, or delete their directories."
        )


def _check_output_directory(workspace: Workspace, output_directory: Path) -> None:
    """Raise `UserError` unless it is outside the workspace, and is new, empty or an earlier backup."""
    if output_directory.is_relative_to(workspace.root) or workspace.root.is_relative_to(output_directory):
        raise UserError(
            f"{output_directory} and the workspace {workspace.root} overlap. Give a directory outside it."
        )
    if output_directory.is_file():
        raise UserError(f"{output_directory} is a file. Give a new or empty directory.")
    # The root of a new file system holds lost+found.
    entry_names = set(FileStore(output_directory).list_names("")) - {_LOCK_FILE_NAME, "lost+found"}
    if entry_names and _STATE_FILE_NAME not in entry_names:
        raise UserError(
            f"{output_directory} is not empty, and is not an earlier backup. Give a new or empty directory."
        )


def _read_state_file(backup: BackupDirectory) -> dict[str, _TableState]:
    """Return the state of each table at the previous backup, by table name."""
    path = backup.root / _STATE_FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content["format"], _STATE_FORMAT)
        return {table_name: _TableState(*values) for table_name, values in content["tables"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. {_NEW_DESTINATION_ADVICE}") from error


def _write_state_file(backup: BackupDirectory, table_states: Mapping[str, _TableState]) -> None:
    content = json.dumps({"format": _STATE_FORMAT, "tables": table_states})
    write_atomically(backup.root / _STATE_FILE_NAME, content)


def _read_table_snapshots(workspace: Workspace) -> list[_TableSnapshot]:
    snapshots = []
    for table_name in SCHEMAS:
        table = open_table(workspace.tables, table_name)
        if table is None:
            continue
        directory = TableDirectory(workspace.tables, table_name)
        log_files = _read_required_log_files(directory, table.version())
        state = _TableState(get_table_id(table), directory.read_generation_id(), table.version())
        snapshots.append(_TableSnapshot(directory, state, log_files, get_active_files(table)))
    return snapshots


def _read_required_log_files(directory: TableDirectory, version: int) -> dict[str, bytes]:
    """Return, by name, the last checkpoint up to `version` and the entries from there to `version`."""
    listing = directory.list_log()
    first_version = max(
        (checkpoint for checkpoint in listing.checkpoints if checkpoint <= version), default=0
    )
    log_files = {}
    for file_name in listing.get_file_names(first_version, version):
        log_files[file_name] = directory.read_log_file(file_name)
        if not log_files[file_name]:
            raise DamagedTableError(directory.location, f"the log file {file_name} is missing or empty.")
    return log_files


def _check_backup_is_ancestor(
    backup: BackupDirectory, previous_states: Mapping[str, _TableState], snapshots: Sequence[_TableSnapshot]
) -> None:
    """Raise `UserError` if the existing backup may hold rows that the workspace does not."""
    current_states = {snapshot.directory.table_name: snapshot.state for snapshot in snapshots}
    for table_name in SCHEMAS:
        backup_log_version = _get_backup_table_directory(backup, table_name).list_log().last_version
        divergence = _describe_divergence(
            previous_states.get(table_name), current_states.get(table_name), backup_log_version
        )
        if divergence:
            raise UserError(
                f"The table {table_name} in the backup {backup.root} {divergence}. {_NEW_DESTINATION_ADVICE}"
            )


def _describe_divergence(
    backup_state: _TableState | None, workspace_state: _TableState | None, backup_log_version: int | None
) -> str | None:
    """Say why the backup's table is not an earlier version of the workspace's, or return None if it is."""
    backed_up_version = backup_state.version if backup_state else -1
    if backup_log_version is not None and backup_log_version > backed_up_version:
        return "has been written to since it was made"
    if backup_state is None:
        return None
    if workspace_state is None or workspace_state.table_id != backup_state.table_id:
        return "is not a table of this workspace"
    if workspace_state.generation_id != backup_state.generation_id:
        return "may hold rows that a repair of the workspace could not recover"
    if workspace_state.version < backup_state.version:
        return "is newer than that of the workspace"
    return None


def _copy_local_files(workspace: Workspace, backup: BackupDirectory) -> None:
    """Copy the changed files below the workspace's root that are neither in the storage nor temporary."""
    store = FileStore(workspace.root)
    for path in _list_local_files(workspace.root):
        relative_path = path.relative_to(workspace.root)
        destination = backup.root / relative_path
        try:
            if path == workspace.root / SETTINGS_FILE and workspace.settings.storage:
                backup.write_if_changed(destination, _read_settings_without_storage(path).encode())
                shutil.copymode(path, destination)
            elif not _has_same_size_and_mtime(path, destination):
                backup.copy_file(store, relative_path.as_posix(), destination)
        except FileNotFoundError:
            # It was deleted after the listing.
            continue


def _list_local_files(workspace_root: Path) -> Iterator[Path]:
    def raise_unless_not_found(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    for directory, subdirectory_names, file_names in workspace_root.walk(on_error=raise_unless_not_found):
        skipped_names = _SKIPPED_ROOT_NAMES if directory == workspace_root else set()
        subdirectory_names[:] = [name for name in subdirectory_names if name not in skipped_names]
        for name in file_names:
            is_skipped = name in skipped_names or _TEMPORARY_FILE_NAME.fullmatch(name)
            if not is_skipped and (directory / name).is_file():
                yield directory / name


def _has_same_size_and_mtime(source: Path, destination: Path) -> bool:
    if not destination.exists():
        return False
    source_status = source.stat()
    copy_status = destination.stat()
    return (
        source_status.st_size == copy_status.st_size and source_status.st_mtime_ns == copy_status.st_mtime_ns
    )


def _read_settings_without_storage(settings_path: Path) -> str:
    """Return the settings with `storage` commented out, so that the backup opens its own tables."""
    text = _STORAGE_SETTING.sub(r"# storage =", read_text(settings_path), count=1)
    try:
        is_removed = "storage" not in tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        is_removed = False
    if not is_removed:
        raise UserError(
            f'Cannot leave `storage` out of a copy of {settings_path}. Write it as storage = "s3://...".'
        )
    return text


def _copy_data_files(snapshot: _TableSnapshot, backup: BackupDirectory) -> None:
    """Copy and decode the data files that the backup lacks. Raise `DamagedTableError` if one is damaged."""
    source = snapshot.directory
    destination = _get_backup_table_directory(backup, source.table_name)
    new_paths = destination.find_incomplete_files(snapshot.data_file_sizes).keys()
    new_file_sizes = {path: snapshot.data_file_sizes[path] for path in new_paths}
    source.raise_for_file_problems(source.find_incomplete_files(new_file_sizes))
    for path in new_paths:
        relative_path = f"{source.table_name}/{path}"
        backup.copy_file(source.store, relative_path, backup.root / "tables" / relative_path)
    # Otherwise a corrupt compacted file would replace the intact files that the backup has of its rows.
    problems = destination.find_unreadable_files(new_paths, should_decode=True)
    for path in problems:
        destination.delete_data_file(path)
    source.raise_for_file_problems(problems)


def _copy_records(source: TableDirectory, backup: BackupDirectory) -> None:
    """Copy a table's JSON records, and delete the backup's records of revisions that have since committed."""
    destination = _get_backup_table_directory(backup, source.table_name)
    record_names = source.list_record_names()
    for record_name in set(destination.list_record_names()).difference(record_names):
        if record_name.startswith(PENDING_RECORD_PREFIX):
            destination.delete_record(record_name)
    for record_name in record_names:
        path = source.get_record_path(record_name)
        backup.write_if_changed(backup.root / "tables" / path, source.store.read_bytes(path) or b"{}")


def _replace_log(snapshot: _TableSnapshot, backup: BackupDirectory) -> None:
    destination = _get_backup_table_directory(backup, snapshot.directory.table_name)
    log_directory = backup.root / "tables" / destination.log_path
    # A checkpoint is written before the entries that follow it, so that the log never has a gap.
    for file_name in sorted(snapshot.log_files):
        backup.write_if_changed(log_directory / file_name, snapshot.log_files[file_name])
    for file_name in destination.store.list_files(destination.log_path).keys() - snapshot.log_files.keys():
        destination.delete_log_file(file_name)
    destination.write_committed_version(snapshot.state.version)
    destination.write_table_id(snapshot.state.table_id)


def _delete_unreferenced_files(snapshot: _TableSnapshot, backup: BackupDirectory) -> None:
    table_name = snapshot.directory.table_name
    backed_up_paths = _get_backup_table_directory(backup, table_name).list_data_files().keys()
    for path in backed_up_paths - snapshot.data_file_sizes.keys():
        backup.delete_file(backup.root / "tables" / table_name / path)


def _get_backup_table_directory(backup: BackupDirectory, table_name: str) -> TableDirectory:
    return TableDirectory(backup.root / "tables", table_name)
