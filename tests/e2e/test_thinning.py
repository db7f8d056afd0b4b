"""--thin keeps a few of the old rows, and whatever reads them says how far off they may be."""

import json
import re
import shutil
import time
from collections import Counter
from urllib.parse import urlencode

import pytest

from debug_files import request
from harness import Collector, farstack, wait_for
from planted import KEEP_ALL
from test_clickhouse import send
from wire import METHOD_FP, Batch

HOUR = 3600
OLD = int(time.time()) // HOUR * HOUR - 3 * HOUR
OLDER = OLD - 10 * HOUR
THIN = ["--rollup", "none", "--thin", "10:1h"]
COMPARISON = {"base": "--label zone=2", "to": "--label zone=3"}  # Only the base is thinned.
SIDES = [f"--{side}={filters}" for side, filters in COMPARISON.items()]
MIN_ROWS = 16  # A service keeps about this many rows, whatever the factor.
STRATA = ("SELECT time, host, service, labels, event, sum(count), sum(weight) FROM samples "
          "GROUP BY 1, 2, 3, 4, 5")
ROWS = "SELECT * FROM samples ORDER BY time, host, service, labels, event, stack_id"

# Sample counts by caller and leaf. The rare stacks have 2,000 samples in all, and so has `heavy`.
BUSY = {(f"c{number % 10}", f"f{number}"): 1 + number % 2 * 2 for number in range(1000)}
BUSY["serve", "heavy"] = 2000
SMALL = {("tick", f"s{number}"): 1 for number in range(10)}


def batch_of(stacks, start=OLD, host="a", service="web", zone="1", event="cpu-clock", pid=42):
    """Only the samples of cpu-clock all have the same weight."""
    batch = Batch(host=host)
    batch.fields |= {"start": start, "events": [[event, METHOD_FP, 99, 0, 0]],
                     "processes": [[pid, 1, "server", "", "", service, "", [["zone", zone]]]]}
    addresses = {name: batch.function(name) for name in sorted({"main"}.union(*stacks))}
    for number, (stack, count) in enumerate(stacks.items()):
        chain = [addresses[name] for name in reversed(["main", *stack])]
        for _ in range(count):
            batch.add_chain(chain, weight=1000 if event == "cpu-clock" else 500 + number % 997)
    return batch


def row_count(store, condition="1"):
    return store.value(f"SELECT count(*) FROM samples WHERE {condition}")


def wait_for_rows(collector, most, condition="1"):
    wait_for(lambda: row_count(collector.store, condition) <= most, "thinning")
    collector.settle()


def wait_for_upkeep(collector):
    """Sends a sample that has expired, twice. The upkeep thins between the two deletions."""
    for _ in range(2):
        send(collector, batch_of(SMALL, start=OLD - 400 * 24 * HOUR, host="marker"))
        wait_for(lambda: not collector.store.count("host = 'marker'"), "the marker to expire")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """A collector that has thinned a fleet's samples. `exact` is its store from before."""
    home = tmp_path_factory.mktemp("fleet")
    with Collector(home / "exact", *KEEP_ALL) as keeper:
        send(keeper, *(batch_of(BUSY, start, **stratum) for start in (OLD, OLD + 10) for stratum in
                       [{}, {"host": "b"}, {"service": "db"}, {"zone": "2"}, {"event": "cycles"}]),
             batch_of(SMALL, service="cron"),
             batch_of({("tick", f"s{number}"): 1 for number in range(40)}, service="mail"),
             batch_of(BUSY, int(time.time()), host="fresh", zone="3"))
    shutil.copytree(home / "exact", home / "thinned")
    with Collector(home / "thinned", *THIN) as collector:
        wait_for_rows(collector, 1500, "host != 'fresh'")
        collector.exact = keeper.store
        yield collector


def test_thinning_is_logged(fleet):
    kept, before = (row_count(store, "host != 'fresh'") for store in (fleet.store, fleet.exact))
    fleet.wait_for_log(f"--thin: kept {kept} of {before} rows in 2 buckets")


