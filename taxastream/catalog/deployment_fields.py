"""Parses a deployment's fields as users type them, in a spreadsheet or on the command line."""

import re
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from taxastream.domain.deployment import Deployment, convert_to_naive_time, parse_utc_offset
from taxastream.domain.plausibility import find_position_problem, find_time_problem, is_sentinel
from taxastream.errors import format_validation_error
from taxastream.parsing.cells import clean_cell, clean_name, parse_degrees, parse_number
from taxastream.parsing.dates import parse_datetime
from taxastream.parsing.sheets import parse_boolean

_MAX_UTC_OFFSET_H = 14
_NUMERIC_FIELDS = (
    "depth_m",
    "duty_cycle",
    "ml_per_frame",
    "frames_per_s",
    "pixel_um",
    "coordinate_uncertainty_m",
)
_DERIVED_FIELDS = ("name", "dates_have_zone", "has_utc_offset", "clock_fixes", "former_names")
EDITABLE_DEPLOYMENT_FIELDS = [name for name in Deployment.model_fields if name not in _DERIVED_FIELDS]


def update_deployment_from_text(
    deployment: Deployment, field_texts: Mapping[str, str], is_day_first: bool | None = None
) -> Deployment:
    """Return a copy with `field_texts` applied, or raise ValueError. An empty text restores the default."""
    parser = _DeploymentFieldParser(deployment, field_texts, is_day_first)
    try:
        updated_deployment = Deployment.model_validate(parser.parse_fields())
    except ValidationError as error:
        raise ValueError(format_validation_error(error)) from error
    _validate_plausibility(updated_deployment, field_texts.keys())
    return updated_deployment


class _DeploymentFieldParser:
    """Holds the fields parsed so far, because dates depend on `utc_offset` and can also determine it."""

    def __init__(
        self, deployment: Deployment, field_texts: Mapping[str, str], is_day_first: bool | None
    ) -> None:
        self._deployment = deployment
        self._field_texts = field_texts
        self._is_day_first = is_day_first
        self._fields = deployment.model_dump()

    def parse_fields(self) -> dict[str, Any]:
        """Return all of the deployment's fields, not yet validated."""
        # `utc_offset` comes before the dates, and `start` before the other dates.
        parsers: dict[str, Callable[[str], Any]] = {
            "utc_offset": _normalize_utc_offset,
            "start": lambda text: self._parse_local_time(text, is_end=False),
            "end": lambda text: self._parse_local_time(text, is_end=True),
            "outages": self._parse_outages,
            "active_hours": _normalize_active_hours,
            "location": clean_name,
            **dict.fromkeys(("kind", "model"), str.lower),
            **dict.fromkeys(("latitude", "longitude"), parse_degrees),
            **dict.fromkeys(("live", "excluded"), parse_boolean),
            **dict.fromkeys(_NUMERIC_FIELDS, parse_number),
        }
        for name, parse in parsers.items():
            if name in self._field_texts:
                text = self._field_texts[name]
                with _prefix_error_with_field(name):
                    self._fields[name] = parse(text) if text else Deployment.model_fields[name].default
        if "utc_offset" in self._field_texts:
            self._fields["has_utc_offset"] = bool(self._field_texts["utc_offset"])
        if self._deployment.dates_have_zone:
            self._shift_unchanged_dates_to_new_offset()
        return self._fields

    def _parse_local_time(self, text: str, *, is_end: bool) -> datetime:
        time = parse_datetime(text, is_day_first=self._is_day_first, is_end=is_end)
        is_offset_declared = (
            self._field_texts.get("utc_offset") or self._deployment.has_utc_offset or self._deployment.offset
        )
        # Without a declared offset, the zone of the first start says what the clock was set to.
        if time.tzinfo and not (is_offset_declared or self._fields["start"] or is_end):
            self._fields["utc_offset"] = _normalize_utc_offset(f"{time:%z}")
            self._fields["has_utc_offset"] = None
        if text in (self._field_texts.get("start"), self._field_texts.get("end")):
            self._fields["dates_have_zone"] = bool(time.tzinfo)
        return convert_to_naive_time(time, parse_utc_offset(self._fields["utc_offset"]))

    def _parse_outages(self, text: str) -> list[dict[str, datetime]]:
        return [
            {
                "start": self._parse_local_time(start_text, is_end=False),
                "end": self._parse_local_time(end_text, is_end=True),
            }
            for start_text, end_text in _split_date_ranges(text)
        ]

    def _shift_unchanged_dates_to_new_offset(self) -> None:
        """Dates that were typed with a zone are instants, which a new `utc_offset` must not move."""
        shift = parse_utc_offset(self._fields["utc_offset"]) - self._deployment.offset
        for name in ("start", "end"):
            if name not in self._field_texts and self._fields[name]:
                self._fields[name] += shift


