"""Keeps the interpreter, and the libraries under it, busy for SECONDS of CPU time."""

import decimal
import hashlib
import json
import re
import sys
import time
import zlib


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


seconds = float(sys.argv[1]) if sys.argv[1:] else 1.2
while time.process_time() < seconds:
    text = json.dumps([{"id": i, "tags": [str(i * j) for j in range(9)]} for i in range(500)])
    sorted(json.loads(text), key=lambda row: row["tags"][::-1])
    hashlib.sha256(zlib.compress(re.sub(r"\d+", lambda m: m[0][::-1], text).encode())).digest()
    sum(decimal.Decimal(n).sqrt() for n in range(fibonacci(14)))
