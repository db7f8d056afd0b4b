"""The farstack program: its reports over a planted fleet, and `record` on real programs."""

import csv
import fcntl
import io
import json
import os
import pty
import random
import shutil
import signal
import struct
import termios
import time
import unicodedata
from pathlib import Path

import pytest

import wire
from harness import FARSTACK, Collector, Process, Store, farstack, record, run, wait_for

START = 1_700_000_000  # 2023-11-14T22:13:20Z, the start of a bucket.
PERIOD = 100_000_000  # A hundred samples in a bucket of ten seconds are one core.
CONTAINER = "0123456789abcdef" * 4
KEEP_ALL = ["--retention", "none", "--rollup", "none"]  # START is long past the defaults.
COMMANDS = ["record", "top", "stacks", "export", "sql", "status"]


def planted(stacks, host="web1", start=START, event="cpu-clock", comm="server", thread="worker",
            pid=42, service="", container="", labels=(), weight=PERIOD):
    """A batch of ten seconds. `stacks` maps frames, outermost first, to their samples."""
    batch = wire.Batch(host)
    batch.fields |= {
        "start": start, "seconds": 10, "labels": list(labels),
        "events": [[event, wire.METHOD_FP, 10, 0, 0]],
        "processes": [[pid, 1, comm, "/opt/server", "", service, container, []]],
        "threads": [[0, pid, thread, ""]],
    }
    for frames, count in stacks.items():
        names = frames.split() if isinstance(frames, str) else frames
        chain = [batch.function(name) for name in reversed(names)]
        for _ in range(count):
            batch.add_chain(chain, weight=weight)
    return batch


@pytest.fixture
def collector(start_collector):
    return start_collector(*KEEP_ALL)


def submit(collector, *batches):
    with wire.Connection(collector.address) as agent:
        agent.greet()
        for batch in batches:
            assert agent.submit(batch) == wire.STORED
    return collector.store


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Three hosts for twenty seconds; db1 samples a tenth as often as the others."""
    web = {"service": "web.service", "labels": [["version", "1"], ["zone", "a"]]}
    with Collector(tmp_path_factory.mktemp("fleet") / "data", *KEEP_ALL) as collector:
        return submit(
            collector,
            planted({"main parse malloc": 60, "main walk walk walk": 40}, **web),
            planted({"main parse malloc": 20}, start=START + 10, thread="io", **web),
            planted({"main render": 80}, host="web2", pid=7, container=CONTAINER,
                    labels=[["version", "2"], ["zone", "a"]]),
            planted({"start scan": 20}, host="db1", comm="db", start=START + 10,
                    weight=10 * PERIOD),
            planted({"main touch": 500}, event="page-faults", weight=3),
            planted({"main miss": 5}, host="lab", event="cycles", weight=10**9),
            planted({"main switch": 9}, host="lab", event="cs", weight=1))


def ask(store, command, *arguments, **options):
    return farstack(command, "--data", store.path, *arguments, **options)


def rows(store, command, *arguments, **options):
    return json.loads(ask(store, command, "--format", "json", *arguments, **options).stdout)


def stack_counts(store, *filters, **options):
    return {row["folded"]: row["count"] for row in rows(store, "stacks", *filters, **options)}


def on_terminal(columns, *arguments):
    """What the program prints on a terminal of that width."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    output = b""
    with open(ours, "rb", 0) as screen, Process(FARSTACK, *arguments, stdout=theirs) as process:
        os.close(theirs)
        try:
            while chunk := screen.read(4096):
                output += chunk
        except OSError:  # How a terminal says that its other side has closed.
            pass
        process.wait()
    return output.decode().replace("\r\n", "\n")


def processes_mentioning(path):
    found = []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if bytes(path) in (text := command_line.read_bytes()):
                found.append(text)
        except OSError:
            pass
    return found


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command):
    assert farstack(command, "--help").stdout.startswith(f"Usage: farstack {command} ")
    assert farstack("help", command).stdout == farstack(command, "-h").stdout
    assert f"\n  {command} " in farstack("--help").stdout


