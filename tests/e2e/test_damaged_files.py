"""Files in debuginfo/ and parked/ that are truncated, changed or deleted."""

import hashlib
import os

import msgpack
import pytest

import wire
from debug_files import Stripped, described, place
from harness import farstack, run, wait_for
from wire import STORED, Batch


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    """Keeps the size and the modification time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        file.write(b"\xa5" * 16)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


each_damage = pytest.mark.parametrize("damage", [truncate, overwrite, os.unlink])


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = Stripped(tmp_path_factory.mktemp("app"))
    symbols = [line.split() for line in run("nm", app.full).stdout.splitlines()]
    app.addresses = {words[2]: int(words[0], 16) for words in symbols if len(words) == 3}
    return app


def batch_in(app, function="main", samples=1):
    batch = Batch()
    binary = batch.binary(wire.KIND_ELF, bytes.fromhex(app.id), "/bin/layers", True)
    address = batch.address(binary, app.addresses[function])
    for _ in range(samples):
        batch.add_chain([address])
    return batch


def sample(collector, connect, app, content, function="main"):
    """Stores a sample, and returns whether the collector asked for the program."""
    agent = connect(collector).greet()
    assert agent.submit(batch_in(app, function)) == STORED
    for identity in agent.wanted:
        assert not agent.upload(identity, content.read_bytes())
    collector.settle()
    return bool(agent.wanted)


def copy_of(store, path):
    return store.path / "debuginfo" / hashlib.sha256(path.read_bytes()).hexdigest()


def leaves(store):
    return set(store.column("SELECT leaf FROM stacks"))


def add(store, path):
    return farstack("debuginfo", "add", "--data", store.path, path).stdout.split()[0]


@each_damage
@pytest.mark.parametrize("restarts", [True, False])
def test_a_damaged_binary_is_uploaded_again(app, start_collector, connect, damage, restarts):
    collector = start_collector()
    store = collector.store
    assert sample(collector, connect, app, app.full)
    if restarts:
        collector.stop()
    damage(copy_of(store, app.full))
    if restarts:
        collector = start_collector()
    assert sample(collector, connect, app, app.full, "_start")
    assert "is damaged or missing" in collector.stderr
    assert copy_of(store, app.full).read_bytes() == app.full.read_bytes()
    assert leaves(store) == {"main", "_start"} and described(store)[2] is None
    assert not sample(collector, connect, app, app.full)


@each_damage
def test_add_replaces_a_damaged_file(app, collector, damage):
    store = collector.store
    assert add(store, app.debug) == "added"
    damage(copy_of(store, app.debug))
    assert [add(store, app.debug) for _ in range(2)] == ["added", "held"]
    assert copy_of(store, app.debug).read_bytes() == app.debug.read_bytes()


def test_a_damaged_debug_file_is_copied_again(app, start_collector, connect, tmp_path):
    place(app.debug, tmp_path / "tree/layers.debug")
    collector = start_collector("--debug-dir", tmp_path / "tree")
    sample(collector, connect, app, app.program)
    truncate(copy_of(collector.store, app.debug))
    assert not sample(collector, connect, app, app.program, "_start")
    assert leaves(collector.store) == {"main", "_start"}


@pytest.mark.parametrize("loses_code", [True, False])
def test_stored_names_outlive_their_debug_file(app, start_collector, connect, loses_code):
    keeper = start_collector()
    store = keeper.store
    add(store, app.debug)
    sample(keeper, connect, app, app.program)
    keeper.stop()
    for path in [app.debug] + [app.program] * loses_code:
        copy_of(store, path).unlink()

    collector = start_collector()
    collector.wait_for_log("add it again")
    assert sample(collector, connect, app, app.program, "_start") == loses_code
    assert described(store)[0] == "stripped"
    assert "main" in leaves(store) and "_start" not in leaves(store)
    assert add(store, app.debug) == "added" and leaves(store) == {"main", "_start"}


def park(start_collector, connect, batch):
    """Returns the file of the batch, in the directory of a stopped collector."""
    keeper = start_collector()
    assert connect(keeper).greet().submit(batch) == STORED
    keeper.stop()
    (path,) = (keeper.store.path / "parked").iterdir()
    return path


@each_damage
def test_a_damaged_parked_batch_counts_as_lost(app, start_collector, connect, damage):
    batch = batch_in(app, samples=7)
    start = batch.fields["start"] = batch.fields["start"] // 10 * 10 - 100
    batch.fields["losses"] = [[0, start - 50, "spool_full", 3]]
    damage(park(start_collector, connect, batch))

    collector = start_collector()
    collector.settle()
    store = collector.store
    assert store.rows("SELECT host, event, time, reason, count FROM losses ORDER BY time") == [
        ("by-hand", "cpu-clock", start - 50, "spool_full", 3),
        ("by-hand", "cpu-clock", start, "parked_damaged", 7)]
    assert store.rows("SELECT sampled, lost, cpu_model FROM hosts") == [(10, 10, "Model 7")]
    assert store.count() == 0


def test_a_parked_batch_without_a_checksum_is_stored(app, start_collector, connect):
    path = park(start_collector, connect, batch_in(app, samples=7))
    fields = msgpack.unpackb(path.read_bytes())
    del fields["crc"]
    path.write_bytes(msgpack.packb(fields))

    collector = start_collector()
    agent = connect(collector).greet()
    identity = agent.expect(wire.Message.WANT)["id"]
    assert not agent.upload(identity, app.full.read_bytes())
    wait_for(lambda: collector.store.count() == 7, "the samples")
    assert collector.store.rows("SELECT * FROM losses") == []
