"""Totals and cores for simulated processes, whose CPU clocks are known to the millisecond.

A simulated agent samples them as a real one would, and builds its batches with wire.py."""

import json
import os
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import pytest

import wire
from clickhouse import needs_clickhouse
from harness import ROOT, farstack, wait_for
from planted import KEEP_ALL
from test_clickhouse import cluster, database, forwarded, forwarder  # noqa: F401

START = int(time.time()) // 3600 * 3600 - 3 * 3600
SEEDS = range(int(os.environ.get("FARSTACK_TEST_SEEDS", 4)))
HOUR_MS = 3600 * 1000
ROOT_NAMESPACE, USER_ONLY = 0xeffffffc, 4


@dataclass(eq=False)
class Task:
    """A process. `busy` lists the milliseconds after START in which it has a CPU."""
    pid: int
    busy: range | list
    cgroup: str = "/app"
    labels: dict = field(default_factory=dict)
    in_kernel: bool = False
    inner: tuple = ()  # Its innermost PID namespace and its pid there.


@dataclass(eq=False)
class Run:
    """A run of an agent. Its target is "host", a cgroup's path or "processes"."""
    tasks: list
    start_ms: int
    end_ms: int
    target: str = "processes"
    period_ms: int = 5
    flush_s: int = 10
    labels: dict = field(default_factory=dict)
    host: str = "web"
    boot: int = 7
    namespace: int = ROOT_NAMESPACE
    event: str = "cpu-clock"
    flags: int = 0
    fields: dict = field(default_factory=dict)

    def batches(self, rng):
        samples = []
        for index, task in enumerate(self.tasks):
            covered = [ms for ms in task.busy if self.start_ms <= ms < self.end_ms]
            phase = rng.randrange(self.period_ms)
            samples += [(ms, index) for ms in covered[phase::self.period_ms]]
        samples.sort()
        cuts = [self.start_ms, self.start_ms + 1, *range(
            self.start_ms // 1000 * 1000 + 2000, self.end_ms, self.flush_s * 1000), self.end_ms]
        identity, batches = rng.randbytes(16), []
        for first, end in zip(cuts, cuts[1:]):
            batches.append(self._batch(first, end, [s for s in samples if first <= s[0] < end]))
            batches[-1].run, batches[-1].sequence = identity, len(batches)
        return batches

    def _batch(self, first_ms, end_ms, samples):
        batch = wire.Batch(self.host)
        rows = {index: row for row, index in enumerate({index: 0 for _, index in samples})}
        tasks = [self.tasks[index] for index in rows]
        batch.fields |= {
            "start": START + first_ms // 1000, "seconds": -(-end_ms // 1000) - first_ms // 1000,
            "head_ms": first_ms % 1000, "tail_ms": -end_ms % 1000, "count": len(samples),
            "whole_host": self.target == "host", "last": end_ms == self.end_ms,
            "labels": list(self.labels.items()),
            "events": [[self.event, wire.METHOD_FP, 1000 // self.period_ms, self.flags, 0]],
            "processes": [[task.pid, 1, "server", "/opt/server", task.cgroup, "", "",
                           list(task.labels.items()), *task.inner] for task in tasks],
            "threads": [[row, task.pid, "worker", ""] for row, task in enumerate(tasks)],
        } | self.fields
        if self.boot:
            batch.fields["scope"] = [self.boot, self.namespace,
                                     self.target if self.target.startswith("/") else ""]
        user, kernel = batch.function("work"), batch.address(batch.binary(7, b"", "[unknown]"), 1)
        for ms, index in samples:
            batch.columns["heads"] += wire.varints(rows[index], 0, ms // 1000 - first_ms // 1000,
                                                   wire.FLAG_USER_CHAIN, self.period_ms * 10**6 + 1)
            batch.columns["chains"] += (wire.varints(kernel, 1, kernel, 1, user)
                                        if self.tasks[index].in_kernel
                                        else wire.varints(user, 0, 1, user))
        return batch


def deliver(collector, batches, waits=True):
    """Sends without waiting in between, as a batch may be held until a later one has come."""
    with wire.Connection(collector.address) as connection:
        connection.greet()
        for batch in batches:
            connection.send(wire.Message.BATCH, batch.message())
        for _ in range(len(batches) if waits else 1):
            assert connection.expect(wire.Message.ACK).get("status") != wire.REFUSED


def store_runs(collector, *runs):
    """Stores one run after the other."""
    rng = random.Random(0)
    batches = [batch for run in runs for batch in run.batches(rng)]
    deliver(collector, batches)
    collector.settle()
    assert_ledger(collector.store, batches)


def assert_ledger(store, batches):
    sampled = sum(batch.fields["count"] for batch in batches)
    lost = store.value("SELECT coalesce(sum(count), 0) FROM losses")
    assert store.rows("SELECT sum(sampled), sum(lost) FROM hosts") == [(sampled, lost)]
    assert store.value("SELECT sum(sampled) FROM coverage") == sampled == store.count() + lost


def report(source, *words):
    return json.loads(farstack(*words, *source, "--format=json").stdout)


def local(collector):
    return ["--data", collector.store.path]


def total_ms(collector, condition="1"):
    return collector.store.value(f"SELECT total(weight) / 1e6 FROM samples WHERE {condition}")


def cores(source, *filters):
    return sum(row["self_cores"] for row in report(source, "top", *filters))


def example_cores(collector, **parameters):
    sql = (ROOT / "schema/examples/cores.sql").read_text()
    for name, value in parameters.items():
        sql = re.sub(rf"(NULL|0) AS {name},", f"{value!r} AS {name},", sql)
    return sum(row[2] for row in collector.store.rows(sql))


@pytest.fixture
def collector(start_collector):
    return start_collector(*KEEP_ALL)


def bursts(rng, end_ms):
    """Busy and idle stretches of up to three seconds, each with its own load."""
    busy, ms = [], 0
    while ms < end_ms:
        length = rng.randrange(200, 3000)
        busy += range(ms, ms + length, rng.choice([1, 2, 3])) if rng.random() < 0.7 else []
        ms += length
    return busy


def random_fleet(rng):
    """Two machines share a host name and pids, and a third has a name of its own."""
    runs = []
    for number, (host, boot) in enumerate([("web", 1), ("web", 2), ("db", 3)]):
        tasks = [Task(pid, bursts(rng, 60000), rng.choice(["/app", "/app/a", "/apple"]))
                 for pid in range(number // 2 * 10, number // 2 * 10 + 3)]
        for _ in range(rng.randrange(2, 5)):
            target = rng.choice(["host", "host", "/app", "processes", "processes"])
            seen = {"host": tasks, "/app": [task for task in tasks if task.cgroup != "/apple"],
                    "processes": rng.sample(tasks, 2)}[target]
            start_ms = rng.randrange(40000)
            runs.append(Run(seen, start_ms, start_ms + rng.choice([700, 4000, 19000])
                            + rng.randrange(1000), target, rng.choice([2, 5, 10]),
                            rng.choice([1, 4, 10]), {"run": str(len(runs))}, host, boot))
    return runs


def check_fleet(source, runs, first_ms, end_ms):
    """Compares a range's report with the CPU clocks, and the time of each label with its run."""
    def moments(run):
        return range(max(run.start_ms, first_ms), min(run.end_ms, end_ms))

    covered = {}
    for run in runs:
        for task in run.tasks:
            covered.setdefault(task, set()).update(moments(run))
    clocks_ms = Counter()
    for task, times in covered.items():
        clocks_ms[str(task.pid)] += len(times.intersection(task.busy))
    sampled_ms = len(set().union(*map(moments, runs)))
    limits = ["--since", START + first_ms // 1000, "--until", START + end_ms // 1000]
    rows = {row["pid"]: row for row in report(source, "top", "--by", "pid", *limits)}
    if None in rows:  # Rollups drop the pids.
        clocks_ms = {None: sum(clocks_ms.values())}
    for pid, clock_ms in clocks_ms.items():
        row = rows.get(pid, {"weight": 0, "cores": 0})
        # Where two agents each cover another part of a second, their overlap is estimated.
        assert row["weight"] / 1e6 == pytest.approx(clock_ms, rel=0.02, abs=150), pid
        assert row["cores"] * sampled_ms == pytest.approx(row["weight"] / 1e6, rel=1e-4)
    for row in report(source, "top", "--by", "run", *limits):
        run = runs[int(row["run"])]
        alone = set(moments(run)).difference(*(moments(other) for other in runs if other is not run
                                               and other.boot == run.boot))
        assert len(alone) - 1 < row["weight"] / 1e6 / row["cores"] < len(moments(run)) + 1


@pytest.mark.parametrize("seed", SEEDS)
def test_random_agents_in_any_order_across_a_restart_and_a_rollup(start_collector, seed):
    rng = random.Random(seed)
    runs = random_fleet(rng)
    batches = [batch for run in runs for batch in run.batches(rng)]
    if seed % 2:
        rng.shuffle(batches)
    else:
        batches.sort(key=lambda batch: batch.fields["start"] + batch.fields["seconds"])
    options = [*KEEP_ALL, "--resolution", rng.choice(["1s", "10s"])]
    collector = start_collector(*options)
    deliver(collector, batches[:len(batches) // 2], waits=False)
    collector.stop()
    collector = start_collector(*options)
    deliver(collector, batches)
    collector.settle()

    assert_ledger(collector.store, batches)
    for first_ms, end_ms in (0, 60000), sorted(rng.sample(range(0, 60001, 10000), 2)):
        check_fleet(local(collector), runs, first_ms, end_ms)
    for host in "web", "db":
        times = set().union(*(range(run.start_ms, run.end_ms) for run in runs if run.host == host))
        assert collector.store.value("SELECT sum(watched) FROM coverage WHERE host = ?",
                                     host) == pytest.approx(len(times) / 1000)
    assert example_cores(collector) == pytest.approx(cores(local(collector)), abs=0.001)

    collector.stop()
    collector = start_collector("--retention", "none", "--rollup", "1m:2m", "--thin", "10:5m")
    wait_for(lambda: collector.store.column("SELECT DISTINCT duration FROM coverage") == [60])
    assert_ledger(collector.store, batches)
    check_fleet(local(collector), runs, 0, 60000)


@needs_clickhouse
def test_clickhouse_agrees(database, forwarder):  # noqa: F811
    rng = random.Random(100)
    runs = random_fleet(rng)
    batches = [batch for run in runs for batch in run.batches(rng)]
    collector = forwarder(*KEEP_ALL)
    for part in batches[::-2], batches[-2::-2]:
        deliver(collector, sorted(part, key=lambda batch: not batch.fields["last"]))
        forwarded(collector)
    for first_ms, end_ms in (0, 60000), (20000, 40000):
        check_fleet(database.source, runs, first_ms, end_ms)
    for words in [["top", "--label", "run=1"], ["outliers", "--by", "run"], ["top", "--by", "host"],
                  ["timeline", "--label", "run=2"]]:
        shared, own = (farstack(*words, *source) for source in (database.source, local(collector)))
        assert (shared.stdout, shared.stderr) == (own.stdout, own.stderr)
    (row,) = report(database.source, "sql",
                    (ROOT / "schema/clickhouse/examples/cores.sql").read_text())
    assert row["self_cores"] == pytest.approx(cores(local(collector)), abs=0.001)


@pytest.mark.parametrize("order", [1, -1], ids=["host first", "host last"])
@pytest.mark.parametrize("target", ["host", "/app", "processes"])
def test_work_that_begins_within_the_first_second_of_a_closer_look(collector, target, order):
    tasks = [Task(1, range(2700, 5200))]
    runs = [Run(tasks, 0, 9000, "host"), Run(tasks, 2600, 5300, target, 2)]
    store_runs(collector, *runs[::order])
    assert total_ms(collector) == pytest.approx(2500, abs=10)


@pytest.mark.parametrize("target", ["host", "/app"])
def test_processes_with_less_than_a_sample_count_once(collector, target):
    tasks = [Task(pid, range(pid * 10, pid * 10 + 5)) for pid in range(1, 900)]
    store_runs(collector, Run(tasks, 0, 10000, target, 20), Run(tasks, 0, 10000, "host", 5))
    assert total_ms(collector) == pytest.approx(899 * 5, rel=0.3)


def test_an_agent_without_privileges_leaves_the_kernel_to_the_other(collector):
    user, kernel = Task(1, range(0, 3000, 2)), Task(1, range(1, 3000, 2), in_kernel=True)
    store_runs(collector, Run([user], 0, 3000, flags=USER_ONLY),
               Run([user, kernel], 0, 3000, "host"))
    assert total_ms(collector) == pytest.approx(3000, abs=10)


@pytest.mark.parametrize("order", [1, -1], ids=["the look can", "the host's agent can"])
def test_only_one_agent_can_read_the_pid_in_a_container(collector, order):
    first, second = [Task(500, range(3000), inner=(9, 1)), Task(500, range(3000))][::order]
    store_runs(collector, Run([first], 0, 3000), Run([second], 0, 3000, "host"))
    assert total_ms(collector) == 3000


def test_waits_count_once(collector):
    tasks = [Task(1, range(5000))]
    store_runs(collector, Run(tasks, 1250, 3750, event="offcpu", period_ms=250),
               Run(tasks, 0, 5000, "host", event="offcpu", period_ms=1000))
    assert total_ms(collector) == 5000


@pytest.mark.parametrize("other", [{"event": "task-clock"}, {"boot": 8}, {"namespace": 6},
                                   {"host": "db"}], ids=str)
def test_other_events_and_other_processes_lose_nothing(collector, other):
    tasks, usual = [Task(1, range(3000))], {"target": "host", "namespace": 5}
    store_runs(collector, Run(tasks, 0, 3000, **usual), Run(tasks, 0, 3000, **usual | other))
    assert total_ms(collector) == 6000
    assert "surplus" not in farstack("top", *local(collector)).stderr


def test_what_cannot_be_compared_is_kept_with_a_warning(collector):
    tasks = [Task(1, range(5000))]
    store_runs(collector, Run(tasks, 0, 5000, boot=0), Run(tasks, 0, 5000, boot=0),
               Run(tasks, 0, 5000, boot=0, labels={"from": "file"}, fields={"imported": True}))
    assert total_ms(collector) == 15000
    assert collector.stderr.count("too old to say whether they see the same processes") == 1
    assert collector.stderr.count("an imported recording covers a time") == 1
    assert "an imported recording covers" in farstack("top", *local(collector)).stderr
    assert "imported" not in farstack("top", "--label", "from=file", *local(collector)).stderr


def test_a_time_that_repeats_after_the_clock_is_set_back_loses_nothing(collector):
    """The first run was dated by a clock that was ahead, and the second is after the step."""
    tasks, rng = [Task(1, range(5 * HOUR_MS, 5 * HOUR_MS + 5000))], random.Random(0)
    before, restart, again = (Run(tasks, start_ms, start_ms + 5000, "host").batches(rng)
                              for start_ms in (5 * HOUR_MS, 2 * HOUR_MS, 5 * HOUR_MS))
    deliver(collector, [*before, *restart, *again])
    assert total_ms(collector) == 10000


def test_claims_and_spans_expire_with_the_samples(start_collector):
    collector = start_collector(*KEEP_ALL)
    store_runs(collector, Run([Task(1, range(3000), labels={"pod": "a"})], 0, 3000))
    collector.stop()
    store = start_collector("--retention", "1h", "--rollup", "none", "--thin", "none").store
    wait_for(lambda: not store.rows("SELECT 1 FROM coverage"), "the samples to expire")
    assert store.rows("SELECT 1 FROM _claims UNION ALL SELECT 1 FROM _spans") == []


def test_an_agent_of_release_1_that_only_seemed_to_be_replaced(collector):
    tasks, rng = [Task(1, range(9000))], random.Random(0)
    old = Run(tasks, 0, 9000, "host", boot=0).batches(rng)
    deliver(collector, [*old[:2], *Run(tasks, 3000, 9000, "host").batches(rng), *old[2:]])
    assert total_ms(collector) == 9000


def test_claims_stop_listing_processes_once_the_agent_of_release_1_has_gone(collector):
    """Lists that differ from batch to batch would fill the host's 1,000 claims."""
    tasks = [Task(pid, range(pid * 1000, pid * 1000 + 500)) for pid in range(1, 60)]
    store_runs(collector, Run(tasks, 0, 4000, "host", boot=0),
               Run(tasks, 2000, 60000, "host", flush_s=1))
    assert total_ms(collector, f"time >= {START + 10}") == 50 * 500
    assert collector.store.value("SELECT count(*) FROM _claims") < 10


def test_the_batch_of_the_host_waits_for_a_closer_look(collector):
    tasks, rng = [Task(1, range(12000)), Task(2, range(12000))], random.Random(0)
    host = Run(tasks, 0, 12000, "host", flush_s=1, labels={"zone": "a"}).batches(rng)
    look = Run(tasks[:1], 3000, 9000, labels={"look": "1"}).batches(rng)
    deliver(collector, [*host[:3], look[0], *host[3:-1], *look[1:], host[-1]])
    assert total_ms(collector, "labels ->> 'look' = '1'") == 6000
    assert total_ms(collector, "labels ->> 'zone' = 'a'") == total_ms(collector) == 24000


def test_a_closer_look_that_comes_late_has_only_the_time_that_is_left(collector):
    tasks, source = [Task(1, range(0, 9000, 2))], local(collector)
    store_runs(collector, Run(tasks, 0, 6000, "host"), Run(tasks, 2000, 9000, labels={"look": "1"}),
               Run(tasks, 1000, 4000, labels={"look": "2"}))
    assert total_ms(collector) == 4500
    assert cores(source, "--label", "look=1") == pytest.approx(0.5)
    assert "surplus samples" in farstack("top", "--label", "look=2", *source).stderr


def test_runs_of_different_lengths_in_one_bucket_are_no_outliers(collector):
    tasks = [Task(1, range(0, 20000, 3))]
    bounds = [(300, 1500), (1700, 5900), (6000, 6900), (7100, 19700)]
    store_runs(collector, *(Run(tasks, *bound, period_ms=1, labels={"version": str(number)})
                            for number, bound in enumerate(bounds)))
    third, source = pytest.approx(1 / 3, abs=0.002), local(collector)
    for version in range(4):
        assert cores(source, "--label", f"version={version}") == third
        assert example_cores(collector, label="version", value=version) == third
    assert [cores(source), example_cores(collector, since=START + 10)] == [third, third]
    assert [(row["cores"], row["verdict"]) for row in report(source, "outliers", "--by", "version")
            ] == [(third, None)] * 4
    (row,) = report(source, "diff", "--base=--label version=0", "--to=--label version=2")
    assert (row["base_cores"], row["to_cores"], row["verdict"]) == (third, third, "noise")


def test_labels_of_processes_last_from_their_first_sample_to_their_last(collector):
    old = Task(1, [*range(0, 2000), *range(23000, 25000)], labels={"version": "1"})
    new = Task(2, range(25000, 28000, 2), labels={"version": "2"})
    store_runs(collector, Run([old, new], 0, 40000, "host"))
    rows = report(local(collector), "top", "--by", "version")
    assert {row["version"]: row["cores"] for row in rows} == {
        "1": pytest.approx(4 / 25, rel=0.001), "2": pytest.approx(0.5)}
    assert cores(local(collector), "--label", "version=2") == pytest.approx(0.5)


def test_hosts_that_take_turns_within_a_bucket(collector):
    tasks = [Task(1, range(0, 10000, 2))]
    store_runs(collector, Run(tasks, 0, 3000, host="a"), Run(tasks, 5000, 9000, host="b"))
    assert cores(local(collector)) == example_cores(collector) == pytest.approx(0.5)
    assert [row["cores"] for row in report(local(collector), "top", "--by", "host")] == [0.5, 0.5]


def test_a_half_rolled_bucket_counts_its_seconds_once(start_collector):
    tasks = [Task(1, range(0, 60000, 2))]
    collector = start_collector("--retention", "none", "--rollup", "1m:2m")
    store_runs(collector, Run(tasks, 0, 15000, host="a"), Run(tasks, 42000, 60000, host="a"))
    wait_for(lambda: collector.store.column("SELECT DISTINCT duration FROM coverage") == [60])
    collector.stop()
    collector = start_collector(*KEEP_ALL)
    deliver(collector, Run(tasks, 10000, 45000, host="b").batches(random.Random(1)))
    collector.settle()
    expected = pytest.approx((15 + 18 + 35) / 2 / 60, abs=0.001)
    assert cores(local(collector)) == expected
    assert example_cores(collector) == expected
