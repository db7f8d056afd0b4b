"""Today's collector migrates what each release left in ClickHouse, and loses nothing."""

import json
import lzma
import time

import pytest

from clickhouse import CLUSTER, Proxy, needs_clickhouse
from harness import farstack, wait_for
from planted import KEEP_ALL
from test_clickhouse import cluster, folded, forwarded, send  # noqa: F401
from test_fixtures import release  # noqa: F401
from wire import simple_batch

pytestmark = needs_clickhouse


class Restored:
    """A release's database, on one server or on two shards."""

    def __init__(self, servers, folder, name):
        stored = json.loads(lzma.decompress((folder / "clickhouse.json.xz").read_bytes()))[name]
        self.name, self.views, self.query = name, stored["views"], servers.query
        self.shards = servers.shards[:len(stored["shards"])]
        self.folded = (folder / "data.folded").read_text()
        self.source = ["--clickhouse", f"{servers.url}?database={name}"]
        self.options = [*KEEP_ALL, "--clickhouse-interval", "100ms",
                        *["--clickhouse-cluster", CLUSTER] * (len(self.shards) > 1)]
        for shard, statements in zip(self.shards, stored["shards"]):
            for statement in f"DROP DATABASE IF EXISTS {name}", *statements:
                shard.query(statement)

    def assert_whole(self):
        for view, stored in self.views.items():
            for shard in self.shards:
                columns = [row[0] for row in shard.query(f"DESCRIBE {self.name}.{view}")]
                assert columns[:len(stored["columns"])] == stored["columns"]
            rows = self.query(f"SELECT {', '.join(stored['columns'])} FROM {self.name}.{view}")
            assert sorted(rows) == sorted(stored["rows"]), view
        assert folded(*self.source) == self.folded
        assert self.query(f"SELECT * FROM {self.name}.events") == [
            ["cpu-clock:u", "nanoseconds", "sum"]]
        assert self.query(f"SELECT DISTINCT thinned FROM {self.name}.samples") == [["0"]]


@pytest.fixture(params=["lone", "sharded"])
def restored(request, cluster, release):  # noqa: F811
    return Restored(cluster, release, request.param)


def test_a_migration_keeps_every_view_and_report(restored, start_collector):
    assert folded(*restored.source) == restored.folded  # Reports need not wait for the migration.
    status = farstack("status", "--format=json", *restored.source).stdout
    collector = start_collector(*restored.source, *restored.options)
    collector.wait_for_log("now has schema")
    restored.assert_whole()
    assert farstack("status", "--format=json", *restored.source).stdout == status
    send(collector, simple_batch(3))
    forwarded(collector)
    assert folded(*restored.source, "--host", "by-hand") == "worker;caller;callee 3\n"


def test_an_older_release_can_still_insert(restored, start_collector):
    table = f"{restored.name}._samples"
    columns = ", ".join(row[0] for row in restored.query(f"DESCRIBE {table}"))
    rows = restored.shards[0].answer(f"SELECT * FROM {table}")
    total = f"SELECT sum(count), sum(thinned) FROM {restored.name}.samples"
    start_collector(*restored.source, *restored.options).wait_for_log("now has schema")
    [[count, _]] = restored.query(total)
    restored.query(f"INSERT INTO {table} ({columns}) FORMAT TabSeparated\n{rows}")
    assert restored.query(total) == [[str(2 * int(count)), "0"]]
    assert not restored.query(f"SHOW TABLES FROM {restored.name} LIKE '%needs_schema%'")


def test_a_host_of_an_older_release_has_not_finished(restored, start_collector):
    start_collector(*restored.source, *restored.options).wait_for_log("now has schema")
    restored.query(f"INSERT INTO {restored.name}._hosts (host, last_seen) "
                   f"VALUES ('older', {int(time.time())})")
    hosts = json.loads(farstack("status", "--format=json", *restored.source).stdout)["hosts"]
    assert [host["state"] for host in hosts if host["host"] == "older"] == ["ok"]


def test_a_migration_is_repeated_while_one_shard_lacks_a_view(restored, start_collector):
    """That is what a second collector leaves, if it is killed during the same migration."""
    for _ in range(2):
        collector = start_collector(*restored.source, *restored.options)
        collector.wait_for_log("now has schema")
        collector.stop()
        restored.assert_whole()
        restored.shards[-1].query(f"DROP TABLE {restored.name}.stacks")


def test_a_migration_can_be_cut_before_each_statement(
        cluster, release, start_collector):  # noqa: F811
    restored = Restored(cluster, release, "lone")
    tried, reports = set(), []

    def refuses(body):
        if body in tried or not body.lstrip().startswith((b"CREATE", b"ALTER", b"DROP")):
            return False
        tried.add(body)
        reports.append(farstack("export", *restored.source, status=None).stdout)
        return True

    with Proxy(cluster.shards[0]) as proxy:
        proxy.refuses = refuses
        collector = start_collector("--clickhouse", f"{proxy.url}?database=lone", *restored.options)
        while "works again" not in collector.stderr:
            cuts = len(tried)
            wait_for(lambda: len(tried) > cuts or "works again" in collector.stderr, "a cut")
        collector.stop()
    assert len(reports) > 10 and set(reports) == {restored.folded}
    restored.assert_whole()
