"""The CPU time and memory of processes. CPU time is user and system time together."""

import contextlib
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench import require

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
MICRO = 1e6


def own_cpu_s(pid: int) -> float:
    """Of all its threads, to the nanosecond. It may have exited, if it is not yet reaped."""
    return time.clock_gettime(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) gives.


def thread_cpu_s(pid: int, name: str) -> float:
    tasks = [task for task in Path(f"/proc/{pid}/task").iterdir()
             if (task / "comm").read_text().strip() == name]
    require(tasks, f"process {pid} has no thread named {name}")
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def family(pid: int) -> list[int]:
    """The process and its descendants."""
    children = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            children += map(int, listing.read_text().split())
    return [pid, *(member for child in children for member in family(child))]


def family_cpu_s(pid: int) -> float:
    """With its descendants, living or reaped."""
    total = 0.0
    for member in family(pid):
        with contextlib.suppress(OSError):  # It has just ended.
            fields = Path(f"/proc/{member}/stat").read_text().rpartition(")")[2].split()
            total += own_cpu_s(member) + (int(fields[13]) + int(fields[14])) / TICKS_PER_S
    return total


def status_mib(pid: int, key: str) -> float:
    """A size from /proc/PID/status. A process that has exited has none."""
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text(), re.M)
    return int(found[1]) / 1024 if found else 0


def family_memory_mib(pid: int, key: str = "VmRSS") -> float:
    return sum(status_mib(member, key) for member in family(pid))


class Cost(NamedTuple):
    cpu_s: float
    wall_s: float
    was_stopped: bool = False


def _stop_at_limit(leader: int, cpu_limit_s: float) -> bool:
    """Waits for the process to end, or kills its group. Returns whether it came to that."""
    with open(os.pidfd_open(leader)) as ended:
        while not select.select([ended], [], [], 0.25)[0]:
            if family_cpu_s(leader) > cpu_limit_s:
                os.killpg(leader, signal.SIGKILL)
                return True
    return False


def run_for_cost(*argv: object, stdout: Path = Path(os.devnull),
                 cpu_limit_s: float | None = None) -> Cost:
    """Runs a command, and counts all its processes. Orphans come to us, as the namespace's init."""
    environment = {name: value for name, value in os.environ.items()
                   if not name.startswith("FARSTACK_")} | {"DEBUGINFOD_URLS": ""}
    with stdout.open("wb") as output, tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.monotonic()
        child = subprocess.Popen([str(word) for word in argv], stdin=subprocess.DEVNULL,
                                 stdout=output, stderr=log, env=environment, start_new_session=True)
        was_stopped = cpu_limit_s is not None and _stop_at_limit(child.pid, cpu_limit_s)
        _, status, used = os.wait4(child.pid, 0)
        wall_s, cpu_s = time.monotonic() - started, used.ru_utime + used.ru_stime
        child.returncode = os.waitstatus_to_exitcode(status)
        with contextlib.suppress(ChildProcessError):
            while True:
                used = os.wait4(-child.pid, 0)[2]
                cpu_s += used.ru_utime + used.ru_stime
        log.seek(0)
        require(child.returncode == 0 or was_stopped,
                f"{argv[0]} ended with {child.returncode}: {log.read(2000)}")
    return Cost(cpu_s, wall_s, was_stopped)
