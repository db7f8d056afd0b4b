"""The docs name only files and headings that exist."""

import re

import pytest

from harness import ROOT

PAGES = [ROOT / "README.md", ROOT / "schema/wire.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@every_page
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:agent|collector|shared|schema|deploy|tests)/[\w./-]*)`",
                       page.read_text())
    assert [path for path in paths if not (ROOT / path).exists() and "FOLDER" not in path] == []
