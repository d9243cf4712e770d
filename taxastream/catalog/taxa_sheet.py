"""Reads a user's sheet of taxa into partial rows of the `taxa` table."""

import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from taxastream.catalog.taxonomy_files import parse_lineage
from taxastream.core.logging import logger, warn_with_examples
from taxastream.domain.label_kinds import KINDS_BY_SPELLING, parse_label_kind
from taxastream.domain.scientific_names import APHIA_ID_LIMIT, GBIF_PREFIX, WORMS_PREFIX, parse_name_id
from taxastream.errors import UserError
from taxastream.parsing.cells import clean_name, parse_number
from taxastream.parsing.csv_files import unescape_formula
from taxastream.parsing.sheets import (
    Sheet,
    check_column_spelling,
    check_column_unit,
    find_columns,
    find_similar_field,
    is_blank,
    is_summary_label,
    normalize_column_name,
    parse_boolean,
    read_sheet,
)
from taxastream_taxonomy.lineages import RANKS, get_finest_name, normalize_name

MODEL_INDEPENDENT_FIELDS = ("kind", "sensitive", "cells_per_image", "biovolume_um3")
_FACTOR_FIELDS = ("cells_per_image", "biovolume_um3")
_COLUMN_ALIASES = {
    "label": "label labels rawlabels taxon name category folder",
    "scientific_name": "scientificnameaccepted scientificname",
    "scientific_name_id": "aphiaidaccepted scientificnameid lsid aphiaid wormsid gbifkey usagekey taxonkey",
    "kind": "kind",
    "living": "living",
    "sensitive": "sensitive issensitive sensitivespecies sensitivetaxon sensitivity",
    "cells_per_image": "cellsperimage cells",
    "biovolume_um3": "biovolumeum3 biovolumeμm3 biovolume biovolumeperimage biovolumeum3perimage",
}


def read_sheet_fields(path: Path) -> set[str | None]:
    """Return the fields that the sheet's columns name, also with a misspelling."""
    return {find_similar_field(name, _COLUMN_ALIASES) for name in _read_raw_sheet(path).header}


def read_taxa_sheet(path: Path) -> list[dict[str, Any]]:
    """Return one row per label, with only the fields and ranks that the sheet has a column for."""
    sheet = _read_raw_sheet(path)
    columns = _find_and_validate_columns(path, sheet)
    parsers = _build_cell_parsers(sheet, columns)
    rows: dict[str, dict[str, Any]] = {}
    for line_number, cells in sheet.rows:
        if is_summary_label(cells[columns.get("label", 0)]):
            logger.info(f"{path}, line {line_number} is a summary row, and is skipped.")
            continue
        try:
            row = _parse_taxon_row(sheet, cells, columns, parsers)
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}.") from error
        if rows.setdefault(row["label_key"], row) != row:
            raise UserError(
                f"{path}, line {line_number} contradicts a row above about {row['label']!r}. Keep one."
            )
    warn_with_examples(
        [row["label"] for row in rows.values() if (row.get("scientific_name_id") or "").isdigit()],
        "identifiers are bare numbers of no stated authority, and are published as they are; "
        "name the column AphiaID or gbif_key, or write worms:NUMBER or gbif:NUMBER",
    )
    return list(rows.values())


def _read_raw_sheet(path: Path) -> Sheet:
    def is_header_row(header: list[str]) -> bool:
        has_fields = find_columns(header, _COLUMN_ALIASES).keys() - {"label"} or set(header) & set(RANKS)
        return bool(has_fields) and sum(map(bool, header)) > 1

    fields = ", ".join(field for field in _COLUMN_ALIASES if field != "label")
    return read_sheet(path, is_header_row, f"a column named label, and ranks or one of {fields}")


