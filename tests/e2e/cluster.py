"""Hosts with network and mount namespaces of their own, joined by a network that misbehaves.

Each host has only a loopback device and a small disk. The network is a proxy with one foot in an
agent's namespace and one in a collector's. It reads every frame, and so knows what was sampled
without asking a collector.
"""

import contextlib
import ctypes
import errno
import socket
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack

from harness import AGENT, COLLECTOR, FARSTACK, Process, run
from spool_files import count_body, read_spool
from wire import HEADER, Message

CLONE_NEWNET = 0x40000000
COLLECTOR_PORT = 7420


class Host:
    """Runs one program at a time. `disk` is a path inside, and `files` the same from outside."""

    def __init__(self, cleanup, disk, disk_size):
        self.name, self.disk, self._cleanup = disk.name, disk, cleanup
        disk.mkdir()
        self._holder = cleanup.enter_context(Process(
            "unshare", "--net", "--mount", "sh", "-ec",
            'ip link set lo up; mount -t tmpfs -o "size=$1" disk "$0"; echo up >&2; exec sleep inf',
            disk, disk_size))
        self._holder.wait_for_log("up\n")
        self.files = Path(f"/proc/{self._holder.pid}/root{disk}")
        self.enter = ["nsenter", "--target", self._holder.pid, "--net", "--mount"]
        self._inside = cleanup.enter_context(ThreadPoolExecutor(1, initializer=self._join_network))
        self.process = None

    def _join_network(self):
        with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0

    def socket(self):
        return self._inside.submit(socket.socket).result()

    def launch(self, *argv):
        self.process = self._cleanup.enter_context(Process(*self.enter, *argv))

    def fill_disk(self):
        with open(self.files / "ballast", "ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 16))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def free_disk(self):
        (self.files / "ballast").unlink()


class CollectorHost(Host):
    def __init__(self, cleanup, disk):
        super().__init__(cleanup, disk, "32m")
        self.data = disk / "data"

    def start(self):
        self.launch(COLLECTOR, "--data", self.data, "--listen", f"127.0.0.1:{COLLECTOR_PORT}",
                    "--http", "127.0.0.1:0", "--binary-wait", "10s")

    def wait_until_up(self):
        self.process.wait_for_log("listening for agents")

    def settle(self):
        run(*self.enter, FARSTACK, "status", "--data", self.data, "--wait")

    def sql(self, query):
        return run(*self.enter, "sqlite3", "-readonly", "-cmd", ".timeout 60000",
                   self.data / "farstack.db", query).stdout.strip()

    def accounts(self, host):
        """The samples of a host that are stored, and those that are counted as lost."""
        stored, lost, sampled = map(int, self.sql("SELECT " + ", ".join(
            f"(SELECT coalesce(sum({column}), 0) FROM {view} WHERE host = '{host}')"
            for column, view in [("count", "samples"), ("count", "losses"), ("sampled", "hosts")]
        )).split("|"))
        assert stored + lost == sampled
        return stored, lost


class AgentHost(Host):
    def __init__(self, cleanup, disk, target_pid):
        super().__init__(cleanup, disk, "1m")
        self.target_pid = target_pid
        self.addresses = []
        self.wrapper, self.options = [], []

    def start(self):
        self.launch(*self.wrapper, AGENT, "--collector", ",".join(self.addresses), "--host",
                    self.name, "--spool", self.disk / "spool", "--flush-interval", "1s",
                    "-e", "cpu-clock:u", "-F", "499", "-p", self.target_pid, *self.options)

    def wait_until_up(self):
        self.process.wait_for_log("sampling; stop with")

    def spooled(self):
        return read_spool(self.files / "spool")


def deliver(kind, frame):
    """The behaviour of a healthy network: the bytes to pass on, and whether to hang up then."""
    return frame, False


class Network:
    """Assign `behaviour` a function like deliver()."""

    def __init__(self):
        self.behaviour = deliver
        self.batch_passed = threading.Event()
        self.sizes = defaultdict(dict)  # By agent and batch id: samples plus reported losses.
        self.destinations = defaultdict(set)  # By batch id.
        self.answers = Counter()  # By agent and status.
        self._lock = threading.Lock()
        self._listeners, self._connections, self._threads, self._failures = [], [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._hang_up(self._listeners)
        for thread in self._threads[:len(self._listeners)]:
            thread.join()
        self.cut_all()
        for thread in self._threads:
            thread.join()
        for endpoint in self._listeners + self._connections:
            endpoint.close()
        assert not self._failures

    def link(self, agent, collector):
        """Call it before any agent starts."""
        listener = agent.socket()
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        agent.addresses.append("%s:%d" % listener.getsockname())
        self._listeners.append(listener)
        self._spawn(self._accept, listener, agent, collector)

    def cut_all(self):
        self._hang_up(list(self._connections))

    def witness(self, agent, batch_id, counts):
        with self._lock:
            self.sizes[agent.name][batch_id] = max(
                sum(counts), self.sizes[agent.name].get(batch_id, 0))

    @staticmethod
    def _hang_up(endpoints):
        for endpoint in endpoints:
            with contextlib.suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)

    def _spawn(self, function, *arguments):
        def guarded():
            try:
                function(*arguments)
            except OSError:  # The other end has gone.
                pass
            except Exception as failure:
                self._failures.append(failure)
        self._threads.append(thread := threading.Thread(target=guarded))
        thread.start()

    def _accept(self, listener, agent, collector):
        while True:
            near, far = listener.accept()[0], collector.socket()
            if far.connect_ex(("127.0.0.1", COLLECTOR_PORT)) != 0:
                near.close()
                far.close()
                continue
            self._connections += near, far
            self._spawn(self._forward, near, far, agent, collector)
            self._spawn(self._forward, far, near, agent, collector)

    def _observe(self, kind, payload, agent, collector):
        if kind == Message.BATCH:
            batch = msgpack.unpackb(payload)
            batch_id = batch["run"], batch["sequence"]
            self.witness(agent, batch_id, count_body(batch["body"]))
            self.destinations[batch_id].add(collector.name)
            self.batch_passed.set()
        elif kind == Message.ACK:
            self.answers[agent.name, msgpack.unpackb(payload)["status"]] += 1

    def _forward(self, source, sink, agent, collector):
        try:
            with source.makefile("rb") as stream:
                while len(header := stream.read(HEADER.size)) == HEADER.size:
                    *_, kind, length = HEADER.unpack(header)
                    if len(payload := stream.read(length)) < length:
                        return
                    self._observe(kind, payload, agent, collector)
                    passed, hangs_up = self.behaviour(kind, header + payload)
                    sink.sendall(passed)
                    if hangs_up:
                        return
        finally:
            self._hang_up([sink])
            source.close()
