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
from harness import FARSTACK, ROOT, Collector, Store, farstack, wait_for
from test_retention import MIB, aged, send_with_binary, size_of, stored_files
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
                    batch.add_chain([batch.function(f"f{number}_{stack}_{'x' * 150}")])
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


def repair(store):
    """Returns the number of samples saved, after checking that all views and reports agree."""
    assert "the database is damaged" in check(store, status=1)
    saved = int(re.search(r"saved (\d+) samples", check(store, "--repair"))[1])
    assert "is ok" in check(store)
    assert saved == store.count() == store.value("SELECT total(count) FROM hot_stacks")
    assert saved == (saved and sum(store.folded().values()))
    assert store.value("SELECT (SELECT total(sampled) FROM coverage) - total(count) "
                       "FROM losses") == saved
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


@pytest.mark.parametrize("part", range(4))
def test_a_leaf_of_any_table_costs_little(sound, start_collector, connect, tmp_path, part):
    store = Store(tmp_path / "data")
    for name, leaves in sorted(pages(sound, "pagetype = 'leaf' AND ncell > 0").items())[part::4]:
        print("damaging", name)
        shutil.rmtree(store.path, ignore_errors=True)
        shutil.copytree(sound.path, store.path)
        break_page(store, leaves[len(leaves) // 2])
        saved = repair(store)
        assert saved + store.value("SELECT total(count) FROM losses") == BATCHES * STACKS
        assert saved >= BATCHES * STACKS * 0.8
        collector = start_collector()
        assert connect(collector).greet().submit(simple_batch()) == STORED
        collector.stop()


def test_a_file_that_is_cut_short_keeps_its_start(store, start_collector):
    os.truncate(store.database, store.database.stat().st_size * 2 // 3 + 100)
    assert 0.3 < repair(store) / (BATCHES * STACKS) < 1
    assert store.column("SELECT DISTINCT reason FROM losses") == ["damaged_database"]
    start_collector("--retention", "1s")
    wait_for(lambda: not store.rows("SELECT * FROM stacks LIMIT 1"), "everything to expire")


def test_a_database_of_release_1_is_repaired_and_then_migrated(start_collector, tmp_path):
    fixture, store = ROOT / "tests/fixtures/0.1.0", Store(tmp_path / "data")
    shutil.unpack_archive(fixture / "data.tar.xz", tmp_path / "unpacked")
    next(tmp_path.glob("unpacked/**/farstack.db")).parent.rename(store.path)
    assert "is ok" in check(store)
    before = store.rows(EVERYTHING)
    break_page(store, pages(store, "pagetype = 'leaf'")["sqlite_schema"][0])
    assert "is repaired" in check(store, "--repair") and "is ok" in check(store)
    start_collector("--retention", "none", "--rollup", "none")
    assert store.rows(EVERYTHING) == before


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
    break_page(store, pages(store, "pagetype = 'leaf'")["_samples"][0])
    collector = start_collector(*limit)
    collector.wait_for_log(f"{limit[0]} skips a time bucket that is damaged")
    assert "check --repair" in farstack("status", "--data", store.path).stderr
    wait_for(lambda: not store.rows("SELECT * FROM coverage WHERE time = ?", times[12]))
    if limit[0] == "--max-size":
        wait_for(lambda: size_of(store) <= 2 * MIB, "the directory to shrink")
    assert store.rows("SELECT * FROM coverage WHERE time = ?", times[-1])
    collector.stop()

    repair(store)
    start_collector("--retention", "40m")
    wait_for(lambda: store.value("SELECT min(time) FROM coverage") > times[12])
