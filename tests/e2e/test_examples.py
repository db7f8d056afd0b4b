"""The queries of schema/examples/ and the docs, in the sqlite3 shell, against planted answers."""

import json
import re
import shutil
import time

import pytest

import planted
from harness import ROOT, Collector, farstack, run, wait_for
from planted import END, RELEASE, START, Module, Planter, kernel, user

EXAMPLES = sorted(path.stem for path in (ROOT / "schema/examples").glob("*.sql"))


def text_of(name, **parameters):
    """The example, with other values for its parameters, as a user would edit them in."""
    text = (ROOT / f"schema/examples/{name}.sql").read_text()
    for key, value in parameters.items():
        text, count = re.subn(rf"(?s)(\(SELECT event .*?DESC\)|\S+) AS {key}\b" if key == "event"
                              else rf"\S+ AS {key}\b", f"{value!r} AS {key}", text, count=1)
        assert count == 1
    return text


def in_shell(store, query):
    shell = run("sqlite3", "-init", "/dev/null", "-readonly", "-json", store.database, "\n" + query)
    return json.loads(shell.stdout or "[]")


def in_shell_values(store, query):
    return [tuple(row.values()) for row in in_shell(store, query)]


def ask(store, name, **parameters):
    return in_shell(store, text_of(name, **parameters))


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def rolled_up(store, data, width, until):
    """A copy in which the buckets before `until` have that width."""
    shutil.copytree(store.path, data)
    rule = f"{width}s:{int(time.time()) - until}s"
    with Collector(data, "--retention", "none", "--rollup", rule) as collector:
        wait_for(lambda: not collector.store.count("time < ? AND duration < ?", until, width))
        return collector.store


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return planted.fleet().store(tmp_path_factory.mktemp("fresh") / "data")


@pytest.fixture(scope="module", params=["fresh", "partly rolled up"])
def fleet(request, fresh, tmp_path_factory):
    if request.param == "fresh":
        return fresh
    return rolled_up(fresh, tmp_path_factory.mktemp("rolled") / "data", 20, RELEASE)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """No clock, a canary of version 10 after 9, recursion, an idle stretch and a silent one."""
    planter = Planter()
    recursive = ("main", user("grow", 5), user("malloc", 7), user("malloc", 7), user("malloc", 8))
    for host in "abc":
        planter.add({"main work": 90, recursive: 10}, host=host, event="cycles", weight=1000,
                    labels={"version": "9"})
    planter.add(host="a", event="cycles", time=START + 10)
    planter.add({"main work": 5, recursive: 5, ("malloc",): 10}, host="a", event="cycles",
                weight=5000, time=START + 1000, labels={"version": "10"})
    planter.add({(kernel("kthread"), kernel("schedule")): 1}, event="offcpu", state="sleep")
    planter.add(host="a", event="cs", losses={"ring_full": 4})
    return planter.store(tmp_path_factory.mktemp("odd") / "data")


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """More functions than an example shows, so that it leaves some out before it names stacks.

    f1 to f40 have that many samples, or waits. `spread` has 60, in stacks of one sample each.
    `twin` is in two modules, and moves from one to the other in version 2.
    """
    old, new = (user("twin", module=Module(name)) for name in ("libold.so", "libnew.so"))
    busy = {("main", f"f{n}"): n for n in range(1, 41)}
    spread = {("main", user("serve", line), "spread"): 1 for line in range(1, 61)}
    planter = Planter()
    planter.add({("main", old): 100, "main idle": 900}, labels={"version": "1"})
    planter.add({("main", new): 100, "main f40 f40 idle": 20, **busy, **spread},
                labels={"version": "2"}, time=START + 10)
    planter.add({(user("main", module=planted.LIBC), *stack[1:], kernel("schedule")): count
                 for stack, count in (busy | spread).items()}, event="offcpu", state="sleep")
    return planter.store(tmp_path_factory.mktemp("crowded") / "data")


