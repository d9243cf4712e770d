"""The source of time, which tests replace with a fake."""

import time
from datetime import UTC, datetime


class Clock:
    """The system's clocks. The methods are named after their equivalents in the standard library."""

    def now(self) -> datetime:
        """Return the wall-clock time in UTC."""
        return datetime.now(UTC)

    def monotonic(self) -> float:
        """Return seconds since an arbitrary origin, unaffected by changes of the wall clock."""
        return time.monotonic()

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s)


SYSTEM_CLOCK = Clock()


class IntervalTimer:
    """Limits periodic work in a loop, such as a progress message, to once per `interval_s`."""

    def __init__(self, interval_s: float = 10.0, clock: Clock = SYSTEM_CLOCK) -> None:
        self._interval_s = interval_s
        self._clock = clock
        self._started_at = clock.monotonic()

    def is_due(self) -> bool:
        """Return whether the interval has elapsed, and if so start the next one."""
        now = self._clock.monotonic()
        if now - self._started_at < self._interval_s:
            return False
        self._started_at = now
        return True
