"""A selection accepts its values as people write them."""

from datetime import UTC, date, datetime
from pathlib import Path

import numpy as np
import pytest

from taxastream.analytics.selection import Selection
from taxastream.errors import UserError


@pytest.mark.parametrize("convert_date", [str, date.fromisoformat, np.datetime64])
def test_bare_dates_are_whole_days(convert_date):
    selection = Selection(
        since=convert_date("2019-01-01"), until=convert_date("2019-01-31"), as_of=convert_date("2020-02-02")
    )

    assert (selection.since, selection.until) == (datetime(2019, 1, 1), datetime(2019, 2, 1))
    assert selection.as_of == datetime(2020, 2, 3, tzinfo=UTC)


def test_each_field_accepts_the_text_of_its_option():
    selection = Selection(
        by="Month", rank="Order", until="2019-01-31 14:30", taxonomy="t.csv", event_gap_min="5"
    )

    assert selection == Selection(
        by="month", rank="order", until=datetime(2019, 1, 31, 14, 30), taxonomy=Path("t.csv"), event_gap_min=5
    )


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("since", "soon"),
        ("until", 2019),
        ("as_of", "3/4/2019"),
        ("event_gap_min", "long"),
        ("event_gap_min", 0),
        ("deployments", [7]),
        ("measure", "mass"),
    ],
)
def test_error_names_the_invalid_field(field_name, value):
    with pytest.raises(UserError, match=field_name):
        Selection(**{field_name: value})
