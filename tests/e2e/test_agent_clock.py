"""Samples get the right time however the agent's clock is set. faketime sets it."""

import os
import socket
import time

import pytest
from harness import AGENT, run, wait_for
from spool_files import batch_files, edit_ledgers, read_spool

DAY = 86400


class Host:
    """Runs agents that have a spool, and a wall clock of their own."""

    def __init__(self, tmp_path, start, program, nowhere):
        self.spool, self._clock = tmp_path / "spool", tmp_path / "clock"
        self._start, self._program, self.nowhere = start, program, nowhere
        self._library = run("faketime", "-m", "now", "printenv", "LD_PRELOAD").stdout.strip()
        self.began = time.time()

    def set_clock(self, offset_s):
        self._clock.with_suffix(".new").write_text(f"{offset_s:+d}\n")
        self._clock.with_suffix(".new").replace(self._clock)

    def start_agent(self, address, *arguments):
        return self._start(
            AGENT, "--collector", address, "--spool", self.spool, "--flush-interval", "1s",
            "--no-upload", "-p", self._program.pid, *arguments,
            env={"LD_PRELOAD": self._library, "FAKETIME_TIMESTAMP_FILE": str(self._clock),
                 "FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"})

    def spool_more(self):
        count = len(batch_files(self.spool))
        wait_for(lambda: len(batch_files(self.spool)) >= count + 2, "two more batches")
        # The first batches can be very short.
        wait_for(lambda: any(samples for samples, _ in read_spool(self.spool).values()), "a sample")

    def spool_with_clocks(self, *offsets_s):
        """Runs an agent that reaches no collector, and sets its clock to each offset in turn."""
        self.set_clock(offsets_s[0])
        agent = self.start_agent(self.nowhere)
        for offset_s in offsets_s:
            self.set_clock(offset_s)
            self.spool_more()
        agent.stop()

    def reboot(self):
        boot = os.urandom(16)
        edit_ledgers(self.spool, lambda ledger: ledger | {"boot": boot})
        # No process outlives a reboot, so the batches of two boots can never hold the same one.
        self._program.kill()
        self._program = self._start(*self._program.argv)

    def send_spool(self, collector):
        self.start_agent(collector.address, "--duration", "100ms").wait()
        self.assert_all_dated_right(collector)

    def assert_all_dated_right(self, collector):
        collector.settle()
        store = collector.store
        ((first, last),) = store.rows("SELECT min(time), max(time) FROM coverage")
        assert self.began - 12 < first <= last < time.time() + 2
        assert store.count() == store.value("SELECT sampled FROM hosts") > 0


@pytest.fixture
def host(tmp_path, start, workload, cleanup):
    if "libasan" in run("ldd", AGENT).stdout:
        pytest.skip("AddressSanitizer must be the first library, and so must faketime")
    closed = cleanup.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    return Host(tmp_path, start, start(workload("spin.c"), "60000"),
                "%s:%d" % closed.getsockname())


def test_the_clock_is_set_while_connected_and_during_an_outage(host, start_collector):
    collector = start_collector()
    host.set_clock(0)
    agent = host.start_agent(collector.address)
    wait_for(lambda: collector.store.value("SELECT count(*) FROM hosts"), "the first batch")
    host.set_clock(-40 * DAY)
    wait_for(lambda: collector.store.value("SELECT clock_skew FROM hosts") < -39 * DAY, "the step")
    collector.stop()
    host.spool_more()
    host.set_clock(3 * 3600)
    collector = start_collector(listen=collector.address)
    wait_for(lambda: collector.store.value("SELECT clock_skew FROM hosts") > 3600, "the step")
    agent.stop()
    host.assert_all_dated_right(collector)


def test_the_clock_is_set_while_sampling_and_between_runs(host, collector):
    host.spool_with_clocks(-40 * DAY, 3600)
    host.set_clock(40 * DAY)
    host.send_spool(collector)


def test_a_measurement_outlasts_a_reboot(host, start_collector):
    collector = start_collector()
    host.set_clock(-40 * DAY)
    agent = host.start_agent(collector.address)
    wait_for(lambda: collector.store.value("SELECT count(*) FROM hosts"), "the first batch")
    collector.stop()
    host.spool_more()
    agent.stop()
    host.reboot()
    host.set_clock(0)
    host.send_spool(start_collector())


@pytest.mark.parametrize("before_s, after_s", [
    ([-40 * DAY, 0], 40 * DAY), ([0], -40 * DAY), ([-3600], -3600), ([3600], 3600), ([DAY], 0)])
def test_a_boot_that_never_reached_a_collector(host, collector, before_s, after_s):
    host.spool_with_clocks(*before_s)
    host.reboot()
    host.set_clock(after_s)
    host.send_spool(collector)


def test_files_of_release_1_survive_a_step(host, collector):
    host.spool_with_clocks(0)
    edit_ledgers(host.spool, lambda ledger: {
        key: value for key, value in ledger.items() if "boot" not in key})
    host.set_clock(40 * DAY)
    host.send_spool(collector)
