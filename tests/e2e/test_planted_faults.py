"""Three real agents watch a service with three planted faults, and each fault is found."""

import contextlib
import json

import pytest

from browser import Browser
from harness import Collector, Process, farstack, wait_for

REGRESSION, OUTLIER, OUTLIER_FUNCTION, LOCK = "validate", "shop3", "compact", "lock_inventory"
HOSTS = ["shop1", "shop2", OUTLIER]
SAMPLES_A_RUN = 250


@pytest.fixture(scope="module")
def fleet(workload, tmp_path_factory):
    """The collector, after version 1 and then version 2 have run on every host."""
    shop = workload("shop.c")
    with Collector(tmp_path_factory.mktemp("fleet"), "--resolution", "1s") as collector:
        for version, validate_ms in (1, 1), (2, 8):
            with contextlib.ExitStack() as stack:
                agents = [stack.enter_context(Process(*collector.agent_argv(
                    "-F", "1999", "-e", "cpu-clock", "-e", "offcpu", "--host", host,
                    "--label", f"version={version}", "--flush-interval", "1s", "--",
                    shop, 6, validate_ms, 9 * (host == OUTLIER), 50))) for host in HOSTS]
                wait_for(lambda: all(collector.store.count(
                    "event = 'cpu-clock' AND host = ? AND labels ->> 'version' = ?",
                    host, str(version)) >= SAMPLES_A_RUN for host in HOSTS))
                for agent in agents:
                    agent.stop(None)
        collector.settle()
        yield collector


@pytest.fixture(params=["--data", "--server"])
def ask(request, fleet):
    source = fleet.store.path if request.param == "--data" else fleet.url
    return lambda *words: json.loads(
        farstack(*words, request.param, source, "--format", "json").stdout)


def test_the_command_line_finds_the_regression(ask):
    worst, *others = ask("diff", "--base", "--label version=1", "--to", "--label version=2")
    assert (worst["function"], worst["verdict"], worst["share_verdict"]) == (
        REGRESSION, "grew", "grew")
    # A busy machine really does shift a little time among the other functions.
    assert all(row["change_percent"] < worst["change_percent"] / 3 for row in others)


def test_the_command_line_finds_the_outlier(ask):
    first, *others = ask("outliers")
    assert (first["host"], first["verdict"], first["function"]) == (
        OUTLIER, "outlier", OUTLIER_FUNCTION)
    assert [row["verdict"] for row in others] == [None, None]


def test_the_command_line_finds_the_lock_wait(ask):
    longest, *_ = ask("callees", "main", "--event", "offcpu", "--state", "sleep")
    assert longest["function"] == LOCK


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


def test_the_page_finds_the_regression(page, fleet):
    page.open(fleet.url)
    page.click("Compare")
    page.click("version: 1 → 2")
    worst = page.table("#changes")[0]
    assert (worst["Function"], worst["Cost"], worst["Share"]) == (REGRESSION, "grew", "grew")


def test_the_page_finds_the_outlier(page, fleet):
    page.open(fleet.url)
    page.click("Fleet")
    assert [(row["Host"], row["Most unusual function"]) for row in page.table("#outliers")
            if row["Verdict"] == "outlier"] == [(OUTLIER, OUTLIER_FUNCTION)]


def test_the_page_finds_the_lock_wait(page, fleet):
    page.open(fleet.url)
    page.choose("event", "offcpu")
    page.choose("state", "sleep")
    page.click("Functions")
    page.find("input[name=fold]").click()
    page.click("main", within="#top")
    assert page.table("#callees")[0]["Function"] == LOCK
