"""The web page, in a browser, over planted samples."""

import itertools
import re

import pytest
from selenium.webdriver.common.keys import Keys

import mixed_stacks
import planted
import wire
from harness import FARSTACK, Collector, farstack, record, wait_for
from planted import END, KEEP_ALL, RELEASE, START, Planter, jit

GRAPH = ".flame .scroller"
CURSOR = ".flame .readout"
SERVE = ["_start", "main", "serve"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("fleet"), *KEEP_ALL) as collector:
        planted.fleet().send(collector)
        yield collector


def column(rows, key, value):
    return {row[key]: row[value] for row in rows}


def export_page(store, path):
    farstack("export", "--data", store.path, "--format", "html", "-o", path)
    return path.as_uri()


def test_flame_graph_zooms_searches_and_inverts_through_the_url(page, fleet):
    page.open(fleet.url, host="web1", until=RELEASE)
    assert "Total 100.0% · 2.000 cores" in page.text(CURSOR)
    page.point_at_frame(3, 0.5, click=True)
    assert page.state["zoom"] == SERVE
    page.type("/")
    page.type("malloc|mix")
    assert page.text("#flame .tools .caption") == "25.0% matches"

    page.driver.refresh()
    page.settle()
    assert page.text(CURSOR).startswith("serve Total 85.0%")
    assert page.text("#flame .tools .caption") == "25.0% matches"

    page.click("Inverted")
    page.type(Keys.DOWN, into=GRAPH)
    assert re.match(r"(checksum|malloc) Total 20.0%", page.text(CURSOR))
    page.driver.back()
    page.settle()
    assert page.text(CURSOR).startswith("serve Total 85.0%")


def test_kinds_of_frame_differ_in_colour_and_are_named(page, fleet):
    colors = set()
    for path, kind in [(["read"], "libc.so.6 · user"), (["read", "vfs_read"], "kernel"),
                       (["applyRules"], "JIT"), (["checksum", "mix"], "user · inlined")]:
        page.open(fleet.url, zoom=SERVE + path)
        page.point_at_frame(len(SERVE + path), 0.5)
        assert page.text(".tooltip dd:last-child").endswith(kind)
        colors.add(tuple(page.frame_color(len(SERVE + path), 0.5)))
    assert len(colors) == 4

    page.open(fleet.url, zoom="[truncated]")
    assert "Callers unknown the stack was deeper" in page.text(CURSOR)


def test_a_deep_stitched_stack_is_marked_and_scrolls(page, workload, tmp_path):
    store = record(tmp_path / "data", "--", workload("deep.c"), "distinct", 4, 200000)
    page.open(export_page(store, tmp_path / "profile.html"))
    page.type(Keys.DOWN * 150, into=GRAPH)
    assert re.match(r"descend .* Stitched \d", page.text(CURSOR))
    view, cursor = page.find(GRAPH).rect, page.find(".flame .outline").rect
    assert view["y"] < cursor["y"] < view["y"] + view["height"]


def test_the_keyboard_leads_from_a_frame_to_its_callers_and_lines(page, fleet):
    page.open(fleet.url, host="web1", search="^checksum$")
    page.type("n", Keys.ENTER, into=GRAPH)
    assert page.state["zoom"] == SERVE + ["checksum"]
    page.type(Keys.BACKSPACE)
    assert page.state["zoom"] == SERVE
    page.type(Keys.ESCAPE)
    assert "zoom" not in page.state

    page.type("n", "f")
    assert column(page.table("#callers"), "Function", "Cores") == {"serve": "0.500"}
    assert column(page.table("#callees"), "Function", "Share") == {
        "[self]": "80.0%", "mix": "20.0%"}
    assert [(row["File"], row["Line"]) for row in page.table("#lines")][0] == ("server.c", "71")

    second = page.table("#top")[1]["Function"]
    page.type(Keys.DOWN, Keys.ENTER, into="#top td button")
    assert page.text(".details h2") == second == page.driver.switch_to.active_element.text


def test_a_range_is_chosen_by_dragging_or_by_keys(page, fleet):
    page.open(fleet.url, view="functions", host="web1")
    page.drag("#timeline canvas", 0.999, 0.502)
    assert (page.state["since"], page.state["until"]) == (str(RELEASE), str(END))
    assert column(page.table("#top"), "Function", "Self cores")["validate"] == "0.500"

    page.click("All")
    page.type(Keys.HOME, Keys.SHIFT, Keys.RIGHT, Keys.NULL, Keys.ENTER, into="#timeline canvas")
    assert (page.state["since"], page.state["until"]) == (str(START), str(START + 20))
    assert column(page.table("#top"), "Function", "Self cores")["validate"] == "0.100"