def test_a_step_that_retention_forestalls_gets_a_warning(start_collector):
    collector = start_collector("--thin", "10:1d,100:2d", "--retention", "2d")
    collector.stop()
    assert re.findall(r"factor (\d+) has no effect", collector.stderr) == ["100"]


def test_about_one_row_in_the_factor_stays_and_the_totals_are_exact(fleet):
    assert fleet.store.rows(STRATA) == fleet.exact.rows(STRATA)
    rows = fleet.store.column("SELECT count(*) FROM samples WHERE service IN ('web', 'db') AND "
                              "host != 'fresh' GROUP BY time, host, service, labels, event")
    assert len(rows) == 10 and all(95 <= count <= 105 for count in rows)
    for view in "coverage", "hosts":
        assert sorted(fleet.store.rows(f"SELECT * FROM {view}")) == sorted(
            fleet.exact.rows(f"SELECT * FROM {view}"))


@pytest.mark.parametrize("condition", ["leaf = 'heavy'", "service = 'cron'", "host = 'fresh'"])
def test_heavy_stacks_small_services_and_fresh_samples_stay_exact(fleet, condition):
    query = f"SELECT * FROM samples JOIN stacks USING (stack_id) WHERE {condition}"
    assert sorted(fleet.store.rows(query)) == sorted(fleet.exact.rows(query)) != []


def test_a_small_service_keeps_enough_rows_to_be_read(fleet):
    assert MIN_ROWS - 1 <= row_count(fleet.store, "service = 'mail'") <= MIN_ROWS + 1


def test_every_row_that_changed_is_marked(fleet):
    exact = set(fleet.exact.rows(ROWS))
    assert set(fleet.store.rows(ROWS.replace("ORDER", "WHERE NOT thinned ORDER"))) < exact
    assert row_count(fleet.store, "thinned") > 900
    assert row_count(fleet.exact, "thinned") == 0


def test_the_hot_views_agree_with_the_thinned_rows(fleet):
    assert sorted(fleet.store.rows("SELECT event, folded, count, weight FROM hot_stacks")) == (
        fleet.store.rows("SELECT event, folded, sum(count), sum(weight) FROM samples "
                         "JOIN stacks USING (stack_id) GROUP BY 1, 2"))


def report(store, *words):
    result = farstack(*words, "--data", store.path, "--format=json")
    return json.loads(result.stdout), result.stderr


def test_top_states_an_error_that_covers_the_truth(fleet):
    rows, notes = report(fleet.store, "top", "--until", OLD + HOUR)
    exact, exact_notes = report(fleet.exact, "top", "--until", OLD + HOUR)
    assert "thinned" not in exact_notes and "total_weight_error" not in exact[0]
    truth = {row["function"]: row["total_weight"] for row in exact}
    callers = [row for row in rows if re.fullmatch(r"c\d", row["function"])]
    assert len(callers) == 10
    for row in callers:  # Three times the 95% error is missed once in 200 million.
        assert abs(row["total_weight"] - truth[row["function"]]) <= 3 * row["total_weight_error"]
        assert 0 < row["total_weight_error"] < truth[row["function"]] / 2
    assert [row["self_weight_error"] for row in rows if row["function"] == "heavy"] == [0]
    stated = float(re.search(r"thinned.* at most ([\d.]+)%", notes)[1])
    assert max(row["total_percent_error"] for row in rows) <= stated + 0.01 < 5


def test_top_by_several_keys_states_the_errors_of_each_part(fleet):
    def callers(store, *words):
        return {row["function"]: row for row in report(store, "top", *words)[0]
                if row.get("service", "db") == "db" and re.fullmatch(r"c\d", row["function"])}

    rows = callers(fleet.store, "--by=service,function")
    alone = callers(fleet.store, "--service=db")
    assert len(rows) == 10
    for name, row in rows.items():
        assert row["total_weight"] == alone[name]["total_weight"]
        assert row["total_weight_error"] == pytest.approx(alone[name]["total_weight_error"], abs=1)
        assert row["total_weight_error"] > 0
    assert {row["weight_error"] for row in report(fleet.store, "top", "--by=host,zone")[0]} == {0}


