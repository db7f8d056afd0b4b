"""Debug directories, `farstack debuginfo`, and the files that lie near a recorded binary."""

import csv
import io
import json
import signal
from pathlib import Path

import pytest

import wire
from debug_files import DIRECT, NAMED, Stripped, described, free_port, is_named, place
from harness import FARSTACK, WORKLOADS, Store, build_id, farstack, record, run, wait_for

NO_BUILD_ID = "-Wl,--build-id=none"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Stripped(tmp_path_factory.mktemp("app"))


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree").mkdir()
    return tmp_path / "tree"


def add(store, *paths, **options):
    return farstack("debuginfo", "add", "--data", store.path, *paths, **options)


def report(store, command, *arguments):
    output = farstack("debuginfo", command, "--data", store.path, "--format", "json", *arguments)
    return json.loads(output.stdout)


def split_dwarf(directory):
    """The program, and its .dwo file, which lies in the directory where it was compiled."""
    (directory / "objects").mkdir()
    run("gcc", "-O2", "-g", "-gsplit-dwarf", "-c", WORKLOADS / "layers.c",
        cwd=directory / "objects")
    run("gcc", "-o", directory / "layers", directory / "objects/layers.o")
    return directory / "layers", directory / "objects/layers.dwo"


def with_dwz(directory, **options):
    """The program, and the file that holds most of its DWARF strings."""
    common = directory / "build/common.dwz"

    def share(full):
        run("dwz", "-m", common, "-M", common, full, place(full, full.with_name("twin")))
    return Stripped(directory, prepare=share, **options), common


@pytest.mark.parametrize("running", [True, False])
def test_a_debug_file_added_later_names_old_samples(app, collector, running):
    store = collector.store
    collector.profile("--", app.program)
    state, origin, error = described(store)
    assert state == "stripped" and origin.startswith("agent") and "no debug file" in error
    samples = store.count()
    if not running:
        collector.stop()

    assert add(store, app.debug).stdout.split() == ["added", app.id, str(app.debug)]
    assert is_named(store) and store.count() == samples
    assert described(store) == ("debuginfo", "added layers.debug", None)
    assert set(store.rows("SELECT file LIKE '%layers.c', line BETWEEN 6 AND 10, inlined "
                          "FROM stack_frames WHERE function = 'inlined'")) == {(1, 1, 1)}


def test_missing_ranks_by_unnamed_weight_until_the_file_comes(app, tmp_path, workload):
    store = record(tmp_path / "data", "--", app.program)
    add(store, workload("spin.c"))
    first, *others = report(store, "missing")
    assert (first["name"], first["build_id"], first["state"]) == ("layers", app.id, "stripped")
    assert first["self_percent"] > 50 and "no debug file" in first["last_error"]
    assert first["self_count"] == store.count("leaf LIKE 'layers+0x%'")
    assert all(row["name"] for row in others)
    assert build_id(workload("spin.c")) in [row["build_id"] for row in report(store, "list")]
    assert report(store, "missing", "--host", "another") == []
    table = farstack("debuginfo", "missing", "--data", store.path, "--format", "csv").stdout
    assert next(csv.DictReader(io.StringIO(table)))["build_id"] == app.id

    add(store, app.debug)
    assert app.id not in [row["build_id"] for row in report(store, "missing")]


def test_add_is_recursive_and_idempotent_and_keeps_the_better_file(app, tmp_path, tree):
    store = Store(tmp_path / "data")
    place(app.full, tree / "a/b/layers")
    (tree / "notes.txt").write_text("not ELF")
    run("gcc", "-c", "-o", tree / "layers.o", WORKLOADS / "layers.c")
    assert add(store, tree).stdout.split()[::3] == ["added"]
    assert add(store, tree).stdout.split()[::3] == ["held"]
    assert add(store, app.program).stdout.split()[::3] == ["surpassed"]
    assert len(list((store.path / "debuginfo").iterdir())) == 1

    record(store.path, "--no-upload", "--", app.program)
    assert described(store) == ("debuginfo", "added layers", None)
    assert store.count("folded LIKE '%main;outer;inlined'") > store.count() / 2


def test_adds_at_the_same_time_all_succeed(app, start, tmp_path, workload):
    store = Store(tmp_path / "data")
    files = [app.debug, workload("spin.c"), app.program]
    adds = [start(FARSTACK, "debuginfo", "add", "--data", store.path, *files[:i % 3 + 1])
            for i in range(6)]
    for process in adds:
        process.wait()
    assert store.column("SELECT state FROM binaries") == ["debuginfo"] * 2


