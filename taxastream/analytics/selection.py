"""The filters and grouping of an analysis. The command line imports this module at start-up."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from taxastream.errors import UserError
from taxastream_taxonomy.lineages import RANKS

Period = Literal["hour", "day", "week", "month", "year", "all", "sample", "hour-of-day"]
SiteGrouping = Literal["deployment", "location"]
Measure = Literal["images", "cells", "biovolume"]

_MAX_EVENT_GAP_MIN = 1e7


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which images an analysis covers, and how it groups them.

    Each field also accepts the text of its command-line option, and each time also accepts a `date`.
    """

    by: Period = "day"
    """The period, in each deployment's local time. A week is named by its Monday."""
    rank: str | None = None
    """The rank to which labels are rolled up."""
    deployments: Sequence[str] = ()
    """Empty selects all deployments."""
    per: SiteGrouping = "deployment"
    since: datetime | None = None
    """Inclusive, in local time without a zone."""
    until: datetime | None = None
    """Exclusive, in local time without a zone. A date without a time includes that whole day."""
    as_of: datetime | None = None
    """Read the tables as they were at this time. A time without a zone is in UTC."""
    taxonomy: Path | None = None
    """A taxonomy file that replaces the stored lineages."""
    measure: Measure = "images"
    event_gap_min: float = 30
    """The minimum gap between two independent events, in minutes."""
    backfill: str | None = None
    """A model version whose backfilled predictions count as if they had been adopted."""

    def __post_init__(self) -> None:
        for field_name, value in self._parse_fields().items():
            object.__setattr__(self, field_name, value)
        self._validate_fields()

    def _parse_fields(self) -> dict[str, object]:
        as_of = _parse_time("as_of", self.as_of, is_end=True)
        if as_of and not as_of.tzinfo:
            as_of = as_of.replace(tzinfo=UTC)
        values: dict[str, object] = {
            "since": _parse_time("since", self.since, is_end=False),
            "until": _parse_time("until", self.until, is_end=True),
            "as_of": as_of,
            "deployments": _parse_deployment_names(self.deployments),
        }
        for field_name in ("by", "rank", "per", "measure"):
            text = getattr(self, field_name)
            if isinstance(text, str):
                values[field_name] = text.lower()
        if self.taxonomy is not None:
            if not isinstance(self.taxonomy, str | os.PathLike):
                raise UserError(f"taxonomy must be the path of a file, not {self.taxonomy!r}.")
            values["taxonomy"] = Path(self.taxonomy)
        try:
            values["event_gap_min"] = float(self.event_gap_min)
        except (TypeError, ValueError) as error:
            raise UserError(f"event_gap_min must be a number, not {self.event_gap_min!r}.") from error
        return values

    def _validate_fields(self) -> None:
        for field_name, literal_type in (("by", Period), ("per", SiteGrouping), ("measure", Measure)):
            value = getattr(self, field_name)
            choices = get_args(literal_type)
            if value not in choices:
                raise UserError(f"{field_name} cannot be {value!r}. Use one of: {', '.join(choices)}.")
        if self.rank not in (None, *RANKS):
            raise UserError(f"{self.rank!r} is not a rank. Use one of: {', '.join(RANKS)}.")
        if any(time and time.tzinfo for time in (self.since, self.until)):
            raise UserError("since and until are in each deployment's local time. Remove the time zone.")
        if not 0 < self.event_gap_min < _MAX_EVENT_GAP_MIN:
            raise UserError(
                f"event_gap_min must be above 0 and below {_MAX_EVENT_GAP_MIN:,.0f} minutes, "
                f"not {self.event_gap_min:g}."
            )


def _parse_time(field_name: str, value: object, *, is_end: bool) -> datetime | None:
    """Convert `value` to a datetime. A date means the start of that day, or its end if `is_end`."""
    if value is None or isinstance(value, datetime):
        return value
    # Imported here so that the command line starts without dateutil and pydantic.
    from taxastream.parsing.dates import parse_datetime

    try:
        return parse_datetime(str(value), is_end=is_end)
    except ValueError as error:
        raise UserError(f"{field_name}: {error}.") from error


def _parse_deployment_names(value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"deployments must be a name or a list of names, not {value!r}.")
    return tuple(unicodedata.normalize("NFC", str(name)).strip() for name in names)
