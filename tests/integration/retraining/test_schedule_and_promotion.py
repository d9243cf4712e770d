import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from taxastream.core.settings import RetrainSettings, Settings
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.models.registry import ModelRegistry
from taxastream.retraining.decisions import Decision, find_unfinished_decision, store_decision
from taxastream.retraining.promotion import finish_passed_decision
from taxastream.retraining.runner import retrain_model
from taxastream.retraining.schedule import find_retraining_cause
from taxastream.review.audits import draw_audit, read_pending_audit_sheet
from taxastream.review.label_store import store_labels
from taxastream.review.uncertainty import select_uncertain_images
from taxastream.survey import Selection
from tests.support.models import write_synthetic_model
from tests.support.tables import query_rows, store_predictions


def open_with_retrain_settings(workspace_root, **retrain_settings):
    settings = Settings(retrain=RetrainSettings(**retrain_settings))
    return replace(Workspace.open(workspace_root), settings=settings)


@pytest.fixture
def passed_decision(workspace):
    """The decision of a retraining that was killed just after it stored that its challenger had passed."""
    registry = ModelRegistry(Workspace.open(workspace))
    champion = registry.get_current_model("default")
    challenger = write_synthetic_model(workspace)
    decision = Decision(
        decision_id="1",
        model_name="default",
        cause="schedule",
        champion=champion.version,
        started_at=datetime.now(UTC),
        new_label_count=1,
        reason="It won.",
        challenger=challenger.version,
        has_passed=True,
    )
    store_decision(Workspace.open(workspace), decision)
    return decision


def test_missed_runs_cause_one_retraining_and_so_do_enough_new_labels(workspace):
    weekly_workspace = open_with_retrain_settings(workspace, schedule="0 3 * * SUN", after_labels=2)
    model = ModelRegistry(weekly_workspace).get_current_model("default")
    assert find_retraining_cause(weekly_workspace, "default", model.manifest.created_at) is None

    manifest = json.loads(model.manifest_path.read_text())
    model.manifest_path.write_text(json.dumps(manifest | {"created_at": "2020-01-01T00:00:00Z"}))
    assert find_retraining_cause(weekly_workspace, "default") == "schedule"

    decision = retrain_model(weekly_workspace, "default", "schedule", train_model=None)
    assert "no new labels" in decision.reason
    assert find_retraining_cause(weekly_workspace, "default", decision.started_at) is None
    assert (
        find_retraining_cause(weekly_workspace, "default", decision.started_at + timedelta(7)) == "schedule"
    )

    image_ids = store_predictions(workspace, "lake", [(None, "dirt")] * 2)
    for image_id, expected_cause in zip(image_ids, [None, "labels"], strict=True):
        store_labels(weekly_workspace, {image_id: [PersonLabel("daphnia")]}, "import")
        assert find_retraining_cause(weekly_workspace, "default", decision.started_at) == expected_cause
    assert find_retraining_cause(weekly_workspace, "pond", datetime(2020, 1, 1, tzinfo=UTC)) is None


@pytest.mark.parametrize("is_unattended", [False, True])
def test_passed_challenger_is_acted_on_after_a_crash(workspace, passed_decision, is_unattended):
    restarted_workspace = open_with_retrain_settings(workspace, unattended=is_unattended)
    assert find_retraining_cause(restarted_workspace, "default") == "unfinished"
    backfilled_models = []

    decision = find_unfinished_decision(restarted_workspace, "default")
    finish_passed_decision(restarted_workspace, decision, backfilled_models.append)

    [alert] = query_rows(workspace, "from alerts")
    assert ("models promote" in alert["message"]) != is_unattended
    assert len(backfilled_models) == (2 if is_unattended else 0)
    expected_version = passed_decision.challenger if is_unattended else passed_decision.champion
    assert ModelRegistry(restarted_workspace).get_current_version("default") == expected_version
    assert find_retraining_cause(restarted_workspace, "default") is None


def test_failed_backfill_raises_an_alert_and_resuming_does_not_undo_a_rollback(workspace, passed_decision):
    def raise_disk_full(_model):
        raise OSError("No space left")

    unattended_workspace = open_with_retrain_settings(workspace, unattended=True)
    registry = ModelRegistry(unattended_workspace)
    with pytest.raises(OSError, match="No space"):
        finish_passed_decision(unattended_workspace, passed_decision, raise_disk_full)
    assert "No space left" in query_rows(workspace, "from alerts order by raised_at")[1]["message"]
    assert find_retraining_cause(unattended_workspace, "default") == "unfinished"

    registry.roll_back_model("default")
    finish_passed_decision(unattended_workspace, passed_decision, raise_disk_full)

    assert registry.get_current_version("default") == passed_decision.champion
    assert find_retraining_cause(unattended_workspace, "default") is None


def test_uncertainty_queue_holds_neither_labelled_nor_audited_images(workspace):
    opened_workspace = Workspace.open(workspace)
    images = [(None, "dirt", {"confidence": index / 10}) for index in range(10)]
    labelled_id, *unlabelled_ids = store_predictions(workspace, "lake", images)
    draw_audit(opened_workspace, Selection(), 3, seed=0)
    store_labels(opened_workspace, {labelled_id: [PersonLabel("dirt")]}, "import")
    audited_ids = read_pending_audit_sheet(opened_workspace)["image_id"].to_pylist()
    eligible_ids = [image_id for image_id in unlabelled_ids if image_id not in audited_ids]

    assert select_uncertain_images(opened_workspace, "default", 4) == eligible_ids[:4]
    assert select_uncertain_images(opened_workspace, "pond", 4) == []
