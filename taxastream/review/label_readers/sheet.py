"""Reads a CSV of labels: a plain one, or the export of Timelapse, camtrapR, Wildlife Insights and the like.

Users add, drop and rename the columns of these exports, so each column is recognised on its own.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from taxastream.analytics.events import BURST_GAP_S
from taxastream.catalog.label_resolver import LabelResolver
from taxastream.core.logging import logger, warn_with_examples
from taxastream.domain.label_kinds import EMPTY_LABEL, infer_label_kind, is_vehicle_label
from taxastream.domain.records import PersonLabel, Screening
from taxastream.errors import UserError
from taxastream.parsing.cells import clean_name, parse_number
from taxastream.parsing.csv_files import unescape_formula
from taxastream.parsing.dates import infer_day_first, parse_datetime
from taxastream.parsing.sheets import (
    LABEL_ALIASES,
    PATH_ALIASES,
    Sheet,
    find_columns,
    is_blank,
    is_summary_label,
    normalize_column_name,
    parse_boolean,
    read_sheet,
)
from taxastream.review.label_readers.record import LabelRecord
from taxastream_taxonomy.lineages import RANKS, normalize_name

type _SheetRow = dict[str, str]
"""A row's non-blank cells, by the keys of `_COLUMN_ALIASES`."""

_LABEL_COLUMN_NUMBERS = range(1, 6)
_MAX_INDIVIDUAL_COUNT = 2**40
_MIN_TYPO_SIMILARITY = 0.85
_COLUMN_ALIASES = {
    "image_id": "imageid",
    "path": f"source {PATH_ALIASES} objectid roi",
    # In Timelapse it is the file's directory, and in AddaxAI the file's path.
    "relative_path": "relativepath",
    "absolute_path": "absolutepath",
    "directory": "directory",
    "root_directory": "rootfolder",
    "label": f"{LABEL_ALIASES} commonname",
    "common_name": "commonname speciescommonname",
    "is_blank": "isblank",
    "has_person": "person human people",
    "count": "count individualcount numberofobjects groupsize individuals numberofindividuals "
    "numberofanimals sightingquantity quantity",
    "box": "bboxleft",
    "author": "labelledby labeledby by reviewer annotator person identifiedby classifiedby",
    "labelled_at": "labelledat labeledat",
    "deployment": "deployment",
    "station": "deploymentid station trapstationname",
    "captured_at": "datetimeoriginal datetime timestamp",
    "sequence": "sequenceid",
    "event_image_count": "nimages",
    "event_gap_s": "deltatimesecs",
    "method": "classificationmethod",
    "is_verified": "humanverified",
    "score": "cvconfidence classificationprobability confidence score",
    **{rank: rank for rank in RANKS},
    **{f"label{number}": f"species{number}" for number in _LABEL_COLUMN_NUMBERS},
    **{f"count{number}": f"count{number}" for number in _LABEL_COLUMN_NUMBERS},
}
_IMAGE_FIELDS = frozenset({"image_id", "path", "relative_path", "absolute_path"})
_CAMERA_TOOL_FIELDS = frozenset(
    {"relative_path", "directory", "event_image_count", "event_gap_s", "is_blank"}
)
_MACHINE_AUTHOR = re.compile(
    r"computer ?vision|mega ?detector|species ?net|deep ?faune|addax ?ai|eco ?assist|taxastream"
    r"|^(machine|model|classifier|auto(matic|mated)?)$"
)
# A clock time, or a spreadsheet's serial date with a fraction.
_TIME_OF_DAY = re.compile(r":|^\d{5}[.,]\d")
_INEXACT_COUNT = re.compile(r"\d+ ?\+|[<>~] ?\d+|\d+ ?- ?\d+|[^\W\d][^\d]*")
# Wildlife Insights fills every rank with these.
_PLACEHOLDER_NAMES = frozenset({"no cv result", "blank", "unknown"})


class _LabelCells(NamedTuple):
    """The unparsed cells of one of a row's labels."""

    name: str
    hierarchy: str | None
    individual_count: str | None


