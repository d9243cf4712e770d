"""A check reads only what has changed, and misses nothing under clock steps or without capture times."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from infra.simulated_files import create_noise_image, encode_image
from taxastream.alerts import history_batch
from taxastream.alerts.daily_counts import read_daily_counts
from taxastream.alerts.drift.detector import DriftDetector
from taxastream.alerts.episodes import AlertFiring, AlertKind, AlertSubject, EpisodeLog
from taxastream.alerts.sessions import ALERTS_CATALOG, CheckContext, open_recent_session
from taxastream.alerts.state import CheckProgress
from taxastream.core.workspace import Workspace
from taxastream.domain.records import PersonLabel
from taxastream.review.label_store import store_labels
from tests.support.alerts import (
    check_and_list_changes,
    check_on_may_day,
    get_may_time,
    read_alert_rows,
    store_daily_samples,
    write_alert_settings,
)
from tests.support.clock import FakeClock
from tests.support.sql_files import assert_requirable_alone
from tests.support.tables import append_rows, store_predictions

SIGHTING_RAISED = [("sighting", "daphnia", "raised")]


def create_shifted_clock(offset_h):
    """Return a clock that differs from the system's by `offset_h`."""
    return FakeClock(datetime.now(UTC) + timedelta(hours=offset_h))


def test_concurrent_checks_raise_one_alert_without_a_shared_lock(tmp_path):
    now = get_may_time(1)
    subject = AlertSubject("lake", AlertKind.SILENCE)
    episode_logs = [EpisodeLog(Workspace.open(tmp_path), now) for _ in range(3)]

    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda episodes: episodes.raise_alert(subject, AlertFiring("silent", now)), episode_logs)
        )

    assert sorted(len(episodes.changed_alert_ids) for episodes in episode_logs) == [0, 0, 1]
    assert len(read_alert_rows(tmp_path)) == 1


def test_check_reads_only_the_changed_days_and_nothing_when_idle(workspace, monkeypatch):
    visible_row_counts = []

    def record_row_count_and_read(session):
        visible_row_counts.append(session.fetch_value("SELECT count(*) FROM predictions"))
        return read_daily_counts(session)

    # A check reads the last half minute of writes again, so these two days are written before that.
    store_daily_samples(workspace, {1: {"daphnia": 5}, 2: {"daphnia": 5}}, clock=create_shifted_clock(-1))
    store_daily_samples(workspace, {3: {"daphnia": 5}})
    check_on_may_day(workspace, 3)
    monkeypatch.setattr(history_batch, "read_daily_counts", record_row_count_and_read)
    store_daily_samples(workspace, {4: {"daphnia": 5}})

    check_on_may_day(workspace, 4)
    assert visible_row_counts == [10]

    assert check_and_list_changes(workspace, get_may_time(4, 13) + timedelta(minutes=1)) == []
    assert visible_row_counts == [10]
    assert CheckProgress.load_state(Workspace.open(workspace)).checked_at == get_may_time(4, 13)


@pytest.mark.parametrize(("first_offset_h", "second_offset_h"), [(0, -2), (0.5, 0), (9000, 0)])
def test_watched_taxon_alerts_after_the_writer_clock_stepped_back(workspace, first_offset_h, second_offset_h):
    write_alert_settings(workspace, 'watch = ["daphnia"]\ndrift = false')
    store_predictions(
        workspace, "lake", [(get_may_time(1), "dirt")], clock=create_shifted_clock(first_offset_h)
    )
    assert check_on_may_day(workspace, 1) == []

    sighting = (get_may_time(1, 13), "daphnia")
    store_predictions(workspace, "lake", [sighting], clock=create_shifted_clock(second_offset_h))

    assert check_on_may_day(workspace, 1, 14) == SIGHTING_RAISED


def test_drift_is_examined_after_the_writer_clock_stepped_back(workspace):
    for hour, offset_h in ((10, 0), (11, -2)):
        clock = create_shifted_clock(offset_h)
        [image_id] = store_predictions(workspace, "lake", [(get_may_time(1, hour), "dirt")], clock=clock)
        image_row = {"image_id": image_id, "bytes": encode_image(create_noise_image())}
        append_rows(workspace, "images", [image_row], clock=clock)
        check_on_may_day(workspace, 1, hour)

    assert DriftDetector.load_state(Workspace.open(workspace), "lake").observation_count == 2


def test_watched_taxon_alerts_while_the_system_clock_is_days_behind_the_captures(workspace):
    write_alert_settings(workspace, 'watch = ["daphnia"]')
    store_predictions(workspace, "lake", [(get_may_time(10), "dirt")])
    check_on_may_day(workspace, 10)
    store_predictions(workspace, "lake", [(get_may_time(10, 14), "daphnia")])

    assert check_on_may_day(workspace, 3, 12) == SIGHTING_RAISED


def test_alert_dated_by_a_clock_that_was_ahead_suppresses_no_new_one(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "daphnia", above = 2}]')
    store_daily_samples(workspace, {400: {"daphnia": 5}})
    assert check_on_may_day(workspace, 400) == [("limit", "daphnia", "raised")]
    store_daily_samples(workspace, {1: {"daphnia": 7}})

    check_on_may_day(workspace, 1)

    assert [row["value"] for row in read_alert_rows(workspace, is_open_only=True)] == [7]


def test_watched_taxon_without_a_capture_time_alerts_by_its_arrival(workspace):
    write_alert_settings(workspace, 'watch = ["daphnia"]')
    [image_id] = store_predictions(workspace, "ridge", [(None, "daphnia")])
    now = datetime.now(UTC)

    assert check_and_list_changes(workspace, now) == SIGHTING_RAISED
    [alert] = read_alert_rows(workspace)
    assert (alert["value"], alert["evidence"]) == (1, [image_id])
    assert "no usable capture time" in alert["message"]

    store_labels(Workspace.open(workspace), {image_id: [PersonLabel("dirt")]}, "test")
    assert check_and_list_changes(workspace, now + timedelta(minutes=1)) == [
        ("sighting", "daphnia", "cleared")
    ]


def test_old_image_without_a_capture_time_raises_nothing(workspace):
    write_alert_settings(workspace, 'watch = ["daphnia"]')
    store_predictions(workspace, "ridge", [(None, "daphnia")])

    assert check_and_list_changes(workspace, datetime.now(UTC) + timedelta(days=3)) == []


def test_each_relation_can_be_required_on_its_own(workspace):
    now = get_may_time(1)
    context = CheckContext(Workspace.open(workspace), now)

    @contextmanager
    def open_bound_session():
        with open_recent_session(context, ["lake"], now.date()) as session:
            session.bind(write_window_start=None, write_window_end=now, is_full_scan=True)
            yield session

    assert_requirable_alone(ALERTS_CATALOG, open_bound_session)
