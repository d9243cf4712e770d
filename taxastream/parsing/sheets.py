"""Reads CSV files as users save them, and finds their columns by name.

A file may have any common separator, encoding or letter case, title rows above the header, and empty rows.
"""

import csv
import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from taxastream.core.text_files import read_text
from taxastream.errors import UserError
from taxastream_taxonomy.lineages import normalize_name

ColumnAliases = Mapping[str, str]
"""For each field, its normalized column names, separated by spaces and in order of preference."""
NumberedRow = tuple[int, list[str]]
"""A row's line number and its cells."""

PATH_ALIASES = "path file filename filepath image imagepath"
# In a file that has a species column, `class` and `category` are coarser ranks.
LABEL_ALIASES = "label truelabel taxon scientificname species category class"

_SEPARATORS = ",;\t|"
_MAX_HEADER_ROW_NUMBER = 30
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_TEXT_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_BRACKETED_TEXT = r"\((.*)\)|\[(.*)\]"
_BLANK_VALUES = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}
_TRUE_VALUES = {"true", "t", "yes", "y", "x", "1", "wahr", "vrai", "verdadero", "ja", "oui", "sí"}
_FALSE_VALUES = {"false", "f", "no", "n", "0", "falsch", "faux", "falso", "nein", "non"}
_SUMMARY_LABEL = re.compile(
    r"total .+|sum total|all taxa"
    r"|((grand |sub ?)?totals?|sum|mean|average|median|summe|gesamt(ergebnis|summe)?"
    r"|mittelwert|somme|moyenne|suma|soma|promedio|totale|totaal|итого|合计)"
    r"( (general|général|geral|taxa|count))?( ?\(.*\))? ?:?"
)


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    """The column names, after `normalize_name`."""
    rows: list[NumberedRow]
    """Each row has one cell per column."""
    separator: str = ","

    def get_filled_cells(self, cells: list[str]) -> dict[str, str]:
        """Return a row's non-blank cells by column name."""
        return {name: cell for name, cell in zip(self.header, cells, strict=True) if not is_blank(cell)}


def read_sheet(
    path: Path,
    is_header: Callable[[list[str]], bool],
    expected_columns: str,
    is_column_needed: Callable[[str], object] = lambda column_name: True,
) -> Sheet:
    """Find the header row, which determines the separator, and read the rows below it.

    Args:
        is_header: Tests a row of normalized cells.
        expected_columns: Describes what `is_header` looks for, for the error message.
        is_column_needed: Selects the columns to keep, by name.
    """
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise UserError(f"{path} is a spreadsheet workbook. Save the sheet as CSV, and pass that file.")
    text = read_text(path)
    for separator in _SEPARATORS:
        numbered_rows = _parse_csv_rows(path, text, separator)
        header = _skip_to_header(numbered_rows, is_header)
        if not header:
            continue
        column_indices = [index for index, name in enumerate(header) if is_column_needed(name)]
        rows = []
        for line_number, cells in numbered_rows:
            if not any(map(_strip_cell, cells)):
                continue
            if any(map(_strip_cell, cells[len(header) :])):
                raise UserError(
                    f"{path}, line {line_number} has more cells than the header. "
                    "Put quotes around a cell that holds the separator."
                )
            rows.append((line_number, _select_cells(cells, column_indices)))
        return Sheet([header[index] for index in column_indices], rows, separator)
    raise UserError(f"{path} has no header row with {expected_columns}. Add one, and save the file as CSV.")


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or a common marker for a missing value, such as NA."""
    return cell.strip().lower() in _BLANK_VALUES


def is_summary_label(cell: str) -> bool:
    """Return whether `cell` starts a spreadsheet's row of totals or averages."""
    return bool(_SUMMARY_LABEL.fullmatch(normalize_name(cell)))


