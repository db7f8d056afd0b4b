"""Fixtures. Whatever a test starts through them ends with it."""

import contextlib
import functools
import signal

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