def test_the_choices_are_loaded_for_each_range_of_time(page, fleet):
    def ranges():
        urls = page.driver.execute_script(
            "return performance.getEntriesByType('resource').map((entry) => entry.name)")
        return [re.sub(r"&?(snapshot|tz)=.*", "", url.split("choices?")[1])
                for url in urls if "choices?" in url]

    page.driver.get("about:blank")
    page.open(fleet.url, since=START, until=RELEASE)
    page.choose("service", "shop.service")
    assert ranges() == [f"since={START}&until={RELEASE}"]
    page.click("All")
    assert ranges()[1:] == [""]


def test_filters_sorting_and_grouping_change_the_table(page, fleet):
    page.open(fleet.url, view="functions", until=RELEASE)
    page.choose("label", "zone=b")
    page.choose("service", "shop.service")
    assert page.table("#top")[0]["Function"] == "compact"
    page.click("Total", within="#top")
    assert page.table("#top")[0]["Function"] == "serve"
    page.choose("by", "host")
    assert column(page.table("#top"), "host", "Cores") == {"web4": "3.500", "web5": "2.000"}

    page.click("zone=b")
    page.choose("event", "offcpu")
    page.choose("state", "io")
    assert column(page.table("#top"), "host", "Threads") == dict.fromkeys(planted.HOSTS, "1.000")


def test_emptiness_and_errors_are_explained(page, fleet):
    page.open(fleet.url, host="web9")
    assert "web9" in page.text("#flame .message")
    page.choose("host", "web1")
    page.type("(", Keys.ENTER, into="[name=focus]")
    assert "(" in page.text("#flame .message.error")
    page.type(Keys.BACKSPACE, Keys.ENTER)
    assert page.text(CURSOR).startswith("all Total 100.0%")


def test_a_late_answer_does_not_replace_a_newer_one(page, fleet):
    page.open(fleet.url, view="functions", by="host")
    page.driver.execute_script("""
        const real = fetch, held = new Promise((resolve) => window.release = resolve);
        window.fetch = async (url, options) => {
            if (!/top.*host=web1/.test(url)) return real(url, options);
            const response = await real(url);
            window.isHeld = true;
            return held.then(() => response);
        };
        location.hash += '&host=web1'""")
    wait_for(lambda: page.driver.execute_script("return window.isHeld"))
    page.choose("host", "web2")
    page.driver.execute_script("release()")
    page.settle()
    assert [row["host"] for row in page.table("#top")] == ["web2"]


def test_long_cpp_names_keep_what_tells_them_apart(page, tmp_path):
    url = export_page(planted.templates().store(tmp_path / "data"), tmp_path / "profile.html")
    page.open(url, view="functions")
    assert [row["Function"] for row in page.table("#top")][:3] == [
        "std::_Rb_tree<>::" + name for name in ("_M_erase", "operator<", "operator->")]
    page.driver.execute_script("""
        window.labels = [];
        CanvasRenderingContext2D.prototype.fillText = (text) => labels.push(text)""")
    page.click("Flame graph")
    wait_for(lambda: {"std::_Rb_tree<>::operator<", "…operator->"}
             <= set(page.driver.execute_script("return labels")))


def test_sides_are_compared_by_label_or_by_time(page, fleet):
    page.open(fleet.url, view="diff", zoom=SERVE + ["validate"])
    page.click("version: 1 → 2")
    by_label = page.table("#changes")[0]
    assert (by_label["Function"], by_label["Change"], by_label["Cost"]) == (
        "validate", "+0.400", "grew")
    assert "Change +400.0%" in page.text(CURSOR)
    red, _, blue = page.frame_color(4, 0.5)
    assert red > blue
    page.click("Swap sides")
    red, _, blue = page.frame_color(4, 0.5)
    assert red < blue

    page.open(fleet.url, view="diff")
    page.drag(".sides > :first-child canvas", 0.01, 0.49)
    page.drag(".sides > :last-child canvas", 0.51, 0.99)
    assert page.table("#changes")[0] == by_label


def test_fleet_shows_outliers_losses_stack_quality_and_missing_debuginfo(page, fleet):
    page.open(fleet.url, view="fleet")
    assert [row["Host"] for row in page.table("#hosts")] == planted.HOSTS
    assert [(row["Host"], row["Most unusual function"]) for row in page.table("#outliers")
            if row["Verdict"] == "outlier"] == [(planted.OUTLIER, "compact")]
    assert column(page.table("#losses"), "Host", "Lost") == {"web2": "50"}
    assert {"truncated", "no_binary"} < {row["Ending"] for row in page.table("#quality")}
    assert [row["Binary"] for row in page.table("#missing")] == ["libcodec.so", "libvendor.so"]
    page.click(planted.OUTLIER, within="#outliers")
    assert "3.700 cores" in page.text(CURSOR)


