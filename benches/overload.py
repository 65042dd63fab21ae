"""Measures what overload does to a cluster."""

import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence

from servers import MIB, QUORATE, cluster, figures_of, load, start_load
from table import heading, row

ROUNDS = 3
PUT = "put --duration 6s"


def floods() -> None:
    heading("Overload", "Most anonymous MiB on a member", "Elections", "What clients saw")

    def observe(name: str, clients: Sequence[subprocess.Popen[bytes]], outcome: Callable[[], str]) -> None:
        term, peak = members[0].status()["raftTerm"], 0.0
        while any(client.poll() is None for client in clients):
            peak = max(peak, *(member.memory_mib("RssAnon") for member in members))
            time.sleep(0.05)
        row(name, peak, int(members[0].status()["raftTerm"]) - int(term), outcome())

    def flood(name: str, arguments: str) -> None:
        def outcome() -> str:
            run = figures_of(generator)
            refusals = f", {run['failures']:,} times `{run['first_failure']}`" if run["failures"] else ""
            return f"{run['per_second']:,.0f} puts a second{refusals}"

        generator = start_load(members, arguments)
        observe(name, [generator], outcome)

    with cluster(QUORATE, 3) as members:
        load(members, "fill --keys 500000 --value-bytes 1024")
        flood("None", PUT)
        command = [
            str(QUORATE),
            "get",
            "--prefix",
            "/",
            "--command-timeout=0",
            f"--endpoints=127.0.0.1:{members[0].port}",
        ]
        readers = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(8)]
        observe("8 ranges of 600 MB", readers, lambda: f"{sum(not each.returncode for each in readers)} succeeded")
    with cluster(QUORATE, 3) as members:
        stalled = start_load(members, "watch --connections 500 --watchers 5000 --duration 1h")
        try:
            time.sleep(3)
            stalled.send_signal(signal.SIGSTOP)
            flood("5,000 watchers on 500 streams that are never read", PUT)
        finally:
            stalled.kill()
            stalled.wait()
    with cluster(QUORATE, 3) as members:
        flood("200,000 writers", f"{PUT} --in-flight 200000")


def crowd_of_writers(writers: int, connections: int) -> list[float]:
    """The warm-up lets the first writes of the largest crowds end."""
    with cluster(QUORATE, 3) as members:
        term, peak, times = int(members[0].status()["raftTerm"]), 0.0, "--warm-up 4s --duration 8s"
        crowd = f"--in-flight {writers} --connections {connections}"
        large = start_load(members, f"put {times} {crowd} --value-bytes {MIB}")
        small = start_load(members, f"put {times} --in-flight 1 --connections 1 --prefix small/")
        while large.poll() is None:
            peak = max(peak, *(member.memory_mib("RssAnon") for member in members))
            time.sleep(0.05)
        run, beside = figures_of(large), figures_of(small)
        rates = run["per_second"], run["failures"] / run["seconds"], beside["per_second"]
        return [*rates, beside["latency_ms"]["p99"], peak, int(members[0].status()["raftTerm"]) - term]


def large_writes() -> None:
    """The better of the two small crowds is the peak. Figures are medians, and elections are summed."""
    small_writer, memory = ["A small writer's puts per second", "Its p99, ms"], "Most anonymous MiB on a member"
    heading(
        "Writers of 1 MiB", "Connections", "Puts per second", "Refused per second", *small_writer, memory, "Elections"
    )
    crowds = [(12, 6), (48, 6), (2000, 6), (2000, 600)]
    rounds = [[crowd_of_writers(*crowd) for crowd in crowds] for _ in range(ROUNDS)]
    for (writers, connections), runs in zip(crowds, zip(*rounds)):
        *figures, elections = zip(*runs)
        row(f"{writers:,}", connections, *(statistics.median(each) for each in figures), sum(elections))
