"""Builds many of cargo-mutants' mutants into one copy of the sources, each behind a switch.

A mutated function begins with `if crate::mutant(N) { return { ...the mutated body... }; }`. The variable MUTANT names
the switch that is on. If MUTANTS_REACHED names a file, each process appends the switches that it reaches.
"""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CRATES = ["log", "state", "engine"]

SWITCH = """
#[allow(dead_code)]
fn mutant(number: usize) -> bool {
    use std::io::Write;
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    use std::sync::LazyLock;

    static CHOSEN: LazyLock<Option<usize>> = LazyLock::new(|| std::env::var("MUTANT").ok()?.parse().ok());
    static REACHED: [AtomicBool; COUNT] = [const { AtomicBool::new(false) }; COUNT];
    if !REACHED[number].load(Relaxed) {
        REACHED[number].store(true, Relaxed);
        if let Ok(path) = std::env::var("MUTANTS_REACHED")
            && let Ok(mut file) = std::fs::File::options().append(true).open(path)
        {
            file.write_all(format!("{number}\\n").as_bytes()).ok();
        }
    }
    *CHOSEN == Some(number)
}
"""
KEEP_SWITCHES = '.env_clear().envs(std::env::vars().filter(|(name, _)| name.starts_with("MUTANT")))'


@dataclass(frozen=True)
class Mutant:
    number: int
    name: str
    file: str
    # The index of the line that opens the function's body.
    opening: int
    body: str


def list_mutants() -> list[Mutant]:
    """Every mutant within a function. A constant cannot depend on a switch."""
    command = ["cargo", "mutants", "--list", "--json", *(f"--package=quorate-{crate}" for crate in CRATES)]
    mutants: list[Mutant] = []
    for listed in json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout):
        # cargo-mutants takes a file of test helpers for product code.
        if not listed["function"] or "tests" in Path(listed["file"]).with_suffix("").parts:
            continue
        lines = (ROOT / listed["file"]).read_text().splitlines(keepends=True)
        first, last = (listed["function"]["span"][side]["line"] - 1 for side in ("start", "end"))
        # rustfmt ends a line with the brace that opens a body, and gives the closing one a line of its own.
        opening = next(at for at in range(first, last) if re.match(r"(?!\s*//).*\{$", lines[at]))
        start, end = (
            len("".join(lines[opening + 1 : place["line"] - 1])) + place["column"] - 1
            for place in (listed["span"]["start"], listed["span"]["end"])
        )
        body = "".join(lines[opening + 1 : last])
        # The span of a struct's field leaves its comma out.
        rest = body[end:].removeprefix(",") if listed["genre"] == "StructField" else body[end:]
        mutated = body[:start] + listed["replacement"] + rest
        mutants.append(Mutant(len(mutants), listed["name"], listed["file"], opening, mutated))
    return mutants


class Copy:
    """A copy of the sources, with a build folder of its own."""

    def __init__(self, work: Path) -> None:
        self.source, self.build = work / "source", work / "build"
        self.mutated_files: set[str] = set()
        shutil.rmtree(self.source, ignore_errors=True)
        listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
        for file in subprocess.run(
            listing, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.splitlines():
            (self.source / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, self.source / file)
        # The process tests clear the environment of the members that they start.
        launcher = self.source / "tests/support/process.rs"
        launcher.write_text(launcher.read_text().replace(".env_clear()", KEEP_SWITCHES))

    def cargo(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Runs Cargo on the copy, and returns its messages as lines of JSON."""
        place = [f"--manifest-path={self.source}/Cargo.toml", f"--target-dir={self.build}"]
        command = ["cargo", *arguments, *place, "--locked", "--quiet", "--message-format=json"]
        return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)

    def plant(self, mutants: list[Mutant]) -> dict[Mutant, range]:
        """Puts just these mutants into the copy, and returns the numbers of the lines that each takes."""
        roots = {f"crates/{crate}/src/lib.rs" for crate in CRATES}
        switch = SWITCH.replace("COUNT", str(1 + max(mutant.number for mutant in mutants)))
        by_place, spans = defaultdict(list), {}
        for mutant in mutants:
            by_place[mutant.file, mutant.opening].append(mutant)
        self.mutated_files |= roots | {mutant.file for mutant in mutants}
        for file in self.mutated_files:
            lines = []
            for at, line in enumerate((ROOT / file).read_text().splitlines(keepends=True)):
                lines.append(line)
                for mutant in by_place[file, at]:
                    first = len(lines) + 1
                    lines += [
                        f"if crate::mutant({mutant.number}) {{ return {{\n",
                        *mutant.body.splitlines(True),
                        "}; }\n",
                    ]
                    spans[mutant] = range(first, len(lines) + 1)
            text = "".join(lines) + (switch if file in roots else "")
            if (self.source / file).read_text() != text:
                (self.source / file).write_text(text)
        return spans

    def keep_those_that_compile(self, mutants: list[Mutant]) -> list[Mutant]:
        """One error can hide another, so this drops mutants and checks again until no error is left."""
        while True:
            spans = self.plant(mutants)
            checked = self.cargo("check", "--keep-going", "--package=quorate-sim")
            if checked.returncode == 0:
                return mutants
            errors, broken = errors_in(checked.stdout), set()
            for file, line, _ in errors:
                before = [mutant for mutant in mutants if mutant.file == file and spans[mutant].start <= line]
                within = [mutant for mutant in before if line in spans[mutant]]
                # Two bodies cannot return one `impl Trait`, and the error is then in the original body.
                broken.update(within or [each for each in before if each.opening == max(it.opening for it in before)])
            if not broken:
                raise SystemExit("the sources do not compile:\n" + "".join(text for *_, text in errors))
            mutants = [mutant for mutant in mutants if mutant not in broken]


def errors_in(messages: str) -> list[tuple[str, int, str]]:
    """The file, the line and the text of each of the compiler's errors."""
    errors = []
    for message in (json.loads(line).get("message", {}) for line in messages.splitlines()):
        for span in message["spans"] if message.get("level") == "error" else []:
            is_primary = span["is_primary"]
            while span["expansion"]:
                span = span["expansion"]["span"]
            if is_primary:
                errors.append((span["file_name"], span["line_start"], message["rendered"]))
    return errors
