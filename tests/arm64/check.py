"""check.py DATA_DIR AGENT_LOG: compares the guest's stacks with those its programs must have."""

import re
import sqlite3
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "e2e"))
import walked  # noqa: E402
from harness import Store  # noqa: E402

CHAIN = ";".join(f"c{i}" for i in range(1, 11))
# The event, the program, a function, and the only way in which that can be reached.
TRUE_STACKS = [
    ("cpu-clock", "chain-pac", "spin", f"^_start;.*;main;{CHAIN};spin"),
    ("cpu-clock", "chain-pac", "inlined_spin",
     "^_start;.*;main;inline_phase;inlined_call;inline_host;inlined_spin"),
    ("cpu-clock", "chain-pac", "compare", "^_start;.*;main;sort_phase;qsort_r;.*;compare"),
    ("cpu-clock", "chain-pac", "__arm64_sys_read",
     "^_start;.*;main;syscall_phase;read_zeros;read;el0t_64_sync;.*;__arm64_sys_read"),
    ("cpu-clock", "leaf", "leaf", "^_start;.*;main;parent;leaf"),
    ("cpu-clock", "signals", "spin",
     "^_start;.*;main;raise;.*;outer_handler;raise;.*;inner_handler;burn;spin"),
    ("task-clock", "leaf", "leaf", ";main;parent;leaf"),
    ("task-clock", "leaf", "nonleaf", ";main;stale_parent;nonleaf(?!;nonleaf)"),
]


def main(data, agent_log):
    store = Store(data)
    for event in "cpu-clock", "task-clock":
        print(f"{event}, python3:", walked.check_work(store, "--event", event))
    print("offcpu, python3:", walked.check_naps(store))
    walked.check_waited_before_the_agent(store)

    rows = sqlite3.connect(store.database).execute
    for event, program, function, pattern in TRUE_STACKS:
        stacks = rows("SELECT folded, sum(count) FROM samples JOIN stacks USING (stack_id) "
                      "WHERE event = ? AND comm = ? AND instr(folded || ';', ?) GROUP BY 1",
                      (event, program, f";{function};")).fetchall()
        total = sum(count for _, count in stacks)
        wrong = [stack for stack in stacks if not re.search(pattern, stack[0])]
        print(f"{event}, {program}, {function}: {total} samples, {len(wrong)} wrong stacks")
        assert total > 0 and not wrong, wrong

    sampled, lost = re.search(r"(\d+) samples, (\d+) lost", Path(agent_log).read_text()).groups()
    assert rows("SELECT sum(count) FROM samples").fetchone() == (int(sampled) - int(lost),)
    assert rows("SELECT arch FROM hosts").fetchall() == [("aarch64",)]
    assert rows("SELECT count(DISTINCT comm) FROM samples").fetchone()[0] > 2, "not the whole guest"


if __name__ == "__main__":
    main(*sys.argv[1:])
