"""The collector's cost for each sample, and how it spreads over cores."""

import os
from itertools import zip_longest
from statistics import median

import corpus
import workloads
from bench import Bench, Detail, Figure, Results
from importing import script_us, warm_script_us
from replay import IN_FLIGHT, Load, deal, feeding, split

SCALING_HOSTS = 16


def _warm_load(bench: Bench, names: list[str], bodies: list[dict], *options: object,
               in_flight: int = IN_FLIGHT, cores: int = 0) -> tuple[Load, float]:
    """Also gives the percentage of the measured samples that brought a new stack."""
    gathered = corpus.gather(bench)
    warm_up, unseen = split(bodies)
    with (bench.directory() as directory,
          feeding(directory / "data", gathered.bucket_s, *options, cores=cores) as feeder):
        feeder.supply(bodies, gathered.files)
        feeder.send(warm_up)
        known = feeder.store.value("SELECT count(stack_id) FROM stacks")
        load = feeder.send(unseen, in_flight)
        new = feeder.store.value("SELECT count(stack_id) FROM stacks") - known
        workloads.check_stacks(feeder.store, names, corpus.count(bodies))
    return load, 100 * new / corpus.count(unseen)


def collector_cpu(bench: Bench) -> Results:
    for name in bench.workloads:
        bodies = corpus.gather(bench).batches[name]
        loads = [_warm_load(bench, [name], bodies)[0] for _ in range(bench.repeats)]
        trickle, new_percent = _warm_load(bench, [name], bodies, in_flight=1)
        typical = Load(*map(median, zip(*loads)))
        bench.record_fact("collector_us", name, typical.cpu_us)
        bench.record_fact("writer_us", name, typical.writer_us)
        yield Figure("collector's CPU a sample, against `perf script --no-inline`", name, "µs",
                     [load.cpu_us for load in loads], script_us(bench, name), must=20, aim=50)
        yield Detail("The collector", {
            "on": name, "samples a batch": corpus.count(bodies) / len(bodies),
            "with a new stack, %": new_percent, "CPU in the writer, %": _writer_percent(typical),
            "µs a sample, one batch at a time": trickle.cpu_us, "memory, MiB": typical.memory_mib,
            "ratio without perf's start-up": median(warm_script_us(bench, name)) / typical.cpu_us})


def _writer_percent(load: Load) -> float:
    return 100 * load.writer_us / load.cpu_us


def mixed(bench: Bench) -> list[dict]:
    """The batches of all workloads, in the order of time."""
    return [body for bodies in zip_longest(*corpus.gather(bench).batches.values())
            for body in bodies if body]


def scaling(bench: Bench) -> Results:
    bodies = deal(mixed(bench), SCALING_HOSTS)
    loads = {cores: [] for cores in (1, 2)[:len(os.sched_getaffinity(0))]}
    for _ in range(bench.repeats):
        for cores, found in loads.items():
            found.append(_warm_load(bench, bench.workloads, bodies, "--workers", cores,
                                    cores=cores)[0])
    typical = {cores: Load(*map(median, zip(*found))) for cores, found in loads.items()}
    for cores, load in typical.items():
        yield Detail("Scaling", {
            "cores and workers": cores, "samples a second": 1e6 / load.elapsed_us,
            "speed-up": typical[1].elapsed_us / load.elapsed_us, "CPU, µs a sample": load.cpu_us,
            "CPU in the writer, %": _writer_percent(load),
            "the writer's limit, samples a second": 1e6 / load.writer_us})
