"""Python's stacks, compared with what the interpreter itself says."""

import json
import shlex
from collections import Counter
from pathlib import Path

import pytest

from chance import IS_STAGE, allowed, once_seen, stage_only
from harness import ROOT, compile_program, record, run, runtime_program, wait_for
from python_stacks import PROGRAMS, evaluate, minor_version, python_frames, python_names, stacks_of
from walked import needs_bpf

pytestmark = needs_bpf
THREAD = "_bootstrap;_bootstrap_inner;run"


@pytest.fixture(params=["plain", "perf", "jit"])
def python(request):
    """The command for each way in which the interpreter can run."""
    program = runtime_program("python3")
    if request.param == "perf":
        if evaluate("sysconfig.get_config_var('PY_HAVE_PERF_TRAMPOLINE')") != "1":
            pytest.skip("needs a Python with perf trampolines")
        script = '"$@" & wait $!; status=$?; rm -f /tmp/perf-$!.map; exit $status'
        return ["sh", "-c", script, "sh", program, "-X", "perf"]
    if request.param == "jit":
        if evaluate("hasattr(sys, '_jit') and sys._jit.is_available()") != "True":
            pytest.skip("needs a Python with a JIT")
        return ["env", "PYTHON_JIT=1", program]
    return [program]


def test_the_table_agrees_with_the_headers():
    include = Path(evaluate("sysconfig.get_path('include')"))
    if not (include / "Python.h").exists():
        pytest.skip("needs Python's headers")
    run(ROOT / "tests/layouts/python", "--check", include)


def test_stacks_equal_pythons_own_backtraces(tmp_path, python, require_tracepoint):
    require_tracepoint("sched/sched_switch")
    store = record(tmp_path / "data", "-F", 1999, "-e", "cpu-clock", "-e", "offcpu", "--",
                   *once_seen(), *python, PROGRAMS / "stops.py", tmp_path / "stops.json",
                   200 if IS_STAGE else 80)
    backtraces = json.loads((tmp_path / "stops.json").read_text())
    totals, equal, stops = Counter(), Counter(), set()
    for stack in stacks_of(store, "stop-*"):
        found = [list(frame[:3]) for frame in python_frames(stack)]
        expected = backtraces[stack.thread]
        totals[stack.event] += stack.count
        stops.add(stack.thread)
        if found == expected:
            equal[stack.event] += stack.count
        else:
            print(stack.thread, stack.event, found, expected, sep="\n")
            for frame, true_frame in zip(found, expected):
                assert frame == true_frame or frame[0].startswith("[")
    print(f"equal: {dict(equal)} of {dict(totals)}")
    assert len(totals) == 2 and len(stops) > len(backtraces) / 2
    assert all(total - equal[event] <= allowed(0.01, total) for event, total in totals.items())


def test_any_instant_shows_only_calls_that_the_program_makes(tmp_path, python):
    store = record(tmp_path / "data", "-F", 4999, "--", *once_seen(), *python,
                   PROGRAMS / "instants.py", tmp_path / "calls.json", 1 if IS_STAGE else 0.4)
    calls = {tuple(call) for call in json.loads((tmp_path / "calls.json").read_text())}
    edges = {(caller, callee) for caller, _, callee in calls}
    outcomes = Counter()
    for stack in stacks_of(store, "busy"):
        frames = python_frames(stack)[::-1]
        names = [frame.function for frame in frames]
        outcome = "right"
        if "run" not in names or any(name.startswith("[") for name in names):
            outcome = "incomplete"
        else:
            frames = frames[len(names) - names[::-1].index("run"):]
            found = {(caller.function, caller.line, callee.function)
                     for caller, callee in zip(frames, frames[1:])}
            if {(caller, callee) for caller, _, callee in found} - edges:
                outcome = "wrong call"
            elif found - calls:
                outcome = "wrong line"
        outcomes[outcome] += stack.count
        if outcome != "right":
            print(outcome, stack.count, [(frame.function, frame.line) for frame in frames],
                  stack.frames[0].function)
    print(dict(outcomes))
    assert outcomes["right"] > 200
    assert outcomes.total() - outcomes["right"] <= allowed(0.01, outcomes.total())
    assert outcomes["wrong call"] <= allowed(0.001, outcomes.total())


def burning_stacks(store):
    """Leaves out the samples without a walk. Deep walks fill their ring within 50 ms if the agent
    is kept waiting."""
    return [stack for stack in stacks_of(store, "burn") if python_frames(stack)]


def burn_in(tmp_path, place, *prefix):
    store = record(tmp_path / "data", "-F", 999, "--", *once_seen(), *prefix,
                   runtime_program("python3"), "-I", "-S", PROGRAMS / "places.py", place)
    return burning_stacks(store)


@pytest.mark.parametrize("place, expected", [
    pytest.param("deep", {"<module>;deep;" + "descend;" * 401 + "burn"}, marks=stage_only),
    pytest.param("crowded", {"<module>;crowded;burn"}, marks=stage_only),
    ("forked", {f"{THREAD};plain;burn", f"{THREAD};fork;burn"}),
])
def test_a_thread_has_its_own_frames(tmp_path, place, expected):
    assert {python_names(stack) for stack in burn_in(tmp_path, place)} == expected


