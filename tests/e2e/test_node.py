"""Node's frames, compared with its own backtraces."""

import functools
import itertools
import json
import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from chance import allowed, read_in_time, stage_only
from harness import (WORKLOADS, Store, compile_program, farstack, needs_root, run, runtime_program,
                     wait_for)

pytestmark = needs_root
SCRIPTS = WORKLOADS / "node"

# What each function of churn.js calls.
CHURN_CALLS = {
    "round": {"left", "right", "consume", "tree", "match", "useAddon", "useWasm"},
    "left": {"leftOdd", "leftEven"},
    "leftOdd": {"leftLeaf"},
    "leftEven": {"leftItem"},
    "leftItem": {"leftPower"},
    "right": {"rightFail", "rightRecover"},
    "rightFail": {"rightLeaf"},
    "consume": {"produce"},
    "produce": {"producedLeaf"},
    "tree": {"tree", "treeLeaf"},
    "useAddon": {"fromAddon"},
    "fromAddon": {"addonLeaf"},
    "useWasm": {"fromWasm"},
    "fromWasm": {"wasmLeaf"},
}

TIERS = {
    "interpreter": ["--jitless"],
    "baseline": ["--always-sparkplug", "--max-lazy", "--no-opt"],
    "maglev": ["--maglev", "--no-turbofan"],
    "no-inlining": ["--no-turbo-inlining"],
    "moving": ["--stress-compaction", "--compact-on-every-full-gc"],
    "copied-interpreter": ["--interpreted-frames-native-stack"],
}


class Frame(NamedTuple):
    function: str
    file: str
    line: int
    language: str
    kind: str


class Stack(NamedTuple):
    thread: str
    count: int
    ending: str
    frames: list  # From the leaf outwards.

    @property
    def javascript(self):
        return [frame for frame in self.frames if frame.language == "javascript"]

    @property
    def names(self):
        return [frame.function for frame in self.javascript]


class Profile(NamedTuple):
    store: Store
    stacks: list
    output: str


def node(*arguments):
    return runtime_program("node"), *arguments


@functools.cache
def major_version():
    return int(run(*node("-p", "parseInt(process.versions.node)")).stdout)


def tier_options(tier):
    if tier == "maglev" and major_version() < 22:
        pytest.skip("this Node has no Maglev")
    return TIERS[tier]


def read_stacks(store):
    frames = defaultdict(list)
    for stack_id, *frame in store.rows("SELECT stack_id, function, file, line, language, kind "
                                       "FROM stack_frames ORDER BY stack_id, depth"):
        frames[stack_id].append(Frame(*frame))
    return [Stack(thread, count, ending, frames[stack_id])
            for thread, count, ending, stack_id in
            store.rows("SELECT thread, sum(count), ending, stack_id FROM samples "
                       "JOIN stacks USING (stack_id) GROUP BY 1, 4")]


def profile(data, *command, event="cpu-clock/freq=1999/", **options):
    result = farstack("record", "--data", data, "-e", event, "--", *command, **options)
    return Profile(Store(data), read_stacks(Store(data)), result.stdout)


def count(stacks):
    return sum(stack.count for stack in stacks)


@pytest.fixture(scope="module")
def addon(tmp_path_factory):
    headers = runtime_program("node").resolve().parents[1] / "include/node"
    if not (headers / "node_api.h").exists():
        pytest.skip("needs Node's headers")
    return compile_program(SCRIPTS / "addon.c", tmp_path_factory.mktemp("node") / "addon.node",
                           "-shared", "-fPIC", f"-I{headers}")


def wander(addon, *options, mode="burn"):
    return node("--allow-natives-syntax", *options, SCRIPTS / "wander.js", addon, "60", mode)


def churn(addon, *options):
    return node("--expose-gc", *options, SCRIPTS / "churn.js", addon, "1000")


def is_same_frame(frame, name, file, line, first_line):
    """A backtrace has the `name` property, which a program may compute, and calls a nameless
    function of `eval` so."""
    name = "(anonymous)" if name in (None, "eval", "hunter2") else name
    return (frame.function == name and frame.file == (file and file.removeprefix("file://"))
            and frame.line in (line, first_line))


def is_late(stack):
    """The agent had not seen Node start yet, or the code was gone when it looked."""
    return not stack.javascript or any(frame.line is None for frame in stack.javascript)


def stopped_stacks(recording):
    """Yields each stack at a stop, with pairs of the callers' frames and those of the backtrace."""
    backtraces = dict(map(json.loads, recording.output.splitlines()))
    stopped = [stack for stack in recording.stacks if stack.thread in backtraces]
    assert len({stack.thread for stack in stopped}) >= len(backtraces) / 2 > 0
    for stack in read_in_time(stopped, is_late):
        frames = list(itertools.dropwhile(lambda frame: frame.function != "stop", stack.javascript))
        yield stack, list(itertools.zip_longest(frames[1:], backtraces[stack.thread][1:]))


