"""Python functions that C calls back. Each is named after the C function that calls it.

Usage: callbacks.py DEPTH SECONDS LIBRARY. The callbacks nest DEPTH times. One of them is so short
that many samples fall in the entry and exit of the interpreter's loop."""

import ctypes
import sys
import time

library = ctypes.PyDLL(sys.argv[3])
for function in library.call_red, library.call_blue, library.call_often:
    function.argtypes, function.restype = [ctypes.py_object] * 2, None
end = time.process_time() + float(sys.argv[2])


def in_often(_):
    pass


def in_red(depth):
    library.call_often(in_often, None)
    library.call_blue(in_blue, depth)


def in_blue(depth):
    if depth > 0:
        library.call_red(in_red, depth - 1)


while time.process_time() < end:
    library.call_red(in_red, int(sys.argv[1]))
