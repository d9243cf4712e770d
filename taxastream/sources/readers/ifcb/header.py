"""A bin's `.hdr` file, and the volume, flag and position that follow from it and from the triggers."""

import math
import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from taxastream.core.text_files import read_limited_bytes
from taxastream.domain.plausibility import format_warning
from taxastream.domain.records import SampleFlag, SampleRecord
from taxastream.parsing.cells import parse_number
from taxastream.sources.readers.ifcb.adc import AdcTable
from taxastream.sources.readers.ifcb.clocks import (
    RunClocks,
    estimate_new_style_clocks,
    estimate_old_style_clocks,
)

_NOMINAL_FLOW_ML_PER_S = 0.25 / 60
_STANDARD_SYRINGE_ML = 5.0
_SYRINGE_KEYS = ("syringesize", "syringesamplevolume", "altsyringesamplevolume")
# The pump runs on briefly after the nominal volume: a real 5 ml bin has 5.08 ml.
_SYRINGE_MARGIN = 1.1
_FINISHED_RUN_SHARE = 0.95
_MIN_RUN_S = 60
_MAX_GPS_FIX_AGE = timedelta(minutes=30)
_CLOCK_TOLERANCE_SHARE = 0.02
_MAX_CORRUPT_LINES = 5
# This many mean intervals without a trigger do not happen by chance.
_MAX_QUIET_INTERVALS = 20
_IFCB5_UPGRADE_TIME = datetime(2015, 6, 1, tzinfo=UTC)
_EARLY_FORMAT_CLOCKS = re.compile(
    r"run time\s*=\s*(?P<runtime>\S+?)\s*s\W+inhibit time\s*=\s*(?P<inhibittime>\S+?)\s*s", re.IGNORECASE
)


@dataclass(frozen=True)
class BinHeader:
    values: dict[str, str] = field(default_factory=dict)
    """By lower-case key."""
    has_final_newline: bool = False

    def get_number(self, key: str) -> float:
        """Return NaN if the value is missing or invalid."""
        try:
            return parse_number(self.values.get(key, ""))
        except ValueError:
            return math.nan

    def is_enabled(self, key: str) -> bool:
        return self.values.get(key, "").lower() in ("1", "true")

    @property
    def flow_factor(self) -> float:
        factor = self.get_number("runfastfactor")
        return factor if self.is_enabled("runsamplefast") and factor > 0 else 1

    @property
    def syringe_ml(self) -> float:
        volumes_ml = map(self.get_number, _SYRINGE_KEYS)
        return max((volume_ml for volume_ml in volumes_ml if volume_ml > 0), default=_STANDARD_SYRINGE_ML)

    @property
    def declared_target_count(self) -> int:
        count_text = self.values.get("roicount", "")
        return int(count_text) if count_text.isdecimal() else 0

    @property
    def is_bead_run(self) -> bool:
        """Whether the instrument ran calibration beads instead of water."""
        run_types = f"{self.values.get('runtype')} {self.values.get('sampletype')}"
        return "bead" in run_types.lower() or self.is_enabled("runbeads")


def read_bin_header(header_file: Path) -> BinHeader:
    text = read_limited_bytes(header_file).decode("latin-1")
    split_lines = (line.partition(":") for line in text.splitlines() if line.strip())
    values = {key.strip().lower(): value.strip() for key, _, value in split_lines}
    if "runtime" not in values and (clocks_match := _EARLY_FORMAT_CLOCKS.search(text)):
        values |= clocks_match.groupdict()
    return BinHeader(values, has_final_newline=text.endswith("\n"))


def is_run_finished(header: BinHeader, adc_table: AdcTable) -> bool:
    """Return whether the run has ended, so that the bin's files will not grow."""
    if adc_table.is_old_style:
        return bool(header.values)
    # The header gets its clocks when the run ends.
    if "inhibittime" in header.values:
        return True
    # A header that never got them is accepted if the triggers show that the syringe is empty.
    pumped_ml = (
        estimate_new_style_clocks(adc_table.values).run_s * _NOMINAL_FLOW_ML_PER_S * header.flow_factor
    )
    return pumped_ml >= _FINISHED_RUN_SHARE * header.syringe_ml and header.has_final_newline


