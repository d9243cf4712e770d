"""An unclassified image is counted, but is no taxon and no evidence that one is absent."""

import json
import shutil

import pytest

from infra.simulated_files import write_camera_card, write_detector_file, write_ifcb_bin
from taxastream.analytics.person_filter import PersonFilter
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.exports import export_camtrap_dp, export_dwca, export_ecotaxa, export_megadetector
from taxastream.review.audits import draw_audit
from taxastream.survey import Selection, Survey
from tests.support.alerts import check_on_may_day, get_may_time, store_daily_samples, write_alert_settings
from tests.support.commands import read_command_rows
from tests.support.exports import (
    RIDGE_FIELDS,
    classify_path,
    read_csv_rows,
    read_darwin_core_archive,
    read_ecotaxa_rows,
    store_human_labels,
    store_labels_by_source,
    store_taxon,
    write_dataset_file,
)
from tests.support.tables import declare_deployment, query_rows, store_predictions

UNCLASSIFIED_COLUMNS = {"route": "unclassified"} | dict.fromkeys(["model_version", "confidence", "agreement"])


@pytest.fixture(scope="module")
def no_model_template(tmp_path_factory):
    """A read-only workspace with no model: an IFCB bin with one human label, and a camera trap with one."""
    directory = tmp_path_factory.mktemp("unclassified")
    root = directory / "workspace"
    declare_deployment(root, "pier", latitude="58.5", longitude="11.25", utc_offset="+0")
    classify_path(root, write_ifcb_bin(directory / "bins"), "pier")
    declare_deployment(root, "ridge", **RIDGE_FIELDS)
    card = write_camera_card(directory / "card", [f"2024:05:0{day} 10:00:00" for day in range(2, 7)])
    boxes_by_file = {"IMG0.JPG": [(1, 0.9), (1, 0.8)], "IMG1.JPG": [], "IMG2.JPG": [(2, 0.9)]}
    write_detector_file(card / "md.json", boxes_by_file)
    classify_path(root, card, "ridge")
    store_labels_by_source(root, {"00001": "daphnia", "IMG4": "fox"})
    store_taxon(root, "daphnia", scientific_name="Daphnia")
    store_taxon(root, "fox", scientific_name="Vulpes vulpes")
    write_dataset_file(root)
    return root


def select_values(table, *column_names):
    return [tuple(row.values()) for row in table.select(column_names).to_pylist()]


def test_counts_show_unclassified_images_beside_human_and_detector_labels(no_model_template):
    counts = Survey(no_model_template).counts(Selection(by="all"))

    assert select_values(counts, "deployment", "taxon", "kind", "count", "events", "abundance") == [
        ("pier", "daphnia", "organism", 1, None, pytest.approx(250)),
        ("pier", "unclassified", "unclassified", 2, None, pytest.approx(500)),
        ("ridge", "empty", "non-living", 1, None, None),
        ("ridge", "fox", "organism", 1, 1, pytest.approx(10)),
        ("ridge", "human", "human", 1, 1, pytest.approx(10)),
        ("ridge", "unclassified", "unclassified", 2, None, None),
    ]
    assert set(select_values(counts, "model_versions", "mixed_models", "learned")) == {(None, False, False)}


def test_days_with_unclassified_frames_are_unknown_in_a_detection_history(no_model_template):
    [history] = read_command_rows(no_model_template, "detection-history", "fox", "--occasion-days", "1")

    # Days 2 and 5 have unclassified frames, and day 6 has the fox.
    assert [history[f"y.{day}"] for day in (1, 2, 5, 6)] == [0, None, None, 1]


def test_sample_with_unclassified_images_has_no_zeros_diversity_or_estimate(workspace):
    store_daily_samples(workspace, {1: {"daphnia": 4}, 2: {"daphnia": 4}})
    store_predictions(
        workspace, "lake", [(get_may_time(2), None)] * 3, sample_id="day 2", **UNCLASSIFIED_COLUMNS
    )
    draw_audit(Workspace.open(workspace), Selection(), 11)
    audit_rows = query_rows(workspace, "SELECT image_id, predicted FROM audits")
    store_human_labels(
        workspace, {row["image_id"]: [PersonLabel("daphnia")] for row in audit_rows if row["predicted"]}
    )
    survey = Survey(workspace)

    counts = survey.counts(Selection())

    assert [row["predicted"] for row in audit_rows].count(None) == 3
    rows = select_values(counts, "taxon", "count", "corrected_count", "correction", "mixed_models")
    assert [row for row in rows if row[0] in ("cyclops", "daphnia", "unclassified")] == [
        ("cyclops", 0, 0, "validated", False),
        ("daphnia", 4, 4, "validated", False),
        ("unclassified", 0, 0, "validated", False),
        ("cyclops", None, None, "uncorrected", False),
        ("daphnia", 4, None, "uncorrected", False),
        ("unclassified", 3, None, "uncorrected", False),
    ]
    assert survey.diversity(Selection())["richness"].to_pylist() == [1, None]


