"""Runs PHP, and reads the stacks that were stored for it."""

import functools
from collections import defaultdict, namedtuple

import pytest
from harness import WORKLOADS, run, runtime_program

SCRIPTS = WORKLOADS / "php"
Frame = namedtuple("Frame", "function file line language symbol inlined")
Stack = namedtuple("Stack", "thread count frames")

OPCACHE = "-dopcache.enable_cli=1", "-dopcache.file_update_protection=0"
JIT = *OPCACHE, "-dopcache.jit_buffer_size=16M"
MODES = {
    "plain": (),
    "opcache": OPCACHE,
    "function-jit": (*JIT, "-dopcache.jit=function"),
    "tracing-jit": (*JIT, "-dopcache.jit=tracing", "-dopcache.jit_hot_func=2"),
}


@functools.cache
def version():
    return run(runtime_program("php"), "-n", "-r", "echo PHP_VERSION;").stdout


def command(mode="plain"):
    """The command that runs PHP in a mode. Before PHP 8.5 opcache is an extension."""
    argv = [runtime_program("php"), "-n", *MODES[mode]]
    if mode == "plain":
        return argv
    for loading in [], ["-dzend_extension=opcache"]:
        if "Zend OPcache" in run(*argv, *loading, "-m").stdout:
            return argv + loading
    pytest.skip("this build has no opcache")


def stacks(store, condition="1"):
    """The stacks of the samples for which a condition holds, each with its leaf first."""
    counts = store.rows(
        f"SELECT thread, sum(count), stack_id FROM samples WHERE {condition} GROUP BY 1, 3")
    frames = defaultdict(list)
    for stack_id, *frame in store.rows(
            "SELECT stack_id, function, file, line, language, symbol, inlined FROM stack_frames "
            "ORDER BY stack_id, depth"):
        frames[stack_id].append(Frame(*frame))
    return [Stack(thread, count, frames[stack_id]) for thread, count, stack_id in counts]


def php_frames(stack):
    return [frame for frame in stack.frames if frame.language == "php"]


def php_names(stack):
    return [frame.function for frame in php_frames(stack)]


def total(some_stacks):
    return sum(stack.count for stack in some_stacks)


def share(some_stacks, condition):
    assert total(some_stacks) >= 20
    return total(filter(condition, some_stacks)) / total(some_stacks)
