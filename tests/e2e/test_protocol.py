"""The collector, as seen by an agent that knows only schema/wire.md."""

import json
import re
import time
import urllib.request

import pytest

import wire
from harness import build_id, run, wait_for
from wire import DUPLICATE, STORED, Batch, Message, simple_batch


class Program:
    """A real binary, and a sample in it whose stack is _start;outer."""

    def __init__(self, path):
        self.path, self.content = path, path.read_bytes()
        self.id = bytes.fromhex(build_id(path))
        listing = run("objdump", "-dF", path).stdout
        self.outer = self._function(listing, "outer")[0]
        start, code = self._function(listing, "_start")
        addresses = re.search(r"(\w+):.*call.*\n\s*(\w+):", code), re.search(r"(\w+):", code)
        self.return_to_start = start + int(addresses[0][2], 16) - int(addresses[1][1], 16)

    @staticmethod
    def _function(listing, name):
        match = re.search(rf"<{name}> \(File Offset: (\w+)\):\n(.*?)\n\n", listing, re.S)
        return int(match[1], 16), match[2]

    def batch(self, available=True):
        batch = Batch(method=wire.METHOD_DWARF)
        binary = batch.binary(wire.KIND_ELF, self.id, str(self.path), available)
        return batch.add_copy(batch.address(binary, self.outer),
                              {0: batch.address(binary, self.return_to_start)}, length=64)


@pytest.fixture(scope="module")
def program(workload):
    return Program(workload("spin.c"))


def stacks_of(collector):
    collector.settle()
    return collector.store.rows("SELECT folded, ending, sum(count) FROM samples "
                                "JOIN stacks USING (stack_id) GROUP BY 1, 2")


def test_welcome_pong_and_health(collector, connect):
    before_ms = time.time() * 1000 - 1
    agent = connect(collector).greet()
    agent.send(Message.PING, {})
    pong = agent.expect(Message.PONG)
    assert len(agent.welcome["store"]) == 16
    assert before_ms <= agent.welcome["time_ms"] <= pong["time_ms"] <= time.time() * 1000
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(collector.url + "/healthz") as response:
        assert response.status == 200


def test_every_field_of_a_batch_reaches_the_views(collector, connect):
    batch = simple_batch(samples=0)
    batch.add_chain([0, 1], weight=700).add_chain([0, 1], weight=None)
    second = batch.fields["start"]
    batch.fields["labels"] = [["zone", "a"], ["tier", "batch"]]
    batch.fields["processes"][0][4:] = ["/web.slice", "web", "c0ffee", [["tier", "front"]]]
    batch.fields["losses"] = [[0, second, "ring_full", 3]]
    assert connect(collector).greet().submit(batch, skew_ms=2000) == STORED

    store, bucket = collector.store, second // 10 * 10
    assert store.rows("SELECT time, duration, host, cgroup, service, container, exe, comm, thread, "
                      "pid, event, state, count, weight FROM samples") == [
        (bucket, 10, "by-hand", "/web.slice", "web", "c0ffee", "/opt/server", "server", "worker",
         42, "cpu-clock", None, 2, 1400)]
    assert json.loads(store.value("SELECT labels FROM samples")) == {"zone": "a", "tier": "front"}
    assert store.rows("SELECT host, arch, kernel, cpu_model, cpus, agent_version, clock_skew, "
                      "sampled, lost FROM hosts") == [
        ("by-hand", "x86_64", "6.1.0", "Model 7", 4, "wire.py", 2, 5, 3)]
    assert store.rows("SELECT host, event, reason, count FROM losses") == [
        ("by-hand", "cpu-clock", "ring_full", 3)]
    assert store.rows("SELECT time, host, event, hz, sampled FROM coverage") == [
        (bucket, "by-hand", "cpu-clock", 99, 5)]
    collector.settle()
    assert store.rows("SELECT depth, leaf, folded, method, ending FROM stacks") == [
        (2, "callee", "caller;callee", "fp", "unverified")]
    assert store.rows("SELECT event, folded, count, weight, percent FROM hot_stacks") == [
        ("cpu-clock", "caller;callee", 2, 1400, 100)]
    assert store.rows("SELECT function, self_count, total_count, self_weight, total_weight "
                      "FROM hot_functions ORDER BY function") == [
        ("callee", 2, 2, 1400, 1400), ("caller", 0, 2, 0, 1400)]