def read_label_sheet(path: Path, resolver: LabelResolver) -> Iterator[LabelRecord]:
    sheet = read_sheet(path, _is_label_sheet_header, "the columns image_id or path, and label")
    parser = _SheetParser(sheet, resolver)
    positions_by_label: dict[str, str] = {}
    seen_rows: set[tuple[str, ...]] = set()
    machine_row_count = 0
    for (line_number, cells), row in zip(sheet.rows, parser.rows, strict=True):
        is_summary_row = is_summary_label(cells[0]) and "." not in row.get("path", "")
        # A repeated row must not double a count.
        if is_summary_row or tuple(cells) in seen_rows:
            continue
        seen_rows.add(tuple(cells))
        file_position = f"{path}, line {line_number}"
        try:
            record = parser.parse_row(file_position, row)
        except ValueError as error:
            raise UserError(f"{file_position}: {error}.") from error
        if record is None:
            continue
        if parser.is_machine_row(row):
            machine_row_count += 1
        for label in record.labels:
            if not label.hierarchy:
                positions_by_label.setdefault(label.label, file_position)
        yield record
    _check_unknown_labels(positions_by_label, resolver)
    if machine_row_count:
        logger.warning(
            f"{machine_row_count:,} rows of {path} are a machine's predictions, and are not stored. "
            "For those that a person has checked, add a column human_verified with the value true."
        )


def _is_label_sheet_header(header: list[str]) -> bool:
    fields = find_columns(header, _COLUMN_ALIASES).keys()
    return bool(fields & _IMAGE_FIELDS and fields & {"label", "label1"})


