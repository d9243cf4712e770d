"""Reads a spreadsheet of deployments, under the column names that common tools and users give it."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from taxastream.catalog.deployment_fields import EDITABLE_DEPLOYMENT_FIELDS, update_deployment_from_text
from taxastream.core.logging import logger, warn_with_examples
from taxastream.core.names import validate_deployment_name
from taxastream.domain.deployment import Deployment, Deployments
from taxastream.errors import UserError
from taxastream.parsing.dates import infer_day_first
from taxastream.parsing.sheets import (
    NumberedRow,
    Sheet,
    check_column_spelling,
    check_column_unit,
    find_columns,
    is_blank,
    normalize_column_name,
    read_sheet,
)
from taxastream_taxonomy.lineages import normalize_name

_COLUMN_ALIASES = {name: name.replace("_", "") for name in EDITABLE_DEPLOYMENT_FIELDS} | {
    "name": "deployment deploymentid deploymentname name station camera cameraid site",
    "camera": "camera cameraid",
    "location": "location locationid locationname placename station site",
    "model": "modelline line model",
    "folder": "folder path card directory",
    "latitude": "latitude lat decimallatitude",
    "longitude": "longitude lon long lng decimallongitude",
    "utc_offset": "utcoffset timezone clockoffset offset tz",
    "start": "start deploymentstart startdate startdatetime setupdate setup dateset datedeployed deployed",
    "start_time": "starttime setuptime timeset",
    "end": "end deploymentend enddate enddatetime retrievaldate retrieval dateretrieved retrieved",
    "end_time": "endtime retrievaltime timeretrieved",
    "outages": "outages outage downtime",
    "depth_m": "depthm depth",
    "coordinate_uncertainty_m": "coordinateuncertaintym coordinateuncertainty coordinateuncertaintyinmeters",
}
_OUTAGE_START_COLUMN = re.compile(r"(outage|problem)\d*(start|from)\d*")
_OUTAGE_END_COLUMN = re.compile(r"(outage|problem)\d*(end|to)\d*")
_MAX_LOCATION_SPREAD_M = 500
_METRES_PER_DEGREE = 111_000


@dataclass(frozen=True)
class DeploymentSheetRow:
    deployment: Deployment
    card_directory: str | None
    """The directory with the deployment's files, if the sheet gives or implies one."""


@dataclass(frozen=True)
class _ColumnLayout:
    column_names: list[str]
    """After `normalize_column_name`."""
    field_indices: dict[str, int]
    outage_start_indices: list[int]
    outage_end_indices: list[int]

    @property
    def outage_indices(self) -> list[int]:
        return sorted(self.outage_start_indices + self.outage_end_indices)

    @property
    def date_indices(self) -> list[int]:
        prefixes = ("start", "end", "outage")
        indices = [index for field, index in self.field_indices.items() if field.startswith(prefixes)]
        return self.outage_indices + indices

    def get_column_name(self, field: str) -> str | None:
        return self.column_names[self.field_indices[field]] if field in self.field_indices else None


class _StationPeriod(NamedTuple):
    start: datetime
    end: datetime
    line_number: int


def read_deployment_sheet(
    path: Path,
    declared_deployments: Deployments,
    model_names: Collection[str] = (),
    *,
    is_day_first: bool | None = None,
    should_clear_blanks: bool = True,
) -> list[DeploymentSheetRow]:
    """Apply each row to its declared deployment. A field without a column keeps its value.

    Args:
        model_names: The models that exist. A column `model` that names none of them is the camera's model.
        is_day_first: How to read 03/04/2024. None infers it from the sheet's other dates.
        should_clear_blanks: Whether an empty cell clears its field, and the sheet's outages replace the
            declared ones.
    """
    sheet = read_sheet(path, _is_header_row, "a column named deployment")
    sheet = replace(sheet, rows=_drop_duplicate_rows(sheet.rows))
    layout = _find_column_layout(sheet, model_names)
    _validate_header(path, sheet.header, layout)
    if is_day_first is None:
        is_day_first = infer_day_first(
            cells[index] for _, cells in sheet.rows for index in layout.date_indices
        )
    names_by_line = _name_consecutive_deployments(sheet, layout, declared_deployments, is_day_first)
    # "Ridge" and "ridge" are one location, or an animal that both its cameras saw would count twice.
    location_spellings = {
        normalize_name(deployment.location): deployment.location
        for deployment in declared_deployments.values()
        if deployment.location
    }

    rows_by_name: dict[str, DeploymentSheetRow] = {}
    for line_number, cells in sheet.rows:
        try:
            field_texts = _extract_field_texts(cells, layout)
            name = validate_deployment_name(field_texts.pop("name"))
            card_directory = field_texts.pop("folder", None)
            if line_number in names_by_line:
                field_texts["location"] = field_texts.get("location") or name
                card_directory = card_directory or name
                name = names_by_line[line_number]
            declared_deployment = declared_deployments[name]
            location = field_texts.get("location")
            if location and location != declared_deployment.location:
                field_texts["location"] = location_spellings.setdefault(normalize_name(location), location)
            if name in rows_by_name:
                raise ValueError(f"{name!r} has a row above too; give each deployment its own name")
            if not should_clear_blanks:
                field_texts = {field: text for field, text in field_texts.items() if text}
            deployment = update_deployment_from_text(declared_deployment, field_texts, is_day_first)
        except ValueError as error:
            hint = ", or give --day-first or --month-first" if "day/month" in str(error) else ""
            raise UserError(f"{path}, line {line_number}: {error}{hint}.") from error
        retained_outages = () if should_clear_blanks else declared_deployment.outages
        unique_outages = tuple(dict.fromkeys(retained_outages + deployment.outages))
        deployment = deployment.model_copy(update={"outages": unique_outages})
        rows_by_name[name] = DeploymentSheetRow(deployment, card_directory or None)
    if not rows_by_name:
        raise UserError(f"{path} has no rows below its header. Add one for each deployment.")

    rows = list(rows_by_name.values())
    if layout.get_column_name("location") == "site":
        rows = _clear_widespread_sites(rows)
    else:
        _validate_location_spread(path, rows)
    _warn_about_changed_fields(rows, declared_deployments)
    return rows


