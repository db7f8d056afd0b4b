"""Bad input ends the one connection that sent it, with a reason, and stores nothing."""

import random
import re
import socket

import pytest
import zstandard

import wire
from wire import HEADER, REFUSED, STORED, Message, frame, simple_batch, varints

MIB = 1 << 20


def header(kind, length):
    return HEADER.pack(b"FS", 1, kind, length)


def logged_reason(collector, connection):
    return collector.wait_for_log(
        rf"closing the connection from .*?{re.escape(connection.name)}\b\)?: (.+)\n")[1]


@pytest.fixture
def bystander(collector, connect):
    """An agent that is connected throughout, and whose one batch is all that gets stored."""
    agent = connect(collector).greet("bystander")
    yield agent
    assert agent.submit(simple_batch(host="bystander")) == STORED
    assert collector.store.rows("SELECT host, sum(count) FROM samples GROUP BY host") == [
        ("bystander", 1)]


BEFORE_HELLO = {
    "http": (b"GET / HTTP/1.1\r\n\r\n", "not the farstack protocol"),
    "tls": (b"\x16\x03\x01\x02\x00\x01\x00\x01", "TLS"),
    "later version": (frame(Message.HELLO, {"host": "h"}, version=2), "version 2"),
    "oversized hello": (header(Message.HELLO, 16 * 1024 + 1), "oversized"),
    "batch first": (frame(Message.BATCH, simple_batch().message()), "hello"),
}

AFTER_HELLO = {
    "oversized": (header(Message.BATCH, 16 * MIB + 1), "oversized"),
    "largest length": (header(Message.BATCH, 0xffffffff), "oversized"),
    "empty payload": (header(Message.BATCH, 0), "malformed"),
    "not a map": (frame(Message.BATCH, [1, 2]), "not a MessagePack map"),
    "array of four billion": (frame(Message.BATCH, b"\x81\xa1k\xdd\xff\xff\xff\xff"), "malformed"),
    "deep nesting": (frame(Message.BATCH, b"\x81\xa1k" + b"\x91" * 1000 + b"\x01"), "nests"),
    "too many values": (frame(Message.BATCH, {"k": [0] * MIB}), "values"),
    "short run id": (frame(Message.BATCH, simple_batch().message(run=b"short")), "batch"),
}


@pytest.mark.parametrize("case", BEFORE_HELLO | AFTER_HELLO)
def test_a_bad_frame_closes_its_connection(collector, connect, bystander, case):
    content, reason = (BEFORE_HELLO | AFTER_HELLO)[case]
    agent = connect(collector)
    if case in AFTER_HELLO:
        agent.greet()
    agent.socket.sendall(content)
    kind, goodbye = agent.read_to_end()[-1]
    assert kind == Message.GOODBYE and reason in goodbye["reason"]
    assert reason in logged_reason(collector, agent)


@pytest.mark.parametrize("length", [3, HEADER.size, -1])
def test_a_frame_cut_short_is_logged(collector, connect, bystander, length):
    agent = connect(collector).greet()
    agent.socket.sendall(frame(Message.BATCH, simple_batch().message())[:length])
    agent.socket.shutdown(socket.SHUT_WR)
    assert Message.ACK not in dict(agent.read_to_end())
    assert "frame" in logged_reason(collector, agent)


def test_frames_that_never_come_hold_up_nobody(collector, connect, bystander):
    for _ in range(20):
        connect(collector).greet().socket.sendall(header(Message.BATCH, 16 * MIB))
    bystander.send(Message.PING, {})
    assert bystander.expect(Message.PONG)


def assert_refused(collector, connect, batch, **overrides):
    with connect(collector).greet() as agent:
        assert agent.submit(batch, **overrides) == REFUSED
        assert [kind for kind, _ in agent.read_to_end()] == [Message.GOODBYE]
        return logged_reason(collector, agent)


