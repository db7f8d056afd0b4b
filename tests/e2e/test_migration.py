"""A data directory of release 1 gives the same rows after its migration."""

from collections import Counter

import pytest

from harness import ROOT, Store, farstack, run
from planted import KEEP_ALL
from test_fixtures import unpack
from wire import STORED, simple_batch

VIEWS = ["samples", "stacks", "stack_frames", "stack_functions", "hot_stacks", "hot_functions",
         "hosts", "coverage", "losses", "binaries"]


def shell_rows(store, query):
    """Runs the stock shell. Its rows are SQL literals, so that 1, 1.0 and '1' differ."""
    return Counter(run("sqlite3", "-readonly", "-quote", store.database, query).stdout.splitlines())


def columns(store, view):
    return store.column("SELECT name FROM pragma_table_info(?)", view)


class Released:
    """Release 1's directory, and what its views gave before any of today's programs opened it."""

    def __init__(self, path):
        self.store = Store(path)
        self.columns = {view: columns(self.store, view) for view in VIEWS}
        self.rows = {view: self.read(view) for view in VIEWS}

    def read(self, view, condition="1"):
        return shell_rows(self.store,
                          f"SELECT {', '.join(self.columns[view])} FROM {view} WHERE {condition}")

    def assert_unchanged(self):
        for view in VIEWS:
            assert self.read(view) == self.rows[view], view


@pytest.fixture
def released(tmp_path):
    unpack(ROOT / "tests/fixtures/0.1.0/data.tar.xz", tmp_path)
    released = Released(tmp_path / "data")
    assert released.store.value("PRAGMA user_version") == 1
    assert all(released.rows[view] for view in VIEWS if view != "losses")
    return released


def test_every_view_gives_the_same_rows(released, start_collector):
    for _ in range(2):  # The second collector finds the directory migrated.
        collector = start_collector(*KEEP_ALL)
        collector.settle()
        released.assert_unchanged()
        collector.stop()
        released.assert_unchanged()
    assert released.store.value("PRAGMA user_version") > 1
    assert released.store.value("PRAGMA integrity_check") == "ok"


def test_new_columns_come_after_the_released_ones(released, start_collector):
    start_collector(*KEEP_ALL).stop()
    for view, names in released.columns.items():
        assert columns(released.store, view)[:len(names)] == names, view


def test_conditions_on_ids_and_times_find_the_same_rows(released, start_collector):
    """Such conditions use the keys of the tables, which reading a whole view does not."""
    store = released.store
    cases = [(view, f"stack_id = {stack_id}")
             for stack_id in store.column("SELECT stack_id FROM stacks")
             for view in ("samples", "stacks", "stack_frames", "stack_functions")]
    cases += [(view, f"time {operator} {time}")
              for time in store.column("SELECT DISTINCT time FROM samples")
              for operator in ("=", "<", ">=") for view in ("samples", "coverage")]
    before = {case: released.read(*case) for case in cases}
    start_collector(*KEEP_ALL).stop()
    assert {case: released.read(*case) for case in cases} == before


def test_new_samples_leave_the_old_ids_alone(released, start_collector, connect):
    store = released.store
    last_id, samples = store.value("SELECT max(stack_id) FROM stacks"), store.count()
    collector = start_collector(*KEEP_ALL)
    assert connect(collector).greet().submit(simple_batch(3)) == STORED
    collector.settle()
    assert released.read("samples", "host != 'by-hand'") == released.rows["samples"]
    for view in "stacks", "stack_frames", "stack_functions":
        assert released.read(view, f"stack_id <= {last_id}") == released.rows[view], view
    assert store.count("stack_id > ? AND folded = 'caller;callee'", last_id) == 3
    assert store.value("SELECT sum(count) FROM hot_stacks") == samples + 3


def test_record_migrates_too(released):
    farstack("record", "--data", released.store.path, "--", "true")
    assert released.store.value("PRAGMA user_version") > 1
    assert released.read("samples", "host IN ('fresh', 'rolled-up')") == released.rows["samples"]
