"""The SQL console in a browser."""

import json

import pytest

from harness import Collector, wait_for
from test_clickhouse import send
from test_http import COUNTING, ENDLESS, query_processes, sql
from wire import simple_batch

READ_TABLES = """return [...document.querySelectorAll('#result table')].map((table) =>
    [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent)))"""
LAST_VISIBLE_ROW = """const box = arguments[0].getBoundingClientRect();
    return document.elementFromPoint(box.left + 20, box.bottom - 20).closest('tr')?.textContent"""


@pytest.fixture(scope="module", name="server")
def server_fixture(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("sql"), "--sql-timeout", "5m") as collector:
        send(collector, simple_batch(3))
        collector.settle()
        yield collector


def tables(page):
    return page.driver.execute_script(READ_TABLES)


def download(page, name, within="#result"):
    page.click("Download " + name.rpartition(".")[2].upper(), within)
    path = page.downloads / name
    wait_for(lambda: path.exists() and path.stat().st_size, name)
    text = path.read_bytes().decode()
    path.unlink()
    return text


def test_each_statement_shows_its_own_columns(page, server):
    page.open(server.url, view="sql", sql="SELECT 1 AS a, 2 AS a, 'x' AS `9`, 9007199254740993 AS "
                                          "`3`; SELECT host FROM hosts WHERE 0")
    assert tables(page) == [[["a", "a", "9", "3"], ["1", "2", "x", "9007199254740993"]], [["host"]]]
    assert json.loads(download(page, "query-1.json")) == [
        {"columns": ["a", "a", "9", "3"], "rows": [[1, 2, "x", 9007199254740993]]}]
    page.open(server.url, view="sql", sql="SELECT nosuch FROM stacks")
    assert "stacks has stack_id, depth" in page.text("#result .error")


def test_a_download_is_what_the_command_prints(page, server):
    query = ("SELECT column1 AS `=v` FROM (VALUES ('=1+1'), (-3), (NULL), (''), ('a,\"b\"'), "
             "('-x'), (2.5), ('@é;' || char(10)), (char(9) || 'tab'))")
    page.open(server.url, view="sql", sql=query)
    assert download(page, "query.csv") == sql(server, "--format=csv", query).stdout
    for order in "1", "-1":
        page.click("=v")
        printed = sql(server, "--format=csv", f"--order-by={order}", query).stdout
        assert download(page, "query.csv") == printed and "\n'=1+1\n" in printed


@pytest.mark.parametrize("count, caption", [(25_000, "25,000 rows"),
                                            (100_050, "The first 100,000 rows")])
def test_all_rows_are_sorted_and_downloaded(page, server, count, caption):
    page.open(server.url, view="sql", sql=f"{COUNTING}SELECT i FROM n LIMIT {count}")
    assert page.text(".statement .caption").startswith(caption)
    page.click("i", "#result")
    assert tables(page)[0][1] == [str(count)] and len(tables(page)[0]) < 1000
    scroller = page.find("#result .table")
    page.driver.execute_script("arguments[0].scrollIntoView(); arguments[0].scrollTop = 1e8",
                               scroller)
    page.settle()
    assert page.driver.execute_script(LAST_VISIBLE_ROW, scroller) == str(max(1, count - 99_999))
    assert download(page, "query.csv").split() == ["i", *map(str, range(count, 0, -1))]


def test_run_replaces_a_running_query_and_cancel_ends_it(page, server):
    page.load(server.url, view="sql", sql=ENDLESS)
    for _ in range(4):
        earlier = wait_for(lambda: query_processes(server), "the query")
        page.find("#query .primary").click()
        wait_for(lambda: not set(earlier) & set(query_processes(server)), "its replacement")
    assert page.text("#query .progress").startswith("Running")
    page.click("Cancel")
    assert "cancelled" in page.text("#result .message")
    page.click("Fleet")
    page.click("SQL")
    wait_for(lambda: not query_processes(server), "the query's end")
    assert not page.all("#query .progress")[0].is_displayed()


def test_an_example_keeps_the_draft(page, server):
    page.open(server.url, view="sql")
    page.type("SELECT 'unfinished", into="textarea")
    for example in page.all("#examples button")[:2]:
        example.click()
        page.settle()
    assert page.find("textarea").get_property("value") == page.state["sql"]
    page.driver.refresh()
    page.settle()
    assert page.text("#drafts button") == "SELECT 'unfinished"
    page.click("SELECT 'unfinished")
    assert page.find("textarea").get_property("value") == "SELECT 'unfinished"
