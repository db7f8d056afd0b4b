"""The reports on planted samples, whose answers are known, and the API that serves them."""

import json
import re
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter

import pytest
from pytest import approx

import planted
from harness import FARSTACK, Process, farstack
from planted import END, KEEP_ALL, RELEASE, START, Planter

VERSIONS = ["--base", "--label version=1", "--to", "--label version=2"]


class Server(Process):
    def __init__(self, store, *arguments):
        super().__init__(FARSTACK, "serve", "--data", store.path, "--http", "127.0.0.1:0",
                         *arguments)
        self.url = self.wait_for_log(r"serving on (\S+)\n")[1]

    def get(self, path, headers=None, **parameters):
        """The status, the body and the summary."""
        url = f"{self.url}{path}?{urllib.parse.urlencode(parameters, doseq=True)}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            answer = opener.open(urllib.request.Request(url, headers=headers or {}))
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            body = answer.read().decode()
            is_json = answer.headers["Content-Type"] == "application/json"
            return (answer.status, json.loads(body) if is_json else body,
                    json.loads(answer.headers["Farstack-Summary"] or "null"))

    def flame(self, **parameters):
        """The nodes, by the names from below the root down to them."""
        status, body, _ = self.get("/api/v1/flame", **parameters)
        assert status == 200, body
        nodes, path = {}, []
        for index, frame in enumerate(body["frame"]):
            path[body["depth"][index]:] = [body["frames"][frame]["name"]]
            nodes[tuple(path[1:])] = body["frames"][frame] | {
                key: values[index] for key, values in body.items()
                if key not in ("frames", "base_seconds")}
        return nodes


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return planted.fleet().store(tmp_path_factory.mktemp("fleet"))


@pytest.fixture(scope="module")
def server(store):
    with Server(store) as server:
        yield server
        server.stop()


def report(store, *words):
    return json.loads(farstack(*words, "--data", store.path, "--format", "json").stdout)


def column(rows, key, value):
    return {row[key]: row[value] for row in rows}


def test_callers_and_callees_split_the_total(store):
    callers = report(store, "callers", "malloc")
    assert column(callers, "function", "cores") == approx({"parse": 1.5, "render": 0.5})
    assert column(callers, "function", "share") == approx({"parse": 75, "render": 25})
    assert column(report(store, "callees", "checksum"), "function", "cores") == approx(
        {"[self]": 2, "mix": 0.5})


def test_recursion_counts_once_among_neighbours(store):
    assert column(report(store, "callers", "walk"), "function", "cores") == approx(
        {"[truncated]": 1})
    assert [row["function"] for row in report(store, "callers", "_start")] == ["[root]"]
    assert column(report(store, "callees", "walk"), "function", "cores") == approx({"[self]": 1})


def test_lines_have_their_own_cost_and_that_of_their_calls(store):
    rows = report(store, "lines", "checksum", "--host", "web1")
    assert [(row["file"], row["line"], row["self_cores"], row["total_cores"]) for row in rows] == [
        ("/src/server.c", 71, approx(0.3), approx(0.3)),
        ("/src/server.c", 74, approx(0.1), approx(0.1)), ("/src/server.c", 75, 0, approx(0.1))]
    assert "debuginfo add" in farstack("lines", "applyRules", "--data", store.path).stderr


def test_the_timeline_marks_when_a_cost_began(store):
    rows = report(store, "timeline", "validate")
    assert column(rows, "time", "total_cores") == approx(
        {time: 0.5 if time < RELEASE else 2.5 for time in range(START, END, 10)})
    assert {row["time"]: row["change"] for row in rows if row["change"]} == {RELEASE: "rose"}
    assert not any(row["change"] for row in report(store, "timeline", "malloc"))
    wide = report(store, "timeline", "serve", "--step", "15s")
    assert {(row["duration"], row["self_count"]) for row in wide} == {(20, 0)}


def test_the_timeline_tells_idle_from_unwatched_and_finds_a_burst(tmp_path):
    planter = Planter()
    counts = [50, 56, 47, None, 52, 45, 200, 210, 190, 51, 48, 55, 0, 0]
    for step, count in enumerate(counts):
        if count is not None:
            planter.add({"main work": count}, time=START + 10 * step)
    rows = report(planter.store(tmp_path), "timeline", "work")
    assert [row["total_cores"] for row in rows] == [
        count and approx(count / 100) for count in counts]
    assert {step: row["change"] for step, row in enumerate(rows) if row["change"]} == {
        6: "rose", 9: "fell", 12: "fell"}


def test_diff_ranks_the_change_and_marks_noise(store):
    worst, *others = report(store, "diff", *VERSIONS)
    assert (worst["function"], worst["verdict"], worst["share_verdict"]) == (
        "validate", "grew", "grew")
    assert (worst["base_cores"], worst["to_cores"], worst["change_cores"]) == approx((0.5, 2.5, 2))
    assert {(row["verdict"], round(row["change_cores"], 6)) for row in others} == {("noise", 0)}
    by_time = report(store, "diff", "--host", "web1", "--sort", "total", "--base",
                     f"--since={RELEASE}", "--to", f"--until '{START + 20}'")
    assert {row["function"] for row in by_time if row["verdict"] == "shrank"} >= {"validate"}
    assert column(by_time, "function", "change_cores")["serve"] == approx(-0.4)


