"""Whatever page is damaged, a repair gives a database that agrees with itself and can be used."""

import os
import random
import shutil
import time

import pytest

import wire
from harness import ROOT, Collector, Store, build_id, run, wait_for
from planted import KEEP_ALL
from test_check import (EVERYTHING, PAGE, assert_consistent, break_page, check, overwrite, pages,
                        repair)
from test_fixtures import unpack
from test_retention import aged, execute, send_with_binary
from wire import STORED, Batch, Connection

FRAMES = "SELECT * FROM stack_frames WHERE build_id NOT NULL ORDER BY stack_id, depth"
SEEDS = int(os.environ.get("FARSTACK_NOISE_SEEDS", 8))


def tree_batch(program, seed, host="by-hand"):
    """Stacks that share their callers, and end in a real program or in generated code."""
    choose, batch = random.Random(seed), Batch(host)
    binary = batch.binary(wire.KIND_ELF, bytes.fromhex(build_id(program)), str(program), True)
    sections = run("readelf", "-SW", program).stdout.partition(" .text ")[2].split()
    code = [batch.address(binary, int(sections[2], 16) + offset)
            for offset in range(int(sections[3], 16))]
    callers = [batch.function(f"caller_{number}_{'x' * 30}") for number in range(200)]
    for _ in range(400):
        path = [callers[level * 4 + choose.randrange(3)] for level in range(choose.randrange(1, 6))]
        batch.add_chain([choose.choice(code), choose.choice(callers), *reversed(path)],
                        weight=choose.choice([1000, 1000 + seed % 2]))
    return batch


@pytest.fixture(scope="module", name="program")
def program_fixture(workload):
    return workload("layers.c")


@pytest.fixture(scope="module", name="varied")
def varied_fixture(tmp_path_factory, program):
    """Has inlined frames, shared callers, thinned rows, and parts that are not forwarded."""
    data = tmp_path_factory.mktemp("varied") / "data"
    with Collector(data, "--thin", "3:30m", *KEEP_ALL) as collector:
        with Connection(collector.address) as agent:
            send_with_binary(agent.greet(), program, age=0)
            for seed in range(8):
                batch = aged(tree_batch(program, seed, f"host-{seed % 2}"), 3600 - 450 * seed)
                assert agent.submit(batch) == STORED
        wait_for(lambda: collector.store.count("thinned") >= 1600)
        collector.settle()
    store = collector.store
    execute(store, "UPDATE _forwarding SET has_begun = 1, "
                   "sent_block = (SELECT max(id) FROM _blocks)")
    with Collector(data, *KEEP_ALL) as collector, Connection(collector.address) as agent:
        late = tree_batch(program, 8, "host-1")
        late.fields["start"] = batch.fields["start"]
        assert agent.greet().submit(late) == STORED
        collector.settle()
    assert store.value("SELECT max(inlined) FROM stack_frames")
    assert store.value("SELECT max(link) FROM _stacks") and store.rows("SELECT * FROM _outbox")
    return store


def copy_of(store, tmp_path):
    shutil.rmtree(tmp_path / "data", ignore_errors=True)
    return Store(shutil.copytree(store.path, tmp_path / "data"))


def assert_usable(store, program):
    """A collector adds to the store, thins it and expires it."""
    before = store.count()
    with (Collector(store.path, "--thin", "9:1m", "--binary-wait", "0s", *KEEP_ALL) as collector,
          Connection(collector.address) as agent):
        assert agent.greet().submit(aged(tree_batch(program, 1, "later"), 200)) == STORED
        wait_for(lambda: store.count("host = 'later' AND thinned"))
    assert assert_consistent(store) == before + 400 and "error" not in collector.stderr
    with Collector(store.path, "--retention", "1s") as collector:
        now = time.time()  # Noise may have dated some samples otherwise.
        wait_for(lambda: not store.count("time BETWEEN ? AND ?", now - 7200, now - 60))
    assert_consistent(store)
    assert "error" not in collector.stderr


