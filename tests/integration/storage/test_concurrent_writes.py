import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from deltalake import DeltaTable
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.table_history import build_batch, copy_history_workspace, read_image_ids, revise_label
from tests.support.tables import open_writer, query_rows

# Each character is an image id.
_BATCH_STRATEGY = st.text("abcdefghij", max_size=6)


@settings(max_examples=5)
@given(st.lists(st.lists(_BATCH_STRATEGY, min_size=1, max_size=4), min_size=2, max_size=4))
def test_concurrent_writers_store_each_image_once(batches_by_writer):
    expected_ids = sorted({image_id for batches in batches_by_writer for image_id in "".join(batches)})
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(len(batches_by_writer)) as pool:

        def commit_and_count_new_images(batches):
            writer = open_writer(root)
            return sum(len(writer.commit_batch(build_batch(image_ids), {})) for image_ids in batches)

        assert sum(pool.map(commit_and_count_new_images, batches_by_writer)) == len(expected_ids)
        assert read_image_ids(root, "predictions") == read_image_ids(root, "images") == expected_ids


def test_revision_after_the_clock_stepped_back_keeps_the_order_of_versions(build_cached_fixture, tmp_path):
    workspace = copy_history_workspace(build_cached_fixture, tmp_path)
    DeltaTable(workspace.tables / "predictions").update({"stored_at": "stored_at + INTERVAL '1 day'"})
    query = "select label, stored_at from predictions where image_id = 'c'"
    [original_row] = query_rows(workspace, query)

    revise_label(workspace, "c")

    assert query_rows(workspace, query, as_of=original_row["stored_at"]) == [original_row]
    [later_row] = query_rows(workspace, query, as_of=original_row["stored_at"] + timedelta(seconds=1))
    assert later_row["label"] == "revised"
