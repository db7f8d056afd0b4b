"""Comparisons between sides with different hosts, and outliers that are easy to misjudge."""

import json
import shutil

import pytest
from pytest import approx

from clickhouse import Cluster, needs_clickhouse
from harness import Collector, farstack, run
from planted import KEEP_ALL, START, Module, Planter, inlined, kernel, user
from test_examples import ask, pick, rolled_up
from test_reports import Server
from test_totals_built import Run, Task, store_runs

CANARY = ["--base=--label version=9", "--to=--label version=10"]
ROLLING = ["--base=--comm old", "--to=--comm new"]
ROLLING_LABELS = ["--base=--label build=old", "--to=--label build=new"]
TWINS = ["--base=--host twin1", "--to=--host twin2"]
WAITS = ["--event=offcpu:u", *CANARY]
CANARY_START, ROLLING_START, OUTLIERS_START = START + 10000, START + 20000, START + 30000
ODD_FUNCTIONS = [("mined", "function"), ("compacts", "function")]
STRIPPED = Module("shop-stripped", "stripped")


def plant_canary(planter):
    """Version 10 runs on one of four hosts from the 10th second, and its `encode` costs double."""
    for time in range(CANARY_START, CANARY_START + 40, 10):
        for host in ["a", "b", "c"] + ["canary"] * (time > CANARY_START):
            factor = 2 if host == "canary" else 1
            options = {"host": host, "time": time, "labels": {
                "version": "10" if host == "canary" else "9",
                "release": "aspen" if host == "canary" else "willow"}}
            planter.add({"main parse": 100, "main encode": 50 * factor}, **options)
            planter.add({("main", "lock", kernel("schedule")): 50 * factor},
                        event="offcpu:u", state="sleep", **options)


def plant_rolling(planter):
    """Three hosts change program and label one after another, each in the middle of a bucket."""
    for host, change in ("r1", 25), ("r2", 45), ("r3", 65):
        for second in range(0, 90, 5):
            name, factor = ("old", 1) if second < change else ("new", 2)
            planter.add({"main parse": 20, "main encode": 10 * factor}, host=host, seconds=5,
                        time=ROLLING_START + second, comm=name, labels={"build": name})


def plant_twins(planter):
    """`parse` changes by more than `audit`, but only by noise. Three names are in two modules."""
    loader = Module("ld.so")
    for host, parse, audit in ("twin1", 500, 1), ("twin2", 540, 31):
        planter.add({"_start main parse": parse, "_start main audit": audit,
                     "_start main pack": 20, ("_start", "main", user("pack", module=loader)): 2,
                     "_start main crc": 2, ("_start", "main", user("crc", module=loader)): 20,
                     (user("_start", module=loader),): 1}, host=host)


def plant_outliers(planter):
    usual = {"main parse": 60, "main encode": 20, ("main", "encode", inlined("mix")): 20}
    stripped = {(user("main", module=STRIPPED), user(name, module=STRIPPED)): count
                for name, count in [("parse", 60), ("encode", 40)]}
    without_dwarf = {tuple(user(name, module=Module("server", "symbols")) for name in stack): count
                     for stack, count in [(("main", "parse"), 60), (("main", "encode"), 40)]}
    miner = {stack: count * 7 // 10 for stack, count in usual.items()} | {
        (user("dig", module=Module("miner", "stripped")),): 30}
    for time in range(OUTLIERS_START, OUTLIERS_START + 40, 10):
        hosts = dict.fromkeys(["ok1", "ok2", "ok3", "ok4", "ok5"], usual) | {
            "stripped": stripped, "no-dwarf": without_dwarf, "mined": miner, "never-ran": None,
            "compacts": {stack: count * 8 // 10 for stack, count in usual.items()} | {
                "main compact": 20},
            "hung": usual if time == OUTLIERS_START else None}
        for host, stacks in hosts.items():
            planter.add(stacks, host=host, time=time, service="shop", labels={"tier": "web"})
    planter.add({("main", user("now", module=Module("[vdso]", "stripped"))): 1}, host="ok1",
                time=OUTLIERS_START, service="shop", labels={"tier": "web"})


def plant(collector):
    planter = Planter()
    for add in plant_canary, plant_rolling, plant_twins, plant_outliers:
        add(planter)
    return planter.send(collector)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("compare") / "data", *KEEP_ALL) as collector:
        return plant(collector)


@pytest.fixture(scope="module")
def server(store):
    with Server(store) as running:
        yield running


def rows(store, *words):
    return json.loads(farstack(*words, "--data", store.path, "--format=json").stdout)


