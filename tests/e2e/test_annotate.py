"""`farstack annotate` puts costs on the right lines and instructions."""

import json
import lzma
import re
import shutil
import time

import pytest
from annotated import (LINES, SOURCE, Build, annotate, disassemble, line_of, needs_x86, send,
                       send_chains)
from harness import ROOT, Collector, build_id, compile_program, farstack, run, wait_for
from perf_data import import_recording
from wire import KIND_KERNEL, Batch

pytestmark = needs_x86
needs_perf = pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
RECORDINGS = ROOT / "tests/recordings/arm64"


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("build"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory, build):
    """Each test that adds samples gives them a host of its own."""
    with Collector(tmp_path_factory.mktemp("annotate") / "data") as collector:
        build.send(collector, host="one")
        yield collector


def on(collector, host):
    return "--data", collector.store.path, "--host", host


def costs(rows, *keys):
    return {tuple(row[key] for key in keys): (row["self_count"], row["total_count"])
            for row in rows if row["total_count"]}


def self_counts(rows):
    return {int(row["address"], 16): row["self_count"] for row in rows if row["self_count"]}


def perf_annotate(recording, function, *options):
    """The samples at each address, and the addresses that perf lists."""
    listing = run("perf", "annotate", "-i", recording, "--stdio", "--show-nr-samples", "-f",
                  "--no-source", *options, "-s", function).stdout
    found = re.findall(r"^ +(\d+) +: +([0-9a-f]+):", listing, re.M)
    return {int(address, 16): int(count) for count, address in found}


def assert_agrees_with_perf(rows, expected):
    assert sum(expected.values()) > 0
    assert self_counts(rows) == {address: count for address, count in expected.items() if count}
    assert set(expected) <= {int(row["address"], 16) for row in rows}


@needs_perf
def test_it_agrees_with_perf_annotate(tmp_path, build):
    recording = tmp_path / "perf.data"
    run("perf", "record", "--no-buildid-cache", "-e", "cpu-clock:u", "-c", "1000000", "-o",
        recording, build.program, "10000000")
    store = import_recording(tmp_path / "data", recording)
    for function in "work", "callee":
        assert_agrees_with_perf(annotate("--data", store.path, "--asm", function),
                                perf_annotate(recording, function))


@needs_perf
def test_an_arm64_recording_agrees_with_perf_annotate(tmp_path):
    if not shutil.which("aarch64-linux-gnu-gcc"):
        pytest.skip("needs gcc-aarch64-linux-gnu")
    programs, recording = tmp_path / "opt/work", tmp_path / "perf.data"
    programs.mkdir(parents=True)
    run(RECORDINGS / "build.sh", programs)
    if build_id(programs / "leaf") not in (RECORDINGS / "README.md").read_text():
        pytest.skip("this toolchain does not reproduce the recorded programs")
    recording.write_bytes(lzma.decompress((RECORDINGS / "chain-dwarf.perf.data.xz").read_bytes()))
    data = "--data", import_recording(tmp_path / "data", "--symfs", tmp_path, recording).path
    objdump = "aarch64-linux-gnu-objdump"

    rows = annotate(*data, "--asm", "--source-dir", RECORDINGS, "inline_host")
    assert_agrees_with_perf(rows, perf_annotate(recording, "inline_host", "--symfs", tmp_path,
                                                "--objdump", objdump))
    samples = sum(row["self_count"] for row in rows)
    assert all(row["share"] == pytest.approx(100 * row["self_count"] / samples) for row in rows)
    assert {row["inlined"] for row in rows if row["self_count"]} == {"inlined_spin"}
    lines = (RECORDINGS / "chain.c").read_text().splitlines()
    assert all(row["source"] == lines[row["line"] - 1] for row in rows)

    rows = annotate(*data, "--asm", "c5")
    assert [(int(row["address"], 16), row["instruction"].split()[0].replace("movz", "mov"))
            for row in rows] == [
        (address, text.split()[0])
        for address, text in disassemble(programs / "chain", "c5", objdump).items()]
    (call,) = [row for row in rows if row["total_count"]]
    assert re.fullmatch(r"bl #0x\w+ <c6>", call["instruction"])


