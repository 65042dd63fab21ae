"""Measures what snapshots, backups and compactions do to the writes beside them."""

import mmap
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence

from servers import MIB, QUORATE, Json, Member, cluster, figures_of, load, start_load
from table import heading, row

ROUNDS = 3
WINDOW = "put --warm-up 0.3s --duration 2.5s"


def settle(members: Sequence[Member]) -> None:
    """Waits until no snapshot is being written, and the files that the last one replaced have gone."""
    time.sleep(1)
    while any(member.is_writing_snapshot() for member in members):
        time.sleep(0.1)
    time.sleep(1)


def beside(members: Sequence[Member], action: Callable[[], object]) -> Json:
    # A virtual machine may have given its free memory back, and getting it again would slow some rows and not others.
    mmap.mmap(-1, 2048 * MIB, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE).close()
    generator = start_load(members, WINDOW)
    time.sleep(0.3)
    action()
    run = figures_of(generator)
    settle(members)
    return run


def back_up(member: Member) -> None:
    command = [str(QUORATE), "snapshot", "save", str(member.folder.with_suffix(".backup"))]
    subprocess.run([*command, f"--endpoints=127.0.0.1:{member.port}"], check=True, capture_output=True)


def compact(member: Member) -> None:
    member.call("kv/compaction", {"revision": member.status()["header"]["revision"]})


def one_round() -> dict[str, Json]:
    """The snapshot comes first, so that the next is not due until the compaction."""
    with cluster(QUORATE, 3) as members:
        leader = members[0]
        for _ in range(3):
            load(members, "fill --keys 500000")
        settle(members)
        while not leader.is_writing_snapshot():
            load(members, "put --warm-up 0 --duration 0.3s")
        return {
            "A snapshot on each member": beside(members, lambda: None),
            "Nothing": beside(members, lambda: None),
            "A backup": beside(members, lambda: back_up(leader)),
            "A compaction, and the snapshots that follow": beside(members, lambda: compact(leader)),
        }


def work() -> None:
    heading("During the puts", "Puts per second", "Of the quiet rate", "p99, ms", "Of the quiet p99")
    rounds = [
        {name: (run["per_second"], run["latency_ms"]["p99"]) for name, run in one_round().items()}
        for _ in range(ROUNDS)
    ]
    for name in sorted(rounds[0], key=lambda name: name != "Nothing"):
        rate, p99 = (statistics.median(runs[name][at] for runs in rounds) for at in range(2))
        shares = [statistics.median(runs[name][at] / runs["Nothing"][at] for runs in rounds) for at in range(2)]
        row(name, rate, f"{shares[0]:.0%}", f"{p99:.1f}", f"{shares[1]:.0%}")


def catching_up() -> None:
    heading("During the puts on two members", "Puts per second", "p99, ms")

    def report(name: str, run: Json) -> None:
        row(name, run["per_second"], f"{run['latency_ms']['p99']:.1f}")

    with cluster(QUORATE, 3) as [leader, follower, last]:
        others = [leader, follower]

        def bring_back() -> None:
            last.start()
            last.await_read()

        load(others, "fill --keys 500000")
        settle(others)
        report("The third follows", beside(others, lambda: None))
        last.kill()
        load(others, "fill --keys 50000")
        report("It starts, and replays its log", beside(others, bring_back))
        last.kill()
        for _ in range(2):
            load(others, "fill --keys 500000")
        compact(leader)
        settle(others)
        report("It starts, and is sent a snapshot", beside(others, bring_back))
