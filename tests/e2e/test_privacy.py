"""What leaves a host, as seen on the network."""

import contextlib
import io
import platform
import secrets
import select
import socket
import threading

import pytest
import zstandard

import wire
from chance import once_seen
from harness import AGENT, TIMEOUT_S, WORKLOADS, agent_summary, run, runtime_program
from walked import needs_bpf


class RecordingProxy:
    """Relays one connection to a collector, and keeps what the agent sent."""

    def __init__(self, collector):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(TIMEOUT_S)
        self.address = "%s:%d" % self._listener.getsockname()
        self._sent = io.BytesIO()
        self._thread = threading.Thread(target=self._relay, args=[collector.address], daemon=True)
        self._thread.start()

    def _relay(self, address):
        with self._listener, self._listener.accept()[0] as agent, \
                wire.connect(address) as collector, contextlib.suppress(ConnectionError):
            while True:
                source = select.select([agent, collector], [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                if source is agent:
                    self._sent.write(data)
                (collector if source is agent else agent).sendall(data)

    def traffic(self):
        """All that the agent sent, followed by the decompressed batches and uploads."""
        self._thread.join(TIMEOUT_S)
        self._sent.seek(0)
        parts = [self._sent.getvalue()]
        while received := wire.read_frame(self._sent):
            parts += [zstandard.decompress(received[1][key])
                      for key in ("body", "data") if key in received[1]]
        return b"".join(parts)


@pytest.fixture
def secret():
    return secrets.token_hex(24).encode()


@pytest.fixture
def traffic_with(collector, workload, tmp_path, secret):
    def profile(*options, source="secret.c", below=";burn;spin"):
        (tmp_path / "input").write_bytes(secret)
        proxy = RecordingProxy(collector)
        with open(tmp_path / "input") as stdin:
            agent = run(AGENT, "--collector", proxy.address, "-F", 499, *options, "--",
                        workload(source), stdin=stdin, env={"PASSWORD": secret.decode()})
        assert secret.decode() in agent.stdout
        collector.settle()
        assert collector.store.count("folded LIKE ?", f"_start;%;main;keep_secret{below}") >= 50
        return proxy.traffic()
    return profile


def pieces(secret):
    """Each word of it at any alignment, as it lies in memory and as the wire encodes numbers."""
    for start in range(len(secret) - wire.WORD_BYTES + 1):
        word = secret[start:start + wire.WORD_BYTES]
        yield word
        yield wire.varints(int.from_bytes(word, "little"))


def test_a_secret_on_the_stack_stays_on_the_host(traffic_with, secret):
    traffic = traffic_with()
    assert b"keep_secret" in traffic  # The uploads, too, were recorded and decompressed.
    assert [piece for piece in pieces(secret) if piece in traffic] == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_a_secret_that_the_kernel_takes_for_a_caller_stays_on_the_host(traffic_with, secret):
    traffic = traffic_with(source="secret_list.c", below="")
    assert [piece for piece in pieces(secret) if piece in traffic] == []


@needs_bpf
@pytest.mark.parametrize("program, script", [("python3", "secret.py"), ("ruby", "secret.rb"),
                                             ("php", "secret.php"), ("node", "secret.js"),
                                             ("java", "Secret.java")])
def test_a_runtimes_values_and_source_stay_on_the_host(collector, tmp_path, secret, program,
                                                       script):
    (tmp_path / script).write_bytes((WORKLOADS / script).read_bytes().replace(b"SECRET", secret))
    arguments = [tmp_path / script]
    if program == "java":
        run(runtime_program("javac"), "-J-XX:TieredStopAtLevel=1", "-g", tmp_path / script)
        arguments = ["-XX:-UsePerfData", "-cp", tmp_path, "Secret"]
    proxy = RecordingProxy(collector)
    agent = run(AGENT, "--collector", proxy.address, "-F", 499, "-e", "cpu-clock", "-e", "offcpu",
                "--no-upload", "--", *once_seen(), runtime_program(program), *arguments,
                secret.decode(), env={"PASSWORD": secret.decode()})
    assert secret.decode() in agent.stdout
    traffic = proxy.traffic()
    assert b"keep_secret" in traffic and b"evaluated" in traffic
    wide = [secret.decode().encode(encoding) for encoding in ("utf-16-le", "utf-32-le")]
    assert [piece for piece in pieces(secret) if piece in traffic] == []
    assert not any(text[:16] in traffic for text in wide)


def test_raw_stack_data_sends_it_and_the_collector_keeps_none(traffic_with, secret, collector):
    assert secret in traffic_with("--stack-data", "raw")
    collector.stop()
    for path in filter(lambda path: path.is_file(), collector.store.path.rglob("*")):
        content = path.read_bytes()
        assert secret not in content and not content.startswith(zstandard.FRAME_HEADER), path


def test_no_upload_keeps_binaries_on_the_host(collector, workload):
    agent = collector.profile("--no-upload", "--", workload("spin.c"))
    assert agent_summary(agent).binary_bytes == 0
    assert collector.uploads() == []
    assert collector.store.count() == agent_summary(agent).samples
    assert collector.store.count("ending = 'no_binary' AND leaf LIKE 'spin+0x%'") >= 100
