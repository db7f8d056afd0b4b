"""javac and Tomcat, sampled by the agent and by Flight Recorder in the same run."""

import math
import os
import re
import shutil
import subprocess
import zipfile
from collections import Counter
from pathlib import Path

import java
import pytest
from harness import FARSTACK, Process, Store, needs_root, record, run, runtime_program
from java import is_complete, method_names, share, stacks, total

pytestmark = [needs_root, pytest.mark.skipif("FARSTACK_RUNTIME_BIN" not in os.environ,
                                             reason="runs in the stage `runtimes`")]
TOMCAT = [Path("/usr/share/java") / name
          for name in ("tomcat10-embed-core.jar", "tomcat10-annotations-api.jar")]
SETTINGS = """<?xml version="1.0"?><configuration version="2.0"><event name="jdk.ExecutionSample">
<setting name="enabled">true</setting><setting name="period">10 ms</setting></event></configuration>
"""


@pytest.fixture
def flight_options(tmp_path):
    if java.major_version() < 11:
        pytest.skip("needs Java 11")
    (tmp_path / "settings.jfc").write_text(SETTINGS)
    return ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints",
            "-XX:FlightRecorderOptions=stackdepth=2048",
            f"-XX:StartFlightRecording=settings={tmp_path}/settings.jfc,"
            f"filename={tmp_path}/flight.jfr,dumponexit=true"]


def without_hidden(names):
    """Flight Recorder's versions differ in which hidden classes they show, and in their names."""
    return tuple(name for name in names if "$$Lambda" not in name and "LambdaForm$" not in name)


def flight_stacks(tmp_path, thread_prefix):
    lines = run(*java.command(".", java.SOURCES / "Flight.java", tmp_path / "flight.jfr")).stdout
    return Counter(without_hidden(line.split(";")[1:]) for line in lines.splitlines()
                   if line.startswith(thread_prefix))


def shares(counts, functions_of):
    result = Counter()
    for names, count in counts.items():
        for name in functions_of(names):
            result[name] += count / counts.total()
    return result


def compare(found, flight, root):
    """Compares the stacks under a method. Flight Recorder drops the samples in native code and
    in stubs, so these are left out, but it counts a page fault toward the method. A function may
    differ by four standard errors and one point."""
    assert share(found, is_complete) >= 0.98
    theirs = Counter({names: count for names, count in flight.items() if root in names})
    mine = Counter()
    for stack in found:
        leaf = next((frame for frame in stack.frames if frame.kind != "kernel"), stack.frames[0])
        if leaf.language == "java" and root in method_names(stack):
            mine[without_hidden(method_names(stack))] += stack.count
    print(f"{mine.total()} of {total(found)} samples, against {theirs.total()}")
    assert theirs.total() >= 200
    outliers = []
    for title, functions_of in ("self", lambda names: names[:1]), ("total", set):
        left, right = shares(mine, functions_of), shares(theirs, functions_of)
        top = [name for name, _ in (left + right).most_common(15 if title == "self" else 60)]
        for name in top:
            mean = min((left[name] + right[name]) / 2, 1)
            error = math.sqrt(mean * (1 - mean) * (1 / mine.total() + 1 / theirs.total()))
            print(f"{title} {left[name]:6.1%} {right[name]:6.1%} ±{error:.1%} {name}")
            if abs(left[name] - right[name]) > 4 * error + 0.01:
                outliers.append((title, name))
    assert not outliers


def test_javac(tmp_path, flight_options):
    archive = Path(java.system_property("java.home")) / "lib/src.zip"
    if not archive.exists():
        pytest.skip(f"needs {archive}")
    with zipfile.ZipFile(archive) as sources:
        names = [name for name in sources.namelist() if name.startswith("jdk.compiler/")]
        sources.extractall(tmp_path, names)
    store = record(
        tmp_path / "data", "-F", "199", "--", runtime_program("javac"),
        *(f"-J{option}" for option in flight_options), "-nowarn", "-d", tmp_path / "classes",
        "--patch-module", f"jdk.compiler={tmp_path}/jdk.compiler",
        *(tmp_path / name for name in names if name.endswith(".java")))
    compare(stacks(store, "thread = 'javac'"), flight_stacks(tmp_path, "main"),
            "com.sun.tools.javac.Main.main")


def test_tomcat(tmp_path, flight_options):
    if not all(path.exists() for path in TOMCAT) or not shutil.which("wrk"):
        pytest.skip("needs libtomcat10-embed-java, libtomcat10-java and wrk")
    class_path = ":".join(map(str, [tmp_path, *TOMCAT]))
    java.build(tmp_path, "Shop", options=("-cp", class_path))
    store = Store(tmp_path / "data")
    # Flight Recorder samples by elapsed time, so on a busy machine it favours the places where a
    # thread loses its CPU. A high priority makes that rare.
    with Process("nice", "-n", "-15", FARSTACK, "record", "--data", store.path, "-F", "199", "--",
                 *java.command(class_path, *flight_options, "Shop", tmp_path),
                 stdin=subprocess.PIPE) as server:
        port = server.wait_for_log(r"port (\d+)\n")[1]
        load = run("nice", "-n", "-15", "wrk", "-t1", "-c1", "-d25s",
                   f"http://127.0.0.1:{port}/").stdout
        assert "Non-2xx" not in load and int(re.search(r"(\d+) requests in", load)[1]) > 100
        server.stdin.close()
        server.wait()
    # After the request's handling, a worker often loses its CPU to the poller that it has woken.
    compare(stacks(store, "thread LIKE 'http-nio-%'"), flight_stacks(tmp_path, "http-nio-"),
            "org.apache.catalina.connector.CoyoteAdapter.service")