@pytest.mark.parametrize("part", range(4))
def test_a_leaf_of_any_table_can_be_lost(varied, program, tmp_path, part):
    total = varied.count()
    for name, leaves in sorted(pages(varied, "pagetype = 'leaf' AND ncell > 0").items())[part::4]:
        print("damaging", name)
        store = copy_of(varied, tmp_path)
        break_page(store, leaves[(len(leaves) - 1) // 2])
        saved = repair(store)
        assert saved + store.value("SELECT total(count) FROM losses") == total
        assert saved == total or name == "_chunks"
        if name in ("_chunks", "_stacks", "_frames", "_functions", "_store", "sqlite_sequence"):
            assert_usable(store, program)
        elif name != "_source_files":
            assert store.rows(EVERYTHING) == varied.rows(EVERYTHING)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_noise_inside_pages_is_survived(varied, program, tmp_path, seed):
    store, noise = copy_of(varied, tmp_path), random.Random(seed)
    for name, leaves in sorted(pages(store, "pagetype = 'leaf' AND ncell > 0").items()):
        for page in leaves:
            if name != "sqlite_schema" and noise.random() < 0.4:
                offset = PAGE - 1 - int(noise.random() ** 3 * (PAGE - 1))  # Rows are at the end.
                size = min(noise.choice([1, 1, 4, 100]), PAGE - offset)
                overwrite(store.database, (page - 1) * PAGE + offset, noise.randbytes(size))
    repair(store)
    if seed % 4 == 0:
        assert_usable(store, program)


def test_a_stack_that_loses_its_callers_keeps_its_inner_frames(varied, tmp_path):
    store, query = copy_of(varied, tmp_path), "SELECT stack_id, folded, ending FROM stacks"
    before = {stack_id: folded for stack_id, folded, _ in varied.rows(query)}
    lost = store.column("SELECT ncell FROM dbstat WHERE (name, pagetype) = ('_stacks', 'leaf')")[0]
    break_page(store, pages(store, "pagetype = 'leaf'")["_stacks"][0])
    repair(store)
    kept = [row for row in store.rows(query) if row[1] != "[lost]"]
    assert len(kept) >= len(before) - lost and any(row[2] == "bad_data" for row in kept)
    for stack_id, folded, ending in kept:
        assert before[stack_id].endswith(folded)
        assert (folded != before[stack_id]) == (ending == "bad_data")


@pytest.mark.parametrize("losses", [
    ["DELETE FROM _functions WHERE inlined"],
    ["DELETE FROM _source_files"],
    # The first repair writes the index of addresses, which otherwise only a large store has.
    ["UPDATE _events SET count = 0",
     "DELETE FROM _functions WHERE module = 'layers'",
     "DELETE FROM _frames WHERE function_id IN (SELECT id FROM _functions WHERE binary_id = 1)"],
], ids=["inlined", "files", "indexed"])
def test_frames_whose_address_is_known_are_named_again(varied, start_collector, tmp_path, losses):
    store = copy_of(varied, tmp_path)
    for loss in losses:
        execute(store, loss)
        repair(store)
        collector = start_collector(*KEEP_ALL)
        collector.settle()
        collector.stop()
        assert store.rows(FRAMES) == varied.rows(FRAMES)
    assert_consistent(store)


def test_a_database_of_release_1_is_repaired_and_migrated(tmp_path):
    unpack(ROOT / "tests/fixtures/0.1.0/data.tar.xz", tmp_path / "released")
    released = Store(tmp_path / "released/data")
    assert "is ok" in check(released)
    for name, leaves in sorted(pages(released, "pagetype = 'leaf' AND ncell > 0").items()):
        print("damaging", name)
        store = copy_of(released, tmp_path)
        break_page(store, leaves[0])
        assert repair(store) == released.count()
        if name in ("_frames", "_functions", "_source_files", "_binaries"):
            with Collector(store.path, *KEEP_ALL) as collector:
                collector.settle()
        if name != "_stacks":
            assert store.rows(EVERYTHING) == released.rows(EVERYTHING)
            assert store.column("SELECT file FROM stack_frames") == released.column(
                "SELECT file FROM stack_frames")


@pytest.mark.parametrize("change", ["UPDATE _blocks SET entries = substr(entries, 1, 9)",
                                    "UPDATE _stacks SET locations = '[99]' WHERE id = 1",
                                    "DELETE FROM _stacks WHERE id = 1"])
def test_a_repair_helps_where_a_migration_refuses(tmp_path, change):
    unpack(ROOT / "tests/fixtures/0.1.0/data.tar.xz", tmp_path)
    store = Store(tmp_path / "data")
    total = store.count()
    execute(store, change)
    assert "check --repair" in run(store.farstack, "record", "--data", store.path, "--", "true",
                                   status=1).stderr
    assert repair(store) == total
