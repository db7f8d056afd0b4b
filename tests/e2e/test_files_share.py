"""Binaries and parked batches have their own shares of --max-size, and never cost the history."""

import gzip
import hashlib
import os

import pytest
import zstandard

import wire
from debug_files import DIRECT, MockServer, Stripped, described, request
from harness import agent_summary, build_id, farstack, wait_for
from stepped_clock import SteppedClock
from wire import STORED, Message, simple_batch

MIB = 1 << 20
LIMIT = "--max-size", "10M"
SHARE = 3 * MIB
HISTORY = 300


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Stripped(tmp_path_factory.mktemp("app"))


class Program:
    """A copy of a program with a build-id of its own, padded to a size."""

    def __init__(self, app, name, size):
        self.name, self.id = name, os.urandom(20)
        content = app.program.read_bytes().replace(bytes.fromhex(app.id), self.id)
        self.content = content.ljust(size, b"\0")

    def batch(self, is_in_stack=True):
        batch = simple_batch(0)
        binary = batch.binary(wire.KIND_ELF, self.id, f"/bin/{self.name}", True)
        return batch.add_chain([batch.address(binary, 0x1100) if is_in_stack else 0])

    def is_wanted(self, agent, **options):
        agent.wanted.clear()
        assert agent.submit(self.batch(**options)) == STORED
        return self.id in agent.wanted

    def upload(self, agent):
        return agent.upload(self.id, self.content, MIB // 4)

    def send_start(self, agent, size):
        for offset in range(0, size, MIB // 4):
            agent.send(Message.CHUNK, {"id": self.id, "offset": offset, "data": zstandard.compress(
                self.content[offset:offset + MIB // 4])})
        agent.send(Message.PING, {})
        agent.expect(Message.PONG)


def store_history(agent):
    for age in 1000, 2000, 3000:
        batch = simple_batch(HISTORY // 3, host="old")
        batch.fields["start"] -= age
        assert agent.submit(batch) == STORED


def bytes_in(store, folder="debuginfo"):
    return sum(path.stat().st_size for path in (store.path / folder).iterdir())


def await_upkeep(collector, agent):
    """Waits for a rollup, which the upkeep does only once the directory is within its limit."""
    batch = simple_batch(host="probe")
    batch.fields["start"] -= 2 * 86400
    assert agent.submit(batch) == STORED
    wait_for(lambda: collector.store.count("host = 'probe' AND duration = 300"), "the rollup")


@pytest.mark.parametrize("is_finished", [True, False])
def test_an_upload_that_does_not_fit_is_refused_once(app, start_collector, connect, is_finished):
    collector = start_collector(*LIMIT)
    store, agent = collector.store, connect(collector).greet()
    store_history(agent)
    large = Program(app, "large", 11 * MIB)
    assert large.is_wanted(agent)
    if is_finished:
        assert "at least 3.2 MiB, more than the 3.0 MiB" in large.upload(agent)
    else:
        large.send_start(agent, 10 * MIB)
    collector.settle()
    state, _, error = described(store, "large")
    assert state == "missing" and "--max-size" in error and bytes_in(store) == 0
    assert not large.is_wanted(agent)
    await_upkeep(collector, agent)
    assert store.count("host = 'old'") == HISTORY and store.count("host = 'by-hand'") == 2

    collector.stop()
    collector = start_collector(*LIMIT)
    assert not large.is_wanted(connect(collector).greet())
    assert "--max-size" in described(store, "large")[2]
    collector.stop()
    collector = start_collector("--max-size", "100M")
    agent = connect(collector).greet()
    assert large.is_wanted(agent) and not large.upload(agent)
    assert described(store, "large")[0] == "stripped"


def test_uploads_in_progress_count_until_they_are_abandoned(app, start_collector, connect):
    collector = start_collector(*LIMIT)
    first, second = Program(app, "first", 3 * MIB), Program(app, "second", 2 * MIB)
    agent = connect(collector).greet()
    with wire.Connection(collector.address).greet("other") as other:
        assert first.is_wanted(other)
        first.send_start(other, 2 * MIB)
        assert second.is_wanted(agent) and "is left of the 3.0 MiB" in second.upload(agent)
        assert bytes_in(collector.store) == 2 * MIB
    wait_for(lambda: second.is_wanted(agent), "the second request")
    assert not second.upload(agent) and collector.uploads() == [second.id.hex()]


def test_an_unused_file_makes_room_but_no_other_does(app, start_collector, connect, tmp_path):
    keeper = start_collector(*LIMIT)
    store, agent = keeper.store, connect(keeper).greet()
    added, used, unused, new = (Program(app, name, MIB)
                                for name in ("added", "used", "unused", "new"))
    (tmp_path / "added").write_bytes(added.content)
    farstack("debuginfo", "add", "--data", store.path, tmp_path / "added")
    assert not added.is_wanted(agent, is_in_stack=False)
    for program in used, unused:
        assert program.is_wanted(agent, is_in_stack=program is used) and not program.upload(agent)
    keeper.settle()
    keeper.stop()

    collector = start_collector(*LIMIT)
    collector.settle()
    agent = connect(collector).greet()
    assert new.is_wanted(agent) and not new.upload(agent)
    assert store.column("SELECT name FROM binaries WHERE state = 'missing'") == ["unused"]
    assert bytes_in(store) == SHARE
    collector.stop()

    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/unused").write_bytes(unused.content)
    collector = start_collector("--debug-dir", tmp_path / "tree")
    collector.settle()
    assert "deleted to stay within --max-size" in described(store, "unused")[2]
    unused.is_wanted(connect(collector).greet())
    wait_for(lambda: described(store, "unused")[0] == "stripped", "the file to be found again")


def test_a_binary_that_no_longer_runs_gives_up_its_file_and_keeps_its_names(
        app, start_collector, connect, tmp_path):
    clock = SteppedClock(tmp_path)
    allow_preload = {"ASAN_OPTIONS": "verify_asan_link_order=0"}
    collector = start_collector(*LIMIT, env=clock.environment | allow_preload)
    store, agent = collector.store, connect(collector).greet()
    old, new = Program(app, "old", 2 * MIB), Program(app, "new", 2 * MIB)
    assert old.is_wanted(agent) and not old.upload(agent)
    collector.settle()
    stacks = store.column("SELECT folded FROM stacks")

    clock.step(7200)
    clock.wait_for_writer(collector)
    agent = connect(collector).greet()
    wait_for(lambda: new.is_wanted(agent) and not new.upload(agent), "room")
    assert described(store, "old")[0] == "missing"
    assert set(stacks) <= set(store.column("SELECT folded FROM stacks"))


def test_add_says_that_a_file_does_not_fit_and_takes_the_rest(app, start_collector, tmp_path):
    collector = start_collector(*LIMIT)
    (tmp_path / "large").write_bytes(Program(app, "large", 4 * MIB).content)
    log = farstack("debuginfo", "add", "--data", collector.store.path, tmp_path / "large",
                   app.debug, status=1).stderr
    assert "at least 4.0 MiB, more than the 3.0 MiB" in log and "raise" in log
    assert collector.store.column("SELECT build_id FROM binaries") == [build_id(app.debug)]


def test_an_upload_over_http_reserves_its_size(start_collector):
    collector = start_collector(*LIMIT)
    urls = [f"{collector.url}/api/v1/debuginfo/{hashlib.sha256(name).hexdigest()}?size={2 * MIB}"
            for name in (b"first", b"second")]
    assert [request(url, "PUT", b"start")[0] for url in urls] == [202, 422]


@pytest.mark.parametrize("source", ["debug-dir", "debuginfod", "gzip"])
def test_a_debug_file_that_does_not_fit_is_refused(app, start_collector, connect, cleanup, tmp_path,
                                                   source):
    content = app.debug.read_bytes() + bytes(11 * MIB)

    def compressed(handler):
        handler.send_response(200)
        handler.send_header("Content-Encoding", "gzip")
        handler.end_headers()
        handler.wfile.write(gzip.compress(content))

    if source == "debug-dir":
        (tmp_path / "tree").mkdir()
        (tmp_path / "tree/large.debug").write_bytes(content)
        option = f"--debug-dir={tmp_path}/tree"
    else:
        files = {f"/buildid/{app.id}/debuginfo": compressed if source == "gzip" else content}
        option = f"--debuginfod={cleanup.enter_context(MockServer(files)).url}"
    collector = start_collector(*LIMIT, option, env=DIRECT)
    agent, program = connect(collector).greet(), Program(app, "layers", 0)
    program.id, program.content = bytes.fromhex(app.id), app.program.read_bytes()
    assert program.is_wanted(agent) and not program.upload(agent)
    collector.settle()
    state, _, error = described(collector.store)
    assert state == "stripped" and "more than" in error and "--max-size" in error


def test_files_that_already_exceed_the_limit_cost_no_samples(app, start_collector, connect,
                                                             tmp_path):
    keeper = start_collector()
    store, agent = keeper.store, connect(keeper).greet()
    store_history(agent)
    (tmp_path / "added").write_bytes(Program(app, "added", 11 * MIB).content)
    farstack("debuginfo", "add", "--data", store.path, tmp_path / "added")
    unused = Program(app, "unused", MIB)
    assert unused.is_wanted(agent, is_in_stack=False) and not unused.upload(agent)
    keeper.settle()
    keeper.stop()

    collector = start_collector(*LIMIT)
    collector.wait_for_log("holds 12.0 MiB, but only 3.0 MiB")
    wait_for(lambda: described(store, "unused")[0] == "missing", "the unused file to go")
    await_upkeep(collector, connect(collector).greet())
    assert store.count("host = 'old'") == HISTORY and bytes_in(store) == 11 * MIB


def test_batches_are_stored_at_once_when_no_more_can_be_parked(app, start_collector, connect):
    collector = start_collector(*LIMIT)
    store, agent = collector.store, connect(collector).greet()
    store_history(agent)
    slow = Program(app, "slow", 0)
    for _ in range(12):
        batch = slow.batch()
        batch.fields["padding"] = os.urandom(100_000)
        assert agent.submit(batch) == STORED
    assert 0 < bytes_in(store, "parked") <= MIB // 2 and store.count("host = 'by-hand'") == 7

    assert not slow.upload(agent)
    collector.settle()
    assert store.count() == HISTORY + 12
    wait_for(lambda: not os.listdir(store.path / "parked"), "the parked files to go")
    batch = Program(app, "next", 0).batch()
    batch.fields["padding"] = os.urandom(400_000)
    assert agent.submit(batch) == STORED and store.count() == HISTORY + 12


def test_a_real_agent_loses_no_samples_to_a_refusal(app, start_collector, tmp_path):
    (tmp_path / "large").write_bytes(app.program.read_bytes() + bytes(40 * MIB))
    (tmp_path / "large").chmod(0o755)
    collector = start_collector("--max-size", "100M")
    summary = agent_summary(collector.profile("--", tmp_path / "large"))
    assert collector.store.count() == summary.samples - summary.lost > 0
    assert "at least 40.0 MiB" in described(collector.store, "large")[2]
