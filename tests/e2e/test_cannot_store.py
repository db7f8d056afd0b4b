"""`record` and `import` stop with the cause when their private collector cannot store."""

import contextlib
import sqlite3

import perf_data
from harness import farstack


def test_record_and_import_fail_and_leave_the_store_whole(tmp_path):
    data = tmp_path / "data"
    for number in 1, 2:
        (tmp_path / f"{number}.data").write_bytes(perf_data.pipe_form(
            perf_data.comm(0, "app"), perf_data.sample(number * perf_data.SECOND)))

    def change_schema(sql):
        with contextlib.closing(sqlite3.connect(data / "farstack.db")) as database:
            database.execute(sql)

    farstack("import", "--data", data, tmp_path / "1.data")
    change_schema("CREATE TRIGGER refuse BEFORE INSERT ON _blocks "
                  "BEGIN SELECT raise(ABORT, 'the planted fault'); END")
    results = [farstack("record", "--data", data, "--", "sleep", "inf", status=1),
               farstack("import", "--data", data, tmp_path / "2.data", status=1)]
    for result in results:
        assert "the planted fault" in result.stderr and "starting another" not in result.stderr
        assert f"cannot store in {data}" in result.stderr.splitlines()[-1]

    change_schema("DROP TRIGGER refuse")
    farstack("import", "--data", data, tmp_path / "2.data")
    total = farstack("sql", "--data", data, "--format", "csv", "SELECT sum(count) FROM samples")
    assert total.stdout.split()[-1] == "2"


def test_batches_that_cannot_be_parked_end_a_recording(tmp_path):
    """The database is sound here, but a batch waits in parked/ until its binaries have arrived."""
    script = 'mv "$0" "$0.old" && touch "$0" && head -c 50M /dev/zero | md5sum'
    result = farstack("record", "--data", tmp_path, "-F", 4000, "--", "sh", "-c", script,
                      tmp_path / "parked", status=1)
    assert "Not a directory" in result.stderr
    assert f"cannot store in {tmp_path}" in result.stderr.splitlines()[-1]
