"""What forwarding to ClickHouse costs, and how fast reports are over 100 million rows there."""

import json
import time
from statistics import median

import queries
import splicing
from bench import Bench, Detail, Results, require
from clickhouse import CLUSTER, SERVER, Cluster, Proxy
from harness import FARSTACK, Collector, Store, farstack, wait_for
from replay import KEEP_ALL
from usage import MICRO, own_cpu_s, run_for_cost, status_mib

COPIES = 10


def _servers_cpu_s(cluster: Cluster) -> float:
    return sum(own_cpu_s(shard.process.pid) for shard in cluster.shards)


def _number(cluster: Cluster, sql: str) -> int:
    """The sum over the shards."""
    return sum(int(shard.query(sql)[0][0]) for shard in cluster.shards)


def _wait_for_merges(cluster: Cluster) -> None:
    wait_for(lambda: _number(cluster, "SELECT count() FROM system.merges") == 0, "merges to end")


def _disk_bytes(cluster: Cluster, tables: str) -> int:
    return _number(cluster, "SELECT sum(bytes_on_disk) FROM system.parts "
                            f"WHERE database = 'farstack' AND active AND match(table, '{tables}')")


def _forward(store: Store, cluster: Cluster) -> Detail:
    servers_s, started = _servers_cpu_s(cluster), time.monotonic()
    with Proxy(cluster.shards[0]) as proxy, Collector(
            store.path, *KEEP_ALL, "--clickhouse", proxy.url, "--clickhouse-cluster",
            CLUSTER) as collector:
        collector.settle()
        elapsed_s, collector_s = time.monotonic() - started, own_cpu_s(collector.pid)
        memory_mib = status_mib(collector.pid, "VmHWM")
    _wait_for_merges(cluster)
    rows = _number(cluster, "SELECT count() FROM farstack._samples_local")
    require(_number(cluster, "SELECT sum(count) FROM farstack._samples_local")
            == store.value("SELECT sum(count) FROM samples"), "not every sample was forwarded")
    return Detail(f"Forwarding to ClickHouse {cluster.query('SELECT version()')[0][0]}", {
        "rows": rows, "rows a second": rows / elapsed_s,
        "collector, µs a row": MICRO * collector_s / rows, "its peak, MiB": memory_mib,
        "ClickHouse, µs a row": MICRO * (_servers_cpu_s(cluster) - servers_s) / rows,
        "bytes sent a row": proxy.received_bytes / rows,
        "disk a row: samples": _disk_bytes(cluster, "^_samples") / rows,
        "the rest": _disk_bytes(cluster, "^_(stacks|locations|series|coverage)") / rows})


def _multiply(cluster: Cluster) -> None:
    """Gives each host's rows to further hosts, whose names end in the number of the copy."""
    for shard in cluster.shards:
        for table in "_samples_local", "_coverage_local", "_series_local":
            columns = [row[0] for row in shard.query(f"DESCRIBE farstack.{table}")]
            for copy in range(1, COPIES):
                values = [f"concat(host, '-{copy}')" if name == "host" else name
                          for name in columns]
                shard.query(f"INSERT INTO farstack.{table} SELECT {', '.join(values)} "
                            f"FROM farstack.{table} WHERE position(host, '-') = 0")
    _wait_for_merges(cluster)


def _reports(rows: int, function: str) -> dict[str, list[str]]:
    tenth = splicing.START + splicing.seconds_for(rows) // 10
    return {
        "`top`": ["top"], "flame graph": ["export", "--format=svg"],
        "`top`, a tenth of the time": ["top", f"--until={tenth}"],
        "`top --service`, a quarter": ["top", "--service=service0"],
        "`top --host`": ["top", "--host=host0"], "`top --by host`": ["top", "--by=host"],
        "`timeline` of a function": ["timeline", function]}


def forwarding(bench: Bench) -> Results:
    require(SERVER, "ClickHouse is not installed; run tests/run deps")
    rows = queries.QUICK_ROWS if bench.quick else queries.ROWS
    with bench.directory() as directory, Cluster(directory) as cluster:
        store = Store(directory / "data")
        queries.grow_fleet(bench, store.path, rows)
        yield _forward(store, cluster)
        _multiply(cluster)

        local, shared = ["--data", store.path], ["--clickhouse", cluster.url]
        hottest = [json.loads(farstack("top", "-n1", "--format=json", *source).stdout)[0]
                   for source in (local, shared)]
        require(hottest[1]["self_weight"] == COPIES * hottest[0]["self_weight"],
                "ClickHouse and SQLite differ on the hottest function")
        for title, words in _reports(rows, hottest[0]["function"]).items():
            servers_s = _servers_cpu_s(cluster)
            costs = [run_for_cost(FARSTACK, *words, *shared) for _ in range(bench.repeats)]
            yield Detail(f"Reports over {COPIES * rows:,} rows in ClickHouse, in seconds", {
                "report": title, "elapsed": median(cost.wall_s for cost in costs),
                "ClickHouse's CPU": (_servers_cpu_s(cluster) - servers_s) / bench.repeats,
                "farstack's CPU": median(cost.cpu_s for cost in costs),
                "SQLite, elapsed, with a tenth of the hosts":
                    run_for_cost(FARSTACK, *words, *local).wall_s})
