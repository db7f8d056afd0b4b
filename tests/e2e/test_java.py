"""Java's methods, files and lines, compared with its own backtraces and with what can be called."""

import re
from itertools import zip_longest
from pathlib import Path

import java
import pytest
from chance import IS_STAGE, allowed, read_in_time, stage_only
from harness import Process, compile_program, farstack, needs_root, record, run, wait_for
from java import count_others, folded, is_complete, method_names, methods, share, stacks, total

pytestmark = needs_root

MODES = {
    "default": (),
    "interpreter": ("-Xint",),
    "c1": ("-XX:TieredStopAtLevel=1",),
    "frame-pointers": ("-XX:+PreserveFramePointer",),
    "no-inlining": ("-XX:-Inline", "-XX:-TieredCompilation"),
    **{name.lower(): (f"-XX:+Use{name}GC",)
       for name in ("Serial", "Parallel", "G1", "Z", "Shenandoah", "ConcMarkSweep")},
}


def modes(*names):
    return pytest.mark.parametrize("mode", names if IS_STAGE else ["default"])


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    java.build(folder, "Wander", "Levels", "Churn", "Gen0000")
    home = Path(java.system_property("java.home").removesuffix("/jre"))
    compile_program(java.SOURCES / "wander.c", folder / "libwander.so", "-shared", "-fPIC",
                    f"-I{home}/include", f"-I{home}/include/linux")
    return folder


def options_of(mode):
    if mode != "default" and run(*java.command(".", *MODES[mode], "-version"),
                                 status=None).returncode != 0:
        pytest.skip(f"this build has no {mode}")
    return MODES[mode]


def parse_backtrace(text):
    """Returns the names, files and lines, as docs/java.md describes them."""
    frames = []
    for call in text.split(";")[:-1]:
        name, file, line = call.rsplit(" ", 2)
        name = re.sub(r"(?<=\$\$Lambda)\$\d+|/\w+", "", name)
        frames.append((name, None if file in ("null", "<Unknown>") else file,
                       int(line) if 0 < int(line) < 1_000_000 else None))
    return frames


def is_late(stack):
    """The agent had not read the JVM's tables yet, or the compiled code was gone when it looked."""
    names = [frame.function for frame in stack.frames if frame.language == "java"]
    return not names or "[unknown]" in names


def wander(tmp_path, classes, mode, work, *options):
    """Returns the stacks at the stops, after comparing each with Java's own."""
    stops, silent_walks = 100 if IS_STAGE else 40, 0 if mode == "interpreter" else 500
    output = tmp_path / "backtraces"
    with output.open("w") as file:
        store = record(tmp_path / "data", *options, "--", *java.command(
            classes, *options_of(mode), "-XX:+ShowHiddenFrames", "Wander", classes / "libwander.so",
            work, stops, silent_walks), stdout=file)
    expected = [parse_backtrace(line) for line in output.read_text("utf-8").splitlines()]
    assert len(expected) == stops
    found = read_in_time(stacks(store, "thread LIKE 'stop%'"), is_late)

    def is_right(stack):
        names = method_names(stack)
        if "Wander.arrive" not in names:
            return False
        callers = [frame[:3] for frame in methods(stack)[names.index("Wander.arrive") + 1:]]
        for mine, theirs in zip_longest(callers, expected[int(stack.thread[4:])][1:]):
            assert mine == theirs or (mine is None and not is_complete(stack)), (mine, theirs)
        return is_complete(stack)

    assert count_others(found, is_right) <= allowed(0.01, total(found))
    assert len({stack.thread for stack in found}) >= stops * (0.8 if IS_STAGE else 0.3)
    return store, found


@modes("default", "interpreter", "c1", "frame-pointers")
def test_stacks_equal_the_backtraces(tmp_path, classes, mode):
    store, found = wander(tmp_path, classes, mode, "burn", "-F", "1999")
    through_c = [folded(stack) for stack in found if "Wander.throughC" in method_names(stack)]
    assert through_c
    for text in through_c:
        calls = re.findall(r"throughC;Java_Wander_throughC;call_back;([^.]+;)+?Wander\.walk", text)
        assert len(calls) == text.count("Wander.throughC"), text
    symbols = {frame.function: frame.symbol for stack in found for frame in methods(stack)}
    assert symbols["Wander$Mühle.𝑥"] == "Wander$Mühle.𝑥(IJJJJJJD)V"
    assert symbols["java.lang.reflect.Method.invoke"].startswith("java/lang/reflect/Method.invoke(")
    assert not [symbol for symbol in symbols.values() if "0x" in symbol]
    assert re.search(rf"java +{java.major_version()}\b",
                     farstack("status", "--data", store.path).stdout)


