"""The benchmarks that ask whether a figure repeats. Each is spread over more than ten minutes."""

import argparse
import itertools
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from running import BINARY, COPY_ARMS, Row, Run, compile_fixture, hookbench, spread

REPEATS = 20
SECONDS_BETWEEN_REPEATS = 32
WITHIN, OVER, COULD_NOT_TELL = 0, 3, 4
LINEARIZATION = ("xdpgeneric", "entry p50", "xdpgeneric-nolinear")
WHOLE_COST = ("xdpgeneric", "cost cpu_per_packet", "cls_bpf")
COST_RATIO = ("xdpgeneric", "cost_ratio cpu_per_packet", "cls_bpf")
ENTRY_RATIO = ("xdpgeneric", "entry_ratio p50", "xdpgeneric-nolinear")
BUSY_SHARES = [0.5, 1.0]


def gate(*arguments: str) -> int:
    """The exit status of a command with --fail-above."""
    status = subprocess.run([BINARY, *arguments], capture_output=True, timeout=120).returncode
    if status not in (WITHIN, OVER, COULD_NOT_TELL):
        raise SystemExit(f"hookbench {shlex.join(arguments)} failed with status {status}")
    return status


def excludes(value: float, row: Row) -> bool:
    return not float(row["low"]) <= value <= float(row["high"])


def deviation(values: list[float]) -> str:
    share = statistics.stdev(values) / statistics.mean(values)
    return f"{spread(values)}; deviation / mean {share:.2%}"


def percent(shares: list[float]) -> str:
    return f"{100 * min(shares):.0f} to {100 * max(shares):.0f}%"


def margin(row: Row) -> float:
    return (float(row["high"]) - float(row["low"])) / 2 / abs(float(row["value"]))


def report(file: Path, *options: str) -> str:
    """The short form, on one line."""
    command = [BINARY, "report", str(file), "--format", "mail", *options]
    text = subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout
    return " ".join(text.split())


def default(_: argparse.Namespace) -> None:
    """A machine keeps one state for minutes, so the runs are spread over more than ten."""
    runs, null_runs, cold_runs, fastest, files = [], [], [], [], []
    disturbed: dict[float, list[Run]] = {share: [] for share in BUSY_SHARES}
    start = time.monotonic()
    for turn in range(REPEATS):
        time.sleep(max(0, start + turn * SECONDS_BETWEEN_REPEATS - time.monotonic()))
        runs.append(hookbench("run"))
        files.append(Path("result.json").rename(f"default-{turn}.json"))
        share = BUSY_SHARES[turn % len(BUSY_SHARES)]
        disturbed[share].append(beside_a_busy_loop(share))
        null_runs.append(hookbench("run --hooks cls_bpf,cls_bpf"))
        cold_runs.append(hookbench(f"run {COPY_ARMS} --cache cold"))
        fastest.append(cost_in_fastest_windows())
    print(f"{REPEATS} runs over {(time.monotonic() - start) / 60:.1f} minutes")
    show_time(runs, files)
    shares = [run.get("", "machine quiet") / 100 for run in runs]
    print(f"share of quiet windows: {', '.join(f'{share:.0%}' for share in shares)}")
    print(f"share of stolen windows: {percent([stolen(run) for run in runs])}")
    print(f"GHz: {deviation([run.get('', 'machine frequency') / 1e9 for run in runs])}")
    reports = [report(file) for file in files]
    advice = [re.search(r"\bUse ([\w-]+)", text) for text in reports]
    print(f"advice: {dict(Counter(found[1] if found else 'none' for found in advice))}")
    print(f"{sum('Warning' in text for text in reports)} runs warn")

    for figure in [COST_RATIO, ENTRY_RATIO]:
        rows = [run.row(*figure) for run in runs]
        show_repeatability(figure[1], rows)
        if len(set(shares)) > 1:
            follows = statistics.correlation(shares, [float(row["value"]) for row in rows])
            print(f"  correlation with the quiet share: {follows:.2f}")
    show_times(runs, cold_runs)
    each = ", ".join(f"{cost:.0f}" for cost in fastest)
    print(f"no SMT probe, fastest windows: {each}; median {statistics.median(fastest):.1f}")

    usual = statistics.median(float(run.row(*COST_RATIO)["value"]) for run in runs)
    for share, beside in disturbed.items():
        moves = [float(run.row(*COST_RATIO)["value"]) / usual - 1 for run in beside]
        each = ", ".join(f"{move:+.1%}" for move in moves)
        print(f"a loop that is busy for {share:.0%} of the time moves cost_ratio by {each}")
        print(f"  share of stolen windows: {percent([stolen(run) for run in beside])}")
    for name in ["cost_ratio cpu_per_packet", "entry_ratio p50"]:
        nulls = [run.row("cls_bpf", name, versus="cls_bpf#2") for run in null_runs]
        print(f"{sum(excludes(1, row) for row in nulls)} of {REPEATS} null runs differ in {name}")
    is_quiet = [run.is_quiet() for run in runs]
    show_false_changes(list(itertools.compress(files, is_quiet)))


