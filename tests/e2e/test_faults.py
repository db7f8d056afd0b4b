"""Whatever breaks, stored + counted losses = sampled, and the databases stay sound.

What was sampled comes from the network's record and the agents' spools and last lines, never from
a collector. FARSTACK_TEST_SEED chooses other faults.
"""

import os
import random
import re
import signal
import time
from collections import Counter, defaultdict

import pytest
import zstandard

from cluster import AgentHost, CollectorHost, Network, deliver
from harness import AGENT, agent_summary, needs_root, run, wait_for
from wire import DUPLICATE, REFUSED, STORED, Message

pytestmark = needs_root
SEED = int(os.environ.get("FARSTACK_TEST_SEED", 1))
KILLS = 60


class Cluster:
    def __init__(self, cleanup, directory, target_pid, agent_count, collector_count):
        self.collectors = [CollectorHost(cleanup, directory / f"collector{i}")
                           for i in range(collector_count)]
        self.agents = [AgentHost(cleanup, directory / f"agent{i}", target_pid)
                       for i in range(agent_count)]
        self.network = cleanup.enter_context(Network())
        self.last_lines = defaultdict(list)
        for i, agent in enumerate(self.agents):  # Each prefers another collector.
            for j in range(collector_count):
                self.network.link(agent, self.collectors[(i + j) % collector_count])

    def start(self, *hosts):
        for host in hosts or self.collectors + self.agents:
            host.start()
            host.wait_until_up()

    def kill(self, host):
        assert host.process.returncode in (None, 0), host.process
        host.process.kill()
        if host in self.agents:
            if host.process.returncode == 0:
                self.last_lines[host.name].append(agent_summary(host.process))
            for batch_id, counts in host.spooled().items():
                self.network.witness(host, batch_id, counts)

    def stop(self, agent, status=0):
        agent.wait_until_up()
        self.last_lines[agent.name].append(agent_summary(agent.process.stop(status)))

    def wait_for_stored(self, agent, more=1):
        goal = self.network.answers[agent.name, STORED] + more
        wait_for(lambda: self.network.answers[agent.name, STORED] >= goal, "stored batches")

    def drain(self):
        """Stops the agents, and runs them again until their spools are empty."""
        def is_drained(agent):
            self.stop(agent)
            if not agent.spooled():
                return True
            agent.start()

        for collector in self.collectors:
            collector.wait_until_up()
        for agent in self.agents:
            wait_for(lambda: is_drained(agent), "an empty spool")
        for collector in self.collectors:
            collector.settle()

    def audit(self, agents_were_killed=False):
        """Returns the number of samples that were counted as lost."""
        self.drain()
        all_lost = 0
        for agent in self.agents:
            stored, lost = map(sum, zip(*(c.accounts(agent.name) for c in self.collectors)))
            sizes = self.network.sizes[agent.name]
            assert stored > 0 and stored + lost == sum(sizes.values())
            last_lines = self.last_lines[agent.name]
            if agents_were_killed:
                self.check_runs(sizes, last_lines)
            else:
                assert stored + lost == sum(line.samples for line in last_lines)
                assert lost == sum(line.lost for line in last_lines)
            all_lost += lost
        assert all(len(stores) == 1 for stores in self.network.destinations.values())
        for collector in self.collectors:
            collector.process.stop()
            assert collector.sql("PRAGMA integrity_check") == "ok"
        return all_lost

    @staticmethod
    def check_runs(sizes, last_lines):
        """No run has a gap in its batches, and those that reached their last line agree with it."""
        totals = Counter()
        for (run_id, sequence), size in sizes.items():
            assert sequence == 1 or (run_id, sequence - 1) in sizes
            totals[run_id] += size
        assert not Counter(line.samples for line in last_lines) - Counter(totals.values())


@pytest.fixture
def make_cluster(cleanup, tmp_path, start, workload):
    target = start(workload("spin.c"), 600_000)
    return lambda agents=1, collectors=1: Cluster(cleanup, tmp_path, target.pid, agents, collectors)


def unreliable(rng, faults):
    """Cuts frames short and loses acks, and counts that in faults."""
    def behaviour(kind, frame):
        if kind in (Message.BATCH, Message.ACK) and rng.random() < 0.15:
            faults["cut"] += 1
            return frame[:rng.randrange(1, len(frame))], True
        if kind == Message.ACK and rng.random() < 0.15:
            faults["lost ack"] += 1
            return b"", rng.random() < 0.5
        return deliver(kind, frame)
    return behaviour


def test_killing_either_side_on_a_bad_network(make_cluster):
    cluster, rng, faults = make_cluster(agents=3, collectors=2), random.Random(SEED), Counter()
    network = cluster.network
    cluster.start()
    network.behaviour = unreliable(random.Random(SEED), faults)
    while faults["kill"] < KILLS or not (faults["cut"] and faults["lost ack"]):
        victim = rng.choice(cluster.agents + cluster.collectors)
        moment = rng.choice(["any", "a batch is under way", "a stop is under way"])
        if moment == "any":
            time.sleep(rng.uniform(0, 0.3))
        elif moment == "a batch is under way":
            network.batch_passed.clear()
            network.batch_passed.wait(0.3)
        else:  # An agent then seals, writes, pins and sends a batch.
            victim.wait_until_up()
            victim.process.send_signal(signal.SIGTERM)
        time.sleep(rng.uniform(0, 0.1) * rng.random() ** 3)
        cluster.kill(victim)
        faults["kill"] += victim.process.returncode == -signal.SIGKILL
        victim.start()

    network.behaviour = deliver
    network.cut_all()
    cluster.audit(agents_were_killed=True)