@stage_only
def test_waits_equal_the_backtraces(tmp_path, classes):
    """With a budget, a wait could borrow the stack of another stop."""
    wander(tmp_path, classes, "default", "sleep", "-e", "offcpu/period=1/")


def levels_of(stack):
    """The numbers at the ends of the workload's method names, from the root inwards."""
    names = reversed(method_names(stack))
    return [int(name[-1]) for name in names if re.match(r"(Levels|Gen|Virtual).*\.\w+\d$", name)]


@modes(*MODES)
def test_any_instant_shows_only_real_calls(tmp_path, classes, mode):
    store = record(tmp_path / "data", "-F", "1999", "--", *java.command(
        classes, *options_of(mode), "-Xmx200m", "-XX:CompileCommand=quiet",
        "-XX:CompileCommand=exclude,*::interpreted4", "Levels", 3000 if IS_STAGE else 1000))
    found = read_in_time(stacks(store, "thread = 'burn'"), is_late)

    def has_real_calls(stack):
        levels = levels_of(stack)
        return all(callee == caller + 1 for caller, callee in zip(levels, levels[1:])) and (
            not is_complete(stack) or (method_names(stack)[-1:] == ["Levels.run"] and
                                       levels[:1] in ([], [0])))

    assert count_others(found, has_real_calls) <= allowed(0, total(found))
    assert count_others(found, is_complete) <= allowed(0.02, total(found))
    clock_reads = [stack for stack in found if re.search(r"\.\w+;os::javaTimeNanos", folded(stack))]
    if total(clock_reads) >= 20:
        others = count_others(clock_reads,
                              lambda stack: "Levels$Clock.step2" in method_names(stack))
        assert others <= allowed(0.05, total(clock_reads))


@stage_only
def test_unloaded_classes_lend_no_names(tmp_path, classes):
    store = record(tmp_path / "data", "-F", "999", "--", *java.command(
        classes, "-Xbatch", "Churn", classes / "Gen0000.class", 80))
    found = [stack for stack in stacks(store, "thread LIKE 'Gen%'") if stack.ending != "complete"
             or methods(stack)]

    def own_classes(stack):
        return {name.split(".")[0] for name in method_names(stack) if name.startswith("Gen")}

    assert share(found, lambda stack: own_classes(stack) <= {stack.thread}) == 1
    assert share(found, lambda stack: levels_of(stack) in ([], [1], [1, 2])) >= 0.99
    assert share(found, lambda stack: is_complete(stack) and own_classes(stack)) >= 0.9


@stage_only
def test_threads_that_were_blocked_before_the_agent(tmp_path, classes):
    with Process(*java.command(classes, "Levels", 60_000)) as program:
        threads = Path(f"/proc/{program.pid}/task")
        wait_for(lambda: "burn\n" in [path.read_text() for path in threads.glob("*/comm")])
        store = record(tmp_path / "data", "-e", "offcpu", "-p", program.pid, "--duration", "2s")
    (text,) = {folded(stack) for stack in stacks(store, "thread = 'Finalizer'")}
    assert re.search(r"start_thread;.*;java\.lang\.ref\.Finalizer\$FinalizerThread\.run;.*"
                     r"java\.lang\.Object\.wait0?;JVM_MonitorWait;", text)


@stage_only
def test_virtual_threads(tmp_path):
    if java.major_version() < 21:
        pytest.skip("needs Java 21")
    java.build(tmp_path, "Virtual")
    store = record(tmp_path / "data", "-F", "999", "--", *java.command(tmp_path, "Virtual"))
    found = stacks(store, "thread LIKE 'ForkJoin%'")
    assert share(found, is_complete) >= 0.98
    working = [stack for stack in found if "Virtual.work3" in method_names(stack)]
    assert total(working) > total(found) / 2
    assert share(working, lambda stack: re.search(
        r"ForkJoinWorkerThread\.run;.*Continuation\.run;.*(frozen frames|task0);"
        r"(Virtual\.descend1;)*Virtual\.pause2;Virtual\.work3", folded(stack))) >= 0.99


@stage_only
def test_foreign_functions_in_both_directions(tmp_path):
    if java.major_version() < 22:
        pytest.skip("needs Java 22")
    java.build(tmp_path, "Foreign")
    store = record(tmp_path / "data", "-F", "999", "--", *java.command(tmp_path, "Foreign"))
    comparing = [stack for stack in stacks(store) if "Foreign.compare" in method_names(stack)]
    assert share(comparing, lambda stack: is_complete(stack) and re.search(
        r"JavaMain;.*Foreign\.main;.*qsort.*;Foreign\.compare", folded(stack))) >= 0.99
