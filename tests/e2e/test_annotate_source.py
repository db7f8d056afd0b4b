"""Where `farstack annotate` takes source from, and where it never does."""

import base64
import contextlib
import json
import os
import shutil
import sqlite3
import time
from pathlib import Path

import pytest
from annotated import LINES, SOURCE, Build, annotate, line_of, needs_x86
from debug_files import DIRECT, MockServer, request
from harness import Collector, farstack, run, wait_for

pytestmark = needs_x86
DIVISION = line_of("the division")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return Build(tmp_path_factory.mktemp("build") / "my project")


@pytest.fixture(scope="module")
def shared(tmp_path_factory, build):
    with Collector(tmp_path_factory.mktemp("source") / "data") as collector:
        build.send(collector)
        yield collector


def division_text(rows):
    (row,) = [row for row in rows if row["line"] == DIVISION]
    return row["source"]


def served(collector, parameters=""):
    status, _, body = request(f"{collector.url}/api/v1/annotate?function=work{parameters}")
    return status, json.loads(body)


def annotate_with(collector, directory, *options):
    return farstack("annotate", "--data", collector.store.path, "--source-dir", directory, *options,
                    "work")


def test_the_path_in_a_binary_is_never_opened(shared, build):
    assert build.source.exists()
    assert division_text(annotate("--data", shared.store.path, "work")) is None
    assert division_text(served(shared)[1]) is None
    status, body = served(shared, "&source-dir=/")
    assert status == 400 and "source-dir" in body["error"]
    path = str(build.source).replace(" ", "%20")
    assert request(f"{shared.url}/buildid/{build.id}/source{path}")[0] == 404


def test_nothing_outside_a_source_dir_is_read(collector, tmp_path):
    (tmp_path / "allowed").mkdir()
    (tmp_path / "allowed-not").mkdir()
    (tmp_path / "allowed-not/secret.c").write_text("secret\n" * 100)
    hostile = Build(tmp_path / "build", source='#line 1 "/../allowed-not/secret.c"\n' + SOURCE)
    hostile.send(collector)
    assert "secret\n" not in annotate_with(collector, tmp_path / "allowed").stdout
    for name, target in ("secret.c", "allowed-not/secret.c"), ("allowed-not", "allowed-not"):
        (tmp_path / "allowed" / name).symlink_to(tmp_path / target)
        result = annotate_with(collector, tmp_path / "allowed")
        assert "secret\n" not in result.stdout and "symbolic link" in result.stderr
    assert "secret\n" in annotate_with(collector, tmp_path / "allowed", "--source-dir",
                                       tmp_path / "allowed-not").stdout


def test_the_longest_ending_of_the_path_wins(shared, tmp_path):
    (tmp_path / "my project").mkdir()
    (tmp_path / "annotated.c").write_text("another file\n" * 100)
    (tmp_path / "my project/annotated.c").write_text(SOURCE)
    assert LINES[DIVISION - 1] in annotate_with(shared, tmp_path).stdout
    missing = farstack("annotate", "--data", shared.store.path, "--source-dir", tmp_path / "none",
                       "work", status=2)
    assert "--source-dir" in missing.stderr and "No such file" in missing.stderr


def test_a_namesake_of_a_dependency_is_not_taken_for_it(collector, tmp_path):
    lines = SOURCE.splitlines(keepends=True)
    end_of_mix = lines.index("}\n") + 1
    build = Build(tmp_path / "build", source="".join([
        '#line 1 "/vendor/src/lib.c"\n', *lines[:end_of_mix],
        f'#line {end_of_mix + 1} "/app/src/lib.c"\n', *lines[end_of_mix:],
        '#line 1 "/app/src/extra.c"\nint extra;\n']))
    (tmp_path / "copy/src").mkdir(parents=True)
    (tmp_path / "copy/src/lib.c").write_text(SOURCE)
    (tmp_path / "copy/src/extra.c").write_text("int extra;\n")
    directory = "--source-dir", tmp_path / "copy"

    def check(*options):
        rows = annotate(*options, "work")
        assert division_text(rows) == LINES[DIVISION - 1]
        assert {row["inlined_source"] for row in rows if row["inlined"]} == {None}

    build.send(collector)
    check("--data", collector.store.path, *directory)
    check("--server", collector.url, *directory)
    notes = annotate_with(collector, tmp_path / "copy").stderr
    assert "read /app/src/lib.c from" in notes and "no source for 1 other file" in notes
    farstack("debuginfo", "add", "--server", collector.url, "--sources", *directory, build.program)
    check("--server", collector.url)


@pytest.mark.parametrize("ending, encoding", [("\r\n", "utf-8-sig"), ("\r", "utf-8"),
                                              ("\n", "latin-1")])
