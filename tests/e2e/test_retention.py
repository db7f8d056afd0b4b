"""Backups, and what keeps a data directory bounded."""

import contextlib
import os
import shutil
import sqlite3
import threading
import time

import pytest

import wire
from harness import COLLECTOR, TIMEOUT_S, Store, build_id, farstack, record, run, wait_for
from wire import DUPLICATE, STORED, Batch, simple_batch

DAY = 86400
MIB = 1 << 20


def aged(batch, seconds):
    batch.fields["start"] -= seconds
    return batch


def bulky_batch(functions=500):
    """Every sample has a function of its own, with a long name."""
    batch = Batch()
    for _ in range(functions):
        batch.add_chain([batch.function(os.urandom(100).hex())])
    return batch


def send_with_binary(agent, path, age):
    """Stores one sample in a real program, and uploads that."""
    identity = bytes.fromhex(build_id(path))
    batch = Batch()
    batch.add_chain([batch.address(batch.binary(wire.KIND_ELF, identity, str(path), True), 0x1100)])
    assert agent.submit(aged(batch, age)) == STORED
    if identity not in agent.wanted:
        assert agent.expect(wire.Message.WANT)["id"] == identity
    agent.wanted.clear()
    assert not agent.upload(identity, path.read_bytes())


def stored_files(store):
    return [path for path in (store.path / "debuginfo").iterdir() if len(path.name) == 64]


def execute(store, script):
    with contextlib.closing(sqlite3.connect(store.database, timeout=TIMEOUT_S)) as connection:
        connection.executescript(script)


def size_of(store):
    return int(run("du", "-sb", store.path, status=None).stdout.split()[0])


def test_backups_under_load_are_consistent_and_restore(collector, connect, start_collector,
                                                       tmp_path):
    agent, done = connect(collector).greet(), threading.Event()

    def load():
        while not done.is_set():
            agent.submit(bulky_batch(100))

    sender = threading.Thread(target=load)
    sender.start()
    copy = Store(tmp_path / "copy")
    copy.path.mkdir()
    try:
        counts = [0]
        for _ in range(3):
            wait_for(lambda: collector.store.count() > counts[-1])
            farstack("backup", "--data", collector.store.path, copy.database)
            assert copy.value("PRAGMA integrity_check") == "ok"
            assert copy.count() == copy.value("SELECT sampled FROM hosts") > counts[-1]
            assert os.listdir(copy.path) == ["farstack.db"]
            counts.append(copy.count())
    finally:
        done.set()
        sender.join()

    collector.stop()
    shutil.rmtree(collector.store.path)
    copy.path.rename(collector.store.path)
    restored = start_collector()
    assert connect(restored).greet().submit(simple_batch()) == STORED
    assert restored.store.count() == counts[-1] + 1


def test_backup_refuses_what_it_would_damage(collector, tmp_path):
    data = collector.store.path
    (tmp_path / "alias").symlink_to(data)
    for target in (data / "farstack.db", tmp_path / "alias/farstack.db-wal"):
        assert "live database" in farstack("backup", "--data", data, target, status=2).stderr
    assert "regular file" in farstack("backup", "--data", data, tmp_path, status=2).stderr
    assert "No such file" in farstack("backup", "--data", data, tmp_path / "a/b", status=1).stderr
    assert "no database" in farstack("backup", "--data", tmp_path, tmp_path / "b", status=1).stderr
    assert sorted(os.listdir(tmp_path)) == ["alias", "data"]


@pytest.mark.parametrize("option, value, complaint", [
    ("--rollup", "5m", "WIDTH:AGE"),
    ("--rollup", "5m:1d,", "WIDTH:AGE"),
    ("--rollup", "0s:1d", "1s or more"),
    ("--rollup", "15s:1d", "multiple of --resolution"),
    ("--rollup", "2m:1d,5m:2d", "multiple of the one before"),
    ("--rollup", "1h:7d,5m:1d", "wider and older"),
    ("--thin", "10", "FACTOR:AGE"),
    ("--thin", "10:1d,", "FACTOR:AGE"),
    ("--thin", "1:1d", "whole number from 2"),
    ("--thin", "2.5:1d", "whole number from 2"),
    ("--thin", "1d:10", "whole number from 2"),
    ("--thin", "10:0s", "1s or more"),
    ("--thin", "10:1d,10:3d", "larger factor and age"),
    ("--thin", "10:3d,100:1d", "larger factor and age"),
    ("--thin", ",".join(f"{n}:{n}d" for n in range(2, 11)), "at most 8"),
    ("--retention", "0", "1s or more"),
    ("--max-size", "100", "1M or more"),
])
def test_bad_limits_are_usage_errors(tmp_path, option, value, complaint):
    log = run(COLLECTOR, "--data", tmp_path / "data", option, value, status=2).stderr
    assert option in log and complaint in log


