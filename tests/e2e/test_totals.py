"""Whatever real agents sample a process, its reported time agrees with its own CPU clock."""

import json
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import AGENT, agent_summary, farstack, needs_root, wait_for
from test_targets import cgroup  # noqa: F401

pytestmark = needs_root
RELEASE_1 = os.environ.get("FARSTACK_RELEASE_1")
SEEDS = range(int(os.environ.get("FARSTACK_TEST_SEEDS", 2)))
STOLEN_AT_START = []


def stolen_s():
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


@pytest.fixture(autouse=True)
def note_stolen_time():
    STOLEN_AT_START[:] = [stolen_s()]


def close_to(seconds):
    """The margin is for a few sampling periods, and for time that a hypervisor takes away, which
    the samples include and a process's CPU clock does not."""
    return pytest.approx(seconds, abs=max(0.2 * seconds, 0.02) + stolen_s() - STOLEN_AT_START[0])


def child_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return int(wait_for(children.read_text, "a child"))


class Namespace:
    """A PID namespace, in which an agent of the whole host sees only the test's processes."""

    def __init__(self, start, parent=None):
        self._start = start
        outer = start(*(parent.prefix if parent else []),
                      "unshare", "--pid", "--fork", "--mount-proc", "sh", "-c",
                      "echo ready >&2; exec sleep infinity")
        outer.wait_for_log("ready")
        first = child_of(outer)
        if parent:
            first = int(Path(f"/proc/{first}/task/{first}/children").read_text())
        self.prefix = ["nsenter", "--target", first, "--pid", "--mount"]

    def start(self, *argv, **options):
        return self._start(*self.prefix, *argv, **options)


class Worker:
    def __init__(self, namespace, program):
        self.process = namespace.start(program, stdin=subprocess.PIPE)
        self.pid = int(self.process.wait_for_log(r"pid (\d+)\n")[1])
        self._rounds = 0

    def begin(self, ms):
        self.process.stdin.write(b"%d\n" % ms)
        self.process.stdin.flush()
        self._rounds += 1

    def end(self):
        """Waits for the work, and returns the seconds that its CPU clock has gained."""
        def reports():
            return re.findall(r"used (\d+) ms\n", self.process.stderr)[self._rounds - 1:]
        return int(wait_for(reports, "the work")[0]) / 1000

    def burn(self, ms):
        self.begin(ms)
        return self.end()


class Agent:
    """It samples from `started` to `stopping` at least, and `starting` to `stopped` at most."""

    def __init__(self, namespace, collector, *arguments, hz=499, program=AGENT):
        self.starting = time.time()
        self.process = namespace.start(program, "--collector", collector.address, "-F", hz,
                                       "--call-graph", "fp", *arguments)
        self.process.wait_for_log("sampling;")
        self.started = time.time()

    def stop(self):
        self.stopping = time.time()
        os.kill(child_of(self.process), signal.SIGTERM)
        self.summary = agent_summary(self.process.wait())
        self.stopped = time.time()


def report(collector, *words):
    return json.loads(farstack(*words, "--data", collector.store.path, "--format=json").stdout)


def seconds_of(collector, condition="comm = 'metered'"):
    return collector.store.value(f"SELECT total(weight) / 1e9 FROM samples WHERE {condition}")


def finish(collector, *agents):
    """Stops the agents in this order, and checks that every sample is accounted for."""
    for agent in agents:
        if not hasattr(agent, "summary"):
            agent.stop()
    collector.settle()
    store, sampled = collector.store, sum(agent.summary.samples for agent in agents)
    lost = store.value("SELECT coalesce(sum(count), 0) FROM losses")
    assert store.rows("SELECT sampled, lost FROM hosts") == [(sampled, lost)]
    assert store.value("SELECT sum(sampled) FROM coverage") == sampled == store.count() + lost


def union(intervals):
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


@pytest.fixture
def namespace(start):
    return Namespace(start)


@pytest.fixture
def metered(workload):
    return workload("metered.c")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_agents_come_and_go(start_collector, namespace, metered, seed):
    rng = random.Random(seed)
    resolution = ["--resolution", rng.choice(["1s", "10s"])]
    collector = start_collector(*resolution)
    workers = [Worker(namespace, metered) for _ in range(2)]
    agents, running, used = [], {}, dict.fromkeys(workers, 0)
    for step in range(5):
        while len(running) < 2 or (len(running) < 3 and rng.random() < 0.5):
            targets = rng.choice([workers, workers[:1], workers[1:]])
            is_whole_host = targets is workers and rng.random() < 0.7
            pids = [] if is_whole_host else ["-p", ",".join(str(each.pid) for each in targets)]
            agents.append(Agent(namespace, collector, *pids, "--label", f"agent={len(agents)}",
                                "--flush-interval", rng.choice(["1s", "10s"]),
                                hz=rng.choice([499, 997, 1999])))
            running[agents[-1]] = targets
        for worker in workers:
            worker.begin(rng.randrange(80, 200))
        if step == 2:
            collector.stop()
            collector = start_collector(*resolution, listen=collector.address)
        for worker in workers:
            used[worker] += worker.end() * any(worker in each for each in running.values())
        leaving = rng.choice(list(running))
        leaving.stop()
        del running[leaving]
    finish(collector, *agents)

    least = union((agent.started, agent.stopping) for agent in agents) - 0.1
    most = union((agent.starting, agent.stopped) for agent in agents) + 0.01
    rows = {int(row["pid"]): row for row in report(collector, "top", "--by", "pid")}
    for worker in workers:
        assert seconds_of(collector, f"pid = {worker.pid}") == close_to(used[worker])
        row = rows[worker.pid]
        assert row["weight"] / 1e9 == close_to(used[worker])
        assert least < row["weight"] / 1e9 / row["cores"] < most


