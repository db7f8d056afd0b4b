"""Reads a spool directory as docs/spool.md describes it."""

import struct
from pathlib import Path

import msgpack
import zstandard

HEADER = struct.Struct("<7sBIIQQ")


def batch_files(spool):
    return sorted(Path(spool).glob("*.batch"))


def count_body(body):
    """The samples in a batch, and the losses that it reports."""
    fields = msgpack.unpackb(zstandard.decompress(body), unicode_errors="replace")
    return fields.get("count", 0), sum(row[3] for row in fields["losses"])


def read_spool(spool):
    """{(run, sequence): (samples, lost)}. A running agent may rename or remove files meanwhile."""
    batches = {}
    for path in batch_files(spool):
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            continue
        magic, version, ledger_bytes, *_ = HEADER.unpack_from(content)
        assert (magic, version) == (b"FSSPOOL", 1)
        body_start = HEADER.size + ledger_bytes
        ledger = msgpack.unpackb(content[HEADER.size:body_start])
        batches[ledger["run"], ledger["sequence"]] = count_body(content[body_start:])
    return batches
