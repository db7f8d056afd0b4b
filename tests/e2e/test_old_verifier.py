"""What a recent kernel's verifier accepts, but those of Linux 5.10 and 6.1 refuse."""

import math
import re
import struct

from harness import BUILD, run

INSTRUCTION = struct.Struct("<BBhi")
JUMP_CLASSES, ALWAYS, CALL, EXIT = (5, 6), 0x05, 0x85, 0x95


def edges(code, index):
    """Where an instruction leads, in the verifier's order, and whether that may close a loop."""
    opcode, _, offset, _ = code[index]
    if opcode == EXIT:
        return []
    if opcode == ALWAYS:
        return [(index + 1 + offset, True)]
    if opcode & 7 in JUMP_CLASSES and opcode != CALL:
        return [(index + 1, True), (index + 1 + offset, True)]
    return [(index + 1, False)]


def loops_closed_without_a_jump(code):
    """Searches depth first from the start of each function, as the kernel's check_cfg does."""
    seen = set()
    for start in range(len(code)):
        path = {} if start in seen else {start: iter(edges(code, start))}
        seen.add(start)
        while path:
            index = next(reversed(path))
            target, is_jump = next(path[index], (None, None))
            if target is None:
                del path[index]
            elif target in path and not is_jump:
                yield index
            elif target not in seen:
                seen.add(target)
                path[target] = iter(edges(code, target))


def test_the_search_finds_a_loop_that_is_entered_in_its_middle():
    add, if_not_equal = (0x07, 0, 0, 1), (0x55, 0, -3, 0)
    code = [(ALWAYS, 0, 1, 0), add, add, if_not_equal, (EXIT, 0, 0, 0)]
    assert list(loops_closed_without_a_jump(code)) == [1]


def test_each_loop_of_the_bpf_programs_ends_in_a_jump(tmp_path):
    """Older kernels report any other loop as a "back-edge"."""
    for name, section in ("walker", ".text"), ("walker", "perf_event"), ("peek", "raw_tp"):
        run("llvm-objcopy", f"--dump-section={section}={tmp_path}/code",
            BUILD / f"bpf/{name}.bpf.o", tmp_path / "copy")
        code = list(INSTRUCTION.iter_unpack((tmp_path / "code").read_bytes()))
        assert code and list(loops_closed_without_a_jump(code)) == [], (name, section)


def test_no_chain_of_calls_needs_too_much_stack():
    """Older kernels round each function's stack up to 32 bytes, and allow 512 in all."""
    assembly = (BUILD / "bpf/walker.s").read_text()
    bodies = dict(re.findall(r"^(\w+): +# @\1$(.*?)^\.Lfunc_end", assembly, re.M | re.S))

    def stack_bytes(name):
        offsets = re.findall(r"\(r10 - (\d+)\)", bodies[name])
        offsets += [offset for _, offset in
                    re.findall(r"\t(r\d) = r10\n(?:.*\n){0,12}?\t\1 \+= -(\d+)", bodies[name])]
        own = math.ceil(max([1, *map(int, offsets)]) / 32) * 32
        callees = set(re.findall(r"\tcall ([a-z]\w+)", bodies[name]))
        return own + max(map(stack_bytes, callees), default=0)
    assert 256 < stack_bytes("farstack_walk") <= 512
