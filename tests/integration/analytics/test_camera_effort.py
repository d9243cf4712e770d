"""A camera's effort is what was declared, and incomplete data give no rate and no zero."""

import shutil

import pytest

from taxastream.domain.records import UNREAD_VIDEO_REASON
from taxastream.errors import UserError
from taxastream.survey import Selection, Survey
from tests.support.analytics import DEER, FOX, TEN_DAYS_IN_MAY, CachedCounts, Scenario

# Tests that share one of these selections share one analysis.
BY_DAY = {"until": "2024-05-20"}
IN_TOTAL = {"by": "all", "until": "2024-05-20"}
FROM_MAY_4 = {"by": "all", "since": "2024-05-04"}


def add_declared_cameras(scenario):
    fields = {"start": "2024-05-01 12:00", "end": "2024-05-05", "outages": "2024-05-03", "utc_offset": "-7"}
    frames = [(time, DEER) for time in ("2024-04-30T10:00", "2024-05-02T23:50", "2024-05-03T10:00")]
    scenario.add_deployment("declared", frames, **fields)
    scenario.add_deployment("nocturnal", frames, active_hours="18-6", duty_cycle="50%", **fields)
    for name, dates in (("undated", {}), ("unfinished", {"start": "2024-05-01"})):
        scenario.add_deployment(name, **dates)
        scenario.add_images(
            name, [("2024-05-02T10:00", DEER), ("2024-05-09T10:00", DEER)], instrument="camera"
        )
    scenario.add_deployment("untimed", [(None, DEER)], **TEN_DAYS_IN_MAY)
    scenario.add_deployment("reset clock", [("2000-01-01T00:10", DEER)], **TEN_DAYS_IN_MAY)
    scenario.add_deployment("live", [("2024-05-02T10:00", FOX)], start="2024-05-01", live="true")


def add_incomplete_cameras(scenario):
    scenario.add_deployment("clip", [("2024-05-02T10:00", FOX)], **TEN_DAYS_IN_MAY)
    scenario.add_rejects("clip", ["IMG_0002.MP4"], UNREAD_VIDEO_REASON)
    for name, reject_count in (("one reject", 1), ("three rejects", 3), ("repaired", 3)):
        scenario.add_deployment(name, [("2024-05-02T10:00", FOX)] * 20, **TEN_DAYS_IN_MAY)
        scenario.add_rejects(name, [f"{index}.JPG" for index in range(reject_count)])
    scenario.add_images("repaired", [("2024-05-09T10:00", FOX)], source="1.JPG")

    scenario.add_deployment("marsh 1", location="marsh", start="2024-05-01", end="2024-05-05")
    scenario.add_deployment("marsh 2", location="marsh", start="2024-05-06", end="2024-05-20")
    scenario.add_images("marsh 2", [("2024-05-07T10:00", FOX), ("2024-05-17T10:00", FOX)])
    scenario.add_rejects("marsh 2", ["IMG_0002.MP4"], UNREAD_VIDEO_REASON)

    scenario.add_deployment("creek 1", location="creek", start="2024-05-01", end="2024-05-02")
    scenario.add_deployment("creek 2", location="creek", start="2024-05-03", end="2024-05-30")
    scenario.add_images("creek 1", [("2024-05-01T10:00", "asterionella")])
    scenario.add_images("creek 2", [("2024-05-07T10:00", FOX)])
    scenario.add_rejects("creek 2", ["IMG_0002.MP4"], UNREAD_VIDEO_REASON)


def add_shared_locations(scenario):
    for name, times in (
        ("ridge-A", ["2024-05-02T10:00:00", "2024-05-03T10:00:00"]),
        ("ridge-B", ["2024-05-02T10:00:02", "2024-05-04T10:00:00"]),
    ):
        scenario.add_deployment(name, [(time, FOX) for time in times], location="ridge", **TEN_DAYS_IN_MAY)
    scenario.add_deployment("ridge-later", location="ridge", start="2024-05-10", end="2024-05-19")

    scenario.add_deployment("original", location="pass", outages="2024-05-03/2024-05-06", **TEN_DAYS_IN_MAY)
    scenario.add_deployment("replacement", location="pass", start="2024-05-03", end="2024-05-06")
    scenario.add_deployment("one day", location="pass", start="2024-05-10", end="2024-05-10")
    scenario.add_images("original", [("2024-05-02T10:00", FOX)])


@pytest.fixture(scope="module")
def counts(synthetic_template, tmp_path_factory):
    workspace = shutil.copytree(synthetic_template, tmp_path_factory.mktemp("cameras") / "workspace")
    scenario = Scenario()
    add_declared_cameras(scenario)
    add_incomplete_cameras(scenario)
    add_shared_locations(scenario)
    scenario.store_tables(workspace)
    return CachedCounts(workspace)


