"""A deployment: one instrument at one location for a period of time."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, timezone
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NaiveDatetime, model_validator

from taxastream.core.names import validate_model_name
from taxastream.core.settings import DeploymentName
from taxastream.core.toml_files import StrictModel
from taxastream.domain.records import Latitude, Longitude, PositiveNumber

TimeSpan = tuple[datetime, datetime]
"""A start and an exclusive end."""

_SECONDS_PER_DAY = 86_400
# Local time is UTC from Iceland to England.
_UTC_ZONE_WEST_LONGITUDE = -25.0
_UTC_ZONE_EAST_LONGITUDE = 2.0


class Outage(StrictModel):
    start: NaiveDatetime
    end: NaiveDatetime


class ClockCorrection(StrictModel):
    """Adds `shift_s` to the clock readings from `start` until `end`. None means unbounded."""

    shift_s: float
    start: NaiveDatetime | None = None
    end: NaiveDatetime | None = None


class Deployment(StrictModel):
    """All times are local, at `utc_offset`. docs/deployments.md describes each field."""

    name: DeploymentName
    kind: Literal["camera", "plankton"] | None = None
    model: Annotated[str, AfterValidator(validate_model_name)] | None = None
    location: str | None = None
    latitude: Latitude | None = None
    longitude: Longitude | None = None
    depth_m: float | None = None
    utc_offset: str = Field("+00:00", pattern=r"^[+-](0\d|1[0-4]):[0-5]\d$")
    start: NaiveDatetime | None = None
    end: NaiveDatetime | None = None
    dates_have_zone: bool = False
    live: bool = False
    outages: tuple[Outage, ...] = ()
    active_hours: str | None = Field(None, pattern=r"^([01]\d|2[0-3]):[0-5]\d-([01]\d|2[0-3]):[0-5]\d$")
    duty_cycle: float = Field(1.0, gt=0, le=1)
    ml_per_frame: PositiveNumber | None = None
    frames_per_s: PositiveNumber | None = None
    pixel_um: PositiveNumber | None = None
    excluded: bool = False
    clock_fixes: tuple[ClockCorrection, ...] = ()
    """If two corrections cover a reading, the later one applies."""
    former_names: tuple[str, ...] = ()
    has_utc_offset: bool | None = False
    """Whether `utc_offset` was declared. None if it came from a time's zone, or is of table format 1."""
    coordinate_uncertainty_m: PositiveNumber | None = None

    @model_validator(mode="after")
    def _validate_dates_and_position(self) -> Self:
        if self.start and self.end and self.end <= self.start:
            raise ValueError("it ends before it starts")
        if any(outage.end <= outage.start for outage in self.outages):
            raise ValueError("an outage ends before it starts")
        if (self.latitude is None) != (self.longitude is None):
            raise ValueError("latitude and longitude go together")
        return self

    @property
    def offset(self) -> timedelta:
        """`utc_offset` as a duration."""
        return parse_utc_offset(self.utc_offset)

    @property
    def is_utc_offset_known(self) -> bool:
        """Whether local times can be converted to UTC and back.

        An offset of +00:00 that may be only the default is trusted where UTC is the local time.
        """
        if self.has_utc_offset or self.offset:
            return True
        if self.has_utc_offset is False or self.longitude is None:
            return False
        return _UTC_ZONE_WEST_LONGITUDE <= self.longitude <= _UTC_ZONE_EAST_LONGITUDE

    @property
    def active_window_s(self) -> tuple[int, int]:
        """The start of `active_hours` in seconds after midnight, and its duration in seconds."""
        if not self.active_hours:
            return 0, _SECONDS_PER_DAY
        clock_times = re.findall(r"(\d+):(\d+)", self.active_hours)
        start_s, end_s = (3600 * int(hours) + 60 * int(minutes) for hours, minutes in clock_times)
        duration_s = (end_s - start_s) % _SECONDS_PER_DAY
        return start_s, duration_s or _SECONDS_PER_DAY

    def convert_to_local(self, time: datetime) -> datetime:
        return convert_to_naive_time(time, self.offset)

    def convert_to_utc(self, local_time: datetime) -> datetime:
        return (local_time - self.offset).replace(tzinfo=UTC)

    def list_outage_spans(self) -> list[TimeSpan]:
        return merge_spans((outage.start, outage.end) for outage in self.outages)

    def list_operating_spans(self, now: datetime) -> list[TimeSpan]:
        """Return the declared period up to `now`, less its outages. It needs an `end`, or to be `live`."""
        if not (self.start and (self.end or self.live)):
            return []
        period_end = min(self.end or datetime.max, self.convert_to_local(now))
        span_start = self.start
        spans = []
        for outage_start, outage_end in [*self.list_outage_spans(), (period_end, period_end)]:
            span_end = min(outage_start, period_end)
            if span_start < span_end:
                spans.append((span_start, span_end))
            span_start = max(span_start, outage_end)
        return spans

    def list_active_spans(self, now: datetime) -> list[TimeSpan]:
        """Return the parts of the operating spans that fall within `active_hours`."""
        operating_spans = self.list_operating_spans(now)
        if not self.active_hours:
            return operating_spans
        window_start_s, window_duration_s = self.active_window_s
        spans = []
        for start, end in operating_spans:
            midnight = datetime.combine(start.date(), datetime.min.time())
            # The previous day's window may extend past midnight.
            window_start = midnight + timedelta(days=-1, seconds=window_start_s)
            while window_start < end:
                window_end = window_start + timedelta(seconds=window_duration_s)
                spans.append((max(window_start, start), min(window_end, end)))
                window_start += timedelta(days=1)
        return [(start, end) for start, end in spans if start < end]


class Deployments(dict[str, Deployment]):
    """The declared deployments by name. An undeclared name gives a deployment with the defaults."""

    def __missing__(self, name: str) -> Deployment:
        return Deployment.model_construct(name=name)


def parse_utc_offset(utc_offset: str) -> timedelta:
    """Parse an offset of the form +01:00."""
    return datetime.strptime(utc_offset, "%z").utcoffset() or timedelta()


def convert_to_naive_time(time: datetime, utc_offset: timedelta) -> datetime:
    """Return the wall-clock time at `utc_offset`. A `time` without a zone is returned unchanged."""
    if not time.tzinfo:
        return time
    return time.astimezone(timezone(utc_offset)).replace(tzinfo=None)


def merge_spans(spans: Iterable[TimeSpan]) -> list[TimeSpan]:
    """Sort `spans`, and join those that overlap or touch."""
    merged_spans: list[TimeSpan] = []
    for start, end in sorted(spans):
        if merged_spans and start <= merged_spans[-1][1]:
            previous_start, previous_end = merged_spans.pop()
            merged_spans.append((previous_start, max(previous_end, end)))
        else:
            merged_spans.append((start, end))
    return merged_spans
