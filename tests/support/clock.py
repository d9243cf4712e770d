"""A clock that advances only when a test tells it to."""

from datetime import UTC, datetime, timedelta

from taxastream.core.clock import Clock


class FakeClock(Clock):
    def __init__(self, now=datetime(2024, 6, 1, tzinfo=UTC)):
        self._started_at = now
        self._elapsed_s = 0.0

    def now(self):
        return self._started_at + timedelta(seconds=self._elapsed_s)

    def monotonic(self):
        return self._elapsed_s

    def sleep(self, duration_s):
        self.advance(duration_s)

    def advance(self, duration_s):
        self._elapsed_s += duration_s
