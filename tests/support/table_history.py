"""A small set of tables with a known history, and helpers that inspect or damage their files."""

import os
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from taxastream.core.workspace import Workspace
from taxastream.models.verification import verify_models
from taxastream.storage.repair import repair_workspace
from taxastream.storage.schemas import IMAGES, PREDICTIONS, REJECTS
from taxastream.storage.table_directory import get_active_files
from taxastream.storage.verification import verify_workspace
from taxastream.storage.writer import BatchRows
from tests.support.tables import open_repository, open_writer, query_rows

DAY_S = 24 * 3600
EXPECTED_LABELS = {"a": "revised", "c": "first", "d": "first", "e": "first"}
"""The label of each image after `write_history`."""


def build_batch(image_ids, rejected_ids=()):
    """Return a prediction and an image for each of `image_ids`, and a reject for each of `rejected_ids`."""
    rows = [{"image_id": image_id, "label": "first", "bytes": b"pixels"} for image_id in image_ids]
    rejects = [{"image_id": image_id, "reject_id": image_id} for image_id in rejected_ids]
    return BatchRows(
        predictions=pa.Table.from_pylist(rows, PREDICTIONS),
        images=pa.Table.from_pylist(rows, IMAGES),
        rejects=pa.Table.from_pylist(rejects, REJECTS),
    )


def write_history(workspace):
    """Commit `a` to `e` in three batches, to offset 5. Before the last batch, revise `a` and remove `b`."""
    writer = open_writer(workspace)
    writer.commit_batch(build_batch("ab"), {"p0": 2})
    writer.commit_batch(build_batch("c"), {"p0": 3})
    revise_label(workspace, "a")
    writer.repositories.predictions.remove_keys(["b"])
    writer.commit_batch(build_batch("de"), {"p0": 5})


def copy_history_workspace(build_cached_fixture, parent_directory):
    """Return a new `Workspace` on which `write_history` has run. Its path needs URL quoting."""

    def build_template(root):
        write_history(Workspace.open(root))
        return root

    template_root = build_cached_fixture("table-history", build_template)
    root = shutil.copytree(template_root, parent_directory / "work space #1 100% ^")
    return Workspace.open(root)


def revise_label(workspace, image_id):
    """Change the label of one prediction to `revised`."""
    open_repository(workspace, "predictions").set_column_value(f"image_id = '{image_id}'", "label", "revised")


def read_predicted_labels(workspace):
    """Return the label of each image, after asserting that no image has two predictions."""
    rows = query_rows(workspace, "select image_id, label from predictions")
    labels = {row["image_id"]: row["label"] for row in rows}
    assert len(labels) == len(rows)
    return labels


def read_image_ids(workspace, table_name):
    """Return the sorted `image_id` column of a table."""
    return [row["image_id"] for row in query_rows(workspace, f"select image_id from {table_name} order by 1")]


def verify_and_list_failures(workspace):
    """Return (subject, status) of each failure that verification finds."""
    return _list_failures(verify_workspace(workspace, verify_models))


def repair_and_list_failures(workspace):
    """Return (subject, status) of each failure that remains after a repair."""
    return _list_failures(repair_workspace(workspace, verify_models))


def backdate_files(workspace, pattern="*/*.parquet", age_s=3 * DAY_S):
    """Set the modification time of the files below `tables` that match `pattern`."""
    modified_at = time.time() - age_s
    for path in workspace.tables.glob(pattern):
        os.utime(path, (modified_at, modified_at))


def list_log_entries(table_path):
    return sorted(table_path.glob("_delta_log/*.json"))


def find_active_file(table_path, image_id):
    """Return the path of the active data file that holds `image_id`."""
    for file_name in get_active_files(DeltaTable(table_path)):
        if image_id in pq.read_table(table_path / file_name)["image_id"].to_pylist():
            return table_path / file_name
    raise AssertionError(f"No active file of {table_path} holds {image_id!r}.")


def _list_failures(findings):
    return [(finding.subject, finding.status) for finding in findings if finding.is_failure]
