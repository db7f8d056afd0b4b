"""The page on a live collector behind a path prefix, over fresh, rolled-up and thinned samples.

FARSTACK_TEST_SEEDS=N compares it with the command line for more random filters.
"""

import calendar
import json
import os
import random
import re
import time
from collections import Counter

import pytest
from selenium.webdriver.common.keys import Keys

from clickhouse import Cluster, needs_clickhouse
from debug_files import Stripped, is_named
from harness import FARSTACK, Collector, farstack, wait_for
from live_fleet import PrefixProxy, SteadyAgents, send_late
from mixed_stacks import batch_of, send
from test_clickhouse import forwarded

HOUR = 3600
HOSTS = ["db1", "web1", "web2"]
CURSOR = ".flame .readout"
CAPTION = "#timeline header .caption"
SEEDS = range(int(os.environ.get("FARSTACK_TEST_SEEDS", 3)))
AGES_S = {"15m": 900, "1h": HOUR, "1d": 24 * HOUR, "60h": 60 * HOUR}
AGES_OF_SAMPLES_S = [72 * HOUR, 48 * HOUR, 3 * HOUR, 1800, 300]
CHANCE = random.Random(0)


def random_batch(host, service="shop", **fields):
    stacks = Counter(f"main handler{CHANCE.randrange(4)} step{CHANCE.randrange(6)} "
                     f"leaf{CHANCE.randrange(9)}" for _ in range(250))
    return batch_of(stacks, host, labels=[["zone", host[-1]]], **fields, processes=[
        [len(service), 1, "server", "", "", service, "", []]])


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("fleet"), "--rollup", "5m:2h,1h:1d",
                   "--thin", "10:1d") as collector, PrefixProxy(collector.url) as collector.proxy:
        now = int(time.time()) // 10 * 10
        send(collector, *(random_batch(host, service, start=now - age + later, seconds=10)
                          for age in AGES_OF_SAMPLES_S for host in HOSTS
                          for service, later in [("shop", 0), ("index", 10)]))
        wait_for(lambda: not collector.store.rows(
            "SELECT 1 FROM _buckets WHERE time < ?1 - 2 * 3600 AND NOT is_rolled_up "
            "OR time < ?1 - 86400 AND (duration < 3600 OR thinned_by < 10)", now), "the upkeep")
        assert collector.store.count("thinned")
        collector.agents = SteadyAgents(collector, random_batch, HOSTS)
        yield collector
        assert not collector.proxy.strays


def random_filters(seed):
    chance = random.Random(seed)
    options = {"host": chance.sample(HOSTS[1:], 1) + HOSTS[:1], "label": ["zone=1"],
               "service": ["shop"], "since": [chance.choice(list(AGES_S))],
               "focus": [f"step[{chance.randrange(3)}-5]"],
               "ignore": [f"leaf{chance.randrange(9)}"]}
    return {name: values for name, values in options.items() if chance.random() < 0.5}


def number(text):
    return float(re.search(r"[\d,.]+", text)[0].replace(",", ""))


def shows(text, value):
    """Whether the first number in the text is the value, as far as its digits go."""
    digits = len(re.search(r"[\d,]+\.?(\d*)", text)[1])
    return abs(number(text) - value) <= 10 ** -digits * (1 if text.startswith("<") else 0.51)


def samples_under_cursor(page):
    return number(page.text(CURSOR).split("Samples")[1])


def command_options(page, filters):
    """The filters as options. An age counts back from the time at which the page was loaded."""
    stored_at = re.search(r"[\d-]+ [\d:]{8}", page.find("#as-of").get_attribute("title"))[0]
    now = calendar.timegm(time.strptime(stored_at, "%Y-%m-%d %H:%M:%S"))
    return [f"--{name}={now - AGES_S[value] if name == 'since' else value}"
            for name, values in filters.items() for value in values]


def read_folded(text):
    """Counts by the frames after the thread's name."""
    stacks = Counter()
    for line in text.splitlines():
        stack, _, count = line.rpartition(" ")
        stacks[tuple(stack.split(";")[1:])] += int(count)
    return stacks


