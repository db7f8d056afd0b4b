"""Importing built recordings in which the kernel throttled an event."""

import pytest
from perf_data import (FREQ, SECOND, attr, comm, import_recording, pipe_form, sample, throttle,
                       unthrottle)

PERIOD = 100_000
TICK = 4_000_000
CLOCK = attr(period=PERIOD)


def busy_ticks(count, start=SECOND, tick=TICK, pid=7, stream=1, allowed=4):
    """The records of a thread that may take `allowed` samples in each tick."""
    for begin in range(start, start + count * tick, tick):
        for index in range(1, allowed + 1):
            if index == allowed:
                yield throttle(begin + index * PERIOD, pid, stream)
            yield sample(begin + index * PERIOD, pid=pid, period=PERIOD)
        yield unthrottle(begin + tick, pid, stream)


@pytest.fixture
def load(tmp_path):
    def load(*records, event=CLOCK):
        (tmp_path / "perf.data").write_bytes(pipe_form(*records, attrs=[event]))
        return import_recording(tmp_path / "data", tmp_path / "perf.data")
    return load


def weight(store, pid=7):
    return store.value("SELECT sum(weight) FROM samples WHERE pid = ?", pid)


def throttled(store):
    return store.value("SELECT sum(count) FROM losses WHERE reason = 'throttled'")


@pytest.mark.parametrize("event, tick", [
    (CLOCK, TICK), (attr(config=1, period=SECOND // PERIOD, flags=FREQ), 1_000_000),
    (CLOCK, 10_000_000)], ids=["period", "frequency", "long_tick"])
def test_throttled_time_is_weighed_and_its_samples_are_lost_once(load, event, tick):
    records = comm(0, "app"), *busy_ticks(100, tick=tick), sample(
        SECOND + 100 * tick + PERIOD, period=PERIOD)
    assert "throttled" in load(*records, event=event).log
    store = load(*records, event=event)
    assert weight(store) == 100 * tick + PERIOD
    assert (store.count(), throttled(store)) == (401, 100 * (tick // PERIOD - 4))
    assert store.value("SELECT sampled FROM hosts") == store.count() + throttled(store)


def test_each_thread_gets_its_own_throttled_time(load):
    store = load(*busy_ticks(50), *busy_ticks(50, SECOND + 1000, pid=8, stream=2, allowed=20))
    assert weight(store, 7) == 49 * TICK + 4 * PERIOD
    assert weight(store, 8) == 49 * TICK + 20 * PERIOD


@pytest.mark.parametrize("asleep", [6_000_000, 60 * SECOND])
def test_a_thread_that_sleeps_while_throttled_is_not_charged_for_the_sleep(load, asleep):
    stop = SECOND + 10 * TICK + PERIOD
    store = load(*busy_ticks(10), throttle(stop), sample(stop, period=PERIOD),
                 unthrottle(stop + asleep), sample(stop + asleep + PERIOD, period=PERIOD))
    assert weight(store) == 10 * TICK + 2 * PERIOD + (TICK - PERIOD) // 2


@pytest.mark.parametrize("first_sample", [PERIOD, 10_000])
def test_a_thread_that_is_switched_in_before_the_tick_ran_for_half_of_the_pause(load, first_sample):
    stop, resume = SECOND + 40 * TICK + PERIOD, SECOND + 40 * TICK + 21 * PERIOD
    store = load(*busy_ticks(40), throttle(stop), sample(stop, period=PERIOD), unthrottle(resume),
                 sample(resume + first_sample, period=PERIOD))
    assert weight(store) == 40 * TICK + PERIOD + 10 * PERIOD + first_sample


def test_a_pause_that_never_ends_is_counted_and_one_that_never_began_is_not(load):
    store = load(unthrottle(SECOND // 2), *busy_ticks(3), throttle(SECOND + 3 * TICK + PERIOD))
    assert throttled(store) == 3 * 36 + 19


def test_a_hardware_event_loses_samples_at_its_rate_and_gains_no_weight(load):
    store = load(unthrottle(SECOND), *busy_ticks(10), event=attr(kind=0, period=12345))
    assert (weight(store), throttled(store)) == (40 * PERIOD, 10 * 36)
