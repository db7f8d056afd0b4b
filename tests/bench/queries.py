"""Reports over a fleet's database, beside a plain GROUP BY over the same rows."""

import json
from pathlib import Path

import corpus
import splicing
from bench import Bench, Detail, Figure, Results, require
from harness import FARSTACK, Store, farstack
from replay import feeding
from splicing import START
from usage import run_for_cost

ROWS, QUICK_ROWS = 10_000_000, 1_000_000


def grow_fleet(bench: Bench, data: Path, rows: int) -> tuple[int, list[float]]:
    """Stores so many rows from a fleet.

    Returns the number of samples, and the writer's microseconds a sample in each tenth.
    """
    fleet, samples, writer_us = splicing.Fleet(bench, splicing.hosts_for(rows)), 0, []
    with feeding(data, splicing.BATCH_S) as feeder:
        fleet.supply(feeder)
        for bodies in fleet.tenths(rows):
            samples += corpus.count(bodies)
            writer_us.append(splicing.send(feeder, bodies).writer_us)
    return samples, writer_us


def selections(rows: int) -> dict[str, tuple[list[str], str]]:
    """For each case, its filter and the same in SQL. service0 and host0 run the first by name."""
    half = START + splicing.seconds_for(rows) // 2
    return {
        "whole": ([], "1"),
        "half the time": ([f"--until={half}"], f"time < {half}"),
        "a label of a third": (["--label=zone=a"], "labels ->> 'zone' = 'a'"),
        "a service": (["--service=service0"], "service = 'service0'"),
        "one host": (["--host=host0"], "host = 'host0'"),
    }


def fleet_queries(bench: Bench) -> Results:
    rows = QUICK_ROWS if bench.quick else ROWS
    with bench.directory() as directory:
        store, output = Store(directory / "data"), directory / "output"
        samples, (first, *_, last) = grow_fleet(bench, store.path, rows)

        def seconds(*argv: object) -> list[float]:
            return [run_for_cost(*argv, stdout=output).cpu_s for _ in range(bench.repeats)]

        for case, (filters, condition) in selections(rows).items():
            peer = seconds("sqlite3", "-readonly", store.database,
                           "SELECT sum(weight) FROM (SELECT sum(weight) AS weight FROM samples "
                           f"WHERE {condition} GROUP BY stack_id)")
            top = farstack("top", "--data", store.path, *filters, "--format=json")
            ranked = json.loads(top.stdout)
            require(sum(row["self_weight"] for row in ranked) == int(output.read_text()),
                    f"top and SQL differ on {case}")
            for what, command in ("top", ["top"]), ("flame graph", ["export", "--format=svg"]):
                measured = seconds(FARSTACK, *command, "--data", store.path, *filters)
                yield Figure(f"{what} over {rows:,} rows", case, "s", measured, peer, 10, 50)

        yield Detail("The database of the queries", {
            "samples": samples, "stacks": store.value("SELECT count(*) FROM stacks"),
            "bytes a sample": store.database.stat().st_size / samples,
            "writer's µs a sample, first tenth": first, "last tenth": last})
