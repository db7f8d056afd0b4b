"""Forwarding to ClickHouse: each sample counts once there, whatever fails on the way."""

import json
import re
import signal
import time
from pathlib import Path

import pytest

import wire
from clickhouse import (CLUSTER, PASSWORD, USER, Cluster, Proxy, needs_clickhouse, needs_debian,
                        reserve_port)
from debug_files import Stripped
from harness import AGENT, COLLECTOR, FARSTACK, ROOT, WORKLOADS, Collector, farstack, run, wait_for
from planted import KEEP_ALL
from test_import_arm64 import symfs, unpacked  # noqa: F401
from test_retention import DAY, aged, bulky_batch
from test_security import fetch
from wire import STORED, Batch, Connection, simple_batch

pytestmark = needs_clickhouse
HTTPS = """<https_port>{port}</https_port>
<openSSL><server>
  <certificateFile>{keys}/collector.pem</certificateFile>
  <privateKeyFile>{keys}/collector.key</privateKeyFile>
  <verificationMode>none</verificationMode>
</server></openSSL>"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, request):
    """It has two shards. A module that does not need them is faster if it sets SHARDS to 1."""
    size = getattr(request.module, "SHARDS", 2)
    with Cluster(tmp_path_factory.mktemp("cluster"), size) as cluster:
        yield cluster


class Database:
    """One test's share of the cluster. Its collectors reach it through the proxy."""

    def __init__(self, cluster, name, proxy):
        self.cluster, self.name, self.proxy = cluster, name, proxy
        self.source = ["--clickhouse", f"{cluster.url}?database={name}"]
        self.options = ["--clickhouse", f"{proxy.url}?database={name}",
                        "--clickhouse-cluster", CLUSTER, "--clickhouse-interval", "100ms"]

    def column(self, query):
        rows = json.loads(farstack("sql", *self.source, "--format=json", query).stdout)
        return [next(iter(row.values())) for row in rows]

    def count(self):
        """The samples, which the coverage must agree on."""
        (count,) = self.column("SELECT sum(count) FROM samples")
        assert self.column("SELECT sum(sampled) FROM coverage") == [count]
        return count

    def copy_rows(self, table, where="1", copies=1, **changes):
        """Copies rows within each shard, with SQL for some columns. `number` counts the copies."""
        name = f"{self.name}.{table}_local"
        columns = [row[0] for row in self.cluster.query(f"DESCRIBE {name}")]
        values = ", ".join(str(changes.get(column, column)) + f" AS new_{column}"
                           for column in columns)
        for shard in self.cluster.shards:
            shard.query(f"INSERT INTO {name} SELECT {values} FROM (SELECT * FROM {name} "
                        f"WHERE {where}) ARRAY JOIN range({copies}) AS number")

    def drop(self):
        for shard in self.cluster.shards:
            shard.query(f"DROP DATABASE IF EXISTS {self.name}")


@pytest.fixture
def database(cluster, request):
    with Proxy(cluster.shards[0]) as proxy:
        yield Database(cluster, re.sub(r"\W", "_", request.node.name), proxy)


@pytest.fixture
def forwarder(database, cleanup, tmp_path):
    """forwarder(*arguments, data=NAME) starts a collector that forwards to the database."""
    return lambda *arguments, data="data": cleanup.enter_context(
        Collector(tmp_path / data, *database.options, *arguments))


def send(collector, *batches):
    with Connection(collector.address) as agent:
        agent.greet()
        for batch in batches:
            assert agent.submit(batch) == STORED


def pending(collector):
    return json.loads(fetch(collector, None, "/api/v1/pending")[1])


def forwarded(*collectors):
    """Unlike `status --wait`, this sits out a failure."""
    for collector in collectors:
        collector.settle()
        wait_for(lambda: not any(pending(collector)[name]
                                 for name in ("unsent_parts", "failing_sends")), "forwarding")


def metrics(collector):
    text = fetch(collector, None, "/metrics")[1].decode()
    return {name: int(value)
            for name, value in re.findall(r"(?m)^farstack_forward_(\w+) (.*)", text)}


def folded(*source):
    return farstack("export", "--format=folded", *source).stdout


