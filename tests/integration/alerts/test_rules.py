"""Limits, blooms, silences and sightings, from the tables to the stored alerts."""

from datetime import timedelta

import pytest

from taxastream.alerts.state import DeploymentHistory
from taxastream.core.workspace import Workspace
from taxastream.domain.records import UNREAD_VIDEO_REASON, PersonLabel, SampleRecord
from taxastream.review.label_store import store_labels
from taxastream.survey import Selection, Survey
from tests.support.alerts import (
    check_on_may_day,
    get_may_time,
    read_alert_rows,
    store_daily_samples,
    write_alert_settings,
)
from tests.support.tables import append_rows, declare_deployment, store_predictions, store_samples


def check_and_list_alerting_deployments(workspace, day, hour):
    check_on_may_day(workspace, day, hour)
    return {row["deployment"] for row in read_alert_rows(workspace, is_open_only=True)}


def test_limit_at_any_rank_is_raised_once_and_cleared_well_below_it(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "Arthropoda", above = 10}]')
    image_ids = store_daily_samples(workspace, {1: {"daphnia": 14, "cyclops": 10, "dirt": 5}}, volume_l=2)
    assert check_on_may_day(workspace, 1) == [("limit", "Arthropoda", "raised")]
    [alert] = read_alert_rows(workspace)
    counts = Survey(workspace).counts(Selection(rank="phylum")).to_pylist()
    [count] = [row for row in counts if row["taxon"] == "Arthropoda"]
    assert (alert["value"], alert["unit"]) == (count["abundance"], count["unit"]) == (12, "images per litre")
    assert len(alert["evidence"]) == 4
    assert set(alert["evidence"]) <= set(image_ids[:24])

    store_daily_samples(workspace, {2: {"daphnia": 9}, 3: {"daphnia": 8}})
    assert check_on_may_day(workspace, 3) == []
    store_daily_samples(workspace, {4: {"daphnia": 2}, 5: {}})
    assert check_on_may_day(workspace, 5) == [("limit", "Arthropoda", "cleared")]
    store_daily_samples(workspace, {6: {"cyclops": 11}})
    assert check_on_may_day(workspace, 6) == [("limit", "Arthropoda", "raised")]
    assert [bool(row["cleared_at"]) for row in read_alert_rows(workspace)] == [True, False]

    write_alert_settings(workspace, "")
    assert check_on_may_day(workspace, 6, 14) == [("limit", "Arthropoda", "cleared")]


def test_incomplete_sample_neither_raises_nor_clears_a_bloom(workspace):
    store_daily_samples(workspace, {day: {"daphnia": 4, "cyclops": 20} for day in (1, 2, 3)})
    store_daily_samples(workspace, {4: {"daphnia": 40, "cyclops": 20}}, missing_image_count=1)
    assert check_on_may_day(workspace, 4) == []
    store_predictions(workspace, "lake", [(get_may_time(4), "dirt")], sample_id="day 4")
    assert check_on_may_day(workspace, 4, 14) == [("bloom", "daphnia", "raised")]

    store_daily_samples(workspace, {day: {"cyclops": 20} for day in (5, 6)}, missing_image_count=40)
    assert check_on_may_day(workspace, 6) == []
    store_daily_samples(workspace, {day: {"daphnia": 4} for day in (7, 8)})
    assert check_on_may_day(workspace, 8) == [("bloom", "daphnia", "cleared")]


def test_larger_volume_or_longer_sampling_is_no_bloom(workspace):
    store_daily_samples(workspace, {day: {"daphnia": 4} for day in (1, 2, 3)})
    store_daily_samples(workspace, {4: {"daphnia": 40}}, volume_l=10)
    baseline_images = [
        (get_may_time(day), label) for day in (1, 2, 3) for label in ["daphnia", "cyclops"] * 4
    ]
    for deployment_name, cyclops_count in (("longer", 40), ("blooming", 4)):
        last_day_images = [
            (get_may_time(4), label) for label in ["daphnia"] * 40 + ["cyclops"] * cyclops_count
        ]
        store_predictions(workspace, deployment_name, baseline_images + last_day_images)

    check_on_may_day(workspace, 4)

    assert [(row["deployment"], row["unit"]) for row in read_alert_rows(workspace)] == [
        ("blooming", "images in a day")
    ]


def test_zeros_are_not_stored_but_still_form_a_bloom_baseline(workspace):
    baseline_counts = {day: {"cyclops": 20} for day in (1, 2, 3)}
    store_daily_samples(workspace, baseline_counts | {4: {"daphnia": 40, "cyclops": 20}})

    assert check_on_may_day(workspace, 4) == [("bloom", "daphnia", "raised")]
    history = DeploymentHistory.load_state(Workspace.open(workspace), "lake")
    stored_taxa = [sorted(reading.taxon_amounts) for reading in history.readings]
    assert stored_taxa == [["cyclops"], ["cyclops"], ["cyclops"], ["cyclops", "daphnia"]]
    assert len(history.taxon_sets) == 1


