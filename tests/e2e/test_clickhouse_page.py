"""The page and its reports over ClickHouse, with runtime frames and thinned samples, show what they
show on the collector that forwarded them."""

import json
import shutil
from urllib.parse import urlencode

import pytest

import mixed_stacks
from clickhouse import Cluster, needs_clickhouse, needs_current
from clickhouse_users import least_privileged
from harness import FARSTACK, ROOT, Collector, Process, wait_for
from planted import KEEP_ALL
from test_clickhouse import forwarded
from test_retention import aged
from test_security import fetch

pytestmark = needs_clickhouse
SIDES = {"base": "--label version=1", "to": "--label version=2"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """A collector, and `farstack serve` on its ClickHouse."""
    home = tmp_path_factory.mktemp("page")
    stacks = {f"{mixed_stacks.MAIN} job{number}@/srv/jobs.py:{number} spin": 1 + number % 3
              for number in range(1, 200)}
    with Collector(home / "data", "--rollup", "1m:30m", "--thin", "10:30m") as thinner:
        mixed_stacks.send(thinner, aged(
            mixed_stacks.batch_of(stacks, "web1", labels=[["version", "1"]]), 3600))
        wait_for(lambda: thinner.store.value("SELECT max(thinned) FROM samples"), "thinning")
    users = writer, reader, _ = least_privileged(in_cluster=False)
    with Cluster(home, size=1, users=users) as cluster, Collector(
            home / "data", *KEEP_ALL, "--clickhouse", cluster.url, *writer.login(home),
            "--clickhouse-interval", "200ms") as collector:
        mixed_stacks.send_fleet(collector)
        forwarded(collector)
        with Process(FARSTACK, "serve", "--clickhouse", cluster.url, *reader.login(home),
                     "--http", "127.0.0.1:0") as served:
            served.url = served.wait_for_log(r"serving on (\S+)\n")[1]
            yield collector, served


def flatten(value):
    """Its keys and values in one list, so that sums of variances can be compared roughly."""
    if isinstance(value, dict):
        return flatten(list(value.items()))
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in flatten(item)]
    return [value]


@pytest.mark.parametrize("report, parameters", [
    ("top", {}), ("top", {"by": "language"}), ("top", {"by": "host"}), ("stacks", {}),
    ("callers", {"function": "spin"}), ("callees", {"function": "run"}), ("lines", {}),
    ("timeline", {"function": "spin"}), ("diff", SIDES), ("outliers", {}), ("flame", {}),
    ("flame", SIDES), ("flame", {"frames": "runtime", "invert": 1}), ("binaries", {}),
    ("missing", {}), ("choices", {}),
])
def test_a_report_is_the_same(servers, report, parameters):
    local, shared = (fetch(server, None, f"/api/v1/{report}?{urlencode(parameters)}")
                     for server in servers)
    assert local[0] == shared[0] == 200, (local, shared)
    assert flatten(json.loads(shared[1])) == pytest.approx(flatten(json.loads(local[1])),
                                                           rel=1e-6, abs=1e-4)


@needs_current  # 18.16 serves no SQL for a user with readonly=2.
@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium-driver")
def test_each_view_is_the_same_and_the_examples_run(servers, tmp_path):
    from browser import Browser
    with Browser(tmp_path) as page:
        def read(server, panels, **state):
            page.open(server.url, **state)
            assert not page.all(".message.error")
            return [page.table(panel) for panel in panels]

        for panels, state in [
                (["#top", "#callers", "#lines"], {"view": "functions", "function": "run"}),
                (["#changes"], {"view": "diff", "frames": "runtime", **SIDES}),
                (["#outliers", "#quality"], {"view": "fleet"})]:
            local, shared = (read(server, panels, **state) for server in servers)
            assert shared == local and all(shared), state

        served = servers[1]
        page.open(served.url, frames="runtime")
        assert "Total 100.0%" in page.text(".flame .readout")
        assert "thinned" in page.text("main")
        page.open(served.url, view="sql")
        buttons = page.all("#examples button")
        assert len(buttons) == len(list(ROOT.glob("schema/clickhouse/examples/*.sql")))
        buttons[-1].click()
        page.settle()
        assert [row["sampled"] for row in page.table("#result")] == [str(servers[0].store.count())]
