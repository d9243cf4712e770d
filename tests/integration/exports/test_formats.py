"""Each export is read back, by an independent library where there is one, and compared with the tables."""

import json
from collections import Counter
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest

from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.errors import UserError
from taxastream.exports import Privacy, export_camtrap_dp, export_dwca, export_ecotaxa, export_megadetector
from taxastream.pipeline.deployment_rename import rename_deployment
from taxastream.review.label_import import import_labels
from taxastream.survey import Selection, Survey
from tests.support.environment import get_sample_path
from tests.support.exports import (
    DEER,
    FORMULA_AUTHOR,
    FOX,
    RIDGE_FIELDS,
    classify_path,
    read_and_validate_camtrap_package,
    read_darwin_core_archive,
    read_ecotaxa_rows,
    read_zip_names_and_contents,
    store_human_labels,
    store_taxon,
)
from tests.support.tables import declare_deployment, query_rows, store_predictions

WITH_PEOPLE = Privacy(include_people=True)


@pytest.fixture(scope="module")
def full_archive_plan(field_template, tmp_path_factory):
    """The plan of a Darwin Core Archive of everything, which is at `out`."""
    return export_dwca(field_template, tmp_path_factory.mktemp("dwca") / "archive.zip", privacy=WITH_PEOPLE)


def read_abundances_by_occurrence(measurements):
    return {
        row["occurrenceID"]: float(row["measurementValue"])
        for row in measurements
        if row["measurementTypeID"].endswith("/SDBIOL01/")
    }


def sum_abundance_by_layer(workspace):
    """Return the total abundance of each sampled depth and effort."""
    totals = Counter()
    for row in Survey(workspace).counts(Selection(by="sample"), sparse=True).to_pylist():
        totals[row["depth_min_m"], row["effort"]] += row["abundance"] or 0
    return dict(+totals)


def export_and_read_detector_file(workspace, output_path, **options):
    """Return a MegaDetector export's detections by file, and its class names by id."""
    export_megadetector(workspace, output_path, **options)
    document = json.loads(output_path.read_text())
    detections_by_file = {image["file"]: image["detections"] for image in document["images"]}
    return detections_by_file, document["classification_categories"]


def test_darwin_core_totals_equal_counts(field_template, full_archive_plan):
    _, occurrences, measurements = read_darwin_core_archive(full_archive_plan.out)
    abundances = read_abundances_by_occurrence(measurements)

    exported_totals = Counter()
    for row in occurrences:
        deployment_name = row["fieldNumber"].partition(":")[0]
        exported_totals[deployment_name, row["scientificName"], "quantity"] += int(row["organismQuantity"])
        exported_totals[deployment_name, row["scientificName"], "per litre"] += abundances.get(
            row["occurrenceID"], 0
        )
    expected_totals = Counter()
    for row in Survey(field_template).counts(Selection(rank="genus")).to_pylist():
        if not row["rank"] or row["count"] is None:
            continue
        if row["deployment"] == "ridge":
            expected_totals["ridge", row["taxon"], "quantity"] += row["events"]
        else:
            expected_totals[row["deployment"], row["taxon"], "quantity"] += row["count"]
            expected_totals[row["deployment"], row["taxon"], "per litre"] += row["abundance"]

    assert dict(+exported_totals) == pytest.approx(dict(+expected_totals))


def test_darwin_core_has_an_event_per_survey_and_visit(field_template, full_archive_plan):
    events, _, _ = read_darwin_core_archive(full_archive_plan.out)

    top_level_types = Counter(row["eventType"] for row in events if not row["parentEventID"])
    assert top_level_types == {"Sample": 6, "Deployment": 1}
    assert full_archive_plan.contents["events"] == len(events)
    [ridge] = [row for row in events if row["eventType"] == "Deployment"]
    assert (ridge["sampleSizeValue"], ridge["decimalLongitude"]) == ("9", "-7.98765")
    assert {row["parentEventID"] for row in events} == {"", ridge["eventID"]}
    assert {row["fieldNumber"] for row in events if "Only part" in row["samplingEffort"]} == {
        "net: Secret bay"
    }
    assert str(field_template.parent).encode() not in read_zip_names_and_contents(full_archive_plan.out)


def test_darwin_core_occurrences_have_names_validators_and_absences(full_archive_plan):
    _, occurrences, measurements = read_darwin_core_archive(full_archive_plan.out)

    assert full_archive_plan.published[FOX] == "Cyclops"
    assert "no scientific name" in full_archive_plan.left_out["Bythotrephes"]
    assert full_archive_plan.left_out["dirt"] == "not living"
    assert len({row["occurrenceID"] for row in occurrences}) == len(occurrences)
    [validated] = [row for row in occurrences if row["identifiedBy"] and "net" in row["fieldNumber"]]
    assert validated["identificationVerificationStatus"] == "ValidatedByHuman"
    assert validated["identifiedBy"] == "'=cmd(), 1"
    assert validated["scientificNameID"].endswith("148370")
    assert read_abundances_by_occurrence(measurements)[validated["occurrenceID"]] == 2 / 2000
    empty_bin_statuses = [row["occurrenceStatus"] for row in occurrences if "D20240502" in row["fieldNumber"]]
    assert empty_bin_statuses == ["absent"] * 4


