"""The database's growth over ten minutes, and what rollups and thinning leave of it."""

import shutil
import time
from pathlib import Path

import corpus
import sampling
import workloads
from bench import Bench, Detail, Figure, Results, require
from harness import Collector, Store
from replay import feeding
from sizing import HOURLY_DAYS, THINNING
from stepped_clock import SteppedClock

BUCKETS_A_ROLLUP, BUCKETS_AN_HOUR = 30, 360  # The first is five minutes.


def closed_bytes(data: Path) -> int:
    return sum(path.stat().st_size for path in data.glob("farstack.db*")
               if not path.name.endswith("-shm"))


def used_bytes(store: Store) -> int:
    """Free pages aside, which the collector gives back in its own time."""
    return store.value("SELECT (page_count - freelist_count) * page_size "
                       "FROM pragma_page_count, pragma_freelist_count, pragma_page_size")


def _store(store: Store, gathered: corpus.Corpus, name: str, hours_ago: int,
           clock: SteppedClock) -> None:
    bodies = gathered.batches[name]
    shift_s = (int(time.time()) // 3600 - hours_ago) * 3600 - bodies[0]["start"]
    bodies = [body | {"start": body["start"] + shift_s, "losses": []} for body in bodies]
    with feeding(store.path, gathered.bucket_s, env=clock.environment) as feeder:
        feeder.supply(bodies, gathered.files)
        feeder.send(bodies, in_flight=1)


def _age(store: Store, bucket_s: int, clock: SteppedClock, *options: str,
         hourly_after: str | None = None) -> None:
    """Has a collector roll up all the samples, and do what the options ask for."""
    width_s = BUCKETS_A_ROLLUP * bucket_s
    rollups = f"{width_s}s:10m"
    if hourly_after:
        rollups += f",{BUCKETS_AN_HOUR * bucket_s}s:{hourly_after}"
    with Collector(store.path, "--resolution", f"{bucket_s}s", "--rollup", rollups,
                   *options, env=clock.environment) as collector:
        clock.run_upkeep(collector)
        collector.settle()
    require(store.value("SELECT min(duration) FROM samples") >= width_s, "the rollup is unfinished")


def _thinned_bytes(bench: Bench, store: Store, bucket_s: int, hours_ago: int,
                   clock: SteppedClock) -> dict[int, int]:
    """For each factor, the size of a copy in which the samples of that age are thinned."""
    sizes, totals = {}, "SELECT count(*), sum(count) FROM samples"
    with bench.directory() as directory:
        copy = Store(shutil.copytree(store.path, directory / "data"))
        [(rows_before, samples_before)] = copy.rows(totals)
        age = f"{60 * hours_ago - 20}m"
        for factor, days in THINNING.items():
            _age(copy, bucket_s, clock, "--thin", f"{factor}:{age}",
                 hourly_after=age if days >= HOURLY_DAYS else None)
            [(rows, samples)] = copy.rows(totals)
            require(rows < rows_before and samples == samples_before,
                    f"thinning by {factor} left {rows} of {rows_before} rows, and {samples} of "
                    f"{samples_before} samples")
            sizes[factor] = used_bytes(copy)
    return sizes


def disk_bytes(bench: Bench) -> Results:
    gathered = corpus.gather(bench)
    for name, bodies in gathered.batches.items():
        samples = corpus.count(bodies)
        with bench.directory() as directory:
            store, clock = Store(directory / "data"), SteppedClock(directory)
            with feeding(store.path, gathered.bucket_s):
                pass
            # The second round is the best case: the same samples again, with every stack known.
            # It is the older one, so that it can be thinned while the first keeps the stacks.
            for rounds, stacks in enumerate(("new", "known"), start=1):
                before = used_bytes(store)
                _store(store, gathered, name, 2 * rounds, clock)
                if rounds == 1:
                    after_ten_minutes = closed_bytes(store.path)
                growth = {"fresh": used_bytes(store) - before}
                _age(store, gathered.bucket_s, clock)
                growth["rolled up"] = used_bytes(store) - before
                workloads.check_stacks(store, [name], rounds * samples)
                thinned = _thinned_bytes(bench, store, gathered.bucket_s, 2 * rounds, clock)
                for factor, size in thinned.items():
                    # What is left can be less than a page, which the file's size does not show.
                    growth[f"thinned by {factor}"] = max(size - before,
                                                         growth["rolled up"] / factor)
                for stage, size in growth.items():
                    bench.record_fact(f"bytes, {stacks}, {stage}", name, size / samples)
                yield Detail("The database's growth, in bytes a sample", {
                    "on": name, "samples": samples, "stacks": stacks,
                    **{stage: size / samples for stage, size in growth.items()},
                    "binaries, MB": sum(path.stat().st_size for path in
                                        store.path.glob("debuginfo/*")) / 1e6})
        yield Figure("disk a sample after ten minutes, against `perf record -z3`", name, "B",
                     [after_ten_minutes / samples], [sampling.compare(bench, name).perf_bytes],
                     must=5, aim=25)
