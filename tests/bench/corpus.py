"""Gathers the batches that ten busy minutes at 99 Hz would give, for replaying.

Time runs ten times faster: a batch covers one second, at a rate that gives it the 990 samples of
ten, and collectors get buckets of one second. No time is measured here, so the workloads run at
once, each at a rate that makes up for its share of the machine.
"""

import contextlib
import functools
import time
from dataclasses import dataclass

import perf
import workloads
from bench import Bench, require
from harness import AGENT, Collector, Process, agent_summary
from tap import Tap, tapping
from usage import family, family_cpu_s

BATCH_SAMPLES, SAMPLES, QUICK_SAMPLES = 990, 59_400, 11_880
TRIAL_S = 2


@dataclass
class Corpus:
    bucket_s: int  # Stands for ten seconds.
    batches: dict[str, list[dict]]  # Their bodies, by workload.
    files: dict[bytes, bytes]  # By id.


def count(bodies: list[dict]) -> int:
    return sum(body["count"] for body in bodies)


def _shares_of_a_core(running: dict[str, workloads.Workload]) -> dict[str, float]:
    before = {name: family_cpu_s(workload.pid) for name, workload in running.items()}
    time.sleep(TRIAL_S)
    return {name: (family_cpu_s(workload.pid) - before[name]) / TRIAL_S
            for name, workload in running.items()}


def _first_batches(tap: Tap, agent: Process, samples: int) -> list[dict]:
    while sum(batch.samples for batch in tap.batches) < samples:
        tap.next_batch(agent)
    bodies = []
    for batch in tap.batches:
        if batch.samples and count(bodies) < samples:
            bodies.append(batch.body)
    return bodies


@functools.cache
def gather(bench: Bench) -> Corpus:
    return record(bench, BATCH_SAMPLES, QUICK_SAMPLES if bench.quick else SAMPLES)


def record(bench: Bench, batch_samples: int, samples: int) -> Corpus:
    """Takes that many samples of each workload, in batches of about batch_samples."""
    bucket_s = 10 if bench.real_time else 1
    with (bench.directory() as directory, Collector(directory / "data") as collector,
          contextlib.ExitStack() as stack):
        running = {name: stack.enter_context(workloads.started(bench, name))
                   for name in bench.workloads}
        for workload in running.values():
            workload.begin()
        time.sleep(TRIAL_S / 2)
        taps, agents = {}, {}
        for name, share in _shares_of_a_core(running).items():
            require(share > 0.05, f"{name} hardly runs; is the machine overloaded?")
            taps[name] = stack.enter_context(tapping(collector.address))
            agents[name] = stack.enter_context(Process(
                AGENT, "--collector", taps[name].address, "--host", name, *perf.NATIVE_ONLY,
                "-F", round(batch_samples / bucket_s / share), "--flush-interval", f"{bucket_s}s",
                "-p", ",".join(map(str, family(running[name].pid)))))
        batches = {name: _first_batches(taps[name], agents[name], samples) for name in running}
        for agent in agents.values():
            summary = agent_summary(agent.stop())
            require(summary.lost <= 0.05 * summary.samples, f"many samples were lost: {agent}")
    return Corpus(bucket_s, batches, {identity: bytes(content) for tap in taps.values()
                                      for identity, content in tap.files.items()})