def test_camera_limit_is_in_events_per_100_trap_days(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "daphnia", above = 50}]')
    declare_deployment(workspace, "ridge", start="2024-05-01", live="true", kind="camera")
    burst = [(get_may_time(9) + timedelta(seconds=offset_s), "daphnia") for offset_s in range(20)]
    store_predictions(workspace, "ridge", burst)
    assert check_on_may_day(workspace, 9) == []

    store_predictions(workspace, "ridge", [(get_may_time(10, hour), "daphnia") for hour in (1, 3, 5, 7)])
    assert check_on_may_day(workspace, 10, 12) == [("limit", "daphnia", "raised")]
    assert read_alert_rows(workspace)[0]["value"] == pytest.approx(100 * 5 / 6.5)


def test_camera_package_that_began_long_ago_keeps_its_effort(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "daphnia", above = 10}]')
    store_samples(workspace, [SampleRecord("ridge", "card", 2, get_may_time(-90), get_may_time(2), "camera")])
    frames = [(get_may_time(-80), "dirt"), (get_may_time(1), "daphnia")]
    store_predictions(workspace, "ridge", frames, sample_id="card")

    assert check_on_may_day(workspace, 2) == [("limit", "daphnia", "raised")]


def test_plankton_camera_outage_does_not_clear_a_limit(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "daphnia", above = 0.1}]\ndrift = false')
    declare_deployment(workspace, "lake", start="2024-05-01", live="true", ml_per_frame="1", frames_per_s="1")
    store_predictions(workspace, "lake", [(get_may_time(1, hour), "daphnia") for hour in range(24)])
    assert check_on_may_day(workspace, 2, 0) == [("limit", "daphnia", "raised")]

    store_predictions(workspace, "lake", [(get_may_time(2, 0), "dirt"), (get_may_time(5), "dirt")])
    assert check_on_may_day(workspace, 5) == []

    store_predictions(workspace, "lake", [(get_may_time(6), "dirt"), (get_may_time(7), "dirt")])
    assert check_on_may_day(workspace, 7) == [("limit", "daphnia", "cleared")]


def test_unread_video_clips_clear_no_alert_and_are_reported(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "daphnia", above = 50}]\ndrift = false')
    declare_deployment(workspace, "ridge", start="2024-04-01", live="true", kind="camera")
    store_predictions(workspace, "ridge", [(get_may_time(1, hour), "daphnia") for hour in range(12)])
    assert sorted(check_on_may_day(workspace, 1)) == [
        ("bloom", "daphnia", "raised"),
        ("limit", "daphnia", "raised"),
    ]

    clip = {"reject_id": "clip", "image_id": "clip", "deployment": "ridge", "reason": UNREAD_VIDEO_REASON}
    append_rows(workspace, "rejects", [clip])
    store_predictions(workspace, "ridge", [(get_may_time(day), "cyclops") for day in (11, 12)])

    assert check_on_may_day(workspace, 12) == [("inactive rule", "daphnia", "raised")]


def test_archive_and_wrong_instrument_clock_raise_no_alert(workspace):
    write_alert_settings(workspace, 'watch = ["daphnia"]\nlimits = [{taxon = "daphnia", above = 1}]')
    store_daily_samples(
        workspace, {1: {"daphnia": 2}, 2: {"daphnia": 2}, 3: {"daphnia": 2}, 4: {"daphnia": 60}}
    )
    for deployment_name in ("old", "unused"):
        declare_deployment(workspace, deployment_name, live="true")
    store_predictions(workspace, "old", [(get_may_time(-400), "daphnia"), (get_may_time(4000), "daphnia")])

    assert check_on_may_day(workspace, 10, 12) == []


def test_silence_counts_only_an_instruments_active_hours(workspace):
    fields_by_deployment = {
        "plain": {},
        "nightly": {"active_hours": "20-4"},
        "serviced": {"outages": "2024-05-01"},
        "ended": {"start": "2024-04-01", "end": "2024-05-01 13:00"},
    }
    for deployment_name, fields in fields_by_deployment.items():
        declare_deployment(workspace, deployment_name, live="true", kind="plankton", **fields)
        store_predictions(workspace, deployment_name, [(get_may_time(1), "daphnia")])
    declare_deployment(workspace, "daily", live="true")
    store_predictions(workspace, "daily", [(get_may_time(day), "daphnia") for day in range(-3, 2)])

    assert check_and_list_alerting_deployments(workspace, 1, 17) == set()
    assert check_and_list_alerting_deployments(workspace, 1, 22) == {"plain"}
    assert check_and_list_alerting_deployments(workspace, 2, 7) == {"plain", "nightly", "serviced"}

    store_predictions(workspace, "plain", [(get_may_time(2, 7), "daphnia")])
    backlog_image = (get_may_time(1, 13), "daphnia")
    store_predictions(workspace, "serviced", [backlog_image])
    assert check_and_list_alerting_deployments(workspace, 2, 8) == {"nightly", "serviced"}
    assert len(read_alert_rows(workspace)) == 3


