import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.network import load_network
from taxastream.models.registry import ModelRegistry, NoModelError
from taxastream.models.training_records import TrainingRecords
from taxastream.models.verification import verify_models
from taxastream.retraining.schedule import find_due_models
from taxastream.storage.verification import verify_workspace
from taxastream.training.inputs import read_training_inputs
from taxastream.training.recipe import Member, Recipe, Stage, load_recipe
from taxastream.training.runner import train_model
from taxastream.training.time_budget import FinalizationPlan
from taxastream.training.trainer import MemberTrainer
from tests.support.models import fit_members_in_process

TINY_DEIT = {"model": "deit_tiny_distilled_patch16_224", "size_px": 32, "blocks": 1}
TINY_MEMBER = Member(**TINY_DEIT, pretrained=False)
TINY_RECIPE = Recipe(stages=[Stage(steps=1)], members=[TINY_MEMBER] * 2)
MINIMAL_PLAN = FinalizationPlan(
    validation_image_count=8, check_image_count=8, novelty_image_count=5, should_compile=False
)


@pytest.fixture(scope="module")
def small_inputs(simulated_lake):
    return read_training_inputs([simulated_lake / "val"])


def load_shrunken_recipe(recipe_name, stage_overrides, **member_overrides):
    """Load a built-in recipe with batches of 4 and two untrained members, changed by the overrides."""
    recipe = load_recipe(recipe_name)
    stages = [
        stage.model_copy(update={"batch_size": 4, **overrides})
        for stage, overrides in zip(recipe.stages, stage_overrides, strict=True)
    ]
    members = [
        member.model_copy(update={"pretrained": False, **member_overrides}) for member in recipe.members[:2]
    ]
    return recipe.model_copy(update={"stages": stages, "members": members})


def test_the_edeit_recipe_trains_and_compiles_at_a_small_size(small_inputs, tmp_path):
    recipe = load_shrunken_recipe("edeit", [{"epochs": 2}], **TINY_DEIT)

    model = train_model(Workspace.open(tmp_path), "default", small_inputs, recipe, fit_members_in_process)

    first, second = (
        load_network(member, 5, model.get_weights_path(index)).backbone
        for index, member in enumerate(model.manifest.members)
    )
    assert model.manifest.mean == "arithmetic"
    assert not torch.equal(first.head.weight, second.head.weight)
    assert first.head.bias.any()
    assert first.head_dist.bias.any()
    assert {path.suffix for path in model.path.iterdir()} == {".json", ".safetensors"}


def test_the_cls_recipe_runs_every_stage_at_a_small_size(simulated_lake, tmp_path):
    for label in ("dirt", "cyclops"):
        shutil.copytree(simulated_lake / "val" / label, tmp_path / "related" / label)
    inputs = read_training_inputs(
        [simulated_lake / "train"],
        simulated_lake / "taxonomy.csv",
        simulated_lake / "val",
        tmp_path / "related",
    )
    stage_overrides = [{"epochs": 0.2}, {"steps": 2, "validate_every": 1}, {"steps": 1}]
    recipe = load_shrunken_recipe("cls", stage_overrides, model="test_resnet", size_px=32)
    stage_descriptions = []

    def fit_members_and_record_stages(jobs, run_directory, deadline):
        for job in jobs:
            stage_descriptions.append(describe_trained_stages(job))
        return fit_members_in_process(jobs, run_directory, deadline)

    model = train_model(
        Workspace.open(tmp_path),
        "default",
        inputs,
        recipe,
        fit_members_and_record_stages,
        finalization_plan=MINIMAL_PLAN,
    )

    assert (
        stage_descriptions
        == [[("related", "SGD", 2), ("train", "RMSpropTF", 5), ("balanced", "RMSpropTF", 5)]] * 2
    )
    assert len(model.content_hashes["balanced"]) == 40
    assert len(model.content_hashes["validation"] - model.content_hashes["balanced"]) == 20
    assert [member.views for member in model.manifest.members] == ["windows-24"] * 2


