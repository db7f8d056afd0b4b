"""The agent without root."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from harness import AGENT, FARSTACK, COLLECTOR, Store, needs_root, run

PARANOIA = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text())
AS_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.geteuid() == 0)


@pytest.fixture
def home(workload):
    """A directory that the user can reach and write to, with the programs in it."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        for program in AGENT, COLLECTOR, FARSTACK, workload("spin.c"):
            os.chmod(shutil.copy(program, directory), 0o755)
        yield Path(directory)


@pytest.mark.skipif(PARANOIA != 2, reason="needs kernel.perf_event_paranoid=2")
def test_a_user_gets_user_frames_and_is_told_so(home):
    log = run(*AS_USER, "./farstack", "record", "--data", "data", "--", "./spin", cwd=home).stderr
    assert "user frames only" in log and "kernel.perf_event_paranoid" in log
    store = Store(home / "data")
    assert store.count("folded LIKE '_start;%;main;outer;burn;spin'") >= 100
    assert store.column("SELECT DISTINCT kind FROM stack_frames") == ["user"]


@needs_root
@pytest.mark.skipif(PARANOIA < 1, reason="needs kernel.perf_event_paranoid above 0")
def test_a_refusal_of_the_whole_host_names_the_setting_and_the_capability(home, collector):
    agent = run("unshare", "--pid", "--fork", "--mount-proc", *AS_USER, home / AGENT.name,
                "--collector", collector.address, "--duration", "1s", status=1)
    assert "kernel.perf_event_paranoid" in agent.stderr and "CAP_PERFMON" in agent.stderr


@needs_root
def test_a_refusal_of_another_users_process_names_the_capability(home, collector, start):
    target = start("sleep", 1000)
    agent = run(*AS_USER, home / AGENT.name, "--collector", collector.address, "-p", target.pid,
                "--duration", "1s", status=1)
    assert "CAP_PERFMON" in agent.stderr


@needs_root
@pytest.mark.skipif(PARANOIA > 2, reason="needs kernel.perf_event_paranoid of 2 or less")
def test_a_command_that_the_kernel_protects_is_not_silently_empty(home):
    (home / "spin").chmod(0o711)
    log = run(*AS_USER, "./farstack", "record", "--data", "data", "--", "./spin", cwd=home).stderr
    assert "does not let us sample ./spin" in log
