"""PHP's functions, files and lines, compared with its own backtraces."""

import json
import re
import shutil
import sys
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import php
import pytest
from chance import IS_STAGE, allowed, once_seen, stage_only
from harness import ROOT, farstack, needs_root, record, run, runtime_program, wait_for
from php import SCRIPTS, php_frames, php_names, share, stacks, total

pytestmark = needs_root
MODES = list(php.MODES) if IS_STAGE else ["plain"]


def name_of(call):
    """What docs/php.md says that an entry of debug_backtrace() is called."""
    function, owner = call["function"], call.get("class", "").split("\0")[0]
    if function.startswith("{closure") or (owner and "{closure" in function):
        function = "{closure}"
    return f"{owner}::{function}" if owner else function


def expected_frames(backtrace):
    """The callers of the innermost function. An entry has the place of the call that it stands for,
    which is in the next entry's function. It has none if that function is internal, except that
    PHP gives Closure::__invoke the place of its caller."""
    names = [*map(name_of, backtrace[1:]), "{main}"]
    return [(name, None, None) if name == "Closure::__invoke" else
            (name, call.get("file"), call.get("line")) for name, call in zip(names, backtrace)]


def wander(tmp_path, mode, work, stops, *options):
    """Returns the stacks at the stops, after comparing each with PHP's own."""
    output = tmp_path / "backtraces"
    with output.open("w") as file:
        store = record(tmp_path / "data", *options, "--", *once_seen(), *php.command(mode),
                       SCRIPTS / "wander.php", work, stops, stdout=file)
    expected = [expected_frames(json.loads(line)) for line in output.read_text().splitlines()]
    assert len(expected) == stops
    found = stacks(store, "thread LIKE 'stop%'")
    wrong, differences = [], set()
    for stack in found:
        frames = [frame[:3] for frame in php_frames(stack)]
        names = php_names(stack)
        callers = frames[names.index("stop") + 1:] if "stop" in names else frames
        if callers != expected[int(stack.thread[4:])]:
            wrong.append(stack)
            pairs = zip_longest(callers, expected[int(stack.thread[4:])])
            differences.add(next(pair for pair in pairs if pair[0] != pair[1]))
    print(f"{total(wrong)} of {total(found)} stacks differ", *differences, sep="\n")
    assert not any(map(php_frames, wrong)) and total(wrong) <= allowed(0.01, total(found))
    assert len({stack.thread for stack in found}) >= stops / 2
    return found


@pytest.mark.parametrize("mode", MODES)
def test_stacks_equal_the_backtraces(tmp_path, mode):
    found = wander(tmp_path, mode, "burn", 144 if IS_STAGE else 72, "-F", "1999")
    symbols = {frame.function: frame.symbol for stack in found for frame in php_frames(stack)}
    assert symbols["Farm\\Mill::turn"] == "Farm\\Mill::turn"
    assert "shapes.php" in symbols["class@anonymous::run"]
    assert not [name for name in symbols if "secret" in name]
    if mode != "plain":
        return

    def is_among_native_frames(stack):
        """Outside a fiber, each of PHP's frames lies just inside a call of its loop, whose cold
        part has no name in a stripped binary."""
        names = [frame.language or frame.function for frame in stack.frames if not frame.inlined]
        runs = [outer for inner, outer in zip(names, names[1:] + [""]) if inner == "php" != outer]
        return all(re.match(r"execute_ex|\S+\+0x", name) for name in runs)
    found = [stack for stack in found if "Fiber::" not in str(php_names(stack))]
    misplaced = [stack for stack in found if not is_among_native_frames(stack)]
    assert total(found) >= 20 and total(misplaced) <= allowed(0.01, total(found))


def test_waits_have_the_stacks_of_the_backtraces(tmp_path, require_tracepoint):
    require_tracepoint("sched/sched_switch")
    found = wander(tmp_path, "plain", "sleep", 72, "-e", "offcpu")
    assert total(stack for stack in found if php_names(stack)[:1] == ["usleep"]) >= 36


