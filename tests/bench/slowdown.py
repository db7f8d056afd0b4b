"""What sampling at the defaults takes from a program that keeps its core busy.

That is far less than run times vary, so it is added up from its parts: the interrupts, which the
program sees as gaps in its clock, and the profiler's CPU time, as if no core were idle.
"""

import contextlib
import os
import subprocess
import time
from pathlib import Path
from statistics import median, quantiles

import perf
from bench import Bench, Detail, Figure, Results, require
from harness import AGENT, Collector, Process, agent_summary, compile_program
from tap import tapping
from usage import MICRO, own_cpu_s

DEFAULT_HZ, FLUSH_INTERVAL_S = 19, 10
TURN_S = 1 / DEFAULT_HZ  # A turn holds one sample, and is often free of other disturbances.
TURNS_A_REPEAT = 40


class Spinner:
    def __init__(self, stack: contextlib.ExitStack, *argv: object):
        answers, output = os.pipe()
        self._answers = stack.enter_context(open(answers))
        self._process = stack.enter_context(
            Process(*argv, stdin=subprocess.PIPE, stdout=output, bufsize=0))
        os.close(output)
        self.pid = self._process.pid
        os.sched_setaffinity(self.pid, {max(os.sched_getaffinity(0))})

    def take_turn(self, seconds: float = TURN_S) -> float:
        """Returns the percentage that interrupts took."""
        self._process.stdin.write(b"%d\n" % (seconds * 1e9))
        return 100 * float(self._answers.readline())


def keep_off_the_spinners_core(profiler: Process) -> None:
    """Or the gap of a sample that wakes the profiler would be left out, as a preemption."""
    for task in Path(f"/proc/{profiler.pid}/task").iterdir():
        os.sched_setaffinity(int(task.name), {min(os.sched_getaffinity(0))})


def median_error(values: list[float]) -> float:
    """Half of the median's 95% confidence interval (McGill, Tukey and Larsen's notch)."""
    lower, _, upper = quantiles(values)
    return 1.58 * (upper - lower) / len(values) ** 0.5


def own_percent(spinner: Spinner, profiler: Process) -> float:
    """The profiler's CPU time over one flush interval, as a share of the spinner's."""
    profiler_s, spinner_s = own_cpu_s(profiler.pid), own_cpu_s(spinner.pid)
    ends = time.monotonic() + FLUSH_INTERVAL_S
    while time.monotonic() < ends:
        spinner.take_turn()
    return 100 * (own_cpu_s(profiler.pid) - profiler_s) / (own_cpu_s(spinner.pid) - spinner_s)


def slowdown(bench: Bench) -> Results:
    with (bench.directory() as directory, Collector(directory / "data") as collector,
          tapping(collector.address) as tap, contextlib.ExitStack() as stack):
        program = compile_program(Path(__file__).with_name("gaps.c"), directory / "gaps")
        alone, ours, theirs = spinners = [Spinner(stack, program) for _ in range(3)]
        agent = stack.enter_context(
            Process(AGENT, "--collector", tap.address, *perf.NATIVE_ONLY, "-p", ours.pid))
        peer = stack.enter_context(
            perf.recording(theirs.pid, DEFAULT_HZ, directory / "perf.data", "-z3"))
        # Turns without length are spent in the kernel, so its symbols too are uploaded by then.
        while sum(batch.samples for batch in tap.batches) < DEFAULT_HZ:
            require(agent.returncode is None, f"the agent failed: {agent}")
            ours.take_turn(TURN_S / 10)
            for _ in range(500):
                ours.take_turn(1e-9)
        collector.settle()
        for profiler in agent, peer:
            keep_off_the_spinners_core(profiler)

        turns = [{spinner: spinner.take_turn() for spinner in spinners}
                 for _ in range(TURNS_A_REPEAT * bench.repeats)]
        totals, details = [], []
        for name, spinner, profiler in ("farstack", ours, agent), ("perf", theirs, peer):
            extra = [turn[spinner] - turn[alone] for turn in turns]
            own = own_percent(spinner, profiler)
            totals.append([interrupts + own for interrupts in extra])
            details.append({
                "under": name, "interrupts, %": f"{median(extra):.3f} ± {median_error(extra):.3f}",
                "that is, µs a sample": median(extra) / 100 * MICRO / DEFAULT_HZ,
                "profiler's CPU, %": own})

        perf.finish(peer)
        samples = agent_summary(agent.stop()).samples
        collector.settle()
        require(collector.store.count() == samples, "samples were lost")
        for taken, spinner in (samples, ours), (len(perf.sample_times(directory / "perf.data")),
                                                theirs):
            due = DEFAULT_HZ * own_cpu_s(spinner.pid)
            require(abs(taken / due - 1) < 0.1, f"{taken} samples were taken, not {due:.0f}")
    yield Figure("slowdown at the defaults, against `perf record -z3`", "a spinning loop", "%",
                 *totals, must=0.5, aim=0.2, is_limit=True)
    yield from (Detail("Slowdown at 19 Hz", cells) for cells in details)
