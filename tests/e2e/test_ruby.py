"""Ruby's frames, compared with its own backtraces."""

import functools
import json
import re
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest

from harness import WORKLOADS, Store, farstack, needs_root, run, runtime_program

pytestmark = needs_root
SCRIPTS = WORKLOADS / "ruby"


class Frame(NamedTuple):
    function: str
    symbol: str
    file: str
    line: int
    language: str


class Stack(NamedTuple):
    thread: str
    count: int
    frames: list  # From the leaf outwards.

    @property
    def ruby(self):
        return [frame for frame in self.frames if frame.language == "ruby"]


def ruby(*arguments):
    return runtime_program("ruby"), "--disable-gems", *arguments


@functools.cache
def version():
    return tuple(map(int, run(*ruby("-e", "print RUBY_VERSION")).stdout.split(".")))


def read_stacks(store):
    frames = defaultdict(list)
    for stack_id, *frame in store.rows("SELECT stack_id, function, symbol, file, line, language "
                                       "FROM stack_frames ORDER BY stack_id, depth"):
        frames[stack_id].append(Frame(*frame))
    return [Stack(thread, count, frames[stack_id]) for thread, count, stack_id in
            store.rows("SELECT thread, sum(count), stack_id FROM samples GROUP BY 1, 3")]


def profile(data, *command, event="cpu-clock/freq=1999/", **options):
    """Returns the stacks and what the command printed."""
    result = farstack("record", "--data", data, "-e", event, "--", *command, **options)
    return read_stacks(Store(data)), result.stdout


def is_same_frame(frame, label, path, line):
    """A backtrace has classes from 3.4 on. It gives its caller's place to a C method, and from 3.4
    on also to some of the methods that Ruby itself defines in Ruby."""
    if (frame.function if version() >= (3, 4) else frame.symbol) != label:
        return False
    if not frame.file or (frame.file.startswith("<internal:") and frame.file != path):
        return True
    return (frame.file, frame.line) == (path, line)


def is_same_stack(stack, backtrace):
    frames = stack.ruby
    names = [frame.function for frame in frames]
    frames = frames[names.index("Object#stop"):] if "Object#stop" in names else []
    return len(frames) == len(backtrace) and all(
        is_same_frame(frame, *location) for frame, location in zip(frames, backtrace))


def check_backtraces(stacks, output):
    backtraces = {f"stop{i}": json.loads(line) for i, line in enumerate(output.splitlines())
                  if line.startswith("[")}
    stopped = [stack for stack in stacks if stack.thread in backtraces]
    assert len({stack.thread for stack in stopped}) >= len(backtraces) / 2 > 0
    wrong = [stack for stack in stopped if not is_same_stack(stack, backtraces[stack.thread])]
    total, wrong_total = (sum(stack.count for stack in part) for part in (stopped, wrong))
    print(f"{total - wrong_total} of {total} stacks equal the backtrace")
    assert wrong_total <= total / 1000, (wrong[0].ruby, backtraces[wrong[0].thread])


@pytest.fixture(scope="module")
def wandered(tmp_path_factory):
    data = tmp_path_factory.mktemp("ruby") / "data"
    return data, *profile(data, *ruby(SCRIPTS / "wander.rb", "200", "burn"))


def test_stacks_equal_rubys_own_backtraces(wandered):
    check_backtraces(*wandered[1:])


def test_waits_have_rubys_own_backtraces(tmp_path):
    check_backtraces(*profile(tmp_path / "data", *ruby(SCRIPTS / "wander.rb", "100", "sleep"),
                              event="offcpu"))


def test_methods_are_named_with_their_class(wandered):
    names = {frame.function for stack in wandered[1] for frame in stack.ruby}
    assert names >= {
        "<main>", "Mill#turn", "Mill.create", "Grain#mixed_in", "Grain.module_method", "Mill#+",
        "Audit#prepended", "Mill#prepended", "Building#overridden", "Mill::Wheel#initialize",
        "Sack#open", "Mill#größe_水車", "block (2 levels) in Mill#nested_blocks", "String#sub",
        "block in Mill#matched", "block in <class:Mill>", "<class:Body>", "<top (required)>", "run",
        "Process.clock_gettime", "Thread::Mutex#synchronize",
        "Mill#rescued" if version() >= (3, 4) else "rescue in Mill#rescued"}


def test_values_stay_on_the_host(wandered):
    files = [path for path in wandered[0].rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)
    assert not any("hunter2" in str(frame) for stack in wandered[1] for frame in stack.frames)
