"""An export publishes no count, time, position or absence that is not known, and asks for what it lacks."""

import json
import shutil

import pytest

from infra.simulated_files import write_camera_card
from taxastream.catalog.samples import edit_samples, parse_sample_fields
from taxastream.core.workspace import Workspace
from taxastream.domain.records import UNREAD_VIDEO_REASON, PersonLabel, SampleRecord
from taxastream.exports import (
    IncompleteError,
    export_camtrap_dp,
    export_dwca,
    export_ecotaxa,
    export_megadetector,
)
from taxastream.pipeline.classifier import BatchClassifier
from taxastream.pipeline.identification import identify_record
from taxastream.sources.files import read_image_file
from taxastream.survey import Selection
from tests.support.commands import invoke_command
from tests.support.exports import (
    DATASET_TOML,
    DEER,
    FOX,
    RIDGE_FIELDS,
    SAMPLED_AT,
    classify_path,
    read_csv_rows,
    read_ecotaxa_rows,
    store_daily_frames,
    store_human_labels,
    store_net_sample,
    write_dataset_file,
)
from tests.support.tables import (
    append_rows,
    declare_deployment,
    open_repositories,
    open_repository,
    open_writer,
    query_rows,
    store_predictions,
    store_samples,
)

POSITION_FIELDS = {"latitude": "44.5", "longitude": "-111.2"}


def list_missing_requirements(export, workspace, output_path):
    """Run an export that must be refused, and return the subject of each entry of its `plan.missing`."""
    with pytest.raises(IncompleteError) as refusal:
        export(workspace, output_path)
    return [requirement.partition(":")[0] for requirement in refusal.value.plan.missing]


def test_everything_missing_is_listed_at_once_with_a_usable_template(workspace, tmp_path):
    store_predictions(
        workspace, "ridge", [("2024-05-01", DEER), ("2024-05-01", "human")], instrument="camera"
    )

    report = invoke_command(workspace, "export", "camtrap-dp", tmp_path / "out", should_succeed=False).stderr

    for expected_text in (
        "daphnia -> Daphnia",
        "withheld: 1",
        "sampling_design: give",
        "longitude of ridge",
        "end of ridge",
    ):
        assert expected_text in report
    template = report[report.index("# A template") :]
    write_dataset_file(workspace, template.replace('title = ""', 'title = "T"'))
    assert list_missing_requirements(export_dwca, workspace, tmp_path / "out") == [
        "description",
        "license",
        "a name or organization under [contact]",
        "latitude and longitude of ridge",
        "utc_offset of ridge",
    ]
    assert not (tmp_path / "out").exists()


def test_local_time_needs_its_offset_and_a_package_needs_a_license(workspace, tmp_path):
    fields_without_offset = {name: text for name, text in RIDGE_FIELDS.items() if name != "utc_offset"}
    declare_deployment(workspace, "ridge", **fields_without_offset)
    store_daily_frames(workspace, [DEER])
    write_dataset_file(workspace, DATASET_TOML.replace('license = "cc by 4.0"', ""))
    for export in (export_camtrap_dp, export_dwca):
        assert list_missing_requirements(export, workspace, tmp_path / "out") == [
            "license",
            "utc_offset of ridge",
        ]

    declare_deployment(workspace, "ridge", utc_offset="-07:00")
    write_dataset_file(workspace, DATASET_TOML.replace("cc by 4.0", "MIT"))
    plan = export_camtrap_dp(workspace, tmp_path / "out")

    assert read_csv_rows(plan.out / "media.csv")[0]["timestamp"] == "2024-05-01T12:00:00-07:00"
    profile = json.loads((plan.out / "datapackage.json").read_text())["profile"]
    assert profile == "https://raw.githubusercontent.com/tdwg/camtrap-dp/1.0/camtrap-dp-profile.json"


