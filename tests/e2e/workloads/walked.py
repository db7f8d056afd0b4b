"""Runs Python stacks that tests/e2e/walked.py knows. Usage: walked.py SCENE MILLISECONDS"""

import _thread
import os
import sys
import time

PAGE_BYTES = 4096


def grind(ms):
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end:
        for _ in range(2000):
            pass


def nap(ms):
    for _ in range(20):
        time.sleep(ms / 20000)


class Mill:
    def turn(self, ms):
        sorted([ms], key=by_key)


def by_key(ms):
    grind(ms)
    nap(ms)


def in_thread(ms, done):
    grind(ms)
    nap(ms)
    done.release()


def in_child(ms):
    grind(ms)
    nap(ms)
    os._exit(0)


def family(ms):
    """Works and sleeps in a callback from C, in a thread, and in a child."""
    Mill().turn(ms)
    done = _thread.allocate_lock()
    done.acquire()
    _thread.start_new_thread(in_thread, (ms, done))
    done.acquire()
    if os.fork() == 0:
        in_child(ms)
    os.wait()


def told(ms):
    """Waits for a line on stdin first."""
    print("ready", os.getpid(), file=sys.stderr, flush=True)
    sys.stdin.readline()
    family(ms)


def brief(ms):
    """Forks children that each live for two milliseconds."""
    for _ in range(ms // 2):
        if os.fork() == 0:
            grind(2)
            os._exit(0)
        os.wait()


def define(name, file):
    scope = {"grind": grind}
    exec(compile(f"def {name}(ms):\n    grind(ms)", file, "exec"), scope)
    return scope[name]


def absent(ms):
    """Runs a function whose file name lies on a page that is not mapped in."""
    import ctypes
    import mmap
    # Nothing else has this size, so the interpreter has no reason to touch the page.
    function = define("far_away", "/" + "d" * 420 + "/far.py")
    page = id(function.__code__.co_filename) // PAGE_BYTES * PAGE_BYTES
    libc, file = ctypes.CDLL(None), os.memfd_create("page")
    os.write(file, ctypes.string_at(page, PAGE_BYTES))
    map_fixed = 0x10
    libc.mmap(ctypes.c_void_p(page), PAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE,
              mmap.MAP_SHARED | map_fixed, file, 0)
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        assert os.pread(pagemap.fileno(), 8, page // PAGE_BYTES * 8)[7] < 128, "it is present"
    function(ms)


def swapped(ms):
    """Works after having had the kernel swap out all that it can."""
    import ctypes
    libc, pageout = ctypes.CDLL(None), 21
    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
    for start, end in ranges:
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), pageout)
    grind(ms)


def multitude(ms):
    """Runs chains of new functions, whose long file names soon fill the agent's cache."""
    for chain in range(ms // 10):
        scope = {"grind": grind}
        names = [f"f_{chain}_{link}" for link in range(100)] + ["grind"]
        source = "".join(f"def {name}(ms): {callee}(ms)\n"
                         for name, callee in zip(names, names[1:]))
        exec(compile(source, f"/{'d' * 900}/chain_{chain}.py", "exec"), scope)
        scope[names[0]](10)


def descend(depth, function, ms):
    return descend(depth - 1, function, ms) if depth else function(ms)


def deep(ms):
    """Works at a great depth each time that it is told to, in a function named by the line."""
    print("ready", file=sys.stderr, flush=True)
    for line in sys.stdin:
        descend(900, define(line.strip(), "deep.py"), ms)
        print("done with", line.strip(), file=sys.stderr, flush=True)


def by_read(pipe):
    os.read(pipe, 1)


def by_readv(pipe):
    os.readv(pipe, [bytearray(1)])


def switches(ms):
    """Passes a byte back and forth, and waits for it in two system calls by turns."""
    (there, to_there), (back, to_back) = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.dup2(there, 0)
        os.dup2(to_back, 1)
        os.execlp("cat", "cat")
    end = time.monotonic() + ms / 1000
    while time.monotonic() < end:
        os.write(to_there, b".")
        by_read(back)
        os.write(to_there, b".")
        by_readv(back)


globals()[sys.argv[1]](int(sys.argv[2]))
