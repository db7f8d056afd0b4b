"""Real Ruby programs, compared with their own clocks and with StackProf."""

import json
import re
import shutil
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from chance import stage_only
from harness import needs_root, run, runtime_program, wait_for
from test_ruby import SCRIPTS, profile, read_stacks

pytestmark = [needs_root, stage_only]


def require_debians_ruby():
    if str(runtime_program("ruby")) != "/usr/bin/ruby":
        pytest.skip("the gem is installed only for Debian's Ruby")


def shares_within(stacks, roots):
    """Returns the share of each method, with its callees, in the samples under the roots."""
    counts, total = Counter(), 0
    for stack in stacks:
        if roots & set(stack.names):
            total += stack.count
            counts.update(dict.fromkeys(stack.names, stack.count))
    assert counts["[unknown]"] + counts["[truncated]"] <= total / 1000
    return {name: count / total for name, count in counts.items()}, total


def check_shares(found, expected, samples):
    """Allows four standard deviations of sampling noise, and a point."""
    print(f"{samples} samples, at most",
          f"{max(abs(found.get(name, 0) - share) for name, share in expected.items()):.1%} apart")
    for name, share in expected.items():
        noise = (share * (1 - share) / samples) ** 0.5
        assert found.get(name, 0) == pytest.approx(share, abs=4 * noise + 0.01), name


def document(tmp_path, *arguments):
    stacks, output = profile(tmp_path / "data", runtime_program("ruby"), SCRIPTS / "document.rb",
                             tmp_path / "doc", *arguments, event="cpu-clock/freq=499/",
                             env={"LC_ALL": "C.UTF-8"})
    own = json.loads(output.splitlines()[-1])  # RDoc may print warnings first.
    return *shares_within(stacks, {"Object#document"}), own


def test_rdoc_agrees_with_its_clock(tmp_path):
    found, samples, own = document(tmp_path)
    assert len(own["shares"]) == 2
    check_shares(found, own["shares"], samples)


def test_rdoc_agrees_with_stackprof(tmp_path):
    require_debians_ruby()
    if run("ruby", "-rstackprof", "-e", "", status=None).returncode != 0:
        pytest.skip("needs ruby-stackprof")
    found, samples, own = document(tmp_path, "stackprof")
    methods = [name for name in own["shares"] if re.fullmatch(r"RDoc\S*[#.]\w+", name)]
    top = sorted(methods, key=own["shares"].get)[-30:]
    assert len(top) == 30
    check_shares(found, {name: own["shares"][name] for name in top}, min(samples, own["samples"]))


def test_puma_under_load_agrees_with_its_clock(collector, start):
    require_debians_ruby()
    if not shutil.which("puma"):
        pytest.skip("needs puma")
    server = start(*collector.agent_argv(
        "-F", "999", "--", "puma", "--workers", "2", "--threads", "4:4", "--preload",
        "--bind", "tcp://127.0.0.1:0", "--environment", "production", SCRIPTS / "shop.ru"))
    wait_for(lambda: server.stdout.count("booted") == 2, "the workers")
    address = re.search(r"Listening on (\S+)", server.stdout)[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(method):
        with opener.open(f"{address}/{method}") as response:
            return {f"Shop#{method}": float(response.read())}
    seconds = Counter()
    with ThreadPoolExecutor(8) as clients:
        for taken in clients.map(request, ["page", "api", "search"] * 700):
            seconds.update(taken)
    server.stop(status=None)
    collector.settle()

    found, samples = shares_within(read_stacks(collector.store), set(seconds))
    check_shares(found, {name: taken / seconds.total() for name, taken in seconds.items()}, samples)