def test_a_canary_is_compared_for_each_host(store):
    encode, parse = rows(store, "diff", *CANARY)
    assert pick([encode, parse], "function", "base_hosts", "to_hosts", "verdict_per_host") == [
        ("encode", 3, 1, "grew"), ("parse", 3, 1, "noise")]
    assert pick([encode, parse], "base_cores_per_host", "to_cores_per_host", "ratio") == [
        approx((0.5, 1, 2)), approx((1, 1, 1))]
    assert pick([encode], "base_cores", "to_cores", "verdict") == [(1.5, 1, "shrank")]
    assert rows(store, "diff", *CANARY, "--rank=cores")[0]["function"] == "parse"


def test_plain_diff_shows_the_cost_for_each_host(store):
    shown = farstack("diff", *CANARY, "--data", store.path)
    assert [line.split()[:5] for line in shown.stdout.splitlines()[1:]] == [
        ["0.500", "1.000", "0.500", "2.000", "grew"], ["1.000", "1.000", "0.000", "1.000", "noise"]]
    assert "base: 3 hosts (a, b, c), 1.500 cores for each" in shown.stderr
    assert "to: 1 host (canary)" in shown.stderr


def test_equal_sides_keep_the_order_of_release_1(store):
    found = rows(store, "diff", *TWINS)
    assert pick(found[:2], "function", "verdict") == [("parse", "noise"), ("audit", "grew")]
    assert found == rows(store, "diff", *TWINS, "--rank=cores")


def test_the_heaviest_namesake_gives_the_module_and_decides_the_folding(store):
    found = rows(store, "diff", *TWINS, "--sort=total", "--callers=folded")
    assert dict(pick(found, "function", "module")) == {
        "parse": "server", "audit": "server", "pack": "server", "crc": "ld.so"}


@pytest.mark.parametrize("sides", [ROLLING, ROLLING_LABELS])
def test_a_host_that_changes_sides_counts_for_its_time_on_each(store, sides):
    assert pick(rows(store, "diff", *sides), "base_cores_per_host", "ratio", "base_hosts") == [
        approx((0.2, 2, 3)), approx((0.4, 1, 3))]


def test_rolled_up_buckets_give_the_same_ratios(store, tmp_path):
    wide = rolled_up(store, tmp_path / "data", 3600, OUTLIERS_START + 7200)
    for sides in CANARY, ROLLING_LABELS:
        assert [row["ratio"] for row in rows(wide, "diff", *sides)] == approx([2, 1])


def test_a_host_that_joins_counts_for_its_part_of_a_range(store):
    found = rows(store, "diff", f"--base=--since {CANARY_START} --until {CANARY_START + 20}",
                 f"--to=--since {CANARY_START + 20} --until {CANARY_START + 40}")
    assert pick([row for row in found if row["function"] == "parse"], "base_mean_hosts",
                "to_mean_hosts", "ratio") == [approx((3.5, 4, 1))]


def test_waits_are_threads_and_are_compared_by_total(store):
    shown = farstack("diff", *WAITS, "--data", store.path)
    assert "lock" in shown.stdout and "+threads" in shown.stdout and "main" not in shown.stdout
    assert "main" in farstack("diff", *WAITS, "--callers=all", "--data", store.path).stdout
    for words in ["diff", *CANARY], ["top"], ["timeline"], ["outliers"]:
        shown = farstack(*words, "--event=offcpu:u", "--data", store.path)
        assert "threads" in shown.stdout and "cores" not in shown.stdout + shown.stderr
    assert [row["function"] for row in rows(store, "diff", *WAITS, "--sort=self")] == ["schedule"]


def test_suggested_pairs_run_from_old_to_new(server):
    assert pick(server.get("/api/v1/label-pairs")[1], "label", "base", "to") == [
        ("build", "old", "new"), ("release", "willow", "aspen"), ("version", "9", "10")]


def test_data_without_spans_is_dated_by_its_samples(store, server, tmp_path):
    """Release 1 recorded no spans."""
    old = type(store)(shutil.copytree(store.path, tmp_path / "data"))
    run("sqlite3", "-init", "/dev/null", old.database, "DELETE FROM _spans")
    with Server(old) as old_server:
        assert old_server.get("/api/v1/label-pairs")[1] == server.get("/api/v1/label-pairs")[1]
    for sides in CANARY, ROLLING_LABELS:
        assert [row["ratio"] for row in rows(old, "diff", *sides)] == approx([2, 1])


