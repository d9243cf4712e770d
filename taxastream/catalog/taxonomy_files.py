"""Reads taxonomies: rank tables, Darwin Core taxon tables, WoRMS matches and iNaturalist categories."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from taxastream.core.logging import logger
from taxastream.core.text_files import read_text
from taxastream.errors import UserError
from taxastream.parsing.sheets import Sheet, is_blank, normalize_column_name, parse_boolean, read_sheet
from taxastream_taxonomy.lineages import (
    RANKS,
    Lineage,
    Taxonomy,
    get_finest_name,
    normalize_name,
    truncate_lineage,
)

_LABEL_COLUMNS = {"label", "labels", "folder", "category", "name", "scientificname", "taxon"}
_ACCEPTED_NAME_COLUMN = "scientificname accepted"
_SCIENTIFIC_NAME_COLUMNS = (_ACCEPTED_NAME_COLUMN, "scientificname", "name")
_MAX_REPORTED_LABELS = 30


def read_taxonomy_for_labels(path: Path, labels: Sequence[str]) -> Taxonomy:
    """Read only the entries of `labels`, and warn about those that the file lacks."""
    full_taxonomy = read_taxonomy(path, labels)
    taxonomy = full_taxonomy.select_labels(labels)
    missing_labels = [label for label in labels if label not in taxonomy.lineages]
    if not missing_labels:
        return taxonomy
    descriptions = []
    for label in missing_labels[:_MAX_REPORTED_LABELS]:
        similar_labels = full_taxonomy.find_similar_labels(label)
        descriptions.append(f"{label} (near: {', '.join(similar_labels)})" if similar_labels else label)
    listing = ", ".join(descriptions)
    if len(missing_labels) > _MAX_REPORTED_LABELS:
        listing += f" and {len(missing_labels) - _MAX_REPORTED_LABELS} more"
    logger.warning(f"{path} lacks {listing}. These labels get no related classes and no ranks.")
    return taxonomy


def read_taxonomy(path: Path, labels: Sequence[str]) -> Taxonomy:
    """Read all entries, keyed by the column that contains most of `labels`."""
    sheet = _read_taxonomy_sheet(path)
    label_keys = {normalize_name(label) for label in labels}
    label_index = _find_label_column(path, sheet, labels)
    label_column = None if label_index is None else sheet.header[label_index]
    lineages: dict[str, Lineage] = {}
    first_entries: dict[str, tuple[int, Lineage]] = {}
    non_living = set()
    for line_number, cells in sheet.rows:
        row = dict(zip(sheet.header, cells, strict=True))
        lineage = parse_lineage(row)
        label = get_finest_name(lineage) if label_index is None else cells[label_index]
        if not label:
            continue
        if label_column in RANKS:
            # A class that is named after a genus is not one of that genus's species.
            lineage = truncate_lineage(lineage, RANKS.index(label_column) + 1)
        label_key = normalize_name(label)
        first_line_number, first_lineage = first_entries.setdefault(label_key, (line_number, lineage))
        if first_lineage != lineage and label_key in label_keys:
            raise UserError(
                f"{path}: lines {first_line_number} and {line_number} give {label!r} different lineages. "
                "Keep one."
            )
        lineages[label] = lineage
        try:
            if not _parse_is_living(row.get("living", "")):
                non_living.add(label)
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}, living: {error}.") from error
    return Taxonomy(_fill_missing_ancestors(lineages), frozenset(non_living))


def parse_lineage(row: Mapping[str, str]) -> Lineage:
    """Build a lineage from a row's rank columns, completed by its scientific name."""
    names = {rank: _parse_taxon_name(row.get(rank, "")) for rank in RANKS}
    scientific_name_cell = next(filter(None, map(row.get, _SCIENTIFIC_NAME_COLUMNS)), "")
    scientific_name = _parse_taxon_name(scientific_name_cell) or ""
    stated_rank = normalize_name(row.get("taxonrank", ""))
    if scientific_name and stated_rank in RANKS[:-1]:
        names[stated_rank] = names[stated_rank] or scientific_name.split()[0]
    elif _ACCEPTED_NAME_COLUMN in row and " " in scientific_name:
        names["genus"] = names["genus"] or scientific_name.split()[0]

    genus = names["genus"]
    species = names["species"]
    if genus and not species and scientific_name.startswith(f"{genus} ") and stated_rank != "genus":
        species = " ".join(scientific_name.split()[:2])
    if genus and species and " " not in species:
        species = f"{genus} {species.lower()}"
    names["species"] = None if species and species.endswith((" sp", " spp")) else species
    return tuple(names.values())


