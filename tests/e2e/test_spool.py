"""Batches wait on disk for a collector, and for the agent's next run."""

import contextlib
import os
import shutil
import sqlite3

import pytest

from harness import AGENT, agent_summary, build_id, run
from spool_files import batch_files, read_spool
from wire import DUPLICATE, STORED, Message, simple_batch


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def offline(tmp_path, spool):
    """The start of a command line for an agent whose collector is away."""
    return [AGENT, "--collector", f"unix:{tmp_path}/absent", "-F", "499", "--spool", spool,
            "--host", "earlier", "--flush-interval", "1s"]


def resume(collector, spool):
    return collector.profile("--spool", spool, "--host", "later", "--", "true")


def totals(collector):
    """The earlier run's samples as the collector knows them: stored, and lost by reason."""
    return (collector.store.count("host = 'earlier'"), dict(collector.store.rows(
        "SELECT reason, sum(count) FROM losses WHERE host = 'earlier' GROUP BY reason")))


def test_the_next_run_delivers_samples_and_their_binaries(offline, spool, collector, workload):
    earlier = run(*offline, "--", workload("spin.c"), 300)
    assert f"stay in {spool}" in earlier.stderr
    samples, lost, *_ = agent_summary(earlier)
    assert lost == 0
    assert all(path.stat().st_mode & 0o077 == 0 for path in [spool, *spool.iterdir()])

    assert f"resuming {samples} samples" in resume(collector, spool).stderr
    assert totals(collector) == (samples, {})
    assert collector.store.count("folded LIKE '%;main;outer;burn;spin'") >= 100
    assert not list(spool.iterdir())


def test_another_file_at_an_announced_path_is_not_uploaded(
        offline, spool, collector, workload, tmp_path):
    program = shutil.copy(workload("spin.c"), tmp_path)
    samples = agent_summary(run(*offline, "--", program, 100)).samples
    shutil.copy(workload("spin.c", "-O1"), program)
    assert "rejected" not in resume(collector, spool).stderr
    assert totals(collector) == (samples, {})
    assert "removed or replaced" in collector.store.value(
        "SELECT last_error FROM binaries WHERE build_id = ?", build_id(workload("spin.c")))


def test_a_full_spool_drops_the_oldest_and_counts_them(offline, spool, collector, workload):
    earlier = run(*offline, "--spool-size", "8K", "--", workload("spin.c"), 2100)
    samples, lost, *_ = agent_summary(earlier)
    assert lost > 0 and "the spool is full" in earlier.stderr
    tombstone, *kept = read_spool(spool).values()
    assert tombstone == (0, lost) and len(kept) == 1
    resume(collector, spool)
    assert totals(collector) == (samples - lost, {"spool_full": lost})


def test_damaged_files_are_reported_and_counted(offline, spool, collector, workload):
    samples = agent_summary(run(*offline, "--", workload("spin.c"), 200)).samples
    (damaged, _), path = max(zip(read_spool(spool).values(), batch_files(spool)))
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    (spool / f"{100:016x}.batch").write_bytes(b"")
    (spool / f"{101:016x}.batch").write_bytes(content[:7] + b"\2" + content[8:])
    (spool / f"{102:016x}.batch.abcdef.tmp").write_bytes(content)
    (spool / "notes.tmp").write_text("not the agent's")

    log = resume(collector, spool).stderr
    assert "checksum is wrong" in log and "header is damaged" in log and "needs a later" in log
    assert totals(collector) == (samples - damaged, {"spool_damaged": damaged})
    assert {path.name for path in spool.iterdir()} == {f"{101:016x}.batch", "notes.tmp"}


def test_a_second_agent_is_turned_away(offline, start):
    first = start(*offline, "--", "sleep", 600)
    first.wait_for_log("cannot reach")
    assert "another farstack-agent uses" in run(*offline, "--", "true", status=1).stderr
    first.stop()


def test_a_spool_that_is_no_directory_is_an_error(offline, spool):
    spool.write_text("")
    assert str(spool) in run(*offline, "--", "true", status=1).stderr


def test_a_collector_that_cannot_keep_up_stops_reading(collector, connect):
    batch, flood = simple_batch(), connect(collector).greet()
    batch.fields["padding"] = os.urandom(1 << 20)
    message = batch.message()
    with contextlib.closing(sqlite3.connect(collector.store.database)) as blocker:
        blocker.execute("BEGIN IMMEDIATE")
        flood.socket.settimeout(0.5)
        with pytest.raises((TimeoutError, ConnectionError)):
            for sequence in range(1, 200):
                flood.send(Message.BATCH, message | {"sequence": sequence})

    again, batch = connect(collector).greet(), simple_batch()
    batch.run = message["run"]
    for batch.sequence in range(1, sequence + 1):
        assert again.submit(batch) in (STORED, DUPLICATE)
    assert collector.store.count() == sequence
