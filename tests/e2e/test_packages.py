"""Packages of split DWARF (.dwp), from the build to the names of stored samples."""

import json
import shutil

import pytest

from debug_files import DIRECT, described, is_named, place
from harness import (WORKLOADS, Collector, Store, farstack, record, require_rust_packages, run,
                     wait_for)

needs_rustc = pytest.mark.skipif(not shutil.which("rustc"), reason="needs rustc")
RUST = """
#[inline(always)]
fn mix(mut n: u32) -> u32 {
    let mut x = n;
    while n > 0 { x = x.wrapping_mul(x).wrapping_add(n); n -= 1; }
    x
}
#[inline(never)]
fn spin(n: u32) -> u32 { mix(n) ^ MASK }
#[inline(never)]
fn outer(n: u32) -> u32 { spin(n) ^ MASK ^ 2 }
fn main() { std::hint::black_box(outer(std::hint::black_box(100_000_000))); }
"""


def pack(directory, *flags):
    """layers.c with a second unit, and their package, which lies elsewhere."""
    for name in "host", "build":
        (directory / name).mkdir(parents=True)
    build, program = directory / "build", directory / "host/layers"
    (build / "first.c").write_text("int first(int n) { return n + 1; }\n")
    run("gcc", "-O2", "-gdwarf-4", "-gsplit-dwarf", *flags, "-c", "first.c",
        WORKLOADS / "layers.c", cwd=build)
    run("gcc", "-o", program, "first.o", "layers.o", cwd=build)
    run("dwp", "-e", program, "-o", "layers.dwp", cwd=build)
    for dwo in build.glob("*.dwo"):
        dwo.unlink()
    return program, build / "layers.dwp"


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("packed"))


def add(store, *paths, **options):
    return farstack("debuginfo", "add", "--data", store.path, *paths, **options)


def missing(store):
    rows = farstack("debuginfo", "missing", "--data", store.path, "--format", "json").stdout
    return {row["name"]: row["last_error"] for row in json.loads(rows)}


@pytest.mark.parametrize("name", ["layers.dwp", ".debug/before-renaming.dwp"])
def test_record_finds_a_package_near_the_program(packed, tmp_path, name):
    program = place(packed[0], tmp_path / "layers")
    place(packed[1], tmp_path / name)
    store = record(tmp_path / "data", "--", program)
    assert is_named(store) and "layers" not in missing(store)


@pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
def test_import_finds_a_package_beside_the_program(packed, tmp_path):
    program = place(packed[0], tmp_path / "layers")
    place(packed[1], tmp_path / "layers.dwp")
    run("perf", "record", "-q", "-N", "-e", "cpu-clock:u", "-F", "499", "--call-graph", "dwarf",
        "-o", tmp_path / "perf.data", "--", program)
    farstack("import", "--data", tmp_path / "data", tmp_path / "perf.data")
    assert is_named(Store(tmp_path / "data"))


@pytest.mark.parametrize("way", ["added", "debug-dir", "peer"])
def test_a_late_package_names_old_samples(packed, start_collector, cleanup, tmp_path, way):
    program, package = packed
    (tmp_path / "tree").mkdir()
    options = ["--debug-dir", tmp_path / "tree"]
    if way == "peer":
        peer = cleanup.enter_context(Collector(tmp_path / "peer"))
        options = ["--peers", peer.url]
    collector = start_collector(*options, env=DIRECT)
    collector.profile("--", program)
    store = collector.store
    assert not is_named(store)
    assert "no layers.dwo" in missing(store)["layers"] and ".dwp" in missing(store)["layers"]

    if way == "added":
        assert add(store, package.parent).stdout.split()[::3] == ["added"]
        assert add(store, package).stdout.split()[::3] == ["held"]
    else:
        if way == "peer":
            add(peer.store, package)
        else:
            place(package, tmp_path / "tree/any.dwp")
        collector.stop()
        start_collector(*options, env=DIRECT)
        wait_for(lambda: is_named(store), "the package to be found")
    assert is_named(store) and described(store)[2] is None
    copies = [path for path in (store.path / "debuginfo").iterdir()
              if path.stat().st_size == package.stat().st_size]
    assert len(copies) == 1


def test_a_package_of_another_build_names_nothing(packed, tmp_path):
    program, _ = pack(tmp_path, "-Dinlined=renamed")
    place(packed[1], program.with_suffix(".dwp"))
    store = Store(tmp_path / "data")
    add(store, packed[1])
    record(store.path, "--", program)
    assert store.count("leaf = 'outer'") > 0 and "layers" in missing(store)
    assert store.count("folded LIKE '%inlined%' OR folded LIKE '%renamed%'") == 0


@pytest.mark.parametrize("damage, cause", [
    (lambda content: content[:len(content) // 2], "cut short"),
    (lambda content: content[:64] + bytes(32) + content[96:], "is damaged"),
], ids=["cut", "overwritten"])
def test_a_damaged_package_is_reported_and_can_be_replaced(packed, tmp_path, damage, cause):
    program = place(packed[0], tmp_path / "layers")
    (tmp_path / "layers.dwp").write_bytes(damage(packed[1].read_bytes()))
    store = record(tmp_path / "data", "--", program)
    assert "layers.dwp cannot be used" in store.log and cause in store.log
    assert store.count("leaf = 'outer'") > 0 and "layers" in missing(store)
    assert cause in add(store, tmp_path / "layers.dwp", status=1).stderr
    add(store, packed[1])
    assert is_named(store)


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """Two builds of a Rust program with different code, which rustc gives the same dwo id."""
    require_rust_packages()
    home = tmp_path_factory.mktemp("rebuilt")
    for name, mask in ("old", "1"), ("new", "0x12345"):
        (home / "prog.rs").write_text(RUST.replace("MASK", mask))
        run("rustc", "-O", "-g", "-C", "split-debuginfo=packed", "prog.rs", cwd=home)
        place(home / "prog", home / name / name)
        place(home / "prog.dwp", home / "packages" / f"{name}.dwp")
    ids = {add(Store(home / "ids"), path).stdout.split()[1] for path in home.glob("packages/*")}
    if len(ids) > 1:
        pytest.skip("this rustc gives the builds different dwo ids")
    return home


def inlined_samples(store, comm):
    return store.count("comm = ? AND folded LIKE '%prog::spin;prog::mix%'", comm)


@needs_rustc
def test_a_stale_package_with_the_right_id_names_nothing(rebuilt, tmp_path):
    store = Store(tmp_path / "data")
    add(store, rebuilt / "packages/old.dwp")
    record(store.path, "--", rebuilt / "new/new")
    assert store.count("leaf = 'prog::spin'") > 0 and inlined_samples(store, "new") == 0
    assert "new" in missing(store)
    add(store, rebuilt / "packages/new.dwp")
    assert inlined_samples(store, "new") > 0 and "new" not in missing(store)


@needs_rustc
@pytest.mark.parametrize("way, order", [
    ("beside", "old new"), ("debug-dir", "old new"), ("debug-dir", "new old")])
def test_each_build_gets_its_own_package_though_their_ids_are_equal(rebuilt, tmp_path, way, order):
    for name in order.split():
        program = place(rebuilt / name / name, tmp_path / name)
        if way == "beside":
            place(rebuilt / f"packages/{name}.dwp", tmp_path / f"{name}.dwp")
        options = ["--debug-dir", rebuilt / "packages"] * (way == "debug-dir")
        store = record(tmp_path / "data", *options, "--", program)
    assert inlined_samples(store, "old") > 0 and inlined_samples(store, "new") > 0
    assert not {"old", "new"} & missing(store).keys()
