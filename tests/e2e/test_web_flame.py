"""What the flame graph shows, finds and exports: on the page, in the SVG and in the HTML file."""

import itertools
import json
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest
from selenium.webdriver import ActionChains, Keys

import wire
from debug_files import request
from harness import Collector, farstack, wait_for
from planted import KEEP_ALL, PERIOD, START, Module, Planter, jit, user

GRAPH = ".flame .scroller"
CURSOR = ".flame .readout"
FOUND = "#flame .tools .caption"

LESS = "std::operator< <char, std::char_traits<char>, std::allocator<char> >"
LAMBDA = "shop::Cart::sum(std::vector<int, std::allocator<int> > const&)::{lambda()#1}::operator()"
# The counts of the host `names`. They add up to 200.
NAMES = {"compress": 40, "Compress": 20, "new_in_v2": 30, "new_in_vx": 10, "Cache::operator[]": 50,
         "net/http.(*conn).serve": 16, LESS: 22, LAMBDA: 12}
PERCENTS = {"compress": 20, r"new_in_v\d": 15, "Cache::operator[]": 25, "(*conn).serve": 8,
            "^[[:upper:]]": 35, r"\<operator\>": 42, "{lambda()#1}": 6, "^Compress$|_vx": 15,
            "s{,1}s+?$": 100}
# The host `wide` has one sample in each of these, and as many again in `heavy`.
WIDE = [[f"{level}{number}" for number in range(30)] for level in "abc"]


