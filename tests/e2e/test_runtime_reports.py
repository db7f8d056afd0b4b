"""What the reports and exports show of a runtime's frames."""

import json
import os
import re
import xml.etree.ElementTree as ElementTree

import pytest

import mixed_stacks
import planted
import wire
from clickhouse import Cluster, needs_clickhouse
from harness import Collector, farstack, record
from mixed_stacks import GROWTH, OUTLIER, TOTAL, batch_of, cut_batch, send
from test_cli import on_terminal
from test_exports import SVG, boxes, needs_go, pprof, pprof_stacks
from test_reports import VERSIONS, Server

ONE = ["--host", "web1", "--label", "version=1"]  # These select mixed_stacks.STACKS.
FRAMES = ["all", "runtime", "native"]
APP, JOBS, HOOK = "/srv/1/app.py", "/srv/1/jobs/__init__.py", "/srv/1/hook.rb"
DEEP = "[truncated]@.py:0 deep@a.py:3"  # A runtime's stack that lacks its outer frames.


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("fleet")) as collector:
        return mixed_stacks.send_fleet(collector)


def ask(store, *words, **options):
    return farstack(*words, "--data", store.path, **options)


def rows(store, *words):
    return json.loads(ask(store, *words, "--format=json").stdout)


def table(store, columns, *words):
    return [tuple(row[name] for name in columns.split()) for row in rows(store, *words)]


def test_runtime_keeps_only_its_frames_and_leaves_other_stacks_whole(fleet):
    assert fleet.folded(*ONE, "--frames=runtime") == {
        "worker;<module>;run": 38, "worker;<module>;run;Mill.turn": 25,
        "worker;<module>;run;run": 5, "worker;Mill::turn": 2, "worker;start;run;malloc": 30}


def test_native_drops_the_frames_of_runtimes(fleet):
    assert fleet.folded(*ONE, "--frames=native") == {
        "worker;start;eval": 10, "worker;start;eval;call;malloc": 20,
        "worker;start;eval;sort;eval": 25, "worker;start;eval;run": 5,
        "worker;start;eval;embed;malloc": 8, "worker;start;vm": 2, "worker;start;run;malloc": 30}


def test_all_is_the_default(fleet):
    assert fleet.folded(*ONE) == fleet.folded(*ONE, "--frames=all") == {
        ";".join(["worker", *re.sub(r"@\S+", "", stack).split()]): count
        for stack, count in mixed_stacks.STACKS.items()}


@pytest.mark.parametrize("frames", FRAMES)
def test_totals_do_not_depend_on_the_frames(fleet, frames):
    for column, words in [("self_count", ["top"]), ("self_count", ["top", "--by=module"]),
                          ("count", ["top", "--by=language"]), ("count", ["top", "--by=host"]),
                          ("count", ["stacks"]), ("self_count", ["lines"]),
                          ("total_count", ["timeline"]), ("count", ["outliers"])]:
        assert sum(row[column] for row in rows(fleet, *words, "--frames", frames)) == TOTAL, words


def test_a_stack_without_native_frames_still_counts(collector):
    store = send(collector, batch_of({"f@a.py:1": 3}))
    assert store.folded("--frames=native") == {"worker;[no native frames]": 3}


def test_focus_and_ignore_see_the_hidden_frames(fleet):
    assert table(fleet, "function file self_count", "top", *ONE, "--frames=runtime",
                 "--focus=^malloc$", "--ignore=^embed$", "-n2") == [
        ("malloc", None, 30), ("run", APP, 20)]
    assert fleet.folded(*ONE, "--frames=native", r"--focus=Mill\.turn") == {
        "worker;start;eval;sort;eval": 25}


def test_functions_of_one_name_differ_by_language_and_file(fleet):
    found = table(fleet, "function module language file self_count total_count", "top", *ONE,
                  "--frames=runtime")
    assert [row[1:] for row in found if row[0] == "run"] == [
        ("[python]", "python", APP, 30, 60), ("[ruby]", "ruby", HOOK, 8, 8),
        ("[python]", "python", JOBS, 5, 5), ("[jit]", None, None, 0, 30)]


