"""Every report reads the same from ClickHouse as from the collector that forwarded to it.

The collector and the reports have only the documented grants, and awkward settings profiles.
"""

import json
from collections import Counter

import pytest

import planted
import stored_runtimes
from clickhouse import CLUSTER, Cluster, needs_clickhouse, needs_current
from clickhouse_users import DEDUPLICATION, least_privileged
from harness import ROOT, Collector, farstack
from planted import KEEP_ALL, RELEASE, START
from stored_runtimes import NO_PRIVILEGE, health, runtime

pytestmark = needs_clickhouse
VERSIONS = ["--base", "--label version=1", "--to", "--label version=2"]
ODD = "it's\\ a\n{db} --"


def add_repeats(cluster):
    """What failed attempts, further days and other collectors leave behind. None of it counts."""
    for table, column, value in [("_samples", "attempt", "2"), ("_coverage", "attempt", "2"),
                                 ("_losses", "attempt", "2"), ("_stacks", "day", "day + 1"),
                                 ("_locations", "day", "day + 1")]:
        names = [row[0] for row in cluster.query(f"DESCRIBE farstack.{table}")]
        values = ", ".join(value if name == column else name for name in names)
        for shard in cluster.shards:
            shard.query(f"INSERT INTO farstack.{table}_local "
                        f"SELECT {values} FROM farstack.{table}_local")
    cluster.query("INSERT INTO farstack._voided_local VALUES (0, 2)")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    home = tmp_path_factory.mktemp("fleet")
    users = writer, reader, _ = least_privileged()
    with Cluster(home, extra=DEDUPLICATION, users=users) as cluster, Collector(
            home / "data", *KEEP_ALL, "--clickhouse", cluster.url, "--clickhouse-cluster", CLUSTER,
            "--clickhouse-interval", "200ms", *writer.login(home)) as collector:
        planter = planted.fleet()
        planter.add({"main odd": 7}, host=ODD, labels={ODD: ODD}, thread=ODD, pid=7,
                    container="0123456789abcdef", time=START + 200, seconds=3)
        for _ in range(3):
            planter.add({"main huge": 1}, event="cycles", weight=2**63 - 1)
        planter.add({("main", planted.jit("a;b\nc")): 2}, time=START + 205, seconds=2)
        store = planter.send(collector)
        stored_runtimes.send(
            collector, *stored_runtimes.mixed_batches(host="app", start=START + 200, seconds=3),
            *(health(runtime(9, 1), runtime(5, problem=NO_PRIVILEGE, name="php", version=""),
                     host=host, start=START + 200, seconds=3) for host in ("db1", "db2")))
        assert "warning" not in collector.stderr
        collector.stop()
        add_repeats(cluster)
        yield store, cluster, ["--clickhouse", cluster.shards[1].url, *reader.login(home)]


@pytest.mark.parametrize("words", [
    ["top"], ["top", "--by", "host"], ["top", "--by", "zone", "--focus", "malloc"],
    ["top", "--by", "module", "--ignore", "^parse$"], ["top", "--by", "pid"],
    ["top", "--by", "state", "-e", "offcpu"], ["top", "-e", "cycles"],
    ["top", "--by", ODD, "--label", f"{ODD}={ODD}", "--host", ODD, "--thread", ODD],
    ["top", "--by", "exe"], ["top", "--by", f"host,{ODD},pid,function"],
    ["top", "--by", "zone,host,language,activity,module", "--frames", "runtime"],
    ["top", "--by", "service,function", "--sort", "total", "--callers", "marked"],
    ["top", "--container", "0123456789ab"], ["top", "--pid", "7,8"], ["top", "--label", "zone="],
    ["top", "--label", "zone=a", "--label", "zone=b", "--label", "version=2", "--comm", "server"],
    ["stacks", "--since", RELEASE + 5, "--until", RELEASE + 25, "--service", "shop.service"],
    ["top", "--state", "io"], ["callers", "malloc"], ["callers", "walk"], ["callees", "checksum"],
    ["lines"], ["timeline"], ["timeline", "validate", "--step", "20s", "--host", "web4"],
    ["diff", *VERSIONS], ["outliers"], ["outliers", "--by", "zone"],
    ["debuginfo", "list"], ["debuginfo", "missing"], ["status"],
    ["top", "--host", "web9"], ["top", "--label", "zone=c"], ["top", "--since", "1h"],
    ["top", "-e", "nothing"], ["callers", "mallc"], ["timeline", "--focus", "nothing"],
    ["export", "--format=folded"], ["export", "--format=svg"], ["export", "--format=html"],
], ids=lambda words: " ".join(map(str, words)))
def test_a_report_is_the_same(fleet, words):
    store, _, as_reader = fleet
    form = ["--format=json"] * (words[0] != "export")
    local, shared = [farstack(*words, *form, *source) for source in (
        ["--data", store.path], as_reader)]
    assert (shared.stdout, shared.stderr) == (local.stdout, local.stderr)


