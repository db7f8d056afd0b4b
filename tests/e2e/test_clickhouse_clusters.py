"""A cluster whose layout or settings change gives right answers or none."""

import pytest

from clickhouse import CLUSTER, IS_DEBIAN, NODE, Cluster, User, needs_clickhouse, needs_current
from clickhouse_users import locked
from harness import farstack, wait_for
from planted import KEEP_ALL
from test_clickhouse import folded, forwarded, metrics, send
from wire import simple_batch

pytestmark = needs_clickhouse
REFUSAL = "has replicas with internal_replication"


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def options(cluster, interval="100ms"):
    return [*KEEP_ALL, "--clickhouse", cluster.url, "--clickhouse-cluster", CLUSTER,
            "--clickhouse-interval", interval]


def test_replicas_that_get_every_insert_each_give_the_whole_answer(cluster, start_collector):
    cluster.configure([cluster.shards])
    with cluster:
        collector = start_collector(*options(cluster))
        send(collector, simple_batch(1))
        forwarded(collector)
        first, second = cluster.shards
        second.kill()
        send(collector, simple_batch(2))
        wait_for(lambda: metrics(collector)["failing"], "the failure")
        assert folded("--clickhouse", first.url).startswith("worker;caller;callee ")
        second.start()
        wait_for(lambda: not metrics(collector)["failing"], "the recovery")
        forwarded(collector)
        for replica in cluster.shards:
            assert folded("--clickhouse", replica.url) == "worker;caller;callee 3\n"
        assert collector.stop().stderr.count("too old for farstack to check") == IS_DEBIAN


@needs_current
def test_a_later_replica_gets_no_empty_tables(cluster, start_collector):
    first, second = cluster.shards
    cluster.configure([[first]])
    with cluster:
        collector = start_collector(*options(cluster))
        send(collector, simple_batch(1))
        forwarded(collector)
        collector.stop()
        cluster.configure([[second, first]])
        cluster.restart()
        start_collector(*options(cluster)).wait_for_log(
            f"the replica 127.0.0.1:{second.tcp_port} lacks the samples")
        assert ["farstack"] not in second.query("SHOW DATABASES")
        assert folded("--clickhouse", first.url) == "worker;caller;callee 1\n"


@needs_current
def test_internal_replication_is_refused_before_anything_is_made(cluster, start_collector):
    cluster.configure([cluster.shards], internal_replication=True)
    with cluster:
        start_collector(*options(cluster)).wait_for_log(REFUSAL)
        assert ["farstack"] not in cluster.query("SHOW DATABASES")


@needs_current
def test_later_internal_replication_is_refused_until_it_is_undone(cluster, start_collector):
    source = "--clickhouse", cluster.url
    keeper = start_collector(*KEEP_ALL)
    send(keeper, simple_batch(1))
    keeper.settle()
    keeper.stop()
    cluster.configure([cluster.shards[:1]])
    with cluster:
        # It forwards only at its start and at its end, so it does not notice the servers' restart.
        collector = start_collector(*options(cluster, "1h"))
        forwarded(collector)
        assert folded(*source) == "worker;caller;callee 1\n"

        cluster.configure([cluster.shards], internal_replication=True)
        cluster.restart()
        for words in ["top"], ["status"], ["sql", "SELECT * FROM samples"]:
            assert REFUSAL in farstack(*words, *source, status=1).stderr
        send(collector, simple_batch(2))
        assert REFUSAL in collector.stop().stderr
        collector = start_collector(*options(cluster))
        wait_for(lambda: REFUSAL in farstack("status", "--server", collector.url).stderr)

        cluster.configure(internal_replication=True)
        cluster.restart()
        forwarded(collector)
        assert metrics(collector)["failing"] == 0
        assert folded(*source) == "worker;caller;callee 3\n"


@needs_current
def test_settings_that_only_the_nodes_have_are_refused(cluster, start_collector):
    with cluster:
        collector = start_collector(*options(cluster))
        send(collector, simple_batch(1))
        forwarded(collector)
        cluster.users = [User(NODE, {"offset": 1})]
        cluster.configure()
        cluster.restart()
        refused = farstack("top", "--clickhouse", cluster.url, status=1)
        assert "remove from it" in refused.stderr and "offset" in refused.stderr

        # Reports are right with this profile, but inserts could be lost.
        cluster.users = [User(NODE, {"final": 1} | locked(async_insert=1, wait_for_async_insert=0))]
        cluster.configure()
        cluster.restart()
        assert folded("--clickhouse", cluster.url) == "worker;caller;callee 1\n"
        send(collector, simple_batch(2))
        wait_for(lambda: "wait_for_async_insert" in farstack(
            "status", "--server", collector.url).stderr, "the refusal")

        # If all nodes share the profile, farstack's own values reach them.
        cluster.users = [User("default", {"limit": 1, "wait_for_async_insert": 0})]
        cluster.configure()
        cluster.restart()
        forwarded(collector)
        assert folded("--clickhouse", cluster.url) == "worker;caller;callee 3\n"
