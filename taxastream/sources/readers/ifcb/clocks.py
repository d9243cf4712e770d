"""Estimates a bin's run time and inhibit time from the triggers in its `.adc` file.

Instruments sometimes write garbage into the clock columns, mostly in the last lines, and sometimes do not
reset those clocks between runs. No estimate here depends on a single value.
"""

import math
from typing import NamedTuple

import numpy as np

from taxastream.sources.readers.ifcb.adc import TRIGGER_COLUMN

_ADC_TIME_COLUMN = 1
_GRAB_TIME_COLUMN = 11
_RUN_TIME_COLUMN = 22
_INHIBIT_TIME_COLUMN = 23
_OLD_STYLE_OPEN_TIME_COLUMN = 7
_OLD_STYLE_GRAB_TIME_COLUMN = 8

_OFFSET_TRIGGER_COUNT = 50
_MIN_CARRIED_OFFSET_S = 10
_CLOCK_TOLERANCE_S = 2
_MAX_USUAL_INHIBIT_STEP_S = 5
_MAX_INHIBIT_STEP_RATIO = 10
_SECONDS_PER_DAY = 86_400


class RunClocks(NamedTuple):
    """NaN stands for an unknown duration."""

    run_s: float = math.nan
    inhibit_s: float = math.nan
    """The time during which the camera could not be triggered."""

    @property
    def sampling_s(self) -> float:
        return self.run_s - self.inhibit_s


def estimate_new_style_clocks(adc_values: np.ndarray) -> RunClocks:
    """Return the clocks at the last trigger, from the (lines, columns) array `adc_values`."""
    if len(adc_values) == 0 or adc_values.shape[1] <= _INHIBIT_TIME_COLUMN:
        return RunClocks()
    triggers = _select_first_line_per_trigger(adc_values)
    adc_times_s = triggers[:, _ADC_TIME_COLUMN]
    offset_s = _estimate_run_clock_offset_s(triggers)

    # Three columns hold the time. The run clock is used where one of the other two confirms it.
    run_times_s = triggers[:, _RUN_TIME_COLUMN] - offset_s
    is_near_adc_time = np.abs(run_times_s - adc_times_s) <= _CLOCK_TOLERANCE_S
    is_near_grab_time = np.abs(run_times_s - triggers[:, _GRAB_TIME_COLUMN]) <= _CLOCK_TOLERANCE_S
    times_s = np.where(is_near_adc_time | is_near_grab_time, run_times_s, adc_times_s)
    if abs(offset_s) <= _MIN_CARRIED_OFFSET_S:
        times_s = times_s + offset_s
    times_s = _repair_last_time(times_s)
    inhibit_s = _estimate_inhibit_time_s(
        triggers[:, _INHIBIT_TIME_COLUMN], times_s, is_carried_over=offset_s > _MIN_CARRIED_OFFSET_S
    )
    return RunClocks(float(times_s[-1]), inhibit_s)


def estimate_old_style_clocks(adc_values: np.ndarray, min_inhibit_s: float) -> RunClocks:
    """Return the clocks of an old-style bin, in which each trigger inhibits for at least `min_inhibit_s`."""
    if len(adc_values) == 0:
        return RunClocks()
    triggers = _select_first_line_per_trigger(adc_values)
    times_s = triggers[:, [_OLD_STYLE_OPEN_TIME_COLUMN, _OLD_STYLE_GRAB_TIME_COLUMN]]
    # The clock wraps at midnight.
    open_times_s, grab_times_s = np.where(times_s < 0, times_s + _SECONDS_PER_DAY, times_s).T
    inhibit_steps_s = np.fmax(open_times_s[1:] - grab_times_s[:-1], min_inhibit_s)
    run_s = float(_repair_last_time(grab_times_s)[-1])
    return RunClocks(run_s, float(inhibit_steps_s.sum()) + min_inhibit_s)


def _select_first_line_per_trigger(adc_values: np.ndarray) -> np.ndarray:
    _, first_indexes = np.unique(adc_values[:, TRIGGER_COLUMN], return_index=True)
    return adc_values[np.sort(first_indexes)]


def _estimate_run_clock_offset_s(triggers: np.ndarray) -> float:
    """Return the median lead of the run clock over the ADC clock at the first triggers."""
    early_triggers = triggers[:_OFFSET_TRIGGER_COUNT]
    offsets_s = early_triggers[:, _RUN_TIME_COLUMN] - early_triggers[:, _ADC_TIME_COLUMN]
    offsets_s = offsets_s[np.isfinite(offsets_s)]
    # The median of two offsets would average in a corrupt last line.
    if len(offsets_s) == 2:
        offsets_s = offsets_s[:1]
    return float(np.median(offsets_s)) if len(offsets_s) else 0.0


def _repair_last_time(times_s: np.ndarray) -> np.ndarray:
    """If the last time is missing or before its predecessors, replace it with the one before it."""
    # Comparing with two predecessors keeps a correct last time that follows a corrupt one.
    if len(times_s) < 3 or times_s[-1] >= np.fmin(times_s[-2], times_s[-3]):
        return times_s
    return np.append(times_s[:-1], times_s[-2])


def _estimate_inhibit_time_s(
    inhibit_times_s: np.ndarray, run_times_s: np.ndarray, *, is_carried_over: bool
) -> float:
    """Sum the increments of the inhibit clock, with the median increment in place of each impossible one."""
    steps_s = np.diff(inhibit_times_s, prepend=0)
    max_steps_s = np.maximum(np.diff(run_times_s, prepend=0) + _CLOCK_TOLERANCE_S, _MAX_USUAL_INHIBIT_STEP_S)
    is_valid = (steps_s > 0) & (steps_s <= max_steps_s)
    is_valid[0] &= not is_carried_over
    if not is_valid.any():
        return math.nan
    median_step_s = float(np.median(steps_s[is_valid]))
    is_valid &= steps_s <= max(_MAX_USUAL_INHIBIT_STEP_S, _MAX_INHIBIT_STEP_RATIO * median_step_s)
    # Newer software starts this clock after the first trigger.
    is_valid[0] |= steps_s[0] == 0
    return float(np.where(is_valid, steps_s, median_step_s).sum())
