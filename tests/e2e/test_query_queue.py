"""Queries wait for their turn, and end when their client leaves."""

import http.client
import json
import select
import socket
import ssl
import struct

import pytest

from harness import TIMEOUT_S, wait_for
from test_http import ENDLESS, post, query_processes
from test_security import fetch, keys, made, tls_options  # noqa: F401

MAX_WAITING = 96


def send_sql(cleanup, server, query, headers=None, ca=None):
    """Returns the connection, whose response has not been read."""
    address = server.url.removeprefix("http://")
    client = http.client.HTTPConnection(address, timeout=TIMEOUT_S) if ca is None else (
        http.client.HTTPSConnection(address, timeout=TIMEOUT_S,
                                    context=ssl.create_default_context(cafile=ca)))
    cleanup.callback(client.close)
    client.request("POST", "/api/v1/sql", query, headers or {})
    return client


def wait_for_processes(server, count):
    wait_for(lambda: len(query_processes(server)) == count, f"{count} queries")


def test_slow_sql_holds_up_only_its_own_client(start_collector, cleanup):
    collector = start_collector("--sql-timeout", "5m")
    slow = [send_sql(cleanup, collector, ENDLESS) for _ in range(4)]
    wait_for_processes(collector, 2)
    queued = send_sql(cleanup, collector, "SELECT 1 AS one")
    assert fetch(collector, None, "/api/v1/top")[0] == 200
    other = send_sql(cleanup, collector, "SELECT 2", {"Authorization": "Bearer other"})
    assert other.getresponse().status == 200
    for client in slow:
        client.close()
    assert json.load(queued.getresponse()) == [{"one": 1}]
    wait_for_processes(collector, 0)


@pytest.mark.parametrize("way", ["close", "reset", "close_notify"])
def test_a_query_ends_when_its_tls_client_leaves(start_collector, cleanup, keys, way):  # noqa: F811
    collector = start_collector("--sql-timeout", "5m", *tls_options(keys))
    client = send_sql(cleanup, collector, ENDLESS, ca=keys / "ca.pem")
    wait_for_processes(collector, 1)
    if way == "reset":
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    if way == "close_notify":
        client.sock.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            client.sock.unwrap()
    client.close()
    wait_for_processes(collector, 0)
    assert fetch(collector, keys, "/api/v1/top")[0] == 200


@pytest.mark.parametrize("query, status, body", [
    ("SELECT 1 AS one", 200, b'[{"one": 1}]\n'), ("SELECT absent", 422, b"absent")])
def test_a_client_that_has_only_finished_sending_gets_its_response(start_collector, cleanup, query,
                                                                   status, body):
    collector = start_collector("--sql-timeout", "5m")
    slow = [send_sql(cleanup, collector, ENDLESS) for _ in range(2)]
    wait_for_processes(collector, 2)
    waiting = send_sql(cleanup, collector, query).sock
    waiting.shutdown(socket.SHUT_WR)
    # These bytes come early, while the server finds out whether the client has left.
    response = waiting.recv(1) + waiting.recv(1)
    for client in slow:
        client.close()
    response += waiting.makefile("rb").read()
    assert response.startswith(b"HTTP/1.1 %d " % status)
    assert body in response.partition(b"\r\n\r\n")[2]


def test_a_query_ends_when_such_a_client_leaves(start_collector, cleanup):
    collector = start_collector("--sql-timeout", "5m")
    client = send_sql(cleanup, collector, ENDLESS)
    wait_for_processes(collector, 1)
    client.sock.shutdown(socket.SHUT_WR)
    assert select.select([client.sock], [], [], TIMEOUT_S)[0]
    client.close()
    wait_for_processes(collector, 0)


def test_a_full_queue_refuses_and_those_who_leave_make_room(start_collector, cleanup):
    collector = start_collector("--sql-timeout", "5m")
    running = [send_sql(cleanup, collector, ENDLESS) for _ in range(2)]
    wait_for_processes(collector, 2)
    waiting = [send_sql(cleanup, collector, ENDLESS) for _ in range(MAX_WAITING + 1)]
    (ready,) = select.select([client.sock for client in waiting], [], [], TIMEOUT_S)[0]
    refused = next(client for client in waiting if client.sock is ready).getresponse()
    assert refused.status == 503 and "waiting" in json.load(refused)["error"]
    assert fetch(collector, None, "/api/v1/top")[0] == 200
    for client in waiting + running:
        client.close()
    wait_for(lambda: post(collector, "SELECT 1")[0] == 200, "room in the queue")
    wait_for_processes(collector, 0)
