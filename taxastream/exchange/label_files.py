"""Reads the names of a classifier's outputs: from text, CSV or JSON, and in SpeciesNet's notation."""

import csv
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from taxastream.catalog.taxonomy_files import parse_lineage
from taxastream.core.logging import warn_with_examples
from taxastream.core.text_files import read_text
from taxastream.errors import UserError
from taxastream.parsing.cells import clean_name
from taxastream.parsing.sheets import find_columns, normalize_column_name, read_sheet
from taxastream_taxonomy.lineages import RANKS, Lineage, get_finest_name, normalize_name

LabelFormat = Literal["one_per_line", "index_name_csv", "name_index_csv"]
"""The formats that a SPARROW manifest can declare."""
type _IndexedName = tuple[int, str]

# Each in order of preference.
_NAME_COLUMNS = (
    *("label", "labels", "labelname", "classname", "name", "names", "displayname", "commonname"),
    *("scientificname", "taxon", "species", "class", "classes", "category"),
)
_INDEX_COLUMNS = ("index", "idx", "id", "classid", "classindex", "classidx", "labelid", "output", "number")
_MAX_HEADER_LINE_NUMBER = 30
_SEPARATOR = r"[,;\t|]"
_INDEX = r"""["']?(?P<index>\d{1,9})(\.0)?["']?"""
_INDEXED_LINE_PATTERNS: dict[LabelFormat, re.Pattern[str]] = {
    "index_name_csv": re.compile(rf"{_INDEX} *({_SEPARATOR}|: )\s*(?P<name>.*)"),
    "name_index_csv": re.compile(rf"(?P<name>.*?){_SEPARATOR}\s*{_INDEX}"),
}
_SPECIESNET_LABEL = re.compile(r"[0-9a-fA-F-]{36}(;[^;]*){6}")
_SPECIESNET_RANKS = RANKS[2:]
_VERTEBRATE_CLASSES = {"mammalia", "aves", "reptilia", "amphibia", "actinopterygii"}


@dataclass(frozen=True)
class LabelSet:
    names: list[str]
    """In the order of the model's outputs."""
    lineages: dict[str, Lineage]


def read_label_file(path: Path, label_format: LabelFormat | None = None) -> list[str]:
    """Return the names in output order. Without `label_format`, the format is detected."""
    labels = _parse_label_text(path, read_text(path), label_format)
    if not labels:
        raise UserError(f"{path} holds no labels. Write one label per line, in the order of the outputs.")
    return labels


def _parse_label_text(path: Path, text: str, label_format: LabelFormat | None) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if re.sub(rf'{_SEPARATOR}|[\s"\0\x1a]', "", line)]
    if label_format == "one_per_line":
        return lines
    if label_format:
        return _order_by_index(path, _parse_indexed_lines(path, lines, label_format), first_indexes=(0,))
    if path.suffix.lower() == ".json" or re.match(r'\s*(\{|\[\s*")', text):
        return _parse_json_labels(path, text)
    if any(_is_header_line(line) for line in lines[:_MAX_HEADER_LINE_NUMBER]):
        return _read_label_sheet(path)
    return _parse_headerless_lines(path, lines)


def parse_labels(raw_labels: Sequence[str]) -> LabelSet:
    """Turn each `uuid;class;order;family;genus;species;common name` into its common name and a lineage."""
    cleaned_labels = [clean_name(label) for label in raw_labels]
    if not all(_SPECIESNET_LABEL.fullmatch(label) for label in cleaned_labels):
        return LabelSet(cleaned_labels, {})
    names = []
    lineages = []
    for label in cleaned_labels:
        taxon_id, *rank_names, common_name = (part.strip() for part in label.split(";"))
        ranks = dict(zip(_SPECIESNET_RANKS, rank_names, strict=True))
        if ranks["class"].lower() in _VERTEBRATE_CLASSES:
            ranks |= {"kingdom": "Animalia", "phylum": "Chordata"}
        lineages.append(parse_lineage(ranks))
        names.append(common_name or get_finest_name(lineages[-1]) or taxon_id)
    names = _append_to_duplicates(names, [get_finest_name(lineage) for lineage in lineages])
    return LabelSet(
        names, {name: lineage for name, lineage in zip(names, lineages, strict=True) if any(lineage)}
    )


def number_duplicate_labels(labels: Sequence[str]) -> list[str]:
    """Append its output index to each repeated name of a published model: ImageNet has two cranes."""
    return _append_to_duplicates(labels, [str(index) for index in range(len(labels))])


def order_label_mapping(path: Path, mapping: Mapping[str, Any]) -> list[str]:
    """Return the names of a JSON object from index to name, or from name to index."""
    if all(type(value) is int for value in mapping.values()):
        return _order_by_index(path, [(index, name) for name, index in mapping.items()])
    # Keras's imagenet_class_index.json maps an index to [synset, name].
    names = [value[-1] if isinstance(value, list) and value else value for value in mapping.values()]
    if not (all(key.isdecimal() for key in mapping) and all(isinstance(name, str) for name in names)):
        raise _create_json_structure_error(path)
    return _order_by_index(path, list(zip(map(int, mapping), names, strict=True)))


def _append_to_duplicates(names: Sequence[str], suffixes: Sequence[str]) -> list[str]:
    name_counts = Counter(map(normalize_name, names))
    distinct_names = [
        f"{name} ({suffix})" if suffix and name_counts[normalize_name(name)] > 1 else name
        for name, suffix in zip(names, suffixes, strict=True)
    ]
    changed_names = [new for old, new in zip(names, distinct_names, strict=True) if new != old]
    warn_with_examples(changed_names, "outputs share their label with another, and get a suffix")
    return distinct_names