def test_recursion_counts_once_in_a_functions_total(collector, connect):
    batch = simple_batch(samples=0).add_chain([0, 1, 1, 0, 1])
    connect(collector).greet().submit(batch)
    collector.settle()
    assert collector.store.rows("SELECT function, is_leaf FROM stack_functions ORDER BY 1") == [
        ("callee", 1), ("caller", 0)]
    assert collector.store.column("SELECT total_count FROM hot_functions") == [1, 1]


def test_an_empty_batch_tells_an_idle_host_from_a_silent_one(collector, connect):
    assert connect(collector).greet().submit(Batch()) == STORED
    assert collector.store.rows("SELECT host, sampled FROM coverage") == [("by-hand", 0)]


def test_bytes_that_are_not_utf8_are_stored_as_text(collector, connect):
    batch = simple_batch()
    batch.fields["threads"][0][2] = "caf\udce9\0é"
    connect(collector).greet().submit(batch)
    assert collector.store.value("SELECT thread FROM samples") == r"caf\xe9\x00é"


def test_what_a_later_release_may_add_is_skipped(collector, connect):
    agent = connect(collector).greet(capabilities=["new"])
    agent.send(200, {"news": 1})
    batch = simple_batch()
    batch.fields["weather"] = {"wind": [1.5, None]}
    batch.columns["cpus_of_samples"] = b"\x01"
    for table in "events", "processes", "threads", "binaries":
        batch.fields[table][0].append({"later": True})
    assert agent.submit(batch, priority=3) == STORED
    assert stacks_of(collector) == [("caller;callee", "unverified", 1)]


def test_frames_may_come_a_byte_at_a_time_or_all_at_once(collector, connect):
    agent, batch = connect(collector).greet(), simple_batch()
    for byte in wire.frame(Message.BATCH, batch.message()):
        agent.socket.sendall(bytes([byte]))
    agent.socket.sendall(b"".join(wire.frame(Message.BATCH, batch.message(sequence=sequence))
                                  for sequence in range(2, 51)))
    assert sorted(agent.expect(Message.ACK)["sequence"] for _ in range(50)) == list(range(1, 51))
    assert collector.store.count() == 50


def test_many_agents_at_once(collector, connect):
    agents = {f"host-{i}": connect(collector).greet(f"host-{i}") for i in range(100)}
    for host, agent in agents.items():
        agent.send(Message.BATCH, simple_batch(samples=3, host=host).message())
    assert all(not agent.expect(Message.ACK).get("status") for agent in agents.values())
    expected = dict.fromkeys(agents, 3)
    assert dict(collector.store.rows("SELECT host, sampled FROM hosts")) == expected
    assert dict(collector.store.rows("SELECT host, sum(count) FROM samples GROUP BY 1")) == expected


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_batch_is_stored_once_even_across_a_restart(start_collector, connect, ending):
    def submit(agent, *sequences):
        statuses = []
        for batch.sequence in sequences:
            statuses.append(agent.submit(batch))
        return statuses

    collector, batch = start_collector(), simple_batch()
    before = connect(collector).greet()
    assert submit(before, 1, 3, 1, 3) == [STORED, STORED, DUPLICATE, DUPLICATE]
    getattr(collector, ending)()

    collector = start_collector()
    after = connect(collector).greet()
    assert after.welcome["store"] == before.welcome["store"]
    assert submit(after, 3, 2, 1, 2, 4) == [DUPLICATE, STORED, DUPLICATE, DUPLICATE, STORED]
    assert collector.store.count() == collector.store.value("SELECT sampled FROM hosts") == 4


def test_a_batch_sent_on_several_connections_at_once_is_stored_once(collector, connect):
    agents, batch = [connect(collector).greet() for _ in range(8)], simple_batch()
    for agent in agents:
        agent.send(Message.BATCH, batch.message())
    statuses = [agent.expect(Message.ACK).get("status", STORED) for agent in agents]
    assert sorted(statuses) == [STORED] + [DUPLICATE] * 7
    assert collector.store.count() == 1


def test_a_wanted_binary_unwinds_and_names_the_sample(collector, connect, program):
    agent = connect(collector).greet()
    assert agent.submit(program.batch()) == STORED
    assert agent.wanted == [program.id]
    assert agent.upload(program.id, program.content) is None
    assert agent.submit(program.batch()) == STORED
    assert agent.wanted == [program.id]
    assert stacks_of(collector) == [("_start;outer", "complete", 2)]
    assert collector.store.rows("SELECT build_id, name, state FROM binaries") == [
        (program.id.hex(), "spin", "debuginfo")]


