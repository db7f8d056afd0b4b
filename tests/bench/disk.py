"""The database's growth over ten minutes, and what a rollup leaves of it."""

import time
from pathlib import Path

import corpus
import sampling
import workloads
from bench import Bench, Detail, Figure, Results
from harness import Collector, Store, wait_for
from replay import feeding

BUCKETS_A_ROLLUP = 30  # Five minutes.


def _closed_bytes(data: Path) -> int:
    return sum(path.stat().st_size for path in data.glob("farstack.db*")
               if not path.name.endswith("-shm"))


def _used_bytes(store: Store) -> int:
    """Free pages aside, which the collector gives back in its own time."""
    return store.value("SELECT (page_count - freelist_count) * page_size "
                       "FROM pragma_page_count, pragma_freelist_count, pragma_page_size")


def _store(store: Store, gathered: corpus.Corpus, name: str, hours_ago: int) -> None:
    bodies = gathered.batches[name]
    shift_s = (int(time.time()) // 3600 - hours_ago) * 3600 - bodies[0]["start"]
    bodies = [body | {"start": body["start"] + shift_s, "losses": []} for body in bodies]
    with feeding(store.path, gathered.bucket_s) as feeder:
        feeder.supply(bodies, gathered.files)
        feeder.send(bodies, in_flight=1)


def _roll_up(store: Store, bucket_s: int) -> None:
    width_s = BUCKETS_A_ROLLUP * bucket_s
    with Collector(store.path, "--resolution", f"{bucket_s}s", "--rollup", f"{width_s}s:10m"):
        wait_for(lambda: store.value("SELECT min(duration) FROM samples") == width_s, "the rollup")


def disk_bytes(bench: Bench) -> Results:
    gathered = corpus.gather(bench)
    for name, bodies in gathered.batches.items():
        samples, growth = corpus.count(bodies), {}
        with bench.directory() as directory:
            store = Store(directory / "data")
            with feeding(store.path, gathered.bucket_s):
                pass
            # The second round is the best case: the same samples later, with every stack known.
            for rounds, stacks in enumerate(("new", "known"), start=1):
                before = _used_bytes(store)
                _store(store, gathered, name, hours_ago=6 - 2 * rounds)
                if rounds == 1:
                    after_ten_minutes = _closed_bytes(store.path)
                growth[f"{stacks}_bytes"] = (_used_bytes(store) - before) / samples
                _roll_up(store, gathered.bucket_s)
                growth[f"{stacks}_rolled_up_bytes"] = (_used_bytes(store) - before) / samples
                workloads.check_stacks(store, [name], rounds * samples)
            binaries = sum(path.stat().st_size for path in store.path.glob("debuginfo/**/*")
                           if path.is_file())
        for fact, value in growth.items():
            bench.record_fact(fact, name, value)
        yield Figure("disk a sample after ten minutes, against `perf record -z3`", name, "B",
                     [after_ten_minutes / samples], [sampling.compare(bench, name).perf_bytes],
                     must=5, aim=25)
        columns = ["first ten minutes", "those, rolled up", "with known stacks", "these, rolled up"]
        yield Detail("The database's growth, in bytes a sample",
                     {"on": name, "samples": samples, **dict(zip(columns, growth.values())),
                      "binaries, MB": binaries / 1e6})
