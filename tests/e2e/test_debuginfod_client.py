"""What the collector's debuginfod client supports of HTTP: redirects, headers, proxies and more."""

import base64
import gzip

import pytest

from debug_files import DIRECT, MockServer, Stripped, described, is_named, place


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return Stripped(tmp_path_factory.mktemp("app"))


@pytest.fixture
def path(app):
    return f"/buildid/{app.id}/debuginfo"


@pytest.fixture
def mock(cleanup):
    return lambda files: cleanup.enter_context(MockServer(files))


@pytest.fixture
def profile_with(app, start_collector):
    """profile_with(*urls) profiles the stripped program with those servers. Returns the store."""
    def profile(*urls, env=None):
        collector = start_collector(*[f"--debuginfod={url}" for url in urls],
                                    "--debuginfod-max-size=1M", env=DIRECT | (env or {}))
        collector.profile("--", app.program)
        return collector.store
    return profile


def respond(status, headers, body=b"", seen=None):
    """Returns a handler for MockServer, which appends each request's headers to `seen`."""
    def handle(handler):
        if seen is not None:
            seen.append(handler.headers)
        handler.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(body)
    return handle


def test_a_directory_serves_as_a_file_url(app, path, profile_with, tmp_path):
    empty, full = f"file://{tmp_path}/empty", f"file://{tmp_path}/full"
    place(app.debug, tmp_path / f"full{path}")
    assert described(profile_with(empty, full)) == ("debuginfo", f"debuginfod {full}", None)


def test_a_redirect_is_followed_without_the_credentials(app, path, mock, profile_with, tmp_path):
    (tmp_path / "headers").write_text("\nAuthorization: Bearer secret\nnot a header\nX-Team: a\n")
    first, second = [], []
    storage = mock({"/blob": respond(200, {}, app.debug.read_bytes(), second)})
    server = mock({path: respond(302, {"Location": f"{storage.url}/blob"}, b"moved", first)})
    assert is_named(profile_with(server.url,
                                 env={"DEBUGINFOD_HEADERS_FILE": str(tmp_path / "headers")}))
    assert (first[0]["Authorization"], first[0]["X-Team"]) == ("Bearer secret", "a")
    assert first[0]["X-DEBUGINFOD-MAXSIZE"] == str(1 << 20)
    assert "Authorization" not in second[0]


def test_a_password_in_the_url_is_sent(app, path, mock, profile_with):
    seen = []
    server = mock({path: respond(200, {}, app.debug.read_bytes(), seen)})
    assert is_named(profile_with(server.url.replace("//", "//me:secret@")))
    assert seen[0]["Authorization"] == "Basic " + base64.b64encode(b"me:secret").decode()


def test_a_proxy_is_used(app, path, mock, profile_with):
    server = mock({})
    proxy = mock({server.url + path: app.debug.read_bytes()})
    assert is_named(profile_with(server.url, env={"http_proxy": proxy.url, "no_proxy": "other",
                                                  "NO_PROXY": "other"}))
    assert not server.asked


def test_a_compressed_response_is_decoded(app, path, mock, profile_with):
    body = gzip.compress(app.debug.read_bytes())
    server = mock({path: respond(200, {"Content-Encoding": "gzip"}, body)})
    assert is_named(profile_with(server.url))


def reasons(store):
    """Returns what last_error says about each source, keyed by the source's URL."""
    return dict(part.partition(": ")[::2] for part in described(store)[2].split("; "))


def test_bad_responses_are_refused(app, path, mock, profile_with, tmp_path):
    stated = mock({path: respond(200, {"Content-Length": 2 << 20}, bytes(2 << 20))})
    inflated = mock({path: respond(200, {"Content-Encoding": "gzip"},
                                   gzip.compress(bytes(2 << 20)))})
    local = mock({path: respond(302, {"Location": f"file://{app.debug}"})})
    empty = f"file://{tmp_path}/empty"
    store = profile_with(stated.url, inflated.url, local.url, empty)
    said = reasons(store)
    assert described(store)[0] == "stripped"
    assert "larger than" in said[stated.url] and "larger than" in said[inflated.url]
    assert local.url in said and said[empty] == "not found"


def test_a_truncated_response_is_not_reported_as_a_missing_file(path, mock, profile_with):
    server = mock({path: respond(200, {"Content-Length": 1000}, bytes(10))})
    assert "not found" not in reasons(profile_with(server.url))[server.url]
