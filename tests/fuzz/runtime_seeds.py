"""Inputs for the fuzzer of runtimes to start from. Its first byte is an `enum mode`."""

import random
import re
import struct
from pathlib import Path

from binary_seeds import build

SOURCES = Path(__file__).resolve().parents[2] / "agent/runtimes"
IDENTIFY, WALK_INSTALLED, WALK_ANY, DECODE = range(4)
LANGUAGES = range(1, 6)
CONTENTS = [b"3.1.2", b"8.2.20", b"3.9.2", struct.pack("<Q", 0x030b02f0),
            b"xdebugpy" + struct.pack("<Q", 0x030d01f0)]


def libraries():
    """For each runtime, a library that exports every name that its sources put in quotes."""
    for folder in sorted(path.parent for path in SOURCES.glob("*/steps.h")):
        text = "".join(path.read_text() for path in sorted(folder.glob("*.c")))
        names = sorted(set(re.findall(r'"([A-Za-z]\w*_\w+|_\w+)"', text)))
        for contents in CONTENTS:
            source = "".join(f".globl {name}; .type {name}, @object; .size {name}, 32; {name}:\n"
                             for name in names)
            source = f".data\n{source}.byte {','.join(map(str, contents))}; .fill 1024\n"
            for style in "gnu", "sysv":
                yield from build("gcc", "-shared", "-s", f"-Wl,--hash-style={style}",
                                 source=source, name="a.s")


def seeds():
    for library in libraries():
        yield bytes([IDENTIFY, 0]) + library
    small = random.Random(1)
    for language in LANGUAGES:
        for mode in WALK_INSTALLED, WALK_ANY:
            yield bytes([mode, language]) + bytes(small.choices([0, 1, 2, 8], k=2000))
        for number in 1, 2, 4:
            head = struct.pack("<6IQ4Q6I", 1, *[24] * 5, 0, *[number] * 4, *[24] * 5, language)
            yield bytes([DECODE, 0]) + head + bytes(range(8, 128))
