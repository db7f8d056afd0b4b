"""A damaged database must not cost the user a good backup."""

import os

import pytest

from harness import farstack
from wire import STORED, simple_batch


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
