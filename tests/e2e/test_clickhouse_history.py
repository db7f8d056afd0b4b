"""The newer views of ClickHouse, and what a long history there may and may not cost."""

import json
import re
import time

import pytest

import wire
from clickhouse import needs_clickhouse
from harness import FARSTACK, farstack, wait_for
from planted import KEEP_ALL, Planter, inlined, kernel
from stored_runtimes import NO_PRIVILEGE, health, runtime
from test_clickhouse import cluster, database, folded, forwarded, forwarder, send  # noqa: F401
from test_collector_clock import clock_fixture, start_timed_fixture  # noqa: F401
from test_host_states import wait_until_unseen_for
from test_security import fetch
from wire import simple_batch

pytestmark = needs_clickhouse
SHARDS = 1
DAY = 86400


def of_pod(name, start, samples=1, **options):
    batch = simple_batch(samples, **options)
    batch.fields |= {"start": start, "labels": [["pod", name]]}
    return batch


@pytest.fixture
def choices(database, start):  # noqa: F811
    """choices(PARAMETERS) is the set of KIND:VALUE that the web page offers."""
    server = start(FARSTACK, "serve", *database.source, "--http", "127.0.0.1:0")
    server.url = server.wait_for_log(r"serving on (\S+)\n")[1]
    return lambda parameters: {f"{row['kind']}:{row['value']}" for row in json.loads(
        fetch(server, None, f"/api/v1/choices?{parameters}")[1])}


def test_the_views_name_the_user_leaf_and_the_events(database, forwarder):  # noqa: F811
    collector = forwarder(*KEEP_ALL)
    planter = Planter().add({("main", "read", inlined("call"), kernel("vfs_read")): 1,
                             (kernel("idle"),): 1, "main spin": 1})
    for event in "offcpu", "task-clock:u", "cpu-clocks":
        planter.add({"main spin": 1}, event=event)
    planter.send(collector)
    forwarded(collector)
    query, name = database.cluster.query, database.name
    assert query(f"SELECT leaf, user_leaf FROM {name}.stacks ORDER BY leaf") == [
        ["idle", r"\N"], ["spin", "spin"], ["vfs_read", "call"]]
    for view in "stack_frames", "stack_functions":
        assert database.column(f"SELECT DISTINCT language FROM {view}") == [None]
    events = [["cpu-clock", "nanoseconds", "sum"], ["cpu-clocks", "count", "sum"],
              ["offcpu", "nanoseconds", "sum"], ["task-clock:u", "nanoseconds", "sum"]]
    assert query(f"SELECT * FROM {name}.events") == events
    for shard in database.cluster.shards:  # The first release does not describe its events.
        shard.query(f"TRUNCATE TABLE {name}._events_local")
    assert query(f"SELECT * FROM {name}.events") == events


def test_the_runtimes_of_all_collectors_are_merged(database, forwarder):  # noqa: F811
    first, second = (forwarder(*KEEP_ALL, data=name) for name in ("first", "second"))
    query = "SELECT concat(host, ' ', toString(sampled), ' ', ifNull(problem, '')) AS text " \
            "FROM runtimes ORDER BY text"
    for collector in first, second:
        send(collector, health(runtime(5, problem=NO_PRIVILEGE), host="moved"),
             health(runtime(10), host="shared"), health(runtime(10), host="shared"))
    forwarded(first, second)
    assert database.column(query) == [f"moved 10 {NO_PRIVILEGE}", "shared 40 "]
    last_seen = max(database.column("SELECT last_seen FROM runtimes"))
    wait_for(lambda: time.time() > last_seen + 1.05)
    send(first, health(runtime(3), host="moved"))
    forwarded(first)
    assert database.column(query) == ["moved 3 ", "shared 40 "]

    database.copy_rows("_runtimes", where="host = 'moved'", host="'gone'", since=1, last_seen=1)
    assert "gone" in database.column("SELECT host FROM runtimes")
    forwarder("--retention", "30d", data="third")
    wait_for(lambda: database.column(query) == ["moved 3 ", "shared 40 "], "the expiry")


def test_the_hot_views_list_the_default_event_first(database, forwarder):  # noqa: F811
    collector = forwarder(*KEEP_ALL)

    def listed(planter):
        planter.send(collector)
        forwarded(collector)
        events = database.column("SELECT event FROM hot_stacks")
        assert database.column("SELECT event FROM hot_functions") == events
        assert collector.store.column("SELECT event FROM hot_stacks") == events
        return list(zip(events, database.column("SELECT folded FROM hot_stacks")))

    others = [("page-faults", "b"), ("page-faults", "a"), ("cycles", "a"), ("offcpu", "a")]
    assert listed(Planter().add({"a": 9}, event="offcpu")) == [("offcpu", "a")]
    assert listed(Planter().add({"a": 1}, event="cycles")
                  .add({"a": 1, "b": 2}, event="page-faults", weight=1)) == others
    assert listed(Planter().add({"a": 1}, weight=10**6)) == [
        ("cpu-clock", "a"), *others[2:], *others[:2]]


