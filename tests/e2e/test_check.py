"""`farstack check` finds damage and saves the rest, and a collector gets past a damaged page."""

import contextlib
import os
import random
import re
import shutil
import signal
import sqlite3

import pytest

import wire
from harness import FARSTACK, Collector, Store, farstack, wait_for
from test_retention import MIB, aged, execute, send_with_binary, size_of, stored_files
from wire import STORED, Batch, Connection, simple_batch

PAGE = 4096
BATCHES, STACKS = 30, 300
EVERYTHING = ("SELECT time, host, thread, folded, count, weight FROM samples "
              "JOIN stacks USING (stack_id) ORDER BY 1, 2, 3, 4")


@pytest.fixture(scope="session", name="sound")
def sound_fixture(tmp_path_factory):
    """A directory whose batches are a minute apart, and have no stack in common."""
    with Collector(tmp_path_factory.mktemp("sound") / "data") as collector:
        with Connection(collector.address) as agent:
            agent.greet()
            for number in range(BATCHES):
                batch = Batch()
                for stack in range(STACKS):
                    batch.add_chain([batch.function(f"f{number}_{stack}_{'x' * 150}")],
                                    weight=1_000_000 + stack)
                assert agent.submit(aged(batch, 3600 - 60 * number)) == STORED
        collector.settle()
    return collector.store


@pytest.fixture(name="store")
def store_fixture(sound, tmp_path):
    return Store(shutil.copytree(sound.path, tmp_path / "data"))


def check(store, *arguments, status=0):
    result = farstack("check", "--data", store.path, *arguments, status=status)
    return result.stdout + result.stderr


