"""True stacks from whatever toolchain built the program."""

import re
import shutil

import pytest

from harness import WORKLOADS, record, run

FROM_MAIN = r"_start;([^;]+;){1,2}main;"
WORK = r"work;([^;]+;){1,4}compare;burn;spin"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def assert_stacks(store, leaf, expected):
    """Every user stack that ends in the leaf is whole, and as expected."""
    stacks = store.rows("SELECT folded, ending, sum(count) FROM samples JOIN stacks USING "
                        "(stack_id) WHERE folded LIKE ? GROUP BY 1, 2", f"%{leaf}")
    assert sum(count for _, _, count in stacks) >= 20
    for folded, ending, _ in stacks:
        assert re.fullmatch(expected, folded) and ending == "complete", (folded, ending)


def profile(tmp_path, compiler, mode):
    program = tmp_path / "contexts"
    run(*compiler.split(), "-O2", "-g", "-pthread", "-o", program, WORKLOADS / "contexts.c")
    return record(tmp_path / "data", "-F", "499", "--", program, mode)


@pytest.mark.parametrize("compiler", [
    "gcc -Wl,--no-eh-frame-hdr", "gcc -flto", "gcc -fno-asynchronous-unwind-tables",
    pytest.param("gcc -fuse-ld=mold", marks=needs("mold"))])
def test_a_cold_part_is_named_as_its_function_and_unwinds(tmp_path, compiler):
    store = profile(tmp_path, compiler, "cold")
    assert "split.cold" in run("nm", tmp_path / "contexts").stdout
    assert_stacks(store, "spin", FROM_MAIN + "split;" + WORK.replace("{1,4}", "+"))


@needs("musl-gcc")
@pytest.mark.parametrize("compiler", ["musl-gcc", "musl-gcc -static"])
@pytest.mark.parametrize("mode, callers", [
    ("main", FROM_MAIN),
    ("thread", r"([^;]+;){2}in_thread;"),
    ("signal", FROM_MAIN + r"raise;([^;]+;){1,2}on_signal;")])
def test_musl_unwinds_without_cfi(tmp_path, compiler, mode, callers):
    assert_stacks(profile(tmp_path, compiler, mode), "spin", callers + WORK)


def test_a_coroutine_ends_at_its_start(tmp_path):
    assert_stacks(profile(tmp_path, "gcc -static", "coroutine"), "spin", "__start_context;" + WORK)


@needs("go")
@pytest.mark.parametrize("flags", [[], ["-ldflags=-s -w"], ["-ldflags=-s -w", "-buildmode=pie"]])
def test_go_needs_only_its_own_table(tmp_path, tmp_path_factory, flags):
    source = WORKLOADS / "mill.go"
    run("go", "build", *flags, "-o", tmp_path / "mill", source,
        env={"CGO_ENABLED": "0", "GOCACHE": str(tmp_path_factory.getbasetemp() / "go")})
    store = record(tmp_path / "data", "-F", "499", "--", tmp_path / "mill")
    assert_stacks(store, "main.mix",
                  r"runtime.goexit;runtime.main;main.main;main.turn;main.spin;main.mix")
    lines = source.read_text().splitlines()
    for function, callee in ("main.turn", "SPIN"), ("main.main", "TURN"):
        places = store.rows("SELECT DISTINCT file, line FROM stack_frames JOIN stacks USING "
                            "(stack_id) WHERE folded LIKE '%main.mix' AND function = ?", function)
        assert [(file, lines[line - 1].split("// ")[-1]) for file, line in places] == [
            (str(source), f"CALLS {callee}")]
    switched = store.rows("SELECT folded, ending FROM stacks WHERE folded LIKE "
                          "'%runtime.systemstack;%'")
    assert switched
    for folded, ending in switched:
        assert (ending == "complete") == folded.startswith("runtime.goexit;"), folded
