"""CMake names what is missing or too old, and the agent needs none of the collector's libraries."""

import shutil

from harness import ROOT, run

AGENT_MODULES = ("libevent libevent_core libevent_pthreads libevent_openssl libssl libcrypto "
                 "libzstd libxxhash inih msgpack msgpack-c").split()


def configure(folder, *options, **run_options):
    return run("cmake", "-S", ROOT, "-B", folder / "build", *options, **run_options)


def test_all_that_is_too_old_is_named_at_once_and_an_upgrade_is_noticed(tmp_path):
    old = tmp_path / "old"
    (old / "Zydis").mkdir(parents=True)
    for module, version in ("sqlite3", "3.37.2"), ("libbpf", "0.5.0"), ("libcurl", "7.81.0"):
        (old / f"{module}.pc").write_text(f"Name: {module}\nDescription:\nVersion: {version}\n")
    (old / "Zydis/Zydis.h").write_text("#define ZYDIS_VERSION (ZyanU64)0x0003000200010000\n")
    message = configure(tmp_path, f"-DCMAKE_C_FLAGS=-I{old}", env={"PKG_CONFIG_PATH": str(old)},
                        status=1).stderr
    assert [line.strip() for line in message.splitlines() if line.lstrip().startswith("- ")] == [
        "- libbpf (libbpf-dev) is too old: found 0.5.0, need 1.0 or later",
        "- SQLite (libsqlite3-dev) is too old: found 3.37.2, need 3.38 or later",
        "- libcurl (libcurl4-openssl-dev) is too old: found 7.81.0, need 7.87 or later",
        "- Zydis (libzydis-dev) is too old: found 3.2.1, need 4.0 or later"], message
    assert "-DFARSTACK_BPF=OFF" in message and "-DFARSTACK_AGENT_ONLY=ON" in message
    shutil.rmtree(old)
    configure(tmp_path)


def test_the_agent_needs_only_its_own_libraries(tmp_path):
    for module in AGENT_MODULES:
        found = run("pkg-config", "--variable=pcfiledir", module, status=None)
        if found.returncode == 0:
            shutil.copy(f"{found.stdout.strip()}/{module}.pc", tmp_path)
    env = {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": ""}
    message = configure(tmp_path, "-DFARSTACK_AGENT_ONLY=ON", env=env, status=1).stderr
    assert "libbpf (libbpf-dev) was not found" in message and "SQLite" not in message
    configure(tmp_path, "-DFARSTACK_BPF=OFF", env=env)