def test_sql_console_runs_examples_and_queries(page, fleet):
    page.open(fleet.url, view="sql")
    page.find("#examples button").click()
    page.settle()
    assert page.table("#result") and "SELECT" in page.state["sql"]

    page.find("textarea").clear()
    page.type("SELECT count(*) AS n, 9007199254740993 AS big FROM hosts", Keys.CONTROL, Keys.ENTER,
              into="textarea")
    assert page.table("#result") == [{"n": "5", "big": "9007199254740993"}]
    page.type(" JOIN nowhere", Keys.CONTROL, Keys.ENTER)
    assert "no such table: nowhere" in page.text("#result .error")


def test_themes_repaint_and_views_fit_a_phone(page, fleet, cleanup):
    page.open(fleet.url)
    light = page.frame_color(0, 0.5)
    page.click("◐")
    assert sum(page.frame_color(0, 0.5)) < sum(light) / 2
    page.click("◐")
    assert page.frame_color(0, 0.5) == light

    emulate = page.driver.execute_cdp_cmd
    cleanup.callback(emulate, "Emulation.clearDeviceMetricsOverride", {})
    emulate("Emulation.setDeviceMetricsOverride",
            {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False})
    page.open(fleet.url, function="malloc", base="--host web1", to="--host web4")
    for view in ["Flame graph", "Functions", "Compare", "Fleet", "SQL"]:
        page.click(view, within="nav")
        assert page.driver.execute_script("return document.documentElement.scrollWidth") <= 380


def test_an_exported_file_agrees_with_the_server_and_asks_for_nothing(page, fleet, tmp_path):
    url = export_page(fleet.store, tmp_path / "profile.html")

    def tables(source):
        for function in ["malloc", "checksum", "walk"]:
            page.open(source, view="functions", function=function)
            for panel in ["#top", "#callers", "#callees", "#lines"]:
                yield sorted(page.table(panel), key=str)

    served = list(tables(fleet.url))
    assert all(served) and list(tables(url)) == served

    page.click("Flame graph")
    page.click("Inverted")
    page.type(Keys.DOWN, Keys.ENTER, into=GRAPH)
    assert page.state["zoom"] in ("checksum", "malloc")
    assert [link.text for link in page.all("nav a")] == ["Flame graph", "Functions"]
    assert not page.driver.execute_script("return performance.getEntriesByType('resource')")


def test_a_token_is_asked_for_once_and_goes_with_exports(page, start_collector, tmp_path):
    reader, agent = "r" * 32, "a" * 32
    (tmp_path / "tokens").write_text(f"ann read {reader}\nhosts agent {agent}\n")
    (tmp_path / "tokens").chmod(0o600)
    collector = start_collector("--tokens", tmp_path / "tokens", *KEEP_ALL)
    Planter().add({(jit("main"), jit("work")): 7}).send(collector, token=agent)

    page.load(collector.url)
    page.find("dialog input").send_keys("mistyped", Keys.ENTER)
    assert "token" in page.text("dialog .error")
    page.type(reader, Keys.ENTER, into="dialog input")
    page.driver.refresh()
    page.settle()
    assert "Samples 7" in page.text(CURSOR) and reader not in page.driver.current_url

    assert page.export("Folded stacks") == f"worker;main;work {7 * planted.PERIOD}\n"


def test_hostile_names_stay_text(page, start, tmp_path):
    name = "</script><!--<img src=x onerror=alert(1)>\"'\\;&#{{script}}"
    store = (Planter().add({(jit(name), jit("a\u202eb")): 50}, host=name, labels={"v": name})
             .add({(jit("other"),): 10}, labels={"v": "1"}).store(tmp_path / "data"))
    server = start(FARSTACK, "serve", "--data", store.path, "--http", "127.0.0.1:0")
    live = server.wait_for_log(r"serving on (\S+)")[1]
    for url in [export_page(store, tmp_path / "profile.html"), live]:
        page.open(url)
        page.point_at_frame(1, 0.25)
        assert page.text(".tooltip strong") == name
        page.point_at_frame(1, 0.25, click=True)
        page.click(name, within=CURSOR)
        assert column(page.table("#callees"), "Function", "Share") == {r"a\u202eb": "100.0%"}
        assert not page.all("img")

    page.click("Compare")
    page.click(f"v: 1 → {name}")
    page.click("Swap sides")
    page.click("Total")
    page.find("[name=fold-changes]").click()
    page.settle()
    assert column(page.table("#changes"), "Function", "Cost")[name] == "shrank"
    page.click("Fleet")
    page.click(name, within="#hosts")
    assert "Samples 50" in page.text(CURSOR) and not page.all("img")


