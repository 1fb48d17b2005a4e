"""Times Fedlane on one thread and on two, in turn: a cohort, and all its rows as one client."""

import argparse
import dataclasses
import statistics
import timeit

from contenders import with_fedlane
from workloads import WORKLOADS, Workload

import fedlane as fl


def compare(label: str, workload: Workload, repeats: int) -> None:
    backends = [fl.backends.local(threads=threads) for threads in (1, 2)]
    run = with_fedlane.prepare(workload, workload.shards()).run

    def seconds_on(backend: object) -> float:
        fl.backends.set_default(backend)
        return timeit.timeit(run, number=1)

    # The first turn sends the data.
    turns = [[seconds_on(backend) for backend in backends] for _ in range(repeats + 1)][1:]
    one, two = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"{label:24}{one:12.1f}{two:14.1f}{statistics.median(a / b for a, b in turns):8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["2nn", "cnn"])
    parser.add_argument("--repeats", type=int, default=15, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{'':24}1 thread, ms  2 threads, ms   ratio")
    for name in args.workloads:
        workload = WORKLOADS[name]
        compare(name, workload, args.repeats)
        alone = dataclasses.replace(workload, client_sizes=[sum(workload.client_sizes)])
        compare(f"{name}, one client", alone, args.repeats)


if __name__ == "__main__":
    main()
