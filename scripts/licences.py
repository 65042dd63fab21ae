"""Fails if a dependency has no licence under which it can be part of an Apache-2.0 program."""

import json
import re
import subprocess
import sys

# MPL-2.0 binds only that crate's own files, which are used unchanged.
ALLOWED = {
    *("0BSD", "Apache-2.0", "Apache-2.0 WITH LLVM-exception", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0"),
    *("ISC", "MIT", "MIT-0", "MPL-2.0", "MPL-2.0+", "Unicode-3.0", "Unlicense", "Zlib"),
}
# These give a file in place of an expression. Each version's file has been read.
LICENCE_FILES = {("libyaml-safer", "0.3.0"): "MIT"}


def is_allowed(expression: str) -> bool:
    """Of an SPDX expression, in which AND binds more tightly than OR.

    >>> [is_allowed(text) for text in ("MIT/GPL-3.0", "MIT AND GPL-3.0", "(GPL-3.0 OR ISC) AND MIT", "")]
    [True, False, True, False]
    """
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if is_allowed(inner[1]) else "refused")
    choices = expression.replace("/", " OR ").split(" OR ")
    return any(all(name.strip() in ALLOWED for name in choice.split(" AND ")) for choice in choices)


def main() -> None:
    packages = json.loads(subprocess.check_output(["cargo", "metadata", "--locked", "--format-version=1"]))["packages"]
    for each in packages:
        each["license"] = each["license"] or LICENCE_FILES.get((each["name"], each["version"]))
    if refused := [each for each in packages if not is_allowed(each["license"] or "")]:
        sys.exit("\n".join(f"{each['name']} {each['version']} has the licence {each['license']}" for each in refused))
    print(f"the licences of all {len(packages)} crates are allowed")


if __name__ == "__main__":
    main()
