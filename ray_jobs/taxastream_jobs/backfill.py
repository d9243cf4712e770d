"""Classifies stored images again on Ray's workers, while this process reads and writes the tables."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, cycle
from typing import Any

import pyarrow as pa

from taxastream.analytics.selection import Selection
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_last_line
from taxastream.models.layout import ModelVersion
from taxastream.models.registry import ModelRegistry
from taxastream.pipeline.backlog import classify_backlog
from taxastream.pipeline.stored_images import ImageChunk
from taxastream.retraining.backfill import (
    adopt_results,
    backfill_images,
    compare_counts,
    has_backfill_results,
    reclassify_chunk,
)
from taxastream.retraining.job_lock import BACKFILL_JOB, acquire_job_lock
from taxastream_jobs.cluster import LazyRaySession

_MAX_THREADS_PER_WORKER = 4
# While one chunk is in the members, the other is decoded.
_CHUNKS_PER_WORKER = 2
_GPU_SHARE_PER_WORKER = 0.01


@dataclass(frozen=True)
class BackfillReport:
    model_version: str
    count_changes: pa.Table
    """The result of `compare_counts`."""
    compared_at: datetime
    """As of this time, the tables have the earlier results."""
    adopted_image_count: int
    has_results: bool
    """Whether any image had a result to adopt."""


class _BackfillWorker:
    """A Ray actor."""

    def __init__(self, workspace: Workspace, model_name: str, thread_count: int) -> None:
        from taxastream.pipeline.classifier import BatchClassifier

        self._classifier = BatchClassifier(workspace, model_name, thread_count)

    async def classify_chunk(self, chunk: ImageChunk) -> pa.Table:
        return await asyncio.to_thread(reclassify_chunk, self._classifier.classify_records, chunk)


def run_backfill_job(
    workspace: Workspace, model_name: str, selection: Selection, *, should_adopt: bool
) -> BackfillReport:
    """Under the job's lock, backfill with the current version, compare the counts, and optionally adopt.

    The backlog is classified first, directly into `predictions`, since it has no labels to compare with.
    """
    model = ModelRegistry(workspace).get_current_model(model_name)
    with acquire_job_lock(workspace, BACKFILL_JOB):
        classify_backlog(workspace, model_name)
        with LazyRaySession() as ray_session:
            backfill_on_ray(ray_session, workspace, model)
        has_results = has_backfill_results(workspace, model)
        count_changes = compare_counts(workspace, model, selection)
        compared_at = datetime.now(UTC)
        adopted_image_count = adopt_results(workspace, model) if should_adopt else 0
    return BackfillReport(model.version, count_changes, compared_at, adopted_image_count, has_results)


def backfill_on_ray(ray_session: LazyRaySession, workspace: Workspace, model: ModelVersion) -> int:
    """Run `backfill_images`, and return its image count. Ray starts only if there is an image to classify."""

    def classify_chunks(chunks: Iterable[ImageChunk]) -> Iterator[pa.Table]:
        remaining_chunks = iter(chunks)
        first_chunk = next(remaining_chunks, None)
        if first_chunk:
            ray_session.start()
            yield from _classify_on_workers(
                workspace, model.model_name, chain([first_chunk], remaining_chunks)
            )

    return backfill_images(workspace, model, classify_chunks)


def _classify_on_workers(
    workspace: Workspace, model_name: str, chunks: Iterator[ImageChunk]
) -> Iterator[pa.Table]:
    """Yield the result of each chunk in order, with a bounded number of chunks in flight."""
    import ray
    from ray.exceptions import RayActorError, RayError

    workers = _start_workers(workspace, model_name)
    in_flight: deque[tuple[ImageChunk, Any]] = deque()

    def collect_oldest_result() -> pa.Table:
        # The chunk stays queued until its result arrives, so that it can be classified again after a crash.
        _, result_reference = in_flight[0]
        rows = ray.get(result_reference)
        in_flight.popleft()
        return rows

    try:
        for chunk, worker in zip(chunks, cycle(workers)):
            in_flight.append((chunk, worker.classify_chunk.remote(chunk)))
            if len(in_flight) > _CHUNKS_PER_WORKER * len(workers):
                yield collect_oldest_result()
        while in_flight:
            yield collect_oldest_result()
    except RayActorError:
        logger.warning("A worker died repeatedly. Continuing in one process, to find an image that kills it.")
        unfinished_chunks = [chunk for chunk, _ in in_flight]
        yield from _classify_in_isolation(workspace, model_name, chain(unfinished_chunks, chunks))
    except RayError as error:
        raise UserError(
            f"A worker failed: {get_last_line(error)} Run the command again to resume."
        ) from error
    finally:
        for worker in workers:
            ray.kill(worker)


def _start_workers(workspace: Workspace, model_name: str) -> list[Any]:
    """Start one `_BackfillWorker` per GPU if the GPUs have room, and otherwise one per group of cores."""
    import ray

    cpus_per_node = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    thread_count = max(1, min(max(cpus_per_node), _MAX_THREADS_PER_WORKER))
    gpu_count = int(ray.cluster_resources().get("GPU", 0))
    # No core is reserved, so that a service on the same cluster neither waits nor is waited for.
    options: dict[str, Any] = {
        "num_cpus": 0,
        "scheduling_strategy": "SPREAD",
        "max_restarts": 2,
        "max_task_retries": 2,
    }
    if gpu_count and ray.available_resources().get("GPU", 0) >= _GPU_SHARE_PER_WORKER * gpu_count:
        options["num_gpus"] = _GPU_SHARE_PER_WORKER
        worker_count = gpu_count
    else:
        worker_count = max(1, sum(cpu_count // thread_count for cpu_count in cpus_per_node))
    actor_class = ray.remote(**options)(_BackfillWorker)
    return [actor_class.remote(workspace, model_name, thread_count) for _ in range(worker_count)]


def _classify_in_isolation(
    workspace: Workspace, model_name: str, chunks: Iterable[ImageChunk]
) -> Iterator[pa.Table]:
    """Classify in a child process. An image that kills it is named, and keeps its earlier prediction."""
    from taxastream.pipeline.isolation import open_isolated_classifier

    with open_isolated_classifier(workspace, model_name) as classify:
        for chunk in chunks:
            rows = reclassify_chunk(classify, chunk)
            skipped_ids = {image["image_id"] for image in chunk} - set(rows["image_id"].to_pylist())
            for image_id in sorted(skipped_ids):
                logger.warning(f"The image {image_id} cannot be classified again, and keeps its label.")
            yield rows
