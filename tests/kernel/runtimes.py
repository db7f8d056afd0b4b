"""Tests the BPF program on one of Debian's kernels, with runtimes.sh."""

import re
import shutil
from pathlib import Path

import walked
from guest import run_in_guest
from harness import ROOT, WORKLOADS, Store, compile_program, run

LIST_MODULES = """import sys, os, ctypes, encodings.ascii, encodings.utf_8
for module in list(sys.modules.values()):
    print(getattr(module, "__file__", ""), getattr(module, "__cached__", None) or "")"""


def python_files():
    """What a guest needs to run /work/walked.py."""
    python = walked.ARGV[0]
    modules = run(python, "-S", "-c", LIST_MODULES).stdout.split()
    return {**{path: path for path in (python, *modules) if Path(path).exists()},
            f"/work/{walked.SCRIPT.name}": walked.SCRIPT}


def guest_files(scratch):
    unit = (ROOT / "deploy/systemd/farstack-agent.service").read_text()
    names = " ".join(re.findall(r"^AmbientCapabilities=(.*)", unit, re.M)).split()
    (scratch / "capabilities").write_text("-all" + "".join(f",+{n[4:].lower()}" for n in names))
    others = "/usr/bin/ruby", "/usr/bin/php", "/usr/bin/node"
    work = [WORKLOADS / "secret.rb", WORKLOADS / "secret.php",
            scratch / "capabilities", *map(shutil.which, ("prlimit", "setpriv")),
            compile_program(WORKLOADS / "bpf_table.c", scratch / "bpf_table")]
    return {**python_files(), **{path: path for path in others if Path(path).exists()},
            **{f"/work/{Path(path).name}": path for path in work}}


def runtime_findings(path):
    return "\n".join(line for line in path.read_text().splitlines() if "runtimes:" in line)


def check_explanations(out, counts_locked_memory):
    limited = runtime_findings(out / "limited.check")
    lockdown = runtime_findings(out / "lockdown.check")
    print(f"with little locked memory:\n{limited}\nin lockdown:\n{lockdown}")
    assert re.search(r"python 3\.\S+ in \S+ \(1 process\)", limited)
    assert ("ulimit -l" in limited) == counts_locked_memory
    assert "cannot be read" in lockdown and "lockdown=confidentiality" in lockdown


def check_stacks(out, store):
    print("service:", walked.check_work(store, "--host", "service", "--event", "cpu-clock"))
    print("nested:", walked.check_work(store, "--host", "nested"))
    print("offcpu:", walked.check_naps(store, "--host", "service"))
    walked.check_waited_before_the_agent(store, "--host", "service")
    pages = int((out / "swapped.pages").read_text().split()[1])
    stacks = walked.python_stacks(store, "--host", "several")
    unknown = sum(count for stack, count in stacks.items() if "[unknown" in stack)
    print(f"after {pages} pages were swapped out: {stacks['<module>;swapped;grind']} samples are "
          f"named, and {unknown} are not")
    assert pages > 0 and stacks["<module>;swapped;grind"] > 80
    for program in "ruby", "php":
        count = store.count("comm = ? AND folded GLOB '*keep_secret;*evaluated;*work*'", program)
        print(f"{program}: {count} samples are in the evaluated function")
        assert count >= 5
    # Only this walk needs the thread's registers.
    count = store.count("comm = 'node' AND folded GLOB '*;outer;spin*'")
    print(f"node: {count} samples are in its function")
    assert count >= 50


def check_skipped_samples(store):
    """docs/deployment.md says that the kernel skips these samples."""
    attached, plain = (store.count("host = ?", f"table-{mode}") for mode in ("auto", "none"))
    print(f"a program that only reads a BPF table has {attached} samples, and {plain} with "
          "--runtimes none")
    assert plain > 80 and attached < plain


def check_kernel(package, programs, scratch):
    print(f"the BPF program on {package}:")
    scratch.mkdir(parents=True)
    out = run_in_guest(package, Path(__file__).with_suffix(".sh"),
                       programs | guest_files(scratch), scratch)
    store = Store(out / "data")
    check_explanations(out, counts_locked_memory="-5.10." in package)
    check_stacks(out, store)
    check_skipped_samples(store)
