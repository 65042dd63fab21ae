"""Measures how Quorate's costs grow with its data, and what background work and overload do to it."""

import argparse
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from servers import MIB, QUORATE, Member, cluster, figures_of, load, start_load

PUT = "put --duration 6s"


def row(*cells: object) -> None:
    print(f"| {' | '.join(f'{cell:,.0f}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def heading(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def growth(sizes: Sequence[tuple[int, int]]) -> None:
    heading("Keys", "Value, B", "Puts per second", "Anonymous MiB", "Disk MiB", "Restart, ms", "Pages per second")
    for keys, value_bytes in sizes:
        with cluster(QUORATE, 1) as [member]:
            data = f"--keys {keys} --value-bytes {value_bytes}"
            rate = load([member], f"fill {data}")["per_second"]
            time.sleep(2)
            anonymous = member.memory_mib("RssAnon")
            disk = sum(path.stat().st_size for path in member.folder.rglob("*")) / MIB
            pages = load([member], f"page {data} --duration 3s")["per_second"]
            row(f"{keys:,}", value_bytes, rate, anonymous, disk, member.restart_ms(), pages)


def history() -> None:
    heading("Changes to 100,000 keys", "Anonymous MiB", "Resident MiB", "Peak resident MiB", "Restart, ms")
    with cluster(QUORATE, 1) as [member]:
        for rounds in range(1, 51):
            load([member], "fill --keys 100000 --value-bytes 8")
            if rounds in (5, 50):
                time.sleep(3)
                memory = [member.memory_mib(kind) for kind in ("RssAnon", "VmRSS", "VmHWM")]
                row(f"{rounds * 100_000:,}", *memory, member.restart_ms())


def bystanders() -> None:
    heading("Beside the puts", "Puts per second")
    for name, flag in [("Nothing", ""), ("100,000 watchers", "--idle-watchers"), ("100,000 leases", "--idle-leases")]:
        with cluster(QUORATE, 3) as members:
            row(name, load(members, f"{PUT} {flag and flag + '=100000'}")["per_second"])


def background() -> None:
    heading("During the puts", "Puts per second", "p99, ms", "Snapshots written or installed")

    def disturb(name: str, loaded: Sequence[Member], action: Callable[[], object]) -> None:
        before = sum(member.log().count(" snapshot index") for member in members)
        generator = start_load(loaded, "put --duration 3s --warm-up 0.5s")
        time.sleep(0.6)
        action()
        run = figures_of(generator)
        # One that began under the load can end after it.
        time.sleep(5)
        snapshots = sum(member.log().count(" snapshot index") for member in members) - before
        row(name, run["per_second"], f"{run['latency_ms']['p99']:.1f}", snapshots)

    def back_up() -> None:
        command = [str(QUORATE), "snapshot", "save", str(leader.folder.with_suffix(".backup"))]
        subprocess.run([*command, f"--endpoints=127.0.0.1:{leader.port}"], check=True, capture_output=True)

    def compact() -> None:
        leader.call("kv/compaction", {"revision": leader.status()["header"]["revision"]})

    with cluster(QUORATE, 3) as members:
        leader, _, last = members
        for _ in range(3):
            load(members, "fill --keys 500000")
        time.sleep(10)
        disturb("Nothing", members, lambda: None)
        disturb("A backup of 1.5 million revisions", members, back_up)
        last.kill()
        load(members[:2], "fill --keys 200000")
        last.start()
        disturb("A member replays its log and catches up", members[:2], last.await_read)
        disturb("A compaction of over a million revisions, and the snapshots that follow", members, compact)
        last.kill()
        for _ in range(2):
            load(members[:2], "fill --keys 500000")
        compact()
        time.sleep(10)
        last.start()
        disturb("A member is sent a snapshot", members[:2], last.await_read)


def overload() -> None:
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
    with cluster(QUORATE, 3) as members:
        flood("2,000 writers of 1 MiB", f"{PUT} --in-flight 2000 --value-bytes {MIB}")


PARTS: dict[str, Callable[[], None]] = {
    "growth": lambda: growth([(20_000, 256), (200_000, 256), (2_000_000, 256)]),
    "history": history,
    "bystanders": bystanders,
    "background": background,
    "overload": overload,
    "ten-gib": lambda: growth([(262_144, 4096), (2_621_440, 4096)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default, which needs 40 GiB of disk")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
