"""What `debuginfo missing` and `status` say about code without names, and how to name it."""

import csv
import io
import json
import os
import platform
import re
import time

import pytest

import wire
from clickhouse import CLUSTER, Cluster, needs_clickhouse
from debug_files import DIRECT, MockServer, Stripped, place
from harness import Collector, farstack, record

KIND_ANONYMOUS = 3
START = int(time.time()) // 10 * 10 - 60


def batch(host, exe, stacks, distribution="", container="", start=START):
    """`stacks` maps each stack to its count. A stack is a tuple of paths, leaf first.

    Files are the same if their names are equal up to an @. None stands for generated code."""
    built = wire.Batch(host)
    built.fields |= {"os": distribution, "start": start,
                     "processes": [[42, 1, os.path.basename(exe), exe, "", "", container, []]]}
    addresses = {}
    for number, path in enumerate(dict.fromkeys(path for stack in stacks for path in stack)):
        identity = os.path.basename(path or host + exe).partition("@")[0].encode().ljust(20, b".")
        binary = built.binary(wire.KIND_ELF if path else KIND_ANONYMOUS, identity, path or "[anon]")
        addresses[path] = built.address(binary, 0x1000 + number)
    for stack, count in stacks.items():
        for _ in range(count):
            built.add_chain([addresses[path] for path in stack])
    return built


def send(collector, batches):
    with wire.Connection(collector.address) as agent:
        agent.greet()
        for each in batches:
            agent.send(wire.Message.BATCH, each.message())
        for _ in batches:
            assert not agent.expect(wire.Message.ACK).get("status")
    collector.settle()


def fleet():
    libc, jvm = "/usr/lib/libc.so.6", "/opt/jdk/libjvm.so"
    shop, copy, cart = "/opt/shop/shop", "/opt/shop/shop@canary", "/srv/libcart.so"
    return [
        *(batch(f"web{number}", shop, {(libc, cart, shop): 1}, "debian")
          for number in range(1, 13)),
        # An agent that has seen a file at one path gives that path for its copies too.
        batch("web1", copy, {(shop,): 2}, "debian"),
        batch("odd,\"host", shop, {("/mnt/libcart.so", shop): 1}, "debian"),
        batch("db", "/usr/bin/postgres", {("/usr/bin/postgres",): 3, (None,): 1}, "fedora"),
        batch("db", "/usr/sbin/nginx", {("/usr/sbin/nginx",): 1}, "fedora", "0123456789ab" * 5),
        batch("db", "/usr/local/bin/tool", {("/usr/local/bin/tool",): 1}, "fedora"),
        batch("js1", "/opt/node/node", {(None, None): 30, ("/opt/node/node", None): 10}),
        batch("js2", "/opt/node/node", {(None,): 5}),
        batch("js2", "/opt/search", {(None,): 4, (jvm,): 1}),
        batch("js2", "/opt/node_exporter", {(None,): 2}),
        batch("js2", "/opt/yesterday", {(None,): 1}, start=START - 24 * 3600),
    ]


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("missing")) as running:
        send(running, fleet())
        yield running


def missing(collector, *arguments):
    return farstack("debuginfo", "missing", "--data", collector.store.path, "-n", 0, *arguments)


def rows_by_name(collector, *arguments):
    rows = json.loads(missing(collector, "--format", "json", *arguments).stdout)
    return {row["name"] if row["build_id"] else row["path"]: row for row in rows}


def test_each_binary_has_all_its_hosts_and_paths(collector):
    rows = rows_by_name(collector)
    webs = [f"web{number}" for number in range(1, 13)]
    assert rows["libc.so.6"]["hosts"] == webs
    assert rows["libc.so.6"]["paths"] == ["/usr/lib/libc.so.6"]
    assert rows["shop"]["hosts"] == ['odd,"host', *webs]
    assert rows["shop"]["paths"] == ["/opt/shop/shop", "/opt/shop/shop@canary"]
    assert rows["libcart.so"]["paths"] == ["/mnt/libcart.so", "/srv/libcart.so"]
    assert (rows["shop"]["self_count"], rows["shop"]["total_count"]) == (2, 15)

    shop = rows_by_name(collector, "--host", "web2")["shop"]
    assert (shop["hosts"], shop["paths"]) == (["web2"], ["/opt/shop/shop"])


