"""Builds small perf.data files, and imports recordings."""

import struct

from harness import Store, farstack

IP, TID, TIME, CALLCHAIN, PERIOD, IDENTIFIER = 1, 2, 4, 1 << 5, 1 << 8, 1 << 16
KERNEL, USER, GUEST_KERNEL = 1, 2, 4
CONTEXT_KERNEL, CONTEXT_USER = 2**64 - 128, 2**64 - 512
FREQ, SAMPLE_ID_ALL, BUILD_ID = 1 << 10, 1 << 18, 1 << 34
MMAP_BUILD_ID = 1 << 14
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


def attr(kind=1, config=0, size=128, period=1000, flags=0):
    fields = IP | TID | TIME | CALLCHAIN | PERIOD | IDENTIFIER
    return struct.pack("<IIQQQQQ", kind, size, config, period, fields, 0,
                       SAMPLE_ID_ALL | flags).ljust(size, b"\0")


def side_band(kind, body, time, pid=7, misc=USER):
    return record(kind, body + struct.pack("<IIQQ", pid, pid, time, 1), misc)


def sample(time, ip=0x1100, pid=7, event=0, chain=(), misc=USER, period=1000):
    return record(9, struct.pack(f"<QQIIQQQ{len(chain)}Q", event + 1, ip, pid, pid, time, period,
                                 len(chain), *chain), misc)


def comm(time, name, pid=7):
    return side_band(3, struct.pack("<II", pid, pid) + padded(name), time, pid)


def mmap(time, path, start=0x1000, size=0x1000, offset=0, pid=7, misc=USER):
    return side_band(1, struct.pack("<IIQQQ", pid, pid, start, size, offset) + padded(path), time,
                     pid, misc)


def mmap2(time, path, file, start=0x1000, size=0x1000, offset=0, misc=USER):
    """`file` is the 24 bytes of a device and an inode, or of a build-id."""
    return side_band(10, struct.pack("<IIQQQ24sII", 7, 7, start, size, offset, file, 5, 2)
                     + padded(path), time, misc=misc)


def throttle(time, pid=7, stream=1):
    return side_band(5, struct.pack("<QQQ", time, 1, stream), time, pid)


def unthrottle(time, pid=7, stream=1):
    return side_band(6, struct.pack("<QQQ", time, 1, stream), time, pid)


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