def test_a_fleet_equals_one_collector_though_a_collector_and_a_shard_die(
        database, forwarder, cleanup, tmp_path, unpacked, symfs):  # noqa: F811
    alone = cleanup.enter_context(Collector(tmp_path / "alone"))

    def load(collector, name, host):
        for target in collector, alone:
            run(AGENT, "--collector", target.address, "--host", host, "--symfs", symfs,
                "--kallsyms", unpacked / "kallsyms", "--import", unpacked / f"{name}.perf.data")

    def assert_same():
        forwarded(one, two)
        alone.settle()
        assert folded(*database.source) == folded("--data", alone.store.path) != ""
        assert database.count() == alone.store.count()

    one, two = forwarder(data="one"), forwarder(data="two")
    load(one, "leaf-fp", "a")
    load(two, "leaf-fp", "b")
    assert_same()
    of_host = "SELECT DISTINCT stack_id FROM samples WHERE host = '{}' ORDER BY stack_id".format
    assert database.column(of_host("a")) == database.column(of_host("b"))

    def interrupt(collector, name, host, intercept):
        """Returns what `intercept` does. Only forwarding meets the fault, and no agent."""
        results = []
        database.proxy.is_down = True
        load(collector, name, host)
        database.proxy.intercept = lambda relay: results.append(intercept(relay))
        database.proxy.is_down = False
        return wait_for(lambda: results, "the insert")[0]

    (status, _), _ = interrupt(one, "chain-dwarf", "c", lambda relay: (relay(), one.kill()))
    assert status == 200
    one = forwarder(data="one")
    assert_same()

    shard = database.cluster.shards[1]
    _, (status, _) = interrupt(two, "two-events", "d", lambda relay: (shard.kill(), relay()))
    shard.start()
    assert status != 200
    assert_same()
    assert database.column("SELECT sum(count) FROM _samples")[0] > database.count()


def test_an_insert_whose_answer_is_lost_counts_once(database, forwarder):
    database.proxy.intercept = lambda relay: relay()
    collector = forwarder()
    batch = simple_batch(3)
    batch.fields["losses"] = [[0, batch.fields["start"], "ring_full", 2]]
    send(collector, batch)
    collector.wait_for_log("works again")
    forwarded(collector)
    assert database.column("SELECT sum(count) FROM _samples") == [6]
    assert database.column("SELECT count FROM samples") == [3]
    assert database.column("SELECT count FROM losses") == [2]
    assert database.column("SELECT sampled FROM coverage") == [5]
    assert folded(*database.source) == "worker;caller;callee 3\n"


def test_rollups_and_retention_wait_out_an_outage(database, forwarder):
    collector = forwarder(*KEEP_ALL)
    send(collector, aged(simple_batch(8), DAY))  # Its going will show that upkeep has run.
    forwarded(collector)
    collector.stop()

    database.proxy.is_down = True
    collector = forwarder(*KEEP_ALL)
    send(collector, simple_batch(1), aged(simple_batch(2), 600), aged(simple_batch(4), 7200))
    collector.stop()
    collector = forwarder("--rollup", "1m:2m", "--retention", "50m",
                          "--clickhouse-retention", "none")
    collector.wait_for_log("samples are kept until they can be forwarded")
    collector.wait_for_log("--retention: dropped 8 samples")
    assert collector.store.rows("SELECT duration, sum(count) FROM samples GROUP BY 1") == [(10, 7)]
    assert metrics(collector) == {"backlog": 3, "failing": 1, "dropped_samples_total": 0}
    check = farstack("status", "--check", "--server", collector.url, status=1)
    assert "not reaching ClickHouse" in check.stderr and database.proxy.url in check.stderr

    database.proxy.is_down = False
    forwarded(collector)
    # The rollup resumes now, and may add to the backlog for a moment.
    wait_for(lambda: metrics(collector) == {"backlog": 0, "failing": 0, "dropped_samples_total": 0},
             "an empty backlog")
    farstack("status", "--check", "--server", collector.url)
    farstack("status", "--check", *database.source)
    wait_for(lambda: collector.store.rows("SELECT duration, count FROM samples ORDER BY time")
             == [(60, 2), (10, 1)], "the rollup and retention")
    forwarded(collector)
    assert database.count() == 15
    assert database.column("SELECT DISTINCT duration FROM samples") == [10]


