"""Measures how Quorate's costs grow with its data, and what background work and overload do to it."""

import argparse
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

import background
import overload
from servers import MIB, QUORATE, Member, cluster, free_ports, load
from table import heading, row


def warm(member: Member) -> None:
    """Reads the member's files into the page cache. Some machines drop what has not been read for a few seconds."""
    for path in member.data_files():
        with path.open("rb", buffering=0) as file:
            while file.read(MIB):
                pass


def cold_restart_ms(member: Member) -> float:
    member.kill()
    for path in member.data_files():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return member.restart_ms()


def growth(sizes: Sequence[tuple[int, int]]) -> None:
    """The restarts come straight after the last put, when the log is longest, and a snapshot may be half written."""
    memory, restarts = ["Anonymous MiB", "Disk MiB"], ["Restart, ms", "Cold restart, ms"]
    heading("Keys", "Value, B", "Puts per second", *memory, *restarts, "Pages per second")
    for keys, value_bytes in sizes:
        with cluster(QUORATE, 1) as [member]:
            data = f"--keys {keys} --value-bytes {value_bytes}"
            rate = load([member], f"fill {data}")["per_second"]
            member.process.send_signal(signal.SIGSTOP)
            warm(member)
            restart_ms = member.restart_ms(), cold_restart_ms(member)
            background.settle([member])
            anonymous = member.memory_mib("RssAnon")
            disk = sum(path.stat().st_size for path in member.folder.rglob("*")) / MIB
            warm(member)
            pages = load([member], f"page {data} --duration 3s")["per_second"]
            row(f"{keys:,}", value_bytes, rate, anonymous, disk, *restart_ms, pages)


def history() -> None:
    heading("Changes to 100,000 keys", "Anonymous MiB", "Resident MiB", "Peak resident MiB", "Restart, ms")
    with cluster(QUORATE, 1) as [member]:
        for rounds in range(1, 51):
            load([member], "fill --keys 100000 --value-bytes 8")
            if rounds in (5, 50):
                time.sleep(3)
                memory = [member.memory_mib(kind) for kind in ("RssAnon", "VmRSS", "VmHWM")]
                row(f"{rounds * 100_000:,}", *memory, member.restart_ms())


def znodes() -> None:
    heading("Znodes", "Data, B", "Anonymous MiB", "Resident MiB", "Peak resident MiB", "Restart, ms")
    url = f"zk://127.0.0.1:{free_ports(4)[-1]}"
    for data_bytes in (256, 1024):
        with cluster(QUORATE, 1, [f"--listen-zk-urls={url}"]) as [member]:
            fill = f"zk bench {url} --znodes=1000000 --value-bytes={data_bytes} --warm-up=0 --duration=1ms --keep"
            subprocess.run([QUORATE, *fill.split()], check=True, capture_output=True)
            background.settle([member])
            memory = [member.memory_mib(kind) for kind in ("RssAnon", "VmRSS", "VmHWM")]
            row("1,000,000", data_bytes, *memory, member.restart_ms())


def bystanders() -> None:
    heading("Beside the puts", "Puts per second")
    for name, flag in [("Nothing", ""), ("100,000 watchers", "--idle-watchers"), ("100,000 leases", "--idle-leases")]:
        with cluster(QUORATE, 3) as members:
            row(name, load(members, f"{overload.PUT} {flag and flag + '=100000'}")["per_second"])


PARTS: dict[str, Callable[[], None]] = {
    "growth": lambda: growth([(20_000, 256), (200_000, 256), (2_000_000, 256)]),
    "history": history,
    "znodes": znodes,
    "bystanders": bystanders,
    "background": background.work,
    "catching-up": background.catching_up,
    "overload": overload.floods,
    "large-writes": overload.large_writes,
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