def check_backtraces(recording):
    differences = Counter()
    for stack, pairs in stopped_stacks(recording):
        different = [f"{frame} is not {site}" for frame, site in pairs
                     if not frame or not site or not is_same_frame(frame, *site)]
        if stack.ending != "complete":
            different.append(f"{stack.ending}: {[frame.function for frame in stack.frames]}")
        differences[different[0] if different else None] += stack.count
    total, same = differences.total(), differences.pop(None, 0)
    print(f"{same} of {total} stacks equal the backtrace")
    assert total - same <= allowed(0.01, total), differences.most_common(10)


def current_lines(recording):
    """Returns the functions that had their current line at a stop, and those that did not."""
    found = {True: set(), False: set()}
    for _, pairs in stopped_stacks(recording):
        for frame, (_, _, line, first_line) in filter(all, pairs):
            if line != first_line:
                found[frame.line == line].add(frame.function)
    return found[True], found[False]


@pytest.fixture(scope="module")
def both(tmp_path_factory, addon):
    """One recording of both programs, because reading Node's binary takes most of the time."""
    commands = [" ".join(map(str, command)) for command in (wander(addon), churn(addon))]
    return profile(tmp_path_factory.mktemp("node") / "data", "sh", "-ec", ";".join(commands))


def test_stacks_equal_nodes_own_backtraces(both):
    check_backtraces(both)
    assert current_lines(both)[0] >= {"innermost", "middle", "outermost", "crowded", "descend"}


def test_functions_have_the_names_of_their_source(both):
    names = {name for stack in both.stacks for name in stack.names}
    assert names >= {"turn", "#grind", "get size", "create", "Mill", "Building", "größe_水車𝒳",
                     "workshop.machinery.millstones.dress", "workshop.größer", "(anonymous)",
                     "crowded", "evaluated", "inModule", "produce", "fromWasm", "Module._compile"}


def test_values_stay_on_the_host(both):
    files = [path for path in both.store.path.rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)
    assert not any("hunter2" in str(frame) for stack in both.stacks for frame in stack.frames)


def test_native_frames_lie_between_the_functions_that_call_and_are_called(both):
    seen = Counter()
    for stack in both.stacks:
        names = ";".join(str(frame.function) for frame in reversed(stack.frames))
        for what, pattern in {
            "callback": r";throughAddon;([^;]+;)+call_from_addon;napi_call_function;"
                        r"([^;]+;)+\(anonymous\);descend;",
            "addon": r";round;useAddon;([^;]+;)+addon_spin$",
            "collector": r";round;.*;v8::internal::Heap::CollectGarbage;",
            "regexp": r";round;match;([^;]+;)*\(regular expression\)$",
            "wasm": r";round;useWasm;.",
        }.items():
            seen[what] += stack.count * bool(re.search(pattern, names))
    print(seen)
    assert all(seen.values()), seen


def check_calls(stacks, unknown_share=0.04):
    """Samples of churn.js at any instant show only calls that it makes, and reach the root."""
    stacks = read_in_time([stack for stack in stacks if stack.thread == "churn"],
                          lambda stack: not stack.names or "[unknown]" in stack.names)
    wrong = Counter()
    for stack in stacks:
        if "round" in stack.names:
            for callee, caller in itertools.pairwise(stack.names[:stack.names.index("round") + 1]):
                if callee not in CHURN_CALLS.get(caller, ()) and "[unknown]" not in callee + caller:
                    wrong[f"{caller} > {callee}"] += stack.count
    total = count(stacks)
    whole = count(stack for stack in stacks if stack.ending == "complete" and "main" in stack.names)
    unknown = count(stack for stack in stacks if "[unknown]" in stack.names)
    print(f"of {total} stacks, {whole} are whole, {unknown} have an unknown frame, "
          f"and {wrong.total()} a wrong call")
    assert len({name for stack in stacks for name in stack.names} & CHURN_CALLS.keys()) >= 8
    assert wrong.total() <= allowed(0.001, total), wrong
    assert total - whole <= allowed(0.02, total) and unknown <= total * unknown_share


def check_reused_addresses(stacks):
    """Each function that churn.js makes and drops has a number in its name, file and line."""
    numbers = set()
    for stack in stacks:
        made = [frame for frame in stack.javascript if re.match("(inn|out)er_", frame.function)]
        for frame in made:
            number = int(made[-1].function.split("_")[1])
            line = number % 50 + (2 if frame.function.startswith("inner") else 3)
            assert frame.function.endswith(f"_{number}"), made
            assert frame.file in (f"made_{number}.js", None), made
            assert frame.line in (line, None), made
            numbers.add(number)
    assert len(numbers) > 1


def test_any_instant_shows_only_calls_that_the_program_makes(both):
    check_calls(both.stacks)


