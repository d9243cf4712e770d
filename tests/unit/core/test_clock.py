from taxastream.core.clock import IntervalTimer
from tests.support.clock import FakeClock


def test_an_interval_timer_is_due_once_per_interval():
    clock = FakeClock()
    timer = IntervalTimer(interval_s=10, clock=clock)
    results = []
    for _ in range(6):
        clock.advance(4)
        results.append(timer.is_due())
    assert results == [False, False, True, False, False, True]
