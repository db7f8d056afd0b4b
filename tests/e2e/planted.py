"""Plants exact samples in a real collector, and a small fleet whose answers are known.

    planter = Planter()
    planter.add({("main", "parse", inlined("hash"), kernel("clear_page")): 30}, host="web1")
    store = planter.send(collector)  # Started with KEEP_ALL, unless `time` is recent.

The functions are compiled into real binaries, which the collector asks for, unwinds and names.
To fill a data directory for a look by hand: planted.py DIR
"""

import hashlib
import os
import re
import sys
import tempfile
from collections import defaultdict, namedtuple
from pathlib import Path

import wire
from harness import Collector, build_id, run

START = 1_700_000_000  # 2023-11-14T22:13:20Z, the start of a bucket.
PERIOD = 100_000_000  # A hundred samples in a bucket of ten seconds are one core.
KEEP_ALL = ["--retention", "none", "--rollup", "none"]  # START is long past the defaults.
KERNEL_FUNCTION_BYTES = 0x100

# `state` is what the `binaries` view will say. Names that C cannot spell need "symbols".
Module = namedtuple("Module", "name state", defaults=["debuginfo"])
Frame = namedtuple("Frame", "kind name line module", defaults=[1, None])
SERVER = Module("server")


def user(name, line=1, module=SERVER):
    """A function at a line of /src/MODULE.c. In a stack a plain name means the same."""
    return Frame("user", name, line, module)


def inlined(name, line=1):
    """A function that was inlined into the frame before it."""
    return Frame("inlined", name, line)


def kernel(name):
    return Frame("kernel", name)


def jit(name):
    """A stack that has one is walked by frame pointers, so its ending is `unverified`."""
    return Frame("jit", name)


# One code address: a user function and those inlined into it, or one frame of another kind.
Place = namedtuple("Place", "frames is_outermost")


def _places(stack, ending):
    runs = []
    for frame in stack:
        frame = frame if isinstance(frame, Frame) else user(frame)
        if frame.kind == "inlined":
            runs[-1].append(frame)
        else:
            runs.append([frame])
    return [Place(tuple(frames), index == 0 and ending == "complete")
            for index, frames in enumerate(runs)]


def _source(module, places, spell):
    """C in which the label `place_N` follows a call at the Nth place. No function has a frame."""
    bodies = defaultdict(list)
    for number, place in enumerate(places):
        # An undefined return address is how the CFI marks the outermost frame.
        rule = r".cfi_undefined rip\n" * place.is_outermost
        code = (rf'asm volatile(".cfi_remember_state\n{rule}call *%%rax\n'
                rf'place_%c0: nop\n.cfi_restore_state" :: "i"({number}));')
        for frame in reversed(place.frames):
            guard = f"if (place == {number}) " * (frame.kind == "inlined")
            bodies[frame.kind, spell(frame.name)].append(f"#line {frame.line}\n{guard}{code}\n")
            code = f"{spell(frame.name)}({number});"
    heads = {key: f"void {key[1]}(void)" if key[0] == "user" else
             f"static inline __attribute__((always_inline)) void {key[1]}(int place)"
             for key in bodies}
    file = module.name if module.state == "debuginfo" else "module"
    return "".join([f'#line 1 "/src/{file}.c"\n', *(f"{head};\n" for head in heads.values()),
                    *(f"{heads[key]} {{\n{''.join(body)}}}\n" for key, body in bodies.items())])


class _Binary:
    def __init__(self, module, places):
        placeholders = {}

        def spell(name):
            if module.state == "debuginfo":
                return name
            return placeholders.setdefault(name, f"function_{len(placeholders)}")

        with tempfile.TemporaryDirectory() as directory:
            source, path = Path(directory, "module.c"), Path(directory, "module")
            source.write_text(_source(module, places, spell))
            identity = hashlib.sha1(repr((module, places)).encode()).hexdigest()
            run("gcc", "-O1", "-w", "-shared", "-nostdlib", "-fno-builtin", "-fvisibility=hidden",
                f"-Wl,--build-id=0x{identity}", *["-g"] * (module.state == "debuginfo"),
                "-o", path, source)
            # A small shared object's code has the same address as offset.
            self.offsets = {places[int(number)]: int(address, 16) for address, number
                            in re.findall(r"(\w+) t place_(\d+)", run("nm", path).stdout)}
            renames = [f"--redefine-sym={old}={new}" for new, old in placeholders.items()]
            run("objcopy", "--wildcard", "--strip-symbol=place_*",
                *(["--strip-all"] if module.state == "stripped" else renames), path)
            self.id, self.content = bytes.fromhex(build_id(path)), path.read_bytes()