def test_run_date_and_unreadable_position_are_not_published(workspace, tmp_path):
    write_dataset_file(workspace)
    declare_deployment(workspace, "bay", **POSITION_FIELDS, utc_offset="-01:00")
    store_net_sample(workspace, is_analysis_time=True, latitude=0, longitude=0)

    assert list_missing_requirements(export_dwca, workspace, tmp_path / "dwca") == [
        "latitude and longitude of bay",
        "the collection time of net in bay",
    ]
    [row] = read_ecotaxa_rows(export_ecotaxa(workspace, tmp_path / "ecotaxa").out)
    assert (row["object_date"], row["object_lat"]) == ("", "")

    fields = parse_sample_fields({"started_at": "2024-04-20 09:00", "latitude": "45", "longitude": "-20"})
    edit_samples(open_repositories(workspace), ["net"], None, fields)
    plan = export_dwca(workspace, tmp_path / "dwca")

    [event] = read_csv_rows(plan.out / "event.csv")
    assert (event["eventDate"], event["decimalLatitude"]) == ("2024-04-20T09:00:00-01:00", "45")


def test_retimed_card_counts_once_and_the_plan_names_stored_duplicates(workspace, tmp_path, fake_backend):
    sheet_path = tmp_path / "sheet.csv"
    sheet_path.write_text("deployment,start,end\nridge,2024-05-01,2024-05-10\n")
    card = write_camera_card(tmp_path / "ridge", ["2024:05:02 10:00:00"])
    classify_path(workspace, card, "ridge")
    write_camera_card(card, ["2024:05:02 22:00:00", "2024:05:03 10:00:00"])

    assert "deployments fix-clock ridge" in invoke_command(workspace, "load", sheet_path).stderr
    assert len(query_rows(workspace, "FROM predictions")) == 2

    # Stored as release 0.1.0 did, with no check for duplicates.
    retimed_frame = identify_record(read_image_file(card / "IMG0.JPG", "ridge"))
    rows = BatchClassifier(Workspace.open(workspace), "default").classify_records([retimed_frame])
    open_writer(workspace).commit_batch(rows, {})

    notes = export_megadetector(workspace, tmp_path / "md.json", dry_run=True).notes
    [duplicate_note] = [note for note in notes if "one picture at two times" in note]
    assert duplicate_note.endswith(" ridge.")


def test_ecotaxa_rows_pass_its_import_checks_and_its_default_formula(ridge_workspace, tmp_path):
    declare_deployment(ridge_workspace, "bay", **POSITION_FIELDS)
    [subsampled_id] = store_net_sample(ridge_workspace, "x" * 300 + "a", imaged_share=0.25)
    store_human_labels(ridge_workspace, {subsampled_id: [PersonLabel("ecotaxa:84963")]})
    stored_id, expired_id = store_net_sample(ridge_workspace, "x" * 300 + "b", [DEER, DEER])
    open_repository(ridge_workspace, "images").remove_keys([expired_id])

    plan = export_ecotaxa(ridge_workspace, tmp_path / "out")

    rows = {row["object_id"]: row for row in read_ecotaxa_rows(plan.out)}
    assert rows.keys() == {subsampled_id, stored_id}
    assert max(len(cell) for row in rows.values() for cell in row.values()) <= 250
    subsampled_row = rows[subsampled_id]
    assert subsampled_row["sample_id"] != rows[stored_id]["sample_id"]
    assert subsampled_row["object_annotation_category_id"] == "84963"
    assert subsampled_row["object_annotation_category"]
    # One object in a quarter of a catch from 2 m3.
    volume_m3 = float(subsampled_row["sample_tot_vol"]) / 1000
    assert float(subsampled_row["acq_sub_part"]) / volume_m3 == 2
    assert (rows[stored_id]["sample_tot_vol"], rows[stored_id]["sample_is_subset"]) == ("", "true")


