import shutil
from dataclasses import replace

import numpy as np
import pytest

from infra.simulated_files import write_camera_card, write_detector_file
from taxastream.core.settings import RetrainSettings, Settings
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.errors import UserError
from taxastream.inference.backends.loader import load_eager_backends
from taxastream.media.hashing import compute_content_hash
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.local import classify_files
from taxastream.retraining.dataset import build_retraining_dataset
from taxastream.retraining.runner import retrain_model
from taxastream.retraining.schedule import MANUAL_CAUSE
from taxastream.review.audits import draw_audit
from taxastream.review.label_store import store_labels
from taxastream.survey import Selection
from taxastream.training.examples import read_example_metadata
from taxastream.training.recipe import Stage
from taxastream.training.runner import train_model
from taxastream.training.time_budget import FinalizationPlan
from tests.support.models import fit_members_in_process
from tests.support.retraining import classify_season, store_true_labels
from tests.support.tables import query_rows, store_predictions


@pytest.fixture(scope="module")
def labelled_template(trained_template, simulated_season, tmp_path_factory):
    """A read-only workspace in which people have labelled a season, 20 images of it for an audit."""
    workspace = Workspace.open(
        shutil.copytree(trained_template, tmp_path_factory.mktemp("labelled") / "root")
    )
    classify_season(workspace, simulated_season)
    draw_audit(workspace, Selection(by="all"), 20, seed=0)
    store_true_labels(workspace, simulated_season)
    return workspace


def build_default_dataset(workspace):
    champion = ModelRegistry(workspace).get_current_model("default")
    return build_retraining_dataset(workspace, champion)


def compute_file_hashes(paths):
    return {compute_content_hash(path.read_bytes()) for path in paths}


def get_hours_by_frame(examples):
    """Return the capture hour of each example that is a crop, by the path of its frame."""
    return {
        example.frame_path: read_example_metadata(example, b"").capture_time_s // 3600
        for example in examples
        if example.frame_path
    }


def test_no_image_is_in_both_training_and_test_and_audited_ones_are_in_test(
    labelled_template, simulated_season
):
    dataset = build_default_dataset(labelled_template)

    test_examples = dataset.random_test_examples + dataset.selected_test_examples
    train_hashes = compute_file_hashes(example.path for example in dataset.inputs.train)
    test_hashes = compute_file_hashes(example.path for example in test_examples)
    audited_hashes = {row["content_hash"] for row in query_rows(labelled_template, "from audits")}
    champion_hashes = ModelRegistry(labelled_template).get_current_model("default").content_hashes
    original_hashes = champion_hashes["train"] | champion_hashes["validation"]
    assert train_hashes.isdisjoint(test_hashes)
    assert len(audited_hashes) == 20
    assert audited_hashes <= test_hashes
    assert train_hashes | test_hashes == original_hashes | compute_file_hashes(simulated_season)
    assert 0 < len(dataset.selected_test_examples) < len(simulated_season) / 3


def test_challenger_trained_on_shuffled_labels_is_rejected(labelled_template, tmp_path):
    workspace = Workspace.open(shutil.copytree(labelled_template.root, tmp_path / "workspace"))
    champion_version = ModelRegistry(workspace).get_current_version("default")

    def train_on_shuffled_labels(inputs, recipe):
        shuffled_labels = np.random.default_rng(0).permutation([example.label for example in inputs.train])
        examples = [
            replace(example, label=str(label))
            for example, label in zip(inputs.train, shuffled_labels, strict=True)
        ]
        recipe = recipe.map_members(lambda member: member.model_copy(update={"learning_rate": 3e-3}))
        # Compiling the challenger would take most of the time, and other tests cover that step.
        plan = FinalizationPlan(novelty_image_count=100, should_compile=False)
        return train_model(
            workspace,
            "default",
            replace(inputs, train=examples),
            recipe.model_copy(update={"stages": [Stage(steps=12)]}),
            fit_members_in_process,
            finalization_plan=plan,
        )

    decision = retrain_model(
        workspace, "default", MANUAL_CAUSE, train_on_shuffled_labels, backend_loader=load_eager_backends
    )

    assert not decision.has_passed
    assert ModelRegistry(workspace).get_current_version("default") == champion_version
    [row] = query_rows(workspace, "from decisions")
    assert row["only_champion_right"] > row["only_challenger_right"]
    assert row["challenger"] == decision.challenger
    assert sum(class_result["images"] for class_result in row["classes"]) == row["test_images"]


def test_camera_frames_are_trained_on_by_their_boxes_and_never_from_an_audited_hour(
    trained_workspace, tmp_path
):
    workspace = Workspace.open(trained_workspace)
    capture_times = [f"2024:05:01 {hour:02}:00:0{second}" for hour in range(12) for second in (0, 1)]
    card = write_camera_card(tmp_path / "card", capture_times)
    detections = {f"IMG{index}.JPG": [(1, 0.9)] for index in range(23)} | {"IMG23.JPG": []}
    write_detector_file(card / "md.json", detections)
    classify_files(workspace, [card], "ridge")
    draw_audit(workspace, Selection(by="all"), 4, seed=0)
    store_true_labels(workspace, dict.fromkeys(card.rglob("*.JPG"), "daphnia"))

    dataset = build_default_dataset(workspace)

    train_hours = get_hours_by_frame(dataset.inputs.train)
    test_hours = get_hours_by_frame(dataset.random_test_examples + dataset.selected_test_examples)
    assert train_hours
    assert len(train_hours) + len(test_hours) == 23
    assert set(train_hours.values()).isdisjoint(test_hours.values())


def test_missing_original_images_are_reported_with_a_remedy(trained_workspace, simulated_lake):
    settings = Settings(retrain=RetrainSettings(data=simulated_lake / "val"))
    workspace = replace(Workspace.open(trained_workspace), settings=settings)
    [image_id] = store_predictions(workspace, "lake", [(None, "dirt")])
    store_labels(workspace, {image_id: [PersonLabel("daphnia")]}, "import")

    with pytest.raises(UserError, match=r"None of the \d+ images.*--data"):
        build_default_dataset(workspace)
    decision = retrain_model(workspace, "default", "schedule", train_model=None)

    assert "failed" in decision.reason
    assert [row["message"] for row in query_rows(workspace, "from alerts")] == [decision.reason]
