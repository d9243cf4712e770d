"""Simulates audits of populations with shifted class shares, and measures the corrected counts.

Without an argument the classifier is simulated. The argument is a CSV of predictions for labelled images that
a model was not trained on, each in a directory named after its true label:

    taxastream classify zoolake/val --deployment val
    taxastream sql "select source, label, confidence from predictions" --format csv > val.csv
    python -m benchmarks.audit_coverage val.csv --workspace taxastream-data

Without the model's workspace, a class that is never predicted or labelled has no row, and counts as a zero.

Each population is one deployment of a temporary workspace. It is stored, labelled, drawn from and counted by
the same functions as a user's, and audited once. A rare taxon is under 0.5% of its population. "Width" is the
median ratio to the Wilson interval from as many simple random labels. The errors are mean absolute ones, in
images per taxon. The plain count includes human labels.
"""

import argparse
import csv
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from deltalake import write_deltalake

from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.models.registry import ModelRegistry
from taxastream.review.audits import draw_audit, read_pending_audit_sheet
from taxastream.review.label_store import store_labels
from taxastream.storage.repository_set import RepositorySet
from taxastream.storage.schemas import PREDICTIONS, conform_to_schema
from taxastream.survey import Selection, Survey

CHOSEN_SHARE = 0.1
RARE_SHARE = 0.005
BLOOM_SHARE = 0.6
NORMAL_QUANTILE_975 = 1.959964
TABLE_HEADINGS = (
    "Scenario",
    "Answers",
    "Accuracy",
    "Coverage",
    "Rare taxa",
    "Worst taxon",
    "Width",
    "Error, corrected",
    "Error, plain count",
    "Largest error of the sum",
)


class Population(NamedTuple):
    """Each array is (images,). The classes are indices into a list of class names."""

    true_classes: np.ndarray
    predicted_classes: np.ndarray
    confidences: np.ndarray


@dataclass(frozen=True)
class Scenario:
    name: str
    has_bloom: bool = False
    is_degraded: bool = False
    answer_count: int = 200
    chosen_images: Literal["none", "least confident", "errors", "random"] = "none"
    is_chosen_before_draw: bool = False


SCENARIOS = (
    Scenario("No chosen labels"),
    Scenario("Bloom", has_bloom=True),
    Scenario("Few answers", answer_count=40),
    Scenario(
        "Least confident tenth labelled before the draw",
        chosen_images="least confident",
        is_chosen_before_draw=True,
    ),
    Scenario("Least confident tenth labelled after the draw", chosen_images="least confident"),
    Scenario("Half of the errors relabelled after the draw", chosen_images="errors"),
    Scenario("A random tenth labelled after the draw", chosen_images="random"),
    Scenario(
        "Degraded, half of the errors relabelled after the draw", is_degraded=True, chosen_images="errors"
    ),
)


def read_predictions(csv_path: Path) -> tuple[Population, list[str]]:
    """Return the predictions in `csv_path`, and the class names."""
    with csv_path.open(newline="") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["source"])
    label_pairs = [(Path(row["source"]).parent.name, row["label"]) for row in rows]
    class_names, class_indices = np.unique(label_pairs, return_inverse=True)
    true_classes, predicted_classes = class_indices.reshape(-1, 2).T
    confidences = np.array([float(row["confidence"]) for row in rows])
    return Population(true_classes, predicted_classes, confidences), class_names.tolist()


def simulate_predictions(rng: np.random.Generator) -> tuple[Population, list[str]]:
    """Return a calibrated classifier's predictions. Half of each class's errors go to one similar class."""
    class_count = 35
    image_count = 20_000
    shares = 0.85 ** np.arange(class_count)
    true_classes = rng.choice(class_count, image_count, p=shares / shares.sum())
    confidences = 1 - 0.6 * rng.beta(0.15, 2.5, image_count)
    similar_class_offsets = rng.integers(1, class_count, class_count)[true_classes]
    is_confused_with_similar = rng.random(image_count) < 0.5
    offsets = np.where(
        is_confused_with_similar, similar_class_offsets, rng.integers(1, class_count, image_count)
    )
    is_correct = rng.random(image_count) < confidences
    predicted_classes = np.where(is_correct, true_classes, (true_classes + offsets) % class_count)
    class_names = [f"taxon{index}" for index in range(class_count)]
    return Population(true_classes, predicted_classes, confidences), class_names


