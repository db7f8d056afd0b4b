"""Other people's names stay text in every output, and tables fit their terminal."""

import csv
import gzip
import io
import json
import os
import re
import shutil
import unicodedata
import xml.etree.ElementTree as ElementTree

import pytest

import planted
import wire
from debug_files import request
from harness import Collector, farstack, run
from planted import KEEP_ALL, START, Module, Planter, jit, user
from test_cli import on_terminal

# \udcXX stands for the byte XX, which is not UTF-8 here.
POISON = ("<script>alert(1)<\\script>]]>&amp;\"',;%s%n\n\r\t\x1b[2J\x1b]0;t\x07\x7f\x9b31m"
          "\u202e\u2066\u2028\ufffe\udcff\udcc0\udcaf関")
STEERING = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def hostile(lead, role):
    return f"{lead}{role}{POISON}end"


def stored(text):
    return os.fsencode(text).decode(errors="backslashreplace")


def printable(text):
    return re.sub("[\0-\x1f\x7f-\x9f\u202e\u2066\u2028\ufffe]",
                  lambda match: "".join(f"\\x{byte:02x}" for byte in match[0].encode()),
                  stored(text))


CALLER, FUNCTION, CALLEE = hostile("=", "caller"), hostile("+", "function"), hostile("-", "callee")
MODULE, ABSENT = hostile("@", "module"), hostile("=", "absent")
HOST, SERVICE, THREAD = hostile("=", "host"), hostile("+", "service"), hostile("-", "thread")
COMM, EVENT, REASON = hostile("@", "comm"), hostile("=", "event"), hostile("+", "reason")
KEY, VALUE = hostile("@", "key"), hostile("-", "value")

# Each report, and names that its rows must hold.
REPORTS = {
    "top": (["top"], [CALLEE, MODULE]),
    "top by host": (["top", "--by", "host"], [HOST]),
    "top by service": (["top", "--by", "service"], [SERVICE]),
    "top by comm": (["top", "--by", "comm"], [COMM]),
    "top by module": (["top", "--by", "module"], [MODULE]),
    "top by label": (["top", "--by", stored(KEY)], [VALUE]),
    "stacks": (["stacks"], []),
    "callers": (["callers", stored(FUNCTION)], [CALLER]),
    "callees": (["callees", stored(FUNCTION)], [CALLEE]),
    "lines": (["lines"], [CALLEE]),
    "timeline": (["timeline", stored(FUNCTION)], []),
    "diff": (["diff", "--base", "--label version=1", "--to", "--label version=2"], [CALLEE]),
    "outliers": (["outliers"], [HOST]),
    "status": (["status"], [HOST]),
    "sql": (["sql", f'SELECT *, 1 AS "{stored(KEY).replace(chr(34), "")}" FROM samples'],
            [HOST, SERVICE, THREAD, COMM, EVENT]),
    "debuginfo list": (["debuginfo", "list"], [MODULE, ABSENT]),
    "debuginfo missing": (["debuginfo", "missing"], [ABSENT]),
}
each_report = pytest.mark.parametrize("command, names", REPORTS.values(), ids=REPORTS)


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    module, planter = Module(MODULE, "symbols"), Planter()
    for host, version in (HOST, 1), (HOST, 2), ("plain", 1), ("other", 2):
        planter.add({(jit(CALLER), jit(FUNCTION), user(CALLEE, module=module)): 100 * version,
                     (user("lost", module=Module(ABSENT, "missing")),): 10},
                    host=host, time=START + 10 * version, service=SERVICE, comm=COMM, thread=THREAD,
                    event=EVENT, labels={KEY: VALUE, "version": str(version)}, losses={REASON: 1})
    with Collector(tmp_path_factory.mktemp("hostile") / "data", *KEEP_ALL) as collector:
        planter.send(collector, host=HOST)
        yield collector


@pytest.fixture(params=["data", "server"])
def source(request, collector):
    if request.param == "data":
        return ["--data", collector.store.path]
    return ["--server", collector.url]


def output_of(*arguments, directory):
    """The exact bytes, which must be UTF-8, and what was said on stderr."""
    with open(directory / "output", "w+b") as output:
        messages = farstack(*arguments, stdout=output).stderr
    return (directory / "output").read_bytes().decode(), messages


def assert_harmless(text):
    assert not STEERING.search(text)
    assert not re.search(r"<\\script>.*%n$", text, re.M), "a name broke its line"


def texts_in(value):
    if isinstance(value, str):
        return {value}
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return set().union(*map(texts_in, items))


def width_of(line):
    return sum(1 + (unicodedata.east_asian_width(character) == "W") for character in line)


@each_report
def test_json_holds_the_names_as_they_are(source, command, names, tmp_path):
    text, messages = output_of(*command, *source, "--format", "json", directory=tmp_path)
    assert json.loads(text) and texts_in(json.loads(text)) >= set(map(stored, names))
    assert_harmless(messages)


@each_report
def test_csv_holds_no_formula(source, command, names, tmp_path):
    text, _ = output_of(*command, *source, "--format", "csv", directory=tmp_path)
    rows = list(csv.reader(io.StringIO(text, newline=""), strict=True))
    assert len(rows) > 1 and (command == ["status"] or len(set(map(len, rows))) == 1)
    cells = {cell for row in rows for cell in row}
    assert cells >= {"'" + stored(name) for name in names}
    assert [cell for cell in cells if re.match(r"[=+@]|-(?![\d.e+-]+$)", cell)] == []


@each_report
def test_a_table_shows_controls_as_text(source, command, names, tmp_path):
    text, messages = output_of(*command, *source, directory=tmp_path)
    assert text and all(printable(name) in text for name in names)
    assert_harmless(text + messages)


