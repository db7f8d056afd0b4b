"""`top --by activity` and its example query find the time in garbage collection and compilers."""

import json
import re

import pytest

from harness import ROOT, farstack, record
from planted import Module, Planter, jit, kernel, user
from test_examples import ask, pick

RUNTIME = Module("libruntime.so", "symbols")
V8 = "v8::internal::"
FINALIZER = jit("py::Mill.__del__:/srv/mill.py")
# Each row has a thread's name, its stack, and the activity of that.
SAMPLES = [
    ("GC Thread#3", ("start", "unnamed"), "gc"),
    ("C2 CompilerThre", ("start", "unnamed", kernel("fault")), "compiler"),
    ("VM Thread", ("start", "unnamed"), "vm"),
    ("VM Thread", ("VMThread::run", "VM_G1CollectFull::doit", "memset"), "gc"),
    ("java", ("VMThread::run", "VM_ThreadDump::doit"), "vm"),
    ("node", ("main", V8 + "Compiler::Compile", "malloc"), "compiler"),
    ("node", ("main", V8 + "Compiler::Compile", V8 + "Heap::CollectGarbage", "memset"), "gc"),
    ("python", ("main", "gc_collect_main", FINALIZER, "malloc"), "program"),
    ("GC Threads", ("main", "gc_start_timer", kernel("gc_start")), "program"),
]


def by_activity(store, *words):
    answer = farstack("top", "--by", "activity", "--data", store.path, "--format", "json", *words)
    return {row["activity"]: row["count"] for row in json.loads(answer.stdout)}


@pytest.fixture(scope="module")
def planted_store(tmp_path_factory):
    planter = Planter()
    for number, (thread, stack, _) in enumerate(SAMPLES):
        frames = tuple(user(frame, module=RUNTIME) if isinstance(frame, str) else frame
                       for frame in stack)
        planter.add({frames: 2**number}, thread=thread, pid=number + 1, service="shop")
    return planter.store(tmp_path_factory.mktemp("activities"))


def expected_counts():
    return {name: sum(2**number for number, row in enumerate(SAMPLES) if row[2] == name)
            for name in ("program", "gc", "compiler", "vm")}


@pytest.mark.parametrize("frames", ["all", "runtime"])
def test_the_innermost_known_frame_decides_and_then_the_thread(planted_store, frames):
    assert by_activity(planted_store, "--frames", frames) == expected_counts()


def test_the_example_query_agrees(planted_store):
    total = sum(expected_counts().values())
    assert dict(pick(ask(planted_store, "activities"), "activity", "percent")) == {
        name: round(100 * count / total, 2) for name, count in expected_counts().items()}


def test_the_example_query_has_the_same_rules():
    def rules(path, pattern):
        return [(activity.lower(), re.findall(r'"(.*?)"', patterns)) for activity, patterns
                in re.findall(pattern, (ROOT / path).read_text(), re.DOTALL)]

    in_c = rules("collector/profile/activity.c", r'\{ACTIVITY_(\w+),\s+PATTERNS\((.*?")\)\}')
    assert in_c == rules("schema/examples/activities.sql", r"'(\w+)', '\[(.*?)\]'") != []


def test_a_label_of_that_name_is_ranked_instead(tmp_path):
    store = Planter().add({"main gc_start": 3}, labels={"activity": "batch"}).store(tmp_path)
    assert by_activity(store) == {"batch": 3}


def test_a_real_collector_is_found(tmp_path):
    store = record(tmp_path / "data", "--", "node", "--expose-gc", "-e",
                   "const kept = Array.from({length: 1e5}, () => ({}));"
                   "while (process.cpuUsage().user < 1e6) gc();")
    counts = by_activity(store)
    assert counts["gc"] > 0.5 * sum(counts.values())
