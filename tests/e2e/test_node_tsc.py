"""A real program: the TypeScript compiler checks ESLint's source, while Node's own profiler and the
agent both sample it."""

import json
import math
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from chance import stage_only
from harness import BUILD, FARSTACK, Store, needs_root
from test_node import SCRIPTS, count, node, read_stacks

pytestmark = [needs_root, stage_only]

TOP_FUNCTIONS = 30
# Node's profiler gives the garbage collector no callers, and does not sample its own work.
NOT_COMPARED = ("v8::internal::Heap::CollectGarbage", "v8::sampler::", "__restore_rt",
                "node::ReallyExit")
# It samples by the wall clock, and so also counts waits for the disk.
FILE_CALL = re.compile(r"Sync$|^(stat|realpath|readdir)$")
MAX_DEVIATIONS = 4.5  # Among 60 comparisons, chance exceeds this once in 2,500 runs.


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folders = os.environ.get("FARSTACK_LINTERS", ""), BUILD / "linters", BUILD.parent / "linters"
    found = [path for folder in folders if (path := Path(folder, "node_modules")).is_dir()]
    if not found:
        pytest.skip("needs the linters that `tests/run deps` installs")
    project = tmp_path_factory.mktemp("tsc")
    shutil.copytree(found[0] / "eslint/lib", project / "lib")
    options = {"allowJs": True, "checkJs": True, "noEmit": True, "strict": True, "target": "es2022"}
    (project / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    return found[0] / "typescript/lib/tsc.js", "--project", project


def profile(folder, *arguments):
    """On a busy machine this takes longer than the harness waits."""
    subprocess.run([FARSTACK, "record", "--data", folder / "data", "--", *node(*arguments)],
                   cwd=folder, stdout=subprocess.DEVNULL, check=True, timeout=900)
    return read_stacks(Store(folder / "data"))


def read_cpu_profile(path):
    """Counts the stacks in a .cpuprofile, as tuples of names from the leaf outwards."""
    data = json.loads(path.read_text())
    nodes = {entry["id"]: entry for entry in data["nodes"]}
    names, waiting = {}, [(data["nodes"][0], ())]
    while waiting:
        entry, callers = waiting.pop()
        frame = entry["callFrame"]
        own = (frame["functionName"] or "(anonymous)",) if frame["url"] else ()
        names[entry["id"]] = own + callers
        waiting += [(nodes[child], own + callers) for child in entry.get("children", ())]
    return Counter(names[sample] for sample in data["samples"] if names[sample])


def profile_with_both(folder, *arguments):
    """Returns our stacks, and the counts of Node's."""
    stacks = profile(folder, "--cpu-prof", "--cpu-prof-name=theirs.json", *arguments)
    ours = [stack for stack in stacks if stack.names and not FILE_CALL.search(stack.names[0])
            and not any(str(frame.function).startswith(NOT_COMPARED) for frame in stack.frames)]
    return ours, Counter({names: samples
                          for names, samples in read_cpu_profile(folder / "theirs.json").items()
                          if not FILE_CALL.search(names[0])})


def shares(stacks, functions_of):
    totals = Counter()
    for names, samples in stacks.items():
        for name in functions_of(names):
            totals[name] += samples / stacks.total()
    return totals


def test_stacks_reach_the_root(tmp_path, command):
    stacks = profile(tmp_path, *command)
    whole = count(stack for stack in stacks if stack.ending == "complete")
    running = [stack for stack in stacks if stack.names]
    unknown = count(stack for stack in running if "[unknown]" in stack.names)
    print(f"{whole} of {count(stacks)} reach the root; {unknown} have an unknown frame")
    assert whole >= count(stacks) * 0.99 and count(running) >= count(stacks) / 4
    assert unknown <= count(running) * 0.02


def test_nodes_profiler_skips_the_caller_of_a_builtin_without_a_frame(tmp_path):
    ours, theirs = profile_with_both(tmp_path, "--no-turbo-inlining", SCRIPTS / "frameless.js")
    our_share = count(stack for stack in ours if stack.names[0] == "caller") / count(ours)
    their_share = shares(theirs, lambda names: names[:1])["caller"]
    print(f"the idle caller has {our_share:.2%} against {their_share:.2%}")
    assert our_share < 0.05


def test_shares_agree_with_nodes_own_profiler(tmp_path, command):
    """For a sample in a builtin, Node may leave out the innermost frame, as the test above shows.
    So its share of a function must lie between ours with all such frames and with none."""
    stacks, theirs = profile_with_both(tmp_path, *command)
    ours, certain, possible = Counter(), Counter(), Counter()
    for stack in stacks:
        names = tuple(name for name in stack.names if name != "[unknown]")
        ours[names] += stack.count
        leaf = next(frame for frame in stack.frames if frame.kind != "kernel")
        is_exact = leaf.language or not str(leaf.function).startswith("Builtins_")
        certain.update({names[0]: stack.count} if is_exact else {})
        possible.update(dict.fromkeys(names[:1 if is_exact else 3], stack.count))

    def compare(kind, functions_of, bounds_of):
        our_shares, their_shares = shares(ours, functions_of), shares(theirs, functions_of)
        for name, both in (our_shares + their_shares).most_common(TOP_FUNCTIONS):
            low, high = bounds_of(name, our_shares[name])
            variance = max(both / 2 * (1 - both / 2), 0.001)
            noise = math.sqrt(variance * (1 / ours.total() + 1 / theirs.total()))
            print(f"{kind} {name}: {our_shares[name]:.2%} ({low:.2%} to {high:.2%}) against "
                  f"{their_shares[name]:.2%}, with a deviation of {noise:.2%}")
            if max(low - their_shares[name], their_shares[name] - high) > MAX_DEVIATIONS * noise:
                yield kind, name

    print(f"{ours.total()} samples against {theirs.total()}")
    assert not [*compare("total", set, lambda name, share: (share, share)),
                *compare("self", lambda names: names[:1], lambda name, _: (
                    certain[name] / ours.total(), possible[name] / ours.total()))]
