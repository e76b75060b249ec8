"""Runs hookbench for a benchmark, and reads its figures."""

import csv
import io
import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
BINARY = os.environ.get("HOOKBENCH", str(TOP / "target/release/hookbench"))
COPY_ARMS = "--hooks xdpgeneric,xdpgeneric-nolinear"
SAVE_NOTHING = ("report", "compare", "check")
Row = dict[str, str]


@dataclass(frozen=True)
class Run:
    rows: list[Row]
    seconds: float
    megabytes: float  # An upper bound: the kernel counts this script's memory until the exec.

    def row(self, arm: str, figure: str, versus: str = "", case: str = "") -> Row:
        """`figure` is a metric and a stat; the receiver's comes first."""
        return next(
            row
            for row in self.rows
            if (row["arm"], row["versus"], f"{row['metric']} {row['stat']}")
            == (arm, versus, figure)
            and case in row["params"]
        )

    def get(self, arm: str, figure: str, case: str = "") -> float:
        return float(self.row(arm, figure, case=case)["value"])

    def is_quiet(self) -> bool:
        """Whether its figures are from the quiet windows alone."""
        return self.get("", "machine used") < 100


def hookbench(arguments: str) -> Run:
    saves = [] if arguments.startswith(SAVE_NOTHING) else ["--output", "result.json"]
    command = [BINARY, *shlex.split(arguments), "--format", "csv", *saves]
    with open("stdout", "w+") as stdout, open("stderr", "w+") as stderr:
        start = time.monotonic()
        child = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.monotonic() - start
    if status != 0:
        raise SystemExit(f"hookbench {arguments} failed:\n{Path('stderr').read_text()}")
    rows = list(csv.DictReader(io.StringIO(Path("stdout").read_text())))
    return Run(rows, seconds, usage.ru_maxrss * 1024 / 1e6)


def compile_bpf(source: Path, built: Path, *options: str) -> None:
    headers = next(TOP.glob("target/release/build/libbpf-sys-*/out/include"))
    folders = [TOP / "programs/bpf", headers, Path(f"/usr/include/{os.uname().machine}-linux-gnu")]
    flags = ["-target", "bpf", "-O2", "-g", *(f"-I{folder}" for folder in folders), *options]
    subprocess.run(["clang", *flags, "-c", source, "-o", built], check=True, timeout=60)


def compile_fixture(name: str, *defines: str) -> str:
    built = "-".join([name, *defines]) + ".o"
    source = TOP / f"harness/tests/bpf/{name}.c"
    compile_bpf(source, Path(built), *(f"-D{define}" for define in defines))
    return built


def spread(values: list[float]) -> str:
    return f"{min(values):.4g} to {max(values):.4g}"