@pytest.mark.parametrize("seed", SEEDS)
def test_the_page_agrees_with_the_command_line_while_samples_arrive(page, fleet, seed):
    filters = random_filters(seed) if seed else {}
    fleet.agents.send()
    page.driver.get("about:blank")
    page.open(fleet.proxy.url, **filters)
    words = ["--data", fleet.store.path, f"--until={fleet.agents.open_bucket}",
             *command_options(page, filters)]

    def report(*command):
        return json.loads(farstack(*command, *words, "--format=json").stdout)

    def check_table(panel, key, rows, columns):
        shown = page.table(panel)
        by_key = {row[key.lower()]: row for row in rows}
        assert sorted(row[key] for row in shown) == sorted(by_key) != [], filters
        for row in shown:
            for heading, member in columns.items():
                assert shows(row[heading], by_key[row[key]][member]), (filters, heading, row)

    stacks = read_folded(farstack("export", *words).stdout)
    by_host = report("top", "--by=host")
    caption = page.text(CAPTION)
    _, samples, cores, *_ = caption.split(" · ")
    assert number(samples) == stacks.total() == samples_under_cursor(page), filters
    assert shows(cores, sum(row["cores"] for row in report("stacks"))), (filters, caption)

    fleet.agents.send(10)
    path = list(random.Random(seed).choice(sorted(stacks))[:3])
    page.open(fleet.proxy.url, **filters, zoom=path)
    assert samples_under_cursor(page) == sum(
        count for stack, count in stacks.items() if list(stack[:3]) == path), filters

    fleet.agents.send()
    page.click("Inverted")
    page.type(Keys.DOWN, into=".flame .scroller")
    leaves = Counter()
    for stack, count in stacks.items():
        leaves[stack[-1]] += count
    assert samples_under_cursor(page) == max(leaves.values()), filters

    fleet.agents.send()
    page.open(fleet.proxy.url, **filters, view="functions", function=path[2])
    check_table("#top", "Function", report("top"), {
        "Self": "self_percent", "Total": "total_percent", "Total cores": "total_cores"})
    check_table("#callers", "Function", report("callers", path[2]),
                {"Share": "share", "Cores": "cores"})
    page.choose("by", "host")
    check_table("#top", "host", by_host, {"Share": "percent", "Cores": "cores", "Samples": "count"})

    sides = {"base": "--host db1 --label zone=1", "to": "--host web1 --host web2"}
    page.open(fleet.proxy.url, **filters, **sides, view="diff")
    check_table("#changes", "Function",
                report("diff", *(f"--{side}={text}" for side, text in sides.items())),
                {"Base share": "base_percent", "To share": "to_percent"})

    page.click("Flame graph")
    weights = read_folded(farstack("export", "--weight", *words).stdout)
    assert read_folded(page.export("Folded stacks")) == weights, filters
    assert page.text(CAPTION) == caption and not page.is_shown(".notice")

    page.click("Refresh")
    assert number(page.text(CAPTION).split(" · ")[1]) > stacks.total()


def test_a_zoom_that_needs_more_frames_never_mixes_two_states(page, collector):
    start = int(time.time()) // 10 * 10 - 600
    stacks = {f"main a{a} b{b} c{b} d{b} e{b} f{b}": 1 for a in range(60) for b in range(70)}
    send(collector, batch_of(stacks, start=start, seconds=10))
    page.open(collector.url)

    send_late(collector, {"main a1 new": 800}, "web2", start)
    page.point_at_frame(1, 0.5, click=True)
    assert "Total 100.0%" in page.text(CURSOR) and samples_under_cursor(page) == 4200
    assert not page.is_shown(".notice")

    # These are merged into samples that the snapshot has, which therefore cannot be read again.
    send_late(collector, {"main a1 new": 1000}, "web1", start)
    page.click("Inverted")
    assert "whole page was refreshed" in page.text(".notice")
    assert samples_under_cursor(page) == 6000 and "6,000 samples" in page.text(CAPTION)
    page.click("Top down")
    assert not page.is_shown(".notice")


def test_the_page_says_so_if_every_snapshot_is_spoilt(page, fleet):
    fleet.agents.send()
    page.open(fleet.url)
    page.driver.execute_script("""
        window.realFetch = fetch;
        window.fetch = (url, options) => {
            if (url.includes('/flame?')) window.lastUrl = url;
            return realFetch(url.replace(/(snapshot=(\\d+-){4})/, '$1999'), options);
        }""")
    page.click("Refresh")
    assert "may not agree" in page.text(".notice") and "Total 100.0%" in page.text(CURSOR)
    end = page.driver.execute_script("return lastUrl.match(/snapshot=\\d+-(\\d+)(&|$)/)[1]")
    assert samples_under_cursor(page) == fleet.store.count("time < ?", int(end))
    page.driver.execute_script("fetch = realFetch")
    page.click("Inverted")
    assert not page.is_shown(".notice")


@needs_clickhouse
def test_late_debuginfo_redraws_the_page_over_clickhouse(page, cleanup, start, start_collector,
                                                         tmp_path):
    cluster = cleanup.enter_context(Cluster(tmp_path, size=1))
    collector = start_collector("--clickhouse", cluster.url, "--clickhouse-interval", "100ms")
    binary = Stripped(tmp_path / "layers")
    collector.profile("--", binary.program)
    forwarded(collector)
    server = start(FARSTACK, "serve", "--clickhouse", cluster.url, "--http", "127.0.0.1:0")
    page.open(server.wait_for_log(r"serving on (\S+)\n")[1], search="^outer$")
    assert "No match" in page.text("#flame header")

    farstack("debuginfo", "add", "--server", collector.url, binary.debug)
    wait_for(lambda: is_named(collector.store), "the names")
    forwarded(collector)
    page.click("Functions")
    assert "whole page was refreshed" in page.text(".notice")
    page.click("Flame graph")
    assert "% matches" in page.text("#flame header")
