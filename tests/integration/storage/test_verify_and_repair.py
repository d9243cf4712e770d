import os
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from taxastream.core.settings import Settings
from taxastream.models.verification import verify_models
from taxastream.storage.maintenance import MaintenanceError, maintain_tables
from taxastream.storage.repair import repair_workspace
from taxastream.storage.schemas import IMAGES, replace_column
from taxastream.storage.table_directory import DamagedTableError
from taxastream.storage.verification import verify_workspace
from tests.support.table_history import (
    EXPECTED_LABELS,
    backdate_files,
    build_batch,
    copy_history_workspace,
    find_active_file,
    list_log_entries,
    read_image_ids,
    read_predicted_labels,
    repair_and_list_failures,
    revise_label,
    verify_and_list_failures,
)
from tests.support.tables import open_repository, open_writer, query_rows


@pytest.fixture
def workspace(build_cached_fixture, tmp_path):
    return copy_history_workspace(build_cached_fixture, tmp_path)


def read_data_file_contents(table_path):
    return {path.name: path.read_bytes() for path in table_path.glob("*.parquet")}


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:20])


def overwrite_with_zeros(path):
    path.write_bytes(bytes(path.stat().st_size))


def delete_log(table_path):
    shutil.rmtree(table_path / "_delta_log")


def delete_last_entry(table_path):
    list_log_entries(table_path)[-1].unlink()


def delete_last_three_entries(table_path):
    for entry in list_log_entries(table_path)[-3:]:
        entry.unlink()


def delete_third_entry(table_path):
    list_log_entries(table_path)[2].unlink()


def delete_entry_of_checkpoint(table_path):
    DeltaTable(table_path).create_checkpoint()
    delete_last_entry(table_path)


def truncate_last_entry_to_nothing(table_path):
    list_log_entries(table_path)[-1].write_bytes(b"")


def truncate_last_entry_within_a_line(table_path):
    truncate_file(list_log_entries(table_path)[-1])


def truncate_last_entry_to_one_line(table_path):
    entry = list_log_entries(table_path)[-1]
    entry.write_bytes(entry.read_bytes().splitlines(keepends=True)[0])


def truncate_checkpoint(table_path):
    DeltaTable(table_path).create_checkpoint()
    truncate_file(next(table_path.glob("_delta_log/*.checkpoint.parquet")))


@pytest.mark.parametrize(
    ("damage_log", "expected_offset"),
    [
        (delete_log, None),
        (delete_last_entry, 3),
        (delete_last_three_entries, 3),
        (delete_third_entry, 2),
        (delete_entry_of_checkpoint, 5),
        (truncate_last_entry_to_nothing, 3),
        (truncate_last_entry_within_a_line, 3),
        (truncate_last_entry_to_one_line, 3),
        (truncate_checkpoint, 5),
    ],
)
def test_damaged_log_is_reported_and_repaired_with_no_row_lost_duplicated_or_restored(
    workspace, damage_log, expected_offset
):
    table_path = workspace.tables / "predictions"
    original_table_id = DeltaTable(table_path).metadata().id
    damage_log(table_path)
    backdate_files(workspace)
    original_files = read_data_file_contents(table_path)

    for operation in (read_predicted_labels, open_writer):
        with pytest.raises(DamagedTableError, match=r"predictions is damaged.*verify --repair"):
            operation(workspace)
    with pytest.raises(MaintenanceError, match="Skipped predictions") as raised:
        maintain_tables(workspace)
    assert {"images", "past_predictions"} <= {result.table for result in raised.value.results}
    assert verify_and_list_failures(workspace) == [("tables/predictions", "damaged")]

    assert repair_and_list_failures(workspace) == []

    assert read_data_file_contents(table_path).items() >= original_files.items()
    assert read_predicted_labels(workspace) == EXPECTED_LABELS
    writer = open_writer(workspace)
    assert writer.table_id == original_table_id
    assert writer.get_next_offset("p0") == expected_offset
    assert writer.commit_batch(build_batch("cdef"), {"p0": 6})["image_id"].to_pylist() == ["f"]


