"""Measures similarity search: its precision on labelled images, and its speed on simulated vectors."""

import argparse
import logging
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
from deltalake import write_deltalake

from benchmarks.cost import CLI_ARGUMENTS, measure_process_cost
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.core.workspace import Workspace
from taxastream.embeddings.backbone import BACKBONES
from taxastream.embeddings.clustering import cluster_images
from taxastream.embeddings.embedder import FULL_SAMPLE_SIZE, EmbedderDefinition
from taxastream.embeddings.index import VectorIndex
from taxastream.embeddings.representation import REPRESENTATION_VERSION, normalize_rows
from taxastream.embeddings.search import find_similar_to_ids
from taxastream.embeddings.vectors import sample_vectors
from taxastream.media.preprocessing import Preprocessing
from taxastream.storage.delta_tables import WRITER_PROPERTIES, open_or_create_table
from taxastream.storage.query import run_query
from taxastream.storage.schemas import SCHEMAS, conform_to_schema

_TOP_COUNT = 10
_MIN_CLASS_SIZE = 20
_FEATURE_COUNT = 256
_SIMULATED_CLASS_COUNT = 200
_ROWS_PER_DATA_FILE = 100_000
_QUERY_COUNT = 9
_COMMAND_RUN_COUNT = 3
_EMBEDDER_ID = "backbone-simulated"


def measure_precision(workspace: Workspace, *, use_backbone: bool) -> None:
    """Query with each stored image. Its true label is the name of its source's directory."""
    rows = run_query(workspace, "SELECT image_id, source FROM predictions").to_pylist()
    labels = {row["image_id"]: Path(row["source"]).parent.name for row in rows}
    vectors = sample_vectors(workspace, DEFAULT_MODEL_NAME, len(labels), use_backbone=use_backbone)
    index = VectorIndex(workspace, vectors.embedder_id)
    class_sizes = Counter(labels.values())
    precisions_by_label: dict[str, list[float]] = {}
    for image_id, vector in zip(vectors.image_ids, vectors.matrix, strict=True):
        if class_sizes[labels[image_id]] >= _MIN_CLASS_SIZE:
            neighbors = index.search_neighbors(vector[None], _TOP_COUNT, excluded_ids=[image_id])
            hit_count = sum(labels[neighbor.image_id] == labels[image_id] for neighbor in neighbors)
            precisions_by_label.setdefault(labels[image_id], []).append(hit_count / _TOP_COUNT)
    class_precisions = {label: np.mean(values) for label, values in precisions_by_label.items()}
    for label, precision in sorted(class_precisions.items()):
        print(f"{label:30} {class_sizes[label]:5} images  {precision:.3f}")
    print(
        f"Precision at {_TOP_COUNT} with {vectors.embedder_id}, mean over {len(class_precisions)} classes: "
        f"{np.mean(list(class_precisions.values())):.3f}"
    )

    majority_count = 0
    image_count = 0
    reported_shares = [0.25, 0.5, 1.0]
    for cluster_number, cluster in enumerate(cluster_images(vectors), start=1):
        majority_count += max(Counter(labels[image_id] for image_id in cluster.image_ids).values())
        image_count += len(cluster.image_ids)
        if image_count >= reported_shares[0] * len(vectors.image_ids):
            reported_shares.pop(0)
            print(
                f"The first {cluster_number} clusters hold {image_count:,} images, "
                f"{majority_count / image_count:.3f} of them in their cluster's largest class."
            )


