"""Instruments' files through the whole pipeline into counts, also when they arrive in parts or twice."""

import shutil

import pytest

from infra.simulated_files import write_camera_card, write_detector_file, write_ecotaxa_table, write_ifcb_bin
from taxastream.catalog.samples import edit_samples
from taxastream.catalog.taxa import describe_labels
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.label_store import store_labels
from taxastream.survey import Selection, Survey
from tests.support.environment import get_sample_path
from tests.support.pipeline import classify_path, sum_counts_over_taxa
from tests.support.sources import copy_reviewed_package
from tests.support.tables import declare_deployment, open_repositories, query_rows

EXIF_TIME = "2024:05:01 10:00:00"
PACKAGE_DEPLOYMENT = "62c200a9"
ANIMAL_CATEGORY = 1
PERSON_CATEGORY = 2

pytestmark = pytest.mark.usefixtures("fake_backend")


def remove_remote_media_rows(package_directory):
    """Make a Camtrap DP package complete, by dropping the media that it only links to."""
    media_path = package_directory / "media.csv"
    local_lines = [line for line in media_path.read_text().splitlines() if "https:" not in line]
    media_path.write_text("\n".join(local_lines))


def read_overall_counts(workspace):
    return Survey(workspace).counts(Selection(by="all"), sparse=True).to_pylist()


def test_ifcb_bins_give_images_per_litre_without_bead_runs_or_incomplete_bins(workspace, tmp_path):
    bins_directory = tmp_path / "bins"
    write_ifcb_bin(bins_directory, "D20240501T100000_IFCB001", 3)
    write_ifcb_bin(bins_directory, "D20240501T110000_IFCB001", 0)
    write_ifcb_bin(bins_directory, "D20240501T120000_IFCB001", 5, "runType: BEADS")
    write_ifcb_bin(bins_directory, "D20240503T100000_IFCB001", 0)
    roi_path = write_ifcb_bin(bins_directory, "D20240504T100000_IFCB001", 2).with_suffix(".roi")
    complete_data = roi_path.read_bytes()
    truncated_data = complete_data[:100]
    earlier_days = [
        ("lake", "2024-05-01", 0.008, 3, 375),
        ("lake", "2024-05-02", None, None, None),
        ("lake", "2024-05-03", 0.004, 0, 0),
    ]

    roi_path.write_bytes(truncated_data)
    classify_path(workspace, bins_directory)
    assert sum_counts_over_taxa(workspace, "effort") == earlier_days

    for data in (complete_data, truncated_data):
        roi_path.write_bytes(data)
        classify_path(workspace, bins_directory)
        assert sum_counts_over_taxa(workspace, "effort") == [
            *earlier_days,
            ("lake", "2024-05-04", 0.004, 2, 500),
        ]
    assert len(query_rows(workspace, "FROM samples")) == 5


def test_fractions_weight_their_images_and_depth_layers_stay_separate(workspace, tmp_path):
    large_object = {"acq_id": "large", "acq_sub_part": 2}
    small_object = {"acq_id": "small", "acq_sub_part": 32}
    deep_layer = {"sample_id": "deep", "object_depth_min": 50, "object_depth_max": 100}
    deep_object = {"acq_id": "all", "acq_sub_part": 4, **deep_layer}
    objects = [large_object, small_object, small_object, deep_object]
    table_path = write_ecotaxa_table(
        tmp_path / "net", objects, sample_tot_vol=2, object_depth_min=0, object_depth_max=50
    )
    shallow_totals = ("lake", "2024-05-01", 0, 2000, 3, 66 / 2000)
    deep_totals = ("lake", "2024-05-01", 50, 2000, 1, 4 / 2000)

    classify_path(workspace, table_path)
    assert sum_counts_over_taxa(workspace, "depth_min_m", "effort") == [shallow_totals, deep_totals]
    assert [period for _, period, *_ in sum_counts_over_taxa(workspace, by="sample")] == ["net", "deep"]

    edit_samples(open_repositories(workspace), ["net/small"], None, {"excluded": "spilt"})
    classify_path(workspace, table_path)
    assert sum_counts_over_taxa(workspace, "depth_min_m", "effort") == [deep_totals]


