"""What the tests of Python share."""

import functools
import os
from collections import defaultdict, namedtuple

import pytest

from harness import WORKLOADS, record, run, runtime_program

PROGRAMS = WORKLOADS / "python"
IS_STAGE = "FARSTACK_RUNTIME_BIN" in os.environ
stage_only = pytest.mark.skipif(not IS_STAGE, reason="runs in the stage `runtimes`")

Frame = namedtuple("Frame", "function file line language")
Stack = namedtuple("Stack", "thread event count frames")


@functools.cache
def evaluate(expression):
    """What the Python under test prints for an expression."""
    return run(runtime_program("python3"), "-c",
               f"import sys, sysconfig; print({expression})").stdout.strip()


def minor_version():
    return int(evaluate("sys.version_info[1]"))


def require_bpf(log):
    if "BPF" in log:
        pytest.skip(f"needs BPF: {log}")


def profile(data, *arguments, **options):
    store = record(data, *arguments, **options)
    require_bpf(store.log)
    return store


def stacks_of(store, threads="*"):
    """The stacks of the threads whose names match a pattern. The frames start at the leaf."""
    frames = defaultdict(list)
    for stack_id, *frame in store.rows("SELECT stack_id, function, file, line, language "
                                       "FROM stack_frames ORDER BY stack_id, depth"):
        frames[stack_id].append(Frame(*frame))
    return [Stack(thread, event, count, frames[stack_id])
            for thread, event, count, stack_id in store.rows(
                "SELECT thread, event, sum(count), stack_id FROM samples WHERE thread GLOB ? "
                "GROUP BY thread, event, stack_id", threads)]


def python_frames(stack):
    return [frame for frame in stack.frames if frame.language == "python"]


def python_names(stack):
    """Such as `<module>;outer;turn`. Classes are left out, because not all versions give them."""
    return ";".join(frame.function.split(".")[-1] for frame in reversed(python_frames(stack)))
