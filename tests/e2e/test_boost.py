"""`farstack boost` changes the rate of the chosen processes, and never their total time."""

import json
import math
import os
import re
import resource
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from harness import AGENT, FARSTACK, TIMEOUT_S, agent_summary, farstack, needs_root, wait_for
from test_totals import Agent, Namespace, Worker, stolen_s
from wire import Message

RELEASE_1 = os.environ.get("FARSTACK_RELEASE_1")
needs_release_1 = pytest.mark.skipif(not RELEASE_1, reason="needs FARSTACK_RELEASE_1")
ORDINARY_HZ, FASTER_HZ, FASTEST_HZ = 499, 997, 1999
needs_high_rates = pytest.mark.skipif(
    int(Path("/proc/sys/kernel/perf_event_max_sample_rate").read_text()) < 10000,
    reason="needs a kernel.perf_event_max_sample_rate of 10000")
BOOSTED, CAPPED, REFUSED, UNABLE, NO_MATCH, CANCELLED = range(6)


def boost(collector, *arguments, status=0):
    result = farstack("boost", "--server", collector.url, "--format=json", *arguments,
                      status=status)
    result.rows = json.loads(result.stdout or "[]")
    result.answers = {row["host"]: (row["answer"], row["hz"]) for row in result.rows}
    return result


def start_boost(collector, hz, *arguments):
    """Returns the id of a boost that the only agent has granted in full."""
    (row,) = boost(collector, "-F", hz, "--duration", "1h", *arguments).rows
    assert (row["answer"], row["hz"]) == ("boosted", hz)
    return row["id"]


