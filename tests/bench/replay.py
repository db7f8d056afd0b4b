"""Sends batches to a collector as agents would, and measures what they cost it."""

import contextlib
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgpack
import zstandard

from bench import require
from corpus import count
from harness import BUILD, Collector
from usage import MICRO, family_cpu_s, family_memory_mib, thread_cpu_s
from wire import Connection, Message, frame

KEEP_ALL = ("--retention", "none", "--rollup", "none")
CHUNK_BYTES = 1 << 20
IN_FLIGHT = 16  # As an agent allows itself.


class Load(NamedTuple):
    """What a replay cost, for each sample."""
    cpu_us: float  # With child processes.
    writer_us: float
    elapsed_us: float  # Until the last batch was acknowledged.
    memory_mib: float  # In all, afterwards, without the mapped files that the kernel can drop.


def split(bodies: list[dict]) -> tuple[list[dict], list[dict]]:
    """The first third, which warms a collector, and the rest."""
    return bodies[:len(bodies) // 3], bodies[len(bodies) // 3:]


def deal(bodies: list[dict], hosts: int) -> list[dict]:
    """Hands the batches to that many hosts in turn."""
    return [body | {"host": f"host{index % hosts}"} for index, body in enumerate(bodies)]


def batch_frame(body: dict, run: bytes, sequence: int) -> bytes:
    packed = msgpack.packb(body, unicode_errors="surrogateescape")
    return frame(Message.BATCH, {"run": run, "sequence": sequence,
                                 "body": zstandard.compress(packed)})


class Feeder:
    """A collector, and a connection to it for each host."""

    def __init__(self, collector: Collector, stack: contextlib.ExitStack):
        self.collector, self.store = collector, collector.store
        self._stack, self._connections = stack, {}
        self._runs = defaultdict(lambda: (os.urandom(16), itertools.count(1)))

    def _connection(self, host: str) -> Connection:
        if host not in self._connections:
            self._connections[host] = self._stack.enter_context(
                Connection(self.collector.address)).greet(host)
        return self._connections[host]

    def _frame(self, body: dict) -> bytes:
        run, sequence = self._runs[body["host"]]
        return batch_frame(body, run, next(sequence))

    def supply(self, bodies: list[dict], files: dict[bytes, bytes]) -> None:
        """Uploads the files that those batches will need, announced by a batch without samples."""
        binaries = {row[1]: [*row[:3], True] for body in bodies for row in body["binaries"]
                    if row[1] in files}
        connection = self._connection("supplier")
        announcement = {key: bodies[0][key] for key in ("arch", "start", "seconds", "events")}
        connection.socket.sendall(
            self._frame(announcement | {"host": "supplier", "binaries": list(binaries.values())}))
        connection.expect(Message.ACK)
        while connection.wanted:
            identity = connection.wanted.pop(0)
            objection = connection.upload(identity, files[identity], CHUNK_BYTES)
            require(not objection, f"{binaries[identity][2]} was refused: {objection}")
        self.collector.settle()

    def send(self, bodies: list[dict], in_flight: int = IN_FLIGHT,
             shares_connection: bool = False) -> Load:
        """Returns once the samples are committed and named. `in_flight` is for each connection."""
        # Nobody will upload what supply() has not, so the collector must not wait for that.
        frames = [(self._connection("relay" if shares_connection else body["host"]),
                   self._frame(body | {"binaries": [[*row[:3], False]
                                                    for row in body["binaries"]]}))
                  for body in bodies]
        pid = self.collector.pid
        cpu_s, writer_s, started = family_cpu_s(pid), thread_cpu_s(pid, "store"), time.monotonic()
        window = in_flight * len({connection for connection, _ in frames})
        for index in range(len(frames) + window):
            if index >= window:
                answer = frames[index - window][0].expect(Message.ACK)
                require(not answer.get("status"), f"a batch was not stored: {answer}")
            if index < len(frames):
                frames[index][0].socket.sendall(frames[index][1])
        elapsed_s = time.monotonic() - started
        self.collector.settle()
        spent = family_cpu_s(pid) - cpu_s, thread_cpu_s(pid, "store") - writer_s, elapsed_s
        return Load(*(MICRO * seconds / count(bodies) for seconds in spent),
                    family_memory_mib(pid, "RssAnon"))


@contextlib.contextmanager
def feeding(data: Path, bucket_s: int, *options: object, cores: int = 0,
            build: Path = BUILD, env: dict[str, str] | None = None) -> Iterator[Feeder]:
    """With `cores`, the collector and its children are confined to that many."""
    allowed = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(
            Collector(data, "--resolution", f"{bucket_s}s", *KEEP_ALL, *options, build=build,
                      env=env, preexec_fn=lambda: os.sched_setaffinity(0, allowed[-cores:])))
        yield Feeder(collector, stack)
