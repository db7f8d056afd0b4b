"""clang and llvm-bolt accept our profiles and use them, and LLVM's own converters agree with us."""

import collections
import contextlib
import platform
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from branch_records import BRANCH_ANY, BRANCH_ANY_CALL, Trace
from harness import FARSTACK, Collector, Process, build_id, farstack, record, run, wait_for
from perf_data import import_recording
from test_exports import pprof

SOURCES = Path(__file__).parent / "workloads/pgo"
LINES = (SOURCES / "shapes.c").read_text().splitlines()
FLAGS = ["-O2", "-g", "-fdebug-info-for-profiling", "-Wl,--emit-relocs,--build-id=sha1"]
ROUNDS = 30_000_000
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the traces are of x86-64")


def tool(*names):
    return next(filter(shutil.which, names), None) or pytest.skip(f"needs {names[0]}")


def clang(output, *flags):
    """Returns the compiler's remarks."""
    return run(tool("clang"), *FLAGS, *flags, SOURCES / "shapes.c", SOURCES / "other.c",
               "-o", output).stderr


def bolt(program, profile, output):
    result = run(tool("llvm-bolt-16", "llvm-bolt"), program, "-data", profile, "-o", output,
                 "-reorder-blocks=ext-tsp", "-reorder-functions=hfsort", "-no-threads")
    assert run(output, 1000).stdout == run(program, 1000).stdout
    return result.stdout + result.stderr


def export(store, form, module="shapes", *arguments, **options):
    return farstack("export", "--data", store.path, "--format", form, "--module", module,
                    *arguments, **options)


def declaration(function):
    return next(n for n, line in enumerate(LINES) if re.match(rf"\w.* {function}\(", line))


def offset(text, function):
    """The distance from a function's declaration to the next line with the text."""
    return next(n for n, line in enumerate(LINES[declaration(function):]) if text in line)


def parse_llvm(text):
    """Maps a path of functions and sites to its number, which for a function is its total."""
    numbers, path = {}, []
    for line in text.splitlines():
        del path[len(line) - len(line.lstrip()):]
        first, *rest = line.split()
        if not rest:
            name, total, head = first.split(":")
            path = [name]
            numbers[name], numbers[f"{name} head"] = int(total), int(head)
        elif rest[0].isdigit():
            site = " ".join([*path, first[:-1]])
            numbers[site] = int(rest[0])
            for name, count in (target.split(":") for target in rest[1:]):
                numbers[f"{site} calls {name}"] = int(count)
        else:
            name, total = rest[0].split(":")
            path.append(f"{first[:-1]} {name}")
            numbers[" ".join(path)] = int(total)
    return numbers


def matching(numbers, pattern):
    return [number for key, number in numbers.items() if re.fullmatch(pattern, key)]


def parse_edges(text):
    edges = collections.Counter()
    for fields in map(str.split, text.splitlines()):
        # perf2bolt prefers the form NAME/FILE/N for a local symbol.
        edges[tuple(re.sub(r"/.*\.c/1", "", field) for field in fields[:6])] += int(fields[7])
    return edges


@pytest.fixture(name="program", scope="module")
def program_fixture(tmp_path_factory):
    program = tmp_path_factory.mktemp("pgo") / "shapes"
    clang(program)
    return program


@pytest.fixture(name="sampled", scope="module")
def sampled_fixture(program):
    return record(program.parent / "sampled", "-F", 4000, "--", program, ROUNDS)


@pytest.fixture(name="trace_of", scope="module")
def trace_of_fixture(workload):
    return lambda program, steps=20000: Trace(workload("pgo/step.c"), program, ROUNDS, "trap",
                                              steps=steps)


@pytest.fixture(name="trace", scope="module")
def trace_fixture(program, trace_of):
    return trace_of(program)


def import_trace(data, trace, *arguments):
    recording = data.with_suffix(".perf")
    recording.write_bytes(trace.recording(*arguments))
    return import_recording(data, recording)


@pytest.fixture(name="branches", scope="module")
def branches_fixture(program, trace):
    return import_trace(program.parent / "branches", trace)


@pytest.mark.parametrize("store", ["sampled", "branches"])
def test_clang_uses_the_profile(store, request, program, tmp_path):
    result = export(request.getfixturevalue(store), "llvm-sample")
    assert ("without LBR" if store == "sampled" else "taken branches (LBR)") in result.stderr
    numbers = parse_llvm(result.stdout)
    call = offset("shapes[i", "work")
    usual, = matching(numbers, rf"work {call}(\.\d+)? calls usual")
    assert usual > 5 * sum(matching(numbers, rf"work {call}(\.\d+)? calls unusual"))
    assert matching(numbers, rf"work {offset('never', 'work')}(\.\d+)?") == [0]
    assert numbers["usual head"] > 0
    assert max(matching(numbers, r"usual 2(\.\d+)? scramble 3(\.\d+)? rotate 2")) > 0

    (tmp_path / "profile").write_text(result.stdout)
    remarks = clang(tmp_path / "better", f"-fprofile-sample-use={tmp_path / 'profile'}",
                    "-Rpass=sample-profile|pgo-icall", "-Rpass-analysis=sample-profile")
    assert "warning" not in remarks
    assert re.search(rf"Applied \d+ samples from profile \(offset: {call}\b", remarks)
    assert re.search("Promote indirect call to usual|'usual' inlined into 'work'", remarks)
    assert run(tmp_path / "better", 1000).stdout == run(program, 1000).stdout