@pytest.mark.parametrize("arguments, message", [
    ([], "Usage: farstack"),
    (["stakcs"], "did you mean 'stacks'"),
    (["top", "--hots", "a"], "did you mean '--host'"),
    (["top", "extra"], "unexpected argument 'extra'"),
    (["top", "--format", "xml"], "table, csv or json"),
    (["top", "--limit", "-1"], "--limit"),
    (["top", "--sort", "name"], "self or total"),
    (["top", "--label", "version"], "KEY=VALUE"),
    (["top", "--focus", "("], "regular expression"),
    (["top", "--pid", "one"], "--pid"),
    (["top", "--since", "yesterday"], "not a time"),
    (["top", "--since", "1m", "--until", "1h"], "before it starts"),
    (["top", "-e", "cycles", "-e", "cs"], "never summed"),
    (["export", "--format", "table"], "is not folded, pprof, svg, html"),
    (["sql"], "one query"),
    (["record", "--data", ""], "--data is empty"),
])
def test_wrong_usage_exits_with_2(arguments, message, tmp_path):
    result = farstack(*arguments, status=2, cwd=tmp_path)
    assert message in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("command", [
    ["top"], ["export"], ["status", "--wait"], ["sql", "SELECT 1"]])
def test_a_missing_database_is_named_and_not_created(command, tmp_path):
    assert "farstack-data/farstack.db" in farstack(*command, status=1, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


def test_top_ranks_by_weight_and_counts_recursion_once(fleet):
    top = {row["function"]: row for row in rows(fleet, "top")}
    assert list(top)[:4] == ["scan", "malloc", "render", "walk"]
    assert (top["scan"]["self_count"], top["scan"]["self_percent"]) == (20, 50)
    assert top["scan"]["self_cores"] == 1
    assert (top["walk"]["total_count"], top["main"]["total_count"]) == (40, 200)
    assert [row["function"] for row in rows(fleet, "top", "--sort", "total", "--limit", "3")] == [
        "main", "scan", "start"]


@pytest.mark.parametrize("key, expected", [
    ("host", {"db1": 50, "web1": 30, "web2": 20}),
    ("comm", {"db": 50, "server": 50}),
    ("service", {None: 70, "web.service": 30}),
    ("thread", {"worker": 95, "io": 5}),
    ("version", {None: 50, "1": 30, "2": 20}),
])
def test_top_by_ranks_groups(fleet, key, expected):
    assert {row[key]: row["percent"] for row in rows(fleet, "top", "--by", key)} == expected


def test_focus_keeps_shares_of_the_whole(fleet):
    (row,) = rows(fleet, "top", "--by", "host", "--focus", "^malloc$")
    assert (row["host"], row["count"], row["percent"], row["cores"]) == ("web1", 80, 20, 0.4)


def test_cores_count_only_the_time_that_selected_hosts_were_watched(fleet):
    assert [row["cores"] for row in rows(fleet, "stacks", "--host", "db1")] == [2]


@pytest.mark.parametrize("filters, count", [
    (["--host", "web1"], 120),
    (["--host", "web1", "--host", "db1"], 140),
    (["--service", "web.service"], 120),
    (["--container", CONTAINER], 80),
    (["--container", CONTAINER[:12]], 80),
    (["--comm", "db"], 20),
    (["--thread", "io"], 20),
    (["--pid", "7,8"], 80),
    (["--label", "zone=a"], 200),
    (["--label", "zone=a", "--label", "version=2"], 80),
    (["--label", "version=1", "--label", "version=2"], 200),
    (["--label", "zone="], 20),
    (["--focus", "par|sca"], 100),
    (["--focus", "main", "--ignore", "^malloc"], 120),
    (["--since", str(START + 10)], 40),
    (["--since", str(START + 9)], 220),
    (["--until", str(START + 10)], 180),
    (["--until", "2023-11-14T22:13:30Z", "--host", "web1"], 100),
    (["--since", "2023-11-15T07:13:30"], 40),
    (["--event", "page-faults"], 500),
])
def test_filters(fleet, filters, count):
    tokyo = {"TZ": "JST-9"}
    assert sum(stack_counts(fleet, *filters, env=tokyo).values()) == count
    by_pid = rows(fleet, "top", "--by", "pid", *filters, env=tokyo)
    assert sum(row["count"] for row in by_pid) == count


def test_the_event_is_cpu_clock_or_else_the_most_sampled(fleet):
    assert "cpu-clock: 220 samples" in ask(fleet, "top").stderr
    lab = ask(fleet, "stacks", "--host", "lab")
    assert "cs: 9 samples" in lab.stderr
    assert "main;switch" in lab.stdout and "cores" not in lab.stdout


@pytest.mark.parametrize("filters, reason", [
    (["--host", "web3"], "no such host: 'web3'; the data has db1, lab, web1, web2"),
    (["--event", "offcpu"], "no such event: 'offcpu'"),
    (["--label", "version=3"], "version=1, version=2"),
    (["--since", "1h"], "only from 2023-11-14T22:13:20 to 2023-11-14T22:13:40"),
    (["--host", "db1", "--comm", "server"], "all the filters together"),
    (["--focus", "absent"], "passes --focus"),
])
def test_an_empty_result_says_why(fleet, filters, reason):
    for command in (["top"], ["top", "--by", "host"], ["stacks"], ["export"]):
        result = ask(fleet, *command, *filters, env={"TZ": "UTC"})
        assert (result.stdout, reason in result.stderr) == ("", True), result
    assert rows(fleet, "top", *filters) == []


def test_export_writes_counts_or_weights(fleet, tmp_path):
    assert ask(fleet, "export", "--format", "folded", "--host", "web1").stdout == (
        "io;main;parse;malloc 20\nworker;main;parse;malloc 60\nworker;main;walk;walk;walk 40\n")
    assert ask(fleet, "export", "--weight", "--comm", "db", "-o", tmp_path / "out").stdout == ""
    assert (tmp_path / "out").read_text() == f"worker;start;scan {200 * PERIOD}\n"


def test_export_reports_what_it_cannot_write(fleet):
    assert "No space left" in ask(fleet, "export", "-o", "/dev/full", status=1).stderr
    assert "is the database" in ask(fleet, "export", "-o", fleet.database, status=2).stderr


def assert_reports_equal_views(store):
    columns = ["function", "module", "self_count", "total_count", "self_weight", "total_weight"]
    for filters in ([], ["--since", "0"]):  # One reads the totals, the other the packed samples.
        top = [tuple(row[name] for name in columns) for row in rows(store, "top", *filters)]
        assert sorted(top) == sorted(store.rows(f"SELECT {', '.join(columns)} FROM hot_functions"))
        assert stack_counts(store, *filters) == dict(
            store.rows("SELECT folded, count FROM hot_stacks"))
    assert store.folded() == dict(store.rows(
        "SELECT thread || ';' || folded, sum(count) FROM samples JOIN stacks USING (stack_id) "
        "GROUP BY 1"))


def test_reports_equal_the_views_on_random_stacks(collector):
    chance = random.Random(1)
    batches = []
    for _ in range(30):
        stacks = {tuple(chance.choices(["a", "b", "c;d", "c:d"], k=chance.randint(1, 5))):
                  chance.randint(1, 4) for _ in range(20)}
        batch = planted(stacks, host=chance.choice("pqrst"), thread=chance.choice("xyz"),
                        start=START + 10 * chance.randrange(4), weight=chance.randint(1, 10**6))
        nameless = batch.binary(wire.KIND_ELF, b"\x01\x02", "/lib/libgone.so")
        batches.append(batch.add_chain([batch.address(nameless, chance.randint(1, 20))]))
    store = submit(collector, *batches)
    collector.settle()
    assert_reports_equal_views(store)
    for hosts in ("p", "pqrs"):
        filters = [f"--host={host}" for host in hosts] + ["--thread=x", f"--since={START + 15}"]
        assert stack_counts(store, *filters) == dict(store.rows(
            "SELECT folded, sum(count) FROM samples JOIN stacks USING (stack_id) WHERE "
            "instr(?, host) AND thread = 'x' AND time >= ? GROUP BY 1", hosts, START + 10))


def test_names_stay_text_in_every_format(collector):
    name = '=a;b\n"c",\x1b[2J\x9b\\'
    store = submit(collector, planted({(name, "leaf\udcff"): 1}, thread="t;\n1"))
    assert ask(store, "export").stdout == 't: 1;=a:b "c",\x1b[2J\x9b\\;leaf\\xff 1\n'
    assert {row["function"] for row in rows(store, "top")} == {name, "leaf\\xff"}
    table = csv.DictReader(io.StringIO(ask(store, "top", "--format", "csv").stdout))
    assert {row["function"] for row in table} == {"'" + name, "leaf\\xff"}
    for command in (["top"], ["top", "--format=csv"], ["top", "--format=json"], ["stacks"],
                    ["export"], ["sql", "SELECT * FROM hot_stacks"]):
        shown = on_terminal(200, *command, "--data", store.path)
        assert "[2J" in shown and "\x1b" not in shown and "\x9b" not in shown


def test_tables_fit_a_terminal_and_are_whole_in_a_pipe(collector):
    frames = (*(f"frame_{i}" for i in range(60)), "関数" * 40, "the_leaf")
    store = submit(collector, planted({frames: 3}))
    for command in ("top", "stacks"):
        shown = on_terminal(72, command, "--data", store.path, "--limit", "0")
        widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line)
                  for line in shown.splitlines()]
        assert max(widths) <= 72 and "the_leaf" in shown and "..." in shown
    assert ";".join(frames) in ask(store, "stacks").stdout


