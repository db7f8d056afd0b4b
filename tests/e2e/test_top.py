"""`top` with any list of keys, its folded callers, and functions of one name."""

import csv
import json
from collections import Counter

import pytest

import keyed
import mixed_stacks
from debug_files import request
from harness import Collector, farstack
from planted import KEEP_ALL, START, Planter, user


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("keyed"), *KEEP_ALL) as collector:
        keyed.planter().send(collector)
        yield collector


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("mixed")) as collector:
        program = mixed_stacks.batch_of({"start eval run@a.py:1 malloc": 20, "start malloc": 10,
                                         "start eval run@a.py:1 embed hook@b.rb:3": 3,
                                         "bare@c.py:1": 2})
        garbage = mixed_stacks.batch_of({"start eval run@a.py:2 visit": 7},
                                        threads=[[0, 43, "GC Thread#0", ""]])
        mixed_stacks.send(collector, program, garbage)
        yield collector


def ask(collector, *words, **options):
    return farstack(*words, "--data", collector.store.path, **options)


def rows(collector, *words):
    return json.loads(ask(collector, *words, "--format=json").stdout)


def pick(table, *columns):
    return [tuple(row[column] for column in columns) for row in table]


def test_rows_are_ranked_across_the_keys_and_are_shares_of_the_whole(fleet):
    top = rows(fleet, "top", "--by", "service,function", "--limit", "4")
    assert pick(top, "service", "function", "module", "self_count", "self_percent") == [
        ("shop", "pack", "libzip.so", 120, 30), ("shop", "copy", "server", 90, 22.5),
        ("cron", "copy", "server", 60, 15), ("shop", "crc", "libcodec.so", 60, 15)]
    assert top == rows(fleet, "top", "--by", "service,function")[:4]
    assert list(top[0])[8:] == ["service", "function", "module"]


@pytest.mark.parametrize("keys", ["host", "zone", "zone,host", "host,thread", "pid,zone"])
@pytest.mark.parametrize("frame", ["function", "module"])
def test_each_part_has_the_costs_that_a_filter_for_it_gives(fleet, keys, frame):
    columns = frame, "module", "self_count", "total_count", "total_weight", "total_cores"
    top, keys = rows(fleet, "top", "--by", f"{keys},{frame}"), keys.split(",")
    parts = set(pick(top, *keys))
    assert len(parts) > 1
    for part in parts:
        filters = [f"--label=zone={value}" if key == "zone" else f"--{key}={value}"
                   for key, value in zip(keys, part)]
        own = [row for row in top if pick([row], *keys) == [part]]
        assert pick(own, *columns) == pick(rows(fleet, "top", "--by", frame, *filters), *columns)


def test_keys_without_a_frame_divide_the_samples(fleet):
    assert pick(rows(fleet, "top", "--by", "exe"), "exe", "percent") == [
        ("/opt/server", 75), ("/opt/cron", 25)]
    assert pick(rows(fleet, "top", "--by", "host, exe,thread"), "host", "exe", "thread", "cores"
                ) == [("web1", "/opt/server", "worker", 1), ("web1", "/opt/cron", "timer", 0.5),
                      ("web2", "/opt/server", "worker", 1)]
    assert sorted(pick(rows(fleet, "outliers", "--by", "exe"), "exe", "count")) == [
        ("/opt/cron", 100), ("/opt/server", 300)]


@pytest.mark.parametrize("frames", ["all", "runtime", "native"])
@pytest.mark.parametrize("key", ["language", "activity"])
def test_language_and_activity_are_those_of_the_whole_stack(mixed, key, frames):
    top = rows(mixed, "top", "--by", f"{key},function", "--frames", frames)
    by_key, by_function = Counter(), Counter()
    for row in top:
        by_key[row[key]] += row["self_count"]
        by_function.update({(row["function"], cost): row[f"{cost}_count"]
                            for cost in ("self", "total")})
    assert by_key == {"language": {"python": 29, "native": 10, "ruby": 3},
                      "activity": {"program": 35, "gc": 7}}[key]
    assert by_function == {(row["function"], cost): row[f"{cost}_count"]
                           for row in rows(mixed, "top", "--frames", frames)
                           for cost in ("self", "total")}


def test_a_function_keeps_its_own_language_beside_that_of_the_stack(mixed):
    top = rows(mixed, "top", "--by", "language,function", "--focus", "^hook$")
    assert pick(top[:1], "language", "function", "function_language") == [("ruby", "hook", "ruby")]
    assert ("ruby", "run", "python") in pick(top, "language", "function", "function_language")


@pytest.mark.parametrize("report, by, cause", [
    ("top", "zon", "no key 'zon'; the keys are function, module, language, activity, exe, host"),
    ("top", "service,zon", "self_count, zone"), ("top", "host,", "no key ''"),
    ("top", "label:comm", "no key 'label:comm'"), ("top", "host,host", "twice"),
    ("outliers", "zon", "the keys are exe, host"), ("outliers", "host,zone", "one key")])
def test_a_wrong_key_is_an_error(fleet, report, by, cause):
    result = ask(fleet, report, "--by", by, status=2)
    assert (result.stdout, cause in result.stderr) == ("", True)
    status, _, body = request(f"{fleet.url}/api/v1/{report}?by={by}")
    assert (status, cause in json.loads(body)["error"]) == (400, True)


