"""Boxes, screenings and frame matching for MegaDetector's files."""

import json
import tracemalloc

import pytest

from infra.simulated_files import write_camera_card, write_detector_file
from taxastream.domain.records import DetectionUpdate, ImageRecord, Screening
from taxastream.errors import UserError
from taxastream.sources.readers.megadetector import read_detections
from tests.support.sources import read_paths

V5_INFO = {"format_version": "1.4", "detector": "md_v5a.0.0.pt"}
STANDARD_CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}


def build_frame_entry(frame_path, categories_and_scores):
    detections = [
        {"category": category, "conf": score, "bbox": [0.1, 0.2, 0.3, 0.4]}
        for category, score in categories_and_scores
    ]
    return {"file": frame_path, "detections": detections}


def write_detector_json(directory, frame_entries, info=V5_INFO, **other_keys):
    file = directory / "detections.json"
    file.write_text(json.dumps({"images": frame_entries, "info": info, **other_keys}))
    return file


def read_frame_with_detections(
    directory, categories_and_scores, info=V5_INFO, categories=STANDARD_CATEGORIES
):
    write_camera_card(directory, [None])
    frame_entry = build_frame_entry("IMG0.JPG", categories_and_scores)
    write_detector_json(directory, [frame_entry], info, detection_categories=categories)
    _, [record] = read_paths(directory)
    return record


@pytest.mark.parametrize(
    ("categories_and_scores", "expected_kinds", "expected_screenings"),
    [
        ([("2", 0.19), ("2", 0.06)], [], [Screening("person", "detector", 0.19)]),
        ([("1", 0.9), ("3", 0.05)], ["animal"], [Screening("vehicle", "detector", 0.05)]),
        ([("1", 0.19), ("2", 0.049)], [], []),
        ([("2", 0.9), ("4", 0.9)], ["person", "animal"], [Screening("restricted", "detector", 0.9)]),
    ],
    ids=["weak person", "weak vehicle", "noise", "unlisted category"],
)
def test_box_below_threshold_becomes_screening(
    tmp_path, categories_and_scores, expected_kinds, expected_screenings
):
    record = read_frame_with_detections(tmp_path, categories_and_scores)
    assert [box.kind for box in record.boxes] == expected_kinds
    assert list(record.screenings) == expected_screenings


@pytest.mark.parametrize(
    ("info", "expected_scores"),
    [
        ({"format_version": "1.0"}, [0.85]),
        ({"detector": "megadetector_v3.pb"}, [0.85]),
        ({"detector": "md_v4.1.0.pb"}, [0.85]),
        ({"detector": "MDV5A"}, [0.85, 0.5]),
        ({"detector": "md_v1000.0.0-redwood.pt"}, [0.85, 0.5]),
        ({"detector_metadata": {"typical_detection_threshold": 0.1}}, [0.85, 0.5, 0.15]),
    ],
)
def test_default_threshold_depends_on_detector_version(tmp_path, info, expected_scores):
    record = read_frame_with_detections(tmp_path, [("1", 0.15), ("1", 0.5), ("1", 0.85)], info)
    assert [box.score for box in record.boxes] == expected_scores


def test_categories_are_resolved_by_name(tmp_path):
    categories = {"0": "Empty", "1": "deer", "2": "people", "3": "Cars"}
    detections = [(category, 0.9) for category in categories]
    record = read_frame_with_detections(tmp_path, detections, categories=categories)
    assert sorted(box.kind for box in record.boxes) == ["animal", "person", "vehicle"]
    assert record.has_person_category


def test_animal_box_classified_as_human_becomes_screening(tmp_path):
    frame_entry = build_frame_entry("a.jpg", [("1", 0.9)])
    frame_entry["detections"][0]["classifications"] = [["0", 0.7], ["1", 0.3]]
    write_detector_json(tmp_path, [frame_entry], classification_categories={"0": "human", "1": "deer"})
    _, [update] = read_paths(tmp_path)
    assert [box.kind for box in update.boxes] == ["animal"]
    assert update.screenings == (Screening("person", "detector", 0.7),)


def test_detector_without_person_category_is_marked(tmp_path):
    record = read_frame_with_detections(tmp_path, [], categories={"1": "fish"})
    assert record.boxes == ()
    assert record.has_person_category is False


def test_taxastream_export_is_not_read_as_detector_output(tmp_path):
    info = {"format_version": "1.4", "classifier": "taxastream 0.1.0", "detector": "unknown"}
    assert read_frame_with_detections(tmp_path, [], info).boxes is None


def test_frame_listed_twice_keeps_person_of_either_entry(tmp_path):
    write_detector_json(tmp_path, [build_frame_entry("a.jpg", [("2", 0.9)]), build_frame_entry("a.jpg", [])])
    _, [update] = read_paths(tmp_path)
    assert [box.kind for box in update.boxes] == ["person"]


def test_peak_memory_is_small_multiple_of_file_size(tmp_path):
    frame_entries = [build_frame_entry(f"card/IMG_{index:06}.JPG", [("1", 0.9)] * 5) for index in range(2000)]
    file = write_detector_json(tmp_path, frame_entries)
    tracemalloc.start()
    try:
        detections_by_path = read_detections(file, None)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(detections_by_path) == 2000
    assert peak_bytes < 4 * file.stat().st_size


@pytest.mark.parametrize("path_prefix", ["", "D:\\survey\\", "/mnt/survey/", "./"])
def test_boxes_attach_to_frame_of_matching_card(tmp_path, path_prefix):
    for seed, card_name in enumerate("ab"):
        write_camera_card(tmp_path / card_name, [None], seed)
    detector_file = write_detector_file(
        tmp_path / "md.json",
        {f"{path_prefix}a\\img0.jpg": [(1, 0.9), (1, 0.1)], f"{path_prefix}b/IMG0.JPG": []},
    )
    _, records = read_paths(tmp_path)
    assert [len(record.boxes) for record in records] == [1, 0]
    _, records = read_paths(tmp_path / "a", detector_file)
    assert [type(record) for record in records] == [ImageRecord, DetectionUpdate]


def test_newer_format_version_is_rejected(tmp_path):
    file = write_detector_file(tmp_path / "md.json", {})
    file.write_text(file.read_text().replace("1.4", "2.0"))
    with pytest.raises(UserError, match=r"has format.* 2.*Upgrade"):
        read_paths(file)