def _parse_json_labels(path: Path, text: str) -> list[str]:
    def reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise UserError(f"{path} has the key {key!r} {count} times. Keep one.")
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=reject_repeated_keys)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON: {error}. Correct it, or write one label per line."
        ) from error
    if isinstance(document, dict):
        for key in ("id2label", "label_names", "labels", "classes", "class_to_idx", "names"):
            if isinstance(document.get(key), dict | list):
                document = document[key]
                break
    if isinstance(document, dict):
        return order_label_mapping(path, document)
    if isinstance(document, list) and all(isinstance(name, str) for name in document):
        return document
    raise _create_json_structure_error(path)


def _create_json_structure_error(path: Path) -> UserError:
    return UserError(
        f'{path} is not a list of labels. Write ["cat", "dog"], {{"0": "cat", "1": "dog"}} '
        'or {"cat": 0, "dog": 1}.'
    )


def _is_header_line(line: str) -> bool:
    cells = [normalize_name(cell) for cell in re.split(_SEPARATOR, line)]
    # In `3,species` or in a line of SpeciesNet, the word is a label.
    is_data = any(cell.isdecimal() for cell in cells) or _SPECIESNET_LABEL.fullmatch(line)
    return not is_data and _is_header_row(cells)


def _is_header_row(cells: list[str]) -> bool:
    is_split = not any(re.search(_SEPARATOR, cell) for cell in cells)
    return is_split and any(normalize_column_name(cell) in _NAME_COLUMNS for cell in cells)


def _read_label_sheet(path: Path) -> list[str]:
    sheet = read_sheet(path, _is_header_row, "a column named label")
    columns = [[cells[index] for _, cells in sheet.rows] for index in range(len(sheet.header))]
    column_indexes = find_columns(sheet.header, {name: name for name in (*_NAME_COLUMNS, *_INDEX_COLUMNS)})
    named_columns = {name: columns[index] for name, index in column_indexes.items()}
    if "" in sheet.header:  # pandas leaves its index column unnamed.
        named_columns[""] = columns[sheet.header.index("")]
    integer_names = [
        name for name, cells in named_columns.items() if all(re.fullmatch(_INDEX, cell) for cell in cells)
    ]
    label_names = [name for name in _NAME_COLUMNS if name in named_columns]
    # Beside a column of text, `label` or `class` may be the index.
    label_name = next((name for name in label_names if name not in integer_names), label_names[0])
    labels = named_columns[label_name]
    for name in (*_INDEX_COLUMNS, *_NAME_COLUMNS, ""):
        if name == label_name or name not in named_columns:
            continue
        if name in integer_names:
            indexes = [int(float(cell.strip("\"'"))) for cell in named_columns[name]]
            return _order_by_index(path, list(zip(indexes, labels, strict=True)))
        if name in _INDEX_COLUMNS:
            raise UserError(
                f"{path} has a cell in the column {name!r} that is not a whole number. "
                "Write each label's output index there, or remove the column."
            )
    return labels


def _parse_headerless_lines(path: Path, lines: list[str]) -> list[str]:
    if any(_SPECIESNET_LABEL.fullmatch(line) for line in lines):
        return lines
    # A spreadsheet fills short rows with separators.
    lines = [line.strip(",;\t| ") for line in lines]
    matching_formats = [
        label_format
        for label_format, pattern in _INDEXED_LINE_PATTERNS.items()
        if sum(bool(pattern.fullmatch(line)) for line in lines) > len(lines) / 2
    ]
    if len(matching_formats) > 1:
        raise UserError(f"{path} has two columns of numbers. Add a header that names them index and label.")
    if matching_formats:
        entries = _parse_indexed_lines(path, lines, matching_formats[0])
        return _order_by_index(path, [(index, _remove_quotes(name)) for index, name in entries])
    # Teachable Machine writes `0 cat`. In any other order, such numbers are part of the names.
    if all(line.startswith(f"{index} ") for index, line in enumerate(lines)):
        return [line.partition(" ")[2] for line in lines]
    return [_remove_quotes(line) for line in lines]


def _parse_indexed_lines(path: Path, lines: Sequence[str], label_format: LabelFormat) -> list[_IndexedName]:
    entries = []
    for line in lines:
        match = _INDEXED_LINE_PATTERNS[label_format].fullmatch(line)
        if not match:
            expected_form = "INDEX,NAME" if label_format == "index_name_csv" else "NAME,INDEX"
            raise UserError(f"{path} has the line {line[:80]!r}. Write every line as {expected_form}.")
        entries.append((int(match["index"]), match["name"].strip()))
    return entries


def _remove_quotes(cell: str) -> str:
    if not (cell.startswith('"') and cell.endswith('"')):
        return cell
    return ", ".join(next(csv.reader([cell])))


def _order_by_index(
    path: Path, entries: Sequence[_IndexedName], first_indexes: Sequence[int] = (0, 1)
) -> list[str]:
    """Sort by index. The indexes must be consecutive, and start at one of `first_indexes`."""
    sorted_entries = sorted(entries)
    lowest_index = sorted_entries[0][0] if sorted_entries else 0
    first_index = lowest_index if lowest_index in first_indexes else 0
    for expected_index, (index, name) in enumerate(sorted_entries, first_index):
        if index != expected_index:
            cause = (
                f"no label for index {expected_index}" if index > expected_index else f"index {index} twice"
            )
            raise UserError(
                f"{path} has {cause}, at {name!r}. Number the labels from 0, in the order of the outputs."
            )
    return [name for _, name in sorted_entries]
