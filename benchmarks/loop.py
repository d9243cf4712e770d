"""Replays ZooLake through the whole loop: train, stream, review, retrain on schedule, promote, backfill.

The data set's own labels replace the reviewer. Those of the last days are never given to the product.
"""

import argparse
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import numpy as np

from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.models.registry import ModelRegistry
from taxastream.review.label_store import store_labels
from taxastream.review.uncertainty import select_uncertain_images
from taxastream.sources.readers.spc import parse_file_name
from taxastream.survey import Survey
from taxastream.training.examples import Example
from taxastream.training.inputs import read_examples

_TRAINING_SHARE = 0.3
_TEST_SHARE = 0.25
_DECISION_POLL_INTERVAL_S = 5


@dataclass(frozen=True)
class TimeSplit:
    """The images before `stream_start` train the first model. Those from `test_start` on measure accuracy."""

    training_directory: Path
    stream_directory: Path
    stream_start: datetime
    test_start: datetime


def build_command_line(workspace_root: Path, *arguments: object) -> list[str]:
    command = [sys.executable, "-m", "taxastream_services", "--workspace", str(workspace_root)]
    return [*command, *map(str, arguments)]


def run_command(workspace_root: Path, *arguments: object) -> None:
    subprocess.run(build_command_line(workspace_root, *arguments), check=True, stdout=subprocess.DEVNULL)


def split_examples_by_day(examples: Sequence[Example], output_directory: Path) -> TimeSplit:
    """Copy the early days into class directories, and the others into one unlabelled directory."""
    dated_examples = []
    for example in examples:
        metadata = parse_file_name(example.path.name)
        if metadata and metadata.time:
            dated_examples.append((datetime.combine(metadata.time.date(), datetime.min.time()), example))
    days = sorted(day for day, _ in dated_examples)
    split = TimeSplit(
        training_directory=output_directory / "early",
        stream_directory=output_directory / "camera",
        stream_start=days[int(_TRAINING_SHARE * len(days))],
        test_start=days[int((1 - _TEST_SHARE) * len(days))],
    )
    for day, example in dated_examples:
        is_training_day = day < split.stream_start
        directory = split.training_directory / example.label if is_training_day else split.stream_directory
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(example.path, directory / example.path.name)
    return split


def store_true_labels(workspace_root: Path, true_labels: Mapping[str, str], image_ids: Iterable[str]) -> None:
    labels_by_image = {image_id: [PersonLabel(true_labels[image_id])] for image_id in image_ids}
    store_labels(Workspace.open(workspace_root), labels_by_image, "replay")


def compute_correctness_mask(
    workspace_root: Path, true_labels: Mapping[str, str], image_ids: Sequence[str]
) -> np.ndarray:
    """Return (images,) booleans: whether the stored prediction of each of `image_ids` is its true label."""
    rows = Survey(workspace_root).sql("SELECT image_id, label FROM predictions").to_pylist()
    predicted_labels = {row["image_id"]: row["label"] for row in rows}
    assert predicted_labels.keys() == true_labels.keys()
    return np.array([predicted_labels[image_id] == true_labels[image_id] for image_id in image_ids])


def serve_until_retrained(workspace_root: Path, watched_directory: Path, minutes: float) -> None:
    """Run the service with retraining due every minute, until it has stored a decision."""
    settings = f'[retrain]\nschedule = "* * * * *"\nminutes = {minutes}\n'
    (workspace_root / "taxastream.toml").write_text(settings)
    command = build_command_line(
        workspace_root, "serve", "--watch", watched_directory, "--deployment", "lake"
    )
    with subprocess.Popen(command) as service:
        while not Survey(workspace_root).sql("FROM decisions") and service.poll() is None:
            time.sleep(_DECISION_POLL_INTERVAL_S)
        service.send_signal(signal.SIGTERM)