def test_an_ack_that_goes_missing_on_a_live_connection(make_cluster):
    cluster = make_cluster()
    (agent,), network = cluster.agents, cluster.network

    def lose_one_ack(kind, frame):
        if kind != Message.ACK:
            return deliver(kind, frame)
        network.behaviour = deliver
        return b"", False

    network.behaviour = lose_one_ack
    agent.options = ["--duration", "300ms"]
    cluster.start()
    summary = agent_summary(agent.process.wait())
    assert network.answers[agent.name, DUPLICATE] >= 1 and not agent.spooled()
    cluster.collectors[0].settle()
    assert cluster.collectors[0].accounts(agent.name) == (summary.samples, 0)


def test_a_refused_batch_is_counted_under_its_own_id(make_cluster):
    cluster = make_cluster()
    (agent,), (collector,), network = cluster.agents, cluster.collectors, cluster.network

    def spoil_one_batch(kind, frame):
        if kind != Message.BATCH:
            return deliver(kind, frame)
        network.behaviour = deliver
        return frame.replace(zstandard.FRAME_HEADER, b"junk", 1), False

    network.behaviour = spoil_one_batch
    agent.options = ["--duration", "300ms"]
    cluster.start()
    samples, lost, *_ = agent_summary(agent.process.wait())
    collector.settle()
    assert network.answers[agent.name, REFUSED] == 1
    assert lost == min(network.sizes[agent.name].items())[1]
    assert collector.accounts(agent.name) == (samples - lost, lost)


def test_failing_over_leaves_an_unanswered_batch_to_its_own_collector(make_cluster):
    cluster = make_cluster(collectors=2)
    (agent,), (first, second), network = cluster.agents, cluster.collectors, cluster.network
    network.behaviour = lambda kind, frame: (b"" if kind == Message.ACK else frame, False)
    cluster.start()
    cluster.wait_for_stored(agent)
    unanswered = set(network.destinations)
    cluster.kill(first)
    network.behaviour = deliver
    wait_for(lambda: any(second.name in stores for stores in list(network.destinations.values())))
    assert unanswered <= set(agent.spooled())

    cluster.start(first)
    wait_for(lambda: network.answers[agent.name, DUPLICATE], "the agent's return")
    assert cluster.audit() == 0


def test_the_collectors_disk_fills(make_cluster):
    cluster = make_cluster()
    (agent,), (collector,) = cluster.agents, cluster.collectors
    cluster.start()
    cluster.wait_for_stored(agent)
    collector.settle()

    def is_refused():
        collector.fill_disk()  # Again, since the collector gains room by emptying its log.
        return re.search("cannot write to its database|No space left", agent.process.stderr)

    wait_for(is_refused)
    collector.free_disk()
    cluster.wait_for_stored(agent)
    assert cluster.audit() == 0


def test_the_agents_disk_fills(make_cluster):
    cluster = make_cluster()
    (agent,), (collector,) = cluster.agents, cluster.collectors
    cluster.start(agent)
    agent.fill_disk()
    agent.process.wait_for_log("No space left.*wait in memory")
    agent.free_disk()
    agent.process.wait_for_log("takes batches again")

    agent.fill_disk()  # Stopped now, it has room only for the count of what it holds.
    wait_for(lambda: agent.process.stderr.count("wait in memory") == 2)
    cluster.stop(agent, status=1)
    agent.fill_disk()
    cluster.start()
    assert cluster.audit() > 0
    assert collector.sql("SELECT DISTINCT reason FROM losses") == "spool_full"


def test_the_agents_disk_turns_read_only(make_cluster):
    cluster = make_cluster()
    (agent,), (collector,) = cluster.agents, cluster.collectors
    cluster.start(agent)
    unpinned = set(wait_for(agent.spooled))
    wait_for(lambda: run(*agent.enter, "mount", "-o", "remount,ro", agent.disk,
                         status=None).returncode == 0)
    cluster.start(collector)
    cluster.wait_for_stored(agent)
    assert not unpinned & set(cluster.network.destinations)
    run(*agent.enter, "mount", "-o", "remount,rw", agent.disk)
    assert cluster.audit() == 0


def test_an_agents_clock_is_wrong_and_jumps(make_cluster, tmp_path):
    if "libasan" in run("ldd", AGENT).stdout:
        pytest.skip("AddressSanitizer must be the first library, and so must faketime")
    cluster = make_cluster()
    (agent,), (collector,) = cluster.agents, cluster.collectors
    clock = tmp_path / "clock"

    def set_clock(offset):
        clock.with_suffix(".new").write_text(offset + "\n")
        clock.with_suffix(".new").replace(clock)

    library = run("faketime", "-m", "now", "printenv", "LD_PRELOAD").stdout.strip()
    agent.wrapper = ["env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={clock}",
                     "FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"]
    set_clock("+3h")
    cluster.start()
    cluster.wait_for_stored(agent, 2)
    collector.settle()
    assert float(collector.sql("SELECT clock_skew FROM hosts")) == pytest.approx(3 * 3600, abs=5)
    assert abs(int(collector.sql("SELECT max(time) FROM samples")) - time.time()) < 600
    set_clock("-2h")
    cluster.wait_for_stored(agent, 2)
    assert cluster.audit() == 0
