"""The views that the collector keeps up to date, and what a long history may leave behind."""

import json
import re
import threading
from pathlib import Path

import pytest

import wire
from debug_files import Stripped, request
from harness import FARSTACK, IS_SANITIZED, farstack, run, wait_for
from planted import KEEP_ALL, Planter, inlined, jit, kernel
from test_clickhouse import send
from test_collector_clock import clock_fixture, start_timed_fixture  # noqa: F401
from test_retention import DAY, aged
from wire import STORED, Batch, simple_batch

STACKS = ("SELECT event, folded, sum(count), sum(weight) FROM samples "
          "JOIN stacks USING (stack_id) GROUP BY 1, 2")
FUNCTIONS = ("SELECT event, function, module, sum(count * is_leaf), sum(count), "
             "sum(weight * is_leaf), sum(weight) FROM samples "
             "JOIN stack_functions USING (stack_id) GROUP BY 1, 2, 3")


def assert_exact(store):
    """The hot_ views have the sums of the samples, with each event's heaviest rows first."""
    stacks = store.rows("SELECT event, folded, count, weight, percent FROM hot_stacks")
    functions = store.rows("SELECT * FROM hot_functions")
    assert sorted(row[:4] for row in stacks) == store.rows(STACKS)
    assert sorted(functions) == store.rows(FUNCTIONS)
    for event, total in store.rows("SELECT event, sum(weight) FROM samples GROUP BY 1"):
        for rows, column in (stacks, 3), (functions, 5):
            weights = [row[column] for row in rows if row[0] == event]
            assert weights == sorted(weights, reverse=True)
        assert all(row[4] == pytest.approx(100 * row[3] / total)
                   for row in stacks if row[0] == event)


def varied_batch(prefix, stacks, weight=1, event="cpu-clock", **options):
    """Each stack has a leaf and a weight of its own, below a function that calls itself."""
    batch = Batch(**options)
    batch.fields["events"] = [[event, wire.METHOD_FP, 99, 0, 0]]
    callers = [batch.function(name) for name in ("walk", "walk", "main")]
    for number in range(stacks):
        batch.add_chain([batch.function(f"{prefix}{number}"), *callers], weight=weight + number)
    return batch


@pytest.mark.parametrize("how", ["wait", "wait over HTTP", "stop"])
def test_they_are_exact_after_a_wait_or_a_clean_stop(collector, how):
    send(collector, varied_batch("a", 3000), varied_batch("a", 500, 9000, host="other"),
         varied_batch("b", 20, event="cycles"))
    if how == "stop":
        collector.stop()
    else:
        farstack("status", "--wait", *(["--data", collector.store.path] if how == "wait" else
                                       ["--server", collector.url]))
    assert collector.store.value("SELECT count(*) FROM hot_stacks") == 3020
    assert_exact(collector.store)


def test_they_catch_up_after_a_kill(collector, start_collector):
    send(collector, varied_batch("a", 300))
    collector.kill()
    start_collector().settle()
    assert collector.store.value("SELECT sum(count) FROM hot_stacks") == 300
    assert_exact(collector.store)


def test_a_wait_returns_while_batches_keep_arriving(collector, connect):
    agent, done, stored = connect(collector).greet(), threading.Event(), []

    def load():
        while not done.is_set():
            stored.append(agent.submit(varied_batch(f"n{len(stored) % 50}_", 3)))

    sender = threading.Thread(target=load)
    sender.start()
    try:
        for _ in range(2):
            batches = len(stored)
            batches = wait_for(lambda: len(stored) > batches and len(stored), "a batch")
            collector.settle()
            assert sender.is_alive()
            assert collector.store.value("SELECT total_count FROM hot_functions "
                                         "WHERE function = 'main'") >= 3 * batches
    finally:
        done.set()
        sender.join()
    collector.settle()
    assert set(stored) == {STORED}
    assert_exact(collector.store)


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_late_debuginfo_moves_the_sums_to_the_new_names(
        collector, start_collector, connect, tmp_path, is_running):
    app, store = Stripped(tmp_path / "app"), collector.store
    symbols = {name: int(address, 16) for address, name
               in re.findall(r"(\w+) [Tt] (\w+)", run("nm", app.full).stdout)}
    batch, identity = varied_batch("a", 3000), bytes.fromhex(app.id)
    binary = batch.binary(wire.KIND_ELF, identity, "/opt/layers", True)
    for name, weight in ("main", 5), ("main", 6), ("outer", 10**6):
        batch.add_chain([batch.address(binary, symbols[name])], weight=weight)
    with connect(collector).greet() as agent:
        assert agent.submit(batch) == STORED
        agent.wanted or agent.expect(wire.Message.WANT)
        assert not agent.upload(identity, app.program.read_bytes())
    collector.settle()
    of_app = "SELECT function FROM hot_functions WHERE module = 'layers' AND self_count"
    assert [name[:9] for name in store.column(of_app)] == ["layers+0x"] * 2
    assert_exact(store)

    if not is_running:
        collector.stop()
    farstack("debuginfo", "add", "--data", store.path, app.debug)
    farstack("status", "--data", store.path, "--wait")
    assert store.column(of_app) == ["outer", "main"]
    assert store.rows("SELECT folded, weight FROM hot_stacks LIMIT 1") == [("outer", 10**6)]
    assert_exact(store)


