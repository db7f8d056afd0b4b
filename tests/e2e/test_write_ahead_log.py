"""Readers must not make the write-ahead log grow without bound."""

import contextlib
import os
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import FARSTACK, farstack, wait_for
from test_retention import MIB, bulky_batch
from wire import STORED

COUNTING = "WITH RECURSIVE n(i) AS (SELECT count(*) FROM hosts UNION ALL SELECT i + 1 FROM n) "


def log_bytes(collector):
    return (collector.store.path / "farstack.db-wal").stat().st_size


@pytest.mark.parametrize("source", ["--data", "--server"])
def test_the_log_is_emptied_between_overlapping_queries(start_collector, connect, source):
    collector = start_collector("--max-size", "16M")
    agent, done = connect(collector).greet(), threading.Event()
    where = collector.store.path if source == "--data" else collector.url

    def read(rows):
        while not done.is_set():
            farstack("sql", source, where, COUNTING + f"SELECT i FROM n LIMIT 1 OFFSET {rows}")

    def has_shrunk(sizes):
        assert agent.submit(bulky_batch(10)) == STORED
        sizes.append(log_bytes(collector))
        return sizes[-1] < max(sizes)

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, rows) for rows in (400_000, 700_000, 1_100_000)]
        try:
            for _ in range(2):
                sizes = []
                wait_for(lambda: has_shrunk(sizes), "the log to be emptied")
        finally:
            done.set()
    for reader in readers:
        reader.result()


def test_an_outside_reader_is_named(start_collector, connect):
    collector = start_collector("--max-size", "16M")
    agent, data = connect(collector).greet(), collector.store.path
    with contextlib.closing(sqlite3.connect(collector.store.database)) as reader:
        reader.executescript("BEGIN; SELECT * FROM hosts")
        while log_bytes(collector) < 2 * MIB:
            assert agent.submit(bulky_batch()) == STORED
        collector.wait_for_log(f"a reader pins the write-ahead log .* pid {os.getpid()} ")
        assert f"pid {os.getpid()} " in farstack("status", "--data", data, "--check",
                                                 status=1).stderr
        assert agent.submit(bulky_batch()) == STORED
    collector.wait_for_log("no longer pinned")
    assert log_bytes(collector) < MIB
    farstack("status", "--data", data, "--check")


@pytest.mark.parametrize("query", ["SELECT i FROM n", "SELECT max(i) FROM n"],
                         ids=["unread output", "endless"])
def test_a_query_that_never_ends_is_stopped(start_collector, connect, start, query):
    collector = start_collector("--max-size", "64M")
    agent = connect(collector).greet()
    reader = start(FARSTACK, "sql", "--data", collector.store.path, COUNTING + query,
                   stdout=subprocess.PIPE)
    batch = bulky_batch(2000)
    while "stopped" not in reader.stderr:
        batch = bulky_batch(2000) if log_bytes(collector) < 66 * MIB else batch
        agent.submit(batch)
        assert reader.returncode in (None, 1), reader
    wait_for(lambda: log_bytes(collector) < 8 * MIB, "the log to be emptied")