class _SheetParser:
    """Parses rows, with the conventions that only the whole sheet shows."""

    def __init__(self, sheet: Sheet, resolver: LabelResolver) -> None:
        column_indexes = find_columns(sheet.header, _COLUMN_ALIASES)
        self.rows = [_map_cells_to_fields(cells, column_indexes) for _, cells in sheet.rows]
        self._resolver = resolver
        self._fields = column_indexes.keys()
        self._is_from_camera_tool = bool(self._fields & _CAMERA_TOOL_FIELDS)

        label_column_name = None
        if "label" in self._fields:
            label_column_name = normalize_column_name(sheet.header[column_indexes["label"]])
        self._has_rank_columns = "genus" in self._fields and label_column_name in (*RANKS, "commonname")

        self._is_label_date_day_first = infer_day_first(self._iterate_column("labelled_at"))
        self._is_capture_date_day_first = infer_day_first(self._iterate_column("captured_at"))
        # A person's own confidence is a word or a grade.
        scores = map(_parse_number_or_zero, self._iterate_column("score"))
        self._has_probabilities = any(0 < score < 1 for score in scores)
        # camtrapR lists every frame unless it was asked to drop those of one event.
        gaps_s = map(_parse_number_or_zero, self._iterate_column("event_gap_s"))
        self._has_row_per_frame = any(0 < gap_s <= BURST_GAP_S for gap_s in gaps_s)

        sequence_images = {
            (row["sequence"], self._list_image_paths(row)) for row in self.rows if "sequence" in row
        }
        self._sequence_image_counts = Counter(sequence for sequence, _ in sequence_images)

    def parse_row(self, file_position: str, row: _SheetRow) -> LabelRecord | None:
        """Return None for a row without a label. Raise ValueError for an invalid count or `labelled_at`."""
        labels = self._parse_labels(row)
        has_person = row.get("has_person", "").lower() in ("true", "yes", "1")
        screenings = (Screening("person", "package"),) if has_person else ()
        if not (labels or screenings):
            return None
        record = LabelRecord(
            file_position,
            self._list_image_paths(row),
            screenings=screenings,
            image_id=row.get("image_id"),
            deployment=row.get("deployment"),
            station=row.get("station"),
            capture_times=self._parse_capture_times(row),
            is_from_camera_tool=self._is_from_camera_tool,
        )
        if self.is_machine_row(row):
            return replace(record, screenings=(*screenings, *_convert_labels_to_screenings(labels)))
        return replace(record, labels=labels, event_image_count=self._parse_event_image_count(row))

    def is_machine_row(self, row: _SheetRow) -> bool:
        if "is_verified" in self._fields:
            return not parse_boolean(row.get("is_verified", "false"))
        if "method" in row:
            return normalize_name(row["method"]) == "machine"
        if author := _parse_author(row):
            return bool(_MACHINE_AUTHOR.search(normalize_name(author)))
        return self._has_probabilities and "score" in row

    def _iterate_column(self, field: str) -> Iterator[str]:
        return (row[field] for row in self.rows if field in row)

    def _list_image_paths(self, row: _SheetRow) -> tuple[str, ...]:
        # Another program has its own image ids. A wrong one of ours must not fall back on a file name.
        if "image_id" in row and not ("station" in row or self._is_from_camera_tool):
            return (row["image_id"],)
        if "path" in self._fields:
            relative_path = _join_path(row.get("relative_path") or row.get("directory"), row.get("path"))
            full_path = _join_path(row.get("root_directory"), relative_path)
        else:
            relative_path = row.get("relative_path", "")
            full_path = _join_path(row.get("absolute_path"), relative_path) or row.get("absolute_path", "")
        paths = tuple(dict.fromkeys(filter(None, [full_path, relative_path])))
        return paths or (row.get("image_id", ""),)

    def _parse_labels(self, row: _SheetRow) -> tuple[PersonLabel, ...]:
        label_cells = self._collect_label_cells(row)
        if not label_cells:
            return ()
        labelled_at = None
        if "labelled_at" in row:
            labelled_at = parse_datetime(row["labelled_at"], is_day_first=self._is_label_date_day_first)
        # Wildlife Insights repeats a sequence's identification on each of its images.
        is_inferred = "is_blank" in self._fields and self._sequence_image_counts[row.get("sequence", "")] > 1
        author = _parse_author(row)
        labels = []
        for cells in label_cells:
            name = clean_name(cells.name)
            count = None if name == EMPTY_LABEL else _parse_count(cells.individual_count)
            labels.append(PersonLabel(name, author, labelled_at, cells.hierarchy, count, is_inferred))
        return tuple(labels)

    def _collect_label_cells(self, row: _SheetRow) -> list[_LabelCells]:
        name, hierarchy = self._get_main_label_and_hierarchy(row)
        if "is_blank" in row and parse_boolean(row["is_blank"]) and not name:
            name = EMPTY_LABEL
        label_cells = []
        if name:
            # A row with a box stands for one individual.
            default_count = "1" if "box" in row else None
            label_cells.append(_LabelCells(name, hierarchy, row.get("count", default_count)))
        for number in _LABEL_COLUMN_NUMBERS:
            if numbered_name := row.get(f"label{number}"):
                label_cells.append(_LabelCells(numbered_name, None, row.get(f"count{number}")))
        return label_cells

    def _get_main_label_and_hierarchy(self, row: _SheetRow) -> tuple[str | None, str | None]:
        if not self._has_rank_columns:
            return row.get("label"), None
        species = row.get("species")
        if species and self._resolver.is_known_label(species):
            return species, None
        return _build_label_from_rank_columns(row)

    def _parse_capture_times(self, row: _SheetRow) -> tuple[datetime, ...]:
        text = row.get("captured_at", "")
        if not _TIME_OF_DAY.search(text):
            return ()
        sheet_order = self._is_capture_date_day_first
        possible_orders = (True, False) if sheet_order is None else (sheet_order,)
        times = set()
        for is_day_first in possible_orders:
            # The time only tells files of one name apart, so an unreadable one is no reason to fail.
            with suppress(ValueError):
                times.add(parse_datetime(text, is_day_first=is_day_first))
        return tuple(sorted(times))

    def _parse_event_image_count(self, row: _SheetRow) -> int | None:
        if "event_image_count" in row:
            return _parse_count(row["event_image_count"]) or 1
        return None if "event_gap_s" in row and not self._has_row_per_frame else 1


def _map_cells_to_fields(cells: Sequence[str], column_indexes: dict[str, int]) -> _SheetRow:
    return {
        field: unescape_formula(cells[index])
        for field, index in column_indexes.items()
        if not is_blank(cells[index])
    }


def _parse_author(row: _SheetRow) -> str | None:
    author = clean_name(row.get("author", ""))
    # Timelapse's column `person` is a detector's flag, and holds no name.
    return None if author.lower() in ("", "true", "false") else author