def describe_trained_stages(job):
    """Train `job`, and return the image set, optimizer class and output count of each stage that ran."""
    trainer = MemberTrainer(job, torch.device("cpu"))
    descriptions = {}

    def record_current_stage(_now):
        stage_index = trainer.progress.stage_index
        output_count = trainer.network.backbone.get_classifier().out_features
        descriptions[stage_index] = (
            job.stages[stage_index].data,
            type(trainer.optimizer).__name__,
            output_count,
        )

    trainer.run_stages(after_step=record_current_stage)
    return list(descriptions.values())


def test_students_are_distilled_from_the_teachers_and_served_first(small_inputs, tmp_path):
    students = Recipe(stages=[Stage(steps=2)], members=[TINY_MEMBER.model_copy(update={"size_px": 48})] * 2)
    recipe = TINY_RECIPE.model_copy(update={"students": students})
    soft_targets_per_job = []

    def fit_members_and_record_soft_targets(jobs, run_directory, deadline):
        soft_targets_per_job.extend(job.soft_targets_path and np.load(job.soft_targets_path) for job in jobs)
        return fit_members_in_process(jobs, run_directory, deadline)

    model = train_model(
        Workspace.open(tmp_path),
        "default",
        small_inputs,
        recipe,
        fit_members_and_record_soft_targets,
        finalization_plan=MINIMAL_PLAN,
    )

    assert [member.size_px for member in model.manifest.members] == [48, 48, 32, 32]
    assert soft_targets_per_job[:2] == [None, None]
    np.testing.assert_allclose(np.sum(soft_targets_per_job[2:], axis=2), 1, atol=0.01)


def test_a_new_model_holds_no_image_or_path_and_at_chance_level_is_not_current(simulated_lake, tmp_path):
    workspace = Workspace.open(tmp_path)
    inputs = read_training_inputs([simulated_lake / "val"], validation_path=simulated_lake / "train")
    shuffled_labels = np.random.default_rng(0).permutation([example.label for example in inputs.validation])
    shuffled_examples = [
        replace(example, label=str(label))
        for example, label in zip(inputs.validation, shuffled_labels, strict=True)
    ]
    plan = FinalizationPlan(48, 48, 48, should_compile=False)
    shuffled_inputs = replace(inputs, validation=shuffled_examples)

    model = train_model(
        workspace, "default", shuffled_inputs, TINY_RECIPE, fit_members_in_process, finalization_plan=plan
    )

    model_bytes = b"".join(path.read_bytes() for path in model.path.iterdir())
    check_images = TrainingRecords(workspace).load_check_images(model)
    assert len(check_images) > 48
    assert check_images[0] not in model_bytes
    assert str(simulated_lake).encode() not in model_bytes
    assert TrainingRecords(workspace).load_origin(model)["data"] == [str(simulated_lake / "val")]

    registry = ModelRegistry(workspace)
    with pytest.raises(NoModelError, match=f"models promote {model.version}"):
        registry.get_current_model("default")
    assert find_due_models(workspace) == {}
    registry.promote_model(model)
    assert registry.get_current_model("default") == model

    weights = bytearray(model.get_weights_path(0).read_bytes())
    weights[-1] ^= 1
    model.get_weights_path(0).write_bytes(weights)
    assert (
        "member-0.safetensors does not match its checksum"
        in verify_workspace(workspace, verify_models)[0].detail
    )


@pytest.mark.parametrize(
    ("member_settings", "expected_message"),
    [
        ('model = "resnet19"\npretrained = false', "timm has no model named 'resnet19'"),
        ('model = "test_resnet"\npretrained = "gone.safetensors"', "Cannot get the pretrained weights"),
    ],
)
def test_a_member_that_cannot_be_built_is_reported(small_inputs, tmp_path, member_settings, expected_message):
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text("[[stages]]\nepochs = 1\n" + f"[[members]]\nsize_px = 32\n{member_settings}\n" * 2)
    recipe = load_recipe(str(recipe_path))

    with pytest.raises(UserError, match=expected_message):
        train_model(Workspace.open(tmp_path), "default", small_inputs, recipe, fit_members_in_process)


def test_a_deadline_that_leaves_no_time_to_train_is_refused(small_inputs, tmp_path):
    workspace = Workspace.open(tmp_path)

    with pytest.raises(UserError, match=r"too short for 60 images.*Raise --minutes"):
        train_model(
            workspace, "default", small_inputs, TINY_RECIPE, fit_members_in_process, deadline=time.time()
        )
