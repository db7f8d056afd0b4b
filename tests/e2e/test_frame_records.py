"""Stacks that go on outside the stack copy, where only the kernel's frame-pointer walk reaches.

The Go tests use the `go` on PATH, so another version is tried by changing that.
"""

import bisect
import itertools
import platform
import re
import shutil

import pytest

from harness import WORKLOADS, compile_program, record, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
needs_go = pytest.mark.skipif(not shutil.which("go"), reason="needs go")

GO_ROOT = r"(runtime\.(goexit|mcall|morestack|mstart|rt0_go)|_start|_*clone3?)(\.abi0)?(;|$)"
SCHEDULER = r";runtime\.(schedule|findRunnable|park_m|gosched_m|goschedImpl|newstack)(;|$)"


@pytest.fixture(scope="module")
def build_go(tmp_path_factory):
    def build(source, *flags):
        program = tmp_path_factory.mktemp("go") / "program"
        run("go", "build", *flags, "-o", program, WORKLOADS / source,
            env={"CGO_ENABLED": "1", "CC": "gcc",
                 "GOCACHE": str(tmp_path_factory.getbasetemp() / "go")})
        return program
    return build


def user_stacks(store):
    return store.rows("SELECT folded, ending, sum(count) FROM samples JOIN stacks USING (stack_id) "
                      "WHERE method = 'dwarf' GROUP BY 1, 2")


def assert_go_roots(store, least_share):
    stacks = user_stacks(store)
    for folded, ending, _ in stacks:
        assert ending != "complete" or re.match(GO_ROOT, folded), folded
        assert not (folded.startswith("runtime.goexit") and re.search(SCHEDULER, folded)), folded
    whole = sum(count for _, ending, count in stacks if ending == "complete")
    assert whole >= least_share * sum(count for _, _, count in stacks) > 500


def disassemble(program):
    """Returns the direct calls as {return offset: target offset}, the offsets at which functions
    start, and for each function those that it jumps to."""
    calls, starts, jumps, pending, shift = {}, [], {}, None, 0
    for line in run("objdump", "-dF", "--no-show-raw-insn", "-j", ".text",
                    program).stdout.splitlines():
        if match := re.match(r"(\w+) <.*> \(File Offset: (\w+)\):", line):
            starts.append(int(match[2], 16))
            shift = int(match[1], 16) - starts[-1]
            if re.search(r"<runtime\.systemstack(\.abi0)?>", line):
                systemstack = starts[-1]
        elif match := re.match(r" +(\w+):\t(?:(call|j\w+) +([0-9a-f]+) <)?", line):
            if pending:
                calls[int(match[1], 16) - shift] = pending
            pending = match[2] == "call" and int(match[3], 16) - shift
            if match[2] and not pending:
                jumps.setdefault(starts[-1], set()).add(int(match[3], 16) - shift)
    # systemstack jumps to its argument, which may be anything, if it is on the system stack.
    return {at: to for at, to in calls.items() if to != systemstack}, starts, jumps


def impossible_calls(store, program):
    """Returns the steps from a direct call to a function that this call cannot lead to."""
    calls, starts, jumps = disassemble(program)
    rows = store.rows("SELECT stack_id, module, address, function FROM stack_frames "
                      "WHERE NOT inlined ORDER BY stack_id, depth")

    def function_at(offset):
        return starts[bisect.bisect(starts, offset) - 1]

    checked, impossible = 0, set()
    for callee, caller in itertools.pairwise(rows):
        if callee[:2] != caller[:2] or caller[1] != program.name or caller[2] not in calls:
            continue
        if re.match(r"runtime\.(asyncPreempt|sigreturn)", callee[3]):
            continue
        reached = {function_at(calls[caller[2]])}
        for _ in range(3):  # Functions may be entered by tail calls.
            reached |= {function_at(to) for start in reached for to in jumps.get(start, ())}
        checked += 1
        if function_at(callee[2]) not in reached:
            impossible.add((caller[3], callee[3]))
    assert checked > 1000
    return impossible


@needs_go
def test_a_go_server_reaches_its_roots_by_calls_that_it_can_make(tmp_path, build_go):
    program = build_go("orders.go")
    store = record(tmp_path / "data", "-F", 2999, "--", program, 600)
    assert_go_roots(store, 0.99)
    assert store.count("folded GLOB 'runtime.goexit*;runtime.gcBgMarkWorker;runtime.systemstack*'")
    assert impossible_calls(store, program) == set()