def test_darwin_core_uses_only_the_terms_of_its_standard(field_template, tmp_path):
    export_dwca(field_template, tmp_path / "archive")

    terms_by_row_type = {}
    for definition_path in get_sample_path("formats/dwca/schemas/terms").glob("*.xml"):
        definition = ElementTree.parse(definition_path).getroot()
        terms_by_row_type[definition.get("rowType")] = {term.get("qualName") for term in definition}
    for table in ElementTree.parse(tmp_path / "archive" / "meta.xml").getroot():
        used_terms = {field.get("term") for field in table.findall("{*}field")[1:]}
        assert used_terms <= terms_by_row_type[table.get("rowType")]


def test_labels_roll_up_and_a_taxon_is_not_absent_where_a_descendant_was_seen(field_workspace, tmp_path):
    [image_id] = store_predictions(field_workspace, "raft", [("2024-05-02T10:00", "dirt")])
    store_human_labels(field_workspace, {image_id: [PersonLabel("Daphnia magna")]})
    store_taxon(field_workspace, "Arthropoda", scientific_name_id="1065")

    for rank, expected_absent_names, expected_present_taxon in [
        (None, {"Asterionella", "Cyclops", "Fragilaria"}, ("Daphnia magna", "species", "")),
        ("phylum", {"Heterokontophyta"}, ("Arthropoda", "phylum", "1065")),
    ]:
        selection = Selection(rank=rank, deployments=["raft"], since=datetime(2024, 5, 2))
        plan = export_dwca(field_workspace, tmp_path / "archive.zip", selection)

        _, occurrences, _ = read_darwin_core_archive(plan.out)
        absent_names = {row["scientificName"] for row in occurrences if row["occurrenceStatus"] == "absent"}
        assert absent_names == expected_absent_names
        [present] = [row for row in occurrences if row["occurrenceStatus"] == "present"]
        assert (
            present["scientificName"],
            present["taxonRank"],
            present["scientificNameID"],
        ) == expected_present_taxon


def test_camera_or_day_without_an_image_has_no_absences(field_workspace, tmp_path):
    declare_deployment(field_workspace, "not loaded", **RIDGE_FIELDS | {"location": "elsewhere"})

    plan = export_dwca(
        field_workspace, tmp_path / "archive.zip", Selection(deployments=["raft", "not loaded"])
    )

    events, occurrences, _ = read_darwin_core_archive(plan.out)
    assert len(events) == 3
    assert {(row["fieldNumber"], row["eventDate"]) for row in occurrences} == {("raft", "2024-05-01")}
    assert "Cameras and days with effort and no image, which get no absences: 2." in plan.notes


def test_occurrence_ids_survive_renames_and_more_data(field_workspace, full_archive_plan, tmp_path):
    rename_deployment(Workspace.open(field_workspace), "raft", "float")
    declare_deployment(field_workspace, "raft", **RIDGE_FIELDS)
    for deployment_name in ("float", "raft"):
        store_predictions(field_workspace, deployment_name, [("2024-05-01T01:00", "fragilaria")])

    later_plan = export_dwca(field_workspace, tmp_path / "archive.zip", privacy=WITH_PEOPLE)

    earlier_ids, later_ids = (
        [row["occurrenceID"] for row in read_darwin_core_archive(plan.out)[1]]
        for plan in (full_archive_plan, later_plan)
    )
    assert set(earlier_ids) < set(later_ids)
    assert len(set(later_ids)) == len(later_ids)


def test_camtrap_package_is_valid_and_can_be_classified_again(field_template, workspace, tmp_path):
    plan = export_camtrap_dp(field_template, tmp_path / "package")

    deployments, media, observations = read_and_validate_camtrap_package(plan.out)
    day_counts = [
        (row["deploymentID"], (row["deploymentEnd"] - row["deploymentStart"]).days) for row in deployments
    ]
    assert day_counts == [("ridge", 3), ("ridge~2", 6)]
    assert [row["fileName"] for row in media] == [f"IMG{index}.JPG" for index in (0, 1, 2, 4, 5, 6)]
    assert plan.withheld_frames == 1
    assert media[0]["timestamp"] == datetime(2024, 5, 2, 8, tzinfo=UTC)

    frame_observations = [row for row in observations if row["mediaID"]]
    assert len(frame_observations) == 7
    assert (
        len({(row["mediaID"], row["bboxX"]) for row in frame_observations if row["bboxX"] is not None}) == 4
    )
    assert {"blank", "vehicle"} <= {row["observationType"] for row in observations}

    exported_events = Counter(
        row["scientificName"] for row in observations if row["observationLevel"] == "event"
    )
    counts = (
        Survey(field_template).counts(Selection(by="all", rank="genus", deployments=["ridge"])).to_pylist()
    )
    withheld_events = Counter(["Daphnia"])
    assert exported_events + withheld_events == +Counter({row["taxon"]: row["events"] or 0 for row in counts})

    # The vehicle's frame is listed without its file.
    assert classify_path(workspace, plan.out).classified_count == 5
    assert sorted(row["label"] for row in query_rows(workspace, "FROM labels")) == ["Cyclops", "Daphnia"]

    export_camtrap_dp(field_template, plan.out, media="none", privacy=WITH_PEOPLE)
    _, media, _ = read_and_validate_camtrap_package(plan.out)
    assert len(media) == 7
    assert not (plan.out / "media").exists()


