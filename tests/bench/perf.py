"""Runs perf, the peer."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from bench import require
from harness import Process, run

NATIVE_ONLY = ("--runtimes", "none")  # Has the agent record no more than perf can.


@contextlib.contextmanager
def recording(pid: int, hz: int, output: Path, *options: str) -> Iterator[Process]:
    """Samples what the agent would. It is attached on entry, and is to be ended with finish()."""
    (commands, to_perf), (from_perf, answers) = os.pipe(), os.pipe()
    with (open(to_perf, "wb", buffering=0) as requests, open(from_perf, "rb", buffering=0) as acks,
          Process("perf", "record", "-e", "cpu-clock", "-F", hz, "--call-graph", "dwarf,65528",
                  "--clockid", "monotonic", "--no-buildid-cache", "--no-bpf-event", *options,
                  "--control", f"fd:{commands},{answers}", "-o", output, "-p", pid,
                  pass_fds=(commands, answers)) as perf):
        os.close(commands)
        os.close(answers)
        requests.write(b"ping\n")
        require(acks.read(16), f"perf did not start: {perf}")
        yield perf


def finish(perf: Process) -> None:
    perf.send_signal(signal.SIGINT)
    perf.wait(status=None)
    require(perf.returncode in (0, -signal.SIGINT), f"perf failed: {perf}")


def sample_times(recorded: Path) -> list[float]:
    """In the seconds of time.monotonic()."""
    listing = run("perf", "script", "-i", recorded, "--fields", "time", "--hide-call-graph")
    return [float(word.rstrip(":")) for word in listing.stdout.split()]
