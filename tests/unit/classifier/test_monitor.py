from contextlib import closing
from http.client import HTTPConnection

import pytest

from taxastream.errors import UserError
from taxastream.pipeline.metrics import PipelineMetrics
from taxastream_services.classifier.monitor import PeerReportAggregator, ServiceReport, start_monitor_server
from taxastream_services.tokens import get_configured_token


def build_report(classified_count, **fields):
    return ServiceReport(PipelineMetrics(classified_count=classified_count), **fields)


def test_metrics_need_the_token_and_health_covers_every_intake(monkeypatch, request):
    monkeypatch.setenv("TAXASTREAM_TOKEN", "sesame")
    reports = [build_report(3, lag=7)]
    server = start_monitor_server("127.0.0.1:0", lambda: sum(reports, ServiceReport()))
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)

    def fetch_status_and_body(path, token=""):
        with closing(HTTPConnection(*server.server_address)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            assert response.getheader("Server") == "taxastream"
            return response.status, response.read().decode()

    assert [fetch_status_and_body(path)[0] for path in ("/healthz", "/metrics", "/other")] == [200, 401, 404]
    reports.append(build_report(2, lag=1, is_healthy=False))
    assert fetch_status_and_body("/healthz")[0] == 503
    _, body = fetch_status_and_body("/metrics", "sesame")
    assert [line for line in body.splitlines() if not line.startswith("#")] == [
        'taxastream_images_total{outcome="classified"} 5.0',
        'taxastream_images_total{outcome="rejected"} 0.0',
        'taxastream_images_total{outcome="already_stored"} 0.0',
        'taxastream_images_total{outcome="unclassified"} 0.0',
        "taxastream_backlog_images_total 0.0",
        "taxastream_quorum_agreement_total 0.0",
        "taxastream_audits_total 0.0",
        "taxastream_audit_changes_total 0.0",
        "taxastream_faults_total 0.0",
        "taxastream_lag_messages 8.0",
        "taxastream_healthy 0.0",
    ]


def test_counters_do_not_decrease_when_a_peer_times_out_or_restarts():
    aggregator = PeerReportAggregator()
    successive_reports = [
        build_report(50, fault_count=2, lag=9, process_id="first"),
        None,
        build_report(60, fault_count=2, lag=4, process_id="first"),
        build_report(5, lag=1, process_id="second"),
    ]

    totals = [aggregator.sum_peer_reports(lambda report=report: [report]) for report in successive_reports]

    assert [
        (total.metrics.classified_count, total.fault_count, total.lag, total.is_healthy) for total in totals
    ] == [(50, 2, 9, True), (50, 2, 9, False), (60, 2, 4, True), (65, 2, 1, True)]


def test_non_loopback_address_needs_a_token(monkeypatch):
    monkeypatch.delenv("TAXASTREAM_TOKEN", raising=False)

    assert get_configured_token("127.0.0.1") is None
    with pytest.raises(UserError, match="TAXASTREAM_TOKEN"):
        get_configured_token("0.0.0.0")
