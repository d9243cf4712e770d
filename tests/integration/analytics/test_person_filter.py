"""Evidence of a person is permanent until it is cleared, and a frame is public only after a person check."""

from datetime import UTC, datetime, timedelta

import pytest

from taxastream.analytics.person_evidence import PERSON_FILTER_CATALOG, EvidenceScope, open_evidence_session
from taxastream.analytics.person_filter import PersonFilter
from taxastream.core.workspace import Workspace
from taxastream.domain.image_id import ImageId
from taxastream.domain.records import PersonLabel, Screening
from taxastream.errors import UserError
from taxastream.models.registry import ModelRegistry
from taxastream.retraining.backfill import adopt_results
from taxastream.storage.keyed_table import Revision
from taxastream.storage.repositories.annotations import build_label_row
from taxastream.storage.schemas import replace_column
from tests.support.commands import invoke_command, read_command_rows
from tests.support.exports import DEER, store_detector_checks, store_human_labels, store_taxon
from tests.support.sql_files import assert_requirable_alone
from tests.support.tables import append_rows, declare_deployment, open_repository, store_predictions

START = datetime(2024, 5, 1)


def store_named_frames(workspace, frames_by_name):
    """Store frames, each a label and other columns, an hour apart. Return their ids by name."""
    images = [(START + timedelta(hours=index), *frame) for index, frame in enumerate(frames_by_name.values())]
    image_ids = store_predictions(workspace, "ridge", images, instrument="camera")
    return dict(zip(frames_by_name, image_ids, strict=True))


def get_statuses_by_name(workspace, ids_by_name):
    """Return the statuses, after asserting that a query by ids and a scan of all images agree."""
    person_filter = PersonFilter(Workspace.open(workspace))
    statuses = person_filter.get_statuses(list(ids_by_name.values()))
    scanned_statuses = {row["image_id"]: row["status"] for row in person_filter.list_nonpublic().to_pylist()}
    assert statuses == {
        image_id: scanned_statuses.get(image_id, "public") for image_id in ids_by_name.values()
    }
    return {name: statuses[image_id] for name, image_id in ids_by_name.items()}


def test_evidence_outlives_the_rows_that_held_it(workspace):
    def overwrite_scores(rows):
        for column_name in ("top_labels", "top_probabilities", "other_boxes"):
            rows = replace_column(rows, column_name, None)
        return Revision(replace_column(rows, "label", "empty"))

    ids = store_named_frames(
        workspace,
        {
            "replaced label": ("human", {}),
            "replaced box": (DEER, {"other_boxes": [{"kind": "person"}]}),
            "replaced runner-up": (DEER, {"top_labels": [DEER, "human"], "top_probabilities": [0.9, 0.06]}),
            "removed detection": (DEER, {}),
            "backfill": (DEER, {}),
            "uncertain backfill": (DEER, {}),
            "withdrawn label": (DEER, {}),
            "implausible": (DEER, {"top_labels": [DEER, "human"], "top_probabilities": [0.9, 0.04]}),
        },
    )
    store_detector_checks(workspace, dict.fromkeys(ids.values(), ()))
    open_repository(workspace, "predictions").revise_rows("true", overwrite_scores)
    human_scores = {"label": "human", "model_version": "other", "confidence": 0.9}
    detections = open_repository(workspace, "detections")
    detections.append_rows([human_scores | {"detection_id": "d", "image_id": ids["removed detection"]}])
    detections.remove_keys(["d"])
    backfill_rows = [
        human_scores | {"backfill_id": "a", "image_id": ids["backfill"]},
        human_scores | {"backfill_id": "b", "image_id": ids["uncertain backfill"], "confidence": 0.3},
    ]
    append_rows(workspace, "backfill", backfill_rows)
    for label in ("hiker", ""):
        store_human_labels(workspace, {ids["withdrawn label"]: [PersonLabel(label)]})

    assert get_statuses_by_name(workspace, ids) == {
        "replaced label": "person",
        "replaced box": "person",
        "replaced runner-up": "possible_person",
        "removed detection": "person",
        "backfill": "person",
        "uncertain backfill": "possible_person",
        "withdrawn label": "person",
        "implausible": "public",
    }


def test_adopting_a_backfill_keeps_the_evidence_of_results_that_were_not_adopted(workspace):
    opened_workspace = Workspace.open(workspace)
    model = ModelRegistry(opened_workspace).get_current_model("default")
    [image_id] = store_predictions(
        workspace, "ridge", [(START, "empty")], instrument="camera", boxes_id="newer"
    )
    store_detector_checks(workspace, {image_id: ()})
    result = {"backfill_id": "a", "image_id": image_id, "model_version": model.version, "label": "human"}
    append_rows(workspace, "backfill", [result])

    adopt_results(opened_workspace, model)

    assert PersonFilter(opened_workspace).get_statuses([image_id]) == {image_id: "person"}


