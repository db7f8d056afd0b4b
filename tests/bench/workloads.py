"""The programs that are profiled. Each idles until profilers have attached, then works on."""

import contextlib
import functools
import pwd
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from bench import Bench, require
from harness import COMPILE, PYTHON, Process, Store, run, wait_for
from setup import find_postgres

DJANGO = ["/usr/bin/python3", "-B", Path(__file__).with_name("django_site.py")]


class Workload(NamedTuple):
    pid: int  # Its later children belong to it. The clients of a server do not.
    begin: Callable[[], object]


def _gated(stack: contextlib.ExitStack, script: str, *argv: object) -> Workload:
    shell = stack.enter_context(
        Process("sh", "-c", f"read line; {script}", "-", *argv, stdin=subprocess.PIPE))
    return Workload(shell.pid, shell.stdin.close)


def _python(stack: contextlib.ExitStack, _bench: Bench, _directory: Path) -> Workload:
    return _gated(stack, 'exec "$@"', *PYTHON, "inf")


def _compile(stack: contextlib.ExitStack, _bench: Bench, _directory: Path) -> Workload:
    return _gated(stack, 'while "$@"; do :; done', *COMPILE, "-pipe")


def _redis(stack: contextlib.ExitStack, _bench: Bench, directory: Path) -> Workload:
    socket = directory / "socket"
    server = stack.enter_context(
        Process("redis-server", "--port", 0, "--unixsocket", socket, "--save", "", cwd=directory))
    wait_for(socket.exists, "redis")
    return Workload(server.pid, lambda: stack.enter_context(Process(
        "redis-benchmark", "-s", socket, "-l", "-q", "-n", 20_000, "-P", 16, "-r", 100_000,
        "-t", "set,get,incr,lpush,lpop,sadd,hset,zadd,mset")))


def _as_nobody() -> dict[str, object]:
    account = pwd.getpwnam("nobody")
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": [], "cwd": "/"}


@functools.cache
def _postgres_cluster(bench: Bench) -> Path:
    cluster = bench.scratch / "postgres"
    cluster.mkdir()
    shutil.chown(cluster, "nobody")
    run(find_postgres() / "initdb", "--no-sync", "--no-locale", "--auth=trust", cluster,
        **_as_nobody())
    return cluster


def _postgres(stack: contextlib.ExitStack, bench: Bench, _directory: Path) -> Workload:
    programs, cluster = find_postgres(), _postgres_cluster(bench)
    server = stack.enter_context(Process(programs / "postgres", "-D", cluster, "-k", cluster,
                                         "-h", "", "-c", "fsync=off", **_as_nobody()))
    stack.callback(server.wait)
    stack.callback(server.send_signal, signal.SIGINT)  # Its children have sessions of their own.
    server.wait_for_log("ready to accept connections")
    pgbench = [programs / "pgbench", "-h", cluster, "-U", "nobody", "postgres"]
    run(*pgbench, "--initialize", "--scale", 2)
    return Workload(server.pid, lambda: stack.enter_context(
        Process(*pgbench, "--client", 2, "--time", 86_400)))


# How each starts, and a function near the root that most of its stacks must reach.
_KINDS = {"python": (_python, "Py_BytesMain"), "redis": (_redis, "aeMain"),
          "postgres": (_postgres, "PostgresMain"), "g++": (_compile, "toplev::main")}


@contextlib.contextmanager
def started(bench: Bench, name: str) -> Iterator[Workload]:
    with bench.directory() as directory, contextlib.ExitStack() as stack:
        yield _KINDS[name][0](stack, bench, directory)


def root_function(name: str) -> str:
    return _KINDS[name][1]


def check_stacks(store: Store, names: list[str], samples: int, since: int = 0) -> float:
    """Requires every sample stored, unwound and named. Returns the percentage that is whole."""
    stored = store.count("time >= ?", since)
    require(stored == samples, f"{stored} of {samples} samples of {names} were stored")
    whole = store.count("time >= ? AND ending IN ('complete', 'stitched')", since)
    require(whole >= 0.95 * samples, f"only {whole} of {samples} stacks of {names} are whole")
    stacks = store.folded(*["--since", since] * bool(since))
    rooted = sum(count for stack, count in stacks.items()
                 if any(f";{root_function(name)}" in stack for name in names))
    require(rooted >= 0.8 * samples, f"only {rooted} of {samples} stacks of {names} are named")
    return 100 * whole / samples
