"""Measures etcd and Quorate in turn, with the same flags and load, and prints the table."""

import argparse
import contextlib
import html
import itertools
import random
import signal
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

from servers import PATIENCE_SECONDS, QUORATE, cluster, figures_of, load, start_load

Figures = dict[str, float]
ONE_CLIENT = "put --connections 1 --in-flight 1"
DEADLINE_SECONDS = 0.3
FILL = "fill --keys 200000"


def throughput(name: str, arguments: str, in_detail: bool = False, delay_ms: float = 0) -> Callable[[Path], Figures]:
    def measure(program: Path) -> Figures:
        with cluster(program, 3, delay_ms=delay_ms) as members:
            run = load(members, arguments)
            peak = sum(member.memory_mib("VmHWM") for member in members)
        details = {f"{name}, p99 in ms": run["latency_ms"]["p99"], f"{name}, peak memory in MiB": peak}
        return {f"{name}, per second": run["per_second"]} | (details if in_detail else {})

    return measure


def memory_and_restart(program: Path) -> Figures:
    with cluster(program, 1) as [member]:
        load([member], FILL)
        time.sleep(1)
        return {
            "Resident memory, MiB": member.memory_mib("VmRSS"),
            "Anonymous memory, MiB": member.memory_mib("RssAnon"),
            "Restart, ms": statistics.median(member.restart_ms() for _ in range(3)),
        }


def failover(program: Path) -> Figures:
    with cluster(program, 3) as [leader, *followers]:
        generator = start_load([random.choice(followers)], "steady --warm-up 0.2s --duration 4s --connections 1")
        time.sleep(random.uniform(0.5, 0.6))
        leader.kill()
        return {"Failover, ms": figures_of(generator)["longest_gap_ms"]}


def silent_leader(program: Path) -> Figures:
    """A stopped process closes no connection and answers nothing, just like a host that has lost power."""
    with cluster(program, 3, delay_ms=20) as [leader, *followers]:
        follower, acknowledged = random.choice(followers), [time.monotonic()]
        stop = threading.Timer(random.uniform(0.5, 0.6), leader.process.send_signal, [signal.SIGSTOP])
        stop.start()
        while acknowledged[-1] < acknowledged[0] + 1.5:
            if time.monotonic() > acknowledged[0] + PATIENCE_SECONDS:
                raise SystemExit(f"the leader is not replaced:\n{follower.log()[-2000:]}")
            with contextlib.suppress(OSError):
                follower.call("kv/put", {"key": "AA=="}, DEADLINE_SECONDS)
                acknowledged.append(time.monotonic())
        return {"Silent leader, ms": 1e3 * max(after - before for before, after in itertools.pairwise(acknowledged))}


WORKLOADS = {
    "put": throughput("Put", "put", in_detail=True),
    "txn": throughput("Txn", "txn --keys 4096 --value-bytes 1024"),
    "get": throughput("Get", "get"),
    "list": throughput("List", "list"),
    "put1": throughput("Put by one client", ONE_CLIENT),
    "apart1": throughput("The same, 1 ms apart", ONE_CLIENT, delay_ms=1),
    "apart20": throughput("The same, 20 ms apart", ONE_CLIENT, delay_ms=20),
    "watch": throughput("Watch events", "watch --connections 10"),
    "memory": memory_and_restart,
    "failover": failover,
    "silent": silent_leader,
}


def chart(ratios: Figures) -> str:
    """One bar for each ratio, and a line where etcd stands."""
    left, width, row = 220, 400, 26
    scale, height = width / max(1, *ratios.values()), row * (len(ratios) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left + width + 60}" height="{height}">',
        "<style>text { font: 13px sans-serif }</style>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (name, ratio) in enumerate(ratios.items()):
        top = row * number + 12
        parts += [
            f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{left}" y="{top}" width="{ratio * scale:.0f}" height="18" fill="#3b78b0"/>',
            f'<text x="{left + ratio * scale + 6:.0f}" y="{top + 14}">{ratio:.1f}</text>',
        ]
    parts += [
        f'<path d="M{left + scale:.0f} 6V{height - row - 8}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{left + scale - 14:.0f}" y="{height - 16}">etcd is 1; longer is better</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def row(name: str, pairs: list[tuple[float, float]]) -> tuple[float, str]:
    """The ratio of the medians, and the table's line. Each pair is the other program's figure, and Quorate's."""
    medians = tuple(statistics.median(side) for side in zip(*pairs))
    ratio, *each = ((b / a if name.endswith("per second") else a / b) for a, b in [medians, *pairs])
    cells = [name, *map(figure, medians), f"{ratio:.1f}", f"{min(each):.1f} to {max(each):.1f}"]
    return ratio, f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--etcd", type=Path, required=True, help="the program to compare with")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds has to be at least 1")

    print("| | etcd | Quorate | Times better | Over the rounds |\n| --- | --- | --- | --- | --- |")
    ratios = {}
    for workload in options.workloads or WORKLOADS:
        rounds = [[WORKLOADS[workload](each) for each in (options.etcd, QUORATE)] for _ in range(options.rounds)]
        for name in rounds[0][0]:
            ratios[name], line = row(name, [(theirs[name], ours[name]) for theirs, ours in rounds])
            print(line, flush=True)
    if options.chart:
        options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