def test_repeated_acquisitions_add_their_imaged_volumes(workspace, tmp_path):
    volumes = {"sample_concentrated_sample_volume": 100, "sample_total_volume": 50}
    for acquisition, imaged_volume in (("a", 1), ("b", 3)):
        columns = {"acq_id": acquisition, "acq_imaged_volume": imaged_volume, **volumes}
        table_path = write_ecotaxa_table(tmp_path / acquisition, [{"object_id": acquisition}], **columns)
        classify_path(workspace, table_path)
    assert sum_counts_over_taxa(workspace) == [("lake", "2024-05-01", 2, 2 * 100 / 4 / 50)]


def test_label_that_is_validated_later_reaches_the_stored_image(workspace, tmp_path):
    for status in ("predicted", "validated", "validated"):
        annotation = {"object_annotation_status": status, "object_annotation_category": "Calanus"}
        classify_path(workspace, write_ecotaxa_table(tmp_path / "net", [annotation]))
    assert query_rows(workspace, "SELECT label FROM labels") == [{"label": "Calanus"}]
    assert Survey(workspace).counts(sparse=True)["taxon"].to_pylist() == ["Calanus"]


def test_image_that_arrives_before_its_table_counts_once(workspace, tmp_path):
    table_path = write_ecotaxa_table(tmp_path / "net", [{}, {}])
    classify_path(workspace, tmp_path / "net" / "o0.jpg")
    [loose_image] = query_rows(workspace, "SELECT image_id FROM predictions")
    store_labels(Workspace.open(workspace), {loose_image["image_id"]: [PersonLabel("Calanus")]}, "import")

    classify_path(workspace, table_path)

    assert sum_counts_over_taxa(workspace) == [("lake", "2024-05-01", 2, None)]
    labelled_rows = query_rows(workspace, "SELECT source FROM predictions JOIN labels USING (image_id)")
    assert labelled_rows == [{"source": "o0"}]


def test_corrected_table_moves_its_images_and_a_reused_sample_name_is_flagged(workspace, tmp_path):
    volumes = {"sample_tot_vol": 1, "acq_sub_part": 1}
    for date, sample_id in (("20240501", "nte"), ("20240601", "net")):
        columns = {"object_date": date, "sample_id": sample_id, **volumes}
        classify_path(workspace, write_ecotaxa_table(tmp_path / "a", [{}, {}], **columns))
    assert sum_counts_over_taxa(workspace) == [("lake", "2024-06-01", 2, 0.002)]

    other_table = write_ecotaxa_table(tmp_path / "b", [{"object_id": "x"}], object_date="20240701", **volumes)
    classify_path(workspace, other_table)
    assert sum_counts_over_taxa(workspace) == []


def test_flowcam_collage_that_arrives_before_its_list_is_replaced_by_its_objects(workspace, tmp_path):
    [list_path] = get_sample_path("formats/flowcam").rglob("*.lst")
    excluded_files = shutil.ignore_patterns("*.lst", "*_bin.tif")
    run_directory = shutil.copytree(list_path.parent, tmp_path / "run", ignore=excluded_files)
    assert classify_path(workspace, run_directory).classified_count == 1

    (run_directory / list_path.name).write_text("\n".join(list_path.read_text().splitlines()[:70]))
    classify_path(workspace, run_directory)
    assert [count for _, _, count, _ in sum_counts_over_taxa(workspace)] == [3]