def test_the_lighter_stacks_move_up_when_the_heaviest_expire(start_collector):
    keeper = start_collector(*KEEP_ALL)
    send(keeper, aged(varied_batch("old", 3000, 10**6), 3 * DAY), varied_batch("new", 3000),
         aged(varied_batch("new", 10, 10**7), 3 * DAY))
    keeper.stop()
    assert keeper.store.column("SELECT folded FROM hot_stacks LIMIT 1") == ["main;walk;walk;new9"]
    collector = start_collector("--retention=1d")
    wait_for(lambda: collector.store.count() == 3000, "expiry")
    collector.settle()
    assert collector.store.rows("SELECT folded, weight FROM hot_stacks LIMIT 1") == [
        ("main;walk;walk;new2999", 3000)]
    assert_exact(collector.store)


def test_the_default_event_is_listed_first_and_the_others_by_name(start_collector):
    collector = start_collector(*KEEP_ALL)

    def order_after_adding(event, count, weight):
        Planter().add({(jit("main"),): count}, event=event, weight=weight).send(collector)
        events = collector.store.column("SELECT event FROM hot_stacks")
        assert collector.store.column("SELECT event FROM hot_functions") == events
        return events

    assert order_after_adding("offcpu", 50, 10**9) == ["offcpu"]
    assert order_after_adding("page-faults", 2, 1) == ["page-faults", "offcpu"]
    assert order_after_adding("task-clock", 3, 1) == ["task-clock", "offcpu", "page-faults"]
    assert order_after_adding("cpu-clock", 1, 10**6) == [
        "cpu-clock", "offcpu", "page-faults", "task-clock"]
    assert sorted(collector.store.rows("SELECT * FROM events")) == [
        ("cpu-clock", "nanoseconds", "sum"), ("offcpu", "nanoseconds", "sum"),
        ("page-faults", "count", "sum"), ("task-clock", "nanoseconds", "sum")]


def test_user_leaf_is_the_innermost_frame_outside_the_kernel(start_collector):
    store = Planter().add({
        ("main", "read", inlined("call"), kernel("entry"), kernel("vfs_read")): 1,
        (jit("run"), jit("script"), kernel("fault")): 1, (kernel("idle"),): 1, "main spin": 1,
    }).send(start_collector(*KEEP_ALL))
    assert dict(store.rows("SELECT leaf, user_leaf FROM stacks")) == {
        "vfs_read": "call", "fault": "script", "idle": None, "spin": "spin"}


def test_hosts_and_events_vanish_after_their_samples(start_timed, clock):
    collector = start_timed("--retention=1d", "--clock-wait=0")
    store = collector.store
    send(collector, varied_batch("a", 3, event="cycles", host="gone"), simple_batch(host="stays"))
    collector.settle()
    assert sorted(store.column("SELECT event FROM events")) == ["cpu-clock", "cycles"]
    clock.set(DAY // 2)
    send(collector, aged(simple_batch(2, host="stays"), -DAY // 2))
    clock.set(DAY + 3600)
    wait_for(lambda: store.column("SELECT host FROM hosts") == ["stays"], "the host to go")
    wait_for(lambda: store.column("SELECT event FROM events") == ["cpu-clock"], "the event to go")
    assert store.rows("SELECT folded, count FROM hot_stacks") == [("caller;callee", 2)]

    send(collector, aged(varied_batch("a", 2, event="cycles", host="gone"), -DAY - 3600))
    collector.settle()
    assert dict(store.rows("SELECT host, sampled FROM hosts")) == {"stays": 3, "gone": 2}
    assert_exact(store)


def batch_of_pods(names, age):
    batch = simple_batch(0)
    batch.fields |= {
        "processes": [[number + 1, 1, "server", "", "", name, "", [["pod", name]]]
                      for number, name in enumerate(names)],
        "threads": [[number, number + 1, "worker", ""] for number in range(len(names))],
        "count": len(names)}
    for number in range(len(names)):
        batch.columns["heads"] += wire.varints(number, 0, 0, wire.FLAG_USER_CHAIN, 1001)
        batch.columns["chains"] += wire.varints(0, 0, 2, 0, 1)
    return aged(batch, age)


@pytest.mark.skipif(IS_SANITIZED, reason="a sanitizer reads much at the start of each process")
def test_a_short_range_does_not_read_the_pods_of_the_history(start_collector, start):
    keeper = start_collector(*KEEP_ALL)
    send(keeper, *(batch_of_pods([f"old-{hour}-{pod}" for pod in range(2000)], hour * 3600)
                   for hour in range(1, 21)), batch_of_pods(["new", "other"], 0))
    keeper.stop()
    server = start(FARSTACK, "serve", "--data", keeper.store.path, "--http", "127.0.0.1:0")
    url = server.wait_for_log(r"serving on (\S+)\n")[1]

    def answer(path):
        return json.loads(request(f"{url}/api/v1/{path}")[2])

    def share_read():
        counts = Path(f"/proc/{server.pid}/io").read_text()
        return int(re.search(r"rchar: (\d+)", counts)[1]) / keeper.store.database.stat().st_size

    before = share_read()
    assert [row["count"] for row in answer("stacks?since=5m&label=pod=new")] == [1]
    assert answer("stacks?since=5m&label=pod=old-1-1") == []
    assert [row["value"] for row in answer("choices?since=5m") if row["kind"] == "label"] == [
        "pod=new", "pod=other"]
    assert share_read() - before < 0.1
    assert [row["count"] for row in answer("stacks?label=pod=old-1-1")] == [1]
    assert share_read() - before > 0.3  # So the measure does notice when the pods are read.
