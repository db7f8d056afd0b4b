"""The agent's memory on a host with many processes."""

import contextlib
import functools
import itertools
import re
import signal
import time
from pathlib import Path
from typing import NamedTuple

import perf
import workloads
from bench import Bench, Detail, Figure, Results, require
from harness import Collector, Process, agent_summary, wait_for
from usage import own_cpu_s, status_mib

PROCESSES = 500
OPENTELEMETRY_MIB = 250e6 / 2**20  # The limit that its eBPF agent states for itself.
# So that every process is sampled soon. Fuller batches can only add to the figure.
HZ, TURN_S = 199, 0.02
DJANGO_S = 5
SPINNERS = [
    ["/usr/bin/python3", "-c", "import decimal, sqlite3, ssl\nwhile True: pass"],
    ["bash", "-c", "while :; do :; done"],
    ["perl", "-MPOSIX", "-MSocket", "-e", "1 while 1"],
    ["awk", "BEGIN { while (1); }"],
    ["sh", "-c", "while :; do :; done"],
]


class Footprint(NamedTuple):
    peak_mib: float
    last_mib: float
    anonymous_mib: float
    sampled_processes: int
    bpf_mib: float  # The kernel's memory for the agent's BPF program and its tables.
    python_processes: int  # Those that run Python, and have samples with its frames.


def _give_turn(process: Process) -> None:
    until_s = own_cpu_s(process.pid) + TURN_S
    process.send_signal(signal.SIGCONT)
    while own_cpu_s(process.pid) < until_s:
        require(process.returncode is None, f"ended early: {process}")
        time.sleep(TURN_S / 4)
    process.send_signal(signal.SIGSTOP)


def _rings_mib(pid: int) -> float:
    """As much of them as this kernel counts as resident."""
    maps = Path(f"/proc/{pid}/smaps").read_text()
    return sum(map(int, re.findall(r"(?:\[perf_event\]|bpf-map)$.*?^Rss:\s*(\d+)", maps,
                                   re.M | re.S))) / 1024


def _bpf_mib(pid: int) -> float:
    listings = []
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            listings.append(path.read_text())
    return sum(map(int, re.findall(r"^memlock:\s*(\d+)", "".join(listings), re.M))) / 2**20


@functools.cache
def measure(bench: Bench, count: int, reads_runtimes: bool = False) -> Footprint:
    """A fifth of the processes are older than the agent, which finds them in /proc.

    With `reads_runtimes` there is also a Django site, which has many functions."""
    with (bench.directory() as directory, Collector(directory / "data") as collector,
          contextlib.ExitStack() as stack):
        programs = itertools.cycle(SPINNERS)

        def launch() -> Process:
            process = stack.enter_context(Process(*next(programs)))
            _give_turn(process)
            return process

        older = [launch() for _ in range(count // 5)]
        agent = stack.enter_context(Process(*collector.agent_argv(
            "-F", HZ, *() if reads_runtimes else perf.NATIVE_ONLY)))
        while not collector.store.rows("SELECT 1 FROM hosts"):
            require(agent.returncode is None, f"the agent failed: {agent}")
            time.sleep(0.05)
        newer = [launch() for _ in range(count - len(older))]
        for process in older:
            _give_turn(process)
        if reads_runtimes:
            with Process(*workloads.DJANGO) as site:
                wait_for(lambda: site.returncode is not None or own_cpu_s(site.pid) > DJANGO_S)
                require(site.returncode is None, f"ended early: {site}")

        pids = {process.pid for process in older + newer}
        before_last_batch = collector.store.value("SELECT sampled FROM hosts")
        while collector.store.value("SELECT sampled FROM hosts") == before_last_batch:
            _give_turn(older[0])
        rings_mib, bpf_mib = _rings_mib(agent.pid), _bpf_mib(agent.pid)
        sizes = [status_mib(agent.pid, "VmHWM") - rings_mib,
                 status_mib(agent.pid, "VmRSS") - rings_mib, status_mib(agent.pid, "RssAnon")]

        samples = agent_summary(agent.stop()).samples
        collector.settle()
        require(collector.store.count() == samples, "samples were lost")
        unwound = pids.intersection(collector.store.column(
            "SELECT pid FROM samples JOIN stacks USING (stack_id) WHERE ending = 'complete'"))
        require(len(unwound) >= 0.95 * count, f"only {len(unwound)} processes have whole stacks")
        pythons = {process.pid for process in older + newer if process.argv == SPINNERS[0]}
        with_python = pythons.intersection(collector.store.column(
            "SELECT pid FROM samples JOIN stack_frames USING (stack_id) WHERE language = 'python'"))
        return Footprint(*sizes, len(unwound), bpf_mib, len(with_python))


def agent_memory(bench: Bench) -> Results:
    found = measure(bench, PROCESSES)
    yield Figure("agent's peak memory, against OpenTelemetry's stated limit",
                 f"{PROCESSES} processes", "MiB", [found.peak_mib], [OPENTELEMETRY_MIB],
                 must=16, aim=8, is_limit=True)
    yield Detail("The agent's memory", {
        "processes with whole stacks": found.sampled_processes, "peak, MiB": found.peak_mib,
        "at the end, MiB": found.last_mib, "of that not files, MiB": found.anonymous_mib})