def outliers(store, *filters):
    return pick([row for row in rows(store, "outliers", *filters) if row["verdict"]],
                "host", "outlier_reason")


def test_a_hang_is_an_outlier_and_other_names_are_none(store):
    expected = [("never-ran", "no samples"), ("hung", "low load"), *ODD_FUNCTIONS]
    assert outliers(store, f"--since={OUTLIERS_START}") == expected
    assert outliers(store, "--label=tier=web") == expected
    assert outliers(store, "--service=shop", f"--since={OUTLIERS_START + 10}") == [
        ("hung", "no samples"), *ODD_FUNCTIONS]


def test_a_stripped_host_hides_no_outlier_in_a_small_fleet(store):
    hosts = [f"--host={host}" for host in ("ok1", "ok2", "stripped", "mined", "compacts")]
    assert set(outliers(store, *hosts)) == set(ODD_FUNCTIONS)


def test_a_label_of_a_process_ends_with_an_upgrade_and_not_with_a_hang(collector):
    def agent(host, *versions):
        tasks = [Task(pid, range(start, end, 2), labels={"version": version})
                 for pid, (version, start, end) in enumerate(versions, 1)]
        return Run(tasks, 0, 20000, period_ms=20, host=host)

    store_runs(collector, *(agent(host, ("1", 0, 20000)) for host in "abc"),
               agent("hung", ("1", 0, 5000)), agent("upgraded", ("1", 0, 5000), ("2", 5000, 20000)))
    assert outliers(collector.store, "--label=version=1") == [("hung", "low load")]


def test_the_example_finds_the_same_outliers(store):
    assert pick(ask(store, "outliers", since=OUTLIERS_START)[:2], "host", "times_median") == [
        ("never-ran", 0), ("hung", 0.25)]
    hosts = [row["host"] for row in ask(store, "outliers", service="shop",
                                        since=OUTLIERS_START + 10)]
    assert hosts[0] == "hung" and "never-ran" not in hosts
    assert max(hosts.index("mined"), hosts.index("compacts")) < hosts.index("stripped")


def test_the_vdso_is_not_missing(store):
    for found in rows(store, "debuginfo", "missing"), ask(store, "missing-debuginfo"):
        assert [row["name"] for row in found] == ["shop-stripped", "miner"]
    assert "[vdso]" in [row["name"] for row in rows(store, "debuginfo", "list")]


@needs_clickhouse
def test_clickhouse_gives_the_same_answers(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        with Collector(tmp_path / "data", *KEEP_ALL, "--clickhouse", cluster.url,
                       "--clickhouse-interval", "200ms") as collector:
            local = plant(collector)
        for words in [["diff", *CANARY], ["diff", *ROLLING], ["outliers", "--label=tier=web"],
                      ["outliers", "--service=shop", f"--since={OUTLIERS_START + 10}"]]:
            one, other = (farstack(*words, *source) for source in (
                ["--data", local.path], ["--clickhouse", cluster.url]))
            assert (one.stdout, one.stderr) == (other.stdout, other.stderr)


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium-driver")
def test_the_page_compares_each_host(server, tmp_path):
    from browser import Browser
    cursor = ".flame .readout"
    with Browser(tmp_path) as page:
        page.open(server.url, view="diff", zoom=["main", "encode"])
        page.click("release: willow → aspen")
        assert pick(page.table("#changes"), "Function", "Base cores/host", "Change", "Ratio",
                    "Cost")[0] == ("encode", "0.500", "+0.500", "2.00×", "grew")
        assert page.text("#changes .caption") == "3 hosts → 1 host"
        assert "Change +100.0%" in page.text(cursor)
        for side, cores in ("base", "4.500 cores"), ("to", "2.000 cores"):
            page.type("\ue011", into=f"#{side}-side canvas")  # The key Home.
            assert f" {cores} " in page.text(f"#{side}-side .readout")
        page.click("All hosts")
        assert pick(page.table("#changes"), "Function", "Base cores", "Cost")[0] == (
            "parse", "3.000", "shrank")

        page.open(server.url, view="diff", event="offcpu:u", base="--label version=9",
                  to="--label version=10")
        assert page.text("#changes [aria-label=Count] [aria-pressed=true]") == "Total"
        assert [row["Function"] for row in page.table("#changes")] == ["lock", "schedule"]
        assert "cores" not in page.text("#changes") + page.text(cursor)

        page.open(server.url, view="fleet", since=OUTLIERS_START)
        assert pick(page.table("#outliers"), "Host", "Why")[0] == ("never-ran", "no samples")