def plant_wide(collector):
    """Plants more nodes than a flame graph keeps. `needle` is too light to be among them."""
    batch = wire.Batch("wide")
    batch.fields["start"] = START
    frames = {name: batch.function(name) for name in itertools.chain(*WIDE, ["heavy", "needle"])}
    for names in itertools.product(*reversed(WIDE)):
        batch.add_chain([frames[name] for name in names], [], 1000)
    batch.add_chain([frames["heavy"]], [], 27_000_000 - 2)
    for caller in "a3", "a28":
        batch.add_chain([frames[name] for name in ("needle", "c9", "b9", caller)], [], 1)
    with wire.Connection(collector.address) as agent:
        assert agent.greet().submit(batch) == wire.STORED


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    planter = Planter().add({(jit("top"), jit(name)): count for name, count in NAMES.items()},
                            host="names")
    for program, count in ("bash", 10), ("redis", 90):
        module = Module(program)
        planter.add({(user("main", module=module), user(f"run_{program}", module=module)): count},
                    host="programs", comm=program)
    planter.add({(jit("often"),): 90}, host="rates", weight=PERIOD // 10)
    planter.add({(jit("seldom"),): 10}, host="rates", time=START + 10)
    planter.add({(jit("wait"),): 10}, host="rates", event="offcpu:u", state="sleep")
    with Collector(tmp_path_factory.mktemp("data"), *KEEP_ALL) as collector:
        plant_wide(collector)
        planter.send(collector)
        yield collector


@pytest.fixture
def export(server, tmp_path):
    def to_file(name, *arguments):
        farstack("export", "--data", server.store.path, "-o", tmp_path / name, *arguments)
        return tmp_path / name
    return to_file


def search_svg(page, text):
    page.driver.execute_script("const text = arguments[0]; window.prompt = () => text", text)
    ActionChains(page.driver).send_keys("/").perform()
    return page.text("#search").rpartition(": ")[2]


def evaluate(page, file, code, *arguments):
    """Runs code after one of the page's scripts, whose names the page itself keeps private."""
    source = Path(__file__).parents[2].joinpath("collector/web", file).read_text()
    return page.driver.execute_script(source + code, *arguments)


def flame(server, **parameters):
    status, _, body = request(f"{server.url}/api/v1/flame?{urlencode(parameters)}")
    assert status == 200, body
    return json.loads(body)


def save(page, title, ending):
    page.click("Export")
    page.click(title)
    return wait_for(lambda: next((path for path in page.downloads.glob(f"*.{ending}")
                                  if path.stat().st_size), None), "the download")


def test_a_frame_has_its_own_module(page, server, export):
    def mains(**parameters):
        frames = flame(server, host="programs", **parameters)["frames"]
        return [(frame["module"], "has_other_modules" in frame)
                for frame in frames if frame["name"] == "main"]

    assert mains() == [("redis", True)]
    assert mains(invert=1) == mains(modules=1) == [("bash", False), ("redis", False)]
    assert re.findall(r"main \((\d+) samples[^<]*\nin (\w+)",
                      export("a.svg", "--host=programs").read_text()) == [("10", "bash"),
                                                                          ("90", "redis")]
    page.open(server.url, host="programs", zoom="main")
    assert re.match(r"main Total 90.0% .* redis · user", page.text(CURSOR))
    page.click("Reset zoom")
    page.point_at_frame(1, 0.05, click=True)
    assert re.match(r"main Total 10.0% .* bash · user", page.text(CURSOR))
    page.click("main", within=CURSOR)
    assert page.state["in"] == "bash"


def test_inverted_leaves_have_their_self_cost(page, server):
    page.open(server.url, host="names", invert=1, zoom="compress")
    assert re.match(r"compress Total 20.0% · 0.400 cores Self 20.0%", page.text(CURSOR))
    page.type(Keys.DOWN, into=GRAPH)
    assert re.match(r"top Total 20.0% · 0.400 cores Samples", page.text(CURSOR))


def test_search_focus_and_the_svg_read_a_pattern_alike(page, server, export):
    for pattern, percent in PERCENTS.items():
        assert sum(server.store.folded("--host=names", "--focus", pattern).values()) == 2 * percent
        page.open(server.url, host="names", search=pattern)
        assert page.text(FOUND) == f"{percent:.1f}% matches", pattern
    page.open(server.url, host="names", search="(a")
    assert "a ( is not closed" in page.text(FOUND)
    page.driver.get(export("a.svg", "--host=names").as_uri())
    for pattern, percent in PERCENTS.items():
        assert search_svg(page, pattern) == f"{percent:.2f}%", pattern


def test_the_svg_searches_under_ignore_and_says_so(page, export):
    page.driver.get(export("a.svg", "--host=names", "--ignore", "^Cache|_v").as_uri())
    assert search_svg(page, "compress") == "20.00%"
    assert "--host names --ignore '^Cache|_v'" in page.text("#notes")


def test_long_names_keep_their_method(page, server, export):
    labels = re.findall(r">([^<]+)</text></g>", export("a.svg", "--host=names").read_text())
    assert {"std::operator&lt; &lt;&gt;", "…serve", "sum()::&#8230;"} <= set(labels)
    page.open(server.url, host="names", view="functions")
    assert {"std::operator< <>", "shop::Cart::sum()::{lambda()#1}::operator()"} <= {
        row["Function"] for row in page.table("#top")}
    for name, room, label in [
            (LESS, 14, "…operator< <>"), (LAMBDA, 20, "sum()::…operator()"),
            ("std::operator==<char, std::allocator<char> >", 20, "std::operator==<>"),
            ("call<&Key::operator<, (1>2)>::run", 20, "call<>::run"),
            ("shop::Price::operator std::string", 22, "…operator std::string"),
            ("<alloc::vec::Vec<u8> as core::ops::Drop>::drop", 30, "…drop"),
            ("core::ptr::drop_in_place::<shop::Cart>", 20, "…drop_in_place::<>"),
            ("example.com/shop.(*Cart).Sum.func1", 12, "…Sum.func1")]:
        assert evaluate(page, "core/names.js", "return abbreviated(...arguments)", name,
                        room) == label


def test_no_number_reads_as_minus_zero(page):
    assert evaluate(page, "core/format.js", """
        return [formatCount(-0.2), signed(formatCount)(-0.2), signed(formatDuration)(-0.01),
                ...[-0.04, 0.04, -0.06].map(signed((points) => points.toFixed(1)))]""") == [
        "0", "0", "0 s", "0.0", "0.0", "−0.1"]


def test_matches_that_were_cut_are_counted_and_reached(page, server, export):
    assert "needle" not in str(flame(server, host="wide")["frames"])
    for url, state in [(server.url, {}), (server.url, {"invert": 1}),
                       (export("a.html", "--host=wide").as_uri(), {})]:
        page.open(url, host="wide", search="^c2[0-9]$|^a29$", **state)
        assert page.text(FOUND) == "17.8% matches"
        page.open(url, host="wide", search="needle", **state)
        reached = set()
        for _ in range(2):
            page.click("›")
            assert page.text(CURSOR).startswith("needle Total <0.1%")
            reached.add(str(page.state["zoom"]))
        assert len(reached) == (1 if state else 2)  # Inverted, both are in one leaf.

    page.driver.get(export("a.svg", "--host=wide").as_uri())
    assert search_svg(page, "^c2[0-9]$|^a29$") == "17.78%"
    assert search_svg(page, "needle") == "<0.01%"
    ActionChains(page.driver).send_keys("n").perform()
    assert page.text(".current text") == "needle"
    assert page.driver.get_log("browser") == []


def test_a_search_marks_the_nodes_beneath_which_matches_were_cut(server):
    itself, in_cut = 2, 4
    for invert in 0, 1:
        tree = flame(server, host="wide", nodes=5, search="^b[0-9]", invert=invert)
        names = [tree["frames"][frame]["name"] for frame in tree["frame"]]
        assert [name[0] == "b" for name in names] == [bool(bits & itself) for bits in tree["match"]]
        assert any(name[0] == "b" for name in names) and tree["match"][0] & in_cut


def test_the_menu_saves_what_the_page_shows(page, server):
    page.open(server.url, host="rates", invert=1)
    folded = save(page, "Folded stacks", "folded")
    assert folded.name == "profile_cpu-clock_host-rates_20231114-221320_20231114-221340.folded"
    assert folded.read_text() == f"worker;often {9 * PERIOD}\nworker;seldom {10 * PERIOD}\n"
    assert "Inverted flame graph" in save(page, "SVG flame graph", "svg").read_text()
    exported = save(page, "Web page that works offline", "html")

    page.open(server.url, host="rates", focus="nothing")
    page.click("Export")
    page.click("pprof profile")
    wait_for(lambda: page.text(".menu [role=status]").startswith("Nothing was saved: none of"))
    assert not list(page.downloads.glob("*.gz"))

    page.open(exported.as_uri())
    assert page.state == {"invert": "1"}
    assert page.text("main .selection") == "Selected with --event cpu-clock --host rates"


def test_the_command_says_what_a_file_lacks(server, export):
    def notes(*arguments):
        return farstack("export", "--data", server.store.path, *arguments).stderr

    assert "the export has no samples" in notes("--host=rates", "--focus=nothing")
    assert "--weight" in notes("--host=rates") and "--weight" not in notes("--host=names")
    assert "--invert is ignored" in notes("--host=names", "--invert")
    waits = export("a.svg", "--event=offcpu:u").read_text()
    assert " threads" in waits and " cores" not in waits
