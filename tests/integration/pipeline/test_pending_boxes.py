"""Detection updates that arrive before, with or after their frames."""

from dataclasses import replace

import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Box, DetectionUpdate, ImageRecord, Screening
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.identification import identify_record
from tests.support.pipeline import RacedWriter, send_batches
from tests.support.tables import open_writer, query_rows, read_column

FRAME = ImageRecord("ridge", "/card/DCIM/a.jpg", encode_image(create_noise_image()))
PERSON_UPDATE = DetectionUpdate("ridge", "DCIM\\A.JPG", boxes=(Box("person", 0.9, 0, 0, 0.5, 0.5),))


@pytest.fixture
def writer(tmp_path):
    return open_writer(tmp_path)


@pytest.mark.parametrize("arrival", ["later run", "overlapping batch", "concurrent writer"])
def test_boxes_stay_a_reject_until_their_frame_arrives(writer, arrival):
    if arrival == "later run":
        assert send_batches(writer, [PERSON_UPDATE]).rejected_count == 1
        assert read_column(writer, "source", "rejects") == [PERSON_UPDATE.source]
        send_batches(writer, [FRAME])
    elif arrival == "overlapping batch":
        send_batches(writer, [PERSON_UPDATE], [FRAME], is_overlapping=True)
    else:
        raced_writer = RacedWriter(
            writer.repositories.location, lambda: send_batches(writer, [PERSON_UPDATE])
        )
        send_batches(raced_writer, [FRAME])

    assert read_column(writer, "boxes_id") == [identify_record(PERSON_UPDATE).boxes_id]
    assert read_column(writer, "result", "screenings") == ["checked", "person"]
    assert read_column(writer, "source", "rejects") == []


@pytest.mark.usefixtures("fake_backend")
def test_boxes_apply_to_a_frame_in_the_same_batch(workspace):
    classifier = BatchClassifier(Workspace.open(workspace), "pond")
    update = DetectionUpdate("ridge", "a.jpg", boxes=())
    send_batches(open_writer(workspace), [FRAME, update], classify=classifier.classify_records)
    rows = query_rows(workspace, "SELECT source, label FROM predictions")
    assert rows == [{"source": FRAME.source, "label": "empty"}]


def test_newest_pending_boxes_apply_and_all_screenings_are_kept(writer):
    newer_update = replace(PERSON_UPDATE, boxes=(), screenings=(Screening("vehicle", "detector", 0.1),))
    send_batches(writer, [PERSON_UPDATE], [newer_update], [FRAME])
    assert read_column(writer, "boxes_id") == [identify_record(newer_update).boxes_id]
    assert read_column(writer, "result", "screenings") == ["checked", "person", "vehicle"]


def test_person_box_that_matches_two_frames_withholds_both_and_checks_neither(writer):
    other_frame = ImageRecord("ridge", "/other/DCIM/a.jpg", encode_image(create_noise_image(seed=1)))
    send_batches(writer, [FRAME, other_frame], [PERSON_UPDATE])
    assert read_column(writer, "result", "screenings") == ["person", "person"]
    assert read_column(writer, "boxes_id") == [None, None]
    assert "several stored frames" in read_column(writer, "reason", "rejects")[0]


def test_detector_without_a_person_category_adds_no_screening(writer):
    send_batches(writer, [replace(FRAME, boxes=(), has_person_category=False)])
    assert read_column(writer, "result", "screenings") == []