def add_volume_and_flag(sample: SampleRecord, header: BinHeader, adc_table: AdcTable) -> SampleRecord:
    """Return `sample` with its volume or else a warning, and with a flag if the run is no valid sample."""
    flow_ml_per_s = _NOMINAL_FLOW_ML_PER_S * header.flow_factor
    max_sampling_s = _SYRINGE_MARGIN * header.syringe_ml / flow_ml_per_s
    if adc_table.is_old_style:
        clocks = estimate_old_style_clocks(adc_table.values, _get_min_inhibit_s(sample))
        volume_method = "trigger times"
    else:
        clocks, volume_method = _select_clocks(header, adc_table.values, max_sampling_s)
    if header.flow_factor != 1:
        volume_method = f"{volume_method}, fast x{header.flow_factor:g}"
    volume_ml = clocks.sampling_s * flow_ml_per_s
    is_plausible = _are_clocks_plausible(clocks, max_sampling_s)

    flag: SampleFlag | None = None
    if header.is_bead_run:
        flag = "beads"
    elif 0 <= clocks.run_s < _MIN_RUN_S:
        flag = "aborted"
    elif not (is_plausible or math.isnan(volume_ml)):
        flag = "implausible volume"

    if is_plausible:
        return replace(sample, flag=flag, volume_ml=volume_ml, volume_method=volume_method)
    if math.isnan(volume_ml):
        problem = "the files give no usable run time and inhibit time"
    else:
        problem = f"the clocks give {volume_ml:.3g} ml, from a syringe of {header.syringe_ml:g} ml"
    return replace(sample, flag=flag, warnings=(format_warning("volume_ml", problem),))


def add_gps_position(sample: SampleRecord, header: BinHeader) -> SampleRecord:
    """Return `sample` with the header's position if that is recent. A header keeps its last fix forever."""
    try:
        fix_time = datetime.strptime(header.values.get("gpstimefromfix", "")[:20], "%b/%d/%Y %H:%M:%S")
    except ValueError:
        return sample
    latitude = header.get_number("gpslatitude")
    longitude = header.get_number("gpslongitude")
    is_recent = (
        sample.started_at and abs(fix_time.replace(tzinfo=UTC) - sample.started_at) <= _MAX_GPS_FIX_AGE
    )
    if is_recent and abs(latitude) <= 90 and abs(longitude) <= 180:
        return replace(sample, latitude=latitude, longitude=longitude)
    return sample


def _get_min_inhibit_s(sample: SampleRecord) -> float:
    """Return the shortest inhibit time per trigger of the old-style instrument that took `sample`."""
    is_after_upgrade = sample.started_at and sample.started_at >= _IFCB5_UPGRADE_TIME
    return 0.05 if is_after_upgrade and sample.sample_id.startswith("IFCB5_") else 0.073


def _select_clocks(header: BinHeader, adc_values: np.ndarray, max_sampling_s: float) -> tuple[RunClocks, str]:
    """Return the more credible clocks, and their origin: `header` or `adc`.

    Only the header covers the time after the last trigger, so it is preferred unless the triggers refute it.
    """
    header_clocks = RunClocks(header.get_number("runtime"), header.get_number("inhibittime"))
    adc_clocks = estimate_new_style_clocks(adc_values)
    line_count = len(adc_values)
    if not _are_clocks_plausible(adc_clocks, max_sampling_s):
        is_header_too_short = header_clocks.run_s < (1 - _CLOCK_TOLERANCE_SHARE) * adc_clocks.run_s
        if is_header_too_short and math.isnan(adc_clocks.inhibit_s):
            return RunClocks(), "header"
        return header_clocks, "header"
    if not _are_clocks_plausible(header_clocks, max_sampling_s):
        return adc_clocks, "adc"
    if line_count < 2 or _are_clocks_consistent(header_clocks, adc_clocks, line_count):
        return header_clocks, "header"
    # Last lines that are corrupt in every column do not refute a header that all other lines confirm.
    if line_count > _MAX_QUIET_INTERVALS:
        for dropped_line_count in range(1, _MAX_CORRUPT_LINES + 1):
            earlier_clocks = estimate_new_style_clocks(adc_values[:-dropped_line_count])
            if _are_clocks_consistent(header_clocks, earlier_clocks, line_count):
                return header_clocks, "header"
    return adc_clocks, "adc"


def _are_clocks_plausible(clocks: RunClocks, max_sampling_s: float) -> bool:
    return clocks.inhibit_s >= 0 and 0 < clocks.sampling_s <= max_sampling_s


def _are_clocks_consistent(header_clocks: RunClocks, adc_clocks: RunClocks, line_count: int) -> bool:
    tolerance_s = _CLOCK_TOLERANCE_SHARE * adc_clocks.run_s
    max_quiet_s = max(tolerance_s, _MAX_QUIET_INTERVALS * adc_clocks.run_s / line_count)
    is_run_time_consistent = -tolerance_s <= header_clocks.run_s - adc_clocks.run_s <= max_quiet_s
    return is_run_time_consistent and abs(header_clocks.inhibit_s - adc_clocks.inhibit_s) <= tolerance_s
