"""Measures how fast the scheduler places instances through three members, and what losing a host costs."""

import base64
import json
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from servers import PATIENCE_SECONDS, QUORATE, Json, Member, cluster
from table import heading, row

INSTANCES_PER_HOST = 20
LOSSES = 9
PLACEMENTS = "/quorate/placements/"


def encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def count(member: Member, prefix: str, **filters: int) -> int:
    keys: Json = {"key": encoded(prefix), "range_end": encoded(prefix[:-1] + "0")}
    if filters:
        return len(member.call("kv/range", {**keys, **filters, "keys_only": True}).get("kvs", []))
    return int(member.call("kv/range", {**keys, "count_only": True}).get("count", 0))


def add_host(member: Member, number: int) -> None:
    """As an agent would, but with a lease that needs no renewal."""
    record = {
        "version": 1,
        "agent": f"{number:016x}",
        "datacenter": "dc1",
        "address": f"10.0.{number // 256}.{number % 256}",
        "capacity": {"cpu": 16, "memory": "64GiB"},
        "labels": {},
        "ttl_seconds": 15,
    }
    member.call("lease/grant", {"ID": number, "TTL": 3600})
    put = {"key": encoded(f"/quorate/hosts/h{number}"), "value": encoded(json.dumps(record)), "lease": number}
    member.call("kv/put", put)


def seconds_until(holds: Callable[[], bool], began: float, pause: float) -> float:
    while not holds():
        if time.monotonic() - began > PATIENCE_SECONDS:
            raise SystemExit("the scheduler has not finished")
        time.sleep(pause)
    return time.monotonic() - began


def lose_host(member: Member, number: int, instances: int) -> tuple[float, int, int]:
    """Returns the milliseconds until all are placed again, the instances that it had, and the placements written."""
    own = f"{PLACEMENTS}h{number}/"
    had, began = count(member, own), time.monotonic()
    revision = int(member.call("lease/revoke", {"ID": number})["header"]["revision"])
    took = seconds_until(lambda: count(member, own) == 0 and count(member, PLACEMENTS) == instances, began, 0.001)
    return took * 1e3, had, count(member, PLACEMENTS, min_mod_revision=revision)


def measure(hosts: int, services: int, policy: str) -> None:
    instances = hosts * INSTANCES_PER_HOST
    rest = f"instances = {instances // services}\nplacement.policy = '{policy}'\nresources = {{ cpu = 0.5, memory = '1G' }}"
    specs = [{"text": f"name = 's{number}'\ncommand = ['serve']\n{rest}"} for number in range(services)]
    with cluster(QUORATE, 3) as [_, follower, _]:
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda number: add_host(follower, number), range(1, hosts + 1)))
        began = time.monotonic()
        follower.call("service/apply", {"specs": specs})
        took = seconds_until(lambda: count(follower, PLACEMENTS) == instances, began, 0.02)
        time.sleep(2)
        losses = [lose_host(follower, hosts - number, instances) for number in range(LOSSES)]
    millis, had, written = (statistics.median(each) for each in zip(*losses, strict=True))
    row(f"{instances:,}", f"{hosts:,}", f"{services:,}", policy, instances / took, f"{millis:.1f}", had, written)


def main() -> None:
    names = "Instances", "Hosts", "Services", "Policy", "Placed per second", "A host's loss, ms", "Its instances"
    heading(*names, "Placements written")
    measure(500, 1, "balance")
    for services, policy in [(1, "balance"), (1, "pack"), (1000, "balance"), (1000, "prefer-separate")]:
        measure(5000, services, policy)


if __name__ == "__main__":
    main()
