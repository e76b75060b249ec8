#!/usr/bin/env python3
"""Measures hookbench itself. Run as root; docs/benchmarks.md has the figures."""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from exports import exports
from live import live
from repeatability import COST_RATIO, baseline, costs, default
from running import BINARY, COPY_ARMS, TOP, Run, compile_fixture, hookbench, spread

GUEST_KERNEL = TOP / "target/provided/kernels/6.12"


def flows(_: argparse.Namespace) -> None:
    load = "run --program drop --traffic xsk --hooks xdpgeneric --flows 1,50000 --duration 20s"
    rows = [row for row in hookbench(load).rows if (row["metric"], row["stat"]) == ("rate", "pps")]
    one, many = (float(row["value"]) for row in rows)
    print(f"50,000 flows / one flow: {many / one:.3f}; one flow {one:.0f} pps")


def maps(_: argparse.Namespace) -> None:
    program = compile_fixture("firewall")
    with open("dump.json", "w") as dump:
        for index in range(1_000_000):
            entry = {"key": {"kind": 9, "value": 10**9 + index}, "value": 10**8 + index}
            dump.write(("," if index else "[") + json.dumps(entry))
        dump.write("]")
    run = f"run --program {program} --hooks xdpgeneric --rounds 2 --map-size rules=1000000"
    for name, option in [
        ("no entries", ""),
        ("a million, from a range", "--map 'rules[1..1000000]=1'"),
        (f"a dump of {os.path.getsize('dump.json') / 1e6:.0f} MB", "--map-file rules=dump.json"),
    ]:
        result = hookbench(f"{run} {option}")
        print(f"{name}: {result.seconds:.2f} s, {result.megabytes:.0f} MB")


def copies(_: argparse.Namespace) -> None:
    run = hookbench("run --traffic tcp-stream,xsk --duration 4s")
    for case in ["traffic=tcp-stream", "traffic=xsk"]:
        for arm in ["xdpgeneric", "xdpgeneric-nolinear", "cls_bpf"]:
            copied, seen = (run.get(arm, f"skbs {stat}", case) for stat in ["copied", "seen"])
            longest = run.get(arm, "length max", case)
            print(f"{case} {arm}: {copied:.0f} of {seen:.0f} copied; longest {longest:.0f} B")


def generators(_: argparse.Namespace) -> None:
    """A gap between the two would be a property of one generator, and not of the hooks."""
    for name in ["netperf", "builtin"] * 3:
        row = hookbench(f"run --generator {name}").row(*COST_RATIO)
        print(f"{name}: cost_ratio {row['value']} ({row['low']} to {row['high']})")


def labels(_: argparse.Namespace) -> None:
    subprocess.run([TOP / "bench/labels.py"], check=False, timeout=1800)


def generated(_: argparse.Namespace) -> None:
    """Here, and on each kernel that `scripts/setup test` has unpacked."""
    for kernel in [None, *sorted(TOP.glob("target/provided/kernels/*"))]:
        print(kernel.name if kernel else os.uname().release, flush=True)
        options = ["--kernel", str(kernel)] if kernel else []
        subprocess.run([str(TOP / "bench/generated.py"), *options], check=False, timeout=3 * 3600)


def time_by_the_kernel(program: str) -> float:
    """The median ns of a run under BPF_PROG_TEST_RUN, in tries too short to be interrupted much."""
    Path("frame").write_bytes(bytes(64))
    script = f"""
        mkdir -p pins && mount -t bpf none pins && bpftool prog load {shlex.quote(program)} pins/p
        for _ in $(seq 51); do bpftool -j prog run pinned pins/p data_in frame repeat 100; done
    """
    lines = subprocess.check_output(["unshare", "--mount", "sh", "-ec", script], timeout=60)
    return statistics.median(int(json.loads(line)["duration"]) for line in lines.splitlines())


