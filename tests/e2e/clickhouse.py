"""Real ClickHouse servers on loopback: one alone, or the shards of a cluster.

They run the current ClickHouse that `tests/run deps` installs. With FARSTACK_CLICKHOUSE=debian they
run Debian's 18.16.
"""

import graphlib
import http.client
import http.server
import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from harness import BUILD, ROOT, Process, wait_for

PROGRAMS = f"{os.environ['PATH']}:{BUILD.parent}/peers:{ROOT}/build/peers:/usr/sbin"
LIBRARY = shutil.which("libchdb.so", mode=os.R_OK, path=PROGRAMS)
DEBIAN_SERVER = shutil.which("clickhouse-server", path=PROGRAMS)
IS_DEBIAN = {"current": False, "debian": True}[os.environ.get("FARSTACK_CLICKHOUSE", "current")]
SERVER = DEBIAN_SERVER if IS_DEBIAN else LIBRARY
CLUSTER = "fleet"
USER, PASSWORD = "profiler", "s3cret: pass"
NODE = "node"  # If there is a user of this name, the servers log in to each other with it.
needs_clickhouse = pytest.mark.skipif(not SERVER, reason="needs ClickHouse from tests/run deps")
needs_current = pytest.mark.skipif(IS_DEBIAN, reason="needs a current ClickHouse")
needs_debian = pytest.mark.skipif(not DEBIAN_SERVER, reason="needs clickhouse-server")

CONFIG = """<yandex>
  <logger><level>warning</level><console>1</console></logger>
  <listen_host>127.0.0.1</listen_host>
  <send_crash_reports><enabled>false</enabled></send_crash_reports>
  <http_port>{http_port}</http_port><tcp_port>{tcp_port}</tcp_port>
  <path>{home}/</path><tmp_path>{home}/tmp/</tmp_path>
  <users_config>users.xml</users_config>
  <background_schedule_pool_size>16</background_schedule_pool_size>
  <mark_cache_size>268435456</mark_cache_size>
  <access_control_improvements>
    <select_from_system_db_requires_grant>true</select_from_system_db_requires_grant>
    <table_engines_require_grant>true</table_engines_require_grant>
  </access_control_improvements>
  <remote_servers><{cluster}>{shards}</{cluster}></remote_servers>
  {extra}
</yandex>"""
REPLICA = "<replica><host>127.0.0.1</host><port>{}</port>{}</replica>"
USERS = """<yandex>
  <profiles>{profiles}</profiles>
  <quotas><default/></quotas>
  <users>{users}</users>
</yandex>"""
ACCOUNT = ("<{name}><password>{password}</password><networks><ip>127.0.0.1</ip></networks>"
           "<profile>{name}</profile><quota>default</quota>{grants}</{name}>")
DEBIAN_SETTINGS = {"background_pool_size": 2, "fsync_metadata": 0}
CURRENT_SETTINGS = {
    "fsync_metadata": 0,
    # The default of a second is too short for a busy machine.
    "connect_timeout_with_failover_ms": 30000,
    # The library's defaults for these differ from a server's.
    "mutations_sync": 0, "implicit_select": 0,
}


def elements(values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


class User:
    """An account with a settings profile of its own. Without `grants` it may do anything."""

    def __init__(self, name, settings=None, grants=()):
        self.name, self.settings, self.grants = name, settings or {}, grants

    def account(self):
        grants = "".join(f"<query>{grant}</query>" for grant in self.grants)
        return ACCOUNT.format(name=self.name, password=PASSWORD * (self.name != "default"),
                              grants=grants and f"<grants>{grants}</grants>")

    def login(self, folder):
        """The options with which farstack's programs log in as this user."""
        (folder / self.name).write_text(f"{self.name}:{PASSWORD}\n")
        return ["--clickhouse-credentials", folder / self.name]


def reserve_port():
    """A socket that keeps a port from other tests while it is open, and lets a server listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class Shard:
    def __init__(self, home, is_debian):
        self.home, self.is_debian = Path(home), is_debian
        self._holders = reserve_port(), reserve_port()
        self.http_port, self.tcp_port = (holder.getsockname()[1] for holder in self._holders)
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.process = None

    def configure(self, shards, extra, users):
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "config.xml").write_text(CONFIG.format(
            http_port=self.http_port, tcp_port=self.tcp_port, home=self.home, cluster=CLUSTER,
            shards=shards, extra=extra))
        users = {user.name: user for user in (User("default"), User(USER), *users)}
        profiles = {name: elements(user.settings) for name, user in users.items()}
        profiles["default"] = elements((DEBIAN_SETTINGS if self.is_debian else CURRENT_SETTINGS)
                                       | users["default"].settings)
        (self.home / "users.xml").write_text(USERS.format(
            profiles=elements(profiles), users="".join(user.account() for user in users.values())))

    def launch(self):
        config = self.home / "config.xml"
        argv = ([DEBIAN_SERVER, f"--config-file={config}"] if self.is_debian else
                [sys.executable, Path(__file__).with_name("clickhouse_server.py"), LIBRARY, config])
        self.process = Process(*argv, cwd=self.home, env={"AWS_EC2_METADATA_DISABLED": "true"})

    def start(self):
        self.launch()
        self.wait()

    def wait(self):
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
        if self.process and self.process.returncode not in (None, -signal.SIGKILL):
            print(f"ClickHouse ended by itself: {self.process}")
        self.kill()
        for holder in self._holders:
            holder.close()

    def query(self, sql, **settings):
        """The rows, as lists of text."""
        return [line.split("\t") for line in self.answer(sql, **settings).splitlines()]

    def answer(self, sql, **settings):
        """The result as it comes. An insert returns once every shard has its rows."""
        settings |= {"insert_distributed_sync": 1} | ({} if self.is_debian else {"async_insert": 0})
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"{self.url}/?{urllib.parse.urlencode(settings)}",
                             sql.encode()) as answer:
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

    def __init__(self, home, size=2, extra="", users=(), is_debian=IS_DEBIAN):
        self.shards = [Shard(Path(home) / f"shard{number}", is_debian) for number in range(size)]
        self.url, self.query = self.shards[0].url, self.shards[0].query
        self.extra, self.users = extra, users
        self.configure()

    def configure(self, layout=None, internal_replication=False):
        """`layout` lists the servers of each shard. By default each server is a shard."""
        login = elements({"user": NODE, "password": PASSWORD}) * any(
            user.name == NODE for user in self.users)
        shards = "".join(
            f"<shard><internal_replication>{int(internal_replication)}</internal_replication>"
            f"{''.join(REPLICA.format(replica.tcp_port, login) for replica in replicas)}</shard>"
            for replicas in layout or [[shard] for shard in self.shards])
        for shard in self.shards:
            shard.configure(shards, self.extra, self.users)

    def restart(self):
        for shard in self.shards:
            shard.kill()
        self.__enter__()

    def __enter__(self):
        try:
            for shard in self.shards:
                shard.launch()
            for shard in self.shards:
                shard.wait()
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
