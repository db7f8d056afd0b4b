"""The collector holds only some binaries in memory, and still knows all the others."""

import os
import re
from pathlib import Path

import pytest

import wire
from debug_files import DIRECT, MockServer, Stripped, described, is_named, place, request
from harness import IS_SANITIZED, farstack, wait_for
from wire import STORED, simple_batch

MORE_THAN_CACHED = 4500


def announce(collector, agent, count):
    for _ in range(count // 500):
        batch = simple_batch()
        for _ in range(500):
            batch.binary(wire.KIND_ELF, os.urandom(20), "/bin/other")
        assert agent.submit(batch) == STORED
        collector.settle()


def heap_kib(collector):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{collector.pid}/status").read_text())[1])


def test_memory_is_level(start_collector, connect):
    if IS_SANITIZED:
        pytest.skip("a sanitizer holds on to freed memory")
    collector = start_collector()
    agent, empty_kib = connect(collector).greet(), heap_kib(collector)
    announce(collector, agent, 6000)
    before_kib = heap_kib(collector)
    announce(collector, agent, 14000)
    assert heap_kib(collector) - before_kib < 25000  # Their records alone would take 40 MiB.
    collector.stop()

    collector = start_collector()
    collector.settle()
    assert heap_kib(collector) - empty_kib < 20000
    assert collector.store.value("SELECT count(*) FROM binaries") == 20000


@pytest.mark.parametrize("way", ["added", "debug-dir", "restart"])
def test_an_evicted_binary_still_gets_its_debug_file(start_collector, connect, tmp_path, way):
    app, tree = Stripped(tmp_path, "-Wl,--build-id=none", link=True), tmp_path / "tree"
    if way != "added":
        app = Stripped(tmp_path / "with-id")
    tree.mkdir()
    collector = start_collector("--debug-dir", tree)
    collector.profile("--", app.program)
    announce(collector, connect(collector).greet(), MORE_THAN_CACHED)
    assert not is_named(collector.store)

    if way == "added":
        farstack("debuginfo", "add", "--data", collector.store.path, app.debug)
    elif way == "restart":
        collector.stop()
        place(app.debug, tree / "layers.debug")
        collector = start_collector("--debug-dir", tree)
    else:
        place(app.debug, tree / "layers.debug")
        wait_for(lambda: described(collector.store)[0] == "debuginfo", "the debug file")
    collector.settle()
    assert is_named(collector.store)


def test_an_evicted_binary_is_served_and_not_uploaded_again(collector, connect, tmp_path):
    app = Stripped(tmp_path)
    collector.profile("--", app.program)
    announce(collector, connect(collector).greet(), MORE_THAN_CACHED)
    assert app.id.encode() in request(f"{collector.url}/api/v1/holdings")[2]
    assert request(f"{collector.url}/buildid/{app.id}/executable")[2] == app.program.read_bytes()
    collector.profile("--", app.program)
    assert collector.uploads().count(app.id) == 1


def test_old_binaries_are_searched_for_in_the_background(start_collector, connect, cleanup,
                                                         tmp_path):
    app, keeper = Stripped(tmp_path), start_collector()
    keeper.profile("--", app.program)
    announce(keeper, connect(keeper).greet(), 1500)
    keeper.stop()
    server = cleanup.enter_context(
        MockServer({f"/buildid/{app.id}/debuginfo": app.debug.read_bytes()}))
    collector = start_collector("--debuginfod", server.url, env=DIRECT)
    wait_for(lambda: is_named(collector.store), "the names")