def _find_and_validate_columns(path: Path, sheet: Sheet) -> dict[str, int]:
    header = sheet.header
    # WoRMS has ScientificName twice: as it was sent, and as it was matched.
    columns = find_columns(header, _COLUMN_ALIASES, prefer_last=True)
    has_other_fields = columns.keys() - {"label", "kind"} or set(header) & set(RANKS)
    if "kind" in columns and has_other_fields and _is_unrelated_kind_column(sheet, columns["kind"]):
        del columns["kind"]
    check_column_spelling(path, header, _COLUMN_ALIASES, ("living", *MODEL_INDEPENDENT_FIELDS))
    if "biovolume_um3" in columns:
        check_column_unit(path, header[columns["biovolume_um3"]], "µm³", r"[uμ]m\^?3")
    unused_names = [
        name
        for index, name in enumerate(header)
        if name and name not in RANKS and index not in columns.values()
    ]
    if unused_names:
        logger.info(f"These columns of {path.name} are not used: {', '.join(unused_names)}.")
    return columns


def _is_unrelated_kind_column(sheet: Sheet, index: int) -> bool:
    """Return whether the column `kind` holds a laboratory's own categories, such as "diatom"."""
    values = {normalize_name(cells[index]) for _, cells in sheet.rows}
    return not any(difflib.get_close_matches(value, KINDS_BY_SPELLING, cutoff=0.75) for value in values)


def _build_cell_parsers(sheet: Sheet, columns: dict[str, int]) -> dict[str, Callable[[str], Any]]:
    def parse_conversion_factor(text: str) -> float:
        # Where semicolons separate cells, a point may mark thousands.
        number = parse_number(text, ",." if sheet.separator == ";" else ",")
        if number < 0:
            raise ValueError(f"{text!r} is below 0; correct it")
        return number

    id_prefix = _infer_name_id_prefix(sheet, columns)

    def parse_name_id_cell(text: str) -> str:
        name_id = parse_name_id(text, id_prefix)
        if re.fullmatch(r"[\d.,' ]*\d[.,' ]\d+([eE]\+?\d+)?", name_id):
            raise ValueError(f"the identifier {text!r} was formatted as a number; write it as plain digits")
        return name_id

    return {
        "scientific_name": clean_name,
        "scientific_name_id": parse_name_id_cell,
        "kind": parse_label_kind,
        **dict.fromkeys(("living", "sensitive"), parse_boolean),
        **dict.fromkeys(_FACTOR_FIELDS, parse_conversion_factor),
    }


def _infer_name_id_prefix(sheet: Sheet, columns: dict[str, int]) -> str:
    """Return the prefix of the authority whose bare numbers the identifier column holds, or ""."""
    if "scientific_name_id" not in columns:
        return ""
    index = columns["scientific_name_id"]
    column_name = sheet.header[index]
    if re.search("aphia|worms|lsid", column_name):
        return WORMS_PREFIX
    if "gbif" in column_name or normalize_column_name(column_name) in ("usagekey", "taxonkey"):
        return GBIF_PREFIX
    # Bare numbers are documented as AphiaIDs, which they cannot be if one of them is past the limit.
    numbers = [parse_name_id(cells[index]) for _, cells in sheet.rows]
    is_in_worms_range = all(float(number) < APHIA_ID_LIMIT for number in numbers if number.isdecimal())
    return WORMS_PREFIX if is_in_worms_range else ""


def _parse_taxon_row(
    sheet: Sheet, cells: list[str], columns: dict[str, int], parsers: dict[str, Callable[[str], Any]]
) -> dict[str, Any]:
    """Return a partial row of the `taxa` table, or raise ValueError."""
    texts = {field: cells[index] for field, index in columns.items()}
    label = texts.pop("label", None)
    row = {field: None if is_blank(text) else parsers[field](text) for field, text in texts.items()}
    # A blank cell must not lift a protection: that takes an explicit false, or another kind.
    for field in ("sensitive", "kind"):
        if row.get(field) is None:
            row.pop(field, None)
    lineage = parse_lineage(dict(zip(sheet.header, cells, strict=True)))
    if label is None:
        label = row.get("scientific_name") or get_finest_name(lineage)
    if not label:
        raise ValueError("it has no label. Fill it in or remove the row")
    # A lone column of species names the rows, and says nothing of their lineages.
    if set(sheet.header) & set(RANKS[:-1]):
        row |= {rank: name for rank, name in zip(RANKS, lineage, strict=True) if name or rank in sheet.header}
    label = clean_name(unescape_formula(label))
    return row | {"label_key": normalize_name(label), "label": label}