def test_lines_have_their_own_cost_and_that_of_what_they_call(shared):
    rows = annotate(*on(shared, "one"), "work")
    assert costs(rows, "line", "inlined", "inlined_line") == {
        (line_of("the inlined call"), None, None): (0, 50),
        (line_of("the inlined call"), "mix", line_of("mix's line")): (50, 50),
        (line_of("the division"), None, None): (30, 30),
        (line_of("the real call"), None, None): (0, 15),
        (line_of("the cold call"), None, None): (0, 5)}
    ranked = json.loads(farstack("lines", *on(shared, "one"), "--format", "json", "work").stdout)
    assert costs([row for row in rows if not row["inlined"]], "line") == costs(ranked, "line")
    assert costs(annotate(*on(shared, "one"), "--limit", "2", "work"), "line") == {
        (line_of("the inlined call"),): (50, 50), (line_of("the division"),): (30, 30)}
    assert costs(annotate(*on(shared, "one"), "--focus", "callee", "work"), "line") == {
        (line_of("the real call"),): (0, 15)}


def test_instructions_include_the_cold_part_and_a_call_bears_its_callee(shared, build):
    rows = annotate(*on(shared, "one"), "--asm", "work")
    assert [int(row["address"], 16) for row in rows] == sorted(build.code)
    assert costs(rows, "address") == {
        (hex(build.in_mix),): (50, 50), (hex(build.division),): (30, 30),
        (hex(build.call),): (0, 15), (hex(build.cold_call),): (0, 5)}
    assert [row["instruction"].split()[-1] for row in rows if row["instruction"][:4] == "call"] == [
        "<complain>", "<callee>"]


def test_a_function_that_is_only_inlined_shows_only_its_own_code(shared):
    rows = annotate(*on(shared, "one"), "--asm", "mix")
    assert {(row["symbol"], row["line"]) for row in rows} == {("work", line_of("mix's line"))}
    assert sum(row["instruction"].startswith("div") for row in rows) == 2
    assert sum(row["self_count"] for row in rows) == 50


def test_the_table_has_source_or_else_instructions(shared, build):
    bare = farstack("annotate", *on(shared, "one"), "work")
    assert f"no source for {build.source}" in bare.stderr and "the division" not in bare.stdout
    assert re.search(rf"30.00% +30.00% +37.50% +30 +{line_of('the division')}\n", bare.stdout)
    assert re.search(rf"30.00% +30.00% +37.50% +30 +{build.division:#x} +div", bare.stdout)
    table = farstack("annotate", *on(shared, "one"), "--source-dir", build.source.parent, "work")
    assert f"{line_of('the division')}  {LINES[line_of('the division') - 1]}\n" in table.stdout
    assert "This line has no code" in table.stdout and f"{build.division:#x}" not in table.stdout


@pytest.mark.parametrize("options", [[], ["--asm"], ["--format", "csv"], ["--shape", "table"],
                                     ["--limit", "3"]], ids=" ".join)
def test_a_server_answers_as_the_directory_does(shared, build, options):
    for directory in build.source.parent, shared.store.path:
        arguments = "--host", "one", "--source-dir", directory, *options, "work"
        local = farstack("annotate", "--data", shared.store.path, *arguments)
        remote = farstack("annotate", "--server", shared.url, *arguments)
        assert remote.stdout == local.stdout
        assert remote.stderr.count("no source") == local.stderr.count("no source")


def test_each_build_has_its_own_lines(shared, build, tmp_path):
    build.send(shared, host="two")
    longer = Build(tmp_path, source="\n" * 100 + SOURCE).send(shared, host="two")
    division = line_of("the division")
    found = costs(annotate(*on(shared, "two"), "work"), "build_id", "line")
    assert found[build.id, division] == found[longer.id, division + 100] == (30, 30)
    for place in longer.id[:8], f"{tmp_path.name}/annotated.c":
        rows = annotate(*on(shared, "two"), "--in", place, "work")
        assert {row["build_id"] for row in rows} == {longer.id}
    nowhere = farstack("annotate", *on(shared, "two"), "--in", "other.c", "work")
    assert nowhere.stdout == "" and "'other.c'" in nowhere.stderr


