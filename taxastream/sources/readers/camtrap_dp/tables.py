"""The three tables of a Camtrap DP package, as rows with typed cells."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from taxastream.errors import UserError, check_format_version
from taxastream.parsing.cells import parse_number
from taxastream.parsing.dates import infer_day_first, parse_datetime
from taxastream.parsing.sheets import normalize_column_name, parse_boolean, read_sheet
from taxastream.sources.files import find_file_within, read_file_head, read_json

_SUPPORTED_MAJOR_VERSION = 1
_PROFILE_VERSION = re.compile(r"/v?(?P<major>\d+)\.[\d.]+/")
_DESCRIPTOR_MARKER = re.compile(r'camtrap|"deployments"')
_TIME_COLUMN = re.compile(r".*(start|end|timestamp)")


@dataclass(frozen=True, slots=True)
class CamtrapRow:
    """Column names ignore letter case. A blank cell gives "" or None; an invalid one raises UserError."""

    table_path: Path
    line_number: int
    cells: dict[str, str]
    """Without the blank ones, which are the majority."""
    is_day_first: bool | None

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column.lower(), "")

    def parse_time(self, *columns: str, is_end: bool = False) -> datetime | None:
        """Parse the first of `columns` that has a value. A time without an offset is a local time."""
        text = next(filter(None, map(self.__getitem__, columns)), "")
        try:
            return parse_datetime(text, is_day_first=self.is_day_first, is_end=is_end) if text else None
        except ValueError as error:
            raise self.build_error(str(error)) from error

    def parse_number(self, column: str) -> float | None:
        return self._parse_cell(column, parse_number)

    def parse_boolean(self, column: str) -> bool | None:
        return self._parse_cell(column, parse_boolean)

    def build_error(self, cause: str) -> UserError:
        return UserError(
            f"{self.table_path}, line {self.line_number}: {cause}. Correct it, or export the package again."
        )

    def _parse_cell[Value](self, column: str, parse: Callable[[str], Value]) -> Value | None:
        text = self[column]
        try:
            return parse(text) if text else None
        except ValueError as error:
            raise self.build_error(f"{column} {error}") from error


@dataclass(frozen=True)
class TablePaths:
    deployments: Path
    media: Path
    observations: Path | None


def is_package_descriptor(file: Path) -> bool:
    return file.name.lower() == "datapackage.json" and bool(_DESCRIPTOR_MARKER.search(read_file_head(file)))


def find_table_paths(descriptor_path: Path) -> TablePaths:
    """Locate the tables that `datapackage.json` lists. Raise UserError if one is missing."""
    package = read_json(descriptor_path)
    try:
        if version_match := _PROFILE_VERSION.search(str(package.get("profile"))):
            check_format_version(descriptor_path, int(version_match["major"]), _SUPPORTED_MAJOR_VERSION)
        relative_paths = {resource["name"]: str(resource.get("path")) for resource in package["resources"]}
    except KeyError, TypeError, AttributeError:
        relative_paths = {}

    def require_table_file(table_name: str) -> Path:
        relative_path = relative_paths.get(table_name)
        table_path = find_file_within(descriptor_path.parent, relative_path) if relative_path else None
        if not table_path:
            raise UserError(
                f"{descriptor_path} has no {table_name} table beside it. Pass a complete Camtrap DP package."
            )
        return table_path

    return TablePaths(
        deployments=require_table_file("deployments"),
        media=require_table_file("media"),
        observations=require_table_file("observations") if "observations" in relative_paths else None,
    )


def read_table_rows(table_path: Path) -> list[CamtrapRow]:
    sheet = read_sheet(
        table_path,
        lambda header: "deploymentid" in map(normalize_column_name, header),
        "the column deploymentID",
    )
    sheet = replace(sheet, header=list(map(normalize_column_name, sheet.header)))
    time_indexes = [index for index, column in enumerate(sheet.header) if _TIME_COLUMN.fullmatch(column)]
    # The first 10 characters hold the date, and few dates are distinct.
    is_day_first = infer_day_first({cells[index][:10] for _, cells in sheet.rows for index in time_indexes})
    return [
        CamtrapRow(table_path, line_number, sheet.get_filled_cells(cells), is_day_first)
        for line_number, cells in sheet.rows
    ]
