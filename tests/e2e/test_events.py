"""Live events of every kind and call-graph mode, through the real collector."""

import os
import platform
import shutil
from pathlib import Path

import pytest

from harness import AGENT, agent_summary, needs_root, run

FRAME_POINTERS = "-O0", "-fno-omit-frame-pointer"
HAS_PMU = any(Path("/sys/bus/event_source/devices").glob("*/events/*cycles"))


def weight(store, pattern):
    return store.value("SELECT sum(weight) FROM samples JOIN stacks USING (stack_id) "
                       "WHERE folded GLOB ?", pattern)


def test_each_event_is_unwound_in_its_own_way(collector, workload):
    collector.profile("-e", "cpu-clock/call-graph=dwarf/,cpu-clock/call-graph=fp/",
                      "-e", "page-faults/period=10,call-graph=fp/u",
                      "--", workload("events.c", *FRAME_POINTERS), "faults", 2000)
    store = collector.store
    assert store.rows("SELECT DISTINCT event, method FROM samples JOIN stacks USING (stack_id) "
                      "WHERE folded GLOB '*;main;touch_pages*' ORDER BY 1") == [
        ("cpu-clock", "dwarf"), ("cpu-clock/call-graph=fp/", "fp"), ("page-faults:u", "fp")]
    faults = store.count("event = 'page-faults:u' AND leaf = 'touch_pages'")
    assert faults == pytest.approx(200, 0.05)
    for event in "cpu-clock", "cpu-clock/call-graph=fp/":
        assert store.count("event = ? AND folded GLOB '*;main;touch_pages;burn;spin'", event) > 75


@needs_root
@pytest.mark.parametrize("pace, calls", [("slow", 100), ("fast", 10)])
def test_a_rare_tracepoint_is_recorded_one_for_one(collector, workload, require_tracepoint,
                                                   pace, calls):
    require_tracepoint("syscalls/sys_enter_getppid")
    collector.profile("-e", "syscalls:sys_enter_getppid", "--", workload("events.c"), pace, calls)
    assert collector.store.count("folded GLOB '_start;*;main;call_kernel;getppid*'") == calls
    assert weight(collector.store, "*") == calls


@needs_root
def test_a_fast_tracepoint_is_thinned_and_weighted(collector, workload, require_tracepoint):
    require_tracepoint("syscalls/sys_enter_getppid")
    calls = 3_000_000
    collector.profile("-e", "syscalls:sys_enter_getppid/call-graph=fp/",
                      "--", workload("events.c"), "fast", calls)
    assert collector.store.count() < calls / 100
    assert weight(collector.store, "*") == pytest.approx(calls, 0.1)


@needs_root
def test_a_misspelt_tracepoint_gets_a_suggestion(require_tracepoint):
    require_tracepoint("sched/sched_switch")
    agent = run(AGENT, "-e", "sched:sched_swich", "--", "true", status=None)
    assert agent.returncode == 2 and "did you mean 'sched:sched_switch'" in agent.stderr


@needs_root
def test_deferred_user_frames_join_their_kernel_frames(collector, workload):
    agent = collector.profile("--call-graph", "fp,defer", "-e", "cpu-clock,page-faults/period=1/",
                              "--", workload("events.c", *FRAME_POINTERS), "faults", 500)
    store, summary = collector.store, agent_summary(agent)
    assert store.count() == summary.samples - summary.lost
    assert store.count("event = 'page-faults' AND folded GLOB '*;main;touch_pages'") >= 500
    assert store.count("folded GLOB '*;main;touch_pages;burn;spin'") > 75
    assert store.count("leaf = 'spin' AND folded NOT GLOB '*;main;*'") == 0


@pytest.fixture(name="workload_32")
def workload_32_fixture(workload):
    if platform.machine() != "x86_64":
        pytest.skip("needs x86-64")
    try:
        run(workload("events.c", "-m32"), "clock", 0)
    except OSError:
        pytest.skip("this kernel does not run 32-bit programs")
    return lambda source: workload(source, "-m32")


def test_a_32_bit_program_unwinds_through_both_kinds_of_signal_frame(collector, workload_32):
    collector.profile("--", workload_32("signals.c"))
    whole = "_start;*;main;*raise;*;outer_handler;*raise;*;inner_handler;burn;spin"
    assert collector.store.count(f"folded GLOB '{whole}'") == collector.store.count("leaf = 'spin'")
    assert collector.store.count("leaf = 'spin'") > 50


def test_a_32_bit_program_unwinds_through_its_vdso(collector, workload_32):
    collector.profile("--", workload_32("events.c"), "clock", 600)
    store = collector.store
    in_vdso = "stack_id IN (SELECT stack_id FROM stack_frames WHERE module GLOB '*vdso*')"
    assert store.count(in_vdso) > 30
    whole = store.count("ending = 'complete' AND folded GLOB '_start;*;main;read_clocks*'")
    assert whole >= 0.97 * store.count(), store.folded()


def test_a_large_file_without_a_build_id_is_still_named(collector, workload, tmp_path):
    program = shutil.copy(workload("spin.c", "-Wl,--build-id=none"), tmp_path)
    os.truncate(program, 32 << 20)
    collector.profile("--", program, 300)
    assert collector.store.count("folded GLOB '_start;*;main;outer;burn;spin'") > 100


@pytest.mark.skipif(HAS_PMU, reason="needs a machine without hardware counters")
@pytest.mark.parametrize("arguments, words", [
    (["-e", "cycles:pp"], ["precise", "cpu-clock"]),
    (["-e", "L1-dcache-load-misses"], ["hardware counter", "cpu-clock"]),
    (["-e", "cpu/event=0x3c/"], ["no PMU", "cpu-clock"]),
    (["--call-graph", "lbr", "--stitch-lbr"], ["no LBR", "dwarf"]),
    (["-e", "cpu-clock/call-graph=lbr/"], ["no LBR", "dwarf"]),
])
def test_missing_hardware_is_named_with_what_to_use_instead(collector, arguments, words):
    agent = run(*collector.agent_argv(*arguments, "--", "true"), status=1)
    assert all(word in agent.stderr for word in words), agent
