"""Whatever a ClickHouse user's grants and settings are, farstack works or says why it cannot."""

import json
import time

import pytest

from clickhouse import CLUSTER, IS_DEBIAN, Cluster, User, needs_clickhouse, needs_current
from clickhouse_users import AWKWARD, DEDUPLICATION, least_privileged, locked
from harness import FARSTACK, Collector, farstack, wait_for
from planted import KEEP_ALL
from test_clickhouse import folded, forwarded, send
from test_retention import DAY, aged, bulky_batch
from wire import simple_batch

pytestmark = needs_clickhouse
# Each limit is reached by a report of the fixture's samples.
LIMITS = {"max_rows_to_read": "read", "max_rows_to_group_by": "group_by",
          "max_result_rows": "result", "max_rows_in_set": "set"}
USERS = {user.name: user for user in [
    User("awkward", AWKWARD), User("readonly_1", {"readonly": 1}),
    User("readonly_2", {"readonly": 2}),
    User("readonly_1_with_nulls", {"readonly": 1, "join_use_nulls": 1}),
    User("readonly_1_with_final", {"readonly": 1, "final": 1}),
    User("locked_lossy", locked(async_insert=1, wait_for_async_insert=0)),
    User("locked_harmless", locked(async_insert=1, insert_deduplicate=1, mutations_sync=0, final=1,
                                   max_partition_size_to_drop=10**9)),
    User("locked_skipping", locked(wait_for_async_insert=0, skip_unavailable_shards=1)),
    *(User(limit, {limit: 100, f"{mode}_overflow_mode": "break"})
      for limit, mode in LIMITS.items())]
    if not (IS_DEBIAN and user.settings.keys() & {"constraints", "final"})}