@pytest.mark.parametrize("words", [
    ["stacks"], ["callers", "heavy"], ["callees", "main"], ["timeline", "c1"], ["outliers"],
    ["top", "--by=service"], ["export"], ["diff", *SIDES]], ids=" ".join)
def test_every_report_says_that_its_samples_are_thinned(fleet, words):
    assert "thinned" in farstack(*words, "--data", fleet.store.path).stderr
    assert "thinned" not in farstack(*words, "--data", fleet.exact.path).stderr


@pytest.mark.parametrize("selection", ["--host=fresh", "--since=1h", "--service=cron"])
def test_a_report_on_exact_rows_has_no_error(fleet, selection):
    assert report(fleet.store, "top", selection) == report(fleet.exact, "top", selection)


def test_diff_takes_few_deleted_rows_for_a_change(fleet):
    """Both sides had the same samples, and the base has lost most of its rare functions."""
    rows, _ = report(fleet.store, "diff", *SIDES)
    verdicts = Counter(row["share_verdict"] for row in rows)
    assert verdicts["noise"] > 0.95 * len(rows) > 900, verdicts


def test_the_api_states_the_error(fleet):
    _, headers, body = request(f"{fleet.url}/api/v1/flame?{urlencode(COMPARISON)}")
    summary, tree = json.loads(headers["Farstack-Summary"]), json.loads(body)
    assert summary["is_thinned"] and summary["percent_error"] > 0
    assert max(tree["base_weight_error"]) > 0 == tree["base_weight_error"][0]
    assert tree["base_variance_per_weight"] > 0 and "weight_error" not in tree
    assert json.loads(request(f"{fleet.url}/api/v1/top?host=b")[2]) == report(
        fleet.store, "top", "--host=b")[0]
    assert "is_thinned" not in request(f"{fleet.url}/api/v1/top?host=fresh")[1]["Farstack-Summary"]


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium-driver")
def test_the_page_states_the_error(fleet, tmp_path):
    from browser import Browser
    cursor = ".flame .readout"
    with Browser(tmp_path) as page:
        page.open(fleet.url, host="b", zoom=["main", "c1"])
        assert "±" in page.text(cursor) and "thinned" in page.text("#flame")
        page.open(fleet.url, host="b", view="functions")
        totals = {row["Function"]: row["Total"] for row in page.table("#top")}
        assert "±" not in totals["heavy"] and any("±" in total for total in totals.values())
        page.open(fleet.url, view="diff", zoom=["main", "c1"], **COMPARISON)
        base, _, compared = page.text(cursor).partition("To ")
        assert "±" in base and compared and "±" not in compared
        # A rare function that the base has lost to thinning has not grown.
        rare = fleet.store.value(
            "SELECT folded FROM stacks WHERE stack_id IN (SELECT stack_id FROM samples WHERE host ="
            " 'fresh' EXCEPT SELECT stack_id FROM samples WHERE labels ->> 'zone' = '2') LIMIT 1")
        page.open(fleet.url, view="diff", zoom=rare.split(";"), **COMPARISON)
        assert "new, within sampling noise" in page.text(cursor)
        page.open(fleet.url, host="fresh", zoom=["main", "c1"])
        assert "±" not in page.text(cursor) and "thinned" not in page.text("#flame")


def test_unused_stacks_go(start_collector):
    collector = start_collector(*THIN)
    send(collector, batch_of(BUSY))
    wait_for_rows(collector, 105)
    for view in "stacks", "stack_frames", "stack_functions":
        assert collector.store.column(f"SELECT DISTINCT stack_id FROM {view} ORDER BY 1") == (
            collector.store.column("SELECT stack_id FROM samples ORDER BY 1"))
    send(collector, batch_of(BUSY, int(time.time()), host="fresh"))  # They can come back.
    assert collector.store.folded("--host=fresh") == {
        f"worker;main;{';'.join(stack)}": count for stack, count in BUSY.items()}


