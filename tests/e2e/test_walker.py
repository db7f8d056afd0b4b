"""The hard cases of copying an interpreter's frames, which are the same for every language."""

import os
import re
import signal
import subprocess

import pytest

import walked
from harness import agent_summary, run, wait_for
from test_targets import cgroup, release  # noqa: F401
from walked import ARGV, python_stacks

pytestmark = walked.needs_bpf
MS = 60


@pytest.fixture
def profile(collector):
    """The tests need no native names, so nothing is uploaded unless they ask for it."""
    def profile(*arguments):
        collector.profile("--call-graph", "fp", "--no-upload", *arguments)
        return collector.store
    return profile


@pytest.fixture
def start_agent(collector, start):
    def start_agent(*arguments):
        agent = start(*collector.agent_argv(*arguments))
        agent.wait_for_log("sampling;")
        return agent
    return start_agent


def start_python(start, *prefix, scene="told", ms=MS):
    python = start(*prefix, *ARGV, scene, ms, stdin=subprocess.PIPE)
    python.wait_for_log("ready")
    return python


def test_a_process_in_a_nested_pid_namespace(profile):
    walked.check_work(profile("--", "unshare", "--pid", "--fork", *ARGV, "family", MS))


def test_two_agents_on_a_running_process_and_its_cgroup(cgroup, collector, start,  # noqa: F811
                                                        start_agent):
    python = start_python(start, "sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', cgroup)
    targets = {"pid": python.pid, "cgroup": cgroup}
    agents = [start_agent("--host", name, f"--{name}", target, "-e", "cpu-clock", "-e", "offcpu")
              for name, target in targets.items()]
    release(python)
    python.wait()
    agents[0].wait()
    agents[1].stop()
    collector.settle()
    for host in targets:
        walked.check_work(collector.store, "--host", host, "--event", "cpu-clock")
        walked.check_naps(collector.store, "--host", host)


def test_children_that_exit_at_once(profile):
    stacks = python_stacks(profile("--", *ARGV, "brief", 100))
    assert stacks["<module>;brief;grind"] >= 30, stacks


def test_a_function_on_an_absent_page(profile):
    stacks = python_stacks(profile("--", *ARGV, "absent", 300))
    named = {stack for stack in stacks if stack.endswith(";grind") and "[unknown" not in stack}
    assert named == {"<module>;absent;far_away;grind"}, stacks


def test_more_functions_than_the_cache_holds_get_no_wrong_name(profile):
    store = profile("--", *ARGV, "multitude", 500)
    named = 0
    for stack, count in python_stacks(store).items():
        frames = stack.split(";")
        if frames[-1] == "grind":
            chains = {name.split("_")[1] for name in frames if name.startswith("f_")}
            assert len(chains) <= 1 and len(frames) == 103, stack
            for link, name in enumerate(frames[2:-1]):
                assert name.endswith(f"_{link}") or name.startswith("[unknown"), stack
            named += count * ("[unknown" not in stack)
    assert named >= 50


def test_a_full_ring_costs_only_the_frames_of_that_time(collector, start, start_agent):
    # The ring grows with the number of CPUs, up to its size for 32.
    python = start_python(start, scene="deep", ms=80 * min(os.cpu_count(), 32))
    agent = start_agent("-p", python.pid, "--call-graph", "fp", "--no-upload")

    def work_in(name):
        done = python.stderr.count("done")
        python.stdin.write(f"{name}\n".encode())
        python.stdin.flush()
        wait_for(lambda: python.stderr.count("done") > done, name)
    agent.send_signal(signal.SIGSTOP)
    work_in("first")
    work_in("second")
    agent.send_signal(signal.SIGCONT)
    work_in("meanwhile")
    work_in("second")
    python.stdin.close()
    agent.wait()
    collector.settle()

    stacks = python_stacks(collector.store)
    assert collector.store.count() == agent_summary(agent).samples
    whole = {name: stacks["<module>;deep" + ";descend" * 901 + f";{name};grind"]
             for name in ("first", "second", "meanwhile")}
    assert 0 < whole["first"] < 0.2 * collector.store.count() and whole["second"] > 0, whole
    assert sum(whole.values()) == sum(n for stack, n in stacks.items() if "grind" in stack)


@pytest.mark.parametrize("event", ["offcpu", "offcpu/period=7/"])
def test_frequent_switches_get_their_own_frames(collector, require_tracepoint, tmp_path, event):
    """The budget makes the first of these take the stack of only every Nth switch too."""
    require_tracepoint("sched/sched_switch")
    run("unshare", "--mount", "sh", "-ec", 'mount -t tracefs none "$0"; exec "$@"', tmp_path,
        *collector.agent_argv("-e", event, "--", *ARGV, "switches", 500))
    collector.settle()
    stacks = collector.store.folded()
    waits = [stack for stack in stacks if stack.startswith("python3;") and "pipe_read" in stack]
    # A sample keeps only its native frames if the agent was too late or too busy for its walk.
    walked_waits = [stack for stack in waits if ";<module>;" in stack]
    assert 2 * sum(map(stacks.get, walked_waits)) > sum(map(stacks.get, waits)), stacks
    for stack in walked_waits:
        assert (";by_readv;" if re.search("(sys|do|vfs)_readv", stack) else ";by_read;") in stack


def test_a_tracepoint_takes_no_frames_from_other_events(profile, require_tracepoint):
    require_tracepoint("syscalls/sys_enter_clock_gettime")
    event = "syscalls:sys_enter_clock_gettime"
    store = profile("-e", "cpu-clock", "-e", f"{event}/period=3/", "--", *ARGV, "family", MS)
    assert store.count("event GLOB 'syscalls*'") > 0
    assert store.count("event GLOB 'syscalls*' AND folded LIKE '%grind%'") == 0
    walked.check_work(store, "--event", "cpu-clock")