def select(source, query):
    return json.loads(farstack("sql", *source, "--format=json", query).stdout)


def read_view(source, view, columns):
    """Its first columns and their rows. Ids differ between sources, so frames stand for them."""
    rows = [dict(list(row.items())[:columns]) for row in select(source, f"SELECT * FROM {view}")]
    frames = {}
    if "stack_id" in rows[0]:
        for row in select(source, "SELECT * FROM stack_frames ORDER BY depth"):
            frames.setdefault(row["stack_id"], []).append(
                (row["function"], row["address"], row["line"]))
    sums = Counter()
    for row in rows:
        if frames:
            row["stack_id"] = tuple(frames[row["stack_id"]])
        key = tuple((name, round(value, 6) if isinstance(value, float) else value)
                    for name, value in row.items()
                    if view != "samples" or name not in ("count", "weight"))
        if view == "samples":  # ClickHouse has a row for each batch.
            for name in "count", "weight":
                sums[key, name] = min(sums[key, name] + row[name], 2**63 - 1)
        else:
            sums[key] += 1
    return list(rows[0]), sums


VIEWS = ["samples", "stacks", "stack_frames", "stack_functions", "hot_stacks", "hot_functions",
         "hosts", "coverage", "losses", "binaries", "events", "runtimes"]


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_the_same(fleet, view):
    store, _, as_reader = fleet
    columns = store.value("SELECT count(*) FROM pragma_table_info(?)", view)
    assert read_view(as_reader, view, columns) == read_view(["--data", store.path], view, columns)


@needs_current
def test_the_views_are_the_same_for_a_client_whose_joins_give_nulls(fleet):
    cluster = fleet[1]
    # As from the first release, this host has coverage but no spans. Its stack is missing.
    cluster.query("INSERT INTO farstack._coverage (event, host, time, watched_ms) "
                  "VALUES ('old', 'old', 1, 1000)")
    cluster.query("INSERT INTO farstack._samples (event, stack_id, count) VALUES ('old', 1, 1)")
    try:
        for view in *VIEWS, "spans":
            usual, with_nulls = (sorted(cluster.query(f"SELECT * FROM farstack.{view}",
                                                      join_use_nulls=value)) for value in (0, 1))
            assert with_nulls == usual != [], view
    finally:
        for shard in cluster.shards:
            for table in "_coverage_local", "_samples_local":
                shard.query(f"ALTER TABLE farstack.{table} DROP PARTITION 0")


FIRST_ROWS = {
    "callers": {"event": "cpu-clock", "caller": "parse", "sampled": 1620},
    "cores": {"function": "checksum", "self_cores": round(240 / 125, 3)},
    "labels": {"version": "2", "host": "web4", "cpu_seconds": 234},
    "lines": {"function": "malloc", "line": 3300, "cpu_seconds": 240},
    "runtime-lines": {"language": "python", "function": "Mill.turn", "line": 11, "sampled": 45},
    "trust": {"event": "offcpu", "complete": round(100 * 25200 / 25210, 2)},
}


@pytest.mark.parametrize("path", sorted(ROOT.glob("schema/clickhouse/examples/*.sql")),
                         ids=lambda path: path.stem)
def test_an_example_finds_what_was_planted(fleet, path):
    first = select(fleet[2], path.read_text())[0]
    assert {name: first[name] for name in FIRST_ROWS[path.stem]} == FIRST_ROWS[path.stem]
