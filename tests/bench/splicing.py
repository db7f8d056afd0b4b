"""Grows the workloads' real samples into the batches of a large fleet.

To make a sample, it cuts a recorded stack at a random frame, and replaces the inner part with that
of another stack that passes through the same address. New stacks therefore keep appearing, and they
share frames as real stacks do. The stacks are read from the public views and sent as frame-pointer
chains, so any release can be given the same samples.
"""

import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator

import corpus
import workloads
from bench import Bench
from harness import Store
from replay import Feeder, Load, feeding
from wire import FLAG_USER_CHAIN, METHOD_FP, varints

START = 1_700_000_000
MIN_HOSTS, MAX_HOSTS, ROWS_A_HOST = 10, 1000, 10_000
ZONES, PROCESSES, THREADS = "abc", 4, 16
BATCH_ROWS, BATCH_S, PERIOD_NS = 500, 10, 52_631_579
NAMES = ["server", "worker", "proxy", "cache"]
WAITING_HOSTS = 7  # One host in so many sends off-CPU samples, if any does.
KEPT_REPEATS = 0.25  # The share of repeated stacks that a varied fleet leaves as they are.
IN_FLIGHT, PART_BATCHES = 128, 1000

# Indexes of addresses, leaf first. Those in the kernel are negative.
Stack = tuple[int, ...]
_varint = functools.cache(varints)


class Program:
    """The recorded stacks of one workload."""

    def __init__(self, store: Store, bodies: list[dict]):
        listed = {row[1].hex(): row[:3] for body in bodies for row in body["binaries"] if row[1]}
        self.binaries = [[*row, False] for row in listed.values()]
        numbers = {build_id: number for number, build_id in enumerate(listed)}
        indexes, stacks = {}, defaultdict(list)
        self.addresses = {}  # As the wire has them, by index.
        for stack_id, build_id, address, in_kernel in store.rows(
                "SELECT stack_id, build_id, address, kind = 'kernel' FROM stack_frames "
                "WHERE NOT inlined AND build_id IS NOT NULL ORDER BY stack_id, depth"):
            if (build_id, address) not in indexes:
                index = indexes[build_id, address] = ~len(indexes) if in_kernel else len(indexes)
                self.addresses[index] = varints(numbers[build_id], address)
            stacks[stack_id].append(indexes[build_id, address])

        self._samples, self._passing = [], defaultdict(list)
        for stack_id, count in store.rows("SELECT stack_id, sum(count) FROM samples GROUP BY 1"):
            if stack := tuple(stacks[stack_id]):
                self._samples += [stack] * count
                for level, address in enumerate(stack):
                    self._passing[address] += [(stack, level)] * count
        self._user_addresses = [index for index in self.addresses if index >= 0]

    def draw(self, generator: random.Random) -> Stack:
        outer = generator.choice(self._samples)
        cut = int(generator.random() * len(outer))
        inner, level = generator.choice(self._passing[outer[cut]])
        return inner[:level] + outer[cut:]

    def vary(self, stack: Stack, generator: random.Random) -> Stack:
        """Adds a random innermost user frame."""
        level = _kernel_depth(stack)
        return (*stack[:level], generator.choice(self._user_addresses), *stack[level:])


def _kernel_depth(stack: Stack) -> int:
    return next((level for level, address in enumerate(stack) if address >= 0), len(stack))


@functools.cache
def _programs(bench: Bench) -> list[Program]:
    gathered, programs = corpus.gather(bench), []
    for name, bodies in gathered.batches.items():
        with bench.directory() as directory, feeding(directory, gathered.bucket_s) as feeder:
            feeder.supply(bodies, gathered.files)
            feeder.send(bodies)
            workloads.check_stacks(feeder.store, [name], corpus.count(bodies))
            programs.append(Program(feeder.store, bodies))
    return programs