def write_simulated_workspace(workspace: Workspace, image_count: int) -> tuple[list[str], np.ndarray]:
    """Store predictions and vectors around random class centres. Return the ids and (images, features)."""
    rng = np.random.default_rng(0)
    centers = rng.standard_normal((_SIMULATED_CLASS_COUNT, _FEATURE_COUNT), np.float32)
    definition = EmbedderDefinition(
        representation=REPRESENTATION_VERSION,
        architectures=BACKBONES["crop"],
        preprocessing=Preprocessing(kind="crop", is_upright=False, reference_px=200),
        sample_size=FULL_SAMPLE_SIZE,
    )
    embedder_columns = {
        "embedder_id": [_EMBEDDER_ID],
        "model_name": [DEFAULT_MODEL_NAME],
        "definition": [definition.model_dump_json()],
    }
    _append_data_file(workspace, "embedders", embedder_columns)
    image_ids: list[str] = []
    matrix = np.empty((image_count, _FEATURE_COUNT), np.float32)
    for start in range(0, image_count, _ROWS_PER_DATA_FILE):
        row_count = min(_ROWS_PER_DATA_FILE, image_count - start)
        # Ids with no time are the worst case, since no data file can be skipped by its key range.
        ids = sorted(f"00000000T000000-{rng.bytes(12).hex()}-00000000" for _ in range(row_count))
        noise = rng.standard_normal((row_count, _FEATURE_COUNT), np.float32)
        vectors = normalize_rows(centers[rng.integers(len(centers), size=row_count)] + noise)
        prediction_columns = {"deployment": ["lake"] * row_count, "route": ["unclassified"] * row_count}
        _append_data_file(workspace, "predictions", {"image_id": ids, "source": ids, **prediction_columns})
        embedding_columns = {
            "embedder_id": [_EMBEDDER_ID] * row_count,
            "vector": [vector.tobytes() for vector in vectors.astype("<f2")],
        }
        _append_data_file(
            workspace, "embeddings", {"embedding_id": ids, "image_id": ids, **embedding_columns}
        )
        image_ids += ids
        matrix[start : start + row_count] = vectors
    return image_ids, matrix


def measure_speed(workspace: Workspace, image_count: int) -> None:
    image_ids, matrix = write_simulated_workspace(workspace, image_count)
    query_rows = np.random.default_rng(1).choice(image_count, _QUERY_COUNT).tolist()

    def search_exactly(row: int) -> set[str]:
        nearest_rows = np.argpartition(-(matrix @ matrix[row]), _TOP_COUNT + 1)[: _TOP_COUNT + 1]
        return {image_ids[nearest_row] for nearest_row in nearest_rows} - {image_ids[row]}

    def search_library(row: int) -> set[str]:
        return set(find_similar_to_ids(workspace, [image_ids[row]], _TOP_COUNT).rows["image_id"].to_pylist())

    _, first_duration_s = _time_queries(search_library, query_rows[:1])
    exact_results, baseline_s = _time_queries(search_exactly, query_rows)
    results, library_s = _time_queries(search_library, query_rows)
    recall = np.mean(
        [len(found & exact) / _TOP_COUNT for found, exact in zip(results, exact_results, strict=True)]
    )
    print(f"{image_count:,} vectors of {_FEATURE_COUNT} features. Recall at {_TOP_COUNT}: {recall:.3f}")
    print(f"First query, which builds the index: {first_duration_s:.2f} CPU-s")
    print(f"Baseline, NumPy brute force on a float32 matrix in memory: {baseline_s:.3f} CPU-s")
    print(
        f"Library call, from an id to rows: {library_s:.3f} CPU-s, {library_s / baseline_s:.1f}x the baseline"
    )

    def time_command(*arguments: str) -> float:
        command = (*CLI_ARGUMENTS, "--workspace", workspace.root, *arguments)
        return median(measure_process_cost(*command).duration_s for _ in range(_COMMAND_RUN_COUNT))

    startup_s = time_command("sql", "select 1")
    command_s = time_command("similar", image_ids[query_rows[0]])
    print(f"Whole command: {command_s:.2f} s, {command_s / startup_s:.1f}x the {startup_s:.2f} s of `sql`")


def _time_queries(search: Callable[[int], set[str]], query_rows: list[int]) -> tuple[list[set[str]], float]:
    """Return the results, and the median processor time of all threads, in seconds."""
    results = []
    durations_s = []
    for row in query_rows:
        started_at = time.process_time()
        results.append(search(row))
        durations_s.append(time.process_time() - started_at)
    return results, median(durations_s)


def _append_data_file(workspace: Workspace, table_name: str, columns: dict[str, list]) -> None:
    rows = conform_to_schema(pa.table(columns), SCHEMAS[table_name])
    table = open_or_create_table(workspace.tables, table_name)
    write_deltalake(table, rows, mode="append", writer_properties=WRITER_PROPERTIES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="measurement", required=True)
    precision_parser = subparsers.add_parser("precision")
    precision_parser.add_argument("workspace", type=Path, help="holds images from class directories")
    precision_parser.add_argument("--backbone", action="store_true", help="use it even if there is a model")
    speed_parser = subparsers.add_parser("speed")
    speed_parser.add_argument("--images", type=int, default=1_000_000)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    if arguments.measurement == "precision":
        measure_precision(Workspace.open(arguments.workspace), use_backbone=arguments.backbone)
        return
    with tempfile.TemporaryDirectory() as directory:
        measure_speed(Workspace.open(Path(directory)), arguments.images)


if __name__ == "__main__":
    main()
