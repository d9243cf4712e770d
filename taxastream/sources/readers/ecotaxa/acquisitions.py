"""What an EcoTaxa table states about an acquisition: its volume, pixel size and completeness."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from taxastream.domain.plausibility import MAX_REJECTED_SHARE, count_missing_numbers, format_warning
from taxastream.domain.records import SampleRecord
from taxastream.sources.readers.ecotaxa.table import MILLILITRES_PER_UNIT, EcoTaxaRow
from taxastream.sources.readers.ifcb.names import IMAGE_NAME as IFCB_IMAGE_NAME

_IMAGED_VOLUME_COLUMNS = ("acq imaged volume", "acq fluid volume imaged")
_CONCENTRATE_COLUMNS = ("sample concentrated sample volume", "sample conc vol ml")
_WATER_COLUMNS = ("sample tot vol", "sample total volume", "sample initial col vol m3")
_SHARE_COLUMNS = (
    "acq sub part",
    "sample dilution factor",
    *_IMAGED_VOLUME_COLUMNS,
    *_CONCENTRATE_COLUMNS,
    "sample volconc",
)
# Rounding by a spreadsheet is not a disagreement.
_ROUNDING_TOLERANCE = 1e-3
# No plankton imager resolves this finely, so a smaller number is in millimetres.
_MIN_PIXEL_SIZE_UM = 0.2
# A longer number is a date or a timestamp.
_NUMBERED_ID = re.compile(r"(?P<prefix>.*)[_-](?P<number>\d{1,6})(?:\.(?i:jpe?g|png))?", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class _RowVolume:
    """The fields of a `SampleRecord` according to one row. A missing factor leaves `imaged_share` None."""

    volume_ml: float | None
    volume_method: str
    fraction: str | None
    imaged_share: float | None


def read_pixel_size_um(row: EcoTaxaRow) -> float | None:
    if pixel_size_mm := row.parse_positive_number("process particle pixel size mm"):
        return 1000 * pixel_size_mm
    if pixel_size := row.parse_positive_number("process pixel", "acq pixel"):
        if _is_from_uvp(row):
            # A UVP5 gives millimetres, and a UVP6 micrometres.
            is_in_mm = pixel_size < 1
        else:
            is_instrument_known = row["acq instrument"] or row.parse_positive_number(*_IMAGED_VOLUME_COLUMNS)
            is_in_mm = not is_instrument_known and pixel_size < _MIN_PIXEL_SIZE_UM
        return 1000 * pixel_size if is_in_mm else pixel_size
    pixels_per_um = row.parse_positive_number("acq resolution pixels per micron")
    return 1 / pixels_per_um if pixels_per_um else None


def _is_from_uvp(row: EcoTaxaRow) -> bool:
    """Many UVP5 tables do not name their instrument, but have its volume per frame or its calibration."""
    is_named = any(row[column].lower().startswith("uvp") for column in ("acq instrument", "acq id"))
    return is_named or bool(row["acq volimage"] or row["acq aa"])


def add_volume(sample: SampleRecord, rows: list[EcoTaxaRow]) -> SampleRecord:
    """Return `sample` with the volume and the imaged share on which all `rows` agree, or with warnings."""
    # Parsing every row would slow the reading of a large table, whose rows nearly always repeat each other.
    columns = (*_WATER_COLUMNS, *_SHARE_COLUMNS)
    distinct_rows = {tuple(map(row.cells.get, columns)): row for row in rows}.values()
    row_volumes = [_read_row_volume(row) for row in distinct_rows]
    volume_ml, volume_problem = _reconcile_values(
        [row_volume.volume_ml for row_volume in row_volumes], distinct_rows, _WATER_COLUMNS
    )
    imaged_share, share_problem = _reconcile_values(
        [row_volume.imaged_share for row_volume in row_volumes], distinct_rows, _SHARE_COLUMNS
    )
    problems = {"volume_ml": volume_problem, "imaged_share": share_problem}
    warnings = [format_warning(subject, problem) for subject, problem in problems.items() if problem]
    volume_methods = (row_volume.volume_method for row_volume in row_volumes if row_volume.volume_ml)
    return replace(
        sample,
        volume_ml=volume_ml,
        volume_method=next(volume_methods) if volume_ml else None,
        fraction=row_volumes[0].fraction,
        imaged_share=imaged_share,
        warnings=(*sample.warnings, *warnings),
    )


def _reconcile_values(
    row_values: list[float | None], rows: Collection[EcoTaxaRow], source_columns: tuple[str, ...]
) -> tuple[float | None, str | None]:
    """Return (agreed value, problem). Both are None if `rows` simply do not give the value."""
    values = [value for value in row_values if value is not None]
    if values:
        if math.isclose(min(values), max(values), rel_tol=_ROUNDING_TOLERANCE):
            return max(values), None
        return None, "the rows of one acquisition give different values"
    for row in rows:
        for column in source_columns:
            if row[column] and not row.parse_positive_number(column):
                cell_description = f"{column.replace(' ', '_')} is {row[column]!r}"
                return None, f"{cell_description}, which is a placeholder, ambiguous or not a positive number"
    return None, None


def _read_row_volume(row: EcoTaxaRow) -> _RowVolume:
    imaged_ml = row.parse_positive_number(*_IMAGED_VOLUME_COLUMNS, default_unit="ml")
    return _read_flow_imager_volume(row, imaged_ml) if imaged_ml else _read_scanner_volume(row)


def _read_scanner_volume(row: EcoTaxaRow) -> _RowVolume:
    """A scanner such as the ZooScan images one of several equal parts of a net's catch."""
    part_count = row.parse_positive_number("acq sub part")
    unit = row["sample tot vol unit"].lower() or "m3"
    is_unit_known = unit in MILLILITRES_PER_UNIT
    return _RowVolume(
        volume_ml=row.parse_positive_number("sample tot vol", default_unit=unit) if is_unit_known else None,
        volume_method="sample_tot_vol",
        fraction=row["acq id"] or None,
        imaged_share=1 / part_count if part_count else None,
    )