def _read_taxonomy_sheet(path: Path) -> Sheet:
    text = read_text(path)
    if text.lstrip().startswith(("[", "{")):
        return _parse_inaturalist_categories(path, text)
    return read_sheet(path, _is_header_row, f"a column of labels and ranks such as {', '.join(RANKS[3:6])}")


def _is_header_row(cells: list[str]) -> bool:
    has_taxon_column = any(cell in RANKS or cell == _ACCEPTED_NAME_COLUMN for cell in cells)
    return has_taxon_column and sum(map(bool, cells)) > 1


def _parse_inaturalist_categories(path: Path, text: str) -> Sheet:
    try:
        document = json.loads(text)
        categories = document["categories"] if isinstance(document, dict) else document
        keys = list(dict.fromkeys(key for category in categories for key in category))
        rows = [[str(category.get(key, "")) for key in keys] for category in categories]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} is not a list of iNaturalist categories ({error}). "
            "Pass categories.json or a CSV of ranks."
        ) from error
    return Sheet([normalize_name(key) for key in keys], list(enumerate(rows, start=1)))


def _find_label_column(path: Path, sheet: Sheet, labels: Sequence[str]) -> int | None:
    """Return the index of the column with most of `labels`, or None if that is each row's finest taxon."""
    label_keys = {normalize_name(label) for label in labels}

    def count_matching_labels(column_index: int | None) -> int:
        if column_index is None:
            rows = (dict(zip(sheet.header, cells, strict=True)) for _, cells in sheet.rows)
            names = [get_finest_name(parse_lineage(row)) for row in rows]
        else:
            names = [cells[column_index] for _, cells in sheet.rows]
        return len(label_keys.intersection(map(normalize_name, names)))

    rank_indices = [index for index, name in enumerate(sheet.header) if name in RANKS]
    other_indices = [index for index, name in enumerate(sheet.header) if name not in RANKS]
    other_indices.sort(key=lambda index: normalize_column_name(sheet.header[index]) not in _LABEL_COLUMNS)
    # A tie goes to the first candidate.
    candidates = [*other_indices, None, *reversed(rank_indices)]
    match_counts = {candidate: count_matching_labels(candidate) for candidate in candidates}
    best_candidate = max(match_counts, key=match_counts.__getitem__)
    if not match_counts[best_candidate]:
        raise UserError(
            f"No column of {path} holds the labels, such as {labels[0]!r}. "
            "Add a column named label that spells them."
        )
    return best_candidate


def _parse_taxon_name(cell: str) -> str | None:
    name = normalize_name(cell).rstrip(".")
    return None if is_blank(name) else name.capitalize()


def _parse_is_living(cell: str) -> bool:
    """Parse a cell of the column `living`. A blank one means living."""
    value = normalize_name(cell)
    if value in ("living", "non living"):
        return value == "living"
    return is_blank(cell) or parse_boolean(cell)


def _fill_missing_ancestors(lineages: dict[str, Lineage]) -> dict[str, Lineage]:
    """Fill blank upper ranks from other rows of the same taxon, where those rows agree."""
    ancestors_by_node: dict[tuple[int, str], set[Lineage]] = defaultdict(set)
    for lineage in lineages.values():
        for depth, name in enumerate(lineage):
            if name:
                ancestors_by_node[depth, name].add(lineage[:depth])

    def complete_lineage(lineage: Lineage) -> Lineage:
        names = list(lineage)
        for depth in reversed(range(len(names))):
            name = names[depth]
            if not name or None not in names[:depth]:
                continue
            candidates = [
                ancestors
                for ancestors in ancestors_by_node[depth, name]
                if _are_lineages_compatible(ancestors, names)
            ]
            for ancestor_depth in range(depth):
                ancestor_names = {ancestors[ancestor_depth] for ancestors in candidates} - {None}
                if len(ancestor_names) == 1:
                    names[ancestor_depth] = ancestor_names.pop()
        return tuple(names)

    completed_lineages = {lineage: complete_lineage(lineage) for lineage in set(lineages.values())}
    return {label: completed_lineages[lineage] for label, lineage in lineages.items()}


def _are_lineages_compatible(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """Return whether they agree at every rank that both name."""
    return all(left == right for left, right in zip(first, second, strict=False) if left and right)
