"""Compares target types, sampling, input size and architecture, on data subsampled to a long tail.

Each variant is an ensemble of three small members that differ only in their seed. All get the same
number of steps, so the result does not depend on the machine's speed.
"""

import argparse
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from taxastream.core.hardware import count_cpu_cores, has_native_bf16
from taxastream.evaluation.summary import MAX_TAIL_CLASS_SIZE, MIN_HEAD_CLASS_SIZE
from taxastream.inference.backends.torch_backend import TorchBackend
from taxastream.inference.combination import (
    average_probabilities,
    compute_agreement,
    compute_member_probabilities,
)
from taxastream.models.metrics import compute_log_loss, compute_macro_f1, compute_top_k_accuracy
from taxastream.training.calibration import fit_calibration
from taxastream.training.dataset import TrainingDataset, build_dataset
from taxastream.training.examples import encode_labels
from taxastream.training.initial_weights import fetch_initial_weights
from taxastream.training.inputs import TrainingInputs, read_training_inputs
from taxastream.training.job import MemberJob
from taxastream.training.recipe import Member, Recipe, Stage
from taxastream.training.splits import rank_within_class
from taxastream.training.trainer import MemberTrainer
from taxastream_taxonomy.rollup import AncestorSelector

_MEMBER_COUNT = 3
_MAX_CLASS_SIZE = 400
_MIN_CLASS_SIZE = 5
_BASE_MEMBER = {
    "model": "deit_tiny_patch16_224.fb_in1k",
    "blocks": 6,
    "size_px": 64,
    "learning_rate": 5e-4,
    "smoothing": 0.2,
}
# Each variant's overrides of `_BASE_MEMBER`, and its stage's `balance`.
_VARIANTS = {
    "one-hot": ({"target": "one-hot"}, 0.35),
    "uniform smoothing": ({}, 0.35),
    "contextual smoothing": ({"target": "contextual"}, 0.35),
    "contextual, share 0.03": ({"target": "contextual", "smoothing": 0.03}, 0.35),
    "natural sampling": ({}, 0.0),
    "even sampling": ({}, 1.0),
    "96 px": ({"size_px": 96}, 0.35),
    "ResNet-18": ({"model": "resnet18.a1_in1k", "blocks": None, "learning_rate": 2e-3}, 0.35),
}
_COLUMN_TITLES = ("Variant", "Head", "Tail", "Tail, top 3", "Macro-F1", "Log loss", "Three together", "S")


def subsample_to_long_tail(inputs: TrainingInputs) -> TrainingInputs:
    """Drop training images so that the class sizes fall geometrically, in their existing order."""
    labels_by_size = [label for label, _ in Counter(example.label for example in inputs.train).most_common()]
    classes, _ = encode_labels(inputs.train, labels_by_size)
    class_quotas = np.geomspace(_MAX_CLASS_SIZE, _MIN_CLASS_SIZE, len(labels_by_size)).round()
    selected_rows = np.flatnonzero(rank_within_class(classes) < class_quotas[classes])
    return replace(inputs, train=[inputs.train[row] for row in selected_rows])


def train_and_compute_validation_logits(job: MemberJob) -> np.ndarray:
    torch.set_num_threads(1)
    trainer = MemberTrainer(job, torch.device("cpu"))
    trainer.run_stages()
    validation_set = job.image_sets["validation"]
    backend = TorchBackend(trainer.network, "cpu", use_bf16=has_native_bf16("cpu"))
    return backend.run_inference(validation_set.map_pixels(job.member.size_px)[validation_set.rows]).logits


def compute_head_and_tail_masks(dataset: TrainingDataset) -> tuple[np.ndarray, np.ndarray]:
    """Return which validation images are of a head class, and which of a tail class."""
    class_sizes = np.bincount(dataset.image_sets["train"].classes)
    true_class_sizes = class_sizes[dataset.image_sets["validation"].classes]
    return true_class_sizes >= MIN_HEAD_CLASS_SIZE, true_class_sizes <= MAX_TAIL_CLASS_SIZE


def format_table_row(variant_name: str, member_logits: np.ndarray, dataset: TrainingDataset) -> str:
    """Give each score's mean and standard deviation over the members, then the scores of their ensemble."""
    true_classes = dataset.image_sets["validation"].classes
    ancestor_selector = AncestorSelector(dataset.taxonomy, dataset.labels)
    calibration = fit_calibration(member_logits, np.zeros(len(true_classes)), true_classes, ancestor_selector)
    member_probabilities = compute_member_probabilities(member_logits, calibration.member_temperatures)
    is_head, is_tail = compute_head_and_tail_masks(dataset)
    member_scores = [
        [
            compute_top_k_accuracy(true_classes[is_head], probabilities[is_head], 1),
            compute_top_k_accuracy(true_classes[is_tail], probabilities[is_tail], 1),
            compute_top_k_accuracy(true_classes[is_tail], probabilities[is_tail], 3),
            compute_macro_f1(true_classes, probabilities.argmax(axis=1)),
            compute_log_loss(true_classes, probabilities),
        ]
        for probabilities in member_probabilities
    ]
    cells = [f"{scores.mean():.3f} ± {scores.std(ddof=1):.3f}" for scores in np.transpose(member_scores)]
    ensemble_accuracy = compute_top_k_accuracy(
        true_classes, average_probabilities(member_probabilities, "geometric"), 1
    )
    mean_agreement = compute_agreement(member_probabilities).mean()
    return f"| {variant_name} | {' | '.join(cells)} | {ensemble_accuracy:.3f} | {mean_agreement:.3f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "val", "taxonomy"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    inputs = subsample_to_long_tail(
        read_training_inputs([arguments.train], arguments.taxonomy, arguments.val)
    )
    recipes = {
        variant_name: Recipe(
            stages=[Stage(steps=arguments.steps, balance=balance, head_learning_rate=2e-3)],
            members=[Member(**_BASE_MEMBER | overrides)] * _MEMBER_COUNT,
        )
        for variant_name, (overrides, balance) in _VARIANTS.items()
    }
    # One member of each variant, so that one pixel cache has every input size.
    combined_recipe = Recipe(
        stages=[Stage(steps=1)], members=[recipe.members[0] for recipe in recipes.values()]
    )
    with (
        tempfile.TemporaryDirectory() as run_directory,
        ProcessPoolExecutor(count_cpu_cores(), get_context("spawn")) as pool,
    ):
        dataset = build_dataset(inputs, combined_recipe, Path(run_directory))
        initial_weights = fetch_initial_weights(combined_recipe, Path(run_directory))
        logits_by_variant = {}
        for (variant_name, recipe), weights in zip(recipes.items(), initial_weights, strict=True):
            jobs = [
                MemberJob(
                    recipe, index, dataset.image_sets, dataset.preprocessing, dataset.taxonomy, weights.path
                )
                for index in range(_MEMBER_COUNT)
            ]
            logits_by_variant[variant_name] = pool.map(train_and_compute_validation_logits, jobs)

        is_head, is_tail = compute_head_and_tail_masks(dataset)
        print(f"{len(inputs.train)} training images; scored on {is_head.sum()} head and {is_tail.sum()} tail")
        print(f"| {' | '.join(_COLUMN_TITLES)} |")
        print("| --- " * len(_COLUMN_TITLES) + "|")
        for variant_name, member_logits in logits_by_variant.items():
            print(format_table_row(variant_name, np.stack(list(member_logits)), dataset), flush=True)


if __name__ == "__main__":
    main()
