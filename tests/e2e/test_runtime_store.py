"""How a collector stores runtimes' frames, and what it says about each host's runtimes."""

import json
import shutil
import time

import pytest

import wire
from harness import Collector, Store, farstack, run, wait_for
from planted import KEEP_ALL
from stored_runtimes import (MILL, NO_PRIVILEGE, QUEUE, batch_of, health, mixed_batches, python,
                             runtime, send)
from test_examples import ask, in_shell_values, pick


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("mixed") / "data", *KEEP_ALL) as collector:
        return send(collector, *mixed_batches(), health(runtime(100, 1), host="web1"))


def status(store, *options):
    return json.loads(farstack("status", "--data", store.path, "--format=json", *options).stdout)


def wait_for_next_second(store):
    last_seen = store.value("SELECT max(last_seen) FROM hosts")
    wait_for(lambda: time.time() > last_seen + 1.05)


def test_a_frame_has_its_language_file_and_line(mixed):
    frames = ("SELECT function, symbol, file, line, kind, module, build_id, address, language "
              "FROM stack_frames JOIN stacks USING (stack_id) WHERE {} AND kind != 'jit' "
              "ORDER BY stack_frames.depth")
    assert in_shell_values(mixed, frames.format("leaf = 'sys_write'")) == [
        ("sys_write", "sys_write", None, None, "kernel", "[bpf]", None, None, None),
        *((name, name, file, line, "runtime", "[python]", None, None, "python")
          for name, file, line in [("Queue.put", QUEUE, 140), ("Mill.turn", MILL, 13),
                                   ("run", MILL, 20), ("<module>", MILL, 30)])]
    assert in_shell_values(mixed, frames.format("language = 'ruby'")) == [
        ("run", "block in run", "job.rb", 7, "runtime", "[ruby]", None, None, "ruby")]
    assert in_shell_values(mixed, frames.format("function IN ('größe', '[python]')")) in (
        rows := [("größe", "größe", None, None, "runtime", "[python]", None, None, "python"),
                 ("[python]", None, None, None, "runtime", "[python]", None, None, "python")],
        rows[::-1])


def test_the_user_leaf_is_the_innermost_frame_of_a_runtime(mixed):
    assert set(in_shell_values(mixed, "SELECT leaf, user_leaf, method, ending FROM stacks")) == {
        (leaf, user_leaf, "fp", "unverified") for leaf, user_leaf in [
            ("deflate", "Mill.turn"), ("run", "Mill.turn"), ("Mill.turn", "Mill.turn"),
            ("sys_write", "Queue.put"), ("größe", "größe"), ("run", "run"), ("schedule", "wait"),
            ("[python]", "[python]"), ("sys_read", "run"), ("main", "main")]}


def test_functions_of_one_name_differ_by_language(mixed):
    expected = [("[jit]", None, 5, 55), ("[python]", "python", 0, 92), ("[ruby]", "ruby", 7, 7)]
    assert in_shell_values(
        mixed, "SELECT module, language, sum(count * is_leaf), sum(count) FROM samples "
        "JOIN stack_functions USING (stack_id) WHERE event = 'cpu-clock' AND function = 'run' "
        "GROUP BY 1, 2") == expected
    assert mixed.rows("SELECT module, self_count, total_count FROM hot_functions "
                      "WHERE event = 'cpu-clock' AND function = 'run' ORDER BY 1") == [
        (module, *counts) for module, _, *counts in expected]


def test_status_counts_stacks_with_and_without_a_runtime_together(mixed):
    assert pick(status(mixed)["stacks"], "event", "method", "count") == [
        ("cpu-clock", "fp", 151), ("offcpu", "fp", 10)]


def test_runtime_frames_are_no_missing_debuginfo(mixed):
    assert ask(mixed, "missing-debuginfo") == mixed.rows("SELECT * FROM binaries") == []
    assert json.loads(farstack("debuginfo", "missing", "--data", mixed.path,
                               "--format=json").stdout) == []
    report = status(mixed)
    assert report["binaries"] == report["pending"] == report["unnamed_code"] == []


def test_which_lines_of_a_runtime_are_hot(mixed):
    columns = "function", "line", "self_percent", "total_percent", "spent_in"
    rows = ask(mixed, "runtime-lines")
    assert pick(rows[:4], *columns) == [
        ("Mill.turn", 11, 45, 45, "deflate"), ("Mill.turn", 12, 25, 25, "Mill.turn"),
        ("Queue.put", 140, 20, 20, "sys_write"), ("run", 7, 7, 7, "run")]
    assert ("run", 20, 0, 92, None) in pick(rows, *columns)
    assert pick(ask(mixed, "runtime-lines", file="/srv/*")[:4], *columns)[2:] == [
        ("Mill.turn", 13, 20, 20, "sys_write"), ("run", 20, 2, 92, "größe")]
    assert pick(ask(mixed, "runtime-lines", language="ruby"), "file", "self_percent") == [
        ("job.rb", 100)]


def test_a_wait_is_called_from_another_file_of_its_language(mixed):
    assert pick(ask(mixed, "waiting"), "waits_in", "called_from") == [("wait", "run")]


def test_check_and_repair_keep_languages_and_runtimes(mixed, tmp_path):
    def contents(store):
        return [store.rows(f"SELECT * FROM {view}")
                for view in ("stacks", "stack_frames", "runtimes")]

    data = shutil.copytree(mixed.path, tmp_path / "data")
    farstack("check", "--data", data)
    run("sqlite3", data / "farstack.db", "DELETE FROM _hot_functions")
    farstack("check", "--data", data, status=1)
    farstack("check", "--repair", "--data", data)
    farstack("check", "--data", data)
    assert contents(Store(data)) == contents(mixed)