@pytest.mark.parametrize("store", ["sampled", "branches"])
def test_bolt_uses_the_profile(store, request, program, tmp_path):
    text = export(request.getfixturevalue(store), "bolt").stdout
    assert text.startswith("no_lbr cpu-clock") == (store == "sampled")
    assert {"work", "usual/1", "helper/1", "helper/2"} <= set(text.split())
    (tmp_path / "fdata").write_text(text)
    log = bolt(program, tmp_path / "fdata", tmp_path / "better")
    assert int(re.search(r"(\d+) out of \d+ functions .* non-empty execution profile", log)[1]) >= 4
    assert int(re.search(r"reordering modified layout of (\d+)", log)[1]) >= 1
    assert not re.search("invalid|stale|was ignored", log)


def test_bolt_gets_the_share_of_each_function(sampled):
    counts = collections.Counter()
    for line in export(sampled, "bolt").stdout.splitlines()[1:]:
        counts[line.split()[1].split("/")[0]] += int(line.split()[3])
    for name in "work", "helper":
        share = sampled.value("SELECT total(weight * (leaf = ?)) / total(weight) FROM samples "
                              "JOIN stacks USING (stack_id)", name)
        assert counts[name] == pytest.approx(share * sampled.count(), rel=0.1)


def test_branches_agree_with_llvm_profgen(branches, trace, program, tmp_path):
    (tmp_path / "script").write_text(trace.script())
    run(tool("llvm-profgen-14", "llvm-profgen"), f"--binary={program}", "--format=text",
        f"--perfscript={tmp_path / 'script'}", f"--output={tmp_path / 'theirs'}")
    theirs = parse_llvm((tmp_path / "theirs").read_text())
    # Code without a line has an offset near 65536 there, and no record here.
    theirs = {key: number for key, number in theirs.items() if not re.search(r" 65\d\d\d", key)}
    assert parse_llvm(export(branches, "llvm-sample").stdout) == theirs


def test_branches_agree_with_perf2bolt(branches, trace, program, tmp_path):
    (tmp_path / "aggregated").write_text(trace.aggregated())
    run(tool("llvm-bolt-16", "llvm-bolt"), program, "-aggregate-only", "-pa",
        "-p", tmp_path / "aggregated", "-o", tmp_path / "theirs")
    theirs = parse_edges((tmp_path / "theirs").read_text())
    ours = parse_edges(export(branches, "bolt").stdout)
    # BOLT 16 also lists returns into the middle of a caller, and the jumps of PLT stubs.
    assert ours == {edge: count for edge, count in theirs.items()
                    if (edge[1] == edge[4] or edge[5] == "0") and "plt" not in edge[1].lower()}
    assert len(ours) > 20


@pytest.mark.parametrize("flags", [["-no-pie", "-fno-pic"], ["-fuse-ld=lld", "-gdwarf-4"]])
def test_other_layouts_of_the_file(flags, trace_of, tmp_path):
    clang(tmp_path / "shapes", *flags)
    store = import_trace(tmp_path / "data", trace_of(tmp_path / "shapes", 4000))
    numbers = parse_llvm(export(store, "llvm-sample").stdout)
    assert numbers["usual head"] == sum(matching(numbers, "work .* calls usual")) > 50
    edges = parse_edges(export(store, "bolt").stdout)
    assert sum(count for edge, count in edges.items()
               if edge[4:] == ("usual/1", "0")) == numbers["usual head"]


def test_branches_are_no_samples_and_count_once(branches, trace, tmp_path):
    store = import_trace(tmp_path / "data", trace)
    import_recording(store.path, tmp_path / "data.perf")
    assert store.count() == len(trace.records)
    assert not store.rows("SELECT stack_id FROM stack_frames WHERE NOT inlined "
                          "GROUP BY stack_id HAVING count(*) > 1")
    assert export(store, "bolt").stdout == export(branches, "bolt").stdout
    farstack("check", "--data", store.path)


def test_filtered_branches_are_not_used(trace, tmp_path):
    store = import_trace(tmp_path / "data", trace, BRANCH_ANY_CALL)
    assert export(store, "bolt").stdout.startswith("no_lbr cycles\n")


