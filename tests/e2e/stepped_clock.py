"""Moves a collector's clocks forward, through stepped_clock.c."""

import mmap
import time
from pathlib import Path

from harness import TIMEOUT_S, Process, compile_program

OFFSET, SEEN, IDLE = range(3)  # The fields of `struct shared`.
TICK_S = 0.001


def spin_until(condition, process: Process, what: str) -> None:
    """Like wait_for, for a condition that must be noticed within a millisecond."""
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert process.returncode is None and time.monotonic() < deadline, f"no {what}: {process}"
        time.sleep(TICK_S / 2)


class SteppedClock:
    """A collector that is started with `environment` runs on this clock."""

    def __init__(self, directory: Path):
        library = compile_program(Path(__file__).with_suffix(".c"), directory / "stepped_clock.so",
                                  "-shared", "-fPIC")
        path = directory / "clock"
        path.write_bytes(bytes(mmap.PAGESIZE))
        with path.open("r+b") as file:
            self._shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.environment = {"LD_PRELOAD": str(library), "STEPPED_CLOCK": str(path)}

    def now(self) -> float:
        return time.time() + self._shared[OFFSET] / 1e9

    def step(self, seconds: float) -> None:
        self._shared[OFFSET] += round(seconds * 1e9)

    def wait_for_notice(self, collector: Process) -> None:
        """Waits until the store's writer has seen the last step."""
        spin_until(lambda: self._shared[SEEN] == self._shared[OFFSET], collector, "wake-up")

    @property
    def has_writer_finished(self) -> bool:
        """Whether the store's writer has run out of work since the last step."""
        return self._shared[IDLE] == self._shared[OFFSET]

    def wait_for_writer(self, collector: Process) -> None:
        """Waits until the writer is idle, so that no step falls into work that it times."""
        self.step(TICK_S)
        spin_until(lambda: self.has_writer_finished, collector, "idle writer")

    def run_upkeep(self, collector: Process) -> None:
        """Lets the collector finish what is due, and the sweeps that follow from that."""
        for _ in range(3):
            self.wait_for_writer(collector)
            self.step(60)
        self.wait_for_writer(collector)
