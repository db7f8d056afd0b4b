"""Makes true last branch records (LBR) without hardware, by stepping through an x86-64 program."""

import collections
import re
import struct

import perf_data
from harness import build_id, run

DEPTH = 32
BRANCH_STACK, BRANCH_USER, BRANCH_ANY, BRANCH_ANY_CALL = 1 << 11, 1, 8, 16
Mapping = collections.namedtuple("Mapping", "start end offset path")


class Trace:
    """`records` is a list of LBRs, each a list of (source, target) with the newest first."""

    def __init__(self, stepper, program, *arguments, steps):
        maps, addresses = run(stepper, steps, program, *arguments).stdout.split("\n\n")
        self.program = program
        self.mappings = [
            Mapping(*(int(number, 16) for number in numbers), path) for *numbers, path
            in re.findall(r"^(\w+)-(\w+) r-xp (\w+) \S+ \d+ +(/.*)$", maps, re.M)]
        self.own, = (mapping for mapping in self.mappings if mapping.path == str(program))
        code = re.search(r"LOAD +0x(\w+) 0x(\w+) .* R E ", run("readelf", "-lW", program).stdout)
        self.bias = self.own.start - self.own.offset + int(code[1], 16) - int(code[2], 16)
        listing = run("objdump", "-d", "--no-show-raw-insn", program).stdout
        names = {int(address, 16) + self.bias: name
                 for address, name in re.findall(r"^ +(\w+):\t(\w+)", listing, re.M)}
        self.returns = {address for address, name in names.items() if name == "ret"}
        listed = list(names)
        following = dict(zip(listed, listed[1:]))
        path = [int(address, 16) for address in addresses.split()]
        # What a library does within itself is left out.
        taken = [(source, target) for source, target in zip(path, path[1:])
                 if (following.get(source) != target or names[source] == "jmp")
                 and (self.holds(source) or self.holds(target))]
        self.records = [taken[end - DEPTH:end][::-1] for end in range(2 * DEPTH, len(taken), 29)]

    def holds(self, address):
        return self.own.start <= address < self.own.end

    def recording(self, branch_type=BRANCH_ANY, records=None):
        """A perf.data file of cycles, as `perf record -j any,u` would write."""
        attr = bytearray(perf_data.attr(kind=0, flags=perf_data.BUILD_ID))
        struct.pack_into("<Q", attr, 24, struct.unpack_from("<Q", attr, 24)[0] | BRANCH_STACK)
        struct.pack_into("<Q", attr, 72, BRANCH_USER | branch_type)
        samples = []
        for number, record in enumerate(records or self.records):
            body = perf_data.sample(perf_data.SECOND + number, record[0][1])[8:]
            body += struct.pack("<Q", len(record))
            body += b"".join(struct.pack("<QQQ", *branch, 0) for branch in record)
            samples.append(perf_data.record(9, body, perf_data.USER))
        mmaps = [perf_data.mmap2(1, path, b"\x14\0\0\0" + bytes.fromhex(build_id(path)), start,
                                 end - start, offset, perf_data.USER | perf_data.MMAP_BUILD_ID)
                 for start, end, offset, path in self.mappings]
        return perf_data.pipe_form(perf_data.comm(0, self.program.name), *mmaps, *samples,
                                   attrs=(bytes(attr),))

    def script(self):
        """What `perf script --show-mmap-events -F ip,brstack` would print, for llvm-profgen."""
        start, end, offset, path = self.own
        lines = [f"PERF_RECORD_MMAP2 7/7: [{start:#x}({end - start:#x}) @ {offset:#x} 00:00 1 0]: "
                 f"r-xp {path}"]
        for record in self.records:
            entries = " ".join(f"{source:#x}/{target:#x}/P/-/-/0 " for source, target in record)
            lines.append(f" {record[0][1]:x} {entries}")
        return "\n".join(lines) + "\n"

    def aggregated(self):
        """The branches and the ranges between them, for `perf2bolt -pa`."""
        counts = collections.Counter()

        def place(address):
            return f"{address - self.bias:x}" if self.holds(address) else "X:0"

        for record in self.records:
            for source, target in record:
                counts[f"B {place(source)} {place(target)} {{}} 0"] += 1
            for (end, _), (source, start) in zip(record, record[1:]):
                if self.holds(start) and self.holds(end):
                    # With f, the range was entered from outside its function, as by a return.
                    kind = "f" if source in self.returns or not self.holds(source) else "F"
                    counts[f"{kind} {place(start)} {place(end)} {{}}"] += 1
        return "".join(line.format(count) + "\n" for line, count in counts.items())
