"""Reads and validates the user's labelled images and taxonomy, before any slow work starts."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field

from taxastream.catalog.taxonomy_files import read_taxonomy_for_labels
from taxastream.core.logging import warn_with_examples
from taxastream.core.toml_files import StrictModel
from taxastream.domain.label_kinds import infer_label_kind
from taxastream.errors import UserError
from taxastream.media.preprocessing import Preprocessing
from taxastream.models.layout import ModelVersion
from taxastream.parsing.cells import clean_name
from taxastream.parsing.sheets import LABEL_ALIASES, PATH_ALIASES, find_columns, read_sheet
from taxastream.sources.archives import extract_and_list_files, is_archive
from taxastream.sources.files import IMAGE_SUFFIXES, find_file, find_images, is_system_name
from taxastream.training.examples import Example
from taxastream.training.readers.annotations import (
    ANNOTATION_FORMATS_TEXT,
    is_annotation_file,
    read_annotated_examples,
)
from taxastream_taxonomy.lineages import NO_LINEAGE, Taxonomy, normalize_name

_SHEET_COLUMNS = {"path": PATH_ALIASES, "label": LABEL_ALIASES}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


class TrainingOrigin(StrictModel):
    """The data and recipe of a model name's first version, which retraining starts from.

    The fields are the keys of `origin.json`.
    """

    data: list[Path] = Field(default_factory=list)
    validation: Path | None = None
    boxes: bool = False
    recipe: dict[str, Any] | None = None
    former_classes: dict[str, list[str]] = Field(default_factory=dict)
    """By class that the library no longer has, the classes that hold its images, largest first."""


@dataclass(frozen=True)
class TrainingInputs:
    train: Sequence[Example]
    validation: Sequence[Example] = ()
    """If empty, a part of `train` is held out."""
    validation_origin: str = "given"
    """How `validation` was chosen."""
    pseudo_labelled: Sequence[Example] = ()
    """Unlabelled images with predicted labels. They are trained on, and never validate."""
    related: Sequence[Example] = ()
    """A larger data set with its own classes, for a recipe's `related` stage."""
    taxonomy: Taxonomy | None = None
    footer_px: int | None = None
    preprocessing: Preprocessing | None = None
    """By default, it is inferred from `train`."""
    origin: TrainingOrigin = field(default_factory=TrainingOrigin)
    parent: ModelVersion | None = None
    """The version whose weights and preprocessing are inherited."""


def read_training_inputs(
    data_paths: Sequence[Path],
    taxonomy_path: Path | None = None,
    validation_path: Path | None = None,
    related_path: Path | None = None,
    *,
    include_boxes: bool = False,
    footer_px: int | None = None,
    is_partial: bool = False,
) -> TrainingInputs:
    """Read the files of a run. With `is_partial`, more images will be added, so any number will do."""
    train_examples = read_examples(*data_paths, include_boxes=include_boxes)
    labels = sorted({example.label for example in train_examples})
    if len(labels) < 2 and not is_partial:
        raise UserError(
            f"{data_paths[0]} has only the class {labels[0]}. "
            "Give a directory with one subdirectory per class, and at least two classes."
        )
    taxonomy = read_taxonomy_for_labels(taxonomy_path, labels) if taxonomy_path else None
    return TrainingInputs(
        train=train_examples,
        validation=read_examples(validation_path, include_boxes=include_boxes) if validation_path else (),
        related=read_examples(related_path) if related_path else (),
        taxonomy=_add_non_living_labels(taxonomy, train_examples),
        footer_px=footer_px,
        origin=TrainingOrigin(
            data=[path.absolute() for path in data_paths],
            validation=validation_path.absolute() if validation_path else None,
            boxes=include_boxes,
        ),
    )


def read_examples(*source_paths: Path, include_boxes: bool = False) -> list[Example]:
    """Read labelled images from class directories, zips, CSVs of path and label, or annotation files."""
    examples: list[Example] = []
    for source_path in source_paths:
        if not source_path.exists():
            raise UserError(f"There is no directory or file at {source_path}. Check the path.")
        source_examples = list(_read_source_examples(source_path, include_boxes=include_boxes))
        if not source_examples:
            raise UserError(
                f"{source_path} holds no labelled images. Give a directory with one subdirectory of images "
                f"per class, a CSV with the columns path and label, {ANNOTATION_FORMATS_TEXT}."
            )
        if all(normalize_name(example.label) in _SPLIT_NAMES for example in source_examples):
            raise UserError(
                f"{source_path} holds splits, not classes. "
                f"Give one of its subdirectories, such as {source_path / source_examples[-1].label}."
            )
        examples += source_examples
    return unify_label_spellings(examples)


