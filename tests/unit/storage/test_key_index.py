import hashlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from taxastream.storage.indexes import KeyIndex
from taxastream.storage.table_directory import TableDirectory


def build_keys(day, key_numbers):
    """Return keys that, like image ids, start with their time and end with a hash."""
    return [
        f"202001{day:02}T000000-{hashlib.md5(f'{day} {number}'.encode()).hexdigest()}"
        for number in key_numbers
    ]


def append_keys(table_path, keys, **options):
    write_deltalake(table_path, pa.table({"id": keys}), mode="append", **options)


@pytest.fixture
def opened_file_paths(monkeypatch):
    """A list that grows by the path of each data file that is opened."""
    paths = []
    open_parquet_file = TableDirectory.open_parquet_file

    def record_and_open_file(directory, path):
        paths.append(path)
        return open_parquet_file(directory, path)

    monkeypatch.setattr(TableDirectory, "open_parquet_file", record_and_open_file)
    return paths


def test_file_is_read_once_and_only_if_its_range_includes_a_key(tmp_path, opened_file_paths):
    for day in range(1, 10):
        append_keys(tmp_path, build_keys(day, range(300)))
    index = KeyIndex(DeltaTable(tmp_path), "id")
    searched_keys = build_keys(2, range(290, 310)) + build_keys(8, [0]) + build_keys(20, range(5))
    expected_keys = {*build_keys(2, range(290, 300)), *build_keys(8, [0])}

    for _ in range(2):
        assert set(index.find_candidate_keys(searched_keys)) == expected_keys

    assert len(opened_file_paths) == 2


@pytest.mark.parametrize("configuration", [{}, {"delta.dataSkippingNumIndexedCols": "0"}])
def test_every_key_is_found_after_other_writers_and_compaction(tmp_path, configuration):
    stored_keys = build_keys(1, range(50))
    append_keys(tmp_path, stored_keys, configuration=configuration)
    table = DeltaTable(tmp_path)
    index = KeyIndex(table, "id")

    for day in range(2, 8):
        new_keys = build_keys(day, range(10 * day))
        append_keys(tmp_path, new_keys)
        stored_keys += new_keys
        if day % 3 == 0:
            DeltaTable(tmp_path).optimize.compact()
        table.update_incremental()
        absent_keys = build_keys(day, range(500, 600))
        assert index.find_candidate_keys(stored_keys + absent_keys) == sorted(stored_keys)


def test_index_over_its_limit_evicts_files_or_leaves_the_search_to_the_table(tmp_path, opened_file_paths):
    for day in (1, 2):
        append_keys(tmp_path, build_keys(day, range(100)))
    index = KeyIndex(DeltaTable(tmp_path), "id", max_key_count=150)

    keys_of_both_files = build_keys(1, range(90, 110)) + build_keys(2, range(90, 110))
    assert index.find_candidate_keys(keys_of_both_files) == sorted(keys_of_both_files)
    assert opened_file_paths == []

    for day in (1, 2, 1):
        candidate_keys = index.find_candidate_keys(build_keys(day, range(90, 110)))
        assert set(candidate_keys) == set(build_keys(day, range(90, 100)))
    assert len(opened_file_paths) == 3
