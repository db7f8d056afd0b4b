"""The controls that all views share: filters, the timeline, Refresh, Back and signing out."""

import pytest
from selenium.webdriver.common.keys import Keys

from harness import Collector
from mixed_stacks import batch_of, send
from planted import KEEP_ALL, START, Planter, jit

DEEP = "main " + " ".join(f"level{number}" for number in range(80))


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Three buckets, each with 400 samples of web1 and web2. The host `idle` has only offcpu."""
    stacks = {DEEP: 150} | {f"main task{number}": 1 for number in range(250)}
    with Collector(tmp_path_factory.mktemp("fleet"), *KEEP_ALL) as collector:
        send(collector, *(batch_of(stacks, host, start=START + later, seconds=10,
                                   labels=[["app", "shop"], ["version", "1"], ["zone", host]])
                          for host in ("web1", "web2") for later in (0, 10, 20)))
        Planter().add({(jit("wait"),): 5}, host="idle", event="offcpu", state="io").send(collector)
        yield collector.url


def back(page):
    page.driver.back()
    page.settle()
    return page.state


def test_the_caption_counts_what_focus_and_ignore_keep(page, url):
    for name, expected in [("focus", "450 samples of cpu-clock · 0.150 cores · 37.5% of 0.400"),
                           ("ignore", "750 samples of cpu-clock · 0.250 cores · 62.5% of 0.400")]:
        page.open(url, host="web1", **{name: "level7"})
        assert expected in page.text("#timeline header .caption")


def test_typing_in_the_label_list_adds_only_the_last_value(page, url):
    """Each "z" goes on to the next zone. A whole word would depend on the time between keys."""
    page.open(url)
    page.type("zz", into="select[name=label]")
    assert page.state == {}
    page.type(Keys.ENTER)
    assert page.state == {"label": "zone=web2"}
    page.type(Keys.DOWN, Keys.DOWN, Keys.TAB)
    assert page.state == {"label": ["zone=web2", "version=1"]}
    page.type(Keys.DOWN, Keys.ESCAPE, Keys.TAB, into="select[name=label]")
    assert back(page) == {"label": "zone=web2"}

    page.open(url, view="diff")
    page.type("zz", Keys.ENTER, into="select[name=base-choice]")
    assert page.state["base"] == "--label zone=web2" and back(page) == {"view": "diff"}


def test_a_drag_within_a_bar_chooses_it_and_a_click_does_not(page, url):
    page.open(url)
    page.drag("#timeline canvas", 0.5, 0.5)
    assert page.state == {}
    page.drag("#timeline canvas", 0.4, 0.6)
    assert page.state == {"since": str(START + 10), "until": str(START + 20)}
    assert "no smaller steps" in page.text("#timeline .readout")


def test_back_undoes_one_step(page, url):
    page.open(url)
    page.click("Inverted")
    page.type("task1", into="[name=search]")
    page.click("Functions")
    page.type("level", into="[name=find]")
    page.type(Keys.DOWN, Keys.DOWN, into="select[name=host]")
    page.click("All")  # This changes nothing, so it is no step.
    steps = [("invert", "1"), ("search", "task1"), ("view", "functions"), ("find", "level"),
             ("host", "web1")]
    while steps:
        assert page.state == dict(steps)
        steps.pop()
        back(page)
    assert page.state == {}


@pytest.mark.parametrize("state, scroller", [
    ({}, ".flame .scroller"), ({"view": "functions", "function": "main"}, "#top .table"),
    ({"view": "functions", "function": "main"}, "#callees .table")])
def test_refresh_keeps_the_scroll_position(page, url, state, scroller):
    page.open(url, **state)
    for more in page.all(f"{scroller} .more"):
        page.driver.execute_script("arguments[0].click()", more)
    top = page.driver.execute_script(
        "arguments[0].scrollTop = 1e6; return arguments[0].scrollTop", page.find(scroller))
    page.click("Refresh")
    assert page.find(scroller).get_property("scrollTop") == top > 500


def test_state_is_offered_when_offcpu_is_the_default_event(page, url):
    page.open(url, host="idle")
    page.choose("state", "io")
    page.open(url, host="web1")
    assert not page.is_shown("select[name=state]")


def test_suggested_pairs_are_of_the_selected_samples(page, start_collector):
    planter = Planter()
    for number, (service, version) in enumerate([("shop", "9"), ("shop", "10"), ("mail", "2")]):
        planter.add({(jit("work"),): 5}, host=f"web{number}", time=START + 10 * number,
                    service=service, labels={"version": version})
    collector = start_collector(*KEEP_ALL)
    planter.send(collector)
    for filters, expected in [({}, "version: 10 → 2"), ({"service": "shop"}, "version: 9 → 10"),
                              ({"service": "mail"}, "")]:
        page.open(collector.url, view="diff", **filters)
        assert page.all("#sides .chips")[0].text == expected


def test_signing_out_forgets_the_token_and_the_data(page, url, start_collector, tmp_path):
    page.open(url)
    assert "Sign out" not in page.find("header.top").text
    (tmp_path / "tokens").write_text(f"ann read {'r' * 32}\nhosts agent {'a' * 32}\n")
    (tmp_path / "tokens").chmod(0o600)
    collector = start_collector("--tokens", tmp_path / "tokens", *KEEP_ALL)
    Planter().add({(jit("secret"),): 7}).send(collector, token="a" * 32)
    page.load(collector.url, view="functions")
    page.type("r" * 32, Keys.ENTER, into="dialog input")
    assert "secret" in page.text("main")

    page.find("#sign-out").click()
    page.wait_for_script("return document.querySelector('dialog[open]')")
    assert "secret" not in page.text("main")
    assert "r" * 32 not in page.driver.execute_script("return JSON.stringify(sessionStorage)")
