from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
import torch

from taxastream.media.preprocessing import Preprocessing
from taxastream.models.network import Network
from taxastream.training import trainer as trainer_module
from taxastream.training.augmentation import DRAWS_PER_IMAGE, augment_batch
from taxastream.training.dataset import build_dataset
from taxastream.training.inputs import read_training_inputs
from taxastream.training.job import MemberJob
from taxastream.training.recipe import Augmentation, Member, Recipe, Stage, load_recipe
from taxastream.training.trainer import MemberTrainer
from tests.support.clock import FakeClock

TINY_MEMBER = Member(model="deit_tiny_distilled_patch16_224", size_px=32, blocks=1, pretrained=False)
CPU = torch.device("cpu")


class TickingClock(FakeClock):
    """Starts at Unix time 0, and advances by one second after each reading."""

    def __init__(self):
        super().__init__(datetime.fromtimestamp(0, UTC))

    def now(self):
        current_time = super().now()
        self.advance(1)
        return current_time


@pytest.fixture(scope="module")
def dataset(simulated_lake, tmp_path_factory):
    """The simulated validation images, at 32 px."""
    inputs = read_training_inputs([simulated_lake / "val"], simulated_lake / "taxonomy.csv")
    recipe = Recipe(stages=[Stage(steps=1)], members=[TINY_MEMBER] * 2)
    return build_dataset(inputs, recipe, tmp_path_factory.mktemp("run"))


def build_job(dataset, *stages, member=TINY_MEMBER):
    recipe = Recipe(stages=list(stages), members=[member, member])
    return MemberJob(recipe, 0, dataset.image_sets, dataset.preprocessing, dataset.taxonomy, None)


def get_learning_rate(trainer):
    return trainer.optimizer.param_groups[0]["lr"]


def test_a_student_learns_the_runner_up_class_of_its_soft_targets(dataset, tmp_path):
    member = Member(model="test_resnet", size_px=32, learning_rate=5e-3, target="one-hot", pretrained=False)
    train_set = dataset.image_sets["train"]
    # No label indicates these runner-up classes, so only the soft targets can teach them.
    runner_up_classes = (train_set.classes + 2) % 5
    soft_targets_path = tmp_path / "soft-targets.npy"
    np.save(soft_targets_path, 0.6 * np.eye(5)[train_set.classes] + 0.4 * np.eye(5)[runner_up_classes])
    job = build_job(dataset, Stage(steps=100, batch_size=16), member=member)
    trainer = MemberTrainer(replace(job, soft_targets_path=soft_targets_path), CPU)

    trainer.run_stages()

    logits, _ = trainer.network.eval()(torch.from_numpy(train_set.map_pixels(32)[train_set.rows]))
    assert np.mean(logits.argsort(dim=1)[:, -2].numpy() == runner_up_classes) > 0.6


def test_a_plateau_cuts_the_learning_rate_twice_and_the_best_weights_are_kept(dataset, monkeypatch):
    validation_scores = iter([0.1, 0.5, *[0.2] * 20])
    monkeypatch.setattr(trainer_module, "compute_macro_f1", lambda *_: next(validation_scores))
    stage = Stage(steps=99, batch_size=4, validate_every=1, patience=2, schedule="constant")
    trainer = MemberTrainer(build_job(dataset, stage), CPU)
    learning_rates = []
    head_weights = []

    def record_rate_and_head(_now):
        learning_rates.append(get_learning_rate(trainer))
        head_weights.append(trainer.network.backbone.head.weight.clone())

    trainer.run_stages(after_step=record_rate_and_head)

    assert learning_rates == pytest.approx([1e-4] * 4 + [1e-5] * 2 + [1e-6] * 2)
    assert torch.equal(trainer.network.backbone.head.weight, head_weights[1])


def test_a_deadline_compresses_every_stage_in_proportion_to_its_steps(dataset):
    job = build_job(dataset, Stage(steps=30_000, batch_size=4), Stage(steps=10_000, batch_size=4))
    trainer = MemberTrainer(job, CPU, clock=TickingClock())
    last_step_times = {}

    trainer.run_stages(40, lambda now: last_step_times.update({trainer.progress.stage_index: now}))

    assert last_step_times == {0: 30, 1: 40}
    assert get_learning_rate(trainer) < 2e-5


@pytest.mark.parametrize("is_upright", [True, False])
def test_augmentation_turns_images_upside_down_only_if_they_are_not_upright(is_upright):
    pixels = torch.zeros(64, 32, 32, 3, dtype=torch.uint8)
    pixels[:, :16] = 200
    draws = torch.rand(64, DRAWS_PER_IMAGE, generator=torch.Generator().manual_seed(0)) * 2 - 1
    preprocessing = Preprocessing(kind="frame", is_upright=is_upright, reference_px=32)

    augmented = augment_batch(pixels, draws, Augmentation(blur_px=1), preprocessing)

    is_top_brighter = augmented[:, :16].mean(dim=(1, 2, 3)) > augmented[:, 16:].mean(dim=(1, 2, 3))
    assert bool(is_top_brighter.all()) == is_upright


@pytest.mark.parametrize("recipe_name", ["edeit", "cls"])
def test_the_full_size_members_of_a_paper_recipe_run_and_accept_a_new_head(recipe_name):
    members_by_model = {member.model: member for member in load_recipe(recipe_name).members}
    for member in members_by_model.values():
        # The meta device checks shapes without allocating or computing.
        with torch.device("meta"):
            network = Network(member, 2).eval()
            network.backbone.reset_classifier(5)
            logits, embeddings = network(torch.zeros(3, member.size_px, member.size_px, 3))

        assert logits.shape == (3, 5)
        assert embeddings.shape == (3, network.backbone.num_features)
        assert network.head_parameter_names
