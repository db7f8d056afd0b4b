"""What Python's frames cost, on a Django site. The peers sample the same process at once."""

import contextlib
import re
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple

import footprint
import slowdown
from bench import Bench, Detail, Figure, Results, require
from disk import used_bytes
from harness import AGENT, Collector, Process, Store, agent_summary, compile_program, wait_for
from sampling import FLUSH_INTERVAL_S
from setup import find_peer
from tap import tapping
from usage import MICRO, own_cpu_s
from workloads import DJANGO

DEFAULT_HZ, HIGH_HZ = 19, 499
MODES = ["auto", "none"]  # The values of --runtimes: what is measured, and then its peer.
# Ten minutes at 19 and 99 Hz are gathered in one, as in corpus.py.
DISK_RATES, DISK_BATCHES, QUICK_DISK_BATCHES, SPEED_UP = [19, 99], 60, 12, 10


class Costs(NamedTuple):
    """An agent's. The lists have a value a sample for each batch."""
    wire_bytes: list[float]
    cpu_us: list[float]
    batch_samples: float
    python_frames: float


@contextlib.contextmanager
def _site() -> Iterator[int]:
    with Process(*DJANGO) as site:
        site.wait_for_log("ready")
        yield site.pid


def _check_stacks(store: Store, samples: int, mode: str) -> float:
    """Requires whole stacks, with Python's frames or without. Returns their mean number."""
    require(store.count() >= 0.95 * samples, f"{store.count()} of {samples} samples were stored")
    whole = store.count("ending IN ('complete', 'stitched')")
    require(whole >= 0.95 * store.count(), f"only {whole} of {samples} stacks are whole")
    rooted = store.count("folded LIKE '%;<module>;%main;%Client.get;%'")
    require(rooted >= 0.95 * store.count() if mode == "auto" else rooted == 0,
            f"{rooted} of {samples} stacks have Python's frames with --runtimes {mode}")
    return store.value("SELECT total(count) FROM samples JOIN stack_frames USING (stack_id) "
                       "WHERE language = 'python'") / store.count()


def _agent_costs(bench: Bench, pid: int, hz: int, mode: str) -> Costs:
    with (bench.directory() as directory, Collector(directory / "data") as collector,
          tapping(collector.address) as tap,
          Process(AGENT, "--collector", tap.address, "-F", hz, "--runtimes", mode,
                  "-p", pid) as agent):
        batches, cpu_us, last_s = [], [], None
        while len(batches) < bench.repeats:
            batch, now_s = tap.next_batch(agent), own_cpu_s(agent.pid)
            # The first batches are short. At the high rate a batch is full before its time is up.
            if batch.time_s - tap.batches[0].time_s > FLUSH_INTERVAL_S and not batch.follows_upload:
                batches.append(batch)
                cpu_us.append(MICRO * (now_s - last_s) / batch.samples)
            last_s = now_s
        samples = agent_summary(agent.stop()).samples
        collector.settle()
        return Costs([batch.wire_bytes / batch.samples for batch in batches], cpu_us,
                     median(batch.samples for batch in batches),
                     _check_stacks(collector.store, samples, mode))


@contextlib.contextmanager
def _py_spy(bench: Bench, pid: int, hz: int, cpu_us: list[float]) -> Iterator[None]:
    """Appends its CPU time a sample, without its start and the writing of its output."""
    with (bench.directory() as directory,
          Process(find_peer("py-spy"), "record", "--nonblocking", "--rate", hz, "--format", "raw",
                  "--output", directory / "stacks", "--pid", pid) as peer):
        wait_for(lambda: "Sampling" in peer.stdout or peer.returncode is not None, "py-spy")
        start_s = own_cpu_s(peer.pid)
        yield
        used_s = own_cpu_s(peer.pid) - start_s
        peer.send_signal(signal.SIGINT)
        counts = re.search(r"Samples: (\d+) Errors: (\d+)", peer.wait().stdout)
        require(counts, f"py-spy failed: {peer}")
        cpu_us.append(MICRO * used_s / (int(counts[1]) + int(counts[2])))


def _sampling(bench: Bench) -> tuple[dict[tuple[int, str], Costs], dict[int, list[float]]]:
    """Returns the agents' costs by rate and mode, and py-spy's CPU time by rate."""
    py_spy_us = {DEFAULT_HZ: [], HIGH_HZ: []}
    with _site() as pid, contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        if find_peer("py-spy"):
            for hz, cpu_us in py_spy_us.items():
                stack.enter_context(_py_spy(bench, pid, hz, cpu_us))
        runs = {(hz, mode): pool.submit(_agent_costs, bench, pid, hz, mode)
                for hz in py_spy_us for mode in MODES}
        return {key: run.result() for key, run in runs.items()}, py_spy_us


def _disk_bytes(bench: Bench, pid: int, hz: int, mode: str) -> float:
    """The growth of a new database, for each sample."""
    with (bench.directory() as directory,
          Collector(directory / "data", "--resolution", "1s") as collector):
        empty_bytes = used_bytes(collector.store)
        with Process(*collector.agent_argv("-F", SPEED_UP * hz, "--flush-interval", "1s",
                                           "--runtimes", mode, "-p", pid)) as agent:
            agent.wait_for_log("sampling")
            until_s = own_cpu_s(pid) + (QUICK_DISK_BATCHES if bench.quick else DISK_BATCHES)
            while own_cpu_s(pid) < until_s and agent.returncode is None:
                time.sleep(0.1)
            samples = agent_summary(agent.stop()).samples
        collector.settle()
        _check_stacks(collector.store, samples, mode)
        return (used_bytes(collector.store) - empty_bytes) / collector.store.count()


