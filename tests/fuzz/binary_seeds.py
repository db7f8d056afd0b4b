"""Small ELF files for the fuzzers of the ELF, CFI, DWARF and Go readers to start from."""

import lzma
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

SOURCE = """
int far(int);
#ifdef __cplusplus
namespace mill { template <class T> struct wheel { static T turn(T n) { return far(n) * 3; } }; }
int spin(int n) { return mill::wheel<long>::turn(n); }
#endif
static inline int inner(int n) { return far(n) + far(n + 1); }
int outer(int n) { char room[n]; room[0] = inner(n); return far((long)room) + room[0]; }
int aligned(int n) { char a[n], b[8] __attribute__((aligned(64))); return far(a - b) + 1; }
"""
SMALL = ["-O2", "-fPIC", "-nostdlib", "-w", "-Wl,-z,noseparate-code,-z,norelro"]

# Go's own binaries have megabytes, so this table for one function with one inlined call is written
# out. It follows runtime/symtab.go, where the layouts of Go 1.18 and 1.20 differ in three places.
GO_TABLE = """
.text
text: .fill 64, 1, 0x90
.section .gopclntab, "a"
head: .long {magic}; .byte 0, 0, 1, 8
      .quad 1, 1, text, names - head, units - head, files - head, values - head, functions - head
names: .asciz "main.outer"
inner: .asciz "main.inner"
units: .long 0
files: .asciz "main.go"
values: .byte 0
sizes: .byte 2, 4, 48, 60, 0
file_numbers: .byte 2, 64, 0
lines: .byte 20, 16, 6, 48, 0
inlined: .byte 0, 16, 2, 16, 1, 32, 0
functions: .long 0, function - functions, 64
function: .long 0, 0, 0, 0, sizes - values, file_numbers - values, lines - values, 3, 0
      {start_line}; .byte 0, 0, 0, 4
      .long 0, 0, inlined - values, -1, -1, -1, 0
tree: .fill {name_at}, 1, 0; .long inner - names, 4, 0
.data
.quad head, names; .fill 20, 8, 0; .quad text; .fill 15, 8, 0; .quad tree, tree, tree
"""


def build(compiler, *flags, source=SOURCE, name="a.c", then=()):
    """Returns the compiler's output as a list of one, or none if that compiler is not installed."""
    if not shutil.which(compiler):
        return []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(source)
        subprocess.run([compiler, *SMALL, *flags, name, "-o", "out"], cwd=folder, check=True)
        if then:
            subprocess.run(["objcopy", *then, "out"], cwd=folder, check=True)
        return [Path(folder, "out").read_bytes()]


def other_architectures(*flags):
    return (build("gcc", "-m32", "-shared", *flags) +
            build("aarch64-linux-gnu-gcc", "-shared", "-mbranch-protection=standard",
                  "-Wl,-z,max-page-size=4096", *flags))


def elf():
    [plain] = build("gcc", "-shared")
    without_sections = plain[:40] + struct.pack("<Q", 0) + plain[48:60] + bytes(4) + plain[64:]
    with tempfile.NamedTemporaryFile() as mini:
        mini.write(lzma.compress(plain))
        mini.flush()
        stripped = build("gcc", "-shared", then=[
            "--strip-all", f"--add-section=.gnu_debugdata={mini.name}",
            f"--add-gnu-debuglink={mini.name}"])
    return [plain, without_sections, *stripped, *other_architectures(),
            *build("gcc", "-shared", "-fcf-protection", "-Wl,-z,ibtplt"),
            *build("g++", "-shared", name="a.cpp"), *build("gcc", "-c", "-g1"),
            b"farstack-symbols 1\n0 T _stext\n10 t copy.isra.0\n40 T vfs_read\n"]


def cfi():
    no_tables = ["-shared", "-fno-asynchronous-unwind-tables"]
    return [*build("gcc", "-shared"), *other_architectures(), *build("gcc", *no_tables),
            *build("gcc", *no_tables, "-g1"), *build("gcc", *no_tables, "-fno-omit-frame-pointer")]


def dwarf():
    variants = [["-gdwarf-4"], ["-gdwarf-5"], ["-g", "-gz"], ["-g", "-gsplit-dwarf"],
                ["-g", "-ffunction-sections"], ["-g", "-gdwarf64"]]
    return [*(seed for flags in variants for seed in build("gcc", "-shared", *flags)),
            *build("gcc", "-shared", "-g", then=["--compress-debug-sections=zstd"]),
            *build("g++", "-shared", "-g", name="a.cpp"), *build("clang", "-shared", "-g")]


def go():
    layouts = [{"magic": 0xfffffff0, "start_line": "", "name_at": 12},
               {"magic": 0xfffffff1, "start_line": ".long 9", "name_at": 4}]
    return [seed for layout in layouts for seed in build(
        "gcc", "-static", "-Wl,-e,0", source=GO_TABLE.format(**layout), name="a.s")]
