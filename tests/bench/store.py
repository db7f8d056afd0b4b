"""Today's store beside release 1's, on the same samples."""

import contextlib
import json
import math
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import corpus
import ingest
import setup
import splicing
import workloads
from bench import Bench, Detail, Figure, Results, require
from disk import closed_bytes
from harness import BUILD, ROOT, Collector, Store, run
from queries import selections
from replay import IN_FLIGHT, KEEP_ALL, feeding
from usage import own_cpu_s, run_for_cost

ROWS, QUICK_ROWS = 1_000_000, 20_000
STACKS, QUICK_STACKS = 100_000, 3_000
HOT_QUERIES = [f"{view}{condition} LIMIT 10" for view in ("hot_stacks", "hot_functions")
               for condition in ("", " WHERE event = 'cpu-clock'")]
REPEATING_S = 0.5  # A query is repeated while its runs have taken less than this for each repeat.
MAX_RUNS = 25
PEER_LIMIT_S = 5  # Release 1 takes minutes for each hot_ query at ten times the stacks.
FLAT = 1.25
WRITER = "writer's CPU a sample, against release 1"


class Pair(NamedTuple):
    """One thing for each release."""
    today: object
    released: object


def _builds() -> Pair:
    return Pair(BUILD, Path(os.environ[setup.RELEASE_1_VARIABLE]))


@contextlib.contextmanager
def _stores(bench: Bench) -> Iterator[Pair]:
    with bench.directory() as directory:
        yield Pair(*(Store(directory / name, build)
                     for name, build in _builds()._asdict().items()))


def _replay(bench: Bench, names: list[str], bodies: list[dict], in_flight: int) -> list[Pair]:
    """Gives the databases' bytes, and the writers' microseconds a sample."""
    gathered, results = corpus.gather(bench), []
    with _stores(bench) as stores:
        for store, build in zip(stores, _builds()):
            with feeding(store.path, gathered.bucket_s, build=build) as feeder:
                feeder.supply(bodies, gathered.files)
                load = feeder.send([body | {"losses": []} for body in bodies], in_flight)
            results.append((closed_bytes(store.path), load.writer_us))
            if in_flight == 1:
                workloads.check_stacks(store, names, corpus.count(bodies))
    return [Pair(*values) for values in zip(*results)]


def _workloads(bench: Bench) -> Results:
    sizes, costs = [], []
    for name, bodies in corpus.gather(bench).batches.items():
        size, cost = _replay(bench, [name], bodies, in_flight=1)
        sizes.append(size)
        costs.append(cost)
        samples = corpus.count(bodies)
        yield Detail("The store beside release 1's", {
            "on": name, "bytes a sample": size.today / samples,
            "release 1's": size.released / samples,
            "writer's µs a sample, one batch at a time": cost.today,
            "release 1's writer": cost.released})
    yield Figure("disk, against release 1", "the workloads, summed", "MB",
                 *([sum(each) / 1e6] for each in zip(*sizes)), must=3, aim=6)
    yield Figure(WRITER, "the workloads, one batch at a time", "µs",
                 *([mean(each)] for each in zip(*costs)), must=1, aim=2)
    costs = [_replay(bench, bench.workloads, ingest.mixed(bench), IN_FLIGHT)[1]
             for _ in range(bench.repeats)]
    yield Figure(WRITER, "the workloads at once", "µs", *map(list, zip(*costs)), must=1, aim=2)


def _grow(stores: Pair, fleet: splicing.Fleet, parts: Iterable[list[dict]]) -> Pair:
    """Sends each part to one release and then to the other. Gives the writers' µs a sample."""
    with contextlib.ExitStack() as stack:
        feeders = [stack.enter_context(feeding(store.path, splicing.BATCH_S, build=build))
                   for store, build in zip(stores, _builds())]
        for feeder in feeders:
            fleet.supply(feeder)
        costs = [[splicing.send(feeder, bodies).writer_us for feeder in feeders]
                 for bodies in parts]
    return Pair(*map(mean, zip(*costs)))


def _timed(bench: Bench, *argv: object) -> tuple[list[float], str]:
    """The CPU seconds of each run, and the output. A slow command runs once, a quick one often."""
    output, seconds = bench.scratch / "output", []
    while sum(seconds) < REPEATING_S * bench.repeats and len(seconds) < MAX_RUNS:
        seconds.append(run_for_cost(*argv, stdout=output).cpu_s)
    return seconds, output.read_text(errors="replace")


def _shell(store: Store, command: str) -> list[object]:
    return ["sqlite3", "-readonly", "-bail", "-json", store.database, command]


def _agree(today: list[dict], released: list[dict]) -> bool:
    """Compares the released columns. A sum in another order may round to the next hundredth."""
    def is_same(new: object, old: object) -> bool:
        return new == old or (isinstance(new, float) and isinstance(old, float)
                              and math.isclose(new, old, abs_tol=0.011))

    return len(today) == len(released) and all(
        is_same(new.get(column), value) for new, old in zip(today, released)
        for column, value in old.items() if column != "last_error")  # That is text for people.