def test_a_side_replaces_the_shared_filter_on_the_same_thing(store):
    rows = report(store, "diff", "--host", "web1", "--label", "version=1", "--base", "",
                  "--to", "--host web4")
    assert {row["function"]: row["change_cores"] for row in rows
            if row["verdict"] != "noise"} == approx({"compact": 1.5})


def test_diff_is_fair_when_versions_change_within_a_bucket(tmp_path):
    planter = Planter()
    for version, first, end in (1, 0, 23), (2, 23, 70):
        for second in range(first, end):
            planter.add({"main work": 10}, time=START + second, seconds=1,
                        labels={"version": str(version)})
    (row,) = report(planter.store(tmp_path), "diff", *VERSIONS)
    assert (row["base_cores"], row["to_cores"], row["verdict"]) == (approx(1), approx(1), "noise")


def test_diff_warns_when_a_side_has_no_bucket_of_its_own(tmp_path):
    planter = Planter()
    for version, first, seconds in (1, 0, 2), (2, 2, 8):
        planter.add({"main work": 10 * seconds}, time=START + first, seconds=seconds,
                    labels={"version": str(version)}, comm=f"server{version}")
    store = planter.store(tmp_path)
    by_name = ["--base=--comm server1", "--to=--comm server2"]
    assert "go by share" in farstack("diff", *by_name, "--data", store.path).stderr
    assert "go by share" not in farstack("diff", *VERSIONS, "--data", store.path).stderr


def test_outliers_differ_in_load_or_in_kind(store, tmp_path):
    first, *others = report(store, "outliers")
    assert (first["host"], first["verdict"], first["function"]) == ("web4", "outlier", "compact")
    assert first["cores_ratio"] == approx(3.7 / 2.2)
    assert [row["verdict"] for row in others] == [None] * 4

    planter = Planter()
    for number in range(6):
        planter.add({"main work": 300 + 7 * number, "main gc": 100}, host=f"usual{number}")
    planter.add({"main work": 150, "main gc": 250}, host="other-work")
    planter.add({"main work": 60, "main gc": 20}, host="idle")
    planter.add({"main work": 64, "main gc": 20}, host="just-started", seconds=2)
    planter.add({"main gc": 4}, host="too-few-samples", seconds=1, weight=10**9)
    rows = report(planter.store(tmp_path), "outliers")
    assert {row["host"] for row in rows if row["verdict"]} == {"other-work", "idle"}


@pytest.mark.parametrize("words, reason", [
    (["callers", "mallc"], "no such function.*did you mean 'malloc'"),
    (["lines", "mutex", "-e", "offcpu"], "did you mean 'pthread_mutex_lock'"),
    (["callees", "parse", "--focus", "compact"], "with that function that passes --focus"),
    (["top", "--pid", "7654321"], "no such pid.*rolled-up samples have no pid"),
    (["timeline", "--host", "web9"], "no such host: 'web9'"),
    (["top", "--host", "web9", "--since", START], "no such host: 'web9' in that range of time"),
    (["outliers", "--since", "1h"], "only from 2023-11-14T22:13:20 to 2023-11-14T22:15:20"),
    (["diff", "--base", "--label version=0", "--to", ""], "base: no such label: 'version=0'"),
    (["diff", "--base", "--host a\f\vb", "--to", ""], "base: no such host: 'a.+b'"),
])
def test_an_empty_report_says_why(store, words, reason):
    result = farstack(*words, "--data", store.path, "--format", "json", env={"TZ": "UTC"})
    assert json.loads(result.stdout) == []
    assert re.search(reason, result.stderr), result


@pytest.mark.parametrize("words, status", [
    (["top", "--label", "zone=a", "--label", "zone=b", "--limit", "3"], 0),
    (["top", "--by", "zone", "--format", "csv"], 0),
    (["stacks", "--since", "2023-11-15T09:14:20", "--focus", "a|b&c=%"], 0),
    (["callers", "malloc"], 0), (["callees", "nothing"], 0), (["lines"], 0),
    (["timeline", "validate"], 0), (["diff", *VERSIONS], 0), (["outliers"], 0),
    (["export", "--weight"], 0), (["export", "--format", "svg", "--invert"], 0),
    (["export", "--format", "html"], 0), (["debuginfo", "list"], 0), (["debuginfo", "missing"], 0),
    (["sql", "-- A comment\nSELECT count(*) FROM hosts"], 0), (["sql", "SELEC"], 1),
    (["status", "--wait", "--check"], 1), (["status", "--format", "json"], 0),
    (["callers"], 2), (["callers", "a", "b"], 2), (["top", "--focus", "("], 2),
    (["timeline", "--step", "0"], 2), (["export", "--format", "png"], 2),
    (["diff", "--base", ""], 2), (["diff", "--base", "version=1", "--to", ""], 2),
    (["diff", "--base", "--host 'a", "--to", ""], 2), (["diff", "--base=--help", "--to="], 2),
    (["diff", "--base", "-e cpu-clock", "--to", "-e offcpu"], 2),
])
def test_a_server_answers_as_the_directory_does(store, server, words, status):
    local, remote = [farstack(*words, *source, status=status, env={"TZ": "Australia/Sydney"})
                     for source in (["--data", store.path], ["--server", server.url])]
    assert (remote.stdout, remote.stderr) == (local.stdout, local.stderr)
    assert local.stderr if status else local.stdout + local.stderr