def _read_flow_imager_volume(row: EcoTaxaRow, imaged_ml: float) -> _RowVolume:
    """A flow imager such as the PlanktoScope images `imaged_ml` of a concentrate."""
    # sample_volconc is the concentrate's volume, except in FlowCam projects that have sample_conc_vol_ml.
    if row["sample conc vol ml"]:
        concentrate_ml = row.parse_positive_number(*_CONCENTRATE_COLUMNS, default_unit="ml")
        dilution_column = "sample volconc"
    else:
        concentrate_ml = row.parse_positive_number(*_CONCENTRATE_COLUMNS, "sample volconc", default_unit="ml")
        dilution_column = "sample dilution factor"
    dilution = row.parse_positive_number(dilution_column) if row[dilution_column] else 1

    frame_count = row.parse_positive_number("acq raw image total")
    processed_frame_count = row.parse_positive_number("process nb images")
    if frame_count and processed_frame_count:
        imaged_ml *= min(1, processed_frame_count / frame_count)
    volume_ml = row.parse_positive_number("sample total volume", default_unit="l")
    return _RowVolume(
        volume_ml=volume_ml or row.parse_positive_number("sample initial col vol m3", default_unit="m3"),
        volume_method="collected volume",
        fraction=f"{row['acq min esd']}-{row['acq max esd']}".strip("-") or None,
        imaged_share=imaged_ml * dilution / concentrate_ml if concentrate_ml and dilution else None,
    )


class SubsetDetector:
    """Detects a filtered export by the gaps in its object numbers.

    A scan, a run or a frame numbers its objects in sequence, after a common prefix. The whole table is
    considered, because one sequence may span several acquisitions.
    """

    def __init__(self, table_rows: Iterable[EcoTaxaRow]) -> None:
        self._numbers_by_prefix: dict[str, set[int]] = defaultdict(set)
        for row in table_rows:
            if match := _NUMBERED_ID.fullmatch(row["object id"]):
                self._numbers_by_prefix[match["prefix"]].add(int(match["number"]))

    def find_subset_evidence(self, acquisition_rows: list[EcoTaxaRow]) -> str | None:
        """Return why `acquisition_rows` are only some of the acquisition's objects, or None."""
        first_row = acquisition_rows[0]
        if first_row["sample is subset"].lower() == "true":
            return "the table says so in sample_is_subset"
        # An IFCB also numbers the triggers that gave no image.
        if IFCB_IMAGE_NAME.match(first_row["object id"]):
            return None
        matches = (_NUMBERED_ID.fullmatch(row["object id"]) for row in acquisition_rows)
        prefixes = {match["prefix"] for match in matches if match}
        sample_id = first_row["sample id"]
        is_numbered_per_sample = bool(sample_id) and all(sample_id in prefix for prefix in prefixes)
        # A UVP6 numbers every particle of a frame, and keeps images of only the large ones.
        if _is_from_uvp(first_row) and not is_numbered_per_sample:
            return None
        missing_count = 0
        for prefix in prefixes:
            numbers = self._numbers_by_prefix[prefix]
            if is_numbered_per_sample or len(prefixes) > 1:
                missing_count += count_missing_numbers(numbers)
            else:
                # The sequence may have begun in another table.
                missing_count += max(numbers) - min(numbers) + 1 - len(numbers)
        # A taxastream export lacks a sample's rejected images, and its weights compensate for them.
        tolerated_share = MAX_REJECTED_SHARE if first_row["object taxastream id"] else 0
        if missing_count > tolerated_share * (len(acquisition_rows) + missing_count):
            return f"the table lacks at least {missing_count:,} object numbers, so it is a filtered export"
        return None
