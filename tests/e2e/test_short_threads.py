"""Threads and processes that live for about a sampling period or less, against their own clocks."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from harness import AGENT, agent_summary, needs_root, wait_for
from walked import needs_bpf

PARANOIA = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
FUNCTIONS = ["parse", "render", "steady"]


def cpu_s(pid):
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) gives.


def periods_us(agent):
    """The periods that the agent has switched to, in order."""
    return [int(period) for period in re.findall(r"sampling every (\d+) us", agent.stderr)]


def assert_matches_clocks(store, agent, printed, hz, shares=True):
    """The margins allow for time that a hypervisor takes, and for a sampler that gets no CPU."""
    summary = agent_summary(agent)
    assert store.count() + summary.lost == summary.samples
    assert store.value("SELECT coalesce(sum(count), 0) FROM losses") == summary.lost
    assert store.column("SELECT DISTINCT weight / count FROM samples") == [10**9 // hz]
    used_s = [int(word) / 1e9 for word in printed.split()]
    assert summary.samples == pytest.approx(hz * sum(used_s), rel=0.25)
    counts = [store.count("folded LIKE ?", f"%;{function};work%") for function in FUNCTIONS]
    if shares:
        assert [count / sum(counts) for count in counts] == pytest.approx(
            [seconds / sum(used_s) for seconds in used_s], abs=0.17)


@pytest.mark.parametrize("hz, arguments", [
    (499, "thread 300 1500 1 0"), (199, "process 200 3000 2 0"), (199, "thread 250 2000 1 400")])
def test_totals_and_shares_of_a_command(collector, workload, hz, arguments):
    agent = collector.profile("-F", hz, "--", workload("requests.c"), *arguments.split())
    assert_matches_clocks(collector.store, agent, agent.stdout, hz)


def test_a_running_process_at_the_default_rate(collector, start, workload):
    target = start(workload("requests.c"), "thread", 75, 20000, 1, 0, stdin=subprocess.PIPE)
    target.wait_for_log("ready")
    agent = start(*collector.agent_argv("-F", 19, "-p", target.pid))
    agent.wait_for_log("sampling;")
    target.stdin.close()
    agent.wait()
    collector.settle()
    assert_matches_clocks(collector.store, agent, target.stdout, 19, shares=False)


@needs_root
@pytest.mark.skipif(PARANOIA > 2, reason="needs kernel.perf_event_paranoid of 2 or less")
def test_a_user_without_privileges(collector, start, workload):
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        for program in AGENT, workload("requests.c"):
            os.chmod(shutil.copy(program, home), 0o755)
        agent = start("prlimit", f"--memlock={8 << 20}", "setpriv", "--reuid=65534",
                      "--regid=65534", "--clear-groups", f"./{AGENT.name}", "--collector",
                      collector.address, "-F", 49, "--call-graph", "dwarf,8192", "--",
                      "./requests", "thread", 100, 8000, 1, 0, cwd=home).wait()
    collector.settle()
    assert_matches_clocks(collector.store, agent, agent.stdout, 49, shares=False)


def test_the_requested_period_returns_after_the_short_threads(collector, workload):
    agent = collector.profile("--log-level", "debug", "--", workload("requests.c"),
                              "thread", 20, 500, 1, 500)
    assert periods_us(agent)[0] < 1000 and periods_us(agent)[-1] == 10**6 // 499
    assert_matches_clocks(collector.store, agent, agent.stdout, 499)


def test_a_few_long_threads_are_never_sampled_more_often(collector, workload):
    agent = collector.profile("--log-level", "debug", "--", workload("threads.c"), 100)
    assert periods_us(agent) == []


def test_a_low_rate_bounds_the_period_and_the_user_is_told_once(collector, workload):
    agent = collector.profile("--log-level", "debug", "-F", 19, "--", workload("requests.c"),
                              "thread", 1500, 100, 1, 0)
    assert min(periods_us(agent)) == 997
    assert agent.stderr.count("are mostly missed; sample its cgroup or the host") == 1


def test_the_user_is_told_once_of_the_cost(collector, workload):
    agent = collector.profile("--", workload("requests.c"), "thread", 700, 1000, 1, 0)
    assert agent.stderr.count("can slow it by several percent") == 1


# Each thread spends its time under 900 different functions, which take a walk hundreds of us.
DEEP_THREADS = """
import threading, time
exec("def f0(): sum(range(50000))\\n" +
     "".join(f"def f{i + 1}(): f{i}()\\n" for i in range(900)))
while time.process_time() < 1:
    thread = threading.Thread(target=f900)
    thread.start()
    thread.join()
"""


@needs_bpf
@pytest.mark.parametrize("runtimes, is_fine", [("auto", False), ("none", True)])
def test_slow_walks_bound_the_period(collector, runtimes, is_fine):
    agent = collector.profile("--log-level", "debug", "-F", 19, "--runtimes", runtimes, "--",
                              "/usr/bin/python3", "-IS", "-c", DEEP_THREADS)
    assert (periods_us(agent)[-1] == 997) == is_fine, periods_us(agent)


# The period for the longer threads shares the ordinary buffers, and the other has its own.
@pytest.mark.parametrize("thread_us", [2000, 15000])
def test_losses_count_at_the_requested_rate(collector, start, workload, thread_us):
    target = start(workload("requests.c"), "thread", 10**6, thread_us, 1, 0,
                   stdin=subprocess.PIPE)
    target.wait_for_log("ready")
    agent = start(*collector.agent_argv("--log-level", "debug", "-p", target.pid))
    agent.wait_for_log("sampling;")
    target.stdin.close()
    agent.wait_for_log("because of short threads")
    wait_for(lambda: cpu_s(target.pid) > 0.2, "the period to settle")
    agent.send_signal(signal.SIGSTOP)
    until_s = cpu_s(target.pid) + 0.6
    wait_for(lambda: cpu_s(target.pid) > until_s)
    target.send_signal(signal.SIGSTOP)
    agent.send_signal(signal.SIGCONT)
    summary = agent_summary(agent.stop())
    collector.settle()
    assert summary.lost > 0 and collector.store.count() + summary.lost == summary.samples
    assert summary.samples == pytest.approx(499 * cpu_s(target.pid), rel=0.25)