def parse_boolean(cell: str) -> bool:
    """Parse true or false in the spellings of common spreadsheet locales, or raise ValueError."""
    # pandas writes a column of 0 and 1 as floats if it has a missing value.
    value = cell.strip().lstrip("'").lower().removesuffix(".0")
    if value not in _TRUE_VALUES and value not in _FALSE_VALUES:
        raise ValueError(f"{cell!r} is neither true nor false; write one of them")
    return value in _TRUE_VALUES


def normalize_column_name(name: str) -> str:
    """Remove punctuation, spaces and bracketed text: `depth (m)` gives `depth`."""
    return re.sub(rf"{_BRACKETED_TEXT}|[\W_]", "", name)


def find_columns(
    header: Sequence[str], aliases: ColumnAliases, *, prefer_last: bool = False
) -> dict[str, int]:
    """Return the column index of each field in `header`. `prefer_last` decides between equal names."""
    indices_by_name: dict[str, int] = {}
    for index, name in enumerate(map(normalize_column_name, header)):
        if prefer_last or name not in indices_by_name:
            indices_by_name[name] = index
    indices_by_field: dict[str, int] = {}
    for field, names in aliases.items():
        for name in names.split():
            if name in indices_by_name:
                indices_by_field.setdefault(field, indices_by_name[name])
    return indices_by_field


def find_similar_field(column_name: str, aliases: ColumnAliases) -> str | None:
    """Return the field that `column_name` names, allowing for a typo."""
    fields_by_alias = {alias: field for field, names in aliases.items() for alias in names.split()}
    matches = difflib.get_close_matches(normalize_column_name(column_name), fields_by_alias, 1, cutoff=0.85)
    return fields_by_alias[matches[0]] if matches else None


def check_column_spelling(
    path: Path, header: Sequence[str], aliases: ColumnAliases, fields: Collection[str]
) -> None:
    """Raise `UserError` for a column that misspells one of `fields`, and would otherwise be ignored."""
    all_aliases = {alias for names in aliases.values() for alias in names.split()}
    for column_name in header:
        if normalize_column_name(column_name) in all_aliases:
            continue
        field = find_similar_field(column_name, aliases)
        if field in fields:
            raise UserError(
                f"{path} has a column {column_name!r}. If it means {field}, spell it so; if not, rename it."
            )


def check_column_unit(path: Path, column_name: str, unit: str, unit_pattern: str) -> None:
    """Raise `UserError` if `column_name` has a unit in brackets that does not match `unit_pattern`."""
    brackets = re.search(_BRACKETED_TEXT, column_name)
    if brackets and not re.search(unit_pattern, brackets[1] or brackets[2] or ""):
        raise UserError(
            f"{path} has a column {column_name!r}, which must be in {unit}. Convert it, and rename it."
        )


def _parse_csv_rows(path: Path, text: str, separator: str) -> Iterator[NumberedRow]:
    # An unclosed quote consumes all remaining lines, so the last row is empty only if every quote is closed.
    lines = chain((match[0] for match in _TEXT_LINE.finditer(text)), ["\n"])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    next_line_number = 1
    try:
        for cells in reader:
            line_number = next_line_number
            yield line_number, cells
            next_line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {next_line_number}: {error}. Look for an unclosed quote.") from error
    if cells:
        raise UserError(
            f"{path}, line {line_number} opens a quote that is never closed. Close it or remove it."
        )


def _skip_to_header(rows: Iterator[NumberedRow], is_header: Callable[[list[str]], bool]) -> list[str] | None:
    """Consume `rows` up to and including the header, and return its normalized cells."""
    with suppress(UserError):  # With the wrong separator, quotes need not pair up.
        for _, cells in islice(rows, _MAX_HEADER_ROW_NUMBER):
            header = [normalize_name(cell) for cell in cells]
            if is_header(header):
                return header
    return None


def _strip_cell(cell: str) -> str:
    return cell.rstrip("\0").strip()


def _select_cells(cells: list[str], column_indices: list[int]) -> list[str]:
    return [_strip_cell(cells[index]) if index < len(cells) else "" for index in column_indices]