def test_a_text_table_shows_files_and_says_how_to_hide_native_frames(fleet):
    top = ask(fleet, "top", *ONE)
    assert re.search(r" Mill\.turn +/srv/1/mill\.py\n", top.stdout)
    assert "--frames runtime" in top.stderr
    assert "--frames" not in ask(fleet, "top", *ONE, "--frames=runtime").stderr


def test_a_terminal_keeps_the_end_of_a_qualified_name(collector):
    name = "create_application.<locals>.RequestHandler.dispatch"
    store = send(collector, batch_of({f"{name}@a.py:1": 1}))
    assert " ...dispatch " in on_terminal(80, "top", "--data", store.path)


def test_reports_on_native_stacks_have_no_columns_for_runtimes(collector):
    store = send(collector, batch_of({"main work": 1}))
    for words, last in [(["top"], "module"), (["callers", "work"], "module"), (["lines"], "file"),
                        (["outliers"], "outlier_reason"),
                        (["diff", "--base=--host web1", "--to=--host web1"], "verdict_per_host")]:
        columns = list(rows(store, *words, "--frames=runtime")[0])
        assert columns[-1] == last and not any("language" in name for name in columns)


@pytest.mark.parametrize("frames", FRAMES)
def test_a_sample_counts_for_the_language_of_its_innermost_runtime_frame(fleet, frames):
    assert table(fleet, "language count percent", "top", "--by=language", *ONE, "--frames",
                 frames) == [("python", 60, 60), ("native", 30, 30), ("ruby", 8, 8), ("php", 2, 2)]


def test_a_label_called_language_is_ranked_as_in_release_1(collector):
    store = send(collector, batch_of({"f@a.py:1": 2}, labels=[["language", "de"]]),
                 batch_of({"f@a.py:1": 1}, "web2"))
    assert table(store, "language count", "top", "--by=language") == [("de", 2), (None, 1)]
    assert table(store, "language count", "top", "--by=language", "--host=web2") == [("python", 1)]


@pytest.mark.parametrize("place, count", [
    (APP, 60), ("app.py", 60), ("jobs/__init__.py", 5), ("python", 60), ("[ruby]", 8),
    ("native", 35), ("pp.py", 0)])
def test_in_chooses_among_functions_of_one_name(fleet, place, count):
    for column, report in [("count", "callers"), ("count", "callees"),
                           ("total_count", "timeline")]:
        assert sum(row[column] for row in rows(fleet, report, "run", "--in", place, *ONE)) == count


def test_namesakes_and_hidden_functions_are_explained(fleet):
    for words, text in [
            (["run"], f"in {APP}, {HOOK}, {JOBS} and 1 more; --in chooses one"),
            (["Mill.turn", "--in=app.py"], "did you mean --in '/srv/1/mill.py'?"),
            (["Mill.turn", "--frames=native"], "--frames native hides that function"),
            (["sort", "--frames=runtime"], "--frames runtime hides that native function")]:
        assert text in ask(fleet, "callers", *words, *ONE).stderr
    assert "--in" not in ask(fleet, "callers", "Mill.turn", *ONE).stderr
    assert "name one" in ask(fleet, "lines", "--in=app.py", status=2).stderr


def test_callers_callees_and_lines_are_those_of_the_shown_frames(fleet):
    def neighbours(*words):
        return table(fleet, "function count", *words, *ONE)

    assert neighbours("callers", "Mill.turn") == [("eval", 25)]
    assert neighbours("callers", "Mill.turn", "--frames=runtime") == [("run", 25)]
    assert neighbours("callees", "run", "--in=app.py", "--frames=runtime") == [
        ("[self]", 30), ("Mill.turn", 25), ("run", 5)]
    lines = ["line self_count total_count language", "lines", "run", "--in=app.py", *ONE]
    assert table(fleet, *lines) == [(4, 10, 40, "python"), (5, 0, 20, "python")]
    assert table(fleet, *lines, "--frames=runtime") == [(5, 20, 20, "python"),
                                                        (4, 10, 40, "python")]


