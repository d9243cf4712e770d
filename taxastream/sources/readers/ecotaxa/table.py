"""The rows of an EcoTaxa table, with the many formats of its numbers, volumes and times."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from pathlib import Path

from taxastream.domain.plausibility import is_sentinel
from taxastream.domain.records import PersonLabel, assume_utc
from taxastream.errors import UserError
from taxastream.parsing.cells import parse_number
from taxastream.parsing.dates import infer_day_first, parse_datetime
from taxastream.parsing.sheets import read_sheet
from taxastream.sources.files import find_file_within, read_file_head

MILLILITRES_PER_UNIT = {"ul": 1e-3, "ml": 1.0, "l": 1e3, "m3": 1e6}
_UNIT_SUFFIX = re.compile(r"([uµm]?l|m[3³])$", re.IGNORECASE | re.ASCII)
# A table has hundreds of measurement columns, which would fill the memory.
_NEEDED_COLUMN = re.compile(
    r"img (file name|rank)|object (id|taxastream id|date|time|(lat|lon)( end)?|depth m..|area|annotation .*)"
    r"|(sample|acq) (id|instrument|sub part|m.. esd|raw image total|is subset|aa)|process nb images"
    r"|.*(vol|pixel|dilution).*"
)
# These reveal a row's decimal separator.
_DECIMAL_COLUMNS = (
    "object lat",
    "object lon",
    "object area",
    "process particle pixel size mm",
    "process pixel",
)
_DATE_OR_TIME_SENTINEL = re.compile(r"-?9{4,}([.,]0*)?")
# An area of 9,999 pixels is an ordinary measurement.
_AREA_SENTINELS = (99_999, 999_999)
# The optional second line of a table gives each column's type.
_TYPE_MARKERS = ("[t]", "[f]")


@dataclass(frozen=True, slots=True)
class EcoTaxaRow:
    """Its column names are in lower case, with spaces for underscores. A blank cell reads as ""."""

    table_path: Path
    line_number: int
    cells: dict[str, str]
    is_day_first: bool | None

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def parse_first_number(self, *columns: str, default_unit: str | None = None) -> float | None:
        """Return the first value in `columns` that is a valid number and no sentinel.

        Args:
            default_unit: For a volume, its unit unless the cell has a unit suffix. The result is then in ml.
        """
        for column in columns:
            text = self[column]
            if not text:
                continue
            number_text, cell_unit = _split_unit_suffix(text)
            # In a row with decimal points, the comma of 1,250 may group thousands.
            is_comma_ambiguous = "," in number_text and any("." in self[name] for name in _DECIMAL_COLUMNS)
            with suppress(ValueError):
                number = parse_number(number_text, "," if is_comma_ambiguous else "")
                is_unknown = number in _AREA_SENTINELS if column == "object area" else is_sentinel(number)
                if not is_unknown:
                    return (
                        number * MILLILITRES_PER_UNIT[cell_unit or default_unit] if default_unit else number
                    )
        return None

    def parse_positive_number(self, *columns: str, default_unit: str | None = None) -> float | None:
        """Like `parse_first_number`, but return None for zero or a negative number."""
        number = self.parse_first_number(*columns, default_unit=default_unit)
        return number if number and number > 0 else None

    def parse_depth_range_m(self) -> tuple[float | None, float | None]:
        """Return (minimum, maximum). An invalid depth raises UserError, as ignoring it would pool layers."""
        return self._parse_depth_m("object depth min"), self._parse_depth_m("object depth max")

    def parse_timestamp(self, column_prefix: str = "object") -> datetime | None:
        """Combine the columns `<column_prefix>_date` and `<column_prefix>_time`."""
        date_text = self[f"{column_prefix} date"]
        if not date_text or _DATE_OR_TIME_SENTINEL.fullmatch(date_text):
            return None
        time_text = self[f"{column_prefix} time"]
        if _DATE_OR_TIME_SENTINEL.fullmatch(time_text):
            time_text = ""
        try:
            return _parse_date_and_time(date_text, time_text, is_day_first=self.is_day_first)
        except ValueError as error:
            raise UserError(
                f"{self.table_path}, line {self.line_number}, {column_prefix}_date and _time: {error}."
            ) from error

    def parse_validated_label(self) -> PersonLabel | None:
        """Return the object's category if a person has validated it."""
        if self["object annotation status"].lower() not in ("validated", "v"):
            return None
        category_id = self["object annotation category id"]
        label = self["object annotation category"] or (category_id and f"ecotaxa:{category_id}")
        if not label:
            return None
        return PersonLabel(
            label,
            author=self["object annotation person name"] or None,
            labelled_at=self.parse_timestamp("object annotation"),
            hierarchy=self["object annotation hierarchy"] or None,
        )

    def find_image(self) -> Path | None:
        return find_file_within(self.table_path.parent, self["img file name"])

    def _parse_depth_m(self, column: str) -> float | None:
        if not self[column]:
            return None
        try:
            depth_m = parse_number(self[column].removesuffix("m"))
        except ValueError as error:
            raise UserError(
                f"{self.table_path}, line {self.line_number}: the depth {error}, in metres."
            ) from error
        return None if is_sentinel(depth_m) else depth_m


