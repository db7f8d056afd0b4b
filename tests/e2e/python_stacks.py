"""What the tests of Python share."""

import functools
from collections import defaultdict, namedtuple

from harness import WORKLOADS, run, runtime_program

PROGRAMS = WORKLOADS / "python"

Frame = namedtuple("Frame", "function file line language")
Stack = namedtuple("Stack", "thread event count frames")


@functools.cache
def evaluate(expression):
    """What the Python under test prints for an expression."""
    return run(runtime_program("python3"), "-c",
               f"import sys, sysconfig; print({expression})").stdout.strip()


def minor_version():
    return int(evaluate("sys.version_info[1]"))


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
