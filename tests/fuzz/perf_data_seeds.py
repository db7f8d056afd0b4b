"""Small perf.data files for the fuzzer to start from.

A fuzzer mutates a few bytes at a time, so it learns far more from a file of one kilobyte than from
a real recording, where nearly all bytes are stack copies.
"""

import lzma
import os
import struct
from pathlib import Path

import zstandard

import perf_data as pd

TESTS = Path(__file__).resolve().parents[1]
MAX_PART_BYTES = 600
RAW, BRANCH_STACK, REGS_USER, STACK_USER = 1 << 10, 1 << 11, 1 << 12, 1 << 13
BASIC_FIELDS = pd.IP | pd.TID | pd.TIME | pd.CALLCHAIN | pd.PERIOD | pd.IDENTIFIER
MMAP, MMAP2 = 1, 10
SP = 0x7ffc0000
KERNEL_TEXT = 0xffffffff81000000


def first_records(data):
    """Keeps the first two short records of each type.

    Kernel mappings are left out, because they would contradict the fuzz target's kallsyms.
    """
    kept, seen, at = [], [], 0
    while at + 8 <= len(data):
        kind, misc, size = struct.unpack_from("<IHH", data, at)
        if size < 8:
            break
        maps_kernel = kind in (MMAP, MMAP2) and misc & 7 == pd.KERNEL
        if size <= MAX_PART_BYTES and seen.count(kind) < 2 and not maps_kernel:
            seen.append(kind)
            kept.append(data[at:at + size])
        at += size
    return b"".join(kept)


def shrink(data):
    """Returns a valid recording with a few of this one's records, and its short header sections."""
    if not data.startswith(b"PERFILE2") or struct.unpack_from("<Q", data, 8) != (104,):
        return data[:16] + first_records(data[16:])
    start, size = struct.unpack_from("<2Q", data, 40)
    features = int.from_bytes(data[72:104], "little")
    sections = {}
    for index, bit in enumerate(bit for bit in range(256) if features >> bit & 1):
        entry = data[start + size + 16 * index:][:16].ljust(16, b"\0")
        offset, length = struct.unpack("<2Q", entry)
        if length <= MAX_PART_BYTES:
            sections[bit] = data[offset:offset + length]
    records = first_records(data[start:start + size])
    table, offset = b"", start + len(records) + 16 * len(sections)
    for body in sections.values():
        table += struct.pack("<2Q", offset, len(body))
        offset += len(body)
    return b"".join([data[:48], struct.pack("<Q", len(records)), data[56:72],
                     sum(1 << bit for bit in sections).to_bytes(32, "little"), data[104:start],
                     records, table, *sections.values()])


def attr_with(fields, branch_type=0, registers=0):
    attr = bytearray(pd.attr())
    struct.pack_into("<Q", attr, 24, BASIC_FIELDS | fields)
    struct.pack_into("<QQI", attr, 72, branch_type, registers, 64)
    return bytes(attr)


def sample_with(time, tail):
    return pd.record(9, pd.sample(time)[8:] + tail, pd.USER)


def built_recordings():
    process = [pd.comm(1, "mill"), pd.mmap(2, "/bin/mill"), pd.mmap(2, "//anon", 0x9000)]
    chain = [pd.CONTEXT_KERNEL, KERNEL_TEXT + 16, pd.CONTEXT_USER, 0x1100, 0x9100]
    plain = [*process, pd.kernel_mmap("[kernel.kallsyms]_text", KERNEL_TEXT, 1 << 20, KERNEL_TEXT),
             pd.kernel_mmap("/lib/modules/a.ko", 0xffffffffc0000000, 4096),
             pd.side_band(7, struct.pack("<4IQ", 8, 7, 8, 7, 3), 3), pd.sample(4, chain=chain),
             pd.ROUND, pd.lost(5, 1), pd.lost_samples(6, 1), pd.sample(99 * pd.SECOND, pid=8),
             pd.side_band(4, struct.pack("<4IQ", 8, 7, 8, 7, 3), 100 * pd.SECOND, pid=8)]
    yield pd.pipe_form(*plain)
    yield pd.pipe_form(pd.record(81, zstandard.compress(b"".join(plain))))

    registers = struct.pack("<4Q", 2, SP + 16, SP, 0x1100)  # The ABI, bp, sp and ip.
    stack = struct.pack("<6Q", 32, 0x1200, SP + 24, 0x9100, 42, 32)
    yield pd.pipe_form(*process, sample_with(4, registers + stack),
                       attrs=[attr_with(REGS_USER | STACK_USER, registers=0x1c0)])

    call_stack = 1 << 11 | 1
    branches = struct.pack("<7Q", 2, 0x1200, 0x1100, 0, 0x1300, 0x1200, 0)
    yield pd.pipe_form(*process, sample_with(4, struct.pack("<I4s", 4, b"data") + branches),
                       attrs=[attr_with(RAW | BRANCH_STACK, call_stack), pd.attr(config=2)])

    deferred_context, cookie = 2**64 - 640, 5
    yield pd.pipe_form(*process, pd.sample(4, chain=[*chain[:2], deferred_context, cookie]),
                       pd.side_band(22, struct.pack("<3Q", cookie, 1, 0x1100), 5))


def seeds():
    yield from built_recordings()
    public = Path(os.environ.get("FARSTACK_RECORDINGS", TESTS / "recordings"))
    for path in [*TESTS.glob("recordings/*/*.data*"), *public.glob("*.data")]:
        data = path.read_bytes()
        yield shrink(lzma.decompress(data) if path.suffix == ".xz" else data)
