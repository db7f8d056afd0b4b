"""JIT code and BPF programs. The gauntlet has the cases with node and java."""

import json
import platform
import subprocess
from pathlib import Path

import pytest

import wire
from harness import (WORKLOADS, Collector, Process, compile_program, farstack, needs_root, record,
                     require_python_3_13, run, wait_for)
from mixed_stacks import send

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="generates x86-64 code")


@pytest.fixture
def jit(tmp_path):
    return compile_program(WORKLOADS / "jit.c", tmp_path / "jit")


def record_in_container(tmp_path, jit, setup, command):
    """The program is pid 1 with a /tmp of its own, so its map is /tmp/perf-1.map in there."""
    script = f"exec 3<{jit}; mount -t tmpfs private /tmp; cd /tmp; cat <&3 >jit; chmod 755 jit; "
    return record(tmp_path / "data", "--", "unshare", "--mount", "--pid", "--fork", "sh", "-ec",
                  f"{script} {setup}; exec {command}")


def test_a_jitdump_names_a_reused_address_as_of_each_sample(tmp_path, jit):
    store = record(tmp_path / "data", "--", jit, "dump", "first", "second", cwd=tmp_path)
    for name, other in (("first", "second"), ("second", "first")):
        assert store.count("thread = ? AND folded LIKE ? AND ending = 'complete'",
                           name, f"%;main;{name}") > 100
        assert store.count("thread = ? AND folded LIKE ?", name, f"%;{other}%") == 0
    kinds = store.column("SELECT DISTINCT kind FROM stack_frames WHERE function = 'first'")
    assert kinds == ["jit"]


@needs_root
def test_a_perf_map_names_a_reused_address_anew(tmp_path, jit):
    store = record_in_container(tmp_path, jit, "true", "./jit map first second")
    assert store.count("thread = 'first' AND leaf = 'first'") > 100
    assert store.count("thread = 'second' AND leaf = 'second'") > 100
    assert store.count("thread = 'second' AND leaf = 'first'") == 0


@needs_root
def test_a_map_written_at_exit_names_the_earlier_samples(tmp_path, jit):
    store = record_in_container(tmp_path, jit, "true", "./jit late 'int A.run(B).cold'")
    assert store.count("folded LIKE '%;main;int A.run(B).cold'") > 100
    assert store.count("leaf LIKE '[anon]%'") == 0


def test_code_without_a_name_is_one_function_until_its_name_comes(collector, start, cleanup, jit):
    def shown():
        collector.settle()
        in_views = collector.store.rows(
            "SELECT DISTINCT function, module FROM stack_frames WHERE kind = 'jit'")
        top = json.loads(farstack("top", "--data", collector.store.path, "--format", "json").stdout)
        assert in_views == [(row["function"], row["module"]) for row in top
                            if row["module"] in ("[anon]", "[jit]")]
        return in_views

    running = start(jit, "late", "turn", stdin=subprocess.PIPE)
    cleanup.callback(Path(f"/tmp/perf-{running.pid}.map").unlink, missing_ok=True)
    agent = start(*collector.agent_argv("--flush-interval", "1s", "-p", running.pid))
    wait_for(lambda: Path(f"/proc/{running.pid}/syscall").read_text().startswith("0 "))
    wait_for(lambda: collector.store.count("leaf = '[anon]'") > 0)
    assert shown() == [("[anon]", "[anon]")]
    running.stdin.close()
    agent.wait()
    assert shown() == [("turn", "[jit]")]


def test_a_jitdump_gives_unwind_tables_and_lines(tmp_path, jit):
    store = record(tmp_path / "data", "--", jit, "frameless", "turn", cwd=tmp_path)
    assert store.count("leaf = 'turn'") > 100
    assert store.count("ending = 'complete' AND folded LIKE '%;main;turn'") == store.count(
        "leaf = 'turn'")
    assert store.rows("SELECT file, line FROM samples JOIN stack_frames USING (stack_id)"
                      " WHERE function = 'turn' GROUP BY 1, 2 ORDER BY sum(count) DESC"
                      )[0] == ("mill.toy", 12)


def test_node_frames_get_their_lines_from_its_jitdump(tmp_path):
    (tmp_path / "mill.js").write_text("""function turn(n) {
        let sum = 0;
        for (let i = 0; i < n; i++) sum = (sum * 31 + i) % 1000003;
        return sum;
    }
    for (let i = 0; i < 1000; i++) turn(100000);""")
    # Node writes its jitdump at exit, which may be just too late for one run's last batch.
    store = record(tmp_path / "data", "--runtimes", "none", "--", "sh", "-c",
                   2 * "node --perf-prof --no-turbo-inlining mill.js;", cwd=tmp_path)
    places = set(store.rows(
        "SELECT file, line FROM samples JOIN stack_frames USING (stack_id)"
        " WHERE function = 'turn' AND symbol LIKE '%*turn %' AND line"))
    # The function's name gives only line 1, which in some runs has most of the samples.
    file = str(tmp_path / "mill.js")
    assert {(file, 3)} <= places <= {(file, line) for line in range(1, 6)}


def send_stacks(collector, stacks):
    """A frame is a JIT function's raw name, or the arguments of wire.Batch.runtime_frame."""
    batch = wire.Batch()
    for stack, count in stacks.items():
        chain = [batch.function(frame) if isinstance(frame, str) else batch.runtime_frame(*frame)
                 for frame in reversed(stack)]
        for _ in range(count):
            batch.add_chain(chain)
    return send(collector, batch)