def test_screenings_set_the_status(workspace):
    screenings_by_status = {
        "public": (),
        "possible_person": (Screening("person", "detector", 0.19),),
        "person": (Screening("person", "package", 0.98),),
        "vehicle": (Screening("vehicle", "detector", 0.93),),
        "restricted": (Screening("restricted", "package"),),
    }
    ids = store_named_frames(workspace, dict.fromkeys(screenings_by_status, (DEER, {})))
    store_detector_checks(workspace, {ids[status]: screenings_by_status[status] for status in ids})

    assert get_statuses_by_name(workspace, ids) == {status: status for status in ids}


def test_only_an_identification_of_the_frame_itself_is_a_person_check(workspace):
    # A label, its origin and the expected status.
    cases = {
        "species": (PersonLabel(DEER), "import", "public"),
        "blank": (PersonLabel("Blank"), "import", "public"),
        "inferred": (PersonLabel(DEER, is_inferred=True), "import", "unscreened"),
        "unknown": (PersonLabel("unknown"), "import", "unscreened"),
        "tag": (PersonLabel("Reviewed"), "import", "unscreened"),
        "truck": (PersonLabel("truck"), "import", "vehicle"),
        "format 1 card": (PersonLabel(DEER, is_inferred=None), "console: doubtful", "public"),
        "format 1 event": (PersonLabel(DEER, is_inferred=None), "console: events", "unscreened"),
        "setup": (PersonLabel("Setup"), "import", "person"),
    }
    frames = dict.fromkeys(cases, (DEER, {})) | {"format 1 boxes": (DEER, {"boxes_id": "b"})}
    ids = store_named_frames(workspace, frames)
    label_rows = [build_label_row(ids[name], label, origin) for name, (label, origin, _) in cases.items()]
    append_rows(workspace, "labels", label_rows)

    statuses = get_statuses_by_name(workspace, ids)

    assert statuses.pop("format 1 boxes") == "unscreened"
    assert statuses == {name: expected_status for name, (_, _, expected_status) in cases.items()}


def test_model_with_a_person_class_checks_only_the_whole_frames_that_it_classified(workspace):
    frames = {"whole": (DEER, {}), "crop": (DEER, {"boxes_id": "b"}), "novel": (DEER, {"novelty": 1.0})}
    ids = store_named_frames(workspace, frames)
    store_taxon(workspace, "dirt", scientific_name="Homo sapiens")

    assert get_statuses_by_name(workspace, ids) == {
        "whole": "public",
        "crop": "unscreened",
        "novel": "unscreened",
    }


def test_model_that_measures_no_novelty_is_no_person_check(workspace):
    model = ModelRegistry(Workspace.open(workspace)).get_current_model("default")
    uncalibrated_fields = {"members": model.manifest.members[1:2], "calibration": None, "cascade": None}
    model.manifest_path.write_text(model.manifest.model_copy(update=uncalibrated_fields).model_dump_json())
    ids = store_named_frames(workspace, {"whole": (DEER, {})})
    store_taxon(workspace, "dirt", scientific_name="Homo sapiens")

    assert get_statuses_by_name(workspace, ids) == {"whole": "unscreened"}


def test_person_withholds_the_burst_at_the_location_and_copies_elsewhere(workspace):
    for deployment_name in ("ridge", "opposite"):
        declare_deployment(workspace, deployment_name, location="pass")
    ridge_images = [(START, "human"), ("2023-01-01", "human"), ("2024-06-01", DEER)]
    person_id, merged_id, merge_target_id = store_predictions(
        workspace, "ridge", ridge_images, instrument="camera"
    )
    append_rows(workspace, "image_aliases", [{"alias_id": merged_id, "image_id": merge_target_id}])
    ids = {"merged": merge_target_id}
    for deployment_name, offsets_s in {"ridge": (-61, -60, 60, 61), "opposite": (5,), "valley": (5,)}.items():
        images = [(START + timedelta(seconds=offset_s), DEER) for offset_s in offsets_s]
        image_ids = store_predictions(workspace, deployment_name, images, instrument="camera")
        for offset_s, image_id in zip(offsets_s, image_ids, strict=True):
            ids[f"{deployment_name} {offset_s:+} s"] = image_id
    copied_frame = (START, DEER, {"image_id": ImageId(person_id).with_deployment("mistyped")})
    [ids["copy"]] = store_predictions(workspace, "mistyped", [copied_frame], instrument="camera")
    store_detector_checks(workspace, dict.fromkeys(ids.values(), ()))
    [ids["plankton"]] = store_predictions(workspace, "lake", [(START, DEER)])

    assert get_statuses_by_name(workspace, ids) == {
        "ridge -61 s": "public",
        "ridge -60 s": "near_person",
        "ridge +60 s": "near_person",
        "ridge +61 s": "public",
        "opposite +5 s": "near_person",
        "valley +5 s": "public",
        "copy": "person",
        "merged": "person",
        "plankton": "public",
    }


