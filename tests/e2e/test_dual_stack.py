"""An address without a host serves IPv4 and IPv6. Each test has a network namespace of its own."""

import ctypes
import http.client
import os
import socket
from pathlib import Path

import pytest

from harness import COLLECTOR, FARSTACK, TIMEOUT_S, needs_root, run
from wire import STORED, Connection, simple_batch

CLONE_NEWNET = 0x40000000
IPV6 = Path("/proc/sys/net/ipv6")
pytestmark = [needs_root, pytest.mark.skipif(not IPV6.exists(), reason="needs IPv6 in the kernel")]

# The setting that is switched on, and the addresses that must then be served.
SYSTEMS = {"default": (None, ["127.0.0.1", "::1"]),
           "bindv6only": ("bindv6only", ["127.0.0.1", "::1"]),
           "IPv6 disabled": ("conf/all/disable_ipv6", ["127.0.0.1"]),
           "IPv6 absent": (None, ["127.0.0.1"])}


@pytest.fixture(autouse=True)
def own_network():
    """Moves this thread, and so the programs that it starts, to a network with only loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        if libc.unshare(CLONE_NEWNET) != 0:
            pytest.skip(f"needs a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(original.fileno(), CLONE_NEWNET) == 0


def status_of(host, port, headers=None):
    client = http.client.HTTPConnection(host, port, timeout=TIMEOUT_S)
    try:
        client.request("GET", "/api/v1/status", headers=headers or {})
        return client.getresponse().status
    finally:
        client.close()


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_port_without_a_host_serves_each_family(start, workload, tmp_path, system):
    setting, hosts = SYSTEMS[system]
    if setting:
        if not os.access(IPV6 / setting, os.W_OK):
            pytest.skip("needs a writable /proc/sys")
        (IPV6 / setting).write_text("1")
    wrapper = [workload("without_ipv6.c", "-lseccomp")] if system == "IPv6 absent" else []
    collector = start(*wrapper, COLLECTOR, "--data", tmp_path / "data", "--listen", ":7420",
                      "--http", ":7421", "--insecure")
    collector.wait_for_log("listening for agents")
    server = start(*wrapper, FARSTACK, "serve", "--data", tmp_path / "data", "--http", ":7422",
                   "--insecure")
    server.wait_for_log("serving on")
    for host in hosts:
        with socket.create_connection((host, 7420), timeout=TIMEOUT_S) as stranger:
            stranger.sendall(b"not farstack")
            name = r"\[::1\]" if ":" in host else host
            collector.wait_for_log(f"connection from {name}:{stranger.getsockname()[1]}: ")
        with Connection(f"{host}:7420") as agent:
            assert agent.greet().submit(simple_batch()) == STORED
        for port in 7421, 7422:
            assert status_of(host, port) == 200
            # Only a client on loopback must use a name that cannot be rebound.
            assert status_of(host, port, {"Host": "rebound.example"}) == 403
    server.stop()
    collector.stop()


def test_a_port_without_a_host_is_beyond_loopback(tmp_path):
    refusal = run(COLLECTOR, "--data", tmp_path / "data", "--listen", ":7420", status=2)
    assert "needs TLS and authentication" in refusal.stderr