class _Kernel:
    def __init__(self, places):
        names = [place.frames[0].name for place in places] + ["_etext"]
        self.offsets = {place: number * KERNEL_FUNCTION_BYTES + 8
                        for number, place in enumerate(places, 1)}
        self.content = os.fsencode("farstack-symbols 1\n" + "".join(
            f"{number * KERNEL_FUNCTION_BYTES:x} T {name}\n"
            for number, name in enumerate(names, 1)))
        self.id = hashlib.sha1(self.content).digest()


class _Batch(wire.Batch):
    def __init__(self, host, method, files):
        super().__init__(host, method)
        self._method, self._files, self._binaries = method, files, {}

    def _address_of(self, place):
        frame = place.frames[0]
        if frame.kind == "jit":
            return self.function(frame.name)
        module, file = frame.module, self._files[frame.module]
        if module not in self._binaries:
            self._binaries[module] = (
                self.binary(wire.KIND_ELF, file.id, f"/opt/{module.name}",
                            module.state != "missing")
                if module else self.binary(wire.KIND_KERNEL, file.id, "kernel", True))
        return self.address(self._binaries[module], file.offsets[place])

    def add_places(self, places, count, weight):
        addresses = {"kernel": [], "user": []}
        for place in reversed(places):
            side = "kernel" if place.frames[0].kind == "kernel" else "user"
            addresses[side].append(self._address_of(place))
        in_kernel, in_user = addresses.values()
        for _ in range(count):
            if self._method == wire.METHOD_FP:
                self.add_chain(in_user, in_kernel, weight)
                continue
            self.add_copy(in_user[0], dict(enumerate(in_user[1:])),
                          wire.WORD_BYTES * (len(in_user) - 1), weight, in_kernel)


class Planter:
    """Collects samples, and then sends them as agents would."""

    def __init__(self):
        self._plans = []

    def add(self, stacks=None, *, host="web1", time=START, seconds=10, labels=None, service="",
            container="", comm="server", thread="worker", pid=42, event="cpu-clock", state="",
            weight=PERIOD, ending="complete", losses=None):
        """Adds what one thread did from `time` on, while its host was watched for `seconds`.

        `stacks` maps each stack to its number of samples, each of `weight`. A stack is a tuple of
        frames, outermost first, or a string of names. `ending` is "complete", "truncated" or
        "unverified"; a stack is cut at a "missing" module and ends in `no_binary` there. `losses`
        maps reasons to counts.
        """
        by_method = defaultdict(list)
        for stack, count in (stacks or {}).items():
            places = _places(stack.split() if isinstance(stack, str) else stack, ending)
            kinds = {place.frames[0].kind for place in places}
            is_walked = ending == "unverified" or "jit" in kinds or "user" not in kinds
            by_method[wire.METHOD_FP if is_walked else wire.METHOD_DWARF].append((places, count))
        for method, samples in (by_method or {wire.METHOD_DWARF: []}).items():
            hz = 10**9 // weight if event == "cpu-clock" else 0
            self._plans.append((method, samples, weight, {
                "host": host, "start": time, "seconds": seconds,
                "labels": list((labels or {}).items()), "events": [[event, method, hz, 0, 0]],
                "processes": [[pid, 1, comm, f"/opt/{comm}", "", service, container, []]],
                "threads": [[0, pid, thread, state]],
                "losses": [[0, time, *loss] for loss in (losses or {}).items()]}))
            losses = None
        return self

    def _build_files(self):
        """By module, which is None for the kernel."""
        places = defaultdict(dict)
        for _, samples, _, _ in self._plans:
            for stack, _ in samples:
                for place in stack:
                    if place.frames[0].kind != "jit":
                        places[place.frames[0].module][place] = None
        return {module: _Binary(module, list(used)) if module else _Kernel(list(used))
                for module, used in places.items()}

    def send(self, collector, **hello):
        """Returns the collector's store, once all is stored and named. `hello` may be a token."""
        files = self._build_files()
        contents = {file.id: file.content for file in files.values()}
        with wire.Connection(collector.address) as agent:
            agent.greet(**hello)
            for first in range(0, len(self._plans), 32):  # Many batches share a commit.
                plans = self._plans[first:first + 32]
                for method, samples, weight, fields in plans:
                    batch = _Batch(fields["host"], method, files)
                    batch.fields |= fields
                    for places, count in samples:
                        batch.add_places(places, count, weight)
                    agent.send(wire.Message.BATCH, batch.message())
                for _ in plans:
                    ack = agent.expect(wire.Message.ACK)
                    assert not ack.get("status"), ack
                while agent.wanted:
                    identity = agent.wanted.pop()
                    assert agent.upload(identity, contents[identity], 1 << 20) is None
        self._plans = []
        collector.settle()
        return collector.store

    def store(self, data):
        """Sends to a collector of its own, which has stopped when this returns."""
        with Collector(data, *KEEP_ALL) as collector:
            return self.send(collector)