def test_the_table_shortens_the_lists_and_csv_has_them_whole(collector):
    (line,) = [line for line in missing(collector).stdout.splitlines() if " libc.so.6 " in line]
    assert re.search(r"web1, web2 and 10 more +/usr/lib/libc\.so\.6$", line)
    table = csv.DictReader(io.StringIO(missing(collector, "--format", "csv").stdout))
    assert table.fieldnames[6:] == ["name", "state", "build_id", "origin", "last_error", "path",
                                    "bytes", "hosts", "paths"]
    (shop,) = [row for row in table if row["name"] == "shop"]
    assert json.loads(shop["hosts"]) == rows_by_name(collector)["shop"]["hosts"]


def suggestions(result):
    return {url: names for names, url in
            re.findall(r"may have the files for (.*?); .* --debuginfod (https://[\w.]+)",
                       result.stderr)}


def test_the_debuginfod_of_each_hosts_distribution_is_suggested_for_its_packages(collector):
    assert suggestions(missing(collector)) == {
        "https://debuginfod.debian.net": "libc.so.6",
        "https://debuginfod.fedoraproject.org": "postgres",
        "https://debuginfod.elfutils.org": "nginx"}
    assert suggestions(missing(collector, "--comm", "tool")) == {}


def test_no_debuginfod_is_suggested_once_one_is_set(start_collector):
    collector = start_collector()
    send(collector, [batch("web1", "/usr/bin/bash", {("/usr/bin/bash",): 1}, "ubuntu")])
    assert suggestions(missing(collector)) == {"https://debuginfod.ubuntu.com": "bash"}
    collector.stop()
    with MockServer() as server:
        collector = start_collector("--debuginfod", server.url, env=DIRECT)
        collector.settle()
        result = missing(collector)
    assert "bash" in result.stdout and suggestions(result) == {}


def test_an_agent_reports_its_distribution_and_each_path_of_a_program(tmp_path):
    app = Stripped(tmp_path)
    copy = place(app.program, tmp_path / "host/other-name")
    store = record(tmp_path / "data", "--", "sh", "-c", f"{app.program} & {copy}; wait")
    result = farstack("debuginfo", "missing", "--data", store.path, "--format", "json")
    (row,) = [row for row in json.loads(result.stdout) if row["build_id"] == app.id]
    assert row["hosts"] == [platform.node()] and row["paths"] == [str(app.program), str(copy)]
    assert store.value("SELECT distribution FROM _hosts") == platform.freedesktop_os_release()["ID"]


def test_missing_counts_generated_code_by_program(collector):
    rows = rows_by_name(collector)
    node = rows["/opt/node/node"]
    assert (node["name"], node["self_count"], node["total_count"]) == ("[anon]", 35, 45)
    assert node["hosts"] == ["js1", "js2"]
    for path, advice in [("/opt/node/node", "--perf-basic-prof"), ("/opt/search", "jcmd"),
                         ("/usr/bin/postgres", "jit_profiling_support"),
                         ("/opt/node_exporter", "perf map")]:
        assert advice in rows[path]["last_error"]
    assert "45 samples of node" in missing(collector).stderr


def test_status_counts_the_last_hours_generated_code(collector):
    def counts(*arguments):
        result = farstack("status", "--data", collector.store.path, "--format", "json", *arguments)
        assert "--perf-basic-prof" in result.stderr
        return [(row["program"], row["count"], row["hosts"])
                for row in json.loads(result.stdout)["unnamed_code"]]

    recent = [("node", 45, ["js1", "js2"]), ("search", 4, ["js2"]), ("node_exporter", 2, ["js2"]),
              ("postgres", 1, ["db"])]
    assert counts() == recent
    assert counts("--since", "2d") == [*recent, ("yesterday", 1, ["js2"])]


def test_named_generated_code_is_not_counted(start_collector):
    collector = start_collector()
    send(collector, [wire.simple_batch(3)])
    assert "unnamed_code: none" in farstack("status", "--data", collector.store.path).stdout
    assert rows_by_name(collector) == {}


def reports(*source):
    """What the reports print, without the parts that depend on the time or the collector."""
    listed = farstack("debuginfo", "missing", *source, "-n", 0, "--format", "json", env=DIRECT)
    status = farstack("status", *source, "--format", "json", env=DIRECT)
    return listed.stdout, listed.stderr, json.loads(status.stdout)["unnamed_code"]


def test_the_reports_are_the_same_over_http(collector):
    assert reports("--server", collector.url) == reports("--data", collector.store.path)


@needs_clickhouse
def test_the_reports_are_the_same_from_clickhouse(tmp_path):
    with Cluster(tmp_path) as cluster, Collector(
            tmp_path / "data", "--clickhouse", cluster.url, "--clickhouse-cluster", CLUSTER,
            "--clickhouse-interval", "200ms") as collector:
        send(collector, fleet())
        collector.stop()
        assert reports("--clickhouse", cluster.url) == reports("--data", collector.store.path)