def test_files_read_right_however_they_were_saved(shared, tmp_path, ending, encoding):
    lines = LINES[:LINES.index("    return sum;") + 2]
    lines[DIVISION - 1] = "\ta\té \x1b[2J"
    (tmp_path / "annotated.c").write_bytes(ending.join(lines).encode(encoding))
    rows = annotate("--data", shared.store.path, "--source-dir", tmp_path, "work")
    assert [row["source"] for row in rows if not row["inlined"]] == lines[rows[0]["line"] - 1:]
    assert f"{DIVISION}  {' ' * 8}a{' ' * 7}é \\x1b[2J\n" in annotate_with(shared, tmp_path).stdout


@pytest.mark.parametrize("content, reason", [
    ("\n".join(LINES[:DIVISION]).encode(), f"has {DIVISION} lines"),
    (SOURCE.encode("utf-16"), "UTF-16")], ids=["short", "UTF-16"])
def test_a_file_that_cannot_be_right_is_not_shown(shared, tmp_path, content, reason):
    (tmp_path / "annotated.c").write_bytes(content)
    result = annotate_with(shared, tmp_path)
    assert reason in result.stderr and "the division" not in result.stdout


def test_added_sources_are_stored_served_and_kept(collector, tmp_path):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/extra.h").write_text("int extra;\n")
    build = Build(tmp_path / "build", source=SOURCE + '#include "extra.h"\n')
    text = build.source.read_bytes()
    build.send(collector, "--sources")
    add = "debuginfo", "add", "--server", collector.url, "--sources", build.program
    assert [line.split()[0] for line in farstack(*add).stdout.splitlines()] == ["held", "held"]

    # A later addition that lacks a file replaces the others, and keeps that one.
    build.source.unlink()
    (tmp_path / "build/extra.h").write_text("int extra; /* changed */\n")
    assert str(build.source) in farstack(*add).stderr
    shutil.rmtree(tmp_path / "build")
    route = f"{collector.url}/buildid/{build.id}/source"
    assert request(f"{route}{tmp_path}/x/..//build/annotated%2Ec")[::2] == (200, text)
    assert request(f"{route}{tmp_path}/build/extra.h")[2].endswith(b"changed */\n")
    assert request(f"{route}/../../farstack.db")[0] == 404
    if shutil.which("debuginfod-find"):
        env = DIRECT | {"DEBUGINFOD_URLS": collector.url, "DEBUGINFOD_CACHE_PATH": f"{tmp_path}/c"}
        found = run("debuginfod-find", "source", build.id, build.source, env=env).stdout
        assert Path(found.strip()).read_bytes() == text
    assert division_text(served(collector)[1]) == LINES[DIVISION - 1]
    assert division_text(annotate("--data", collector.store.path, "work")) == LINES[DIVISION - 1]


def test_sources_count_toward_the_limit_across_a_restart(start_collector, tmp_path):
    def add(name, status):
        noise = base64.b64encode(os.urandom(2 << 20)).decode()
        build = Build(tmp_path / name, source=f"{SOURCE}/* {noise} */\n")
        return farstack("debuginfo", "add", "--server", collector.url, "--sources", build.program,
                        status=status)

    collector = start_collector("--max-size", "10M")
    add("first", 0)
    assert "--max-size" in add("second", 1).stderr
    collector.stop()
    collector = start_collector("--max-size", "10M")
    assert "--max-size" in add("third", 1).stderr


def test_sources_expire_with_their_binary(start_collector, build):
    collector = start_collector()
    build.send(collector, "--sources", start=int(time.time()) - 86400)
    pack = collector.store.path / "debuginfo/sources" / build.id
    collector.stop()
    assert pack.exists()
    with contextlib.closing(sqlite3.connect(collector.store.path / "farstack.db")) as database:
        database.executescript("UPDATE _binaries SET changed_at = changed_at - 86400")
    start_collector("--rollup", "none", "--retention", "1h")
    wait_for(lambda: not pack.exists(), "the source files to go")


def test_a_debuginfod_server_supplies_source(start_collector, cleanup, build):
    path = f"/buildid/{build.id}/source{build.source}".replace(" ", "%20")
    server = cleanup.enter_context(MockServer({path: SOURCE.encode()}))
    collector = start_collector("--debuginfod", server.url, env=DIRECT)
    build.send(collector)
    assert division_text(served(collector)[1]) == LINES[DIVISION - 1]
    data, env = ("--data", collector.store.path), DIRECT | {"DEBUGINFOD_URLS": server.url}
    assert division_text(annotate(*data, "work", env=env)) == LINES[DIVISION - 1]
    server.files, server.status = {}, 500
    assert "HTTP 500" in farstack("annotate", *data, "work", env=env).stderr