def test_a_label_that_only_other_samples_have_is_no_error(collector):
    assert rows(collector, "top", "--by", "zone") == []
    recent = int(collector.store.value("SELECT unixepoch()")) // 10 * 10
    mixed_stacks.send(
        collector, mixed_stacks.batch_of({"old": 1}, start=recent - 600, labels=[["zone", "a"]]),
        mixed_stacks.batch_of({"new": 2}, start=recent))
    result = ask(collector, "top", "--by", "zone", "--since", recent - 60, "--format=json")
    assert pick(json.loads(result.stdout), "zone", "count") == [(None, 2)]
    assert "none of these samples has a label 'zone'" in result.stderr


@pytest.mark.parametrize("by, column, value", [
    ("count", "label:count", "v0"), ("2024", "2024", "v1"), ("percent", "label:percent", "v2"),
    ("label:function", "label:function", "v3"), ("label:host", "label:host", "v5"),
    ("samples", "samples", "v6"), ("self_count", "self_count", "v7"), ("a,b", "a,b", "v8")])
def test_a_label_never_takes_the_name_of_another_column(fleet, by, column, value):
    assert rows(fleet, "top", "--by", by) == [
        {"percent": 100, "cores": 2, "count": 400, "weight": 4 * 10**10, column: value}]
    header, row = csv.reader(ask(fleet, "top", "--by", by, "--format=csv").stdout.splitlines())
    assert (header, row[-1]) == (["percent", "cores", "count", "weight", column], value)


def test_labels_clash_only_with_the_columns_of_their_report(fleet):
    (row, *_) = rows(fleet, "top", "--by", "count,self_count,a,b,function")
    assert pick([row], "count", "label:self_count", "a,b", "self_count") == [
        ("v0", "v7", "v8", 150)]
    assert pick(rows(fleet, "outliers", "--by", "function"), "label:function", "count") == [
        ("v3", 400)]


def table_functions(collector, *words):
    result = ask(collector, "top", *words)
    return [line.split()[-2] for line in result.stdout.splitlines()[1:]], result.stderr


def test_a_table_by_total_folds_the_callers_that_only_pass_their_cost_on(fleet):
    everything = [row["function"] for row in rows(fleet, "top", "--sort=total")]
    folded = ["__libc_start_main", "_start", "main", "loop", "run"]
    shown, notes = table_functions(fleet, "--sort=total")
    assert shown == [name for name in everything if name not in folded]
    assert shown[0] == "serve" and "5 callers" in notes and "--callers all" in notes
    assert table_functions(fleet, "--sort=total", "--limit=2")[0] == shown[:2]
    assert table_functions(fleet, "--sort=total", "--callers=all")[0] == everything
    assert sorted(table_functions(fleet)[0]) == sorted(everything)
    assert [row["function"] for row in rows(fleet, "top", "--sort=total", "--callers=marked")
            if row["passes_on"]] == folded
    assert [row["function"] for row in rows(fleet, "top", "--sort=total", "--callers=folded")
            ] == shown


def test_callers_are_folded_within_each_part_and_never_when_focused_on(fleet):
    top = rows(fleet, "top", "--by=service,function", "--sort=total", "--callers=folded")
    assert [row["function"] for row in top if row["service"] == "cron"] == ["copy", "tick"]
    assert "loop" in table_functions(fleet, "--sort=total", "--focus=^loop$")[0]


def test_under_recursion_the_innermost_call_decides_with_any_keys(collector):
    mixed_stacks.send(collector, mixed_stacks.batch_of({
        "a even odd even odd even end": 50, "a even end": 50, "a walk walk walk step": 30,
        "a walk step": 30, "a ping pong ping": 20, "a f g f h": 20, "a f g": 20}))
    for keys in "function", "host,function":
        top = rows(collector, "top", "--by", keys, "--callers=marked")
        assert {row["function"] for row in top if row["passes_on"]} == {"even", "walk", "pong"}


def test_a_caller_stays_for_its_own_cost_or_for_a_callee_without_a_name(tmp_path):
    stripped = user("hidden", module=keyed.Module("libc.so.6", "stripped"))
    exported = user("exported", module=keyed.LIBC), user("local", module=stripped.module)
    store = Planter().add({("_start", stripped, "main", "busy", "thin", "leaf"): 94,
                           ("_start", stripped, "main", *exported): 50,
                           ("_start", stripped, "main", "busy", "thin"): 1,
                           ("_start", stripped, "main", "busy"): 5}, time=START).store(tmp_path)
    top = farstack("top", "--data", store.path, "--sort=total").stdout
    assert [line.split()[-2].partition("0x")[0] for line in top.splitlines()[1:]] == [
        "busy", "leaf", "libc.so.6+", "exported"]


def test_functions_of_one_name_are_told_apart_by_their_module(fleet):
    for module, caller, total, own in ("libcodec.so", "encode", 90, 30), ("libzip.so", "archive",
                                                                          120, 120):
        function = "pack", "--in", module
        assert pick(rows(fleet, "callers", *function), "function", "count") == [(caller, total)]
        assert ("[self]", own) in pick(rows(fleet, "callees", *function), "function", "count")
        assert sum(row["total_count"] for row in rows(fleet, "timeline", *function)) == total
        assert pick(rows(fleet, "lines", *function)[:1], "file", "self_count") == [
            (f"/src/{module}.c", own)]
    assert pick(rows(fleet, "lines", "pack"), "module", "line") == [
        ("libzip.so", 5), ("libcodec.so", 5), ("libcodec.so", 6)]
    assert "libcodec.so, libzip.so; --in chooses one" in ask(fleet, "callers", "pack").stderr
