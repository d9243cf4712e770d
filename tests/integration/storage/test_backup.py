import shutil
import threading

import pytest

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.backup import copy_models
from taxastream.storage.backup import back_up_workspace
from taxastream.storage.delta_tables import open_table
from taxastream.storage.maintenance import maintain_tables
from tests.support.table_history import (
    EXPECTED_LABELS,
    build_batch,
    copy_history_workspace,
    find_active_file,
    read_predicted_labels,
    repair_and_list_failures,
    verify_and_list_failures,
)
from tests.support.tables import open_writer


@pytest.fixture
def workspace(build_cached_fixture, tmp_path):
    return copy_history_workspace(build_cached_fixture, tmp_path)


@pytest.fixture
def backup(tmp_path):
    """The workspace that a backup will create."""
    return Workspace.open(tmp_path / "backup")


def test_backups_and_verification_are_consistent_during_writes(workspace, backup):
    stop_event = threading.Event()

    def commit_batches_until_stopped():
        writer = open_writer(workspace)
        offset = 5
        # The pause bounds the number of files, and so the duration of the test.
        while not stop_event.wait(0.05):
            offset += 1
            writer.commit_batch(build_batch([f"n{offset:04}"]), {"p0": offset})
            if offset % 10 == 8:
                maintain_tables(workspace)

    writer_thread = threading.Thread(target=commit_batches_until_stopped)
    writer_thread.start()
    try:
        for _ in range(2):
            assert verify_and_list_failures(workspace) == []
            back_up_workspace(workspace, backup.root, copy_models)
            assert verify_and_list_failures(backup) == []
            last_offset = open_table(backup.tables, "predictions").transaction_version("p0")
            streamed_ids = {f"n{offset:04}" for offset in range(6, last_offset + 1)}
            assert read_predicted_labels(backup).keys() == EXPECTED_LABELS.keys() | streamed_ids
        assert writer_thread.is_alive()
    finally:
        stop_event.set()
        writer_thread.join()


def test_repeated_backup_copies_only_new_files_and_no_secret(workspace, backup):
    (workspace.root / "alerts").mkdir()
    for relative_path in ("alerts/progress.json", "console.token", "taxastream.toml"):
        (workspace.root / relative_path).write_text("")
    back_up_workspace(workspace, backup.root, copy_models)
    assert back_up_workspace(workspace, backup.root, copy_models).copied_file_count == 0
    open_writer(workspace).commit_batch(build_batch("f"), {"p0": 6})

    # A data file and a log entry each of `images` and `predictions`.
    assert back_up_workspace(workspace, backup.root, copy_models).copied_file_count == 4

    assert read_predicted_labels(backup) == EXPECTED_LABELS | {"f": "first"}
    assert {path.name for path in backup.root.glob("[a-z]*")} == {"alerts", "tables", "taxastream.toml"}


def delete_images_log(workspace, _backup):
    shutil.rmtree(workspace.tables / "images" / "_delta_log")


def lose_rows_and_repair(workspace, _backup):
    find_active_file(workspace.tables / "predictions", "d").unlink()
    repair_and_list_failures(workspace)


def recreate_tables(workspace, _backup):
    shutil.rmtree(workspace.tables)
    open_writer(workspace).commit_batch(build_batch("z"), {})


def commit_to_backup(_workspace, backup):
    open_writer(backup).commit_batch(build_batch("a"), {"p0": 9})


def delete_backup_state_file(_workspace, backup):
    (backup.root / ".backup.json").unlink()


@pytest.mark.parametrize(
    ("cause_divergence", "expected_message"),
    [
        (delete_images_log, "images is damaged"),
        (lose_rows_and_repair, "could not recover"),
        (recreate_tables, "not a table of this workspace"),
        (commit_to_backup, "written to since"),
        (delete_backup_state_file, "not an earlier backup"),
    ],
)
def test_backup_that_may_hold_the_only_copy_is_not_overwritten(
    workspace, backup, cause_divergence, expected_message
):
    back_up_workspace(workspace, backup.root, copy_models)
    cause_divergence(workspace, backup)

    with pytest.raises(UserError, match=expected_message):
        back_up_workspace(workspace, backup.root, copy_models)

    assert read_predicted_labels(backup) == EXPECTED_LABELS
