"""A detector's results in a form that is independent of its file format, and their matching to frames."""

from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Literal

from taxastream.domain.records import (
    CAMERA,
    MAX_BOXES,
    AnyInputRecord,
    Box,
    BoxKind,
    Screening,
    ScreeningResult,
    create_clamped_box,
)
from taxastream.sources.files import PathIndex, normalize_path

MIN_SCREENING_SCORE = 0.05
"""Detectors' conservative threshold. A box with a lower score is not evidence of a person."""
_VALUES_PER_BOX = 6

Category = BoxKind | Literal["empty", "unlisted"]


@dataclass(frozen=True, slots=True)
class DetectorProfile:
    """What all frames of one detector file share."""

    categories: list[Category]
    threshold: float
    has_person_category: bool


@dataclass(frozen=True, slots=True)
class FrameDetections:
    """One frame's boxes. They stay packed until they are used, because a file may hold millions."""

    profile: DetectorProfile
    packed_boxes: array[float]
    """For each box: the index into `profile.categories`, score, x, y, width and height."""

    def attach_to_record(self, record: AnyInputRecord) -> AnyInputRecord:
        """Return `record` with these boxes and screenings. With no image bytes, it is a `DetectionUpdate`."""
        boxes, screenings = self._unpack_boxes()
        # People sort first, so that truncation never drops one from a crowded frame.
        boxes.sort(key=lambda box: (box.kind != "person", -box.score))
        if any(box.kind == "vehicle" for box in boxes[MAX_BOXES:]):
            screenings.append(Screening("vehicle", "detector"))
        boxed_record = replace(
            record,
            instrument=CAMERA,
            boxes=tuple(boxes[:MAX_BOXES]),
            screenings=(*record.screenings, *screenings),
            has_person_category=self.profile.has_person_category,
        )
        return boxed_record if record.data else boxed_record.replace_data(b"")

    def _unpack_boxes(self) -> tuple[list[Box], list[Screening]]:
        """Return the boxes that reach the threshold, and the privacy evidence that those do not convey."""
        boxes = []
        screening_scores: dict[ScreeningResult, float] = {}
        for category_index, score, *bounds in batched(self.packed_boxes, _VALUES_PER_BOX, strict=True):
            category = self.profile.categories[int(category_index)]
            if category == "empty":
                continue
            kind: BoxKind = "animal" if category == "unlisted" else category
            box = create_clamped_box(kind, score, *bounds) if score >= self.profile.threshold else None
            if box:
                boxes.append(box)

            result: ScreeningResult | None = None
            if category == "unlisted":  # It may be a person.
                result = "restricted"
            elif category != "animal" and not box:
                result = category
            if result and score >= MIN_SCREENING_SCORE:
                screening_scores[result] = max(screening_scores.get(result, 0), min(score, 1))
        return boxes, [Screening(result, "detector", score) for result, score in screening_scores.items()]


class FrameMatcher[Item]:
    """Matches the frame paths of a detector file to (file, item) pairs from any number of cards."""

    def __init__(self, frames: Iterable[tuple[Path, Item]]) -> None:
        self._frames_by_path = {normalize_path(str(file)): (file, item) for file, item in frames}

    def match_paths(
        self, frame_paths: Collection[str], detector_directory: Path
    ) -> dict[str, tuple[Path, Item]]:
        """Return the (file, item) of each of `frame_paths` that identifies exactly one frame.

        File names repeat from card to card, so frames below `detector_directory` take precedence.
        """
        # A path is relative to the detector file's directory, or starts with one extra component.
        for dropped_component_count in (0, 1):
            full_paths = {
                path: normalize_path(f"{detector_directory}/{path.split('/', dropped_component_count)[-1]}")
                for path in frame_paths
            }
            matches = {
                path: self._frames_by_path[full_path]
                for path, full_path in full_paths.items()
                if full_path in self._frames_by_path
            }
            if matches and (not dropped_component_count or len(set(full_paths.values())) == len(full_paths)):
                return matches
        return self._match_path_suffixes(frame_paths, detector_directory)

    def _match_path_suffixes(
        self, frame_paths: Collection[str], detector_directory: Path
    ) -> dict[str, tuple[Path, Item]]:
        candidates = {path: self._suffix_index.find_by_suffix(path) for path in frame_paths}
        local_candidates = {
            path: [(file, item) for file, item in frames if file.is_relative_to(detector_directory)]
            for path, frames in candidates.items()
        }
        if any(local_candidates.values()):
            candidates = local_candidates
        return {path: frames[0] for path, frames in candidates.items() if len(frames) == 1}

    @cached_property
    def _suffix_index(self) -> PathIndex[tuple[Path, Item]]:
        return PathIndex(self._frames_by_path.items())
