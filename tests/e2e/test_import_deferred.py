"""Importing a recording whose user callchains come in later records."""

import struct

from perf_data import (CONTEXT_KERNEL, CONTEXT_USER, KERNEL, ROUND, attr, comm, import_recording,
                       kernel_mmap, mmap, pipe_form, sample, side_band)

CONTEXT_DEFERRED = 2**64 - 640
DEFER_CALLCHAIN_AND_OUTPUT = 3 << 38
TEXT = 0xffffffff81000000


def deferring_attr():
    fields = bytearray(attr())
    (flags,) = struct.unpack_from("<Q", fields, 40)
    struct.pack_into("<Q", fields, 40, flags | DEFER_CALLCHAIN_AND_OUTPUT)
    return bytes(fields)


def kernel_sample(time, cookie):
    return sample(time, TEXT, chain=[CONTEXT_KERNEL, TEXT, CONTEXT_DEFERRED, cookie], misc=KERNEL)


def user_chain(time, cookie, *addresses):
    words = [cookie, len(addresses) + 1, CONTEXT_USER, *addresses]
    return side_band(22, struct.pack(f"<{len(words)}Q", *words), time)


def test_samples_get_the_chain_with_their_cookie_or_keep_their_kernel_frames(tmp_path):
    (tmp_path / "perf.data").write_bytes(pipe_form(
        kernel_mmap("[kernel.kallsyms]_text", TEXT, 0x1000, TEXT), comm(1, "app"), mmap(1, "/app"),
        user_chain(30, 0xa, 0x1100), kernel_sample(10, 0xa), kernel_sample(20, 0xa), ROUND,
        kernel_sample(40, 0xb), ROUND, ROUND, user_chain(50, 0xb, 0x1200), kernel_sample(60, 0xc),
        attrs=[deferring_attr()]))
    store = import_recording(tmp_path / "data", tmp_path / "perf.data")
    assert store.rows("SELECT depth, (SELECT address FROM stack_frames f WHERE kind = 'user' "
                      "AND f.stack_id = s.stack_id), sum(count) FROM samples JOIN stacks s "
                      "USING (stack_id) GROUP BY 1, 2") == [(1, None, 1), (2, 256, 2), (2, 512, 1)]
