"""Samples a program in the roots of other distributions, and sends to a collector over TLS.

All of it runs in a network namespace, with a name server of its own on loopback.
"""

import contextlib
import ctypes
import errno
import os
import shutil
import socket
import subprocess
import threading

from agent_builds import conda_sysroot
from harness import ROOT, WORKLOADS, Collector, agent_summary, compile_program, run
from machine import copy_root, minimal_root, write_files

CLONE_NEWNET = 0x40000000
NAME_IN_DNS, NAME_IN_HOSTS = "collector.dns.test", "collector.hosts.test"
CENTOS_7_GLIBC = "2.17"
SPIN_MS, HZ = 1000, 499
# Linux 4.18 lacks all but bpf, and its BPF cannot run the agent's program.
NEWER_SYSTEM_CALLS = ("bpf,clone3,close_range,faccessat2,fsconfig,fsmount,fsopen,openat2,"
                      "pidfd_open,epoll_pwait2")
ENTER = 'mount -t proc proc "$0/proc" && mount --bind -o ro /sys "$0/sys" && exec chroot "$0" "$@"'
# Whoever loads this stands for a program that crashes in a module of another C library.
TRAP = "__attribute__((constructor)) static void trap(void) { __builtin_trap(); }"
SETTINGS = {
    "etc/nsswitch.conf": "passwd: sss files\n"
                         "hosts: files myhostname resolve [!UNAVAIL=return] dns\n",
    "etc/resolv.conf": "nameserver 127.0.0.1\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "usr/lib/ssl/openssl.cnf": "openssl_conf = start\n[start]\nproviders = providers\n"
                               "[providers]\nother = other\n"
                               "[other]\nmodule = /usr/lib/provider.so\nactivate = 1\n",
}
MODULES = "libnss_myhostname.so.2", "libnss_resolve.so.2", "libnss_sss.so.2", "provider.so"


@contextlib.contextmanager
def own_network():
    libc = ctypes.CDLL(None)
    with open("/proc/self/ns/net") as former:
        assert libc.unshare(CLONE_NEWNET) == 0
        try:
            run("ip", "link", "set", "lo", "up")
            yield
        finally:
            assert libc.setns(former.fileno(), CLONE_NEWNET) == 0


def start_name_server():
    """Answers that NAME_IN_DNS is 127.0.0.1, and that there are no other records."""
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))
    known = b"".join(bytes([len(part)]) + part.encode() for part in NAME_IN_DNS.split("."))
    known += bytes.fromhex("00 0001 0001")
    address = bytes.fromhex("c00c 0001 0001 0000003c 0004 7f000001")

    def serve():
        while True:
            query, client = server.recvfrom(512)
            question = query[12:query.index(0, 12) + 5]
            is_known = question == known
            header = query[:2] + bytes([0x81, 0x80, 0, 1, 0, is_known, 0, 0, 0, 0])
            server.sendto(header + question + (address if is_known else b""), client)
    threading.Thread(target=serve, daemon=True).start()


def put(root, name, source):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, root / name)