BAD_BODIES = {
    "not zstd": (lambda body: body, "zstd"),
    "cut short": (lambda body: zstandard.compress(body)[:-5], "zstd"),
    "no stated size": (zstandard.ZstdCompressor(write_content_size=False).compress, "size"),
    "bomb": (lambda _: zstandard.compress(bytes(64 * MIB + 1), 1), "limit"),
    "not MessagePack": (lambda body: zstandard.compress(body[:-1]), "MessagePack"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_refused(collector, connect, bystander, case):
    encode, reason = BAD_BODIES[case]
    batch = simple_batch()
    assert reason in assert_refused(collector, connect, batch, body=encode(batch.body()))


BAD_CONTENTS = {
    "more samples than the columns hold": {"count": 2},
    "too many samples": {"count": 1 << 40},
    "too many seconds": {"seconds": 65537},
    "too many events": {"events": [[f"e{i}", 2, 99, 0, 0] for i in range(257)]},
    "too many labels": {"labels": [[f"k{i}", "v"] for i in range(129)]},
    "a table of the wrong type": {"threads": "worker"},
    "a number of the wrong type": {"start": "now"},
    "no such process": {"threads": [[1, 43, "worker", ""]]},
    "no such thread": {"heads": varints(1, 0, 0, 1, 5)},
    "no such event": {"heads": varints(0, 1, 0, 1, 5)},
    "a loss of no such event": {"losses": [[1, 0, "ring_full", 1]]},
    "no such binary": {"addresses": varints(0, 1, 2, 1)},
    "no such address": {"chains": varints(0, 0, 2, 0, 2)},
    "too long a chain": {"chains": varints(0, 0, 8193) + bytes(8193)},
    "an endless varint": {"chains": b"\x80" * 11 + b"\x00" * 4},
    "too long a copy": {"heads": varints(0, 0, 0, 5, 5), "stacks": varints(1 << 40, 65536, 0)},
    "a word beyond the copy": {"heads": varints(0, 0, 0, 5, 5),
                               "stacks": varints(1 << 40, 16, 1, 2, 0)},
    "raw bytes missing": {"heads": varints(0, 0, 0, 13, 5), "stacks": varints(1 << 40, 16, 0),
                          "raw": bytes(15)},
}


@pytest.mark.parametrize("case", BAD_CONTENTS)
def test_a_batch_that_breaks_the_rules_is_refused(collector, connect, bystander, case):
    batch = simple_batch()
    for key, value in BAD_CONTENTS[case].items():
        (batch.columns if isinstance(value, bytes) else batch.fields)[key] = value
    assert_refused(collector, connect, batch)


def batch_with_copies():
    batch = simple_batch(samples=0, method=wire.METHOD_DWARF)
    return batch.add_copy(0, {1: 1, 5: 1}, length=64).add_copy(1, {0: 0}, length=4096)


def test_every_truncation_of_every_column_is_refused(collector, connect, bystander):
    for name, column in batch_with_copies().columns.items():
        for length in range(len(column)):
            batch = batch_with_copies()
            batch.columns[name] = column[:length]
            assert_refused(collector, connect, batch)


def test_damaged_batches_are_stored_whole_or_refused(start_collector, connect):
    collector = start_collector("--retention", "none")  # A damaged time may lie in the past.
    generator, statuses = random.Random(1), set()
    for _ in range(300):
        batch = batch_with_copies()
        body = bytearray(batch.body())
        body[generator.randrange(len(body))] = generator.randrange(256)
        with connect(collector).greet() as agent:
            statuses.add(agent.submit(batch, body=zstandard.compress(body)))
    assert statuses == {STORED, REFUSED}
    collector.settle()
    assert collector.store.value("SELECT sum(sampled - lost) FROM hosts") == collector.store.count()
    assert collector.store.value("PRAGMA integrity_check") == "ok"


BAD_CHUNKS = {
    "bomb": {"data": zstandard.compress(bytes(MIB + 1))},
    "not zstd": {"data": b"\x7fELF"},
    "out of order": {"offset": 4096},
}


@pytest.mark.parametrize("case", BAD_CHUNKS)
def test_a_bad_chunk_closes_its_connection(collector, connect, bystander, case):
    batch = wire.Batch()
    batch.address(batch.binary(wire.KIND_ELF, b"w" * 20, "/opt/server", available=True), 0)
    agent = connect(collector).greet()
    agent.submit(batch)
    assert agent.wanted == [b"w" * 20]
    chunk = {"id": b"w" * 20, "offset": 0, "data": zstandard.compress(b"\x7fELF"), "last": False}
    agent.send(Message.CHUNK, chunk | BAD_CHUNKS[case])
    assert Message.GOODBYE in dict(agent.read_to_end())
    assert logged_reason(collector, agent)
    assert collector.uploads() == []
