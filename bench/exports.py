"""Times exports against ports by hand. As the baseline, a port shares their rounds."""

import argparse
import statistics

from running import Run, compile_fixture, hookbench

RUNS = 9
SHAPES = ["filter", "totals", "counts_first", "extensions", "subprogram"]


def show(name: str, ratios: list[float]) -> None:
    print(f"{name}: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


def runs_of(program: str, port: str, options: str, are_linear: bool = False) -> list[Run]:
    runs = [
        hookbench(f"run --program {program} --baseline {port} {options} --duration 2s")
        for _ in range(RUNS)
    ]
    shares = [
        run.get("cls_bpf", "skbs nonlinear") / run.get("cls_bpf", "skbs seen") for run in runs
    ]
    if any(abs(share - (not are_linear)) > 0.01 for share in shares):
        raise SystemExit(f"{program} didn't get the skbs that it was meant to")
    return runs


def over(runs: list[Run], arm: str, other: str, figure: str) -> list[float]:
    return [run.get(arm, figure) / run.get(other, figure) for run in runs]


def exports(_: argparse.Namespace) -> None:
    shapes, twins = compile_fixture("shapes"), compile_fixture("twins")
    pairs = {name: (f"{shapes}:{name}_xdp", f"{shapes}:{name}_tc") for name in SHAPES}
    staged = [compile_fixture("staged", *defines) for defines in [[], ["AT_TC"]]]
    pairs["tail call"] = (f"{staged[0]}:entry", f"{staged[1]}:entry")
    for name, (program, port) in pairs.items():
        stream = f"--traffic tcp-stream --ip {6 if name == 'extensions' else 4}"
        runs = runs_of(program, port, f"{stream} --hooks xdpgeneric,cls_bpf")
        show(
            f"{name}, total p50, export / port",
            over(runs, "cls_bpf", "cls_bpf@baseline", "total p50"),
        )
        show(f"{name}, total p50, XDP / export", over(runs, "xdpgeneric", "cls_bpf", "total p50"))

    runs = runs_of(*pairs["totals"], "--traffic tcp-stream --hooks cls_bpf --offloads gro")
    ratios = over(runs, "cls_bpf", "cls_bpf@baseline", "cost cpu_per_packet")
    show("totals with GRO, CPU time, export / port", ratios)

    reflector = (f"{twins}:reflector_xdp", f"{twins}:reflector_tc")
    runs = runs_of(*reflector, "--traffic xsk --hooks cls_bpf", are_linear=True)
    show(
        "reflector, total p50, export / port",
        over(runs, "cls_bpf", "cls_bpf@baseline", "total p50"),
    )