def test_a_stack_that_is_too_deep_keeps_its_inner_frames(tmp_path):
    (names,) = {python_names(stack) for stack in burn_in(tmp_path, "too_deep")}
    assert names.startswith("[truncated];descend;") and names.endswith("descend;" * 400 + "burn")


@stage_only
def test_in_other_namespaces(tmp_path):
    stacks = burn_in(tmp_path, "plain", "unshare", "--pid", "--fork", "--mount-proc")
    assert {python_names(stack) for stack in stacks} == {"<module>;plain;burn"}


@stage_only
def test_a_file_name_that_is_no_plain_string_is_left_out(tmp_path):
    leaves = {python_frames(stack)[0] for stack in burn_in(tmp_path, "odd_file")}
    assert {(leaf.function, leaf.file) for leaf in leaves} == {("burn", None)}


@stage_only
def test_a_line_beyond_the_copied_table_is_unknown(tmp_path):
    callers = {python_frames(stack)[1] for stack in burn_in(tmp_path, "huge")}
    assert {caller.line for caller in callers} == {1, None}


def test_threads_that_blocked_before_the_agent_started(start, collector, require_tracepoint):
    require_tracepoint("sched/sched_switch")
    program = start(runtime_program("python3"), "-I", "-S", PROGRAMS / "places.py", "blocked")
    program.wait_for_log("ready")
    tasks = list(Path(f"/proc/{program.pid}/task").iterdir())
    wait_for(lambda: all("State:\tS" in (task / "status").read_text() for task in tasks))
    collector.profile("-e", "offcpu", "--pid", program.pid, "--duration", "300ms")
    assert {python_names(stack) for stack in stacks_of(collector.store)} == {
        "<module>;blocked", f"{THREAD};idle;wait;wait"}


@stage_only
@pytest.mark.parametrize("linking", ["shared", "static", "static and stripped"])
def test_embedded_with_a_subinterpreter(tmp_path, linking):
    def setting(name):
        return evaluate(f"sysconfig.get_config_var('{name}')")
    name = f"libpython{setting('LDVERSION')}.{'so' if linking == 'shared' else 'a'}"
    folders = [Path(setting("LIBDIR")), Path(setting("LIBPL"))]
    library = next((folder / name for folder in folders if (folder / name).exists()), None)
    if not library:
        pytest.skip(f"needs {name}")
    flags = [f"-Wl,-rpath,{library.parent}"]
    if linking != "shared":
        if minor_version() < 10:
            pytest.skip("needs the section .PyRuntime")
        flags = [flag for flag in shlex.split(setting("MODLIBS")) if flag.startswith("-")]
        flags += ["-fno-lto", "-lm"] + ["-s"] * ("stripped" in linking)
    program = compile_program(PROGRAMS / "embed.c", tmp_path / "embed", "-w", "-fno-pie", "-no-pie",
                              f"-I{setting('INCLUDEPY')}", library, *flags)
    store = record(tmp_path / "data", "-F", 999, "--", *once_seen(), program,
                   env={"PYTHONHOME": evaluate("sys.base_prefix")})
    stacks = burning_stacks(store)
    assert {python_names(stack) for stack in stacks} == {"<module>;outer;<module>;inner"}
    if "stripped" not in linking:
        known = {"main", "outer", "enter", "inner", "burn"}
        assert {tuple(frame.function for frame in stack.frames if frame.function in known)
                for stack in stacks} == {("burn", "inner", "enter", "outer", "main")}


@pytest.mark.parametrize("macros, version, problem", [
    (["FIRST_EXPORT=PyCapsule_New", 'VERSION_TEXT="2.7.18"'], "2.7.18", "too old"),
    (["FIRST_EXPORT=PyContext_New", 'VERSION_TEXT="3.7.3+"'], "3.7.3", "too old"),
    (["FIRST_EXPORT=PyCMethod_New", 'VERSION_TEXT="3.9.2"'], "3.9.2", "structs differ"),
    (["VERSION_NUMBER=0x030c00b1"], "3.12.0", "alpha or beta"),
    (["DESCRIBED_VERSION=0x030d01f0"], "3.13.1", "structs differ"),
    (["DESCRIBED_VERSION=0x036300f0"], "3.99.0", "upgrade the agent"),
])
def test_an_unknown_build_keeps_its_native_stack(tmp_path, macros, version, problem):
    program = compile_program(PROGRAMS / "impostor.c", tmp_path / "impostor", "-rdynamic",
                              *(f"-D{macro}" for macro in macros))
    store = record(tmp_path / "data", "-F", 999, "--", program)
    assert problem in store.log
    assert version in run(store.farstack, "status", "--data", store.path).stdout
    assert store.count("folded GLOB '*main;PyEval_EvalFrameEx'") > 0
    assert not any(python_frames(stack) for stack in stacks_of(store))
