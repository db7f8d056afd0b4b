"""A damaged database must not cost the user a good backup, files or new samples."""

import os
import re
import time

import pytest

from harness import farstack
from planted import KEEP_ALL
from test_check import break_page
from test_retention import send_with_binary
from wire import STORED, Batch, simple_batch


@pytest.mark.parametrize("table", ["_chunks", "_stacks", "_blocks_by_bucket"])
def test_a_damaged_page_keeps_the_earlier_backup(collector, connect, tmp_path, table):
    store, backup = collector.store, tmp_path / "backups/farstack.db"
    assert connect(collector).greet().submit(simple_batch(3)) == STORED
    backup.parent.mkdir()
    farstack("backup", "--data", store.path, backup)
    good = backup.read_bytes()
    page = store.value("SELECT rootpage FROM sqlite_schema WHERE name = ?", table)
    page_bytes = store.value("PRAGMA page_size")
    collector.stop()

    with open(store.database, "r+b") as database:
        database.seek((page - 1) * page_bytes)
        database.write(b"\xff" * page_bytes)

    assert "is damaged" in farstack("backup", "--data", store.path, backup, status=1).stderr
    assert backup.read_bytes() == good
    assert os.listdir(backup.parent) == ["farstack.db"]


def test_an_empty_database_keeps_the_earlier_backup(tmp_path):
    (tmp_path / "farstack.db").touch()
    backup = tmp_path / "backup.db"
    backup.write_text("good")
    assert "is empty" in farstack("backup", "--data", tmp_path, backup, status=1).stderr
    assert backup.read_text() == "good"


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)],
                         ids=["missing", "empty"])
def test_a_lost_database_keeps_the_files(collector, start_collector, connect, workload, lose):
    send_with_binary(connect(collector).greet(), workload("spin.c"), age=0)
    collector.settle()
    collector.stop()
    (file,) = (collector.store.path / "debuginfo").iterdir()
    lose(collector.store.database)
    for _ in range(2):
        collector = start_collector()
        collector.wait_for_log("the database knows no binaries, but .* holds 1 files")
        collector.stop()
        assert file.exists()


def break_first_leaf(store, table):
    leaves = store.column("SELECT pageno FROM dbstat WHERE name = ? AND pagetype = 'leaf'", table)
    assert len(leaves) > 1
    break_page(store, leaves[0])


def distinct_stacks(name, width, start=None):
    """Returns a batch of width * width stacks."""
    batch = Batch()
    if start:
        batch.fields["start"] = start
    functions = [batch.function(f"{name}{number}") for number in range(width)]
    for leaf in functions:
        for caller in functions:
            batch.add_chain([leaf, caller])
    return batch


def test_retention_gets_past_any_number_of_damaged_buckets(start_collector, connect):
    keeper = start_collector(*KEEP_ALL)
    store, agent, first = keeper.store, connect(keeper).greet(), int(time.time()) // 10 * 10 - 20000
    for number in range(300):
        assert agent.submit(distinct_stacks("f", 7, first + number * 10)) == STORED
    keeper.stop()
    break_first_leaf(store, "_chunks")

    collector = start_collector("--retention", "1h")
    collector.wait_for_log("--retention: dropped")
    (skipped,) = re.findall(r"--retention: skipped (\d+) buckets", collector.stderr)
    assert 75 < int(skipped) < 300 and "pauses" not in collector.stderr
    assert store.value("SELECT count(*) FROM coverage") == int(skipped)
    collector.stop()
    farstack("check", "--data", store.path, "--repair", status=None)
    assert store.value("SELECT sum(count) FROM losses") + store.count() == int(skipped) * 7 * 7
    assert store.count() <= 7 * 7  # The search for the next leaf's first row meets the damage too.


def test_storing_goes_on_after_damage_among_old_stacks(collector, start_collector, connect):
    assert connect(collector).greet().submit(distinct_stacks("old", 40)) == STORED
    collector.stop()
    break_first_leaf(collector.store, "_stacks")

    collector = start_collector()
    agent = connect(collector).greet()
    for name in "abcdefg":  # The store packs its stacks anew after each 65,536.
        assert agent.submit(distinct_stacks(name, 100)) == STORED
    assert collector.store.value("SELECT sum(count) FROM samples") == 40 * 40 + 7 * 100 * 100
