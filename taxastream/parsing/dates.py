"""Parses dates and times from table cells, without guessing the order of day and month."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta

from dateutil import parser

from taxastream.domain.records import VALID_YEARS
from taxastream.parsing.cells import clean_cell

_YEAR_LAST_DATE = re.compile(
    r"(?<![\d./-])(?P<first>\d\d?)(?P<separator>[./-]) ?(?P<second>\d\d?)(?P=separator) ?\d{2,4}(?!\d)"
)
_ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.+Z-]*")
_EXIF_DATE = re.compile(r"^(\d{4}):(\d\d):(\d\d) ")
_ZONE_NAME_BEFORE_OFFSET = re.compile(r"(UTC|GMT)(?=[+-])", re.IGNORECASE)
_SPREADSHEET_SERIAL = re.compile(r"\d{5}([.,]\d+)?")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
# These differ in year, month, day and hour, so parsing with both reveals the fields that a text omits.
_PARSER_DEFAULTS = (datetime(2000, 1, 1), datetime(2004, 3, 2, 1))


def infer_day_first(texts: Iterable[str]) -> bool | None:
    """Return whether dates such as 25/04/2024 in `texts` put the day first, or None if that is undecided."""
    evidence = set()
    for text in texts:
        for match in _YEAR_LAST_DATE.finditer(text):
            first_number = int(match["first"])
            if max(first_number, int(match["second"])) > 12:
                evidence.add(first_number > 12)
    return evidence.pop() if len(evidence) == 1 else None


def parse_datetime(text: str, *, is_day_first: bool | None = None, is_end: bool = False) -> datetime:
    """Parse a date with an optional time and UTC offset. Raise ValueError if it is invalid or ambiguous.

    Args:
        is_day_first: The order in a date such as 04/05/2024. If None, `text` itself must determine it.
        is_end: Whether a date without a time means the end of that day instead of its start.
    """
    # dateutil takes a hundred times as long for this, the most common format.
    if _ISO_DATETIME.fullmatch(text):
        with suppress(ValueError):
            time = datetime.fromisoformat(text)
            if time.year in VALID_YEARS:
                return time

    date_text = _EXIF_DATE.sub(r"\1-\2-\3 ", clean_cell(text))
    # dateutil would read UTC+2 as POSIX does, with the sign reversed.
    date_text = _ZONE_NAME_BEFORE_OFFSET.sub("", date_text)
    if _SPREADSHEET_SERIAL.fullmatch(date_text):
        serial_days = float(date_text.replace(",", "."))
        time = _SPREADSHEET_EPOCH + timedelta(seconds=round(serial_days * 86_400))
        has_time_of_day = not serial_days.is_integer()
    else:
        time, has_time_of_day = _parse_free_form_datetime(date_text, text, is_day_first=is_day_first)
    return time + timedelta(days=1) if is_end and not has_time_of_day else time


def _parse_free_form_datetime(
    date_text: str, original_text: str, *, is_day_first: bool | None
) -> tuple[datetime, bool]:
    """Return the time, and whether `date_text` has a time of day. Errors quote `original_text`."""
    numeric_date = _YEAR_LAST_DATE.match(date_text)
    if not numeric_date:
        is_day_first = False
    elif is_day_first is None:
        is_day_first = True if numeric_date["separator"] == "." else infer_day_first([date_text])
        if is_day_first is None and int(numeric_date["first"]) != int(numeric_date["second"]):
            raise ValueError(
                f"{original_text!r} could be day/month or month/day; write dates like 2024-05-31"
            )
    with suppress(ValueError, OverflowError):
        time, control_time = (
            parser.parse(
                date_text, dayfirst=bool(is_day_first), default=default, tzinfos=_require_numeric_offset
            )
            for default in _PARSER_DEFAULTS
        )
        if time.date() == control_time.date() and time.year in VALID_YEARS:
            return time, time == control_time
    raise ValueError(f"{original_text!r} is not a date; write it like 2024-05-31 or 2024-05-31 14:30")


def _require_numeric_offset(zone_name: str | None, offset_s: int | None) -> int | None:
    if zone_name and offset_s is None:
        raise ValueError(f"the time zone abbreviation {zone_name} is ambiguous")
    return offset_s