def test_a_runtime_function_without_lines_is_not_blamed_on_dwarf(collector):
    store = send(collector, batch_of({"main Array#sort@a.rb:0": 1}))
    assert "the runtime gave no line" in ask(store, "lines", "Array#sort").stderr
    assert "DWARF" in ask(store, "lines", "main").stderr


def test_diff_matches_functions_whose_directory_changed(fleet):
    found = table(fleet, "function language file base_count to_count", "diff", *VERSIONS,
                  "--host=web1", "--frames=runtime")
    assert found[0] == ("run", "python", "__init__.py", 5, 5 + GROWTH)
    assert all(base == to for *_, base, to in found[1:])
    mixed = ask(fleet, "diff", "--base=--frames runtime", "--to=--host web1", status=2)
    assert "both sides must show the same frames" in mixed.stderr


@pytest.mark.parametrize("frames, function, language", [("runtime", "run", "ruby"),
                                                        ("all", "spin", None)])
def test_outliers_compare_the_innermost_shown_frames(fleet, frames, function, language):
    assert table(fleet, "host verdict function function_language", "outliers", "--frames",
                 frames)[0] == (OUTLIER, "outlier", function, language)


def test_only_a_stack_that_lacks_shown_frames_looks_cut(collector, cleanup):
    store = send(collector, cut_batch("top@a.py:1 whole@a.py:2"), cut_batch(DEEP),
                 batch_of({"main other": 1}))
    server = cleanup.enter_context(Server(store))

    def ends(**parameters):
        nodes = server.flame(**parameters)
        return {path: nodes[path[:1]]["kind"] for path, node in nodes.items() if node["self"]}

    assert ends(frames="runtime") == {
        ("top", "whole"): "runtime", ("[truncated]", "deep"): "incomplete",
        ("main", "other"): "jit"}
    assert set(ends(frames="runtime", invert=1)) == {
        ("whole", "top"), ("deep", "[truncated]"), ("other", "main")}
    for frames in "all", "native":
        assert {path[0] for path in ends(frames=frames)} == {"[no_binary]", "main"}
    assert table(store, "function", "callers", "top", "--frames=runtime") == [("[root]",)]
    assert table(store, "function", "callers", "deep", "--frames=runtime") == [("[truncated]",)]
    assert table(store, "name", "debuginfo", "missing", "--frames=runtime") == [("vm",)]


def test_frames_are_hidden_around_inlined_ones(start_collector):
    collector = start_collector(*planted.KEEP_ALL)
    planted.Planter().add({("main", "work", planted.inlined("mix")): 2}).send(collector)
    store = send(collector, batch_of({"main f@a.py:1 work": 1}))
    assert store.folded("--frames=runtime") == {"worker;main;work;mix": 2, "worker;f": 1}
    assert store.folded("--frames=native") == {"worker;main;work;mix": 2, "worker;main;work": 1}


def test_every_route_takes_frames_and_refuses_other_values(fleet, cleanup):
    server = cleanup.enter_context(Server(fleet))
    sides = {"base": "--label version=1", "to": "--label version=2"}
    for route, own in [("top", {}), ("stacks", {}), ("callers", {"function": "run"}),
                       ("callees", {"function": "run"}), ("lines", {}), ("diff", sides),
                       ("timeline", {"function": "run"}), ("outliers", {}), ("binaries", {}),
                       ("missing", {}), ("export", {}), ("flame", {}), ("flame", sides)]:
        status, _, summary = server.get(f"/api/v1/{route}", frames="native", **own)
        assert (status, summary["languages"]) == (200, ["python", "ruby", "php"]), route
        status, body, _ = server.get(f"/api/v1/{route}", frames="python", **own)
        assert status == 400 and "'python' is not all, runtime or native" in body["error"], route
    remote = farstack("callers", "run", "--in=ruby", "--frames=runtime", "--server", server.url)
    assert remote.stdout == ask(fleet, "callers", "run", "--in=ruby", "--frames=runtime").stdout

    turn = server.flame(frames="runtime", label="version=1")["<module>", "run", "Mill.turn"]
    assert (turn["kind"], turn["language"], turn["file"]) == ("runtime", "python", "/srv/1/mill.py")
    turn = server.flame(frames="runtime", **sides)["<module>", "run", "Mill.turn"]
    assert (turn["file"], turn["base_count"], turn["count"]) == ("mill.py", 100, 100)