def _columns(program: Program, samples: list[tuple[int, int, Stack]]) -> dict[str, object]:
    """Each sample is its second, its thread and its stack."""
    used = dict.fromkeys(itertools.chain.from_iterable(stack for _, _, stack in samples))
    encode = {address: _varint(index) for index, address in enumerate(used)}.__getitem__
    heads, chains = [], []
    for second, thread, stack in sorted(samples, key=lambda sample: sample[0]):
        level = _kernel_depth(stack)
        heads.append(_varint(thread, 0, second, FLAG_USER_CHAIN, PERIOD_NS + 1))
        chains += [encode(stack[0]), _varint(level), *map(encode, stack[:level]),
                   _varint(len(stack) - level), *map(encode, stack[level:])]
    return {"count": len(samples), "binaries": program.binaries, "heads": b"".join(heads),
            "chains": b"".join(chains), "addresses": b"".join(map(program.addresses.get, used))}


def hosts_for(rows: int) -> int:
    return min(max(rows // ROWS_A_HOST, MIN_HOSTS), MAX_HOSTS)


def seconds_for(rows: int) -> int:
    """The time that so many rows cover, from START on."""
    return rows // BATCH_ROWS // hosts_for(rows) * BATCH_S


class Fleet:
    """Hosts that take turns to send a batch. Each runs one of the workloads.

    With `is_varied`, most samples that would repeat a stack are changed so that they do not.
    """

    def __init__(self, bench: Bench, hosts: int, has_waits: bool = False, is_varied: bool = False):
        self._corpus, self._programs = corpus.gather(bench), _programs(bench)
        self._hosts, self._has_waits, self._is_varied = hosts, has_waits, is_varied
        self._generator, self._numbers = random.Random(1), itertools.count()
        self._seen = set()

    def supply(self, feeder: Feeder) -> None:
        feeder.supply([body | {"start": START} for bodies in self._corpus.batches.values()
                       for body in bodies], self._corpus.files)

    def _stack(self, service: int) -> Stack:
        program, generator = self._programs[service], self._generator
        stack = program.draw(generator)
        if self._is_varied:
            while hash((service, stack)) in self._seen and generator.random() > KEPT_REPEATS:
                stack = program.vary(stack, generator)
            self._seen.add(hash((service, stack)))
        return stack

    def _body(self, version: int) -> dict:
        turn, host = divmod(next(self._numbers), self._hosts)
        service, generator = host % len(self._programs), self._generator
        is_waiting = self._has_waits and host % WAITING_HOSTS == WAITING_HOSTS - 1
        samples, rows = [], set()
        while len(rows) < BATCH_ROWS:
            second, thread = divmod(int(generator.random() * BATCH_S * THREADS), THREADS)
            samples.append((second, thread, self._stack(service)))
            rows.add(samples[-1][1:])
        return _columns(self._programs[service], samples) | {
            "host": f"host{host}", "arch": "x86_64", "cpus": 16,
            "labels": [["version", str(version)], ["zone", ZONES[host % len(ZONES)]]],
            "start": START + turn * BATCH_S, "seconds": BATCH_S,
            "events": [["offcpu", METHOD_FP, 0] if is_waiting else ["cpu-clock", METHOD_FP, 19]],
            "processes": [[100 + index, 1, NAMES[index], "/usr/bin/app",
                           "/system.slice/app.service", f"service{service}", "", []]
                          for index in range(PROCESSES)],
            "threads": [[index // len(NAMES), 200 + index, NAMES[index % len(NAMES)],
                         "sleep" * is_waiting] for index in range(THREADS)]}

    def tenths(self, rows: int) -> Iterator[list[dict]]:
        """The batches of so many rows, in ten parts. The later five have another `version`."""
        for tenth in range(10):
            yield [self._body(1 + tenth // 5) for _ in range(rows // BATCH_ROWS // 10)]

    def until(self, stacks: int) -> Iterator[list[dict]]:
        """The further batches that bring a varied fleet to so many stacks, in parts."""
        while len(self._seen) < stacks:
            bodies = []
            while len(self._seen) < stacks and len(bodies) < PART_BATCHES:
                bodies.append(self._body(1))
            yield bodies


def send(feeder: Feeder, bodies: list[dict]) -> Load:
    return feeder.send(bodies, IN_FLIGHT, shares_connection=True)
