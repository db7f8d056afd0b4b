"""Builds farstack, and installs the peers and workloads that are missing."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CONDA_PEERS = {"import": "samply", "runtimes": "py-spy"}  # By the row that can use each.
RELEASE_1_VARIABLE = "FARSTACK_RELEASE_1"


def _call(*argv: object) -> None:
    subprocess.run([str(word) for word in argv], stdout=sys.stderr, check=True)


def find_peer(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=ROOT / "build" / name / "bin")


def _install_peer(name: str) -> None:
    if not find_peer(name) and shutil.which("micromamba"):
        subprocess.run(["micromamba", "create", "--yes", "--quiet", "--prefix",
                        ROOT / "build" / name, "--channel", "conda-forge", name], stdout=sys.stderr)


def find_postgres() -> Path | None:
    """The directory of its programs. Debian keeps that off the PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"),
                                          default=None)
    return Path(found).resolve().parent if found else None


def release_1(build: Path) -> str:
    """Returns its build directory, which is made beneath today's if need be."""
    return subprocess.run([ROOT / "tests/build-release-1", build], stdout=subprocess.PIPE,
                          text=True, check=True).stdout.strip()


def prepare(workloads: list[str], rows: list[str]) -> Path:
    """Returns the build directory."""
    peers = [name for row, name in CONDA_PEERS.items() if row in rows]
    build = os.environ.get("FARSTACK_BUILD")
    if not build:
        build = ROOT / "build/bench"
        _call(ROOT / "deploy/install-deps", "bench")
        for name in peers:
            _install_peer(name)
        _call("cmake", "-S", ROOT, "-B", build, "-G", "Ninja")
        _call("cmake", "--build", build, "--target", "farstack", "farstack-agent",
              "farstack-collector")
    needed = ["perf", "gcc", "g++"] + ["redis-server", "redis-benchmark"] * ("redis" in workloads)
    missing = [program for program in needed if not shutil.which(program)]
    if "postgres" in workloads and not find_postgres():
        missing.append("postgres")
    if "runtimes" in rows and not importlib.util.find_spec("django"):
        missing.append("Django")
    if missing:
        sys.exit(f"tests/bench/run: {', '.join(missing)} not found; run deploy/install-deps bench")
    for name in peers:
        if not find_peer(name):
            print(f"{name} is absent; put it, or micromamba to fetch it, on the PATH",
                  file=sys.stderr)
    return Path(build).resolve()
