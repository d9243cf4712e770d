"""Summarizes the positions of a sample's objects, which may lie along a track, as a centre and a radius."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from taxastream.domain.plausibility import POSITION, find_position_problem, format_warning
from taxastream.domain.records import SampleRecord
from taxastream.parsing.cells import parse_degrees
from taxastream.sources.readers.ecotaxa.table import EcoTaxaRow

_EARTH_RADIUS_M = 6_371_000


class _Position(NamedTuple):
    latitude: float
    longitude: float


def add_track_position(sample: SampleRecord, rows: list[EcoTaxaRow]) -> SampleRecord:
    """Return `sample` at the centre of its objects' positions, with a radius that covers its whole track."""
    cell_pairs = {(row["object lat"], row["object lon"]) for row in rows} - {("", "")}
    if not cell_pairs:
        return sample
    positions = _parse_valid_positions(cell_pairs)
    if not positions:
        latitude, longitude = min(cell_pairs)
        problem = f"object_lat {latitude!r} and object_lon {longitude!r} are a placeholder or unreadable"
        return replace(sample, warnings=(*sample.warnings, format_warning(POSITION, problem)))
    centre = _compute_bounding_box_centre(positions)
    end_positions = _parse_valid_positions({(row["object lat end"], row["object lon end"]) for row in rows})
    radius_m = max(_compute_distance_m(centre, position) for position in positions | end_positions)
    return replace(
        sample,
        latitude=centre.latitude,
        longitude=centre.longitude,
        coordinate_uncertainty_m=float(math.ceil(radius_m)) or None,
    )


def _parse_valid_positions(cell_pairs: Iterable[tuple[str, str]]) -> set[_Position]:
    positions = set()
    for latitude_cell, longitude_cell in cell_pairs:
        try:
            latitude = parse_degrees(latitude_cell)
            longitude = parse_degrees(longitude_cell)
        except ValueError:
            continue
        # Some platforms count degrees east up to 360.
        if 180 < longitude < 360:
            longitude -= 360
        if not find_position_problem(latitude, longitude):
            positions.add(_Position(latitude, longitude))
    return positions


def _compute_bounding_box_centre(positions: Collection[_Position]) -> _Position:
    """The box may cross the antimeridian. A mean would be biased towards the densest part of the track."""
    reference = min(positions)
    if len(positions) == 1:
        return reference
    latitudes = [position.latitude for position in positions]
    longitude_offsets = [_wrap_longitude(position.longitude - reference.longitude) for position in positions]
    latitude = (min(latitudes) + max(latitudes)) / 2
    longitude = _wrap_longitude(reference.longitude + (min(longitude_offsets) + max(longitude_offsets)) / 2)
    return _Position(round(latitude, 7), round(longitude, 7))


def _compute_distance_m(first: _Position, second: _Position) -> float:
    """Return the great-circle distance."""
    chord_length = math.dist(_convert_to_unit_vector(first), _convert_to_unit_vector(second))
    return 2 * _EARTH_RADIUS_M * math.asin(min(1, chord_length / 2))


def _wrap_longitude(degrees: float) -> float:
    return (degrees + 180) % 360 - 180


def _convert_to_unit_vector(position: _Position) -> tuple[float, float, float]:
    latitude_rad, longitude_rad = map(math.radians, position)
    return (
        math.cos(latitude_rad) * math.cos(longitude_rad),
        math.cos(latitude_rad) * math.sin(longitude_rad),
        math.sin(latitude_rad),
    )
