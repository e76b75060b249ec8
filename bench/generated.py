#!/usr/bin/env python3
"""Checks generated programs against their exports, here or in a guest. Run as root.

It exits with 1 if any export differs from its original, if `check` fails on a program that loads at
XDP, or if over 5% are refused. They use only the helpers that the rewrite supports.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from generator import Generator
from running import BINARY, TOP, compile_bpf

FIRST_WITH_DYNPTRS = (6, 4)
PROGRAMS_PER_BOOT = 25
SECONDS_PER_PROGRAM = 30
CHECK_EACH = """for object in *.o; do
	hookbench check "$object:entry" --format json >"${object%.o}.json" 2>"${object%.o}.err"
done
rm ./*.o
"""
PROGRESS = re.compile(r"^after \d+ s: .*\n", re.MULTILINE)
MAX_REFUSED = 0.05
DIFFER = "differ"
FAILED = "load at XDP, and check failed"
REFUSED = "are refused"


def release_of(kernel: Path | None) -> tuple[int, ...]:
    name = next(kernel.glob("**/lib/modules/*")).name if kernel else os.uname().release
    return tuple(int(number) for number in name.split(".")[:2])


def compile_program(seed: int, has_dynptrs: bool, folder: Path) -> None:
    source = folder / f"{seed}.c"
    source.write_text(Generator(seed, has_dynptrs).source())
    compile_bpf(source, folder / f"given/{seed}.o", "-w")


def check_all(seeds: range, kernel: Path | None, folder: Path) -> None:
    """Leaves each one's findings and errors in `folder`."""
    (folder / "given").mkdir(exist_ok=True)
    has_dynptrs = release_of(kernel) >= FIRST_WITH_DYNPTRS
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda seed: compile_program(seed, has_dynptrs, folder), seeds))
    (folder / "script").write_text(CHECK_EACH)
    if kernel:
        command = [str(TOP / "harness/tests/guest/boot"), str(kernel), "script", "tun"]
    else:
        command = ["sh", "-c", "mv given/*.o . && . ./script"]
    environment = os.environ | {"PATH": f"{Path(BINARY).parent}:{os.environ['PATH']}"}
    limit = 60 + SECONDS_PER_PROGRAM * len(seeds)
    subprocess.run(command, cwd=folder, env=environment, check=True, timeout=limit)
    for done in (folder / "given").iterdir():
        done.unlink()


def classify(seed: int, folder: Path) -> tuple[str, str]:
    """The kind of result, and what to print about it."""
    error = PROGRESS.sub("", (folder / f"{seed}.err").read_text())
    if "can't run at tc" in error:
        return REFUSED, error
    if error:
        return ("don't load at XDP", "") if "at XDP" in error else (FAILED, error)
    findings = json.loads((folder / f"{seed}.json").read_text())
    differences = findings["differences"]
    if differences or any(counts["unreproduced"] for counts in findings["scenarios"]):
        return DIFFER, json.dumps(differences or findings["scenarios"], indent=1)
    gro = "off" if findings["turns_gro_off"] else "on"
    return f"don't differ at all, with GRO {gro}", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="of programs that load at XDP")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--kernel", type=os.path.abspath, help="an unpacked kernel package")
    parser.add_argument("--keep", type=os.path.abspath, help="a folder for sources and findings")
    options = parser.parse_args()
    kernel = Path(options.kernel) if options.kernel else None
    kinds = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch)
        folder.mkdir(exist_ok=True)
        while (lacking := options.count - kinds.total() + kinds["don't load at XDP"]) > 0:
            start = options.first + kinds.total()
            if kinds.total() > 2 * options.count + PROGRAMS_PER_BOOT:
                sys.exit("most of the programs don't load at XDP")
            seeds = range(start, start + min(lacking, PROGRAMS_PER_BOOT))
            check_all(seeds, kernel, folder)
            for seed in seeds:
                kind, details = classify(seed, folder)
                kinds[kind] += 1
                if details:
                    print(f"seed {seed}: {details}", flush=True)
    for kind, count in kinds.most_common():
        print(f"{count} {kind}")
    sys.exit(kinds[DIFFER] + kinds[FAILED] > 0 or kinds[REFUSED] > MAX_REFUSED * options.count)


if __name__ == "__main__":
    main()
