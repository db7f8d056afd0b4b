"""The files that the agent keeps open for the collector, and libraries inside archives."""

import os
import resource
import struct
import tarfile
import zipfile
from pathlib import Path

import pytest

from harness import AGENT, ROOT, record, run, wait_for

IN_ZIP = ROOT / "tests/gauntlet/cases/library-in-zip"
LIMIT = 256
PLACEHOLDER = b"build-id-number-...."
SPIN = """
#include <time.h>
__attribute__((noipa)) void spin(void) { for (volatile int i = 0; i < 100000; i++); }
int main(void) { for (clock_t end = clock() + 3000; clock() < end;) spin(); }
"""


def test_an_outage_leaves_few_files_open(start, start_collector, tmp_path):
    (tmp_path / "spin.c").write_text(SPIN)
    run("gcc", "-O1", f"-Wl,--build-id=0x{PLACEHOLDER.hex()}", "-o", "spin", "spin.c", cwd=tmp_path)
    program = (tmp_path / "spin").read_bytes()
    for number in range(LIMIT + 50):
        copy = tmp_path / f"{'kept' if number < 50 else 'gone'}{number:04}"
        copy.write_bytes(program.replace(PLACEHOLDER, PLACEHOLDER[:-4] + b"%04d" % number))
        copy.chmod(0o755)
    os.mkfifo(tmp_path / "gate")
    script = "for job in kept* gone*; do ./$job; done; echo ran >&2; read line <gate"
    collector = start_collector()
    collector.stop()
    agent = start(AGENT, "--collector", collector.address, "-F", "1999", "--flush-interval", "1s",
                  "--spool", tmp_path / "spool", "--", "sh", "-c", script, cwd=tmp_path,
                  preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT)))
    agent.wait_for_log("ran\n")

    def open_files():
        return [str(path.resolve()) for path in Path(f"/proc/{agent.pid}/fd").iterdir()]

    wait_for(lambda: any(f"gone{LIMIT + 49:04}" in path for path in open_files()))
    for path in tmp_path.glob("gone*"):
        path.unlink()
    assert 0 < sum("/gone" in path for path in open_files()) <= LIMIT / 8
    assert len(open_files()) < LIMIT / 2

    collector = start_collector(listen=collector.address)
    (tmp_path / "gate").write_text("\n")
    agent.wait()
    collector.settle()
    assert "Too many open files" not in agent.stderr
    named = collector.store.column("SELECT DISTINCT comm FROM samples JOIN stacks USING (stack_id)"
                                   " WHERE folded LIKE '%;main;spin'")
    assert sum(name.startswith("kept") for name in named) > 40
    assert sum(name.startswith("gone") for name in named) > 10
    assert collector.store.count("comm LIKE 'kept%' AND ending = 'no_binary'") == 0


def pad(data, boundary=4096):
    return data + bytes(-len(data) % boundary)


def as_second_of_zip(path, library, other):
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in (("lib/other.so", other), ("lib/inner.so", library)):
            info = zipfile.ZipInfo(name)
            padding = -(archive.fp.tell() + 30 + len(name) + 4) % 4096
            info.extra = struct.pack("<HH", 0xD935, padding) + bytes(padding)
            archive.writestr(info, contents)


def as_member_of_tar(path, library, _):
    path.with_name("filler").write_bytes(bytes(4096 - 2 * tarfile.BLOCKSIZE))
    path.with_name("inner.so").write_bytes(library)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name in ("filler", "inner.so"):
            archive.add(path.with_name(name), name)


def after_another_elf_file(path, library, other):
    path.write_bytes(pad(other) + library + b"trailer")


@pytest.mark.parametrize("pack, build_id, module", [
    (as_second_of_zip, "sha1", "inner.so"),
    (as_member_of_tar, "none", "app.zip@0x1000"),
    (after_another_elf_file, "sha1", None),
])
def test_a_library_inside_an_archive_is_named(tmp_path, pack, build_id, module):
    def build(*flags):
        run("gcc", "-O2", "-g", "-fPIC", "-shared", "-nostdlib", "-o", tmp_path / "lib.so",
            f"-Wl,-e,entry,--build-id={build_id},-z,separate-code", IN_ZIP / "lib.c", *flags)
        return (tmp_path / "lib.so").read_bytes()

    other, library = build("-Dspin=wrong"), build()
    pack(tmp_path / "app.zip", library, other)
    (tmp_path / "lib.so").unlink()
    offset = (tmp_path / "app.zip").read_bytes().index(library)
    source = (IN_ZIP / "prog.c").read_text().replace("MEMBER 4096", f"MEMBER {offset}")
    (tmp_path / "prog.c").write_text(source)
    run("gcc", "-O2", "-g", "-o", "prog", "prog.c", cwd=tmp_path)

    store = record(tmp_path / "data", "--", "./prog", cwd=tmp_path)
    whole = store.count("folded LIKE '_start;%;main;outer;entry;middle;spin%'")
    assert whole > 0.95 * store.count("thread = 'burn'") > 0
    assert store.column("SELECT DISTINCT module FROM stack_frames WHERE function = 'spin'") == [
        module or f"app.zip@{offset:#x}"]


def test_generated_code_in_a_deleted_file_starts_no_long_search_for_a_library(tmp_path):
    script = """
import mmap, os, tempfile, time
def agent_reads():
    return int(open(f"/proc/{os.getppid()}/io").read().split("syscr:")[1].split()[0])
file = tempfile.TemporaryFile(dir=".")
file.truncate(1 << 30)
before = agent_reads()
maps = [mmap.mmap(file.fileno(), 4096, prot=mmap.PROT_READ | mmap.PROT_EXEC, offset=number << 26)
        for number in range(1, 16)]
# The agent opens files in order, so it has seen those mappings once it holds this library.
import _ctypes
agent_files = f"/proc/{os.getppid()}/fd"
while not any("libffi" in os.path.realpath(entry) for entry in os.scandir(agent_files)):
    time.sleep(0.01)
open("reads", "w").write(str(agent_reads() - before))
"""
    record(tmp_path / "data", "--", "/usr/bin/python3", "-c", script, cwd=tmp_path)
    assert int((tmp_path / "reads").read_text()) < 100_000
