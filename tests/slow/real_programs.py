"""The programs of the stage `stacks`: those of the benchmark, and four more of the same form."""

import contextlib
import functools
import json
import socket
from collections.abc import Iterator
from pathlib import Path

import workloads
from bench import Bench
from harness import WORKLOADS, Process, run
from oracle import repeated
from workloads import Workload

NGINX_CONFIG = """
daemon off;
pid nginx.pid;
error_log stderr notice;
worker_processes 2;
events {}
http {
    access_log access.log;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    keepalive_requests 20;
    gzip on;
    gzip_types *;
    server {
        listen 127.0.0.1:PORT ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        ssl_session_tickets off;
        location ~ ^/(\\w+)$ { proxy_pass http://unix:DIRECTORY/socket:/$1.json; }
    }
    server {
        listen unix:DIRECTORY/socket;
        root .;
    }
}
"""


@contextlib.contextmanager
def _loaded_by_wrk(server: Process, url: str) -> Iterator[Workload]:
    with contextlib.ExitStack() as stack:
        yield Workload(server.pid, lambda: stack.enter_context(Process(
            "wrk", "--threads", 1, "--connections", 8, "--duration", "1h",
            "--header", "Accept-Encoding: gzip", url)))
    assert server.returncode is None, server


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def _nginx(bench: Bench) -> Iterator[Workload]:
    """It terminates TLS, and compresses what it gets from a second server as a proxy."""
    with bench.directory() as directory:
        port, config = _free_port(), directory / "nginx.conf"
        config.write_text(
            NGINX_CONFIG.replace("PORT", str(port)).replace("DIRECTORY", str(directory)))
        (directory / "items.json").write_text(
            json.dumps([{"id": number, "price": number ** 3 % 997} for number in range(300)]))
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost",
            "-keyout", "key.pem", "-out", "certificate.pem", cwd=directory)
        with Process("/usr/sbin/nginx", "-e", "stderr", "-p", directory, "-c", config) as server:
            server.wait_for_log(r"(?s)start worker process \d+.*start worker process \d+")
            with _loaded_by_wrk(server, f"https://127.0.0.1:{port}/items") as workload:
                yield workload


@contextlib.contextmanager
def _compiled_server(source: Path, compiler: list[str], bench: Bench) -> Iterator[Workload]:
    with bench.directory() as directory:
        run(*compiler, "-o", directory / "server", source)
        with Process(directory / "server") as server:
            address = server.wait_for_log(r"listening on (\S+)\n")[1]
            with _loaded_by_wrk(server, f"http://{address}/orders?customer=7") as workload:
                yield workload


@contextlib.contextmanager
def _ffmpeg(bench: Bench) -> Iterator[Workload]:
    """It decodes H.264 and AAC, scales and resamples, and encodes them again."""
    ffmpeg = ["ffmpeg", "-nostdin", "-loglevel", "error"]
    with bench.directory() as directory:
        run(*ffmpeg, "-f", "lavfi", "-i", "testsrc2=size=640x360", "-f", "lavfi", "-i", "sine",
            "-t", 2, "-c:v", "libx264", "-preset", "veryfast", directory / "clip.mp4")
        with repeated(*ffmpeg, "-stream_loop", 5, "-i", directory / "clip.mp4", "-s", "854x480",
                      "-ar", 48000, "-c:v", "libx264", "-c:a", "aac", "-f", "null", "-") as loop:
            yield Workload(*loop)


PROGRAMS = {
    "python3": functools.partial(workloads.started, name="python"),
    "redis": functools.partial(workloads.started, name="redis"),
    "nginx": _nginx,
    "postgres": functools.partial(workloads.started, name="postgres"),
    "g++": functools.partial(workloads.started, name="g++"),
    "go": functools.partial(_compiled_server, WORKLOADS / "server.go", ["go", "build"]),
    "rust": functools.partial(_compiled_server, WORKLOADS / "server.rs",
                              ["rustc", "--edition=2021", "-O"]),
    "ffmpeg": _ffmpeg,
}
