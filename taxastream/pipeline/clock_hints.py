"""Suggests the `fix-clock` commands that adopt the times of frames that came again with rewritten EXIF."""

import shlex
from collections.abc import Iterable
from datetime import datetime, timedelta

from taxastream.core.logging import logger
from taxastream.domain.deployment import Deployments
from taxastream.pipeline.duplicates import DuplicateMatch

_MAX_TRACKED_SHIFTS = 1000
_MAX_LOGGED_COMMANDS = 20


class ClockHints:
    """Collects, per deployment and clock shift, the range of stored readings to which the shift applies."""

    def __init__(self) -> None:
        self._reading_ranges: dict[tuple[str, timedelta], tuple[datetime, datetime]] = {}

    def add_matches(self, matches: Iterable[DuplicateMatch], deployments: Deployments) -> None:
        for match in matches:
            shift = match.clock_shift
            target = match.target
            if not (shift and target.clock_reading) or len(self._reading_ranges) >= _MAX_TRACKED_SHIFTS:
                continue
            deployment = deployments[target.deployment]
            # A correction applies to local readings, and a frame's own zone may differ from its deployment's.
            reading = deployment.convert_to_local(target.clock_time or target.clock_reading)
            corrected_time = target.captured_at and deployment.convert_to_local(target.captured_at)
            if corrected_time == reading + shift:
                continue
            key = (target.deployment, shift)
            first_reading, last_reading = self._reading_ranges.get(key, (reading, reading))
            self._reading_ranges[key] = (min(first_reading, reading), max(last_reading, reading))

    def log_suggested_commands(self) -> None:
        """Warn once of the shifts that were collected since the last call."""
        commands = [
            _format_fix_clock_command(deployment, shift, *reading_range)
            for (deployment, shift), reading_range in self._reading_ranges.items()
        ]
        self._reading_ranges.clear()
        if commands:
            logger.warning(
                "Frames that are already stored came again with another time in their metadata. They count "
                "once and keep the stored time. To adopt the new time, run:\n  "
                + "\n  ".join(commands[:_MAX_LOGGED_COMMANDS])
            )


def _format_fix_clock_command(
    deployment: str, shift: timedelta, first_reading: datetime, last_reading: datetime
) -> str:
    times_by_option = {
        "--shown": first_reading,
        "--true": first_reading + shift,
        "--since": first_reading,
        "--until": last_reading + timedelta(seconds=1),
    }
    options = " ".join(f'{option} "{time:%Y-%m-%d %H:%M:%S}"' for option, time in times_by_option.items())
    return f"taxastream deployments fix-clock {shlex.quote(deployment)} {options}"
