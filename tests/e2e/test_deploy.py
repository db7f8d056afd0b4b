"""What an operator meets: services and pods, --check, the packages and their units."""

import json
import os
from pathlib import Path

import pytest

from harness import AGENT, needs_root, run, wait_for

CONTAINER = "3f4e8a1b9c2d7e6f" * 4
POD_UID = "0c1d2e3f-4a5b-6c7d-8e9f-a0b1c2d3e4f5"


@pytest.fixture
def cgroup():
    """A new cgroup in the unified hierarchy, which goes again with those below it."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [Path(fields[1]) for fields in mounts if fields[2] == "cgroup2"]
    if not roots or not os.access(roots[0], os.W_OK):
        pytest.skip("needs a writable cgroup2 hierarchy")
    top = roots[0] / f"farstack-test-{os.getpid()}"
    top.mkdir()
    yield top
    wait_for(lambda: "populated 0" in (top / "cgroup.events").read_text(), "the cgroup to empty")
    for directory, _, _ in os.walk(top, topdown=False):
        os.rmdir(directory)


@needs_root
def test_samples_carry_their_service_container_and_pod(cgroup, collector, workload):
    unit = cgroup / "system.slice/worker@1.service"
    pod = cgroup / (f"kubepods.slice/kubepods-pod{POD_UID.replace('-', '_')}.slice"
                    f"/cri-containerd-{CONTAINER}.scope")
    for path in unit, pod:
        path.mkdir(parents=True)
    node = f"""mount -t tmpfs none /var/log
               mkdir -p /var/log/pods/shop_web-7d4b9c8f6d-x2k9p_{POD_UID}; exec "$@" """
    visit = 'for path; do echo $$ > "$path/cgroup.procs"; RELEASE=7 "$0" 100; done'
    run("unshare", "--mount", "sh", "-ec", node, "sh",
        *collector.agent_argv("--label-from-env", "RELEASE=release", "--",
                              "sh", "-ec", visit, workload("spin.c"), unit, pod))
    collector.settle()

    rows = collector.store.rows("SELECT DISTINCT service, container, labels FROM samples "
                                "JOIN stacks USING (stack_id) WHERE leaf = 'spin' ORDER BY 1")
    assert [(service, container or None, json.loads(labels))
            for service, container, labels in rows] == [
        ("web", CONTAINER, {"namespace": "shop", "pod": "web-7d4b9c8f6d-x2k9p", "release": "7"}),
        ("worker@1.service", None, {"release": "7"})]


def findings(check, verdict):
    return [line.split(None, 1)[1] for line in check.stdout.splitlines()
            if line.split()[0] == verdict]


def test_a_check_passes_and_neither_runs_nor_stores_anything(collector, tmp_path):
    check = run(*collector.agent_argv("--check", "--", "touch", tmp_path / "ran"))
    assert f"collector: {collector.address} accepts this agent" in findings(check, "ok")
    assert not (tmp_path / "ran").exists()
    assert collector.store.rows("SELECT * FROM hosts") == []


def test_a_check_reports_every_fault(collector, tmp_path):
    (tmp_path / "file").touch()
    check = run(AGENT, "--check", "--collector", f"{collector.address},unix:{tmp_path}/standby",
                "-e", "cpu-clock/call-graph=fp,max-stack=60000/",
                "--spool", tmp_path / "file/spool", "--", "true", status=1)
    events, spool, standby = findings(check, "FAILED")
    assert "kernel.perf_event_max_stack" in events
    assert "Not a directory" in spool and "--spool" in spool
    assert "standby" in standby and "--collector" in standby


def test_a_check_finds_a_wrong_token(start_collector, tmp_path):
    (tmp_path / "tokens").write_text(f"fleet agent {'right' * 8}\n")
    collector = start_collector("--tokens", tmp_path / "tokens")
    for token, status in ("right", 0), ("wrong", 1):
        (tmp_path / "token").write_text(token * 8)
        check = run(*collector.agent_argv("--check", "--token-file", tmp_path / "token",
                                          "--", "true"), status=status)
    assert "token" in findings(check, "FAILED")[0]