def wait(_: argparse.Namespace) -> None:
    """The loop's first and last clock reads come on top of its time, so both programs have them."""
    programs = [compile_fixture("wait", f"NS={ns}") for ns in [1, 2001]]
    short, long = map(time_by_the_kernel, programs)
    print(f"BPF_PROG_TEST_RUN: a 2000 ns wait adds {long - short:.0f} ns")
    run = hookbench(f"run --program {','.join(programs)} --hooks xdpgeneric,cls_bpf")
    cases = [f"program={Path(program).stem}" for program in programs]
    for arm in ["xdpgeneric", "cls_bpf"]:
        short, long = (
            run.get(arm, "total p50", case) - run.get(arm, "entry p50", case) for case in cases
        )
        print(f"{arm}: a 2000 ns wait adds {long - short:.0f} ns")


def xdpsock(options: argparse.Namespace) -> None:
    if options.xdpsock is None:
        print("not run: give --xdpsock PATH")
        return
    # Its -s counts the FCS, and it gives up if our socket hasn't quite let go of the queue.
    command = f"{shlex.quote(options.xdpsock)} -i $HOOKBENCH_DEV -t -S -s 64"
    peer = shlex.quote(f"sleep 0.1; exec {command}")
    modes = ["xsk-copy", "xsk-budget"]
    run = hookbench(f"tx --modes {','.join(modes)} --size 60 --duration 25s --traffic-cmd {peer}")
    theirs = run.get("command", "rate pps")
    for mode in modes:
        row = run.row(mode, "rate pps", versus="command")
        ratio, low, high = (1 + float(row[end]) / theirs for end in ["value", "low", "high"])
        print(f"{mode} / xdpsock: {ratio:.3f} ({low:.3f} to {high:.3f}); xdpsock {theirs:.0f} pps")


def profile(_: argparse.Namespace) -> None:
    load = "tx --modes xsk-copy --duration 8s"
    run = hookbench(f"{load} --profile")
    perf = "perf record -qg -F 4999 -o perf.data --"
    record = [*perf.split(), BINARY, *load.split(), "-o", "/dev/null"]
    subprocess.run(record, check=True, capture_output=True, timeout=120)
    report = "perf report -i perf.data --stdio --children -g none -s comm,sym"
    report += " --comms traffic --percentage relative"
    text = subprocess.run(report.split(), check=True, capture_output=True, text=True, timeout=120)
    theirs = re.findall(r"([\d.]+)% .* __dev_direct_xmit\b", text.stdout)[0]
    ours = run.get("xsk-copy", "profile __dev_direct_xmit")
    print(f"__dev_direct_xmit: {ours:.1f}%, and {theirs}% in perf report")
    print(f"user space: {run.get('xsk-copy', 'profile [user]'):.2f}% of the sender's samples")


def profiling_time(_: argparse.Namespace) -> None:
    commands = ["run", f"run {COPY_ARMS}", "tx"]
    if GUEST_KERNEL.exists():
        boot = f"vm --kernel {shlex.quote(str(GUEST_KERNEL))} --clock instructions --"
        commands += [f"{boot} run", f"{boot} tx"]
    for command in commands:
        pairs = [
            [hookbench(f"{command} {option}").seconds for option in ["", "--profile"]]
            for _turn in range(2 if command.startswith("vm") else 5)
        ]
        plain, profiled = (sum(times) for times in zip(*pairs, strict=True))
        each = ", ".join(f"{one:.1f} and {other:.1f}" for one, other in pairs)
        print(f"{command}: {profiled / plain:.2f} times as long with --profile ({each} s)")


def count(_: argparse.Namespace) -> None:
    exact = 0
    for turn in range(50):
        run = hookbench(f"tx --modes xsk-copy --count 10007 --batch {1 + turn * 41}")
        stats = ["submitted", "completed", "received"]
        exact += all(run.get("xsk-copy", f"packets {stat}") == 10007 for stat in stats)
    print(f"{exact} of 50 runs submitted, completed and received exactly 10007 frames")


def peak_of(result: str) -> float:
    """In MB. GNU time starts `report`, so that this script's own memory isn't counted."""
    command = ["time", "-f", "%M", BINARY, "report", result]
    done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
    return int(done.stderr.split()[-1]) * 1024 / 1e6