def test_the_defaults_roll_up_and_expire(start_collector, connect):
    keeper = start_collector("--rollup", "none", "--retention", "none")
    agent = connect(keeper).greet()
    batches = [aged(simple_batch(samples), days * DAY)
               for samples, days in [(1, 0), (2, 2), (4, 8), (8, 31)]]
    for batch in batches:
        assert agent.submit(batch) == STORED
    keeper.stop()

    collector = start_collector()
    collector.wait_for_log("--retention: dropped 8 samples in 1 buckets")
    store = collector.store
    assert store.rows("SELECT duration, pid, thread, count FROM samples ORDER BY time") == [
        (3600, None, None, 4), (300, None, None, 2), (10, 42, "worker", 1)]
    assert store.column("SELECT sampled FROM coverage ORDER BY time") == [4, 2, 1]
    collector.settle()
    assert store.value("SELECT count FROM hot_stacks") == 7
    assert sum(store.folded("--host", "by-hand").values()) == 7
    assert connect(collector).greet().submit(batches[-1]) == DUPLICATE


def test_binaries_expire_and_are_fetched_again(start_collector, connect, workload, tmp_path):
    stripped, debug_dir = tmp_path / "spin", tmp_path / "debug"
    debug_dir.mkdir()
    run("objcopy", "--strip-all", workload("spin.c"), stripped)
    run("objcopy", "--only-keep-debug", workload("spin.c"), debug_dir / "spin.debug")
    collector = start_collector("--resolution", "1s", "--rollup", "2s:1s", "--retention", "3s",
                                "--debug-dir", debug_dir)
    store, agent = collector.store, connect(collector).greet()
    send_with_binary(agent, stripped, age=0)
    wait_for(lambda: not store.rows("SELECT * FROM binaries"), "the binary to go")
    assert not stored_files(store) and not store.rows("SELECT * FROM stacks")

    send_with_binary(agent, stripped, age=0)
    wait_for(lambda: collector.stderr.count("found ") == 2, "the debug file to be found again")
    assert len(collector.uploads()) == 2


def test_record_keeps_what_a_collector_would_expire(start_collector, connect):
    keeper = start_collector("--retention", "none")
    assert connect(keeper).greet().submit(aged(simple_batch(), 40 * DAY)) == STORED
    keeper.stop()
    store = record(keeper.store.path, "--", "sleep", "1.5")
    assert store.count("host = 'by-hand'") == 1


def test_max_size_drops_the_oldest_and_spares_an_operators_file(start_collector, connect, workload):
    old, ahead = workload("spin.c"), workload("spin.c", "-O1")
    keeper = start_collector()
    store, agent = keeper.store, connect(keeper).greet()
    farstack("debuginfo", "add", "--data", store.path, ahead)
    send_with_binary(agent, old, age=3000)
    keeper.settle()
    keeper.stop()
    execute(store, "UPDATE _binaries SET changed_at = changed_at - 3000")

    collector = start_collector("--max-size", "4M")
    agent = connect(collector).greet()
    now = int(time.time()) // 10 * 10
    starts = list(range(now - 300, now, 10))
    for start in starts:
        batch = bulky_batch()
        batch.fields["start"] = start
        assert agent.submit(batch) == STORED
    collector.wait_for_log(r"--max-size: dropped \d+ samples")
    wait_for(lambda: size_of(store) <= 4 * MIB * 0.7, "the directory to shrink")

    collector.settle()
    kept = store.column("SELECT DISTINCT time FROM samples ORDER BY time")
    assert 3 < len(kept) < len(starts) and kept == starts[-len(kept):]
    assert store.count() == store.value("SELECT sum(count) FROM hot_stacks") == 500 * len(kept)
    assert store.column("SELECT build_id FROM binaries") == [build_id(ahead)]
    assert len(stored_files(store)) == 1
    assert store.value("PRAGMA integrity_check") == "ok"


def test_a_step_that_fails_changes_nothing_and_is_repeated(start_collector, connect):
    collector = start_collector("--retention", "10m")
    store, agent = collector.store, connect(collector).greet()
    execute(store, "CREATE TRIGGER fault BEFORE DELETE ON _buckets "
                   "BEGIN SELECT raise(FAIL, 'a fault'); END")
    assert agent.submit(aged(simple_batch(2), DAY // 2)) == STORED
    collector.wait_for_log("a fault")
    assert agent.submit(simple_batch(1)) == STORED
    collector.settle()
    assert store.count() == store.value("SELECT count FROM hot_stacks") == 3

    execute(store, "DROP TRIGGER fault")
    collector.wait_for_log("--retention: dropped 2 samples in 1 buckets")
    collector.settle()
    assert store.count() == store.value("SELECT count FROM hot_stacks") == 1