def test_counts_come_from_people_or_boxes_and_an_inherited_label_has_no_author(ridge_workspace, tmp_path):
    boxed_id, counted_id, uncounted_id, mixed_id, inferred_id = store_daily_frames(
        ridge_workspace, [DEER] * 5, boxes_id="b"
    )
    detections = [
        {"detection_id": f"{image_id}-{index}", "image_id": image_id, "boxes_id": "b", "label": DEER}
        for image_id in (boxed_id, counted_id, mixed_id)
        for index in range(5)
    ]
    append_rows(ridge_workspace, "detections", detections)
    store_human_labels(
        ridge_workspace,
        {
            boxed_id: [PersonLabel(DEER, "Ana")],
            counted_id: [PersonLabel(DEER, "Ana", individual_count=4)],
            uncounted_id: [PersonLabel(DEER, "Ana")],
            mixed_id: [PersonLabel(DEER, "Ana"), PersonLabel(FOX, "Ana")],
            inferred_id: [PersonLabel(DEER, "Ana", individual_count=12, is_inferred=True)],
        },
    )

    plan = export_camtrap_dp(ridge_workspace, tmp_path / "package")

    observations = read_csv_rows(plan.out / "observations.csv")
    event_counts = [row["count"] for row in observations if row["observationLevel"] == "event"]
    assert event_counts == ["5", "4", "", "", "", "12"]
    classifications = {
        row["mediaID"]: (row["count"], row["classificationMethod"], row["classifiedBy"])
        for row in observations
    }
    assert classifications[boxed_id] == ("5", "human", "Ana")
    assert classifications[inferred_id] == ("", "", "")


def test_incomplete_or_out_of_domain_imagery_gives_no_absence(ridge_workspace, tmp_path):
    store_daily_frames(ridge_workspace, [DEER])
    clip = {"reject_id": "clip", "image_id": "clip", "deployment": "ridge", "reason": UNREAD_VIDEO_REASON}
    append_rows(ridge_workspace, "rejects", [clip])
    for deployment_name in ("bay", "sea"):
        declare_deployment(ridge_workspace, deployment_name, **POSITION_FIELDS)
    store_net_sample(ridge_workspace, "subset", is_subset=True)
    store_net_sample(ridge_workspace, "whole")
    store_samples(ridge_workspace, [SampleRecord("sea", "foreign", 600, SAMPLED_AT, volume_ml=2e6)])
    foreign_images = [(SAMPLED_AT, label) for label in (DEER, FOX, "fragilaria") * 200]
    store_predictions(
        ridge_workspace, "sea", foreign_images, sample_id="foreign", novelty=1.0, taxon="unknown"
    )

    plan = export_dwca(ridge_workspace, tmp_path / "out")

    field_numbers = {row["eventID"]: row["fieldNumber"] for row in read_csv_rows(plan.out / "event.csv")}
    occurrences = read_csv_rows(plan.out / "occurrence.csv")
    assert {(field_numbers[row["eventID"]], row["occurrenceStatus"]) for row in occurrences} == {
        ("ridge", "present"),
        ("bay: subset", "present"),
        ("bay: whole", "present"),
        ("bay: whole", "absent"),
    }
    assert {row["identifiedBy"] for row in occurrences} == {""}
    plan = export_dwca(ridge_workspace, tmp_path / "out", Selection(deployments=["sea"]))
    assert plan.contents == {"events": 1, "occurrences": 0, "absences": 0}


def test_two_publishers_with_the_same_names_share_no_occurrence_id(workspace, tmp_path):
    write_dataset_file(workspace)
    other_workspace = shutil.copytree(workspace, tmp_path / "other")

    occurrence_ids = []
    for publisher_workspace in (workspace, other_workspace):
        store_net_sample(publisher_workspace, latitude=45, longitude=-20)
        plan = export_dwca(publisher_workspace, tmp_path / "out")
        occurrence_ids += [row["occurrenceID"] for row in read_csv_rows(plan.out / "occurrence.csv")]

    assert len(set(occurrence_ids)) == len(occurrence_ids) == 8