class Fleet:
    """Two shards with 500 different stacks."""

    def __init__(self, cluster, home):
        self.cluster, self.home = cluster, home
        with Collector(home / "data", *self.writing_as("awkward")) as collector:
            send(collector, bulky_batch())
            forwarded(collector)
        self.folded = folded("--data", collector.store.path)

    def reading_as(self, name):
        return ["--clickhouse", self.cluster.url, *USERS[name].login(self.home)]

    def writing_as(self, name):
        return [*self.reading_as(name), "--clickhouse-cluster", CLUSTER,
                "--clickhouse-interval", "100ms"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    home = tmp_path_factory.mktemp("users")
    with Cluster(home, users=USERS.values()) as cluster:
        yield Fleet(cluster, home)


def serve(start, source):
    server = start(FARSTACK, "serve", *source, "--http", "127.0.0.1:0")
    return ["--server", server.wait_for_log(r"serving on (\S+)\n")[1]]


def select(source, query):
    return json.loads(farstack("sql", *source, "--format=json", query).stdout)


def test_reports_and_sql_work_with_readonly_1(fleet, start):
    source = fleet.reading_as("readonly_1")
    assert folded(*source) == fleet.folded
    assert select(source, "SELECT sum(count) AS n FROM samples") == [{"n": 500}]
    served = serve(start, source)
    assert folded(*served) == fleet.folded
    assert "give it readonly=2" in farstack("sql", *served, "SELECT 1", status=1).stderr


def test_reports_and_sql_work_with_readonly_2(fleet, start):
    source = fleet.reading_as("readonly_2")
    assert folded(*source) == fleet.folded
    assert select(source, "SELECT sum(count) AS n FROM samples") == [{"n": 500}]
    assert "read-only" in farstack("sql", *source, "DROP TABLE samples", status=1).stderr
    if IS_DEBIAN:
        assert "too old" in farstack("sql", *serve(start, source), "SELECT 1", status=1).stderr


@needs_current
def test_sql_with_readonly_2_does_no_more_than_with_readonly_1(fleet, start):
    served = serve(start, fleet.reading_as("readonly_2"))
    assert select(served, "-- file(\nSELECT count() AS n FROM samples, numbers(2) AS two "
                          "WHERE host != 'url(' AND host != 'SETTINGS ';") == [{"n": 1000}]
    assert select(served, "SELECT format('{}!', 'a') AS text") == [{"text": "a!"}]
    assert {"name": "samples"} in select(served, "SHOW TABLES")
    assert "nowhere" in farstack("sql", *served, "SELECT * FROM nowhere", status=1).stderr
    url = f"('{fleet.cluster.url}/ping', CSV, 'a String')"
    for query in ["DROP TABLE samples", "INSERT INTO _voided VALUES (1, 2)",
                  "CREATE TEMPORARY TABLE t (a UInt8)", "SELECT 1 SETTINGS max_result_rows = 0",
                  "SELECT * FROM (SELECT 1 settings max_execution_time = 0)",
                  f"SELECT * FROM url{url}", f"SELECT '\\'', * FROM `url` /* */ {url}",
                  f"DESCRIBE url{url}", "SELECT * FROM file('a.csv', CSV, 'a String')",
                  "SELECT * FROM eval('SELECT 1')"]:
        assert "read-only" in farstack("sql", *served, query, status=1).stderr, query


def test_a_setting_that_cannot_be_changed_is_named(fleet):
    refused = farstack("top", *fleet.reading_as("readonly_1_with_nulls"), status=1).stderr
    assert "join_use_nulls" in refused and "settings profile" in refused


@pytest.mark.parametrize("name, complaint", [
    ("readonly_2", "has readonly=2, but a collector has to write"),
    pytest.param("locked_lossy", "wait_for_async_insert=0 .* profile", marks=needs_current),
    pytest.param("locked_skipping", "skip_unavailable_shards.* profile", marks=needs_current),
])
def test_a_collector_refuses_a_user_whose_inserts_could_not_work(
        fleet, start_collector, name, complaint):
    start_collector(*fleet.writing_as(name)).wait_for_log(complaint)


@needs_current
@pytest.mark.parametrize("name, in_cluster",
                         [("locked_harmless", True), ("locked_skipping", False)])
def test_locked_settings_that_do_no_harm_are_accepted(fleet, start_collector, name, in_cluster):
    url = ["--clickhouse", f"{fleet.cluster.url}?database={name}"]
    source = [*url, *USERS[name].login(fleet.home)]
    collector = start_collector(*KEEP_ALL, *source, "--clickhouse-interval", "100ms",
                                *["--clickhouse-cluster", CLUSTER] * in_cluster)
    send(collector, simple_batch(1))
    forwarded(collector)
    assert folded(*source) == "worker;caller;callee 1\n"
    assert folded(*url, *USERS["readonly_1_with_final"].login(fleet.home)) == folded(*source)


@pytest.mark.parametrize("limit", LIMITS)
def test_a_report_that_reaches_a_limit_fails_and_is_not_cut_short(fleet, limit):
    assert "exceeded" in farstack("export", *fleet.reading_as(limit), status=1).stderr


def test_a_report_fails_without_one_shard(fleet):
    shard = fleet.cluster.shards[1]
    shard.kill()
    try:
        refused = farstack("export", *fleet.reading_as("awkward"), status=1)
    finally:
        shard.start()
    assert "error: ClickHouse at" in refused.stderr and not refused.stdout


@needs_current
@pytest.mark.parametrize("size", [1, 2], ids=["lone", "sharded"])
def test_the_documented_grants_suffice_to_drop_days_of_any_size(
        size, cleanup, start_collector, tmp_path):
    users = writer, reader, _ = least_privileged(in_cluster=size > 1)
    limit = "<max_partition_size_to_drop>1</max_partition_size_to_drop>"
    cluster = cleanup.enter_context(Cluster(tmp_path, size, DEDUPLICATION + limit, users))
    source = ["--clickhouse", cluster.url, *reader.login(tmp_path)]
    options = [*KEEP_ALL, "--clickhouse", cluster.url, *writer.login(tmp_path),
               "--clickhouse-interval", "100ms", *["--clickhouse-cluster", CLUSTER] * (size > 1)]
    collector = start_collector(*options)
    for batch in simple_batch(1), simple_batch(2), aged(simple_batch(4), 9 * DAY):
        send(collector, batch)
        forwarded(collector)
    collector.stop()
    cluster.query("INSERT INTO farstack._hosts (host, last_seen) "
                  f"VALUES ('retired', {int(time.time()) - 9 * DAY})")
    assert folded(*source) == "worker;caller;callee 7\n"

    collector = start_collector(*options, "--clickhouse-retention", "3d")
    wait_for(lambda: cluster.query("SELECT host FROM farstack.hosts") == [["by-hand"]], "expiry")
    assert folded(*source) == "worker;caller;callee 3\n"
    assert "warning" not in collector.stop().stderr