def test_dropped_functions_do_not_lend_their_names(both):
    check_reused_addresses(both.stacks)


@stage_only
def test_optimised_code_that_calls_c_directly_keeps_its_function(tmp_path):
    stacks = profile(tmp_path / "data", *node(SCRIPTS / "arithmetic.js")).stacks
    counts = Counter()
    for stack in stacks:
        if stack.javascript and stack.javascript[0].file.endswith("arithmetic.js"):
            counts[stack.names[0]] += stack.count
    assert min(counts["power"], counts["tangent"]) >= 20
    assert counts["(anonymous)"] < 0.1 * counts.total(), counts


@stage_only
def test_table_of_versions_is_what_this_node_measures(addon):
    run(Path(__file__).parents[1] / "layouts/node/generate", "--check", *node())


@stage_only
@pytest.mark.parametrize("tier", TIERS)
def test_each_tier_has_nodes_own_backtraces(tmp_path, addon, tier):
    recording = profile(tmp_path / "data", *wander(addon, *tier_options(tier)))
    check_backtraces(recording)
    if tier == "interpreter":
        assert not current_lines(recording)[1]


@stage_only
@pytest.mark.parametrize("tier", TIERS)
def test_each_tier_shows_only_calls_that_the_program_makes(tmp_path, addon, tier):
    stacks = profile(tmp_path / "data", *churn(addon, *tier_options(tier))).stacks
    # Inlined calls are unknown in code that has moved, and at some places in Node 24's Maglev code.
    has_gaps = tier == "moving" or (tier, major_version()) == ("maglev", 24)
    check_calls(stacks, unknown_share=0.2 if has_gaps else 0.04)
    check_reused_addresses(stacks)


@stage_only
@pytest.mark.parametrize("tier", ["maglev", "turbofan"])
def test_frames_that_wait_for_their_deoptimisation(tmp_path, tier):
    options = tier_options(tier) if tier == "maglev" else ()
    stacks = profile(tmp_path / "data", *node("--allow-natives-syntax", *options,
                                              SCRIPTS / "deoptimised.js")).stacks
    callers = {tuple(stack.names[stack.names.index("burn") + 1:stack.names.index("outer")])
               for stack in stacks if stack.thread == "dropped" and "burn" in stack.names}
    assert callers == {("first",)}


@stage_only
def test_waits_in_a_container_have_nodes_own_backtraces(tmp_path, addon):
    check_backtraces(profile(tmp_path / "data", "unshare", "--pid", "--fork", "--mount-proc",
                             *wander(addon, mode="sleep"), event="offcpu"))


@stage_only
def test_threads_that_were_blocked_before_the_agent_started(collector, start):
    program = start(*node(SCRIPTS / "waiting.js"), stdin=subprocess.PIPE)
    program.wait_for_log("ready")
    tasks = list(Path(f"/proc/{program.pid}/task").iterdir())
    wait_for(lambda: "(reader)" in (tasks[0] / "stat").read_text() and
             all(") S " in (task / "stat").read_text() for task in tasks), "the waits")
    agent = start(*collector.agent_argv("-e", "offcpu", "-p", program.pid,
                                        "--flush-interval", "1s"))
    wait_for(lambda: collector.store.count("thread = 'deep'"), "a sample")
    agent.stop()
    collector.settle()

    stacks = {stack.thread: stack for stack in read_stacks(collector.store)}
    assert stacks["reader"].names[:3] == ["readSync", "readInput", "(anonymous)"]
    assert stacks["reader"].ending == "complete"
    assert stacks["deep"].names[:1000] == ["descend"] * 1000
    assert stacks["deep"].names[-1] == "[truncated]"


@stage_only
def test_build_that_hides_its_symbols_says_so_and_uses_the_perf_map(tmp_path):
    script = r'fs.readFileSync("/proc/self/maps", "utf8").match(/\/\S*libnode\S*/)?.[0] ?? ""'
    library = run(*node("-p", script)).stdout.strip()
    original = Path(library or runtime_program("node"))
    copy = tmp_path / original.name
    copy.write_bytes(original.read_bytes().replace(b"v8dbg_SmiTag\0", b"hidden_SmiTa\0"))
    copy.chmod(0o755)
    command = ("env", f"LD_PRELOAD={copy}", *node()) if library else (copy,)
    recording = profile(tmp_path / "data", *command, "--perf-basic-prof", "-p",
                        "function spin() { for (let i = 0; i < 5e8; i++); } spin(), process.pid",
                        cwd=tmp_path)
    Path(f"/tmp/perf-{int(recording.output)}.map").unlink()
    [problem] = recording.store.column("SELECT problem FROM runtimes")
    assert "hides V8's symbols" in problem and "--perf-basic-prof" in problem
    assert any(frame.function == "spin" for stack in recording.stacks for frame in stack.frames)