def _is_header_row(cells: list[str]) -> bool:
    field_indices = find_columns(cells, _COLUMN_ALIASES)
    if "name" not in field_indices:
        return False
    if len(set(field_indices.values())) > 1:
        return True
    # A title row may also be the single word "Deployment", followed by empty cells.
    is_title = len(cells) > 1 and sum(map(bool, cells)) == 1
    return "deployment" in cells and not is_title


def _drop_duplicate_rows(rows: list[NumberedRow]) -> list[NumberedRow]:
    first_line_numbers = {tuple(cells): line_number for line_number, cells in reversed(rows)}
    return [
        (line_number, cells) for line_number, cells in rows if first_line_numbers[tuple(cells)] == line_number
    ]


def _find_column_layout(sheet: Sheet, model_names: Collection[str]) -> _ColumnLayout:
    """Map fields to columns, and ignore the columns that only share their name with a field."""
    column_names = [normalize_column_name(name) for name in sheet.header]
    field_indices = find_columns(column_names, _COLUMN_ALIASES)
    name_index = field_indices["name"]

    def collect_distinct_values(field: str) -> set[str]:
        return {cells[field_indices[field]].lower() for _, cells in sheet.rows}

    ignored_fields = {field for field in ("location", "camera") if field_indices.get(field) == name_index}
    # `camera` is part of the name only where a station has several rows.
    if column_names[name_index] != "station" or len(collect_distinct_values("name")) == len(sheet.rows):
        ignored_fields.add("camera")
    has_ambiguous_model_column = "model" in field_indices and column_names[field_indices["model"]] == "model"
    if has_ambiguous_model_column and collect_distinct_values("model").isdisjoint(model_names):
        ignored_fields.add("model")
    return _ColumnLayout(
        column_names,
        {field: index for field, index in field_indices.items() if field not in ignored_fields},
        [index for index, name in enumerate(column_names) if _OUTAGE_START_COLUMN.fullmatch(name)],
        [index for index, name in enumerate(column_names) if _OUTAGE_END_COLUMN.fullmatch(name)],
    )


def _validate_header(path: Path, header: list[str], layout: _ColumnLayout) -> None:
    used_indices = {*layout.field_indices.values(), *layout.outage_indices}
    unused_names = [name for index, name in enumerate(header) if name and index not in used_indices]
    unambiguous_fields = _COLUMN_ALIASES.keys() - {"name", "location", "camera", "model"}
    check_column_spelling(path, unused_names, _COLUMN_ALIASES, unambiguous_fields)
    if "depth_m" in layout.field_indices:
        check_column_unit(path, header[layout.field_indices["depth_m"]], "metres", r"\b(m|met(re|er)s?)\b")
    if unused_names:
        logger.info(f"These columns of {path.name} are not used: {', '.join(unused_names)}.")


def _extract_field_texts(cells: list[str], layout: _ColumnLayout) -> dict[str, str]:
    """Return one text per field, joining the fields that span several columns."""
    field_texts = {
        field: "" if is_blank(cells[index]) and field != "name" else cells[index]
        for field, index in layout.field_indices.items()
    }
    for date_field in ("start", "end"):
        time_text = field_texts.pop(f"{date_field}_time", None)
        if time_text is not None:
            field_texts[date_field] = f"{field_texts.get(date_field, '')} {time_text}".strip()
    if layout.outage_indices:
        outage_texts = [field_texts.get("outages"), *_pair_outage_cells(cells, layout)]
        field_texts["outages"] = ";".join(filter(None, outage_texts))
    camera = field_texts.pop("camera", None)
    if camera is not None:
        station = field_texts["name"]
        field_texts["name"] = f"{station}-{camera}"
        field_texts["location"] = station
        field_texts["folder"] = field_texts.get("folder") or f"{station}/{camera}"
    return field_texts


