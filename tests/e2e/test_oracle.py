"""The collector's frames for scrubbed samples against libdwfl's for the same samples raw.

tests/tools/unwind_oracle.c takes the samples, and describes its output.
"""

import functools
import platform
from collections import defaultdict

import msgpack
import pytest
import zstandard

import wire
from harness import BUILD, COMPILE, PYTHON, build_id, run

REDIS = ["sh", "-ec", """
    redis-server --port 0 --unixsocket socket --save '' &
    until test -S socket; do sleep 0.02; done
    redis-benchmark -s socket -q -n 60000 -P 4 -r 10000 -t set,get,lpush,sadd,zadd,lrange_100
    redis-cli -s socket shutdown nosave; wait"""]
COMMANDS = {"python": PYTHON, "compile": COMPILE, "redis": REDIS}


def send_batches(agent, directory):
    batch, paths = wire.Batch(), {}
    for batch.sequence, file in enumerate(directory.glob("*.batch"), 1):
        body = msgpack.unpackb(zstandard.decompress(file.read_bytes()))
        assert not body.get("raw")
        paths |= {row[1]: directory / row[2] for row in body["binaries"]}
        assert agent.submit(batch, body=file.read_bytes()) == wire.STORED
        while agent.wanted:
            identity = agent.wanted.pop()
            assert agent.upload(identity, paths[identity].read_bytes(), 1 << 20) is None


def stored_frames(store):
    """By sample number, the (build-id, offset) of each machine frame, leaf first."""
    stacks = defaultdict(list)
    for stack, *frame in store.rows("SELECT stack_id, build_id, address FROM stack_frames "
                                    "WHERE kind = 'user' AND NOT inlined ORDER BY stack_id, depth"):
        stacks[stack].append(tuple(frame))
    return {number: stacks[stack]
            for number, stack in store.rows("SELECT thread, stack_id FROM samples")}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize("program", COMMANDS)
def test_scrubbed_stacks_unwind_as_libdwfl_unwinds_raw_ones(collector, connect, tmp_path, program):
    run(BUILD / "tools/unwind_oracle", "-F", 2999, "--", *COMMANDS[program], cwd=tmp_path)
    send_batches(connect(collector).greet(), tmp_path)
    collector.settle()

    stored, whole = stored_frames(collector.store), 0
    stitched = set(collector.store.column(
        "SELECT thread FROM samples JOIN stacks USING (stack_id) WHERE ending = 'stitched'"))
    identify = functools.cache(lambda path: build_id(tmp_path / path))
    for line in (tmp_path / "expected").read_text().splitlines():
        number, extent, *fields = line.split("\t")
        expected = list(zip(map(identify, fields[::2]), map(int, fields[1::2])))
        may_go_on = extent == "start" or (extent == "cut" and number in stitched)
        frames = stored[number][:len(expected)] if may_go_on else stored[number]
        assert frames == expected, line
        whole += extent == "whole"
    print(f"{whole} of {len(stored)} stacks were compared whole")
    assert whole >= max(1000, 0.85 * len(stored))
