"""Ruby's frames, compared with its own backtraces."""

import functools
import itertools
import json
import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from chance import allowed, once_seen, stage_only
from harness import WORKLOADS, Store, farstack, needs_root, run, runtime_program, wait_for

pytestmark = needs_root
SCRIPTS = WORKLOADS / "ruby"

# What each method of churn.rb calls. Ruby's own methods may call each other too.
CHURN_CALLS = {
    "Object#repeat": {"Left.run", "Right.run", "Process.clock_gettime", "Float#<"},
    "Left.run": {"Integer#times"},
    "Integer#times": {"block in Left.run", "Integer#succ", "Integer#<", "Kernel#block_given?"},
    "block in Left.run": {"Left.first"},
    "Left.first": {"Left.odd", "Left.even", "Integer#odd?"},
    "Left.odd": {"Array#each_index"},
    "Array#each_index": {"block in Left.odd"},
    "block in Left.odd": {"Left.leaf"},
    "Left.leaf": set(),
    "Left.even": {"Enumerable#sort_by"},
    "Enumerable#sort_by": {"Array#each"},
    "Array#each": {"block in Left.even"},
    "block in Left.even": {"Left.other_leaf"},
    "Left.other_leaf": {"Integer#-@"},
    "Right.run": {"Class#new", "Fiber#initialize", "Fiber#alive?", "Right.consume"},
    "block in Right.run": {"Right.produce"},
    "Right.produce": {"Integer#downto"},
    "Integer#downto": {"block in Right.produce"},
    "block in Right.produce": {"Fiber.yield"},
    "Fiber.yield": set(),
    "Fiber#resume": set(),
    "Right.consume": {"Fiber#resume", "Right.fail_if_round", "rescue in Right.consume",
                      "Right.recover", "Module#==="},
    "rescue in Right.consume": {"Right.recover", "Module#==="},
    "Right.fail_if_round": {"Kernel#raise", "Integer#=="},
    "Right.recover": set(),
}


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

    @property
    def names(self):
        return [frame.function for frame in self.ruby]


def ruby(*arguments):
    return runtime_program("ruby"), "--disable-gems", *arguments


@functools.cache
def version():
    return tuple(map(int, run(*ruby("-e", "print RUBY_VERSION")).stdout.split(".")))


def library():
    script = 'print File.read("/proc/self/maps")[%r{/\\S*/libruby\\S*}]'
    return run(*ruby("-e", script)).stdout or pytest.skip("needs a shared libruby")


def require_option(option):
    result = run(*ruby(option, "-e", "print RUBY_DESCRIPTION"), status=None)
    if "JIT" not in result.stdout:
        pytest.skip(f"this Ruby has no {option}")


def read_stacks(store):
    frames = defaultdict(list)
    for stack_id, *frame in store.rows("SELECT stack_id, function, symbol, file, line, language "
                                       "FROM stack_frames ORDER BY stack_id, depth"):
        frames[stack_id].append(Frame(*frame))
    return [Stack(thread, count, frames[stack_id]) for thread, count, stack_id in
            store.rows("SELECT thread, sum(count), stack_id FROM samples GROUP BY 1, 3")]


def profile(data, *command, event="cpu-clock/freq=1999/", **options):
    """Returns the stacks and what the command printed."""
    result = farstack("record", "--data", data, "-e", event, "--", *once_seen(), *command,
                      **options)
    return read_stacks(Store(data)), result.stdout


def is_same_frame(frame, label, path, line):
    """A backtrace has classes from 3.4 on. It gives its caller's place to a C method, and from 3.4
    on also to some of the methods that Ruby itself defines in Ruby."""
    if (frame.function if version() >= (3, 4) else frame.symbol) != label:
        return False
    if not frame.file or (frame.file.startswith("<internal:") and frame.file != path):
        return True
    return (frame.file, frame.line) == (path, line)