def _build_label_from_rank_columns(row: _SheetRow) -> tuple[str | None, str | None]:
    """Return the label and the hierarchy of a row with one column per rank."""
    cells = {rank: clean_name(row[rank]) for rank in RANKS if rank in row}
    names = {rank: name for rank, name in cells.items() if normalize_name(name) not in _PLACEHOLDER_NAMES}
    species = names.pop("species", None)
    if species and "genus" not in names:
        return species, None
    if species and normalize_name(species).rstrip(".") not in ("sp", "spp", "species"):
        genus = names["genus"].capitalize()
        if normalize_name(species).startswith(f"{normalize_name(genus)} "):
            names["species"] = species
        elif " " in species and not species.islower():
            # A common name, such as "Red fox".
            return species, None
        else:
            names["species"] = f"{genus} {species.lower()}"
    if names:
        lineage = [name.capitalize() for name in names.values()]
        return lineage[-1], ">".join(lineage)

    common_name = row.get("common_name", "")
    special_labels = {"blank": EMPTY_LABEL, "animal": "Animalia", "no cv result": None}
    label = special_labels.get(normalize_name(common_name), common_name) or None
    hierarchy = label if label == "Animalia" else None
    return label, hierarchy


def _convert_labels_to_screenings(machine_labels: Sequence[PersonLabel]) -> list[Screening]:
    """Return the evidence of a person or a vehicle, which is all that a machine's row contributes."""
    screenings = []
    if any(infer_label_kind(label.label) == "human" for label in machine_labels):
        screenings.append(Screening("person", "package"))
    if any(is_vehicle_label(label.label) for label in machine_labels):
        screenings.append(Screening("vehicle", "package"))
    return screenings


def _join_path(directory: str | None, path: str | None) -> str:
    if not (directory and path) or PureWindowsPath(path).anchor:
        return path or ""
    return directory.rstrip("/\\") + "/" + path


def _parse_number_or_zero(text: str) -> float:
    try:
        return parse_number(text)
    except ValueError:
        return 0


def _parse_count(text: str | None) -> int | None:
    """Return None for an inexact count, and for 0, which is the default of an unused counter."""
    if text is None:
        return None
    if _INEXACT_COUNT.fullmatch(text):
        logger.warning(f"The count {text!r} is not an exact number, so the label is stored without it.")
        return None
    count = parse_number(text, ambiguous_separators=",.")
    if not (count.is_integer() and 0 <= count < _MAX_INDIVIDUAL_COUNT):
        raise ValueError(f"the count {text!r} is not a non-negative integer; correct it or leave it empty")
    return int(count) or None


def _check_unknown_labels(positions_by_label: dict[str, str], resolver: LabelResolver) -> None:
    """Raise `UserError` for a label that is similar to a known name. Warn if it is to an earlier label."""
    unknown_labels = [
        label
        for label in positions_by_label
        if not resolver.is_known_label(label) and infer_label_kind(label) == "organism"
    ]
    known_names = resolver.list_known_names() if unknown_labels else []
    earlier_labels = resolver.list_person_labels()
    possible_typos = []
    for label in unknown_labels:
        if known_name := _find_most_similar_name(label, known_names):
            raise UserError(
                f"{positions_by_label[label]}: {label!r} is not known, but {known_name!r} is. "
                "Correct it, or add it as a new taxon with `taxastream taxa import`."
            )
        earlier_label = _find_most_similar_name(label, earlier_labels)
        if earlier_label and normalize_name(earlier_label) != normalize_name(label):
            possible_typos.append(f"{positions_by_label[label]}: {label!r} (near: {earlier_label!r})")
    warn_with_examples(
        possible_typos, "labels are new but resemble an earlier one; `taxastream taxa merge` joins them"
    )
    if unknown_labels and resolver.manifests:
        logger.info(
            f"No model has the labels {', '.join(map(repr, unknown_labels))}, so they are counted only where "
            "people have given them."
        )


def _find_most_similar_name(label: str, names: Sequence[str]) -> str | None:
    names_by_key = {normalize_name(name): name for name in names}
    similar_keys = difflib.get_close_matches(normalize_name(label), names_by_key, 1, _MIN_TYPO_SIMILARITY)
    return names_by_key[similar_keys[0]] if similar_keys else None