def plant_distinct_stacks(collector):
    """One sample for each of the 100,000 stacks from a0;b0;c0;d0;e0 to a9;b9;c9;d9;e9."""
    batch = wire.Batch()
    levels = [[batch.function(f"{level}{digit}") for digit in range(10)] for level in "edcba"]
    batch.columns["chains"] = bytearray()
    batch.columns["heads"] = bytearray()
    for chain in itertools.product(*levels):
        batch.add_chain(chain)
    with wire.Connection(collector.address) as agent:
        assert agent.greet().submit(batch) == wire.STORED
    collector.settle()


def test_any_one_of_100000_stacks_can_be_reached(page, collector):
    plant_distinct_stacks(collector)
    page.open(collector.url)
    assert "Samples 100,000" in page.text(CURSOR)
    for depth in range(1, 6):
        page.point_at_frame(depth, 0.75, click=True)
    assert page.state["zoom"] == ["a7", "b7", "c7", "d7", "e7"]
    assert "Samples 1 " in page.text(CURSOR)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("mixed")) as collector:
        mixed_stacks.send_fleet(collector)
        yield collector


def legend(page):
    return [item.text for item in page.all("#flame .legend li")]


def test_the_frames_control_is_hidden_without_a_runtime(page, fleet):
    page.open(fleet.url)
    assert not page.all(".filters .frames")[0].is_displayed() and "Python" not in legend(page)


def test_languages_differ_in_colour_in_both_themes(page, mixed):
    colors = set()
    for _ in range(2):
        for path, place in [(["<module>"], "/srv/1/app.py · Python"), (["start"], "JIT"),
                            (["run"], "/srv/1/hook.rb · Ruby"), (["Mill::turn"], "PHP")]:
            page.open(mixed.url, frames="runtime", label="version=1", zoom=path)
            assert page.text(CURSOR).endswith(place)
            colors.add(tuple(page.frame_color(1, 0.5)))
        page.click("◐")
    assert len(colors) == 8 and legend(page)[:4] == ["Python", "Ruby", "PHP", "user"]


def test_the_frames_control_applies_to_every_view_and_to_exports(page, mixed):
    page.open(mixed.url, host="web1", zoom="start")
    page.click("Native")
    assert page.state == {"host": "web1", "frames": "native"} and "Python" not in legend(page)
    page.click("Runtime")
    page.click("Compare", within="nav")
    page.click("version: 1 → 2")
    assert page.table("#changes")[0]["Function"] == "run __init__.py"
    page.click("Fleet")
    page.choose("host", "")
    assert page.table("#outliers")[0]["Most unusual function"] == "run"

    assert page.export("Folded stacks") == farstack(
        "export", "--data", mixed.store.path, "--frames=runtime", "--weight").stdout

    page.click("Functions")
    page.choose("by", "language")
    assert list(column(page.table("#top"), "language", "Share")) == [
        "python", "native", "ruby", "php"]
    page.choose("by", "activity")
    assert list(column(page.table("#top"), "activity", "Share")) == ["program"]
    page.choose("by", "module")
    assert page.table("#top")[0]["Module"] == "[python]"


def test_details_tell_functions_of_one_name_apart_live_and_exported(page, mixed, tmp_path):
    exported = tmp_path / "profile.html"
    farstack("export", "--data", mixed.store.path, "--label=version=1", "--host=web1", "-o",
             exported)
    for url in mixed.url, exported.as_uri():
        page.open(url, view="functions", function="run", label="version=1", host="web1")
        assert page.text(".details .place").startswith("4 functions of this name")
        page.click("Python · /srv/1/app.py")
        assert page.text(".details .place") == "Python · /srv/1/app.py"
        page.click("Runtime")
        assert column(page.table("#callees"), "Function", "Share") == {
            "[self]": "50.0%", "Mill.turn mill.py": "41.7%", "run jobs/__init__.py": "8.3%"}
        assert [(row["File"], row["Line"], row["Self"]) for row in page.table("#lines")
                if row["Line"] == "5"] == [("app.py", "5", "20.0%")]
        assert [row.text.split()[-1] for row in page.all("#top tr[aria-current=true] td.name")] == [
            "app.py"]
        page.click("run", within="#callees")
        assert page.state["in"] == "/srv/1/jobs/__init__.py"


def test_the_fleet_view_says_why_a_runtime_is_not_read(page, collector):
    runtimes = [["python", "3.99.0", "/opt/python", "this version is not known", 4, 4]]
    mixed_stacks.send(collector, mixed_stacks.batch_of({"main": 4}, runtimes=runtimes))
    page.open(collector.url, view="fleet")
    assert page.table("#runtimes") == [{
        "Runtime": "python", "Version": "3.99.0", "Hosts": "web1", "Samples": "4",
        "Frames read": "0.0%", "Problem": "this version is not known"}]
