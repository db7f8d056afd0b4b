"""What one query may cost: its memory under a cgroup's limit, and its regular expressions."""

import concurrent.futures
import ctypes
import re
import resource
from pathlib import Path

import pytest

from harness import IS_SANITIZED, farstack, needs_root, wait_for
from test_http import COUNTING, ENDLESS, post, query_processes, sql
from wire import STORED, Batch

MIB = 1 << 20
CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


@pytest.fixture(name="start_limited")
def start_limited_fixture(start_collector):
    """The collector sees a limit of 256 MiB on the root of its cgroups. No real cgroup changes."""
    if IS_SANITIZED:
        pytest.skip("a sanitizer cannot run under a limit on memory")
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    top = next((mount[1] for mount in mounts if mount[2] == "cgroup2" or
                (mount[2] == "cgroup" and "memory" in mount[3])), None)
    if not top:
        pytest.skip("needs cgroups")
    libc = ctypes.CDLL(None)

    def cover_cgroups():
        assert libc.unshare(CLONE_NEWNS) == 0
        assert libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None) == 0
        assert libc.mount(b"limits", top.encode(), b"tmpfs", 0, None) == 0
        Path(top, "memory.max").write_text(f"{256 * MIB}\n")

    return lambda *arguments: start_collector(*arguments, preexec_fn=cover_cgroups)


def holding(mib):
    """Returns a query that keeps up to that much in memory at once."""
    return "SELECT " + ", ".join(f"length(max(randomblob({4 * MIB + i}))) AS c{i}"
                                 for i in range(mib // 8))


@needs_root
def test_a_query_fails_with_the_limit_and_a_smaller_one_gets_all_it_needs(start_limited):
    collector = start_limited()
    status, body = post(collector, holding(400))
    assert status == 422
    assert "limit of 72 MiB of memory, out of the 256 MiB" in body["error"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:  # Each needs more than a quarter.
        for result in pool.map(lambda _: sql(collector, holding(48)), range(4)):
            assert str(4 * MIB) in result.stdout
    status, body = post(collector, COUNTING + "SELECT hex(zeroblob(500000)) FROM n LIMIT 10")
    assert (status, body["error"]) == (422, "the result is larger than 8 MiB; ask for less")


@needs_root
def test_a_large_limit_on_the_stack_takes_no_memory_from_a_query(start_limited):
    collector = start_limited()
    hard_limit = resource.prlimit(collector.pid, resource.RLIMIT_STACK)[1]
    if hard_limit != resource.RLIM_INFINITY and hard_limit < 128 * MIB:
        pytest.skip("needs a higher limit on the stack")
    resource.prlimit(collector.pid, resource.RLIMIT_STACK, (128 * MIB, hard_limit))
    assert post(collector, "SELECT count(*) AS n FROM samples") == (200, [{"n": 0}])


@needs_root
def test_each_query_starts_with_a_quarter_of_the_memory(start_limited, cleanup):
    collector = start_limited("--sql-timeout", "5m")
    pool = cleanup.enter_context(concurrent.futures.ThreadPoolExecutor(4))
    cleanup.callback(collector.stop)
    for _ in range(4):
        pool.submit(post, collector, ENDLESS)
    wait_for(lambda: [resource.prlimit(int(pid), resource.RLIMIT_DATA)[0]
                      for pid in query_processes(collector)] == [24 * MIB] * 2, "two limits")


@pytest.mark.parametrize("is_remote", [False, True], ids=["directory", "server"])
def test_costly_patterns_are_matched_or_refused(collector, connect, is_remote):
    batch = Batch()
    batch.add_chain([batch.function("a" * 60 + "cb")])
    assert connect(collector).greet().submit(batch) == STORED
    top = ("top", "--server", collector.url) if is_remote else ("top", "--data",
                                                                collector.store.path)
    assert "aaaa" in farstack(*top, "--focus", "a{1,32767}").stdout
    assert "aaaa" in farstack(*top, "--ignore", "^(a*)*b").stdout
    assert "nested over 250 deep" in farstack(*top, "--focus", "(" * 2000 + ")" * 2000,
                                              status=2).stderr
    failed = farstack(*top, "--ignore", r"^(a*)*(a*)*\1\2b", status=1)
    assert re.search("--ignore: .* exceeds the limit", failed.stderr) and not failed.stdout
