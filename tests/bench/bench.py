"""What a row of the benchmark is given, and what it yields."""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(eq=False)  # Hashed by identity, so that rows share work through functools.cache.
class Bench:
    scratch: Path
    workloads: list[str]
    repeats: int
    quick: bool
    real_time: bool
    # For the sizing guide: a value for each workload, under a name that states the unit.
    facts: dict[str, dict[str, float]] = field(default_factory=dict)

    @contextlib.contextmanager
    def directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            Path(name).chmod(0o755)
            yield Path(name)

    def record_fact(self, name: str, workload: str, value: float) -> None:
        self.facts.setdefault(name, {})[workload] = value


@dataclass
class Figure:
    """A line of the main table. Less is better, and each list holds repeated measurements.

    `must` and `aim` are the least ratios of peer to farstack, or with `is_limit` the most that
    farstack may measure. With `is_growth` the ratio is farstack to peer, and they are its most.
    """
    what: str
    case: str
    unit: str
    measured: list[float]
    peer: list[float]
    must: float
    aim: float
    is_limit: bool = False
    is_growth: bool = False
    peer_was_stopped: bool = False  # It would have measured more.

    @property
    def ratio(self) -> float:
        saving = statistics.median(self.peer) / statistics.median(self.measured)
        return 1 / saving if self.is_growth else saving

    def reaches(self, target: float) -> bool:
        if self.is_growth:
            return self.ratio <= target
        return statistics.median(self.measured) <= target if self.is_limit else self.ratio >= target


@dataclass
class Detail:
    """A line of a further table. Lines with one title make one table, and have the same keys."""
    title: str
    cells: dict[str, float | str]


Results = Iterator[Figure | Detail]


def require(condition: object, complaint: str) -> None:
    """Fails the row, so that wrong results yield no figure."""
    if not condition:
        raise RuntimeError(complaint)
