"""The database's growth over ten minutes, and what a rollup leaves of it."""

import time
from pathlib import Path

import corpus
import sampling
import workloads
from bench import Bench, Detail, Figure, Results, require
from harness import Collector, Store, wait_for
from replay import feeding

BUCKETS_A_ROLLUP = 30  # Five minutes.


def _closed_bytes(data: Path) -> int:
    return sum(path.stat().st_size for path in data.glob("farstack.db*")
               if not path.name.endswith("-shm"))


def _rolled_up_bytes(store: Store, bucket_s: int) -> int:
    """Free pages aside, which the collector gives back in its own time."""
    width_s = BUCKETS_A_ROLLUP * bucket_s
    with Collector(store.path, "--resolution", f"{bucket_s}s", "--rollup", f"{width_s}s:10m"):
        wait_for(lambda: store.value("SELECT min(duration) FROM samples") == width_s, "the rollup")
    return store.value("SELECT (page_count - freelist_count) * page_size "
                       "FROM pragma_page_count, pragma_freelist_count, pragma_page_size")


def disk_bytes(bench: Bench) -> Results:
    gathered = corpus.gather(bench)
    hours_ago = (int(time.time()) // 3600 - 2) * 3600
    for name, bodies in gathered.batches.items():
        bodies = [body | {"start": body["start"] - bodies[0]["start"] + hours_ago, "losses": []}
                  for body in bodies]
        samples = corpus.count(bodies)
        with bench.directory() as directory:
            store = Store(directory / "data")
            with feeding(store.path, gathered.bucket_s):
                pass
            empty = _closed_bytes(store.path)
            with feeding(store.path, gathered.bucket_s) as feeder:
                feeder.supply(bodies, gathered.files)
                feeder.send(bodies, in_flight=1)
            whole = workloads.check_stacks(store, [name], samples)
            full = _closed_bytes(store.path)
            rolled_up = _rolled_up_bytes(store, gathered.bucket_s)
            require(store.count() == samples, "the rollup changed the number of samples")
            binaries = sum(path.stat().st_size for path in store.path.glob("debuginfo/**/*")
                           if path.is_file())
        bench.record_fact("disk_bytes", name, (full - empty) / samples)
        bench.record_fact("rolled_up_bytes", name, (rolled_up - empty) / samples)
        yield Figure("disk a sample after ten minutes, against `perf record -z3`", name, "B",
                     [full / samples], [sampling.compare(bench, name).perf_bytes], must=5, aim=25)
        yield Detail("Disk", {
            "on": name, "samples": samples, "whole stacks, %": whole, "database, MB": full / 1e6,
            "rolled up to five minutes, MB": rolled_up / 1e6, "binaries, MB": binaries / 1e6})
