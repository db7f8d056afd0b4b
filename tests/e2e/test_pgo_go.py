"""Go's compiler accepts our pprof file of a stripped program, from every source, and uses it."""

import contextlib
import os
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from clickhouse import Cluster, needs_clickhouse
from harness import Collector, farstack, record, run
from test_clickhouse import forwarded

SOURCE = Path(__file__).parent / "workloads/pgo/shapes.go"
ENVIRONMENT = {"GOTOOLCHAIN": "local", "CGO_ENABLED": "0"}


@pytest.fixture(name="go", scope="module")
def go_fixture():
    for go in filter(None, map(shutil.which, ["go-recent", "go"])):
        if int(run(go, "env", "GOVERSION").stdout.split(".")[1]) >= 22:
            return go
    return pytest.skip("needs Go 1.22")


@pytest.fixture(name="program", scope="module")
def program_fixture(go, tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "shapes"
    run(go, "build", "-ldflags=-s -w", "-o", program, SOURCE, env=ENVIRONMENT)
    return program


@pytest.fixture(name="store", scope="module")
def store_fixture(program):
    return record(program.parent / "data", "-F", 4000, "--", program)


@pytest.fixture(name="check")
def check_fixture(go, tmp_path):
    """check(*source) compiles only the program's own package, because -pgo rebuilds the runtime."""
    def check(*source):
        profile = tmp_path / "default.pgo"
        assert "start lines" not in farstack("export", *source, "-o", profile).stderr
        log = run(go, "tool", "compile", "-p", "main", "-pgoprofile", profile, "-m",
                  "-d=pgodebug=2", "-o", tmp_path / "main.o", SOURCE, env=ENVIRONMENT).stdout
        assert "PGO devirtualizing interface call first.area to (*byPointer).area" in log
        assert "PGO devirtualizing interface call second.area to byValue.area" in log
        # The wrapper of byValue.area has few samples of its own, and the method has many.
        weights = dict(re.findall(r"hottest callee main\.(\S+) \(weight (\d+)\)", log))
        assert int(weights["byValue.area"]) > int(weights["(*byPointer).area"])
        callers = re.findall(r"allows inlining for call main\.large .* function main\.(\S+)", log)
        assert {"small", "generic[go.shape.uint]"} <= set(callers)
    return check


def test_from_a_data_directory(store, check):
    check("--data", store.path)


@needs_clickhouse
def test_from_clickhouse_and_from_a_server(store, check, tmp_path):
    shutil.copytree(store.path, tmp_path / "data")
    with Cluster(tmp_path, size=1) as cluster, Collector(
            tmp_path / "data", "--clickhouse", cluster.url, "--clickhouse-interval", "200ms"
    ) as collector:
        forwarded(collector)
        check("--clickhouse", cluster.url)
        check("--server", collector.url)


def test_frames_stored_without_start_lines(store, check, tmp_path):
    shutil.copytree(store.path, tmp_path / "data")
    with contextlib.closing(sqlite3.connect(tmp_path / "data/farstack.db")) as db, db:
        db.execute("UPDATE _functions SET start_line = NULL")
    check("--data", tmp_path / "data")
    shutil.rmtree(tmp_path / "data/debuginfo")
    result = farstack("export", "--data", tmp_path / "data", "-o", tmp_path / "poor.pgo")
    assert "shapes lacks the start lines that `go build -pgo` needs" in result.stderr


def test_a_store_of_release_1(program, check, tmp_path):
    if "FARSTACK_RELEASE_1" not in os.environ:
        pytest.skip("needs FARSTACK_RELEASE_1")
    run(Path(os.environ["FARSTACK_RELEASE_1"]) / "bin/farstack", "record",
        "--data", tmp_path / "data", "-F", 4000, "--", program)
    with Collector(tmp_path / "data") as collector:
        check("--server", collector.url)
