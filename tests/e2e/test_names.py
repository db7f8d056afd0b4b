"""Frames carry their function, file and line."""

import re
import shutil

import pytest

from harness import WORKLOADS, build_id, needs_root, record, run


def place(source, marker):
    lines = (WORKLOADS / source).read_text().splitlines()
    (number,) = (i for i, line in enumerate(lines, 1) if line.endswith(f"// {marker}"))
    return str(WORKLOADS / source), number


def hottest_frames(store, columns):
    return store.rows(f"SELECT {columns} FROM stack_frames WHERE stack_id = (SELECT stack_id "
                      "FROM samples GROUP BY 1 ORDER BY sum(count) DESC LIMIT 1) ORDER BY depth")


def test_cpp_frames_are_demangled_with_inlining_file_and_line(tmp_path, workload):
    program = workload("names.cpp")
    store = record(tmp_path, "--", program)
    frames = hottest_frames(store, "function, file, line, inlined")[:5]
    assert [(re.sub(r"\(.*", "", frame[0]), frame[3]) for frame in frames] == [
        ("spin", 0), ("burn", 0), ("shop::Till<unsigned int>::add_up", 1), ("shop::close_day", 0),
        ("main", 0)]
    assert [frame[1:3] for frame in frames[2:]] == [
        place("names.cpp", f"CALLS {callee}") for callee in ("BURN", "ADD_UP", "CLOSE_DAY")]
    assert frames[0][1] == str(WORKLOADS / "burn.h")
    assert hottest_frames(store, "depth, symbol, kind, module, build_id")[3] == (
        3, "_ZN4shop9close_dayEl", "user", "names", build_id(program))


@pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
@pytest.mark.parametrize("scheme, prefix", [("legacy", "_ZN"), ("v0", "_R")])
def test_rust_frames_are_demangled_with_file_and_line(tmp_path, scheme, prefix):
    run("rustc", "-O", "-g", "-Z", "unstable-options", "-C", f"symbol-mangling-version={scheme}",
        "-o", tmp_path / "names", WORKLOADS / "names.rs", env={"RUSTC_BOOTSTRAP": "1"})
    store = record(tmp_path / "data", "--", tmp_path / "names")
    frames = hottest_frames(store, "function, symbol, file, line, inlined")
    leaf, caller = [frame for frame in frames if not frame[4]][:2]
    assert (leaf[0], caller[0]) == ("names::shop::add_up", "names::shop::close_day")
    assert caller[1].startswith(prefix)
    assert caller[2:4] == place("names.rs", "CALLS ADD_UP")


def test_a_stripped_function_is_named_by_where_it_starts(tmp_path, workload):
    run("strip", "-o", tmp_path / "bare", workload("spin.c"))
    listing = run("objdump", "-dF", workload("spin.c")).stdout
    starts = dict(re.findall(r"<(\w+)> \(File Offset: (\w+)\):", listing))
    store = record(tmp_path / "data", "--", tmp_path / "bare")
    assert hottest_frames(store, "function")[:4] == [
        (f"bare+{starts[function]}",) for function in ("spin", "burn", "outer", "main")]
    assert store.value("SELECT state FROM binaries WHERE name = 'bare'") == "stripped"


@needs_root
def test_kernel_frames_lie_on_top_of_user_frames(tmp_path):
    store = record(tmp_path, "--", "dd", "if=/dev/urandom", "of=/dev/null", "bs=1M", "count=100")
    frames = hottest_frames(store, "kind, function")
    assert re.fullmatch("(kernel)+(user)+", "".join(kind for kind, _ in frames))
    assert {("kernel", "vfs_read"), ("user", "read")} <= set(frames)
