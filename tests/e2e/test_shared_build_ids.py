"""Files that claim one build-id: different programs, moved copies, and stripped copies."""

import functools
import shutil

import pytest

import wire
from clickhouse import CLUSTER, Cluster, needs_clickhouse
from debug_files import DIRECT, MockServer, place, request
from harness import (AGENT, WORKLOADS, Collector, Store, compile_program, farstack, record, run,
                     wait_for)
from perf_data import import_recording

BUILD_ID = "c0ffee" * 6 + "0123"
NAMELESS = set()
needs_patchelf = pytest.mark.skipif(not shutil.which("patchelf"), reason="needs patchelf")

# How the second program differs from the first, apart from the name of its hot function.
OTHER_SIZE = ("-DPADDING=200",)
OTHER_BOUNDS = ("-DSHIFT=32",)
ONE_INSTRUCTION = ("-DFACTOR=1003",)
ONLY_NAMES = ()


class Program:
    """twin.c under the shared build-id, as a `full`, a `stripped` and a `debug` file."""

    def __init__(self, directory, name, *flags):
        self.name = name
        self.full, self.stripped = directory / "full" / name, directory / name
        self.debug, self.linked = directory / f"{name}.debug", directory / "linked" / name
        for path in self.full, self.linked:
            path.parent.mkdir()
        compile_program(WORKLOADS / "twin.c", self.full, f"-DNAME={name}", "-no-pie",
                        "-fno-toplevel-reorder", f"-Wl,--build-id=0x{BUILD_ID}", *flags)
        run("objcopy", "--only-keep-debug", self.full, self.debug)
        run("objcopy", "--strip-all", self.full, self.stripped)
        run("objcopy", f"--add-gnu-debuglink={self.debug}", self.stripped, self.linked)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return functools.cache(lambda *words: Program(tmp_path_factory.mktemp("twin"), *words))


@pytest.fixture
def alpha(build):
    return build("alpha")


def hot_names(store, comm):
    """The names that the program's samples have for its hot function."""
    assert store.count("comm = ?", comm) > 0
    return set(store.column("SELECT DISTINCT leaf FROM samples JOIN stacks USING (stack_id) "
                            "WHERE comm = ? AND leaf IN ('alpha', 'bravo', 'before', 'after')",
                            comm))


def assert_apart(store):
    assert (hot_names(store, "alpha"), hot_names(store, "bravo")) == ({"alpha"}, {"bravo"})


def in_turn(*programs):
    return ["--", "sh", "-c", 'for program; do "$program"; done', "sh", *programs]


def add(store, *paths):
    return farstack("debuginfo", "add", "--data", store.path, *paths).stdout.split()[::3]


def state(store):
    return store.value("SELECT state FROM binaries WHERE build_id = ?", BUILD_ID)


def moved(source, target):
    run("patchelf", "--set-rpath", "/opt/a/long/path/to/bundled/libraries", "--output", target,
        source)
    return target


@pytest.mark.parametrize("difference", [OTHER_SIZE, ONE_INSTRUCTION, ONLY_NAMES])
def test_two_programs_keep_their_own_names(alpha, build, tmp_path, difference):
    store = record(tmp_path / "data", "-F", 499, *in_turn(alpha.full,
                                                          build("bravo", *difference).full))
    assert_apart(store)
    assert set(store.column("SELECT build_id FROM stack_frames "
                            "WHERE function IN ('alpha', 'bravo')")) == {BUILD_ID}
    assert state(store) == "debuginfo"


def test_two_hosts_and_a_restart_upload_each_program_once(alpha, build, start_collector):
    bravo = build("bravo", *ONE_INSTRUCTION)
    first = start_collector()
    first.profile("--host", "one", "--", alpha.full)
    first.stop()
    second = start_collector()
    second.profile("--host", "two", *in_turn(bravo.full, alpha.full, bravo.full))
    assert_apart(second.store)
    assert (first.uploads() + second.uploads()).count(BUILD_ID) == 2


def test_a_program_that_is_overwritten_by_its_twin_does_not_get_its_names(alpha, build, tmp_path):
    bravo = build("bravo", *ONE_INSTRUCTION)
    program = place(alpha.full, tmp_path / "program")
    for name in "alpha", "bravo":
        (tmp_path / name).symlink_to(program)
    store = record(tmp_path / "data", "-F", 499, "--", "sh", "-c",
                   './alpha; cp -p "$0" program; ./bravo', bravo.full, cwd=tmp_path)
    assert hot_names(store, "alpha") <= {"alpha"} and hot_names(store, "bravo") == {"bravo"}


def test_the_next_run_of_the_agent_uploads_both_from_its_spool(alpha, build, collector, tmp_path):
    spool = ["--spool", tmp_path / "spool"]
    run(AGENT, "--collector", f"unix:{tmp_path}/absent", "-F", 499, *spool,
        *in_turn(alpha.full, build("bravo", *ONE_INSTRUCTION).full))
    collector.profile(*spool, "--", "true")
    assert_apart(collector.store)


@pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
def test_an_import_tells_them_apart(alpha, build, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    recording = tmp_path / "perf.data"
    first, second = (place(program.full, tmp_path / program.name)
                     for program in (alpha, build("bravo", *ONE_INSTRUCTION)))
    run("perf", "record", "-o", recording, "-e", "cpu-clock", "-F", 499, *in_turn(first, second))
    assert_apart(import_recording(tmp_path / "in-place", recording))

    second.unlink()
    place(alpha.full, second)
    assert_apart(import_recording(tmp_path / "rebuilt", recording))

    second.unlink()
    assert_apart(import_recording(tmp_path / "cached", recording))

    shutil.rmtree(tmp_path / ".debug" / second.relative_to("/"))
    store = import_recording(tmp_path / "lost", recording)
    assert (hot_names(store, "alpha"), hot_names(store, "bravo")) == ({"alpha"}, NAMELESS)


@needs_clickhouse
def test_clickhouse_tells_apart_what_two_collectors_saw(alpha, build, tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        for program in alpha, build("bravo", *ONE_INSTRUCTION):
            with Collector(tmp_path / program.name, "--clickhouse", cluster.url,
                           "--clickhouse-cluster", CLUSTER) as collector:
                collector.profile("--", program.full)
        assert cluster.query(
            "SELECT DISTINCT function, build_id FROM farstack.stack_frames "
            "WHERE function IN ('alpha', 'bravo') ORDER BY function") == [
                ["alpha", BUILD_ID], ["bravo", BUILD_ID]]


def test_each_better_file_is_uploaded_once_and_renames_history(alpha, collector, tmp_path):
    run("objcopy", "--strip-debug", alpha.full, tmp_path / "symbols")
    early = place(alpha.stripped, tmp_path / "early")
    for count, (program, expected) in enumerate([
            (early, "stripped"), (tmp_path / "symbols", "symbols"), (alpha.full, "debuginfo")], 1):
        for _ in range(2):
            collector.profile("--", program)
        assert (state(collector.store), collector.uploads().count(BUILD_ID)) == (expected, count)
    assert hot_names(collector.store, "early") == {"alpha"}
    assert collector.store.column("SELECT DISTINCT line > 0 FROM stack_frames "
                                  "WHERE function = 'alpha'") == [1]


def test_no_poorer_file_is_uploaded(alpha, collector, tmp_path):
    run("objcopy", "--strip-debug", alpha.full, tmp_path / "symbols")
    collector.profile("--", alpha.full)
    collector.profile(*in_turn(tmp_path / "symbols", place(alpha.stripped, tmp_path / "late")))
    assert collector.uploads().count(BUILD_ID) == 1 and state(collector.store) == "debuginfo"
    assert hot_names(collector.store, "late") == hot_names(collector.store, "symbols") == {"alpha"}


def test_the_full_file_is_not_uploaded_if_its_parts_are_stored(alpha, collector, tmp_path):
    add(collector.store, alpha.stripped, alpha.debug)
    collector.profile("--", alpha.full)
    assert BUILD_ID not in collector.uploads() and hot_names(collector.store, "alpha") == {"alpha"}


def test_a_stripped_program_does_not_borrow_from_its_twin(alpha, build, tmp_path):
    store = record(tmp_path / "data", "-F", 499,
                   *in_turn(alpha.stripped, build("bravo", *ONE_INSTRUCTION).full))
    assert (hot_names(store, "alpha"), hot_names(store, "bravo")) == (NAMELESS, {"bravo"})
    assert state(store) == "stripped"


@needs_patchelf
@pytest.mark.parametrize("original, added_first", [("debug", True), ("debug", False),
                                                   ("full", False)])
def test_a_moved_copy_is_named_from_its_original(alpha, tmp_path, original, added_first):
    store = Store(tmp_path / "data")
    if added_first:
        add(store, getattr(alpha, original))
    record(store.path, "-F", 499,
           *in_turn(moved(alpha.stripped, tmp_path / "moved"), alpha.stripped))
    if not added_first:
        assert add(store, getattr(alpha, original)) == ["added"]
    assert hot_names(store, "moved") == hot_names(store, "alpha") == {"alpha"}
    assert store.count("comm = 'moved' AND folded LIKE '_start;%;main;alpha'") > 0


@pytest.mark.parametrize("difference", [OTHER_SIZE, OTHER_BOUNDS])
@pytest.mark.parametrize("source", ["add", "directory", "server"])
def test_the_other_programs_debug_file_names_nothing(alpha, build, start_collector, cleanup,
                                                     difference, source):
    bravo = build("bravo", *difference)
    server = cleanup.enter_context(
        MockServer({f"/buildid/{BUILD_ID}/debuginfo": bravo.debug.read_bytes()}))
    collector = start_collector(*{"add": [], "directory": ["--debug-dir", bravo.debug.parent],
                                  "server": ["--debuginfod", server.url]}[source], env=DIRECT)
    if source == "add":
        add(collector.store, bravo.debug)
    collector.profile("--", alpha.stripped)
    assert hot_names(collector.store, "alpha") == NAMELESS
    assert state(collector.store) == "stripped"
    if source != "directory":
        assert "another program with the same build-id" in collector.store.value(
            "SELECT last_error FROM binaries WHERE build_id = ?", BUILD_ID)
    collector.profile("--", bravo.stripped)
    add(collector.store, alpha.debug)
    collector.settle()
    assert_apart(collector.store)


def test_debuglinks_decide_between_twins_of_one_layout(alpha, build, tmp_path):
    bravo = build("bravo", *ONE_INSTRUCTION)
    store = Store(tmp_path / "data")
    assert add(store, alpha.debug, bravo.debug) == ["added", "added"]
    record(store.path, "-F", 499, *in_turn(alpha.linked, bravo.linked))
    assert_apart(store)


def test_names_are_taken_back_when_a_twin_puts_them_in_doubt(alpha, build, collector):
    bravo = build("bravo", *ONE_INSTRUCTION)
    collector.profile("--", alpha.stripped)
    add(collector.store, bravo.debug)
    collector.profile("--", bravo.linked)
    assert hot_names(collector.store, "alpha") == NAMELESS
    assert hot_names(collector.store, "bravo") == {"bravo"}
    add(collector.store, alpha.full)
    collector.settle()
    assert_apart(collector.store)


def test_without_uploads_the_layout_decides(alpha, build, tmp_path):
    store = record(tmp_path / "data", "-F", 499, "--no-upload",
                   *in_turn(alpha.stripped, build("bravo", *OTHER_SIZE).stripped))
    add(store, alpha.debug)
    assert (hot_names(store, "alpha"), hot_names(store, "bravo")) == ({"alpha"}, NAMELESS)


@needs_patchelf
def test_without_uploads_a_new_run_path_does_not_hide_the_original(build, tmp_path):
    alpha = build("alpha", "-Wl,-rpath,/the/long/path/of/the/build/tree")
    run("patchelf", "--set-rpath", "/opt/lib", "--output", tmp_path / "installed", alpha.stripped)
    store = Store(tmp_path / "data")
    add(store, alpha.full)
    record(store.path, "-F", 499, "--no-upload", "--", tmp_path / "installed")
    assert store.count("folded LIKE '%main;alpha'") > 0


def test_a_collector_gets_each_programs_file_from_its_peer(alpha, build, collector, tmp_path):
    bravo = build("bravo", *OTHER_SIZE)
    add(collector.store, alpha.debug)
    url = f"{collector.url}/buildid/{BUILD_ID}/debuginfo"
    assert request(url)[2] == alpha.debug.read_bytes()
    with Collector(tmp_path / "peer", "--peers", collector.url) as peer:
        peer.profile(*in_turn(alpha.stripped, bravo.stripped))
        assert hot_names(peer.store, "bravo") == NAMELESS
        add(collector.store, bravo.debug)
        wait_for(lambda: hot_names(peer.store, "alpha") and hot_names(peer.store, "bravo"))
        assert_apart(peer.store)
    assert request(url)[::2] == (404, b"several programs have this build-id\n")


def as_release_1(collector, connection, program, path, comm="old"):
    """Sends a sample in the hot function under a bare build-id. Returns whether it was uploaded."""
    address = next(int(line.split()[0], 16) for line in run("nm", program.full).stdout.splitlines()
                   if line.endswith(f" {program.name}"))
    batch, identity = wire.Batch(), bytes.fromhex(BUILD_ID)
    batch.fields["threads"][0][2] = batch.fields["processes"][0][2] = comm
    binary = batch.binary(wire.KIND_ELF, identity, path, available=True)
    assert connection.greet().submit(batch.add_chain([batch.address(binary, address & 0xffff)])) \
        == wire.STORED
    if connection.wanted:
        assert not connection.upload(identity, program.full.read_bytes())
    collector.settle()
    return bool(connection.wanted)


def test_a_new_agent_uses_what_an_old_one_uploaded_only_if_it_matches(
        alpha, build, collector, connect):
    assert as_release_1(collector, connect(collector), alpha, "/opt/alpha")
    collector.profile("--", alpha.full)
    assert collector.uploads().count(BUILD_ID) == 1
    collector.profile("--", build("bravo", *ONE_INSTRUCTION).full)
    assert_apart(collector.store)
    bravo = build("bravo", *ONE_INSTRUCTION)
    assert not as_release_1(collector, connect(collector), bravo, "/opt/bravo", comm="older")
    assert hot_names(collector.store, "old") == {"alpha"}
    assert hot_names(collector.store, "older") == {"bravo"}


@pytest.mark.parametrize("name, is_uploaded", [("alpha", False), ("bravo", True)])
def test_an_old_agent_uploads_unless_a_program_of_that_name_is_stored(
        alpha, build, collector, connect, name, is_uploaded):
    collector.profile("--", alpha.full)
    program = alpha if name == "alpha" else build("bravo", *ONE_INSTRUCTION)
    assert as_release_1(collector, connect(collector), program, f"/opt/{name}") == is_uploaded
    assert hot_names(collector.store, "old") == {name}
    assert hot_names(collector.store, "alpha") == {"alpha"}
