"""Builds the agent alone: statically here, and with the old libraries of Debian 11."""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

from harness import BUILD, ROOT
from machine import cached, copy_root, install, minimal_root, run_in_root

OLD_RELEASE = "bullseye"
RHEL_9_GLIBC = "2.34"
SOURCES = "agent", "deploy", "docs", "shared", "CMakeLists.txt", "LICENSE"


def conda_sysroot(glibc_version):
    """Returns conda-forge's copy of the C library and kernel headers of a RHEL-like system."""
    assert shutil.which("micromamba"), "install micromamba, which fetches old C libraries"
    return cached(f"sysroot-{glibc_version}", lambda prefix: subprocess.run(
        ["micromamba", "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge",
         f"sysroot_linux-64={glibc_version}"], check=True)) / "x86_64-conda-linux-gnu/sysroot"


def check_rhel_9_headers():
    """Parses every program's sources with them. The other libraries' headers are this machine's."""
    sysroot = conda_sysroot(RHEL_9_GLIBC)
    assert "RHEL_MAJOR 9" in (sysroot / "usr/include/linux/version.h").read_text()
    folders = [ROOT / name for name in ("agent", "collector", "shared")]
    commands = [entry for entry in json.loads((BUILD / "compile_commands.json").read_text())
                if any(map(Path(entry["file"]).is_relative_to, folders))]
    assert commands
    for entry in commands:
        words = shlex.split(entry["command"])
        subprocess.run([*words[:words.index("-o")], "-fsyntax-only", "-Werror",
                        f"--sysroot={sysroot}", "-idirafter/usr/include",
                        "-idirafter/usr/include/x86_64-linux-gnu", entry["file"]],
                       cwd=entry["directory"], check=True)
    print(f"{len(commands)} files compile with the headers of RHEL 9's C library and kernel")


def build_static_agent():
    folder = BUILD / "static"
    for arguments in (["-S", ROOT, "-B", folder, "-DFARSTACK_STATIC=ON", "-DFARSTACK_WERROR=ON"],
                      ["--build", folder, "--parallel", str(os.cpu_count())]):
        subprocess.run(["cmake", *arguments], check=True, stdout=subprocess.DEVNULL)
    agent = folder / "bin/farstack-agent"
    headers = subprocess.check_output(["readelf", "-ldW", agent], text=True)
    assert "INTERP" not in headers and "(NEEDED)" not in headers and " PIE" in headers, headers
    return agent


def old_root_with_agent_packages():
    installer = ROOT / "deploy/install-deps"

    def make(root):
        copy_root(minimal_root(OLD_RELEASE), root)
        install(root, [])
        shutil.copy(installer, root)
        run_in_root(root, "/install-deps agent-without-bpf 2>&1; apt-get clean")
    return cached(f"agent-packages-{hashlib.sha256(installer.read_bytes()).hexdigest()[:12]}", make)


def check_refusal(root):
    """The default build cannot work there, and CMake must say why and what can."""
    run_in_root(root, "! cmake -S /src -B /refused 2>/refused.log")
    message = (root / "refused.log").read_text()
    print(message)
    for expected in ("glibc (libc6-dev) is too old: found 2.31, need 2.34",
                     "libcrypto (libssl-dev) is too old: found 1.1.1",
                     "GCC is too old: found 10.2", "libbpf (libbpf-dev) was not found",
                     "SQLite (libsqlite3-dev) was not found", "Zydis (libzydis-dev) was not found",
                     "-DFARSTACK_BPF=OFF", "-DFARSTACK_AGENT_ONLY=ON"):
        assert expected in message, expected
    assert "For every program" not in message


def build_old_agent(root):
    """Makes a root of Debian 11, and builds /bin/farstack-agent in it."""
    copy_root(old_root_with_agent_packages(), root)
    (root / "src").mkdir()
    subprocess.run(["cp", "-a", *SOURCES, root / "src"], cwd=ROOT, check=True)
    check_refusal(root)
    run_in_root(root, "cmake -S /src -B /build -DFARSTACK_AGENT_ONLY=ON -DFARSTACK_BPF=OFF "
                      "-DFARSTACK_WERROR=ON; "
                      f"cmake --build /build --parallel {os.cpu_count()}; "
                      "cp /build/bin/farstack-agent /bin")