def _require_agreement(what: str, outputs: Iterable[str]) -> None:
    rows = Pair(*(json.loads(output or "[]") for output in outputs))
    require(rows.released, f"{what} gave no rows")
    require(_agree(*rows), f"the releases differ on {what}:\n{rows.today}\n{rows.released}")


def _without_ties(output: str) -> str:
    """Rows of equal weight may come in any order, so only their weight is compared."""
    rows = json.loads(output)
    column = "weight" if "weight" in rows[0] else "self_weight"
    weights = [row[column] for row in rows]
    return json.dumps([row if weights.count(row[column]) == 1 and row is not rows[-1]
                       else {column: row[column]} for row in rows])


def _totals(store: Store) -> Counter:
    return Counter(store.rows("SELECT event, count(*), sum(count), sum(weight), sum(stack_id) "
                              "FROM samples GROUP BY event"))


def _migration(bench: Bench, released: Store) -> Detail:
    with bench.directory() as directory:
        store = Store(shutil.copytree(released.path, directory / "data"))
        started = time.monotonic()
        with Collector(store.path, *KEEP_ALL) as collector:
            listening_s = time.monotonic() - started
            collector.settle()
            elapsed_s, cpu_s = time.monotonic() - started, own_cpu_s(collector.pid)
        require(_totals(store) == _totals(released), "the migration changed the samples")
        rows = store.value("SELECT count(*) FROM samples")
        return Detail("Migrating from release 1", {
            "rows": rows, "stacks": store.value("SELECT count(*) FROM stacks"),
            "MB before": closed_bytes(released.path) / 1e6, "after": closed_bytes(store.path) / 1e6,
            "seconds until it listens": listening_s, "until `status --wait` returns": elapsed_s,
            "CPU, µs a row": 1e6 * cpu_s / rows})


def _hot_views(bench: Bench) -> Results:
    """The fleet has one event, because the releases order several events differently."""
    stacks = QUICK_STACKS if bench.quick else STACKS
    fleet, smaller_s = splicing.Fleet(bench, splicing.hosts_for(10 * stacks), is_varied=True), {}
    with _stores(bench) as stores:
        _grow(stores, fleet, fleet.until(stacks))
        for query in HOT_QUERIES:
            seconds, outputs = zip(*(_timed(bench, *_shell(store, f"SELECT * FROM {query}"))
                                     for store in stores))
            _require_agreement(query, map(_without_ties, outputs))
            smaller_s[query] = median(seconds[0])
            yield Figure(f"`hot_` views at {stacks:,} stacks, against release 1", f"`{query}`", "s",
                         *seconds, must=100, aim=1000)
        yield _migration(bench, stores.released)

        _grow(stores, fleet, fleet.until(10 * stacks))
        for query in HOT_QUERIES:
            today, released = (_shell(store, f"SELECT * FROM {query}") for store in stores)
            seconds, output = _timed(bench, *today)
            require(len(json.loads(output)) == 10, f"{query} did not give ten rows")
            peer = run_for_cost(*released, cpu_limit_s=PEER_LIMIT_S)
            yield Figure(f"`hot_` views at {10 * stacks:,} stacks, against release 1", f"`{query}`",
                         "s", seconds, [peer.cpu_s], 100, 1000, peer_was_stopped=peer.was_stopped)
            growth = median(seconds) / smaller_s[query]
            yield Detail("The `hot_` views at ten times the stacks", {
                "query": f"`{query}`", f"ms at {stacks:,}": 1e3 * smaller_s[query],
                f"at {10 * stacks:,}": 1e3 * median(seconds),
                "verdict": "flat" if growth <= FLAT else "**slower**"})
        yield _migration(bench, stores.released)


def _fleet(bench: Bench) -> Results:
    rows = QUICK_ROWS if bench.quick else ROWS
    fleet = splicing.Fleet(bench, splicing.hosts_for(rows), has_waits=True)
    with _stores(bench) as stores:
        cost = _grow(stores, fleet, fleet.tenths(rows))
        yield Figure(WRITER, f"a fleet's {rows:,} rows", "µs", [cost.today], [cost.released], 1, 2)

        for released in sorted((_builds().released.parent / "schema/examples").glob("*.sql")):
            texts = ROOT / "schema/examples" / released.name, released
            seconds, outputs = zip(*(_timed(bench, *_shell(store, f".read '{text}'"))
                                     for store, text in zip(stores, texts)))
            _require_agreement(released.name, outputs)
            yield Figure(f"examples over {rows:,} rows, against release 1", released.name, "s",
                         *seconds, must=1, aim=10)

        for case, (filters, _) in selections(rows).items():
            _require_agreement(f"top of {case}", (
                run(store.farstack, "top", "--data", store.path, *filters, "--format=json").stdout
                for store in stores))
            for what, command in ("top", ["top"]), ("flame graph", ["export", "--format=svg"]):
                seconds = [_timed(bench, store.farstack, *command, "--data", store.path,
                                  *filters)[0] for store in stores]
                yield Figure(f"{what} over {rows:,} rows, against release 1", case, "s", *seconds,
                             must=1, aim=1)


def against_release_1(bench: Bench) -> Results:
    yield from _workloads(bench)
    yield from _hot_views(bench)
    yield from _fleet(bench)
