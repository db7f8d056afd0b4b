"""The recordings in tests/recordings/arm64 give the true stacks that its README lists."""

import lzma
import os
import re
import shutil
from collections import Counter

import pytest
from harness import ROOT, build_id, run
from perf_data import import_recording

RECORDINGS = ROOT / "tests/recordings/arm64"
START = " < __libc_start_call_main < __libc_start_main < _start"
CHAIN = "spin < c10 < c9 < c8 < c7 < c6 < c5 < c4 < c3 < c2 < c1 < main"
INLINED = "[inlined_spin] < inline_host < [inlined_call] < inline_phase < main"
SORT = "compare < msort_with_tmp < qsort_r < sort_phase < main"
READ = "read < read_zeros < syscall_phase < main"
SYSCALL = ("el0t_64_sync;el0t_64_sync_handler;el0_svc;do_el0_svc;el0_svc_common;invoke_syscall;"
           "__arm64_sys_read;ksys_read;vfs_read")


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm64")
    shutil.copy(RECORDINGS / "leaf-fp.perf.data", folder)
    for packed in RECORDINGS.glob("*.xz"):
        (folder / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
    return folder


@pytest.fixture(scope="module")
def symfs(tmp_path_factory):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs gcc-aarch64-linux-gnu")
    root = tmp_path_factory.mktemp("symfs")
    (root / "opt/work").mkdir(parents=True)
    run(RECORDINGS / "build.sh", root / "opt/work")
    if build_id(root / "opt/work/leaf") not in (RECORDINGS / "README.md").read_text():
        pytest.skip("this toolchain does not reproduce the recorded programs")
    return root


@pytest.fixture
def load(tmp_path, unpacked, symfs):
    return lambda name: import_recording(tmp_path / "data", "--symfs", symfs, "--kallsyms",
                                         unpacked / "kallsyms", unpacked / f"{name}.perf.data")


def user_stacks(store, event="cpu-clock"):
    """Counts as in the README: those that reach main by their frames, the others as `start-up`."""
    stacks = Counter()
    for stack_id, count in store.rows("SELECT stack_id, count FROM samples WHERE event = ?", event):
        stack = " < ".join(store.column(
            "SELECT iif(inlined, '[' || function || ']', function) FROM stack_frames"
            " WHERE stack_id = ? AND kind = 'user' ORDER BY depth", stack_id))
        stack = re.sub(r"(msort_with_tmp < ){1,8}", r"\1", stack)
        stacks[stack.removesuffix(START) if stack.endswith("main" + START) else "start-up"] += count
    return stacks


def test_the_link_register_restores_only_a_missing_caller(load):
    assert user_stacks(load("leaf-fp")) == {
        "leaf < parent < main": 163, "nonleaf < stale_parent < main": 124, "start-up": 9}


def test_each_event_has_its_own_method(load):
    store = load("two-events")
    assert user_stacks(store) == {
        "leaf < parent < main": 145, "nonleaf < stale_parent < main": 167, "start-up": 1}
    assert user_stacks(store, "task-clock") == {
        "leaf < main": 134, "nonleaf < stale_parent < main": 154, "start-up": 1}


@pytest.mark.parametrize("name, counts, outer_parts, in_kernel, truncated", [
    ("chain-dwarf", [70, 73, 97, 135], 1, 92, 0),
    ("chain-pac-dwarf", [76, 110, 81, 156], 4, 132, 1)])
def test_dwarf_stacks_are_whole(load, name, counts, outer_parts, in_kernel, truncated):
    store = load(name)
    stacks = user_stacks(store)
    true_stacks = [CHAIN, INLINED, SORT, READ]
    assert [stacks.pop(stack, 0) for stack in true_stacks] == counts
    assert stacks.pop("start-up") == 5
    assert stacks.total() == outer_parts
    assert all(any(whole.endswith(part) for whole in true_stacks) for part in stacks)
    assert store.count("ending = 'truncated'") == truncated
    assert store.count("folded LIKE '%;read_zeros;read;%'") == in_kernel
    assert store.count("folded LIKE ?", f"%;read;{SYSCALL}%") > in_kernel / 2


def test_another_build_is_not_used(tmp_path, unpacked, symfs):
    (tmp_path / "opt/work").mkdir(parents=True)
    shutil.copy(symfs / "opt/work/chain", tmp_path / "opt/work/leaf")
    store = import_recording(tmp_path / "data", "--symfs", tmp_path, unpacked / "leaf-fp.perf.data")
    assert "/opt/work/leaf (its build-id differs)" in store.log
    assert store.count() == 296 and store.count("folded LIKE '%main%'") == 0


def test_a_second_import_names_what_the_first_could_not(load, tmp_path, unpacked):
    store = import_recording(tmp_path / "data", unpacked / "leaf-fp.perf.data")
    assert store.count("leaf LIKE 'leaf+0x%'") > 250
    assert "already stored" in load("leaf-fp").log
    assert store.count() == 296 and store.count("folded LIKE '%stale_parent;nonleaf%'") == 124


def test_a_foreign_recording_ends_when_its_file_was_written(tmp_path):
    recording = shutil.copy(RECORDINGS / "leaf-fp.perf.data", tmp_path)
    os.utime(recording, (1_600_000_000.5, 1_600_000_000.5))
    store = import_recording(tmp_path / "data", recording)
    assert store.value("SELECT max(time) FROM samples") == 1_600_000_000
    os.utime(recording)
    assert "already stored" in import_recording(tmp_path / "data", recording).log
