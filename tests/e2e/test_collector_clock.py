"""A wrong clock on the collector must not cost the history."""

import re
import time
from pathlib import Path

import pytest

from harness import COLLECTOR, farstack, run, wait_for
from test_retention import DAY, aged, execute
from wire import DUPLICATE, STORED, simple_batch


class Clock:
    """The clock of a collector that is started with `env`."""

    def __init__(self, path):
        self.path = path
        (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        self.env = {"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(path),
                    "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        self.set(0)

    def set(self, ahead_s):
        self.path.with_suffix(".new").write_text(f"{ahead_s:+d}\n")
        self.path.with_suffix(".new").replace(self.path)


@pytest.fixture(name="clock")
def clock_fixture(tmp_path):
    if re.search("lib[at]san", run("ldd", COLLECTOR).stdout):
        pytest.skip("a sanitizer must be the first library, and so must faketime")
    return Clock(tmp_path / "clock")


@pytest.fixture(name="start_timed")
def start_timed_fixture(start_collector, clock):
    """With --max-size the collector looks for work every second."""
    pids = []

    def start_timed(*arguments):
        collector = start_collector("--max-size", "1G", *arguments, env=clock.env)
        pids.append(collector.pid)
        return collector

    yield start_timed
    for pid in pids:  # libfaketime leaves these behind, and later fails for the same pid.
        for name in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
            Path("/dev/shm", name).unlink(missing_ok=True)


def wait_for_upkeep(collector, agent):
    """Sends a sample that has expired by any clock, and waits until that is all the work left."""
    assert agent.submit(aged(simple_batch(host="marker"), 400 * DAY)) == STORED
    wait_for(lambda: not collector.store.count("host = 'marker'"), "the marker to expire")


def check(collector, status):
    return farstack("status", "--data", collector.store.path, "--check", status=status).stderr


def test_a_jump_ahead_deletes_and_merges_nothing(start_timed, connect, clock):
    collector = start_timed()
    store, agent, first = collector.store, connect(collector).greet(), simple_batch(3)
    assert agent.submit(first) == STORED
    clock.set(90 * DAY)
    collector.wait_for_log("the clock has jumped 90.0 days ahead")
    assert "the clock has jumped" in check(collector, 1)
    assert agent.submit(simple_batch(2), skew_ms=-90 * DAY * 1000) == STORED
    wait_for_upkeep(collector, agent)

    clock.set(0)
    collector.wait_for_log("the clock is back")
    assert agent.submit(simple_batch(1), skew_ms=-90 * DAY * 1000) == STORED  # A stale skew.
    assert store.count("duration = 10 AND abs(time - ?) < 600", time.time()) == 6
    assert agent.submit(first) == DUPLICATE
    wait_for(lambda: store.value("SELECT max(last_seen) FROM hosts") <= time.time())
    check(collector, 0)


@pytest.mark.parametrize("meanwhile", [
    "", "UPDATE _clock SET boot_id = 'another'", "DELETE FROM _clock"],
    ids=["restart", "reboot", "upgrade"])
def test_starting_with_a_wrong_clock_deletes_nothing(start_timed, connect, clock, meanwhile):
    collector = start_timed()
    assert connect(collector).greet().submit(simple_batch(3)) == STORED
    collector.stop()
    execute(collector.store, meanwhile)
    clock.set(31 * DAY)
    for _ in range(2):
        collector = start_timed()
        collector.wait_for_log("the clock has jumped 31.0 days ahead")
        wait_for_upkeep(collector, connect(collector).greet())
        assert collector.store.count("duration = 10") == 3
        collector.stop()


def test_samples_survive_a_jump_back(start_timed, connect, clock):
    collector = start_timed()
    store, agent = collector.store, connect(collector).greet()
    assert agent.submit(simple_batch(1)) == STORED
    clock.set(-90 * DAY)
    collector.wait_for_log("the clock has jumped 90.0 days back")
    assert agent.submit(simple_batch(2), skew_ms=90 * DAY * 1000) == STORED
    assert agent.submit(aged(simple_batch(4), 90 * DAY)) == STORED  # This agent has jumped too.
    clock.set(0)
    collector.wait_for_log("the clock is back")
    wait_for_upkeep(collector, agent)
    assert store.count() == 7 and store.count("abs(time - ?) < 600", time.time()) == 3


def test_a_clock_that_stays_is_trusted_in_the_end(start_timed, connect, clock):
    collector = start_timed("--clock-wait", "2s")
    agent = connect(collector).greet()
    assert agent.submit(simple_batch(3)) == STORED
    clock.set(31 * DAY)
    assert agent.submit(aged(simple_batch(2), -31 * DAY)) == STORED
    collector.wait_for_log("(?s)has jumped.*has kept its new time.*--retention: dropped 3 samples")
    assert collector.store.count() == 2
    assert "clock" not in farstack("status", "--data", collector.store.path).stderr


def test_samples_from_a_clock_that_was_ahead_expire(start_timed, connect, clock):
    clock.set(400 * DAY)
    collector = start_timed("--clock-wait", "1s", "--retention", "2s")
    assert connect(collector).greet().submit(aged(simple_batch(3), -400 * DAY)) == STORED
    clock.set(0)
    collector.wait_for_log("(?s)has kept its new time.*--retention: dropped 3 samples")


def test_a_short_retention_acts_at_once_after_a_reboot(start_timed, connect, clock):
    collector = start_timed()
    assert connect(collector).greet().submit(simple_batch(3)) == STORED
    collector.stop()
    execute(collector.store, "UPDATE _clock SET boot_id = 'another'")
    clock.set(1200)
    collector = start_timed("--retention", "10m")
    collector.wait_for_log("--retention: dropped 3 samples")
    assert "clock" not in collector.stderr
