"""The page shows a function's source beside its instructions."""

import pytest
from annotated import SOURCE, Build, annotate, line_of, needs_x86
from harness import Collector

pytestmark = needs_x86
MARKUP = "<img src=x onerror=alert(1)>"
MARKED = "tr[aria-current=true] td:nth-child(3)"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("annotated")
    (folder / "shown").mkdir()
    with Collector(folder / "data", "--source-dir", folder / "shown") as collector:
        source = SOURCE.replace("        /* This line has no code. */", f"\t/* {MARKUP} */")
        collector.shown = Build(folder / "shown", source=source).send(collector)
        collector.other = Build(folder / "other", source='#line 101 "other.c"\n' + SOURCE)
        collector.other.send(collector, host="other")
        yield collector


def cells(page, panel):
    """Self, total and code, for each line or address."""
    return {row[2]: (row[0], row[1], row[3]) for row in page.driver.execute_script(
        "return [...document.querySelectorAll(arguments[0] + ' tbody tr:not(.remark)')]"
        ".map((row) => [...row.cells].map((cell) => cell.textContent))", panel)}


def test_source_and_instructions_have_the_costs_of_the_command(page, served):
    build = served.shown
    page.open(served.url, view="functions", function="work", host="by-hand")
    page.click("Source", within=".details")
    lines = cells(page, "#source")
    assert lines[str(line_of("the real call"))][:2] == ("", "15.0%")
    assert lines["↳"][:2] == ("50.0%", "50.0%") and "inlined mix" in lines["↳"][2]
    assert lines[str(line_of("This line has no code."))][2] == f"{' ' * 8}/* {MARKUP} */"
    assert not page.all("#source img")
    assert cells(page, "#instructions") == {
        row["address"]: (*(f"{row[key]:.1f}%" * (row[key] > 0)
                           for key in ("self_percent", "total_percent")), row["instruction"])
        for row in annotate("--server", served.url, "--host", "by-hand", "--asm", "work")}

    page.click(str(line_of("the division")), within="#source")
    marked = [cell.get_property("textContent") for cell in page.all(f"#instructions {MARKED}")]
    assert hex(build.division) in marked and hex(build.call) not in marked
    page.click(hex(build.call), within="#instructions")
    assert page.text(f"#source {MARKED}") == str(line_of("the real call"))
    page.click("Source", within=".details")
    assert page.find("#top") and not page.all(".annotation")[0].is_displayed()


def test_a_build_without_source_shows_lines_and_says_why(page, served):
    page.open(served.url, view="functions", function="work", annotate="1")
    page.choose("build", f"annotated {served.other.id[:12]}")
    own, total, text = cells(page, "#source")[str(line_of("the division") + 100)]
    assert own == total == "15.0%" and text.endswith(" instructions")
    assert cells(page, "#instructions")[hex(served.other.division)][0] == "15.0%"
    assert "no source for" in page.text("#source .notes")