HOSTS = ["web1", "web2", "web3", "web4", "web5"]
OUTLIER = "web4"
RELEASE = START + 60
END = START + 120
LIBC = Module("libc.so.6")
CODEC = Module("libcodec.so", "stripped")
VENDOR = Module("libvendor.so", "missing")


def templates():
    """C++ functions whose names differ only at their end, the heaviest first."""
    tree = "std::_Rb_tree<int, std::pair<int const, std::vector<char, std::allocator<char> > > >::"
    planter = Planter()
    for count, method in (60, "_M_erase"), (30, "operator<"), (10, "operator->"):
        planter.add({("main", jit(tree + method)): count})
    return planter


def fleet():
    """A planter that holds five hosts of shop.service from START to END, in 2 cores each.

    The label `version` is 1 until RELEASE and then 2; `zone` is a, or b on web4 and web5. web5
    samples at half the rate. These are one host's cores of `cpu-clock`:

    | validate     | 0.1 in version 1 and 0.5 in version 2, which so takes 2.4 cores in all      |
    | compact      | 1.5 more on OUTLIER alone, in the thread `janitor`                          |
    | malloc       | 0.3 from parse and 0.1 from render                                          |
    | checksum     | 0.3 at line 71 of /src/server.c, 0.1 at 74, and 0.1 in mix (inlined, at 75) |
    | copy_to_user | 0.2, in the kernel                                                          |
    | applyRules   | 0.2, generated code: `unverified`                                           |
    | walk         | 0.2, recursive and `truncated`                                              |
    | libcodec.so  | 0.2, stripped                                                               |
    | libvendor.so | 0.1, missing: `no_binary`                                                   |
    | parse        | 0.1 of its own                                                              |

    Under `offcpu` each host has 3 threads asleep in lock_inventory, 1 waiting for `io` in
    write_journal and 0.2 `runnable` in parse. web1 has 1,200 `page-faults` of weight 100 in
    render. web2 lost 50 samples to `ring_full` at RELEASE.
    """
    def serve(*frames):
        return ("_start", user("main", 12), user("serve", 30), *frames)

    malloc = user("malloc", 3300, LIBC)
    schedule = kernel("schedule")
    planter = Planter()
    for time in range(START, END, 10):
        version = 1 if time < RELEASE else 2
        for host in HOSTS:
            slower = 2 if host == "web5" else 1

            def add(stacks, **options):
                planter.add({stack: count // slower for stack, count in stacks.items()},
                            host=host, time=time, service="shop.service", weight=PERIOD * slower,
                            labels={"version": str(version), "zone": "ab"[host >= "web4"]},
                            **options)

            add({serve(user("parse", 41)): 10,
                 serve(user("parse", 44), malloc): 30,
                 serve(user("render", 52), malloc): 10,
                 serve(user("validate", 60)): 10 if version == 1 else 50,
                 serve(user("checksum", 71)): 30,
                 serve(user("checksum", 74)): 10,
                 serve(user("checksum", 75), inlined("mix", 66)): 10,
                 serve(user("read", 26, LIBC), kernel("vfs_read"), kernel("copy_to_user")): 20,
                 serve(jit("applyRules")): 20,
                 serve(user("render", 55), user("encode", module=CODEC)): 20,
                 serve(user("license", module=VENDOR)): 10},
                losses={"ring_full": 50} if (host, time) == ("web2", RELEASE) else None)
            add({(user("walk", 81),) * 4: 20}, ending="truncated", thread="indexer")
            if host == OUTLIER:
                add({("_start", user("main", 14), user("compact", 90)): 150}, thread="janitor")
            add({serve(user("lock_inventory", 101), user("pthread_mutex_lock", 93, LIBC),
                       kernel("futex_wait"), schedule): 300}, event="offcpu", state="sleep")
            add({serve(user("write_journal", 110), user("fsync", 27, LIBC), kernel("io_schedule"),
                       schedule): 100}, event="offcpu", state="io")
            add({serve(user("parse", 41), schedule): 20}, event="offcpu", state="runnable")
            if host == "web1":
                planter.add({serve(user("render", 53)): 100}, host=host, time=time, weight=100,
                            event="page-faults", service="shop.service",
                            labels={"version": str(version), "zone": "a"})
    return planter


if __name__ == "__main__":
    fleet().store(Path(sys.argv[1]).resolve())
