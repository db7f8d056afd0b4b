"""Keeps chance out of the verdicts on a runtime's stacks.

A default run has few samples and a busy machine, so it allows for noise and for an agent that is
kept waiting. The stage `runtimes` holds each rate to its limit.
"""

import functools
import math
import os
import tempfile
from pathlib import Path

import pytest

from harness import WORKLOADS, compile_program

IS_STAGE = "FARSTACK_RUNTIME_BIN" in os.environ
stage_only = pytest.mark.skipif(not IS_STAGE, reason="runs in the stage `runtimes`")


def allowed(rate, total):
    """How many of so many samples may be faulty, if faults are to be no more common than `rate`."""
    expected = rate * total
    return expected if IS_STAGE else expected + 5 * math.sqrt(expected) + 3


def read_in_time(stacks, is_late):
    """Leaves out the stacks that may lack something only because the agent came too late. They
    must be the smaller part."""
    if IS_STAGE:
        return stacks
    kept = [stack for stack in stacks if not is_late(stack)]
    assert sum(stack.count for stack in kept) > sum(stack.count for stack in stacks) / 2
    return kept


@functools.cache
def _waiting_library():
    folder = tempfile.TemporaryDirectory()  # The cache keeps it until the tests end.
    return folder, compile_program(WORKLOADS / "await_agent.c", Path(folder.name, "await_agent.so"),
                                   "-shared", "-fPIC")


def once_seen(*libraries):
    """The words before a command that make it start only when the agent has seen its runtime. The
    command also loads these libraries."""
    return "env", "LD_PRELOAD=" + ":".join(map(str, [*libraries, _waiting_library()[1]]))
