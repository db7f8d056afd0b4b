"""Every report reads the same from ClickHouse as from the collector that forwarded to it."""

import pytest

import planted
from clickhouse import CLUSTER, Cluster, needs_clickhouse
from harness import Collector, farstack
from planted import KEEP_ALL, RELEASE, START

pytestmark = needs_clickhouse
VERSIONS = ["--base", "--label version=1", "--to", "--label version=2"]
ODD = "it's\\ a\n{db} --"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    home = tmp_path_factory.mktemp("fleet")
    with Cluster(home) as cluster, Collector(
            home / "data", *KEEP_ALL, "--clickhouse", cluster.url, "--clickhouse-cluster", CLUSTER,
            "--clickhouse-interval", "200ms") as collector:
        planter = planted.fleet()
        planter.add({"main odd": 7}, host=ODD, labels={ODD: ODD}, thread=ODD, pid=7,
                    container="0123456789abcdef", time=START + 200, seconds=3)
        for _ in range(3):
            planter.add({"main huge": 1}, event="cycles", weight=2**63 - 1)
        store = planter.send(collector)
        assert "warning" not in collector.stderr
        yield store, cluster


@pytest.mark.parametrize("words", [
    ["top"], ["top", "--by", "host"], ["top", "--by", "zone", "--focus", "malloc"],
    ["top", "--by", "module", "--ignore", "^parse$"], ["top", "--by", "pid"],
    ["top", "--by", "state", "-e", "offcpu"], ["top", "-e", "cycles"],
    ["top", "--by", ODD, "--label", f"{ODD}={ODD}", "--host", ODD, "--thread", ODD],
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
    store, cluster = fleet
    json = ["--format=json"] * (words[0] != "export")
    local, shared = [farstack(*words, *json, *source) for source in (
        ["--data", store.path], ["--clickhouse", cluster.shards[1].url])]
    assert (shared.stdout, shared.stderr) == (local.stdout, local.stderr)
