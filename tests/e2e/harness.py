"""Runs the real programs for the end-to-end tests, and reads what they store."""

import contextlib
import os
import re
import shlex
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter, namedtuple
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FARSTACK_BUILD", ROOT / "build")).resolve()
WORKLOADS = Path(__file__).resolve().parent / "workloads"
AGENT = BUILD / "bin/farstack-agent"
COLLECTOR = BUILD / "bin/farstack-collector"
FARSTACK = BUILD / "bin/farstack"

# Real programs to profile, each for a second or two.
PYTHON = ["/usr/bin/python3", WORKLOADS / "interpreter.py"]
COMPILE = ["g++", "-O2", "-g", "-c", "-o", "/dev/null", WORKLOADS / "templates.cpp"]

# Only ends a test that hangs; no test depends on speed.
TIMEOUT_S = float(os.environ.get("FARSTACK_TEST_TIMEOUT", 60))
IS_SANITIZED = COLLECTOR.exists() and bool(re.search(rb"lib[at]san", COLLECTOR.read_bytes()))
SANITIZER_REPORT = re.compile(r"^==\d+==.*Sanitizer|^\S+:\d+:\d+: runtime error: ", re.M)
AGENT_SUMMARY = re.compile(
    r"farstack-agent: (\d+) samples, (\d+) lost, (\d+) bytes in batches, (\d+) bytes in binaries")

Summary = namedtuple("Summary", "samples lost batch_bytes binary_bytes")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def wait_for(condition, what="the condition"):
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


class Process:
    """A program in a process group of its own. Leaving a `with` block ends the group."""

    def __init__(self, *argv, env=None, **popen_options):
        self.argv = [str(word) for word in argv]
        self._outputs = tempfile.TemporaryFile("a+b"), tempfile.TemporaryFile("a+b")
        inherited = {name: value for name, value in os.environ.items()
                     if not name.startswith("FARSTACK_")}
        self._child = subprocess.Popen(
            self.argv, env=inherited | {"DEBUGINFOD_URLS": ""} | (env or {}),
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL, "stdout": self._outputs[0], "stderr": self._outputs[1]}
            | popen_options)
        self.pid = self._child.pid
        self.stdin = self._child.stdin

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert not SANITIZER_REPORT.search(self.stderr), self

    def __repr__(self):
        return f"{shlex.join(self.argv)} (status {self.returncode})\n{self.stderr[-6000:]}"

    def _read(self, index):
        fd = self._outputs[index].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="backslashreplace")

    @property
    def stdout(self):
        return self._read(0)

    @property
    def stderr(self):
        return self._read(1)

    @property
    def returncode(self):
        """None while it runs. It is reaped only by kill(), so that its id stays ours till then."""
        if self._child.returncode is not None:
            return self._child.returncode
        end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return end and (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)

    def send_signal(self, number):
        assert self.returncode is None, self
        os.kill(self.pid, number)

    def wait(self, status=0):
        """Waits for the exit, and checks its status unless that is None."""
        try:
            wait_for(lambda: self.returncode is not None, "the exit")
        except AssertionError:
            raise AssertionError(f"still running: {self}") from None
        assert status is None or self.returncode == status, str(self)
        return self

    def stop(self, status=0):
        self.send_signal(signal.SIGTERM)
        return self.wait(status)

    def kill(self):
        if self._child.returncode is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._child.wait()

    def wait_for_log(self, pattern):
        """Returns the first match on stderr."""
        wait_for(lambda: self.returncode is not None or re.search(pattern, self.stderr), pattern)
        match = re.search(pattern, self.stderr)
        assert match, f"never logged {pattern}: {self}"
        return match


def run(*argv, status=0, **options):
    """Runs a program to its end. The result has stdout, stderr and returncode."""
    with Process(*argv, **options) as process:
        return process.wait(status)


def farstack(*arguments, **options):
    return run(FARSTACK, *arguments, **options)


def agent_summary(agent):
    match = AGENT_SUMMARY.fullmatch(agent.stderr.splitlines()[-1])
    assert match, f"the last line is not the summary: {agent}"
    return Summary(*map(int, match.groups()))


