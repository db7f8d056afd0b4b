"""Batches with runtimes' frames and with their health, for the tests of both databases."""

import wire
from planted import START

MILL, QUEUE = "/srv/shop/mill.py", "/usr/lib/python3.11/queue.py"
NO_PRIVILEGE = "loading BPF programs is not permitted; give the agent CAP_BPF and CAP_PERFMON"


def python(name, line, file=MILL, symbol=None):
    return "python", name, file, line, symbol


def batch_of(stacks, host="by-hand", event="cpu-clock", state="", **fields):
    """A stack is outermost first. A text is a native function, and `k:NAME` one in the kernel."""
    batch = wire.Batch(host)
    batch.fields |= {"start": START, "events": [[event, wire.METHOD_FP, 99, 0, 0]],
                     "threads": [[0, 43, "worker", state]]} | fields
    kernel_function = 5
    for stack, count in stacks.items():
        user, kernel = [], []
        for frame in reversed(stack):
            if isinstance(frame, tuple):
                user.append(batch.runtime_frame(*frame))
            elif frame.startswith("k:"):
                kernel.append(batch.address(batch.binary(kernel_function, b"", frame[2:]), 1))
            else:
                user.append(batch.function(frame))
        for _ in range(count):
            batch.add_chain(user, kernel, weight=10**8)
    return batch


def mixed_batches(**fields):
    """Python, Ruby and native code, which all have a function called `run`."""
    outer = "main", "eval", python("<module>", 30), python("run", 20)
    return [
        batch_of({(*outer, python("Mill.turn", 11), "deflate"): 40,
                  (*outer, python("Mill.turn", 11), "run"): 5,
                  (*outer, python("Mill.turn", 12)): 25,
                  (*outer, python("Mill.turn", 13), python("Queue.put", 140, QUEUE), "write",
                   "k:sys_write"): 20,
                  (*outer, python("run", 20), python("größe", 0, "")): 2,
                  ("main", ("ruby", "run", "job.rb", 7, "block in run")): 7,
                  ("main", python("", 0, "")): 1,
                  ("main", "run", "k:sys_read"): 50}, **fields),
        batch_of({(*outer, python("Queue.get", 171, QUEUE), "eval", python("wait", 9, QUEUE),
                   "sem_wait", "k:schedule"): 10}, event="offcpu", state="sleep", **fields)]


def health(*runtimes, host="by-hand", **fields):
    """A batch that lists these runtimes, each as `runtime` returns it."""
    return batch_of({("main",): 1}, host, runtimes=list(runtimes), **fields)


def runtime(samples, unread=0, problem="", name="python", version="3.11.2",
            path="/usr/bin/python3.11"):
    return [name, version, path, problem, samples, samples if problem else unread]


def send(collector, *batches):
    with wire.Connection(collector.address) as agent:
        agent.greet()
        for batch in batches:
            assert agent.submit(batch) == wire.STORED
    collector.settle()
    return collector.store
