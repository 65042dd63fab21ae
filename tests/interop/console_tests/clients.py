"""Clients that reach the cluster directly, to set it up and to check on the console."""

import base64
import json
import socket
import struct
import urllib.error
import urllib.request

from .expect import DEADLINE_SECONDS, equal


def raw(data):
    return data.encode() if isinstance(data, str) else data


def b64(data):
    return base64.b64encode(raw(data)).decode()


class Api:
    def __init__(self, url, zookeeper):
        self.url = url
        self.zookeeper = zookeeper
        self.token = None
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, route, /, **request):
        headers = {"Authorization": self.token} if self.token else {}
        post = urllib.request.Request(f"{self.url}/v3/{route}", json.dumps(request).encode(), headers)
        try:
            with self.opener.open(post, timeout=DEADLINE_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{route}: {error.read().decode()}") from None

    def put(self, key, value, lease=0):
        return self.call("kv/put", key=b64(key), value=b64(value), lease=str(lease))["header"]["revision"]

    def get(self, key):
        return self.call("kv/range", key=b64(key)).get("kvs", [None])[0]

    def value(self, key):
        found = self.get(key)
        return found and base64.b64decode(found.get("value", ""))

    def grant(self, lease):
        self.call("lease/grant", ID=str(lease), TTL=3600)

    def apply(self, *names, command=("/bin/sleep", "600"), instances=0):
        rest = f"command = {json.dumps(command)}\ninstances = {instances}"
        self.call("service/apply", specs=[{"text": f'name = "{name}"\n{rest}'} for name in names])

    def await_state(self, name, state):
        equal(self.call("service/wait", name=name, state=state, timeout_seconds=50).get("reached"), True)

    def remove(self, name):
        self.call("service/control", name=name, action="stop")
        self.await_state(name, "stopped")
        self.call("service/control", name=name, action="remove")

    def service(self, name):
        return self.call("service/status", name=name)["services"][0]


class ZooKeeper:
    """Just enough of a client to create and delete znodes."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)), DEADLINE_SECONDS)
        self.reader = self.socket.makefile("rb")
        reply = self.exchange(struct.pack(">iqiq", 0, 0, 40_000, 0) + self.sized(bytes(16)))
        (self.session,) = struct.unpack_from(">Q", reply, 8)
        self.xid = 0

    @staticmethod
    def sized(data):
        return struct.pack(">i", len(raw(data))) + raw(data)

    def exchange(self, request):
        self.socket.sendall(self.sized(request))
        return self.reader.read(*struct.unpack(">i", self.reader.read(4)))

    def create(self, path, data=b"", permissions=31, is_ephemeral=False):
        acl = struct.pack(">ii", 1, permissions) + self.sized("world") + self.sized("anyone")
        body = self.sized(path) + self.sized(data) + acl + struct.pack(">i", is_ephemeral)
        self.request(1, body)

    def delete(self, path):
        self.request(2, self.sized(path) + struct.pack(">i", -1))

    def cversion(self, path):
        """As `exists` gives it."""
        return struct.unpack_from(">qqqqii", self.request(3, self.sized(path) + b"\0"))[-1]

    def request(self, operation, body):
        self.xid += 1
        reply = self.exchange(struct.pack(">ii", self.xid, operation) + body)
        equal(struct.unpack_from(">iqi", reply)[2], 0)
        return reply[16:]
