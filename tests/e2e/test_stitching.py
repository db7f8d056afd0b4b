"""Stacks that are deeper than the copy, and ones that scrubbing could spoil."""

import re

import pytest

from harness import WORKLOADS, compile_program, record


def share(store, condition):
    return store.count(f"method = 'dwarf' AND {condition}") / store.count("method = 'dwarf'")


@pytest.mark.parametrize("copy", ["dwarf", "dwarf,32768"])
def test_a_deep_stack_gets_its_own_outer_frames(tmp_path, copy):
    program = compile_program(WORKLOADS / "deep.c", tmp_path / "deep")
    store = record(tmp_path / "data", "--call-graph", copy, "--", program, "distinct", 12, 200000)
    stitched = store.column("SELECT folded FROM stacks WHERE ending = 'stitched'")
    assert share(store, "ending = 'stitched'") > 0.5
    # Each root's first dive may end its batch before enough samples have confirmed the way down.
    assert share(store, "ending IN ('complete', 'stitched')") >= 1 - 2 / 12
    for folded in stitched:
        match = re.match(r"_start;.*;main;(red|blue)\w*_root((;descend)+)(;(\w+)_leaf)?", folded)
        assert match and match[2].count(";") <= 201 and match[5] in (None, match[1]), folded
    assert max(folded.count("descend") for folded in stitched) >= 195


@pytest.mark.parametrize("hz, arguments", [
    (499, [400, 5000]), (499, [8, 200000]), (1999, [25, 1000, 10, 60])],
    ids=["in turn", "in turn and slowly", "one rare and in short threads"])
def test_two_ways_down_to_the_same_frames_are_not_mixed_up(tmp_path, hz, arguments):
    program = compile_program(WORKLOADS / "deep.c", tmp_path / "deep")
    store = record(tmp_path / "data", "-F", hz, "--", program, "twin", *arguments)
    assert share(store, "ending IN ('truncated', 'stitched')") > 0.5
    assert share(store, "(folded GLOB '*red_root*blue_leaf*' OR "
                        "folded GLOB '*blue_root*red_leaf*')") < 0.01


def test_a_stack_whose_outer_frames_were_never_seen_stays_truncated(tmp_path):
    program = compile_program(WORKLOADS / "plunge.c", tmp_path / "plunge")
    store = record(tmp_path / "data", "--", program)
    spinning = store.count("leaf = 'spin'")
    assert store.count("leaf = 'spin' AND ending = 'truncated'") == spinning > 50


def test_a_clang_compile_is_whole(tmp_path):
    store = record(tmp_path / "data", "--", "clang++", "-O2", "-c", "-o", "/dev/null",
                   WORKLOADS / "regex.cpp")
    assert store.count("ending = 'stitched'") > 0
    assert share(store, "ending IN ('complete', 'stitched')") >= 0.98


def test_openssl_unwinds_as_well_scrubbed_as_raw(tmp_path):
    complete = {}
    for data in ("scrubbed", "raw"):
        store = record(tmp_path / data, "--stack-data", data, "--",
                       "openssl", "speed", "-seconds", "1", "ecdsap384")
        complete[data] = share(store, "ending = 'complete'")
        assert share(store, "ending = 'scrubbed'") <= 0.01
    assert complete["raw"] >= 0.95
    assert complete["scrubbed"] >= complete["raw"] - 0.02
