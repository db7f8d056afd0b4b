"""Stacks with pages that the program never touches, at which the kernel's copy stops."""

from harness import record


def test_callers_beyond_untouched_pages_are_found(tmp_path, workload):
    program = workload("sparse_frame.c", "-fno-stack-clash-protection")
    store = record(tmp_path / "data", "--", program)
    spinning = store.count("leaf = 'spin'")
    for root in ("_start;%;main", "%clone%"):
        whole = store.count("ending = 'complete' AND folded LIKE ?", f"{root};with_buffer;spin")
        assert whole > spinning / 5
