"""An export reveals no person, and no location of a sensitive taxon."""

import json
from datetime import UTC, datetime

from infra.simulated_files import write_camera_card, write_detector_file
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId, hash_deployment
from taxastream.domain.records import PersonLabel, Screening
from taxastream.exports import Privacy, export_camtrap_dp, export_dwca, export_ecotaxa, export_megadetector
from taxastream.exports.nonpublic_images import list_nonpublic_images
from taxastream.survey import Selection
from tests.support.exports import (
    DEER,
    FOX,
    RIDGE_FIELDS,
    classify_path,
    read_and_validate_camtrap_package,
    read_csv_rows,
    read_darwin_core_archive,
    read_ecotaxa_rows,
    read_zip_names_and_contents,
    store_daily_frames,
    store_detector_checks,
    store_human_labels,
    store_labels_by_source,
    store_net_sample,
    store_predictions_with_images,
    store_taxon,
)
from tests.support.tables import append_rows, declare_deployment


def export_and_list_media_files(workspace, output_directory, **options):
    """Return, by file name, whether a Camtrap DP export contains each frame's file and marks it public."""
    export_camtrap_dp(workspace, output_directory, **options)
    _, media, _ = read_and_validate_camtrap_package(output_directory)
    return {
        row["fileName"]: ((output_directory / row["filePath"]).exists(), row["filePublic"]) for row in media
    }


def test_frame_is_withheld_whoever_reports_a_person(ridge_workspace, tmp_path):
    person_box = {"kind": "person", "score": 0.9, "x": 0, "y": 0, "width": 1, "height": 1}
    frames = [
        ("2024-05-01T10:00", DEER),
        ("2024-05-02T10:00", DEER),
        ("2024-05-03T10:00", "hiker"),
        ("2024-05-04T10:00", DEER, {"other_boxes": [person_box]}),
        ("2024-05-05T10:00", DEER, {"boxes_id": "b"}),
    ]
    image_ids = store_predictions_with_images(ridge_workspace, "ridge", frames)
    public_id, labelled_later_id, predicted_id, _, cropped_id = image_ids
    detection = {
        "detection_id": "d",
        "image_id": cropped_id,
        "boxes_id": "b",
        "label": "person",
        "confidence": 1.0,
    }
    append_rows(ridge_workspace, "detections", [detection])
    store_human_labels(ridge_workspace, {public_id: [PersonLabel(DEER)]})
    before_last_labels = Selection(as_of=datetime.now(UTC))
    store_human_labels(
        ridge_workspace, {labelled_later_id: [PersonLabel("Human")], predicted_id: [PersonLabel(DEER)]}
    )

    for export, selection, expected_ids in [
        (export_dwca, Selection(), []),
        (export_camtrap_dp, Selection(), [public_id]),
        (export_ecotaxa, before_last_labels, [public_id]),
        (export_megadetector, Selection(), [public_id]),
    ]:
        plan = export(ridge_workspace, tmp_path / f"{export.__name__}.zip", selection)
        assert plan.withheld_frames == 4
        content = (
            plan.out.read_bytes() if export is export_megadetector else read_zip_names_and_contents(plan.out)
        )
        assert [image_id for image_id in image_ids if image_id.encode() in content] == expected_ids

    _, occurrences, _ = read_darwin_core_archive(tmp_path / "export_dwca.zip")
    assert [row["eventDate"][:10] for row in occurrences if row["occurrenceStatus"] == "present"] == [
        "2024-05-01"
    ]


def test_frames_that_may_show_a_person_are_copied_only_on_request(ridge_workspace, tmp_path):
    exif_times = ["2024:05:02 10:00:00", "2024:05:02 10:00:01", "2024:05:03 10:00:00", "2024:05:04 10:00:00"]
    card = write_camera_card(tmp_path / "card", exif_times)
    write_detector_file(card / "md.json", {"IMG0.JPG": [(2, 0.9)], "IMG1.JPG": [], "IMG2.JPG": []})
    classify_path(ridge_workspace, card, "ridge")

    assert export_and_list_media_files(ridge_workspace, tmp_path / "package") == {
        "IMG1.JPG": (False, False),
        "IMG2.JPG": (True, True),
        "IMG3.JPG": (False, False),
    }
    assert export_and_list_media_files(ridge_workspace, tmp_path / "package", media="all") == {
        "IMG1.JPG": (True, False),
        "IMG2.JPG": (True, True),
        "IMG3.JPG": (True, False),
    }


