"""Checks the stacks of workloads/moved.c."""

import re


def busy_stacks(stacks):
    return {stack: count for stack, count in stacks.items() if stack.startswith("burn;")}


def check_named(stacks):
    busy = busy_stacks(stacks)
    right = sum(count for stack, count in busy.items()
                if re.fullmatch(r"burn;_start;.*;main;burn;outer;inner", stack))
    assert right > 0.8 * sum(busy.values()), busy


def check_unnamed(stacks):
    busy = busy_stacks(stacks)
    assert busy and not any(re.search("inner|outer", stack) for stack in busy), busy
