"""Compares stored stacks with the true ones, which tests/tools/stopping_sampler.c finds."""

import contextlib
import os
import subprocess
from collections import defaultdict, namedtuple
from pathlib import Path

from harness import BUILD, Process, agent_summary, wait_for

VERDICTS = RIGHT, INEXACT, SHORT, WRONG, UNCHECKED = (
    "right", "inexact", "short", "wrong", "unchecked")
WHOLE_ENDINGS = "complete", "stitched"

Frame = namedtuple("Frame", "module offset")


class Point(namedtuple("Point", "stored ending truth root_depth has_run paths function_starts",
                       defaults=[False, (), {}])):
    """Both stacks are lists of frames, leaf first. The first root_depth frames of the truth lead to
    its root, and 0 means that only the start of the truth is known. paths has each frame's file.

    Where Go switches stacks, the collector may know a caller but not its call, and then stores the
    function's start plus one. function_starts has those by depth, and such a stack is INEXACT."""

    @property
    def agreed_depth(self):
        for depth, (stored, true) in enumerate(zip(self.stored, self.truth)):
            if stored not in (true, self.function_starts.get(depth)):
                return depth
        return min(len(self.stored), len(self.truth))

    @property
    def verdict(self):
        if self.agreed_depth < min(len(self.stored), len(self.truth)):
            return WRONG
        if len(self.stored) < (self.root_depth or len(self.truth)):
            return WRONG if self.ending in WHOLE_ENDINGS else SHORT
        if not self.root_depth:
            return UNCHECKED
        if len(self.stored) > len(self.truth):
            return WRONG
        return RIGHT if self.stored == self.truth[:len(self.stored)] else INEXACT


@contextlib.contextmanager
def repeated(*argv, **options):
    """A workload that runs a command again and again, once it is told to begin."""
    with Process("sh", "-c", 'read line; while "$@"; do :; done', "-", *argv,
                 stdin=subprocess.PIPE, **options) as shell:
        yield shell.pid, shell.stdin.close
        assert shell.returncode is None, shell


def _family(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        children = [int(child) for task in Path(f"/proc/{pid}/task").iterdir()
                    for child in (task / "children").read_text().split()]
        return [pid] + [member for child in children for member in _family(child)]
    return []


def _attach(stack, pid, argv, env):
    while True:
        family = _family(pid)
        oracle = stack.enter_context(Process(*argv, "-p", ",".join(map(str, family)), env=env))
        wait_for(lambda: "sampling;" in oracle.stderr or oracle.returncode is not None)
        if oracle.returncode is None:
            return oracle
        assert _family(pid) != family, oracle  # It may fail only because a child has just exited.


def _stored_stacks(store):
    """Returns each point's machine frames in user code, and its ending."""
    frames = defaultdict(list)
    for stack, module, offset in store.rows(
            "SELECT stack_id, module, address FROM stack_frames WHERE kind != 'kernel' "
            "AND module != '[bpf]' AND NOT inlined ORDER BY stack_id, depth"):
        frames[stack].append(_frame(module, offset))
    return {number: (frames[stack], ending) for number, stack, ending in store.rows(
        "SELECT thread, stack_id, ending FROM samples JOIN stacks USING (stack_id)")}


def _frame(path, offset):
    """The store keeps no addresses for generated code, so its frames are all alike."""
    if path.startswith("[") and path != "[vdso]":
        return Frame("[generated]", 0)
    return Frame(os.path.basename(path), int(offset))


def _read_point(line, stored):
    number, root_depth, method, *fields = line.split("\t")
    truth = list(map(_frame, fields[::3], fields[1::3]))
    starts = {depth: frame._replace(offset=frame.offset - int(distance) + 1)
              for depth, (frame, distance) in enumerate(zip(truth, fields[2::3])) if depth}
    return Point(*stored[number], truth, int(root_depth), method == "run", fields[::3], starts)


def take_points(collector, workload, count, *agent_arguments, seed=1):
    """Samples a workload into a new collector, and returns at least `count` points.

    The workload is a context manager that gives a pid and a function that starts the load."""
    output = collector.store.path.parent / "true-stacks"
    argv = [BUILD / "tools/stack_oracle", *collector.agent_argv(*agent_arguments)[1:]]
    env = {"ORACLE_OUTPUT": str(output), "ORACLE_POINTS": str(count), "ORACLE_SEED": str(seed)}
    with contextlib.ExitStack() as stack:
        with workload as (pid, begin):
            oracle = _attach(stack, pid, argv, env)
            begin()
            while "took all points" not in oracle.stderr and oracle.returncode is None:
                size = output.stat().st_size
                wait_for(lambda: output.stat().st_size > size or oracle.returncode is not None
                         or "took all points" in oracle.stderr, "further points")
        oracle.wait()
    collector.settle()

    stored = _stored_stacks(collector.store)
    points = [_read_point(line, stored) for line in output.read_text().splitlines()]
    assert count <= len(points) == len(stored) == agent_summary(oracle).samples, oracle
    return points
