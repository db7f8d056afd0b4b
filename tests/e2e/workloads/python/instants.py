"""Does little but call, return, yield and raise, under the thread name `busy`.

It first traces one round, and writes each call's [caller, line, callee] to a JSON file.
Usage: instants.py FILE SECONDS
"""

import ctypes
import json
import sys
import threading
import time


class Point:
    def __init__(self, x):
        self.x = x

    def __lt__(self, other):
        return self.x < other.x

    @property
    def double(self):
        return add(self.x, self.x)


def add(a, b):
    return a + b


def count(limit):
    for number in range(limit):
        yield add(number, 1)


def delegate(limit):
    yield from count(limit)


def make_generator():
    return delegate(3)


def fail():
    raise KeyError


def negate(number):
    return -number


def make_closure(value):
    def get():
        return value
    return get


async def ready():
    return 1


async def wait():
    return await ready()


def with_generators():
    made = make_generator()
    sum(made)
    for _ in count(3):
        pass


def with_callbacks():
    sorted(map(negate, (1, 2, 3)))
    min(Point(1), Point(2))


def with_exceptions():
    try:
        fail()
    except KeyError:
        pass
    try:
        wait().send(None)
    except StopIteration:
        pass


def with_calls():
    make_closure(Point(1).double)()


def work(rounds):
    for _ in range(rounds):
        with_generators()
        with_callbacks()
        with_exceptions()
        with_calls()


def trace(frame, event, _):
    def name(code):
        return getattr(code, "co_qualname", code.co_name)
    if event == "call":
        calls.add((name(frame.f_back.f_code), frame.f_back.f_lineno, name(frame.f_code)))


def run(seconds):
    end = time.thread_time() + seconds
    prctl(15, b"busy")
    while time.thread_time() < end:
        work(1000)
    prctl(15, b"rest")


prctl = ctypes.CDLL(None).prctl
calls = set()
sys.setprofile(trace)
work(1)
sys.setprofile(None)
with open(sys.argv[1], "w") as out:
    json.dump(sorted(calls), out)
# In a free-threaded build, this thread runs its own copy of the bytecode.
second = threading.Thread(target=run, args=[float(sys.argv[2]) / 2])
second.start()
run(float(sys.argv[2]) / 2)
second.join()
