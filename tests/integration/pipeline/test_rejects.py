"""Rejects that a later input, or a retry, resolves."""

import json

import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import ImageRecord, ReadFailure
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.retry import retry_rejects
from taxastream.sources import message
from tests.support.pipeline import send_batches
from tests.support.tables import open_writer, query_rows

IMAGE_DATA = encode_image(create_noise_image())

pytestmark = pytest.mark.usefixtures("fake_backend")


def classify_batches(workspace, *record_batches):
    """Run a new pipeline, as after a restart, with the model `pond`."""
    classifier = BatchClassifier(Workspace.open(workspace), "pond")
    send_batches(open_writer(workspace), *record_batches, classify=classifier.classify_records)


def list_sources(workspace, table_name):
    return [row["source"] for row in query_rows(workspace, f"SELECT source FROM {table_name} ORDER BY 1")]


def decode_version_2_message(offset, data, **header_fields):
    header = {"version": 2, "deployment": "lake", "sample": "cast", **header_fields}
    return message.decode_message(json.dumps(header).encode(), data, f"offset-{offset}")


@pytest.mark.parametrize("arrival", ["same batch", "later batch", "after a restart"])
def test_reject_of_a_locked_file_is_removed_when_the_file_is_read(workspace, arrival):
    reason = "the file cannot be read: Locked"
    failures = [ReadFailure(deployment, "a.jpg", reason=reason) for deployment in ("lake", "pond")]
    images = [ImageRecord("lake", "a.jpg", IMAGE_DATA)]

    if arrival == "same batch":
        classify_batches(workspace, failures + images)
    elif arrival == "later batch":
        classify_batches(workspace, failures, images)
    else:
        classify_batches(workspace, failures)
        classify_batches(workspace, images)

    assert query_rows(workspace, "SELECT deployment FROM rejects") == [{"deployment": "pond"}]
    assert list_sources(workspace, "predictions") == ["a.jpg"]


def test_another_image_with_the_same_source_closes_no_reject(workspace):
    dropped = ReadFailure("lake", "camera", object_number="1", reason="dropped")
    damaged = ImageRecord("lake", "camera", b"not an image")
    classify_batches(workspace, [dropped, damaged], [ImageRecord("lake", "camera", IMAGE_DATA)])
    assert list_sources(workspace, "open_rejects") == ["camera", "camera"]


def test_messages_of_a_later_release_stay_rejects_until_an_upgrade(workspace, monkeypatch):
    sample = decode_version_2_message(0, b"", kind="sample", volume_ml=5)
    image = decode_version_2_message(1, IMAGE_DATA, source="a.jpg")
    malformed = message.decode_message(b"{", IMAGE_DATA, "offset-2")
    classify_batches(workspace, [sample, image, malformed])
    opened_workspace = Workspace.open(workspace)
    assert retry_rejects(opened_workspace, "pond") == PipelineMetrics()
    assert list_sources(workspace, "open_rejects") == ["offset-0", "offset-1", "offset-2"]

    monkeypatch.setattr(message, "HEADER_VERSION", 2)
    assert retry_rejects(opened_workspace, "pond", "another-deployment") == PipelineMetrics()
    retry_rejects(opened_workspace, "pond")

    assert list_sources(workspace, "open_rejects") == ["offset-2"]
    query = "SELECT predictions.source, volume_ml FROM predictions JOIN samples USING (sample_id)"
    assert query_rows(workspace, query) == [{"source": "a.jpg", "volume_ml": 5}]