def test_watched_taxon_follows_the_label_and_a_human_label_overrides_it(workspace):
    write_alert_settings(workspace, 'watch = ["branchiopoda"]')
    images = [(get_may_time(1), "daphnia"), (get_may_time(1, 11), "dirt")]
    daphnia_id, dirt_id = store_predictions(workspace, "lake", images, taxon="unknown")
    assert check_on_may_day(workspace, 1) == [("sighting", "branchiopoda", "raised")]

    store_labels(Workspace.open(workspace), {daphnia_id: [PersonLabel("cyclops")]}, "import")
    assert check_on_may_day(workspace, 1, 14) == [("sighting", "branchiopoda", "cleared")]
    store_labels(Workspace.open(workspace), {dirt_id: [PersonLabel("daphnia")]}, "import")
    assert check_on_may_day(workspace, 1, 15) == [("sighting", "branchiopoda", "raised")]
    assert [row["evidence"] for row in read_alert_rows(workspace)] == [[daphnia_id], [dirt_id]]

    # Without a later image, the taxon is not known to be gone.
    assert check_on_may_day(workspace, 5, 12) == []
    store_predictions(workspace, "lake", [(get_may_time(5), "dirt")])
    assert check_on_may_day(workspace, 5) == [("sighting", "branchiopoda", "cleared")]


def test_limit_that_cannot_fire_is_logged(workspace, caplog):
    write_alert_settings(workspace, 'limits = [{taxon = "dafnia", above = 1}]')
    store_predictions(workspace, "lake", [(get_may_time(1), "daphnia")])

    check_on_may_day(workspace, 1)

    assert "'dafnia'" in caplog.text
    assert "effort at 'lake' is not known" in caplog.text


def test_limit_without_a_conversion_factor_is_reported_and_not_cleared(workspace):
    write_alert_settings(workspace, 'limits = [{taxon = "Arthropoda", above = 10, measure = "cells"}]')
    store_daily_samples(workspace, {1: {"daphnia": 6}})
    assert check_on_may_day(workspace, 1) == [("inactive rule", "Arthropoda", "raised")]
    assert "cyclops, daphnia, for lack of a `cells_per_image`" in read_alert_rows(workspace)[0]["message"]

    append_rows(workspace, "taxa", [{"label_key": "daphnia", "label": "daphnia", "cells_per_image": 2}])
    assert check_on_may_day(workspace, 1, 14) == [
        ("inactive rule", "Arthropoda", "cleared"),
        ("limit", "Arthropoda", "raised"),
    ]

    store_daily_samples(workspace, {2: {"cyclops": 20}, 3: {"cyclops": 20}})
    assert check_on_may_day(workspace, 3) == [("inactive rule", "Arthropoda", "raised")]


def test_unknown_names_are_reported_until_they_are_corrected(workspace):
    write_alert_settings(
        workspace,
        'watch = ["dafnia", "cyclops", "flea"]\n'
        'limits = [{taxon = "daphnia", above = 1, deployments = ["laek"]}]\n'
        'webhook_env = "UNSET_WEBHOOK"',
    )
    store_daily_samples(workspace, {1: {"daphnia": 6}})

    check_on_may_day(workspace, 1)

    alerts = sorted(read_alert_rows(workspace), key=lambda row: row["message"])
    assert [(row["kind"], row["unsent"]) for row in alerts] == [("inactive rule", ["raised webhook"])] * 2
    assert "'dafnia'" in alerts[0]["message"]
    assert "'laek'" in alerts[1]["message"]
    write_alert_settings(workspace, "")
    assert [event for _, _, event in check_on_may_day(workspace, 1, 14)] == ["cleared"] * 2


def test_imagery_outside_the_model_domain_withdraws_species_alerts(workspace):
    write_alert_settings(workspace, 'watch = ["daphnia"]\nlimits = [{taxon = "daphnia", above = 1}]')
    for day, label_counts in ((1, {"daphnia": 3}), (2, {"dirt": 1})):
        store_daily_samples(workspace, {day: label_counts}, novelty=1.0)
        check_on_may_day(workspace, day)
    assert sorted(row["kind"] for row in read_alert_rows(workspace)) == ["limit", "sighting"]

    store_daily_samples(workspace, {3: {"daphnia": 20, "cyclops": 20}}, novelty=1.0)

    assert sorted(check_on_may_day(workspace, 3, 12)) == [
        ("limit", "daphnia", "cleared"),
        ("out of domain", None, "raised"),
        ("sighting", "daphnia", "cleared"),
    ]
    assert all("withdrawn" in row["all_clear"] for row in read_alert_rows(workspace) if row["cleared_at"])
