"""The pprof and SVG exports, as the programs that they are made for read them."""

import re
import shutil
import xml.etree.ElementTree as ElementTree
from collections import Counter, namedtuple

import pytest
from selenium.webdriver import ActionChains, Keys

import planted
from browser import Browser
from harness import build_id, farstack, record, run
from planted import END, START

SVG = "{http://www.w3.org/2000/svg}"
Box = namedtuple("Box", "name kind depth samples percent x y width label is_stitched")
needs_go = pytest.mark.skipif(not shutil.which("go"), reason="needs go")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return planted.fleet().store(tmp_path_factory.mktemp("fleet") / "data")


@pytest.fixture
def export(tmp_path):
    def to_file(store, format, *arguments):
        path = tmp_path / f"profile.{format}"
        farstack("export", "--data", store.path, "--format", format, "-o", path, *arguments)
        return path
    return to_file


def pprof(path, *arguments):
    tool = run("go", "tool", "pprof", *arguments, path, env={"TZ": "UTC"})
    assert tool.stderr == ""  # It complains there of binaries that it tries to symbolize.
    return tool.stdout


def pprof_stacks(path, *arguments):
    """Values by `thread name;outermost;...;leaf`."""
    stacks = Counter()
    for trace in re.split(r"-+\+-+\n", pprof(path, "-traces", *arguments))[1:-1]:
        thread = re.search(r"thread:  (.*)", trace)[1]
        value, frames = re.search(r"(?ms)^ *(\d+)(?:ns)?   (.*)", trace).groups()
        names = [line.strip().removesuffix(" (inline)") for line in frames.splitlines()]
        stacks[";".join([thread, *reversed(names)])] += int(value)
    return stacks


def boxes(path):
    found = []
    for group in ElementTree.parse(path).find(f"{SVG}g[@id='frames']"):
        name, samples, percent = re.match(r"(.*) \((\d+) samples?, ([\d.]+)%\)",
                                          group.findtext(f"{SVG}title")).groups()
        rectangle, *hatching = group.findall(f"{SVG}rect")
        found.append(Box(name, group.get("class").split()[1], int(group.get("data-depth")),
                         int(samples), float(percent),
                         *(float(rectangle.get(key)) for key in ("x", "y", "width")),
                         group.findtext(f"{SVG}text"), bool(hatching)))
    return found


@needs_go
@pytest.mark.parametrize("event, unit", [("cpu-clock", "nanoseconds"), ("offcpu", "nanoseconds"),
                                         ("page-faults", "count")])
def test_pprof_reads_the_same_stacks_and_totals(fleet, export, event, unit):
    path = export(fleet, "pprof", "--event", event)
    assert pprof_stacks(path, "-sample_index=samples") == fleet.folded("--event", event)
    weights = pprof_stacks(path, *["-unit=ns"] * (unit != "count"))
    assert weights == fleet.folded("--event", event, "--weight")
    assert weights.total() == fleet.value("SELECT sum(weight) FROM samples WHERE event = ?", event)
    assert f"samples/count {event}/{unit}\n" in pprof(path, "-raw")


@needs_go
def test_pprof_reads_lines_mappings_labels_and_time(fleet, export):
    path = export(fleet, "pprof")
    lines = pprof(path, "-top", "-lines")
    assert "Time: Nov 14, 2023 at 10:13pm (UTC)" in lines
    assert f"Duration: {END - START}s, Total samples = 1500s (1250.00%)" in lines
    assert re.search(r" 180s .* checksum /src/server.c:71\n", lines)
    assert re.search(r" 60s .* mix /src/server.c:66 \(inline\)\n", lines)
    mappings = pprof(path, "-raw").partition("Mappings")[2]
    for name, identity in fleet.rows("SELECT name, build_id FROM binaries"):
        assert f" {name} {identity} [FN][FL][LN][IN]" in mappings
    assert re.search(r"120.0s \( 8.00%\): truncated", pprof(path, "-tags"))


@needs_go
def test_pprof_reads_a_recording_with_inlined_frames(workload, export, tmp_path):
    program = workload("layers.c")
    store = record(tmp_path / "data", "--", program)
    path = export(store, "pprof")
    assert pprof_stacks(path, "-sample_index=samples") == store.folded()
    raw = pprof(path, "-raw")
    assert re.search(r"M=\d+ inlined \S+/layers.c:[89] .*\n +outer \S+/layers.c:14 ", raw)
    assert f"layers {build_id(program)}" in raw