@pytest.mark.parametrize("detector_arrival", ["with the card", "later", "after the card is erased"])
def test_animal_boxes_are_classified_and_other_frames_get_the_detector_label(
    workspace, tmp_path, detector_arrival
):
    card_directory = write_camera_card(tmp_path / "card", [EXIF_TIME] * 4)
    if detector_arrival != "with the card":
        classify_path(workspace, card_directory)
    detections = {
        "IMG0.JPG": [(ANIMAL_CATEGORY, 0.9), (ANIMAL_CATEGORY, 0.5), (ANIMAL_CATEGORY, 0.05)],
        "IMG1.JPG": [(ANIMAL_CATEGORY, 0.1)],
        "IMG2.JPG": [(PERSON_CATEGORY, 0.9)],
    }
    detector_path = write_detector_file(card_directory / "md.json", detections)
    if detector_arrival == "after the card is erased":
        for frame_path in card_directory.glob("*.JPG"):
            frame_path.unlink()
    input_path = card_directory if detector_arrival == "with the card" else detector_path

    classify_path(workspace, input_path)

    assert classify_path(workspace, input_path).classified_count == 0
    query = """
        SELECT label IN ('empty', 'human') AS has_detector_label, agreement IS NULL AS has_no_agreement,
               members_run > 0 AS has_model_run,
               (SELECT count(*) FROM detections WHERE image_id = predictions.image_id) AS box_count
        FROM predictions ORDER BY source"""
    assert [tuple(row.values()) for row in query_rows(workspace, query)] == [
        (False, False, True, 2),
        (True, True, False, 0),
        (True, True, False, 0),
        (False, False, True, 0),
    ]

    write_detector_file(detector_path, detections | {"IMG0.JPG": [(ANIMAL_CATEGORY, 0.8)]})
    classify_path(workspace, detector_path)
    assert query_rows(workspace, "SELECT score, x FROM detections") == [{"score": 0.8, "x": 0}]


def test_detector_file_of_another_camera_changes_nothing(workspace, tmp_path):
    classify_path(workspace, write_camera_card(tmp_path / "c1" / "DCIM", [EXIF_TIME, "2024:05:01 23:30:00"]))
    for camera, expected_count in (("c2", 0), ("c1", 1)):
        detector_path = write_detector_file(tmp_path / "md.json", {f"D:/survey/{camera}/DCIM/IMG0.JPG": []})
        assert classify_path(workspace, detector_path).classified_count == expected_count


def test_package_declares_its_deployments_and_has_rates_only_when_complete(workspace, tmp_path, caplog):
    package_directory = copy_reviewed_package(tmp_path / "package")

    classify_path(workspace, package_directory, None)

    [heron] = read_overall_counts(workspace)
    assert (heron["deployment"], heron["taxon"]) == (PACKAGE_DEPLOYMENT, "Ardea")
    assert (heron["count"], heron["events"], heron["abundance"]) == (10, 1, None)
    label_rows = describe_labels(Workspace.open(workspace)).to_pylist()
    assert [row["scientific_name"] for row in label_rows if row["label"] == "Ardea"] == ["Ardea"]
    assert "Frames that a package lists and that are missing" in caplog.text

    remove_remote_media_rows(package_directory)
    classify_path(workspace, package_directory, None)

    [heron] = read_overall_counts(workspace)
    assert heron["abundance"] == pytest.approx(100 / (22 + 2802 / 86400))


def test_card_joins_its_package_whose_dates_hold_under_any_utc_offset(workspace, tmp_path):
    package_directory = copy_reviewed_package(tmp_path / "package")
    remove_remote_media_rows(package_directory)
    observations_path = package_directory / "observations.csv"
    [heron_line] = [line for line in observations_path.read_text().splitlines() if "7ab33b3a_1" in line]
    with observations_path.open("a") as file:
        file.write(heron_line.replace("Ardea", "Vulpes vulpes").replace("11:44:15Z", "11:44:35Z") + "\n")

    declare_deployment(workspace, PACKAGE_DEPLOYMENT, model="default")
    classify_path(workspace, package_directory / "media", PACKAGE_DEPLOYMENT)
    classify_path(workspace, package_directory, None)
    declare_deployment(workspace, PACKAGE_DEPLOYMENT, utc_offset="+10")

    totals = [(row["taxon"], row["count"], round(row["effort"])) for row in read_overall_counts(workspace)]
    assert totals == [("Ardea", 10, 22), ("Vulpes vulpes", 1, 22)]
    start_rows = query_rows(workspace, f"SELECT start FROM deployments WHERE name = '{PACKAGE_DEPLOYMENT}'")
    assert start_rows == [{"start": "2021-03-28T06:38:18"}]
