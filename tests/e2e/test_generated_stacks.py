"""How the collector joins the frames of a runtime that generates code with the native ones."""

import os
import random
from pathlib import Path

import pytest

from test_placement import INTERPRETER, RuntimeBatch, assemble, stored_stacks
from wire import FLAG_RUNTIME, KIND_KERNEL, METHOD_FP, REFUSED, WORD_BYTES, varints, zigzag

KIND_ANONYMOUS = 3
ENTER, LEAVE = 1 * 4 + 3, 2 * 4 + 3
STACK_WORD = 1


class GeneratedBatch(RuntimeBatch):
    """Its items are bytes. Stack addresses are in words from the one before."""

    def __init__(self, program, **options):
        super().__init__(program, **options)
        memory = self.binary(KIND_ANONYMOUS, b"memory", "[anon]")
        for index, name in enumerate(["compiled", "other_compiled", "trampoline"]):
            self.code[name] = self.address(memory, 0x7000_0100 + 0x100 * index)

    def java(self, name):
        return varints(self.runtime_frame("java", name) * 4)

    def native(self, name):
        return varints(self.code[name] * 4)

    def enter(self, pc, distance=0):
        return varints(ENTER, self.code[pc] + 1 if pc else 0, zigzag(distance) + 1)

    def leave(self, pc, *callers):
        """The next `enter` lies 2 * len(callers) words further out."""
        words = [number for name in callers for number in (1, self.code[name] * 4)]
        return varints(LEAVE, self.code[pc] + 1, zigzag(10) + 1, 0, 2 * len(callers) * WORD_BYTES,
                       len(callers), *words)

    def to_root(self):
        return self.leave("in_loop", "in_start")

    def with_items(self, *items, is_cut=False):
        self.columns["runtime"] += varints(2 * len(items) + is_cut) + b"".join(items)
        self._flags = FLAG_RUNTIME
        return self


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("virtual_machine")
    (folder / "a.s").write_text(INTERPRETER)
    return assemble(folder)


@pytest.fixture
def stacks_of(collector, connect, program):
    return lambda batch: stored_stacks(collector, connect(collector), program, batch)


def test_runs_and_native_stretches_are_joined_in_the_order_of_the_calls(stacks_of, program):
    batch = GeneratedBatch(program)
    enter, java, root = batch.enter, batch.java, batch.to_root()
    batch.with_items(enter("compiled"), java("leaf"), java("main"), root).add_calls("compiled")
    batch.with_items(enter("compiled"), java("calls_out"), root).add_calls("in_builtin", "compiled")
    batch.with_items(enter(None), java("without_pc"), root).add_calls("in_builtin", "compiled")
    batch.with_items(enter("in_builtin"), batch.native("in_builtin"), java("in_file"), root)
    batch.add_calls("in_builtin")
    batch.with_items(enter("compiled"), java("callback"),
                     batch.leave("in_loop", "in_builtin", "other_compiled"),
                     enter("other_compiled", 4), java("main"), root).add_calls("compiled")
    kernel = [batch.address(batch.binary(KIND_KERNEL, b"kernel", "[kernel]"), 16)]
    batch.with_items(enter("compiled"), java("faults"), root).add_calls("compiled", kernel=kernel)
    assert stacks_of(batch) == dict.fromkeys([
        "_start;loop;main;leaf", "_start;loop;calls_out;builtin", "_start;loop;without_pc;builtin",
        "_start;loop;in_file;builtin", "_start;loop;main;builtin;loop;callback",
        "_start;loop;faults;[kernel]+0x10"], "complete")


def test_native_frames_that_do_not_lead_to_a_run_leave_the_stack_unverified(stacks_of, program):
    batch = GeneratedBatch(program)
    enter, java, root = batch.enter, batch.java, batch.to_root()
    batch.with_items(enter("compiled"), java("other_pc"), root)
    batch.add_calls("in_builtin", "other_compiled")
    batch.with_items(enter("compiled", 100), java("beyond_copy"), root)
    batch.add_calls("in_builtin", "in_loop")
    batch.with_items(enter("compiled"), java("callback"), batch.leave("in_loop", "in_builtin"),
                     enter("other_compiled", 100), java("beyond_stretch"), root)
    batch.add_calls("compiled")
    assert stacks_of(batch) == dict.fromkeys([
        "_start;loop;other_pc;builtin", "_start;loop;beyond_copy;loop;builtin",
        "_start;loop;beyond_stretch;builtin;loop;callback"], "unverified")


