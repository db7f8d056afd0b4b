"""/readyz, `status --check` and the metrics name each real fault, and recover when it goes."""

import contextlib
import ctypes
import functools
import json
import os
import re
import resource
import socket
import sqlite3
from pathlib import Path

import pytest

import wire
from clickhouse import Cluster, Proxy, needs_clickhouse
from harness import FARSTACK, Collector, farstack, needs_root, wait_for
from test_check import break_page
from test_collector_clock import clock_fixture, start_timed_fixture  # noqa: F401
from test_full_disk import disk_fixture, is_stored  # noqa: F401
from test_inspector_unavailable import collector_that_has, one_free_descriptor
from test_protocol import Program
from test_retention import DAY, aged, bulky_batch, execute
from test_security import fetch
from wire import STORED, simple_batch

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT, WAIT_FOR_THREADS = 17, 0x4206, 0x4207, 0x40000000
FUTEX_WAIT_BITSET_PRIVATE = "0x89"
UNUSED_PAGE = "SELECT rootpage FROM sqlite_schema WHERE name = '_imported_parts'"


def causes(server, parameters="", headers=None):
    status, body = fetch(server, None, "/readyz" + parameters, headers)
    assert status == 503 or (status, body) == (200, b"ok\n")
    return json.loads(body)["causes"] if status == 503 else []


def metrics(collector):
    text = fetch(collector, None, "/metrics")[1].decode()
    return dict(re.findall(r"(?m)^(\w\S*) (.*)", text))


def ask_directory(store, *arguments, **options):
    return farstack(*arguments, "--data", store.path, **options)


def assert_fails(collector, cause, words, ask=None):
    """`ask` runs a command on the data directory."""
    ask = ask or functools.partial(ask_directory, collector.store)
    wait_for(lambda: cause in causes(collector), cause)
    assert words in json.loads(fetch(collector, None, "/readyz")[1])["error"]
    assert fetch(collector, None, "/healthz") == (200, b"ok\n")
    exported = metrics(collector)
    assert exported["farstack_ready"] == "0"
    assert [value for name, value in exported.items() if f'cause="{cause}"' in name] == ["1"]
    assert words in ask("status", "--check", status=1).stderr
    assert words in farstack("status", "--check", "--server", collector.url, status=1).stderr


def assert_recovers(collector):
    wait_for(lambda: not causes(collector), "readiness")
    assert metrics(collector)["farstack_ready"] == "1"
    farstack("status", "--check", "--server", collector.url)


def start_serve(start, *source):
    server = start(FARSTACK, "serve", "--http", "127.0.0.1:0", *source)
    server.url = server.wait_for_log(r"serving on (\S+)\n")[1]
    return server


def test_idleness_and_one_bad_batch_are_ready(collector, connect):
    assert_recovers(collector)
    execute(collector.store, "CREATE TRIGGER refuse BEFORE INSERT ON _hosts WHEN new.name = 'bad' "
                             "BEGIN SELECT RAISE(ABORT, 'refused'); END")
    bad = simple_batch(host="bad")
    for _ in range(5):
        assert not is_stored(connect(collector).greet(), bad)
    assert not causes(collector)
    assert fetch(collector, None, "/readyz?only=nonsense")[0] == 400


@needs_root
def test_a_full_disk(disk, connect):
    collector = disk.start_collector()
    assert connect(collector).greet().submit(simple_batch()) == STORED
    disk.fill_disk()
    wait_for(lambda: disk.fill_disk() or causes(collector), "the disk to stay full")
    assert_fails(collector, "disk_full", "is full", disk.farstack)
    disk.free_disk()
    assert_recovers(collector)

    collector.stop()
    (disk.files / "data/farstack.db-shm").unlink()  # A reader now needs room for this file.
    disk.fill_disk()
    assert "is full" in disk.farstack("status", "--check", status=1).stderr


def test_a_disk_that_takes_no_writes(collector, connect):
    """Not even the lock file can be written, and no batch arrives to show the recovery."""
    limits = resource.prlimit(collector.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    assert not is_stored(connect(collector).greet(), simple_batch())
    wait_for(lambda: "writes_failing" in causes(collector))
    assert "cannot be written" in farstack("status", "--check", "--data", collector.store.path,
                                           status=1).stderr
    resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, limits)
    assert_recovers(collector)
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert collector.store.value("SELECT last_error FROM _forwarding") is None


def test_a_database_that_was_moved_away(collector):
    moved = collector.store.database.rename(collector.store.path / "moved")
    assert_fails(collector, "writes_failing", "deleted or replaced")
    moved.rename(collector.store.database)
    assert_recovers(collector)


