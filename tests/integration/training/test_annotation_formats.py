"""Training examples from EcoTaxa exports, COCO Camera Traps files and Camtrap DP packages."""

import json
from collections import Counter

import numpy as np
from PIL import Image

from infra.simulated_files import write_camera_card, write_ecotaxa_table
from taxastream.training.inputs import read_examples, read_training_inputs
from tests.support.environment import get_sample_path
from tests.support.sources import copy_reviewed_package, write_zip


def test_only_validated_ecotaxa_objects_become_examples(tmp_path):
    columns = ("object_annotation_status", "object_annotation_category", "object_annotation_hierarchy")
    annotations = [
        ("validated", "Calanus", "living>Calanus"),
        ("validated", "t1", "not-living>t1"),
        ("predicted", "egg", ""),
    ]
    export_directory = tmp_path / "export"
    write_ecotaxa_table(export_directory, [dict(zip(columns, cells, strict=True)) for cells in annotations])
    archive_path = write_zip(
        tmp_path / "export.zip", {file.name: file.read_bytes() for file in export_directory.iterdir()}
    )
    for data_path in (archive_path, export_directory):
        inputs = read_training_inputs([data_path])
        assert [(example.path.name, example.label, example.path.exists()) for example in inputs.train] == [
            ("o0.jpg", "Calanus", True),
            ("o1.jpg", "t1", True),
        ]
        assert inputs.taxonomy.non_living == {"t1"}


def test_real_coco_annotations_give_frames_and_square_crops():
    data_path = get_sample_path("formats/coco_camera_traps/serengeti")
    frames = read_examples(data_path)
    assert Counter((frame.label, frame.group) for frame in frames) == {
        ("hippopotamus", "E03/ASG0003041"): 2,
        ("hippopotamus", "E03/ASG0003042"): 2,
    }
    crops = [example for example in read_examples(data_path, include_boxes=True) if example.frame_path]
    assert [crop.frame_path for crop in crops] == [frame.path for frame in frames]
    assert np.ptp(Image.open(crops[0].path).size) <= 1


def test_real_camtrap_dp_annotations_give_frames(tmp_path):
    examples = read_examples(copy_reviewed_package(tmp_path / "package"))
    assert Counter(example.label for example in examples) == {"Ardea": 10}


def test_frame_with_two_species_is_no_example(tmp_path):
    write_camera_card(tmp_path / "images", [None, None])
    document = {
        "images": [{"id": index, "file_name": f"IMG{index}.JPG"} for index in (0, 1)],
        "categories": [{"id": 0, "name": "empty"}, {"id": 1, "name": "fox"}, {"id": 2, "name": "deer"}],
        "annotations": [
            {"image_id": image_id, "category_id": category_id}
            for image_id, category_id in [(0, 0), (1, 1), (1, 2)]
        ],
    }
    (tmp_path / "coco.json").write_text(json.dumps(document))
    examples = read_examples(tmp_path / "coco.json")
    assert [(example.path.name, example.label) for example in examples] == [("IMG0.JPG", "empty")]
