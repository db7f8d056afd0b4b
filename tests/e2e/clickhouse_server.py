"""Serves from libchdb.so, which is ClickHouse as a library. Usage: LIBRARY CONFIG"""

import ctypes
import os
import sys

# The library listens only for as long as it runs a query.
SERVE = """SYSTEM START LISTEN TCP; SYSTEM START LISTEN HTTP;
SELECT sleepEachRow(3600) FROM numbers(1000) FORMAT Null
SETTINGS max_block_size = 1, function_sleep_max_microseconds_per_block = 0"""


def main(library_path, config_path):
    # Unlike a server, the library aborts when a client resets its connection, unless it runs
    # interactively. For that it needs a terminal as its input.
    os.dup2(os.openpty()[1], 0)
    library = ctypes.CDLL(library_path)
    library.chdb_query_cmdline.restype = ctypes.c_void_p
    library.chdb_result_error.restype = ctypes.c_char_p
    words = [word.encode() for word in (
        "clickhouse", f"--config-file={config_path}", "--log-level=warning", "--interactive",
        f"--query={SERVE}")]
    result = library.chdb_query_cmdline(len(words), (ctypes.c_char_p * len(words))(*words))
    sys.exit(f"ClickHouse ended: {library.chdb_result_error(ctypes.c_void_p(result))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
