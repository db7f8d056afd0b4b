"""Samples have no index by stack, so a join that began with all stacks would take hours."""

import itertools

import pytest

COLUMNS = {"stacks": "folded", "stack_frames": "function", "stack_functions": "function"}
JOINS = ["samples JOIN {} v USING (stack_id)",
         "{} v JOIN samples USING (stack_id)",
         "samples LEFT JOIN stacks USING (stack_id) JOIN {} v USING (stack_id)",
         "{} v JOIN stacks USING (stack_id) JOIN samples USING (stack_id)",
         "stack_frames JOIN {} v USING (stack_id) JOIN samples USING (stack_id)",
         "hosts JOIN samples USING (host) JOIN {} v USING (stack_id)"]
CONDITIONS = ["1", "{} = 'main'", "time > 5", "time BETWEEN 1 AND 4 AND host = 'a'",
              "event = 'offcpu' AND service = 'a'", "stack_id > 100"]
ENDS = ["", "GROUP BY {}", "GROUP BY stack_id", "GROUP BY host", "ORDER BY stack_id LIMIT 10",
        "ORDER BY weight DESC LIMIT 5", "ORDER BY time"]


@pytest.mark.parametrize("view", COLUMNS)
def test_a_join_reads_the_samples_once_and_looks_their_stacks_up(collector, view):
    column = f"v.{COLUMNS[view]}"
    for join, condition, end in itertools.product(JOINS, CONDITIONS, ENDS):
        query = (f"SELECT {column}, weight FROM {join.format(view)} "
                 f"WHERE {condition.format(column)} {end.format(column)}")
        loops = [step for _, parent, _, step in collector.store.rows(f"EXPLAIN QUERY PLAN {query}")
                 if parent == 0 and step.startswith(("SCAN", "SEARCH", "BLOOM"))]
        for loop in loops:
            table = loop.removeprefix("BLOOM FILTER ON").removeprefix("SCAN").removeprefix(
                "SEARCH").split()[0]
            if table in ("s", "f", "n"):  # The views' aliases for stacks, frames and functions.
                assert loop.endswith("(rowid=?)") or "LEFT-JOIN" in loop, f"{query}\n{loops}"
        assert any(loop.startswith("SEARCH c ") for loop in loops), f"{query}\n{loops}"
        assert "time" not in condition or any("(time>" in loop for loop in loops), query