def test_ecotaxa_zip_reads_back_to_the_same_abundance_and_its_labels_can_be_imported(
    field_workspace, workspace, tmp_path
):
    plan = export_ecotaxa(field_workspace, tmp_path / "export.zip", Selection(deployments=["net", "ifcb"]))

    rows = read_ecotaxa_rows(plan.out)
    assert {"o0", "D20240501T100000_IFCB001_00001"} < {row["object_id"] for row in rows}
    assert Counter(row["object_annotation_status"] for row in rows) == {"validated": 2, "predicted": 6}
    assert {(row["object_lat"], row["object_annotation_person_name"]) for row in rows} == {
        ("58.5", ""),
        ("-43.21987", ""),
        ("-43.21987", f"'{FORMULA_AUTHOR}"),
    }
    classify_path(workspace, plan.out, "again")
    assert sum_abundance_by_layer(workspace) == pytest.approx(sum_abundance_by_layer(field_workspace))

    sheet_lines = ["object_id\tobject_annotation_status\tobject_annotation_category"]
    sheet_lines += [f"{row['object_id']}\tvalidated\tdirt" for row in rows]
    (tmp_path / "validated.tsv").write_text("\n".join(sheet_lines) + "\n")
    assert import_labels(Workspace.open(field_workspace), tmp_path / "validated.tsv").image_count == 8

    export_ecotaxa(field_workspace, plan.out)
    raft_rows = [row for row in read_ecotaxa_rows(plan.out) if row["sample_deployment"] == "raft"]
    assert [(float(row["sample_tot_vol"]), row["acq_sub_part"]) for row in raft_rows] == [(86.4, "1")] * 4


def test_megadetector_json_has_species_in_its_boxes_and_relative_paths(field_template, tmp_path):
    detections, class_names = export_and_read_detector_file(field_template, tmp_path / "md.json")

    assert {file: [box["category"] for box in boxes] for file, boxes in detections.items()} == {
        "IMG0.JPG": ["1", "1"],
        "IMG1.JPG": ["1"],
        "IMG2.JPG": [],
        "IMG4.JPG": ["3"],
        "IMG5.JPG": ["1"],
        "IMG6.JPG": ["1"],
    }
    [labelled_box] = detections["IMG5.JPG"]
    assert labelled_box["conf"] == 0.6
    assert [(class_names[class_id], score) for class_id, score in labelled_box["classifications"]] == [
        (FOX, 1)
    ]
    [whole_frame_box] = detections["IMG6.JPG"]
    assert whole_frame_box["bbox"] == [0, 0, 1, 1]

    best_labels = [class_names[box["classifications"][0][0]] for box in detections["IMG0.JPG"]]
    stored_rows = query_rows(
        field_template,
        """SELECT detections.label FROM detections JOIN predictions USING (image_id)
           WHERE source LIKE '%IMG0.JPG'""",
    )
    assert sorted(best_labels) == sorted(row["label"] for row in stored_rows)

    detections, _ = export_and_read_detector_file(
        field_template, tmp_path / "md.json", root=field_template.parent / "cards", privacy=WITH_PEOPLE
    )
    assert [box["category"] for box in detections["ridge/IMG3.JPG"]] == ["1", "2"]


def test_cards_from_one_mount_point_get_distinct_paths(workspace, tmp_path):
    for deployment_name in ("a", "b"):
        store_predictions(workspace, deployment_name, [("2024-05-01", DEER)], source=r"E:\DCIM\IMG1.JPG")

    detections, _ = export_and_read_detector_file(workspace, tmp_path / "md.json")

    assert list(detections) == ["a/IMG1.JPG", "b/IMG1.JPG"]


def test_only_an_earlier_export_is_replaced_and_a_failure_leaves_it_intact(
    field_template, tmp_path, monkeypatch
):
    def fail_to_strip_metadata(image_bytes):
        raise ZeroDivisionError

    (tmp_path / "thesis.zip").write_text("mine")
    for export in (export_dwca, export_megadetector):
        for occupied_path in (tmp_path, tmp_path / "thesis.zip"):
            with pytest.raises(UserError, match="Give another name"):
                export(field_template, occupied_path)

    package_directory = export_camtrap_dp(field_template, tmp_path / "package").out
    expected_paths = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr("taxastream.exports.streaming.strip_metadata", fail_to_strip_metadata)
    with pytest.raises(ZeroDivisionError):
        export_camtrap_dp(field_template, package_directory)
    export_ecotaxa(field_template, tmp_path / "dry.zip", dry_run=True)
    assert sorted(tmp_path.rglob("*")) == expected_paths

    (package_directory / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="Give another name"):
        export_camtrap_dp(field_template, package_directory)