def test_a_closer_look_keeps_its_rate_and_labels_and_the_user_is_told(
        collector, namespace, metered):
    worker = Worker(namespace, metered)
    host = Agent(namespace, collector, "--label", "region=eu", "--flush-interval", "1s", hz=199)
    wait_for(lambda: collector.store.rows("SELECT 1 FROM hosts"), "the first batch")
    look = Agent(namespace, collector, "-p", worker.pid, "--label", "look=1", hz=997)
    used = worker.burn(1500)
    finish(collector, look, host)

    assert seconds_of(collector) == close_to(used)
    for label in "look=1", "region=eu":
        (row,) = report(collector, "top", "--by", "comm", "--comm", "metered", "--label", label)
        assert (row["weight"] / 1e9, row["count"] / 997) == (close_to(used), close_to(used))
    surplus = collector.store.value("SELECT sum(count) FROM losses WHERE reason = 'sampled_twice'")
    assert surplus / 199 == close_to(used)
    assert f"{surplus} surplus samples" in farstack("top", "--data", collector.store.path).stderr
    status = farstack("status", "--data", collector.store.path, "--check")
    assert "sampled_twice" in status.stdout and "their time counts once" in status.stderr
    assert collector.stderr.count("two agents sample the same processes, such as metered") == 1


def test_a_process_has_another_pid_in_a_container(collector, start, namespace, metered):
    container = Namespace(start, namespace)
    worker = Worker(container, metered)
    agents = [Agent(container, collector, "-p", worker.pid), Agent(namespace, collector)]
    used = worker.burn(400)
    finish(collector, *agents)
    assert seconds_of(collector) == close_to(used)


def test_a_cgroup_counts_once(collector, cgroup, start, metered):  # noqa: F811
    namespace = Namespace(start)
    worker = Worker(namespace, metered)
    (cgroup / "cgroup.procs").write_text(str(child_of(worker.process)))
    agents = [Agent(namespace, collector, "--cgroup", cgroup), Agent(namespace, collector)]
    used = worker.burn(400)
    worker.process.kill()
    finish(collector, *agents)
    assert seconds_of(collector) == close_to(used)
    path = f"/{cgroup.name}" if (cgroup / "cgroup.controllers").exists() else ""
    assert collector.store.value("SELECT max(cgroup) FROM _claims") == path


def test_containers_that_share_a_host_name_and_pids_lose_nothing(collector, start, metered):
    containers = [Namespace(start) for _ in range(2)]
    workers = [Worker(container, metered) for container in containers]
    assert workers[0].pid == workers[1].pid
    agents = [Agent(container, collector) for container in containers]
    for worker in workers:
        worker.begin(400)
    used = sum(worker.end() for worker in workers)
    finish(collector, *agents)
    assert seconds_of(collector) == close_to(used)
    assert collector.store.rows("SELECT * FROM losses WHERE reason = 'sampled_twice'") == []


@pytest.mark.skipif(not RELEASE_1, reason="needs FARSTACK_RELEASE_1")
@pytest.mark.parametrize("first_to_stop", ["old", "new"])
def test_an_upgrade_from_release_1(collector, namespace, metered, first_to_stop):
    worker = Worker(namespace, metered)
    old = Agent(namespace, collector, program=Path(RELEASE_1, "bin/farstack-agent"))
    wait_for(lambda: collector.store.rows("SELECT 1 FROM hosts"), "the first batch")
    used = worker.burn(200)
    new = Agent(namespace, collector)
    wait_for(lambda: len(collector.store.rows("SELECT 1 FROM _runs")) == 2, "the new agent")
    used += worker.burn(600)
    finish(collector, *([old, new] if first_to_stop == "old" else [new, old]))
    assert seconds_of(collector) == close_to(used)


def test_short_runs_in_one_bucket_each_have_their_own_time(start_collector, namespace, metered):
    collector = start_collector("--resolution", "1h", "--rollup", "none")
    worker = Worker(namespace, metered)
    agents, used = [], []
    for version, ms in enumerate([150, 600, 300]):
        agents.append(Agent(namespace, collector, "-p", worker.pid, f"--label=version={version}"))
        used.append(worker.burn(ms))
        agents[-1].stop()
    finish(collector, *agents)

    by_version = {row["version"]: row for row in report(collector, "top", "--by", "version")}
    for version, agent in enumerate(agents):
        (row,) = report(collector, "top", "--by", "comm", "--label", f"version={version}")
        assert row["cores"] == by_version[str(version)]["cores"]
        assert row["weight"] / 1e9 == close_to(used[version])
        seconds = row["weight"] / 1e9 / row["cores"]
        assert agent.stopping - agent.started - 0.03 < seconds < agent.stopped - agent.starting