def test_the_tiers_of_a_function_are_one_function(collector):
    store = send_stacks(collector, {("main", "JS:^turn /a.js:5:1"): 2,
                                    ("main", "JS:*turn /a.js:5:1", "Builtin:Add"): 3,
                                    ("main", "JS:*turn /b.js:7:1"): 1})
    top = farstack("top", "--data", store.path, "--frames", "runtime", "--format", "json")
    assert [(row["function"], row["file"], row["self_count"])
            for row in json.loads(top.stdout)] == [("turn", "/a.js", 5), ("turn", "/b.js", 1)]
    assert store.rows("SELECT symbol, line, kind, language FROM stack_frames"
                      " WHERE function = 'turn' AND file = '/a.js' ORDER BY 1") == [
        (f"JS:{tier}turn /a.js:5:1", 5, "jit", "javascript") for tier in "*^"]
    assert store.count("user_leaf = 'turn'") == 6


def test_a_perf_map_does_not_repeat_the_frames_of_a_runtime(collector):
    store = send_stacks(collector, {("main", ("ruby", "turn", "m.rb", 2), "[JIT] turn@m.rb:1"): 3})
    assert store.folded("--frames=runtime") == {"worker;turn": 3}
    assert store.folded("--frames=native") == {"worker;main": 3}


@needs_root
def test_a_name_that_comes_late_is_tidied_too(tmp_path, jit):
    store = record_in_container(tmp_path, jit, "true", "./jit late 'int a.Mill.turn(int)'")
    assert store.count("user_leaf = 'a.Mill.turn'") > 100
    assert store.rows("SELECT DISTINCT symbol, kind, language FROM stack_frames"
                      " WHERE function = 'a.Mill.turn'") == [
        ("int a.Mill.turn(int)", "jit", "java")]


AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups ./jit map secret"


@needs_root
@pytest.mark.parametrize("setup, command, is_read", [
    ("true", AS_NOBODY, True),
    ("touch perf-1.map; chmod 666 perf-1.map", AS_NOBODY, False),
    ("mkdir -m 777 d; ln -s /tmp/d/map perf-1.map; chown -h 65534 perf-1.map", AS_NOBODY, False),
    ("mkfifo -m 600 perf-1.map", AS_NOBODY, False),
    ("echo '0 7fffffffffff secret' >perf-1.map; touch -d yesterday perf-1.map",
     "./jit dump ''", False),
], ids=["own", "another-users", "link", "fifo", "former-process"])
def test_only_the_process_own_map_is_read(tmp_path, jit, setup, command, is_read):
    store = record_in_container(tmp_path, jit, setup, command)
    named, unnamed = store.count("leaf = 'secret'"), store.count("leaf = '[anon]'")
    assert (named > 100 and unnamed == 0) if is_read else (unnamed > 100 and named == 0)


@needs_root
@pytest.mark.parametrize("loaded", ["before", "while"])
def test_a_bpf_program_is_named(tmp_path, loaded):
    program = compile_program(WORKLOADS / "bpf.c", tmp_path / "bpf")
    with Collector(tmp_path / "data") as collector:
        with Process(program, stdin=subprocess.PIPE) as running:
            wait_for(lambda: "loaded" in running.stderr or running.returncode is not None)
            if running.returncode == 77:
                pytest.skip("BPF programs cannot be loaded here")
            if loaded == "while":
                run(*collector.agent_argv("--", program))
            else:
                with Process(*collector.agent_argv("-p", running.pid)) as agent:
                    agent.wait_for_log("sampling")
                    running.stdin.close()
                    agent.wait()
        collector.settle()
    store = collector.store
    assert store.count("folded GLOB '*;main;*;bpf_prog_*_count_down'") > 50
    assert store.column("SELECT DISTINCT kind FROM stack_frames "
                        "WHERE function GLOB '*_count_down'") == ["kernel"]


@pytest.mark.parametrize("option, runtimes", [("perf", "none"), ("perf_jit", "none"),
                                              ("perf_jit", "auto")])
def test_stacks_cross_the_trampolines_of_a_running_python(collector, start, cleanup, option,
                                                          runtimes):
    require_python_3_13()
    running = start("python3.13", "-X", option, "-c", """
import select, sys
def spin():
    while not select.select([0], [], [], 0)[0]:
        sum(range(100000))
def outer():
    print("spinning", file=sys.stderr)
    spin()
outer()""", stdin=subprocess.PIPE)
    for name in f"perf-{running.pid}.map", f"jit-{running.pid}.dump":
        cleanup.callback(Path("/tmp", name).unlink, missing_ok=True)
    running.wait_for_log("spinning")
    agent = start(*collector.agent_argv("--flush-interval", "1s", "--runtimes", runtimes,
                                        "-p", running.pid))
    wait_for(lambda: collector.store.count() >= 20)
    collector.settle()
    assert collector.store.count("ending = 'complete'") > 0.9 * collector.store.count()
    running.stdin.close()
    agent.wait()
    collector.settle()
    named = collector.store.count("folded GLOB '_start;*;outer;*spin*'")
    assert named > 0.8 * collector.store.count()
    assert collector.store.count("folded GLOB '*;outer;*outer;*'") == 0
