"""Where a runtime's frames go among the native ones."""

import os
import re
from pathlib import Path

import pytest

from harness import WORKLOADS, build_id, farstack, needs_root, record, run, runtime_program
from test_exports import needs_go, pprof_stacks
from wire import (FLAG_RUNTIME, KIND_ELF, KIND_KERNEL, METHOD_DWARF, METHOD_FP, REFUSED, STORED,
                  WORD_BYTES, Batch, varints, zigzag)

FLAG_32_BIT = 32
# Each frame takes two words, of which the second is the return address.
INTERPRETER = """
.macro function name, cfa
.type \\name, @function
\\name: .cfi_startproc; .cfi_def_cfa_offset \\cfa
.endm
.macro end name
.cfi_endproc; .size \\name, . - \\name
.endm
function loop.cold, 16; call builtin; .Lin_cold: jmp .Lin_loop; end loop.cold
function builtin, 8; push %rax; .cfi_def_cfa_offset 16; call loop; .Lin_builtin: ud2; end builtin
function loop, 8; push %rax; .cfi_def_cfa_offset 16; je loop.cold; call builtin
.Lin_loop: ud2; end loop
.globl _start
function _start, 16; .cfi_undefined %rip; call loop; .Lin_start: ud2; end _start
"""


def at_stack(words_from_last):
    return zigzag(words_from_last) * 4 + 1


class RuntimeBatch(Batch):
    """A batch from the interpreter above."""

    def __init__(self, program, method=METHOD_DWARF):
        super().__init__(method=method)
        self.identity = bytes.fromhex(build_id(program))
        binary = self.binary(KIND_ELF, self.identity, str(program), available=True)
        self.code = {name.removeprefix(".L"): self.address(binary, int(address, 16))
                     for address, _, name in map(str.split, run("nm", program).stdout.splitlines())}
        self.at_loop = self.code["loop"] * 4 + 2
        self._flags = 0

    def python(self, name):
        return self.runtime_frame("python", name) * 4

    def with_items(self, *items, is_cut=False):
        """Gives the next sample a runtime's stack."""
        self.columns["runtime"] += varints(2 * len(items) + is_cut, *items)
        self._flags = FLAG_RUNTIME
        return self

    def _add_head(self, flags, weight):
        flags, self._flags = flags | self._flags, 0
        return super()._add_head(flags, weight)

    def add_calls(self, leaf, *callers, **options):
        words = {2 * index + 1: self.code[name] for index, name in enumerate(callers)}
        return self.add_copy(self.code[leaf], words, 2 * len(callers) * WORD_BYTES, **options)


def assemble(folder, *flags):
    """Returns the program with a symbol for each label. The collector gets it without them."""
    run("gcc", "-nostdlib", "-static-pie", "-Wa,-L", "-Wl,--build-id,--discard-none", *flags,
        "-o", folder / "labelled", folder / "a.s")
    run("strip", "--discard-locals", "-o", folder / "interpreter", folder / "labelled")
    return folder / "labelled"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreter")
    (folder / "a.s").write_text(INTERPRETER)
    return assemble(folder)


def stored_stacks(collector, connection, program, batch):
    assert connection.greet().submit(batch) == STORED
    assert connection.upload(batch.identity, program.with_name("interpreter").read_bytes()) is None
    collector.settle()
    return dict(collector.store.rows("SELECT folded, ending FROM stacks"))


INLINING_INTERPRETER = """
#define INLINE static inline __attribute__((always_inline))
__attribute__((noipa)) void builtin(void) { __asm__ volatile("nop; .Lin_builtin: nop"); }
INLINE void add(void) { __asm__ volatile("nop; .Lin_add: nop; call builtin; .Lin_call: nop"); }
INLINE void handler(void) { add(); }
__attribute__((noipa)) void loop(void) { handler(); }
void _start(void) { __asm__ volatile("call loop; .Lin_start: ud2"); }
"""


@pytest.mark.parametrize("format", ["folded", pytest.param("pprof", marks=needs_go)])
def test_calls_inlined_into_the_loop_are_shown_inside_its_frames(collector, connect, tmp_path,
                                                                 format):
    (tmp_path / "a.c").write_text(INLINING_INTERPRETER)
    run("gcc", "-O1", "-g", "-S", "-o", tmp_path / "a.s", tmp_path / "a.c")
    program = assemble(tmp_path)
    batch = RuntimeBatch(program, METHOD_FP)
    main, spin, loop = batch.python("main"), batch.python("spin"), batch.at_loop
    for items, chain in [([spin, main, loop], ["in_add"]), ([], ["in_add"]),
                         ([spin, loop, main, loop], ["in_add", "in_builtin", "in_call"])]:
        if items:
            batch.with_items(*items)
        batch.add_chain([batch.code[name] for name in [*chain, "in_start"]])
    stored_stacks(collector, connect(collector), program, batch)
    stacks = collector.store.folded()
    if format == "pprof":
        farstack("export", "--data", collector.store.path, "-o", tmp_path / "p.pprof")
        stacks = pprof_stacks(tmp_path / "p.pprof", "-sample_index=samples")
    assert {stack[stack.index("_start"):] for stack in stacks} == {
        "_start;loop;main;spin;handler;add", "_start;loop;handler;add",
        "_start;loop;main;handler;add;builtin;loop;spin;handler;add"}


