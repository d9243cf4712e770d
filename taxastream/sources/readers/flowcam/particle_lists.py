"""The three formats of a FlowCam particle list: a `.lst` with or without field names, and a CSV export."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from taxastream.core.text_files import read_text
from taxastream.domain.records import VALID_YEARS
from taxastream.errors import UserError
from taxastream.parsing.cells import parse_number
from taxastream.parsing.dates import infer_day_first, parse_datetime
from taxastream.parsing.sheets import read_sheet
from taxastream.sources.files import read_file_head

_BOUNDS_FIELDS = ("image_x", "image_y", "image_w", "image_h")
_REQUIRED_FIELDS = {"id", "collage_file", *_BOUNDS_FIELDS}
_USED_FIELDS = {*_REQUIRED_FIELDS, "timestamp", "cal_const", "abd_diameter"}
_FIELDS_BY_CSV_COLUMN = {
    "particle id": "id",
    "capture id": "id",
    "id": "id",
    "image file": "collage_file",
    "filename": "collage_file",
    "image x": "image_x",
    "savex": "image_x",
    "image y": "image_y",
    "savey": "image_y",
    "image width": "image_w",
    "pixelw": "image_w",
    "image height": "image_h",
    "pixelh": "image_h",
    "calibration factor": "cal_const",
    "diameter (abd)": "abd_diameter",
    "timestamp": "timestamp",
    "date": "date",
    "time": "time",
}
# The name of the column with a particle's position in its collage, followed by the name of a collage.
_CSV_COLLAGE_MARKER = re.compile(r"\b(image[ _]x|savex)\b.*\.tiff?\b", re.IGNORECASE | re.DOTALL)
_CSV_ID_MARKER = re.compile(r"\b((particle|capture)[ _]id|abd)\b", re.IGNORECASE)
# A FlowCam II writes 44 fields and a FlowCam III 47. In both, the bounds follow the collage's name.
_POSITIONAL_LINE = re.compile(
    r"\s*(?P<id>\d+):(?P<cal_const>[^:]*):(?:[^:]*:){7}(?P<abd_diameter>[^:]*):(?:[^:]*:){20,}?"
    r"(?P<collage_file>[^:]+\.tiff?):(?P<image_x>\d+):(?P<image_y>\d+):(?P<image_w>\d+):(?P<image_h>\d+):",
    re.IGNORECASE,
)
_LST_PREAMBLE_LINE_COUNT = 2

type _ParticleFields = dict[str, str]
"""One particle's cells, by their field names in a `.lst`."""


@dataclass(frozen=True, slots=True)
class Particle:
    number: str
    collage_name: str
    bounds_px: tuple[int, ...]
    """x, y, width and height in the collage."""
    time: datetime | None
    pixel_um: float | None
    diameter_um: float | None


def is_particle_list(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix == ".csv":
        head = read_file_head(file)
        return bool(_CSV_ID_MARKER.search(head) and _CSV_COLLAGE_MARKER.search(head))
    if suffix == ".lst":
        head = read_file_head(file)
        return "num-fields" in head or any(map(_POSITIONAL_LINE.match, head.splitlines()[:10]))
    return False


def read_particles(list_path: Path) -> list[Particle]:
    try:
        rows = _read_csv_rows(list_path) if list_path.suffix.lower() == ".csv" else _read_lst_rows(list_path)
        return [_build_particle(row) for row in rows]
    except (ValueError, IndexError) as error:
        raise UserError(
            f"{list_path} is truncated, or is not a FlowCam particle list: {error}. Copy it again."
        ) from error


def _read_lst_rows(list_path: Path) -> list[_ParticleFields]:
    lines = [line for line in read_text(list_path).splitlines() if line.strip()]
    body_lines = lines[_LST_PREAMBLE_LINE_COUNT:]
    if "num-fields" in lines[1]:
        return _parse_named_field_lines(body_lines, field_count=int(lines[1].split("|")[1]))
    return _parse_positional_lines(body_lines)


def _parse_named_field_lines(lines: list[str], field_count: int) -> list[_ParticleFields]:
    """The first `field_count` lines each declare a field, and the remaining ones each hold a particle."""
    field_names = [line.split("|")[0] for line in lines[:field_count]]
    if len(field_names) < field_count or not set(field_names) >= _REQUIRED_FIELDS:
        raise ValueError("it lacks a required field")
    rows = []
    for line in lines[field_count:]:
        cells = line.split("|")
        if len(cells) != field_count:
            raise ValueError(f"a line has {len(cells)} of {field_count} fields")
        rows.append(
            {name: cell for name, cell in zip(field_names, cells, strict=True) if name in _USED_FIELDS}
        )
    return rows


def _parse_positional_lines(lines: list[str]) -> list[_ParticleFields]:
    rows = []
    for line in lines:
        match = _POSITIONAL_LINE.match(line)
        if not match:
            raise ValueError("a line has no collage name and box")
        rows.append(match.groupdict())
    return rows


def _read_csv_rows(list_path: Path) -> list[_ParticleFields]:
    """Return the rows under their `.lst` field names, with timestamps in ISO format or empty."""
    sheet = read_sheet(
        list_path,
        lambda header: set(map(_FIELDS_BY_CSV_COLUMN.get, header)) >= _REQUIRED_FIELDS,
        "Particle ID, Image File, Image X, Image Y, Image Width and Image Height",
        _FIELDS_BY_CSV_COLUMN.get,
    )
    rows = []
    for line_number, cells in sheet.rows:
        row = {_FIELDS_BY_CSV_COLUMN[column]: cell for column, cell in sheet.get_filled_cells(cells).items()}
        if missing_fields := _REQUIRED_FIELDS - row.keys():
            raise ValueError(f"line {line_number} has no {min(missing_fields)}")
        # A spreadsheet may have saved the number with a decimal point.
        row["id"] = row["id"].removesuffix(".0")
        row.setdefault("timestamp", f"{row.get('date', '')} {row.get('time', '')}".strip())
        rows.append(row)
    timestamps = {row["timestamp"] for row in rows}
    is_day_first = infer_day_first(timestamps)
    iso_timestamps = {}
    for timestamp in timestamps:
        with suppress(ValueError):
            iso_timestamps[timestamp] = parse_datetime(timestamp, is_day_first=is_day_first).isoformat()
    return [row | {"timestamp": iso_timestamps.get(row["timestamp"], "")} for row in rows]


def _build_particle(row: _ParticleFields) -> Particle:
    bounds = [int(row[name]) if row[name].isdecimal() else parse_number(row[name]) for name in _BOUNDS_FIELDS]
    if not all(value >= 0 and value.is_integer() for value in bounds):
        raise ValueError(f"the box of particle {row['id']} is not in pixels")
    return Particle(
        number=row["id"],
        collage_name=row["collage_file"],
        bounds_px=tuple(map(int, bounds)),
        time=_parse_iso_time_or_none(row.get("timestamp", "")),
        pixel_um=_parse_positive_number_or_none(row.get("cal_const", "")),
        diameter_um=_parse_positive_number_or_none(row.get("abd_diameter", "")),
    )


def _parse_iso_time_or_none(text: str) -> datetime | None:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return time if time.year in VALID_YEARS else None


def _parse_positive_number_or_none(text: str) -> float | None:
    try:
        number = parse_number(text)
    except ValueError:
        return None
    return number if number > 0 else None
