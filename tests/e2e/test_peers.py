"""Several collectors behind one name: how agents choose among them, and how they share files."""

import re
import shutil
import signal

import pytest

from debug_files import DIRECT, Stripped, described, free_port, is_named
from harness import (AGENT, COLLECTOR, FARSTACK, ROOT, Collector, Store, agent_summary, farstack,
                     needs_root, run, wait_for)
from spool_files import batch_files

NAME = "collectors.test"


class Fleet:
    """Runs programs for which NAME has the addresses 127.0.0.N that `publish` was last given."""

    def __init__(self, directory, start):
        self.directory, self.start = directory, start
        self.port, self.http_port = free_port(), free_port()
        (directory / "host.conf").write_text("multi on\n")
        self.inside = ["unshare", "--mount", "sh", "-ec",
                       'mount --bind "$0/hosts" /etc/hosts; exec "$@"', directory]
        self.env = {"RESOLV_HOST_CONF": str(directory / "host.conf")}

    def publish(self, *numbers):
        (self.directory / "hosts").write_text("".join(f"127.0.0.{n} {NAME}\n" for n in numbers))

    def collector(self, number, *arguments, data=None):
        store = Store(self.directory / f"data-{data or number}")
        process = self.start(*self.inside, COLLECTOR, "--data", store.path, "--workers=1",
                             f"--listen=127.0.0.{number}:{self.port}",
                             f"--http=127.0.0.{number}:{self.http_port}", *arguments, env=self.env)
        process.wait_for_log("listening for agents")
        process.store = store
        return process

    def agent(self, *arguments):
        return self.start(*self.inside, AGENT, f"--collector={NAME}:{self.port}", "-F", 199,
                          *arguments, env=self.env)


@pytest.fixture
def fleet(tmp_path, start):
    return Fleet(tmp_path, start)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Stripped(tmp_path_factory.mktemp("app"))


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    run(ROOT / "deploy/make-credentials", directory, "--collector", NAME)
    return directory


def as_peer(fleet, keys, role="read"):
    return [f"--tls-cert={keys}/collector.pem", f"--tls-key={keys}/collector.key",
            f"--tokens={keys}/tokens", f"--peers=https://{NAME}:{fleet.http_port}",
            f"--peers-ca={keys}/ca.pem", f"--peers-token-file={keys}/{role}.token"]


def settle(collector):
    farstack("status", "--data", collector.store.path, "--wait")
    return collector.store


def profile(collector, program, *arguments):
    run(AGENT, f"--collector=unix:{collector.store.path}/agent.sock", "-F", 499, *arguments,
        "--", program)
    return settle(collector)


def add(collector, path):
    farstack("debuginfo", "add", "--data", collector.store.path, path)


def hosts_of(collector):
    return set(settle(collector).column("SELECT host FROM hosts"))


def endless(workload):
    return "--flush-interval=1s", "--no-upload", "--", workload("spin.c"), 1000000


@needs_root
def test_hosts_spread_over_the_addresses_and_skip_a_dead_one(fleet, workload):
    fleet.publish(2, 3, 4)
    collectors = fleet.collector(2), fleet.collector(3)
    names = {f"web-{i}" for i in range(16)}
    for agent in [fleet.agent("--host", name, "--no-upload", "--", workload("spin.c"), 20)
                  for name in names]:
        agent.wait()
    first, second = map(hosts_of, collectors)
    assert first and second and first | second == names and not first & second


@needs_root
def test_an_agent_moves_when_the_name_gains_a_collector_that_it_prefers(fleet, workload):
    fleet.publish(2, 3)
    collectors = {number: fleet.collector(number) for number in (2, 3)}
    fleet.agent("--host=web", "--no-upload", "--", workload("spin.c"), 50).wait()
    other, preferred = sorted(collectors, key=lambda number: len(hosts_of(collectors[number])))
    before = collectors[preferred].store.count()

    fleet.publish(other)
    agent = fleet.agent("--host=web", *endless(workload))
    wait_for(collectors[other].store.count, "samples at the only collector")
    fleet.publish(2, 3)
    wait_for(lambda: collectors[preferred].store.count() > before, "the move")
    summary = agent_summary(agent.stop())
    assert sum(settle(each).count() for each in collectors.values()) == before + summary.samples


