"""The spans of time from which effort is computed."""

from datetime import datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from taxastream.analytics.effort_rules import EffortSpan, merge_effort_spans
from taxastream.domain.deployment import Deployment, Outage


def convert_hour_to_time(hour):
    return datetime(2024, 5, 1) + timedelta(hours=hour)


@given(
    outage_spans_h=st.lists(st.tuples(st.integers(-30, 130), st.integers(1, 40)), max_size=4),
    wake_hour=st.integers(0, 23),
    sleep_hour=st.integers(0, 23),
)
def test_active_spans_are_the_hours_that_nothing_excludes(outage_spans_h, wake_hour, sleep_hour):
    outages = [
        Outage(start=convert_hour_to_time(start_h), end=convert_hour_to_time(start_h + duration_h))
        for start_h, duration_h in outage_spans_h
    ]
    deployment = Deployment(
        name="a",
        start=convert_hour_to_time(3),
        end=convert_hour_to_time(100),
        outages=outages,
        active_hours=f"{wake_hour:02}:00-{sleep_hour:02}:00",
    )
    active_duration_h = (sleep_hour - wake_hour) % 24 or 24
    expected_hours = [
        hour
        for hour in range(3, 100)
        if (hour - wake_hour) % 24 < active_duration_h
        and not any(outage.start <= convert_hour_to_time(hour) < outage.end for outage in outages)
    ]

    spans = deployment.list_active_spans(datetime(2030, 1, 1))

    active_hours = [
        hour for hour in range(-50, 200) for start, end in spans if start <= convert_hour_to_time(hour) < end
    ]
    assert active_hours == expected_hours


def test_overlapping_cameras_with_different_duty_cycles_add_no_effort_twice():
    days = [datetime(2024, 5, day) for day in range(1, 5)]

    spans = merge_effort_spans([EffortSpan(days[0], days[2], 0.5), EffortSpan(days[1], days[3], 1.0)])

    assert sum((span.end - span.start).days * span.daily_effort for span in spans) == 2.5