def resample_population(
    pool: Population, class_count: int, scenario: Scenario, image_count: int, rng: np.random.Generator
) -> Population:
    """Draw images from `pool`, after multiplying each class's share by a standard log-normal factor."""
    pool_counts = np.bincount(pool.true_classes, minlength=class_count)
    shares = pool_counts * rng.lognormal(0, 1, class_count)
    shares /= shares.sum()
    if scenario.has_bloom:
        shares *= 1 - BLOOM_SHARE
        shares[rng.choice(np.flatnonzero(pool_counts))] += BLOOM_SHARE
    probabilities = shares[pool.true_classes] / pool_counts[pool.true_classes]
    image_indices = rng.choice(len(probabilities), image_count, p=probabilities)
    return Population(*(column[image_indices] for column in pool))


def degrade_predictions(population: Population, class_count: int, rng: np.random.Generator) -> Population:
    """Misclassify about 18% more: five classes lose half their images to a similar one, and all lose some.

    Half of the new errors keep their confidence, so they look exactly like correct predictions.
    """
    true_classes = population.true_classes
    image_count = len(true_classes)
    similar_classes = (np.arange(class_count) + rng.integers(1, class_count, class_count)) % class_count
    confused_classes = rng.choice(class_count, min(5, class_count), replace=False)
    is_confused = np.isin(true_classes, confused_classes) & (rng.random(image_count) < 0.5)
    is_random_error = rng.random(image_count) < 0.12
    predicted_classes = np.where(
        is_random_error, rng.integers(class_count, size=image_count), population.predicted_classes
    )
    predicted_classes = np.where(is_confused, similar_classes[true_classes], predicted_classes)
    is_less_confident = (is_confused | is_random_error) & (rng.random(image_count) < 0.5)
    confidences = np.where(is_less_confident, rng.uniform(0.5, 1, image_count), population.confidences)
    return Population(true_classes, predicted_classes, confidences)


def compute_chosen_mask(population: Population, scenario: Scenario, rng: np.random.Generator) -> np.ndarray:
    """Return (images,): whether people choose to label each. Drawn images are chosen like any other."""
    image_count = len(population.true_classes)
    if scenario.chosen_images == "least confident":
        return population.confidences < np.quantile(population.confidences, CHOSEN_SHARE)
    if scenario.chosen_images == "errors":
        return (population.true_classes != population.predicted_classes) & (rng.random(image_count) < 0.5)
    if scenario.chosen_images == "random":
        return rng.random(image_count) < CHOSEN_SHARE
    return np.zeros(image_count, bool)


