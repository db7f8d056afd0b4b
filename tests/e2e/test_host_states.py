"""Which hosts `farstack status` calls silent."""

import json
import os
import time

import pytest
import wire
from harness import farstack, record, wait_for


def states(store, *options, status=0):
    report = farstack("status", "--data", store.path, "--format", "json", "--check", *options,
                      status=status)
    return {host["host"]: host["state"] for host in json.loads(report.stdout)["hosts"]}


def wait_until_unseen_for(store, seconds):
    last_seen = store.value("SELECT max(last_seen) FROM hosts")
    wait_for(lambda: time.time() > last_seen + seconds + 0.1)


def test_only_an_agent_that_died_is_silent_and_not_for_ever(collector, start, workload):
    store, program = collector.store, start(workload("spin.c"), "60000")

    def start_agent(host, *arguments):
        return start(*collector.agent_argv("--host", host, "--no-upload", *arguments))

    stopped, killed = (start_agent(host, "-p", program.pid) for host in ("stopped", "killed"))
    wait_for(lambda: store.value("SELECT count(*) FROM hosts") == 2, "both hosts")
    assert states(store) == {"stopped": "ok", "killed": "ok"}
    stopped.stop()
    killed.kill()
    start_agent("timed", "--duration", "100ms", "-p", program.pid).wait()
    start_agent("command", "--", "true").wait()
    collector.settle()
    wait_until_unseen_for(store, 3)
    finished = dict.fromkeys(["stopped", "timed", "command"], "finished")
    assert states(store, "--silent-after", "1s", status=1) == finished | {"killed": "silent"}
    assert states(store, "--silent-after", "1s", "--retired-after", "1s") == finished | {
        "killed": "retired"}


def test_a_recorded_host_has_finished(tmp_path):
    assert list(states(record(tmp_path / "data", "--", "true")).values()) == ["finished"]


# Each batch is its run, its first and last second, and the keys that it sets. A host that is
# "ok" here still has an agent that should send, so it will turn silent.
HISTORIES = {
    "restarted and finished": ("finished", [("a", 0, 9), ("b", 10, 19, "last")]),
    "restarted and died": ("ok", [("a", 0, 9, "last"), ("b", 10, 19)]),
    "one of two died": ("ok", [("a", 0, 9), ("b", 5, 19, "last")]),
    "the other died": ("ok", [("a", 0, 9), ("b", 10, 12, "last"), ("a", 10, 19)]),
    "both finished": ("finished", [("a", 0, 9), ("b", 5, 12, "last"), ("a", 10, 19, "last")]),
    "out of order": ("finished", [("b", 20, 29, "last"), ("b", 10, 19), ("a", 0, 9)]),
    "a look at a dead host": ("ok", [("a", 0, 9, "whole_host"), ("b", 10, 19, "last")]),
    "a whole host restarted": (
        "finished", [("a", 0, 9, "whole_host"), ("b", 10, 19, "whole_host", "last")]),
}


@pytest.mark.parametrize("host", HISTORIES)
def test_several_runs_on_one_host(collector, connect, host):
    connection, began = connect(collector).greet(), int(time.time()) - 60
    runs = {"a": os.urandom(16), "b": os.urandom(16)}
    expected, batches = HISTORIES[host]
    for sequence, (run, first, last, *keys) in enumerate(batches):
        batch = wire.simple_batch(host=host)
        batch.run, batch.sequence = runs[run], sequence
        batch.fields |= {"start": began + first, "seconds": last - first + 1}
        batch.fields |= dict.fromkeys(keys, True)
        assert connection.submit(batch) == wire.STORED
    assert states(collector.store) == {host: expected}
