"""Fresh recordings by perf, against what `perf script` reads in them."""

import shutil
import subprocess
import time
from collections import Counter

import pytest
from harness import WORKLOADS, compile_program, needs_root, run, wait_for
from perf_data import import_recording

pytestmark = pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
CLOCK = ["-e", "cpu-clock", "-F", "499"]
DWARF = [*CLOCK, "--call-graph", "dwarf"]
HOT = "folded LIKE '%main;outer;burn;spin%'"


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """perf keeps its settings and a cache of binaries there."""
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def spin(workload):
    return workload("spin.c", "-fno-omit-frame-pointer")


@pytest.fixture
def perf_record(tmp_path):
    def perf_record(*arguments, piped=False):
        path = tmp_path / "perf.data"
        if piped:
            with path.open("wb") as output:
                run("perf", "record", "-o", "-", *arguments, stdout=output)
        else:
            run("perf", "record", "-o", path, *arguments)
        return path
    return perf_record


def perf_stacks(path, program):
    """Counts by event and by the functions of the program's own file, leaf first."""
    script = run("perf", "script", "-i", path, "--no-inline", "-F", "event,ip,sym,dso").stdout
    stacks = Counter()
    for head, *frames in (block.splitlines() for block in script.strip().split("\n\n")):
        event = head.strip().removesuffix(":").split("/")[0].split(":")[0]
        stacks[event, tuple(frame.split()[1] for frame in frames if f"({program})" in frame)] += 1
    return stacks


def our_stacks(store, program):
    stacks = Counter()
    for event, stack_id, count in store.rows("SELECT event, stack_id, count FROM samples"):
        stacks[event.split(":")[0], tuple(store.column(
            "SELECT symbol FROM stack_frames WHERE stack_id = ? AND module = ? AND NOT inlined"
            " ORDER BY depth", stack_id, program.name))] += count
    return stacks


@pytest.mark.parametrize("arguments, piped", [
    (DWARF, False),
    ([*CLOCK, "-g"], False),
    ([*DWARF, "-z"], False),
    ([*DWARF, "--buildid-mmap", "-k", "monotonic"], False),
    (DWARF, True),
    (["-e", "cpu-clock/call-graph=dwarf,freq=499/", "-e", "task-clock/call-graph=fp,freq=499/"],
     False),
], ids=["dwarf", "fp", "zstd", "buildid-mmap", "pipe", "two-events"])
def test_stacks_agree_with_perf(perf_record, spin, tmp_path, arguments, piped):
    began = time.time()
    path = perf_record(*arguments, spin, piped=piped)
    ended = time.time()
    store = import_recording(tmp_path / "data", path)
    theirs, ours = perf_stacks(path, spin), our_stacks(store, spin)
    assert ours.total() == theirs.total()
    hot = {key: count for key, count in theirs.items() if {"spin", "main"} <= set(key[1])}
    assert sum(hot.values()) > theirs.total() / 2
    assert {key: ours[key] for key in hot} == hot
    assert store.count("time BETWEEN ? AND ?", began - 3, ended + 2) == store.count()


@needs_root
@pytest.mark.parametrize("piped", [False, True])
def test_the_running_kernel_names_its_frames(perf_record, tmp_path, piped):
    path = perf_record(*CLOCK, "-g", "dd", "if=/dev/zero", "of=/dev/null", "bs=1M", "count=4000",
                       piped=piped)
    script = run("perf", "script", "-i", path, "-F", "ip,sym").stdout
    expected = sum(" vfs_read\n" in block + "\n" for block in script.split("\n\n"))
    store = import_recording(tmp_path / "data", path)
    assert store.count("folded || ';' LIKE '%;vfs_read;%'") == expected > 0


def test_a_process_that_ran_before_perf_keeps_its_name(perf_record, start, spin, tmp_path):
    process = start(spin, "60000")
    store = import_recording(tmp_path / "data",
                             perf_record(*DWARF, "-p", process.pid, "sleep", "0.3"))
    assert store.rows("SELECT DISTINCT comm, exe FROM samples") == [("spin", str(spin))]
    assert store.count(HOT) > store.count() / 2


def test_the_file_form_may_come_through_a_pipe(perf_record, spin, tmp_path):
    path = perf_record(*DWARF, spin)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        store = import_recording(tmp_path / "data", "-", stdin=cat.stdout)
    assert store.count(HOT) > 0
    assert "already stored" in import_recording(tmp_path / "data", path).log


@pytest.mark.parametrize("piped", [False, True])
def test_a_rebuilt_program_is_never_used(perf_record, tmp_path, piped):
    """perf has cached the old one in the file form, but knows no build-id in the pipe form."""
    program = compile_program(WORKLOADS / "spin.c", tmp_path / "spin")
    path = perf_record(*DWARF, program, piped=piped)
    if not piped:
        program.unlink()  # The cache holds a hard link.
    program.write_bytes(compile_program(WORKLOADS / "spin.c", tmp_path / "new", "-O0").read_bytes())
    store = import_recording(tmp_path / "data", path)
    assert store.count("leaf LIKE 'spin+0x%'" if piped else HOT) > store.count() / 2


def test_a_killed_perf_gives_what_it_wrote(start, spin, tmp_path):
    path = tmp_path / "perf.data"
    perf = start("perf", "record", "-o", path, *DWARF, spin, "60000")
    wait_for(lambda: path.exists() and path.stat().st_size > 1 << 20, "perf's first samples")
    perf.kill()
    store = import_recording(tmp_path / "data", path)
    assert "cut short" in store.log
    assert store.count(HOT) > store.count() / 2


def test_a_cut_file_gives_the_samples_before_the_cut(perf_record, spin, tmp_path):
    contents = perf_record(*DWARF, spin).read_bytes()
    start, size = (int.from_bytes(contents[at:at + 8], "little") for at in (40, 48))
    counts = []
    for eighths in range(1, 9):  # The last cut lies in the descriptions that follow the records.
        end = start + size * eighths // 8 if eighths < 8 else len(contents)
        (tmp_path / "cut").write_bytes(contents[:end - 1])
        store = import_recording(tmp_path / f"data{eighths}", "--no-upload", tmp_path / "cut")
        assert "cut short" in store.log
        counts.append(store.count())
    assert counts == sorted(set(counts))
    assert counts[-1] == perf_stacks(tmp_path / "perf.data", spin).total()