def test_sql_gives_typed_values_and_reads_standard_input(fleet, tmp_path):
    query = "SELECT 1 AS i, -2.5 AS r, NULL AS n, '-x' AS t, x'00ff' AS b, 1e999 AS huge"
    assert rows(fleet, "sql", query) == [
        {"i": 1, "r": -2.5, "n": None, "t": "-x", "b": "00ff", "huge": None}]
    (tmp_path / "query.sql").write_text(f"-- A comment.\r\n{query};\r\n-- Another.")
    with open(tmp_path / "query.sql") as text:
        assert ask(fleet, "sql", "--format", "csv", "-", stdin=text).stdout == (
            "i,r,n,t,b,huge\n1,-2.5,,'-x,00ff,inf\n")
    assert "folded" in ask(fleet, "sql", "PRAGMA table_info(stacks)").stdout


def test_sql_reads_every_view(fleet):
    for view in fleet.column("SELECT name FROM sqlite_schema WHERE type = 'view'"):
        query = f"SELECT * FROM {view}"
        assert [tuple(row.values()) for row in rows(fleet, "sql", query)] == fleet.rows(query)


def test_sql_streams(fleet):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    assert rows(fleet, "sql", "--limit", "10000", endless) == [{"i": i + 1} for i in range(10000)]
    piped = run("sh", "-c", '"$@" | head -n 3', "-", FARSTACK, "sql", "--data", fleet.path,
                "--format", "csv", endless)
    assert piped.stdout == "i\n1\n2\n"