class Fleet:
    """A collector that needs TLS and a token, and the agents that are run against it."""

    def __init__(self, collector, keys, scratch, sysroot):
        self.collector, self.keys, self.scratch = collector, keys, scratch
        self.port = collector.address.rpartition(":")[2]
        self.old_spin = compile_program(WORKLOADS / "spin.c", scratch / "spin",
                                        f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64")

    def agent(self, root, *arguments, name=NAME_IN_DNS, prefix=(), env=(), **options):
        for folder in "proc", "sys":
            (root / folder).mkdir(exist_ok=True)
        put(root, "agent.token", self.keys / "agent.token")
        return run(*prefix, "env", "-i", f"PATH={os.defpath}:/usr/sbin:/sbin", *env,
                   "unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", ENTER,
                   root, "/bin/farstack-agent", "--collector", f"{name}:{self.port}",
                   "--tls", "--token-file", "/agent.token", *arguments, **options)

    def check_profile(self, host, root, *arguments, **options):
        agent = self.agent(root, "--host", host, "-F", HZ, *arguments, "--", "/spin", SPIN_MS,
                           **options)
        self.collector.settle()
        store, summary = self.collector.store, agent_summary(agent)
        right = store.count("host = ? AND ending = 'complete' AND "
                            "folded GLOB '*_start;*;main;outer;burn;spin*'", host)
        print(f"{host}: {right} of {summary.samples} samples are whole stacks in spin")
        assert store.count("host = ?", host) == summary.samples and summary.lost == 0, agent
        assert right > 0.9 * summary.samples, store.folded("--host", host)
        assert 0.8 < right / (HZ * SPIN_MS / 1000) < 1.2, agent

    def check_refusal(self, root, reason, *arguments, **options):
        report = self.agent(root, "--check", *arguments, "--", "/spin", status=1, **options).stdout
        assert reason in report, report

    def runtimes_report(self, root, **options):
        report = self.agent(root, "--check", "--", "/spin", **options).stdout
        return next(line for line in report.splitlines() if "runtimes:" in line)

    def furnish(self, root, agent, ca_bundle):
        """Gives a root the agent, the workload, and settings that would crash a static program."""
        write_files(root, SETTINGS)
        for module in MODULES:
            subprocess.run(["gcc", "-shared", "-nostdlib", "-xc", "-", "-o",
                            root / "usr/lib" / module], input=TRAP, text=True, check=True)
        put(root, ca_bundle, self.keys / "ca.pem")
        put(root, "spin", self.old_spin)
        put(root, "bin/farstack-agent", agent)


def check_debian_11(fleet, agent, source):
    root = fleet.scratch / "debian-11"
    copy_root(source, root)
    fleet.furnish(root, agent, "etc/ssl/certs/ca-certificates.crt")
    fleet.check_profile("static-debian-11", root)
    assert "frames can be read" in fleet.runtimes_report(root)
    fleet.check_refusal(root, "looking up absent.test", name="absent.test")


def check_centos_7(fleet, agent, sysroot):
    root = fleet.scratch / "centos-7"
    (root / "usr/lib").mkdir(parents=True)
    copy_root(sysroot / "lib64", root / "lib64")
    fleet.furnish(root, agent, "etc/pki/tls/certs/ca-bundle.crt")
    fleet.check_profile("static-centos-7", root)
    fleet.check_refusal(root, "certificate is not accepted", env=["SSL_CERT_FILE=/absent"])
    denying = compile_program(WORKLOADS / "denying.c", fleet.scratch / "denying", "-lseccomp")
    prefix = denying, errno.ENOSYS, NEWER_SYSTEM_CALLS
    fleet.check_profile("static-without-newer-calls", root, prefix=prefix)
    assert "frames cannot be read" in fleet.runtimes_report(root, prefix=prefix)


def check_empty_root(fleet, agent):
    root = fleet.scratch / "empty"
    put(root, "bin/farstack-agent", agent)
    compile_program(WORKLOADS / "spin.c", root / "spin", "-static")
    fleet.check_refusal(root, "certificate is not accepted")
    put(root, "ca.pem", fleet.keys / "ca.pem")
    write_files(root, {"etc/hosts": f"127.0.0.1 {NAME_IN_HOSTS}\n"})
    fleet.check_profile("static-empty", root, "--tls-ca", "/ca.pem", name=NAME_IN_HOSTS)


def check_old_agent(fleet, root):
    """This agent was built in the root, with its OpenSSL 1.1.1 and without BPF."""
    put(root, "spin", fleet.old_spin)
    write_files(root, {"etc/resolv.conf": SETTINGS["etc/resolv.conf"]})
    fleet.check_refusal(root, "certificate is not accepted")
    put(root, "usr/lib/ssl/cert.pem", fleet.keys / "ca.pem")
    fleet.check_profile("built-on-debian-11", root)
    report = fleet.runtimes_report(root)
    print(report)
    assert report.startswith("warning") and "built without BPF" in report


@contextlib.contextmanager
def start_fleet(scratch):
    sysroot, keys = conda_sysroot(CENTOS_7_GLIBC), scratch / "keys"
    run(ROOT / "deploy/make-credentials", keys, "--collector", NAME_IN_DNS,
        "--collector", NAME_IN_HOSTS)
    with own_network(), Collector(
            scratch / "data", "--tls-cert", keys / "collector.pem", "--tls-key",
            keys / "collector.key", "--tokens", keys / "tokens") as collector:
        start_name_server()
        yield Fleet(collector, keys, scratch, sysroot)


def check_static_agent(agent, scratch):
    debian_11, sysroot = minimal_root("bullseye"), conda_sysroot(CENTOS_7_GLIBC)
    with start_fleet(scratch) as fleet:
        check_debian_11(fleet, agent, debian_11)
        check_centos_7(fleet, agent, sysroot)
        check_empty_root(fleet, agent)
