"""relay.py LISTEN COLLECTOR: joins two Unix sockets once the first has something to say.

QEMU connects when it starts, and a collector would not wait for a slow guest's hello.
"""

import contextlib
import select
import socket
import sys

with socket.create_server(sys.argv[1], family=socket.AF_UNIX) as listener, \
        listener.accept()[0] as guest, socket.socket(socket.AF_UNIX) as collector, \
        contextlib.suppress(ConnectionError):
    guest.recv(1, socket.MSG_PEEK)
    collector.connect(sys.argv[2])
    while data := (source := select.select([guest, collector], [], [])[0][0]).recv(65536):
        (collector if source is guest else guest).sendall(data)