def test_only_public_frames_are_copied_and_weak_evidence_removes_no_animal(ridge_workspace, tmp_path):
    declare_deployment(ridge_workspace, "ridge", coordinate_uncertainty_m="7900")
    public_id, weak_deer_id, weak_blank_id, restricted_id, blank_id, unscreened_id = store_daily_frames(
        ridge_workspace, [DEER, DEER, "empty", DEER, "empty", "empty"]
    )
    weak_evidence = (Screening("person", "detector", 0.19),)
    store_detector_checks(
        ridge_workspace,
        {
            public_id: (),
            weak_deer_id: weak_evidence,
            weak_blank_id: weak_evidence,
            restricted_id: (Screening("restricted", "package"),),
            blank_id: (),
        },
    )

    plan = export_camtrap_dp(ridge_workspace, tmp_path / "camtrap")
    export_ecotaxa(ridge_workspace, tmp_path / "ecotaxa")
    export_megadetector(ridge_workspace, tmp_path / "md.json")
    export_camtrap_dp(ridge_workspace, tmp_path / "people", privacy=Privacy(include_people=True))

    assert {row["mediaID"]: row["filePublic"] for row in read_csv_rows(plan.out / "media.csv")} == {
        public_id: "true",
        weak_deer_id: "false",
        restricted_id: "false",
        blank_id: "true",
        unscreened_id: "false",
    }
    assert plan.withheld_frames == 1
    assert (
        sum(row["observationLevel"] == "event" for row in read_csv_rows(plan.out / "observations.csv")) == 3
    )
    assert read_csv_rows(plan.out / "deployments.csv")[0]["coordinateUncertainty"] == "7900"
    for image_directory in ("camtrap/media", "ecotaxa/images"):
        assert {path.stem for path in (tmp_path / image_directory).iterdir()} == {public_id, blank_id}
    assert {row["object_id"] for row in read_ecotaxa_rows(tmp_path / "ecotaxa")} == {public_id, blank_id}
    detector_frames = json.loads((tmp_path / "md.json").read_text())["images"]
    assert [frame["file"] for frame in detector_frames if not frame["detections"]] == [blank_id]

    observations = read_csv_rows(tmp_path / "people" / "observations.csv")
    assert {row["mediaID"]: row["observationType"] for row in observations}[weak_blank_id] == "unknown"
    exposed_images = list_nonpublic_images(Workspace.open(ridge_workspace), export_path=tmp_path / "people")
    assert exposed_images["image_id"].to_pylist() == [weak_deer_id, weak_blank_id, unscreened_id]


def test_person_outside_the_exported_dates_withholds_the_burst(ridge_workspace, tmp_path):
    frames = [
        ("2024-04-30T23:59:50", "human"),
        ("2024-05-01T00:00:10", DEER),
        ("2024-05-02T12:00:00", DEER),
        ("2024-05-02T23:59:50", DEER),
        ("2024-05-03T00:00:10", "human"),
    ]
    image_ids = store_predictions_with_images(ridge_workspace, "ridge", frames, instrument="camera")
    store_detector_checks(ridge_workspace, dict.fromkeys(image_ids, ()))

    selection = Selection(deployments=["ridge"], until=datetime(2024, 5, 3))
    plan = export_camtrap_dp(ridge_workspace, tmp_path / "package", selection)

    assert [row["filePublic"] for row in read_csv_rows(plan.out / "media.csv")] == ["false", "true", "false"]


