"""Checks the stacks that were stored for workloads/walked.py."""

import os
from collections import Counter

import pytest

from harness import WORKLOADS

SCRIPT = WORKLOADS / "walked.py"
ARGV = ["/usr/bin/python3", "-S", SCRIPT]
# The three ways in which the scene `family` reaches `grind` and `nap`.
PATHS = ["<module>;family;Mill.turn;by_key", "in_thread", "<module>;family;in_child"]

needs_bpf = pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/proc/sys/kernel/unprivileged_bpf_disabled"),
    reason="needs root, and a kernel with BPF")


def python_stacks(store, *filters):
    """The totals by the frames of the runtime, without the thread's name or the scene `told`."""
    stacks = Counter()
    for stack, total in store.folded("--frames", "runtime", *filters).items():
        stacks[stack.partition(";")[2].replace(";told;family", ";family")] += total
    return stacks


def check_leaf(stacks, leaf):
    found = {stack: total for stack, total in stacks.items() if leaf in stack.split(";")}
    assert set(found) == {f"{path};{leaf}" for path in PATHS}, stacks
    assert min(found.values()) > max(found.values()) / 4, found
    return found


def check_work(store, *filters):
    """Returns the samples in `grind`, which must be most of the interpreter's."""
    stacks = python_stacks(store, "--comm", "python3", *filters)
    found = check_leaf(stacks, "grind")
    assert sum(found.values()) > stacks.total() / 2, stacks
    return found


def check_naps(store, *filters):
    return check_leaf(python_stacks(store, "--event", "offcpu", *filters), "nap")


def check_waited_before_the_agent(store, *filters):
    stacks = python_stacks(store, "--event", "offcpu", *filters)
    assert stacks["<module>;told"] > 0, stacks
