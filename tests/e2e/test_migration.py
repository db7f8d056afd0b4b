"""A data directory of release 1 gives the same rows after its migration."""

import contextlib
import fcntl
import os
import shutil
import signal
import sqlite3
from collections import Counter

import pytest

import wire
from clickhouse import needs_clickhouse
from harness import (AGENT, COLLECTOR, FARSTACK, ROOT, Collector, Store, farstack, needs_root, run,
                     wait_for)
from planted import KEEP_ALL
from test_clickhouse import cluster, forwarded  # noqa: F401
from test_clickhouse_migration import Restored
from test_fixtures import unpack
from test_full_disk import disk_fixture  # noqa: F401
from test_retention import MIB, execute
from wire import DUPLICATE, STORED, Batch, simple_batch

VIEWS = ["samples", "stacks", "stack_frames", "stack_functions", "hot_stacks", "hot_functions",
         "hosts", "coverage", "losses", "binaries"]
PORTS = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]


def shell_rows(store, query):
    """Runs the stock shell. Its rows are SQL literals, so that 1, 1.0 and '1' differ."""
    return Counter(run("sqlite3", "-readonly", "-quote", store.database, query).stdout.splitlines())


def columns(store, view):
    return store.column("SELECT name FROM pragma_table_info(?)", view)


class Released:
    """Release 1's directory, and what its views gave before any of today's programs opened it."""

    def __init__(self, path):
        self.store = Store(path)
        self.columns = {view: columns(self.store, view) for view in VIEWS}
        self.scratch = self.store.path / "farstack.db.migrating"
        self.change("")

    def change(self, script):
        """Puts the database in a state that release 1 or a user could have left it in."""
        execute(self.store, script)
        self.rows = {view: self.read(view) for view in VIEWS}

    def read(self, view, condition="1"):
        return shell_rows(self.store,
                          f"SELECT {', '.join(self.columns[view])} FROM {view} WHERE {condition}")

    def start_frozen(self, start):
        """Starts a collector, and sends it SIGSTOP once it has begun to migrate."""
        execute(self.store, "CREATE TABLE ballast AS WITH n(i) AS (SELECT 1 UNION ALL "
                            "SELECT i + 1 FROM n LIMIT 500000) SELECT i FROM n")
        process = start(COLLECTOR, *PORTS, *KEEP_ALL, "--data", self.store.path)
        while process.returncode is None and not self.scratch.exists():
            pass
        process.send_signal(signal.SIGSTOP)
        assert self.store.value("PRAGMA user_version") == 1
        return process

    def assert_unchanged(self):
        for view in VIEWS:
            assert self.read(view) == self.rows[view], view


@pytest.fixture
def released(tmp_path):
    unpack(ROOT / "tests/fixtures/0.1.0/data.tar.xz", tmp_path)
    released = Released(tmp_path / "data")
    assert released.store.value("PRAGMA user_version") == 1
    assert all(released.rows[view] for view in VIEWS if view != "losses")
    return released


def test_every_view_gives_the_same_rows(released, start_collector):
    for _ in range(2):  # The second collector finds the directory migrated.
        collector = start_collector(*KEEP_ALL)
        collector.settle()
        released.assert_unchanged()
        collector.stop()
        released.assert_unchanged()
    assert released.store.value("PRAGMA user_version") > 1
    assert released.store.value("PRAGMA integrity_check") == "ok"


def test_new_columns_come_after_the_released_ones(released, start_collector):
    start_collector(*KEEP_ALL).stop()
    for view, names in released.columns.items():
        assert columns(released.store, view)[:len(names)] == names, view


def test_conditions_on_ids_and_times_find_the_same_rows(released, start_collector):
    """Such conditions use the keys of the tables, which reading a whole view does not."""
    store = released.store
    cases = [(view, f"stack_id = {stack_id}")
             for stack_id in store.column("SELECT stack_id FROM stacks")
             for view in ("samples", "stacks", "stack_frames", "stack_functions")]
    cases += [(view, f"time {operator} {time}")
              for time in store.column("SELECT DISTINCT time FROM samples")
              for operator in ("=", "<", ">=") for view in ("samples", "coverage")]
    before = {case: released.read(*case) for case in cases}
    start_collector(*KEEP_ALL).stop()
    assert {case: released.read(*case) for case in cases} == before