def test_the_api_gives_json_and_a_summary(store, server):
    status, rows, summary = server.get("/api/v1/top", limit=2, host=["web1", "web2"])
    everything = report(store, "top", "--host=web1", "--host=web2")
    assert (status, rows) == (200, everything[:2])
    assert summary | {"notes": None} == {
        "event": "cpu-clock", "is_clock": True, "rate_unit": "cores", "is_wait": False,
        "count": 5280, "weight": 528 * 10**9,
        "seconds": 120, "start": START, "end": END, "why_empty": None, "notes": None,
        "omitted_rows": len(everything) - 2, "keys": ["function"]}
    choices = {(row["kind"], row["value"]) for row in server.get("/api/v1/choices")[1]}
    assert choices >= {("event", "offcpu"), ("host", "web5"), ("label", "zone=b"), ("state", "io")}
    ranged = server.get("/api/v1/choices", since=START, until=END)[1]
    assert {(row["kind"], row["value"]) for row in ranged} == choices
    assert server.get("/api/v1/choices", since="soon")[0] == 400


@pytest.mark.parametrize("path, parameters, status, complaint", [
    ("/api/v1/top", {"data": "/"}, 400, "no parameter 'data'"),
    ("/api/v1/export", {"output": "x"}, 400, "no parameter 'output'"),
    ("/api/v1/top", {"tz": "../x"}, 400, "tz"), ("/api/v1/flame", {"invert": "2"}, 400, "invert"),
    ("/api/v1/sql", {}, 405, "method"), ("/api/v1/record", {}, 404, "nothing"),
    ("/metrics", {}, 404, "only farstack-collector"), ("/other", {}, 404, "nothing"),
])
def test_the_api_refuses_what_it_does_not_offer(server, path, parameters, status, complaint):
    got, body, _ = server.get(path, **parameters)
    assert got == status and complaint in body["error"]


def test_the_flame_tree_is_that_of_the_folded_stacks(store, server):
    expected = Counter()
    for line, count in store.folded().items():
        frames = line.split(";")[1:]
        cut = {"walk": ["[truncated]"], "libvendor.so+0x1002": ["[no_binary]"]}.get(frames[0], [])
        frames = cut + frames
        expected.update({tuple(frames[:depth]): count for depth in range(len(frames) + 1)})
    nodes = server.flame()
    assert {path: node["count"] for path, node in nodes.items()} == expected
    kinds = {node["name"]: (node["kind"], node["inlined"]) for node in nodes.values()}
    assert [kinds[name] for name in ("mix", "vfs_read", "applyRules", "[truncated]")] == [
        ("user", True), ("kernel", False), ("jit", False), ("incomplete", False)]
    inverted = server.flame(invert=1)
    assert inverted["malloc", "parse"]["count"] == expected["_start", "main", "serve", "parse",
                                                            "malloc"]


def test_a_cut_flame_tree_keeps_the_heaviest_and_can_zoom(server):
    nodes, few = server.flame(), server.flame(nodes=8)
    assert len(few) == 8 and all(few[path]["self"] == nodes[path]["self"] for path in few)
    assert min(node["weight"] for node in few.values()) >= max(
        node["weight"] for path, node in nodes.items() if path not in few)
    path = ("_start", "main", "serve", "read")
    assert (*path, "vfs_read", "copy_to_user") in server.flame(nodes=3, zoom=path)


def test_a_differential_flame_tree_has_both_sides(server):
    node = server.flame(base="--host web4", to="--host web1")["_start", "main", "compact"]
    assert (node["base_count"], node["count"]) == (1800, 0)


def test_serve_asks_for_tokens_but_gives_the_page(store, tmp_path, cleanup):
    (tmp_path / "tokens").write_text(f"ann read {'r' * 32}\n")
    server = cleanup.enter_context(Server(store, "--tokens", tmp_path / "tokens"))
    assert server.get("/")[0] == 200
    assert server.get("/api/v1/top")[0] == 401
    assert server.get("/api/v1/top", {"Authorization": f"Bearer {'r' * 32}"})[0] == 200


def test_serve_needs_data(tmp_path):
    assert "farstack.db" in farstack("serve", "--data", tmp_path, status=1).stderr


def test_a_collector_serves_the_page_and_the_api(start_collector):
    collector = start_collector(*KEEP_ALL)
    Planter().add({"main work": 3}).send(collector)
    assert "<html" in Server.get(collector, "/")[1]
    assert farstack("export", "--server", collector.url).stdout == "worker;main;work 3\n"
