"""Wanders through many shapes of call, and writes its own backtrace at each stop to a JSON file.

At a stop it computes and sleeps under a thread name that is the stop's key in that file.
Usage: stops.py FILE STOPS
"""

import asyncio
import contextlib
import ctypes
import json
import os
import random
import signal
import sys
import threading
import time
import weakref

PR_SET_NAME = 15
libc = ctypes.CDLL(None)
choices = random.Random(1)
backtraces = {}
shapes = []


def note(frame):
    key = f"stop-{len(backtraces)}"
    backtraces[key] = []
    while frame:
        code = frame.f_code
        backtraces[key].append([getattr(code, "co_qualname", code.co_name),
                                os.fsencode(code.co_filename).decode(errors="backslashreplace"),
                                frame.f_lineno])
        frame = frame.f_back
    return key.encode()


def stop():
    """Only C code runs under the stop's name, and all of it from one line."""
    call, here, work = libc.prctl, sys._getframe, range(100_000)
    call(PR_SET_NAME, note(here())), sum(work), time.sleep(0.001), call(PR_SET_NAME, b"between")


def go(depth):
    return choices.choice(shapes)(depth - 1) if depth else stop()


def shape(function):
    shapes.append(function)
    return function


class Mill:
    def __init__(self, depth=None):
        self.depth = depth
        if depth is not None:
            go(depth)

    def turn(self, depth):
        go(depth)

    def __getitem__(self, depth):
        go(depth)

    def __add__(self, depth):
        go(depth)

    @property
    def flour(self):
        go(self.depth)

    class Wheel:
        @staticmethod
        def spin(depth):
            go(depth)


shapes += [Mill().turn, Mill.Wheel.spin, lambda depth: Mill()[depth], lambda depth: Mill() + depth,
           lambda depth: [go(depth) for _ in "x"], lambda depth: sorted([depth], key=go),
           lambda depth: list(go(depth) for _ in "x")]


@shape
def constructor(depth):
    """The interpreter specialises the call after a few rounds."""
    for argument in [None] * 20 + [depth]:
        Mill(argument)


@shape
def attribute(depth):
    mill = Mill()
    mill.depth = depth
    return mill.flour


@shape
def closure(depth):
    def inner():
        return go(
            depth
        )
    return inner()


@shape
def class_body(depth):
    class Body:
        go(depth)


def relay(inner):
    yield from inner


@shape
def generator(depth):
    def produce():
        yield
        go(depth)
        yield
    for _ in relay(produce()):
        pass


@shape
def thrown(depth):
    def catch():
        try:
            yield
        except KeyError:
            go(depth)
        yield
    outer = relay(relay(catch()))
    next(outer)
    outer.throw(KeyError())


@shape
def context(depth):
    @contextlib.contextmanager
    def manager():
        try:
            yield
        finally:
            go(depth)
    with contextlib.suppress(KeyError), manager():
        raise KeyError


@shape
def coroutine(depth):
    async def items():
        await asyncio.sleep(0)
        yield go(depth)

    async def consume():
        async for _ in items():
            pass

    async def main():
        await asyncio.gather(consume())
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(main())
    go(depth)


@shape
def callback(depth):
    compare = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: go(depth) or 0)
    libc.qsort(ctypes.create_string_buffer(2), ctypes.c_size_t(2), ctypes.c_size_t(1), compare)


@shape
def finaliser(depth):
    class Doomed:
        def __del__(self):
            go(depth)
    Doomed()


@shape
def weak_reference(depth):
    weakref.finalize(Mill(), go, depth)


@shape
def handler(depth):
    if threading.current_thread() is not threading.main_thread():
        return go(depth)
    signal.signal(signal.SIGUSR1, lambda *_: go(depth))
    signal.raise_signal(signal.SIGUSR1)


@shape
def thread(depth):
    worker = threading.Thread(target=go, args=[depth])
    worker.start()
    worker.join()


@shape
def recursion(depth, calls=40):
    return recursion(depth, calls - 1) if calls else go(depth)


@shape
def compiled(depth):
    """The code is freed afterwards, so the next one often has the same address."""
    number = choices.randrange(1000)
    name = choices.choice(["plain", "moulé", "мельница", "粉ひき", "𠮷"]) + str(number)
    # With -X perf, Python itself fails on a name that is not UTF-8.
    odd = "/a/b" if "perf" in sys._xoptions else "/not-utf-8/\udcff"
    file = choices.choice(["/a/plain", "/é/ü", "/粉/🌾", odd]) + f"{number}.py"
    gap = "\n" * choices.choice([0, 1, 130, 700])
    filler = "    depth += 0\n" * choices.choice([0, 3, 400])
    source = (f"{gap}def {name}(depth):\n{filler}{gap}    return go({gap}"
              f"depth{' + 0' * choices.choice([0, 150])})\n{filler}")
    names = {"go": go}
    exec(compile(source, file, "exec"), names)
    names.pop(name)(depth)


shapes += [compiled] * 3

with contextlib.suppress(ImportError):
    import greenlet

    @shape
    def green(depth):
        greenlet.greenlet(go).switch(depth)

sys.setrecursionlimit(5000)
for first in shapes:
    first(0)
while len(backtraces) < int(sys.argv[2]):
    go(choices.randrange(1, 7))
with open(sys.argv[1], "w") as out:
    json.dump(backtraces, out)