@needs_go
def test_pprof_reads_a_large_profile_and_an_empty_one(export, tmp_path):
    names = [planted.jit(f"Widget<{number}>::draw(int){'_' * 200}") for number in range(100)]
    stacks = {(outer, inner): 1 for outer in names for inner in names[:40]}
    store = planted.Planter().add(stacks).store(tmp_path / "data")
    assert pprof_stacks(export(store, "pprof"), "-sample_index=samples") == store.folded()
    assert "samples/count" in pprof(export(store, "pprof", "--host", "nowhere"), "-raw")


def test_svg_frames_are_as_wide_as_their_weight_and_hang_from_their_callers(fleet, export):
    root, *frames = boxes(export(fleet, "svg"))
    assert (root.samples, root.percent) == (fleet.count("event = 'cpu-clock'"), 100)
    path, own = [root], Counter()
    for box in frames:
        del path[box.depth:]
        parent = path[-1]
        assert box.width / root.width == pytest.approx(box.percent / 100, abs=1e-4)
        assert parent.x <= box.x and box.x + box.width <= parent.x + parent.width + 0.1
        assert box.y > parent.y and box.name.startswith(box.label.removesuffix("…"))
        names = [frame.name for frame in path[1:] if frame.kind != "incomplete"]
        own[";".join(names)] -= box.samples * bool(names)
        own[";".join([*names, box.name])] += box.samples * (box.kind != "incomplete")
        path.append(box)
    assert +own == dict(fleet.rows("SELECT folded, count FROM hot_stacks WHERE event='cpu-clock'"))
    kinds = {box.name: (box.kind, box.percent) for box in frames}
    assert [kinds[name] for name in ("validate", "mix", "vfs_read", "applyRules", "[truncated]")] \
        == [("user", 12), ("inlined", 4), ("kernel", 8), ("jit", 8), ("incomplete", 8)]
    assert not any(box.is_stitched for box in frames)


def test_an_inverted_svg_hangs_from_the_leaves(fleet, export):
    root, *frames = boxes(export(fleet, "svg", "--invert", "--focus", "^malloc$"))
    assert [(box.name, box.percent) for box in frames if box.depth <= 2] == [
        ("malloc", 16), ("parse", 12), ("render", 4)]
    assert frames[0].width == root.width and frames[0].y > root.y


def test_svg_hatches_what_was_stitched(workload, export, tmp_path):
    store = record(tmp_path / "data", "--", workload("deep.c"), "distinct", 4, 200000)
    picture = ElementTree.parse(export(store, "svg"))
    whole, hatched = (float(rectangle.get("width"))
                      for rectangle in picture.find(f"{SVG}g[@id='frames']")[0].iter(f"{SVG}rect"))
    assert hatched / whole == pytest.approx(store.count("ending = 'stitched'") / store.count(),
                                            abs=0.01)


def test_an_empty_svg_says_why(fleet, export):
    picture = ElementTree.parse(export(fleet, "svg", "--host", "nowhere")).getroot()
    assert "nowhere" in "".join(picture.itertext())


def test_the_svg_zooms_and_searches_in_a_browser(fleet, export, tmp_path):
    def shown():
        """The labels in view, and their widths as parts of the whole."""
        widths = dict(browser.driver.execute_script("""
            return [...document.querySelectorAll(".frame:not([display])")].map((frame) =>
                [frame.lastChild.textContent, frame.querySelector("rect").getBBox().width])"""))
        return {label.partition("+")[0]: round(width / widths["all"], 2)
                for label, width in widths.items()}

    with Browser(tmp_path) as browser:
        browser.driver.get(export(fleet, "svg").as_uri())
        at_first = shown()
        browser.driver.execute_script("window.prompt = () => '^(walk|malloc)$'")
        ActionChains(browser.driver).send_keys("/").perform()
        assert browser.all("#search")[0].text.endswith(": 24.00%")
        render = next(label for label in browser.all(".frame text") if label.text == "render")
        ActionChains(browser.driver).click(render).perform()
        assert shown() == {"all": 1, "_start": 1, "main": 1, "serve": 1, "render": 1,
                           "libcodec.so": 0.67, "malloc": 0.33}
        ActionChains(browser.driver).send_keys(Keys.ESCAPE).perform()
        assert shown() == at_first and not browser.all(".match")
        assert browser.driver.get_log("browser") == []


def test_the_file_name_implies_the_format_unless_one_is_given(fleet, export, tmp_path):
    for name, format in ("a.svg", "svg"), ("a.html", "html"), ("a.pb.gz", "pprof"), ("a", "folded"):
        farstack("export", "--data", fleet.path, "-o", tmp_path / name)
        assert (tmp_path / name).read_bytes()[:4] == export(fleet, format).read_bytes()[:4]
    farstack("export", "--data", fleet.path, "-o", tmp_path / "a.svg", "--format", "folded")
    assert (tmp_path / "a.svg").read_text() == (tmp_path / "a").read_text()