def stolen(run: Run) -> float:
    return run.get("", "machine stolen") / 100


def beside_a_busy_loop(share: float) -> Run:
    """A default run, on a CPU that another process wants for this share of every 200 ms."""
    cpu = max(os.sched_getaffinity(0))
    loop = f"import time\nwhile True: time.time() % 0.2 < 0.2 * {share} or time.sleep(0.005)"
    command = ["timeout", "60", "taskset", "-c", str(cpu), sys.executable, "-c", loop]
    with subprocess.Popen(command) as busy:
        try:
            return hookbench(f"run --cpus {cpu}")
        finally:
            busy.terminate()


def show_time(runs: list[Run], files: list[Path]) -> None:
    """The windows' share is of the wall time that this script saw."""
    seconds = [run.seconds for run in runs]
    print(f"seconds: {spread(seconds)}, median {statistics.median(seconds):.2f}")
    spent = [json.loads(file.read_text())["time_spent"]["in_windows"] / 1e9 for file in files]
    shares = [own / whole for own, whole in zip(spent, seconds, strict=True)]
    print(f"windows open: {percent(shares)}, median {statistics.median(shares):.1%}")
    print(f"MB: {spread([run.megabytes for run in runs])}")


def show_times(runs: list[Run], cold_runs: list[Run]) -> None:
    """Only quiet times are expected to repeat."""
    quiet, cold = ([run for run in each if run.is_quiet()] for each in [runs, cold_runs])
    if len(quiet) >= 2:
        show_repeatability("linearization cost p50", [run.row(*LINEARIZATION) for run in quiet])
        print(f"  in cycles: {deviation([cost_in_cycles(run) for run in quiet])}")
        show_repeatability("whole cost over cls_bpf", [run.row(*WHOLE_COST) for run in quiet])
    if len(cold) >= 2:
        show_repeatability("cold cost p50, quiet runs", [run.row(*LINEARIZATION) for run in cold])


def cost_in_cycles(run: Run) -> float:
    """If this deviates less than the cost in ns does, the spread follows the core's frequency."""
    return float(run.row(*LINEARIZATION)["value"]) * run.get("", "machine frequency") / 1e9