@pytest.mark.parametrize("suffix", ["-wal", "-shm"])
def test_a_deleted_log_or_index(collector, start_collector, connect, suffix):
    assert connect(collector).greet().submit(simple_batch()) == STORED
    Path(f"{collector.store.database}{suffix}").unlink()
    wait_for(lambda: "writes_failing" in causes(collector))
    assert b"-wal or -shm file" in fetch(collector, None, "/readyz")[1]
    collector.stop()
    collector = start_collector()
    assert_recovers(collector)
    assert collector.store.count() == 1


def test_a_deleted_directory_is_not_a_full_disk(collector):
    wait_for((collector.store.path / "reserve").exists)
    collector.store.path.rename(collector.store.path.with_name("moved"))
    wait_for(lambda: causes(collector))
    collector.stop()
    assert "deleted or replaced" in collector.stderr and "is full" not in collector.stderr


def test_damage_that_no_write_meets(collector, start_collector, start, connect):
    store = collector.store
    assert connect(collector).greet().submit(simple_batch()) == STORED
    collector.settle()
    page = store.value(UNUSED_PAGE)
    collector.stop()
    break_page(store, page)
    assert "damaged" in farstack("status", "--check", "--data", store.path, status=1).stderr
    server = start_serve(start, "--data", store.path)
    wait_for(lambda: causes(server) == ["database_damaged"])
    server.stop()

    collector = start_collector()
    assert_fails(collector, "database_damaged", "damaged")
    collector.stop()
    farstack("check", "--repair", "--data", store.path, status=None)
    assert_recovers(start_collector())


def test_damage_while_the_collector_runs(collector, start_collector):
    page = collector.store.value(UNUSED_PAGE)
    collector.stop()
    collector = start_collector()
    break_page(collector.store, page)
    assert_fails(collector, "database_damaged", "damaged")


