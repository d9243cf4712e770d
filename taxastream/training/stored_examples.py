"""Turns stored images into training examples, by writing them to temporary files."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from taxastream.catalog.direct_labels import DirectLabel
from taxastream.core.logging import warn_with_examples
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.embeddings.regions import PredictionSnapshot, read_boxes, select_images_with_regions
from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_box_crops, encode_png
from taxastream.media.hashing import compute_content_hash
from taxastream.sources.archives import write_temporary_file
from taxastream.storage.repositories.images import read_stored_images
from taxastream.storage.schemas import Row
from taxastream.training.examples import Example


@dataclass(frozen=True)
class StoredExample:
    example: Example
    image_id: ImageId
    instrument: str | None
    content_hashes: set[str]
    """Of the original, and of the stored copy, which may be reduced."""


def write_stored_examples(
    workspace: Workspace, model_name: str, labels_by_id: Mapping[str, DirectLabel], input_px: int
) -> list[StoredExample]:
    """Return an example for each of the labelled images that is of `model_name`, in a reproducible order.

    A frame is represented by its highest-scoring animal box. One in which a detector found none is left out.
    """
    rows = PredictionSnapshot(workspace).read_by_ids(labels_by_id, extra_columns=["instrument", "source"])
    predictions_by_id = {
        row["image_id"]: row
        for row in select_images_with_regions(rows).to_pylist()
        if row["model_name"] == model_name
    }
    stored_examples = list(_iterate_stored_examples(workspace, predictions_by_id, labels_by_id, input_px))
    missing_ids = predictions_by_id.keys() - {stored.image_id for stored in stored_examples}
    warn_with_examples(sorted(missing_ids), "labelled images have expired or are damaged, and are left out")
    return sorted(stored_examples, key=lambda stored: (stored.example.path.name, stored.image_id))


def _iterate_stored_examples(
    workspace: Workspace,
    predictions_by_id: Mapping[str, Row],
    labels_by_id: Mapping[str, DirectLabel],
    input_px: int,
) -> Iterator[StoredExample]:
    boxes_ids = {image_id: row["boxes_id"] for image_id, row in predictions_by_id.items() if row["boxes_id"]}
    boxes_by_image = read_boxes(workspace, boxes_ids)
    for image_row in read_stored_images(workspace, predictions_by_id):
        image_id = ImageId(image_row["image_id"])
        image_bytes = image_row["bytes"]
        prediction = predictions_by_id[image_id]
        example = Example(
            write_temporary_file(image_bytes, ".img"),
            labels_by_id[image_id].label,
            hierarchy=labels_by_id[image_id].hierarchy,
            image_id=image_id,
            source=prediction["source"],
            original_hash=image_row["content_hash"] if image_row["reduced"] else None,
        )
        with suppress(BadImageError):
            if image_id in boxes_by_image:
                example = _crop_to_best_box(example, image_bytes, boxes_by_image[image_id], input_px)
            content_hashes = {image_row["content_hash"], compute_content_hash(image_bytes)}
            yield StoredExample(example, image_id, prediction["instrument"], content_hashes)


def _crop_to_best_box(frame: Example, image_bytes: bytes, boxes: list[Row], input_px: int) -> Example:
    box = max(boxes, key=lambda row: row["score"])
    [crop] = decode_box_crops(image_bytes, [(box["x"], box["y"], box["width"], box["height"])], input_px)
    return replace(frame, path=write_temporary_file(encode_png(crop.image), ".png"), frame_path=frame.path)
