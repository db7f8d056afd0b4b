"""A collector that cannot start its inspector must not store stacks without their CFI."""

import contextlib
import itertools
import os
import resource

import pytest

import wire
from test_protocol import Program, stacks_of
from wire import STORED, Message


@pytest.fixture(scope="module")
def program(workload):
    return Program(workload("spin.c"))


@contextlib.contextmanager
def one_free_descriptor(collector):
    """The collector can still read a parked file, but cannot make a socket pair for a child."""
    used = {int(name) for name in os.listdir(f"/proc/{collector.pid}/fd")}
    lowest_free = next(fd for fd in itertools.count() if fd not in used)
    soft, hard = resource.prlimit(collector.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(collector.pid, resource.RLIMIT_NOFILE, (lowest_free + 1, hard))
    try:
        yield
    finally:
        resource.prlimit(collector.pid, resource.RLIMIT_NOFILE, (soft, hard))


def collector_that_has(program, start_collector, connect):
    """Returns a collector that has the program's file, but has not unwound anything yet."""
    collector = start_collector()
    batch = wire.Batch()
    batch.binary(wire.KIND_ELF, program.id, str(program.path), available=True)
    agent = connect(collector).greet()
    assert agent.submit(batch) == STORED
    assert agent.upload(program.id, program.content) is None
    collector.settle()
    return collector


def test_the_agent_must_send_the_batch_again(start_collector, connect, program):
    collector = collector_that_has(program, start_collector, connect)
    agent, batch = connect(collector).greet(), program.batch()
    with one_free_descriptor(collector):
        agent.send(Message.BATCH, batch.message())
        assert "reading the unwind tables" in agent.expect(Message.GOODBYE)["reason"]
    assert connect(collector).greet().submit(batch) == STORED
    assert stacks_of(collector) == [("_start;outer", "complete", 1)]


def test_a_parked_batch_stays_parked(start_collector, connect, program):
    collector = collector_that_has(program, start_collector, connect)
    agent, batch = connect(collector).greet(), program.batch()
    other_id = b"another binary"
    batch.binary(wire.KIND_ELF, other_id, "/opt/other", available=True)
    assert agent.submit(batch) == STORED
    with one_free_descriptor(collector):
        agent.send(Message.UNAVAILABLE, {"id": other_id, "reason": "it was deleted"})
        collector.wait_for_log("reading the unwind tables")
    assert stacks_of(collector) == [("_start;outer", "complete", 1)]


def test_many_failing_batches_do_not_flood_the_log(start_collector, connect, program):
    collector = collector_that_has(program, start_collector, connect)
    agent, other_id, count = connect(collector).greet(), b"another binary", 40
    for _ in range(count):
        batch = program.batch()
        batch.binary(wire.KIND_ELF, other_id, "/opt/other", available=True)
        assert agent.submit(batch) == STORED
    with one_free_descriptor(collector):
        agent.send(Message.UNAVAILABLE, {"id": other_id, "reason": "it was deleted"})
        collector.wait_for_log("too many failures to store a batch")
    assert stacks_of(collector) == [("_start;outer", "complete", count)]
    assert collector.stderr.count("reading the unwind tables") < count