def test_a_kernel_symbol_list_names_kernel_frames(collector, connect):
    batch, kernel_id = simple_batch(samples=0), b"k" * 20
    kernel = batch.binary(wire.KIND_KERNEL, kernel_id, "kernel", available=True)
    # The return address 0x200 is in the function that ends there; the leaf is taken as it is.
    batch.add_chain([0, 1], kernel=[batch.address(kernel, 0x300), batch.address(kernel, 0x200)])
    agent = connect(collector).greet()
    agent.submit(batch)
    symbols = b"farstack-symbols 1\n100 T entry\n200 t neighbour\n300 T work\n400 T _etext\n"
    assert agent.wanted == [kernel_id]
    assert agent.upload(kernel_id, symbols) is None
    assert stacks_of(collector) == [("caller;callee;entry;work", "unverified", 1)]
    assert collector.store.column("SELECT kind FROM stack_frames ORDER BY depth") == [
        "kernel", "kernel", "jit", "jit"]


def test_the_collector_never_opens_an_agents_path(collector, connect, program):
    agent = connect(collector).greet()
    assert agent.submit(program.batch(available=False)) == STORED
    assert agent.wanted == []
    assert stacks_of(collector) == [(f"spin+{program.outer:#x}", "no_binary", 1)]


def test_samples_are_kept_when_the_binary_is_unavailable(collector, connect, program):
    agent = connect(collector).greet()
    agent.submit(program.batch())
    agent.send(Message.UNAVAILABLE, {"id": program.id, "reason": "it was deleted"})
    assert stacks_of(collector) == [(f"spin+{program.outer:#x}", "no_binary", 1)]
    state, error = collector.store.rows("SELECT state, last_error FROM binaries")[0]
    assert state == "missing" and "it was deleted" in error


def test_a_file_with_another_build_id_is_refused(collector, connect, program, workload):
    agent = connect(collector).greet()
    agent.submit(program.batch())
    assert agent.upload(program.id, workload("spin.c", "-O1").read_bytes())
    assert stacks_of(collector) == [(f"spin+{program.outer:#x}", "no_binary", 1)]


def test_a_file_that_was_not_asked_for_is_not_kept(collector, connect, program):
    agent = connect(collector).greet()
    assert "not wanted" in agent.upload(program.id, program.content)
    agent.submit(program.batch(available=False))
    assert stacks_of(collector) == [(f"spin+{program.outer:#x}", "no_binary", 1)]


def test_another_agent_is_asked_when_the_first_goes_away(collector, connect, program):
    second = connect(collector).greet()
    with connect(collector).greet() as first:
        first.submit(program.batch())
        second.submit(program.batch())
        assert (first.wanted, second.wanted) == ([program.id], [])
    assert second.expect(Message.WANT)["id"] == program.id
    assert second.upload(program.id, program.content) is None
    assert stacks_of(collector) == [("_start;outer", "complete", 2)]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_parked_batch_survives_a_restart(start_collector, connect, program, ending):
    collector, parked = start_collector(), program.batch()
    assert connect(collector).greet().submit(parked) == STORED
    assert collector.store.count() == 0
    getattr(collector, ending)()

    collector = start_collector()
    agent = connect(collector).greet()
    assert agent.submit(parked) == DUPLICATE
    assert agent.submit(program.batch()) == STORED
    assert agent.wanted == [program.id]
    assert agent.upload(program.id, program.content) is None
    wait_for(lambda: collector.store.count() >= 2, "both batches")
    assert stacks_of(collector) == [("_start;outer", "complete", 2)]
    assert collector.store.value("SELECT sampled FROM hosts") == 2


def test_a_batch_parked_by_a_newer_release_is_kept(start_collector, connect, program):
    collector = start_collector()
    assert connect(collector).greet().submit(program.batch()) == STORED
    collector.stop()
    (path,) = collector.store.path.glob("park*/*")
    path.write_bytes(path.read_bytes().replace(b"wire_version\x01", b"wire_version\x7f"))

    collector = start_collector()
    agent = connect(collector).greet()
    assert agent.submit(program.batch()) == STORED
    assert agent.upload(program.id, program.content) is None
    collector.wait_for_log("wire format 127, and waits for a newer release")
    wait_for(lambda: collector.store.count() == 1, "the other batch")
    collector.stop()
    assert path.exists()


def test_a_binary_is_remembered_across_a_restart(start_collector, connect, program):
    collector = start_collector()
    agent = connect(collector).greet()
    agent.submit(program.batch())
    agent.upload(program.id, program.content)
    collector.settle()
    collector.stop()

    collector = start_collector()
    agent = connect(collector).greet()
    agent.submit(program.batch())
    assert agent.wanted == []
    assert stacks_of(collector) == [("_start;outer", "complete", 2)]
