import random
import shutil
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable
from deltalake.transaction import AddAction

from taxastream.core.clock import Clock
from taxastream.core.settings import Settings
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.errors import UserError
from taxastream.storage.delta_tables import FILE_RETENTION_PROPERTY, LOG_RETENTION_PROPERTY, open_table
from taxastream.storage.maintenance import ClockGuard, MaintenanceError, compact_tables, maintain_tables
from taxastream.storage.repositories.annotations import build_label_row
from taxastream.storage.schemas import IMAGES
from taxastream.storage.table_directory import TableDirectory
from tests.support.clock import FakeClock
from tests.support.table_history import (
    DAY_S,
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
    write_history,
)
from tests.support.tables import append_rows, open_writer


@pytest.fixture
def empty_workspace(tmp_path):
    return Workspace.open(tmp_path / "workspace")


@pytest.fixture
def history_workspace(build_cached_fixture, tmp_path):
    return copy_history_workspace(build_cached_fixture, tmp_path)


class SteppableClock(Clock):
    """The system's wall clock plus `wall_offset_s`, with a monotonic clock that the test sets."""

    def __init__(self, wall_offset_s):
        self.wall_offset_s = wall_offset_s
        self.monotonic_s = 0

    def now(self):
        return super().now() + timedelta(seconds=self.wall_offset_s)

    def monotonic(self):
        return self.monotonic_s


def append_one_file_per_image(table_path, image_ids, image_size_bytes):
    """Add the data files that one commit per image would leave, but in a single, faster commit."""
    actions = []
    for image_id in image_ids:
        row = {"image_id": image_id, "bytes": random.Random(image_id).randbytes(image_size_bytes)}
        path = table_path / f"{image_id}.parquet"
        pq.write_table(pa.Table.from_pylist([row], IMAGES), path, write_statistics=False, store_schema=False)
        actions.append(AddAction(path.name, path.stat().st_size, {}, 0, True, '{"numRecords": 1}'))
    table = DeltaTable(table_path)
    table.create_write_transaction(actions, "append", table.schema())


def count_expired_rows(maintenance_results):
    return sum(result.rows_expired for result in maintenance_results)


def test_long_feed_leaves_few_files_and_rewrites_each_byte_only_a_few_times(empty_workspace):
    open_writer(empty_workspace)
    table_path = empty_workspace.tables / "images"
    image_size_bytes = 14_000
    image_ids = [f"{number:04}" for number in range(400)]

    for offset in range(0, len(image_ids), 10):
        append_one_file_per_image(table_path, image_ids[offset : offset + 10], image_size_bytes)
        compact_tables(empty_workspace, tier_sizes_bytes=(2**16, 2**19, 2**22))

    assert read_image_ids(empty_workspace, "images") == image_ids
    assert len(DeltaTable(table_path).file_uris()) < 50
    # Nothing was vacuumed, so the directory still holds all that was ever written.
    written_bytes = sum(path.stat().st_size for path in table_path.glob("*.parquet"))
    assert written_bytes < 6 * image_size_bytes * len(image_ids)


def test_table_is_small_after_its_history_expires_and_an_open_writer_continues(empty_workspace):
    writer = open_writer(empty_workspace)
    for number in range(10):
        writer.commit_batch(build_batch([f"{number:02}"]), {"p0": number})
    no_retention = dict.fromkeys([LOG_RETENTION_PROPERTY, FILE_RETENTION_PROPERTY], "interval 0 seconds")
    for table_name in ("images", "predictions"):
        DeltaTable(empty_workspace.tables / table_name).alter.set_table_properties(no_retention)

    maintain_tables(empty_workspace)
    maintain_tables(empty_workspace)

    assert len(list(empty_workspace.tables.glob("predictions/*.parquet"))) == 1
    assert len(list_log_entries(empty_workspace.tables / "predictions")) < 5
    assert writer.get_next_offset("p0") == 9
    assert len(writer.commit_batch(build_batch(["07", "10"]), {"p0": 11})) == 1
    expected_ids = [f"{number:02}" for number in range(11)]
    assert read_image_ids(empty_workspace, "images") == expected_ids
    assert read_image_ids(empty_workspace, "predictions") == expected_ids


def test_expiry_deletes_only_the_bytes_of_old_unlabelled_images(empty_workspace):
    now = datetime.now(UTC)
    for image_ids, age_days in ((["labelled", "old"], 40), (["new"], 29)):
        writer = open_writer(empty_workspace, clock=FakeClock(now - timedelta(age_days)))
        writer.commit_batch(build_batch(image_ids), {})
    labelled_ids = ["labelled", "') OR ('1"]
    label_rows = [build_label_row(image_id, PersonLabel("fox"), "import") for image_id in labelled_ids]
    append_rows(empty_workspace, "labels", label_rows)

    results = maintain_tables(replace(empty_workspace, settings=Settings(keep_images_days=30)))

    assert {result.table: result.rows_expired for result in results if result.rows_expired} == {"images": 1}
    assert read_image_ids(empty_workspace, "images") == ["labelled", "new"]
    assert read_image_ids(empty_workspace, "predictions") == ["labelled", "new", "old"]