def call(collector, method, suffix="", **headers):
    request = urllib.request.Request(f"{collector.url}/api/v1/boosts{suffix}", method=method,
                                     headers=headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(request, timeout=TIMEOUT_S) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


class Ledger:
    """Notes the CPU time of processes and the rate that each should have had, and checks both."""

    def __init__(self):
        self._expected, self._stolen_at_start = [], stolen_s()

    def expect(self, pid, seconds, hz):
        self._expected.append((pid, seconds, hz))

    def check(self, collector, summary):
        collector.settle()
        store = collector.store
        assert store.count() + summary.lost == summary.samples
        for pid, seconds, hz in self._expected:
            count, weight = store.rows("SELECT total(count), total(weight) FROM samples "
                                       "WHERE pid = ?", pid)[0]
            # The margin is five standard deviations, with the time that nobody could sample.
            margin = (5 * math.sqrt(seconds / hz) + summary.lost / ORDINARY_HZ + stolen_s()
                      - self._stolen_at_start)
            assert weight / 1e9 == pytest.approx(seconds, abs=margin), (pid, hz)
            assert count / weight * 1e9 == pytest.approx(hz, rel=0.2), (pid, hz)


class Host:
    """An agent of a whole PID namespace, in which each piece of work is a new process."""

    def __init__(self, start, collector, program, *arguments):
        self.namespace, self.program, self.ledger = Namespace(start), program, Ledger()
        self.agent = Agent(self.namespace, collector, "--max-boost", FASTEST_HZ, "--label-from-env",
                           "APP=app", "--runtimes=none", *arguments, hz=ORDINARY_HZ)

    def worker(self, *prefix):
        class Launcher:
            @staticmethod
            def start(*argv, **options):
                return self.namespace.start(*prefix, *argv, **options)
        return Worker(Launcher, self.program)

    def work(self, hz, *prefix):
        worker = self.worker(*prefix)
        self.ledger.expect(worker.pid, worker.burn(250), hz)

    def check(self, collector):
        self.agent.stop()
        self.ledger.check(collector, self.agent.summary)


@needs_root
@needs_high_rates
def test_totals_before_during_and_after_overlapping_boosts(collector, start, workload):
    host = Host(start, collector, workload("metered.c"))
    web, db = ("env", "APP=web"), ("env", "APP=db")
    host.worker(*web)
    host.work(ORDINARY_HZ, *web)
    narrow = start_boost(collector, FASTEST_HZ, "--label", "app=web", "--label", "app=api")
    host.work(FASTEST_HZ, *web)
    host.work(ORDINARY_HZ, *db)
    wide = start_boost(collector, FASTER_HZ)
    assert [row["id"] for row in boost(collector, "--list").rows] == [narrow, wide]
    host.work(FASTEST_HZ, *web)
    host.work(FASTER_HZ, *db)
    assert [row["answer"] for row in boost(collector, "--cancel", narrow).rows] == ["cancelled"]
    host.work(FASTER_HZ, *web)
    boost(collector, "--cancel", wide)
    host.work(ORDINARY_HZ, *web)
    assert boost(collector, "--list").rows == []
    assert "may have ended" in boost(collector, "--cancel", wide, status=1).stderr
    host.check(collector)


@pytest.fixture
def service():
    """The folder of a new cgroup that is named like a systemd unit."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [mount[1] for mount in mounts if mount[2] == "cgroup2" and os.access(mount[1], os.W_OK)]
    if not roots or re.search(r"[0-9a-f]{64}", Path("/proc/self/cgroup").read_text()):
        pytest.skip("needs a writable cgroup2 hierarchy outside a container")
    path = Path(roots[0], f"farstack-test-{os.urandom(4).hex()}.service")
    path.mkdir()
    yield path
    wait_for(lambda: not (path / "cgroup.procs").read_text(), "the cgroup to empty")
    path.rmdir()


@needs_root
@needs_high_rates
def test_a_service(service, collector, start, workload):
    host = Host(start, collector, workload("metered.c"))
    arguments = "-F", FASTEST_HZ, "--duration", "1h", "--service", service.name
    assert "no agent matches" in boost(collector, *arguments, status=1).stderr
    assert boost(collector, "--list").rows == []
    worker = host.worker("sh", "-ec", 'echo $$ > "$0/cgroup.procs"; exec "$@"', service)
    start_boost(collector, FASTEST_HZ, "--service", service.name)
    host.ledger.expect(worker.pid, worker.burn(250), FASTEST_HZ)
    host.work(ORDINARY_HZ)
    host.check(collector)


def start_agent(start, collector, *arguments, target=("--", "sleep", "infinity"), program=AGENT,
                **options):
    """Returns a connected agent. Its host is `one` unless the arguments name another."""
    agent = start(program, "--collector", collector.address, "--log-level=debug", "--host=one",
                  "--call-graph=fp", "--no-upload", *arguments, *target, **options)
    agent.wait_for_log("connected to the collector")
    return agent


@needs_high_rates
def test_a_command_and_the_children_that_it_already_has(collector, start, workload):
    ledger = Ledger()
    agent = start_agent(start, collector, "-F", ORDINARY_HZ, "--max-boost", FASTEST_HZ,
                        "--runtimes=none", stdin=subprocess.PIPE,
                        target=("--", "sh", "-c", '"$0"; exit', workload("metered.c")))
    pid = int(agent.wait_for_log(r"pid (\d+)\n")[1])
    # The second boost connects the inherited events to new buffers.
    boost(collector, "--cancel", start_boost(collector, FASTEST_HZ))
    start_boost(collector, FASTER_HZ)
    agent.stdin.write(b"400\n")
    agent.stdin.close()
    ledger.expect(pid, int(agent.wait_for_log(r"used (\d+) ms")[1]) / 1000, FASTER_HZ)
    ledger.check(collector, agent_summary(agent.wait()))


@needs_high_rates
def test_short_threads(collector, start, workload):
    ledger = Ledger()
    target = start(workload("requests.c"), "thread", 400, 1000, 1, 0, stdin=subprocess.PIPE)
    target.wait_for_log("ready")
    agent = start_agent(start, collector, "-F", 199, "--runtimes=none", target=("-p", target.pid))
    start_boost(collector, 499)
    target.stdin.close()
    summary = agent_summary(agent.wait())
    ledger.expect(target.pid, sum(map(int, target.stdout.split())) / 1e9, 499)
    ledger.check(collector, summary)


def test_each_agent_answers_by_its_own_options(collector, start, connect):
    for name, *options in (["full"], ["low", "--max-boost=49"], ["never", "--max-boost=0"],
                           ["fast", "-F", 199], ["faults", "-e", "page-faults"],
                           ["fixed", "-e", "cpu-clock/period=50000000/"]):
        start_agent(start, collector, "--host", name, "--runtimes=none", *options)
    connect(collector).greet("old")
    result = boost(collector, "-F", 99, "--duration", "1m")
    assert result.answers == {
        "full": ("boosted", 99), "low": ("capped", 49), "never": ("refused", None),
        "fast": ("refused", None), "faults": ("unable", None), "fixed": ("boosted", 99),
        "old": ("unable", None)}
    reasons = {row["host"]: row["reason"] for row in result.rows}
    assert "--max-boost is 49" in reasons["low"] and "--max-boost is 0" in reasons["never"]
    assert "already samples at 199 Hz" in reasons["fast"]
    assert boost(collector, "--list").answers == result.answers

    asked = "-F", 99, "--duration", "1m"
    assert boost(collector, *asked, "--host=full", "--host=absent").answers == {
        "full": ("boosted", 99), "absent": ("no answer", None)}
    refused = boost(collector, *asked, "--host=never", status=1)
    assert refused.answers == {"never": ("refused", None)}
    assert "no agent has granted" in refused.stderr
    assert "'absent' is not connected" in boost(collector, *asked, "--host=absent", status=1).stderr
    assert len({row["id"] for row in boost(collector, "--list").rows}) == 2


@pytest.mark.parametrize("files_for_each, answer", [(2, "unable"), (10, "boosted")])
def test_many_threads_with_few_open_files(collector, start, files_for_each, answer):
    """Release 0.1.0 took two files for each thread and CPU, and that must still be enough."""
    threads = 100
    target = start(sys.executable, "-uc", f"""
import sys, threading
for _ in range({threads - 1}):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print("ready", file=sys.stderr)
threading.Event().wait()""")
    target.wait_for_log("ready")
    limit = files_for_each * threads * os.sysconf("SC_NPROCESSORS_CONF") + 99
    if limit > resource.getrlimit(resource.RLIMIT_NOFILE)[1]:
        pytest.skip(f"needs {limit} open files")
    start_agent(start, collector, "--runtimes=none", "--call-graph=none", target=("-p", target.pid),
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)))
    assert boost(collector, "-F", 99, "--duration", "1m", status=None).answers["one"][0] == answer


def test_a_boost_pauses_while_the_spool_fills(collector, start):
    agent = start_agent(start, collector, "--runtimes=none", "--spool-size=2K",
                        "--flush-interval=1s")
    # A busy machine can delay the acknowledgements, and fill this small spool too early.
    wait_for(lambda: boost(collector, "-F", 99, "--duration", "1h", status=None).returncode == 0)
    collector.kill()
    agent.wait_for_log("refused: its spool is more than half full")


def ring_count(agent):
    return Path(f"/proc/{agent.pid}/maps").read_text().count("[perf_event]")


def test_a_boost_ends_without_its_collector(collector, start):
    agent = start_agent(start, collector, "--runtimes=none")
    before = ring_count(agent)
    # On a machine that is very busy, the boost can end before the agent has started it.
    wait_for(lambda: boost(collector, "-F", 99, "--duration", "2s", status=None).returncode == 0)
    collector.kill()
    agent.wait_for_log(r"boost \w+ has ended")
    wait_for(lambda: ring_count(agent) == before, "the boost's buffers to be unmapped")


def test_a_restarted_collector_lists_and_cancels_a_boost(start_collector, start, connect):
    first = start_collector()
    agent = start_agent(start, first, "--runtimes=none", "--label", "zone=a")
    identity = start_boost(first, 99, "--label", "zone=a")
    first.kill()
    second = start_collector(listen=first.address)
    (row,) = wait_for(lambda: boost(second, "--list").rows, "the agent to reconnect")
    assert (row["id"], row["answer"], row["processes"]) == (identity, "boosted", "zone=a")
    assert call(second, "GET")[1]["boosts"][0]["hosts"] == ["one"]

    # An agent's word must not boost other agents.
    other = connect(second).greet("other", knows_boosts=True)
    other.send(Message.PING, {})
    other.expect(Message.PONG)
    assert boost(second, "--cancel", identity).answers == {"one": ("cancelled", None)}
    agent.wait_for_log(f"boost {identity} has ended")


def test_agents_that_connect_leave_and_return(collector, start, connect):
    leaving = connect(collector).greet("leaving", knows_boosts=True)
    staying = connect(collector).greet("staying", knows_boosts=True)
    command = start(FARSTACK, "boost", "--server", collector.url, "-F", 99, "--duration", "1h",
                    "--service=web", "--label=a=b=c")
    asked = staying.expect(Message.BOOST)
    assert (asked["hz"], asked["services"], asked["labels"]) == (99, ["web"], [["a", "b=c"]])
    granted = asked | {"status": BOOSTED, "granted_hz": 99}
    staying.send(Message.BOOSTED, granted)
    leaving.__exit__()
    assert re.search(r"leaving +no answer.*\n.*staying +boosted +99", command.wait().stdout)

    late = connect(collector).greet("late", knows_boosts=True)
    assert 0 < late.expect(Message.BOOST)["duration_ms"] <= asked["duration_ms"]
    late.send(Message.BOOSTED, asked | {"status": NO_MATCH})
    staying.__exit__()
    wait_for(lambda: list(boost(collector, "--list").answers) == [None], "no agent to be listed")
    boost(collector, "--cancel", f"{asked['boost']:08x}")
    assert late.expect(Message.BOOST)["duration_ms"] == 0

    returned = connect(collector).greet("staying", knows_boosts=True)
    returned.send(Message.BOOSTED, granted)
    assert returned.expect(Message.BOOST)["duration_ms"] == 0
    returned.send(Message.BOOSTED, granted | {"services": "web"})
    assert "malformed boost" in returned.expect(Message.GOODBYE)["reason"]


def test_the_user_or_the_collector_stops_waiting(collector, start, connect):
    slow = connect(collector).greet("slow", knows_boosts=True)
    argv = FARSTACK, "boost", "--server", collector.url, "-F", 99, "--duration", "1h"
    leaving = start(*argv)
    asked = slow.expect(Message.BOOST)
    leaving.kill()
    slow.send(Message.BOOSTED, asked | {"status": REFUSED})
    assert slow.expect(Message.BOOST)["duration_ms"] == 0
    command = start(*argv)
    slow.expect(Message.BOOST)
    collector.stop()
    command.wait(status=1)


def test_wrong_usage(collector):
    for arguments, message in (
            ("-F 99", "for how long"), ("-F 0 --duration 1m", "frequency"),
            ("-F 99 --duration 7h", "between 1s and 6h"), ("--list -F 99", "does not go with"),
            ("-F 99 --duration 1m --label web", "KEY=VALUE"), ("--list --cancel 1", "not both")):
        assert message in boost(collector, *arguments.split(), status=2).stderr
    assert "--server" in farstack("boost", "--list", status=2).stderr
    assert "no agent matches" in boost(collector, "-F", 99, "--duration", "1m", status=1).stderr
    assert call(collector, "POST", "?frequency=99&duration=1m&comm=nginx")[0] == 400
    assert call(collector, "POST", "?frequency=99&duration=1m", Origin="http://a.test")[0] == 403
    assert call(collector, "GET", "?frequency=99&duration=1m") == (200, {"boosts": []})


def test_only_an_admin_starts_and_cancels(start_collector, tmp_path):
    roles = "agent", "read", "upload", "admin"
    (tmp_path / "tokens").write_text("".join(f"name {role} for-{role}\n" for role in roles))
    collector = start_collector("--tokens", tmp_path / "tokens")
    for method, suffix, allowed, status in (("POST", "?frequency=99&duration=1m", ["admin"], 422),
                                            ("DELETE", "/0123abcd", ["admin"], 404),
                                            ("GET", "", ["read", "admin"], 200)):
        assert call(collector, method, suffix)[0] == 401
        for role in roles:
            answer = call(collector, method, suffix, Authorization=f"Bearer for-{role}")
            assert answer[0] == (status if role in allowed else 403)


@needs_release_1
def test_an_agent_of_release_1_is_unable_and_goes_on(collector, start):
    old = start_agent(start, collector, "--host=old", program=Path(RELEASE_1, "bin/farstack-agent"))
    start_agent(start, collector, "--runtimes=none")
    assert boost(collector, "-F", 99, "--duration", "1m").answers == {
        "old": ("unable", None), "one": ("boosted", 99)}
    assert "lost the collector" not in old.stop().stderr


@needs_release_1
def test_a_collector_of_release_1_takes_the_agent(start_collector, workload):
    collector = start_collector(build=Path(RELEASE_1))
    agent = collector.profile("-F", 199, "--", workload("spin.c"), 100)
    assert collector.store.count() == agent_summary(agent).samples > 0
    assert "HTTP 404" in boost(collector, "--list", status=1).stderr