def cost_in_fastest_windows() -> float:
    """Without real-time priority no SMT probe is read, and each round is one window of 3 ms.

    The cost is the median difference between the arms in the tenth of the rounds in which their sum
    is least. Choosing by the figure is what hookbench must not do; here it checks the SMT probe.
    """
    run = f"{BINARY} run {COPY_ARMS} --rounds 300 --duration 4s"
    command = f"setpriv --bounding-set -sys_nice {run}"
    subprocess.run(
        [*command.split(), "-o", "off.json"], check=True, capture_output=True, timeout=60
    )
    case = json.loads(Path("off.json").read_text())["cases"][0]
    if case["smt_probe"] != {"unread": "no-priority"}:
        raise SystemExit("the SMT probe was not off")
    copying, plain = (
        [median_of(each["receiver"]["entry"]["buckets"]) for each in arm["rounds"]]
        for arm in case["arms"]
    )
    fastest = sorted(zip(copying, plain, strict=True), key=sum)[: len(plain) // 10]
    return statistics.median(one - other for one, other in fastest)


def median_of(buckets: list[int]) -> float:
    """Of a histogram as docs/results.md describes it."""
    values = []
    for bucket, count in zip(itertools.accumulate(buckets[::2]), buckets[1::2], strict=True):
        shift = max(0, bucket // 128 - 1)
        values += [((bucket - 128 * shift) << shift) + ((1 << shift) - 1) / 2] * count
    return statistics.median(values)


def show_repeatability(name: str, rows: list[Row]) -> None:
    values = [float(row["value"]) for row in rows]
    median = statistics.median(values)
    holding = sum(not excludes(median, row) for row in rows)
    each = (f"{float(row['value']):.4g} ({margin(row):.1%})" for row in rows)
    print(f"{name}, with margins: {', '.join(each)}")
    print(f"  {deviation(values)}; median margin {statistics.median(map(margin, rows)):.1%}")
    print(f"  {holding} of {len(rows)} intervals hold the median, {median:.4g}")


def show_false_changes(files: list[Path]) -> None:
    """Nothing changed between these runs, so `compare` should find nothing."""
    pairs = itertools.pairwise(map(str, files))
    tripped = sum(gate("compare", *pair, "--fail-above", "0%") == OVER for pair in pairs)
    print(f"{tripped} of {len(files) - 1} pairs of neighbours trip compare --fail-above 0%")


def baseline(_: argparse.Namespace) -> None:
    """Like `default`, it is spread over more than ten minutes."""
    four, six = compile_fixture("firewall"), compile_fixture("firewall", "LOOKUPS=6")
    pairs = {
        "six lookups against four": (six, four),
        "four against four": (four, four),
        "slow for a sixth of the time, against never": (
            compile_fixture("spells", "WAIT=300"),
            compile_fixture("spells"),
        ),
    }
    run = ["run", "--fail-above", "2%", "-o", "result.json"]
    statuses: dict[str, Counter[int]] = {name: Counter() for name in pairs}
    seconds: dict[str, list[float]] = {name: [] for name in pairs}
    start = time.monotonic()
    for turn in range(REPEATS):
        time.sleep(max(0, start + turn * SECONDS_BETWEEN_REPEATS - time.monotonic()))
        for name, (program, older) in pairs.items():
            began = time.monotonic()
            statuses[name][gate(*run, "--program", program, "--baseline", older)] += 1
            seconds[name].append(time.monotonic() - began)
    print(f"{REPEATS} runs of each over {(time.monotonic() - start) / 60:.1f} minutes")
    for name, counts in statuses.items():
        each = ", ".join(f"{count} exit {status}" for status, count in sorted(counts.items()))
        times = " ".join(f"{taken:.0f}" for taken in sorted(seconds[name]))
        print(f"{name}: {each}; median {statistics.median(seconds[name]):.1f} s ({times})")


def costs(_: argparse.Namespace) -> None:
    """What `--profile` gives a planted wait and the copy's parts, over more than ten minutes."""
    waiting = f"run --program {compile_fixture('wait', 'NS=1000')} --traffic xsk --profile"
    copying = f"run {COPY_ARMS} --profile --duration 45s"
    waits, copies, nulls = [], [], []
    start = time.monotonic()
    for _turn in range(10):
        waits.append(hookbench(waiting))
        copies.append(hookbench(copying))
        hookbench("run --hooks cls_bpf,cls_bpf --profile --duration 5s")
        nulls.append(report(Path("result.json")))
    print(f"10 runs of each over {(time.monotonic() - start) / 60:.1f} minutes")
    for arm in ["xdpgeneric", "cls_bpf"]:
        each = [run.get(arm, "line_cost wait.c:15") for run in waits]
        print(f"{arm}: a 1000 ns wait is given {min(each):.0f} to {max(each):.0f} ns")
    for part in ["allocating", "zeroing", "copying", "freeing", "rest", "sum"]:
        show_repeatability(part, [run.row("xdpgeneric", f"copy_cost {part}") for run in copies])
    print(f"entry p50: {deviation([float(run.row(*LINEARIZATION)['value']) for run in copies])}")
    named = sum("No function is shown to differ" not in text for text in nulls)
    print(f"{named} of {len(nulls)} null runs name a function")
