"""Slow, stalled and greedy peers do not hold up other agents, and lose nothing themselves."""

import contextlib
import re
import resource
import socket
import ssl
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import zstandard

import wire
from harness import ROOT, TIMEOUT_S, run, wait_for
from wire import STORED, Connection, Message, frame, simple_batch

KIB, MIB = 1 << 10, 1 << 20
BUDGET_BYTES = 96 * MIB


def metric(collector, name):
    with urllib.request.urlopen(f"{collector.url}/metrics", timeout=TIMEOUT_S) as response:
        return int(re.search(rf"^farstack_{name} (\d+)", response.read().decode(), re.M)[1])


def padded_frame(batch, size):
    """The collector skips the key that it does not know."""
    return frame(Message.BATCH, batch.message(padding=bytes(size)))


def deliver(open_connection, content):
    """Sends a batch until it is acknowledged, as an agent does. Returns the ack's status."""
    def attempt():
        with contextlib.suppress(ConnectionError, ssl.SSLError), open_connection() as agent:
            agent.greet().socket.sendall(content)
            kind, answer = wire.read_frame(agent.socket.makefile("rb")) or (None, None)
            return kind == Message.ACK and [answer.get("status") or STORED]
    return wait_for(attempt, "an ack")[0]


def send_in_background(cleanup, connection, content):
    def send():
        with contextlib.suppress(OSError):
            connection.socket.sendall(content)

    def stop():
        with contextlib.suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)
        thread.join()

    thread = threading.Thread(target=send)
    thread.start()
    cleanup.callback(stop)


def limit_files(count):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count // 2, count))


def test_a_slow_sender_holds_only_what_it_has_sent(collector, connect):
    content = padded_frame(simple_batch(), 15 * MIB)
    slow = [connect(collector).greet() for _ in range(20)]
    for agent in slow:
        agent.socket.sendall(content[:100 * KIB])
    wait_for(lambda: metric(collector, "queued_bytes") >= 20 * 90 * KIB)
    assert metric(collector, "queued_bytes") <= 20 * 100 * KIB
    assert deliver(lambda: Connection(collector.address), content) == STORED
    assert "which other agents are waiting for" not in collector.stderr


def test_stalled_senders_give_way_and_lose_nothing(collector, connect, cleanup):
    stalled = padded_frame(simple_batch(host="stalled"), 15 * MIB)
    for _ in range(8):
        send_in_background(cleanup, connect(collector).greet("stalled"), memoryview(stalled)[:-1])
    wait_for(lambda: metric(collector, "queued_bytes") > BUDGET_BYTES // 2)
    for size in 0, MIB, 15 * MIB:
        content = padded_frame(simple_batch(host="healthy"), size)
        assert deliver(lambda: Connection(collector.address), content) == STORED
        assert metric(collector, "queued_bytes") <= BUDGET_BYTES
    collector.wait_for_log(r"from stalled at \S+: it is too slow: it holds \d+ bytes")
    assert deliver(lambda: Connection(collector.address), stalled) == STORED
    assert collector.store.rows("SELECT host, sum(count) FROM samples GROUP BY 1 ORDER BY 1") == [
        ("healthy", 3), ("stalled", 1)]


def test_more_large_frames_than_fit_all_arrive_over_tls(start_collector, tmp_path):
    keys = tmp_path / "keys"
    run(ROOT / "deploy/make-credentials", keys, "--collector", "127.0.0.1")
    collector = start_collector("--tls-cert", keys / "collector.pem",
                                "--tls-key", keys / "collector.key")
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    contents = [padded_frame(simple_batch(), 10 * MIB) for _ in range(12)]
    with ThreadPoolExecutor(len(contents)) as pool:
        statuses = pool.map(
            lambda content: deliver(lambda: Connection(collector.address, context), content),
            contents)
        assert set(statuses) == {STORED}
    assert collector.store.count() == len(contents)
    # Frames that end anywhere in a TLS record are read without further bytes to push them.
    with Connection(collector.address, context) as agent:
        agent.greet()
        for size in range(0, 40 * KIB, 1500):
            assert agent.submit(simple_batch(), padding=bytes(size)) == STORED


def test_a_trickle_and_a_peer_that_never_reads_are_closed(collector, connect, cleanup):
    """Both take 20 seconds, in which the collector is idle."""
    deaf = connect(collector).greet("deaf")
    deaf.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
    send_in_background(cleanup, deaf, frame(Message.PING, {}) * 1_000_000)
    trickle = connect(collector).greet("trickle")
    content = padded_frame(simple_batch(), MIB)
    trickle.socket.sendall(content[:100 * KIB])
    rest = iter(content[100 * KIB:])

    def is_closed_after_another_byte():
        with contextlib.suppress(ConnectionError):
            trickle.socket.send(bytes([next(rest)]))
        return re.search(r"from trickle at \S+: it is too slow", collector.stderr)

    wait_for(is_closed_after_another_byte, "the end of the trickle")
    collector.wait_for_log(r"from deaf at \S+: it does not read its answers")
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert collector.store.count() == 1


def test_a_trickling_upload_is_asked_of_another_agent(start_collector, connect):
    collector = start_collector("--binary-wait", "2s")
    identity = b"w" * 20
    trickle, other = connect(collector).greet("trickle"), connect(collector).greet("other")
    for agent, host in (trickle, "trickle"), (other, "other"):
        batch = wire.Batch(host)
        batch.binary(wire.KIND_ELF, identity, "/opt/server", available=True)
        assert agent.submit(batch) == STORED
    offsets = iter(range(MIB))

    def is_given_up_after_another_byte():
        trickle.send(Message.CHUNK, {"id": identity, "offset": next(offsets),
                                     "data": zstandard.compress(b"x")})
        return "upload from trickle: nothing came" in collector.stderr

    wait_for(is_given_up_after_another_byte, "the end of the upload")
    assert other.wanted or other.expect(Message.WANT)["id"] == identity


@pytest.mark.parametrize("count, files, start_of_hello", [(200, 200, b""), (300, 1000, b"FS")])
def test_stalled_greetings_make_room_for_an_agent(start_collector, cleanup, count, files,
                                                  start_of_hello):
    """The first case uses up the files, and the second the places for greetings."""
    collector = start_collector(preexec_fn=limit_files(files))
    for _ in range(count):
        cleanup.enter_context(wire.connect(collector.address)).sendall(start_of_hello)
    content = frame(Message.BATCH, simple_batch().message())
    assert deliver(lambda: Connection(collector.address), content) == STORED
    collector.wait_for_log("it has sent no hello, and other connections are waiting")


def test_a_collector_at_its_limit_on_open_files_says_so_and_keeps_storing(start_collector, connect):
    collector = start_collector(preexec_fn=limit_files(200))
    agents = []
    while True:
        agent = connect(collector)
        agent.send(Message.HELLO, {"host": "h"})
        kind, answer = wire.read_frame(agent.socket.makefile("rb"))
        if kind != Message.WELCOME:
            break
        agents.append(agent)
    assert "limit on open files is 200; raise the hard limit" in answer["reason"]
    collector.wait_for_log("the collector is full")
    assert len(agents) > 100  # The soft limit has been raised.
    assert agents[0].submit(simple_batch()) == STORED
    collector.settle()
    agents[0].socket.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: metric(collector, "agents_connected") < len(agents))
    assert connect(collector).greet().submit(simple_batch()) == STORED
