"""Measures etcd and Quorate in turn, with the same flags and load, and prints the table."""

import argparse
import functools
import html
import random
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import floors
import kubernetes
import silence
from servers import QUORATE, Figures, cluster, figures_of, load, start_load

ONE_CLIENT = "put --connections 1 --in-flight 1"
FILL = "fill --keys 200000"
# A figure whose name ends in this is the best that the row of that name could be.
BOUND = ", at best"
HEARTBEAT_MS, ELECTION_MS = 100, 1000


def cpu_of_ended_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def throughput(name: str, arguments: str, in_detail: bool = False) -> Callable[[Path], Figures]:
    """The ceiling is the rate at which the generator's one thread would be busy all the time."""

    def measure(program: Path) -> Figures:
        with cluster(program, 3) as members:
            empty = sum(member.memory_mib("VmHWM") for member in members)
            if arguments in ("get", "list"):
                load(members, "fill")
            began, cpu_before = time.monotonic(), cpu_of_ended_children()
            run = load(members, arguments)
            busy = (cpu_of_ended_children() - cpu_before) / (time.monotonic() - began)
            peak = sum(member.memory_mib("VmHWM") for member in members)
        rate, memory = f"{name}, per second", f"{name}, peak memory in MiB"
        details = {f"{name}, p99 in ms": run["latency_ms"]["p99"], memory: peak, memory + BOUND: empty}
        return {rate: run["per_second"], rate + BOUND: run["per_second"] / busy} | (details if in_detail else {})

    return measure


def one_client(name: str, delay_ms: float = 0) -> Callable[[Path], Figures]:
    def measure(program: Path) -> Figures:
        with cluster(program, 3, delay_ms=delay_ms) as members:
            figures = {f"{name}, per second": load(members, ONE_CLIENT)["per_second"]}
        if program == QUORATE:
            figures[f"{name}, per second{BOUND}"] = 1 / (1 / floors.bare_writes_per_second() + 2 * delay_ms / 1e3)
        return figures

    return measure


def memory_and_restart(program: Path) -> Figures:
    """The floors are the figures of an empty member."""
    with cluster(program, 1) as [member]:

        def figures(suffix: str) -> Figures:
            time.sleep(1)
            return {
                f"Resident memory, MiB{suffix}": member.memory_mib("VmRSS"),
                f"Anonymous memory, MiB{suffix}": member.memory_mib("RssAnon"),
                f"Restart, ms{suffix}": statistics.median(member.restart_ms() for _ in range(3)),
            }

        empty = figures(BOUND) if program == QUORATE else {}
        load([member], FILL)
        return figures("") | empty


def failover(program: Path) -> Figures:
    """The floor is the half heartbeat for which a follower makes sure that the leader is silent."""
    with cluster(program, 3) as [leader, *followers]:
        generator = start_load([random.choice(followers)], "steady --warm-up 0.2s --duration 4s --connections 1")
        time.sleep(random.uniform(0.5, 0.6))
        leader.kill()
        return {"Failover, ms": figures_of(generator)["longest_gap_ms"], f"Failover, ms{BOUND}": HEARTBEAT_MS / 2}


def silent_leader(program: Path) -> Figures:
    """The floor is the election timeout, and one round trip each for the pre-vote, the vote and the write."""
    return silence.measure(program) | {f"Silent leader, median in ms{BOUND}": ELECTION_MS + 6 * silence.DELAY_MS}


def workloads(kube_apiserver: Path) -> dict[str, Callable[[Path], Figures]]:
    return {
        "put": throughput("Put", "put", in_detail=True),
        "txn": throughput("Txn", "txn --keys 4096 --value-bytes 1024"),
        "get": throughput("Get", "get"),
        "list": throughput("List", "list"),
        "put1": one_client("Put by one client"),
        "apart1": one_client("The same, 1 ms apart", delay_ms=1),
        "apart20": one_client("The same, 20 ms apart", delay_ms=20),
        "watch": throughput("Watch events", "watch --connections 10"),
        "memory": memory_and_restart,
        "failover": failover,
        "silent": silent_leader,
        "kubernetes": functools.partial(kubernetes.measure, kube_apiserver=kube_apiserver),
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


def times_better(name: str, theirs: float, ours: float) -> float:
    return ours / theirs if name.endswith("per second") else theirs / ours


def row(name: str, pairs: list[tuple[float, float]]) -> tuple[float | None, str]:
    """The ratio of the medians, and the table's line. Each pair is the other program's figure, and Quorate's."""
    theirs, ours = zip(*pairs)
    if name.endswith("elections"):
        return None, f"| {name}, in all rounds | {sum(theirs):.0f} | {sum(ours):.0f} | | |"
    medians = statistics.median(theirs), statistics.median(ours)
    ratio, *each = (times_better(name, *pair) for pair in [medians, *pairs])
    cells = [name, *map(figure, medians), f"{ratio:.1f}", f"{min(each):.1f} to {max(each):.1f}"]
    return ratio, f"| {' | '.join(cells)} |"


def share_of_bound(name: str, rounds: list[Figures]) -> str:
    if name + BOUND not in rounds[0]:
        return " | |"
    bound, ours = (statistics.median(figures[each] for figures in rounds) for each in (name + BOUND, name))
    return f" {figure(bound)} | {times_better(name, bound, ours):.0%} |"


def main() -> None:
    names = list(workloads(Path()))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--peers", type=Path, required=True, help="the folder with etcd and kube-apiserver")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of so many")
    parser.add_argument("--chart", type=Path, help="write the ratios to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(names):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds has to be at least 1")

    print("| | etcd | Quorate | Times better | Over the rounds | Floor or ceiling | Share of it |")
    print("| --- " * 7 + "|")
    ratios, peers = {}, options.peers.absolute()
    for workload in options.workloads or names:
        measure = workloads(peers / "kube-apiserver")[workload]
        rounds = [(measure(peers / "etcd"), measure(QUORATE)) for _ in range(options.rounds)]
        for name in (name for name in rounds[0][1] if not name.endswith(BOUND)):
            ratio, line = row(name, [(theirs[name], ours[name]) for theirs, ours in rounds])
            print(line + share_of_bound(name, [ours for _, ours in rounds]), flush=True)
            if ratio is not None:
                ratios[name] = ratio
    if options.chart:
        options.chart.write_text(chart(ratios))


if __name__ == "__main__":
    main()
