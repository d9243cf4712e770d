"""Finds the stored images that lack vectors, and computes and stores those."""

import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa

from taxastream.core.atomic_io import write_atomically
from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.embeddings.embedder import Embedder
from taxastream.embeddings.extractor import ProgressCallback, ProgressReporter
from taxastream.embeddings.index import VectorIndex, get_index_directory
from taxastream.embeddings.regions import PredictionSnapshot
from taxastream.embeddings.representation import compute_vectors
from taxastream.storage.repositories.embeddings import EmbeddingRepository, open_lazy_repository
from taxastream.storage.schemas import Row

_COMMIT_INTERVAL_S = 20
_MIN_ANNOUNCED_IMAGE_COUNT = 100
_BACKGROUND_MARKER_PATH = "embeddings/background-job"
_BACKGROUND_MARKER_TIMEOUT_S = 300


class MissingImageFinder:
    """Finds the images that lack vectors, one data file of `predictions` at a time.

    The files with none are recorded in the cache, so that a check reads only what was written since.
    """

    def __init__(self, embedder: Embedder, snapshot: PredictionSnapshot, index: VectorIndex) -> None:
        self._model_name = embedder.model_name
        self._snapshot = snapshot
        self._index = index
        self._record_path = get_index_directory(embedder.workspace, embedder.embedder_id) / "coverage.json"
        self._active_paths = snapshot.list_data_files()
        self._recorded_paths = self._read_complete_paths()
        self._complete_paths = self._recorded_paths.intersection(self._active_paths)

    def forget_complete_files(self) -> None:
        self._complete_paths.clear()

    def iterate_missing_images(self) -> Iterator[tuple[str, pa.Table]]:
        """Yield each data file that has such images with their rows. Files and rows are newest first."""
        for path in self._active_paths:
            if path in self._complete_paths:
                continue
            rows = self._snapshot.read_embeddable_images(path, self._model_name)
            rows = self._snapshot.drop_expired_images(rows.filter(~self._index.compute_stored_mask(rows)))
            if rows:
                yield path, rows.sort_by([("arrived_at", "descending"), ("image_id", "descending")])
            else:
                self._complete_paths.add(path)
        self._write_record()

    def iterate_chunks(self, chunk_size: int) -> Iterator[tuple[pa.Table, list[str]]]:
        """Yield the missing images in chunks, each with the data files whose last such image it holds."""
        parts: list[pa.Table] = []
        finished_paths: list[str] = []
        for path, rows in self.iterate_missing_images():
            for offset in range(0, len(rows), chunk_size):
                if sum(map(len, parts)) >= chunk_size:
                    yield pa.concat_tables(parts), finished_paths
                    parts = []
                    finished_paths = []
                parts.append(rows.slice(offset, chunk_size))
            finished_paths.append(path)
        if parts:
            yield pa.concat_tables(parts), finished_paths

    def mark_complete(self, paths: Iterable[str], index: VectorIndex) -> None:
        """Record that each image in `paths` is in the newer `index`, or cannot be embedded."""
        self._index = index
        self._complete_paths.update(paths)
        self._write_record()

    def _read_complete_paths(self) -> set[str]:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._record_path.read_bytes())
            # Vectors may have been lost or removed since, and unclassified images assigned to another name.
            has_same_names = record["model_names"] == self._snapshot.declared_model_names
            if has_same_names and record["vector_count"] <= self._index.vector_count:
                return set(record["paths"])
        return set()

    def _write_record(self) -> None:
        if self._complete_paths == self._recorded_paths:
            return
        record = {
            "vector_count": self._index.vector_count,
            "model_names": self._snapshot.declared_model_names,
            "paths": sorted(self._complete_paths),
        }
        with suppress(OSError):
            self._record_path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._record_path, json.dumps(record), is_durable=False)
        self._recorded_paths = set(self._complete_paths)


def embed_and_store(embedder: Embedder, images: pa.Table, progress: ProgressReporter) -> None:
    """Store the vectors of `images`, with all of an image's in one commit. An error keeps finished work."""
    from taxastream.storage.maintenance import compact_tables

    repository = open_lazy_repository(EmbeddingRepository, embedder.workspace)
    commit_timer = IntervalTimer(_COMMIT_INTERVAL_S)
    region_rows: list[Row] = []
    matrices: list[np.ndarray] = []

    def commit_pending_vectors() -> None:
        if matrices:
            repository.append_vectors(embedder.embedder_id, region_rows, np.concatenate(matrices))
        region_rows.clear()
        matrices.clear()

    try:
        for batch in embedder.extractor.iterate_stored_features(images):
            matrices.append(compute_vectors(batch.features, embedder.projection))
            region_rows += batch.region_rows
            if commit_timer.is_due():
                commit_pending_vectors()
            progress.add_images(batch.image_count)
    finally:
        commit_pending_vectors()
    compact_tables(embedder.workspace, table_names=["embeddings"])


def ensure_embedded(
    embedder: Embedder, index: VectorIndex, images: pa.Table, on_progress: ProgressCallback | None
) -> VectorIndex:
    """Embed those of `images` that `index` lacks, and return an index that has them."""
    missing_images = images.filter(np.logical_not(index.compute_stored_mask(images)))
    if not missing_images:
        return index
    if len(missing_images) > _MIN_ANNOUNCED_IMAGE_COUNT:
        logger.info(f"Embedding {len(missing_images):,} images. Later commands reuse the results.")
    embed_and_store(embedder, missing_images, ProgressReporter(len(missing_images), on_progress))
    return VectorIndex(embedder.workspace, embedder.embedder_id)


def embed_missing_on_demand(
    embedder: Embedder, snapshot: PredictionSnapshot, on_progress: ProgressCallback | None
) -> tuple[VectorIndex, int]:
    """Embed what a query can wait for. Return the index, and the number of images that it still lacks.

    That is all that is missing, up to the embedder's limit. Past it, the newest images fill the index up to
    the limit, so that only the first query waits. A full index is left to a running background job.
    """
    index = VectorIndex(embedder.workspace, embedder.embedder_id)
    finder = MissingImageFinder(embedder, snapshot, index)
    limit = embedder.on_demand_limit
    newest_by_path = {}
    missing_count = 0
    for path, rows in finder.iterate_missing_images():
        if missing_count < limit:
            newest_by_path[path] = rows[: limit - missing_count]
        missing_count += len(rows)
    if not missing_count:
        return index, 0
    newest_images = pa.concat_tables(newest_by_path.values())
    is_left_to_job = index.vector_count >= limit and is_background_job_active(embedder.workspace)
    if missing_count > limit or is_left_to_job:
        newest_images = newest_images[: max(0, limit - index.vector_count)]
    index = ensure_embedded(embedder, index, newest_images, on_progress)
    if len(newest_images) == missing_count:
        finder.mark_complete(newest_by_path, index)
    return index, missing_count - len(newest_images)


def mark_background_job_active(workspace: Workspace) -> None:
    marker_path = workspace.cache / _BACKGROUND_MARKER_PATH
    marker_path.parent.mkdir(parents=True, exist_ok=True)
    marker_path.touch()


def is_background_job_active(workspace: Workspace) -> bool:
    try:
        marked_at = (workspace.cache / _BACKGROUND_MARKER_PATH).stat().st_mtime
    except FileNotFoundError:
        return False
    return abs(time.time() - marked_at) < _BACKGROUND_MARKER_TIMEOUT_S