def test_max_size_tells_what_it_drops_unsent(database, forwarder):
    database.proxy.is_down = True
    collector = forwarder("--max-size", "2M")
    send(collector, *(aged(bulky_batch(), age) for age in range(300, 0, -10)))
    collector.wait_for_log(r"--max-size: \d+ of those samples had not reached ClickHouse")
    collector.stop()

    database.proxy.is_down = False
    collector = forwarder()
    forwarded(collector)
    dropped = metrics(collector)["dropped_samples_total"]
    assert 0 < dropped == pending(collector)["dropped_unsent_samples"]
    assert database.column("SELECT sum(count) FROM samples") == [30 * 500 - dropped]
    status = farstack("status", "--server", collector.url).stdout.replace(",", "")
    assert re.search(rf"samples dropped before they were forwarded +{dropped}\b", status)


def test_forwarding_is_turned_on_late_and_off_and_on_again(database, forwarder, start_collector):
    def add_without_forwarding(count):
        keeper = start_collector(*KEEP_ALL)
        send(keeper, simple_batch(count), aged(simple_batch(count), 2 * DAY))
        keeper.stop()
        roller = start_collector()
        wait_for(lambda: not roller.store.count("duration = 10 AND time < ?", time.time() - DAY))
        roller.stop()

    for count, total in (1, 2), (10, 22):
        add_without_forwarding(count)
        collector = forwarder()
        forwarded(collector)
        assert database.count() == total
        assert folded(*database.source) == folded("--data", collector.store.path)
        collector.stop()


def test_what_is_rolled_up_while_forwarding_is_off_shows_in_reports(
        database, forwarder, start_collector):
    forwarder().stop()
    minute = int(time.time()) // 60 * 60 - 600
    batches = simple_batch(1), simple_batch(2)
    for batch, second in zip(batches, (20, 40)):
        batch.fields["start"] = minute + second
        batch.fields["losses"] = [[0, minute + second, "ring_full", 1]]
    keeper = start_collector(*KEEP_ALL)
    send(keeper, *batches)
    keeper.stop()
    roller = start_collector("--rollup", "1m:2m")
    wait_for(lambda: not roller.store.count("duration = 10"), "the rollup")
    roller.stop()

    collector = forwarder()
    forwarded(collector)
    local = "--data", collector.store.path
    assert folded(*database.source) == folded(*local) == "[unknown];caller;callee 3\n"
    assert database.column("SELECT DISTINCT time FROM losses") == [minute]
    timelines = [farstack("timeline", "--format=json", *source).stdout
                 for source in (database.source, local)]
    assert timelines[0] == timelines[1]


def test_an_emptied_database_is_filled_again(database, forwarder):
    one, two = forwarder(data="one"), forwarder(data="two")
    send(one, simple_batch(1, host="a"))
    send(two, simple_batch(2, host="b"))
    forwarded(one, two)
    one.stop()
    two.send_signal(signal.SIGSTOP)  # It sleeps until the other has made the tables again.
    try:
        database.drop()
        one = forwarder(data="one")
        one.wait_for_log("all that is stored is sent again")
    finally:
        two.send_signal(signal.SIGCONT)
    two.wait_for_log("all that is stored is sent again")
    wait_for(lambda: database.column("SELECT sum(count) FROM samples") == [3])
    forwarded(one, two)
    assert database.count() == 3
    assert folded(*database.source) == "worker;caller;callee 3\n"


def test_late_debuginfo_renames_and_worse_names_do_not_undo_it(database, forwarder, tmp_path):
    app = Stripped(tmp_path / "app")
    main = re.search(r"(\w+) T main", run("nm", app.full).stdout)[1]

    def sample(collector):
        batch, identity = Batch(), bytes.fromhex(app.id)
        binary = batch.binary(wire.KIND_ELF, identity, "/opt/layers", True)
        batch.add_chain([batch.address(binary, int(main, 16))])
        with Connection(collector.address) as agent:
            assert agent.greet().submit(batch) == STORED
            agent.wanted or agent.expect(wire.Message.WANT)
            assert not agent.upload(identity, app.program.read_bytes())
        forwarded(collector)

    one = forwarder(data="one")
    sample(one)
    assert re.fullmatch(r"worker;layers\+0x\w+ 1\n", folded(*database.source))
    farstack("debuginfo", "add", "--data", one.store.path, app.debug)
    forwarded(one)
    assert folded(*database.source) == "worker;main 1\n"
    sample(forwarder(data="two"))
    assert folded(*database.source) == "worker;main 2\n"
    assert database.column("SELECT leaf FROM stacks") == ["main"]
    assert database.column("SELECT state FROM binaries") == ["debuginfo"]

    listing = farstack("annotate", *database.source, "--asm", "--source-dir", WORKLOADS, "main")
    assert re.search(rf"; layers.c:\d+  \S.*\n.* 2 +\+{int(main, 16):#x}\n", listing.stdout)
    assert "ClickHouse holds no binaries" in listing.stderr