def test_frames_go_inside_the_call_that_runs_them(collector, connect, program):
    batch = RuntimeBatch(program)
    main, loop = batch.python("main"), batch.at_loop
    callers = ["in_builtin", "in_cold", "in_start"]
    batch.with_items(batch.python("by_function"), loop, main, loop).add_calls("in_loop", *callers)
    batch.with_items(batch.python("by_address"), at_stack(-6), main, at_stack(4))
    batch.add_calls("in_loop", *callers)
    batch.with_items(batch.python("lost"), 3).add_calls("in_builtin", "in_loop", "in_start")
    batch.with_items(batch.python("last"), at_stack(0), main, at_stack(40))
    batch.add_calls("in_builtin", "in_loop")
    batch.with_items(batch.python("deep"), loop, batch.python("[truncated]"), is_cut=True)
    batch.add_calls("in_loop", *callers)
    batch.with_items(batch.python("caller"), loop).add_calls("in_loop", *callers)
    assert stored_stacks(collector, connect(collector), program, batch) == {
        "_start;loop;main;builtin;loop;by_function": "complete",
        "_start;loop;main;builtin;loop;by_address": "complete",
        "_start;loop;caller;builtin;loop": "complete",
        "_start;loop;lost;builtin": "complete",
        "main;loop;last;builtin": "truncated",
        "_start;loop;[truncated];builtin;loop;deep": "truncated",
    }


def test_a_kernel_chain_stays_innermost(collector, connect, program):
    batch = RuntimeBatch(program, METHOD_FP)
    kernel = [batch.address(batch.binary(KIND_KERNEL, b"kernel", "[kernel]"), 16)]
    batch.with_items(batch.python("inner"), batch.at_loop, batch.python("main"), batch.at_loop)
    batch.add_chain([batch.code["in_loop"], batch.code["in_builtin"]], kernel)
    (folded,) = stored_stacks(collector, connect(collector), program, batch)
    assert re.fullmatch("main;builtin;loop;inner;[^;]*kernel[^;]*", folded)


def test_stitched_frames_get_their_boundaries_or_are_refuted(collector, connect, program):
    batch = RuntimeBatch(program)
    callers = ["in_builtin", "in_loop", "in_builtin", "in_cold", "in_start"]
    for _ in range(8):
        batch.add_calls("in_loop", *callers)
    outer = batch.python("middle"), at_stack(4), batch.python("main")
    # A copy ends at the same address whatever its length, so the cut ones are moved down.
    batch._last_stack_end += 8 * WORD_BYTES
    for name, distance in (("confirmed", 4), ("refuted", 2)):
        batch.with_items(batch.python(name), at_stack(-2), *outer, at_stack(distance))
        batch.add_copy(batch.code["in_loop"], {1: batch.code["in_builtin"]}, 2 * WORD_BYTES)
    assert stored_stacks(collector, connect(collector), program, batch) == {
        "_start;loop;builtin;loop;builtin;loop": "complete",
        "_start;loop;main;builtin;loop;middle;builtin;loop;confirmed": "stitched",
        "main;middle;builtin;loop;refuted": "truncated",
    }


def test_stack_addresses_of_a_32_bit_process_count_its_words(collector, connect, tmp_path):
    (tmp_path / "a.s").write_text(
        INTERPRETER.replace("%r", "%e").replace(", 8;", ", 4;").replace(" 16;", " 8;"))
    batch = RuntimeBatch(program := assemble(tmp_path, "-m32"))
    batch.with_items(batch.python("inner"), at_stack(-5), batch.python("main"), at_stack(3))
    batch._flags |= FLAG_32_BIT
    callers = {1: "in_builtin", 3: "in_cold", 5: "in_start"}
    words = {position: batch.code[name] for position, name in callers.items()}
    batch.add_copy(batch.code["in_loop"], words, 24)
    assert stored_stacks(collector, connect(collector), program, batch) == {
        "_start;loop;main;builtin;loop;inner": "complete"}


@pytest.mark.parametrize("column", [varints(2, 4000), varints(2, 4002), varints(4, 0),
                                    varints(2 * 8193, *[0] * 8193), varints(2, 0, 0)],
                         ids=["frame", "function", "short", "deep", "long"])
def test_a_malformed_runtime_stack_is_refused(collector, connect, program, column):
    batch = RuntimeBatch(program).with_items().add_calls("in_loop", "in_start")
    batch.columns["runtime"] = column
    assert connect(collector).greet().submit(batch) == REFUSED


def test_release_1_stores_the_native_frames(start_collector, connect, program):
    if "FARSTACK_RELEASE_1" not in os.environ:
        pytest.skip("needs a build of release 1")
    collector = start_collector(build=Path(os.environ["FARSTACK_RELEASE_1"]))
    batch = RuntimeBatch(program)
    batch.fields["runtimes"] = [["python", "3.11.2", str(program), "", 1, 0]]
    batch.with_items(batch.python("main"), batch.at_loop)
    batch.add_calls("in_builtin", "in_loop", "in_start")
    assert stored_stacks(collector, connect(collector), program, batch) == {
        "_start;loop;builtin": "complete"}


@needs_root
def test_each_callback_is_under_the_c_function_that_calls_it(tmp_path, workload):
    store = record(tmp_path / "data", "-F", 999, "--", runtime_program("python3"),
                   WORKLOADS / "callbacks.py", 2, 1,
                   workload("callbacks.c", "-shared", "-fPIC"))
    checked = 0
    for folded, count in store.rows(
            "SELECT folded, sum(count) FROM samples JOIN stacks USING (stack_id) WHERE "
            "ending = 'complete' AND folded GLOB '*;in_red*' GROUP BY stack_id"):
        assert folded.startswith("_start;"), folded
        calls = ";".join(re.findall(r"\b(?:call|in)_(?:red|blue|often)\b", folded))
        assert re.fullmatch(r"(call_(\w+);in_\2;?)*(call_\w+)?", calls), folded
        checked += count
    assert checked > 200
