"""Each case of tests/gauntlet, through its own runner."""

import sys

import pytest

from harness import BUILD, ROOT, needs_root, require_python_3_13, require_rust_packages, run

GAUNTLET = ROOT / "tests/gauntlet"
ROOT_CASES = {"syscall", "namespaces", "node-container"}


@pytest.mark.parametrize("case", [
    pytest.param(path.name, marks=[needs_root] if path.name in ROOT_CASES else [])
    for path in sorted((GAUNTLET / "cases").iterdir())])
def test_case(case):
    if case == "rust-dwp":
        require_rust_packages()
    if case == "python-trampolines":
        require_python_3_13()
    result = run(sys.executable, GAUNTLET / "run", "--profiler", "farstack", "--bin", BUILD / "bin",
                 case, status=None)
    if result.stdout.startswith("SKIP"):
        pytest.skip(result.stdout.splitlines()[0])
    assert result.returncode == 0 and result.stdout.startswith("PASS"), result.stdout or result
