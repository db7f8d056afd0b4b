"""Computes in one unusual place, under the thread name `burn`. Usage: places.py FUNCTION"""

import ctypes
import os
import sys
import threading
import time

prctl = ctypes.CDLL(None).prctl


def burn(call=prctl):
    call(15, b"burn"), sum(range(6_000_000)), call(15, b"rest")


def plain():
    burn()


def descend(calls):
    return descend(calls - 1) if calls else burn()


def deep():
    descend(400)


def too_deep():
    sys.setrecursionlimit(5000)
    descend(2000)


def idle(started, done):
    started.release()
    done.wait()


def start_idle_threads(count):
    started, done = threading.Semaphore(0), threading.Event()
    for _ in range(count):
        threading.Thread(target=idle, args=[started, done], daemon=True).start()
        started.acquire()


def crowded():
    start_idle_threads(300)
    burn()


def fork():
    """The child's new thread gets the stack, and so the id, of a thread that it did not inherit."""
    if os.fork() == 0:
        worker = threading.Thread(target=plain)
        worker.start()
        worker.join()
        burn()
        os._exit(0)
    os.wait()


def forked():
    start_idle_threads(3)
    worker = threading.Thread(target=fork)
    worker.start()
    worker.join()


def blocked():
    start_idle_threads(2)
    print("ready", file=sys.stderr, flush=True)
    time.sleep(3600)


def odd_file():
    class Path(str):
        pass
    burn.__code__ = burn.__code__.replace(co_filename=Path("odd.py"))
    burn()


def huge():
    """The line table of this code is longer than the agent copies."""
    exec(compile("burn()\n" + "a = 1\n" * 20_000 + "burn()\n", "huge.py", "exec"), globals())


globals()[sys.argv[1]]()