def test_effort_follows_the_declared_dates_and_outages(counts):
    assert counts.select_values("declared", DEER, "period effort count abundance", **BY_DAY) == [
        ("2024-05-01", 0.5, 0, 0),
        ("2024-05-02", 1, 1, 100),
        ("2024-05-03", None, None, None),
        ("2024-05-04", 1, 0, 0),
        ("2024-05-05", 1, 0, 0),
    ]


def test_effort_follows_the_active_hours_and_duty_cycle(counts):
    monthly_values = counts.select_values("nocturnal", DEER, "effort unit", by="month", per="location")

    assert monthly_values == [((6 + 12 + 12 + 12) / 24 / 2, "events per 100 trap-days")]
    assert counts.select_values("nocturnal", DEER, "effort count", **FROM_MAY_4) == [(0.5, 0)]


@pytest.mark.parametrize("name", ["undated", "unfinished"])
def test_effort_never_comes_from_the_capture_times(counts, name):
    assert counts.select_values(name, DEER, "events effort abundance unit", **IN_TOTAL) == [
        (2, None, None, None)
    ]


@pytest.mark.parametrize("name", ["untimed", "reset clock"])
def test_camera_whose_frames_all_have_a_wrong_time_gets_no_rate(counts, name):
    assert counts.select_values(name, DEER, "abundance", **FROM_MAY_4) == []
    assert name in counts.find_caveat("no image has a time near their dates", **FROM_MAY_4)


def test_silent_live_camera_trap_keeps_its_effort_and_is_reported(counts):
    assert counts.select_values("live", FOX, "effort abundance", **IN_TOTAL) == [(20, 5)]
    assert counts.find_caveat("set its end if it has failed", **IN_TOTAL).endswith(": live (18).")


def test_camera_with_an_unread_clip_has_events_but_no_rate_or_zero(counts):
    column_names = "count events effort abundance"

    assert counts.select_values("clip", FOX, column_names, **IN_TOTAL) == [(1, 1, None, None)]
    assert counts.select_values("clip", DEER, column_names, **IN_TOTAL) == [(None, None, None, None)]
    assert counts.find_caveat("Video clips", **IN_TOTAL).startswith(
        "Video clips that are not read, so there are no rates and no zeros: clip (1)"
    )
    with pytest.raises(UserError, match="unread files"):
        Survey(counts.workspace).detection_history(DEER, Selection(deployments="clip"))


@pytest.mark.parametrize(
    ("name", "expected_rate"), [("one reject", 10), ("three rejects", None), ("repaired", 20)]
)
def test_many_unread_frames_remove_the_rate_until_they_are_repaired(counts, name, expected_rate):
    assert counts.select_values(name, FOX, "abundance", **IN_TOTAL) == [(expected_rate,)]


def test_detection_by_a_camera_without_effort_is_no_zero_at_its_location(counts):
    selection = Selection(deployments=["marsh 1", "marsh 2"])

    history = Survey(counts.workspace).detection_history(FOX, selection, occasion_days=10)

    assert history.to_pylist() == [{"site": "marsh", "y.1": 1, "effort.1": 5}]


def test_location_with_an_incomplete_deployment_has_no_rate_or_zero(counts):
    assert counts.select_values("creek", FOX, "events abundance", by="month", per="location") == [(1, None)]
    assert counts.select_values("creek", DEER, "events abundance", by="month", per="location") == [
        (None, None)
    ]


def test_paired_cameras_give_the_rate_of_their_station(counts):
    column_names = "events effort abundance"

    assert counts.select_values("ridge", FOX, column_names, **IN_TOTAL) == [(3, 10, 30)]
    assert counts.select_values("ridge-later", FOX, column_names, **IN_TOTAL) == [(0, 10, 0)]
    for name in ("ridge-A", "ridge-B"):
        assert counts.select_values(name, FOX, column_names, **IN_TOTAL) == []


def test_rate_of_one_paired_camera_includes_the_events_that_its_neighbour_started(counts):
    values = counts.select_values("ridge-B", FOX, "events effort abundance", by="all", deployments="ridge-B")

    assert values == [(1, 10, 20)]


@pytest.mark.parametrize(("name", "expected_effort"), [("original", 6), ("replacement", 4), ("one day", 1)])
def test_replacement_camera_and_one_day_deployment_form_no_station(counts, name, expected_effort):
    assert counts.select_values(name, FOX, "effort", **IN_TOTAL) == [(expected_effort,)]
