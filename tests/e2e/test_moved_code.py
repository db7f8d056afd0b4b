"""Code that a program moves onto other memory keeps its names, and code that replaces it gets none.
"""

import shutil
import subprocess

import pytest
from harness import run
from moved_code import check_named, check_unnamed
from perf_data import comm, import_recording, mmap, pipe_form, sample

USER_TIME = "-e", "cpu-clock:u"
needs_perf = pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")


@pytest.fixture
def moved(workload):
    """moved("TARGET EXTENT HOW", *flags) is the command line."""
    return lambda case, *flags: [workload("moved.c", *flags),
                                 workload("moved.c", "-shared", "-fPIC", "-DLIBRARY", *flags),
                                 *case.split()]


def check_for(case):
    return check_unnamed if "other" in case or "unloaded" in case else check_named


@pytest.mark.parametrize("case", [
    "program whole mremap", "program part fixed fork", "program whole memfd",
    "library whole fixed", "library part unprotected fork", "library part deleted",
    "program part other", "library whole unloaded", "library whole silent",
    "library part silently-other", "program part silently-other fork"])
def test_code_that_is_replaced_while_the_agent_runs(collector, moved, tmp_path, case):
    collector.profile(*USER_TIME, "--", *moved(case), cwd=tmp_path)
    check_for(case)(collector.store.folded())


def test_a_copy_that_starts_with_the_elf_header(collector, moved):
    collector.profile(*USER_TIME, "--", *moved("library whole memfd", "-Wl,-z,noseparate-code"))
    check_named(collector.store.folded())


@pytest.mark.parametrize("case, flags", [
    ("program whole mremap", ["-Wl,-z,noseparate-code"]), ("program part memfd", []),
    ("library whole fixed", []), ("library whole memfd", ["-Wl,-z,noseparate-code"]),
    ("library part deleted", []), ("program part other", []), ("library part other", [])])
def test_code_that_was_replaced_before_the_agent_started(start, collector, moved, tmp_path, case,
                                                         flags):
    program = start(*moved(f"{case} wait", *flags), stdin=subprocess.PIPE, cwd=tmp_path)
    program.wait_for_log("moved")
    agent = start(*collector.agent_argv(*USER_TIME, "-p", program.pid))
    agent.wait_for_log("sampling")
    program.stdin.write(b"\n")
    program.stdin.close()
    agent.wait()
    collector.settle()
    check_for(case)(collector.store.folded())


@needs_perf
@pytest.mark.parametrize("case", ["program whole fixed", "library whole unloaded"])
def test_a_recording_names_only_what_must_be_a_copy(moved, tmp_path, case):
    run("perf", "record", "-N", "--no-bpf-event", *USER_TIME, "-F", "499", "--call-graph", "dwarf",
        *moved(case), cwd=tmp_path)
    check_for(case)(import_recording(tmp_path / "data", tmp_path / "perf.data").folded())


@pytest.mark.parametrize("offset, is_hole", [(0x3000, True), (0x4000, False)])
def test_a_hole_in_a_library_that_was_running_before_a_recording(tmp_path, offset, is_hole):
    (tmp_path / "perf.data").write_bytes(pipe_form(
        comm(0, "app"), mmap(0, "/app"), mmap(0, "/library", 0x11000, offset=0x1000),
        mmap(0, "//anon", 0x12000), mmap(0, "/library", 0x13000, offset=offset),
        sample(1, 0x12100)))
    stacks = import_recording(tmp_path / "data", tmp_path / "perf.data").folded()
    assert (stacks == {"app;library+0x2100": 1}) == is_hole, stacks
