"""Measures three members of ZooKeeper and of Quorate in turn, under the same pipelined load, and prints the table."""

import argparse
import contextlib
import json
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from servers import PATIENCE_SECONDS, QUORATE, ROOT, Figures, Member, cluster, free_ports
from versus import row

SIZE = 3
# The share of writes in each load.
LOADS = {"Writes, per second": 100, "Reads, per second": 0, "Half of each, per second": 50}
# zkServer.sh gives the same.
HEAP = "-Xmx1000m"

Ensemble = tuple[list[Member], list[int]]


def await_service(port: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"srvr")
            if b"Mode:" in connection.makefile("rb").read():
                return
        time.sleep(0.1)
    raise SystemExit(f"nothing serves at port {port}")


@contextlib.contextmanager
def zookeeper(java: Path) -> Iterator[Ensemble]:
    ports = free_ports(3 * SIZE)
    peers = [f"server.{n + 1}=127.0.0.1:{ports[SIZE + n]}:{ports[2 * SIZE + n]}" for n in range(SIZE)]
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "target") as home, contextlib.ExitStack() as running:
        members = []
        for number in range(SIZE):
            folder = Path(home) / f"m{number}"
            folder.mkdir()
            (folder / "myid").write_text(str(number + 1))
            settings = [f"dataDir={folder}", "clientPortAddress=127.0.0.1", f"clientPort={ports[number]}"]
            settings += ["tickTime=2000", "initLimit=10", "syncLimit=5", "admin.enableServer=false"]
            (folder / "zoo.cfg").write_text("\n".join(settings + peers))
            command = [str(java), HEAP, "org.apache.zookeeper.server.quorum.QuorumPeerMain", str(folder / "zoo.cfg")]
            members.append(Member(ports[number], folder, command))
            members[-1].start()
            running.callback(members[-1].kill)
        yield members, ports[:SIZE]


@contextlib.contextmanager
def quorate() -> Iterator[Ensemble]:
    ports = free_ports(3 * SIZE)[2 * SIZE :]
    with cluster(QUORATE, SIZE, own_flags=[f"--listen-zk-urls=zk://127.0.0.1:{port}" for port in ports]) as members:
        yield members, ports


def measure(ensemble: contextlib.AbstractContextManager[Ensemble], warm_up: int, seconds: int) -> Figures:
    with ensemble as (members, ports):
        for port in ports:
            await_service(port)
        url = "zk://" + ",".join(f"127.0.0.1:{port}" for port in ports)

        def load(writes: int, duration: int) -> float:
            command = [str(QUORATE), "zk", "bench", url, f"--writes={writes}", f"--duration={duration}s", "--json"]
            return float(json.loads(subprocess.check_output(command))["per_second"])

        load(50, warm_up)
        rates = {name: load(writes, seconds) for name, writes in LOADS.items()}
        return rates | {"Peak resident memory, MiB": statistics.mean(each.memory_mib("VmHWM") for each in members)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zookeeper", type=Path, required=True, help="Java, with ZooKeeper's class path")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument("--warm-up", type=int, default=60, help="seconds of mixed load that let the JVM compile")
    parser.add_argument("--seconds", type=int, default=8, help="for each load")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds has to be at least 1")

    rounds = [
        [measure(each, options.warm_up, options.seconds) for each in (zookeeper(options.zookeeper), quorate())]
        for _ in range(options.rounds)
    ]
    print("| | ZooKeeper | Quorate | Times better | Over the rounds |\n| --- | --- | --- | --- | --- |")
    for name in rounds[0][0]:
        print(row(name, [(theirs[name], ours[name]) for theirs, ours in rounds])[1])


if __name__ == "__main__":
    main()