def test_what_regressed(fleet):
    worst, second = ask(fleet, "regression")[:2]
    assert pick([worst], "function", "base", "candidate") == [("validate", "1", "2")]
    assert worst["base_self_percent"] == round(100 * 0.5 / 11.5, 2)
    assert worst["self_percent"] == round(100 * 2.5 / 13.5, 2)
    assert second["self_change"] <= 0
    assert ask(fleet, "regression", base=2, candidate=1)[0]["function"] != "validate"
    assert ask(fleet, "regression", label="zone", base="a", candidate="b")[0]["function"] == (
        "compact")


def test_which_hosts_are_outliers(fleet):
    outlier, *others = ask(fleet, "outliers", service="shop.service")
    assert pick([outlier], "host", "cores", "times_median", "function", "usual_percent") == [
        (planted.OUTLIER, 3.7, round(3.7 / 2.2, 2), "compact", 0)]
    assert pick(others, "cores", "times_median") == [(2.2, 1)] * 4


def test_who_calls_malloc(fleet):
    assert pick(ask(fleet, "callers"), "caller", "line", "share", "percent") == [
        ("parse", 44, 75, 12), ("render", 52, 25, 4)]


def test_how_many_cores(fleet):
    columns = "function", "self_cores", "total_cores"
    assert pick(ask(fleet, "cores"), *columns)[:2] == [("checksum", 2, 2.5), ("malloc", 2, 2)]
    assert pick(ask(fleet, "cores", function="walk"), *columns) == [("walk", 1, 1)]
    assert pick(ask(fleet, "cores", function="validate", since=RELEASE), *columns) == [
        ("validate", 2.5, 2.5)]


def test_when_it_began(fleet):
    assert pick(ask(fleet, "onset", function="validate"), "time", "before", "after", "unit") == [
        (RELEASE, 0.5, 2.5, "cores")]
    assert pick(ask(fleet, "onset"), "before", "after") == [(2, 2)]
    assert ask(fleet, "onset", function="nowhere") == []


def test_which_lines_are_hot(fleet):
    columns = "file", "line", "self_percent", "total_percent"
    assert pick(ask(fleet, "lines", function="checksum"), *columns) == [
        ("/src/server.c", 71, 12, 12), ("/src/server.c", 74, 4, 4), ("/src/server.c", 75, 0, 4)]
    assert pick(ask(fleet, "lines", function="walk"), *columns) == [("/src/server.c", 81, 8, 8)]
    assert pick(ask(fleet, "lines", event="page-faults")[:1], *columns) == [
        ("/src/server.c", 53, 100, 100)]


def test_where_threads_wait(fleet):
    assert pick(ask(fleet, "waiting"), "state", "waits_in", "called_from", "threads") == [
        ("sleep", "pthread_mutex_lock", "lock_inventory", 15), ("io", "fsync", "write_journal", 5),
        ("runnable", "parse", None, 1)]


def test_which_debuginfo_is_missed_most(fleet):
    assert pick(ask(fleet, "missing-debuginfo"), "name", "state", "self_percent") == [
        ("libcodec.so", "stripped", 8), ("libvendor.so", "missing", 4)]


def test_whether_stacks_can_be_trusted(fleet):
    columns = "complete", "unverified", "truncated", "no_binary", "other"
    events = {row["event"]: row for row in ask(fleet, "trust")}
    assert pick([events["cpu-clock"], events["offcpu"]], *columns) == [
        (80, 8, 8, 4, 0), (100, 0, 0, 0, 0)]
    assert dict(pick(ask(fleet, "trust", host="web2"), "event", "lost_percent")) == {
        "cpu-clock": round(100 * 50 / (2640 + 50), 2), "offcpu": 0}


def test_a_wide_bucket_counts_only_the_time_that_was_watched(fresh, tmp_path):
    wide = rolled_up(fresh, tmp_path / "data", 3600, START + 7200)
    for name in "cores", "outliers", "waiting":
        assert ask(wide, name) == ask(fresh, name)


def test_the_defaults_suit_another_database(odd):
    assert pick(ask(odd, "regression")[:1], "function", "base", "candidate", "self_change") == [
        ("malloc", "9", "10", 65)]
    assert pick(ask(odd, "callers"), "caller", "share") == [("grow", 52.38), ("[root]", 47.62)]
    assert pick(ask(odd, "onset"), "function", "time", "before", "after", "unit") == [
        ("work", START + 10, 27000, 1250, "cycles a second")]
    assert pick(ask(odd, "outliers")[:1], "host", "function", "cores") == [("a", "malloc", None)]
    assert pick(ask(odd, "waiting"), "waits_in", "threads") == [("[kernel]", 0.01)]
    assert ("cs", 0, 100) in pick(ask(odd, "trust"), "event", "samples", "lost_percent")
    assert ask(odd, "cores") == ask(odd, "missing-debuginfo") == []


