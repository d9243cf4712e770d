"""Decode, classify and serialize, with the fake backend and no tables."""

from dataclasses import replace

import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.core.workspace import Workspace
from taxastream.domain.records import Box, ImageRecord, ReadFailure
from taxastream.errors import BadImageError
from taxastream.media.preprocessing import Preprocessing
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.identification import identify_record
from taxastream.pipeline.stages.decoding import DecodingOptions, decode_in_batches
from tests.support.models import load_fake_backends

ANIMAL_BOXES = (Box("animal", 0.9, 0, 0, 0.5, 0.5), Box("animal", 0.2, 0.5, 0.5, 0.4, 0.4))
PERSON_BOX = Box("person", 0.9, 0, 0, 0.5, 0.5)
VEHICLE_BOX = Box("vehicle", 0.9, 0, 0, 0.5, 0.5)


@pytest.fixture
def classifier(workspace):
    return BatchClassifier(Workspace.open(workspace), "default", backend_loader=load_fake_backends)


def create_input(seed, **record_fields):
    data = encode_image(create_noise_image(seed))
    return identify_record(ImageRecord("lake", f"{seed}.jpg", data, **record_fields))


def test_decoding_reads_no_input_beyond_the_pixel_limit():
    remaining_inputs = iter([create_input(seed) for seed in range(5)])
    options = DecodingOptions(
        preprocessing=Preprocessing(kind="frame", is_upright=True, reference_px=1),
        input_px=32,
        largest_member_px=32,
        should_store_original=True,
        max_batch_pixels=2 * (40 * 30 + 32 * 32),
    )

    first_batch = next(decode_in_batches(remaining_inputs, options))

    assert len(first_batch.inputs) == 2
    assert len(list(remaining_inputs)) == 3


def test_scores_of_an_input_do_not_depend_on_the_rest_of_its_batch(classifier):
    inputs = [
        create_input(0, boxes=ANIMAL_BOXES),
        identify_record(ImageRecord("lake", "damaged.jpg", b"not an image")),
        create_input(1, boxes=()),
        create_input(2),
        create_input(3, boxes=ANIMAL_BOXES[:1]),
    ]

    rows = classifier.classify_records(inputs)

    separate_rows = [classifier.classify_records([identified]) for identified in inputs]
    for table_name in ("predictions", "detections"):
        batch_scores = getattr(rows, table_name).to_pylist()
        separate_scores = [row for part in separate_rows for row in getattr(part, table_name).to_pylist()]
        assert [row["image_id"] for row in batch_scores] == [row["image_id"] for row in separate_scores]
        expected_confidences = [row["confidence"] for row in separate_scores]
        assert [row["confidence"] for row in batch_scores] == pytest.approx(expected_confidences, abs=1e-5)
    assert len(rows.detections) == 3


@pytest.mark.parametrize(
    ("boxes", "expected_label"),
    [((), "empty"), ((VEHICLE_BOX,), "vehicle"), ((VEHICLE_BOX, PERSON_BOX), "human")],
)
def test_frame_without_an_animal_box_gets_the_detector_label(classifier, boxes, expected_label):
    [row] = classifier.classify_records([create_input(0, boxes=boxes)]).predictions.to_pylist()
    assert (row["label"], row["route"], row["agreement"]) == (expected_label, "detector", None)
    assert len(row["other_boxes"]) == len(boxes)


def test_every_unclassifiable_input_gets_a_reject_with_its_reason(classifier):
    truncated_data = create_input(0).record.data[:-200]
    inputs = [
        identify_record(ReadFailure("lake", "locked.jpg", reason="the file is locked")),
        identify_record(ImageRecord("lake", "damaged.jpg", b"not an image")),
        replace(identify_record(ImageRecord("lake", "cut.jpg", truncated_data)), model_name="reef"),
    ]

    rows = classifier.classify_records(inputs)

    locked_reason, damaged_reason, reason_with_no_model = rows.rejects["reason"].to_pylist()
    assert locked_reason == "the file is locked"
    assert "not a JPEG" in damaged_reason
    assert "damaged or incomplete" in reason_with_no_model
    assert len(rows.predictions) == len(rows.images) == 0


def test_classify_image_returns_a_prediction_or_raises(classifier):
    assert classifier.classify_image(create_input(0).record.data, "pond")["label"] in ("flea", "speck")
    with pytest.raises(BadImageError, match="not a JPEG"):
        classifier.classify_image(b"not an image", "pond")
