"""Runs a classifier on images that are already stored, for the backlog and for a backfill."""

from dataclasses import replace

import pyarrow as pa

from taxastream.domain.image_id import ImageId
from taxastream.domain.records import Box, ImageRecord
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.runner import ClassifyFunction
from taxastream.storage.schemas import Row, replace_column
from taxastream.storage.writer import BatchRows

type ImageChunk = list[Row]
"""Rows of `image_id`, `bytes`, `boxes_id` and `boxes`, which is null for an image with no detector boxes.

A box has `score`, `x`, `y`, `width` and `height`. An animal has its `detection_id`, and others their `kind`.
"""


def classify_stored_images(
    classify: ClassifyFunction, chunk: ImageChunk, model_name: str | None = None
) -> BatchRows:
    """Return the rows of `classify`, with each `boxes_id` and `detection_id` as it is stored.

    Args:
        model_name: None selects the classifier's default.
    """
    rows = classify([_build_classifier_input(image, model_name) for image in chunk])
    boxes_ids = {image["image_id"]: image["boxes_id"] for image in chunk}

    def restore_boxes_ids(table: pa.Table) -> pa.Table:
        stored_ids = [boxes_ids[image_id] for image_id in table["image_id"].to_pylist()]
        return replace_column(table, "boxes_id", pa.array(stored_ids, pa.string()))

    # The classifier returns an image's animals in the order in which it got them.
    remaining_animals = {
        image["image_id"]: (box for box in image["boxes"] or () if "detection_id" in box) for image in chunk
    }
    detection_ids = [
        next(remaining_animals[image_id])["detection_id"]
        for image_id in rows.detections["image_id"].to_pylist()
    ]
    detections = replace_column(rows.detections, "detection_id", pa.array(detection_ids, pa.string()))
    return replace(
        rows, predictions=restore_boxes_ids(rows.predictions), detections=restore_boxes_ids(detections)
    )


def _build_classifier_input(image: Row, model_name: str | None) -> IdentifiedRecord:
    boxes = None
    if image["boxes"] is not None:
        boxes = tuple(
            Box(box.get("kind", "animal"), box["score"], box["x"], box["y"], box["width"], box["height"])
            for box in image["boxes"]
        )
    record = ImageRecord(deployment="", source=image["image_id"], data=image["bytes"], boxes=boxes)
    return IdentifiedRecord(ImageId(image["image_id"]), record, model_name=model_name)