def test_unclassified_images_clear_no_alert(workspace):
    write_alert_settings(workspace, 'watch = ["daphnia"]\nlimits = [{taxon = "daphnia", above = 5}]')
    store_daily_samples(workspace, {1: {"daphnia": 9}})
    assert [kind for kind, _, _ in sorted(check_on_may_day(workspace, 1))] == ["limit", "sighting"]

    store_daily_samples(workspace, {4: {None: 3}, 5: {None: 3}}, **UNCLASSIFIED_COLUMNS)

    assert [change for change in check_on_may_day(workspace, 5) if change[2] == "cleared"] == []


def test_day_with_unclassified_images_is_no_baseline_for_a_bloom(workspace):
    write_alert_settings(workspace, "drift = false")
    label_counts_by_day = {day: {"daphnia": 2} for day in (1, 2, 3)} | {4: {"daphnia": 38}}
    store_daily_samples(workspace, label_counts_by_day, missing_image_count=1)
    backlog = [(get_may_time(day), None, {"sample_id": f"day {day}"}) for day in label_counts_by_day]
    store_predictions(workspace, "lake", backlog, **UNCLASSIFIED_COLUMNS)

    assert check_on_may_day(workspace, 4) == []


def test_frame_that_nothing_has_examined_is_unscreened(no_model_template):
    rows = query_rows(no_model_template, "SELECT image_id FROM predictions ORDER BY deployment, source")

    statuses = PersonFilter(Workspace.open(no_model_template)).get_statuses([row["image_id"] for row in rows])

    assert list(statuses.values()) == [*["public"] * 5, "person", "unscreened", "public"]


def test_any_identification_checks_an_unclassified_image_unless_it_is_a_camera_frame(tmp_path):
    labels = ["rotifer", "detritus", "hiker", "unknown", "Reviewed"]
    images = [(None, None)] * 4 + [(None, None, {"instrument": "camera"})]
    image_ids = store_predictions(tmp_path, "lake", images, **UNCLASSIFIED_COLUMNS)
    store_human_labels(
        tmp_path, {image_id: [PersonLabel(label)] for image_id, label in zip(image_ids, labels, strict=True)}
    )
    person_filter = PersonFilter(Workspace.open(tmp_path))

    statuses = person_filter.get_statuses(image_ids)

    assert list(statuses.values()) == ["public", "public", "person", "unscreened", "unscreened"]
    assert len(person_filter.list_nonpublic(camera_deployments=["lake"])) == len(labels)


def test_darwin_core_archive_has_no_absence_and_no_density(no_model_template, tmp_path):
    export_dwca(no_model_template, tmp_path / "dwca.zip")

    _, occurrences, measurements = read_darwin_core_archive(tmp_path / "dwca.zip")
    assert sorted((row["scientificName"], row["occurrenceStatus"]) for row in occurrences) == [
        ("Daphnia", "present"),
        ("Vulpes vulpes", "present"),
    ]
    assert not any("model" in row["identificationReferences"] for row in occurrences)
    assert "Abundance" not in {row["measurementType"] for row in measurements}


def test_exports_publish_unclassified_images_without_a_label(no_model_template, tmp_path):
    export_camtrap_dp(no_model_template, tmp_path / "package")
    plan = export_megadetector(no_model_template, tmp_path / "md.json")
    export_ecotaxa(no_model_template, tmp_path / "ecotaxa.zip", Selection(deployments=["pier"]))

    observations = read_csv_rows(tmp_path / "package" / "observations.csv")
    assert sorted(
        (row["observationType"], row["scientificName"], row["classificationMethod"], row["observationTags"])
        for row in observations
        if row["observationLevel"] == "media"
    ) == [
        ("animal", "", "machine", ""),
        ("animal", "", "machine", ""),
        ("animal", "Vulpes vulpes", "human", "label:fox"),
        ("blank", "", "machine", "label:empty"),
        ("unclassified", "", "", ""),
    ]
    document = json.loads((tmp_path / "md.json").read_text())
    assert (
        sorted(document["classification_categories"].values()) == sorted(plan.published) == ["empty", "fox"]
    )
    assert {
        image["file"][-8:]: [len(box["classifications"]) for box in image["detections"]]
        for image in document["images"]
    } == {"IMG0.JPG": [0, 0], "IMG1.JPG": [], "IMG4.JPG": [1]}
    assert sorted(
        (row["object_annotation_status"], row["object_annotation_category"], row["object_model_label"])
        for row in read_ecotaxa_rows(tmp_path / "ecotaxa.zip")
    ) == [("", "", ""), ("", "", ""), ("validated", "daphnia", "")]


def test_unclassified_frames_may_show_a_sensitive_taxon(no_model_template, tmp_path):
    root = shutil.copytree(no_model_template, tmp_path / "workspace")
    store_taxon(root, "lynx", sensitive=True)

    plan = export_megadetector(root, tmp_path / "md.json", dry_run=True)

    assert plan.blurred == ["ridge"]