def test_nothing_is_written_to_unmounted_storage(empty_workspace):
    writer = open_writer(empty_workspace)
    writer.commit_batch(build_batch("a"), {"p0": 1})
    empty_workspace.tables.rename(empty_workspace.root / "unmounted")
    empty_workspace.tables.mkdir()

    with pytest.raises(UserError, match="is gone"):
        open_writer(empty_workspace, should_create=False)
    with pytest.raises(Exception, match=r"(?i)gone|not found|no files|no such"):
        writer.commit_batch(build_batch("b"), {"p0": 2})

    assert list(empty_workspace.tables.rglob("*.json")) == []


def test_snapshot_stays_readable_for_a_day(history_workspace):
    snapshot = open_table(history_workspace.tables, "predictions")
    writer = open_writer(history_workspace)
    writer.commit_batch(build_batch("f"), {})
    maintain_tables(history_workspace)
    backdate_files(history_workspace, "*/_delta_log/*", age_s=DAY_S - 600)
    writer.commit_batch(build_batch("g"), {})

    maintain_tables(history_workspace)

    assert sorted(pa.table(snapshot.scan())["image_id"].to_pylist()) == list(EXPECTED_LABELS)


def test_log_of_a_busy_table_is_trimmed_once_it_is_two_hours_old(history_workspace):
    table_path = history_workspace.tables / "predictions"
    DeltaTable(table_path).create_checkpoint()
    writer = open_writer(history_workspace)
    for image_id in "fg":
        writer.commit_batch(build_batch(image_id), {})
    compact_tables(history_workspace, max_log_entries=2)
    assert len(list_log_entries(table_path)) == 8

    backdate_files(history_workspace, "*/_delta_log/*", age_s=3 * 3600)
    compact_tables(history_workspace, max_log_entries=2)

    assert [int(entry.stem) for entry in list_log_entries(table_path)] == [5, 6, 7]
    assert len(read_predicted_labels(history_workspace)) == 6
    assert writer.get_next_offset("p0") == 5


@pytest.mark.parametrize(
    ("initial_offset_s", "later_offset_s"),
    [pytest.param(DAY_S, DAY_S, id="ahead of the storage"), pytest.param(-DAY_S, 0, id="stepped forward")],
)
def test_nothing_expires_while_the_clock_may_be_ahead(history_workspace, initial_offset_s, later_offset_s):
    DeltaTable(history_workspace.tables / "images").update({"stored_at": "stored_at - INTERVAL '40 days'"})
    workspace = replace(history_workspace, settings=Settings(keep_images_days=30))
    clock = SteppableClock(initial_offset_s)
    guard = ClockGuard(clock)

    clock.wall_offset_s = later_offset_s
    assert count_expired_rows(maintain_tables(workspace, guard)) == 0

    clock.wall_offset_s = 0
    clock.monotonic_s = DAY_S + 1
    assert count_expired_rows(maintain_tables(workspace, guard)) == 5


@pytest.mark.parametrize("directory_name", ["survey [2026]", "a|b"])
def test_path_that_delta_cannot_write_is_refused_and_stays_readable(
    history_workspace, tmp_path, directory_name
):
    workspace = Workspace.open(history_workspace.root.rename(tmp_path / directory_name))

    for write_operation in (open_writer, maintain_tables):
        with pytest.raises(UserError, match="Rename that directory"):
            write_operation(workspace)

    assert read_predicted_labels(workspace) == EXPECTED_LABELS
    assert pa.table(open_table(workspace.tables, "predictions").scan()).num_rows == len(EXPECTED_LABELS)
    assert verify_and_list_failures(workspace) == []


def test_sources_of_a_compacted_file_with_a_corrupt_page_are_not_vacuumed(history_workspace):
    table_path = history_workspace.tables / "predictions"
    maintain_tables(history_workspace)
    DeltaTable(table_path).alter.set_table_properties({FILE_RETENTION_PROPERTY: "interval 0 hours"})
    compacted_file = find_active_file(table_path, "a")
    content = compacted_file.read_bytes()
    compacted_file.write_bytes(content[:4] + bytes(200) + content[204:])

    with pytest.raises(MaintenanceError, match="Skipped predictions"):
        maintain_tables(history_workspace)

    repair_and_list_failures(history_workspace)
    assert read_predicted_labels(history_workspace) == EXPECTED_LABELS


def test_revision_whose_log_entry_and_version_file_are_lost_is_not_vacuumed(history_workspace):
    table_path = history_workspace.tables / "predictions"
    revise_label(history_workspace, "c")
    revised_file = find_active_file(table_path, "c")
    list_log_entries(table_path)[-1].unlink()
    TableDirectory(history_workspace.tables, "predictions").delete_version_and_id_files()
    backdate_files(history_workspace)

    maintain_tables(history_workspace)

    assert revised_file.exists()


def test_all_tables_can_be_removed_to_start_again(history_workspace):
    for table_path in history_workspace.tables.glob("[a-z]*"):
        shutil.rmtree(table_path)
    write_history(history_workspace)
    assert read_predicted_labels(history_workspace) == EXPECTED_LABELS