def test_retention_drops_whole_old_days(database, forwarder):
    collector = forwarder(*KEEP_ALL)
    send(collector, simple_batch(1), aged(simple_batch(2), 2 * DAY), aged(simple_batch(4), 5 * DAY))
    forwarded(collector)
    assert database.count() == 7
    collector.stop()

    collector = forwarder(*KEEP_ALL, "--clickhouse-retention", "3d")
    oldest = int(time.time()) // DAY - 3
    for table in "samples", "series", "stacks", "locations", "coverage":
        wait_for(lambda: database.column(f"SELECT min(day) FROM _{table}")[0] >= oldest, table)
    assert database.count() == 3
    assert folded(*database.source) == "worker;caller;callee 3\n"


def test_a_failure_to_drop_old_days_shows_until_it_ends(database, start_collector):
    def is_failing():
        return metrics(collector)["failing"]

    options = [*KEEP_ALL, "--clickhouse", f"{database.proxy.url}?database={database.name}",
               "--clickhouse-interval", "100ms"]
    collector = start_collector(*options)
    send(collector, aged(simple_batch(4), 5 * DAY))
    forwarded(collector)
    collector.stop()

    database.proxy.refuses = lambda body: b"DROP PARTITION" in body
    collector = start_collector(*options, "--clickhouse-retention", "3d")
    wait_for(is_failing, "the failure")
    send(collector, simple_batch(1))
    wait_for(lambda: not pending(collector)["unsent_parts"], "forwarding")
    assert database.count() == 5 and is_failing()
    check = farstack("status", "--check", "--server", collector.url, status=1)
    assert "dropping old days" in check.stderr

    database.proxy.refuses = lambda body: False
    wait_for(lambda: not is_failing(), "the expiry")
    assert database.count() == 1


@needs_debian
def test_a_lone_server_that_starts_late_is_reached_over_https(start_collector, cleanup, tmp_path):
    """The current ClickHouse of the other tests is built without HTTPS."""
    keys, secret = tmp_path / "keys", tmp_path / "secret"
    run(ROOT / "deploy/make-credentials", keys, "--collector", "127.0.0.1")
    port = cleanup.enter_context(reserve_port()).getsockname()[1]
    server = Cluster(tmp_path / "lone", 1, HTTPS.format(port=port, keys=keys), is_debian=True)
    secret.write_text(f"{USER}:{PASSWORD}\n")
    untrusting = ["--clickhouse", f"https://127.0.0.1:{port}", "--clickhouse-credentials", secret]
    source = [*untrusting, "--clickhouse-ca", keys / "ca.pem"]
    collector = start_collector(*source, "--clickhouse-interval", "100ms")
    send(collector, simple_batch(3))
    collector.wait_for_log("check that it runs")
    with server:
        forwarded(collector)
        assert folded(*source) == "worker;caller;callee 3\n"
        hot = farstack("sql", *source, "--format=json", "SELECT folded, count FROM hot_stacks")
        assert json.loads(hot.stdout) == [{"folded": "caller;callee", "count": 3}]
        assert "certificate" in farstack("top", *untrusting, status=1).stderr
        collector.stop()
        start_collector(*source, "--clickhouse-cluster", CLUSTER).wait_for_log("for one server")


