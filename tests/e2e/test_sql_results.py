"""The results of a user's SQL, which must be the same over SQLite and ClickHouse."""

import json
import signal
import types

import pytest

from clickhouse import Cluster, needs_clickhouse
from harness import FARSTACK, Collector, Process, farstack, wait_for
from test_clickhouse import forwarded, send
from test_http import COUNTING, post, query_processes
from test_query_queue import send_sql
from wire import simple_batch

pytestmark = needs_clickhouse
MANY = 210_000


@pytest.fixture(scope="module", name="stores")
def stores_fixture(tmp_path_factory):
    home = tmp_path_factory.mktemp("sql")
    with Cluster(home, size=1) as cluster, Collector(
            home / "data", "--clickhouse", cluster.url, "--clickhouse-interval", "100ms") as local:
        send(local, simple_batch(3))
        forwarded(local)
        with Process(FARSTACK, "serve", "--clickhouse", cluster.url,
                     "--http", "127.0.0.1:0") as served:
            served.url = served.wait_for_log(r"serving on (\S+)\n")[1]
            yield {
                "sqlite": types.SimpleNamespace(
                    server=local, source=["--data", local.store.path],
                    numbers=f"({COUNTING}SELECT i FROM n LIMIT {MANY})"),
                "clickhouse": types.SimpleNamespace(
                    server=served, source=["--clickhouse", cluster.url], cluster=cluster,
                    numbers=f"(SELECT number + 1 AS i FROM system.numbers LIMIT {MANY})")}


@pytest.fixture(params=["sqlite", "clickhouse"], name="store")
def store_fixture(stores, request):
    return stores[request.param]


def everywhere(store, *arguments, **options):
    """Runs the command directly and on the server, which must print the same."""
    direct = farstack(*arguments, *store.source, **options)
    remote = farstack(*arguments, "--server", store.server.url, **options)
    assert (remote.stdout, remote.stderr) == (direct.stdout, direct.stderr)
    return direct


def tables(store, query, parameters=""):
    status, body = post(store.server, query, "?shape=table" + parameters)
    assert status == 200, body
    return body


def test_each_statement_has_its_columns_and_rows(store):
    query = ("SELECT 'a;b' AS `2`, 5 AS `1` /* ; */; -- ;\n"
             "SELECT host FROM hosts WHERE host = ''';';; -- end")
    expected = [{"columns": ["2", "1"], "rows": [["a;b", 5]]}, {"columns": ["host"], "rows": []}]
    assert tables(store, query) == expected
    assert json.loads(everywhere(store, "sql", "--shape=table", query).stdout) == expected
    assert everywhere(store, "sql", "--format=csv", query).stdout == '2,1\n"a;b",5\n\nhost\n'
    assert everywhere(store, "sql", "--format=json", query).stdout == '[{"2": "a;b", "1": 5}]\n[]\n'
    assert tables(store, query, "&statement=2") == expected[1:]
    assert "only 2" in everywhere(store, "sql", "--statement=3", query, status=2).stderr


def test_columns_of_one_name_stay_apart(stores):
    store, query = stores["sqlite"], "SELECT * FROM stack_frames JOIN stacks USING (stack_id)"
    (table,) = tables(store, query)
    assert sorted([value for name, value in zip(table["columns"], row) if name == "depth"]
                  for row in table["rows"]) == [[0, 2], [1, 2]]
    assert "--shape table" in everywhere(store, "sql", "--format=json", query).stderr


@pytest.mark.parametrize("report", ["top", "status"])
def test_reports_have_the_table_shape(store, report):
    objects = json.loads(farstack(report, *store.source, "--format=json").stdout)
    shaped = json.loads(farstack(report, "--server", store.server.url, "--shape=table").stdout)
    rows = {table.get("name"): [dict(zip(table["columns"], row)) for row in table["rows"]]
            for table in shaped}
    if report == "top":
        assert rows == {None: objects}
    else:
        assert list(rows) == list(objects) and rows["stacks"] == objects["stacks"] != []


def test_a_large_result_is_cut_sorted_or_given_whole(store):
    query = f"SELECT i FROM {store.numbers}"
    (first,) = tables(store, query, "&preview=1")
    assert first["is_cut"] and len(first["rows"]) == 100_000
    (last,) = tables(store, query, "&preview=1&order-by=-1")
    assert last["is_cut"] and last["rows"] == [[MANY - i] for i in range(100_000)]
    (whole,) = tables(store, query, "&all-rows=1")
    assert "is_cut" not in whole and len(whole["rows"]) == MANY
    (wide,) = tables(store, f"SELECT '{'x' * 5000}' AS x FROM {store.numbers} LIMIT 4000",
                     "&preview=1")
    assert wide["is_cut"] and 3000 < len(wide["rows"]) < 4000
    assert "no column 2" in post(store.server, "SELECT 1", "?order-by=2")[1]["error"]


def test_an_unknown_name_gets_the_known_ones(store):
    message = everywhere(store, "sql", "SELECT nosuch FROM stacks", status=1).stderr
    assert "nosuch" in message and "stacks has stack_id, depth, leaf, folded" in message
    status, body = post(store.server, "SELECT 1; SELECT * FROM nowhere", "?preview=1")
    assert status == 422 and body["error"].startswith("statement 2: ")
    assert "hot_functions, hot_stacks" in body["error"] and ", _" not in body["error"]


def test_a_preview_that_fails_midway_shows_no_rows(stores):
    query = (f"SELECT '{'x' * 60}' AS x, throwIf(number = 70000) AS failure "
             "FROM system.numbers LIMIT 200000")
    status, body = post(stores["clickhouse"].server, query, "?preview=1")
    assert status == 422 and "throwIf" in body["error"]


@pytest.mark.parametrize("way", ["hangup", "interrupt"])
def test_clickhouse_stops_a_query_whose_client_has_left(stores, cleanup, start, way):
    store = stores["clickhouse"]
    query = f"SELECT sum(sleepEachRow(0.00001)) AS {way} FROM system.numbers"

    def is_running():
        return store.cluster.query("SELECT 1 FROM system.processes "
                                   f"WHERE query LIKE 'SELECT sum(%{way}%'") != []

    client = (send_sql(cleanup, store.server, query) if way == "hangup" else
              start(FARSTACK, "sql", *store.source, query,
                    preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)))
    wait_for(is_running, "the query's start")
    if way == "hangup":
        client.close()
    else:
        client.send_signal(signal.SIGINT)
        client.wait(status=-signal.SIGINT)
    wait_for(lambda: not is_running() and not query_processes(store.server), "the query's end")