def test_a_host_that_finished_is_not_silent(database, forwarder):  # noqa: F811
    collector, last = forwarder(), simple_batch(host="done")
    last.fields["last"] = True
    send(collector, last, simple_batch(host="died"))
    forwarded(collector)
    wait_until_unseen_for(collector.store, 2)
    for source in database.source, ["--data", collector.store.path]:
        report = farstack("status", *source, "--format=json", "--check", "--silent-after=1s",
                          status=1)
        assert {host["host"]: host["state"] for host in json.loads(report.stdout)["hosts"]} == {
            "done": "finished", "died": "silent"}


def test_a_short_range_reads_no_more_after_many_pods(database, forwarder, request):  # noqa: F811
    collector, now = forwarder(*KEEP_ALL), int(time.time())
    send(collector, of_pod("new", now, 3), of_pod("other", now),
         of_pod("old", now - 3 * DAY, host="retired"))
    forwarded(collector)
    collector.stop()
    choices = request.getfixturevalue("choices")

    def marks_selected():
        return sum(int(value) for shard in database.cluster.shards for value, in shard.query(
            "SELECT value FROM system.events WHERE event = 'SelectedMarks'"))

    def marks_after_adding(pods):
        for table in "_samples", "_series":
            database.copy_rows(table, where="label_values = ['old']", copies=pods,
                               labels="toString(number)", label_values="[toString(number)]")
        database.copy_rows("_coverage", where="sampled > 0 AND host = 'retired'", copies=pods,
                           time="time - number", sampled=0)
        before = marks_selected()
        assert folded(*database.source, "--since=5m", "--label=pod=new") == (
            "worker;caller;callee 3\n")
        assert choices("since=5m") == {"event:cpu-clock", "host:by-hand", "comm:server",
                                       "label:pod=new", "label:pod=other"}
        return marks_selected() - before

    few = marks_after_adding(10)
    assert marks_after_adding(500000) < few + 500000 / 8192


def test_a_range_with_many_samples_finds_its_series_by_day(
        database, forwarder, request):  # noqa: F811
    collector, now = forwarder(*KEEP_ALL), int(time.time())
    send(collector, of_pod("new", now, 3), of_pod("old", now - 3 * DAY))
    forwarded(collector)
    database.copy_rows("_coverage", sampled=10**6, watched_ms=0)
    assert folded(*database.source, "--since=5m", "--label=pod=new") == "worker;caller;callee 3\n"
    assert {choice for choice in request.getfixturevalue("choices")("since=5m")
            if choice.startswith("label")} == {"label:pod=new"}


def test_a_bucket_of_a_week_is_found_from_its_middle(
        database, forwarder, start_collector):  # noqa: F811
    week = (int(time.time()) // (7 * DAY) - 2) * 7 * DAY
    roller = start_collector("--retention", "none", "--rollup", "7d:1h")
    send(roller, of_pod("old", week + 5 * DAY, 3))
    wait_for(lambda: roller.store.count("duration = ?", 7 * DAY), "the rollup")
    roller.stop()
    forwarded(forwarder(*KEEP_ALL))
    assert folded(*database.source, "--since", week + 4 * DAY, "--label=pod=old").endswith(" 3\n")


def test_hosts_and_events_expire_with_their_days(database, forwarder):  # noqa: F811
    collector, old = forwarder(*KEEP_ALL), of_pod("old", int(time.time()) - 9 * DAY)
    old.fields["events"] = [["cycles", wire.METHOD_FP, 99, 0, 0]]
    send(collector, simple_batch(), old)
    forwarded(collector)
    collector.stop()
    database.copy_rows("_hosts", host="'retired'", last_seen=f"last_seen - {9 * DAY}")
    assert len(database.column("SELECT host FROM hosts")) == 2
    assert database.column("SELECT event FROM events") == ["cpu-clock", "cycles"]

    forwarder(*KEEP_ALL, "--clickhouse-retention", "3d")
    wait_for(lambda: database.column("SELECT host FROM hosts") == ["by-hand"], "the host to go")
    assert database.column("SELECT event FROM events") == ["cpu-clock"]
    farstack("status", "--check", *database.source)


@pytest.mark.parametrize("words", [["top"], ["top", "--by=module"], ["timeline", "b"],
                                   ["top", "--host=web1"]], ids=" ".join)
def test_reports_state_the_error_of_thinned_rows(database, forwarder, words):  # noqa: F811
    collector = forwarder(*KEEP_ALL)
    Planter().add({"main a": 10, "main b": 10}, weight=1000).send(collector)
    forwarded(collector)
    assert "thinned" not in farstack(*words, *database.source).stderr

    def stated_error(variance):
        database.copy_rows("_samples", where="NOT thinned", thinned=1, variance=variance)
        notes = farstack(*words, *database.source).stderr
        return float(re.search(r"thinned.* at most ([\d.]+)%", notes)[1])

    assert stated_error(10**4) < stated_error(10**8)
    assert database.column("SELECT sum(count * thinned) FROM samples") == [40]


def test_a_new_collector_with_a_wrong_clock_drops_no_days(
        database, forwarder, clock, start_timed):  # noqa: F811
    collector = forwarder(*KEEP_ALL, data="other")
    send(collector, simple_batch(3), of_pod("old", int(time.time()) - 9 * DAY))
    forwarded(collector)
    clock.set(31 * DAY)
    wrong = start_timed(*database.options, "--clickhouse-retention", "3d")
    wrong.wait_for_log("hours ahead of ClickHouse's")
    wrong.stop()
    assert database.count() == 3
    assert database.column("SELECT host FROM hosts") == ["by-hand"]