def test_another_program_holds_the_write_lock(collector, start):
    server = start_serve(start, "--data", collector.store.path)
    with contextlib.closing(sqlite3.connect(collector.store.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert_fails(collector, "database_locked", f"locked by pid {os.getpid()} ")
        wait_for(lambda: causes(server) == ["database_locked"])
    assert_recovers(collector)
    wait_for(lambda: not causes(server))


@contextlib.contextmanager
def frozen_thread(process, name):
    """Stops one thread while it waits for work, and so holds no lock."""
    (task,) = [path.parent for path in Path(f"/proc/{process.pid}/task").glob("*/comm")
               if path.read_text() == name + "\n"]
    tid, ptrace = int(task.name), ctypes.CDLL(None).ptrace

    def freeze():
        if ptrace(PTRACE_SEIZE, tid, None, None) != 0:
            pytest.skip("needs ptrace")
        assert ptrace(PTRACE_INTERRUPT, tid, None, None) == 0
        os.waitpid(tid, WAIT_FOR_THREADS)
        is_waiting = FUTEX_WAIT_BITSET_PRIVATE in (task / "syscall").read_text().split()[2:3]
        return is_waiting or ptrace(PTRACE_DETACH, tid, None, None)

    wait_for(freeze, "the thread to wait")
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH, tid, None, None)


def test_a_stuck_writer_and_a_clickhouse_that_never_answers(collector, cleanup, tmp_path):
    """Each takes 20 seconds to show, so two collectors wait side by side."""
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    forwarding = cleanup.enter_context(Collector(
        tmp_path / "forwarding", "--clickhouse", f"http://127.0.0.1:{silent.getsockname()[1]}"))
    with frozen_thread(collector, "store"):
        collector.wait_for_log("is stuck")
        assert_fails(collector, "writer_stuck", "is stuck")
    assert_recovers(collector)

    assert_fails(forwarding, "forwarding_stuck", "ClickHouse does not answer")
    assert not causes(forwarding, "?only=storing")
    silent.close()
    wait_for(lambda: causes(forwarding) == ["forwarding_failing"])


def test_inspectors_that_cannot_start(start_collector, connect, workload):
    program = Program(workload("spin.c"))
    collector = collector_that_has(program, start_collector, connect)
    agent, batch = connect(collector).greet(), program.batch()
    batch.binary(wire.KIND_ELF, b"another binary", "/opt/other", available=True)
    assert agent.submit(batch) == STORED
    with one_free_descriptor(collector):  # A request could not be served now.
        agent.send(wire.Message.UNAVAILABLE, {"id": b"another binary", "reason": "it was deleted"})
        collector.wait_for_log("the inspectors cannot start")
        assert "Too many open files" in ask_directory(collector.store, "status", "--check",
                                                      status=1).stderr
    assert_recovers(collector)


def test_batches_that_cannot_be_parked(collector, connect):
    def waiting_batch():
        batch = wire.Batch(method=wire.METHOD_DWARF)
        binary = batch.binary(wire.KIND_ELF, b"a binary to wait for", "/opt/program", True)
        return batch.add_copy(batch.address(binary, 0x1000), {}, length=64)

    parked = collector.store.path / "parked"
    parked.rmdir()
    for _ in range(3):
        agent = connect(collector).greet()
        agent.send(wire.Message.BATCH, waiting_batch().message())
        agent.read_to_end()
    assert_fails(collector, "batches_failing", "parked/")
    parked.mkdir()
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert_recovers(collector)


def test_retention_that_fails(start_collector, connect):
    collector = start_collector("--retention", "10m")
    execute(collector.store, "CREATE TRIGGER keep BEFORE DELETE ON _buckets "
                             "BEGIN SELECT RAISE(ABORT, 'kept by a trigger'); END")
    assert connect(collector).greet().submit(aged(simple_batch(), DAY)) == STORED
    assert_fails(collector, "retention_failing", "kept by a trigger")
    assert not causes(collector, "?only=storing")
    execute(collector.store, "DROP TRIGGER keep")
    assert_recovers(collector)
    assert collector.store.count() == 0


def test_a_size_that_cannot_be_kept(start_collector, connect):
    collector = start_collector("--max-size", "4M")
    execute(collector.store, "CREATE TABLE ballast AS SELECT zeroblob(8000000)")
    assert connect(collector).greet().submit(bulky_batch()) == STORED
    assert_fails(collector, "over_max_size", "raise the limit")
    execute(collector.store, "DROP TABLE ballast")
    assert_recovers(collector)


def test_retention_that_the_clock_guard_holds(start_timed, connect, clock):
    collector = start_timed()
    assert connect(collector).greet().submit(simple_batch()) == STORED
    clock.set(90 * DAY)
    assert_fails(collector, "retention_held", "the clock has jumped")
    clock.set(0)
    collector.wait_for_log("the clock is back")
    assert not causes(collector)


def test_a_long_stop_that_holds_back_no_samples_is_ready(start_timed, connect, clock):
    collector = start_timed()
    assert connect(collector).greet().submit(simple_batch()) == STORED
    collector.stop()
    clock.set(2 * DAY)
    collector = start_timed()
    collector.wait_for_log("the clock has jumped")
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert not causes(collector)


@pytest.fixture(name="refusing_url")
def refusing_url_fixture():
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{refusing.getsockname()[1]}"


def test_forwarding_that_fails(start_collector, refusing_url):
    collector = start_collector("--clickhouse", refusing_url)
    assert_fails(collector, "forwarding_failing", refusing_url)
    assert not causes(collector, "?only=storing")
    collector.stop()
    assert_recovers(start_collector())


def test_only_a_reader_learns_the_details(start_collector, refusing_url, tmp_path):
    (tmp_path / "tokens").write_text(f"viewer read {'r' * 32}\nhost agent {'a' * 32}\n")
    collector = start_collector("--clickhouse", refusing_url, "--tokens", tmp_path / "tokens")
    wait_for(lambda: causes(collector) == ["forwarding_failing"])
    for token, shows in (("r" * 32, True), ("a" * 32, False), ("wrong", False), (None, False)):
        headers = token and {"Authorization": f"Bearer {token}"}
        status, body = fetch(collector, None, "/readyz", headers)
        assert status == 503 and b"ClickHouse" in body
        assert (refusing_url.encode() in body) == shows
    assert "refused an HTTP request" not in collector.stderr


def test_serve_needs_its_database(collector, start):
    collector.stop()
    server = start_serve(start, "--data", collector.store.path)
    wait_for(lambda: not causes(server))
    moved = collector.store.database.rename(collector.store.path / "moved")
    wait_for(lambda: causes(server) == ["unreadable"])
    assert fetch(server, None, "/healthz")[0] == 200
    moved.rename(collector.store.database)
    wait_for(lambda: not causes(server))
    server.stop()


@needs_clickhouse
def test_an_outage_of_clickhouse(start_collector, start, connect, cleanup, tmp_path_factory):
    cluster = cleanup.enter_context(Cluster(tmp_path_factory.mktemp("cluster"), size=1))
    proxy = cleanup.enter_context(Proxy(cluster.shards[0]))
    collector = start_collector("--clickhouse", proxy.url, "--clickhouse-interval", "100ms")
    agent = connect(collector).greet()
    assert agent.submit(simple_batch()) == STORED
    collector.settle()
    server = start_serve(start, "--clickhouse", proxy.url)
    wait_for(lambda: not causes(server))

    proxy.is_down = True
    assert agent.submit(simple_batch()) == STORED
    wait_for(lambda: causes(collector) == ["forwarding_failing"])
    wait_for(lambda: causes(server) == ["unreadable"])
    proxy.is_down = False
    assert_recovers(collector)
    wait_for(lambda: not causes(server))
