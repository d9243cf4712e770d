"""The driver of `taxastream serve`: deploys the application, logs its progress, and shuts it down."""

import logging
import threading
import zlib
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from taxastream.core.clock import IntervalTimer
from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError, get_last_line
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream.storage.writer import BatchWriter
from taxastream_jobs.cluster import get_shared_cluster_address, open_ray_session
from taxastream_services.classifier.monitor import ServiceReport
from taxastream_services.classifier.plan import ServicePlan, check_service_prerequisites
from taxastream_services.scheduler import run_embedding_job, run_retraining_scheduler
from taxastream_services.shutdown import install_stop_signal_handlers

_REPORT_INTERVAL_S = 2
_REPORT_TIMEOUT_S = 20
_DRAIN_TIMEOUT_S = 120


def run_service(plan: ServicePlan) -> None:
    """Classify until SIGINT, SIGTERM or SIGHUP."""
    check_service_prerequisites(plan)
    logger.info("Starting Ray Serve.")
    with open_ray_session(), ExitStack() as side_services, _deploy_application(plan) as intake_handle:
        stop_event = install_stop_signal_handlers()
        progress_logger = _ProgressLogger()
        side_services.enter_context(run_retraining_scheduler(plan.workspace))
        side_services.enter_context(run_embedding_job(plan.workspace))
        side_services.enter_context(_run_console_if_possible(plan, progress_logger.get_last_lag))
        logger.info("Serving. Press Ctrl-C to stop.")
        progress_logger.log_reports_until_stopped(intake_handle, stop_event)
        _drain_intake(intake_handle)


def compute_application_name(workspace: Workspace) -> str:
    """Return the Serve application's name, from the id and the location of the tables.

    A copy of a workspace has the same id, and must not replace the original on a shared cluster.
    """
    table_id = BatchWriter(workspace.tables).table_id
    location_hash = zlib.crc32(str(workspace.tables).encode(errors="backslashreplace"))
    return f"taxastream-{table_id}-{location_hash:08x}"


@contextmanager
def _deploy_application(plan: ServicePlan) -> Generator[Any]:
    """Yield the primary intake's handle, and leave no application behind, even if the start fails."""
    from ray import serve

    from taxastream_services.classifier.app import build_application

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    application_name = compute_application_name(plan.workspace)
    serve.start(proxy_location="Disabled")
    application = build_application(plan)
    try:
        try:
            intake_handle = serve.run(application, name=application_name, route_prefix=None)
        except RuntimeError as error:
            raise UserError(
                f"The service did not start: {get_last_line(error)} See Ray's logs for details."
            ) from error
        yield intake_handle
    finally:
        # A private cluster ends with this process, which stops its replicas seconds sooner.
        if get_shared_cluster_address():
            serve.delete(application_name)


@contextmanager
def _run_console_if_possible(plan: ServicePlan, get_consumer_lag: Callable[[], int]) -> Generator[None]:
    """Run the console if it has an address. A port in use is a warning, and does not stop the service."""
    address = plan.workspace.settings.serving.console
    with ExitStack() as stack:
        if address:
            from taxastream_services.console.server import run_console

            try:
                console = run_console(plan.workspace, address, plan.default_model_name, get_consumer_lag)
                logger.info(f"The console is at {stack.enter_context(console)}")
            except UserError as error:
                logger.warning(f"Serving without the console. {error}")
        yield


def _drain_intake(intake_handle: Any) -> None:
    from ray.exceptions import RayError

    try:
        report = intake_handle.drain_pipelines.remote().result(timeout_s=_DRAIN_TIMEOUT_S)
    except RayError, TimeoutError:
        logger.warning("Stopped with batches that were read but not stored. The next start reads them again.")
    else:
        logger.info(f"Stopped: {report.metrics}.")


class _ProgressLogger:
    def __init__(self) -> None:
        self._last_report = ServiceReport()
        self._logged_metrics = PipelineMetrics()
        self._logged_loss = ""
        self._metrics_timer = IntervalTimer()

    def get_last_lag(self) -> int:
        return self._last_report.lag

    def log_reports_until_stopped(self, intake_handle: Any, stop_event: threading.Event) -> None:
        from ray.exceptions import RayError

        while not stop_event.wait(_REPORT_INTERVAL_S):
            try:
                report = intake_handle.get_report.remote().result(timeout_s=_REPORT_TIMEOUT_S)
            except RayError, TimeoutError:
                logger.warning("The intake does not respond. If its process died, Ray is restarting it.")
            else:
                self._log_report_changes(report)
                self._last_report = report

    def _log_report_changes(self, report: ServiceReport) -> None:
        if report.fault_count > self._last_report.fault_count:
            logger.warning(f"A task failed, and will be retried. {report.last_fault}")
        if report.last_loss not in ("", self._logged_loss):
            self._logged_loss = report.last_loss
            logger.warning(f"IMAGES MAY BE MISSING: {report.last_loss}.")
        if report.metrics != self._logged_metrics and self._metrics_timer.is_due():
            unmatched_count = report.metrics.unmatched_box_count - self._logged_metrics.unmatched_box_count
            if unmatched_count > 0:
                logger.warning(
                    f"A detector's boxes for {unmatched_count:,} frames match no single stored frame. "
                    "Each is an open reject, and is applied when its frame arrives."
                )
            self._logged_metrics = replace(report.metrics)
            logger.info(f"{report.metrics}.")
