"""A collector can delete its way out of a disk that is really full."""

import ctypes
import os

import pytest

from cluster import Host
from harness import Collector, farstack, needs_root, record, wait_for
from test_retention import MIB, aged, bulky_batch, size_of
from wire import STORED, Message, read_frame, simple_batch

pytestmark = needs_root
CLONE_NEWNS = 0x20000


class Disk(Host):
    """A small file system that only the programs started here can see."""

    def __init__(self, cleanup, path):
        super().__init__(cleanup, path, "24m")
        self.data, self._setns = path / "data", ctypes.CDLL(None).setns
        self._namespace = cleanup.enter_context(open(f"/proc/{self._holder.pid}/ns/mnt"))

    def _join(self):
        assert self._setns(self._namespace.fileno(), CLONE_NEWNS) == 0

    def start_collector(self, *arguments):
        return self._cleanup.enter_context(Collector(self.data, *arguments, preexec_fn=self._join))

    def farstack(self, *arguments, **options):
        return farstack(*arguments, "--data", self.data, preexec_fn=self._join, **options)

    def count(self):
        query = "SELECT total(count) FROM samples"
        return float(self.farstack("sql", "--format", "csv", query).stdout.split()[-1])

    def free_bytes(self):
        status = os.statvfs(self.files)
        return status.f_bavail * status.f_frsize


@pytest.fixture(name="disk")
def disk_fixture(cleanup, tmp_path):
    return Disk(cleanup, tmp_path / "disk")


def is_stored(agent, batch):
    """A collector that cannot store a batch closes the connection."""
    agent.send(Message.BATCH, batch.message())
    return read_frame(agent._input)[0] == Message.ACK


@pytest.mark.parametrize("limit", [("--retention", "10m"), ("--max-size", "4M")], ids=min)
@pytest.mark.parametrize("filler", ["the collector", "another program"])
def test_a_lower_limit_frees_a_full_disk(disk, connect, limit, filler):
    collector = disk.start_collector()
    agent, batches = connect(collector).greet(), 0
    while is_stored(agent, aged(bulky_batch(1000), 7200 - 10 * batches)):
        batches += 1
        if filler == "another program" and batches == 25:
            disk.fill_disk()
    collector.wait_for_log("the disk of .* is full")
    assert "is full" in disk.farstack("status", "--check", status=1).stderr
    assert disk.count() == 1000 * batches
    if filler == "the collector":
        collector.stop()
    else:
        collector.kill()
    disk.fill_disk()

    collector = disk.start_collector(*limit)
    collector.wait_for_log(f"{limit[0]}: dropped")
    wait_for(lambda: disk.free_bytes() > 4 * MIB, "room on the disk")
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert limit[0] == "--retention" or disk.count() > 2000  # No more is deleted than must be.
    assert (disk.files / "data/reserve").stat().st_blocks > 0


def test_samples_expire_while_another_program_has_filled_the_disk(disk, connect):
    collector = disk.start_collector("--retention", "4s", "--resolution", "1s")
    agent = connect(collector).greet()
    for _ in range(5):
        assert agent.submit(bulky_batch(1000)) == STORED

    def has_expired():
        disk.fill_disk()
        return disk.count() == 0

    wait_for(has_expired)
    disk.free_disk()
    collector.wait_for_log("has room again")


def test_a_small_directory_stays_small(start_collector, connect, tmp_path):
    assert not (record(tmp_path / "recorded", "--", "true").path / "reserve").exists()
    collector = start_collector()
    assert connect(collector).greet().submit(simple_batch()) == STORED
    assert 0 < (collector.store.path / "reserve").stat().st_size < MIB
    collector.stop()
    assert size_of(collector.store) < MIB