@pytest.mark.parametrize("at_once", [True, False], ids=["at once", "one after the other"])
def test_the_factor_of_a_second_level_counts_from_the_exact_rows(start_collector, at_once):
    collector = start_collector("--rollup=none", "--thin", "none" if at_once else "4:1h")
    send(collector, batch_of(BUSY), batch_of(BUSY, OLDER))
    totals = collector.store.rows(STRATA)
    if not at_once:
        wait_for_rows(collector, 2 * 255)
    collector.stop()
    collector = start_collector("--rollup=none", "--thin=4:1h,20:8h")
    wait_for_rows(collector, 255 + 55)
    assert 245 <= row_count(collector.store, f"time = {OLD}") <= 255
    assert 45 <= row_count(collector.store, f"time = {OLDER}") <= 55
    assert collector.store.rows(STRATA) == totals
    assert collector.store.count("leaf = 'heavy'") == 2 * 2000


def test_rows_are_rolled_up_before_they_are_thinned(start_collector):
    keeper = start_collector(*KEEP_ALL)
    send(keeper, *(batch_of(BUSY, OLD + 10 * number, pid=number + 1) for number in range(6)))
    keeper.stop()
    collector = start_collector("--rollup=1m:2m", "--thin=10:2m")
    wait_for_rows(collector, 105)
    assert collector.store.rows("SELECT duration, sum(count), sum(weight), count(*) >= 95 "
                                "FROM samples GROUP BY time") == [(60, 24000, 24000 * 1000, 1)]
    assert collector.store.count("leaf = 'heavy' AND NOT thinned") == 6 * 2000


def test_a_rollup_of_thinned_rows_keeps_their_marks_and_their_error(start_collector):
    def stated_error():
        rows, _ = report(collector.store, "top")
        return {row["function"]: row["total_weight_error"] for row in rows}["c1"]

    collector = start_collector(*THIN)
    send(collector, batch_of(BUSY), batch_of(BUSY, OLD + 10))
    wait_for_rows(collector, 2 * 105)
    stacks, error = collector.store.folded(), stated_error()
    collector.stop()
    collector = start_collector("--rollup=1m:2m", "--thin=10:1h")
    wait_for(lambda: not collector.store.count("duration = 10"), "the rollup")
    wait_for_upkeep(collector)
    assert list(collector.store.folded().values()) == list(stacks.values())
    assert collector.store.count("NOT thinned") == 2 * 2000
    assert stated_error() == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize("rollup", ["none", "1m:2m"])
def test_late_samples_are_thinned_too(start_collector, rollup):
    collector = start_collector("--rollup", rollup, "--thin=10:2m")
    send(collector, batch_of(BUSY))
    wait_for_rows(collector, 105)
    late = {("late", leaf): count for (_, leaf), count in BUSY.items()}
    send(collector, batch_of(late), batch_of(BUSY, host="b"))
    wait_for_rows(collector, 3 * 110)
    assert collector.store.rows("SELECT host, sum(count), count(*) > 90 FROM samples "
                                "GROUP BY 1") == [("a", 8000, 1), ("b", 4000, 1)]
    assert collector.store.count("leaf = 'heavy'") == 3 * 2000


def test_a_restart_does_not_thin_again(start_collector):
    collector = start_collector(*THIN, "--max-size=1G")  # The limit makes the upkeep run often.
    send(collector, batch_of(BUSY))
    wait_for_rows(collector, 105)
    rows = collector.store.rows(ROWS)
    collector.stop()
    collector = start_collector(*THIN, "--max-size=1G")
    wait_for_upkeep(collector)
    assert collector.store.rows(ROWS) == rows


def test_nothing_is_thinned_unless_asked_for(start_collector):
    collector = start_collector("--max-size=1G")
    send(collector, batch_of(BUSY, OLD - 20 * 24 * HOUR))
    wait_for(lambda: not collector.store.count("duration = 10"), "the rollup")
    wait_for_upkeep(collector)
    assert collector.store.rows("SELECT count(*), sum(thinned) FROM samples") == [(len(BUSY), 0)]
