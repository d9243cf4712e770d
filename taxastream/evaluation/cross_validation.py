"""K-fold cross-validation, for a data set that has no split of its own."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from taxastream.core.logging import logger, warn_with_examples
from taxastream.core.workspace import Workspace
from taxastream.errors import BadImageError, UserError
from taxastream.evaluation.results import Evaluation, evaluate_examples
from taxastream.inference.cascade import Cascade
from taxastream.models.layout import ModelVersion
from taxastream.models.metrics import compute_accuracy, compute_macro_f1
from taxastream.sources.files import read_image_bytes
from taxastream.training.examples import (
    Example,
    ExampleMetadata,
    encode_labels,
    iterate_with_progress,
    read_example_metadata,
)
from taxastream.training.inputs import TrainingInputs
from taxastream.training.pixel_cache import choose_preprocessing
from taxastream.training.splits import assign_folds, generate_groupings

type TrainFunction = Callable[[Workspace, TrainingInputs], ModelVersion]


@dataclass(frozen=True)
class FoldScores:
    fold_name: str
    """The fold's number from 1, or "all" for the pooled predictions."""
    image_count: int
    accuracy: float
    macro_f1: float


def cross_validate(
    workspace: Workspace, inputs: TrainingInputs, fold_count: int, train_model: TrainFunction
) -> list[FoldScores]:
    """Return the scores of each fold, then those of all images. Each fold is tested on unseen images."""
    examples, metadata = _deduplicate_examples(inputs.train)
    classes, labels = encode_labels(examples)
    groupings = generate_groupings(
        examples, metadata, has_numbered_bursts=choose_preprocessing(examples).is_upright
    )
    grouping_name, fold_indexes = assign_folds(classes, groupings, fold_count)
    if len(np.unique(fold_indexes)) < fold_count:
        raise UserError(f"There are too few distinct images for {fold_count} folds. Lower --folds.")
    logger.info(f"{len(examples):,} distinct images in {fold_count} folds, keeping {grouping_name} together.")

    workspace.root.mkdir(parents=True, exist_ok=True)
    fold_scores = []
    true_classes = []
    predicted_classes = []
    for fold_index in range(fold_count):
        train_examples = [examples[row] for row in np.flatnonzero(fold_indexes != fold_index)]
        test_examples = [examples[row] for row in np.flatnonzero(fold_indexes == fold_index)]
        evaluation = _train_and_evaluate_fold(
            workspace, replace(inputs, train=train_examples), test_examples, train_model
        )
        # Each fold's model numbers its own labels.
        global_classes = np.array([labels.index(label) for label in evaluation.labels])
        true_classes.append(global_classes[evaluation.true_classes])
        predicted_classes.append(global_classes[evaluation.predicted_classes])
        fold_scores.append(_score_fold(str(fold_index + 1), true_classes[-1], predicted_classes[-1]))
        logger.info(f"Fold {fold_index + 1} of {fold_count}: accuracy {fold_scores[-1].accuracy:.3f}.")
    return [*fold_scores, _score_fold("all", np.concatenate(true_classes), np.concatenate(predicted_classes))]


def _train_and_evaluate_fold(
    workspace: Workspace,
    fold_inputs: TrainingInputs,
    test_examples: Sequence[Example],
    train_model: TrainFunction,
) -> Evaluation:
    """Train in a temporary local workspace, so that no model is registered in `workspace`."""
    with tempfile.TemporaryDirectory(dir=workspace.root, prefix="fold-") as directory:
        fold_workspace = Workspace(Path(directory), workspace.settings.model_copy(update={"storage": None}))
        model = train_model(fold_workspace, fold_inputs)
        return evaluate_examples(Cascade(model, fold_workspace), test_examples)


def _score_fold(fold_name: str, true_classes: np.ndarray, predicted_classes: np.ndarray) -> FoldScores:
    return FoldScores(
        fold_name=fold_name,
        image_count=len(true_classes),
        accuracy=compute_accuracy(true_classes, predicted_classes),
        macro_f1=compute_macro_f1(true_classes, predicted_classes),
    )


def _deduplicate_examples(examples: Sequence[Example]) -> tuple[list[Example], list[ExampleMetadata]]:
    """Return the first readable example with each content hash, and the metadata of those examples."""
    examples_by_hash: dict[str, Example] = {}
    distinct_metadata = []
    skipped_descriptions = []
    for example in iterate_with_progress(examples, "Reading"):
        try:
            metadata = read_example_metadata(example, read_image_bytes(example.path))
        except BadImageError as error:
            skipped_descriptions.append(f"{example.path}: {error}")
            continue
        if metadata.content_hash in examples_by_hash:
            skipped_descriptions.append(f"{example.path} = {examples_by_hash[metadata.content_hash].path}")
        else:
            examples_by_hash[metadata.content_hash] = example
            distinct_metadata.append(metadata)
    warn_with_examples(skipped_descriptions, "files are duplicates or cannot be read, and are skipped")
    return list(examples_by_hash.values()), distinct_metadata
