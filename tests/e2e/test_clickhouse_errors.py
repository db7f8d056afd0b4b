"""A query is repeated after the transient error that old ClickHouse servers give between shards."""

import http.server
import threading

import pytest

from harness import farstack

UNEXPECTED_PACKET = b"Code: 101, DB::Exception: Unexpected packet Data received from client"
SYNTAX_ERROR = b"Code: 62, DB::Exception: Syntax error"


class Server(http.server.BaseHTTPRequestHandler):
    """Fails each request with the next of the server's errors."""

    def do_POST(self):
        self.server.queries.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(500)
        self.end_headers()
        self.wfile.write(self.server.errors[len(self.server.queries) - 1])

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("errors, shown", [
    ([SYNTAX_ERROR], "Syntax error"),
    ([UNEXPECTED_PACKET, SYNTAX_ERROR], "Syntax error"),
    ([UNEXPECTED_PACKET] * 3, "Unexpected packet"),
])
def test_only_an_unexpected_packet_is_retried(cleanup, errors, shown):
    server = cleanup.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Server))
    server.errors, server.queries = errors, []
    threading.Thread(target=server.serve_forever, args=[0.02]).start()
    cleanup.callback(server.shutdown)

    url = f"http://127.0.0.1:{server.server_port}"
    assert shown in farstack("top", "--clickhouse", url, status=1).stderr
    assert server.queries == server.queries[:1] * len(errors)
