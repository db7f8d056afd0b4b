"""Importing built recordings: order, times, losses, duplicates, kernels and bad input."""

import re
import signal
import socket
import struct
import subprocess

import pytest
import zstandard
from harness import AGENT, agent_summary, build_id, farstack, run, wait_for
from perf_data import (BOOT_TIME, BUILD_ID, CONTEXT_KERNEL, GUEST_KERNEL, KERNEL, MMAP_BUILD_ID,
                       ROUND, SECOND, USER, attr, comm, import_recording, kernel_mmap, lost,
                       lost_samples, mmap, mmap2, pipe_form, record, sample)

TEXT = 0xffffffff9a000000
MODULE = 0xffffffffc0500000


@pytest.fixture
def load(tmp_path):
    """load(contents, *arguments) imports those bytes, into the same directory each time."""
    def load(contents, *arguments, **options):
        (tmp_path / "perf.data").write_bytes(contents)
        return import_recording(tmp_path / "data", *arguments, tmp_path / "perf.data", **options)
    return load


def many_samples(count):
    return b"".join(sample(SECOND + i, 0x1000 + i % 64) + ROUND * (i % 999 == 0)
                    for i in range(count))


def test_records_take_effect_in_time_order(load):
    store = load(pipe_form(sample(10), sample(30), sample(50), ROUND,
                           comm(5, "app"), mmap(5, "/old"), mmap(20, "/new", offset=0x3000), ROUND))
    assert store.folded() == {"app;old+0x100": 1, "app;new+0x3100": 2}
    assert "/old (not found)" in store.log


def test_times_survive_long_gaps(load):
    seconds = [5, 6, 4000, 200_000, 30_000_000]
    store = load(pipe_form(*(sample(second * SECOND) for second in seconds)))
    assert store.column("SELECT time - ? FROM samples ORDER BY time", BOOT_TIME) == seconds


def test_idle_and_guest_samples_are_kept(load):
    store = load(pipe_form(comm(0, "qemu"), sample(1, TEXT, pid=0, misc=KERNEL),
                           sample(2, TEXT, misc=GUEST_KERNEL)))
    assert store.rows("SELECT comm, count FROM samples ORDER BY 1") == [("qemu", 1), ("swapper", 1)]


def test_unknown_records_and_traces_are_skipped(load):
    trace = sample(2) * 3
    auxtrace = record(71, struct.pack("<Q32x", len(trace))) + trace
    store = load(pipe_form(record(55, bytes(16)), sample(1), record(999, bytes(8)), auxtrace,
                           sample(3), attrs=[attr(size=256)]))
    assert store.count() == 2


@pytest.mark.parametrize("kind", [81, 83])
def test_records_span_compressed_pieces(load, kind):
    stream = zstandard.ZstdCompressor().compress(b"".join(sample(i + 1) for i in range(20000)))
    pieces = [stream[start:start + 1001] for start in range(0, len(stream), 1001)]
    if kind == 83:
        pieces = [struct.pack("<Q", len(piece)) + piece + bytes(-len(piece) % 8)
                  for piece in pieces]
    store = load(pipe_form(*(record(kind, piece) for piece in pieces)))
    assert store.count() == 20000 and "cut short" not in store.log


def test_more_events_than_a_batch_holds(load):
    store = load(pipe_form(*(sample(i + 1, event=i) for i in range(250, 270)), sample(999),
                           attrs=[attr(2, config) for config in range(300)]))
    assert dict(store.rows("SELECT event, count FROM samples")) == {
        f"tracepoint:{config}": 1 for config in [0, *range(250, 270)]}


def test_dummy_events_are_not_listed(load):
    store = load(pipe_form(sample(1, event=1), attrs=[attr(config=9), attr(config=2)]))
    assert store.column("SELECT DISTINCT event FROM coverage") == ["page-faults"]


def test_losses_are_counted_once(load):
    short_sample = record(9, struct.pack("<Q", 1))
    store = load(pipe_form(sample(1), lost(2, 10), lost_samples(3, 4), short_sample, ROUND, ROUND,
                           lost_samples(0, 12)))
    assert dict(store.rows("SELECT reason, sum(count) FROM losses GROUP BY 1")) == {
        "ring_full": 12, "hardware": 4, "malformed": 1}


def test_a_recording_is_stored_once_for_each_host(load, tmp_path):
    contents = pipe_form(many_samples(40000))
    assert "already stored" not in load(contents).log
    with subprocess.Popen(["cat", tmp_path / "perf.data"], stdout=subprocess.PIPE) as cat:
        store = import_recording(tmp_path / "data", "-", stdin=cat.stdout)
    assert "this recording was already stored" in store.log
    load(contents, "--host", "other")
    assert dict(store.rows("SELECT host, sum(count) FROM samples GROUP BY 1")) == {
        "board": 40000, "other": 40000}


def test_recordings_that_start_alike_are_both_stored(load):
    load(pipe_form(sample(1), sample(2)))
    assert load(pipe_form(sample(1), sample(3))).count() == 4


