from pathlib import Path

import numpy as np
import pytest

from taxastream.training.batches import BatchSampler, TargetEncoder
from taxastream.training.job import ImageSet, MemberJob
from taxastream.training.recipe import Member, Recipe, Stage
from tests.support.models import build_manifest


@pytest.mark.parametrize(("balance", "expected_counts"), [(0, [90, 10]), (1, [50, 50])])
def test_balance_moves_sampling_from_natural_to_uniform_over_classes(balance, expected_counts):
    classes = np.repeat([0, 1], [90, 10])
    sampler = BatchSampler(classes, Stage(steps=1, batch_size=10, balance=balance), seed=[0])

    sampled_rows = np.concatenate([sampler.sample_batch(step) for step in range(10)])

    assert np.bincount(classes[sampled_rows]).tolist() == expected_counts


@pytest.mark.parametrize(
    ("target_type", "expected_targets"),
    [("one-hot", [1, 0, 0, 0, 0]), ("uniform", [0.8] + [0.05] * 4), ("contextual", [0.8, 0, 0, 0, 0.2])],
)
def test_each_target_type_distributes_the_smoothing_as_documented(target_type, expected_targets):
    manifest = build_manifest()
    member = Member(model="resnet18", size_px=32, target=target_type, smoothing=0.2)
    recipe = Recipe(stages=[Stage(steps=1)], members=[member, member])
    train_set = ImageSet(Path(), rows=np.arange(5), classes=np.arange(5), labels=tuple(manifest.labels))
    job = MemberJob(recipe, 0, {"train": train_set}, manifest.preprocessing, manifest.taxonomy, None)

    targets = TargetEncoder(job, job.stages[0]).encode_classes(np.array([0]))

    assert targets[0] == pytest.approx(expected_targets)
