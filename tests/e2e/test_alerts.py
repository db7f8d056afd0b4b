"""The alert rules are valid, tested, documented, and about metrics that exist."""

import re
import shutil

import pytest

from harness import ROOT, run
from test_health import metrics, refusing_url_fixture  # noqa: F401

RULES = ROOT / "deploy/prometheus/alerts.yml"
RULE_TESTS = RULES.with_name("alerts_test.yml")
PAGE = ROOT / "docs/alerts.md"


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_the_rules_and_their_tests():
    run("promtool", "check", "rules", RULES)
    run("promtool", "test", "rules", RULE_TESTS)


def test_every_alert_has_a_test_and_a_section():
    alerts = re.findall(r"- alert: (\w+)", RULES.read_text())
    assert alerts == re.findall(r"(?m)^## (.*)", PAGE.read_text())
    assert alerts == re.findall(r"- alertname: (\w+)", RULE_TESTS.read_text())
    assert [name.lower() for name in alerts] == re.findall(r"alerts\.md#(\w+)", RULES.read_text())


def test_the_rules_name_only_series_that_are_exported(start_collector, refusing_url):
    exported = metrics(start_collector("--clickhouse", refusing_url))
    selectors = re.findall(r'(farstack_\w+)(?:\{(\w+)=~?"(.*?)"\})?', RULES.read_text())
    assert len(selectors) > 10
    for name, label, values in selectors:
        for value in values.split("|"):
            wanted = rf'{name}\{{.*\b{label}="{value}".*' if label else name
            assert any(re.fullmatch(wanted, series) for series in exported), wanted

    for cause in re.findall(r'cause="(\w+)",stops="(?:storing|expiring)"', " ".join(exported)):
        assert f"| `{cause}` |" in PAGE.read_text()
