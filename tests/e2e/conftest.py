"""Fixtures. Whatever a test starts through them ends with it."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "wire")
from harness import WORKLOADS, Collector, Process, compile_program  # noqa: E402
from wire import Connection  # noqa: E402


def pytest_configure():
    """Being terminated tears the fixtures down as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(cleanup):
    """start(*argv) runs a program in the background."""
    return lambda *argv, **options: cleanup.enter_context(Process(*argv, **options))


@pytest.fixture
def start_collector(cleanup, tmp_path):
    """start_collector(*arguments) uses the same data directory each time."""
    return lambda *arguments, **options: cleanup.enter_context(
        Collector(tmp_path / "data", *arguments, **options))


@pytest.fixture
def collector(start_collector):
    return start_collector()


@pytest.fixture
def connect(cleanup):
    """connect(collector) opens a connection for speaking the wire format by hand."""
    return lambda collector: cleanup.enter_context(Connection(collector.address))


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    """workload("spin.c", *flags) is the path of that program of workloads/, compiled once."""
    @functools.cache
    def build(name, *flags):
        source = WORKLOADS / name
        return compile_program(source, tmp_path_factory.mktemp("workload") / source.stem, *flags)
    return build


@pytest.fixture(scope="session", name="shared_browser")
def shared_browser_fixture(tmp_path_factory):
    from browser import Browser  # Only the tests of the page need selenium.
    with Browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture(scope="module")
def page(shared_browser):
    """A browser without an earlier module's page, downloads or errors."""
    yield shared_browser
    shared_browser.driver.get("about:blank")
    shared_browser.driver.get_log("browser")
    shutil.rmtree(shared_browser.downloads, ignore_errors=True)


@pytest.fixture(name="require_tracepoint")
def require_tracepoint_fixture(tmp_path):
    """require_tracepoint("SUBSYSTEM/NAME") skips the test unless the kernel lists that tracepoint.

    It looks in tracefs itself and never asks the agent, so a broken agent fails the test."""
    def require_tracepoint(name):
        mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
        if any(os.access(f"{mount[1]}/events/{name}/id", os.R_OK)
               for mount in mounts if mount[2] == "tracefs"):
            return
        # Like the agent, mount tracefs where no other process sees it.
        script = 'mount -t tracefs -o ro tracefs "$1" && test -r "$1/events/$2/id"'
        probe = subprocess.run(["unshare", "--mount", "sh", "-c", script, "sh", tmp_path, name],
                               capture_output=True, check=False)
        if probe.returncode != 0:
            pytest.skip(f"needs tracefs with the tracepoint {name}")
    return require_tracepoint
