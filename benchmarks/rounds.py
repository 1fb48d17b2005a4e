"""Times a round in Fedlane, on each tier, and in a bare PyTorch loop: interleaved, on one core."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from contenders import Round, fedlane_round, torch_round
from workloads import WORKLOADS, Workload

import fedlane as fl

PEER = f"PyTorch {torch.__version__}"
# Rounding flips a few ReLUs, so the rounds agree only to a small share of the distance they move.
AGREEMENT = 0.01


def probe() -> dict:
    worker = Path(sys.executable).with_name("fedlane-worker")
    return json.loads(subprocess.run([worker, "--probe"], capture_output=True, check=True).stdout)


def check_agreement(workload: Workload, rounds: dict[str, Round]) -> None:
    def flat(weights: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([weight.ravel() for weight in weights])

    expected = flat(rounds[PEER]())
    moved = np.linalg.norm(expected - flat(workload.initial_weights()))
    for name, run in rounds.items():
        error = np.linalg.norm(flat(run()) - expected) / moved
        if not error < AGREEMENT:
            raise SystemExit(f"{name} computes another round than {PEER}: off by {error:.2%}")


def time_interleaved(rounds: dict[str, Round], repeats: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in rounds}
    for _ in range(repeats):
        for name, run in rounds.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def report(workload: Workload, seconds: dict[str, list[float]]) -> None:
    print(f"{'':20}{'median ms':>10}{'quartiles':>18}{'GFLOP/s':>9}{'PyTorch / this':>16}")
    for name, times in seconds.items():
        low, median, high = (1000 * value for value in statistics.quantiles(times))
        ratio = statistics.median(p / t for p, t in zip(seconds[PEER], times, strict=True))
        spread = f"{low:.1f} to {high:.1f}"
        gflops = 1000 * workload.gflop() / median
        print(f"{name:20}{median:10.1f}{spread:>18}{gflops:9.1f}{ratio:16.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=21, help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    if args.repeats < 2:
        parser.error("--repeats must be at least 2")

    # The workers and every thread started from here on inherit the core.
    core = max(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    machine = probe()
    print(f"{machine['cpu']}, core {core}")
    backends = {}
    for tier in machine["tiers"]:
        if tier["missing_features"]:
            print(f"{tier['name']} is not measured: no {', '.join(tier['missing_features'])}")
        else:
            backends[f"Fedlane {tier['name']}"] = fl.backends.local(threads=1, isa=tier["name"])

    for name in args.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        shards = workload.load(workload.clients, workload.examples)
        rounds = {PEER: torch_round(workload, shards)}
        rounds |= {label: fedlane_round(workload, shards, b) for label, b in backends.items()}
        check_agreement(workload, rounds)
        print(f"\n{name}: {workload.gflop():.2f} GFLOP a round")
        report(workload, time_interleaved(rounds, args.repeats))


if __name__ == "__main__":
    main()
