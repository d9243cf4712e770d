"""The demo: trains a model, classifies a stream of images, and counts and plots the result."""

import shutil
import time
from dataclasses import replace
from itertools import compress
from pathlib import Path

import pyarrow as pa

from taxastream.analytics.plots import plot_counts
from taxastream.core.logging import logger
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import TRAINING_RECORDS_DIRECTORY, Workspace
from taxastream.errors import UserError
from taxastream.pipeline.local import classify_files
from taxastream.sources import simulator
from taxastream.survey import Selection, Survey
from taxastream.training.examples import encode_labels
from taxastream.training.inputs import TrainingInputs, read_training_inputs
from taxastream.training.splits import rank_within_class
from taxastream_jobs.training.session import open_training_session

_MARKER_FILE_NAME = ".made-by-demo"
_SIMULATED_DIRECTORY = "simulated"
_GENERATED_DIRECTORIES = ("models", "tables", "cache", "runs", TRAINING_RECORDS_DIRECTORY)
_MAX_IMAGES_PER_CLASS = 250
_SIMULATED_RECIPE_PATH = Path(__file__).with_name("demo_recipe.toml")


def run_demo(root: Path, images_directory: Path | None, taxonomy_path: Path | None) -> pa.Table:
    """Return the counts by week for simulated images, or by month for those in `images_directory`."""
    real_inputs = read_training_inputs([images_directory], taxonomy_path) if images_directory else None
    workspace = _reset_demo_workspace(root, should_remove_simulated_images=real_inputs is None)
    try:
        return _train_classify_and_count(workspace, real_inputs)
    finally:
        (workspace.root / _MARKER_FILE_NAME).write_text(_fingerprint_workspace(workspace.root))


def _train_classify_and_count(workspace: Workspace, real_inputs: TrainingInputs | None) -> pa.Table:
    if real_inputs:
        training_inputs, stream_paths = _split_training_and_stream_images(real_inputs)
        recipe_name = "quick"
        deployment_name = "demo"
        selection = Selection(by="month")
    else:
        training_inputs, stream_paths = _write_simulated_lake(workspace.root / _SIMULATED_DIRECTORY)
        recipe_name = str(_SIMULATED_RECIPE_PATH)
        deployment_name = "simulated-lake"
        selection = Selection(by="week")

    with open_training_session(recipe_name) as session:
        model = session.train_model(workspace, DEFAULT_MODEL_NAME, training_inputs, time.time())
    accuracy = model.manifest.scores["accuracy"]
    logger.info(f"Accuracy {accuracy:.3f} on held-out images. Streaming {len(stream_paths):,} others.")
    metrics = classify_files(workspace, stream_paths, deployment_name)
    logger.info(f"{metrics}.")

    survey = Survey(workspace)
    plot_path = workspace.root / "counts.png"
    plot_counts(survey.counts(), plot_path)
    logger.info(
        f"The plot is {plot_path}. "
        f"To see it in a browser, run: taxastream console --workspace {workspace.root}"
    )
    counts = survey.counts(selection, sparse=True)
    return counts.select(["deployment", "period", "taxon", "rank", "count", "mean_agreement"])


def _reset_demo_workspace(root: Path, *, should_remove_simulated_images: bool) -> Workspace:
    """Clear an earlier demo's output. Refuse a directory that holds anything else."""
    root = Workspace.open(root).root
    marker_path = root / _MARKER_FILE_NAME
    if marker_path.exists():
        # A user may have gone on to store real data in the demo's workspace.
        if marker_path.read_text() != _fingerprint_workspace(root):
            raise UserError(
                f"{root} holds models or images that the demo did not make. "
                "Remove it, or pass a new directory as --workspace."
            )
        for directory_name in _GENERATED_DIRECTORIES:
            shutil.rmtree(root / directory_name, ignore_errors=True)
        if should_remove_simulated_images:
            shutil.rmtree(root / _SIMULATED_DIRECTORY, ignore_errors=True)
    elif root.exists() and any(root.iterdir()):
        raise UserError(
            f"{root} is not empty, and is not an earlier demo's. Pass a new directory as --workspace."
        )
    root.mkdir(parents=True, exist_ok=True)
    marker_path.write_text("")
    return Workspace.open(root)


def _fingerprint_workspace(root: Path) -> str:
    """Return a listing that changes with every new model version and every table commit."""
    paths = [*root.glob("models/*/*/manifest.json"), *root.glob("tables/*/_delta_log/*.json")]
    return "\n".join(sorted(str(path.relative_to(root)) for path in paths))


def _write_simulated_lake(directory: Path) -> tuple[TrainingInputs, list[Path]]:
    """Return the labelled images to train on, and the paths of the images to stream."""
    logger.info("Simulating six weeks of images from a lake.")
    labelled_directory = directory / "labelled"
    taxonomy_path = directory / "taxonomy.csv"
    simulator.write_class_directories(labelled_directory, images_per_class=120)
    taxonomy_path.write_text(simulator.TAXONOMY_CSV)
    labels_by_path = simulator.write_season(directory / "season", day_count=42, images_per_day=40)
    return read_training_inputs([labelled_directory], taxonomy_path), list(labels_by_path)


def _split_training_and_stream_images(inputs: TrainingInputs) -> tuple[TrainingInputs, list[Path]]:
    """Stream every fourth image of each class, and train on a limited number of the others."""
    class_indices, _ = encode_labels(inputs.train)
    indices_in_class = rank_within_class(class_indices)
    is_held_out = indices_in_class % 4 == 3
    if not is_held_out.any():
        raise UserError("No class has four images, so none is left to stream. Provide more images.")
    is_trained = ~is_held_out & (indices_in_class < _MAX_IMAGES_PER_CLASS)
    is_streamed = is_held_out & (indices_in_class < 8 * _MAX_IMAGES_PER_CLASS)
    stream_paths = [example.path for example in compress(inputs.train, is_streamed)]
    return replace(inputs, train=list(compress(inputs.train, is_trained))), stream_paths
