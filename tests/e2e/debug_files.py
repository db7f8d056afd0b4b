"""Programs whose debuginfo is apart from them, and debuginfod servers that hold it."""

import http.server
import shutil
import socket
import threading
import urllib.error
import urllib.request

from harness import WORKLOADS, build_id, compile_program, run

NAMED = "folded LIKE '_start;%;main;outer;inlined'"
DIRECT = {"no_proxy": "127.0.0.1"}


class Stripped:
    """layers.c as a stripped `program`, with its `debug` file and the `full` one elsewhere."""

    def __init__(self, directory, *flags, link=False, prepare=lambda full: None):
        for name in "host", "build":
            (directory / name).mkdir(parents=True)
        self.program = directory / "host/layers"
        self.full = compile_program(WORKLOADS / "layers.c", directory / "build/layers", *flags)
        prepare(self.full)
        self.debug = directory / "build/layers.debug"
        run("objcopy", "--only-keep-debug", self.full, self.debug)
        run("objcopy", "--strip-all", *[f"--add-gnu-debuglink={self.debug}"] * link, self.full,
            self.program)

    @property
    def id(self):
        return build_id(self.full)


def place(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, target)


def described(store, name="layers"):
    """The binary's state, origin and last error."""
    (row,) = store.rows("SELECT state, origin, last_error FROM binaries WHERE name = ?", name)
    return row


def is_named(store):
    return store.count(NAMED) > store.count("comm = 'layers'") / 2


def request(url, method="GET", body=None, headers=None):
    """The status, the headers and the body."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(url, body, headers or {}, method=method))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class MockServer(http.server.ThreadingHTTPServer):
    """Answers each path in `files` with its bytes, or calls it, and all others with `status`."""

    def __init__(self, files=None, status=404):
        super().__init__(("127.0.0.1", 0), MockHandler)
        self.files, self.status, self.asked = files or {}, status, []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """The collector hangs up on a server that it has had enough of."""


class MockHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        answer = self.server.files.get(self.path)
        if callable(answer):
            answer(self)
        elif answer is not None:
            self.send_response(200)
            self.send_header("Content-Length", len(answer))
            self.end_headers()
            self.wfile.write(answer)
        elif self.server.status:
            self.send_error(self.server.status)
        else:
            self.server.closing.wait()

    def log_message(self, *_):
        pass