@contextmanager
def _prefix_error_with_field(field_name: str) -> Generator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{field_name}: {error}") from error


def _validate_plausibility(deployment: Deployment, field_names: Collection[str]) -> None:
    """Check only `field_names`, so that a stored placeholder does not block a change to another field."""
    problems = {}
    for name in _NUMERIC_FIELDS:
        value = getattr(deployment, name)
        if value is not None and is_sentinel(value):
            problems[name] = f"{value:g} is a placeholder for an unknown value"
    if position_problem := find_position_problem(deployment.latitude, deployment.longitude):
        problems["latitude"] = position_problem
        problems["longitude"] = position_problem
    # A deployment may be declared before it starts, so a start in the future is valid.
    utc_start = deployment.convert_to_utc(deployment.start) if deployment.start else None
    if time_problem := find_time_problem(deployment.start, now=utc_start):
        problems["start"] = time_problem
    for name in field_names:
        if name in problems:
            raise ValueError(f"{name}: {problems[name]}; correct it, or leave it empty")


def _split_date_ranges(text: str) -> list[tuple[str, str]]:
    """Return the start and end text of each range in a list. A single date is both."""
    date_ranges = []
    for part in re.split(r"[;|\n]|,\s*(?=\d{1,4}[./-])", clean_cell(text)):
        range_text = part.strip()
        if not range_text:
            continue
        bounds = re.split(r"(?i)\s+(?:to|until|-)\s+|\s*\.\.\s*|(?<=\d)/(?=\d{4}-)", range_text)
        if len(bounds) > 2:
            raise ValueError(f"write {range_text!r} like 2024-05-03 to 2024-05-09, with ; between outages")
        date_ranges.append((bounds[0], bounds[-1]))
    return date_ranges


def _normalize_utc_offset(text: str) -> str:
    """Turn a spelling such as `UTC+5:30`, `0530` or `5,5` into `+05:30`."""
    number_text = re.sub(r"^(UTC|GMT|Z)|\s|H$", "", clean_cell(text).upper()) or "0"
    offset_h = None
    if match := re.fullmatch(r"([+-]?)(\d\d?):?([0-5]\d)(?::00)?", number_text):
        sign, hours, minutes = match.groups()
        offset_h = (int(hours) + int(minutes) / 60) * (-1 if sign == "-" else 1)
    elif re.fullmatch(r"[+-]?\d\d?([.,]\d+)?", number_text):
        offset_h = parse_number(number_text)
    if offset_h is None or abs(offset_h) > _MAX_UTC_OFFSET_H or not (offset_h * 4).is_integer():
        raise ValueError(
            f"write {text!r} as the fixed offset that the clock was set to, like +01:00 or -03:30"
        )
    whole_hours, whole_minutes = divmod(round(abs(offset_h) * 60), 60)
    return f"{'-' if offset_h < 0 else '+'}{whole_hours:02}:{whole_minutes:02}"


def _normalize_active_hours(text: str) -> str:
    """Turn a spelling such as `18 to 6` into `18:00-06:00`."""
    match = re.fullmatch(r"(\d\d?)(?:[:.](\d\d))? ?(?:-|to) ?(\d\d?)(?:[:.](\d\d))?", clean_cell(text))
    if not match or max(int(match[1]), int(match[3])) > 24:
        raise ValueError(f"write {text!r} like 18:00-06:00")
    start_hour, start_minute, end_hour, end_minute = match.groups("00")
    return f"{int(start_hour) % 24:02}:{start_minute}-{int(end_hour) % 24:02}:{end_minute}"
