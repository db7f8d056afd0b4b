"""Reports over a fleet's database, beside a plain GROUP BY over the same rows."""

import json
from pathlib import Path

import workloads
from bench import Bench, Detail, Figure, Results, require
from harness import BUILD, FARSTACK, Collector, Process, Store, farstack, run, wait_for
from usage import run_for_cost

START = 1_700_000_000  # Of the samples that store_bench makes.
ROWS, QUICK_ROWS = 10_000_000, 1_000_000
RECORDED_SAMPLES = 40_000
RECORDING_HZ = 9999


def record_workloads(bench: Bench, data: Path) -> None:
    with Collector(data) as collector:
        for name in bench.workloads:
            with workloads.started(bench, name) as workload, Process(*collector.agent_argv(
                    "-F", RECORDING_HZ, "--host", name, "--label", f"workload={name}",
                    "--flush-interval", "1s", "-p", workload.pid)) as agent:
                workload.begin()
                wait_for(lambda: collector.store.rows(
                    "SELECT 1 FROM hosts WHERE host = ? AND sampled - lost >= ?",
                    name, RECORDED_SAMPLES // (10 if bench.quick else 1)), name)
                agent.stop()
        collector.settle()


def grow_fleet(bench: Bench, data: Path, rows: int) -> dict[str, object]:
    """Fills the directory with so many rows from 1,000 hosts, and says what the writer took."""
    record_workloads(bench, data)
    return json.loads(run(BUILD / "bench/store_bench", data, rows).stdout)


def selections(rows: int) -> dict[str, tuple[list[str], str]]:
    """For each case, its filter and the same in SQL. service0 and host0 run the first by name."""
    half = START + rows // 100_000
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
        grown = grow_fleet(bench, store.path, rows)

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

        first, *_, last = grown["writer_us_by_tenth"]
        yield Detail("The database of the queries", {
            "samples": grown["samples"], "stacks": store.value("SELECT count(*) FROM stacks"),
            "bytes a sample": store.database.stat().st_size / grown["samples"],
            "writer's µs a sample, first tenth": first, "last tenth": last})
