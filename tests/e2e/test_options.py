"""Where options come from, and what the programs say when they are wrong."""

import json
import re

import pytest

from harness import AGENT, COLLECTOR, FARSTACK, Store, run
from wire import Connection, simple_batch

each_program = pytest.mark.parametrize("program", [AGENT, COLLECTOR, FARSTACK],
                                       ids=lambda path: path.name)


@each_program
def test_help_and_version_go_to_stdout(program):
    usage, version = run(program, "--help"), run(program, "--version")
    assert f"Usage: {program.name} " in usage.stdout
    assert re.fullmatch(rf"{program.name} \d+\.\d+\.\d+\n", version.stdout)
    assert usage.stderr == version.stderr == ""


@each_program
def test_an_unknown_option_is_wrong_usage(program):
    result = run(program, "--no-such-thing", status=2)
    assert result.stdout == "" and "--no-such-thing" in result.stderr


@pytest.mark.parametrize("arguments, status, message", [
    (["-F", "fast"], 2, "'fast'"),
    (["--label", "zone"], 2, "KEY=VALUE"),
    (["--stack-data", "some"], 2, "scrubbed or raw"),
    (["--call-graph", "magic"], 2, "dwarf"),
    (["-e", "no-such-event"], 2, "no-such-event"),
    (["--colector", "x"], 2, "did you mean '--collector'"),
    (["--cgroup", "/", "--", "true"], 2, "only one of"),
    (["--config", "absent.ini"], 1, "absent.ini"),
    (["-p", "2147483647"], 1, "no such process"),
    (["--cgroup", "no/such/cgroup"], 1, "no such cgroup"),
    (["--", "./absent"], 1, "./absent"),
], ids=str)
def test_the_agent_names_what_is_wrong(collector, tmp_path, arguments, status, message):
    has_target = {"-p", "--cgroup", "--"} & set(arguments)
    argv = collector.agent_argv(*arguments, *([] if has_target else ["--", "true"]))
    assert message in run(*argv, status=status, cwd=tmp_path).stderr


def test_the_collector_names_what_is_wrong(collector, tmp_path):
    def complaint(*arguments, status):
        return run(COLLECTOR, "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", *arguments,
                   status=status, cwd=tmp_path).stderr

    (tmp_path / "plain-file").touch()
    assert "--data" in complaint(status=2)
    assert "'soon'" in complaint("--data", "other", "--resolution", "soon", status=2)
    assert "plain-file" in complaint("--data", "plain-file", status=1)
    assert collector.address in complaint("--data", "other", "--listen", collector.address,
                                          status=1)


def test_the_agent_prefers_flags_to_variables_to_the_file(collector, tmp_path, workload):
    config = tmp_path / "farstack.ini"
    config.write_text("host = file\nfrequency = 97\nlabel = zone=a\nlabel = tier=front\n")
    run(AGENT, "--config", config, "--host", "flag", "--collector", collector.address, "--",
        workload("spin.c"), 100,
        env={"FARSTACK_HOST": "variable", "FARSTACK_FREQUENCY": "251", "FARSTACK_UNHEARD_OF": "1"})
    collector.settle()
    assert collector.store.rows("SELECT DISTINCT host, hz FROM coverage") == [("flag", 251)]
    labels = collector.store.value("SELECT DISTINCT labels FROM samples")
    assert json.loads(labels) == {"zone": "a", "tier": "front"}


def test_the_collector_prefers_flags_to_variables_to_the_file(start, tmp_path):
    (tmp_path / "farstack.ini").write_text(
        "[collector]\ndata = file\nresolution = 5s\nlisten = 127.0.0.1:0\nhttp = 127.0.0.1:0\n")
    collector = start(COLLECTOR, "--data", "flag", cwd=tmp_path, env={
        "FARSTACK_CONFIG": "farstack.ini", "FARSTACK_DATA": "variable",
        "FARSTACK_RESOLUTION": "1m"})
    with Connection(collector.wait_for_log(r"listening for agents on (\S+),")[1]) as agent:
        agent.greet().submit(simple_batch())
    collector.stop()
    assert Store(tmp_path / "flag").value("SELECT duration FROM samples") == 60


def test_the_agent_links_neither_dwarf_nor_sql_libraries():
    needed = re.findall(r"\(NEEDED\).*\[(lib[a-z]+)", run("readelf", "-d", AGENT).stdout)
    assert "libzstd" in needed
    assert not {"libdw", "libelf", "libsqlite"} & set(needed)
