"""Checks the profiles of known workloads on one of Debian's kernels, with known_profile.sh."""

import shutil
from pathlib import Path

import runtimes
import walked
from guest import run_in_guest
from harness import COLLECTOR, FARSTACK, WORKLOADS, Store, compile_program

LIBCURL = "/lib/x86_64-linux-gnu/libcurl.so.4"  # farstack loads it at run time.
SPIN_NS = 1e9


def weight(store, host, event, condition):
    return store.value("SELECT total(weight) FROM samples JOIN stacks USING (stack_id) "
                       f"WHERE host = ? AND event = ? AND {condition}", host, event)


def check_native_stacks(store):
    whole = weight(store, "whole", "cpu-clock", "comm = 'spin' AND ending = 'complete' AND "
                                                "folded GLOB '*_start;*;main;outer;burn*'")
    print(f"native: whole stacks hold {whole / SPIN_NS:.1%} of the CPU time asked for")
    # The program reads its clock only after each round of spin(), so it runs a little longer.
    assert 0.95 < whole / SPIN_NS < 1.1, store.folded("--host", "whole")


def check_kernel_frames(store):
    total = weight(store, "whole", "cpu-clock", "comm = 'dd'")
    reading = weight(store, "whole", "cpu-clock",
                     "comm = 'dd' AND folded GLOB '*do_syscall_64*;vfs_read*;read_zero*'")
    print(f"kernel: {reading / total:.1%} of dd's time is in read_zero, under its system call")
    assert reading > 0.9 * total, store.folded("--host", "whole", "--comm", "dd")


def check_off_cpu(store, out):
    times = {name: int(ns) for name, ns in
             map(str.split, (out / "waits.times").read_text().splitlines())}
    for function in "nap", "wait_for_lock":
        found = weight(store, "waits", "offcpu", f"folded GLOB '*;main;{function};*schedule*'")
        print(f"off-CPU: {function} has {found / times[function]:.1%} of the time that it measured")
        assert abs(found / times[function] - 1) < 0.05, store.folded("--event", "offcpu")


def check_explanations(out, paranoid):
    findings = (out / "check.log").read_text()
    assert all(line.startswith("ok") or "perf_event_paranoid is above 2" in line
               for line in findings.splitlines()), findings
    usual, old = ((out / name).read_text() for name in ("user.log", "old-user.log"))
    assert f"perf_event_paranoid is {paranoid}" in usual and "too old" not in usual, usual
    assert "too old for CAP_PERFMON" in old, old


def check_kernel(package, agent, scratch):
    files = {LIBCURL: LIBCURL, **runtimes.python_files(), "/work/setpriv": shutil.which("setpriv"),
             "/work/denying": compile_program(WORKLOADS / "denying.c", scratch / "denying",
                                              "-lseccomp"),
             **{f"/bin/{path.name}": path for path in (agent, COLLECTOR, FARSTACK)},
             **{f"/work/{name}": compile_program(WORKLOADS / f"{name}.c", scratch / name)
                for name in ("spin", "waits")}}
    out = run_in_guest(package, Path(__file__).with_suffix(".sh"), files, scratch)
    release, paranoid = ((out / name).read_text().strip() for name in ("release", "paranoid"))
    print(f"Linux {release}, with perf_event_paranoid {paranoid}:")
    check_explanations(out, paranoid)
    store = Store(out / "data")
    check_native_stacks(store)
    check_kernel_frames(store)
    check_off_cpu(store, out)
    print("Python:", walked.check_work(store, "--host", "python", "--event", "cpu-clock"))
    print("Python off-CPU:", walked.check_naps(store, "--host", "python"))