def test_own_megadetector_export_is_no_person_check_and_its_class_1_is_not_animal(workspace, tmp_path):
    card = write_camera_card(tmp_path / "card", ["2024:05:02 10:00:00", "2024:05:03 10:00:00"])
    classify_path(workspace, card, "ridge")
    image_ids = list_nonpublic_images(Workspace.open(workspace))["image_id"].to_pylist()
    store_human_labels(workspace, {image_ids[0]: [PersonLabel("animal", is_inferred=True)]})

    plan = export_megadetector(workspace, card / "timelapse.json")
    classify_path(workspace, card, "ridge")

    assert list_nonpublic_images(Workspace.open(workspace))["status"].to_pylist() == ["unscreened"] * 2
    class_names = json.loads(plan.out.read_text())["classification_categories"]
    assert class_names["1"] == "asterionella"
    assert "animal" in class_names.values()


def test_nothing_reveals_the_location_of_a_sensitive_taxon(field_workspace, tmp_path):
    declare_deployment(field_workspace, "Badger wood east", **RIDGE_FIELDS | {"latitude": "46.12399"})
    # The taxon is marked after this time, and was seen after this day.
    before_sighting = Selection(as_of=datetime.now(UTC), until=datetime(2024, 5, 3))
    store_labels_by_source(field_workspace, {"o4": "lynx", "IMG5": "Lynx lynx"})
    store_taxon(field_workspace, "lynx", scientific_name="Lynx lynx", sensitive=True)
    secrets = ["46.12", "7.98", "43.21", "7.65", "Badger", "Secret", "ridge", "IMG", hash_deployment("ridge")]

    for export, selection in [
        (export_dwca, before_sighting),
        (export_camtrap_dp, Selection()),
        (export_ecotaxa, Selection()),
    ]:
        plan = export(field_workspace, tmp_path / f"{export.__name__}.zip", selection)
        assert plan.blurred
        # The dataset's title has this word.
        content = read_zip_names_and_contents(plan.out).replace(b"ridges", b"")
        assert [secret for secret in secrets if secret.encode() in content] == []

    jpeg_signature = b"\xff\xd8"
    assert jpeg_signature not in read_zip_names_and_contents(tmp_path / "export_camtrap_dp.zip")
    events, _, _ = read_darwin_core_archive(tmp_path / "export_dwca.zip")
    assert {(row["decimalLatitude"], row["coordinateUncertaintyInMeters"]) for row in events} == {
        ("46.1", "7872"),
        ("-43.2", "7872"),
        ("58.5", ""),
        ("47.5", ""),
    }


def test_ecotaxa_gets_no_frame_and_no_name_hash_of_a_blurred_deployment(ridge_workspace, tmp_path):
    store_detector_checks(ridge_workspace, dict.fromkeys(store_daily_frames(ridge_workspace, [FOX]), ()))
    [plankton_id] = store_net_sample(ridge_workspace, labels=[FOX])
    store_taxon(ridge_workspace, FOX, sensitive=True)

    plan = export_ecotaxa(ridge_workspace, tmp_path / "out", Selection(deployments=["ridge", "bay"]))

    [row] = read_ecotaxa_rows(plan.out)
    base_id = plankton_id.removesuffix(f"-{hash_deployment('bay')}")
    assert (row["object_id"], row["object_taxastream_id"]) == (base_id, base_id)
    assert [path.name for path in (plan.out / "images").iterdir()] == [f"{base_id}.jpg"]


def test_copies_of_a_frame_under_two_blurred_deployments_get_distinct_media_ids(ridge_workspace, tmp_path):
    declare_deployment(ridge_workspace, "slope", **RIDGE_FIELDS)
    original_id = ImageId(store_daily_frames(ridge_workspace, [FOX])[0])
    copied_frame = ("2024-05-01T12:00", FOX, {"image_id": original_id.with_deployment("slope")})
    store_predictions_with_images(ridge_workspace, "slope", [copied_frame], instrument="camera")
    store_taxon(ridge_workspace, FOX, sensitive=True)

    plan = export_camtrap_dp(ridge_workspace, tmp_path / "package")

    media_ids = {row["mediaID"] for row in read_csv_rows(plan.out / "media.csv")}
    assert [ImageId(media_id).base_id for media_id in media_ids] == [original_id.base_id] * 2
    assert media_ids.isdisjoint({original_id, original_id.with_deployment("slope")})
