"""Whether a sample's cost and the memory hold at ten times the load, one dimension at a time."""

import functools
import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import corpus
import footprint
import workloads
from bench import Bench, Detail, Results, require
from harness import farstack
from ingest import mixed
from replay import Feeder, Load, deal, feeding, split
from report import number
from synthetic import Synthesizer
from wire import KIND_ELF

TITLE = "At ten times the size"
FLAT = 1.25  # The most that ten times the size may cost, as a factor.
STEP_BATCHES, QUICK_STEP_BATCHES, STREAM_HOSTS = 500, 50, 50


def _pair(values: list[float]) -> str:
    return " → ".join(map(number, values))


def _line(what: str, sizes: list[float], memory_mib: list[float],
          cpu_us: list[float] | None = None) -> Detail:
    grown = [name for name, values in (("CPU", cpu_us), ("memory", memory_mib))
             if values and values[1] > FLAT * values[0]]
    return Detail(TITLE, {
        "what": what, "size": _pair(sizes), "CPU, µs a sample": _pair(cpu_us) if cpu_us else "",
        "memory, MiB": _pair(memory_mib),
        "verdict": f"**more {' and '.join(grown)}**" if grown else "flat"})


def _compare(bench: Bench, what: str, sizes: list[float],
             runs: list[Callable[[], Load]]) -> Detail:
    """The two sizes take turns, so that a drift of the machine touches both."""
    repeats = max(bench.repeats // 2, 1)  # There are many runs, and each is long.
    small, large = zip(*([run() for run in runs] for _ in range(repeats)))
    return _line(what, sizes, [median(load.memory_mib for load in each) for each in (small, large)],
                 [median(load.cpu_us for load in each) for each in (small, large)])


def _replay(bench: Bench, warm_up: list[dict], unseen: list[dict], files: dict[bytes, bytes],
            names: list[str], database: Path | None = None) -> Load:
    with bench.directory() as directory:
        if database:
            shutil.copy(database, directory / "farstack.db")
        with feeding(directory, corpus.gather(bench).bucket_s) as feeder:
            feeder.supply(warm_up + unseen, files)
            feeder.send(warm_up)
            load = feeder.send(unseen)
            since = min(body["start"] for body in warm_up)
            workloads.check_stacks(feeder.store, names, corpus.count(warm_up + unseen), since)
    return load


def _replay_mixed(bench: Bench, bodies: list[dict],
                  database: Path | None = None) -> Callable[[], Load]:
    return functools.partial(_replay, bench, *split(bodies), corpus.gather(bench).files,
                             bench.workloads, database)


def _snapshot(feeder: Feeder, copy: Path) -> Path:
    farstack("backup", "--data", feeder.store.path, copy)
    return copy


def _samples_and_database(bench: Bench) -> Results:
    """Streams made-up samples in steps, and replays real ones into what two of the steps left."""
    bucket_s = corpus.gather(bench).bucket_s
    step = QUICK_STEP_BATCHES if bench.quick else STEP_BATCHES
    synthesizer, yesterday = Synthesizer(corpus.BATCH_SAMPLES, bucket_s), int(time.time()) - 86_400
    loads, databases = [], []
    with bench.directory() as directory:
        with feeding(directory / "data", bucket_s) as feeder:
            for steps in range(1, 11):
                bodies = [synthesizer.body(index % STREAM_HOSTS,
                                           yesterday + index // STREAM_HOSTS * bucket_s)
                          for index in range((steps - 1) * step, steps * step)]
                # The first half of the first step stores most of the locations.
                feeder.send(bodies[:step // 2])
                load = feeder.send(bodies[step // 2:])
                if steps in (1, 10):
                    loads.append(load)
                    databases.append(_snapshot(feeder, directory / f"{steps}.db"))
            samples = 10 * step * corpus.BATCH_SAMPLES
            require(feeder.store.value("SELECT sum(count) FROM samples") == samples,
                    "made-up samples were lost")
        yield _line("samples", [samples / 10, samples], [load.memory_mib for load in loads],
                    [load.cpu_us for load in loads])
        yield _compare(bench, "database, MB", [path.stat().st_size / 1e6 for path in databases],
                       [_replay_mixed(bench, mixed(bench), path) for path in databases])


def _hosts(bench: Bench) -> Detail:
    bodies = mixed(bench)
    few = max(len(bodies) // 10, 1)
    return _compare(bench, "hosts", [few, 10 * few],
                    [_replay_mixed(bench, deal(bodies, hosts)) for hosts in (few, 10 * few)])


def _with_other_pids(body: dict, variant: int) -> dict:
    offset = variant << 16
    return body | {"processes": [[row[0] + offset, *row[1:]] for row in body["processes"]],
                   "threads": [[row[0], row[1] + offset, *row[2:]] for row in body["threads"]]}


def _processes(bench: Bench) -> Detail:
    recorded = mixed(bench)
    variants = [[_with_other_pids(body, index % kinds) for index, body in enumerate(recorded)]
                for kinds in (max(len(recorded) // 40, 1), len(recorded))]
    sizes = [len({row[0] for body in bodies for row in body["processes"]}) for bodies in variants]
    return _compare(bench, "processes", sizes, [_replay_mixed(bench, each) for each in variants])


def _rebuilt(bodies: list[dict], files: dict[bytes, bytes],
             builds: int) -> tuple[list[dict], dict[bytes, bytes]]:
    """The same samples, once for each of that many builds of every ELF file."""
    originals = {row[1] for body in bodies for row in body["binaries"]
                 if row[0] == KIND_ELF and row[1] in files.get(row[1], b"")}
    new_ids = [{old: hashlib.shake_128(b"%d" % build + old).digest(len(old)) for old in originals}
               for build in range(builds)]
    copies = {new: files[old].replace(old, new) for ids in new_ids for old, new in ids.items()}
    return [body | {"binaries": [[row[0], ids.get(row[1], row[1]), *row[2:]]
                                 for row in body["binaries"]]}
            for body in bodies for ids in new_ids], files | copies


def _binaries(bench: Bench) -> Detail:
    gathered, name = corpus.gather(bench), bench.workloads[0]
    sizes, runs = [], []
    for builds in (1, 10):
        bodies, files = _rebuilt(gathered.batches[name], gathered.files, builds)
        sizes.append(len(files) - len(gathered.files))
        runs.append(functools.partial(_replay, bench, *split(bodies), files, [name]))
    return _compare(bench, "binaries", sizes, runs)


def tenfold(bench: Bench) -> Results:
    yield from _samples_and_database(bench)
    yield _hosts(bench)
    yield _processes(bench)
    yield _binaries(bench)
    counts = [footprint.PROCESSES // 10, footprint.PROCESSES]
    yield _line("processes, for the agent", counts,
                [footprint.measure(bench, count).peak_mib for count in counts])
