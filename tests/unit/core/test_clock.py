import math

from edgenas.core.clock import Clock
from tests.support.fake_executor import FakeTime


def test_clock_without_a_limit_has_infinite_remaining_time():
    clock = Clock(FakeTime())
    assert clock.remaining_s == math.inf and clock.get_time_slice_s(0.5) is None


def test_clock_continues_from_a_restored_elapsed_time_and_excludes_pauses():
    time = FakeTime()
    clock = Clock(time)
    clock.limit_s = 100
    clock.set_elapsed_time(30)
    time.now_s += 10
    with clock.pause():
        time.now_s += 5000
    assert (clock.elapsed_s, clock.remaining_s, clock.get_time_slice_s(0.5)) == (40, 60, 30)
