"""Reports that are given a snapshot read what it saw, or say that they cannot."""

import functools
import json
import time
from urllib.parse import urlencode

import pytest

from clickhouse import Cluster, needs_clickhouse
from debug_files import Stripped, is_named, request
from harness import FARSTACK, farstack, wait_for
from live_fleet import SteadyAgents, send_late
from mixed_stacks import batch_of, send
from test_clickhouse import forwarded

HOUR = 3600
STACKS = {"main serve parse": 3, "main serve render": 2}
REPORTS = [("top", {}), ("top", {"by": "host"}), ("top", {"since": "10m", "comm": "server"}),
           ("timeline", {}), ("flame", {"invert": 1}), ("export", {"format": "folded"}),
           ("diff", {"base": "--host a --since 10m", "to": "--host b"}), ("outliers", {})]


def past(seconds):
    return int(time.time() - seconds) // 10 * 10


def get(url, report, **parameters):
    """The status, the summary and the body."""
    status, headers, body = request(f"{url}/api/v1/{report}?{urlencode(parameters)}")
    return status, json.loads(headers["Farstack-Summary"] or "{}"), body


def take(url):
    status, _, body = get(url, "snapshot")
    assert status == 200, body
    return json.loads(body)


def read_all(url, snapshot):
    results = [get(url, report, snapshot=snapshot, **options) for report, options in REPORTS]
    for status, summary, body in results:
        assert status == 200 and not summary["why_empty"], (summary, body)
    return results


@pytest.fixture(scope="module")
def clickhouse(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("clickhouse"), size=1) as cluster:
        yield cluster


@pytest.fixture(params=["sqlite", pytest.param("clickhouse", marks=needs_clickhouse)])
def served(request, start, start_collector, tmp_path):
    """A collector with a few samples, and the URL of the server that reads them."""
    source = []
    if request.param == "clickhouse":
        cluster = request.getfixturevalue("clickhouse")
        source = ["--clickhouse", f"{cluster.url}?database={tmp_path.name}"]
    collector = start_collector(*source, *["--clickhouse-interval", "100ms"] * bool(source))
    collector.first_bucket = past(300)
    send(collector, batch_of(STACKS, "a", start=collector.first_bucket))
    forwarded(collector)
    if not source:
        return collector, collector.url
    server = start(FARSTACK, "serve", *source, "--http", "127.0.0.1:0")
    return collector, server.wait_for_log(r"serving on (\S+?)/?\n")[1]


def test_agents_do_not_disturb_a_snapshot_but_late_samples_do(served):
    collector, url = served
    agents = SteadyAgents(collector, functools.partial(batch_of, STACKS), ["a", "b"])
    forwarded(collector)
    taken, end = take(url), agents.open_bucket
    before = read_all(url, taken["snapshot"])
    assert taken["end"] == min(end, taken["time"])
    assert before[0][1]["count"] == collector.store.count("time < ?", end)

    agents.send(10)
    send(collector, batch_of(STACKS, "new", start=agents.open_bucket))
    forwarded(collector)
    assert read_all(url, taken["snapshot"]) == before
    assert "newer than this snapshot" in get(url, "top", snapshot=taken["snapshot"],
                                             host="new")[1]["why_empty"]
    assert get(url, "top", snapshot=taken["time"])[1]["count"] == collector.store.count()

    send_late(collector, STACKS, "a", collector.first_bucket)
    forwarded(collector)
    unchecked = get(url, "top", snapshot=f"{taken['time']}-{end}")[1]
    assert unchecked["count"] == before[0][1]["count"] + 5 and "digests" not in unchecked
    for report, options in REPORTS:
        assert get(url, report, snapshot=taken["snapshot"], **options)[0] == 409


def test_late_debuginfo_is_noticed(served, tmp_path):
    collector, url = served
    binary = Stripped(tmp_path)
    collector.profile("--", binary.program)
    forwarded(collector)
    snapshot = take(url)["snapshot"]
    status, before, _ = get(url, "top", snapshot=snapshot)
    assert status == 200

    farstack("debuginfo", "add", "--server", collector.url, binary.debug)
    wait_for(lambda: is_named(collector.store), "the names")
    forwarded(collector)
    status, after, _ = get(url, "flame", snapshot=snapshot)
    if url == collector.url:
        assert status == 409
    else:
        ((selection, digest),) = before["digests"].items()
        assert after["digests"][selection] != digest


def test_sqlite_leaves_out_late_samples_that_have_a_block_of_their_own(collector):
    start = past(300)
    send(collector, *(batch_of(STACKS, host, start=start) for host in "ab"))
    snapshot = take(collector.url)["snapshot"]
    before = read_all(collector.url, snapshot)
    send_late(collector, STACKS, "a", start + 10)
    send_late(collector, {"main other": 7}, "c", start)
    assert read_all(collector.url, snapshot) == before


@pytest.mark.parametrize("upkeep, is_done", [
    (["--rollup", "5m:1h"], "duration = 300"),
    (["--rollup", "none", "--thin", "10:1h"], "thinned"),
    (["--retention", "1h"], None)], ids=["rollup", "thinning", "expiry"])
def test_the_upkeep_spoils_only_the_ranges_that_it_reaches(start_collector, upkeep, is_done):
    many = {f"main f{number}": 1 for number in range(300)}
    collector = start_collector()
    store = send(collector, batch_of(many, start=past(3 * HOUR)),
                 batch_of(STACKS, start=past(1200)), batch_of(STACKS, start=past(60)))
    snapshot = take(collector.url)["snapshot"]
    collector.stop()
    collector = start_collector(*upkeep)
    wait_for(lambda: store.count(is_done) if is_done else store.count() == 10, "the upkeep")
    assert get(collector.url, "top", snapshot=snapshot)[0] == 409
    assert get(collector.url, "top", snapshot=snapshot, since="4h")[0] == 409
    assert get(collector.url, "top", snapshot=snapshot, since="10m")[1]["count"] == 5


def test_ages_count_back_from_the_snapshot(collector):
    start = past(3 * HOUR)
    send(collector, batch_of(STACKS, start=start))
    assert get(collector.url, "top", since="15m")[1]["count"] == 0
    assert get(collector.url, "top", since="15m", snapshot=start + 60)[1]["count"] == 5
    for wrong in "", "soon", "1-2-3", "1-2-3-4-5-6-7", "9" * 18:
        status, _, body = get(collector.url, "top", snapshot=wrong)
        assert status == 400 and b"snapshot" in body
