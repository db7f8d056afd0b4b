"""Each case of tests/gauntlet, through its own runner."""

import os
import sys

import pytest

from chance import IS_STAGE
from harness import (BUILD, ROOT, needs_root, require_python_3_13, require_rust_packages, run,
                     runtime_program)

GAUNTLET = ROOT / "tests/gauntlet"
ROOT_CASES = {"syscall", "namespaces", "node-container"}


def check(case, *arguments, attempts=1, **options):
    """Only a share of right stacks that is too low earns another attempt."""
    for _ in range(attempts):
        result = run(sys.executable, GAUNTLET / "run", "--profiler", "farstack", "--bin",
                     BUILD / "bin", *arguments, case, status=None, **options)
        if "  wrong: " not in result.stdout:
            break
    if result.stdout.startswith("SKIP"):
        pytest.skip(result.stdout.splitlines()[0])
    assert result.returncode == 0 and result.stdout.startswith("PASS"), result.stdout or result


@pytest.mark.parametrize("case", [
    pytest.param(path.name, marks=[needs_root] if path.name in ROOT_CASES else [])
    for path in sorted((GAUNTLET / "cases").iterdir())])
def test_case(case):
    if case == "rust-dwp":
        require_rust_packages()
    if case == "python-trampolines":
        require_python_3_13()
    check(case)


@needs_root
@pytest.mark.parametrize("case", [path.name for path in sorted((GAUNTLET / "runtimes").iterdir())])
def test_runtime_case(case):
    """A case's name starts with that of its runtime. Most cases start their work within
    milliseconds, so a busy machine can keep the agent from seeing the runtime in time."""
    runtime = case.split("-")[0]
    folder = runtime_program("python3" if runtime == "python" else runtime).parent
    check(case, "--cases", GAUNTLET / "runtimes", attempts=1 if IS_STAGE else 3,
          env={"PATH": f"{folder}:{os.environ['PATH']}"})