def test_the_thirty_rows_that_are_shown_are_the_heaviest(crowded):
    heaviest = [f"f{n}" for n in range(40, 0, -1)]
    rows = ask(crowded, "regression")
    assert [row["function"] for row in rows] == ["twin", "spread", *heaviest[:28]]
    assert pick(rows[:3], "module", "self_change", "total_change") == [
        ("libnew.so", 10, 10), ("server", 6, 6), ("server", 4, 6)]
    rows = ask(crowded, "lines", since=START + 10)
    assert [row["function"] for row in rows] == ["twin", "spread", *heaviest[:20], "f20", "idle",
                                                 *heaviest[21:27]]
    assert pick(rows[2:3], "self_percent", "total_percent") == [(4, 6)]
    assert pick(ask(crowded, "lines", function="f1", since=START + 10), "self_percent") == [(0.1,)]
    assert pick(ask(crowded, "waiting"), "waits_in", "called_from") == [
        (function, "main") for function in ["spread", *heaviest[:29]]]


@pytest.mark.parametrize("parameters", [{}, {"function": "walk"}])
def test_the_collectors_sums_give_the_same_cores_as_the_samples(fleet, parameters):
    assert ask(fleet, "cores", **parameters) == ask(fleet, "cores", since=1, **parameters) != []


def test_an_empty_database_gives_no_rows(tmp_path):
    store = Planter().store(tmp_path / "data")
    assert [ask(store, name) for name in EXAMPLES] == [[]] * len(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_farstack_sql_agrees_with_the_shell(fresh, name):
    with open(ROOT / f"schema/examples/{name}.sql") as query:
        answer = farstack("sql", "--data", fresh.path, "--format", "json", "-", stdin=query)
    assert json.loads(answer.stdout) == ask(fresh, name)
    assert json.loads(answer.stdout) or name == "runtime-lines"  # This fleet has only native code.


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_documented_and_uses_only_public_views(name):
    text = text_of(name)
    question = re.match(r"-- (.*\?)\n", text)[1]
    assert f"examples/{name}.sql) | {question} |" in (ROOT / "docs/sql.md").read_text()
    assert not re.search(r"\b_[a-z]", text)


def test_the_readme_query_lists_cpu_time_before_the_heavier_waits(fresh):
    query = re.search(r"^sqlite3 \S+ '(.*)'", (ROOT / "README.md").read_text(), re.M)[1]
    rows = in_shell(fresh, query)
    assert pick(rows, "event") == [("cpu-clock",)] * 10
    weights = pick(rows, "weight")
    assert weights == sorted(weights, reverse=True)
    assert weights[0] < in_shell_values(fresh, "SELECT max(weight) FROM hot_stacks")[0]


def test_the_queries_of_the_sql_page(fresh):
    blocks = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "docs/sql.md").read_text())
    queries = "".join(blocks).replace("unixepoch()", str(END)).split(";\n")[:-1]
    stacks, waits, *mistakes, total_cores, self_cores = (
        in_shell_values(fresh, query) for query in queries)

    assert [row[0] for row in stacks] == ["cpu-clock"] * 10
    assert waits[0][:2] == ("offcpu", "schedule")
    assert list(zip(mistakes[::2], mistakes[1::2])) == [
        ([(None,)], [(6 * (4.5 * 240 + 150),)]),
        ([(None,)], [(RELEASE,)]),
        ([(host, 156 if host == planted.OUTLIER else 144) for host in planted.HOSTS],
         [(host, 444 if host == planted.OUTLIER else 264) for host in planted.HOSTS]),
        ([(480,)], [(120,)]),
        ([(pytest.approx(264 + 504),)], [(264,)])]
    assert dict(total_cores)["checksum"] == 2.5 * 120 / 600
    assert dict(self_cores)["read"] == 1 * 120 / 600
