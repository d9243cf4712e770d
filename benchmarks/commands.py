"""Times the commands and the Python API on a usual input and on ten times that.

    python -m benchmarks.commands TRAINED_WORKSPACE CLASS_DIRECTORIES

The workspace supplies the models and is not changed. A growth factor over 10 means a superlinear cost.
"""

import argparse
import csv
import logging
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.console import populate_workspace
from benchmarks.cost import CLI_ARGUMENTS, ProcessCost, measure_process_cost
from taxastream.core.workspace import Workspace
from taxastream.models.registry import ModelRegistry
from taxastream.storage.keyed_table import Revision
from taxastream.storage.repositories.predictions import PredictionRepository
from taxastream.storage.schemas import replace_column
from taxastream.survey import Selection, Survey
from taxastream.training.inputs import read_examples

_USUAL_IMAGE_COUNT = 250
_USUAL_ROW_COUNT = 200_000
_COMMAND_GROUPS = ("models", "deployments", "samples", "taxa", "alerts", "audit", "labels")
_FIGURES = ("counts", "diversity", "dissimilarity", "activity", "sizes")
_LABEL_COUNT_QUERY = "select label, count(*) from predictions group by 1"

NamedCosts = Iterator[tuple[str, ProcessCost]]


def time_image_commands(labelled_directory: Path, root: Path, image_count: int) -> NamedCosts:
    images_directory = root / "images"
    extra_directory = root / "ten"
    examples = random.Random(image_count).sample(read_examples(labelled_directory), image_count + 10)
    for index, example in enumerate(examples):
        target_directory = images_directory / example.label if index < image_count else extra_directory
        target_directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(example.path, target_directory)

    time_command = partial(measure_process_cost, *CLI_ARGUMENTS, "--workspace", root)
    yield "classify", time_command("classify", images_directory, "--deployment", "lake")
    yield "classify, all stored before", time_command("classify", images_directory, "--deployment", "lake")
    yield "classify ten more", time_command("classify", extra_directory, "--deployment", "lake")
    yield "evaluate", time_command("evaluate", images_directory)
    yield "explain one", time_command("explain", examples[0].path, "--out", root / "explained.png")
    _attribute_predictions_to_earlier_version(Workspace.open(root))
    yield "backfill --adopt", time_command("backfill", "--adopt")
    yield "train, until its first step", _time_first_training_step(root, images_directory)


def _attribute_predictions_to_earlier_version(workspace: Workspace) -> None:
    """Give `backfill` work to do, by copying the current model as the version "earlier"."""
    model = ModelRegistry(workspace).get_current_model("default")
    manifest_path = shutil.copytree(model.path, model.path.with_name("earlier")) / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace(model.version, "earlier"))
    PredictionRepository(workspace.tables).revise_in_chunks(
        "true", lambda rows: Revision(replace_column(rows, "model_version", "earlier"))
    )


def _time_first_training_step(root: Path, images_directory: Path) -> ProcessCost:
    arguments = ["--workspace", root, "train", images_directory, "--model", "other"]
    started_at = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *CLI_ARGUMENTS, *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        assert any("loss" in line for line in process.stderr)
        duration_s = time.perf_counter() - started_at
        process.terminate()
        process.communicate()
    return ProcessCost(duration_s)


def time_table_commands(root: Path, row_count: int) -> NamedCosts:
    workspace = Workspace.open(root)
    survey = Survey(root)
    model = ModelRegistry(workspace).get_current_model("default")
    populate_workspace(workspace, model, row_count)
    taxon = model.manifest.labels[0]
    labels_path = root / "labels.csv"
    sample = survey.sql(f"SELECT image_id FROM predictions USING SAMPLE {row_count // 100}")
    with labels_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("image_id", "label"))
        writer.writerows((image_id, taxon) for image_id in sample["image_id"].to_pylist())

    commands = [
        ["--help"],
        ["status"],
        ["sql", _LABEL_COUNT_QUERY],
        ["deployments", "set", "lake", "pixel_um=2"],
        *([name] for name in _FIGURES),
        ["detection-history", taxon],
        *([name, "list"] for name in ("models", "deployments", "samples", "taxa", "alerts")),
        ["deployments", "copies"],
        ["audit", "draw", "--images", "500"],
        ["audit", "waiting"],
        ["audit", "needed", "--precision", "0.2"],
        ["labels", "import", labels_path],
        ["alerts", "check"],
        ["deployments", "fix-clock", "bay", "--shown", "2024-03-01 12:00", "--true", "2024-03-01 11:00"],
        ["maintain"],
    ]
    for command in commands:
        name = " ".join(command[:2]) if command[0] in _COMMAND_GROUPS else command[0]
        yield name, measure_process_cost(*CLI_ARGUMENTS, "--workspace", root, *command)

    monthly_selection = Selection(by="month")
    arguments_by_method = {
        **{name: [monthly_selection] for name in _FIGURES},
        "detection_history": [taxon],
        "audits_needed": [0.2, monthly_selection],
        "sql": [_LABEL_COUNT_QUERY],
    }
    for method_name, arguments in arguments_by_method.items():
        started_at = time.perf_counter()
        getattr(survey, method_name)(*arguments)
        yield f"Survey.{method_name}", ProcessCost(time.perf_counter() - started_at)


def print_growth_table(
    trained_root: Path, unit: str, usual_size: int, time_commands: Callable[[Path, int], NamedCosts]
) -> None:
    """Print each command's cost at `usual_size` and at ten times that, as a Markdown table."""
    print(f"\n| | {usual_size:,} {unit} | {10 * usual_size:,} {unit} | Growth |\n" + "| --- " * 4 + "|")
    with TemporaryDirectory() as temporary_directory:
        small_root = Path(temporary_directory, "small")
        large_root = Path(temporary_directory, "large")
        for root in (small_root, large_root):
            shutil.copytree(trained_root, root, ignore=shutil.ignore_patterns("tables", "runs"))
        small_costs = time_commands(small_root, usual_size)
        large_costs = time_commands(large_root, 10 * usual_size)
        for (name, small_cost), (_, large_cost) in zip(small_costs, large_costs, strict=True):
            growth = large_cost.duration_s / small_cost.duration_s
            print(f"| `{name}` | {small_cost} | {large_cost} | {growth:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trained", type=Path, help="Its members should be compiled already.")
    parser.add_argument("labelled", type=Path, help=f"Holds over {10 * _USUAL_IMAGE_COUNT + 10:,} images.")
    parser.add_argument("--only", choices=["images", "rows"])
    arguments = parser.parse_args()
    logging.getLogger("taxastream").setLevel(logging.ERROR)
    if arguments.only != "rows":
        time_commands = partial(time_image_commands, arguments.labelled)
        print_growth_table(arguments.trained, "images", _USUAL_IMAGE_COUNT, time_commands)
    if arguments.only != "images":
        print_growth_table(arguments.trained, "rows", _USUAL_ROW_COUNT, time_table_commands)


if __name__ == "__main__":
    main()
