"""Draws mechanical mutants of the crates log, state and engine, and reports what kills each.

A mutant is tried only against the seeds and tests that reach its function. docs/simulation.md gives the method.
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from mutation_switches import ROOT, Copy, Mutant, errors_in, list_mutants

# A mutant may allocate without end.
MEMORY_BYTES_MAX = 8 << 30
CONTROL_SECONDS_MAX = 600
# This test is a sweep, which has had its turn.
SWEEP_TEST = "seeds::a_fixed_set_of_seeds_is_clean_and_reaches_every_rare_path"

In = TypeVar("In")
Out = TypeVar("Out")


@dataclass
class Trial:
    """One seed or one test, with how long it takes and which switches it reaches when no mutant is on."""

    name: str
    command: list[str]
    folder: Path
    seconds: float = 0
    reached: set[int] = field(default_factory=set)

    def passes(self, variables: dict[str, str], seconds_max: float) -> bool:
        quiet = subprocess.DEVNULL
        environment = os.environ | variables
        with subprocess.Popen(
            self.command, cwd=self.folder, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, process_group=0
        ) as process:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_BYTES_MAX, MEMORY_BYTES_MAX))
                process.wait(seconds_max)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.returncode == 0

    def passes_control(self) -> bool:
        with tempfile.NamedTemporaryFile("r") as reached:
            began = time.monotonic()
            passes = self.passes({"MUTANTS_REACHED": reached.name}, CONTROL_SECONDS_MAX)
            self.seconds, self.reached = time.monotonic() - began, set(map(int, reached))
        if not passes:
            print(f"{self.name} fails with no mutant on, and is left out", flush=True)
        return passes

    def kills(self, mutant: Mutant) -> bool:
        return not self.passes({"MUTANT": str(mutant.number)}, 10 + 4 * self.seconds)


def in_parallel(work: Callable[[In], Out], items: Iterable[In], threads: int) -> list[Out]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def draw_sample(copy: Copy, size: int, draw: int) -> list[Mutant]:
    listed = list_mutants()
    random.Random(draw).shuffle(listed)
    for drawn in range(2 * size, len(listed) + 2 * size, size):
        sample = copy.keep_those_that_compile(listed[:drawn])[:size]
        if len(sample) == size:
            break
    print(f"draw {draw}: {len(sample)} of the first {listed.index(sample[-1]) + 1} of {len(listed)} mutants compile")
    return sample


def build(copy: Copy, mutants: list[Mutant], *arguments: str) -> list[tuple[str, Path, bool]]:
    """Returns each executable, with its package's folder and whether it holds tests."""
    copy.plant(mutants)
    built = copy.cargo(*arguments)
    if built.returncode != 0:
        raise SystemExit("".join(text for *_, text in errors_in(built.stdout)))
    artifacts = (each for each in map(json.loads, built.stdout.splitlines()) if each.get("executable"))
    return [(each["executable"], Path(each["manifest_path"]).parent, each["profile"]["test"]) for each in artifacts]


def seeds_of(copy: Copy, mutants: list[Mutant], count: int, whole_count: int) -> list[Trial]:
    [(sim, folder, _)] = build(copy, mutants, "build", "--profile=instrumented", "--package=quorate-sim")
    # A part of a seed runs just as it does in the whole seed, and the cheap parts kill most mutants.
    parts = [(["--direct-only"], count), (["--extra-only"], count), ([], whole_count)]
    return [
        Trial(" ".join([f"seed {seed}", *flags]), [sim, "run", "--no-shrink", f"--seed={seed}", *flags], folder)
        for flags, seeds in parts
        for seed in range(seeds)
    ]


def tests_of(copy: Copy, mutants: list[Mutant]) -> list[Trial]:
    tests = []
    for executable, folder, holds_tests in build(copy, mutants, "test", "--no-run"):
        listing = subprocess.check_output([executable, "--list", "--format=terse"], text=True) if holds_tests else ""
        names = (line.removesuffix(": test") for line in listing.splitlines())
        tests += [Trial(name, [executable, "--exact", name], folder) for name in names if name != SWEEP_TEST]
    return tests


def survivors_of(
    mutants: list[Mutant], trials: list[Trial], threads: int, killer_of: Callable[[Mutant, list[Trial]], Trial | None]
) -> list[Mutant]:
    sound = [trial for trial, passes in zip(trials, in_parallel(Trial.passes_control, trials, threads)) if passes]

    def survives(mutant: Mutant) -> bool:
        reaching = [trial for trial in sound if mutant.number in trial.reached]
        killer = killer_of(mutant, reaching)
        verdict = f"killed by {killer.name}" if killer else f"alive, though {len(reaching)} reach it"
        print(f"{mutant.name}: {verdict}\n", end="", flush=True)
        return killer is None

    return [mutant for mutant, is_alive in zip(mutants, in_parallel(survives, mutants, threads)) if is_alive]


def main() -> None:
    parser = argparse.ArgumentParser(prog="just mutation-score", description=__doc__)
    parser.add_argument("--sample", type=int, default=160, help="how many mutants to draw (160)")
    parser.add_argument("--draw", type=int, default=random.randrange(10**6), help="repeats an earlier run's sample")
    parser.add_argument("--seeds", type=int, default=200, help="how many seeds a mutant meets (200)")
    parser.add_argument("--whole-seeds", type=int, help="how many of them also run their main cluster (all)")
    parser.add_argument("--test-seconds", type=int, default=600, help="a mutant's time for tests; 0 runs none (600)")
    options, cores = parser.parse_args(), os.cpu_count() or 1
    if min(options.sample, options.seeds) < 1:
        parser.error("it takes at least one mutant and one seed")
    if not shutil.which("cargo-mutants"):
        raise SystemExit("this needs cargo-mutants: run 'cargo install --locked cargo-mutants'")

    def killing_seed(mutant: Mutant, seeds: list[Trial]) -> Trial | None:
        return next((seed for seed in seeds if seed.kills(mutant)), None)

    def killing_test(mutant: Mutant, tests: list[Trial]) -> Trial | None:
        deadline, words = time.monotonic() + options.test_seconds, set(Path(mutant.file).with_suffix("").parts)
        # The quickest come first, and a test that is named after the mutant's module counts as ten times as quick.
        tests.sort(key=lambda test: test.seconds / (10 if words & set(test.name.split("::")) else 1))
        # A test has to fail twice, since a busy machine can fail it too.
        return next((it for it in tests if time.monotonic() < deadline and it.kills(mutant) and it.kills(mutant)), None)

    copy = Copy(Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "mutation-score")
    sample = draw_sample(copy, options.sample, options.draw)
    seeds = seeds_of(copy, sample, options.seeds, options.seeds if options.whole_seeds is None else options.whole_seeds)
    alive = survivors_of(sample, seeds, cores, killing_seed)
    by_sweep = len(sample) - len(alive)
    print(f"the sweep kills {by_sweep} of {len(sample)}: {by_sweep / len(sample):.0%}", flush=True)
    if alive and options.test_seconds > 0:
        # The tests of real processes mostly wait.
        alive = survivors_of(alive, tests_of(copy, alive), cores + 2, killing_test)
        by_all = len(sample) - len(alive)
        print(f"only other tests kill {by_all - by_sweep}, so all together kill {by_all}: {by_all / len(sample):.0%}")
    print("survivors:", *sorted(mutant.name for mutant in alive), sep="\n  ")


if __name__ == "__main__":
    main()
