"""The step of a workspace backup that copies models and their training records."""

from taxastream.core.workspace import TRAINING_RECORDS_DIRECTORY, Workspace
from taxastream.models.layout import MANIFEST_FILE_NAME, POINTER_FILE_NAME
from taxastream.models.verification import find_model_problems
from taxastream.storage.backup_directory import BackupDirectory
from taxastream.storage.file_store import FileStore


def copy_models(workspace: Workspace, backup: BackupDirectory) -> list[str]:
    """Copy each intact version. Describe the damaged ones, of which an earlier copy is kept."""
    store = FileStore(workspace.models)
    backup_models = backup.root / "models"
    damage_descriptions = []
    for model_name in store.list_directories(""):
        # Read first, so that the version that it names is in the listing.
        pointer = store.read_bytes(f"{model_name}/{POINTER_FILE_NAME}")
        for version in store.list_directories(model_name):
            version_path = f"{model_name}/{version}"
            if MANIFEST_FILE_NAME not in store.list_names(version_path):
                continue
            is_backed_up = (backup_models / version_path / MANIFEST_FILE_NAME).exists()
            problems = find_model_problems(store, version_path, should_compare_checksums=not is_backed_up)
            if problems:
                damage_descriptions.append(f"{version_path} ({', '.join(problems)})")
            else:
                _copy_model_version(store, version_path, backup)
        if pointer:
            backup.write_if_changed(backup_models / model_name / POINTER_FILE_NAME, pointer)
    records_store = FileStore(workspace.training_records)
    for version in records_store.list_directories(""):
        backup.copy_immutable_files(
            records_store, version, backup.root / TRAINING_RECORDS_DIRECTORY / version
        )
    return damage_descriptions


def _copy_model_version(store: FileStore, version_path: str, backup: BackupDirectory) -> None:
    final_directory = backup.root / "models" / version_path
    is_new = not final_directory.exists()
    # A new version is staged outside `models`, so that an interruption leaves no part of it there.
    copy_directory = backup.root / "runs" / final_directory.name if is_new else final_directory
    backup.copy_immutable_files(store, version_path, copy_directory)
    if is_new:
        final_directory.parent.mkdir(parents=True, exist_ok=True)
        copy_directory.rename(final_directory)
