"""Stacks of programs as Debian ships them: optimised, stripped, without frame pointers."""

import re

from harness import COMPILE, PYTHON, agent_summary, run, wait_for

HAS_USER_FRAMES = "stack_id IN (SELECT stack_id FROM stack_frames WHERE kind = 'user')"


def assert_whole_stacks(collector, agent, hot_function):
    store, summary = collector.store, agent_summary(agent)
    assert summary.lost == 0
    assert store.rows("SELECT sampled, lost FROM hosts") == [(summary.samples, 0)]
    assert store.count() == summary.samples >= 300

    endings = dict(store.rows("SELECT ending, sum(count) FROM samples JOIN stacks USING (stack_id) "
                              f"WHERE {HAS_USER_FRAMES} GROUP BY ending"))
    print(endings)
    for deeper_than_the_copy in ("truncated", "stitched"):
        endings.pop(deeper_than_the_copy, 0)
    assert sum(endings.values()) >= 0.9 * summary.samples
    assert endings["complete"] >= 0.99 * sum(endings.values()), store.rows(
        "SELECT ending, folded FROM stacks WHERE ending NOT IN ('complete', 'truncated') LIMIT 20")

    # The label is earned: such a stack reaches the start of a program, a thread or the loader.
    for folded in store.column("SELECT folded FROM stacks WHERE ending = 'complete' "
                               f"AND {HAS_USER_FRAMES}"):
        assert re.match(r"_start|_dl_start_user|\w*clone|ld-linux|[^;]+;\w*libc_start_main", folded)
    assert store.count("folded LIKE ?", f"%;{hot_function}%") >= 0.25 * summary.samples


def test_python(collector):
    assert_whole_stacks(collector, collector.profile("--", *PYTHON), "_PyEval_EvalFrameDefault")


def test_a_compile(collector):
    assert_whole_stacks(collector, collector.profile("--", *COMPILE), "toplev::main")
    assert {"cc1plus", "as"} <= set(collector.store.column("SELECT comm FROM samples"))


def test_redis_under_load(collector, start, tmp_path):
    agent = start(*collector.agent_argv("--flush-interval", "1s", "--", "redis-server", "--port", 0,
                                        "--unixsocket", "socket", "--save", ""), cwd=tmp_path)
    wait_for((tmp_path / "socket").exists, "redis")
    while collector.store.count() < 500:
        run("redis-benchmark", "-s", "socket", "-n", 10000, "-P", 4, "-r", 10000, "-q",
            "-t", "set,get,lpush,sadd,zadd,lrange_100", cwd=tmp_path)
        assert agent.returncode is None
    run("redis-cli", "-s", "socket", "shutdown", "nosave", cwd=tmp_path)
    agent.wait()
    collector.settle()
    assert_whole_stacks(collector, agent, "aeMain")
