"""Selects the reader for a label file, and adapts the readers of EcoTaxa exports and Camtrap DP packages."""

import re
from collections.abc import Iterator
from pathlib import Path

from taxastream.catalog.label_resolver import LabelResolver
from taxastream.review.label_readers.record import LabelRecord
from taxastream.review.label_readers.sheet import read_label_sheet
from taxastream.sources.archives import extract_and_list_files, is_archive
from taxastream.sources.files import find_files, format_source, read_file_head
from taxastream.sources.readers.camtrap_dp.frames import read_frames
from taxastream.sources.readers.camtrap_dp.tables import is_package_descriptor
from taxastream.sources.readers.ecotaxa.table import is_ecotaxa_table, read_objects

_AGOUTI_UPLOAD_PREFIX = re.compile(r"^\d{14}-")
_WILDLIFE_INSIGHTS_TABLE_NAME = re.compile(r"images(_\d+)*\.csv")


def read_label_records(path: Path, resolver: LabelResolver) -> Iterator[LabelRecord]:
    """Yield the records of `path`, which is a table, or a directory or archive of another program."""
    if path.is_dir() or is_archive(path):
        return _read_export_directory(path, resolver)
    [file] = find_files([path])
    descriptor_path = file.with_name("datapackage.json")
    # A package's observations name their frames only through its other tables.
    is_package_file = file.name.lower() in (descriptor_path.name, "observations.csv")
    if is_package_file and is_package_descriptor(descriptor_path):
        return _read_camtrap_package(descriptor_path)
    if "object_annotation_" in read_file_head(file).lower():
        return _read_ecotaxa_labels(path)
    return read_label_sheet(path, resolver)


def _read_export_directory(directory_or_archive: Path, resolver: LabelResolver) -> Iterator[LabelRecord]:
    for file in extract_and_list_files(directory_or_archive):
        if is_package_descriptor(file):
            yield from _read_camtrap_package(file)
        elif is_ecotaxa_table(file):
            yield from _read_ecotaxa_labels(file)
        elif _WILDLIFE_INSIGHTS_TABLE_NAME.fullmatch(file.name) and "wi_taxon_id" in read_file_head(file):
            yield from read_label_sheet(file, resolver)


def _read_ecotaxa_labels(table_path: Path) -> Iterator[LabelRecord]:
    for row, *_ in read_objects(table_path):
        if label := row.parse_validated_label():
            yield LabelRecord(
                file_position=f"{table_path.name}, line {row.line_number}",
                paths=(row["object id"],),
                labels=(label,),
                sample_id=row["sample id"] or None,
                image_id=row["object taxastream id"] or None,
            )


def _read_camtrap_package(descriptor_path: Path) -> Iterator[LabelRecord]:
    for frame in read_frames(descriptor_path):
        if not (frame.labels or frame.screenings):
            continue
        local_path = format_source(frame.file) if frame.file else ""
        candidate_paths = [local_path, frame.file_name, _AGOUTI_UPLOAD_PREFIX.sub("", frame.file_name)]
        yield LabelRecord(
            file_position=f"{descriptor_path.parent.name}, deployment {frame.deployment}",
            paths=tuple(dict.fromkeys(filter(None, candidate_paths))) or ("a medium without fileName",),
            labels=frame.labels,
            screenings=frame.screenings,
            image_id=frame.original_id,
            station=frame.deployment,
            capture_times=(frame.time,) if frame.time else (),
            is_from_camera_tool=True,
        )
