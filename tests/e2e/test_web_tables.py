"""The page's tables: grouping, Find, folded callers, functions of one name, and phones."""

import json

import pytest
from selenium.webdriver.common.keys import Keys

import keyed
from harness import Collector, farstack
from planted import KEEP_ALL


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("keyed"), *KEEP_ALL) as collector:
        keyed.planter().send(collector)
        yield collector


@pytest.fixture(scope="module")
def exported(fleet, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "profile.html"
    farstack("export", "--data", fleet.store.path, "-o", path)
    return path.as_uri()


def cells(page, panel, *headings):
    return [tuple(row[heading] for heading in headings) for row in page.table(panel)]


def top(fleet, *words):
    return json.loads(farstack("top", "--data", fleet.store.path, "--format=json", *words).stdout)


def test_keys_can_be_added_and_removed(page, fleet):
    page.open(fleet.url, view="functions")
    page.choose("by", "service")
    page.choose("by2", "function")
    assert cells(page, "#top", "service", "Function", "Module", "Self cores") == [
        (row["service"], row["function"], row["module"], f"{row['self_cores']:.3f}")
        for row in top(fleet, "--by=service,function")]
    page.click("tick", within="#top")
    assert (page.state["by"], page.text(".details h2")) == ("service,function", "tick")
    page.choose("by2", "")
    assert cells(page, "#top", "service", "Share") == [("shop", "75.0%"), ("cron", "25.0%")]
    page.open(fleet.url, view="functions", by="zon")
    assert "the keys are function" in page.text("#top .message.error")


def test_a_label_of_any_name_shows_its_own_values(page, fleet):
    page.open(fleet.url, view="functions")
    for key, value in ("count", "v0"), ("2024", "v1"), ("label:function", "v3"), ("a,b", "v8"):
        page.choose("by", key)
        assert [list(row.values()) for row in page.table("#top")] == [
            ["100.0%", "2.000", "400", value]]


def test_find_matches_every_key_and_ends_with_its_grouping(page, fleet):
    page.open(fleet.url, view="functions", by="module")
    assert list(page.table("#top")[0]) == ["Self", "Self cores", "Total", "Total cores", "Module"]
    page.type("zip", into="[name=find]")
    assert cells(page, "#top", "Module", "Self") == [("libzip.so", "30.0%")]
    page.choose("by2", "exe")
    assert "find" not in page.state and len(page.table("#top")) == 6
    page.type("cron", into="[name=find]")
    assert cells(page, "#top", "Module") == [("server",), ("libc.so.6",)]
    page.type("s", Keys.ENTER)
    assert page.text("#top .no-match") == "No row matches “crons”."


def test_sorting_by_total_folds_callers_unless_asked(page, fleet, exported):
    folded, everything = ([(row["function"],) for row in top(fleet, "--sort=total", callers)]
                          for callers in ("--callers=folded", "--callers=all"))
    for url in fleet.url, exported:
        page.open(url, view="functions")
        page.click("Total", within="#top")
        assert cells(page, "#top", "Function") == folded
        assert page.text("#top .caption").endswith("5 callers folded")
        page.find("[name=fold]").click()
        page.settle()
        assert cells(page, "#top", "Function") == everything
        page.open(url, view="functions", order="-total_percent", find="^main$")
        assert cells(page, "#top", "Function") == [("main",)]


def test_details_tell_native_functions_of_one_name_apart(page, fleet, exported):
    for url in fleet.url, exported:
        page.open(url, view="functions")
        page.click("pack", within="#top")
        assert page.text(".details .place") == "libzip.so"
        assert cells(page, "#callers", "Function", "Cores") == [("archive", "0.600")]
        assert cells(page, "#lines", "File", "Self") == [("libzip.so.c", "30.0%")]
        assert len(page.all("#top tr[aria-current=true]")) == 1

        page.open(url, view="functions", function="pack")
        assert page.text(".details .place").startswith("2 functions of this name are added up")
        page.click("libcodec.so", within=".details .place")
        assert cells(page, "#callees", "Function", "Share") == [("crc", "66.7%"),
                                                                ("[self]", "33.3%")]


def test_a_phone_shows_the_function_of_every_table(page, fleet):
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", {
        "width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True})
    try:
        for state, count in [
                ({"view": "functions", "by": "service,function", "function": "pack"}, 3),
                ({"view": "diff", "base": "--service shop", "to": "--service cron"}, 1),
                ({"view": "fleet"}, 1)]:
            page.open(fleet.url, **state)
            edges = page.driver.execute_script("""
                return [...document.querySelectorAll('th')]
                    .filter((each) => /function$/i.test(each.textContent) && each.checkVisibility())
                    .map((each) => each.getBoundingClientRect().right)""")
            assert len(edges) == count and max(edges) <= 390, state
    finally:
        page.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
