"""The plausibility rules for volumes, times and positions, whichever route supplies them.

Each `find_*_problem` function returns a phrase that names the value and the rule that it breaks, or None for
a plausible value. Queries apply the same limits to stored rows.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from taxastream.domain.instruments import INSTRUMENT_TRAITS
from taxastream.domain.records import assume_utc

POSITION = "position"
"""The subject of a warning about `latitude` and `longitude`. Any other warning's subject is a field name."""

_NINES = (9_999, 9_999.9, 9_999.99, 99_999, 99_999.9, 99_999.99, 999_999, 9_999_999, 99_999_999)
SENTINELS = (*_NINES, *(-value for value in _NINES), -999, -999.9, -999.99)
"""What instruments and spreadsheets write for an unknown number. A positive 999 can be a measurement."""
SENTINEL_TOLERANCE = 1e-12

MAX_REJECTED_SHARE = 0.05
"""A sample or a camera with more of its images rejected is incomplete."""

INDIRECT_VOLUME_METHODS = ("given", "sample_tot_vol", "collected volume")
"""A volume from one of these methods was not measured by the instrument, and may exceed its capacity."""

CLOCK_EPOCHS = tuple(
    datetime(year, 1, day, tzinfo=UTC)
    for year, day in ((1900, 1), (1904, 1), (1970, 1), (1980, 1), (1980, 6), (2000, 1))
)
"""The defaults of spreadsheets, Unix, FAT, GPS receivers and real-time clocks."""
MAX_UTC_OFFSET = timedelta(hours=14)
EPOCH_WINDOW = timedelta(days=1)
MAX_CLOCK_LEAD = timedelta(days=2)


@dataclass(frozen=True)
class Limits:
    minimum: float
    maximum: float
    sentinels: tuple[float, ...] = SENTINELS


_DEPTH_LIMITS = Limits(-11_000, 11_000)
LIMITS = {
    # A sentinel in litres or cubic metres is still one after its conversion to millilitres.
    "volume_ml": Limits(1e-6, 1e12, tuple(value * unit_ml for value in _NINES for unit_ml in (1, 1e3, 1e6))),
    # Tables give the reciprocal, as a number of parts. The margin above 1 allows for rounding.
    "imaged_share": Limits(1e-9, 1.001, tuple(1 / value for value in _NINES)),
    "depth_min_m": _DEPTH_LIMITS,
    "depth_max_m": _DEPTH_LIMITS,
    "pixel_um": Limits(1e-2, 1e4),
}
# A subject that is not listed clears only the field of that name.
_FIELDS_BY_SUBJECT = {
    "volume_ml": ("volume_ml", "volume_method"),
    POSITION: ("latitude", "longitude", "coordinate_uncertainty_m"),
}


def is_sentinel(value: float) -> bool:
    """Check a number as it was written, before any conversion of units."""
    return value in SENTINELS


def find_number_problem(field_name: str, value: float | None) -> str | None:
    """Check `value` against the limits of `field_name`, which is a key of `LIMITS`."""
    if value is None:
        return None
    limits = LIMITS[field_name]
    if any(math.isclose(value, sentinel, rel_tol=SENTINEL_TOLERANCE) for sentinel in limits.sentinels):
        return f"{value:.12g} is a placeholder for an unknown value"
    if not limits.minimum <= value <= limits.maximum:
        return f"{value:.12g} is outside the range {limits.minimum:g} to {limits.maximum:g}"
    return None


def find_position_problem(latitude: float | None, longitude: float | None) -> str | None:
    if latitude is None and longitude is None:
        return None
    if latitude is None or longitude is None:
        return "only one of latitude and longitude is given"
    if not (abs(latitude) <= 90 and abs(longitude) <= 180):
        return f"{latitude:g}, {longitude:g} is outside the range of latitude and longitude"
    if latitude == 0 and longitude == 0:
        return "0, 0 is a placeholder for an unknown position"
    return None


def find_time_problem(
    start: datetime | None, end: datetime | None = None, now: datetime | None = None
) -> str | None:
    """Check one time, or an interval. A time with no zone is compared as UTC."""
    latest_plausible_time = (now or datetime.now(UTC)) + MAX_CLOCK_LEAD
    times = [assume_utc(time) for time in (start, end) if time]
    for time in times:
        if time > latest_plausible_time:
            return f"{time:%Y-%m-%d %H:%M} is in the future"
        if any(epoch - MAX_UTC_OFFSET <= time < epoch + EPOCH_WINDOW for epoch in CLOCK_EPOCHS):
            return f"{time:%Y-%m-%d %H:%M} is the default date of a clock that was not set"
    if len(times) == 2 and times[1] < times[0]:
        return f"the end {times[1]:%Y-%m-%d %H:%M} is before the start {times[0]:%Y-%m-%d %H:%M}"
    return None


def count_missing_numbers(numbers: Collection[int]) -> int:
    """Count the gaps in distinct object `numbers` that an instrument assigned in sequence from 0 or 1."""
    if not numbers:
        return 0
    first_number = min(1, *numbers)
    return max(numbers) - first_number + 1 - len(numbers)


def format_warning(subject: str, problem: str) -> str:
    return f"{subject}: {problem}"


def get_warning_subject(warning: str) -> str:
    return warning.partition(":")[0]


def clear_implausible_values(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `SampleRecord` with each implausible value set to None and named in `warnings`.

    Times are kept, because a clock correction needs the original reading. Queries check them.
    """
    problems = {field_name: find_number_problem(field_name, sample[field_name]) for field_name in LIMITS}
    problems["volume_ml"] = problems["volume_ml"] or _find_volume_capacity_problem(sample)
    problems[POSITION] = find_position_problem(sample["latitude"], sample["longitude"])

    checked_sample = dict(sample)
    checked_sample["warnings"] = list(sample["warnings"])
    for subject, problem in problems.items():
        if problem:
            checked_sample |= dict.fromkeys(_FIELDS_BY_SUBJECT.get(subject, (subject,)))
            checked_sample["warnings"].append(format_warning(subject, problem))
    return checked_sample


def _find_volume_capacity_problem(sample: Mapping[str, Any]) -> str | None:
    traits = INSTRUMENT_TRAITS.get(sample["instrument"])
    if not (traits and traits.max_volume_ml) or sample["volume_method"] in INDIRECT_VOLUME_METHODS:
        return None
    if (sample["volume_ml"] or 0) > traits.max_volume_ml:
        return (
            f"{sample['volume_ml']:g} is more than the instrument's capacity of {traits.max_volume_ml:g} ml"
        )
    return None
