"""The collector limits its log lines when every batch fails."""

import wire
from test_inspector_unavailable import collector_that_has, one_free_descriptor, program  # noqa: F401
from test_protocol import stacks_of
from wire import STORED, Message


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
