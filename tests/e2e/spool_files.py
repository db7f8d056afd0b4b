"""Reads and edits a spool directory as docs/spool.md describes it."""

import ctypes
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


def edit_ledgers(spool, edit):
    """Replaces each file's ledger with what edit(ledger) returns."""
    checksum = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    checksum.argtypes, checksum.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_uint64
    for path in batch_files(spool):
        content = path.read_bytes()
        magic, version, ledger_bytes, body_bytes, _, body_hash = HEADER.unpack_from(content)
        body_start = HEADER.size + ledger_bytes
        ledger = msgpack.packb(edit(msgpack.unpackb(content[HEADER.size:body_start])))
        path.write_bytes(HEADER.pack(magic, version, len(ledger), body_bytes,
                                     checksum(ledger, len(ledger)), body_hash)
                         + ledger + content[body_start:])