@needs_go
@pytest.mark.parametrize("flags", [[], ["-ldflags=-s -w"]])
def test_go_crosses_stacks_to_the_goroutine_that_it_serves(tmp_path, build_go, flags):
    store = record(tmp_path / "data", "-F", 2999, "--", build_go("crossings.go", *flags))
    assert_go_roots(store, 0.97)
    whole = [folded.replace(".abi0", "") for folded, ending, _ in user_stacks(store)
             if ending == "complete"]
    assert [folded for folded in whole if re.search(r"[.;_]red(_|;)", folded)
            and re.search(r"[.;_]blue(_|;)", folded)] == []
    goroutine = r"runtime.goexit;main.main.func\d;main.(red|blue);"
    in_c = r"main._Cfunc_\1_in_c;runtime.cgocall;runtime.asmcgocall;([^;]+;){1,2}"
    for expected in (
            r"main.cross;runtime.Callers;runtime.callers;runtime.systemstack;runtime.callers.func1",
            r"main.cross;time.Now;([^;]+;){1,2}[^;]*clock_gettime",
            r"main.cross;syscall.Tgkill;.*;runtime.sigtramp;runtime.sigtrampgo",
            in_c + r"[^;]+$",
            in_c + r".*;runtime.cgocallback;.*main.\1_callback;main.cross;.*runtime.systemstack;"):
        assert any(re.match(goroutine + expected, folded) for folded in whole), expected


@needs_go
def test_a_signal_in_a_prologue_gives_gos_scheduler_no_false_caller(tmp_path, build_go):
    program = build_go("interrupted.go")
    store = record(tmp_path / "data", "-F", 4999, "--", program)
    assert_go_roots(store, 0.5)
    assert impossible_calls(store, program) == set()


@needs_go
def test_a_go_panic_leads_to_the_instruction_that_faulted(tmp_path, build_go):
    store = record(tmp_path / "data", "-F", 2999, "--", build_go("faults.go"))
    stacks = [row for row in user_stacks(store) if row[0].endswith("main.spin")]
    assert stacks
    for folded, ending, _ in stacks:
        assert ending == "complete" and "main.attempt;main.load;runtime.sigpanic;" in folded, folded
    # The walk from the signal stack skips attempt, because load has no frame.
    lines = store.rows("SELECT DISTINCT line FROM stack_frames AS caller WHERE function = "
                       "'main.attempt' AND EXISTS (SELECT 1 FROM stack_frames WHERE function = "
                       "'main.load' AND stack_id = caller.stack_id)")
    source = (WORKLOADS / "faults.go").read_text().splitlines()
    assert {line for line, in lines if line} == {source.index("\tload(nil)") + 1}


@needs_go
def test_a_wait_on_the_system_stack_reaches_its_root(tmp_path, build_go):
    store = record(tmp_path / "data", "-e", "offcpu", "--", build_go("crossings.go"))
    assert store.count("ending = 'complete' AND folded GLOB 'runtime.mcall*;runtime.schedule;*'")
    assert store.count("ending = 'complete' AND folded GLOB 'runtime.goexit*runtime.asmcgocall*'")


def leaf_stacks(tmp_path, flag, *arguments):
    program = compile_program(WORKLOADS / "beyond.c", tmp_path / "beyond", flag)
    stacks = [(folded, ending) for folded, ending, _ in
              user_stacks(record(tmp_path / "data", "--", program, *arguments))
              if folded.endswith("_leaf;spin")]
    assert len(stacks) >= 2
    return stacks


@pytest.mark.parametrize("mode, middle", [("signal", "trap;[^;]+;on_trap"), ("deep", "plunge")])
def test_frame_pointers_lead_on_until_a_function_has_none(tmp_path, mode, middle):
    for folded, ending in leaf_stacks(tmp_path, "-fno-omit-frame-pointer", mode, 3):
        assert re.search(rf"^([^;]+;)+main;(red|blue)(;descend){{3}};{middle};\2_leaf;", folded)
        assert (ending in ("complete", "stitched")) == folded.startswith("_start;"), folded


@pytest.mark.parametrize("mode, innermost", [("signal", "trap"), ("deep", "plunge")])
def test_without_frame_pointers_the_walk_adds_nothing(tmp_path, mode, innermost):
    for folded, ending in leaf_stacks(tmp_path, "-fomit-frame-pointer", mode, 3):
        assert folded.startswith(innermost + ";") and ending != "complete", folded


def test_a_walk_that_reaches_the_kernels_limit_is_truncated(tmp_path):
    with open("/proc/sys/kernel/perf_event_max_stack") as limit:
        levels = int(limit.read())
    for folded, ending in leaf_stacks(tmp_path, "-fno-omit-frame-pointer", "signal", levels):
        assert folded.startswith("descend;" * (levels - 10)) and ending == "truncated", folded
