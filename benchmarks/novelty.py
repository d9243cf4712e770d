"""Trains without some classes, and measures how well their images, and foreign ones, score as novel."""

import argparse
import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.evaluation.results import evaluate_examples
from taxastream.inference.cascade import Cascade
from taxastream.inference.ensemble import PredictionBatch
from taxastream.models.registry import ModelRegistry
from taxastream.training.inputs import read_examples, read_training_inputs
from taxastream_jobs.training.session import open_training_session
from taxastream_taxonomy.rollup import UNKNOWN_TAXON


def compute_auroc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    pair_count = len(positive_scores) * len(negative_scores)
    return mannwhitneyu(positive_scores, negative_scores).statistic / pair_count


def format_table_row(set_name: str, predictions: PredictionBatch, known_predictions: PredictionBatch) -> str:
    """Score how well novelty, and low confidence, separate `predictions` from those of the known classes."""
    novelty_auroc = compute_auroc(predictions.novelty, known_predictions.novelty)
    confidence_auroc = compute_auroc(-predictions.confidences, -known_predictions.confidences)
    unknown_share = np.mean([taxon is UNKNOWN_TAXON for taxon in predictions.taxa])
    full_depth_share = np.mean([taxon.is_label for taxon in predictions.taxa])
    return (
        f"{set_name:10} {len(predictions):6} {novelty_auroc:17.3f} {confidence_auroc:24.3f} "
        f"{unknown_share:8.3f} {full_depth_share:20.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--leave-out", dest="left_out_labels", nargs="+", required=True, metavar="CLASS")
    parser.add_argument(
        "--foreign", type=Path, required=True, help="class directories from another instrument"
    )
    parser.add_argument("--taxonomy", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--workspace", type=Path, required=True, help="its model is reused if it has one")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    left_out_labels = set(arguments.left_out_labels)

    workspace = Workspace.open(arguments.workspace)
    registry = ModelRegistry(workspace)
    if not registry.get_current_version(DEFAULT_MODEL_NAME):
        inputs = read_training_inputs([arguments.train], arguments.taxonomy)
        train_examples = [example for example in inputs.train if example.label not in left_out_labels]
        with open_training_session("default", arguments.minutes) as session:
            session.train_model(
                workspace, DEFAULT_MODEL_NAME, replace(inputs, train=train_examples), time.time()
            )

    cascade = Cascade(registry.get_current_model(DEFAULT_MODEL_NAME), workspace)
    validation_examples = read_examples(arguments.val)
    examples_by_set = {
        "known": [example for example in validation_examples if example.label not in left_out_labels],
        "left out": [example for example in validation_examples if example.label in left_out_labels],
        "foreign": read_examples(arguments.foreign),
    }
    predictions_by_set = {
        set_name: evaluate_examples(cascade, examples).served_predictions
        for set_name, examples in examples_by_set.items()
    }
    print("images      count  AUROC of novelty  AUROC of low confidence  unknown  named at full depth")
    for set_name, predictions in predictions_by_set.items():
        print(format_table_row(set_name, predictions, predictions_by_set["known"]))


if __name__ == "__main__":
    main()
