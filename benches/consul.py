"""Measures three servers of Consul and of Quorate in turn, under the same load over HTTP, and prints the table."""

import argparse
import contextlib
import http.client
import json
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from servers import PATIENCE_SECONDS, QUORATE, ROOT, Figures, Json, Member, cluster, free_ports
from versus import row

SIZE = 3
# The time in which the servers take up the blocking queries, before the put that ends them.
BLOCKING_SECONDS = 3

# The members, and their ports for Consul's API.
Servers = tuple[list[Member], list[int]]


def await_service(member: Member, port: int) -> None:
    """Waits until the catalog there has all servers, each of which Consul has then made a voter."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while member.process.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)
        with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
            connection.request("GET", "/v1/health/service/consul?passing&consistent")
            response = connection.getresponse()
            if response.status == 200 and len(json.load(response)) == SIZE:
                return
        time.sleep(0.1)
    raise SystemExit(f"nothing serves at port {port}:\n{member.log()[-2000:]}")


@contextlib.contextmanager
def consul(program: Path) -> Iterator[Servers]:
    ports = free_ports(3 * SIZE)
    api, rpc, gossip = ports[:SIZE], ports[SIZE : 2 * SIZE], ports[2 * SIZE :]
    with tempfile.TemporaryDirectory(prefix="bench-", dir=ROOT / "target") as home, contextlib.ExitStack() as running:
        members = []
        for number in range(SIZE):
            folder = Path(home) / f"m{number}"
            own_ports = {"http": api[number], "server": rpc[number], "serf_lan": gossip[number]}
            settings = {
                "node_name": folder.name,
                "data_dir": str(folder),
                "server": True,
                "bootstrap_expect": SIZE,
                "bind_addr": "127.0.0.1",
                "ports": own_ports | {"serf_wan": -1, "dns": -1},
                "retry_join": [f"127.0.0.1:{port}" for port in gossip],
                "retry_interval": "200ms",
                "disable_update_check": True,
                "performance": {"raft_multiplier": 1},
                "limits": {"http_max_conns_per_client": 0, "rpc_max_conns_per_client": 0},
            }
            file = folder.with_suffix(".json")
            file.write_text(json.dumps(settings))
            members.append(Member(api[number], folder, [str(program), "agent", f"-config-file={file}"]))
            members[-1].start()
            running.callback(members[-1].kill)
        yield members, api


@contextlib.contextmanager
def quorate() -> Iterator[Servers]:
    ports = free_ports(3 * SIZE)[2 * SIZE :]
    flags = [f"--listen-consul-urls=http://127.0.0.1:{port}" for port in ports]
    with cluster(QUORATE, SIZE, own_flags=flags) as members:
        yield members, ports


def measure(servers: contextlib.AbstractContextManager[Servers], options: argparse.Namespace) -> Figures:
    with servers as (members, ports):
        for member, port in zip(members, ports):
            await_service(member, port)
        urls = ",".join(f"127.0.0.1:{port}" for port in ports)

        def load(arguments: str) -> Json:
            command = [str(QUORATE), "consul", "bench", *arguments.split(), urls, "--keep", "--json"]
            generator = subprocess.run(command, env={}, capture_output=True, text=True, check=False)
            if generator.returncode:
                raise SystemExit(generator.stderr)
            run: Json = json.loads(generator.stdout)
            if run["failures"]:
                raise SystemExit(f"{run['failures']} requests failed, the first with: {run['first_failure']}")
            return run

        def memory(kind: str) -> float:
            return statistics.mean(member.memory_mib(kind) for member in members)

        load(f"fill --keys={options.keys}")
        time.sleep(1)
        wake, blocked = f"wake --connections={options.queries} --warm-up={BLOCKING_SECONDS}s", f"{options.queries:,}"
        return {
            f"Resident memory with {options.keys:,} keys, MiB": memory("VmRSS"),
            "Puts, per second": load(f"put --duration={options.seconds}s")["per_second"],
            "Consistent gets, per second": load(f"get --duration={options.seconds}s")["per_second"],
            "Peak resident memory under those loads, MiB": memory("VmHWM"),
            f"Waking {blocked} blocked queries, ms": load(wake)["seconds"] * 1e3,
            "Peak resident memory with those queries, MiB": memory("VmHWM"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--consul", type=Path, required=True, help="the program")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument("--seconds", type=int, default=4, help="for each load")
    parser.add_argument("--keys", type=int, default=50_000, help="to write before the memory is measured")
    parser.add_argument("--queries", type=int, default=10_000, help="to block on one key")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds has to be at least 1")
    # Consul does not raise its own limit on open files.
    _, files_max = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (files_max, files_max))

    rounds = [[measure(each, options) for each in (consul(options.consul), quorate())] for _ in range(options.rounds)]
    print("| | Consul | Quorate | Times better | Over the rounds |\n| --- | --- | --- | --- | --- |")
    for name in rounds[0][0]:
        print(row(name, [(theirs[name], ours[name]) for theirs, ours in rounds])[1])


if __name__ == "__main__":
    main()