@needs_go
@pytest.mark.parametrize("frames", FRAMES)
def test_pprof_reads_the_same_stacks(fleet, tmp_path, frames):
    ask(fleet, "export", "--frames", frames, "-o", tmp_path / "p.pprof")
    assert pprof_stacks(tmp_path / "p.pprof", "-sample_index=samples") == fleet.folded(
        "--frames", frames)


@needs_go
def test_pprof_has_files_lines_and_symbols_but_no_mapping_for_a_runtime(collector, tmp_path):
    batch = wire.Batch()
    batch.add_chain([mixed_stacks.address_of(batch, "Prog.run@Prog.java:7", "LProg;run()V"),
                     mixed_stacks.address_of(batch, "<module>@/a.py:3"), batch.function("main")])
    ask(send(collector, batch), "export", "-o", tmp_path / "p.pprof")
    raw = pprof(tmp_path / "p.pprof", "-raw")
    assert re.search(r": 0x0 Prog\.run Prog\.java:7\S* s=0\(LProg;run\(\)V\)\n", raw)
    assert re.search(r": 0x0 <module> /a\.py:3", raw)
    assert "language:[java]" in raw and "[python]" not in raw


def test_the_svg_colours_and_lists_the_languages_that_it_draws(fleet, tmp_path):
    def draw(frames):
        path = tmp_path / f"{frames}.svg"
        ask(fleet, "export", *ONE, "--frames", frames, "-o", path)
        notes = ElementTree.parse(path).find(f"{SVG}g[@id='notes']")
        legend = [text.text for text in notes.findall(f"{SVG}text")[1:]]
        colours = {box.get("fill") for box in notes.findall(f"{SVG}rect") if not box.get("class")}
        assert len(colours) == len(legend)
        return legend[:legend.index("user")], {box.kind for box in boxes(path) if box.name == "run"}

    assert draw("all") == (["python", "ruby", "php"], {"python", "ruby", "jit"})
    assert draw("native") == ([], {"jit"})


@needs_clickhouse
def test_clickhouse_gives_the_same_reports(tmp_path, cleanup):
    cluster = cleanup.enter_context(Cluster(tmp_path, size=1))
    collector = cleanup.enter_context(Collector(
        tmp_path / "data", "--clickhouse", cluster.url, "--clickhouse-interval", "200ms"))
    from_perf_map = wire.Batch()
    for name in "JS:*turn /a.js:5:1", "JS:^turn /a.js:5:1", "JS:*turn /b.js:1:1":
        from_perf_map.add_chain([from_perf_map.function(name)], weight=mixed_stacks.PERIOD)
    send(collector, cut_batch("top@a.py:1"), cut_batch(DEEP), from_perf_map)
    store = mixed_stacks.send_fleet(collector)
    # The exported page holds the flame graph, the functions and the lines for each kind of frames.
    for words in (["export", "--format=html"], ["top", "--by=language"], ["callers", "run"],
                  ["top", "--by=activity"], ["top", "--frames=runtime"],
                  ["diff", *VERSIONS, "--frames=runtime"], ["outliers", "--frames=runtime"]):
        local, shared = ask(store, *words), farstack(*words, "--clickhouse", cluster.url)
        assert (shared.stdout, shared.stderr) == (local.stdout, local.stderr), words


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for BPF")
def test_record_ends_with_the_command_that_shows_a_scripts_functions(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import time\n"
                      "def grind():\n"
                      "    while time.process_time() < 0.4: sum(range(10000))\n"
                      "grind()\n")
    store = record(tmp_path / "data", "--", "/usr/bin/python3", script)
    if problem := rows(store, "status")["runtimes"][0]["problem"]:
        pytest.skip(problem)
    command = store.log.splitlines()[-1].partition("run: farstack ")[2]
    assert farstack(*command.split()).stdout.splitlines()[1].split()[-2:] == ["grind", str(script)]
