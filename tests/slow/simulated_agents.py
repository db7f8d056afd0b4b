"""Many agents in one event loop. Each replays recorded batches under its own host name and ids.

They behave as agent/uplink/uplink.c does: they keep a batch until it is acknowledged, upload the
binaries that they are asked for, ping, and reconnect with the same backoff and timeouts.
"""

import asyncio
import asyncio.sslproto
import functools
import os
import random
import ssl
import time
from collections import Counter
from dataclasses import dataclass, field

import msgpack
import zstandard

from corpus import Corpus
from replay import CHUNK_BYTES, IN_FLIGHT, batch_frame
from wire import DUPLICATE, HEADER, REFUSED, Message, frame

WELCOME_TIMEOUT_S, PING_INTERVAL_S = 10, 30
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.1, 30
# These describe the time of the recording, or the end of its agent's run.
NOT_REPLAYED = "losses", "last", "head_ms", "tail_ms"

asyncio.sslproto.SSLProtocol.max_size = 16 << 10  # Each connection would otherwise take 256 KiB.


@dataclass(eq=False)
class Fleet:
    """What the agents share, and what they count."""
    corpus: Corpus
    port: int
    tls: ssl.SSLContext
    token: str
    interval_s: int
    # One process stands for many machines, and would miss its own timeouts without this limit.
    handshakes: asyncio.Semaphore
    is_sampling: bool = True
    connected: int = 0
    unacknowledged: int = 0
    sent: Counter = field(default_factory=Counter)  # Samples, by host.
    batches: int = 0
    duplicates: int = 0
    complaints: list[str] = field(default_factory=list)  # Refusals and goodbyes.

    @functools.cache
    def chunks(self, identity: bytes) -> list[dict]:
        content = self.corpus.files[identity]
        return [{"offset": offset, "last": offset + CHUNK_BYTES >= len(content),
                 "data": zstandard.compress(content[offset:offset + CHUNK_BYTES], 1)}
                for offset in range(0, len(content), CHUNK_BYTES)]


class Agent:
    def __init__(self, fleet: Fleet, index: int):
        self.fleet, self.host, self._index = fleet, f"host{index}", index
        workloads = list(fleet.corpus.batches.values())
        self._bodies = workloads[index % len(workloads)]
        self._run = os.urandom(16)
        self._spool: dict[int, bytes] = {}  # Wire frames, by sequence.
        self._in_flight: set[int] = set()
        self._writer: asyncio.StreamWriter | None = None  # Set once it has been welcomed.
        self._backoff_s = 0.0

    def _seal(self, sequence: int, start: int) -> None:
        recorded = self._bodies[(self._index + sequence) % len(self._bodies)]
        body = {key: value for key, value in recorded.items() if key not in NOT_REPLAYED} | {
            "host": self.host, "start": start, "seconds": self.fleet.interval_s,
            "scope": [self._index + 1, *recorded["scope"][1:]]}
        self._spool[sequence] = batch_frame(body, self._run, sequence)
        self.fleet.sent[self.host] += body["count"]
        self.fleet.batches += 1
        self.fleet.unacknowledged += 1

    def _send_batches(self) -> None:
        for sequence, content in self._spool.items():
            if not self._writer or self._writer.is_closing() or len(self._in_flight) >= IN_FLIGHT:
                return
            if sequence not in self._in_flight:
                self._in_flight.add(sequence)
                self._writer.write(content)

    async def sample(self) -> None:
        """Seals a batch in each interval, whether or not it is connected."""
        interval_s = self.fleet.interval_s
        due, sequence = time.time() + random.uniform(0, interval_s), 1
        while True:
            await asyncio.sleep(due - time.time())
            if not self.fleet.is_sampling:
                return
            self._seal(sequence, int(due) - interval_s)
            self._send_batches()
            due, sequence = due + interval_s, sequence + 1

    async def ping(self) -> None:
        await asyncio.sleep(random.uniform(0, PING_INTERVAL_S))
        while True:
            if self._writer and not self._writer.is_closing():
                self._writer.write(frame(Message.PING, {}))
            await asyncio.sleep(PING_INTERVAL_S)

    def _handle_ack(self, ack: dict) -> None:
        if ack.get("status") == REFUSED:
            self.fleet.complaints.append(f"a batch of {self.host} was refused: {ack['reason']}")
        self.fleet.duplicates += ack.get("status") == DUPLICATE
        self.fleet.unacknowledged -= 1
        del self._spool[ack["sequence"]]
        self._in_flight.remove(ack["sequence"])
        self._backoff_s = 0
        self._send_batches()

    def _upload(self, want: dict) -> None:
        if want["id"] not in self.fleet.corpus.files:
            self._writer.write(frame(Message.UNAVAILABLE, want | {"reason": "it was not recorded"}))
            return
        for chunk in self.fleet.chunks(want["id"]):
            self._writer.write(frame(Message.CHUNK, want | chunk))

    async def _read(self, reader: asyncio.StreamReader) -> tuple[int, dict]:
        _, _, kind, length = HEADER.unpack(await reader.readexactly(HEADER.size))
        message = msgpack.unpackb(await reader.readexactly(length))
        if kind == Message.GOODBYE:
            self.fleet.complaints.append(f"{self.host} was sent away: {message['reason']}")
            raise ConnectionError
        return kind, message

    async def _talk(self) -> None:
        """Runs one connection, and raises what ends it."""
        writer = None
        try:
            async with self.fleet.handshakes, asyncio.timeout(WELCOME_TIMEOUT_S):
                reader, writer = await asyncio.open_connection("127.0.0.1", self.fleet.port,
                                                               ssl=self.fleet.tls)
                writer.write(frame(Message.HELLO, {"host": self.host, "token": self.fleet.token}))
                await self._read(reader)
            self._writer = writer
            self.fleet.connected += 1
            self._send_batches()
            while True:
                kind, message = await self._read(reader)
                if kind == Message.ACK:
                    self._handle_ack(message)
                elif kind == Message.WANT:
                    self._upload(message)
        finally:
            self.fleet.connected -= self._writer is not None
            self._writer = None
            self._in_flight.clear()
            if writer:
                writer.transport.abort()

    async def stay_connected(self) -> None:
        # A cancellation that meets a timeout can come out as the timeout.
        while not asyncio.current_task().cancelling():
            try:
                await self._talk()
            except (OSError, asyncio.IncompleteReadError):
                self._backoff_s = min(max(2 * self._backoff_s, FIRST_BACKOFF_S), MAX_BACKOFF_S)
                await asyncio.sleep(self._backoff_s * random.uniform(0.5, 1))
