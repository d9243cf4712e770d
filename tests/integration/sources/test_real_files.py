"""The readers on real instruments' files."""

import hashlib
import io
import json
from collections import Counter
from datetime import datetime
from functools import cache

import numpy as np
import pytest
from PIL import Image

from taxastream.domain.records import DetectionUpdate
from taxastream.media.decoding import decode_image
from taxastream.media.scale_bar import remove_footer
from taxastream.pipeline.identification import identify_record
from taxastream.sources.message import parse_header, serialize_header
from taxastream.sources.readers.megadetector import read_detections
from taxastream.sources.registry import read_capture_metadata
from tests.support.environment import get_sample_path
from tests.support.sources import copy_reviewed_package, read_paths


@cache
def read_real_records(relative_path):
    """Return (samples, inputs) of a path below `formats`. Tests share the result, and must not modify it."""
    return read_paths(get_sample_path(f"formats/{relative_path}"))


def load_expected_values(format_name):
    """Return the reference values of each sample file of a format, by the file's path."""
    directory = get_sample_path(f"formats/{format_name}")
    entries = json.loads((directory / "expected.json").read_text())
    return {directory / name: values for name, values in entries.items() if not name.startswith("_")}


def decode_pixels(record):
    return np.asarray(Image.open(io.BytesIO(record.data)))


def test_spc_names_give_time_and_object_number():
    for path, expected in load_expected_values("spc").items():
        metadata = read_capture_metadata(path.name, b"")
        assert metadata.time == datetime.fromisoformat(expected["utc"])
        assert metadata.object_number == f"{expected['frame']}-{expected['roi']}"


def test_camera_trap_frames_give_original_time():
    for path, expected in load_expected_values("camtrap_jpeg").items():
        metadata = read_capture_metadata(path.name, path.read_bytes())
        assert metadata.raw_time == expected.get("EXIF:DateTimeOriginal")


@pytest.mark.parametrize("directory_name", ["smhi", "whoi_new", "whoi_old"])
def test_ifcb_bins_match_reference_pixels_and_volume(directory_name):
    [expected] = [
        values for path, values in load_expected_values("ifcb").items() if path.parent.name == directory_name
    ]
    stitched_images = {
        number: image["gaps_infilled"] for number, image in expected.get("stitched", {}).items()
    }
    expected_images = expected["rois"] | stitched_images
    target_numbers = expected.get("targets_after_stitching", map(int, expected_images))

    [sample], records = read_real_records(f"ifcb/{directory_name}")

    assert {record.source: hashlib.sha256(decode_pixels(record)).hexdigest() for record in records} == {
        f"{sample.sample_id}_{number:05}": expected_images[str(number)]["sha256"] for number in target_numbers
    }
    assert sample.expected_images == len(records)
    assert sample.volume_ml == pytest.approx(expected.get("ml_header_formula", expected["ml_pyifcb_default"]))
    assert sample.started_at.isoformat() == expected["timestamp_utc"]
    assert identify_record(records[0]).metadata.time.isoformat() == expected["timestamp_utc"]


def test_ifcb_bins_without_images_are_flagged():
    samples, records = read_paths(
        *map(get_sample_path, ("formats/ifcb/syke_no_roi", "formats/ifcb/whoi_empty"))
    )
    assert [(sample.flag, sample.expected_images) for sample in samples] == [
        ("missing file", None),
        ("aborted", 0),
        (None, 0),
    ]
    assert samples[0].volume_ml == pytest.approx(3.3017, abs=1e-4)
    assert records == []


def test_stale_ifcb_gps_fix_is_ignored():
    samples, _ = read_real_records("ifcb/smhi_no_roi")
    assert [sample.latitude for sample in samples] == [None, None]


@pytest.mark.parametrize(
    ("path", "object_count", "image_count", "haul_count", "start_time", "depth_range_m", "pixel_um"),
    [
        ("zooscan_import", 8, 8, 2, "2014-04-20T04:20:00", (600, 1000), 10.6),
        ("uvp6_import/UVP6_example.zip", 15, 15, 1, "2020-02-05T11:18:23", (190, 195), 73),
        ("planktoscope_device", 40, 40, 1, "2026-03-04T08:30:00", (1, 10), 0.75),
        ("planktoscope_export", 7631, 0, 14, "2021-11-09T12:16:00", (1, 2), 0.86),
        ("tara_zooscan/export.tsv", 99, 0, 20, "2013-09-27T22:17:00", (0, 114), 10.6),
        ("tara_zooscan/import.tsv", 49, 0, 1, "2014-06-07T23:25:00", (0, 0.16), 10.6),
        ("ifcb_import", 2, 0, 2, "2023-09-15T09:38:04", (4, 4), 1 / 3.4),
    ],
)
def test_ecotaxa_tables_give_expected_samples(
    path, object_count, image_count, haul_count, start_time, depth_range_m, pixel_um
):
    samples, records = read_real_records(f"ecotaxa/{path}")
    assert sum(sample.expected_images for sample in samples) == object_count
    assert len(records) == image_count
    assert len({sample.haul for sample in samples}) == haul_count
    first_sample = samples[0]
    assert first_sample.started_at.isoformat() == f"{start_time}+00:00"
    assert (first_sample.depth_min_m, first_sample.depth_max_m) == depth_range_m
    assert first_sample.pixel_um == pytest.approx(pixel_um)
    assert first_sample.flag == (None if image_count else "missing file")
    assert None not in (first_sample.latitude, first_sample.longitude)