def adopt_challenger(workspace_root: Path) -> str:
    """Promote and backfill the challenger even if it was rejected, and describe its decision."""
    [decision] = Survey(workspace_root).sql("FROM decisions WHERE challenger NOT NULL").to_pylist()
    run_command(workspace_root, "models", "promote", decision["challenger"])
    run_command(workspace_root, "backfill", "--adopt")
    return f"{'Passed' if decision['passed'] else 'Rejected'}: {decision['reason']}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoolake", type=Path, help="The directory with train, val and taxonomy.csv.")
    parser.add_argument("work_directory", type=Path, help="A first model that it already holds is reused.")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--retrain-minutes", type=float, default=6)
    parser.add_argument("--labels", type=int, default=600, dest="label_count")
    parser.add_argument("--audit", type=int, default=500, dest="audit_image_count")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    examples = read_examples(arguments.zoolake / "train", arguments.zoolake / "val")
    split = split_examples_by_day(examples, arguments.work_directory)

    baseline_root = arguments.work_directory / "first"
    if not baseline_root.exists():
        training_options = ["--taxonomy", arguments.zoolake / "taxonomy.csv", "--minutes", arguments.minutes]
        run_command(baseline_root, "train", split.training_directory, *training_options)
    run_command(baseline_root, "classify", split.stream_directory, "--deployment", "lake")
    survey = Survey(baseline_root)
    query = "SELECT image_id, parse_filename(source) AS file_name, captured_at FROM predictions"
    rows = survey.sql(query).to_pylist()
    labels_by_file_name = {example.path.name: example.label for example in examples}
    true_labels = {row["image_id"]: labels_by_file_name[row["file_name"]] for row in rows}
    test_ids = sorted(row["image_id"] for row in rows if row["captured_at"].date() >= split.test_start.date())

    if not survey.sql("FROM audits"):
        audit_options = ["--images", arguments.audit_image_count, "--until", split.test_start.isoformat()]
        run_command(baseline_root, "audit", "draw", *audit_options, "--seed", 0)
    audited_ids = survey.sql("FROM audits")["image_id"].to_pylist()
    store_true_labels(baseline_root, true_labels, audited_ids)
    reviewable_ids = sorted(true_labels.keys() - {*test_ids, *audited_ids})
    print(
        f"Trained before {split.stream_start.date()}; {len(reviewable_ids):,} images to review; "
        f"{len(test_ids):,} from {split.test_start.date()} on."
    )
    print(f"before: {compute_correctness_mask(baseline_root, true_labels, test_ids).mean():.3f}", flush=True)

    # The queue must not see the test days.
    uncertain_ids = select_uncertain_images(
        Workspace.open(baseline_root), "default", arguments.label_count, until=split.test_start
    )
    random_ids = np.random.default_rng(0).choice(reviewable_ids, len(uncertain_ids), replace=False).tolist()
    correctness_by_strategy = {}
    for strategy, reviewed_ids in (("uncertain", uncertain_ids), ("random", random_ids)):
        workspace_root = arguments.work_directory / strategy
        shutil.rmtree(workspace_root, ignore_errors=True)
        shutil.copytree(baseline_root, workspace_root)
        store_true_labels(workspace_root, true_labels, reviewed_ids)
        if strategy == "uncertain":
            serve_until_retrained(workspace_root, split.stream_directory, arguments.retrain_minutes)
        else:
            run_command(workspace_root, "retrain", "--minutes", arguments.retrain_minutes)
        decision_summary = adopt_challenger(workspace_root)
        correctness_by_strategy[strategy] = compute_correctness_mask(workspace_root, true_labels, test_ids)
        model = ModelRegistry(Workspace.open(workspace_root)).get_current_model("default")
        print(
            f"{strategy}: {correctness_by_strategy[strategy].mean():.3f}, with {len(reviewed_ids)} labels "
            f"and {len(model.manifest.labels)} classes. {decision_summary}",
            flush=True,
        )
    differences = correctness_by_strategy["uncertain"].astype(int) - correctness_by_strategy["random"]
    margin_of_error = 1.96 * differences.std() / len(differences) ** 0.5
    print(f"uncertain - random: {differences.mean():+.3f} +- {margin_of_error:.3f}")


if __name__ == "__main__":
    main()