@pytest.mark.parametrize("damage_file", [truncate_file, os.unlink])
def test_lost_data_file_is_reported_and_its_messages_are_read_again(workspace, damage_file):
    path = find_active_file(workspace.tables / "predictions", "d")
    damage_file(path)
    original_files = read_data_file_contents(path.parent)
    with pytest.raises(DamagedTableError, match=path.name):
        read_predicted_labels(workspace)

    assert repair_and_list_failures(workspace) == [("tables/predictions", "lost")]

    assert read_predicted_labels(workspace) == {"a": "revised", "c": "first"}
    assert open_writer(workspace).get_next_offset("p0") is None
    assert verify_and_list_failures(workspace) == []
    backdate_files(workspace)
    maintain_tables(workspace)
    assert read_data_file_contents(path.parent).items() >= original_files.items()


def test_data_file_restored_after_a_repair_is_added_back(workspace):
    path = find_active_file(workspace.tables / "predictions", "d")
    content = path.read_bytes()
    path.unlink()
    repair_workspace(workspace, verify_models)
    path.write_bytes(content)

    assert verify_and_list_failures(workspace) == [("tables/predictions", "damaged")]
    assert repair_and_list_failures(workspace) == []
    assert read_predicted_labels(workspace) == EXPECTED_LABELS


def test_corrupt_compacted_file_is_rebuilt_from_the_files_that_it_replaced(workspace):
    maintain_tables(workspace)
    path = find_active_file(workspace.tables / "predictions", "a")
    overwrite_with_zeros(path)
    with pytest.raises(DamagedTableError, match=path.name):
        read_predicted_labels(workspace)

    assert repair_and_list_failures(workspace) == []

    assert read_predicted_labels(workspace) == EXPECTED_LABELS
    assert open_writer(workspace).get_next_offset("p0") == 5


@pytest.mark.parametrize("has_version_files", [True, False])
@pytest.mark.parametrize("table_name", ["predictions", "images", "labels"])
def test_table_whose_directory_is_gone_is_not_treated_as_empty(workspace, table_name, has_version_files):
    shutil.rmtree(workspace.tables / table_name)
    if not has_version_files:
        for path in workspace.tables.glob(".*.version"):
            path.unlink()

    with pytest.raises(DamagedTableError, match=f"{table_name} is damaged: it is gone"):
        open_writer(workspace)

    assert not (workspace.tables / table_name).exists()
    assert verify_and_list_failures(workspace) == [(f"tables/{table_name}", "damaged")]


def test_files_left_by_a_crash_are_healthy_and_only_accounted_ones_are_vacuumed(workspace):
    table_path = workspace.tables / "predictions"
    shutil.copy(find_active_file(table_path, "c"), table_path / "replayed.parquet")
    uncommitted_rows = replace_column(build_batch("z").predictions, "stored_at", datetime.now(UTC))
    pq.write_table(uncommitted_rows, table_path / "uncommitted.parquet")
    (table_path / "partial.parquet").write_bytes(b"PAR1")
    backdate_files(workspace)

    assert {finding.status for finding in repair_workspace(workspace, verify_models)} == {"ok"}
    maintain_tables(workspace)

    remaining_names = {path.stem for path in table_path.glob("*.parquet") if "-" not in path.stem}
    assert remaining_names == {"uncommitted", "partial"}
    assert read_predicted_labels(workspace) == EXPECTED_LABELS


def test_rows_that_release_0_1_0_detached_by_recreating_the_table_are_recovered(workspace):
    table_path = workspace.tables / "images"
    delete_log(table_path)
    (workspace.tables / ".images.version").unlink()
    DeltaTable.create(table_path.as_uri(), IMAGES, mode="ignore")
    open_writer(workspace).commit_batch(build_batch("af"), {})
    backdate_files(workspace)

    with pytest.raises(MaintenanceError, match="was recreated"):
        maintain_tables(workspace)

    assert repair_and_list_failures(workspace) == []
    assert read_image_ids(workspace, "images") == list("abcdef")


