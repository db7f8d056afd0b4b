"""Real ClickHouse servers on loopback: one alone, or the shards of a cluster."""

import graphlib
import http.client
import http.server
import json
import os
import re
import shutil
import socket
import threading
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from harness import Process, wait_for

SERVER = shutil.which("clickhouse-server", path=f"{os.environ['PATH']}:/usr/sbin")
CLUSTER = "fleet"
USER, PASSWORD = "profiler", "s3cret: pass"
needs_clickhouse = pytest.mark.skipif(not SERVER, reason="needs clickhouse-server")

CONFIG = """<yandex>
  <logger><level>warning</level><console>1</console></logger>
  <listen_host>127.0.0.1</listen_host>
  <http_port>{http_port}</http_port><tcp_port>{tcp_port}</tcp_port>
  <path>{home}/</path><tmp_path>{home}/tmp/</tmp_path>
  <users_config>users.xml</users_config>
  <mark_cache_size>268435456</mark_cache_size>
  <remote_servers><{cluster}>{shards}</{cluster}></remote_servers>
  {extra}
</yandex>"""
SHARD = "<shard><replica><host>127.0.0.1</host><port>{}</port></replica></shard>"
USERS = """<yandex>
  <profiles><default><background_pool_size>2</background_pool_size></default></profiles>
  <quotas><default/></quotas>
  <users>{}</users>
</yandex>"""
ACCOUNT = ("<{0}><password>{1}</password><networks><ip>127.0.0.1</ip></networks>"
           "<profile>default</profile><quota>default</quota></{0}>")


def reserve_port():
    """A socket that keeps a port from other tests while it is open, and lets a server listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Shard:
    def __init__(self, home):
        self.home = Path(home)
        self._holders = reserve_port(), reserve_port()
        self.http_port, self.tcp_port = (holder.getsockname()[1] for holder in self._holders)
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.process = None

    def configure(self, shards, extra):
        self.home.mkdir(parents=True)
        (self.home / "config.xml").write_text(CONFIG.format(
            http_port=self.http_port, tcp_port=self.tcp_port, home=self.home, cluster=CLUSTER,
            shards="".join(SHARD.format(shard.tcp_port) for shard in shards), extra=extra))
        (self.home / "users.xml").write_text(
            USERS.format(ACCOUNT.format("default", "") + ACCOUNT.format(USER, PASSWORD)))

    def start(self):
        self.process = Process(SERVER, f"--config-file={self.home}/config.xml", cwd=self.home)
        wait_for(self._answers, "ClickHouse")

    def _answers(self):
        assert self.process.returncode is None, self.process
        try:
            return self.query("SELECT 1")
        except OSError:
            return False

    def kill(self):
        if self.process:
            self.process.kill()

    def close(self):
        self.kill()
        for holder in self._holders:
            holder.close()

    def query(self, sql):
        """The rows, as lists of text."""
        return [line.split("\t") for line in self.answer(sql).splitlines()]

    def answer(self, sql):
        """The result as it comes. An insert returns once every shard has its rows."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"{self.url}/?insert_distributed_sync=1", sql.encode()) as answer:
                return answer.read().decode()
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def dump(self, database):
        """Statements that make the database again, in SQL that any server reads."""
        tables = json.loads(self.answer(
            "SELECT name, engine, create_table_query AS sql FROM system.tables "
            f"WHERE database = '{database}' ORDER BY name FORMAT JSON"))["data"]
        uses = {table["name"]: set(re.findall(rf"{database}\.(\w+)", table["sql"]))
                - {table["name"]} for table in tables}
        order = list(graphlib.TopologicalSorter(uses).static_order())
        statements = [f"CREATE DATABASE {database}"]
        for table in sorted(tables, key=lambda table: order.index(table["name"])):
            name = f"{database}.{table['name']}"
            statements.append(table["sql"])
            if "MergeTree" in table["engine"] and (rows := self.answer(f"SELECT * FROM {name}")):
                statements.append(f"INSERT INTO {name} FORMAT TabSeparated\n{rows}")
        return statements


class Cluster:
    """Leaving a `with` block ends the servers. `extra` is more of their configuration."""

    def __init__(self, home, size=2, extra=""):
        self.shards = [Shard(Path(home) / f"shard{number}") for number in range(size)]
        for shard in self.shards:
            shard.configure(self.shards, extra)
        self.url, self.query = self.shards[0].url, self.shards[0].query

    def __enter__(self):
        try:
            for shard in self.shards:
                shard.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for shard in self.shards:
            shard.close()


class Proxy(http.server.ThreadingHTTPServer):
    """Stands before a shard, for the length of a `with` block.

    While `is_down` it hangs up on every request, and so it does if `refuses(body)` is true.
    `intercept(relay)` is called once, for the next insert of samples, which gets no answer; calling
    `relay` passes that insert on.
    """

    def __init__(self, shard):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.shard, self.url = shard, f"http://127.0.0.1:{self.server_port}"
        self.is_down, self.intercept, self.paths, self.received_bytes = False, None, [], 0
        self.refuses = lambda body: False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Relay(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        proxy.received_bytes += len(body)
        proxy.paths.append(urllib.parse.unquote(self.path))

        def relay():
            connection = http.client.HTTPConnection("127.0.0.1", proxy.shard.http_port)
            connection.request("POST", self.path, body, dict(self.headers))
            with connection.getresponse() as answer:
                return answer.status, answer.read()

        if proxy.intercept and "INSERT INTO _samples" in urllib.parse.unquote(self.path):
            intercept, proxy.intercept = proxy.intercept, None
            intercept(relay)
        elif not proxy.is_down and not proxy.refuses(body):
            status, answer = relay()
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer)

    do_GET = do_POST

    def log_message(self, *_):
        pass
