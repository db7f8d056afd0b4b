"""TLS, client certificates and tokens, on both of the collector's ports."""

import base64
import http.client
import shutil
import signal
import socket
import ssl

import pytest

from harness import AGENT, COLLECTOR, ROOT, TIMEOUT_S, agent_summary, build_id, farstack, run
from wire import REFUSED, STORED, Connection, Message, simple_batch

MAKE_CREDENTIALS = ROOT / "deploy/make-credentials"
ROLES = "agent", "read", "upload", "admin"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two unrelated sets of credentials."""
    top = tmp_path_factory.mktemp("credentials")
    for name in "ours", "theirs":
        run(MAKE_CREDENTIALS, top / name, "--collector", "127.0.0.1", "--agent", "web-1")
    return top


@pytest.fixture
def keys(made, tmp_path):
    return shutil.copytree(made / "ours", tmp_path / "keys")


def tls_options(keys, stem="collector"):
    return "--tls-cert", keys / f"{stem}.pem", "--tls-key", keys / f"{stem}.key"


def token(keys, role):
    return (keys / f"{role}.token").read_text().strip()


def bearer(keys, role):
    return {"Authorization": f"Bearer {token(keys, role)}"}


@pytest.fixture
def secured(start_collector, keys):
    """TLS and tokens."""
    return start_collector(*tls_options(keys), "--tokens", keys / "tokens")


@pytest.fixture
def certifying(start_collector, keys):
    """TLS and client certificates."""
    return start_collector(*tls_options(keys), "--tls-client-ca", keys / "ca.pem")


def fetch(collector, keys, path, headers=None, method="GET", body=None):
    """(status, body), over TLS unless keys is None."""
    address = collector.url.removeprefix("http://")
    client = http.client.HTTPConnection(address, timeout=TIMEOUT_S) if keys is None else (
        http.client.HTTPSConnection(address, timeout=TIMEOUT_S,
                                    context=ssl.create_default_context(cafile=keys / "ca.pem")))
    try:
        client.request(method, path, body, headers or {})
        response = client.getresponse()
        return response.status, response.read()
    finally:
        client.close()


def server_options(collector, keys, role):
    return ("--server", collector.url.replace("http:", "https:"), "--tls-ca", keys / "ca.pem",
            "--token-file", keys / f"{role}.token")


def connect_tls(collector, keys, certificate=None, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context(cafile=keys / "ca.pem")
    context.maximum_version = version
    if certificate:
        context.load_cert_chain(keys / f"{certificate}.pem", keys / f"{certificate}.key")
    return Connection(collector.address, context)


def reload(collector, pattern):
    collector.send_signal(signal.SIGHUP)
    collector.wait_for_log(pattern)


def test_samples_and_binaries_travel_over_tls(start_collector, keys, workload):
    collector = start_collector(*tls_options(keys), "--tokens", keys / "tokens", "--tls-client-ca",
                                keys / "ca.pem", "--log-level", "debug")
    program = workload("spin.c")
    agent = collector.profile("--tls-ca", keys / "ca.pem", *tls_options(keys, "agents/web-1"),
                              "--host", "web-1", "--token-file", keys / "agent.token",
                              "--duration", "1s", "--", program)
    assert collector.store.count() == agent_summary(agent).samples > 0
    assert fetch(collector, keys, f"/buildid/{build_id(program)}/executable",
                 bearer(keys, "read")) == (200, program.read_bytes())
    assert not any(token(keys, role) in collector.stderr + agent.stderr for role in ROLES)


@pytest.mark.parametrize("options, agent_says, collector_says", [
    ("", "TLS is required", "TLS is required"),
    ("--tls", "certificate is not accepted.*--tls-ca", "unknown ca"),
    ("--tls-ca theirs/ca.pem", "certificate is not accepted.*--tls-ca", "unknown ca"),
    ("--tls-ca ours/ca.pem --collector localhost:PORT", "hostname mismatch", "bad certificate"),
    ("--tls-ca ours/ca.pem", "token with the role agent is required", None),
    ("--tls-ca ours/ca.pem --token-file theirs/agent.token", "unknown or revoked", None),
    ("--tls-ca ours/ca.pem --token-file ours/read.token", "role read; this needs agent", None),
])
def test_both_sides_say_why_an_agent_is_refused(secured, start, made, options, agent_says,
                                                collector_says):
    words = options.replace("PORT", secured.address.split(":")[1]).split()
    start(*secured.agent_argv(*words, "--", "sleep", "60"), cwd=made).wait_for_log(agent_says)
    secured.wait_for_log(collector_says or agent_says)
    assert secured.store.rows("SELECT * FROM hosts") == []


@pytest.mark.parametrize("stem, host, cause", [
    (None, "web-1", "client certificate is required"),
    ("theirs/agents/web-1", "web-1", "not valid under --tls-client-ca"),
    ("ours/collector", "127.0.0.1", "not valid under --tls-client-ca.*purpose"),
    ("ours/agents/web-1", "web-2", "not for the host name 'web-2'"),
])
def test_a_client_certificate_must_fit(certifying, start, made, stem, host, cause):
    start(*certifying.agent_argv("--tls-ca", made / "ours/ca.pem", "--host", host,
                                 *(tls_options(made, stem) if stem else ()),
                                 "--", "sleep", "60")).wait_for_log(cause)
    certifying.wait_for_log(cause)


def test_an_agent_with_tls_does_not_fall_back(collector, start):
    start(*collector.agent_argv("--tls", "--", "sleep", "60")).wait_for_log("does not speak TLS")
    collector.wait_for_log("it speaks TLS, but this collector has no --tls-cert")


def test_an_absent_collector_is_not_blamed_on_tls(start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        start(AGENT, "--collector", "%s:%d" % unused.getsockname(), "--tls", "--", "sleep",
              "60").wait_for_log("Connection refused")


def test_a_certificate_binds_the_host_of_every_batch(certifying, keys):
    with connect_tls(certifying, keys, "agents/web-1") as connection:
        assert connection.greet("web-1").submit(simple_batch(host="web-1")) == STORED
        assert connection.submit(simple_batch(host="web-2")) == REFUSED
        assert "binds 'web-1'" in connection.expect(Message.GOODBYE)["reason"]
    assert certifying.store.column("SELECT host FROM hosts") == ["web-1"]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_flood_of_large_frames_gets_through_tls(certifying, keys, version):
    with connect_tls(certifying, keys, "agents/web-1", version) as connection:
        connection.greet("web-1")
        for size in [0, 70_000, 3_000_000, 0] * 10:
            connection.send(Message.BATCH, simple_batch(host="web-1").message(pad=bytes(size)))
        for _ in range(40):
            assert connection.expect(Message.ACK)["status"] == STORED


def test_a_refused_agent_keeps_its_batches(secured, start, keys, workload):
    (keys / "late.token").write_text("a-token-that-is-listed-later\n")
    agent = start(*secured.agent_argv("--tls-ca", keys / "ca.pem", "--token-file",
                                      keys / "late.token", "--duration", "1s", "--",
                                      workload("spin.c")))
    agent.wait_for_log("unknown or revoked")
    (keys / "tokens").write_text("late agent a-token-that-is-listed-later\n")
    reload(secured, "reloaded the tokens")
    summary = agent_summary(agent.wait())
    secured.settle()
    assert secured.store.count() == summary.samples > 0 == summary.lost


def test_revoking_a_token_closes_only_its_connections(secured, keys):
    with connect_tls(secured, keys) as revoked, connect_tls(secured, keys) as kept:
        revoked.greet("one", token=token(keys, "agent"))
        kept.greet("two", token=token(keys, "admin"))
        (keys / "tokens").write_text(f"root admin {token(keys, 'admin')}\n")
        reload(secured, "reloaded the tokens")
        assert "revoked" in revoked.expect(Message.GOODBYE)["reason"]
        assert kept.submit(simple_batch(host="two")) == STORED
    assert fetch(secured, keys, "/buildid/00/executable", bearer(keys, "read"))[0] == 401


def test_broken_files_keep_the_old_ones_and_good_ones_replace_them(secured, keys, made):
    (keys / "tokens").write_text("# new\nsomebody a-misplaced-secret read\n")
    shutil.copy(made / "theirs/collector.pem", keys)
    reload(secured, "tokens line 2: .*keeping the old tokens")
    assert "not the key of the certificate" in secured.stderr
    assert "a-misplaced-secret" not in secured.stderr
    assert fetch(secured, keys, "/buildid/00/executable", bearer(keys, "read"))[0] == 404

    shutil.copy(made / "theirs/collector.key", keys)
    reload(secured, "reloaded the certificates")
    assert fetch(secured, made / "theirs", "/healthz")[0] == 200
    with connect_tls(secured, made / "theirs") as connection:
        connection.greet(token=token(keys, "agent"))


def test_replacing_the_client_ca_closes_its_connections(certifying, keys, made):
    with connect_tls(certifying, keys, "agents/web-1") as connection:
        connection.greet("web-1")
        shutil.copy(made / "theirs/ca.pem", keys)
        reload(certifying, "reloaded the certificates")
        assert "not valid" in connection.expect(Message.GOODBYE)["reason"]


def test_http_routes_need_their_roles(secured, keys):
    for path, role, status in (("/buildid/00/executable", "read", 404), ("/metrics", "read", 200),
                               ("/api/v1/debuginfo/" + "0" * 64, "upload", 200)):
        assert fetch(secured, keys, path)[0] == 401
        for other in ROLES:
            expected = status if other in (role, "admin") else 403
            assert fetch(secured, keys, path, bearer(keys, other))[0] == expected
        for pair in f"anyone:{token(keys, role)}", f"{token(keys, role)}:":
            basic = {"Authorization": "basic " + base64.b64encode(pair.encode()).decode()}
            assert fetch(secured, keys, path, basic)[0] == status
        for bad in "", "Bearer", "Bearer ", "Basic !", "Basic Og==", "Bearer " + "0" * 64:
            assert fetch(secured, keys, path, {"Authorization": bad})[0] == 401
    assert fetch(secured, keys, "/healthz") == (200, b"ok\n")


def test_plain_http_is_told_to_use_tls(secured, workload):
    result = farstack("debuginfo", "add", "--server", secured.url, workload("spin.c"), status=1)
    assert "use https://" in result.stderr
    secured.wait_for_log("plain HTTP where TLS is required")


def test_loopback_without_tokens_refuses_web_pages(collector):
    for headers in {"Origin": "http://example.org"}, {"Host": "example.org"}:
        assert fetch(collector, None, "/buildid/00/executable", headers)[0] == 403


def test_the_cli_shows_its_token_and_the_owner_needs_none(secured, keys, workload):
    add = "debuginfo", "add", workload("spin.c")
    refused = farstack(*add, *server_options(secured, keys, "read"), status=1)
    assert "role read; this needs upload" in refused.stderr
    assert "--tls-ca" in farstack(*add, *server_options(secured, keys, "read")[:2], status=1).stderr
    assert farstack(*add, *server_options(secured, keys, "upload")).stdout.startswith("added")
    assert farstack(*add, "--data", secured.store.path).stdout.startswith("held")


def test_sql_needs_the_read_role(secured, keys):
    query = "sql", "--format", "csv", "SELECT 6 * 7 AS answer"
    assert farstack(*query, *server_options(secured, keys, "read")).stdout.split() == [
        "answer", "42"]
    assert "needs read" in farstack(*query, *server_options(secured, keys, "agent"),
                                    status=1).stderr


def test_debuginfod_clients_give_the_token_in_the_url(start_collector, keys, workload, tmp_path):
    collector, program = start_collector("--tokens", keys / "tokens"), workload("spin.c")
    farstack("debuginfo", "add", "--data", collector.store.path, program)
    found = run("debuginfod-find", "executable", build_id(program), env={
        "DEBUGINFOD_URLS": collector.url.replace("//", f"//me:{token(keys, 'read')}@"),
        "DEBUGINFOD_CACHE_PATH": str(tmp_path / "cache")})
    run("cmp", found.stdout.strip(), program)


@pytest.mark.parametrize("port, options, missing", [
    ("--listen", "", "--tls-cert, --tls-key and --tokens"),
    ("--listen", "--tokens tokens", "--tls-cert and --tls-key"),
    ("--listen", "--tls-cert collector.pem --tls-key collector.key", "--tokens"),
    ("--http", "--tls-cert collector.pem --tls-key collector.key --tls-client-ca ca.pem",
     "--tokens"),
])
def test_beyond_loopback_takes_tls_and_authentication(keys, port, options, missing):
    result = run(COLLECTOR, "--data", "data", "--listen", "127.0.0.1:0", port, "0.0.0.0:0",
                 *options.split(), cwd=keys, status=2)
    assert f"give {missing}, or --insecure" in result.stderr


@pytest.mark.parametrize("options, cause", [
    ("--tls-cert collector.pem", "go together"),
    ("--tls-cert tokens --tls-key collector.key", "tokens is not a usable PEM certificate"),
    ("--tls-cert collector.pem --tls-key absent", "absent: No such file"),
    ("--tls-cert collector.pem --tls-key ca.key", "not the key of the certificate"),
])
def test_unusable_files_stop_the_start(keys, options, cause):
    for argv in (COLLECTOR, "--data", "data"), (AGENT, "--import", "/dev/null"):
        assert cause in run(*argv, *options.split(), cwd=keys, status=2).stderr


def test_making_credentials_again_keeps_the_ca_and_the_tokens(keys):
    before = {path: path.read_bytes() for path in keys.iterdir() if path.is_file()}
    run(MAKE_CREDENTIALS, keys, "--agent", "db-1.example.org")
    assert before == {path: path.read_bytes() for path in before}
    run("openssl", "verify", "-x509_strict", "-CAfile", keys / "ca.pem", "-purpose", "sslclient",
        "-verify_hostname", "db-1.example.org", keys / "agents/db-1.example.org.pem")
    assert all(path.stat().st_mode & 0o077 == 0 for path in keys.rglob("*")
               if path.suffix != ".pem")
    result = run(MAKE_CREDENTIALS, keys, "--collector", "a:1", status=2)
    assert "leave out any port" in result.stderr


def test_refusals_on_the_agents_port_do_not_flood_the_log(collector):
    for _ in range(30):
        with Connection(collector.address) as stranger:
            stranger.send(Message.HELLO, {"host": ""})
            stranger.read_to_end()
    assert collector.stderr.count("has no host name") == 20
    assert collector.stderr.count("too many refusals on the agents' port") == 1