@pytest.mark.parametrize("query", [
    "DELETE FROM _hosts", "DELETE FROM samples", "DROP VIEW hosts", "CREATE TEMP TABLE t(x)",
    "ATTACH 'new.db' AS other", "VACUUM INTO 'new.db'", "PRAGMA user_version = 9",
    "PRAGMA journal_mode = DELETE", "PRAGMA wal_checkpoint", "SELECT load_extension('new')",
    "DELETE FROM _hosts RETURNING name", "SELECT 1; UPDATE _hosts SET lost = 1",
])
def test_sql_only_reads(fleet, query, tmp_path):
    before = fleet.database.read_bytes()
    assert "read-only" in ask(fleet, "sql", query, status=1, cwd=tmp_path).stderr
    assert fleet.database.read_bytes() == before and list(tmp_path.iterdir()) == []


def test_a_bad_query_gets_the_cause_and_the_views(fleet):
    message = ask(fleet, "sql", "SELECT * FROM hot", status=1).stderr
    assert "no such table: hot" in message and "hot_functions, hot_stacks" in message


def test_status_shows_and_checks_losses_and_silence(collector):
    store = submit(collector, planted({"main": 3}))
    assert "losses: none" in ask(store, "status", "--check").stdout
    lossy = planted({"main": 1})
    lossy.fields["losses"] = [[0, START, "ring_full", 5]]
    status = rows(submit(collector, lossy), "status")
    assert [(host["host"], host["sampled"], host["lost"]) for host in status["hosts"]] == [
        ("web1", 9, 5)]
    assert [(loss["reason"], loss["count"]) for loss in status["losses"]] == [("ring_full", 5)]
    assert [(kind["method"], kind["count"]) for kind in status["stacks"]] == [("fp", 4)]
    assert "5 samples were lost" in ask(store, "status", "--check", status=1).stderr
    ask(store, "status", "--check", "--since", "1h")
    wait_for(lambda: time.time() > status["hosts"][0]["last_seen"] + 2)
    assert "1 host is silent" in ask(store, "status", "--check", "--since", "1h",
                                     "--silent-after", "1s", status=1).stderr


def test_status_waits_only_while_a_collector_can_do_the_work(collector):
    batch = wire.Batch(method=wire.METHOD_DWARF)
    binary = batch.binary(wire.KIND_ELF, b"\x01\x02", "/opt/never-sent", available=True)
    with wire.Connection(collector.address) as agent:
        agent.greet().submit(batch.add_copy(batch.address(binary, 64), {}, length=64))
        assert "still pending" in ask(collector.store, "status", "--wait", "--timeout", "100ms",
                                      status=1).stderr
        collector.kill()
    assert "no collector is running" in ask(collector.store, "status", "--wait", status=1).stderr


