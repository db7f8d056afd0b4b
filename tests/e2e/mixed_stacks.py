"""A small fleet whose stacks have the frames of runtimes among native ones.

A stack is written outermost first. `NAME@FILE:LINE` is a frame of the language that the file's
ending implies, and any other word is a native frame.
"""

import time

import wire

LANGUAGES = {"py": "python", "rb": "ruby", "php": "php", "java": "java"}
PERIOD = 10_000_000
HOSTS = ["web1", "web2", "web3", "web4"]
OUTLIER = "web4"
MAIN = "start eval <module>@{root}/app.py:9 run@{root}/app.py:4"
# Each host has these 100 samples in each version, and its sources are in /srv/VERSION.
STACKS = {
    MAIN: 10,
    "start eval <module>@{root}/app.py:9 run@{root}/app.py:5 call malloc": 20,
    MAIN + " sort eval Mill.turn@{root}/mill.py:7": 25,
    MAIN + " run@{root}/jobs/__init__.py:2 run": 5,
    "start eval <module>@{root}/app.py:9 embed run@{root}/hook.rb:3 malloc": 8,
    "start vm Mill::turn@{root}/index.php:12": 2,
    "start run malloc": 30,
}
# Version 2 adds this many samples in the `run` of jobs/__init__.py, and so does OUTLIER in Ruby's.
GROWTH = 60
TOTAL = len(HOSTS) * (200 + GROWTH) + 2 * GROWTH
FRAME_ITEM, UNKNOWN_BOUNDARY = 0, 3


def address_of(batch, word, symbol=None):
    name, _, place = word.partition("@")
    if not place:
        return batch.function(name)
    file, _, line = place.rpartition(":")
    return batch.runtime_frame(LANGUAGES[file.rpartition(".")[2]], name, file, int(line), symbol)


def batch_of(stacks, host="web1", **fields):
    batch = wire.Batch(host)
    batch.fields |= fields
    for stack, count in stacks.items():
        chain = [address_of(batch, word) for word in reversed(stack.split())]
        for _ in range(count):
            batch.add_chain(chain, weight=PERIOD)
    return batch


def cut_batch(stack):
    """A sample with these runtime frames, whose native stack ends in a binary that is missing."""
    batch = wire.Batch(method=wire.METHOD_DWARF)
    pc = batch.address(batch.binary(wire.KIND_ELF, b"\x77" * 20, "/opt/vm"), 0x1000)
    items = [address_of(batch, word) * 4 + FRAME_ITEM for word in reversed(stack.split())]
    items.append(UNKNOWN_BOUNDARY)
    lacks_outer_frames = stack.startswith("[truncated]")
    batch.columns["runtime"] += wire.varints(len(items) * 2 + lacks_outer_frames, *items)
    batch.add_copy(pc, {}, 64)
    flags = wire.FLAG_USER_PC | wire.FLAG_REGISTERS | wire.FLAG_STACK | wire.FLAG_RUNTIME
    batch.columns["heads"] = wire.varints(0, 0, 0, flags, PERIOD + 1)
    return batch


def send(collector, *batches):
    with wire.Connection(collector.address) as agent:
        agent.greet()
        for batch in batches:
            assert agent.submit(batch) == wire.STORED
    collector.settle()
    return collector.store


def send_fleet(collector):
    start, batches = int(time.time()) // 10 * 10 - 60, []
    for version in 1, 2:
        for host in HOSTS:
            stacks = STACKS | {MAIN + " run@{root}/jobs/__init__.py:3": GROWTH * (version == 2),
                               "start vm run@{root}/hook.rb:4 spin": GROWTH * (host == OUTLIER)}
            stacks = {stack.format(root=f"/srv/{version}"): n for stack, n in stacks.items()}
            batches.append(batch_of(stacks, host, start=start + 10 * version, seconds=10,
                                    labels=[["version", str(version)]]))
    return send(collector, *batches)
