"""Reads an EcoTaxa table with its images. Each acquisition, or each depth layer of one, is a sample."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from taxastream.domain.identity_policy import IdentityPolicy
from taxastream.domain.image_id import ImageId
from taxastream.domain.plausibility import format_warning
from taxastream.domain.records import Record, SampleRecord, assume_utc
from taxastream.sources.files import format_source, read_image_file
from taxastream.sources.readers.base import BundleReader
from taxastream.sources.readers.ecotaxa.acquisitions import SubsetDetector, add_volume, read_pixel_size_um
from taxastream.sources.readers.ecotaxa.positions import add_track_position
from taxastream.sources.readers.ecotaxa.table import EcoTaxaRow, is_ecotaxa_table, read_objects

INSTRUMENT = "ecotaxa"
_LAYER_THICKNESS_M = 5
_MAX_INSTRUMENT_NAME_LENGTH = 40


class EcoTaxaReader(BundleReader):
    """The bundle path is that of the table."""

    instrument = INSTRUMENT
    identity_policy = IdentityPolicy(is_record_time_in_id=False, has_loose_files=True)
    has_object_numbers = True

    def find_bundle_path(self, file: Path) -> Path | None:
        return file if is_ecotaxa_table(file) else None

    def list_member_files(self, bundle_path: Path) -> set[Path]:
        return {
            row.find_image() or bundle_path.parent / row["img file name"]
            for object_rows in read_objects(bundle_path)
            for row in object_rows
        }

    def read_records(self, bundle_path: Path, deployment: str) -> Iterator[Record]:
        main_rows = [object_rows[0] for object_rows in read_objects(bundle_path)]
        rows_by_acquisition = defaultdict(list)
        for row in main_rows:
            rows_by_acquisition[row["sample id"], row["acq id"]].append(row)
        subset_detector = SubsetDetector(main_rows)
        for acquisition_rows in rows_by_acquisition.values():
            acquisition = _build_acquisition_sample(acquisition_rows, deployment, subset_detector)
            for sample, sample_rows in _split_into_depth_layers(acquisition, acquisition_rows):
                yield from _read_sample_and_images(sample, sample_rows)


def _build_acquisition_sample(
    rows: list[EcoTaxaRow], deployment: str, subset_detector: SubsetDetector
) -> SampleRecord:
    first_row = rows[0]
    acquisition_id = first_row["acq id"]
    haul = first_row["sample id"] or acquisition_id or first_row.table_path.name.partition(".")[0]
    sample = SampleRecord(
        deployment,
        sample_id=haul if acquisition_id in ("", haul) else f"{haul}/{acquisition_id}",
        instrument=first_row["acq instrument"].lower()[:_MAX_INSTRUMENT_NAME_LENGTH] or INSTRUMENT,
        source=format_source(first_row.table_path),
        haul=haul,
        pixel_um=read_pixel_size_um(first_row),
    )
    sample = add_volume(sample, rows)
    if subset_evidence := subset_detector.find_subset_evidence(rows):
        warning = format_warning("is_subset", subset_evidence)
        return replace(sample, is_subset=True, warnings=(*sample.warnings, warning))
    return sample


def _split_into_depth_layers(
    acquisition: SampleRecord, rows: list[EcoTaxaRow]
) -> Iterator[tuple[SampleRecord, list[EcoTaxaRow]]]:
    """Yield each layer of a profile with its rows, or `acquisition` alone if it has one depth range."""
    depth_ranges = [row.parse_depth_range_m() for row in rows]
    is_profiler = (acquisition.instrument or "").startswith("uvp")
    if len(set(depth_ranges)) == 1 and not is_profiler:
        top_m, bottom_m = depth_ranges[0]
        yield replace(acquisition, depth_min_m=top_m, depth_max_m=bottom_m), rows
        return
    rows_by_layer = defaultdict(list)
    for row, (top_m, bottom_m) in zip(rows, depth_ranges, strict=True):
        if top_m is not None and bottom_m in (None, top_m):
            top_m = top_m // _LAYER_THICKNESS_M * _LAYER_THICKNESS_M
            bottom_m = top_m + _LAYER_THICKNESS_M
        rows_by_layer[top_m, bottom_m].append(row)
    for (top_m, bottom_m), layer_rows in rows_by_layer.items():
        id_suffix = "" if top_m is None else f"/{top_m:g}-{bottom_m:g} m"
        layer = replace(
            acquisition,
            sample_id=acquisition.sample_id + id_suffix,
            depth_min_m=top_m,
            depth_max_m=bottom_m,
            # The table does not give the volume of a single layer.
            volume_ml=None,
            volume_method=None,
        )
        yield layer, layer_rows


def _read_sample_and_images(sample: SampleRecord, rows: list[EcoTaxaRow]) -> Iterator[Record]:
    """Yield `sample` with the position, times and count of its `rows`, and then each image that exists."""
    original_ids = [ImageId.parse(row["object taxastream id"]) for row in rows]
    image_files = [row.find_image() for row in rows]
    times = [row.parse_timestamp() for row in rows]
    yield replace(
        add_track_position(sample, rows),
        original_id=next(filter(None, original_ids), None),
        expected_images=len(rows),
        started_at=min(filter(None, times), key=assume_utc, default=None),
        ended_at=max(filter(None, times), key=assume_utc, default=None),
        flag=None if all(image_files) else "missing file",
    )
    for row, image_file, time, original_id in zip(rows, image_files, times, original_ids, strict=True):
        if not image_file:
            continue
        area_px = row.parse_positive_number("object area")
        depths_m = [depth_m for depth_m in row.parse_depth_range_m() if depth_m is not None]
        label = row.parse_validated_label()
        yield replace(
            read_image_file(image_file, sample.deployment),
            source=row["object id"],
            time=time,
            sample_id=sample.sample_id,
            instrument=INSTRUMENT,
            object_number=row["object id"],
            depth_m=sum(depths_m) / len(depths_m) if depths_m else None,
            diameter_px=2 * math.sqrt(area_px / math.pi) if area_px else None,
            labels=(label,) if label else (),
            original_id=original_id,
        )
