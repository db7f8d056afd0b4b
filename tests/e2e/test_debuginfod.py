"""The collector as a client of debuginfod servers, good and bad, and as a server itself."""

import hashlib
import json
import os
import shutil

import pytest

from debug_files import (DIRECT, MockServer, Stripped, described, free_port, is_named, place,
                         request)
from harness import (COLLECTOR, FARSTACK, Store, agent_summary, build_id, farstack, record, run,
                     wait_for)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Stripped(tmp_path_factory.mktemp("app"))


@pytest.fixture
def mock(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(MockServer(*arguments, **options))


@pytest.fixture
def asking(start_collector):
    """asking(*urls) starts a collector that uses those servers."""
    return lambda *urls, flags=(): start_collector(
        *[f"--debuginfod={url}" for url in urls], *flags, env=DIRECT)


def debug_path(app):
    return f"/buildid/{app.id}/debuginfo"


@needs("debuginfod")
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for a network namespace")
def test_debians_debuginfod_supplies_code_and_names(app, start, tmp_path):
    """It cannot be told to listen on loopback alone, so it gets a network of its own."""
    for path in app.program, app.debug:
        place(path, tmp_path / "served" / path.name)
    server = start("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-",
                   "debuginfod", "-vv", "-F", "-p", 8002, "-d", tmp_path / "index",
                   tmp_path / "served")
    server.wait_for_log("started http server")
    inside = ["nsenter", f"--net=/proc/{server.pid}/ns/net"]
    env = DIRECT | {"DEBUGINFOD_URLS": "http://127.0.0.1:8002/"}
    for kind in "debuginfo", "executable":
        wait_for(lambda: run(*inside, "debuginfod-find", kind, app.id, status=None, env=env | {
            "DEBUGINFOD_CACHE_PATH": str(tmp_path / os.urandom(4).hex())}).returncode == 0)

    store = Store(tmp_path / "data")
    run(*inside, FARSTACK, "record", "--data", store.path, "--no-upload", "--", app.program,
        env=env | {"HOME": str(tmp_path / "home")})
    assert described(store) == ("debuginfo", "debuginfod http://127.0.0.1:8002", None)
    assert store.count("folded LIKE '%main;outer;inlined'") > store.count() / 2
    assert not (tmp_path / "home").exists() and not list(store.path.glob("**/.downloads"))


def test_the_executable_is_not_downloaded_when_an_agent_has_it(app, mock, tmp_path):
    server = mock({debug_path(app): app.debug.read_bytes()})
    store = record(tmp_path / "data", "--debuginfod", server.url, "--", app.program, env=DIRECT)
    assert is_named(store)
    assert [path for path in server.asked if app.id in path] == [debug_path(app)]


def test_a_dwz_file_is_downloaded_by_its_build_id(asking, mock, tmp_path):
    common = tmp_path / "build/common.dwz"
    app = Stripped(tmp_path, prepare=lambda full: run(
        "dwz", "-m", common, full, place(full, full.with_name("twin"))))
    collector = asking(mock({debug_path(app): app.debug.read_bytes(),
                             f"/buildid/{build_id(common)}/debuginfo": common.read_bytes()}).url)
    collector.profile("--", app.program)
    assert is_named(collector.store) and described(collector.store)[2] is None


def send_for_ever(handler):
    handler.send_response(200)
    handler.end_headers()
    while not handler.server.closing.is_set():
        handler.wfile.write(bytes(65536))


@pytest.fixture
def bad_servers(app, mock, workload):
    """The URL of each, by what last_error should say of it."""
    other = workload("spin.c")
    return {
        "not found": mock().url,
        "HTTP 403": mock(status=403).url,
        "HTTP 503": mock(status=503).url,
        "timed out": mock(status=None).url,
        "cannot connect": f"http://127.0.0.1:{free_port()}",
        "not an ELF file": mock({debug_path(app): b"<html>Log in</html>"}).url,
        f"its build-id is {build_id(other)}": mock({debug_path(app): other.read_bytes()}).url,
        "has no DWARF": mock({debug_path(app): app.program.read_bytes()}).url,
        "larger than": mock({debug_path(app): send_for_ever}).url,
    }


LIMITS = "--debuginfod-timeout=1s", "--debuginfod-max-size=1M"


def test_each_bad_server_is_blamed_for_what_it_did(app, asking, bad_servers):
    collector = asking(*bad_servers.values(), flags=LIMITS)
    collector.profile("--", app.program)
    state, _, error = described(collector.store)
    assert state == "stripped"
    said = {part.split(": ")[0]: part for part in error.split("; ")}
    for reason, url in bad_servers.items():
        assert reason in said[url]


def test_bad_servers_do_not_hide_a_good_one(app, asking, bad_servers, mock):
    good = mock({debug_path(app): app.debug.read_bytes()})
    collector = asking(*bad_servers.values(), good.url, flags=LIMITS)
    collector.profile("--", app.program)
    assert described(collector.store) == ("debuginfo", f"debuginfod {good.url}", None)
    assert is_named(collector.store)


def test_a_silent_server_holds_up_neither_samples_nor_local_files(app, asking, mock, tmp_path):
    server = mock(status=None)
    collector = asking(server.url, flags=["--debuginfod-timeout=1h", "--debug-dir", tmp_path / "d"])
    agent = run(*collector.agent_argv("--", app.program))
    wait_for(lambda: collector.store.count() == agent_summary(agent).samples and server.asked)
    place(app.debug, tmp_path / "d/layers.debug")
    wait_for(lambda: is_named(collector.store))
    collector.stop()


def test_a_miss_is_retried(app, asking, mock):
    server = mock()
    collector = asking(server.url.replace("//", "//user:secret@"))
    collector.profile("--", app.program)
    assert f"{server.url}: not found" in described(collector.store)[2]
    server.files[debug_path(app)] = app.debug.read_bytes()
    wait_for(lambda: is_named(collector.store))
    assert "secret" not in collector.stderr + str(described(collector.store))


def test_a_bad_url_is_a_usage_error(tmp_path):
    assert "is not a URL" in run(COLLECTOR, "--data", tmp_path, "--debuginfod", "ftp://x",
                                 status=2).stderr


def test_only_real_debug_files_are_served_as_such(app, collector):
    collector.profile("--", app.program)
    url = f"{collector.url}/buildid/{app.id}"
    assert request(f"{url}/executable")[::2] == (200, app.program.read_bytes())
    for path in "debuginfo", "source/etc/passwd", "", "../../lock", "executable/":
        assert request(f"{url}/{path}")[0] == 404
    assert request(f"{collector.url}/buildid/xyz/debuginfo")[0] == 404

    farstack("debuginfo", "add", "--data", collector.store.path, app.debug)
    assert request(f"{url}/debuginfo")[::2] == (200, app.debug.read_bytes())
    status, headers, _ = request(f"{url}/debuginfo", "HEAD")
    assert status == 200
    size = str(app.debug.stat().st_size)
    assert headers["X-DEBUGINFOD-SIZE"] == headers["Content-Length"] == size


@needs("debuginfod-find")
@needs("gdb")
def test_debuginfod_find_and_gdb_work_against_the_collector(app, collector, tmp_path):
    farstack("debuginfo", "add", "--data", collector.store.path, app.program, app.debug)
    env = DIRECT | {"DEBUGINFOD_URLS": collector.url, "DEBUGINFOD_CACHE_PATH": str(tmp_path / "a")}
    for kind, original in ("debuginfo", app.debug), ("executable", app.program):
        with open(run("debuginfod-find", kind, app.id, env=env).stdout.strip(), "rb") as file:
            assert file.read() == original.read_bytes()
    gdb = run("gdb", "-nx", "-batch", "-iex", "set debuginfod enabled on", "-ex", "info line outer",
              app.program, env=env | {"DEBUGINFOD_CACHE_PATH": str(tmp_path / "b")})
    assert "layers.c" in gdb.stdout


def test_an_upload_resumes_and_is_checked(app, collector):
    def put(url, offset, piece):
        status, _, body = request(f"{url}?size={len(data)}&offset={offset}", "PUT", piece)
        return status, json.loads(body)

    data = app.debug.read_bytes()
    url = f"{collector.url}/api/v1/debuginfo/{hashlib.sha256(data).hexdigest()}"
    assert put(url, 0, data[:100]) == (202, {"state": "wanted", "offset": 100})
    assert put(url, 200, data[200:]) == (409, {"state": "wanted", "offset": 100})
    assert put(url, 101, data[100:])[0] == 400
    assert json.loads(request(url)[2])["offset"] == 100
    assert put(url, 100, data[100:]) == (200, {"state": "added", "id": app.id})

    status, answer = put(f"{collector.url}/api/v1/debuginfo/{'0' * 64}", 0, data)
    assert status == 422 and "SHA-256" in answer["error"]
    assert len(list((collector.store.path / "debuginfo").iterdir())) == 1


def test_unfinished_uploads_are_bounded(collector):
    statuses = [request(f"{collector.url}/api/v1/debuginfo/{i:064x}?size=2", "PUT", b"x")[0]
                for i in range(65)]
    assert statuses == [202] * 64 + [503]


def test_web_pages_elsewhere_are_refused(app, collector):
    url = collector.url + debug_path(app)
    assert request(url, headers={"Origin": "http://elsewhere.example"})[0] == 403
    assert request(url, headers={"Host": "rebound.example"})[0] == 403
    assert request(url, headers={"Origin": collector.url})[0] == 404
    assert request(url, headers={"Host": "localhost:1"})[0] == 404
    assert request(url, "DELETE")[0] == 405
    assert (collector.store.path / "http.sock").stat().st_mode & 0o077 == 0
