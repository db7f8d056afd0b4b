"""What sampling at the defaults takes from Java and Node programs with deep stacks.

The method is that of slowdown.py. The programs do what gaps.c does, beneath DEPTH different
functions.
"""

import contextlib
from pathlib import Path
from statistics import median

import slowdown
from bench import Bench, Detail, Figure, Results, require
from harness import AGENT, Collector, Process, agent_summary, run, runtime_program
from usage import MICRO

DEPTH = 60
WARM_UP_TURNS = 40
MODES = ["auto", "none"]  # The values of --runtimes: what is measured, and then its peer.

JAVA = """public class Deep {
    static double level0(long duration) {
        long start = System.nanoTime(), last = start, stolen = 0;
        while (last - start < duration) {
            long now = System.nanoTime();
            stolen += now - last > 1000 ? now - last : 0;
            last = now;
        }
        return (double)stolen / (last - start);
    }
    LEVELS
    public static void main(String[] arguments) {
        for (java.util.Scanner in = new java.util.Scanner(System.in); in.hasNextLong();)
            System.out.println(levelDEPTH(in.nextLong()));
    }
}
"""
JAVASCRIPT = """function level0(duration) {
    const start = performance.now();
    let last = start, stolen = 0;
    while (last - start < duration / 1e6) {
        const now = performance.now();
        stolen += now - last > 0.001 ? now - last : 0;
        last = now;
    }
    return stolen / (last - start);
}
LEVELS
require("readline").createInterface(process.stdin).on("line", ns => console.log(levelDEPTH(+ns)));
"""


def _write(path: Path, template: str, level: str) -> Path:
    levels = "\n".join(level % (number + 1, number) for number in range(DEPTH))
    path.write_text(template.replace("LEVELS", levels).replace("DEPTH", str(DEPTH)))
    return path


def _java(directory: Path) -> list[object]:
    run(runtime_program("javac"), _write(
        directory / "Deep.java", JAVA, "static double level%d(long ns) { return level%d(ns); }"))
    return [runtime_program("java"), "-XX:-UsePerfData", "-cp", directory, "Deep"]


def _node(directory: Path) -> list[object]:
    return [runtime_program("node"), _write(
        directory / "deep.js", JAVASCRIPT, "function level%d(ns) { return level%d(ns); }")]


def _measure(bench: Bench, name: str, directory: Path, command: list[object]) -> Results:
    with contextlib.ExitStack() as stack:
        alone, *sampled = spinners = [slowdown.Spinner(stack, *command) for _ in range(3)]
        runs = []
        for mode, spinner in zip(MODES, sampled):
            collector = stack.enter_context(Collector(directory / mode))
            agent = stack.enter_context(Process(AGENT, "--collector", collector.address,
                                                "--runtimes", mode, "-p", spinner.pid))
            agent.wait_for_log("sampling")
            slowdown.keep_off_the_spinners_core(agent)
            runs.append((mode, spinner, collector, agent))
        turns = [{spinner: spinner.take_turn() for spinner in spinners}
                 for _ in range(WARM_UP_TURNS + slowdown.TURNS_A_REPEAT * bench.repeats)]
        totals = []
        for mode, spinner, collector, agent in runs:
            extra = [turn[spinner] - turn[alone] for turn in turns[WARM_UP_TURNS:]]
            own = slowdown.own_percent(spinner, agent)
            totals.append([interrupts + own for interrupts in extra])
            samples = agent_summary(agent.stop()).samples
            collector.settle()
            deep = collector.store.count(f"folded LIKE '%level{DEPTH};%level0%'")
            require(deep >= 0.8 * samples if mode == "auto" else deep == 0,
                    f"{deep} of {samples} stacks have {name}'s frames with --runtimes {mode}")
            yield Detail("Slowdown at 19 Hz, in parts", {
                "on": name, "`--runtimes`": mode,
                "interrupts, %": f"{median(extra):.3f} ± {slowdown.median_error(extra):.3f}",
                "that is, µs a sample": median(extra) / 100 * MICRO / slowdown.DEFAULT_HZ,
                "agent's CPU, %": own})
    yield Figure("slowdown at the defaults, against `--runtimes none`", f"{name}, {DEPTH} frames",
                 "%", *totals, must=0.5, aim=0.2, is_limit=True)


def java_and_node(bench: Bench) -> Results:
    for name, build in ("Java", _java), ("Node", _node):
        with bench.directory() as directory:
            yield from _measure(bench, name, directory, build(directory))