def _pair_outage_cells(cells: list[str], layout: _ColumnLayout) -> list[str]:
    """Return "START to END" for the first start and end columns, the second ones, and so on."""
    starts = [cells[index] for index in layout.outage_start_indices]
    ends = [cells[index] for index in layout.outage_end_indices]
    if list(map(is_blank, starts)) != list(map(is_blank, ends)):
        raise ValueError("an outage needs both its start and its end")
    return [f"{start} to {end}" for start, end in zip(starts, ends, strict=True) if not is_blank(start)]


def _name_consecutive_deployments(
    sheet: Sheet, layout: _ColumnLayout, declared_deployments: Deployments, is_day_first: bool | None
) -> dict[int, str]:
    """Return a deployment name by line number, for each station that has several rows, one after another.

    The period that is already declared under the station's name, or else the first, keeps that name. The
    others get their start date appended, so no name depends on the order of the rows.
    """
    if layout.get_column_name("name") not in ("station", "site"):
        return {}
    periods_by_station: dict[str, list[_StationPeriod]] = defaultdict(list)
    for line_number, cells in sheet.rows:
        with suppress(ValueError):  # `read_deployment_sheet` reports it, with its line number.
            field_texts = _extract_field_texts(cells, layout)
            blank_deployment = Deployment(name=field_texts.pop("name"))
            deployment = update_deployment_from_text(blank_deployment, field_texts, is_day_first)
            if deployment.start:
                period = _StationPeriod(deployment.start, deployment.end or datetime.max, line_number)
                periods_by_station[deployment.name].append(period)

    names_by_line = {}
    for station, periods in periods_by_station.items():
        periods.sort()
        # A date without a time covers its whole day, so periods overlap on the day a camera was serviced.
        has_overlap = any(first.end - timedelta(days=1) > second.start for first, second in pairwise(periods))
        if len(periods) == 1 or has_overlap:
            continue
        starts = [period.start for period in periods]
        declared_start = declared_deployments[station].start
        unsuffixed_start = declared_start if declared_start in starts else starts[0]
        for period in periods:
            suffix = "" if period.start == unsuffixed_start else f"-{period.start:%Y-%m-%d}"
            names_by_line[period.line_number] = station + suffix
    return names_by_line


def _clear_widespread_sites(rows: list[DeploymentSheetRow]) -> list[DeploymentSheetRow]:
    """A site is often a whole reserve, so it is kept as the location only if the positions are close."""
    widespread_sites = {
        site
        for site, distances_m in _measure_distances_by_location(rows).items()
        if not all(distance_m <= _MAX_LOCATION_SPREAD_M for distance_m in distances_m)
    }
    return [
        replace(row, deployment=row.deployment.model_copy(update={"location": None}))
        if row.deployment.location in widespread_sites
        else row
        for row in rows
    ]


def _validate_location_spread(path: Path, rows: list[DeploymentSheetRow]) -> None:
    for location, distances_m in _measure_distances_by_location(rows).items():
        if any(distance_m > _MAX_LOCATION_SPREAD_M for distance_m in distances_m):
            raise UserError(
                f"{path}: the deployments at {location!r} lie over {_MAX_LOCATION_SPREAD_M} m apart, and "
                "would share their events. Give each position its own location, or rename that column."
            )


def _measure_distances_by_location(rows: list[DeploymentSheetRow]) -> dict[str, list[float]]:
    """Return the distances in metres from each location's first deployment to its other deployments."""
    deployments_by_location = defaultdict(list)
    for row in rows:
        if row.deployment.location:
            deployments_by_location[row.deployment.location].append(row.deployment)
    return {
        location: [_compute_distance_m(first, other) for other in others]
        for location, (first, *others) in deployments_by_location.items()
    }


def _compute_distance_m(first: Deployment, second: Deployment) -> float:
    """Return the equirectangular distance, or NaN if a position is unknown."""
    if first.latitude is None or first.longitude is None:
        return math.nan
    if second.latitude is None or second.longitude is None:
        return math.nan
    east_degrees = (first.longitude - second.longitude) * math.cos(math.radians(first.latitude))
    return _METRES_PER_DEGREE * math.hypot(first.latitude - second.latitude, east_degrees)


def _warn_about_changed_fields(rows: list[DeploymentSheetRow], declared_deployments: Deployments) -> None:
    changes = []
    for row in rows:
        declared_deployment = declared_deployments.get(row.deployment.name)
        if declared_deployment is None:
            continue
        changed_fields = [
            field
            for field in EDITABLE_DEPLOYMENT_FIELDS
            if getattr(row.deployment, field) != getattr(declared_deployment, field)
        ]
        if changed_fields:
            changes.append(f"{row.deployment.name}: {', '.join(changed_fields)}")
    warn_with_examples(changes, "deployments were declared with other values before")
