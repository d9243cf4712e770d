"""Times storing images with no model and classifying that backlog, beside classifying them on arrival.

The workspace needs a model, and is not changed. Each step is one command in a process of its own.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.cost import CLI_ARGUMENTS, ProcessCost, measure_process_cost


def copy_model(source_root: Path, target_root: Path) -> None:
    """Copy the models with their compiled graphs, so that no step includes a compilation."""
    for directory_name in ("models", "training-records", "cache/compiled"):
        if (source_root / directory_name).exists():
            shutil.copytree(source_root / directory_name, target_root / directory_name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        baseline_root = Path(directory) / "baseline"
        backlog_root = Path(directory) / "backlog"

        def measure_command(root: Path, *command: object) -> ProcessCost:
            return measure_process_cost(*CLI_ARGUMENTS, "--workspace", root, *command)

        classify_command = ("classify", arguments.images, "--deployment", "lake")
        copy_model(arguments.workspace, baseline_root)
        baseline = measure_command(baseline_root, *classify_command)
        costs = {"classify": baseline}
        costs["classify with no model"] = measure_command(backlog_root, *classify_command)
        copy_model(arguments.workspace, backlog_root)
        costs["backfill of that backlog"] = measure_command(backlog_root, "backfill")
    for step_name, cost in costs.items():
        print(f"{step_name}: {cost}; {cost.duration_s / baseline.duration_s:.2f} of the first")


if __name__ == "__main__":
    main()
