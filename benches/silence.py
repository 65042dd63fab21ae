"""Stops a leader's process. It then closes no connection and answers nothing, just like a host that has lost power."""

import contextlib
import itertools
import random
import signal
import statistics
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from servers import PATIENCE_SECONDS, Figures, Member, cluster

DELAY_MS = 20
DEADLINE_SECONDS = 0.3
STOPS = 5
# It is shorter than the election timeout, so any election that follows is needless.
PAUSE_SECONDS = 0.95


def leader_first(members: Sequence[Member]) -> list[Member]:
    for member in members:
        member.await_read()
    return sorted(members, key=Member.leads, reverse=True)


def longest_gap_ms(leader: Member, follower: Member) -> float:
    acknowledged, delay = [time.monotonic()], random.uniform(0.2, 0.3)
    threading.Timer(delay, leader.process.send_signal, [signal.SIGSTOP]).start()
    while acknowledged[-1] < acknowledged[0] + delay + 0.5:
        if time.monotonic() > acknowledged[0] + PATIENCE_SECONDS:
            raise SystemExit(f"the leader is not replaced:\n{follower.log()[-2000:]}")
        with contextlib.suppress(OSError):
            follower.call("kv/put", {"key": "AA=="}, DEADLINE_SECONDS)
            acknowledged.append(time.monotonic())
    return 1e3 * max(after - before for before, after in itertools.pairwise(acknowledged))


def elections_after_a_pause(leader: Member) -> int:
    term = int(leader.status()["raftTerm"])
    time.sleep(random.uniform(0, 0.1))
    leader.process.send_signal(signal.SIGSTOP)
    time.sleep(PAUSE_SECONDS)
    leader.process.send_signal(signal.SIGCONT)
    time.sleep(0.3)
    return int(leader.status()["raftTerm"]) - term


def measure(program: Path) -> Figures:
    with cluster(program, 3, delay_ms=DELAY_MS) as members:
        elections, gaps = 0, []
        for _ in range(STOPS):
            elections += elections_after_a_pause(leader_first(members)[0])
            leader, *followers = leader_first(members)
            gaps.append(longest_gap_ms(leader, random.choice(followers)))
            leader.process.send_signal(signal.SIGCONT)
            time.sleep(0.3)
        return {
            "Silent leader, median in ms": statistics.median(gaps),
            "Silent leader, worst in ms": max(gaps),
            "Needless elections": elections,
        }