CALLS = {
    "{main}": "churn file_put_contents",
    "churn": "left right catcher consume resume descend proxy evaluate_a evaluate_b switcher",
    "left": "leaf", "right": "array_map", "array_map": "mapped",
    "catcher": "thrower", "thrower": "Error::__construct",
    "consume": "outer", "outer": "inner",
    "resume": "Generator::next", "Generator::next": "endless", "descend": "resume",
    "proxy": "Proxy::__call Proxy::__destruct",
    "evaluate_a": "eval", "evaluate_b": "eval", "eval": "{closure}",
    "{closure}": "called_by_a called_by_b",
    "switcher": "Fiber::__construct Fiber::start Fiber::resume",
    "Fiber::start": "in_fiber", "Fiber::resume": "in_fiber", "in_fiber": "Fiber::suspend",
}


@pytest.mark.parametrize("mode", MODES)
def test_samples_at_any_instant_show_only_calls_that_the_program_makes(tmp_path, mode):
    store = record(tmp_path, "-F", "4999", "--", *once_seen(), *php.command(mode),
                   SCRIPTS / "churn.php", 8000 if IS_STAGE else 2000)
    found = stacks(store, "thread = 'churn'")
    whole = [stack for stack in found if php_names(stack)[-1:] == ["{main}"]]
    wrong = Counter()
    for stack in found:
        names = [name for name in php_names(stack) if not name.startswith("[")]
        for callee, caller in zip(names, names[1:]):
            if callee not in CALLS.get(caller, "").split():
                wrong[caller, callee] += stack.count
        evaluator = [frame for frame in php_frames(stack) if frame.function.startswith("evaluate_")]
        for frame in php_frames(stack):
            if evaluator and frame.function in ("eval", "{closure}"):
                assert f"churn.php({evaluator[0].line})" in frame.file
    print(f"{total(whole)} of {total(found)} stacks are whole")
    assert wrong.total() <= allowed(0, total(found)), wrong
    assert total(whole) > 200 and total(found) - total(whole) <= allowed(0.01, total(found))


@pytest.fixture(scope="module")
def lines(tmp_path_factory, workload):
    library = workload("helper_thread.c", "-shared", "-fPIC")
    return record(tmp_path_factory.mktemp("lines"), "-F", "1999", "--", *once_seen(library),
                  *php.command(), SCRIPTS / "lines.php")


def test_the_innermost_line_is_the_one_that_runs(lines):
    found = stacks(lines, "thread = 'grind'")
    found = [stack for stack in found if php_frames(stack)]
    for line in 6, 7:
        assert share(found, lambda stack: php_frames(stack)[0].line == line) > 0.3
    assert share(found, lambda stack: php_frames(stack)[0].line in (6, 7, 8)) > 0.95


def test_an_internal_function_is_under_its_caller(lines):
    found = stacks(lines, "thread = 'search'")
    assert share(found, lambda stack: php_names(stack) == ["in_array", "search", "{main}"]) > 0.85


def test_a_thread_of_a_library_gets_no_frames(lines):
    assert share(stacks(lines, "thread = 'helper'"), php_frames) == 0


def test_status_has_the_version(lines):
    assert php.version() in farstack("status", "--data", lines.path).stdout


BURN = """
function burn($name) {
    file_put_contents("/proc/thread-self/comm", $name);
    for ($n = 0; $n < 15000000; $n++);
    file_put_contents("/proc/thread-self/comm", "rest");
}
"""


def record_code(tmp_path, code, *options, program=None):
    return record(tmp_path / "data", "-F", "1999", "--",
                  *(program or [*once_seen(), *php.command()]), *options, "-r", BURN + code)


def test_frames_of_a_fatal_error_are_gone_at_shutdown(tmp_path):
    store = record_code(tmp_path, """
        function doomed() { str_repeat("x", 1 << 40); }
        register_shutdown_function("burn", "late");
        doomed();""")
    found = stacks(store, "thread = 'late'")
    assert share(found, lambda stack: php_names(stack)[-1:] == ["burn"]) > 0.9
    assert "doomed" not in str(found)


