"""A Flask application under real servers and load, compared with py-spy."""

import contextlib
import itertools
import math
import shutil
import socket
import threading
import urllib.request
from collections import Counter
from pathlib import Path

import pytest

from chance import stage_only
from harness import TIMEOUT_S, run, runtime_program, wait_for
from python_stacks import PROGRAMS, python_frames, stacks_of
from walked import needs_bpf

pytestmark = [needs_bpf, stage_only]
SECONDS = 15
OUR_HZ, THEIR_HZ = 499, 199


def gunicorn(fd, *options):
    return ["/usr/bin/python3", "-m", "gunicorn", "--bind", f"fd://{fd}", *options, "shop:app"]


SERVERS = {
    "gunicorn": gunicorn,
    "gunicorn-gevent": lambda fd: gunicorn(fd, "--worker-class", "gevent"),
    "uwsgi": lambda fd: ["uwsgi-core", "--plugin", "python3", "--master", "--disable-logging",
                         "--http-socket", f"fd://{fd}", "--module", "shop:app"],
}


@pytest.fixture(scope="module")
def py_spy(tmp_path_factory):
    if runtime_program("python3").parent != Path("/usr/bin"):
        pytest.skip("uses Debian's Flask, so it runs with Debian's Python")
    if shutil.which("py-spy"):
        return "py-spy"
    if not shutil.which("micromamba"):
        pytest.skip("needs py-spy, or micromamba to install it")
    prefix = tmp_path_factory.mktemp("py-spy") / "prefix"
    run("micromamba", "create", "-yq", "-p", prefix, "--override-channels", "-c", "conda-forge",
        "py-spy")
    return prefix / "bin/py-spy"


@contextlib.contextmanager
def load(port):
    """Two clients, so that a request is always waiting."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    done = threading.Event()

    def get(path):
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=TIMEOUT_S) as response:
            assert b"flour" in response.read().lower()

    def client():
        for path in itertools.takewhile(lambda _: not done.is_set(),
                                        itertools.cycle(["/", "/item/7"])):
            get(path)
    get("/")
    clients = [threading.Thread(target=client) for _ in range(2)]
    for thread in clients:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in clients:
            thread.join()


def count_functions(stacks):
    """Counts the samples inside the application that have each (file, function), and all of them.
    py-spy leaves out a function's class."""
    counts, total = Counter(), 0
    for frames, count in stacks:
        functions = {(Path(file or "").name, name.split(".")[-1]) for file, name in frames}
        if ("app.py", "dispatch_request") in functions:
            total += count
            counts.update(dict.fromkeys(functions, count))
    return counts, total


def read_py_spy(path):
    for line in path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        frames = [frame.rpartition(" (") for frame in stack.split(";")]
        yield [(place.rpartition(":")[0], name) for name, _, place in frames], int(count)


@pytest.mark.parametrize("name", SERVERS)
def test_shares_agree_with_py_spy(name, py_spy, start, collector, cleanup, tmp_path):
    needs = {"gunicorn": "flask, gunicorn", "gunicorn-gevent": "flask, gunicorn, gevent"}
    if run("/usr/bin/python3", "-c", f"import {needs.get(name, 'flask')}", status=None).returncode:
        pytest.skip(f"needs Debian's {needs.get(name, 'flask')}")
    if name == "uwsgi" and not Path("/usr/lib/uwsgi/plugins/python3_plugin.so").exists():
        pytest.skip("needs uwsgi-plugin-python3")
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    server = start(*SERVERS[name](listener.fileno()), pass_fds=[listener.fileno()], cwd=PROGRAMS,
                   env={"PYTHONDONTWRITEBYTECODE": "1"})
    with load(listener.getsockname()[1]):
        worker = wait_for(lambda: run("pgrep", "-P", server.pid, status=None).stdout.strip())
        spy = start(py_spy, "record", "--pid", worker, "--rate", THEIR_HZ, "--duration", SECONDS,
                    "--format", "raw", "--output", tmp_path / "spy")
        collector.profile("-F", OUR_HZ, "--pid", worker, "--duration", f"{SECONDS}s")
        spy.wait()

    ours, our_total = count_functions(
        ([(frame.file, frame.function) for frame in python_frames(stack)], stack.count)
        for stack in stacks_of(collector.store))
    theirs, their_total = count_functions(read_py_spy(tmp_path / "spy"))
    assert min(our_total, their_total) > 100
    # py-spy samples by elapsed time, so on a busy machine it sees the same instant many times.
    independent = min(their_total, our_total * THEIR_HZ / OUR_HZ)
    top = [function for function, count in (ours + theirs).most_common()
           if count < 0.98 * (our_total + their_total)][:20]
    assert ("shop.py", "find_items") in top
    for function in top:
        share = (ours[function] + theirs[function]) / (our_total + their_total)
        error = math.sqrt(share * (1 - share) * (1 / our_total + 1 / independent))
        difference = ours[function] / our_total - theirs[function] / their_total
        print(f"{function}: {share:.1%}, {difference:+.1%}, {difference / error:+.1f} errors "
              f"({our_total} and {their_total} samples)")
        assert abs(difference) < 4.5 * error, function
