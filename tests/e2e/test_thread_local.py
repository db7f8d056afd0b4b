"""The agent finds a thread-local variable in each access model, with glibc and with musl."""

import platform
import shutil

import pytest

from harness import ROOT, WORKLOADS, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
FIXED, OFFSET, MODULE, DESCRIPTOR = "0123"
MODELS = {"-ftls-model=global-dynamic": MODULE, "-mtls-dialect=gnu2": DESCRIPTOR,
          "-ftls-model=initial-exec": OFFSET}
SOURCES = ("agent/runtimes/thread_local.c", "agent/runtimes/image.c", "shared/wire/elf_headers.c",
           "shared/base/files.c", "shared/base/memory.c")


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
def test_each_access_model(tmp_path, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    run(compiler, "-c", "-w", "-D_GNU_SOURCE", "-ffunction-sections", "-fvisibility=hidden",
        f"-I{ROOT}", WORKLOADS / "thread_local_reader.c", *(ROOT / name for name in SOURCES),
        cwd=tmp_path)
    link = compiler, "-O2", "-Wl,--gc-sections", *tmp_path.glob("*.o")
    owner, library = WORKLOADS / "thread_local_owner.c", tmp_path / "owner.so"

    def check_program(*flags):
        run(*link, *flags, owner, "-o", tmp_path / "program")
        assert run(tmp_path / "program").stdout in (f"{FIXED} 7 8 0", f"{OFFSET} 7 8 0")

    check_program("-rdynamic")
    run(*link, "-o", tmp_path / "loader")
    for flag, model in MODELS.items():
        check_program("-fPIC", flag, "-rdynamic")
        check_program("-fPIC", flag, "-Wl,--export-dynamic-symbol=?et_variable")
        if (compiler, model) != ("musl-gcc", OFFSET):  # musl cannot load such a library late.
            run(compiler, "-O2", "-shared", "-fPIC", flag, owner, "-o", library)
            assert run(tmp_path / "loader", library).stdout == f"{model} 7 8 0"