def store_populations(workspace: Workspace, populations: list[Population], class_names: list[str]) -> None:
    """An image's id is its index among all populations, and a deployment's name is its population's index."""
    predicted_classes = np.concatenate([population.predicted_classes for population in populations])
    image_count = len(predicted_classes)
    image_indices = np.arange(image_count)
    model_version = ModelRegistry(workspace).get_current_version("default") or "simulated"
    columns = {
        "image_id": image_indices.astype(str),
        "deployment": (image_indices // len(populations[0].true_classes)).astype(str),
        "label": np.array(class_names)[predicted_classes],
        "confidence": np.concatenate([population.confidences for population in populations]),
        "model_version": pa.repeat(model_version, image_count),
        "stored_at": pa.repeat(datetime.now(UTC), image_count),
    }
    rows = conform_to_schema(pa.table(columns), PREDICTIONS)
    write_deltalake(RepositorySet(workspace.tables).predictions.delta, rows, mode="append")


def audit_populations(
    populations: list[Population],
    class_names: list[str],
    scenario: Scenario,
    rng: np.random.Generator,
    models_directory: Path | None,
) -> np.ndarray:
    """Return (4, populations, classes): plain count, estimate, low and high. NaN where there is no row."""
    true_classes = np.concatenate([population.true_classes for population in populations])
    is_chosen = np.concatenate([compute_chosen_mask(population, scenario, rng) for population in populations])
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace.open(Path(directory))
        if models_directory:
            Path(directory, "models").symlink_to(models_directory.resolve())
        store_populations(workspace, populations, class_names)

        def store_true_labels(image_indices: Iterable[int]) -> None:
            labels = {str(index): [PersonLabel(class_names[true_classes[index]])] for index in image_indices}
            store_labels(workspace, labels, "simulated")

        if scenario.is_chosen_before_draw:
            store_true_labels(np.flatnonzero(is_chosen))
        audit_size = scenario.answer_count * len(populations)
        draw_audit(workspace, Selection(by="all"), audit_size, seed=int(rng.integers(2**32)))
        if not scenario.is_chosen_before_draw:
            store_true_labels(np.flatnonzero(is_chosen))
        store_true_labels(map(int, read_pending_audit_sheet(workspace)["image_id"].to_pylist()))
        rows = Survey(workspace).counts(Selection(by="all")).to_pylist()

    results = np.full((4, len(populations), len(class_names)), np.nan)
    for row in rows:
        values = [row["count"] or 0, row["corrected_count"], row["count_low"], row["count_high"]]
        results[:, int(row["deployment"]), class_names.index(row["taxon"])] = values
    return results


def compute_wilson_widths(observed_shares: np.ndarray, sample_size: int) -> np.ndarray:
    variances = (
        observed_shares * (1 - observed_shares) / sample_size + (NORMAL_QUANTILE_975 / sample_size / 2) ** 2
    )
    return 2 * NORMAL_QUANTILE_975 * np.sqrt(variances) / (1 + NORMAL_QUANTILE_975**2 / sample_size)


def measure_scenario(
    populations: list[Population],
    class_names: list[str],
    scenario: Scenario,
    rng: np.random.Generator,
    models_directory: Path | None,
) -> list[str]:
    """Audit `populations`, and return the cells of the scenario's row under `TABLE_HEADINGS`."""
    image_count = len(populations[0].true_classes)
    accuracy = np.mean(
        [population.true_classes == population.predicted_classes for population in populations]
    )
    true_counts = np.stack(
        [np.bincount(population.true_classes, minlength=len(class_names)) for population in populations]
    )
    # A taxon without a row is one that nothing was labelled as, which is an estimate of exactly 0.
    results = audit_populations(populations, class_names, scenario, rng, models_directory)
    plain_counts, estimates, low, high = np.nan_to_num(results)
    is_covered = (low <= true_counts + 1e-6) & (true_counts <= high + 1e-6)
    random_shares = rng.binomial(scenario.answer_count, true_counts / image_count) / scenario.answer_count
    wilson_widths = image_count * compute_wilson_widths(random_shares, scenario.answer_count)
    return [
        scenario.name,
        str(scenario.answer_count),
        f"{accuracy:.0%}",
        f"{is_covered.mean():.1%}",
        f"{is_covered[true_counts < RARE_SHARE * image_count].mean():.1%}",
        f"{is_covered.mean(axis=0).min():.0%}",
        f"{np.median((high - low) / wilson_widths):.2f}",
        f"{np.abs(estimates - true_counts).mean():.1f}",
        f"{np.abs(plain_counts - true_counts).mean():.1f}",
        f"{np.abs(estimates.sum(axis=1) - image_count).max():.1f}",
    ]


def print_markdown_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("predictions", type=Path, nargs="?")
    parser.add_argument("--images", type=int, default=4000, help="per population")
    parser.add_argument("--populations", type=int, default=50, help="per scenario")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workspace", type=Path, help="holds the model that made the predictions")
    arguments = parser.parse_args()
    models_directory = arguments.workspace / "models" if arguments.workspace else None
    rng = np.random.default_rng(arguments.seed)
    pool, class_names = (
        read_predictions(arguments.predictions) if arguments.predictions else simulate_predictions(rng)
    )

    print_markdown_row(TABLE_HEADINGS)
    print_markdown_row("---" for _ in TABLE_HEADINGS)
    for scenario in SCENARIOS:
        populations = [
            resample_population(pool, len(class_names), scenario, arguments.images, rng)
            for _ in range(arguments.populations)
        ]
        if scenario.is_degraded:
            populations = [
                degrade_predictions(population, len(class_names), rng) for population in populations
            ]
        print_markdown_row(measure_scenario(populations, class_names, scenario, rng, models_directory))


if __name__ == "__main__":
    main()