def test_new_samples_leave_the_old_ids_alone(released, start_collector, connect):
    store = released.store
    last_id, samples = store.value("SELECT max(stack_id) FROM stacks"), store.count()
    collector = start_collector(*KEEP_ALL)
    assert connect(collector).greet().submit(simple_batch(3)) == STORED
    collector.settle()
    assert released.read("samples", "host != 'by-hand'") == released.rows["samples"]
    for view in "stacks", "stack_frames", "stack_functions":
        assert released.read(view, f"stack_id <= {last_id}") == released.rows[view], view
    assert store.count("stack_id > ? AND folded = 'caller;callee'", last_id) == 3
    assert store.value("SELECT sum(count) FROM hot_stacks") == samples + 3


def test_record_migrates_too(released):
    assert "migrating" in farstack("record", "--data", released.store.path, "--", "true").stderr
    assert released.store.value("PRAGMA user_version") > 1
    assert released.read("samples", "host IN ('fresh', 'rolled-up')") == released.rows["samples"]


def test_a_backup_comes_before_the_upgrade(released, tmp_path):
    (tmp_path / "backup").mkdir()
    farstack("backup", "--data", released.store.path, tmp_path / "backup/farstack.db")
    backup = Released(tmp_path / "backup")
    assert backup.rows == released.rows and backup.store.value("PRAGMA user_version") == 1


def test_progress_is_logged(released, start_collector):
    log = start_collector(*KEEP_ALL).stderr
    steps = ["from schema 1", "step 1 of 3", "step 2 of 3", "step 3 of 3", "migrated in",
             "listening"]
    assert sorted(steps, key=log.index) == steps


