"""Rollups that happen while forwarding is off lose nothing in ClickHouse, wherever they stop."""

import json
import time

import pytest

from clickhouse import needs_clickhouse
from harness import farstack, wait_for
from planted import KEEP_ALL
from test_clickhouse import cluster, database, forwarded, forwarder, send  # noqa: F401
from wire import Batch, simple_batch

pytestmark = needs_clickhouse
SHARDS = 1
HOUR = int(time.time()) // 3600 * 3600 - 3 * 3600
TOTALS = [
    "SELECT host, sum(count) AS a, sum(weight) AS b FROM samples GROUP BY host ORDER BY host",
    "SELECT host, sum(sampled) AS a, sum(watched) AS b FROM coverage GROUP BY host ORDER BY host",
    "SELECT host, sum(count) AS a FROM losses GROUP BY host ORDER BY host",
    "SELECT host, sampled, lost FROM hosts ORDER BY host",
    "SELECT function, self_count, total_count FROM hot_functions ORDER BY function",
    "SELECT folded, count, weight FROM hot_stacks ORDER BY folded",
]
REPORTS = [["top"], ["top", "--by", "host"], ["top", "--host", "h1"], ["top", "--comm", "server"],
           ["top", "--since", HOUR, "--until", HOUR + 3600], ["stacks"], ["callers", "f1"],
           ["timeline", "--step", "1h"]]


def batch_at(start, host, functions):
    """Has a sample for each pair of the functions, and one that was lost."""
    batch = Batch(host=host)
    addresses = [batch.function(f"f{number}") for number in range(functions)]
    for leaf in addresses:
        for caller in addresses:
            batch.add_chain([leaf, caller])
    batch.fields |= {"start": start, "losses": [[0, start, "ring_full", 1]]}
    return batch


def backlog(starts, hosts=2, functions=3):
    return [batch_at(start, f"h{host}", functions) for start in starts for host in range(hosts)]


def assert_same(database, collector, count):  # noqa: F811
    forwarded(collector)
    assert database.column("SELECT sum(count) FROM samples") == [count]
    for words in [*REPORTS, *(["sql", query] for query in TOTALS)]:
        shared, local = [json.loads(farstack(*words, "--format=json", *source).stdout)
                         for source in (database.source, ["--data", collector.store.path])]
        assert shared == local != [], words


@pytest.mark.parametrize("was_on", [False, True], ids=["never on", "turned off"])
@pytest.mark.parametrize("rollup, widths", [("1m:2m", [60]), ("1m:150m", [10, 60])],
                         ids=["all", "part"])
def test_a_backlog_is_rolled_up_while_forwarding_is_off(
        database, forwarder, start_collector, was_on, rollup, widths):  # noqa: F811
    collector = forwarder(*KEEP_ALL) if was_on else start_collector(*KEEP_ALL)
    send(collector, *backlog([HOUR + 20]))
    if was_on:
        forwarded(collector)
        database.proxy.is_down = True
    send(collector, *backlog([HOUR + 30, HOUR + 100, HOUR + 2 * 3600 + 20]))
    collector.kill()

    roller = start_collector("--rollup", rollup)
    of_buckets = "SELECT DISTINCT duration FROM coverage WHERE time < ? ORDER BY 1"
    wait_for(lambda: roller.store.column(of_buckets, HOUR + 3600) == [60]
             and roller.store.column(of_buckets, time.time()) == widths, "the rollup")
    roller.stop()
    database.proxy.is_down = False
    assert_same(database, forwarder(*KEEP_ALL), 4 * 2 * 9)


@pytest.mark.parametrize("then", [KEEP_ALL, ["--rollup", "1m:2m"]], ids=["stays", "goes on"])
def test_the_collector_is_killed_during_a_rollup(
        database, forwarder, start_collector, then):  # noqa: F811
    """The minute has more rows than one transaction rolls up. The hosts are watched for all of it,
    or else the number of cores would depend on how far the rollup has got."""
    database.proxy.is_down = True
    collector = forwarder(*KEEP_ALL)
    batches = backlog([HOUR, HOUR + 30], hosts=24, functions=60)
    for batch in batches:
        batch.fields["seconds"] = 30
    send(collector, *batches)
    collector.kill()
    roller = start_collector("--rollup", "1m:2m")
    wait_for(lambda: roller.store.rows("SELECT 1 FROM samples WHERE duration = 60 LIMIT 1"))
    roller.kill()
    database.proxy.is_down = False
    assert_same(database, forwarder(*then), 2 * 24 * 3600)


@pytest.mark.parametrize("start, duration", [
    (HOUR, 60), (HOUR + 40, 10), (HOUR // 86400 * 86400, 86400),
], ids=["wider", "later", "a whole day"])
def test_samples_count_without_coverage_of_their_bucket(
        database, forwarder, start, duration):  # noqa: F811
    """The first release could forward such samples."""
    collector = forwarder(*KEEP_ALL)
    batch = simple_batch(3)
    batch.fields["start"] = HOUR + 20
    send(collector, batch)
    forwarded(collector)
    database.copy_rows("_samples", time=start, hour=start // 3600, duration=duration)

    def count(*filters):
        return sum(int(line.split()[-1]) for line in
                   farstack("export", *database.source, *filters).stdout.splitlines())

    for series in [], ["--host", "by-hand"], ["--comm", "server"]:
        assert count(*series) == count(*series, "--since", HOUR + 25) == 6
        assert count(*series, "--since", HOUR + 45) == (3 if start + duration > HOUR + 45 else 0)
        assert count(*series, "--until", HOUR + 15) == (3 if start < HOUR + 15 else 0)
    steps = json.loads(farstack("timeline", "--format=json", *database.source).stdout)
    assert sum(step["total_count"] for step in steps) == 6


def test_what_was_thinned_before_forwarding_reads_the_same(
        database, forwarder, start_collector):  # noqa: F811
    thinner = start_collector("--rollup", "1m:2m", "--thin", "10:2m")
    send(thinner, *backlog([HOUR + 20, HOUR + 40], functions=60))
    wait_for(lambda: thinner.store.value("SELECT min(thinned) FROM samples") == 1, "thinning")
    thinner.stop()
    collector = forwarder(*KEEP_ALL)
    forwarded(collector)
    assert database.column("SELECT sum(count * thinned) FROM samples") == [2 * 2 * 3600]
    shared, local = [farstack("top", *source)
                     for source in (database.source, ["--data", collector.store.path])]
    assert "thinned" in shared.stderr
    assert (shared.stdout, shared.stderr) == (local.stdout, local.stderr)