def first_difference(stack, backtrace):
    frames = itertools.dropwhile(lambda frame: frame.function != "Object#stop", stack.ruby)
    for frame, location in itertools.zip_longest(frames, backtrace):
        if not frame or not location or not is_same_frame(frame, *location):
            return f"{frame} is not {location}"
    return None


def check_backtraces(stacks, output):
    backtraces = {f"stop{i}": json.loads(line) for i, line in enumerate(output.splitlines())
                  if line.startswith("[")}
    stopped = [stack for stack in stacks if stack.thread in backtraces]
    assert len({stack.thread for stack in stopped}) >= len(backtraces) / 2 > 0
    differences = Counter()
    for stack in stopped:
        differences[first_difference(stack, backtraces[stack.thread])] += stack.count
    total, same = differences.total(), differences.pop(None, 0)
    print(f"{same} of {total} stacks equal the backtrace")
    assert total - same <= allowed(0.001, total), "\n".join(differences)


@pytest.fixture(scope="module")
def wandered(tmp_path_factory):
    data = tmp_path_factory.mktemp("ruby") / "data"
    return data, *profile(data, *ruby(SCRIPTS / "wander.rb", "200", "burn"))


def test_stacks_equal_rubys_own_backtraces(wandered):
    check_backtraces(*wandered[1:])


@stage_only
def test_waits_have_rubys_own_backtraces(tmp_path):
    check_backtraces(*profile(tmp_path / "data", *ruby(SCRIPTS / "wander.rb", "100", "sleep"),
                              event="offcpu"))


def test_methods_are_named_with_their_class(wandered):
    names = {name for stack in wandered[1] for name in stack.names}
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


def check_calls(stacks):
    """Nearly all samples of churn.rb show only calls that it makes."""
    stacks = [stack for stack in stacks if re.search(r"(Left|Right)\.", " ".join(stack.names))]
    wrong = Counter()
    for stack in stacks:
        for callee, caller in itertools.pairwise(stack.names):
            if callee not in CHURN_CALLS.get(caller, {callee}):
                wrong[f"{caller} > {callee}"] += stack.count
    total = sum(stack.count for stack in stacks)
    print(f"{wrong.total()} of {total} stacks have a call that the program does not make")
    assert {name for stack in stacks for name in stack.names} >= {"Left.odd", "Right.consume"}
    assert wrong.total() <= allowed(0.001, total), wrong


@pytest.fixture(scope="module")
def churned(tmp_path_factory):
    return profile(tmp_path_factory.mktemp("ruby") / "data", *ruby(SCRIPTS / "churn.rb", "1"))[0]


def test_any_instant_shows_only_calls_that_the_program_makes(churned):
    check_calls(churned)


def test_frames_lie_inside_the_native_call_that_runs_them(churned):
    """Array#each_index is a C method that runs its block in a new vm_exec. Before that has set its
    jump tag, and after it has removed it, the block goes with its caller."""
    checked = 0
    for stack in churned:
        names = [frame.function for frame in stack.frames]
        if "Left.leaf" not in names:
            continue
        checked += 1
        block, method = names.index("block in Left.odd"), names.index("Array#each_index")
        assert block + 1 < method and names[method + 1] == "Left.odd", names
        loop = names[block + 1]
        assert "vm_exec" in loop or "+0x" in loop, names
        # No other call of the loop lies between the two, or inside the block.
        assert names[:method].count(loop) == 1, names
        outside = next(frame for frame in stack.frames[method:] if not frame.language)
        assert outside.function == loop, names
    assert checked > 0


def test_forked_processes_with_a_thread_for_each_request(tmp_path):
    stacks, _ = profile(tmp_path / "data", *ruby(SCRIPTS / "requests.rb"))
    requests = {f"{role}_{verb}" for role in ("parent", "child") for verb in ("get", "put")}
    served = Counter()
    for stack in stacks:
        methods = {name.removeprefix("Object#") for name in stack.names} & requests
        assert methods <= {stack.thread}
        if stack.thread in requests:
            served[stack.thread if "Object#serve" in stack.names else None] += stack.count
    assert served.pop(None, 0) <= allowed(0.01, served.total()) and set(served) == requests


