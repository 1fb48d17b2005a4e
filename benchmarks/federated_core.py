"""Times FedAvg written in Federated Core (examples/core_fed_avg.py) beside the built-in one.

The two take turns on one core, and a ratio is the median of those within a turn.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from timing import Clock, interleave, median_with_interval, one_core
from workloads import WORKLOADS, cross_entropy

import fedlane as fl

EXAMPLE = Path(__file__).parents[1] / "examples/core_fed_avg.py"


def compare(name: str, repeats: int, clock: Clock) -> None:
    workload = WORKLOADS[name]
    model = fl.learning.models.from_torch_module(workload.model(), cross_entropy)
    optimizers = fl.learning.optimizers
    optimizer = (optimizers.build_adam if workload.adam else optimizers.build_sgdm)(
        workload.learning_rate
    )
    data = [
        fl.data.Dataset.from_tensor_slices(shard).batch(workload.batch_size)
        for shard in workload.shards()
    ]
    built_in = fl.learning.algorithms.build_weighted_fed_avg(model, optimizer, seed=0)
    own = runpy.run_path(str(EXAMPLE))["build_fed_avg"](model, data[0].element_spec, optimizer)
    state, weights = built_in.initialize(), own.initialize()
    rounds = {
        "built-in": lambda: built_in.next(state, data),
        "own": lambda: own.next(weights, data),
    }

    expected = built_in.get_model_weights(rounds["built-in"]().state)
    gaps = fl.tree.map(lambda a, b: np.abs(a - b).max(), rounds["own"]()[0], expected)
    times = interleave(rounds, repeats, clock)
    medians = "".join(f"{np.median(each):12.2f}" for each in times.values())
    ratio = median_with_interval(times["own"] / times["built-in"])
    print(f"{name:10}{medians}{ratio:>24}{max(fl.tree.leaves(gaps)):20.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["2nn", "cnn"], help="default: 2nn cnn")
    parser.add_argument("--repeats", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    args = parser.parse_args()
    if args.repeats < 2 or not set(args.workloads) <= set(WORKLOADS):
        parser.error(f"--repeats must be at least 2, and workloads among {', '.join(WORKLOADS)}")
    with one_core(args.cpu_time) as clock:
        print(f"{'':10}{'built-in ms':>12}{'Core ms':>12}{'ratio (95% interval)':>24}", end="")
        print(f"{'largest difference':>20}")
        for name in args.workloads:
            compare(name, args.repeats, clock)


if __name__ == "__main__":
    main()