@each_report
def test_nothing_steers_a_terminal(source, command, names):
    for format in "csv", "json":
        assert_harmless(on_terminal(80, *command, *source, "--format", format))


@each_report
def test_a_table_of_long_names_fits_any_terminal(source, command, names):
    for columns in (40, 80, 200) if "--data" in source else (63,):
        shown = on_terminal(columns, *command, *source)
        assert_harmless(shown)
        assert max(map(width_of, shown.splitlines())) <= columns, shown


def test_a_narrow_table_keeps_every_number(tmp_path):
    store = planted.fleet().store(tmp_path / "data")
    commands = (["top"], ["stacks"], ["callers", "malloc"], ["lines", "checksum"], ["outliers"],
                ["timeline", "validate"], REPORTS["diff"][0], ["sql", "SELECT * FROM losses"])
    for command in commands:
        whole = farstack(*command, "--data", store.path).stdout
        for columns in 40, 51, 72, 120:
            shown = on_terminal(columns, *command, "--data", store.path)
            assert max(map(width_of, shown.splitlines())) <= columns, shown
            numbers = r"(?<!\S)[-+]?[\d.]+%?(?!\S)"
            assert re.findall(numbers, shown) == re.findall(numbers, whole) != []


def test_shortened_cpp_names_stay_distinct_and_lead_to_the_whole(tmp_path):
    data = "--data", planted.templates().store(tmp_path / "data").path
    whole = json.loads(farstack("top", *data, "--format", "json").stdout)[0]["function"]
    assert whole in farstack("top", *data).stdout
    for columns, scope in (100, " std::_Rb_tree<>::"), (64, " ..."):
        shown = on_terminal(columns, "top", *data)
        assert all(scope + name in shown for name in ("_M_erase", "operator<", "operator->")), shown
    assert "main;std::_Rb_tree<>::operator<" in on_terminal(80, "stacks", *data)
    for copied in "std::_Rb_tree<>::_M_erase", "..._M_erase", "_M_era...", whole + "(std::byte*)":
        assert f"did you mean '{whole}'?" in farstack("callers", copied, *data).stderr
    assert "backslash" in farstack("top", *data, "--focus", "erase(int", status=2).stderr


def test_folded_lines_keep_their_shape(source, tmp_path):
    text, _ = output_of("export", *source, directory=tmp_path)
    frames = [re.sub("[\n\r]", " ", stored(name).replace(";", ":"))
              for name in (THREAD, CALLER, FUNCTION, CALLEE)]
    assert text.count("\n") == 2 and ";".join(frames) + " 600" in text.split("\n")
    assert_harmless(on_terminal(80, "export", *source))


@pytest.mark.parametrize("filters", [[], ["--invert"], ["--host", "x" + stored(HOST)]])
def test_svg_is_well_formed_and_runs_only_its_own_script(source, filters, tmp_path):
    text, messages = output_of("export", "--format", "svg", *source, *filters, directory=tmp_path)
    assert_harmless(text + messages)
    picture = ElementTree.fromstring(text)
    scripts = [element.text for element in picture.iter() if element.tag.endswith("script")]
    assert len(scripts) <= 1 and "alert" not in "".join(scripts)
    shown = "".join(picture.itertext())
    expected = ["x=host<script>"] if "--host" in filters else map(
        printable, [CALLER, FUNCTION, CALLEE, MODULE])
    assert all(name in shown for name in expected)


@pytest.mark.skipif(not shutil.which("go"), reason="needs go")
def test_pprof_holds_the_names_as_they_are(source, tmp_path):
    farstack("export", "--format", "pprof", *source, "-o", tmp_path / "profile")
    content = gzip.decompress((tmp_path / "profile").read_bytes())
    assert b"\xff\xc0" not in content
    raw = run("go", "tool", "pprof", "-raw", tmp_path / "profile").stdout
    assert all(stored(name) in raw for name in (CALLER, FUNCTION, CALLEE, MODULE, THREAD, EVENT))


def test_metrics_keep_their_shape(collector):
    status, _, body = request(collector.url + "/metrics")
    assert status == 200
    label = r'\w+="([^"\\\n]|\\["\\n])*"'
    for line in body.decode().removesuffix("\n").split("\n"):
        assert re.fullmatch(rf"# (HELP|TYPE) \w+ .*|\w+(\{{{label}(,{label})*\}})? \S+", line)


@pytest.mark.parametrize("command", [
    ["top", "--host", "x" + HOST], ["top", "--event", "x"], ["top", "--service", "x"],
    ["top", "--by", "x" + KEY], ["top", "--label", "x=y"], ["top", "--focus", "(" + POISON],
    ["top", "--since", POISON], ["callers", "x" + FUNCTION], ["lines", "function"],
    ["sql", "SELECT " + POISON], ["status", "--check"], ["top", "--" + POISON],
], ids=lambda command: " ".join(word[:8] for word in command[:2]))
def test_messages_quote_names_as_text(source, command):
    messages = farstack(*command, *source, status=None).stderr
    assert messages
    assert_harmless(messages)


def test_the_log_quotes_names_as_text(collector):
    with wire.Connection(collector.address) as agent:
        batch = wire.Batch(HOST)
        batch.add_chain([batch.address(batch.binary(wire.KIND_ELF, b"h" * 20, MODULE, True), 1)])
        batch.fields |= {"start": START, "events": [["other", wire.METHOD_FP, 0, 0, 0]]}
        agent.greet(HOST, agent_version=POISON).submit(batch)
        assert agent.upload(b"h" * 20, os.fsencode(POISON))
    assert printable(MODULE) in collector.stderr
    assert_harmless(collector.stderr)
    assert all(line.startswith("farstack-collector: ") for line in collector.stderr.splitlines())
