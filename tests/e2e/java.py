"""Builds and runs Java programs, and reads the stacks that were stored for them."""

import functools
import re
from collections import defaultdict, namedtuple

from harness import WORKLOADS, run, runtime_program

SOURCES = WORKLOADS / "java"
Frame = namedtuple("Frame", "function file line language symbol kind")
Stack = namedtuple("Stack", "thread count ending frames")


@functools.cache
def system_property(name):
    listing = run(runtime_program("java"), "-XshowSettings:properties", "-version").stderr
    return re.search(rf"{re.escape(name)} = (.*)", listing)[1]


def major_version():
    return int(system_property("java.specification.version").removeprefix("1."))


def build(folder, *classes, options=()):
    run(runtime_program("javac"), "-J-XX:TieredStopAtLevel=1", "-encoding", "UTF-8", "-d", folder,
        *options, *(SOURCES / f"{name}.java" for name in classes), env={"LC_ALL": "C.UTF-8"})


def command(class_path, *arguments):
    return ["env", "LC_ALL=C.UTF-8", runtime_program("java"), "-XX:+UnlockDiagnosticVMOptions",
            "-XX:+UnlockExperimentalVMOptions", "-XX:-UsePerfData", "-cp", class_path, *arguments]


def stacks(store, condition="1"):
    """The stacks of the samples for which a condition holds, each with its leaf first."""
    counts = store.rows("SELECT thread, sum(count), ending, stack_id FROM samples JOIN stacks "
                        f"USING (stack_id) WHERE {condition} GROUP BY thread, stack_id")
    frames = defaultdict(list)
    for stack_id, *frame in store.rows(
            "SELECT stack_id, function, file, line, language, symbol, kind FROM stack_frames "
            "ORDER BY stack_id, depth"):
        frames[stack_id].append(Frame(*frame))
    return [Stack(*row[:3], frames[row[3]]) for row in counts]


def methods(stack):
    return [frame for frame in stack.frames
            if frame.language == "java" and not frame.function.startswith("[")]


def method_names(stack):
    return [frame.function for frame in methods(stack)]


def folded(stack):
    return ";".join(frame.function for frame in reversed(stack.frames) if frame.kind != "kernel")


def total(some_stacks):
    return sum(stack.count for stack in some_stacks)


def count_others(some_stacks, condition):
    """Counts the samples that do not meet a condition. Also prints the heaviest of their stacks,
    which pytest shows if the test fails."""
    others = sorted((stack for stack in some_stacks if not condition(stack)),
                    key=lambda stack: -stack.count)
    print(f"{total(others)} of {total(some_stacks)} are left:")
    for stack in others[:12]:
        print(" ", stack.count, stack.ending, folded(stack)[-400:])
    assert total(some_stacks) >= 20
    return total(others)


def share(some_stacks, condition):
    return 1 - count_others(some_stacks, condition) / total(some_stacks)


def is_complete(stack):
    return stack.ending == "complete"