def overwrite(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


def break_page(store, page):
    overwrite(store.database, (page - 1) * PAGE, b"\xff" * PAGE)


def pages(store, condition):
    """Maps each table and index to its pages that meet the condition, in key order."""
    found = {}
    for name, page in store.rows(f"SELECT name, pageno FROM dbstat WHERE {condition}"):
        found.setdefault(name, []).append(page)
    return found


def assert_consistent(store):
    """Checks that all views and reports agree, and returns the number of samples."""
    assert "is ok" in check(store, status=None)
    total = store.count()
    assert total == store.value("SELECT total(count) FROM samples")
    assert total == (total and sum(store.folded().values()))
    assert total == store.value("SELECT (SELECT total(sampled) FROM coverage) - total(count) "
                                "FROM losses")
    for kept, computed in [
        ("SELECT event, folded, count, weight FROM hot_stacks",
         "SELECT event, folded, sum(count), sum(weight) FROM samples JOIN stacks USING (stack_id) "
         "GROUP BY 1, 2"),
        ("SELECT event, function, module, self_count, total_count FROM hot_functions",
         "SELECT event, function, module, sum(count * is_leaf), sum(count) FROM samples "
         "JOIN stack_functions USING (stack_id) GROUP BY 1, 2, 3"),
        ("SELECT stack_id, depth FROM stacks",
         "SELECT stack_id, count(*) FROM stack_frames GROUP BY 1"),
    ]:
        assert 0 == store.value(f"WITH a AS MATERIALIZED ({kept}), b AS MATERIALIZED ({computed}) "
                                "SELECT (SELECT count(*) FROM (SELECT * FROM a EXCEPT SELECT * "
                                "FROM b)) + abs((SELECT count(*) FROM a) - count(*)) FROM b"), kept
    return total


def repair(store):
    """Returns the number of samples saved."""
    assert "the database is damaged" in check(store, status=1)
    saved = int(re.search(r"saved (\d+) samples", check(store, "--repair"))[1])
    assert saved == assert_consistent(store)
    return saved


def test_a_sound_directory_is_left_alone(store):
    before = store.database.read_bytes()
    assert "is ok" in check(store) and "is ok" in check(store, "--repair")
    assert store.database.read_bytes() == before


def test_a_repair_needs_a_database_without_a_collector(collector, tmp_path):
    assert "is ok" in check(collector.store)
    assert "stop it before a repair" in check(collector.store, "--repair", status=1)
    assert "no database" in check(Store(tmp_path / "none"), status=1)
    assert "No such file" in check(Store(tmp_path / "none"), "--repair", status=1)
    assert not (tmp_path / "none").exists()


def test_inner_pages_and_the_header_cost_nothing(store, sound):
    for inner in pages(store, "pagetype = 'internal' AND path = '/'").items():
        if "WITHOUT ROWID" not in str(store.rows("SELECT sql FROM sqlite_schema WHERE name = ?",
                                                 inner[0])) and inner[0] != "sqlite_schema":
            break_page(store, inner[1][0])
    break_page(store, 1)
    damaged = store.database.read_bytes()
    repair(store)
    assert store.rows(EVERYTHING) == sound.rows(EVERYTHING)
    assert (store.path / "farstack.db.damaged-1").read_bytes() == damaged


def test_a_repaired_database_can_lose_its_list_of_tables_again(store):
    for _ in range(2):
        for page in pages(store, "name = 'sqlite_schema'")["sqlite_schema"]:
            break_page(store, page)
        assert repair(store) == BATCHES * STACKS


def test_a_repair_keeps_what_a_user_has_added(store):
    execute(store, "CREATE TABLE notes (id INTEGER, note TEXT); INSERT INTO notes VALUES ('x', 1);"
                   "CREATE VIEW mine AS SELECT * FROM notes")
    break_page(store, pages(store, "pagetype = 'leaf'")["sqlite_schema"][0])
    repair(store)
    assert store.rows("SELECT * FROM mine") == [("x", "1")]


@pytest.mark.parametrize("change", [
    "UPDATE _events SET count = count + 1",
    "UPDATE _events SET weight = weight * 2",
    "DELETE FROM _hot_functions WHERE name_id = (SELECT min(name_id) FROM _hot_functions)",
    "UPDATE _hot_stacks SET count = 1000",
    "DELETE FROM _maps WHERE id = (SELECT max(id) FROM _maps)",
    "UPDATE _chunks SET base = base + 1 WHERE id = 1",
    "UPDATE _chunks SET entries = replace(entries, ':1', ':9') WHERE id = 1",
    "UPDATE _chunks SET entries = '[1,x]' WHERE id = 1",
    "UPDATE _stacks SET link = 300000 WHERE id = 7",
    "DELETE FROM _frames WHERE id = 256",
    "UPDATE _chunks SET entries = '{\"99999999999\":1}' WHERE id = 1",
    "UPDATE _blocks SET count = count + 1",
    "INSERT INTO _stack_pages VALUES (0, 9001, 9000, x'00')",
    "DELETE FROM _location_runs",
    "DELETE FROM _series",
])
def test_rows_that_disagree_are_found_though_sqlite_accepts_them(store, change):
    execute(store, change)
    assert 0.99 < repair(store) / (BATCHES * STACKS) <= 1


def test_a_file_that_is_cut_short_keeps_its_start(store, start_collector):
    os.truncate(store.database, store.database.stat().st_size * 2 // 3 + 100)
    assert 0.3 < repair(store) / (BATCHES * STACKS) < 1
    assert store.column("SELECT DISTINCT reason FROM losses") == ["damaged_database"]
    start_collector("--retention", "1s")
    wait_for(lambda: not store.rows("SELECT * FROM stacks LIMIT 1"), "everything to expire")


def test_pages_with_noise_are_survived(store):
    noise = random.Random(1)
    for leaves in pages(store, "pagetype = 'leaf' AND name != 'sqlite_schema'").values():
        if len(leaves) > 4:
            overwrite(store.database, (noise.choice(leaves) - 1) * PAGE + 8, noise.randbytes(200))
    assert repair(store) > BATCHES * STACKS * 0.8


def test_what_is_only_in_the_log_is_saved(store, start_collector, connect):
    collector = start_collector()
    assert connect(collector).greet().submit(simple_batch(7)) == STORED
    (page, *_) = pages(store, "pagetype = 'leaf'")["sqlite_stat1"]
    collector.kill()
    break_page(store, page)
    assert repair(store) == BATCHES * STACKS + 7


def test_a_repair_that_is_killed_can_be_repeated(store, start):
    break_page(store, 1)
    damaged = store.database.read_bytes()
    first = start(FARSTACK, "check", "--data", store.path, "--repair")
    while first.returncode is None and not (store.path / "repair/new.db").exists():
        pass
    first.kill()
    assert first.returncode in (0, -signal.SIGKILL)
    check(store, "--repair")
    assert store.count() == BATCHES * STACKS and not (store.path / "repair").exists()
    assert [path.read_bytes() for path in store.path.glob("*.damaged-*")] == [damaged]


def test_a_repair_refuses_what_it_cannot_help(store):
    break_page(store, pages(store, "pagetype = 'leaf'")["sqlite_stat1"][0])
    with contextlib.closing(sqlite3.connect(store.database)) as reader:
        reader.execute("PRAGMA user_version")
        assert "another program has" in check(store, "--repair", status=1)
    store.database.write_bytes(bytes(100 * PAGE))
    assert "nothing in it can be read" in check(store, "--repair", status=1)
    assert store.database.read_bytes() == bytes(100 * PAGE)


def test_damaged_files_are_found_and_deleted(collector, connect, workload):
    store, agent = collector.store, connect(collector).greet()
    send_with_binary(agent, workload("spin.c"), age=0)
    collector.settle()
    for _ in range(2):
        batch = Batch(method=wire.METHOD_DWARF)
        code = batch.address(batch.binary(wire.KIND_ELF, os.urandom(20), "/late", True), 0x1100)
        assert agent.submit(batch.add_copy(code, {}, 8)) == STORED
    collector.kill()
    (binary,), (parked, other) = stored_files(store), list((store.path / "parked").iterdir())
    assert "the database and 3 files" in check(store)

    overwrite(binary, 1000, b"noise")
    os.truncate(parked, parked.stat().st_size - 10)
    found = check(store, status=1)
    assert f"{binary} is damaged" in found and f"{parked} is damaged" in found
    assert check(store, "--repair").count("deleted it") == 2
    assert not binary.exists() and not parked.exists() and other.exists()
    assert f"{binary} is missing" in check(store)


@pytest.mark.parametrize("limit", [("--retention", "40m"), ("--max-size", "2M")], ids=min)
def test_deleting_gets_past_a_damaged_page(store, start_collector, limit):
    times = store.column("SELECT time FROM coverage ORDER BY time")
    break_page(store, pages(store, "pagetype = 'leaf'")["_chunks"][0])
    collector = start_collector(*limit)
    collector.wait_for_log(f"{limit[0]}: skipped [0-9]+ buckets that are damaged")
    assert "check --repair" in farstack("status", "--data", store.path).stderr
    wait_for(lambda: not store.rows("SELECT * FROM coverage WHERE time = ?", times[6]))
    if limit[0] == "--max-size":
        wait_for(lambda: size_of(store) <= 2 * MIB, "the directory to shrink")
    assert store.rows("SELECT * FROM coverage WHERE time = ?", times[-2])
    collector.stop()
    collector = start_collector(*limit)
    collector.wait_for_log("the database is damaged")
    collector.stop()

    repair(store)
    start_collector("--retention", "40m")
    wait_for(lambda: store.value("SELECT min(time) FROM coverage") > times[12])


@pytest.mark.parametrize("table", ["_stacks", "_frames", "_functions", "_maps"])
def test_a_collector_goes_on_storing_and_evicting(store, start_collector, connect, table):
    times = store.column("SELECT time FROM coverage ORDER BY time")
    leaves = pages(store, "pagetype = 'leaf'")[table]
    for page in leaves[:-1] if table == "_maps" else leaves[:1]:
        break_page(store, page)
    for limit in "2M", "1G":
        collector = start_collector("--max-size", limit)
        assert connect(collector).greet().submit(simple_batch(3, host=limit)) == STORED
        collector.wait_for_log("the database is damaged, so")
        wait_for(lambda: not store.rows("SELECT * FROM coverage WHERE time = ?", times[5]))
        assert "check --repair" in farstack("status", "--data", store.path, status=None).stderr
        collector.stop()
    assert store.rows("SELECT * FROM coverage WHERE time = ?", times[-1])
    repair(store)
    assert store.folded("--host", "1G") == {"worker;caller;callee": 3}