def test_a_container_with_its_own_files_and_user(tmp_path):
    """The program's path exists only in the container's mount namespace."""
    (root := tmp_path / "root").mkdir()
    script = """mount -t tmpfs none "$0"; cp "$1" "$0/php"; cd "$0"; shift
                exec setpriv --reuid=65534 --regid=65534 --clear-groups ./php "$@" """
    libraries = runtime_program("php").parent.parent / "lib"
    # In there once_seen cannot find the agent, so the program waits and works for longer.
    code = 'function serve() { burn("inside"); burn("inside"); } usleep(300000); serve();'
    store = record_code(tmp_path, code, program=[
        "env", f"LD_LIBRARY_PATH={libraries}", "unshare", "--pid", "--fork", "--mount-proc",
        "--net", "sh", "-ec", script, root, *php.command()])
    assert share(stacks(store, "thread = 'inside'"),
                 lambda stack: php_names(stack)[-3:] == ["burn", "serve", "{main}"]) > 0.5
    assert store.rows("SELECT path, problem FROM runtimes") == [(f"{root}/php", None)]


def deep_stacks(tmp_path, code):
    """Leaves out the samples without a walk. Deep walks fill their ring within 50 ms if the agent
    is kept waiting."""
    return list(filter(php_frames, stacks(record_code(tmp_path, code), "thread = 'deep'")))


def test_a_very_deep_stack_keeps_its_innermost_frames(tmp_path):
    found = deep_stacks(tmp_path, """
        function dive($depth) { return $depth ? [dive($depth - 1)] : burn("deep"); }
        dive(5000);""")
    assert share(found, lambda stack: "{main}" not in php_names(stack)
                 and php_names(stack).count("dive") > 500) > 0.9


def test_a_long_chain_of_generators_is_whole(tmp_path):
    found = deep_stacks(tmp_path, """
        function relay($depth) { $depth ? yield from relay($depth - 1) : burn("deep"); }
        relay(500)->current();""")
    assert share(found, lambda stack: php_names(stack).count("relay") == 501) > 0.9


def test_code_in_a_data_url_stays_on_the_host(tmp_path):
    store = record_code(tmp_path, """
        include 'data://text/plain,<?php (new class {
            function run() { (fn() => burn("url"))("hunter2"); } })->run();';
        """, "-dallow_url_include=1")
    found = stacks(store, "thread = 'url'")
    assert share(found, lambda stack: ("include", "data:") in
                 [frame[:2] for frame in php_frames(stack)]) > 0.9
    assert "hunter2" not in str(found)


def test_an_unknown_version_keeps_its_native_stack(tmp_path):
    program = runtime_program("php").read_bytes()
    if not program.startswith(b"\x7fELF") or runtime_program("php").parent != Path("/usr/bin"):
        pytest.skip("needs a binary that runs from any folder")
    future = tmp_path / "php"
    future.write_bytes(program.replace(b"X-Powered-By: PHP/8.", b"X-Powered-By: PHP/9."))
    future.chmod(0o755)
    store = record_code(tmp_path, 'burn("future");', program=[future, "-n"])
    found = stacks(store, "thread = 'future'")
    assert share(found, php_frames) == 0
    assert share(found, lambda stack: "execute_ex" in str(stack.frames)) > 0.9
    assert "knows only releases of PHP 8.0 to" in store.log


def test_a_thread_that_was_blocked_before_the_agent_has_frames(tmp_path, start, require_tracepoint):
    require_tracepoint("sched/sched_switch")
    sleeper = start(*php.command(), "-r", "function nap() { sleep(1000); } nap();")
    wait_for(lambda: "nanosleep" in Path(f"/proc/{sleeper.pid}/wchan").read_text(), "the sleep")
    store = record(tmp_path, "-e", "offcpu", "--pid", sleeper.pid, "--duration", "1s")
    assert {tuple(php_names(stack)) for stack in stacks(store)} == {("sleep", "nap", "{main}")}


@stage_only
def test_the_table_agrees_with_the_headers():
    config = runtime_program("php-config")
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    run(sys.executable, ROOT / "tests/layouts/php", "--check",
        run(config, "--include-dir").stdout.strip())
