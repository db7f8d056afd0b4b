"""Copies of a recording that end at different points add each sample once."""

import shutil
import sqlite3
import struct
from collections import Counter

import pytest
import wire
from harness import run
from perf_data import (ROUND, SECOND, comm, import_recording, lost, lost_samples, mmap, pipe_form,
                       sample)

COUNT = 40000  # Over two batches.


def two_cpus(first_ip=0x1000):
    """perf writes each CPU's ring in turn, so a cut copy is no prefix in the order of time."""
    records = [comm(0, "work"), mmap(0, "/opt/work")]
    for start in range(0, COUNT, COUNT // 4):
        for cpu in range(2):
            records += [sample(SECOND + 1000 * n, ip=first_ip + n % 97)
                        for n in range(start + cpu, start + COUNT // 4, 2)]
            records.append(lost(SECOND + 1000 * (start + cpu), 5))
        records.append(ROUND)
    return pipe_form(*records, lost_samples(0, 47))


@pytest.fixture
def load(tmp_path):
    def load(contents, *options, data="data"):
        (tmp_path / "copy.data").write_bytes(contents)
        return import_recording(tmp_path / data, *options, tmp_path / "copy.data")
    return load


def assert_holds_two_cpus_once(store):
    assert dict(store.rows("SELECT leaf, sum(count) FROM samples JOIN stacks USING (stack_id) "
                           "GROUP BY 1")) == Counter(f"work+{n % 97:#x}" for n in range(COUNT))
    assert store.value("SELECT sum(count) FROM losses") == 47
    assert store.rows("SELECT sampled, lost FROM hosts") == [(COUNT + 47, 47)]


@pytest.mark.parametrize("shares", [
    (0.6, 1), (1, 0.6), (0.0005, 0.3, 0.93, 0.55, 1, 0.41), (0.999999, 1)], ids=str)
def test_cut_copies_in_any_order(load, shares):
    whole = two_cpus()
    for share in shares:
        store = load(whole[:int(len(whole) * share)])
    assert_holds_two_cpus_once(store)
    assert "this recording was already stored" in load(whole[:len(whole) // 7]).log


def test_other_recordings_labels_and_hosts_are_new(load):
    whole = two_cpus()
    load(whole)
    load(two_cpus(first_ip=0x1200))
    load(whole, "--label", "try=2")
    load(whole, "--host", "other")
    store = load(whole.replace(b"board", b"bored"))
    assert dict(store.rows("SELECT host, sum(count) FROM samples GROUP BY 1")) == {
        "board": 3 * COUNT, "other": COUNT, "bored": COUNT}


@pytest.mark.parametrize("ending", [1, 500])
def test_no_sample_is_dropped_where_two_recordings_begin_to_differ(load, ending):
    shared = [mmap(0, "/opt/work"), *(sample(SECOND + n) for n in range(1100))]
    load(pipe_form(*shared, *(sample(2 * SECOND + n, ip=0x1001) for n in range(300))))
    store = load(pipe_form(*shared, *(sample(2 * SECOND + n, ip=0x1002) for n in range(ending))))
    assert (store.count("leaf = 'work+0x1'"), store.count("leaf = 'work+0x2'")) == (300, ending)


def test_origins_that_name_no_part_are_refused(collector, connect):
    batch = wire.simple_batch()
    batch.fields |= {"imported": True, "parts": [7], "checks": b"\1",
                     "places": wire.varints(wire.zigzag(256))}
    assert connect(collector).greet().submit(batch) == wire.REFUSED
    collector.wait_for_log("the origin of sample 0 is missing or out of range")


def test_a_store_that_knows_only_the_batches_as_release_1_did(load):
    whole = two_cpus()
    connection = sqlite3.connect(load(whole).database, isolation_level=None)
    connection.execute("DELETE FROM _imported_parts")
    connection.close()
    assert "this recording was already stored" in load(whole).log
    assert_holds_two_cpus_once(load(whole[:len(whole) // 2]))


@pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
@pytest.mark.parametrize("flags", [[], ["-z"]], ids=str)
def test_the_file_form_whose_cut_copies_name_no_host(load, workload, tmp_path, flags):
    run("perf", "record", "-o", tmp_path / "perf.data", "-e", "cpu-clock:u", "-F", "4999",
        "-m", "4", *flags, workload("spin.c"), env={"HOME": str(tmp_path)})
    whole = (tmp_path / "perf.data").read_bytes()
    offset, size = struct.unpack_from("<QQ", whole, 40)
    cut = whole[:offset + size // 2]
    growing = whole[:48] + bytes(8) + whole[56:offset + size * 3 // 4]  # perf writes the size last.

    store = load(whole, "--no-upload")
    count, host = store.count(), store.value("SELECT host FROM hosts")
    load(cut, "--no-upload")
    assert load(growing, "--no-upload", "--host", host).count() == count

    counts = [load(copy, "--no-upload", data="other").count() for copy in (cut, growing, whole)]
    assert 0 < counts[0] < counts[1] < counts[2] == count
