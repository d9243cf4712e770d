"""MegaDetector's JSON output, which lists the boxes that it found in each frame."""

import math
import posixpath
import re
from array import array
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from taxastream.core.logging import logger
from taxastream.domain.label_kinds import infer_label_kind
from taxastream.errors import UserError, check_format_version
from taxastream.sources.detections import MIN_SCREENING_SCORE, Category, DetectorProfile, FrameDetections
from taxastream.sources.files import read_file_head, read_json

_SUPPORTED_MAJOR_VERSION = 1
_THRESHOLD_SINCE_V5 = 0.2
_THRESHOLD_BEFORE_V5 = 0.8
_DETECTOR_BEFORE_V5 = re.compile(r"(^|md|detector)[_ -]?v?[234](?!\d)")
_STANDARD_CATEGORY_NAMES = {"1": "animal", "2": "person", "3": "vehicle"}
_EMPTY_CATEGORY = re.compile(r"empty|blank|nothing|background|none|no.?animal")
_VEHICLE_CATEGORY = re.compile(r"(vehicle|car|truck|bus|bicycle|bike|motorcycle|motorbike)s?")
# Distinguishes a species classifier's class ids from the detector's category ids.
_CLASS_ID_PREFIX = "class:"
# Every camera creates directories such as DCIM/100RECNX.
_STANDARD_CARD_DIRECTORY = re.compile(r"DCIM|\d{3}\w{5}", re.IGNORECASE)

type _PackedFrame = tuple[str, array[float]]


class _FramePacker:
    """Packs each frame as soon as it is parsed. As dictionaries, frames take 10 times the file's size."""

    def __init__(self) -> None:
        self.indexes_by_category_id: dict[str, int] = {}

    def pack_json_object(self, json_object: dict[str, Any]) -> _PackedFrame | dict[str, Any] | None:
        """Return (path, packed boxes) for a frame, None for a failed frame, and any other object as it is."""
        if "file" not in json_object:
            return json_object
        if json_object.get("detections") is None or json_object.get("failure"):
            return None
        packed_boxes = array("d")
        for detection in json_object["detections"]:
            category_index = self._assign_category_index(str(detection["category"]))
            x, y, width, height = detection["bbox"]
            packed_boxes.extend(map(float, (category_index, detection["conf"], x, y, width, height)))
            # A species classifier may have found a person in an animal's box. That is evidence without a box.
            for class_id, score in detection.get("classifications") or ():
                if min(score, detection["conf"]) >= MIN_SCREENING_SCORE:
                    class_index = self._assign_category_index(_CLASS_ID_PREFIX + str(class_id))
                    packed_boxes.extend((class_index, score, 0, 0, 0, 0))
        if math.isnan(sum(packed_boxes)):
            raise ValueError("a box or its confidence is NaN")
        return json_object["file"].replace("\\", "/"), packed_boxes

    def _assign_category_index(self, category_id: str) -> int:
        return self.indexes_by_category_id.setdefault(category_id, len(self.indexes_by_category_id))


def is_detector_file(file: Path) -> bool:
    if file.suffix.lower() != ".json":
        return False
    head = read_file_head(file)
    return '"detections"' in head or '"detection_categories"' in head


