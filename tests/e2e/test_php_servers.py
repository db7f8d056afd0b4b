"""PHP-Parser under php-fpm, php-cgi and Apache, compared with Excimer, a profiler within PHP."""

import math
import os
import shutil
import socket
import struct
import tempfile
from collections import Counter
from pathlib import Path

import php
import pytest
from harness import AGENT, needs_root, run, runtime_program, wait_for
from php import SCRIPTS, php_frames, php_names, share, stacks, total

pytestmark = [
    needs_root,
    pytest.mark.skipif("FARSTACK_RUNTIME_BIN" not in os.environ,
                       reason="runs in the stage `runtimes`"),
    pytest.mark.skipif(not Path("/usr/share/php/PhpParser").exists(), reason="needs php-parser")]


def debian_file(pattern):
    if runtime_program("php").parent != Path("/usr/bin"):
        pytest.skip("only Debian has this server")
    return next(Path("/").glob(pattern.format(series=php.version().rpartition(".")[0])), None) \
        or pytest.skip(f"needs /{pattern}")


@pytest.fixture
def site(cleanup):
    """A folder with the page and a php.ini, which the servers' workers can use."""
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    folder.chmod(0o777)
    shutil.copy(SCRIPTS / "page.php", folder)
    settings = [word[2:] for word in php.command("opcache")[2:]]
    modules = run(*php.command(), "-m").stdout.split()
    settings += [f"extension={name}" for name in ("tokenizer", "ctype") if name not in modules]
    (folder / "php.ini").write_text("\n".join([*settings, "cgi.force_redirect=0", ""]))
    return folder


def exchange(family, address, request):
    """Returns the server's answer, or None if it is not listening yet."""
    with socket.socket(family) as connection:
        if connection.connect_ex(address):
            return None
        connection.sendall(request)
        return connection.makefile("rb").read()


def fastcgi_client(site):
    def record(kind, content=b""):
        return struct.pack(">BBHHxx", 1, kind, 1, len(content)) + content
    begin, parameters, stdin, responder = 1, 4, 5, 1
    pairs = {b"SCRIPT_FILENAME": bytes(site / "page.php"), b"REQUEST_METHOD": b"GET"}
    encoded = b"".join(bytes([len(key), len(value)]) + key + value for key, value in pairs.items())
    request = (record(begin, struct.pack(">H6x", responder)) + record(parameters, encoded)
               + record(parameters) + record(stdin))
    return lambda: exchange(socket.AF_UNIX, str(site / "socket"), request)


def start_fpm(start, site, requests_a_worker):
    (site / "fpm.conf").write_text(
        f"error_log={site}/log\n[www]\nlisten={site}/socket\npm=static\npm.max_children=2\n"
        f"pm.max_requests={requests_a_worker}\n")
    return start(debian_file("usr/sbin/php-fpm{series}"), "-FR", "-c", site,
                 "-y", site / "fpm.conf", env={"PHP_INI_SCAN_DIR": ""})


def profile(collector, start, server, get, requests, workers_last=True):
    """Starts the agent once the server runs, and returns the stacks of the requests."""
    assert b"printed" in wait_for(get, "the server")
    workers = run("pgrep", "-P", server.pid).stdout.split() if workers_last else []
    agent = start(AGENT, "--collector", collector.address, "-F", "999",
                  "--pid", ",".join([str(server.pid), *workers]))
    agent.wait_for_log("sampling")
    for _ in range(requests):
        assert b"printed" in get()
    agent.stop()
    collector.settle()
    return stacks(collector.store, "thread = 'request'")


def assert_whole(found):
    def is_whole(stack):
        names = php_names(stack)
        return names[-1:] == ["{main}"] and not any(name.startswith("[") for name in names)
    print(f"{total(filter(is_whole, found))} of {total(found)} stacks are whole, "
          f"{share(found, lambda stack: all(f.line or not f.file for f in php_frames(stack))):.2%} "
          "have every line")
    assert share(found, is_whole) >= 0.99
    parser = "PhpParser\\ParserAbstract::doParse"
    assert share(found, lambda stack: parser in php_names(stack)) > 0.1


def test_fpm_agrees_with_excimer(collector, start, site):
    excimer = debian_file("usr/lib/php/*/excimer.so")
    with (site / "php.ini").open("a") as settings:
        settings.write(f"extension={excimer}\nstacks={site}/stacks\n")
    found = profile(collector, start, start_fpm(start, site, 0), fastcgi_client(site), 12)
    found = [stack for stack in found if "serve" in php_names(stack)]
    theirs = Counter()
    for line in (site / "stacks").read_text().splitlines():
        names, count = line.rsplit(" ", 1)
        theirs.update(dict.fromkeys(names.split(";"), int(count)))
    methods = [name for name, _ in theirs.most_common() if name.startswith("PhpParser")]
    print(f"{total(found)} samples, and {theirs['serve']} of Excimer's")
    for name in methods[:15]:
        ours, expected = share(found, lambda stack: name in php_names(stack)), \
            theirs[name] / theirs["serve"]
        print(f"{ours:6.1%} {expected:6.1%} {name}")
        noise = math.sqrt(expected * (1 - expected) * (1 / theirs["serve"] + 1 / total(found)))
        assert ours == pytest.approx(expected, abs=4 * noise + 0.01), name


def test_new_fpm_workers_have_frames_before_they_map_opcache(collector, start, site):
    server = start_fpm(start, site, 1)
    assert_whole(profile(collector, start, server, fastcgi_client(site), 100, workers_last=False))


def test_cgi_workers(collector, start, site):
    server = start(runtime_program("php-cgi"), "-c", site, "-b", site / "socket",
                   env={"PHP_FCGI_CHILDREN": "2", "PHP_INI_SCAN_DIR": ""})
    assert_whole(profile(collector, start, server, fastcgi_client(site), 100))


def test_apache_module(collector, start, site):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    modules = debian_file("usr/lib/apache2/modules/libphp{series}.so").parent
    (site / "apache.conf").write_text(f"""
        LoadModule mpm_prefork_module {modules}/mod_mpm_prefork.so
        LoadModule authz_core_module {modules}/mod_authz_core.so
        LoadModule php_module {debian_file("usr/lib/apache2/modules/libphp{series}.so")}
        ServerName localhost
        Listen 127.0.0.1:{address[1]}
        User nobody
        Group nogroup
        PidFile pid
        ErrorLog log
        DocumentRoot {site}
        PHPIniDir {site}
        SetHandler application/x-httpd-php
    """)
    server = start(debian_file("usr/sbin/apache2"), "-DFOREGROUND", "-d", site, "-f", "apache.conf",
                   env={"PHP_INI_SCAN_DIR": ""})
    assert_whole(profile(collector, start, server, lambda: exchange(
        socket.AF_INET, address, b"GET /page.php HTTP/1.0\r\n\r\n"), 100))