def test_removed_reject_stays_removed_after_a_repair(workspace):
    rejects = open_repository(workspace, "rejects")
    for key in "xy":
        rejects.append_rows([{"reject_id": key, "image_id": key, "rejected_at": datetime.now(UTC)}])
    rejects.remove_keys(["x"])
    delete_log(workspace.tables / "rejects")

    repair_workspace(workspace, verify_models)

    assert query_rows(workspace, "select reject_id from rejects") == [{"reject_id": "y"}]


def test_adopted_backfill_results_stay_removed_after_a_repair(workspace):
    results = open_repository(workspace, "backfill")
    shared_columns = {"model_version": "new", "classified_at": datetime.now(UTC)}
    results.append_rows([shared_columns | {"backfill_id": key, "image_id": key} for key in "cd"])
    open_repository(workspace, "predictions").set_column_value("image_id = 'c'", "model_version", "new")
    results.remove_keys(["c"])
    delete_log(workspace.tables / "backfill")

    repair_workspace(workspace, verify_models)

    assert read_image_ids(workspace, "backfill") == ["d"]


def test_prediction_without_its_image_is_damage(workspace):
    DeltaTable(workspace.tables / "images").delete("image_id = 'c'")
    [failure] = [finding for finding in verify_workspace(workspace, verify_models) if finding.is_failure]
    assert failure.subject == "tables/images"
    assert failure.detail.endswith("such as c.")

    assert repair_and_list_failures(workspace) == []
    assert read_image_ids(workspace, "images") == list("abcde")


def test_expired_images_are_healthy_and_a_repair_does_not_restore_them(workspace):
    table_path = workspace.tables / "images"
    DeltaTable(table_path).update({"stored_at": "stored_at - INTERVAL '40 days'"}, predicate="image_id = 'c'")
    maintain_tables(replace(workspace, settings=Settings(keep_images_days=30)))
    assert verify_and_list_failures(workspace) == []
    delete_log(table_path)
    # Delete the version of the row from before this test changed its time.
    for path in table_path.glob("*.parquet"):
        first_row = pq.read_table(path).to_pylist()[0]
        if first_row["image_id"] == "c" and first_row["stored_at"] > datetime.now(UTC) - timedelta(days=30):
            path.unlink()

    assert repair_and_list_failures(workspace) == []
    assert read_image_ids(workspace, "images") == list("abde")


def test_repair_keeps_a_rename_that_did_not_change_the_row_time(workspace):
    rejects = open_repository(workspace, "rejects")
    row = {"reject_id": "r", "image_id": "z", "deployment": "old", "rejected_at": datetime.now(UTC)}
    rejects.append_rows([row])
    rejects.set_column_value("reject_id = 'r'", "deployment", "new")
    delete_last_entry(workspace.tables / "rejects")

    repair_workspace(workspace, verify_models)

    assert query_rows(workspace, "select deployment from rejects") == [{"deployment": "new"}]


def test_repair_keeps_the_rows_of_an_interrupted_revision(workspace, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(DeltaTable, "merge", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            revise_label(workspace, "c")
    delete_log(workspace.tables / "predictions")

    repair_workspace(workspace, verify_models)

    assert read_predicted_labels(workspace) == EXPECTED_LABELS


def test_corrupt_past_file_is_reported_although_an_uncommitted_file_depends_on_it(workspace):
    table_path = workspace.tables / "predictions"
    shutil.copy(find_active_file(table_path, "a"), table_path / "part-uncommitted.parquet")
    overwrite_with_zeros(next(workspace.tables.glob("past_predictions/*.parquet")))

    assert verify_and_list_failures(workspace) == [("tables/past_predictions", "damaged")]
