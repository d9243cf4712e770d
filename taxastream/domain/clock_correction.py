"""Converts an instrument's clock readings to UTC, both for new rows and for stored ones."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from taxastream.domain.deployment import Deployment, Deployments


def apply_clock_corrections(rows: pa.Table, time_column: str, deployments: Deployments) -> pa.Table:
    """Set `time_column` from `clock_time`, with the UTC offset and corrections of each row's deployment."""
    readings = rows["clock_time"].to_numpy()
    has_zone = rows["clock_has_zone"].fill_null(True).to_numpy()
    utc_times = readings.copy()
    for name in deployments.keys() & set(rows["deployment"].unique().to_pylist()):
        mask = pc.equal(rows["deployment"], name).to_numpy()
        utc_times[mask] = _convert_readings_to_utc(readings[mask], has_zone[mask], deployments[name])
    column_index = rows.schema.get_field_index(time_column)
    field = rows.schema.field(time_column)
    return rows.set_column(column_index, field, pa.array(utc_times, field.type))


def _convert_readings_to_utc(
    readings: np.ndarray, has_zone: np.ndarray, deployment: Deployment
) -> np.ndarray:
    """`readings` is (rows,) datetime64: UTC where `has_zone`, and local time elsewhere."""
    utc_offset = np.timedelta64(deployment.offset)
    local_times = np.where(has_zone, readings + utc_offset, readings)
    corrected_times = local_times.copy()
    for correction in deployment.clock_fixes:
        start = np.datetime64(correction.start or datetime.min)
        end = np.datetime64(correction.end or datetime.max)
        is_covered = (start <= local_times) & (local_times < end)
        shift = np.timedelta64(round(correction.shift_s * 1e6), "us")
        corrected_times[is_covered] = local_times[is_covered] + shift
    return corrected_times - utc_offset
