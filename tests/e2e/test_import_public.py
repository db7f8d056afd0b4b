"""Other projects' recordings, from real hardware. Their licences keep them out of this tree."""

import os
from pathlib import Path

import pytest
from harness import ROOT
from perf_data import import_recording

RECORDINGS = Path(os.environ.get("FARSTACK_RECORDINGS", ROOT.parent / "shared/recordings/public"))
SOURCES = RECORDINGS / "SOURCES.md"
# `perf report --stats` counts THROTTLE records in these.
THROTTLED = {"arm64-dwarf-simpleperf.data", "pipe-3events-3.4.data"}
pytestmark = pytest.mark.skipif(not SOURCES.exists(), reason="set FARSTACK_RECORDINGS to run these")


def sample_counts():
    """The first and last columns of the table in SOURCES.md."""
    lines = SOURCES.read_text().splitlines() if SOURCES.exists() else []
    rows = [line.strip("| ").split(" | ") for line in lines]
    return {row[0]: int(row[-1]) for row in rows if row[0].endswith(".data")}


@pytest.fixture
def load(tmp_path):
    return lambda name: import_recording(tmp_path / "data", RECORDINGS / name)


@pytest.mark.parametrize("name, count", sample_counts().items())
def test_every_sample_is_stored(load, name, count):
    store = load(name)
    assert store.count() == count
    reasons = store.column("SELECT DISTINCT reason FROM losses")
    assert reasons == (["throttled"] if name in THROTTLED else [])
    assert "cut short" not in store.log and "damaged" not in store.log


@pytest.mark.parametrize("name, events", [
    ("dwarf-2events-zstd.data", {"cycles": 233, "sched:sched_switch": 9}),
    ("pipe-3events-3.4.data", {"cpu-clock": 4082, "cycles": 193}),
    ("dwarf-group-read-lost.data", {"cycles": 34}),
    ("i686-3.4.data", {"instructions": 155, "cache-misses": 89, "branches": 95,
                       "branch-misses": 101, "cycles": 147, "cache-references": 116}),
])
def test_samples_go_to_their_events(load, name, events):
    assert dict(load(name).rows("SELECT event, sum(count) FROM samples GROUP BY 1")) == events


def test_lbr_gives_the_leaf_and_then_each_call(load):
    """The offsets are those of the ip and of the `from` addresses that `perf script` shows."""
    offsets = [0x4c28, 0xa8c1e, 0x4dde, 0x4d99, 0x4d34, 0xc68f8, 0x131bf0]
    folded = ";".join(f"demo+{offset:#x}" for offset in offsets)
    assert load("lbr-cs-fp-5.3.data").count("method = 'lbr' AND folded = ?", folded) == 1


def test_lbr_follows_the_kernel_frames(load):
    store = load("lbr-cs-pebs-5.4.data")
    mixed = 0
    for stack_id in store.column("SELECT stack_id FROM stacks WHERE method = 'lbr'"):
        kinds = store.column("SELECT kind FROM stack_frames WHERE stack_id = ? ORDER BY depth",
                             stack_id)
        assert kinds == sorted(kinds)
        mixed += "kernel" in kinds and kinds.count("user") >= 3
    assert mixed > 0


@pytest.mark.parametrize("name, method", [
    ("branch-fp-raw-3.4.data", "fp"), ("branch-pebs-6.8.data", "none"),
    ("branch-hwidx-arm64.data", "none")])
def test_plain_branch_samples_are_not_stacks(load, name, method):
    store = load(name)
    assert store.column("SELECT DISTINCT method FROM stacks") == [method]
    assert method == "fp" or store.value("SELECT max(depth) FROM stacks") == 1


def test_the_host_and_its_clock_come_from_the_recording(load):
    store = load("arm64-fp-lr-6.1.data")
    assert store.rows("SELECT arch, kernel FROM hosts") == [
        ("aarch64", "6.1.172-216.329.amzn2023.aarch64")]
    # Its origin names the file after this minute.
    assert store.value("SELECT datetime(min(time), 'unixepoch') FROM samples").startswith(
        "2026-06-03 07:02")
