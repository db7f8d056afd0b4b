"""SQL and metrics over HTTP."""

import concurrent.futures
import contextlib
import http.client
import json
import select
import shutil
import socket
from pathlib import Path

import pytest

from harness import TIMEOUT_S, agent_summary, farstack, run, wait_for
from test_security import fetch
from wire import simple_batch

COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
ENDLESS = COUNTING + "SELECT count(*) FROM n"


def sql(collector, *arguments, **options):
    return farstack("sql", "--server", collector.url, *arguments, **options)


def post(collector, query, parameters=""):
    status, body = fetch(collector, None, "/api/v1/sql" + parameters, method="POST", body=query)
    return status, json.loads(body)


def query_processes(collector):
    return Path(f"/proc/{collector.pid}/task/{collector.pid}/children").read_text().split()


@pytest.mark.parametrize("form", ["table", "csv", "json"])
def test_sql_gives_the_same_as_on_the_directory(collector, connect, form):
    connect(collector).greet().submit(simple_batch(samples=3))
    collector.settle()
    arguments = ("--format", form, "-n", "2", "SELECT * FROM hot_stacks; SELECT 1 WHERE 0; "
                 + COUNTING + "SELECT i, 'é,\"' FROM n")
    remote = sql(collector, *arguments).stdout
    assert "caller;callee" in remote
    assert remote == farstack("sql", "--data", collector.store.path, *arguments).stdout


def test_sql_only_reads(collector, tmp_path):
    for query in ("DELETE FROM _hosts", f"ATTACH '{tmp_path}/new.db' AS other",
                  f"VACUUM INTO '{tmp_path}/new.db'", "CREATE TEMP TABLE t(a)",
                  "PRAGMA hard_heap_limit = 0", "SELECT 1; DROP VIEW hosts"):
        result = sql(collector, query, status=1)
        assert "read-only" in result.stderr and not result.stdout
    assert not (tmp_path / "new.db").exists()


@pytest.mark.parametrize("query, cause", [
    (COUNTING + "SELECT i FROM n", "more than 100000 rows"),
    (COUNTING + "SELECT zeroblob(1000000) FROM n", "larger than 32 MiB"),
    ("SELECT length(randomblob(900000000))", "16 MiB for one value"),
    (COUNTING + "SELECT " + ", ".join(f"zeroblob(9000000 + i + {k}) || ''" for k in range(40))
     + " FROM n", "256 MiB of memory"),
    ("SELECT * FROM absent", "no such table"),
    ("", "empty"),
    ("SELECT 1\0", "NUL"),
], ids=range(7))
def test_sql_past_a_limit_fails_whole(collector, query, cause):
    status, answer = post(collector, query)
    assert status == (422 if query else 400) and cause in answer["error"]
    assert post(collector, "SELECT 1 AS one") == (200, [{"one": 1}])


def test_endless_sql_is_stopped(start_collector):
    collector = start_collector("--sql-timeout", "200ms")
    assert "--sql-timeout" in sql(collector, ENDLESS, status=1).stderr
    assert query_processes(collector) == []


def test_busy_queries_hold_up_neither_ingest_nor_stopping(start_collector, connect):
    collector = start_collector("--sql-timeout", "5m")
    for _ in range(5):
        assert post(collector, "SELECT 1")[0] == 200
    assert post(collector, "SELECT 1", "?format=xml")[0] == 400
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        try:
            for _ in range(4):
                pool.submit(post, collector, ENDLESS)
            wait_for(lambda: len(query_processes(collector)) == 2)
            connect(collector).greet().submit(simple_batch(samples=3))
            assert collector.store.count() == 3
        finally:
            collector.stop()


def metrics(collector):
    status, body = fetch(collector, None, "/metrics")
    assert status == 200
    pairs = (line.split() for line in body.decode().splitlines() if not line.startswith("#"))
    return {name.removeprefix("farstack_"): float(value) for name, value in pairs}


def test_metrics_count_each_sample_once(collector, connect, workload):
    batch = simple_batch(samples=3)
    batch.fields["losses"] = [[0, batch.fields["start"], "ring_full", 5]]
    connection = connect(collector).greet()
    connection.submit(batch)
    connection.submit(batch)
    seen = metrics(collector)
    assert seen["agents_connected"] == 1
    assert seen['batches_total{outcome="stored"}'] == 1
    assert seen['batches_total{outcome="duplicate"}'] == 1
    assert (seen["samples_stored_total"], seen["samples_lost_total"]) == (3, 5)

    # This one is parked until its binaries have come.
    summary = agent_summary(collector.profile("--duration", "1s", "--", workload("spin.c")))
    wait_for(lambda: metrics(collector)["parked_batches"] == 0)
    seen = metrics(collector)
    assert seen['batches_total{outcome="parked"}'] >= 1
    assert seen["samples_stored_total"] + seen["samples_lost_total"] == 8 + summary.samples


def keep_alive(collector, cleanup):
    """Gives a function that asks for the metrics, on the same connection each time."""
    client = cleanup.enter_context(contextlib.closing(
        http.client.HTTPConnection(collector.url.removeprefix("http://"), timeout=TIMEOUT_S)))

    def ask():
        client.request("GET", "/metrics")
        assert b"farstack_" in client.getresponse().read()
        return client.sock
    return ask


def test_unfinished_requests_displace_only_each_other(collector, cleanup):
    ask = keep_alive(collector, cleanup)
    address = ask().getpeername()
    strangers = []
    for _ in range(160):
        strangers.append(cleanup.enter_context(socket.create_connection(address, TIMEOUT_S)))
        strangers[-1].sendall(b"POST /api/v1/sql HTTP/1.1\r\nContent-Length: 1000\r\n\r\nSELECT")
    wait_for(lambda: select.select(strangers, [], [], 0)[0] == strangers[:-128])
    ask()
    assert metrics(collector)["http_refusals_total"] == 160 - 128 + 1


def test_the_admitted_connection_that_asked_longest_ago_makes_room(collector, cleanup):
    clients = [keep_alive(collector, cleanup) for _ in range(129)]
    sockets = [ask() for ask in clients[:128]]
    clients[0]()
    clients[128]()
    assert wait_for(lambda: select.select(sockets, [], [], 0)[0]) == [sockets[1]]


def test_closed_connections_leave_room(collector):
    for _ in range(140):
        assert fetch(collector, None, "/healthz")[0] == 200
    assert metrics(collector)["http_refusals_total"] == 0


def test_refusals_are_all_counted_but_not_all_logged(collector):
    for _ in range(50):
        assert fetch(collector, None, "/metrics", {"Origin": "http://other.invalid"})[0] == 403
    assert metrics(collector)["http_refusals_total"] == 50
    assert collector.stderr.count("refused an HTTP request from 127.0.0.1") == 20
    assert collector.stderr.count("only counted") == 1


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_the_metrics(collector, tmp_path):
    (tmp_path / "metrics").write_bytes(fetch(collector, None, "/metrics")[1])
    with open(tmp_path / "metrics") as text:
        run("promtool", "check", "metrics", stdin=text)
