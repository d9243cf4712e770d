"""Measures accuracy against labels spent, for `labels suggest` and for random choice.

The reviewer is simulated: it answers with the true labels, which the workspace otherwise never sees.
"""

import argparse
import csv
import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.embeddings.embedder import resolve_embedder
from taxastream.embeddings.kernel_classifier import predict_labels
from taxastream.embeddings.vectors import load_vectors
from taxastream.training.examples import Example, encode_labels, read_decodable_examples, read_images
from taxastream.training.inputs import read_examples
from taxastream.training.splits import assign_folds, generate_groupings

_RANDOM_DRAW_COUNT = 10


class TimedWorkspace:
    """Runs commands as a user would, and sums their wall time by command name."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.durations_s: dict[str, float] = defaultdict(float)

    def run_command(self, command: str, *arguments: object) -> str:
        started_at = time.monotonic()
        program = [sys.executable, "-m", "taxastream_services", "--workspace", str(self.root)]
        output = subprocess.check_output([*program, *command.split(), *map(str, arguments)], text=True)
        self.durations_s[command] += time.monotonic() - started_at
        return output

    def import_labels(self, labels_by_id: Mapping[str, str]) -> None:
        sheet_path = self.root.parent / "labels.csv"
        write_sheet(sheet_path, [("image_id", "label"), *labels_by_id.items()])
        self.run_command("labels import", sheet_path, "--by", "simulated reviewer")


def write_sheet(path: Path, rows: Sequence[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def split_off_test_fold(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Return a pool and a test set of a third of the images, with each burst on one side."""
    examples, metadata = zip(*read_decodable_examples(examples, "Reading"), strict=True)
    groupings = generate_groupings(examples, metadata, has_numbered_bursts=True)
    _, folds = assign_folds(encode_labels(examples)[0], groupings, fold_count=3)
    return list(compress(examples, folds != 0)), list(compress(examples, folds == 0))


def store_unlabelled_pool(workspace: TimedWorkspace, pool: Sequence[Example]) -> dict[str, str]:
    """Store copies of `pool` that are in no class directory, and return the true labels by image id."""
    pool_directory = workspace.root.parent / "pool"
    pool_directory.mkdir()
    labels_by_name = {example.path.name: example.label for example in pool}
    for example in pool:
        shutil.copyfile(example.path, pool_directory / example.path.name)
    workspace.run_command("classify", pool_directory, "--deployment", "pool")
    query = "select image_id, source from predictions order by 1"
    sheet = TimedWorkspace(workspace.root).run_command("sql", query, "--format", "csv")
    return {
        row["image_id"]: labels_by_name[Path(row["source"]).name]
        for row in csv.DictReader(io.StringIO(sheet))
    }


def print_learning_curves(
    root: Path,
    true_labels: Mapping[str, str],
    suggested_ids: Sequence[str],
    test: Sequence[Example],
    step: int,
) -> None:
    """Score the kernel classifier on the backbone's vectors, which is quick enough to repeat."""
    workspace = Workspace.open(root)
    backbone = resolve_embedder(workspace, DEFAULT_MODEL_NAME, use_backbone=True)
    pool = load_vectors(workspace, DEFAULT_MODEL_NAME, true_labels, use_backbone=True)
    test_matrix = backbone.embed_images(list(read_images(test, backbone.input_px, "Reading")))
    test_labels = np.array([example.label for example in test])

    def compute_accuracy(image_ids: Sequence[str]) -> float:
        labelled = pool.select_images(image_ids)
        labels = [true_labels[image_id] for image_id in labelled.image_ids]
        return float(np.mean(test_labels == predict_labels(labelled.matrix, labels, test_matrix).labels))

    random_orders = [
        np.random.default_rng(seed).permutation(pool.image_ids) for seed in range(_RANDOM_DRAW_COUNT)
    ]
    print("labels  suggested  random (mean, SD)")
    for label_count in range(step, len(suggested_ids) + 1, step):
        random_scores = [compute_accuracy(order[:label_count].tolist()) for order in random_orders]
        print(
            f"{label_count:6} {compute_accuracy(suggested_ids[:label_count]):10.3f} "
            f"{np.mean(random_scores):7.3f} {np.std(random_scores, ddof=1):.3f}",
            flush=True,
        )


def print_trained_scores(choice_name: str, workspace: TimedWorkspace, test_sheet_path: Path) -> None:
    workspace.run_command("train", "--from-labels")
    scores = json.loads(TimedWorkspace(workspace.root).run_command("evaluate", test_sheet_path, "--json"))
    durations = ", ".join(f"{command} {seconds:.0f} s" for command, seconds in workspace.durations_s.items())
    print(
        f"{choice_name}: accuracy {scores['accuracy']:.3f}, macro-F1 {scores['macro_f1']:.3f}, "
        f"in {sum(workspace.durations_s.values()) / 60:.1f} min ({durations})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pool", type=Path, help="class directories, whose file names are all different")
    parser.add_argument("--val", type=Path, help="test images; default: a third of the pool's bursts")
    parser.add_argument("--labels", dest="label_count", type=int, default=500)
    parser.add_argument("--round", dest="round_size", type=int, default=100, help="images per suggestion")
    parser.add_argument("--train-random", action="store_true", help="also train on one random choice")
    parser.add_argument("--keep", type=Path, help="a new directory in which to leave the workspaces")
    arguments = parser.parse_args()
    pool = read_examples(arguments.pool)
    pool, test = (pool, read_examples(arguments.val)) if arguments.val else split_off_test_fold(pool)
    print(f"{len(pool):,} unlabelled images, {len(test):,} test images", flush=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.keep or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        test_sheet_path = directory / "test.csv"
        write_sheet(
            test_sheet_path, [("path", "label"), *((image.path.absolute(), image.label) for image in test)]
        )
        workspace = TimedWorkspace(directory / "suggested")
        random_workspace = TimedWorkspace(directory / "random")
        true_labels = store_unlabelled_pool(workspace, pool)
        suggested_ids: list[str] = []
        while len(suggested_ids) < min(arguments.label_count, len(true_labels)):
            sheet = workspace.run_command("labels suggest", "--images", arguments.round_size)
            if not suggested_ids:
                shutil.copytree(workspace.root, random_workspace.root)
            round_ids = [row["image_id"] for row in csv.DictReader(io.StringIO(sheet))]
            workspace.import_labels({image_id: true_labels[image_id] for image_id in round_ids})
            suggested_ids += round_ids
        print_learning_curves(workspace.root, true_labels, suggested_ids, test, arguments.round_size)
        print_trained_scores("Suggested", workspace, test_sheet_path)
        if arguments.train_random:
            random_ids = np.random.default_rng(0).permutation(list(true_labels))[: len(suggested_ids)]
            random_workspace.import_labels({image_id: true_labels[image_id] for image_id in random_ids})
            print_trained_scores("Random", random_workspace, test_sheet_path)


if __name__ == "__main__":
    main()