def test_reading_waits_for_a_late_collector(start, start_collector, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        address = f"127.0.0.1:{placeholder.getsockname()[1]}"
    (tmp_path / "perf.data").write_bytes(pipe_form(many_samples(100000)))
    agent = start(AGENT, "--collector", address, "--spool-size", "1", "--import",
                  tmp_path / "perf.data")
    agent.wait_for_log("cannot reach")
    collector = start_collector(listen=address)
    assert agent_summary(agent.wait())[:2] == (100000, 0)
    collector.settle()
    assert collector.store.count() == 100000


def test_an_interrupted_pipe_keeps_what_came(start, collector):
    agent = start(AGENT, "--collector", collector.address, "--import", "-", stdin=subprocess.PIPE)
    agent.stdin.write(pipe_form(many_samples(20000)))
    agent.stdin.flush()
    wait_for(collector.store.count, "the first batch")
    agent.send_signal(signal.SIGINT)
    assert agent_summary(agent.wait()).samples == 20000
    agent.stdin.close()


def kernel_recording():
    chain = [CONTEXT_KERNEL, MODULE + 0x48, TEXT + 0x1208]
    return pipe_form(kernel_mmap("[kernel.kallsyms]_text", TEXT, 0x2340, TEXT),
                     kernel_mmap("/lib/modules/6.1.0/snd-card.ko.xz", MODULE, 0x2000),
                     comm(0, "app"), sample(1, chain[1], chain=chain, misc=KERNEL))


def write_kallsyms(path, text=0xffffffff81000000, size=0x2340):
    path.write_text(f"{text:x} T _text\n{text + 0x1000:x} T _stext\n{text + 0x1200:x} T caller\n"
                    f"{text + 0x1300:x} t other\n{text + size:x} T _etext\n"
                    "ffffffffc0123010 t probe\t[snd_card]\nffffffffc0123040 t play\t[snd_card]\n")
    return path


def test_kallsyms_from_another_boot_is_relocated(load, tmp_path):
    store = load(kernel_recording(), "--kallsyms", write_kallsyms(tmp_path / "kallsyms"))
    assert store.folded() == {"app;caller;play": 1}


def test_another_kernel_is_not_named_from_this_one(load):
    store = load(kernel_recording())
    assert store.column("SELECT module FROM stack_frames WHERE function LIKE '%+0x%'"
                        " ORDER BY depth") == ["snd_card", "[kernel]"]
    assert "--kallsyms" in store.log


@pytest.mark.parametrize("flaw", [{"size": 0x2380}, {"text": 0xffffffff81000190}, {"text": 0}])
def test_wrong_kallsyms_is_refused(load, tmp_path, flaw):
    store = load(kernel_recording(), "--kallsyms", write_kallsyms(tmp_path / "kallsyms", **flaw),
                 status=1)
    assert "--kallsyms" in store.log and store.count() == 0


@pytest.mark.parametrize("contents, message", [
    (b"", "empty"),
    (b"#!/bin/sh\necho this is no recording\n", "not a perf.data file"),
    (b"\x1f\x8b\x08" + bytes(200), "gzip -d"),
    (b"2ELIFREP" + struct.pack(">Q", 104) + bytes(200), "big-endian"),
    (b"PERFFILE" + struct.pack(">Q", 104) + bytes(200), "big-endian"),
    (b"PERFILE2" + struct.pack("<Q", 104) + bytes(20), "cut short"),
], ids=range(6))
def test_what_cannot_be_imported_is_named(load, contents, message):
    assert message in load(contents, status=1).log


def test_wrong_paths_and_usage(tmp_path):
    data = tmp_path / "data"
    assert "directory form" in import_recording(data, tmp_path, status=1).log
    assert "No such file" in import_recording(data, tmp_path / "absent", status=1).log
    assert "--symfs" in import_recording(data, "--symfs", tmp_path / "absent", "-", status=1).log
    farstack("import", "--data", data, status=2)
    assert "--import" in run(AGENT, "--import", "-", "-F", "99", status=2).stderr
    assert "--import" in run(AGENT, "--symfs", tmp_path, "--", "true", status=2).stderr


@pytest.mark.parametrize("major", [None, 8, 254])
def test_an_inode_that_is_flagged_as_a_build_id_is_not_believed(load, workload, major):
    program = workload("spin.c")
    if major:
        file = struct.pack("<IIQQ", major, 1, program.stat().st_ino, 0)
    else:
        file = struct.pack("<I", 20) + bytes.fromhex(build_id(program))
    address = int(re.search(r"(\w+) t outer", run("nm", program).stdout)[1], 16)
    store = load(pipe_form(
        comm(0, "app"), mmap2(1, str(program), file, 0, 0x10000, misc=USER | MMAP_BUILD_ID),
        sample(2, address), attrs=[attr(flags=0 if major else BUILD_ID)]))
    assert store.folded() == {"app;outer": 1}
