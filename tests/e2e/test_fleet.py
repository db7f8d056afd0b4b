"""Several real agents and one collector."""

import socket
from collections import Counter

from harness import (AGENT, WORKLOADS, agent_summary, build_id, compile_program, needs_root, run,
                     wait_for)

HOSTS = ["alpha", "beta", "gamma"]


@needs_root
def test_three_hosts_whose_binaries_the_collector_cannot_see(collector, start, tmp_path):
    files, box, store = tmp_path / "files", tmp_path / "box", collector.store
    files.mkdir()
    box.mkdir()
    ids = [build_id(compile_program(WORKLOADS / "spin.c", files / name, f"-Douter=in_{name}"))
           for name in ["common", *HOSTS]]

    # The programs are copied into each namespace, and run only once the originals are gone.
    script = ('mount -t tmpfs none box; cp files/common "files/$0" box; echo copied >&2; '
              'while test -e files; do sleep 0.02; done; exec "$@"')
    agents = {host: start("unshare", "--mount", "sh", "-ec", script, host, *collector.agent_argv(
        "--host", host, "--flush-interval", "1s", "--",
        "sh", "-c", f"box/{host} 200; exec box/common 100000"), cwd=tmp_path) for host in HOSTS}
    for agent in agents.values():
        agent.wait_for_log("copied")
    run("rm", "-r", files)

    def hot_stacks():
        shell = run("sqlite3", store.database, "SELECT * FROM hot_stacks LIMIT 10")
        assert shell.stderr == ""
        return shell.stdout

    def has_reported(host):
        return store.count("host = ? AND folded LIKE '%;main;in_common;burn;spin'", host) >= 100

    wait_for(lambda: "in_common" in hot_stacks() and all(map(has_reported, HOSTS)), "all hosts")
    assert list(box.iterdir()) == []
    summaries = {host: agent_summary(agent.stop()) for host, agent in agents.items()}
    collector.settle()

    uploads = Counter(collector.uploads())
    assert set(uploads.values()) == {1} and set(ids) <= set(uploads)
    for host, summary in summaries.items():
        assert store.rows("SELECT sampled, lost FROM hosts WHERE host = ?", host) == [
            (store.count("host = ?", host), 0)] == [(summary.samples, summary.lost)]
        assert store.count("host = ? AND folded LIKE ?", host,
                           f"_start;%;main;in_{host};burn;spin") >= 50
    assert store.value("PRAGMA journal_mode") == "wal"


def test_a_second_run_uploads_nothing_that_the_first_did(collector, workload):
    first, second = (agent_summary(collector.profile("--", workload("spin.c"))) for _ in range(2))
    assert first.binary_bytes > 0 and first.batch_bytes > 0
    assert set(Counter(collector.uploads()).values()) == {1}
    assert collector.store.count() == first.samples + second.samples


def test_an_agent_waits_for_a_collector_that_starts_late(start_collector, start, workload):
    # A bound socket that does not listen holds the port, and refuses connections.
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        address = "%s:%d" % placeholder.getsockname()
        agent = start(AGENT, "--collector", address, "-F", 499, "--",
                      "sh", "-c", '"$0"; echo finished >&2', workload("spin.c"))
        agent.wait_for_log("finished")
    collector = start_collector(listen=address)
    summary = agent_summary(agent.wait())
    collector.settle()
    assert collector.store.count() == summary.samples
    assert collector.store.count("folded LIKE '_start;%;main;outer;burn;spin'") >= 100
