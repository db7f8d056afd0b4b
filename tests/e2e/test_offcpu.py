"""Time off the CPU, compared with what the programs measure themselves."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import AGENT, Store, agent_summary, farstack, needs_root, run, wait_for
from test_privileges import AS_USER, PARANOIA, home  # noqa: F401
from test_targets import cgroup, release  # noqa: F401

SECOND = 10**9


def measured(program):
    return {name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", program.stdout, re.M)}


def waited(store, condition, *parameters):
    return store.value("SELECT total(weight) FROM samples JOIN stacks USING (stack_id) "
                       f"WHERE event GLOB 'offcpu*' AND {condition}", *parameters)


def waited_in(store, function, condition="1"):
    return waited(store, f"folded GLOB ? AND {condition}", f"*;{function};*")


def assert_shares(store, times, *functions, points=2):
    for function in functions:
        assert waited_in(store, function) == pytest.approx(
            times[function], abs=times["total"] * points / 100), function


@pytest.fixture
def record(tmp_path, require_tracepoint):
    """record(*arguments) gives the store, and the times that the command printed."""
    require_tracepoint("sched/sched_switch")

    def record(*arguments):
        program = farstack("record", "--data", tmp_path / "data", *arguments)
        store, summary = Store(tmp_path / "data"), re.search(r"(\d+) samples,", program.stderr)
        assert store.count() + store.value("SELECT total(count) FROM losses") == int(summary[1])
        return store, measured(program)
    return record


@needs_root
def test_sleep_and_lock_shares_beside_cpu_time(record, workload):
    store, times = record("-e", "cpu-clock", "-e", "offcpu", "--", workload("waits.c"), 1)
    assert_shares(store, times, "nap", "wait_for_lock")
    assert waited_in(store, "nap", "state = 'sleep' AND ending = 'complete'") > 0
    assert store.count("state = 'runnable' AND folded GLOB '*;nap;*'") >= 0.8 * store.count(
        "state = 'sleep' AND folded GLOB '*;nap;*'") - 2  # Whoever wakes it.
    assert store.count("event = 'cpu-clock' AND folded GLOB '*;compute*'") > 0
    assert store.count("event = 'cpu-clock' AND coalesce(state, '') != ''") == 0


@needs_root
def test_an_uninterruptible_wait_is_io_and_frame_pointers_serve(record, workload):
    store, times = record("-e", "offcpu", "--call-graph", "fp", "--",
                          workload("switches.c", "-fno-omit-frame-pointer"), "block", 0.3)
    in_vfork = "folded GLOB '*main*;*sys_vfork;*' AND method = 'fp'"
    assert waited(store, f"{in_vfork} AND state != 'sleep'") == pytest.approx(
        times["wait_for_vfork"], rel=0.15)
    assert waited(store, f"{in_vfork} AND state = 'io'") >= 0.045 * SECOND


@needs_root
def test_runnable_time_is_the_schedulers_own_figure(record, workload):
    store, times = record("-e", "offcpu", "--", workload("switches.c"), "crowd", 0.7)
    if not times["queued"]:
        pytest.skip("needs /proc/PID/schedstat")
    # The program's own figure leaves out its start and its exit, which wait too on a busy machine.
    runnable, margin = "thread = 'switches' AND state = 'runnable'", 0.05 * times["total"]
    assert waited(store, runnable) > times["queued"] - margin
    assert times["queued"] / 2 < waited_in(store, "crowd", runnable) < times["queued"] + margin
    assert waited_in(store, "doze", "state = 'runnable'") > 0


@needs_root
def test_very_frequent_switches_are_thinned_without_bias(record, workload):
    store, times = record("-e", "offcpu", "--", workload("switches.c"), "ping-pong", 1.5)
    assert store.count() < 5000 * times["total"] / SECOND
    assert waited(store, "thread = 'switches'") == pytest.approx(times["off"], rel=0.2)
    assert_shares(store, times, "doze")
    first, second = (store.count("folded GLOB ?", f"*;{name};*")
                     for name in ("ask_first", "ask_second"))
    assert first == pytest.approx(second, rel=0.3) and first > 0


@needs_root
def test_a_thread_that_never_wakes_fills_each_bucket_once(start_collector, start, workload):
    collector = start_collector("--resolution", "1s")
    sleeper = start(workload("switches.c"), "doze", 1000)
    wait_for(lambda: "nanosleep" in Path(f"/proc/{sleeper.pid}/wchan").read_text(), "the sleep")
    agent = start(*collector.agent_argv("-e", "offcpu", "-p", sleeper.pid,
                                        "--flush-interval", "1s"))
    store = collector.store
    wait_for(lambda: store.value("SELECT count(DISTINCT time) FROM samples") >= 2, "two buckets")
    summary = agent_summary(agent.stop())
    collector.settle()

    _, *whole, _ = store.column("SELECT sum(weight) FROM samples GROUP BY time ORDER BY time")
    assert set(whole) == {SECOND}
    assert waited_in(store, "doze", "state = 'sleep' AND ending = 'complete'") >= SECOND
    assert (store.count(), summary.lost) == (summary.samples, 0)


@needs_root
def test_lost_switches_are_counted(collector, start, workload):
    program = start(workload("switches.c"), "ping-pong", 1000)
    agent = start(*collector.agent_argv("-e", "offcpu", "-p", program.pid))
    agent.wait_for_log("sampling;")

    def switches():
        status = Path(f"/proc/{program.pid}/status").read_text()
        return sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", status)))
    agent.send_signal(signal.SIGSTOP)
    overflow = switches() + 60000
    wait_for(lambda: switches() > overflow, "the buffer to overflow")
    agent.send_signal(signal.SIGCONT)
    summary = agent_summary(agent.stop())
    collector.settle()

    store = collector.store
    assert store.rows("SELECT reason, sum(count) FROM losses") == [("ring_full", summary.lost)]
    assert store.count() == summary.samples - summary.lost


@needs_root
@pytest.mark.parametrize("scope", ["host", "cgroup"])
def test_a_host_or_cgroup(scope, request, collector, start, workload):
    """The host is a PID namespace, so the test samples nothing but its own processes."""
    group = request.getfixturevalue("cgroup") if scope == "cgroup" else ""
    script = """"$@" & agent=$!; read -r _
                (test -z "$GROUP" || echo 0 > "$GROUP/cgroup.procs"; exec "$WAITS" 0.5)
                sleep 0.3; kill $agent; wait $agent"""
    host = start("unshare", "--pid", "--fork", "--mount-proc", "sh", "-ec", script, "sh",
                 *collector.agent_argv("-e", "offcpu", *["--cgroup", group] * bool(group)),
                 stdin=subprocess.PIPE, env={"GROUP": group, "WAITS": workload("waits.c")})
    host.wait_for_log("sampling;")
    release(host)
    times = measured(host.wait())
    collector.settle()

    store = collector.store
    assert_shares(store, times, "nap", "wait_for_lock")
    assert waited_in(store, "nap", "state = 'runnable'") > 0 or "tracepoints" in host.stderr
    assert waited(store, "thread = 'holder'") < times["total"] + 0.2 * SECOND  # It has exited.
    assert (waited(store, "comm = 'sleep'") > 0) == (scope == "host")


@needs_root
@pytest.mark.skipif(PARANOIA != 2, reason="needs kernel.perf_event_paranoid=2")
def test_a_user_gets_the_stacks_of_long_waits_and_is_told_so(home, workload):  # noqa: F811
    (home / "waits").write_bytes(workload("waits.c").read_bytes())
    (home / "waits").chmod(0o755)
    program = run(*AS_USER, "./farstack", "record", "--data", "data", "-e", "offcpu", "--",
                  "./waits", 1, cwd=home)
    assert "CAP_PERFMON" in program.stderr
    store, times = Store(home / "data"), measured(program)
    assert waited(store, "thread = 'waits'") >= 0.9 * (times["nap"] + times["wait_for_lock"])
    assert waited_in(store, "nap") > 0 and waited_in(store, "wait_for_lock") > 0

    check = run(*AS_USER, home / AGENT.name, "--check", "--collector", "unix:/nonexistent",
                "-e", "offcpu", "--", "true", status=1)
    assert re.search(r"^warning +events: offcpu: .*CAP_PERFMON", check.stdout, re.M)
