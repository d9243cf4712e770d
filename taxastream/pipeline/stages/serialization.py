"""Stage 4, serialize: lays a classified batch out as Arrow tables, which are cheap to send to the writer."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime

import pyarrow as pa

from taxastream.domain.label_kinds import EMPTY_LABEL, HUMAN_LABEL, UNCLASSIFIED, VEHICLE_LABEL
from taxastream.domain.records import Box
from taxastream.inference.score_columns import build_score_rows
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.rejects import serialize_rejects
from taxastream.pipeline.stages.classification import ClassifiedBatch
from taxastream.pipeline.stages.decoding import DecodedInput
from taxastream.storage.schemas import DETECTIONS, IMAGES, PREDICTIONS, Row
from taxastream.storage.writer import BatchRows

_UNCLASSIFIED_SCORES: Row = {"route": UNCLASSIFIED, "confidence": None, "members_run": 0, "member_labels": []}


def serialize_batch(batch: ClassifiedBatch) -> BatchRows:
    """Return a prediction and an image per input, a detection per animal box, and the batch's rejects."""
    manifest = batch.manifest
    score_rows = build_score_rows(batch.result, manifest.labels) if manifest and batch.result else []
    model_columns = (
        {"model_version": manifest.version, "classified_at": datetime.now(UTC)} if manifest else {}
    )
    prediction_rows = []
    detection_rows = []
    for classified in batch.inputs:
        identified = classified.decoded.identified
        if manifest:
            region_scores = score_rows[classified.result_slice]
        else:
            region_count = 1 if identified.record.boxes is None else len(identified.animal_boxes)
            region_scores = [_UNCLASSIFIED_SCORES] * region_count
        if identified.record.boxes is None:
            [image_scores] = region_scores
        else:
            frame_detections = _build_detection_rows(identified, region_scores)
            detection_rows += [row | model_columns for row in frame_detections]
            image_scores = _build_frame_scores(identified, frame_detections)
        prediction_rows.append(
            {
                **image_scores,
                **model_columns,
                **identified.build_description_columns(),
                "diameter_px": classified.decoded.diameter_px,
            }
        )
    image_rows = [_build_image_row(classified.decoded) for classified in batch.inputs]
    return BatchRows(
        predictions=pa.Table.from_pylist(prediction_rows, PREDICTIONS),
        images=pa.Table.from_pylist(image_rows, IMAGES),
        rejects=serialize_rejects(batch.rejects),
        detections=pa.Table.from_pylist(detection_rows, DETECTIONS),
    )


def _build_detection_rows(frame: IdentifiedRecord, box_scores: Sequence[Row]) -> list[Row]:
    """Return a row of `detections` for each animal box of `frame`."""
    boxes_id = frame.boxes_id
    rows = []
    for box_index, (box, scores) in enumerate(zip(frame.animal_boxes, box_scores, strict=True)):
        detection_id = f"{frame.image_id}-{boxes_id}-{box_index}"
        key_columns = {"detection_id": detection_id, "image_id": frame.image_id, "boxes_id": boxes_id}
        rows.append(scores | asdict(box) | key_columns)
    return rows


def _build_frame_scores(frame: IdentifiedRecord, detection_rows: Sequence[Row]) -> Row:
    """Return the scores of the frame's most confident animal, or the detector's label if it has none."""
    other_boxes = [box for box in frame.record.boxes or () if box.kind != "animal"]
    scores: Row
    if detection_rows:
        scores = max(detection_rows, key=lambda row: row["score"] * (row["confidence"] or 1))
    else:
        label = _choose_detector_label(other_boxes)
        scores = {"label": label, "taxon": label, "route": "detector", "members_run": 0, "member_labels": []}
    return scores | {"boxes_id": frame.boxes_id, "other_boxes": [asdict(box) for box in other_boxes]}


def _choose_detector_label(non_animal_boxes: Sequence[Box]) -> str:
    if any(box.kind == "person" for box in non_animal_boxes):
        return HUMAN_LABEL
    return VEHICLE_LABEL if non_animal_boxes else EMPTY_LABEL


def _build_image_row(decoded: DecodedInput) -> Row:
    identified = decoded.identified
    width, height = decoded.full_size
    return {
        "image_id": identified.image_id,
        "width": width,
        "height": height,
        "reduced": decoded.stored_data is not identified.record.data,
        "content_hash": identified.content_hash,
        "bytes": decoded.stored_data,
    }