def test_a_wrong_password_is_told_but_not_shown_and_needs_no_restart(database, forwarder, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text(f"{USER}:wrong-s3cret\n")
    collector = forwarder("--clickhouse-credentials", secret)
    send(collector, simple_batch(3))
    collector.wait_for_log("check --clickhouse-credentials")
    refused = farstack("top", *database.source, "--clickhouse-credentials", secret, status=1)
    assert "check --clickhouse-credentials" in refused.stderr
    status = farstack("status", "--server", collector.url)

    (tmp_path / "new").write_bytes(f"\ufeff# ours\r\n\r\n{USER}:{PASSWORD}\r\n".encode())
    (tmp_path / "new").rename(secret)
    forwarded(collector)
    assert database.count() == 3
    shown = [collector.stderr, refused.stderr, status.stdout, status.stderr, *database.proxy.paths,
             Path(f"/proc/{collector.pid}/cmdline").read_text()]
    assert "s3cret" not in "".join(shown)


@pytest.mark.parametrize("url, content, complaint", [
    ("http://me:s3cret@127.0.0.1:1", None, "in a file"),
    ("http://127.0.0.1:1?password=s3cret", None, "in a file"),
    ("127.0.0.1:1", None, "give a URL"),
    ("http://127.0.0.1:1?database=a-b", None, "letters, digits"),
    ("http://127.0.0.1:1", "s3cret\n", "USER:PASSWORD"),
    ("http://127.0.0.1:1", "me:s3cret\nyou:s3cret\n", "one line"),
])
def test_a_bad_address_stops_the_start(tmp_path, url, content, complaint):
    (tmp_path / "secret").write_text(content or "me:s3cret\n")
    result = run(COLLECTOR, "--data", tmp_path / "data", "--clickhouse", url,
                 "--clickhouse-credentials", tmp_path / "secret", status=None)
    assert result.returncode in (1, 2)
    assert complaint in result.stderr and "s3cret" not in result.stderr


def test_a_newer_schema_is_used_unless_it_shuts_older_releases_out(database, forwarder):
    def add_view(name):
        for shard in database.cluster.shards:
            shard.query(f"CREATE VIEW {database.name}.{name} AS SELECT 1")

    collector = forwarder()
    send(collector, simple_batch(3))
    forwarded(collector)
    collector.stop()
    add_view("_schema_999")
    add_view("_needs_schema_1")
    assert database.count() == 3
    add_view("_needs_schema_999")
    assert "upgrade farstack" in farstack("top", *database.source, status=1).stderr
    forwarder().wait_for_log("upgrade farstack; samples are kept")


def test_a_wrong_cluster_is_named_and_nothing_is_made(database, start_collector):
    start_collector(*database.source, "--clickhouse-cluster", "fleat").wait_for_log(
        "--clickhouse-cluster names none of the clusters")
    assert "no farstack tables" in farstack("top", *database.source, status=1).stderr


@pytest.fixture
def served(database, forwarder, start):
    """`farstack serve` on a database with three samples."""
    collector = forwarder()
    send(collector, simple_batch(3))
    forwarded(collector)
    collector.stop()
    server = start(FARSTACK, "serve", *database.source, "--http", "127.0.0.1:0")
    server.url = server.wait_for_log(r"serving on (\S+)\n")[1]
    return server


def test_sql_only_reads_the_database(database, served):
    for source in database.source, ["--server", served.url]:
        database.proxy.paths.clear()
        for query in [
                "DROP TABLE samples", "INSERT INTO _voided VALUES (1, 2)",
                "ALTER TABLE _samples_local DELETE WHERE 1", "SELECT 1 SETTINGS readonly = 0",
                f"SELECT * FROM url('{database.proxy.url}/', CSV, 'a String')",
                "SELECT * FROM file('a.csv', CSV, 'a String')",
                f"SELECT * FROM remote('127.0.0.1:{database.proxy.shard.tcp_port}', system.one)"]:
            assert "read-only" in farstack("sql", *source, query, status=1).stderr, query
        assert not database.proxy.paths
        assert "nowhere" in farstack("sql", *source, "SELECT * FROM nowhere", status=1).stderr
    assert database.count() == 3


def test_served_sql_limits_its_result_but_not_what_it_reads(database, served):
    database.cluster.query(f"INSERT INTO {database.name}._samples_local (count) "
                           "SELECT 1 FROM system.numbers LIMIT 200000")

    def sql(query, **options):
        return farstack("sql", "--server", served.url, "--format=csv", query, **options)

    assert sql("SELECT sum(count) AS n FROM samples").stdout.split() == ["n", "200003"]
    assert "max rows" in sql("SELECT count FROM samples", status=1).stderr
    assert "32 MiB" in sql(f"SELECT '{'x' * 1000}' FROM samples LIMIT 40000", status=1).stderr