def test_record_stores_and_names_everything_before_it_returns(workload, tmp_path):
    result = farstack("record", "--", workload("spin.c"), cwd=tmp_path)
    store = Store(tmp_path / "farstack-data")
    assert result.stderr.splitlines()[-1].endswith("farstack top") and result.stdout == ""
    assert "warning" not in result.stderr
    assert store.rows("SELECT DISTINCT hz, duration FROM coverage") == [(499, 1)]
    assert store.count("folded LIKE '%main;outer;burn;spin'") > store.count() / 2
    assert farstack("top", cwd=tmp_path).stdout.splitlines()[1].split()[-2:] == ["spin", "spin"]
    assert_reports_equal_views(store)


def test_record_hands_on_options_and_leaves_the_command_alone(tmp_path):
    data = tmp_path / ("it's a long, long name" * 6)
    (tmp_path / "input").write_text("in\n")
    with open(tmp_path / "input") as text:
        result = farstack("record", "--data", data, "-F", "99", "--host", "named", "sh", "-c",
                          'cat; echo "$FARSTACK_DURATION" "$1"; exit 3', "-", "--help", stdin=text,
                          env={"FARSTACK_DURATION": "nonsense", "FARSTACK_CONFIG": "absent"})
    assert result.stdout == "in\nnonsense --help\n"
    assert "exited with status 3" in result.stderr
    assert Store(data).rows("SELECT DISTINCT host, hz FROM coverage") == [("named", 99)]
    assert processes_mentioning(tmp_path) == []


@pytest.mark.parametrize("number, send", [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.kill),
                                          (signal.SIGHUP, os.kill), (signal.SIGKILL, os.kill)])
def test_a_signal_stops_record_and_loses_nothing(number, send, start, workload, tmp_path):
    recorder = start(FARSTACK, "record", "--data", tmp_path / "data", "--", "sh", "-c",
                     '"$0" 200; echo spun >&2; while :; do :; done', workload("spin.c"), tmp_path,
                     preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))  # If nohup.
    recorder.wait_for_log("spun")
    send(recorder.pid, number)
    if number == signal.SIGKILL:
        wait_for(lambda: not processes_mentioning(tmp_path), "the orphans to finish")
    else:
        recorder.wait()
    assert processes_mentioning(tmp_path) == []
    assert Store(tmp_path / "data").count("folded LIKE '%main;outer;burn;spin'") > 0


def test_ctrl_c_on_a_terminal_spares_the_collector(start, workload, tmp_path):
    ours, theirs = pty.openpty()
    with open(ours, "wb", 0) as keyboard, open(theirs, "rb", 0) as terminal:
        recorder = start(FARSTACK, "record", "--data", tmp_path, "--", "sh", "-c",
                         '"$0" 200; echo spun >&2; read line', workload("spin.c"), stdin=terminal,
                         preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
        recorder.wait_for_log("spun")
        keyboard.write(b"\x03")
        recorder.wait()
    assert Store(tmp_path).count("folded LIKE '%main;outer;burn;spin'") > 0


def test_record_uses_a_running_collector(collector, workload):
    store = record(collector.store.path, "--", workload("spin.c"))
    assert store.count("leaf = 'spin'") > 0
    assert store.column("SELECT DISTINCT duration FROM samples") == [10]
    assert collector.returncode is None


def test_records_can_share_a_directory(start, workload, tmp_path):
    recorders = [start(FARSTACK, "record", "--data", tmp_path / "data", "--label", f"run={ms}",
                       "--", workload("spin.c"), ms) for ms in (50, 200, 600)]
    for recorder in recorders:
        recorder.wait()
    by_run = rows(Store(tmp_path / "data"), "top", "--by", "run", "--focus", "^outer$")
    assert [row["run"] for row in by_run] == ["600", "200", "50"]
    assert processes_mentioning(tmp_path) == []


@pytest.mark.parametrize("arguments, status, message", [
    (["--", "./absent"], 1, "cannot run ./absent"),
    (["-e", "no-such-event", "--", "true"], 2, "no-such-event"),
    (["--data", "/dev/null/data", "--", "true"], 1, "/dev/null"),
])
def test_record_fails_with_the_cause(arguments, status, message, tmp_path):
    result = farstack("record", "--data", tmp_path, *arguments, status=status, cwd=tmp_path)
    assert message in result.stderr and "farstack top" not in result.stderr
    assert processes_mentioning(tmp_path) == []


def test_record_finds_its_siblings_in_path(tmp_path):
    alone = shutil.copy(FARSTACK, tmp_path)
    arguments = alone, "record", "--data", tmp_path / "data", "--", shutil.which("true")
    assert "cannot run farstack-collector" in run(*arguments, env={"PATH": str(tmp_path / "none")},
                                                  status=1).stderr
    run(*arguments, env={"PATH": str(FARSTACK.parent)})
