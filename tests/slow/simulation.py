"""A made-up fleet whose services are deployed anew and whose pods come and go."""

import contextlib
import functools
import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgpack
import zstandard

from harness import Collector, build_id, compile_program, run
from wire import FLAG_USER_CHAIN, KIND_ELF, METHOD_FP, STORED, Connection, Message, frame, varints

HOUR_S, DAY_S = 3600, 86_400
HZ, PERIOD_NS = 19, 52_631_579
SERVICES, THREADS_A_POD = 5, 4
FUNCTIONS, SITES_A_FUNCTION = 64, 4
LEAVES = 16  # The addresses at which a path may end.
PATHS, DEPTHS = 2000, range(12, 30)  # The call paths of a build, and their lengths.
WAITING_SHARE = 0.1  # Of the batches, which are of off-CPU samples.
EVENTS = [["cpu-clock", METHOD_FP, HZ], ["offcpu", METHOD_FP, 0]]
# The cumulative weights of a build's chains. Paths follow Zipf's law, and favour their first leaf.
POPULARITY = list(itertools.accumulate(
    ((leaf + 1) ** 0.25 - leaf ** 0.25) / rank
    for rank in range(1, PATHS + 1) for leaf in range(LEAVES)))
ROOT_PID_NAMESPACE = 0xeffffffc
HEAD_VARIANTS = 8
_varints = functools.cache(varints)


@functools.cache
def _heads(seconds: int, samples: int, is_waiting: bool, seed: int) -> tuple[bytes, int]:
    """The threads, times and weights of a batch's samples, and the sum of those weights."""
    draw = random.Random(seed).randrange
    weights = [1000 << draw(20) if is_waiting else PERIOD_NS for _ in range(samples)]
    return b"".join(_varints(draw(THREADS_A_POD), 0, index * seconds // samples, FLAG_USER_CHAIN,
                             weight + 1) for index, weight in enumerate(weights)), sum(weights)


@contextlib.contextmanager
def quiet_collector(*arguments: object, **options: object) -> Iterator[Collector]:
    """A collector whose log is printed only after a failure."""
    with contextlib.ExitStack() as stack:
        collector = stack.enter_context(Collector(*arguments, **options))
        yield collector
        with contextlib.redirect_stdout(None):
            stack.close()


class Program:
    """A real ELF file, so that the collector stores it and names its addresses."""

    def __init__(self, directory: Path):
        source = directory / "server.c"
        source.write_text("volatile int sink;\n" + "".join(
            f"void step{index}(void) {{ sink += {index}; sink *= 3; sink ^= 5; }}\n"
            for index in range(FUNCTIONS)))
        path = compile_program(source, directory / "server", "-shared", "-fPIC", "-nostdlib",
                               "-Wl,--build-id")
        self.content, self.identity = path.read_bytes(), bytes.fromhex(build_id(path))
        symbols = [line.split() for line in run("nm", path).stdout.splitlines()]
        self.addresses = b"".join(
            varints(0, int(start, 16) + 1 + 4 * site) for start, _, name in symbols
            if name.startswith("step") for site in range(SITES_A_FUNCTION))


class Build:
    """A version of a service. A few of its call paths are hot, and most are rare."""

    def __init__(self, program: Program, service: int, version: int, generator: random.Random):
        self.service, self.version = f"service{service}", str(version)
        self.identity = generator.randbytes(len(program.identity))
        self.content = program.content.replace(program.identity, self.identity)
        self.addresses = program.addresses
        sites, paths = range(FUNCTIONS * SITES_A_FUNCTION), [[]]
        for _ in range(PATHS):  # Each path leaves an earlier one near its leaf.
            outer = generator.choice(paths)[:generator.choice(DEPTHS)][:-2]
            paths.append(outer + generator.choices(
                sites, k=max(DEPTHS.start - len(outer), generator.randint(1, 4))))
        self.chains = []  # Each path with each of its leaves, as the wire has them.
        for path in paths[1:]:
            lengths, callers = varints(0, len(path) + 1), varints(*reversed(path))
            leaves = (_varints((path[-1] + step) % len(sites)) for step in range(LEAVES))
            self.chains += [leaf + lengths + leaf + callers for leaf in leaves]

    def row(self, is_available: bool) -> list:
        return [KIND_ELF, self.identity, f"/opt/{self.service}", is_available]


class Pod(NamedTuple):
    build: Build
    number: int


