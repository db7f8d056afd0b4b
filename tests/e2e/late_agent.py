"""Builds the programs for workloads/late_agent.sh, and checks what was stored of them."""

from harness import WORKLOADS, compile_program

SCRIPT = WORKLOADS / "late_agent.sh"


def build_programs(folder):
    """The programs differ only in the name of one function, so a wrong file gives a wrong name."""
    for name in "first", "second", "marker":
        compile_program(WORKLOADS / "spin.c", folder / name, f"-Dspin=spin_of_{name}")


def check_names(stacks, must_be_named=("untouched", "deleted", "contained")):
    def count(program, function=""):
        return sum(samples for stack, samples in stacks.items()
                   if stack.startswith(f"{program};") and function in stack)

    for program in must_be_named:
        assert count(program, "spin_of_first") > 0, (program, stacks)
    for program in "overwritten", "recreated", "replaced":
        assert count(program) > 0 and count(program, "spin_of") == 0, (program, stacks)
    assert not any("spin_of_second" in stack for stack in stacks), stacks
