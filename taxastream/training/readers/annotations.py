"""Turns annotation files into examples. This is the registry of the formats that training accepts."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from taxastream.core.logging import logger, warn_with_examples
from taxastream.errors import BadImageError
from taxastream.media.decoding import decode_box_crops
from taxastream.sources.archives import write_temporary_file
from taxastream.sources.files import read_image_bytes
from taxastream.sources.readers.camtrap_dp.frames import AnnotatedFrame, read_frames
from taxastream.sources.readers.camtrap_dp.tables import is_package_descriptor
from taxastream.sources.readers.ecotaxa.table import is_ecotaxa_table, read_objects
from taxastream.training.examples import Example
from taxastream.training.readers.coco import is_coco_file, read_coco_frames

ANNOTATION_FORMATS_TEXT = (
    "an EcoTaxa export with validated objects and their images, COCO Camera Traps or Camtrap DP"
)
# A box is decoded at this size or more, and saved at no more than twice this size.
_CROP_SIZE_PX = 320


def is_annotation_file(path: Path) -> bool:
    return is_ecotaxa_table(path) or is_package_descriptor(path) or is_coco_file(path)


def read_annotated_examples(annotation_path: Path, *, include_boxes: bool) -> Iterator[Example]:
    """Yield the file's labelled images. With `include_boxes`, also yield a crop of each labelled box."""
    if is_ecotaxa_table(annotation_path):
        return _read_ecotaxa_examples(annotation_path)
    read_file_frames = read_frames if is_package_descriptor(annotation_path) else read_coco_frames
    frames = read_file_frames(annotation_path)
    return _convert_frames_to_examples(frames, annotation_path.name, include_boxes=include_boxes)


def _read_ecotaxa_examples(table_path: Path) -> Iterator[Example]:
    ids_without_image = []
    unvalidated_count = 0
    for row, *_ in read_objects(table_path):
        label = row.parse_validated_label()
        if label is None:
            unvalidated_count += 1
        elif image_path := row.find_image():
            yield Example(image_path, label.label, group=row["sample id"] or None, hierarchy=label.hierarchy)
        else:
            ids_without_image.append(row["object id"])
    if unvalidated_count:
        logger.info(f"Skipping {unvalidated_count:,} objects in {table_path.name} that are not validated.")
    warn_with_examples(
        ids_without_image, f"objects in {table_path.name} have no image; export them with images"
    )


def _convert_frames_to_examples(
    frames: Iterable[AnnotatedFrame], annotation_file_name: str, *, include_boxes: bool
) -> Iterator[Example]:
    """Yield each frame that has exactly one label, and with `include_boxes` the crops of every frame."""
    missing_file_count = 0
    multi_label_paths = []
    for frame in frames:
        labels = {label.label for label, _ in frame.annotations}
        if not labels:
            continue
        if frame.file is None:
            missing_file_count += 1
            continue
        group = f"{frame.deployment}/{frame.event_id}" if frame.event_id else None
        if len(labels) == 1:
            yield Example(frame.file, labels.pop(), group)
        else:
            multi_label_paths.append(str(frame.file))
        if include_boxes:
            yield from _crop_box_examples(frame, frame.file, group)
    if missing_file_count:
        logger.warning(
            f"Skipping {missing_file_count:,} labelled frames in {annotation_file_name} whose files are not "
            "in its directory."
        )
    warn_with_examples(multi_label_paths, "frames have several labels, and are not used whole")


def _crop_box_examples(frame: AnnotatedFrame, frame_path: Path, group: str | None) -> Iterator[Example]:
    """Yield an example for each labelled box of `frame`, written to a temporary JPEG file."""
    labelled_boxes = [(label.label, box) for label, box in frame.annotations if box]
    if not labelled_boxes:
        return
    bounds = [(box.x, box.y, box.width, box.height) for _, box in labelled_boxes]
    try:
        crops = decode_box_crops(read_image_bytes(frame_path), bounds, _CROP_SIZE_PX)
    except BadImageError:
        return  # The error is reported when the whole frame is read.
    for (label, _), crop in zip(labelled_boxes, crops, strict=True):
        jpeg_buffer = io.BytesIO()
        crop.image.thumbnail((2 * _CROP_SIZE_PX, 2 * _CROP_SIZE_PX))
        crop.image.save(jpeg_buffer, "JPEG", quality=95)
        yield Example(write_temporary_file(jpeg_buffer.getvalue(), ".jpg"), label, group, frame_path)