def _disk(bench: Bench) -> dict[tuple[int, str], float]:
    with _site() as pid, ThreadPoolExecutor(4) as pool:
        runs = {(hz, mode): pool.submit(_disk_bytes, bench, pid, hz, mode)
                for hz in DISK_RATES for mode in MODES}
        return {key: run.result() for key, run in runs.items()}


def _interrupts(bench: Bench) -> tuple[dict[str, list[float]], float]:
    """Returns the percentages that samples take, by mode, and the depth of the Python stack."""
    with bench.directory() as directory, contextlib.ExitStack() as stack:
        library = compile_program(Path(__file__).with_name("gaps.c"), directory / "gaps.so",
                                  "-shared", "-fPIC")
        alone, *sampled = spinners = [slowdown.Spinner(stack, *DJANGO, library) for _ in range(3)]
        for spinner in spinners:
            spinner.take_turn()  # Waits for the site to start.
        agents = []
        for mode, spinner in zip(MODES, sampled):
            collector = stack.enter_context(Collector(directory / mode))
            agent = stack.enter_context(Process(AGENT, "--collector", collector.address,
                                                "--runtimes", mode, "-p", spinner.pid))
            agent.wait_for_log("sampling")
            slowdown.keep_off_the_spinners_core(agent)
            agents.append((collector, agent))
        turns = [{spinner: spinner.take_turn() for spinner in spinners}
                 for _ in range(slowdown.TURNS_A_REPEAT * bench.repeats)]
        depths = []
        for mode, (collector, agent) in zip(MODES, agents):
            samples = agent_summary(agent.stop()).samples
            require(samples >= 0.9 * len(turns), f"{len(turns)} turns had {samples} samples")
            collector.settle()
            depths.append(_check_stacks(collector.store, samples, mode))
        return {mode: [turn[spinner] - turn[alone] for turn in turns]
                for mode, spinner in zip(MODES, sampled)}, depths[0]


def _slowdown(bench: Bench, costs: dict[tuple[int, str], Costs]) -> Results:
    interrupts, depth = _interrupts(bench)
    own = {mode: 100 * median(costs[DEFAULT_HZ, mode].cpu_us) * DEFAULT_HZ / MICRO
           for mode in MODES}
    yield Figure("slowdown at the defaults, against `--runtimes none`", "Django", "%",
                 *([extra + own[mode] for extra in interrupts[mode]] for mode in MODES),
                 must=0.5, aim=0.2, is_limit=True)
    for mode, extra in interrupts.items():
        yield Detail("Django's slowdown at 19 Hz", {
            "`--runtimes`": mode, "Python frames": depth * (mode == "auto"),
            "interrupts, %": f"{median(extra):.3f} ± {slowdown.median_error(extra):.3f}",
            "that is, µs a sample": median(extra) / 100 * MICRO / DEFAULT_HZ,
            "agent's CPU, %": own[mode]})


def _memory(bench: Bench) -> Results:
    ours, native = (footprint.measure(bench, footprint.PROCESSES, mode == "auto") for mode in MODES)
    interpreters = footprint.PROCESSES // len(footprint.SPINNERS)
    require(ours.python_processes >= 0.95 * interpreters,
            f"only {ours.python_processes} processes have Python's frames")
    yield Figure("agent's peak memory, against `--runtimes none`",
                 f"{footprint.PROCESSES} processes, {interpreters} of them Python", "MiB",
                 [ours.peak_mib], [native.peak_mib], must=16, aim=10, is_limit=True)
    yield Detail("The agent's memory with interpreters", {
        "processes with Python's frames": ours.python_processes, "peak, MiB": ours.peak_mib,
        "of that not files, MiB": ours.anonymous_mib, "BPF, in the kernel, MiB": ours.bpf_mib})


def python_frames(bench: Bench) -> Results:
    costs, py_spy_us = _sampling(bench)
    yield from _slowdown(bench, costs)
    for hz, peer_us in py_spy_us.items():
        if peer_us:
            yield Figure("agent's CPU a sample, against `py-spy record --nonblocking`", f"{hz} Hz",
                         "µs", costs[hz, "auto"].cpu_us, peer_us, must=2, aim=10)
    yield from _memory(bench)
    for hz in py_spy_us:
        ours, native = (costs[hz, mode] for mode in MODES)
        yield Figure("wire bytes a sample, against `--runtimes none`", f"{hz} Hz", "B",
                     ours.wire_bytes, native.wire_bytes, must=2, aim=1.3, is_growth=True)
        yield Detail("Sampling Django", {
            "Hz": hz, "samples a batch": ours.batch_samples,
            "Python frames a sample": ours.python_frames, "agent, µs a sample": median(ours.cpu_us),
            "with `--runtimes none`": median(native.cpu_us),
            "py-spy": median(py_spy_us[hz]) if py_spy_us[hz] else "not installed"})
    disk = _disk(bench)
    for hz in DISK_RATES:
        yield Figure("disk a sample after ten minutes, against `--runtimes none`", f"{hz} Hz", "B",
                     *([disk[hz, mode]] for mode in MODES), must=2, aim=1.3, is_growth=True)
