"""Agents that go on sending while a test looks at the page, and a proxy that adds a path prefix."""

import http.server
import os
import threading
import time

import wire
from debug_files import request
from mixed_stacks import batch_of, send

BUCKET_S = 10


class SteadyAgents:
    """One run for each host. Like a real agent's, their latest batch ends within a bucket."""

    def __init__(self, collector, make_batch, hosts):
        """make_batch(host, start=..., seconds=...) gives each batch."""
        self._collector, self._make_batch = collector, make_batch
        self._runs = {host: os.urandom(16) for host in hosts}
        self._sequence, self._end = 0, int(time.time()) - 2 * BUCKET_S
        self.send(BUCKET_S)
        self.send()

    @property
    def open_bucket(self):
        return self._end // BUCKET_S * BUCKET_S

    def send(self, least_seconds=1):
        """Adds samples to the open bucket, and covers the time up to now."""
        start, end = self._end, max(self._end + least_seconds, int(time.time()))
        self._end = end + (end % BUCKET_S == 0)
        self._sequence += 1
        with wire.Connection(self._collector.address) as agent:
            agent.greet()
            for host, run in self._runs.items():
                batch = self._make_batch(host, start=start, seconds=self._end - start)
                batch.run, batch.sequence = run, self._sequence
                assert agent.submit(batch) == wire.STORED


def send_late(collector, stacks, host, start):
    """Adds samples of another process to a past bucket."""
    send(collector, batch_of(stacks, host, start=start, seconds=BUCKET_S, processes=[
        [int.from_bytes(os.urandom(3), "big") + 100, 1, "late", "", "", "", "", []]]))


class PrefixProxy(http.server.ThreadingHTTPServer):
    """Serves a collector's page at `url`, and notes in `strays` what is asked outside of that."""

    PREFIX = "/tools/profiler/"

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            prefix = self.server.PREFIX
            if not self.path.startswith(prefix):
                self.server.strays.append(self.path)
                self.send_error(404)
                return
            status, headers, body = request(f"{self.server.target}/{self.path[len(prefix):]}")
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.target, self.strays = target, []
        self.url = f"http://127.0.0.1:{self.server_port}{self.PREFIX}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
