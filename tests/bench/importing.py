"""`farstack import`, `perf script` and `samply import`, on the same recordings."""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import perf
import workloads
from bench import Bench, Detail, Figure, Results, require
from harness import FARSTACK, Store, wait_for
from setup import find_peer
from usage import MICRO, Cost, family_cpu_s, run_for_cost

HZ, SAMPLES, QUICK_SAMPLES = 999, 5000, 2000
STOP_AT_RATIO = 15  # Inlining takes perf minutes on some programs; this is past the aim.
PATIENCE_S = 5  # What has taken this long in all is not repeated again.


class Recording(NamedTuple):
    path: Path
    times: list[float]

    @property
    def samples(self) -> int:
        return len(self.times)


@functools.cache
def record(bench: Bench, name: str) -> Recording:
    path = bench.scratch / f"{name}.perf.data"
    with (workloads.started(bench, name) as workload,
          perf.recording(workload.pid, HZ, path, "--mmap-pages", "32M") as recorder):
        until_s = family_cpu_s(workload.pid) + (QUICK_SAMPLES if bench.quick else SAMPLES) / HZ
        workload.begin()
        wait_for(lambda: family_cpu_s(workload.pid) >= until_s, f"{name} to work")
        perf.finish(recorder)
    return Recording(path, sorted(perf.sample_times(path)))


def _repeat(bench: Bench, measure: Callable[[Path], Cost]) -> list[Cost]:
    """Gives each repeat an empty directory."""
    costs, ends = [], time.monotonic() + PATIENCE_S
    while not costs or (len(costs) < bench.repeats and time.monotonic() < ends):
        with bench.directory() as directory:
            costs.append(measure(directory))
    return costs


def _script(name: str, recording: Recording, count: int, option: str, directory: Path,
            cpu_limit_s: float | None = None) -> Cost:
    output = directory / "script.txt"
    span = ["--time", f",{recording.times[count]:.6f}"] if count < recording.samples else []
    cost = run_for_cost("perf", "script", "-i", recording.path, option, *span, stdout=output,
                        cpu_limit_s=cpu_limit_s)
    printed = output.read_text(errors="replace").split("cpu-clock:")[1:]
    require(cost.was_stopped or abs(len(printed) - count) <= 2,  # Times are rounded.
            f"perf script printed {len(printed)} of {count} samples")
    require(any(workloads.root_function(name) in sample for sample in printed),
            f"perf script did not unwind {name}")
    return cost


@functools.cache
def _plain_script(bench: Bench, name: str, count: int) -> list[Cost]:
    return _repeat(bench,
                   functools.partial(_script, name, record(bench, name), count, "--no-inline"))


def script_us(bench: Bench, name: str) -> list[float]:
    """What `perf script --no-inline` takes for the recording, divided among its samples."""
    recording = record(bench, name)
    return [MICRO * cost.cpu_s / recording.samples
            for cost in _plain_script(bench, name, recording.samples)]


def warm_script_us(bench: Bench, name: str) -> list[float]:
    """What a further sample costs `perf script --no-inline` after a third of the recording."""
    recording = record(bench, name)
    warm_up = recording.samples // 3
    wholes, starts = (_plain_script(bench, name, count) for count in (recording.samples, warm_up))
    start_s = median(cost.cpu_s for cost in starts)
    return [MICRO * (whole.cpu_s - start_s) / (recording.samples - warm_up) for whole in wholes]


def _farstack(name: str, recording: Recording, directory: Path) -> Cost:
    store = Store(directory / "data")
    cost = run_for_cost(FARSTACK, "import", "--data", store.path, recording.path)
    workloads.check_stacks(store, [name], recording.samples)
    return cost


def _samply(recording: Recording, options: list[str], directory: Path) -> Cost:
    output = directory / "profile.json"
    cost = run_for_cost("env", f"HOME={directory}", find_peer("samply"), "import", "--save-only",
                        *options, "--output", output, recording.path)
    kept = sum(sum(thread["samples"]["weight"])
               for thread in json.loads(output.read_text())["threads"])
    require(kept >= 0.95 * recording.samples, f"samply kept {kept} of {recording.samples} samples")
    return cost


def _cell(costs: list[Cost]) -> str:
    cpu_s, wall_s, was_stopped = map(median, zip(*costs))
    return f"{'over ' if was_stopped else ''}{cpu_s:.2f} ({wall_s:.2f})"


def cold_import(bench: Bench) -> Results:
    for name in bench.workloads:
        recording = record(bench, name)
        ours = _repeat(bench, functools.partial(_farstack, name, recording))
        script = functools.partial(_script, name, recording, recording.samples)
        limit_s = STOP_AT_RATIO * median(cost.cpu_s for cost in ours)
        theirs = _repeat(bench, functools.partial(script, "--inline", cpu_limit_s=limit_s))
        yield Figure("CPU of a cold import, against `perf script`", name, "s",
                     [cost.cpu_s for cost in ours], [cost.cpu_s for cost in theirs], must=3, aim=10,
                     peer_was_stopped=any(cost.was_stopped for cost in theirs))
        cells = {"on": name, "samples": recording.samples, "`farstack import`": _cell(ours),
                 "`perf script`": _cell(theirs),
                 "with `--no-inline`": _cell(_plain_script(bench, name, recording.samples))}
        for title, options in (("`samply import`, no names", []),
                               ("with `--unstable-presymbolicate`", ["--unstable-presymbolicate"])):
            cells[title] = (_cell(_repeat(bench, functools.partial(_samply, recording, options)))
                            if find_peer("samply") else "absent")
        yield Detail("Importing, in CPU seconds (and elapsed)", cells)
