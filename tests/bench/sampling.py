"""The agent beside `perf record`. Both sample one process at once, so they see the same work."""

import functools
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import perf
import workloads
from bench import Bench, Detail, Figure, Results, require
from harness import AGENT, Collector, Process, agent_summary
from tap import Arrival, tapping
from usage import MICRO, own_cpu_s

HZ = 99
FLUSH_INTERVAL_S = 10


class Reading(NamedTuple):
    """Both profilers' CPU time, on the arrival of a batch."""
    batch: Arrival
    agent_s: float
    perf_s: float


@dataclass
class Comparison:
    """The lists have a value a sample for each batch's span."""
    wire_bytes: list[float]
    agent_us: list[float]
    perf_us: list[float]
    perf_bytes: float
    details: dict[str, float | str]


def is_steady(batch: Arrival) -> bool:
    """The agent's first batches are short, and each binary is uploaded only once."""
    require(batch.samples or batch.body["seconds"] < FLUSH_INTERVAL_S, "the workload has stopped")
    return batch.body["seconds"] >= FLUSH_INTERVAL_S and not batch.follows_upload


@functools.cache
def compare(bench: Bench, name: str) -> Comparison:
    with (bench.directory() as directory, Collector(directory / "data") as collector,
          tapping(collector.address) as tap, workloads.started(bench, name) as workload,
          perf.recording(workload.pid, HZ, directory / "perf.data", "-z3") as peer,
          Process(AGENT, "--collector", tap.address, "-F", HZ, *perf.NATIVE_ONLY,
                  "-p", workload.pid) as agent):
        agent.wait_for_log("sampling")
        workload.begin()
        spans, last = [], None
        while len(spans) < bench.repeats:
            reading = Reading(tap.next_batch(agent), own_cpu_s(agent.pid), own_cpu_s(peer.pid))
            if last and is_steady(reading.batch):
                spans.append((last, reading))
            last = reading
        perf.finish(peer)
        summary = agent_summary(agent.stop())
        collector.settle()

        whole = workloads.check_stacks(collector.store, [name], summary.samples)
        times = perf.sample_times(directory / "perf.data")
        require(abs(len(times) / summary.samples - 1) < 0.15,
                f"perf took {len(times)} samples of {name}, and the agent {summary.samples}")
        agent_us = [MICRO * (end.agent_s - start.agent_s) / end.batch.samples
                    for start, end in spans]
        perf_us = [MICRO * (end.perf_s - start.perf_s)
                   / sum(start.batch.time_s <= at < end.batch.time_s for at in times)
                   for start, end in spans]
        return Comparison(
            [end.batch.wire_bytes / end.batch.samples for _, end in spans], agent_us, perf_us,
            (directory / "perf.data").stat().st_size / len(times),
            {"on": name, "agent's samples": summary.samples, "perf's samples": len(times),
             "whole stacks, %": whole,
             "agent's start-up, ms": _start_up_ms(agent, agent_us, summary.samples),
             "perf's start-up, ms": _start_up_ms(peer, perf_us, len(times)),
             "binaries sent, MB": summary.binary_bytes / 1e6})


def _start_up_ms(ended: Process, steady_us: list[float], samples: int) -> float:
    """All the CPU time that the steady cost of a sample does not explain."""
    return max(0, 1000 * (own_cpu_s(ended.pid) - median(steady_us) * samples / MICRO))


def wire_bytes(bench: Bench) -> Results:
    for name in bench.workloads:
        found = compare(bench, name)
        bench.record_fact("wire_bytes", name, median(found.wire_bytes))
        yield Figure("wire bytes a sample, against `perf record -z3`", name, "B",
                     found.wire_bytes, [found.perf_bytes], must=10, aim=25)


def agent_cpu(bench: Bench) -> Results:
    for name in bench.workloads:
        found = compare(bench, name)
        yield Figure("agent's CPU a sample, against `perf record -z3`", name, "µs",
                     found.agent_us, found.perf_us, must=5, aim=20)
        yield Detail("Sampling at 99 Hz", found.details)
