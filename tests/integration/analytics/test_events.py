"""Independent events, and the activity patterns and detection histories that are built from them."""

import random
import shutil
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from taxastream.errors import UserError
from taxastream.survey import Selection, Survey
from tests.support.analytics import DEER, FOX, TEN_DAYS_IN_MAY, CachedCounts, Scenario

RANDOM_LOCATIONS = [f"location {index}" for index in range(12)]
UNCERTAIN_COLUMNS = {"confidence": 0.55, "top_labels": [FOX, DEER]}
# The third frame of a burst of deer, and the number of fox events that it makes.
THIRD_FRAMES = {
    "blurred": (("2024-05-02T10:00:02", FOX, UNCERTAIN_COLUMNS | {"top_probabilities": [0.55, 0.4]}), 0),
    "clear": (("2024-05-02T10:00:02", FOX), 1),
    "unlike the deer": (
        ("2024-05-02T10:00:02", FOX, UNCERTAIN_COLUMNS | {"top_probabilities": [0.55, 0.01]}),
        1,
    ),
    "another burst": (
        ("2024-05-02T10:05:00", FOX, UNCERTAIN_COLUMNS | {"top_probabilities": [0.55, 0.4]}),
        1,
    ),
}


def generate_frames_by_camera(location):
    """Return reproducible random frames, at multiples of 10 minutes, for the two cameras of `location`."""
    rng = random.Random(location)
    return {
        f"{location} {side}": [
            (datetime(2024, 5, 2) + timedelta(minutes=10 * rng.randint(0, 40)), rng.choice([DEER, FOX]))
            for _ in range(rng.randint(2, 15))
        ]
        for side in ("left", "right")
    }


def list_deer_gaps(location):
    """Return the time before each deer frame at `location` since the previous one, in capture order."""
    frames_by_camera = generate_frames_by_camera(location)
    times = sorted(time for frames in frames_by_camera.values() for time, label in frames if label == DEER)
    return [later - earlier for earlier, later in pairwise([datetime.min, *times])]


@pytest.fixture(scope="module")
def counts(synthetic_template, tmp_path_factory):
    workspace = shutil.copytree(synthetic_template, tmp_path_factory.mktemp("events") / "workspace")
    scenario = Scenario()
    for location in RANDOM_LOCATIONS:
        for name, frames in generate_frames_by_camera(location).items():
            scenario.add_deployment(name, frames, location=location, **TEN_DAYS_IN_MAY)
    for name, (third_frame, _) in THIRD_FRAMES.items():
        deer_frames = [("2024-05-02T10:00:00", DEER), ("2024-05-02T10:00:01", DEER)]
        scenario.add_deployment(
            name, [*deer_frames, third_frame, ("2024-05-02T10:00:03", "dirt")], **TEN_DAYS_IN_MAY
        )

    scenario.add_deployment("east", start="2024-05-01 12:00", end="2024-05-02", utc_offset="+10")
    for time in ("2024-05-01T20:10", "2024-05-01T20:11", "2024-05-01T19:00+00:00"):
        scenario.add_images("east", [(time, DEER)])
    scenario.add_deployment("zoned", [("2024-05-03T06:10+00:00", FOX)], latitude="34.5", longitude="-111")
    scenario.add_deployment("local", [("2024-05-02T23:10", FOX)], latitude="34.5", longitude="-111")
    scenario.add_images("unlocated", [("2024-05-03T06:10+00:00", FOX)])

    scenario.add_deployment("early", **TEN_DAYS_IN_MAY)
    scenario.add_images(
        "early", [("2024-05-04T23:59", DEER), ("2024-05-05T00:05", DEER), ("2024-05-09", FOX)]
    )
    scenario.add_deployment("late", start="2024-05-06", end="2024-05-10")
    scenario.store_tables(workspace)
    return CachedCounts(workspace)


def test_random_locations_include_simultaneous_frames_and_gaps_around_the_threshold():
    gaps = {gap for location in RANDOM_LOCATIONS for gap in list_deer_gaps(location)}

    assert gaps >= {timedelta(minutes=gap_min) for gap_min in (0, 20, 30, 40)}


@pytest.mark.parametrize("location", RANDOM_LOCATIONS)
def test_events_are_a_species_frames_at_one_location_30_minutes_apart(counts, location):
    expected_count = sum(gap >= timedelta(minutes=30) for gap in list_deer_gaps(location))

    separate_count = 0
    for side in ("left", "right"):
        cameras = [f"{other_location} {side}" for other_location in RANDOM_LOCATIONS]
        [(event_count,)] = counts.select_values(
            f"{location} {side}", DEER, "events", by="all", deployments=cameras
        )
        separate_count += event_count

    assert separate_count == expected_count
    assert counts.select_values(location, DEER, "events effort", by="all", per="location") == [
        (expected_count, 10)
    ]


@pytest.mark.parametrize("name", THIRD_FRAMES)
def test_burst_corrects_an_uncertain_frame_without_erasing_a_second_species(counts, name):
    _, expected_fox_count = THIRD_FRAMES[name]

    assert counts.select_values(name, DEER, "events", by="all", per="location") == [(1,)]
    assert counts.select_values(name, FOX, "events", by="all", per="location") == [(expected_fox_count,)]


def test_activity_is_by_the_local_hour_and_allows_for_effort(counts):
    rows = Survey(counts.workspace).activity(Selection(deployments="east")).to_pylist()

    assert len(rows) == 24
    assert {row["hour"]: row["share"] for row in rows if row["events"]} == pytest.approx(
        {5: 2 / 3, 20: 1 / 3}
    )


def test_hours_of_zoned_times_without_an_offset_are_never_silently_utc(counts, caplog):
    rows = (
        Survey(counts.workspace).activity(Selection(deployments=["zoned", "local", "unlocated"])).to_pylist()
    )

    assert {row["deployment"]: row["hour"] for row in rows} == {"zoned": 23, "local": 23, "unlocated": 6}
    assert "utc_offset=...`: zoned at -07:00." in caplog.text
    assert "are in UTC" in caplog.text
    assert "utc_offset=...`: unlocated." in caplog.text


@pytest.mark.parametrize("taxon", [DEER, "Anomopoda"])
def test_detection_history_distinguishes_absent_from_not_sampled(counts, taxon):
    selection = Selection(deployments=["early", "late"])

    history = Survey(counts.workspace).detection_history(taxon, selection, occasion_days=4)

    assert [list(row.values()) for row in history.to_pylist()] == [
        ["early", 1, 1, 0, 4, 4, 2],
        ["late", None, 0, 0, None, 3, 2],
    ]


def test_detection_history_suggests_a_similar_taxon(counts):
    with pytest.raises(UserError, match="Did you mean"):
        Survey(counts.workspace).detection_history("dafnia")
