"""Validates and stores a user's corrections to samples."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import ValidationError

from taxastream.domain.plausibility import (
    LIMITS,
    MAX_CLOCK_LEAD,
    POSITION,
    find_number_problem,
    find_position_problem,
    format_warning,
)
from taxastream.domain.records import assume_utc, build_clock_columns, validate_sample
from taxastream.errors import UserError, format_validation_error
from taxastream.parsing.cells import parse_degrees, parse_number
from taxastream.parsing.dates import parse_datetime
from taxastream.parsing.sheets import parse_boolean
from taxastream.storage.repository_set import RepositorySet

_FIELD_PARSERS: dict[str, Callable[[str], Any]] = {
    "volume_ml": partial(parse_number, ambiguous_separators=","),
    "expected_images": partial(parse_number, ambiguous_separators=","),
    "imaged_share": parse_number,
    "depth_min_m": parse_number,
    "depth_max_m": parse_number,
    "pixel_um": parse_number,
    "latitude": parse_degrees,
    "longitude": parse_degrees,
    "started_at": parse_datetime,
    "flag": str,
    "is_subset": parse_boolean,
}
EDITABLE_SAMPLE_FIELDS = list(_FIELD_PARSERS)


def parse_sample_fields(field_texts: Mapping[str, str]) -> dict[str, Any]:
    """Return the columns of `samples` that `field_texts` set or imply. An empty text clears its field."""
    try:
        values = {name: _FIELD_PARSERS[name](text) if text else None for name, text in field_texts.items()}
        if "is_subset" in values:
            values["is_subset"] = bool(values["is_subset"])
        sample = validate_sample({"deployment": "any", "sample_id": "any", **values})
    except ValidationError as error:
        raise UserError(f"{format_validation_error(error)}.") from error
    except ValueError as error:
        raise UserError(f"{error}.") from error

    fields = {name: getattr(sample, name) for name in field_texts}
    _validate_plausibility(fields)
    if "volume_ml" in fields:
        fields["volume_method"] = "given"
    if "latitude" in fields and "longitude" in fields:
        fields["coordinate_uncertainty_m"] = None
    if "started_at" in fields:
        fields |= build_clock_columns(sample.started_at)
        fields["is_analysis_time"] = False
    return fields


def edit_samples(
    repositories: RepositorySet, names: Sequence[str], deployment_name: str | None, fields: dict[str, Any]
) -> int:
    """Set `fields`, and return the number of samples changed. The edit survives a re-import of the files.

    Args:
        names: Ids of samples or of whole hauls.
        deployment_name: Needed only where several deployments have one of `names`.
    """
    rows = repositories.samples.read_by_name(names, deployment_name)
    for name in names:
        deployment_names = sorted(
            {row["deployment"] for row in rows if name in (row["sample_id"], row["haul"])}
        )
        if not deployment_names:
            raise UserError(f"There is no sample {name!r}. `taxastream samples list` shows them.")
        if len(deployment_names) > 1:
            raise UserError(
                f"{' and '.join(deployment_names)} each have a sample {name!r}. Pass --deployment."
            )
    return repositories.edit_samples(names, deployment_name, fields)


def _validate_plausibility(fields: Mapping[str, Any]) -> None:
    """Accept a date that is also a clock's factory default, since typing it is how a user confirms it."""
    problems = {name: find_number_problem(name, value) for name, value in fields.items() if name in LIMITS}
    if "latitude" in fields and "longitude" in fields:
        problems[POSITION] = find_position_problem(fields["latitude"], fields["longitude"])
    started_at = fields.get("started_at")
    if started_at and assume_utc(started_at) > datetime.now(UTC) + MAX_CLOCK_LEAD:
        problems["started_at"] = f"{started_at:%Y-%m-%d %H:%M} is in the future"
    for subject, problem in problems.items():
        if problem:
            raise UserError(
                f"{format_warning(subject, problem)}. Correct it, or clear the field with FIELD=."
            )
