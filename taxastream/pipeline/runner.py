"""Drives batches from a source through the stages, and commits them in the order in which they came.

Planning and committing run in the caller's thread. In between, a `ClassifyFunction` runs in a thread pool,
and may hand the batch on to a child process or a Ray replica.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from taxastream.core.clock import SYSTEM_CLOCK, Clock, IntervalTimer
from taxastream.core.logging import warn_with_examples
from taxastream.core.names import DEFAULT_MODEL_NAME
from taxastream.domain.records import DetectionUpdate, Record
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.stages.commit import BatchCommitter, CommitResult, StalePlanError
from taxastream.pipeline.stages.planning import BatchPlan, BatchPlanner
from taxastream.sources.base import SourceBatch, split_into_batches
from taxastream.storage.writer import BatchRows, BatchWriter

type ClassifyFunction = Callable[[Sequence[IdentifiedRecord]], BatchRows]
"""Runs decode, classify and serialize. It returns a prediction or a reject for every input."""

# A pipeline that keeps failing restarts each time with an empty batch, which must not count as being idle.
_MIN_UPTIME_FOR_IDLE_S = 60
_DEFERRED_WORK_INTERVAL_S = 10
_PENDING_BOXES_BATCH_SIZE = 64


def run_pipeline(
    batches: Iterable[SourceBatch],
    classify: ClassifyFunction,
    writer: BatchWriter,
    metrics: PipelineMetrics,
    *,
    default_model_name: str = DEFAULT_MODEL_NAME,
    max_in_flight: int = 2,
    can_read_original_files: bool = False,
    should_follow_renames: bool = True,
    clock: Clock = SYSTEM_CLOCK,
) -> None:
    """Store `batches` in their order, so that no committed offset gets ahead of an image.

    Args:
        metrics: Updated after every commit, so that a monitor can follow a source that never ends.
        default_model_name: The model that `classify` uses for a deployment that names none.
        max_in_flight: How many batches `classify` may work on at once.
        can_read_original_files: As for `BatchPlanner`.
        should_follow_renames: As for `BatchPlanner`.
    """
    planner = BatchPlanner(
        writer.repositories,
        can_read_original_files=can_read_original_files,
        should_follow_renames=should_follow_renames,
        clock=clock,
    )
    started_at = clock.monotonic()
    deferred_work_timer = IntervalTimer(_DEFERRED_WORK_INTERVAL_S, clock)
    with ThreadPoolExecutor(max_in_flight) as executor:
        committer = BatchCommitter(writer, planner, default_model_name)
        queue = _BatchQueue(planner, classify, executor, committer, metrics, clock)
        for batch in _separate_detection_updates(batches):
            if batch.records or batch.next_offsets:
                queue.submit_batch(batch)
            elif queue.is_empty and clock.monotonic() - started_at > _MIN_UPTIME_FOR_IDLE_S:
                metrics.last_progress_at = clock.monotonic()
            queue.commit_batches(max_remaining=max_in_flight if batch.has_more else 0)
            if queue.is_empty and deferred_work_timer.is_due():
                queue.run_deferred_work()
        queue.commit_batches()
        queue.run_deferred_work()


@dataclass(frozen=True)
class _InFlightBatch:
    source_batch: SourceBatch
    plan: BatchPlan
    rows_future: Future[BatchRows] | None
    """None if the plan has nothing to classify."""


class _BatchQueue:
    """The batches that are planned and not yet committed, oldest first."""

    def __init__(
        self,
        planner: BatchPlanner,
        classify: ClassifyFunction,
        executor: Executor,
        committer: BatchCommitter,
        metrics: PipelineMetrics,
        clock: Clock,
    ) -> None:
        self._planner = planner
        self._classify = classify
        self._executor = executor
        self._committer = committer
        self._metrics = metrics
        self._clock = clock
        self._in_flight_batches: deque[_InFlightBatch] = deque()
        self._seen_deployments: set[str] = set()
        self._deployments_to_recheck: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._in_flight_batches

    def submit_batch(self, batch: SourceBatch) -> None:
        # Detection updates are matched with stored frames, and theirs may still be in flight.
        if any(isinstance(record, DetectionUpdate) for record in batch.records):
            self.commit_batches()
        self._in_flight_batches.append(self._plan_and_submit_batch(batch))

    def commit_batches(self, max_remaining: int = 0) -> None:
        """Commit the oldest batches until at most `max_remaining` are in flight."""
        while len(self._in_flight_batches) > max_remaining:
            in_flight = self._in_flight_batches.popleft()
            result = self._commit_with_replanning(in_flight)
            self._update_metrics_and_warn(in_flight.source_batch, result)
            self._schedule_pending_boxes_check(result.plan)

    def run_deferred_work(self) -> None:
        """Log the clock hints, and apply pending boxes whose frames are stored. The queue must be empty."""
        self._committer.clock_hints.log_suggested_commands()
        while self._deployments_to_recheck:
            updates = self._planner.find_applicable_updates(self._deployments_to_recheck.pop())
            if not updates:
                continue
            for batch in split_into_batches(updates, _PENDING_BOXES_BATCH_SIZE):
                self._commit_with_replanning(self._plan_and_submit_batch(batch))

    def _plan_and_submit_batch(self, batch: SourceBatch) -> _InFlightBatch:
        plan = self._planner.plan_batch(batch.records)
        if not plan.inputs_to_classify:
            return _InFlightBatch(batch, plan, None)
        return _InFlightBatch(batch, plan, self._executor.submit(self._classify, plan.inputs_to_classify))

    def _commit_with_replanning(self, in_flight: _InFlightBatch) -> CommitResult:
        """Wait for the batch's rows and commit them. Start it again whenever its plan has become stale."""
        batch = in_flight.source_batch
        while True:
            rows = in_flight.rows_future.result() if in_flight.rows_future else BatchRows()
            try:
                return self._committer.commit_batch(in_flight.plan, rows, batch.next_offsets)
            except StalePlanError:
                in_flight = self._plan_and_submit_batch(batch)

    def _update_metrics_and_warn(self, batch: SourceBatch, result: CommitResult) -> None:
        """Update the metrics, and warn of flagged samples and unmatched boxes."""
        metrics = self._metrics
        unmatched_rows = result.plan.unmatched_reject_rows
        metrics.count_outcomes(len(batch.inputs), result.new_predictions, result.reject_count)
        metrics.last_progress_at = self._clock.monotonic()
        warn_with_examples(
            [f"{sample.sample_id}: {sample.flag}" for sample in result.samples if sample.flag],
            "samples are flagged, and are excluded from counts and effort",
        )
        if not metrics.unmatched_box_count:
            warn_with_examples(
                [row["source"] for row in unmatched_rows],
                "frames in the detector's file match no single stored frame, so their boxes are open rejects",
            )
        metrics.sample_count += len(batch.samples)
        metrics.unmatched_box_count += len(unmatched_rows)

    def _schedule_pending_boxes_check(self, plan: BatchPlan) -> None:
        # Boxes and their frame can pass each other in two writers, so each writer checks again after its own
        # commit. A deployment's first batch also covers a check that a crash has interrupted.
        deployments = {record.deployment for record in plan.file_records}
        self._deployments_to_recheck |= deployments - self._seen_deployments
        self._deployments_to_recheck.update(row["deployment"] for row in plan.unmatched_reject_rows)
        if self._planner.has_new_pending_boxes(plan):
            self._deployments_to_recheck |= deployments
        self._seen_deployments |= deployments


def _separate_detection_updates(batches: Iterable[SourceBatch]) -> Iterator[SourceBatch]:
    """Split a mixed batch in two, so that its frames are stored before its updates are matched.

    The offsets go with the second part.
    """
    for batch in batches:
        updates: list[Record] = [record for record in batch.records if isinstance(record, DetectionUpdate)]
        if 0 < len(updates) < len(batch.records):
            other_records: list[Record] = [
                record for record in batch.records if not isinstance(record, DetectionUpdate)
            ]
            yield SourceBatch(other_records, has_more=True)
            yield replace(batch, records=updates)
        else:
            yield batch
