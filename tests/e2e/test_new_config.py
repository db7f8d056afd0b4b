"""A new installation thins its samples, and an upgrade never starts to."""

import re
from pathlib import Path

import pytest

from harness import run

DEPLOY = Path(__file__).parents[2] / "deploy"
OLD_CONFIG = "data = /var/lib/farstack\n#retention = 30d\n"


def configure(root, *old_version):
    """Runs the package's postinst with every path moved under root, and returns the config."""
    (root / "usr/share/farstack").mkdir(parents=True)
    (root / "usr/share/farstack/collector.conf").write_text(
        (DEPLOY / "systemd/collector.conf").read_text())
    script = (DEPLOY / "debian/postinst.in").read_text()
    script = script.replace("@component@", "collector").replace("@package@", "root")
    script = re.sub(r" (/(etc|usr/share|var|run)/)", rf" {root}\1", script)
    run("sh", "-c", script, "postinst", "configure", *old_version)
    return (root / "etc/farstack/collector.conf").read_text()


def test_a_new_installation_thins(tmp_path):
    assert re.search(r"^thin = \d", configure(tmp_path), re.M)


def test_the_month_and_the_sizing_guide_use_that_config(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(DEPLOY.parent / "tests/bench")
    from sizing import ROLLUP, THIN
    assert {f"thin = {THIN}", f"rollup = {ROLLUP}"} <= set(configure(tmp_path).splitlines())


def test_an_upgrade_keeps_the_config(tmp_path):
    (tmp_path / "etc/farstack").mkdir(parents=True)
    (tmp_path / "etc/farstack/collector.conf").write_text(OLD_CONFIG)
    assert configure(tmp_path, "0.1.0") == OLD_CONFIG


@pytest.mark.parametrize("is_upgrade", [True, False])
def test_a_config_that_is_written_anew_does_not_thin_old_data(tmp_path, is_upgrade):
    if not is_upgrade:
        (tmp_path / "var/lib/farstack").mkdir(parents=True)
        (tmp_path / "var/lib/farstack/farstack.db").touch()
    config = configure(tmp_path, "0.1.0" if is_upgrade else "")
    assert re.findall(r"^#?(?:thin|rollup) =", config, re.M) == ["#thin =", "#rollup ="]
