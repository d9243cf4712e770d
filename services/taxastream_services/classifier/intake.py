"""The Serve deployment that reads batches, sends them to the ensemble's replicas, and commits the rows."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from ray.exceptions import OutOfMemoryError, RayActorError, RayError

from taxastream.alerts.checker import check_alerts
from taxastream.core.clock import IntervalTimer
from taxastream.errors import get_last_line
from taxastream.pipeline.backlog import BacklogWorker
from taxastream.pipeline.identification import IdentifiedRecord
from taxastream.pipeline.isolation import ClassifierDiedError, PoisonInputIsolator
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.pipeline.runner import run_pipeline
from taxastream.sources.base import SourceBatch
from taxastream.sources.journal import open_journal
from taxastream.sources.watcher import DirectoryWatcher
from taxastream.storage.maintenance import compact_tables, maintain_tables
from taxastream.storage.writer import BatchRows, BatchWriter
from taxastream_services.classifier.monitor import PeerReportAggregator, ServiceReport, start_monitor_server
from taxastream_services.classifier.plan import ServicePlan, WatchedDirectories
from taxastream_services.kafka.quarantine import MessageQuarantine
from taxastream_services.kafka.source import KafkaSource
from taxastream_services.kafka.topic import Topic

_PIPELINE_RESTART_DELAY_S = 5
_COMPACTION_INTERVAL_S = 60
_MAINTENANCE_INTERVAL_S = 3600
_ALERT_CHECK_INTERVAL_S = 60
_BACKLOG_CHECK_INTERVAL_S = 10
_FEED_POLL_INTERVAL_S = 0.2
_PEER_TIMEOUT_S = 5
_STALL_TIMEOUT_S = 120
# A last resort, as when no replica can start. A replica that hangs fails its health check long before.
_BATCH_TIMEOUT_S = 3 * 3600


class _EnsembleClient:
    """Calls the ensemble's replicas, and translates Ray's errors into those of the pipeline."""

    def __init__(self, ensemble_handle: Any) -> None:
        self._ensemble_handle = ensemble_handle
        self._submit_lock = threading.Lock()

    def classify_records(self, inputs: Sequence[IdentifiedRecord]) -> BatchRows:
        # A handle initializes itself on its first call, which is not thread-safe.
        with self._submit_lock:
            response = self._ensemble_handle.classify_records.remote(inputs)
        try:
            return response.result(timeout_s=_BATCH_TIMEOUT_S)
        except RayActorError as error:
            raise ClassifierDiedError(get_last_line(error)) from error
        except OutOfMemoryError as error:
            raise MemoryError(get_last_line(error)) from error
        except TimeoutError:
            response.cancel()
            raise


class _TaskSupervisor:
    """Repeats tasks in threads until `stop_event` is set, and counts their failures."""

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.fault_count = 0
        self.last_fault = ""
        self._threads: list[threading.Thread] = []

    def start_repeating_task(self, task: Callable[[], object], delay_s: float) -> None:
        """Call `task` now, and again `delay_s` after each time that it returns or raises."""
        thread = threading.Thread(target=self._repeat_task, args=(task, delay_s), daemon=True)
        thread.start()
        self._threads.append(thread)

    def join_threads(self) -> None:
        for thread in self._threads:
            thread.join()

    def _repeat_task(self, task: Callable[[], object], delay_s: float) -> None:
        while not self.stop_event.is_set():
            try:
                task()
            # A panic in a Rust library is not an Exception.
            except BaseException as error:
                logging.getLogger("ray.serve").exception(f"A task failed. Retrying in {delay_s} seconds.")
                self.last_fault = f"{type(error).__name__}: {get_last_line(error)}"
                self.fault_count += 1
            self.stop_event.wait(delay_s)


class Intake:
    """Runs one pipeline per source. After any fault, the pipeline restarts from the stored offsets."""

    def __init__(
        self,
        plan: ServicePlan,
        ensemble_handle: Any,
        max_in_flight: int,
        peer_handles: Sequence[Any] = (),
        *,
        is_primary: bool,
    ) -> None:
        """Start the pipelines.

        Args:
            peer_handles: The other intakes, whose reports this one adds to its own.
            is_primary: Also maintain the tables, classify the backlog, check alerts and serve metrics.
        """
        self._workspace = plan.workspace
        self._default_model_name = plan.default_model_name
        self._max_in_flight = max_in_flight
        self._peer_handles = peer_handles
        self._isolator = PoisonInputIsolator(_EnsembleClient(ensemble_handle).classify_records)
        self._backlog_worker = BacklogWorker(plan.workspace, self._isolator.classify_records, max_in_flight=1)
        self._busy_pipeline_threads: set[int] = set()
        self._process_id = uuid.uuid4().hex
        self._peer_reports = PeerReportAggregator()
        self._quarantine = MessageQuarantine()
        self._maintenance_timer = IntervalTimer(_MAINTENANCE_INTERVAL_S)
        self._metrics_per_source: list[PipelineMetrics] = []
        self._lag = 0
        self._last_loss = ""
        self._supervisor = _TaskSupervisor()

        if plan.topic:
            self._start_pipeline(partial(self._run_topic_pipeline, plan.topic))
        if plan.watched_directories:
            self._start_pipeline(partial(self._run_directory_pipeline, plan.watched_directories))
        if is_primary:
            self._supervisor.start_repeating_task(self._compact_or_maintain_tables, _COMPACTION_INTERVAL_S)
            self._start_backlog_task(plan.watched_directories)
            check_workspace_alerts = partial(check_alerts, plan.workspace)
            self._supervisor.start_repeating_task(check_workspace_alerts, _ALERT_CHECK_INTERVAL_S)
            if monitor_address := plan.workspace.settings.serving.monitor:
                start_monitor_server(monitor_address, self._build_report)

    async def get_report(self) -> ServiceReport:
        return await asyncio.to_thread(self._build_report)

    async def drain_pipelines(self) -> ServiceReport:
        """Stop reading here and in the peers, wait until all that was read is stored, and report."""
        self._supervisor.stop_event.set()
        peer_responses = [peer.drain_pipelines.remote() for peer in self._peer_handles]
        await asyncio.gather(*peer_responses, asyncio.to_thread(self._supervisor.join_threads))
        return await self.get_report()

    def _build_report(self) -> ServiceReport:
        """Return the sum of this intake's report and those of its peers."""
        is_stalled = any(
            time.monotonic() - metrics.last_progress_at > _STALL_TIMEOUT_S
            for metrics in self._metrics_per_source
        )
        local_report = ServiceReport(
            metrics=sum(
                self._metrics_per_source, PipelineMetrics(backlog_count=self._backlog_worker.classified_count)
            ),
            fault_count=self._supervisor.fault_count,
            last_fault=self._supervisor.last_fault,
            lag=self._lag,
            is_healthy=not is_stalled,
            last_loss=self._last_loss,
            process_id=self._process_id,
        )
        return local_report + self._peer_reports.sum_peer_reports(self._fetch_peer_reports)

    def _fetch_peer_reports(self) -> list[ServiceReport | None]:
        """Return each peer's report, or None for a peer that does not respond in time."""
        # They share one deadline, or a few unresponsive peers would exceed Prometheus's scrape timeout.
        deadline = time.monotonic() + _PEER_TIMEOUT_S
        responses = [peer.get_report.remote() for peer in self._peer_handles]
        reports: list[ServiceReport | None] = []
        for response in responses:
            try:
                reports.append(response.result(timeout_s=max(deadline - time.monotonic(), 0.1)))
            except RayError, TimeoutError:
                response.cancel()
                reports.append(None)
        return reports

    def _compact_or_maintain_tables(self) -> None:
        if self._maintenance_timer.is_due():
            maintain_tables(self._workspace)
        else:
            compact_tables(self._workspace)

    def _start_backlog_task(self, directories: WatchedDirectories | None) -> None:
        default_model_names = {directories.deployment: self._default_model_name} if directories else {}
        task = partial(
            self._backlog_worker.classify_backlog,
            default_model_names=default_model_names,
            should_continue=self._wait_until_feed_is_idle,
        )
        self._supervisor.start_repeating_task(task, _BACKLOG_CHECK_INTERVAL_S)

    def _wait_until_feed_is_idle(self) -> bool:
        """Block while a pipeline has a batch to store. Return False if the service is stopping."""
        stop_event = self._supervisor.stop_event
        while self._busy_pipeline_threads and not stop_event.is_set():
            stop_event.wait(_FEED_POLL_INTERVAL_S)
        return not stop_event.is_set()

    def _track_feed_activity(self, batches: Iterable[SourceBatch]) -> Generator[SourceBatch]:
        """Mark this thread's pipeline as busy from a batch's arrival until no batch is ready."""
        thread_id = threading.get_ident()
        try:
            for batch in batches:
                if batch.records:
                    self._busy_pipeline_threads.add(thread_id)
                yield batch
                if not batch.has_more:
                    self._busy_pipeline_threads.discard(thread_id)
        finally:
            self._busy_pipeline_threads.discard(thread_id)

    def _start_pipeline(self, run_source_pipeline: Callable[[PipelineMetrics], None]) -> None:
        """Keep `run_source_pipeline` running, with metrics that outlive its restarts."""
        metrics = PipelineMetrics()
        self._metrics_per_source.append(metrics)
        task = partial(run_source_pipeline, metrics)
        self._supervisor.start_repeating_task(task, _PIPELINE_RESTART_DELAY_S)

    def _run_topic_pipeline(self, topic: Topic, metrics: PipelineMetrics) -> None:
        writer = self._open_existing_tables()
        serving = self._workspace.settings.serving
        source = KafkaSource(topic, writer, serving, self._supervisor.stop_event, quarantine=self._quarantine)
        with closing(self._read_batches_and_track_lag(source)) as batches:
            try:
                self._classify_and_commit(batches, writer, metrics)
            except BaseException as error:
                self._quarantine.narrow_suspects_after_error(error)
                raise

    def _read_batches_and_track_lag(self, source: KafkaSource) -> Generator[SourceBatch]:
        with closing(source.read_batches()) as batches:
            for batch in batches:
                self._lag = source.lag
                self._last_loss = source.last_loss or self._last_loss
                yield batch

    def _run_directory_pipeline(self, directories: WatchedDirectories, metrics: PipelineMetrics) -> None:
        writer = self._open_existing_tables()
        paths = directories.paths
        with open_journal(self._workspace.cache, paths, directories.deployment, writer.table_id) as journal:
            watcher = DirectoryWatcher(
                paths,
                directories.deployment,
                self._workspace.settings,
                journal,
                self._supervisor.stop_event,
                confirmed_batch=writer.get_next_offset(journal.offset_key) or 0,
            )
            with closing(watcher.read_batches()) as batches:
                self._classify_and_commit(batches, writer, metrics)

    def _open_existing_tables(self) -> BatchWriter:
        # Unmounted storage can look like an empty directory, in which no new tables may be created.
        return BatchWriter(self._workspace.tables, should_create=False)

    def _classify_and_commit(
        self, batches: Iterable[SourceBatch], writer: BatchWriter, metrics: PipelineMetrics
    ) -> None:
        with closing(self._track_feed_activity(batches)) as tracked_batches:
            run_pipeline(
                tracked_batches,
                self._isolator.classify_records,
                writer,
                metrics,
                default_model_name=self._default_model_name,
                max_in_flight=self._max_in_flight,
            )
