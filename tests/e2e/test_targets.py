"""Whom the agent samples, and how it follows them."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import AGENT, agent_summary, needs_root, record, run, wait_for

HZ = 499


def samples_in(ms):
    """What that much CPU time yields. The margin is for time that a hypervisor takes away."""
    return pytest.approx(HZ * ms / 1000, rel=0.35)


def release(process):
    process.stdin.write(b"\n")
    process.stdin.flush()


def assert_all_threads_seen(store, ms):
    for thread, worker in ("old", "old_worker"), ("new", "new_worker"), ("child", "new_worker"):
        assert store.count("thread = ? AND ending = 'complete' AND folded LIKE ?", thread,
                           f"%;{worker};burn;%") == samples_in(ms), thread


def test_a_command_with_its_threads_and_children(tmp_path, workload):
    store = record(tmp_path, "--", workload("threads.c"), 200)
    assert_all_threads_seen(store, 200)
    assert sorted(store.rows("SELECT DISTINCT comm, thread FROM samples "
                             "WHERE thread IN ('old', 'new', 'child')")) == [
        ("child", "child"), ("threads", "new"), ("threads", "old")]
    assert store.value("SELECT sum(weight) FROM samples") == pytest.approx(600e6, rel=0.35)


def test_renames_and_exec(tmp_path, workload):
    chameleon, spin = str(workload("chameleon.c")), str(workload("spin.c"))
    store = record(tmp_path, "--", chameleon, spin, 150)
    for function, name, exe in [("before_rename", "chameleon", chameleon),
                                ("after_rename", "new name", chameleon), ("outer", "spin", spin)]:
        assert store.rows("SELECT comm, thread, exe, sum(count) FROM samples JOIN stacks USING "
                          "(stack_id) WHERE folded LIKE ? GROUP BY 1, 2, 3",
                          f"_start;%;main;{function};burn;%") == [
            (name, name, exe, samples_in(150))]
    assert store.value("SELECT count(DISTINCT pid) FROM samples") == 1


def test_running_processes_with_old_and_new_threads(collector, start, workload):
    start(workload("spin.c"), 100000)
    targets = [start(workload("threads.c"), 100, stdin=subprocess.PIPE) for _ in range(2)]
    for target in targets:
        target.wait_for_log("ready")
    agent = start(*collector.agent_argv("-p", ",".join(str(target.pid) for target in targets)))
    agent.wait_for_log("sampling;")
    for target in targets:
        release(target)
    agent.wait()
    collector.settle()
    assert_all_threads_seen(collector.store, 200)
    assert set(collector.store.column("SELECT pid FROM samples WHERE thread = 'old'")) == {
        target.pid for target in targets}
    assert collector.store.count("comm = 'spin'") == 0


def test_duration_ends_the_agent_and_not_its_target(collector, start, workload):
    target = start(workload("spin.c"), 100000)
    collector.profile("-p", target.pid, "--duration", "500ms")
    assert target.returncode is None
    assert collector.store.count("folded LIKE '_start;%;main;outer;burn;spin'") > 0


def test_samples_lost_while_the_agent_is_stopped_are_counted(collector, start, workload):
    target = start(workload("threads.c"), 500, stdin=subprocess.PIPE)
    target.wait_for_log("ready")
    agent = start(*collector.agent_argv("-p", target.pid))
    agent.wait_for_log("sampling;")
    agent.send_signal(signal.SIGSTOP)
    release(target)
    target.wait()
    agent.send_signal(signal.SIGCONT)
    summary = agent_summary(agent.wait())
    collector.settle()

    store = collector.store
    assert 0 < summary.lost < summary.samples == samples_in(1500)
    assert store.rows("SELECT sampled, lost FROM hosts") == [(summary.samples, summary.lost)]
    assert store.value("SELECT sum(count) FROM losses") == summary.lost
    assert store.count() == summary.samples - summary.lost


@pytest.fixture
def cgroup():
    """A new cgroup in the hierarchy that has the perf_event controller."""
    roots = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split()
        if kind == "cgroup2" or (kind == "cgroup" and "perf_event" in options.split(",")):
            roots[kind] = Path(mount.split()[4])
    root = roots.get("cgroup", roots.get("cgroup2"))
    if not root or not os.access(root, os.W_OK):
        pytest.skip("needs a writable cgroup hierarchy")
    path = root / f"farstack-test-{os.getpid()}"
    path.mkdir()
    yield path
    wait_for(lambda: not (path / "cgroup.procs").read_text(), "the cgroup to empty")
    path.rmdir()


@needs_root
def test_a_cgroup(cgroup, collector, start, workload):
    enter = ["sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', cgroup]
    outsider = start(workload("spin.c"), 100000)
    earlier = start(*enter, workload("threads.c"), 150, stdin=subprocess.PIPE)
    earlier.wait_for_log("ready")
    agent = start(*collector.agent_argv("--cgroup", cgroup))
    agent.wait_for_log("sampling;")
    release(earlier)
    earlier.wait()
    run(*enter, workload("spin.c"), 150)
    agent.stop()
    collector.settle()

    store = collector.store
    assert_all_threads_seen(store, 150)
    assert store.count("folded LIKE '_start;%;main;outer;burn;%'") == samples_in(150)
    assert store.count("pid = ?", outsider.pid) == 0
    (path,) = store.column("SELECT DISTINCT cgroup FROM samples WHERE thread = 'old'")
    assert path.endswith("/" + cgroup.name)


@needs_root
def test_the_agent_ends_with_its_cgroup_even_if_another_takes_the_name(cgroup, collector, start):
    agent = start(*collector.agent_argv("--cgroup", cgroup))
    agent.wait_for_log("sampling;")
    cgroup.rmdir()
    cgroup.mkdir()
    agent.wait_for_log("was removed")
    agent.wait()


@needs_root
def test_the_whole_host(collector, start, workload):
    """The host is a PID namespace, so the test samples nothing but its own processes."""
    script = """mkfifo go; "$THREADS" 150 < go & threads=$!; exec 3> go; read -r _
                "$@" & agent=$!; read -r _
                echo >&3; wait $threads; "$SPIN" 150; kill $agent; wait $agent"""
    host = start("unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", script, "sh",
                 *collector.agent_argv(), stdin=subprocess.PIPE, cwd=collector.store.path.parent,
                 env={"THREADS": workload("threads.c"), "SPIN": workload("spin.c")})
    for line in "ready", "sampling;":
        host.wait_for_log(line)
        release(host)
    host.wait()
    collector.settle()

    store = collector.store
    assert_all_threads_seen(store, 150)
    assert store.count("folded LIKE '_start;%;main;outer;burn;%'") == samples_in(150)
    assert set(store.column("SELECT comm FROM samples")) <= {
        "sh", "threads", "child", "spin", AGENT.name}


def test_frame_pointer_chains(tmp_path, workload):
    program = workload("spin.c", "-O0", "-fno-omit-frame-pointer")
    store = record(tmp_path, "--call-graph", "fp", "--", program, 200)
    assert store.count("method = 'fp' AND ending = 'unverified' "
                       "AND folded LIKE '%;main;outer;burn;%'") == samples_in(200)


def test_a_stack_deeper_than_the_copy_says_so(tmp_path, workload):
    store = record(tmp_path, "--call-graph", "dwarf,64", "--", workload("spin.c"), 200)
    assert store.count("leaf = 'spin'") == samples_in(200)
    assert store.count("leaf = 'spin' AND NOT (ending = 'truncated' "
                       "AND folded LIKE '%burn;spin')") == 0