def test_clearance_overrides_earlier_evidence_and_not_later_evidence(workspace):
    ids = store_named_frames(workspace, {"false alarm": ("human", {}), "unscreened": (DEER, {})})
    image_ids = list(ids.values())
    person_filter = PersonFilter(Workspace.open(workspace))
    with pytest.raises(UserError, match="No image has the id 'typo'"):
        person_filter.clear_images([*image_ids, "typo"], "Ana")
    assert person_filter.select_public([*image_ids, "typo"]) == []

    assert person_filter.clear_images(image_ids, "Ana") == 2
    # A revision gives each row a new `stored_at`, but is no new evidence.
    open_repository(workspace, "predictions").revise_rows("true", Revision)
    assert get_statuses_by_name(workspace, ids) == {"false alarm": "public", "unscreened": "public"}

    backdated_label = PersonLabel("human", "Ben", datetime(2020, 1, 1, tzinfo=UTC))
    store_human_labels(workspace, {ids["false alarm"]: [backdated_label]})
    assert person_filter.select_public(image_ids) == [ids["unscreened"]]
    with pytest.raises(UserError, match="correct it first"):
        person_filter.clear_images([ids["false alarm"]], "Ana")


def test_unknown_instrument_name_does_not_waive_the_person_check(workspace):
    frames = {"frame": (DEER, {"instrument": "Reconyx HC600", "model_version": "not a crop model"})}
    ids = store_named_frames(workspace, frames)

    assert get_statuses_by_name(workspace, ids) == {"frame": "unscreened"}


@pytest.mark.parametrize(("selected_name", "other_name"), [("ridge", "opposite"), ("opposite", "ridge")])
def test_burst_spans_a_location_that_is_named_after_a_deployment(workspace, selected_name, other_name):
    declare_deployment(workspace, "opposite", location="ridge")
    store_predictions(workspace, other_name, [(START, "human")], instrument="camera")
    [image_id] = store_predictions(workspace, selected_name, [(START, DEER)], instrument="camera")
    store_detector_checks(workspace, {image_id: ()})

    rows = PersonFilter(Workspace.open(workspace)).list_nonpublic([selected_name]).to_pylist()

    assert {row["image_id"]: row["status"] for row in rows}.get(image_id) == "near_person"


def test_query_by_ids_finds_revised_and_removed_images_and_no_other_in_their_range(workspace):
    images = [(START + timedelta(hours=index), "human") for index in range(3)]
    removed_id, _, revised_id = store_predictions(workspace, "ridge", images, instrument="camera")
    predictions = open_repository(workspace, "predictions")
    predictions.revise_rows("true", Revision)
    predictions.remove_keys([removed_id])

    scope = EvidenceScope(image_ids=[removed_id, revised_id])
    with open_evidence_session(Workspace.open(workspace), scope) as session:
        statuses = session.fetch_rows("SELECT image_id, status FROM image_statuses ORDER BY image_id")

    assert statuses == [(removed_id, "person"), (revised_id, "person")]


def test_people_commands_list_and_clear_an_image(workspace):
    [image_id] = store_predictions(workspace, "ridge", [(START, "human")], instrument="camera")

    [row] = read_command_rows(workspace, "people", "list", "--deployment", "ridge")
    assert (row["image_id"], row["status"]) == (image_id, "person")

    assert "Images cleared: 1" in invoke_command(workspace, "people", "clear", image_id, "--by", "Ana").stderr
    assert PersonFilter(Workspace.open(workspace)).select_public([image_id]) == [image_id]


def test_each_relation_can_be_required_on_its_own(workspace):
    image_ids = store_predictions(workspace, "ridge", [(START, "human")], instrument="camera")
    scope = EvidenceScope(image_ids=image_ids)

    assert_requirable_alone(
        PERSON_FILTER_CATALOG, lambda: open_evidence_session(Workspace.open(workspace), scope)
    )
