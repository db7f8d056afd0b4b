"""Works out the sizing guide from what the rows measured."""

from itertools import pairwise
from statistics import mean

from report import number, table

HZ, DAY_S = 19, 86_400
FINE_DAYS, RETENTION_DAYS = 1, 30  # The collector's default --rollup and --retention.
# The ages in days at which a new installation's hourly buckets, and each of its factors, begin.
HOURLY_DAYS, THINNING = 2, {10: 1, 100: 2, 1000: 3, 10_000: 7}
ROLLUP = f"5m:{FINE_DAYS}d,1h:{HOURLY_DAYS}d"
THIN = ",".join(f"{factor}:{days}d" for factor, days in THINNING.items())
LOAD = 0.5  # The rest is for queries, rollups, expiry and catching up.
WORKER_CORES = 8
FLEETS = [(1, 1), (10, 4), (100, 8), (1000, 8), (1000, 32)]  # Hosts, and busy cores on each.
# For each column, how many days of samples are held at each of the stages that disk.py measures.
DISK_COLUMNS = {
    "disk, first day": {"fresh": 1},
    f"{RETENTION_DAYS} days, thinned": {"fresh": FINE_DAYS} | {
        f"thinned by {factor}": end - start for factor, (start, end)
        in zip(THINNING, pairwise([*THINNING.values(), RETENTION_DAYS]))},
    f"{RETENTION_DAYS} days, not thinned": {"fresh": FINE_DAYS,
                                            "rolled up": RETENTION_DAYS - FINE_DAYS}}
COSTS = ["wire_bytes", "collector_us", "writer_us"]


def _size(count: float) -> str:
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 1000:
            break
    return f"{number(count)} {unit}"


def _rounded(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def guide(facts: dict[str, dict[str, float]]) -> str:
    """Empty unless the rows that it needs were run."""
    if not all(name in facts for name in [*COSTS, "bytes, known, fresh"]):
        return ""
    means = {name: mean(values.values()) for name, values in facts.items()}
    wire, collector_us, writer_us = (means[name] for name in COSTS)

    def disk(daily_samples: float, days_by_stage: dict[str, int]) -> str:
        return " to ".join(
            _size(daily_samples * sum(days * means[f"bytes, {stacks}, {stage}"]
                                      for stage, days in days_by_stage.items()))
            for stacks in ("known", "new"))

    capacities = []
    for cores in (1, 2, WORKER_CORES):
        rate = LOAD * 1e6 / max(collector_us / cores, writer_us)
        capacities.append({
            "collector's cores": cores, "samples a second": _rounded(rate),
            "hosts with 8 busy cores": _rounded(rate / HZ / 8),
            "with 32": _rounded(rate / HZ / 32),
            "bound by": "the writer" if writer_us > collector_us / cores else "its cores"})

    fleets = []
    for hosts, busy_cores in FLEETS:
        rate = hosts * busy_cores * HZ
        daily = rate * DAY_S
        fleets.append({
            "hosts": hosts, "busy cores each": busy_cores, "samples a second": rate,
            "collector's cores in use": f"{max(rate * collector_us / 1e6, 0.01):.2f}",
            "network a day": _size(daily * wire),
            **{column: disk(daily, days) for column, days in DISK_COLUMNS.items()}})
    return f"{table(capacities)}\n{table(fleets)}"
