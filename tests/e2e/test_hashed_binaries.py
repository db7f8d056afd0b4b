"""Programs without a build-id, which the agent identifies by hashing them in the background."""
import shutil


def test_copies_of_a_file_without_a_build_id_are_one_binary(collector, workload, tmp_path):
    program = workload("spin.c", "-Wl,--build-id=none")
    first, second = (shutil.copy(program, tmp_path / name) for name in ("copy-a", "copy-b"))
    collector.profile("--", "sh", "-c", f"{first} 300; {second} 300")
    store = collector.store
    assert store.value("SELECT count(*) FROM binaries WHERE name GLOB 'copy-?'") == 1
    for comm in ("copy-a", "copy-b"):
        assert store.count(f"comm = '{comm}' AND folded GLOB '_start;*;main;outer;burn;spin'") > 50
