"""`export folders`, and the names of renamed taxa in every export."""

import json
import re
from collections import Counter

from taxastream.catalog.taxon_changes import merge_taxa, rename_taxon
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.exports import (
    export_camtrap_dp,
    export_dwca,
    export_ecotaxa,
    export_folders,
    export_megadetector,
)
from taxastream.training.inputs import read_examples
from tests.support.commands import invoke_command
from tests.support.exports import (
    DEER,
    FOX,
    read_csv_rows,
    store_daily_frames,
    store_detector_checks,
    store_human_labels,
    store_noise_images,
    store_taxon,
)
from tests.support.tables import declare_deployment, query_rows, store_predictions


def read_exported_labels(directory):
    """Return the label of each file as `train` reads it, by the file's stem."""
    return {example.path.stem: example.label for example in read_examples(directory)}


def test_images_are_filed_by_their_label_and_only_direct_labels_are_validated(workspace, tmp_path):
    declare_deployment(workspace, "lake", kind="plankton")
    images = [(None, label) for label in ["daphnia", "dirt", "dirt", "dirt", "dirt", "cyclops"]]
    images.append((None, None, {"route": "unclassified", "model_version": None, "confidence": None}))
    predicted_id, corrected_id, inferred_id, odd_id, mixed_id, _, unclassified_id = store_predictions(
        workspace, "lake", images
    )
    store_noise_images(
        workspace, [predicted_id, corrected_id, inferred_id, odd_id, mixed_id, unclassified_id]
    )
    labels = {
        corrected_id: [PersonLabel("Daphnia sp.", "Kim")],
        inferred_id: [PersonLabel("cyclops", "Kim", is_inferred=True)],
        odd_id: [PersonLabel("../eggs")],
        mixed_id: [PersonLabel("daphnia"), PersonLabel("cyclops")],
    }
    store_human_labels(workspace, labels)

    result = invoke_command(workspace, "export", "folders", tmp_path / "all")
    invoke_command(workspace, "export", "folders", tmp_path / "validated.zip", "--validated-only")

    validated_labels = {corrected_id: "daphnia", odd_id: "_._eggs"}
    assert read_exported_labels(tmp_path / "validated.zip") == validated_labels
    assert read_exported_labels(tmp_path / "all") == validated_labels | {
        predicted_id: "daphnia",
        inferred_id: "cyclops",
    }
    assert read_exported_labels(tmp_path / "all" / "images.csv")[odd_id] == "../eggs"
    for reason in ("they have expired", "they show several taxa", "they have no label yet"):
        assert f"because {reason}: 1." in result.stderr
    rows = {row["image_id"]: row for row in read_csv_rows(tmp_path / "all" / "images.csv")}
    assert [
        (rows[image_id]["human_verified"], rows[image_id]["label_origin"], rows[image_id]["labelled_by"])
        for image_id in (predicted_id, corrected_id, inferred_id)
    ] == [("false", "machine", ""), ("true", "person", "Kim"), ("false", "event", "")]

    invoke_command(workspace, "labels", "import", tmp_path / "all" / "images.csv")
    direct_rows = query_rows(workspace, "select image_id from labels where is_inferred is not true")
    assert {row["image_id"] for row in direct_rows} == {corrected_id, odd_id, mixed_id}


def test_renamed_people_and_sensitive_taxa_stay_withheld(ridge_workspace, tmp_path):
    workspace = Workspace.open(ridge_workspace)
    deer_id, early_id, late_id, _ = store_daily_frames(ridge_workspace, [DEER] * 4)
    store_detector_checks(ridge_workspace, dict.fromkeys([deer_id, early_id, late_id], ()))
    store_human_labels(ridge_workspace, {early_id: [PersonLabel("hiker")]})
    rename_taxon(workspace, "hiker", "class 7")
    rename_taxon(workspace, DEER, "deer")
    store_human_labels(ridge_workspace, {late_id: [PersonLabel("class 7")]})

    plan = export_folders(workspace, tmp_path / "out")

    assert read_exported_labels(tmp_path / "out") == {deer_id: "deer"}
    assert plan.withheld_frames == 2

    store_taxon(ridge_workspace, DEER, sensitive=True)
    result = invoke_command(ridge_workspace, "export", "folders", tmp_path / "blurred", should_succeed=False)
    assert "a blurred location may be burnt into them: 2." in result.stderr
    assert not (tmp_path / "blurred").exists()


def test_every_format_has_the_merged_name_and_sums_the_individuals_of_a_frame(field_workspace, tmp_path):
    workspace = Workspace.open(field_workspace)
    [row] = query_rows(workspace, "select image_id from predictions where source like '%IMG5%'")
    labels = [PersonLabel(DEER, individual_count=2), PersonLabel(FOX, individual_count=3)]
    store_human_labels(field_workspace, {row["image_id"]: labels})
    merge_taxa(workspace, [DEER, FOX], "grazers")

    for export in (export_dwca, export_camtrap_dp, export_ecotaxa, export_megadetector):
        output_path = tmp_path / export.__name__
        plan = export(workspace, output_path)
        paths = [output_path] if output_path.is_file() else output_path.glob("[!.]*.*")
        text = "".join(path.read_text(encoding="utf-8") for path in paths)
        assert "grazers" in plan.published
        assert "grazers" in text
        assert not re.search(f"{DEER}|{FOX}", text + plan.format_report())

    observations = read_csv_rows(tmp_path / "export_camtrap_dp" / "observations.csv")
    assert {row["observationLevel"] for row in observations if row["count"] == "5"} == {"media", "event"}
    for image in json.loads((tmp_path / "export_megadetector").read_text())["images"]:
        for detection in image["detections"]:
            class_counts = Counter(class_id for class_id, _ in detection.get("classifications", []))
            assert set(class_counts.values()) <= {1}