def _add_non_living_labels(taxonomy: Taxonomy | None, examples: Iterable[Example]) -> Taxonomy | None:
    """Return `taxonomy` extended by the labels whose annotated hierarchy marks them as non-living."""
    label_hierarchies = {(example.label, example.hierarchy) for example in examples if example.hierarchy}
    non_living_labels = {
        label for label, hierarchy in label_hierarchies if infer_label_kind(label, hierarchy) == "non-living"
    }
    if not non_living_labels:
        return taxonomy
    taxonomy = taxonomy or Taxonomy({})
    lineages = {**dict.fromkeys(non_living_labels, NO_LINEAGE), **taxonomy.lineages}
    return Taxonomy(lineages, taxonomy.non_living | non_living_labels)


def unify_label_spellings(examples: Sequence[Example]) -> list[Example]:
    """Give labels such as Daphnia and daphnia one spelling: the first in sorted order."""
    spellings = sorted({example.label for example in examples})
    canonical_by_key: dict[str, str] = {}
    canonical_by_spelling = {}
    for spelling in spellings:
        canonical_by_spelling[spelling] = canonical_by_key.setdefault(
            normalize_name(spelling), clean_name(spelling)
        )
    return [replace(example, label=canonical_by_spelling[example.label]) for example in examples]


def _read_source_examples(source_path: Path, *, include_boxes: bool) -> Iterable[Example]:
    """Detect the format of one directory, zip or file, and read its examples."""
    is_zip = is_archive(source_path) and source_path.is_file()
    is_directory = source_path.is_dir()
    files = extract_and_list_files(source_path) if is_zip or is_directory else [source_path.absolute()]
    # Annotation files take precedence, because an export may name its directories by unvalidated predictions.
    if annotation_paths := list(filter(is_annotation_file, files)):
        return chain.from_iterable(
            read_annotated_examples(path, include_boxes=include_boxes) for path in annotation_paths
        )
    if is_directory:
        return _read_class_directories(source_path)
    if not is_zip:
        return _read_label_sheet(source_path)
    if not files:
        return ()
    return _read_class_directories(Path(os.path.commonpath([file.parent for file in files])))


def _read_class_directories(root: Path) -> Iterator[Example]:
    """Yield the images under each subdirectory of `root`, labelled with that subdirectory's name."""
    entries = sorted(root.iterdir())
    if any(entry.is_dir() for entry in entries):
        unlabelled_paths = [
            str(entry)
            for entry in entries
            if entry.suffix.lower() in IMAGE_SUFFIXES and not is_system_name(entry.name)
        ]
        warn_with_examples(unlabelled_paths, "files are in no class directory, and are skipped")
    for entry in entries:
        if entry.is_dir() and not is_system_name(entry.name):
            yield from (Example(path, entry.name) for path in find_images(entry))


def _read_label_sheet(sheet_path: Path) -> Iterator[Example]:
    """Yield an example for each row of a CSV with the columns path and label."""
    sheet = read_sheet(
        sheet_path,
        lambda header: len(find_columns(header, _SHEET_COLUMNS)) == len(_SHEET_COLUMNS),
        "the columns path and label",
    )
    base_directory = sheet_path.absolute().parent
    columns = find_columns(sheet.header, _SHEET_COLUMNS)
    rank_columns = find_columns(sheet.header, {"genus": "genus", "species": "species"})
    is_label_an_epithet = "genus" in rank_columns and rank_columns.get("species") == columns["label"]
    for line_number, cells in sheet.rows:
        path_text = cells[columns["path"]]
        label = cells[columns["label"]]
        genus = cells[rank_columns["genus"]] if is_label_an_epithet else ""
        # An epithet alone, such as `pardus`, is not a name, and several genera may share it.
        if genus and len(label.split()) == 1:
            label = f"{genus.capitalize()} {label.lower()}"
        if not (path_text and label):
            raise UserError(
                f"{sheet_path}, line {line_number} lacks a path or a label. Fill it in or remove the row."
            )
        image_path = find_file(base_directory, path_text)
        if image_path is None:
            raise UserError(
                f"{sheet_path}, line {line_number}: there is no file {path_text}. "
                "Give its path relative to the CSV's directory, in the file's exact letter case."
            )
        yield Example(image_path, label)