def test_threads_that_were_blocked_before_the_agent_started(collector, start):
    program = start(*ruby(SCRIPTS / "waiting.rb"), stdin=subprocess.PIPE)
    program.wait_for_log("ready")
    tasks = list(Path(f"/proc/{program.pid}/task").iterdir())
    wait_for(lambda: all(") S " in (task / "stat").read_text() for task in tasks), "the waits")
    agent = start(*collector.agent_argv("-e", "offcpu", "-p", program.pid,
                                        "--flush-interval", "1s"))
    wait_for(lambda: collector.store.count("thread = 'deep'"), "a sample")
    agent.stop()
    collector.settle()

    names = {stack.thread: stack.names for stack in read_stacks(collector.store)}
    assert names["queue"][-2:] == ["Object#in_queue", "block in <main>"]
    assert names["fiber"] == ["Kernel#sleep", "block in Object#in_fiber"]
    assert names["through_c"].count("Array#each_index") == 10
    assert names["deep"][:1000] == ["Kernel#sleep"] + ["Object#descend"] * 999
    assert names["deep"][-1] == "[truncated]"


def test_unknown_version_keeps_its_native_stack(tmp_path):
    original = Path(library())
    soname = re.search(r"soname: \[(.*)\]", run("readelf", "-d", original).stdout)[1]
    known = "ruby {}.{}.".format(*version()).encode()
    (tmp_path / soname).write_bytes(original.read_bytes().replace(known, b"ruby 9.9."))
    stacks, _ = profile(tmp_path / "data", *once_seen(tmp_path / soname),
                        *ruby("-e", "3_000_000.times {}"))
    assert any(frame.function == "ruby_run_node" for stack in stacks for frame in stack.frames)
    assert not any(stack.ruby for stack in stacks)
    [(found, problem)] = Store(tmp_path / "data").rows("SELECT version, problem FROM runtimes")
    assert found.startswith("9.9.") and "does not know this version" in problem


@stage_only
def test_embedded_in_a_container(tmp_path, workload):
    check_backtraces(*profile(
        tmp_path / "data", "unshare", "--pid", "--fork", "--mount-proc", "env", "LC_ALL=C.UTF-8",
        workload("ruby/embedder.c"), library(), SCRIPTS / "wander.rb", "100", "burn"))


@stage_only
def test_yjit_stacks_equal_rubys_own_backtraces(tmp_path):
    require_option("--yjit")
    check_backtraces(*profile(tmp_path / "data", *ruby(
        "--yjit", "--yjit-call-threshold=2", SCRIPTS / "wander.rb", "200", "burn")))


@stage_only
@pytest.mark.parametrize("option", ["--yjit", "--zjit"])
def test_compiled_code_has_its_calls_and_no_wrong_line(tmp_path, option):
    require_option(option)
    stacks, _ = profile(tmp_path / "data", *ruby(option, SCRIPTS / "churn.rb", "2"))
    check_calls(stacks)
    source = (SCRIPTS / "churn.rb").read_text().splitlines()
    for frame in {frame for stack in stacks for frame in stack.ruby}:
        if frame.line and (method := re.search(r"Left(\.\w+)", frame.function)):
            assert f"def self{method[1]}" in source[frame.line - 1]


@stage_only
@pytest.mark.parametrize("kind", ["threads", "ractors"])
def test_threads_that_share_native_threads(tmp_path, kind):
    """Before 3.3, each has a native thread of its own."""
    check_calls(profile(tmp_path / "data", "env", "RUBY_MN_THREADS=1",
                        *ruby(SCRIPTS / "churn.rb", "2", kind))[0])