def read_detections(file: Path, threshold: float | None) -> dict[str, FrameDetections]:
    """Return the detections by relative frame path, without the frames on which the detector failed.

    Args:
        threshold: The lowest score of a box. If None, the typical one for the file's detector.
    """
    packer = _FramePacker()
    try:
        document = read_json(file, packer.pack_json_object)
        info = document.get("info") or {}
        if major_version := re.match(r"\d+", str(info.get("format_version"))):
            check_format_version(file, int(major_version[0]), _SUPPORTED_MAJOR_VERSION)
        if str(info.get("classifier")).startswith("taxastream"):
            logger.info(f"Skipping {file}: it is an export of taxastream, and not a detector's output.")
            return {}
        category_names = document.get("detection_categories") or _STANDARD_CATEGORY_NAMES
        class_names = document.get("classification_categories") or {}
        profile = DetectorProfile(
            categories=[
                _resolve_category(category_id, category_names, class_names)
                for category_id in packer.indexes_by_category_id
            ],
            threshold=threshold or _infer_score_threshold(file, info),
            has_person_category=any(
                _resolve_category(category_id, category_names, class_names) == "person"
                for category_id in category_names
            ),
        )
        detections_by_path = _merge_repeated_frames(filter(None, document["images"]), profile)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{file} is not in MegaDetector's format ({type(error).__name__}: {error}). "
            "Run the detector again."
        ) from error
    absolute_paths = [path for path in detections_by_path if path.startswith("/") or path[1:3] == ":/"]
    relative_paths = _make_paths_relative(absolute_paths)
    return {
        relative_paths.get(path, path).removeprefix("./"): detections
        for path, detections in detections_by_path.items()
    }


def _merge_repeated_frames(
    frames: Iterable[_PackedFrame], profile: DetectorProfile
) -> dict[str, FrameDetections]:
    """A merged file may list a frame twice, and neither entry may hide a person in the other."""
    detections_by_path: dict[str, FrameDetections] = {}
    for path, packed_boxes in frames:
        previous_entry = detections_by_path.get(path)
        if previous_entry and previous_entry.packed_boxes != packed_boxes:
            packed_boxes = previous_entry.packed_boxes + packed_boxes
        detections_by_path[path] = FrameDetections(profile, packed_boxes)
    return detections_by_path


def _resolve_category(
    category_id: str, category_names: dict[str, Any], class_names: dict[str, Any]
) -> Category:
    """Map an id to a category by its name. Of a species classifier's classes, only people matter."""
    if category_id.startswith(_CLASS_ID_PREFIX):
        class_name = str(class_names.get(category_id.removeprefix(_CLASS_ID_PREFIX)))
        return "person" if infer_label_kind(class_name) == "human" else "empty"
    name = category_names.get(category_id) or _STANDARD_CATEGORY_NAMES.get(category_id)
    if name is None:
        return "unlisted"
    name = str(name).strip().lower()
    if infer_label_kind(name) == "human":
        return "person"
    if _VEHICLE_CATEGORY.fullmatch(name):
        return "vehicle"
    return "empty" if _EMPTY_CATEGORY.fullmatch(name) else "animal"


def _infer_score_threshold(file: Path, info: dict[str, Any]) -> float:
    metadata = info.get("detector_metadata") or {}
    if stated_threshold := metadata.get("typical_detection_threshold"):
        return float(stated_threshold)
    if detector_name := metadata.get("megadetector_version") or info.get("detector"):
        is_before_v5 = _DETECTOR_BEFORE_V5.search(str(detector_name).lower())
        return _THRESHOLD_BEFORE_V5 if is_before_v5 else _THRESHOLD_SINCE_V5
    logger.info(
        f"{file} names no detector, which in its format means MegaDetector v4, so the score threshold is "
        f"{_THRESHOLD_BEFORE_V5}. For a later detector, set `detection_threshold` and classify it again."
    )
    return _THRESHOLD_BEFORE_V5


def _make_paths_relative(absolute_paths: list[str]) -> dict[str, str]:
    """Map each path to one without the common leading directories, which exist on the detector's machine."""
    if not absolute_paths:
        return {}
    directories = {"/" + path.rpartition("/")[0] for path in absolute_paths}
    dropped_count = len(PurePosixPath(posixpath.commonpath(directories)).parts) - 1
    # Keep a directory above the standard ones, which do not tell cameras apart.
    split_directories = [directory.lstrip("/").split("/") for directory in directories]
    while dropped_count > 1 and all(
        len(components) == dropped_count or _STANDARD_CARD_DIRECTORY.fullmatch(components[dropped_count])
        for components in split_directories
    ):
        dropped_count -= 1
    return {path: "/".join(path.lstrip("/").split("/")[dropped_count:]) for path in absolute_paths}
