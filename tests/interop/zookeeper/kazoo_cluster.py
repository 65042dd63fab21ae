"""A pytest plugin that has kazoo's own tests run against the members whose commands are in QUORATE_MEMBERS."""

import atexit
import contextlib
import ctypes
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import types

SET_PARENT_DEATH_SIGNAL = 1


class Member:
    def __init__(self, command, port):
        self.command, self.client_port, self.process = command, port, None
        self.address = f"127.0.0.1:{port}"

    @property
    def running(self):
        return self.process is not None

    def launch(self):
        if not self.running:
            prctl = ctypes.CDLL(None).prctl
            self.process = subprocess.Popen(
                self.command,
                env={},
                preexec_fn=lambda: prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),  # noqa: PLW1509
            )

    def run(self):
        self.launch()
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.client_port)) as connection:
                connection.sendall(b"isro")
                if connection.recv(4) == b"rw":
                    return
            time.sleep(0.05)
        raise TimeoutError(f"{self.address} does not serve")

    def stop(self):
        if self.running:
            self.process.terminate()
            self.process.wait()
            self.process = None


class Cluster(list):
    def start(self):
        for member in self:
            member.launch()
        for member in self:
            member.run()

    def terminate(self):
        for member in self:
            if member.running:
                member.process.kill()
                member.stop()

    def get_logs(self):
        return []


CLUSTER = Cluster(Member(**member) for member in json.loads(os.environ["QUORATE_MEMBERS"]))
atexit.register(CLUSTER.terminate)
# The harness needs these only to make certificates for the servers that it would start itself.
sys.modules.update({name: types.ModuleType(name) for name in ("OpenSSL", "jks")})
importlib.import_module("kazoo.testing.harness").get_global_cluster = lambda: CLUSTER