def test_a_restarted_collector_finds_the_same_lines_again(mixed, tmp_path):
    stacks = mixed.rows("SELECT * FROM stack_frames")
    with Collector(shutil.copytree(mixed.path, tmp_path / "data"), *KEEP_ALL) as collector:
        store = send(collector, *mixed_batches(host="other"))
    assert store.rows("SELECT * FROM stack_frames") == stacks
    assert store.count() == 2 * mixed.count() - 1


def test_thinning_and_expiry_keep_the_frames_of_the_rows_that_stay(start_collector):
    def batch(file, start):
        outer = "main", "eval", python("run", 1, file)
        return batch_of({(*outer, python(f"f{number % 50}", number + 2, file)): 1
                         for number in range(400)} | {(*outer, python("heavy", 1, file)): 400},
                        start=start)

    hour = int(time.time()) // 3600 * 3600
    collector = start_collector("--rollup", "none", "--thin", "10:1h", "--retention", "1d")
    store = send(collector, batch("thinned.py", hour - 3 * 3600), batch("old.py", hour - 99 * 3600))
    wait_for(lambda: store.value("SELECT count(*) FROM samples") < 60, "thinning and expiry")
    collector.stop()
    leaves = store.rows("SELECT function, file, line, language, count FROM samples "
                        "JOIN stack_frames USING (stack_id) WHERE depth = 0")
    assert ("heavy", "thinned.py", 1, "python", 400) in leaves and len(leaves) > 30
    assert sum(count for *_, count in leaves) == 800
    for function, file, line, language, _ in leaves:
        assert (file, language) == ("thinned.py", "python")
        assert function == ("heavy" if line == 1 else f"f{(line - 2) % 50}")
    assert sum(store.folded("--frames", "runtime").values()) == 800
    farstack("check", "--data", store.path)


def test_a_line_beyond_32_bits_does_no_harm(start_collector):
    store = send(start_collector(*KEEP_ALL), batch_of(
        {(python("far", line),): 1 for line in (5, 2**32 - 1, 2**63 + 2**32 - 1)}))
    assert store.rows("SELECT line, sum(count) FROM samples JOIN stack_frames USING (stack_id) "
                      "GROUP BY 1") == [(5, 1), (2**32 - 1, 2)]
    farstack("check", "--data", store.path)


def test_a_batch_that_is_sent_twice_counts_once(start_collector):
    collector = start_collector(*KEEP_ALL)
    batch = health(runtime(90, 9))
    send(collector, batch, health(runtime(10, 1), runtime(5, name="php", version="", path="")))
    with wire.Connection(collector.address) as agent:
        assert agent.greet().submit(batch) == wire.DUPLICATE
    assert collector.store.rows("SELECT host, runtime, version, path, problem, sampled, unread "
                                "FROM runtimes ORDER BY 2") == [
        ("by-hand", "php", None, None, None, 5, 0),
        ("by-hand", "python", "3.11.2", "/usr/bin/python3.11", None, 100, 10)]


def test_status_sums_up_the_runtimes_of_a_fleet(start_collector):
    hosts = [f"web{number}" for number in range(1, 21)]
    store = send(start_collector(*KEEP_ALL),
                 *(health(runtime(100, 1, version=f"3.12.{len(host)}"), host=host)
                   for host in hosts),
                 *(health(runtime(7, problem=NO_PRIVILEGE), host=host) for host in ("a", "b", "c")))
    assert status(store)["runtimes"] == [
        {"runtime": "python", "versions": ["3.11.2"], "paths": ["/usr/bin/python3.11"],
         "hosts": ["a", "b", "c"], "sampled": 21, "unread": 21, "read_percent": 0,
         "problem": NO_PRIVILEGE},
        {"runtime": "python", "versions": ["3.12.4", "3.12.5"], "paths": ["/usr/bin/python3.11"],
         "hosts": hosts, "sampled": 2000, "unread": 20, "read_percent": 99, "problem": None}]
    text = farstack("status", "--data", store.path, "--check")
    _, broken, working = text.stdout.partition("runtimes:\n")[2].splitlines()
    assert "a, b and 1 more" in broken and broken.endswith(NO_PRIVILEGE)
    assert "web1, web2 and 18 more" in working and "99.0" in working
    assert f"python frames are missing on a, b and 1 more: {NO_PRIVILEGE}" in text.stderr
    assert status(store, "--since", int(time.time()) + 10)["runtimes"] == []


def test_a_cured_problem_is_not_shown(start_collector):
    collector = start_collector(*KEEP_ALL)
    unknown = runtime(50, problem="version 3.99 is unknown", version="3.99.0")
    store = send(collector, health(runtime(50, problem=NO_PRIVILEGE), host="allowed"),
                 health(unknown, host="replaced"), health(unknown, host="both"))
    wait_for_next_second(store)
    send(collector, health(runtime(10), host="allowed"), health(runtime(10), host="replaced"),
         health(runtime(10), unknown, host="both"))
    assert pick(status(store)["runtimes"], "hosts", "sampled", "unread") == [
        (["both"], 100, 100), (["allowed", "both", "replaced"], 30, 0)]


def test_a_host_with_very_many_problems_takes_little_room(start_collector):
    store = send(start_collector(*KEEP_ALL), *(
        health(*(runtime(1, problem=f"{batch}-{number} " * 1000, path=f"/{batch}/{number}")
                 for number in range(200))) for batch in range(2)))
    assert store.rows("SELECT count(*), sum(path GLOB '/1/*'), max(length(problem)) "
                      "FROM runtimes") == [(256, 200, 1024)]
    lines = farstack("status", "--data", store.path).stdout.partition("runtimes:\n")[2].splitlines()
    assert len(lines) == 22 and lines[-1].startswith("and 236 more")