class Key(NamedTuple):
    """The samples whose totals must stay exact."""
    hour: int
    host: str
    service: str
    pod: str
    version: str
    event: str


class Shipment(NamedTuple):
    """A batch, and what it must add to the views."""
    run: bytes
    message: bytes
    key: Key
    count: int
    weight: int
    lost: int


class Fleet:
    def __init__(self, program: Program, hosts: int, pods_a_host: int, generator: random.Random):
        self._program, self._generator = program, generator
        self._versions, self._pod_numbers = itertools.count(1), itertools.count(1)
        self.builds = [self._build(service) for service in range(SERVICES)]
        self._pods = [[self._pod(self.builds[(host + slot) % SERVICES])
                       for slot in range(pods_a_host)] for host in range(hosts)]
        self._runs = [(generator.randbytes(16), itertools.count(1)) for _ in range(hosts)]

    def _build(self, service: int) -> Build:
        return Build(self._program, service, next(self._versions), self._generator)

    def _pod(self, build: Build) -> Pod:
        return Pod(build, next(self._pod_numbers))

    def deploy(self, service: int) -> Build:
        """Replaces the service's pods with those of a new build."""
        old, new = self.builds[service], self._build(service)
        self.builds[service] = new
        for pods in self._pods:
            pods[:] = [self._pod(new) if pod.build is old else pod for pod in pods]
        return new

    def churn(self, share: float) -> None:
        for pods in self._pods:
            pods[:] = [self._pod(pod.build) if self._generator.random() < share else pod
                       for pod in pods]

    def _message(self, host: int, start: int, fields: dict) -> bytes:
        body = {"host": f"host{host}", "arch": "x86_64", "cpus": 16, "start": start, "seconds": 1,
                "events": EVENTS[:1], "whole_host": True,
                "scope": [host + 1, ROOT_PID_NAMESPACE]} | fields
        identity, sequences = self._runs[host]
        return frame(Message.BATCH, {"run": identity, "sequence": next(sequences),
                                     "body": zstandard.compress(msgpack.packb(body), 1)})

    def upload(self, connection: Connection, builds: list[Build], now: int) -> None:
        """Announces the builds in a batch without samples, and uploads them."""
        connection.socket.sendall(self._message(
            0, now, {"binaries": [build.row(True) for build in builds]}))
        assert connection.expect(Message.ACK).get("status", STORED) == STORED
        while len(connection.wanted) < len(builds):
            connection.expect(Message.WANT)
        for build in builds:
            objection = connection.upload(build.identity, build.content, 1 << 20)
            assert not objection, objection
        connection.wanted.clear()

    def ship(self, host: int, start: int, seconds: int, samples: int) -> list[Shipment]:
        """A batch for each pod of the host. The seconds must lie within one hour."""
        return [self._ship(host, pod, start, seconds, samples // len(self._pods[host]))
                for pod in self._pods[host]]

    def _ship(self, host: int, pod: Pod, start: int, seconds: int, samples: int) -> Shipment:
        build, is_waiting = pod.build, self._generator.random() < WAITING_SHARE
        variant = self._generator.randrange(HEAD_VARIANTS)
        heads, total = _heads(seconds, samples, is_waiting, variant)
        chains = self._generator.choices(build.chains, cum_weights=POPULARITY, k=samples)
        name, lost = f"{build.service}-{pod.number}", self._generator.choice([0, 0, 0, 7])
        container = f"{hash((pod.number, host)) % 2 ** 64:016x}" * 4
        message = self._message(host, start, {
            "seconds": seconds, "count": samples, "events": [EVENTS[is_waiting]],
            "binaries": [build.row(False)],
            "processes": [[pod.number, 1, "server", f"/opt/{build.service}",
                           f"/kubepods/{name}/{container}", build.service, container,
                           [["pod", name], ["version", build.version]]]],
            "threads": [[0, 100 + thread, f"worker{thread}", "sleep" * is_waiting]
                        for thread in range(THREADS_A_POD)],
            "losses": [[0, start, "ring_full", lost]] * bool(lost),
            "addresses": build.addresses, "heads": heads, "chains": b"".join(chains)})
        key = Key(start // HOUR_S * HOUR_S, f"host{host}", build.service, name, build.version,
                  EVENTS[is_waiting][0])
        return Shipment(self._runs[host][0], message, key, samples, total, lost)