@needs_root
def test_too_little_room_changes_nothing(released, disk):
    """The room grows until it is enough. A user's table does not shrink, so before that there is
    room to begin, but the disk fills."""
    execute(released.store, "CREATE TABLE ballast AS SELECT randomblob(3000000)")
    shutil.copytree(released.store.path, disk.files / "data")
    before, were_foreseen = released.store.database.read_bytes(), set()
    disk.fill_disk()
    while True:
        os.truncate(disk.files / "ballast", (disk.files / "ballast").stat().st_size - MIB // 2)
        recording = run(*disk.enter, FARSTACK, "record", "--data", disk.data, "--", "true",
                        status=None)
        if recording.returncode == 0:
            break
        assert "which is unchanged" in recording.stderr and "free some space" in recording.stderr
        were_foreseen.add("MiB of free space" in recording.stderr)
        # The first 100 bytes have a counter that rises when a writer opens the file.
        assert (disk.files / "data/farstack.db").read_bytes()[100:] == before[100:]
        assert not (disk.files / "data/farstack.db.migrating").exists()
        assert (disk.files / "data/farstack.db-wal").stat().st_size == 0
    assert were_foreseen == {True, False} and disk.count() >= released.store.count()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("name", ["KILL", "TERM"])
def test_a_signal_at_any_point_loses_nothing(released, start, start_collector, tmp_path, name):
    """strace sends the signal at the Nth write, which is ever later."""
    store, versions = released.store, []
    original = shutil.copytree(store.path, tmp_path / "original")
    while versions[-3:] != [2, 2, 2]:
        shutil.rmtree(store.path)
        shutil.copytree(original, store.path)
        collector = start("strace", "-o", "/dev/null", "-e", "trace=pwrite64", "-e",
                          f"inject=pwrite64:signal={name}:when={12 + 25 * len(versions)}",
                          COLLECTOR, *PORTS, *KEEP_ALL, "--data", store.path,
                          env={"ASAN_OPTIONS": "detect_leaks=0"})  # That check fails under strace.
        wait_for(lambda: collector.returncode is not None or "listening" in collector.stderr)
        if name == "TERM" and "listening" not in collector.stderr:
            assert "interrupted" in collector.stderr and not released.scratch.exists()
        collector.kill()
        versions.append(store.value("PRAGMA user_version"))
        start_collector(*KEEP_ALL).stop()
        released.assert_unchanged()
        assert not released.scratch.exists()
    assert versions.count(1) > 2


def test_sigterm_does_not_wait_for_the_end(released, start):
    collector = released.start_frozen(start)
    collector.send_signal(signal.SIGTERM)
    collector.send_signal(signal.SIGCONT)
    assert "interrupted" in collector.wait().stderr and not released.scratch.exists()
    assert released.store.value("PRAGMA user_version") == 1


def test_a_reader_says_to_upgrade_a_running_collector(released):
    path = released.store.path
    assert "start farstack-collector" in farstack("top", "--data", path, status=1).stderr
    with open(path / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # A collector of release 1 holds this lock.
        assert "upgrade that collector" in farstack("top", "--data", path, status=1).stderr


def test_agents_and_commands_wait_for_the_end(released, start, workload):
    store, collector = released.store, released.start_frozen(start)
    assert "finish the migration" in farstack("top", "--data", store.path, status=1).stderr
    agent = start(AGENT, "--collector", f"unix:{store.path}/agent.sock", "--host", "early",
                  "--flush-interval", "1s", "--", "sh", "-c",
                  f"{workload('spin.c')} 100; until [ -S {store.path}/agent.sock ]; do :; done")
    others = [start(FARSTACK, "record", "--data", store.path, "--", "true"),
              start(FARSTACK, "status", "--data", store.path, "--wait")]
    agent.wait_for_log("agent.sock")
    collector.send_signal(signal.SIGCONT)
    for process in agent, *others:
        process.wait()
    wait_for(lambda: store.count("host = 'early' AND leaf = 'spin'"))


def test_a_reader_keeps_its_snapshot_and_then_sees_the_new_views(released, start_collector):
    query = "SELECT sum(count) FROM samples"
    with contextlib.closing(sqlite3.connect(released.store.database)) as reader:
        reader.execute("BEGIN")
        before = reader.execute(query).fetchall()
        collector = start_collector(*KEEP_ALL)
        assert reader.execute("SELECT sum(count) FROM _samples").fetchall() == before
        reader.execute("COMMIT")
        assert reader.execute(query + " WHERE NOT thinned").fetchall() == before
    collector.stop()
    released.assert_unchanged()


def test_what_a_user_has_added_is_kept(released, start_collector):
    released.change("""
        CREATE TABLE _notes (id INTEGER PRIMARY KEY AUTOINCREMENT, note, size AS (length(note)));
        CREATE INDEX _notes_by_text ON _notes (note);
        CREATE VIRTUAL TABLE words USING fts5(note);
        CREATE TRIGGER searchable AFTER INSERT ON _notes
        BEGIN INSERT INTO words VALUES (new.note); END;
        INSERT INTO _notes (note) VALUES ('a deploy'), ('deleted');
        DELETE FROM _notes WHERE id = 2;
        CREATE VIEW mine AS SELECT sum(count) FROM samples;
        CREATE VIEW nosy AS SELECT * FROM _totals;
        CREATE INDEX by_weight ON _samples (weight);
        CREATE TRIGGER watching AFTER INSERT ON _hosts BEGIN SELECT 1; END""")
    store, log = released.store, start_collector(*KEEP_ALL).stop().stderr
    released.assert_unchanged()
    execute(store, "INSERT INTO _notes (note) VALUES ('a second deploy')")
    assert store.rows("SELECT * FROM _notes INDEXED BY _notes_by_text") == [
        (1, "a deploy", 8), (3, "a second deploy", 15)]
    assert store.value("SELECT count(*) FROM words('deploy')") == 2
    assert store.value("SELECT * FROM mine") == store.count()
    assert "view nosy is kept, but does not work" in log and "view mine" not in log
    assert "CREATE INDEX by_weight" in log and "CREATE TRIGGER watching" in log


@pytest.mark.parametrize("kind, name",
                         [("TABLE", "events"), ("VIEW", "Events"), ("TABLE", "_maps")])
def test_a_name_that_is_now_taken_is_reported(released, kind, name):
    released.change(f"CREATE {kind} {name} AS SELECT 1")
    refusal = farstack("record", "--data", released.store.path, "--", "true", status=1)
    assert f"rename or drop {name}" in refusal.stderr
    released.assert_unchanged()


def test_a_rollup_that_was_cut_short_is_finished(released, start_collector):
    """Release 1 moved a bucket's samples in several transactions, and its coverage in the last."""
    released.change("""
        INSERT INTO _buckets SELECT 9, time, 60, 0, 1, ages_from FROM _buckets WHERE id = 3;
        UPDATE _blocks SET bucket_id = 9 WHERE bucket_id = 3;
        UPDATE _samples SET bucket_id = 9 WHERE bucket_id = 3""")
    store, total = released.store, released.store.count()
    start_collector(*KEEP_ALL).stop()
    released.assert_unchanged()
    collector = start_collector("--retention", "none", "--rollup", "1m:1s", "--clock-wait", "0")
    wait_for(lambda: store.value("SELECT min(duration) FROM coverage") == 60)
    collector.stop()
    assert store.count() == store.value("SELECT sum(sampled) FROM coverage") == total
    farstack("check", "--data", store.path)


def test_a_log_that_was_left_behind_is_read(released, start, start_collector):
    shell = start("sqlite3", released.store.database, "UPDATE _hosts SET kernel = 'in the log'",
                  ".shell echo done >&2; sleep inf")
    shell.wait_for_log("done")
    shell.kill()
    assert b"in the log" not in released.store.database.read_bytes()
    start_collector(*KEEP_ALL).stop()
    assert released.store.column("SELECT DISTINCT kernel FROM hosts") == ["in the log"]


def test_ids_of_deleted_rows_are_not_used_again(released, start_collector, connect):
    """ClickHouse may still have rows with those ids."""
    released.change("UPDATE sqlite_sequence SET seq = 1000")
    collector, store = start_collector(*KEEP_ALL), released.store
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert store.value("SELECT stack_id FROM samples WHERE host = 'by-hand'") == 1001
    assert store.value("SELECT max(id) >> 8 FROM _frames") == 1002
    for table in "_series", "_workloads", "_binaries":
        assert store.value(f"SELECT max(id) FROM {table}") == 1001


def test_known_stacks_and_batches_are_recognized(released, start_collector, connect, tmp_path):
    store = released.store
    unpack(ROOT / "tests/fixtures/0.1.0/spool.tar.xz", tmp_path)
    stacks, batch = store.column("SELECT stack_id FROM stacks"), simple_batch()
    batch.run, batch.sequence = store.rows("SELECT run, first FROM _received")[0]
    collector = start_collector(*KEEP_ALL)
    collector.profile("--spool", tmp_path / "spool", "--", "true")
    assert store.column("SELECT DISTINCT stack_id FROM samples WHERE host = 'spooled' "
                        "ORDER BY 1") == stacks
    assert connect(collector).greet().submit(batch) == DUPLICATE


def test_a_parked_batch_is_stored(released, start_collector, connect, tmp_path):
    """The file of a parked batch has not changed, so today's collector can supply one."""
    with Collector(tmp_path / "other") as other:
        batch = Batch(method=wire.METHOD_DWARF)
        code = batch.address(batch.binary(wire.KIND_ELF, os.urandom(20), "/late", True), 0x1100)
        assert connect(other).greet().submit(batch.add_copy(code, {}, 8)) == STORED
        other.kill()
    shutil.copy(next((other.store.path / "parked").iterdir()), released.store.path / "parked")
    released.change(f"INSERT INTO _parked VALUES (x'{batch.run.hex()}', 1, unixepoch());"
                    f"INSERT INTO _received VALUES (x'{batch.run.hex()}', 1, 1, unixepoch())")
    start_collector(*KEEP_ALL, "--binary-wait", "1s").settle()
    assert released.store.count("host = 'by-hand'") == 1


@needs_clickhouse
def test_only_the_backlog_is_forwarded(released, cluster, start_collector):  # noqa: F811
    """ClickHouse has all of the fixture. One bucket then doubles, and loses 5 more samples."""
    restored = Restored(cluster, ROOT / "tests/fixtures/0.1.0", "lone")
    released.change("""
        UPDATE _forwarding SET has_begun = 1, is_on = 1, sent_block = 3;
        UPDATE _binaries SET sent_location = named_location;
        INSERT INTO _blocks SELECT 4, 3, host_id, event_id, 0, entries FROM _blocks WHERE id = 3;
        UPDATE _samples SET count = count * 2, weight = weight * 2 WHERE bucket_id = 3;
        INSERT INTO _outbox SELECT NULL, 4, ages_from, time, duration, host_id, event_id, hz, 0, 0,
            0, sampled + 5, NULL FROM _coverage JOIN _buckets ON id = bucket_id WHERE id = 3;
        INSERT INTO _outbox SELECT NULL, 4, ages_from, time, duration, host_id, event_id, 0, 0, 0,
            0, 5, 'ring_full' FROM _outbox;
        INSERT INTO _losses SELECT time, 3, host_id, event_id, reason, 5 FROM _outbox WHERE id = 2;
        UPDATE _coverage SET sampled = sampled * 2 + 5 WHERE bucket_id = 3""")
    collector = start_collector(*restored.source, *restored.options)
    forwarded(collector)
    assert "sent again" not in collector.stderr
    for view, column in ("samples", "count"), ("coverage", "sampled"), ("losses", "count"):
        query = f"SELECT sum({column}) FROM "
        assert cluster.query(f"{query} lone.{view}") == [[str(released.store.value(query + view))]]
