"""Creates, updates and lists objects through a real kube-apiserver."""

import contextlib
import http.client
import json
import secrets
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from servers import PATIENCE_SECONDS, Figures, Json, Member, cluster, free_ports

OBJECTS = 20_000
CLIENTS = 16
LISTINGS = 5
PATH = "/api/v1/namespaces/default/configmaps"


class Api:
    """One connection to kube-apiserver, which keeps the time of each request."""

    def __init__(self, port: int, token: str) -> None:
        # The server has just made its own certificate.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        self.connection = http.client.HTTPSConnection("127.0.0.1", port, context=tls, timeout=PATIENCE_SECONDS)
        self.headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self.times: list[float] = []

    def call(self, method: str, path: str, body: Json | None = None) -> Json:
        began = time.monotonic()
        self.connection.request(method, path, body and json.dumps(body).encode() or None, self.headers)
        response = self.connection.getresponse()
        text = response.read()
        self.times.append(time.monotonic() - began)
        if response.status >= 300:
            raise ConnectionError(f"{method} {path}: {text.decode()}")
        answer: Json = json.loads(text)
        return answer


@contextlib.contextmanager
def apiserver(program: Path, members: Sequence[Member]) -> Iterator[Callable[[], Api]]:
    """The watch cache is off for config maps, so that every request for them reaches the store."""
    [port], token = free_ports(1), secrets.token_hex(16)
    settings = {
        "etcd-servers": ",".join(f"http://127.0.0.1:{member.port}" for member in members),
        "secure-port": port,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "cert-dir": ".",
        "service-account-key-file": "key",
        "service-account-signing-key-file": "key",
        "service-account-issuer": "bench",
        "service-cluster-ip-range": "10.0.0.0/24",
        "token-auth-file": "users",
        "authorization-mode": "RBAC",
        "watch-cache-sizes": "configmaps#0",
    }
    with tempfile.TemporaryDirectory() as home, (Path(home) / "log").open("w") as log:
        (Path(home) / "users").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", "key"], cwd=home, check=True, capture_output=True)
        command = [str(program), *(f"--{name}={value}" for name, value in settings.items())]
        process = subprocess.Popen(command, cwd=home, env={}, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not is_ready(Api(port, token)):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"kube-apiserver does not serve:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.2)
            yield lambda: Api(port, token)
        finally:
            process.kill()
            process.wait()


def is_ready(api: Api) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(api.connection):
        return bool(api.call("GET", "/api/v1/namespaces/default"))
    return False


def create_and_update(api: Api, client: int) -> list[float]:
    names = (f"object-{number}" for number in range(client, OBJECTS, CLIENTS))
    created = [api.call("POST", PATH, {"metadata": {"name": name}, "data": {"v": "a" * 1024}}) for name in names]
    for each in created:
        api.call("PUT", f"{PATH}/{each['metadata']['name']}", each | {"data": {"v": "b" * 1024}})
    return api.times


def list_all(api: Api) -> None:
    count, position = 0, ""
    while not count or position:
        page = api.call("GET", f"{PATH}?limit=500&continue={position}")
        count, position = count + len(page["items"]), page["metadata"].get("continue", "")
    if count != OBJECTS:
        raise SystemExit(f"a listing has {count} objects")


def p99_ms(times: Sequence[float]) -> float:
    return statistics.quantiles(times, n=100)[-1] * 1e3


def measure(program: Path, kube_apiserver: Path) -> Figures:
    with cluster(program, 3) as members, apiserver(kube_apiserver, members) as connect:
        before, lister = sum(member.cpu_seconds() for member in members), connect()
        with ThreadPoolExecutor(CLIENTS) as threads:
            times = list(threads.map(lambda client: create_and_update(connect(), client), range(CLIENTS)))
        for _ in range(LISTINGS):
            list_all(lister)
        return {
            "Kubernetes, the store's CPU in s": sum(member.cpu_seconds() for member in members) - before,
            "Kubernetes, p99 of a write in ms": p99_ms([each for own in times for each in own]),
            "Kubernetes, p99 of a page in ms": p99_ms(lister.times),
        }
