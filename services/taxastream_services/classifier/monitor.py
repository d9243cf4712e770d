"""The status report of a running service, and the HTTP server that shows it as health and metrics."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from taxastream.pipeline.metrics import PipelineMetrics
from taxastream_services.tokens import get_configured_token, is_authorized


@dataclass(frozen=True)
class ServiceReport:
    metrics: PipelineMetrics = field(default_factory=PipelineMetrics)
    fault_count: int = 0
    last_fault: str = ""
    lag: int = 0
    """The number of Kafka messages that are not stored yet."""
    is_healthy: bool = True
    last_loss: str = ""
    """The reason of the last notice that Kafka lost messages."""
    process_id: str = ""
    """Changes when the intake restarts, and its counters start from zero."""

    def __add__(self, other: ServiceReport) -> ServiceReport:
        return ServiceReport(
            metrics=self.metrics + other.metrics,
            fault_count=self.fault_count + other.fault_count,
            last_fault=self.last_fault or other.last_fault,
            lag=self.lag + other.lag,
            is_healthy=self.is_healthy and other.is_healthy,
            last_loss=self.last_loss or other.last_loss,
            process_id=self.process_id,
        )


class PeerReportAggregator:
    """Sums the reports of other intakes so that no counter decreases, which Prometheus reads as a restart."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reports_by_process_id: dict[str, ServiceReport] = {}
        self._process_ids_by_peer: dict[int, str] = {}

    def sum_peer_reports(self, fetch_reports: Callable[[], Sequence[ServiceReport | None]]) -> ServiceReport:
        """Return the sum over all peers, including the counters of their processes that have ended.

        Args:
            fetch_reports: Returns each peer's report, in a fixed order, or None if it did not respond.
        """
        # Without the lock, a slow request could store an older report over a newer one.
        with self._lock:
            reports = fetch_reports()
            for peer_index, report in enumerate(reports):
                if report is not None:
                    self._reports_by_process_id[report.process_id] = report
                    self._process_ids_by_peer[peer_index] = report.process_id
            total = ServiceReport(is_healthy=None not in reports)
            for process_id, report in self._reports_by_process_id.items():
                is_running = process_id in self._process_ids_by_peer.values()
                total += report if is_running else ServiceReport(report.metrics, report.fault_count)
            return total


@dataclass(frozen=True)
class _ReportCollector:
    """A Prometheus collector of one report. Alert rules and dashboards depend on the names and labels."""

    report: ServiceReport

    def collect(self) -> Iterator[Metric]:
        report = self.report
        metrics = report.metrics
        images = CounterMetricFamily("taxastream_images", "Inputs, by outcome.", labels=["outcome"])
        images.add_metric(["classified"], metrics.classified_count)
        images.add_metric(["rejected"], metrics.rejected_count)
        images.add_metric(["already_stored"], metrics.already_stored_count)
        images.add_metric(["unclassified"], metrics.unclassified_count)
        yield images
        yield CounterMetricFamily(
            "taxastream_backlog_images",
            "Images that were stored unclassified, and that this service has classified since.",
            metrics.backlog_count,
        )
        yield CounterMetricFamily(
            "taxastream_quorum_agreement",
            "The first tier's agreement, summed over the classified images.",
            metrics.first_tier_agreement_sum,
        )
        yield CounterMetricFamily(
            "taxastream_audits",
            "Spot checks: images that qualified for an early exit, and went through all members.",
            metrics.spot_check_count,
        )
        yield CounterMetricFamily(
            "taxastream_audit_changes",
            "Spot checks in which the full ensemble predicted another label.",
            metrics.spot_check_change_count,
        )
        yield CounterMetricFamily(
            "taxastream_faults", "Failures of a task, which was then restarted.", report.fault_count
        )
        yield GaugeMetricFamily(
            "taxastream_lag_messages", "Kafka messages that are not stored yet.", report.lag
        )
        yield GaugeMetricFamily(
            "taxastream_healthy", "Whether every source is making progress or idle.", report.is_healthy
        )


class _MonitorServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, get_report: Callable[[], ServiceReport]) -> None:
        self.token = get_configured_token(host)
        self.get_report = get_report
        super().__init__((host, port), _MonitorRequestHandler)


class _MonitorRequestHandler(BaseHTTPRequestHandler):
    server: _MonitorServer
    timeout = 10

    def do_GET(self) -> None:
        if self.path == "/healthz":
            is_healthy = self.server.get_report().is_healthy
            self._send_complete_response(HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE)
        elif self.path != "/metrics":
            self._send_complete_response(HTTPStatus.NOT_FOUND)
        elif not is_authorized(self.headers.get("Authorization", ""), self.server.token):
            self._send_complete_response(HTTPStatus.UNAUTHORIZED)
        else:
            body = generate_latest(_ReportCollector(self.server.get_report()))
            self._send_complete_response(HTTPStatus.OK, body)

    def version_string(self) -> str:
        """Omit the Python version, which the default shows to unauthenticated clients."""
        return "taxastream"

    def log_message(self, *_: object) -> None:
        """Write no access log."""

    def _send_complete_response(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE_LATEST)
        self.end_headers()
        self.wfile.write(body or status.phrase.encode())


def start_monitor_server(address: str, get_report: Callable[[], ServiceReport]) -> ThreadingHTTPServer:
    """Serve `/healthz` and `/metrics` at `address`, which is HOST:PORT, from a daemon thread."""
    host, _, port = address.rpartition(":")
    server = _MonitorServer(host, int(port), get_report)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
