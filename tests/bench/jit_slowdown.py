"""What sampling at the defaults takes from Java and Node programs with deep stacks.

The method is that of slowdown.py. The programs call gaps.c beneath DEPTH different functions. A
loop of their own could not tell an interrupt from a pause of their runtime.
"""

import contextlib
from pathlib import Path
from statistics import median

import java
import slowdown
from bench import Bench, Detail, Figure, Results, require
from harness import AGENT, Collector, Process, agent_summary, compile_program, run, runtime_program
from tap import Tap, tapping
from usage import MICRO, own_cpu_s

DEPTH = 60
MODES = ["auto", "none"]  # The values of --runtimes: what is measured, and then its peer.

JAVA = """public class Deep {
    static native double level0(long duration);
    LEVELS
    public static void main(String[] arguments) {
        System.load(arguments[0]);
        for (java.util.Scanner in = new java.util.Scanner(System.in); in.hasNextLong();)
            System.out.println(levelDEPTH(in.nextLong()));
    }
}
"""
JAVA_BINDING = """#include <jni.h>
double stolen_share(jlong duration_ns);
jdouble Java_Deep_level0(JNIEnv *env, jclass class, jlong ns) { return stolen_share(ns); }
"""
JAVASCRIPT = """const level0 = require(process.argv[2]);
LEVELS
require("readline").createInterface(process.stdin).on("line", ns => console.log(levelDEPTH(+ns)));
"""
NODE_BINDING = """#include <node_api.h>
double stolen_share(int64_t duration_ns);
static napi_value call(napi_env env, napi_callback_info info)
{
    napi_value value;
    int64_t ns;
    napi_get_cb_info(env, info, &(size_t){1}, &value, NULL, NULL);
    napi_get_value_int64(env, value, &ns);
    napi_create_double(env, stolen_share(ns), &value);
    return value;
}
NAPI_MODULE_INIT() { return napi_create_function(env, "", 0, call, NULL, &exports), exports; }
"""


def _write(path: Path, template: str, level: str) -> Path:
    levels = "\n".join(level % (number + 1, number) for number in range(DEPTH))
    path.write_text(template.replace("LEVELS", levels).replace("DEPTH", str(DEPTH)))
    return path


def _library(path: Path, binding: str, *headers: Path) -> Path:
    path.with_suffix(".c").write_text(binding)
    return compile_program(path.with_suffix(".c"), path, Path(__file__).with_name("gaps.c"),
                           "-shared", "-fPIC", *(f"-I{folder}" for folder in headers))


def _java(directory: Path) -> list[object]:
    run(runtime_program("javac"), _write(
        directory / "Deep.java", JAVA, "static double level%d(long ns) { return level%d(ns); }"))
    headers = Path(java.system_property("java.home")) / "include"
    return [runtime_program("java"), "-XX:-UsePerfData", "-cp", directory, "Deep",
            _library(directory / "gaps.so", JAVA_BINDING, headers, headers / "linux")]


def _node(directory: Path) -> list[object]:
    node = runtime_program("node")
    level = "function level%d(ns) { return level%d(ns); }"
    return [node, _write(directory / "deep.js", JAVASCRIPT, level),
            _library(directory / "gaps.node", NODE_BINDING,
                     node.resolve().parents[1] / "include/node")]


def _steady_percent(spinner: slowdown.Spinner, agent: Process, tap: Tap) -> float:
    """The agent's CPU time from one batch to the next, as a share of the spinner's. It skips those
    in which the agent uploads a binary or the kernel's symbols, which a fleet does only once."""
    def spin_until_next_batch() -> tuple[float, float]:
        count = len(tap.batches)
        while len(tap.batches) == count:
            require(agent.returncode is None, f"the agent failed: {agent}")
            spinner.take_turn()
        return own_cpu_s(agent.pid), own_cpu_s(spinner.pid)

    start = spin_until_next_batch()
    while True:
        end = spin_until_next_batch()
        if not tap.batches[-1].follows_upload:
            return 100 * (end[0] - start[0]) / (end[1] - start[1])
        start = end


def _measure(bench: Bench, name: str, directory: Path, command: list[object]) -> Results:
    with contextlib.ExitStack() as stack:
        alone, *sampled = spinners = [slowdown.Spinner(stack, *command) for _ in range(3)]
        for spinner in spinners:
            spinner.take_turn()  # Waits for the runtime to start.
        runs = []
        for mode, spinner in zip(MODES, sampled):
            collector = stack.enter_context(Collector(directory / mode))
            tap = stack.enter_context(tapping(collector.address))
            agent = stack.enter_context(Process(AGENT, "--collector", tap.address,
                                                "--runtimes", mode, "-p", spinner.pid))
            agent.wait_for_log("sampling")
            slowdown.keep_off_the_spinners_core(agent)
            runs.append((mode, spinner, collector, agent, _steady_percent(spinner, agent, tap)))
        turns = [{spinner: spinner.take_turn() for spinner in spinners}
                 for _ in range(slowdown.TURNS_A_REPEAT * bench.repeats)]
        totals = []
        for mode, spinner, collector, agent, own in runs:
            extra = [turn[spinner] - turn[alone] for turn in turns]
            totals.append([interrupts + own for interrupts in extra])
            samples = agent_summary(agent.stop()).samples
            collector.settle()
            deep = collector.store.count(f"folded LIKE '%level{DEPTH};%level1;%stolen_share%'")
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
