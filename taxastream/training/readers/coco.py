"""Reads the frames and annotations of a COCO Camera Traps file."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from taxastream.domain.records import Box, PersonLabel, create_clamped_box
from taxastream.errors import UserError
from taxastream.sources.files import find_file_within, read_file_head, read_json
from taxastream.sources.readers.camtrap_dp.frames import AnnotatedFrame
from taxastream.sources.registry import is_detector_file

_MAX_CANDIDATE_SUBDIRECTORIES = 20
# About this many paths are tried under each candidate root.
_PROBE_PATH_COUNT = 200


def is_coco_file(path: Path) -> bool:
    if path.suffix.lower() != ".json" or is_detector_file(path):
        return False
    file_head = read_file_head(path)
    return '"file_name"' in file_head or '"category_id"' in file_head


def read_coco_frames(path: Path) -> list[AnnotatedFrame]:
    document = read_json(path)
    try:
        return _parse_frames(document, path.parent)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"{path} is not in the COCO Camera Traps format ({type(error).__name__}: {error}). "
            "It needs images, categories and annotations."
        ) from error


def _parse_frames(document: Any, base_directory: Path) -> list[AnnotatedFrame]:
    labels_by_id = {str(category["id"]): str(category["name"]) for category in document["categories"]}
    annotations_by_image_id = defaultdict(list)
    for annotation in document["annotations"]:
        annotations_by_image_id[str(annotation["image_id"])].append(annotation)
    images = document["images"]
    image_paths = _resolve_image_paths(base_directory, [str(image["file_name"]) for image in images])
    frames = []
    for image, image_path in zip(images, image_paths, strict=True):
        annotations = [
            (PersonLabel(labels_by_id[str(annotation["category_id"])]), _parse_box(annotation, image))
            for annotation in annotations_by_image_id[str(image["id"])]
        ]
        frames.append(
            AnnotatedFrame(
                deployment=str(image.get("location", "")),
                file=image_path,
                time=None,
                event_id=str(image.get("seq_id", "")),
                annotations=annotations,
            )
        )
    return frames


def _parse_box(annotation: dict[str, Any], image: dict[str, Any]) -> Box | None:
    """Return the annotation's box in relative coordinates, or None if it has no usable one."""
    if annotation.get("bbox_relative"):
        return create_clamped_box("animal", 1, *annotation["bbox_relative"])
    if not (annotation.get("bbox") and image.get("width") and image.get("height")):
        return None
    x_px, y_px, width_px, height_px = map(float, annotation["bbox"])
    image_width_px = float(image["width"])
    image_height_px = float(image["height"])
    return create_clamped_box(
        "animal",
        1,
        x_px / image_width_px,
        y_px / image_height_px,
        width_px / image_width_px,
        height_px / image_height_px,
    )


def _resolve_image_paths(base_directory: Path, file_names: Sequence[str]) -> list[Path | None]:
    """Return the file for each of `file_names`, or None where there is none.

    The format does not say what its paths are relative to. So choose the root directory, and the number of
    leading components to drop, that find the most files while keeping the paths distinct.
    """
    split_paths = [PureWindowsPath(file_name).parts for file_name in file_names]
    subdirectories = sorted(filter(Path.is_dir, base_directory.iterdir()))
    roots = [base_directory, *subdirectories[:_MAX_CANDIDATE_SUBDIRECTORIES]]
    distinct_path_count = len(set(split_paths))
    candidates = [
        (root, dropped_count)
        for dropped_count in range(min(map(len, split_paths), default=1))
        if len({parts[dropped_count:] for parts in split_paths}) == distinct_path_count
        for root in roots
    ]
    probe_paths = split_paths[:: max(1, len(split_paths) // _PROBE_PATH_COUNT)]

    def count_found_probes(candidate: tuple[Path, int]) -> int:
        return sum(path is not None for path in _find_files_under_root(probe_paths, *candidate))

    best_candidate = max(candidates, key=count_found_probes, default=(base_directory, 0))
    return _find_files_under_root(split_paths, *best_candidate)


def _find_files_under_root(
    split_paths: Sequence[tuple[str, ...]], root: Path, dropped_component_count: int
) -> list[Path | None]:
    return [find_file_within(root, "/".join(parts[dropped_component_count:])) for parts in split_paths]
