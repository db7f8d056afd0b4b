"""A small agent that follows schema/wire.md and shares no code with the product."""

import enum
import os
import socket
import struct
import time
from collections import defaultdict

import msgpack
import zstandard

from harness import TIMEOUT_S

Message = enum.IntEnum(
    "Message",
    "HELLO WELCOME BATCH ACK WANT CHUNK UNAVAILABLE RECEIVED PING PONG GOODBYE BOOST BOOSTED")
STORED, DUPLICATE, REFUSED = range(3)
METHOD_NONE, METHOD_DWARF, METHOD_FP = range(3)
KIND_ELF, KIND_KERNEL, KIND_JIT_FUNCTION = 0, 1, 4
RUNTIME_KINDS = {"python": 8, "ruby": 9, "php": 10, "java": 11, "javascript": 12}
FLAG_USER_CHAIN, FLAG_REGISTERS, FLAG_STACK, FLAG_USER_PC, FLAG_RUNTIME = 1, 2, 4, 64, 256
HEADER = struct.Struct(">2sBBI")
WORD_BYTES = 8


def varints(*numbers):
    out = bytearray()
    for number in numbers:
        while number >= 0x80:
            out.append(number & 0x7f | 0x80)
            number >>= 7
        out.append(number)
    return bytes(out)


def zigzag(number):
    return number * 2 if number >= 0 else -number * 2 - 1


def frame(kind, payload, version=1):
    """The payload is a map, or bytes to send as they are."""
    if not isinstance(payload, bytes):
        payload = msgpack.packb(payload, unicode_errors="surrogateescape")
    return HEADER.pack(b"FS", version, kind, len(payload)) + payload


def read_frame(stream):
    """The next (type, map) from a binary file, or None at its end."""
    header = stream.read(HEADER.size)
    if not header:
        return None
    magic, version, kind, length = HEADER.unpack(header)
    assert (magic, version) == (b"FS", 1)
    return kind, msgpack.unpackb(stream.read(length))


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=TIMEOUT_S)


class Batch:
    """One thread's samples of one event. Tests may change `fields` and `columns` at will."""

    def __init__(self, host="by-hand", method=METHOD_FP):
        self.run, self.sequence = os.urandom(16), 1
        self.fields = {
            "host": host, "arch": "x86_64", "kernel": "6.1.0", "cpu_model": "Model 7", "cpus": 4,
            "agent_version": "wire.py", "start": int(time.time()), "seconds": 1, "count": 0,
            "events": [["cpu-clock", method, 99, 0, 0]],
            "processes": [[42, 1, "server", "/opt/server", "", "", "", []]],
            "threads": [[0, 43, "worker", ""]],
            "binaries": [],
        }
        self.columns = defaultdict(bytes)
        self._address_count = 0
        self._last_stack_end = 0

    def binary(self, kind, identity, name, available=False):
        self.fields["binaries"].append([kind, identity, name, available])
        return len(self.fields["binaries"]) - 1

    def address(self, binary, offset):
        self.columns["addresses"] += varints(binary, offset)
        self._address_count += 1
        return self._address_count - 1

    def function(self, name):
        """An address that needs no file to be named."""
        return self.address(self.binary(KIND_JIT_FUNCTION, b"", name), 1)

    def runtime_frame(self, language, name, file="", line=0, symbol=None):
        """An address in a function of a runtime. It may stand anywhere in a chain."""
        binary = self.binary(RUNTIME_KINDS[language], b"", name)
        self.fields.setdefault("functions", []).append([binary, file, 0, 0, b"", symbol])
        return self.address(binary, line)

    def _add_head(self, flags, weight):
        self.columns["heads"] += varints(0, 0, 0, flags, 0 if weight is None else weight + 1)
        self.fields["count"] += 1
        return self

    def add_chain(self, user, kernel=(), weight=1000):
        """Adds a sample that the kernel walked. Addresses come leaf first."""
        self.columns["chains"] += varints([*kernel, *user][0], len(kernel), *kernel,
                                          len(user), *user)
        return self._add_head(FLAG_USER_CHAIN, weight)

    def add_copy(self, pc, code_words, length, weight=1000, kernel=()):
        """Adds a sample with a stack copy that holds {position in words: code address}."""
        end = 0x7ffd_0000_0000
        self.columns["chains"] += varints([*kernel, pc][0], len(kernel), *kernel)
        self.columns["registers"] += varints(pc + 1 if kernel else 0, 0)
        self.columns["stacks"] += varints(zigzag(end - self._last_stack_end), length,
                                          len(code_words))
        self._last_stack_end, next_position = end, 0
        for position, address in sorted(code_words.items()):
            self.columns["stacks"] += varints(position - next_position, address * 4)
            next_position = position + 1
        return self._add_head(FLAG_USER_PC | FLAG_REGISTERS | FLAG_STACK, weight)

    def body(self):
        return msgpack.packb(self.fields | self.columns, unicode_errors="surrogateescape")

    def message(self, **overrides):
        return {"run": self.run, "sequence": self.sequence, "skew_ms": 0,
                "body": zstandard.compress(self.body())} | overrides


def simple_batch(samples=1, **options):
    """A batch of samples whose stack is caller;callee."""
    batch = Batch(**options)
    chain = [batch.function("callee"), batch.function("caller")]
    for _ in range(samples):
        batch.add_chain(chain)
    return batch


class Connection:
    def __init__(self, address, tls_context=None):
        self.socket = connect(address)
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket,
                                                  server_hostname=address.rpartition(":")[0])
        self.name = "%s:%d" % self.socket.getsockname()[:2]
        self.wanted = []  # Ids that the collector has asked for.
        self._input = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._input.close()
        self.socket.close()

    def send(self, kind, payload):
        self.socket.sendall(frame(kind, payload))

    def expect(self, expected):
        """The next message, past any *want*."""
        while True:
            received = read_frame(self._input)
            assert received, f"closed while waiting for {expected.name}"
            kind, message = received
            if kind == Message.WANT:
                self.wanted.append(message["id"])
            if kind == expected:
                return message
            assert kind == Message.WANT, f"expected {expected.name}, got {received}"

    def read_to_end(self):
        """All that the collector sends until it closes the connection."""
        received = []
        try:
            while item := read_frame(self._input):
                received.append(item)
        except ConnectionResetError:
            pass
        return received

    def greet(self, host="by-hand", **extra):
        self.send(Message.HELLO, {"host": host, "agent_version": "wire.py"} | extra)
        self.welcome = self.expect(Message.WELCOME)
        return self

    def submit(self, batch, **overrides):
        """Sends a batch and returns its ack's status."""
        self.send(Message.BATCH, batch.message(**overrides))
        ack = self.expect(Message.ACK)
        assert (ack["run"], ack.get("sequence", 0)) == (batch.run, batch.sequence)
        return ack.get("status") or STORED

    def upload(self, identity, content, chunk_bytes=4096):
        """Returns the collector's objection, if any."""
        for offset in range(0, len(content), chunk_bytes):
            self.send(Message.CHUNK, {
                "id": identity, "offset": offset, "last": offset + chunk_bytes >= len(content),
                "data": zstandard.compress(content[offset:offset + chunk_bytes])})
        received = self.expect(Message.RECEIVED)
        assert received["id"] == identity
        return received.get("error")
