"""Three real agents watch a service with three planted faults, and each fault is found."""

import contextlib
import json

import pytest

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
    assert all(row["share_verdict"] != "grew" for row in others)


def test_the_command_line_finds_the_outlier(ask):
    first, *others = ask("outliers")
    assert (first["host"], first["verdict"], first["function"]) == (
        OUTLIER, "outlier", OUTLIER_FUNCTION)
    assert [row["verdict"] for row in others] == [None, None]


def test_the_command_line_finds_the_lock_wait(ask):
    longest, *_ = ask("callees", "main", "--event", "offcpu", "--state", "sleep")
    assert longest["function"] == LOCK
