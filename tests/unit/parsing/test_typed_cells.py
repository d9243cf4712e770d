"""Numbers, positions, times and file types, as users type and save them."""

import pytest

from taxastream.errors import UserError
from taxastream.parsing.cells import parse_degrees, parse_number
from taxastream.parsing.dates import parse_datetime
from taxastream.parsing.sheets import read_sheet


@pytest.mark.parametrize("text", ["1.234,5", "1,234.5", "1 234,5", "1'234.5", "'1234.5"])
def test_a_number_may_have_any_common_separators(text):
    assert parse_number(text) == 1234.5


def test_an_ambiguous_separator_is_refused():
    with pytest.raises(ValueError, match="thousands or decimals"):
        parse_number("1,234", ",")


@pytest.mark.parametrize("text", ["43°30 0", "43.5E", "N 43 30", "4.35e1"])
def test_degrees_may_be_decimal_or_sexagesimal(text):
    assert parse_degrees(text) == 43.5


@pytest.mark.parametrize("text", ["(8.5)", "8.5-"])
def test_an_accounting_style_negative_is_not_taken_for_degrees(text):
    with pytest.raises(ValueError, match="not in degrees"):
        parse_degrees(text)


def test_utc_plus_two_is_east_of_greenwich():
    assert parse_datetime("2024-05-01 10:00 UTC+2").isoformat() == "2024-05-01T10:00:00+02:00"


def test_a_workbook_is_named_as_one(tmp_path):
    with pytest.raises(UserError, match=r"sheet\.xlsx is a spreadsheet workbook"):
        read_sheet(tmp_path / "sheet.xlsx", bool, "")