def test_add_names_each_bad_file_and_takes_the_rest(app, tmp_path):
    store = Store(tmp_path / "data")
    (tmp_path / "text").write_text("not ELF")
    (tmp_path / "cut").write_bytes(app.debug.read_bytes()[:20])
    result = add(store, tmp_path / "text", tmp_path / "absent", tmp_path / "cut", app.debug,
                 status=1)
    assert "text is not an ELF file" in result.stderr and "absent: No such" in result.stderr
    assert "cut: " in result.stderr and "3 files could not be added" in result.stderr
    assert store.column("SELECT build_id FROM binaries") == [app.id]


@pytest.mark.parametrize("arguments, message", [
    (["add"], "name the files"),
    (["add", "--server", "host:7421", "/bin/sh"], "is not a URL"),
    (["add", "--server", "http://127.0.0.1:1", "--data", "d", "/bin/sh"], "not both"),
    (["lsit"], "did you mean 'list'"),
    ([], "Usage: farstack debuginfo COMMAND")])
def test_wrong_usage(arguments, message):
    assert message in farstack("debuginfo", *arguments, status=2).stderr


def test_a_file_of_many_pieces_goes_to_a_server(app, collector, tmp_path):
    (tmp_path / "large").write_bytes(app.debug.read_bytes() + bytes(range(256)) * 14000)
    collector.profile("--", app.program)
    for state in "added", "held":
        result = farstack("debuginfo", "add", "--server", collector.url, tmp_path / "large",
                          env=DIRECT)
        assert result.stdout.split()[:2] == [state, app.id]
    collector.settle()
    assert is_named(collector.store)


def test_a_server_that_is_not_there_is_named(app):
    url = f"http://127.0.0.1:{free_port()}"
    assert url in farstack("debuginfo", "add", "--server", url, app.debug, status=1,
                           env=DIRECT).stderr


@pytest.mark.parametrize("layout", [".build-id/{}/{}.debug", "any/where/at all"])
def test_a_debug_dir_names_a_stripped_program(app, start_collector, tree, layout):
    path = place(app.debug, tree / layout.format(app.id[:2], app.id[2:]))
    collector = start_collector("--debug-dir", tree)
    collector.profile("--", app.program)
    assert is_named(collector.store)
    assert described(collector.store) == ("debuginfo", f"debug-dir {path}", None)


def test_a_debug_dir_supplies_the_code_too(app, tmp_path):
    libraries = [word for word in run("ldd", app.program).stdout.split() if word.startswith("/")]
    for path in [*libraries, app.full]:
        place(path, tmp_path / "tree" / Path(path).name)
    store = record(tmp_path / "data", "--no-upload", "--debug-dir", tmp_path / "tree", "--",
                   app.program)
    assert store.count(f"{NAMED} AND ending = 'complete'") > store.count() / 2


def test_unwinding_waits_for_tables_that_only_the_debug_file_has(tmp_path):
    app = Stripped(tmp_path, "-fno-asynchronous-unwind-tables", "-fno-unwind-tables")
    store = record(tmp_path / "data", "--debug-dir", app.debug.parent, "--", app.program)
    assert is_named(store)


@pytest.mark.parametrize("cue", ["time", "hangup", "restart"])
def test_a_file_that_is_dropped_in_later_is_found(app, start_collector, tree, cue):
    collector = start_collector("--debug-dir", tree)
    collector.profile("--", app.program)
    assert not is_named(collector.store)
    place(app.debug, tree / "new/layers.debug")
    if cue == "hangup":
        collector.send_signal(signal.SIGHUP)
        collector.wait_for_log("searching again")
    elif cue == "restart":
        collector.stop()
        collector = start_collector("--debug-dir", tree)
    if cue != "restart":  # `status --wait` cannot see a search until the collector has stored it.
        wait_for(lambda: described(collector.store)[0] == "debuginfo")
    collector.settle()
    assert is_named(collector.store)


def test_a_misfiled_debug_file_is_refused(app, tmp_path, tree, workload):
    place(workload("spin.c"), tree / f".build-id/{app.id[:2]}/{app.id[2:]}.debug")
    store = record(tmp_path / "data", "--debug-dir", tree, "--", app.program)
    state, _, error = described(store)
    assert state == "stripped" and f"its build-id is {build_id(workload('spin.c'))}" in error