def test_ecotaxa_tables_give_volume_and_imaged_share():
    [net_sample, *_], _ = read_real_records("ecotaxa/tara_zooscan/export.tsv")
    assert (net_sample.volume_ml, net_sample.imaged_share) == (21e6, 1 / 16)
    [undiluted_sample, diluted_sample, *_], _ = read_real_records("ecotaxa/planktoscope_export")
    assert undiluted_sample.volume_ml == 346_913_000
    assert undiluted_sample.imaged_share == pytest.approx(1.9147 / 300)
    assert diluted_sample.imaged_share == pytest.approx(1.9147 * 8 / 250)


@pytest.mark.parametrize(
    ("path", "is_subset"),
    [
        ("planktoscope_export", False),
        ("planktoscope_device", False),
        ("tara_zooscan/import.tsv", False),
        ("uvp6_import/UVP6_example.zip", False),
        ("tara_zooscan/export.tsv", True),
    ],
)
def test_ecotaxa_table_is_subset_only_if_filtered(path, is_subset):
    samples, _ = read_real_records(f"ecotaxa/{path}")
    assert {sample.is_subset for sample in samples} == {is_subset}


@pytest.mark.parametrize(
    ("path", "min_footer_px", "max_footer_px"),
    [
        ("ecotaxa/zooscan_import", 16, 31),
        ("ecotaxa/planktoscope_device", 0, 0),
        ("flowcam", 0, 0),
        ("ifcb/whoi_new", 0, 0),
    ],
)
def test_only_scale_bars_are_cropped(path, min_footer_px, max_footer_px):
    _, records = read_real_records(path)
    for record in records:
        decoded = decode_image(record.data)
        width, height = decoded.full_size
        cropped_width, cropped_height = remove_footer(decoded, None).full_size
        assert cropped_width == width
        assert min_footer_px <= height - cropped_height <= max_footer_px


def test_flowcam_collage_is_cropped_into_particles():
    [sample], records = read_real_records("flowcam")
    assert (sample.expected_images, len(records)) == (506, 506)
    assert (sample.pixel_um, sample.volume_ml) == (1.813, None)
    [collage_file] = get_sample_path("formats/flowcam").rglob("*000001.tif")
    assert decode_pixels(records[1]).tobytes() == Image.open(collage_file).crop((61, 0, 106, 47)).tobytes()
    assert records[0].time.isoformat() == "2019-10-08T14:23:07.847000"


def test_camtrap_dp_packages_give_deployments_frames_and_person_labels(tmp_path):
    _, machine_labelled_records = read_real_records("camtrap_dp/example_1.0.2")
    assert {record.labels for record in machine_labelled_records} == {()}

    samples, records = read_paths(copy_reviewed_package(tmp_path / "package"))
    assert (len(samples), sum(sample.expected_images for sample in samples)) == (4, 423)
    label_counts = Counter((record.deployment, label.label) for record in records for label in record.labels)
    assert label_counts == {("62c200a9", "Ardea"): 10}
    assert records[0].time.isoformat() == "2021-04-11T20:43:09+01:00"

    samples, _ = read_real_records("camtrap_dp/legacy_mica")
    assert (len(samples), sum(sample.expected_images for sample in samples)) == (4, 283)


@pytest.mark.parametrize("path", ["camtrap_dp/example_1.0.2", "ecotaxa/uvp6_import", "flowcam", "ifcb"])
def test_every_record_round_trips_through_its_header(path):
    samples, inputs = read_real_records(path)
    for record in samples + inputs:
        assert parse_header(serialize_header(record), getattr(record, "data", b""), "") == record


def test_megadetector_file_gives_clamped_boxes():
    file = get_sample_path("formats/megadetector_json/md_v5/expected_output_DRAFT.json")

    def read_boxes_per_frame(threshold):
        update = DetectionUpdate("ridge", "frame.jpg")
        return [
            detections.attach_to_record(update).boxes
            for detections in read_detections(file, threshold).values()
        ]

    boxes_per_frame = read_boxes_per_frame(None)
    assert (len(boxes_per_frame), sum(map(len, boxes_per_frame))) == (31, 30)
    assert min(box.x for boxes in read_boxes_per_frame(0.001) for box in boxes) == 0