def scale(_: argparse.Namespace) -> None:
    def show(name: str, run: Run) -> None:
        print(f"{name}: {run.seconds:.3f} s, {run.megabytes:.0f} MB")

    show("default run", hookbench("run"))
    result = json.loads(Path("result.json").read_text())
    for times in [1, 10]:
        result["cases"][0]["blocks"] *= times
        for arm in result["cases"][0]["arms"]:
            arm["rounds"] *= times
        Path("large.json").write_text(json.dumps(result))
        show(f"report, {times} x default", hookbench("report large.json"))
        show(f"compare, {times} x default", hookbench("compare large.json large.json"))
    for times in [1, 10]:
        show(f"{30 * times} rounds", hookbench(f"run --hooks cls_bpf --rounds {30 * times}"))
        sizes = ",".join(str(200 + 10 * step) for step in range(3 * times))
        show(f"{3 * times} sizes", hookbench(f"run --hooks cls_bpf --rounds 5 --size {sizes}"))
    megabytes = []
    for times in [10, 2]:
        result["cases"][0]["blocks"] *= times
        for arm in result["cases"][0]["arms"]:
            arm["rounds"] *= times
        Path(f"{times}.json").write_text(json.dumps(result, separators=(",", ":")))
        megabytes.append((os.path.getsize(f"{times}.json") / 1e6, peak_of(f"{times}.json")))
    (small, least), (large, most) = megabytes
    print(f"report on {small:.0f} and {large:.0f} MB: {least:.0f} and {most:.0f} MB of memory")


def guest(_: argparse.Namespace) -> None:
    if not GUEST_KERNEL.exists():
        print("not run: `scripts/setup test` unpacks the kernel")
        return
    boot = f"vm --kernel {shlex.quote(str(GUEST_KERNEL))} --clock instructions -- run"
    first, second = hookbench(boot), hookbench(boot)
    for arm in ["xdpgeneric", "xdpgeneric-nolinear", "cls_bpf", "tcx"]:
        one, other = first.get(arm, "entry p50"), second.get(arm, "entry p50")
        print(f"{arm}: {one:.1f} and {other:.1f} instructions, {abs(other / one - 1):.2%} apart")
    print(f"seconds: {spread([first.seconds, second.seconds])}")


def cpus(_: argparse.Namespace) -> None:
    """Only a boot can change the number of possible CPUs. Debian builds its kernels for 8192."""
    kernel = TOP / "target/provided/kernels/6.1"
    if not kernel.exists():
        print("not run: `scripts/setup test` unpacks the kernel")
        return
    for possible in [2, 512]:
        boot = f"vm --kernel {shlex.quote(str(kernel))} --append possible_cpus={possible}"
        run = hookbench(f"{boot} --clock instructions -- run --duration 300s")
        rounds = len(json.loads(Path("result.json").read_text())["cases"][0]["arms"][0]["rounds"])
        cost = run.get("cls_bpf", "cost per_packet")
        print(f"{possible} possible CPUs: {rounds} rounds; cls_bpf costs {cost:.0f} instructions")


def soak(_: argparse.Namespace) -> None:
    run = hookbench("run --duration 10m")
    seen, lost = (
        sum(float(row["value"]) for row in run.rows if row["stat"] == stat)
        for stat in ["seen", "lost"]
    )
    print(f"{run.seconds:.0f} s, {run.megabytes:.0f} MB; {seen:.0f} samples, {lost:.0f} lost")


def main() -> None:
    usual: list[Callable[[argparse.Namespace], None]] = [default, baseline, flows, maps, copies]
    usual += [live, generators, labels, wait, exports, xdpsock, profile, costs, profiling_time]
    usual += [count, scale, guest, cpus, generated]
    known: dict[str, Callable[[argparse.Namespace], None]] = {
        benchmark.__name__: benchmark for benchmark in [*usual, soak]
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(known)} (default: all but soak)")
    parser.add_argument("--xdpsock", type=os.path.abspath, help="the peer of `tx`")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in options.names or [benchmark.__name__ for benchmark in usual]:
            print(f"== {name}", flush=True)
            known[name](options)


if __name__ == "__main__":
    main()
