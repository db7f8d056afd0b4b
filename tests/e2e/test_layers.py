"""tests/check-layers refuses each kind of include that points the wrong way."""

import subprocess

import pytest

from harness import ROOT


def check(tmp_path, includes):
    """Runs the check on a tree in which each file includes one header."""
    files = {name: f'#include "{header}"\n' for name, header in includes.items()}
    files["tests/layers.txt"] = "# Two programs.\nshared: base\napp: low\n     high\nother: main\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return subprocess.run([ROOT / "tests/check-layers", tmp_path], capture_output=True, text=True)


def test_includes_that_point_down_pass(tmp_path):
    result = check(tmp_path, {"app/high/a.c": "app/low/b.h", "app/low/b.h": "shared/base/c.h",
                              "app/low/inner/d.c": "app/low/b.h"})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("includes, complaint", [
    ({"app/low/a.c": "app/high/b.h"}, "high/ does not come before low/"),
    ({"app/low/a.c": "other/main/b.h"}, "app/ may not use other/"),
    ({"shared/base/a.c": "app/low/b.h"}, "shared/ may not use app/"),
    ({"app/high/a.c": "app/low/inner/b.h"}, "private to app/low/"),
    ({"app/loose.c": "app/low/b.h"}, "in no folder"),
    ({"app/low/a.c": "../high/b.h"}, "from the top of the tree"),
    ({"app/low/x/a.c": "app/low/y/b.h", "app/low/y/b.h": "app/low/x/a.h"}, "include each other"),
])
def test_other_includes_fail(tmp_path, includes, complaint):
    result = check(tmp_path, includes)
    assert result.returncode == 1 and complaint in result.stderr