def test_bytes_that_are_no_instruction_do_not_garble_what_follows(shared, tmp_path):
    (tmp_path / "odd.s").write_text("""
        .globl main; .type main, @function; .globl sampled, target
        main: vpcmpeqb 32(%rdi), %ymm16, %k0; kmovd %k0, %eax; jne target
              .byte 0x06, 0x48, 0xb8
        target: add $1, %eax; .byte 0x06, 0xe8
        sampled: sub $2, %eax; ret
        .size main, . - main; .section .note.GNU-stack""")
    program = compile_program(tmp_path / "odd.s", tmp_path / "odd", "-pie")
    farstack("debuginfo", "add", "--server", shared.url, program)
    sampled = int(re.search(r"(\w+) T sampled", run("nm", program).stdout)[1], 16)
    send_chains(shared, program, {(sampled,): 1}, host="odd")
    rows = annotate(*on(shared, "odd"), "--asm", "main")
    assert [row["instruction"].split()[0] for row in rows] == [
        "vpcmpeqb", "kmovd", "jne", "(3", "addl", "(2", "subl", "retq"]
    assert rows[0]["instruction"] == "vpcmpeqb 0x20(%rdi), %ymm16, %k0"
    assert self_counts(rows) == {sampled: 1}


def test_a_function_without_a_name_has_instructions(shared, tmp_path):
    stripped = Build(tmp_path)
    run("strip", stripped.program)
    farstack("debuginfo", "add", "--server", shared.url, stripped.program)
    send_chains(shared, stripped.program, {(stripped.division,): 7}, host="stripped")
    (row,) = json.loads(farstack("top", *on(shared, "stripped"), "--format", "json").stdout)
    rows = annotate(*on(shared, "stripped"), "--asm", row["function"])
    assert self_counts(rows) == {stripped.division: 7} and len(rows) > 20


def test_code_without_a_file_keeps_its_costs(shared, tmp_path):
    (tmp_path / "shop.py").write_text("def total():\n    a()\n    b()\n")
    batch = Batch("fileless")
    kernel = batch.binary(KIND_KERNEL, b"\x07" * 20, "[kernel]")
    for line, count in (2, 1), (3, 4):
        frame = batch.runtime_frame("python", "total", "/srv/app/shop.py", line)
        for _ in range(count):
            batch.add_chain([frame])
    batch.add_chain([batch.function("generated")], [batch.address(kernel, 0x40)])
    send(shared, batch)

    for options in [], ["--asm"]:
        rows = annotate(*on(shared, "fileless"), "--source-dir", tmp_path, *options, "total")
        assert costs(rows, "source") == {("    a()",): (1, 1), ("    b()",): (4, 4)}
    result = farstack("annotate", *on(shared, "fileless"), "[kernel]+0x40")
    assert "vmlinux" in result.stderr and re.search(r" 1 +\+0x40\n", result.stdout)


def test_a_vmlinux_gives_the_kernel_instructions(shared, tmp_path, build):
    vmlinux = compile_program(build.source, tmp_path / "vmlinux", "-no-pie", "-fno-pie",
                              "-Wl,--defsym=_stext=_init")
    base = int(re.search(r"(\w+) T _stext", run("nm", vmlinux).stdout)[1], 16)
    division = max(address for address, text in disassemble(vmlinux, "work").items()
                   if text.startswith("div"))
    farstack("debuginfo", "add", "--server", shared.url, vmlinux)
    batch = Batch("kernel")
    kernel = batch.binary(KIND_KERNEL, bytes.fromhex(build_id(vmlinux)), "[kernel]")
    send(shared, batch.add_chain([], [batch.address(kernel, division - base)]))
    rows = annotate(*on(shared, "kernel"), "--asm", "work")
    assert costs(rows, "address", "line") == {(hex(division), line_of("the division")): (1, 1)}


def test_thinned_costs_have_the_errors_of_lines(start_collector, build):
    collector = start_collector("--rollup", "none", "--thin", "10:1h")
    farstack("debuginfo", "add", "--server", collector.url, build.program)
    calls = [build.after(build.call), build.after(build.cold_call)]
    chains = {(leaf, *callers): 1
              for leaf in build.code for callers in ([], calls, calls[:1], calls[1:])}
    send_chains(collector, build.program, chains, start=int(time.time()) - 3 * 86400)
    collector.stop()
    collector = start_collector("--rollup", "none", "--thin", "10:1h")
    wait_for(lambda: collector.store.count("thinned") > 0, "thinning")
    data = "--data", collector.store.path
    ranked = json.loads(farstack("lines", *data, "--format", "json", "work").stdout)
    errors = {row["line"]: row["total_weight_error"] for row in ranked}
    assert any(errors.values())
    assert errors == pytest.approx({row["line"]: row["total_weight_error"] for row in annotate(
        *data, "work") if row["total_count"] and not row["inlined"]}, abs=1)
    assert "+/-" in farstack("annotate", *data, "work").stdout
