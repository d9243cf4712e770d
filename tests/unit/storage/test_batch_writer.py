import pytest
from deltalake import DeltaTable, write_deltalake

from taxastream.errors import UserError
from taxastream.storage import keyed_table
from taxastream.storage.schemas import FORMAT_PROPERTY
from tests.support.table_history import build_batch
from tests.support.tables import open_writer


def scan_image_ids(workspace_root, table_name="predictions"):
    """Read a table's sorted image ids with deltalake alone."""
    rows = DeltaTable(workspace_root / "tables" / table_name).to_pyarrow_dataset().to_table()
    return sorted(rows["image_id"].to_pylist())


def test_batch_replayed_after_a_restart_is_stored_once(tmp_path):
    assert len(open_writer(tmp_path).commit_batch(build_batch("aab", "x"), {"p0": 4})) == 2

    restarted_writer = open_writer(tmp_path)
    assert len(restarted_writer.commit_batch(build_batch("abc", "x"), {"p0": 5})) == 1

    assert scan_image_ids(tmp_path) == scan_image_ids(tmp_path, "images") == ["a", "b", "c"]
    assert scan_image_ids(tmp_path, "rejects") == ["x"]
    assert restarted_writer.get_next_offset("p0") == 5
    assert restarted_writer.get_next_offset("p1") is None


def test_batch_of_only_rejects_advances_the_offset(tmp_path):
    open_writer(tmp_path).commit_batch(build_batch("", "x"), {"p0": 1})
    assert open_writer(tmp_path).get_next_offset("p0") == 1


@pytest.mark.parametrize("successful_write_count", [0, 1, 2])
def test_crash_between_tables_keeps_the_offset_and_the_replay_completes_the_batch(
    tmp_path, monkeypatch, successful_write_count
):
    written_tables = []

    def write_or_crash(table, *arguments, **options):
        if len(written_tables) == successful_write_count:
            raise OSError("power cut")
        written_tables.append(table)
        write_deltalake(table, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(keyed_table, "write_deltalake", write_or_crash)
        with pytest.raises(OSError, match="power cut"):
            open_writer(tmp_path).commit_batch(build_batch("ab", "x"), {"p0": 3})
    restarted_writer = open_writer(tmp_path)
    assert restarted_writer.get_next_offset("p0") is None
    assert scan_image_ids(tmp_path) == []

    restarted_writer.commit_batch(build_batch("ab", "x"), {"p0": 3})

    assert scan_image_ids(tmp_path) == scan_image_ids(tmp_path, "images") == ["a", "b"]
    assert scan_image_ids(tmp_path, "rejects") == ["x"]


@pytest.mark.parametrize("earlier_ids", ["", "z"])
def test_writer_checks_its_keys_again_if_another_commits_first(tmp_path, earlier_ids):
    slow_writer = open_writer(tmp_path)
    fast_writer = open_writer(tmp_path)
    fast_writer.commit_batch(build_batch(earlier_ids), {})

    def commit_competing_batch(_new_predictions):
        fast_writer.commit_batch(build_batch("ab"), {})

    assert len(slow_writer.commit_batch(build_batch("bc"), {}, commit_competing_batch)) == 1
    assert scan_image_ids(tmp_path) == list("abc" + earlier_ids)


def test_table_upgraded_during_a_commit_gets_no_rows_of_the_older_format(tmp_path, monkeypatch):
    writer = open_writer(tmp_path)

    def upgrade_and_write(*arguments, **options):
        monkeypatch.undo()
        images = DeltaTable(tmp_path / "tables" / "images")
        images.alter.set_table_properties({FORMAT_PROPERTY: "3"}, raise_if_not_exists=False)
        write_deltalake(*arguments, **options)

    monkeypatch.setattr(keyed_table, "write_deltalake", upgrade_and_write)
    with pytest.raises(UserError, match="format 3"):
        writer.commit_batch(build_batch("a"), {})
    assert scan_image_ids(tmp_path, "images") == []
