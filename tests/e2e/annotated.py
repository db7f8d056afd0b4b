"""Builds of workloads/annotated.c, with samples at chosen instructions."""

import json
import platform
import re

import pytest
from harness import WORKLOADS, build_id, compile_program, farstack, run
from wire import KIND_ELF, STORED, Batch, Connection

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
SOURCE = (WORKLOADS / "annotated.c").read_text()
LINES = SOURCE.splitlines()


def line_of(comment):
    (number,) = [number for number, line in enumerate(LINES, 1) if f"/* {comment} */" in line]
    return number


def disassemble(program, function, objdump="objdump"):
    """objdump's text for each address."""
    listing = run(objdump, "-w", "--no-show-raw-insn", f"--disassemble={function}", program).stdout
    return {int(address, 16): " ".join(text.split())
            for address, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.M)}


def annotate(*arguments, **options):
    return json.loads(farstack("annotate", "--format", "json", *arguments, **options).stdout)


def send_chains(collector, program, chains, **fields):
    """`chains` maps offsets, leaf first, to a count. In a PIE, code's offset is its address."""
    batch = Batch()
    batch.fields |= fields
    binary = batch.binary(KIND_ELF, bytes.fromhex(build_id(program)), f"/opt/{program.name}")
    for offsets, count in chains.items():
        chain = [batch.address(binary, offset) for offset in offsets]
        for _ in range(count):
            batch.add_chain(chain)
    send(collector, batch)


def send(collector, batch):
    with Connection(collector.address) as connection:
        assert connection.greet(batch.fields["host"]).submit(batch) == STORED
    collector.settle()


class Build:
    """Of its 100 samples, 50 are in mix, 30 in the division, 15 in callee and 5 in complain."""

    def __init__(self, directory, *flags, source=SOURCE):
        directory.mkdir(parents=True, exist_ok=True)
        self.source = directory / "annotated.c"
        self.source.write_text(source)
        self.program = compile_program(self.source, directory / "annotated", "-pie", *flags)
        self.id = build_id(self.program)
        self.code = disassemble(self.program, "work") | disassemble(self.program, "work.cold")
        self.in_mix, _, self.division = self.find("div")
        (self.call,), (self.cold_call,) = self.find("<callee>"), self.find("<complain>")

    def find(self, text):
        return [address for address in self.code if text in self.code[address]]

    def after(self, address):
        return min(other for other in self.code if other > address)

    def send(self, collector, *add_options, **fields):
        farstack("debuginfo", "add", "--server", collector.url, *add_options, self.program)
        callee, complain = (min(disassemble(self.program, name)) for name in ("callee", "complain"))
        send_chains(collector, self.program, {
            (self.in_mix,): 50, (self.division,): 30, (callee, self.after(self.call)): 15,
            (complain, self.after(self.cold_call)): 5}, **fields)
        return self
