"""Stored stacks against true ones, at a few hundred points. tests/slow/stacks takes thousands."""

import platform
from collections import Counter

import pytest

from harness import BUILD, COMPILE, PYTHON, ROOT, run
from oracle import INEXACT, RIGHT, SHORT, UNCHECKED, VERDICTS, WRONG
from oracle import Frame, Point, repeated, take_points

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
STAGE = ROOT / "tests/slow/stacks"


def verdicts(points):
    return Counter(point.verdict for point in points)


def run_stage(*arguments, status):
    """Returns the output, and the counts in its table."""
    output = run(STAGE, "--rate", 999, *arguments, status=status,
                 env={"FARSTACK_BUILD": str(BUILD)}).stdout
    return output, dict(zip(VERDICTS, map(int, output.split()[-7:-2])))


@pytest.mark.parametrize("stored, ending, root_depth, verdict", [
    ("abcd", "complete", 4, RIGHT),
    ("abc", "complete", 3, RIGHT),
    ("abcd", "complete", 3, RIGHT),
    ("abxd", "complete", 4, WRONG),
    ("abd", "complete", 4, WRONG),
    ("ax", "truncated", 4, WRONG),
    ("abcde", "complete", 4, WRONG),
    ("abc", "complete", 4, WRONG),
    ("abc", "stitched", 4, WRONG),
    ("abc", "truncated", 4, SHORT),
    ("", "truncated", 4, SHORT),
    ("abcd", "complete", 0, UNCHECKED),
    ("abcde", "complete", 0, UNCHECKED),
    ("abxde", "complete", 0, WRONG),
    ("abc", "truncated", 0, SHORT),
])
def test_verdicts(stored, ending, root_depth, verdict):
    stored, truth = ([Frame("program", ord(name)) for name in names] for names in (stored, "abcd"))
    assert Point(stored, ending, truth, root_depth).verdict == verdict


@pytest.mark.parametrize("caller, verdict", [(120, RIGHT), (100, INEXACT), (110, WRONG)])
def test_only_the_start_of_a_function_may_stand_for_its_call(caller, verdict):
    leaf, start, call = (Frame("program", offset) for offset in (7, 100, 120))
    assert Point([leaf, Frame("program", caller)], "complete", [leaf, call], 2,
                 function_starts={1: start}).verdict == verdict


@pytest.mark.parametrize("command", [PYTHON, COMPILE], ids=["python", "compile"])
def test_stacks_of_real_programs_are_right(collector, command):
    counts = verdicts(take_points(collector, repeated(*command), 500, "-F", 999))
    assert counts[WRONG] == 0 and counts[RIGHT] >= 450, counts


@pytest.mark.parametrize("kind", ["signals", "jumps", "clocks", "threads", "processes"])
def test_stacks_are_right_where_control_takes_a_detour(collector, workload, kind):
    program = workload("detours.c")
    counts = verdicts(take_points(collector, repeated(program, kind), 200, "-F", 1999))
    assert counts[WRONG] == 0 and counts[RIGHT] >= 170, counts


def test_callers_of_code_without_cfi_are_found_by_running_it(collector, workload):
    program = workload("without_cfi.c")
    points = take_points(collector, repeated(program), 200, "-F", 999)
    symbols = [line.split() for line in run("nm", program).stdout.splitlines()]
    labels = {Frame(program.name, int(row[0], 16)): row[2] for row in symbols if len(row) == 3}
    found = Counter(tuple(labels.get(frame) for frame in point.truth[1:3])
                    for point in points if point.has_run and point.root_depth)
    assert found.most_common(1)[0][0] == ("after_inner", "after_outer"), found
    assert found["after_inner", "after_outer"] >= 150
    assert verdicts(points)[WRONG] == 0


def test_the_stage_passes_when_stacks_are_right():
    output, counts = run_stage("redis", "--points", 500, status=0)
    assert counts[RIGHT] >= 495, output


def test_the_stage_reports_cut_stacks_as_short():
    output, counts = run_stage("redis", "--points", 100, "--call-graph", "dwarf,64", status=1)
    assert counts[SHORT] >= 90 and counts[WRONG] == 0, output
    assert "short after" in output and "ending truncated" in output


def test_the_stage_reports_a_missing_caller_as_wrong(workload):
    """The kernel's frame-pointer walk skips the caller of a leaf that has no frame."""
    program = workload("spin.c", "-fno-omit-frame-pointer", "-momit-leaf-frame-pointer")
    output, counts = run_stage("--command", f"{program} 1000", "--points", 100,
                               "--call-graph", "fp", status=1)
    assert counts[WRONG] >= 80, output
    assert "wrong after spin" in output and f"{program}, at file offset 0x" in output
