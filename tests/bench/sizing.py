"""Works out the sizing guide from what the rows measured."""

from statistics import mean

from report import number, table

HZ, DAY_S = 19, 86_400
FINE_DAYS, RETENTION_DAYS = 1, 30  # The collector's default --rollup and --retention.
LOAD = 0.5  # The rest is for queries, rollups, expiry and catching up.
WORKER_CORES = 8
FLEETS = [(1, 1), (10, 4), (100, 8), (1000, 8), (1000, 32)]  # Hosts, and busy cores on each.
NEEDED = ["wire_bytes", "collector_us", "writer_us",
          "known_bytes", "known_rolled_up_bytes", "new_bytes", "new_rolled_up_bytes"]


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
    if not all(name in facts for name in NEEDED):
        return ""
    wire, collector_us, writer_us, *disk = (mean(facts[name].values()) for name in NEEDED)
    disk_cases = disk[:2], disk[2:]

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
        first_day = [daily * fine for fine, _ in disk_cases]
        kept = [daily * (FINE_DAYS * fine + (RETENTION_DAYS - FINE_DAYS) * rolled_up)
                for fine, rolled_up in disk_cases]
        fleets.append({
            "hosts": hosts, "busy cores each": busy_cores, "samples a second": rate,
            "collector's cores in use": f"{max(rate * collector_us / 1e6, 0.01):.2f}",
            "network a day": _size(daily * wire),
            "disk, first day": " to ".join(map(_size, first_day)),
            f"disk, {RETENTION_DAYS} days": " to ".join(map(_size, kept))})
    return f"{table(capacities)}\n{table(fleets)}"
