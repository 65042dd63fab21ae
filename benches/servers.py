"""Members of etcd or Quorate on loopback, and the load that `quorate bench` puts on them."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relay import relay

ROOT = Path(__file__).resolve().parent.parent
QUORATE = Path(os.environ.get("QUORATE_BINARY") or ROOT / "target/release/quorate")
MIB = 1 << 20
PATIENCE_SECONDS = 300

Json = dict[str, Any]
Figures = dict[str, float]


def free_ports(count: int) -> list[int]:
    """Below the range of outgoing connections, one of which could take a port during a restart."""
    ports: list[int] = []
    for port in range(21000 + os.getpid() % 9000, 32000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            ports.append(port)
        if len(ports) == count:
            return ports
    raise SystemExit("no free ports")


@dataclass
class Member:
    port: int
    folder: Path
    command: list[str]
    process: subprocess.Popen[bytes] = field(init=False)

    def start(self) -> None:
        with self.folder.with_suffix(".log").open("ab") as log:
            self.process = subprocess.Popen(self.command, env={}, stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, route: str, request: Json, seconds_max: float = PATIENCE_SECONDS) -> Json:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds_max)) as connection:
            connection.request("POST", f"/v3/{route}", json.dumps(request))
            response = connection.getresponse()
            if response.status != 200:
                raise ConnectionError(response.read().decode())
            answer: Json = json.load(response)
            return answer

    def await_read(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                self.call("kv/range", {"key": "AA=="})
                return
            time.sleep(0.002)
        raise SystemExit(f"a member does not serve:\n{self.log()[-2000:]}")

    def log(self) -> str:
        return self.folder.with_suffix(".log").read_text(errors="replace")

    def status(self) -> Json:
        return self.call("maintenance/status", {})

    def leads(self) -> bool:
        status = self.status()
        return bool(status.get("leader") == status["header"]["member_id"])

    def memory_mib(self, kind: str) -> float:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) / 1024

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def is_writing_snapshot(self) -> bool:
        return (self.folder / "snap/own.tmp").exists()

    def data_files(self) -> list[Path]:
        return [*self.folder.glob("snap/*.snap"), *self.folder.glob("wal/*.wal")]

    def restart_ms(self) -> float:
        """From kill -9 to the first linearizable read."""
        began = time.monotonic()
        self.kill()
        self.start()
        self.await_read()
        return (time.monotonic() - began) * 1e3


@contextlib.contextmanager
def cluster(
    program: Path, size: int, flags: Sequence[str] = (), own_flags: Sequence[str] = (), delay_ms: float = 0
) -> Iterator[list[Member]]:
    """The leader comes first. Each member gets one of `own_flags`, and its peers are `delay_ms` away in each direction.

    The data lies under target/, since /tmp may be in memory, where a sync is free.
    """
    ports = free_ports(3 * size)
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    advertised = urls[2 * size :] if delay_ms else urls[size : 2 * size]
    founders = ",".join(f"m{number}={url}" for number, url in enumerate(advertised))
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "target") as home, contextlib.ExitStack() as running:
        members = []
        for number in range(size):
            folder = Path(home) / f"m{number}"
            settings = {
                "name": folder.name,
                "data-dir": folder,
                "listen-client-urls": urls[number],
                "advertise-client-urls": urls[number],
                "listen-peer-urls": urls[size + number],
                "initial-advertise-peer-urls": advertised[number],
                "initial-cluster": founders,
                "quota-backend-bytes": 32 << 30,
            }
            command = [str(program), *(f"--{name}={value}" for name, value in settings.items()), *flags]
            command += own_flags[number : number + 1]
            if delay_ms:
                running.enter_context(relay(ports[2 * size + number], ports[size + number], delay_ms / 1000))
            members.append(Member(ports[number], folder, command))
            members[-1].start()
            running.callback(members[-1].kill)
        for member in members:
            member.await_read()
        yield sorted(members, key=Member.leads, reverse=True)


def start_load(members: Sequence[Member], arguments: str) -> subprocess.Popen[bytes]:
    endpoints = ",".join(f"127.0.0.1:{member.port}" for member in members)
    command = [str(QUORATE), "bench", *arguments.split(), "--keep", "--json", f"--endpoints={endpoints}"]
    return subprocess.Popen(command, env={}, stdout=subprocess.PIPE)


def figures_of(generator: subprocess.Popen[bytes]) -> Json:
    output, _ = generator.communicate()
    if generator.returncode:
        raise SystemExit("the load failed")
    figures: Json = json.loads(output)
    return figures


def load(members: Sequence[Member], arguments: str) -> Json:
    return figures_of(start_load(members, arguments))