@pytest.mark.parametrize("way", ["debug-dir", "added before", "added after", "beside", ".debug"])
def test_a_debuglink_is_followed_without_a_build_id(tmp_path, tree, way):
    app = Stripped(tmp_path, NO_BUILD_ID, link=True)
    store = Store(tmp_path / "data")
    places = {"debug-dir": tree / "deep", "beside": app.program.parent,
              ".debug": app.program.parent / ".debug"}
    if way in places:
        place(app.debug, places[way] / app.debug.name)
    if way == "added before":
        add(store, app.debug)
    record(store.path, "--debug-dir", tree, "--", app.program)
    if way == "added after":
        assert not is_named(store)
        add(store, app.debug)
    assert is_named(store)


def test_a_debuglink_with_another_crc_is_not_followed(tmp_path):
    app = Stripped(tmp_path, NO_BUILD_ID, link=True)
    app.program.with_name(app.debug.name).write_bytes(app.debug.read_bytes() + b"x")
    store = record(tmp_path / "data", "--debug-dir", app.program.parent, "--", app.program)
    assert described(store)[0] == "stripped"


@pytest.mark.parametrize("way", ["debug-dir", "added"])
def test_the_collector_takes_a_dwo_only_from_its_sources(start_collector, tmp_path, tree, way):
    program, dwo = split_dwarf(tmp_path)
    collector = start_collector()
    collector.profile("--", program)
    assert not is_named(collector.store)
    assert "no layers.dwo" in described(collector.store)[2]
    assert "layers" in [row["name"] for row in report(collector.store, "missing")]
    collector.stop()

    if way == "added":
        add(collector.store, dwo.parent)
    else:
        place(dwo, tree / "renamed.dwo")
        start_collector("--debug-dir", tree).settle()
    assert is_named(collector.store) and described(collector.store)[2] is None
    assert all(row["name"] not in (None, "layers") for row in report(collector.store, "missing"))


def test_record_finds_a_debug_file_and_then_its_dwz_file(tmp_path):
    app, _ = with_dwz(tmp_path, link=True)
    place(app.debug, app.program.with_name(app.debug.name))
    store = record(tmp_path / "data", "--", app.program)
    assert is_named(store) and described(store)[2] is None


def test_a_dwz_file_added_later_completes_the_names(collector, tmp_path):
    app, common = with_dwz(tmp_path)
    add(collector.store, app.debug)
    collector.profile("--", app.program)
    assert "no common.dwz" in described(collector.store)[2]
    add(collector.store, common)
    assert is_named(collector.store) and described(collector.store)[2] is None


def test_the_systems_debug_files_name_libc(app, tmp_path):
    store = record(tmp_path / "data", "--", app.program)
    libc = store.value("SELECT build_id FROM binaries WHERE name = 'libc.so.6'")
    if not Path(f"/usr/lib/debug/.build-id/{libc[:2]}/{libc[2:]}.debug").exists():
        pytest.skip("needs libc6-dbg")
    assert described(store, "libc.so.6")[0] == "debuginfo"
    assert store.value("SELECT min(line) FROM stack_frames "
                       "WHERE function = '__libc_start_call_main'") > 0


@pytest.mark.parametrize("added_first", [True, False])
def test_a_vmlinux_takes_over_from_the_symbol_list(collector, connect, tmp_path, added_first):
    (tmp_path / "kernel.c").write_text("void start_kernel(void) { for (;;); }\n")
    vmlinux = tmp_path / "vmlinux"
    run("gcc", "-g", "-nostdlib", "-static", "-o", vmlinux, tmp_path / "kernel.c",
        "-Wl,--build-id,-e,start_kernel,--defsym,_text=start_kernel,--defsym,_stext=start_kernel")
    kernel_id, batch = bytes.fromhex(build_id(vmlinux)), wire.simple_batch(samples=0)
    kernel = batch.binary(wire.KIND_KERNEL, kernel_id, "kernel", available=True)
    batch.add_chain([0, 1], kernel=[batch.address(kernel, 1)])
    if added_first:
        add(collector.store, vmlinux)
    agent = connect(collector).greet()
    agent.submit(batch)
    assert agent.wanted == ([] if added_first else [kernel_id])
    if not added_first:
        assert agent.upload(kernel_id, b"farstack-symbols 1\n0 T listed\n100 T _etext\n") is None
        collector.settle()
        assert collector.store.column("SELECT leaf FROM stacks") == ["listed"]
        add(collector.store, vmlinux)
    collector.settle()
    frames = collector.store.rows("SELECT function, line FROM stack_frames WHERE depth = 0")
    assert frames == [("start_kernel", 1)]
    assert collector.store.rows("SELECT name, state FROM binaries") == [("[kernel]", "debuginfo")]