def is_ecotaxa_table(file: Path) -> bool:
    name = file.name.lower()
    has_table_name = name.endswith((".tsv", ".tsv.gz")) or (
        name.startswith("ecotaxa") and name.endswith((".txt", ".csv"))
    )
    return has_table_name and "object_id" in read_file_head(file).lower()


def read_objects(table_path: Path) -> list[list[EcoTaxaRow]]:
    """Return each object's rows, of which it has one per image, with that of its main image first."""
    sheet = read_sheet(
        table_path, lambda header: "object id" in header, "the column object_id", _NEEDED_COLUMN.fullmatch
    )
    date_indexes = [index for index, column in enumerate(sheet.header) if column.endswith(" date")]
    is_day_first = infer_day_first({cells[index] for _, cells in sheet.rows for index in date_indexes})
    rows_by_object = defaultdict(list)
    for line_number, cells in sheet.rows:
        row = EcoTaxaRow(table_path, line_number, sheet.get_filled_cells(cells), is_day_first)
        if not row["object id"]:
            raise UserError(f"{table_path}, line {line_number} has no object_id. Add one or remove the row.")
        if row["object id"].lower() not in _TYPE_MARKERS:
            rows_by_object[row["sample id"], row["acq id"], row["object id"]].append(row)
    return [
        sorted(rows, key=lambda row: row.parse_first_number("img rank") or 0)
        for rows in rows_by_object.values()
    ]


def _split_unit_suffix(text: str) -> tuple[str, str | None]:
    """Split a cell such as `7.5_ml` into its number and a key of `MILLILITRES_PER_UNIT`, if it has one."""
    unit_match = _UNIT_SUFFIX.search(text)
    if not unit_match:
        return text, None
    unit = unit_match[0].lower().replace("³", "3").replace("µ", "u")
    return text[: unit_match.start()].rstrip("_ "), unit


@lru_cache(4096)
def _parse_date_and_time(date_text: str, time_text: str, *, is_day_first: bool | None) -> datetime:
    """Tables record no time zone, and the convention is UTC. A date alone stays naive, as a local day."""
    date = parse_datetime(re.sub(r"^(\d{8})[.,]0*$", r"\1", date_text), is_day_first=is_day_first)
    if not time_text:
        return date
    if ":" in time_text:
        return assume_utc(parse_datetime(f"{date.date()} {time_text}"))
    return assume_utc(datetime.combine(date, _parse_compact_time(time_text)))


def _parse_compact_time(text: str) -> time:
    """Parse HHMM or HHMMSS, with an optional fraction, from which a spreadsheet may have dropped zeros."""
    digits, _, fraction = text.replace(",", ".").partition(".")
    hhmm = digits.zfill(4)
    is_hhmm = len(digits) <= 4 and hhmm[:2] <= "23" and hhmm[2:] <= "59"
    hhmmss = f"{hhmm}00" if is_hhmm else digits.zfill(6)
    return time.fromisoformat(f"{hhmmss}.{fraction or 0}")