def test_a_step_that_may_skip_a_native_caller_leaves_the_stack_unverified(collector, connect,
                                                                          tmp_path):
    """`bare` has no CFI, and its code does not show the size of its frame."""
    (tmp_path / "a.s").write_text(INTERPRETER + """
        .type bare, @function
        bare: sub %rax, %rsp; call loop; .Lin_bare: jmp *%rax; .size bare, . - bare
    """)
    batch = GeneratedBatch(program := assemble(tmp_path))
    record = [0, zigzag(64) * 4 + STACK_WORD, 0, batch.code["compiled"] * 4]
    # The frame record is the third and fourth word. A return address below it may be in use.
    for name, count, words in [("sure", 2, [2, *record[1:]]),
                               ("unsure", 3, [1, batch.code["trampoline"] * 4, *record])]:
        stretch = varints(LEAVE, batch.code["in_bare"] + 1, zigzag(10) + 1, 2 * WORD_BYTES + 1,
                          4 * WORD_BYTES, count, *words)
        batch.with_items(batch.enter("compiled"), batch.java("callback"), stretch,
                         batch.enter("compiled", 4), batch.java(name), batch.to_root())
        batch.add_calls("compiled")
    assert stored_stacks(collector, connect(collector), program, batch) == {
        "_start;loop;sure;bare;callback": "complete",
        "_start;loop;unsure;bare;callback": "unverified"}


def test_a_stack_without_its_outer_frames_is_truncated(stacks_of, program):
    batch = GeneratedBatch(program)
    enter, java = batch.enter("compiled"), batch.java
    batch.with_items(enter, java("cut"), java("[truncated]"), is_cut=True).add_calls("compiled")
    batch.with_items(enter, java("never_left")).add_calls("compiled")
    batch.with_items(enter, java("inner"), batch.to_root(), java("stray")).add_calls("compiled")
    batch.with_items(enter, java("short"), batch.leave("in_loop")).add_calls("compiled")
    assert stacks_of(batch) == dict.fromkeys(
        ["[truncated];cut", "never_left", "stray;_start;loop;inner", "loop;short"], "truncated")


def test_a_run_replaces_the_rest_of_a_frame_pointer_chain(stacks_of, program):
    batch = GeneratedBatch(program, method=METHOD_FP)
    batch.with_items(varints(ENTER, batch.code["compiled"] + 1, 0), batch.java("main"),
                     batch.to_root())
    batch.add_chain([batch.code[name] for name in ["in_builtin", "compiled", "in_cold"]])
    assert stacks_of(batch) == {"_start;loop;main;builtin": "unverified"}


@pytest.mark.parametrize("item", [
    [ENTER], [ENTER, 4000, 0], [LEAVE, 0, 1, 0, 0, 0], [LEAVE, 4000, 1, 0, 0, 0],
    [LEAVE, 1, 1, 0, 65536, 0], [LEAVE, 1, 1, 0, 8, 2, 0, 0, 0, 0], [LEAVE, 1, 1, 0, 16, 1, 2, 0],
    [LEAVE, 1, 1, 0, 8, 1, 0, 4000], [LEAVE, 1, 1, 0, 8, 1]],
    ids=["short", "enter's pc", "no pc", "leave's pc", "length", "count", "gap", "word", "no word"])
def test_a_malformed_item_is_refused(collector, connect, program, item):
    batch = GeneratedBatch(program)
    batch.with_items(batch.enter("compiled"), varints(*item)).add_calls("compiled")
    assert connect(collector).greet().submit(batch) == REFUSED


@pytest.mark.parametrize("options", [{}, {"method": METHOD_FP}], ids=["dwarf", "fp"])
def test_items_in_any_order_are_stored(collector, stacks_of, program, options):
    batch, chance = GeneratedBatch(program, **options), random.Random(1)
    items = [batch.enter("compiled"), batch.enter(None, -1 << 62), varints(ENTER, 0, 0),
             batch.to_root(), batch.leave("compiled"), varints(LEAVE, 1, 0, 2**64 - 1, 65535, 0),
             batch.java("method"), batch.native("in_loop"), varints(batch.at_loop), varints(3),
             varints(zigzag(2) * 4 + 1)]
    for length in [*range(1, 9)] * 40 + [8192]:
        batch.with_items(*chance.choices(items, k=length), is_cut=chance.random() < 0.2)
        if options:
            batch.add_chain([batch.code["in_builtin"], batch.code["compiled"]])
        else:
            batch.add_calls("in_builtin", chance.choice(["compiled", "in_loop"]))
    stacks_of(batch)
    assert collector.store.count() == batch.fields["count"]


def test_release_1_stores_the_innermost_native_frames(start_collector, connect, program):
    if "FARSTACK_RELEASE_1" not in os.environ:
        pytest.skip("needs a build of release 1")
    collector = start_collector(build=Path(os.environ["FARSTACK_RELEASE_1"]))
    batch = GeneratedBatch(program)
    batch.with_items(batch.enter("compiled"), batch.java("main"), batch.to_root())
    batch.add_calls("in_builtin", "compiled")
    (folded,) = stored_stacks(collector, connect(collector), program, batch)
    assert folded.endswith(";builtin") and "main" not in folded
