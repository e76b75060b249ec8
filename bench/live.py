"""Times `--maps-from` with a large live map."""

import argparse
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from running import BINARY, compile_fixture, hookbench, spread

REPEATS = 5
# The export runs for as long as this shell's namespaces last, which is until its input ends.
ATTACH = """set -e
mount -t bpf none /sys/fs/bpf
ip link add name wire type veth
HOOKBENCH_JOURNAL=$PWD/journal "$0" attach tc.o --dev wire --map "rules[2..$1]={mark=1}" | head -1
cat"""


@contextmanager
def running(entries: int) -> Iterator[str]:
    """Yields the argument of --maps-from."""
    command = ["unshare", "--net", "--mount", "sh", "-c", ATTACH, BINARY, str(entries + 1)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        assert shell.stdout
        found = re.search(rb"as program (\d+)", shell.stdout.readline())
        if not found:
            raise SystemExit("the program wasn't attached")
        yield f"id:{int(found[1])}"


def live(_: argparse.Namespace) -> None:
    for kind in ["HASH", "PERCPU_HASH"]:
        program = compile_fixture("large", f"KIND=BPF_MAP_TYPE_{kind}")
        export = [BINARY, "export", program, "--output", "tc.o"]
        subprocess.run(export, check=True, capture_output=True, timeout=60)
        for entries in [1, 1_000_000]:
            with running(entries) as source:
                for command in ["run --program", "check"]:
                    runs = [
                        hookbench(f"{command} {program} --maps-from {source}")
                        for _ in range(REPEATS)
                    ]
                    seconds = spread([run.seconds for run in runs])
                    megabytes = max(run.megabytes for run in runs)
                    name = f"{kind}, {entries} entries, {command.split()[0]}"
                    print(f"{name}: {seconds} s, {megabytes:.0f} MB")
