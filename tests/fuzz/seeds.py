"""Writes well-formed inputs for the fuzz targets to start from. Usage: seeds.py DIR TARGET..."""

import struct
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS / "e2e"))
import binary_seeds  # noqa: E402
import perf_data_seeds  # noqa: E402
import runtime_seeds  # noqa: E402
from wire import (FLAG_REGISTERS, FLAG_RUNTIME, FLAG_STACK, FLAG_USER_PC, Batch,  # noqa: E402
                  Message, frame, simple_batch, varints, zigzag)


def runtime_seed(method, flags):
    """Whole stacks, and one that can be stitched, with every kind of boundary."""
    batch = Batch()
    batch.fields["events"] = [["cycles", method, 99, flags, 2]]
    batch.fields["runtimes"] = [["python", "3.9", "/bin/a", "", 9, 0]]
    program = batch.binary(0, b"id", "/lib/libc.so.6")
    loop, other, root = (batch.address(program, offset) for offset in (17, 65, 128))
    function = batch.runtime_frame("python", "f", "a.py", 7) * 4
    items = [function, loop * 4 + 2, function, zigzag(-3) * 4 + 1, function, 3, function]
    for index in range(9):
        batch.columns["runtime"] += varints(2 * len(items) + (index == 0), *items)
        if index < 8:
            batch.add_copy(loop, {1: other, 3: loop, 5: root}, 48)
        else:
            batch._last_stack_end += 32
            batch.add_copy(loop, {1: other}, 16)
    flags = FLAG_USER_PC | FLAG_REGISTERS | FLAG_STACK | FLAG_RUNTIME
    batch.columns["heads"] = varints(0, 0, 0, flags, 2) * 9
    return batch.body()


def generated_code_seed(method, flags):
    """Two runs of generated frames, each with the native frames that called it."""
    batch = Batch()
    batch.fields["events"] = [["cycles", method, 99, flags, 2]]
    program = batch.binary(0, b"id", "/lib/libc.so.6")
    leaf, caller, root = (batch.address(program, offset) for offset in (17, 65, 128))
    generated = batch.address(batch.binary(3, b"memory", "[anon]"), 0x7000_0000)
    function = batch.runtime_frame("java", "A.f", "A.java", 7, "A.f()V") * 4
    enter = [7, generated + 1, zigzag(4) + 1]
    leave = [11, caller + 1, zigzag(8) + 1, 17, 48, 3, 1, generated * 4, 0, zigzag(16) * 4 + 1,
             0, root * 4]
    batch.columns["runtime"] = varints(2 * 7, *enter, function, caller * 4, *leave,
                                       7, 0, 0, function, *leave)
    batch.add_copy(leaf, {1: generated}, 16)
    flags = FLAG_USER_PC | FLAG_REGISTERS | FLAG_STACK | FLAG_RUNTIME
    batch.columns["heads"] = varints(0, 0, 0, flags, 2)
    return batch.body()


def wire_seeds():
    yield simple_batch(3).body()
    yield frame(Message.BATCH, simple_batch().message())
    yield frame(Message.BOOSTED, {"boost": 7, "hz": 499, "duration_ms": 9000, "services": ["web"],
                                  "labels": [["a", "b"]], "status": 1, "granted_hz": 99,
                                  "reason": "its --max-boost is 99"})
    for method, flags in ((1, 0), (1, 1), (3, 3)):
        batch = Batch()
        batch.fields["events"] = [["cycles", method, 99, flags, 2]]
        batch.fields["labels"] = [["a", "b"]]
        batch.fields["losses"] = [[0, 1, "ring_full", 2]]
        program = batch.binary(0, b"id", "/bin/a")
        addresses = [batch.address(program, offset) for offset in (17, 33, 49, 64)]
        batch.add_copy(addresses[0], {1: addresses[1], 3: addresses[2], 5: addresses[3]}, 64)
        batch.add_copy(addresses[0], {1: addresses[1]}, 16)
        yield batch.add_chain(addresses).body()
        yield runtime_seed(method, flags)
        yield generated_code_seed(method, flags)


def jit_seeds():
    yield b"\0" + b"1000 10 one\n1008 20 two words\n"
    yield b"\1" + struct.pack("<6I2Q", 0x4a695444, 1, 40, 62, 0, 1, 0, 0) + struct.pack(
        "<2I6Q8s2I7Q", 0, 64, 1, 0, 0x1000, 0x1000, 16, 1, b"name", 1, 64, 2, 0, 0, 0x1000,
        0x1100, 16, 1)
    lines = struct.pack("<2I4Q2I8s", 2, 56, 1, 0x1000, 1, 0x1040, 7, 0, b"mill.js")
    unwinding = struct.pack("<2I6Q", 4, 56, 1, 16, 8, 0, 4, 1)
    yield b"\1" + struct.pack("<6I2Q", 0x4a695444, 1, 40, 62, 0xdeadbeef, 1, 0, 0) + (
        lines + unwinding + struct.pack("<2I6Q8s", 0, 64, 1, 0, 0x1000, 0x1000, 16, 1, b"name"))


SEEDS = {
    "wire": wire_seeds, "unwinder": lambda: [bytes(range(256)) * 4], "jit": jit_seeds,
    "perf_data": perf_data_seeds.seeds, "elf": binary_seeds.elf, "cfi": binary_seeds.cfi,
    "dwarf": binary_seeds.dwarf, "go": binary_seeds.go, "runtimes": runtime_seeds.seeds,
}

for target in sys.argv[2:]:
    folder = Path(sys.argv[1], target)
    folder.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[target]()):
        (folder / f"seed-{index}").write_bytes(seed)
