"""What each release stored and sent is still read whole."""

import io
import json
import tarfile
import urllib.request

import pytest

from harness import ROOT, farstack
from planted import KEEP_ALL
from wire import HEADER, STORED, Message

RELEASES = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("*/data.tar.xz"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


def unpack(archive, directory):
    with tarfile.open(archive) as tar:
        for member in tar:
            tar.extract(member, directory, set_attrs=False)


def folded(collector, *filters):
    collector.settle()
    return farstack("export", "--data", collector.store.path, *filters).stdout


def test_there_are_fixtures():
    assert RELEASES


def test_a_data_directory_opens(release, tmp_path, start_collector):
    unpack(release / "data.tar.xz", tmp_path)
    collector = start_collector(*KEEP_ALL)
    assert folded(collector) == (release / "data.folded").read_text()
    for view, stored in json.loads((release / "data.json").read_text()).items():
        rows = collector.store.rows(f"SELECT {', '.join(stored['columns'])} FROM {view}")
        assert sorted(map(list, rows), key=repr) == sorted(stored["rows"], key=repr), view
    build_id = collector.store.value("SELECT build_id FROM binaries WHERE name = 'demo'")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{collector.url}/buildid/{build_id}/debuginfo") as answer:
        assert answer.read(4) == b"\x7fELF"


def test_a_spool_is_delivered(release, tmp_path, start_collector):
    """A spool has no binaries, so the collector has the program from before."""
    for archive in "data.tar.xz", "spool.tar.xz":
        unpack(release / archive, tmp_path)
    collector = start_collector(*KEEP_ALL)
    collector.profile("--spool", tmp_path / "spool", "--", "true")
    assert folded(collector, "--host", "spooled") == (release / "spool.folded").read_text()


def test_an_agents_stream_is_accepted(release, start_collector, connect):
    collector = start_collector(*KEEP_ALL)
    connection, stream = connect(collector), io.BytesIO((release / "stream.bin").read_bytes())
    answers = {Message.HELLO: Message.WELCOME, Message.BATCH: Message.ACK,
               Message.PING: Message.PONG, Message.CHUNK: Message.RECEIVED}  # It is the only one.
    while header := stream.read(HEADER.size):
        _, _, kind, length = HEADER.unpack(header)
        connection.socket.sendall(header + stream.read(length))
        if kind in answers:
            answer = connection.expect(answers[kind])
            assert answer.get("status", STORED) == STORED and not answer.get("error")
    assert folded(collector) == (release / "stream.folded").read_text()