@needs_root
def test_unanswered_batches_find_their_database_at_a_new_address(fleet, workload, tmp_path):
    fleet.publish(2)
    first, second = fleet.collector(2), fleet.collector(3)
    spool = tmp_path / "spool"
    agent = fleet.agent("--spool", spool, *endless(workload))
    wait_for(first.store.count, "samples")
    first.send_signal(signal.SIGSTOP)
    wait_for(lambda: len(batch_files(spool)) >= 2, "unanswered batches")
    stranded = batch_files(spool)[0]
    fleet.publish(3)
    first.kill()
    wait_for(second.store.count, "the failover")
    assert stranded.exists()

    first = fleet.collector(4, data=2)
    fleet.publish(3, 4, 5)
    wait_for(lambda: not stranded.exists(), "the stranded batch to be answered")
    summary = agent_summary(agent.stop())
    assert (settle(first).count() + settle(second).count(), 0) == (summary.samples, summary.lost)


@needs_root
def test_a_file_added_to_one_peer_serves_the_others(fleet, keys, app):
    fleet.publish(2, 3, 4, 5)
    early, holder, late = (fleet.collector(n, *as_peer(fleet, keys)) for n in (2, 3, 4))
    assert "not found" in described(profile(early, app.program))[2]
    add(holder, app.debug)
    wait_for(lambda: is_named(early.store), "the names")
    assert described(early.store) == ("debuginfo", f"peer 127.0.0.3:{fleet.http_port}", None)

    # The code comes from one peer's agent, in time for unwinding.
    assert is_named(profile(late, app.program, "--no-upload"))
    assert holder.store.count() == 0 and "downloaded" not in holder.stderr
    assert early.stderr.count("cannot use the peer at 127.0.0.5") == 1


@needs_root
def test_an_agents_file_gains_no_rank_through_a_peer(fleet, keys, app, tmp_path):
    fleet.publish(2, 3)
    first, second = (fleet.collector(n, *as_peer(fleet, keys)) for n in (2, 3))
    profile(first, app.full)
    assert is_named(profile(second, app.program, "--no-upload"))
    assert described(settle(first))[1].startswith("agent")
    add(first, app.debug)
    wait_for(lambda: second.stderr.count(f"downloaded /buildid/{app.id}/names") == 2,
             "the operator's file")


@needs_root
def test_a_token_of_the_wrong_role_is_reported(fleet, keys):
    fleet.publish(2)
    fleet.collector(2, *as_peer(fleet, keys, "agent")).wait_for_log("HTTP 403.*--peers-token-file")


def test_two_collectors_can_be_each_others_debuginfod_server(app, cleanup, tmp_path):
    ports = free_port(), free_port()
    first, second = (cleanup.enter_context(Collector(
        tmp_path / str(ours), f"--http=127.0.0.1:{ours}",
        f"--debuginfod=http://127.0.0.1:{theirs}", env=DIRECT))
        for ours, theirs in (ports, ports[::-1]))
    profile(first, app.full)
    assert is_named(profile(second, app.program, "--no-upload"))
    # The agent's own file must not come back as a server's.
    first.send_signal(signal.SIGHUP)
    first.wait_for_log("searching again")
    assert described(settle(first))[1].startswith("agent")
    assert f"downloaded {app.id}" not in first.stderr


@pytest.mark.parametrize("arguments, message", [
    (["--peers=collectors:7421"], "such as https://"),
    (["--peers=http://localhost/path"], "such as https://"),
    (["--peers=http://localhost", "--peers-ca=ca.pem"], "needs an https://"),
    (["--peers=https://localhost", "--peers-token-file=absent"], "absent"),
    (["--peers-ca=ca.pem"], "need --peers"),
])
def test_wrong_settings_for_peers_are_explained(arguments, message, tmp_path):
    result = run(COLLECTOR, "--data", tmp_path, *arguments, status=None, cwd=tmp_path)
    assert result.returncode != 0 and message in result.stderr


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl")
def test_the_manifests_build_and_use_only_options_that_exist():
    manifests = run("kubectl", "kustomize", ROOT / "deploy/kubernetes-clickhouse").stdout
    programs = {"DaemonSet": [AGENT], "StatefulSet": [COLLECTOR], "Deployment": [FARSTACK, "serve"]}
    for kind, program in programs.items():
        (document,) = [each for each in manifests.split("---\n") if f"\nkind: {kind}\n" in each]
        options = set(re.findall(r"- (--[a-z-]+)=", document))
        assert options and options <= set(re.findall(r"--[a-z-]+", run(*program, "--help").stdout))
        assert "image: registry.example.org/" in document
