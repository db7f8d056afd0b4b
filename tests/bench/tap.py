"""Stands between an agent and a collector, and keeps what the agent sends."""

import contextlib
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgpack
import zstandard

from harness import Process, wait_for
from wire import HEADER, Message, connect


@dataclass
class Arrival:
    """A batch."""
    time_s: float
    body: dict
    wire_bytes: int  # With its framing, and all but uploads since the batch before.
    follows_upload: bool  # Part of a file was sent since the batch before.

    @property
    def samples(self) -> int:
        return self.body.get("count", 0)


@dataclass
class Tap:
    address: str
    batches: list[Arrival] = field(default_factory=list)
    files: dict[bytes, bytearray] = field(default_factory=lambda: defaultdict(bytearray))

    def next_batch(self, agent: Process) -> Arrival:
        known = len(self.batches)
        wait_for(lambda: len(self.batches) > known or agent.returncode is not None, "a batch")
        assert agent.returncode is None, agent
        return self.batches[known]


def _pass_answers(collector: socket.socket, agent: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := collector.recv(65536):
            agent.sendall(data)


def _relay(tap: Tap, listener: socket.socket, address: str) -> None:
    with (contextlib.suppress(OSError), listener.accept()[0] as agent,
          connect(address) as collector, agent.makefile("rb") as stream):
        threading.Thread(target=_pass_answers, args=(collector, agent), daemon=True).start()
        wire_bytes, has_uploaded = 0, False
        while header := stream.read(HEADER.size):
            _, _, kind, length = HEADER.unpack(header)
            payload = stream.read(length)
            message = msgpack.unpackb(payload)
            if kind == Message.CHUNK:
                tap.files[message["id"]] += zstandard.decompress(message["data"], 1 << 20)
                has_uploaded = True
            else:
                wire_bytes += HEADER.size + length
            if kind == Message.BATCH:
                body = msgpack.unpackb(zstandard.decompress(message["body"]),
                                       unicode_errors="surrogateescape")
                tap.batches.append(Arrival(time.monotonic(), body, wire_bytes, has_uploaded))
                wire_bytes, has_uploaded = 0, False
            collector.sendall(header + payload)
        collector.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def tapping(collector_address: str) -> Iterator[Tap]:
    """Serves one connection."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tap = Tap("%s:%d" % listener.getsockname())
        threading.Thread(target=_relay, args=(tap, listener, collector_address),
                         daemon=True).start()
        yield tap
