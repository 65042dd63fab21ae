"""The least time that a replicated write can take on this machine."""

import multiprocessing
import os
import select
import socket
import tempfile
import time
from collections.abc import Sequence

from servers import MIB, ROOT

RECORD = b"x" * 512
FILE_BYTES = 16 * MIB
SECONDS = 3


def connected_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        pair = socket.create_connection(server.getsockname()), server.accept()[0]
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def serve(requests: socket.socket, followers: Sequence[socket.socket]) -> None:
    """Passes each request on, syncs it into zeroed space, and answers once any follower has synced it too."""
    with tempfile.TemporaryFile(dir=ROOT / "target", buffering=0) as file:
        file.write(bytes(FILE_BYTES))
        os.fsync(file.fileno())
        sent, confirmed = 0, dict.fromkeys(followers, 0)
        while records := requests.recv(MIB):
            for follower in followers:
                follower.sendall(records)
            os.pwrite(file.fileno(), records, sent % FILE_BYTES)
            os.fdatasync(file.fileno())
            sent += len(records)
            while followers and max(confirmed.values()) < sent:
                for follower in select.select(followers, [], [])[0]:
                    confirmed[follower] += len(follower.recv(MIB))
            requests.sendall(records)


def bare_writes_per_second() -> float:
    """One client and three processes with one thread each, which speak no protocol and keep no state."""
    (client, leader), *links = (connected_pair() for _ in range(3))
    roles = [(leader, [near for near, _ in links]), *((far, []) for _, far in links)]
    servers = [multiprocessing.get_context("fork").Process(target=serve, args=role) for role in roles]
    for server in servers:
        server.start()
    try:
        writes, began = 0, 0.0
        while not writes or time.monotonic() < began + SECONDS:
            client.sendall(RECORD)
            client.recv(len(RECORD), socket.MSG_WAITALL)
            # The first answer waits for the files to be zeroed.
            writes, began = writes + 1, began or time.monotonic()
        return (writes - 1) / SECONDS
    finally:
        for server in servers:
            server.kill()
            server.join()