def test_branches_that_contradict_the_code_are_left_out(trace, tmp_path):
    """An interrupt leaves from any instruction, and one false edge would spoil its function."""
    good = trace.records[0]
    bad = [[(target, 0xffffffff81000000) for _, target in good],
           [(source + 1, target + 1) for source, target in good]]
    noisy = import_trace(tmp_path / "data", trace, BRANCH_ANY, trace.records + bad)
    (tmp_path / "fdata").write_text(export(noisy, "bolt").stdout)
    assert not re.search("invalid|stale", bolt(trace.program, tmp_path / "fdata", tmp_path / "out"))


def test_branches_go_with_their_samples(branches, tmp_path):
    shutil.copytree(branches.path, tmp_path / "data")
    with contextlib.closing(sqlite3.connect(tmp_path / "data/farstack.db")) as db, db:
        db.execute("UPDATE _buckets SET ages_from = time")
    with Collector(tmp_path / "data", "--retention", "100000d", "--rollup", "1d:1h") as collector:
        wait_for(lambda: collector.store.value("SELECT min(duration) FROM samples") == 86400)
    assert export(collector.store, "bolt").stdout == export(branches, "bolt").stdout
    with Collector(tmp_path / "data", "--retention", "1d") as collector:
        wait_for(lambda: collector.store.value("SELECT count(*) FROM _branches") == 0)


def test_branches_keep_to_their_budget(trace, tmp_path):
    def change(statement):
        with contextlib.closing(sqlite3.connect(store.database)) as db, db:
            db.execute(statement)

    store = import_trace(tmp_path / "data", trace, BRANCH_ANY, trace.records[:1])
    rows, counted = store.rows("SELECT count(*), sum(count) FROM _branches")[0]
    change("UPDATE _branch_hours SET size = 250000")
    change("INSERT INTO _branch_hours VALUES (0, 0, 'older', 900000)")
    import_trace(tmp_path / "data", trace, BRANCH_ANY, [trace.records[0]] * 3 + trace.records[1:])
    assert "older" not in store.column("SELECT build_id FROM _branch_hours")
    own = "FROM _branches WHERE hour_id IN (SELECT id FROM _branch_hours WHERE size = 250000)"
    assert store.value(f"SELECT count(*) {own}") == rows
    assert store.value(f"SELECT sum(count) {own}") > counted


def test_a_server_gives_the_same_profiles(sampled, branches):
    for store in sampled, branches:
        with Process(FARSTACK, "serve", "--data", store.path, "--http", "127.0.0.1:0") as server:
            url = server.wait_for_log(r"serving on (\S+)\n")[1]
            for form in "llvm-sample", "bolt":
                assert farstack("export", "--server", url, "--format", form, "--module",
                                "shapes").stdout == export(store, form).stdout


def test_pprof_has_the_start_lines_of_dwarf(sampled, tmp_path):
    farstack("export", "--data", sampled.path, "--comm", "shapes", "-o", tmp_path / "cpu.pprof")
    raw = pprof(tmp_path / "cpu.pprof", "-raw")
    assert "Comment: farstack export --event cpu-clock --comm shapes" in raw
    for function in "work", "scramble", "rotate":
        starts = re.findall(rf" {function} \S+ s=(\d+)", raw)
        assert set(starts) == {str(declaration(function) + 1)}


def test_the_module_must_be_one_build_with_debuginfo(program, trace, trace_of, tmp_path):
    unstripped, stripped = tmp_path / "full", tmp_path / "shapes"
    clang(unstripped, "-O1")
    run("strip", "-o", stripped, unstripped)
    import_trace(tmp_path / "data", trace)
    store = import_trace(tmp_path / "data", trace_of(stripped, 4000))

    def refusal(*arguments, status=1):
        result = export(store, *arguments, status=status)
        assert result.stdout == ""
        return result.stderr

    assert re.search(f"2 builds are called shapes.*{build_id(program)[:16]}.*"
                     f"{build_id(stripped)[:16]}", refusal("bolt"))
    assert "there are shapes" in refusal("bolt", "shape")
    assert "only with" in refusal("folded", status=2)
    assert "--module" in farstack("export", "--data", store.path, "--format", "bolt",
                                  status=2).stderr
    assert "no DWARF" in refusal("llvm-sample", build_id(stripped))
    assert "no symbol table" in refusal("bolt", build_id(stripped))
    run("objcopy", "--only-keep-debug", unstripped, tmp_path / "debug")
    farstack("debuginfo", "add", "--data", store.path, tmp_path / "debug")
    assert "work" in parse_llvm(export(store, "llvm-sample", build_id(stripped)[:8]).stdout)
    assert "usual/1" in export(store, "bolt", build_id(stripped)).stdout


@pytest.mark.parametrize("event, message", [
    ("cpu-clock/branch_type=any/", "only hardware events"),
    ("cycles/branch_type=any_call/", "the only branch_type"),
    ("cycles/branch_type=any,call-graph=lbr/", "either branches or a call stack"),
])
def test_the_agent_refuses_branches_that_it_cannot_use(event, message, tmp_path):
    assert message in farstack("record", "--data", tmp_path, "-e", event, "--", "true",
                               status=2).stderr
