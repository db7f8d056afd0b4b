"""Builds small perf.data files, and imports recordings."""

import struct

from harness import Store, farstack

IP, TID, TIME, CALLCHAIN, PERIOD, IDENTIFIER = 1, 2, 4, 1 << 5, 1 << 8, 1 << 16
KERNEL, USER, GUEST_KERNEL = 1, 2, 4
CONTEXT_KERNEL, CONTEXT_USER = 2**64 - 128, 2**64 - 512
SAMPLE_ID_ALL = 1 << 18
HOSTNAME, OSRELEASE, ARCH, CLOCK_DATA = 3, 4, 6, 29
SECOND = 10**9
BOOT_TIME = 1_700_000_000


def import_recording(data, *arguments, **options):
    """Runs `farstack import`. The store's `log` is what that printed on stderr."""
    store = Store(data)
    store.log = farstack("import", "--data", data, *arguments, **options).stderr
    return store


def padded(text):
    return text.encode().ljust(len(text) // 8 * 8 + 8, b"\0")


def record(kind, body, misc=0):
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def string(text):
    return struct.pack("<I", len(padded(text))) + padded(text)


def attr(kind=1, config=0, size=128):
    fields = IP | TID | TIME | CALLCHAIN | PERIOD | IDENTIFIER
    return struct.pack("<IIQQQQQ", kind, size, config, 1000, fields, 0,
                       SAMPLE_ID_ALL).ljust(size, b"\0")


def side_band(kind, body, time, pid=7, misc=USER):
    return record(kind, body + struct.pack("<IIQQ", pid, pid, time, 1), misc)


def sample(time, ip=0x1100, pid=7, event=0, chain=(), misc=USER):
    return record(9, struct.pack(f"<QQIIQQQ{len(chain)}Q", event + 1, ip, pid, pid, time, 1000,
                                 len(chain), *chain), misc)


def comm(time, name, pid=7):
    return side_band(3, struct.pack("<II", pid, pid) + padded(name), time, pid)


def mmap(time, path, start=0x1000, size=0x1000, offset=0, pid=7, misc=USER):
    return side_band(1, struct.pack("<IIQQQ", pid, pid, start, size, offset) + padded(path), time,
                     pid, misc)


def kernel_mmap(path, start, size, offset=0):
    return mmap(0, path, start, size, offset, 2**32 - 1, KERNEL)


def lost(time, count):
    return side_band(2, struct.pack("<QQ", 1, count), time)


def lost_samples(time, count):
    return side_band(13, struct.pack("<Q", count), time)


ROUND = record(68, b"")


def pipe_form(*records, attrs=(attr(),)):
    """A recording of the host `board`. The event with index N has the id N + 1."""
    features = {HOSTNAME: string("board"), OSRELEASE: string("6.1.0"), ARCH: string("x86_64"),
                CLOCK_DATA: struct.pack("<IIQQ", 1, 1, BOOT_TIME * SECOND, 0)}
    return b"".join([
        b"PERFILE2", struct.pack("<Q", 16),
        *(record(64, one + struct.pack("<Q", index + 1)) for index, one in enumerate(attrs)),
        *(record(80, struct.pack("<Q", number) + body) for number, body in features.items()),
        *records])