def compile_program(source, output, *flags):
    """Builds a C or C++ file as distributions do: optimised, and without frame pointers."""
    compiler = "g++" if Path(source).suffix == ".cpp" else "gcc"
    run(compiler, "-O2", "-g", "-fomit-frame-pointer", "-pthread", "-o", output, source, *flags)
    return Path(output)


def require_python_3_13():
    """Skips a test unless python3.13 runs. A version manager may leave one that only fails."""
    if run("sh", "-c", "python3.13 --version", status=None).returncode != 0:
        pytest.skip("needs Python 3.13")


def runtime_program(name):
    """The runtime under test: Debian's, unless the stage `runtimes` names another one's folder."""
    path = Path(os.environ.get("FARSTACK_RUNTIME_BIN", "/usr/bin")) / name
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path


def require_rust_packages():
    """Skips a test unless rustc can write .dwp files, as it can from version 1.65."""
    if int(run("rustc", "--version").stdout.split(".")[1]) < 65:
        pytest.skip("needs rustc 1.65")


def build_id(path):
    return re.search(r"Build ID: (\w+)", run("readelf", "-n", path).stdout)[1]


class Store:
    """A data directory, and the build whose programs read it."""

    def __init__(self, path, build=BUILD):
        self.path, self.farstack = Path(path), build / "bin/farstack"
        self.database = self.path / "farstack.db"

    def rows(self, query, *parameters):
        uri = self.database.as_uri() + "?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=TIMEOUT_S)) as connection:
            return connection.execute(query, parameters).fetchall()

    def column(self, query, *parameters):
        return [row[0] for row in self.rows(query, *parameters)]

    def value(self, query, *parameters):
        (value,) = self.column(query, *parameters)
        return value

    def count(self, condition="1", *parameters):
        """The samples for which a condition on the views `samples` and `stacks` holds."""
        return self.value("SELECT coalesce(sum(count), 0) FROM samples JOIN stacks "
                          f"USING (stack_id) WHERE {condition}", *parameters)

    def folded(self, *filters):
        """Sample counts by `thread name;outermost;...;leaf`."""
        stacks = Counter()
        export = run(self.farstack, "export", "--data", self.path, "--format", "folded", *filters)
        for line in export.stdout.splitlines():
            stack, _, count = line.rpartition(" ")
            stacks[stack] += int(count)
        return stacks


def record(data, *arguments, **options):
    """Runs `farstack record`. The store's `log` is what that printed on stderr."""
    store = Store(data)
    store.log = farstack("record", "--data", data, *arguments, **options).stderr
    return store


class Collector(Process):
    """A collector on free loopback ports."""

    def __init__(self, data, *arguments, listen="127.0.0.1:0", build=BUILD, **options):
        super().__init__(build / "bin/farstack-collector", "--data", data, "--listen", listen,
                         "--http", "127.0.0.1:0", *arguments, **options)
        self.store = Store(data, build)
        try:
            ready = self.wait_for_log(r"listening for agents on (\S+), HTTP on (\S+)\n")
        except BaseException:
            self.kill()
            raise
        self.address, self.url = ready[1], f"http://{ready[2]}"

    def __exit__(self, *exception):
        try:
            if self.returncode is None:
                self.stop()
            elif self._child.returncode is None:  # It did not end by kill().
                self.wait()
        finally:
            print(self.stderr)  # pytest shows this when the test fails.
            super().__exit__(*exception)

    def agent_argv(self, *arguments):
        return [AGENT, "--collector", self.address, "-F", "499", *arguments]

    def profile(self, *arguments, **options):
        """Runs an agent to its end, and waits until its samples are stored and named."""
        agent = run(*self.agent_argv(*arguments), **options)
        self.settle()
        return agent

    def settle(self):
        run(self.store.farstack, "status", "--data", self.store.path, "--wait")

    def uploads(self):
        """The build-id of each file received, in order."""
        return re.findall(r"received .* \((\w+)\) from ", self.stderr)
