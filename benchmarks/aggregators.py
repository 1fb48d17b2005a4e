"""The CPU time of a round with each aggregator, for 100 clients of a 199,210-weight network.

Each client takes one step, so that aggregating is most of the round. The time is that of Python
and of a worker with one thread, and the median of the rounds after the first.
"""

import argparse
import itertools
import statistics
from typing import Any

import numpy as np
from timing import cpu_clock

import fedlane as fl
from fedlane import aggregators as agg

WIDTHS = (784, 200, 200, 10)
CLIENTS = 100
AGGREGATORS = {
    "mean": agg.MeanFactory(),
    "clipping": agg.clipping_factory(0.1, agg.MeanFactory()),
    "robust_aggregator": fl.learning.robust_aggregator(),
    "quantization": agg.MeanFactory(agg.EncodedSumFactory.quantize_above_threshold()),
    "rotation and quantization": agg.MeanFactory(
        agg.HadamardTransformFactory(agg.EncodedSumFactory.quantize_above_threshold())
    ),
    "top 1%": agg.top_k_factory(0.01, agg.MeanFactory(), error_feedback=False),
    "top 1% with error feedback": agg.top_k_factory(0.01, agg.MeanFactory()),
    "secure sum": agg.MeanFactory(agg.SecureSumFactory(100.0)),
    "median": agg.MedianFactory(),
    "trimmed mean": agg.TrimmedMeanFactory(),
    "Krum": agg.KrumFactory(20),
    "geometric median": agg.GeometricMedianFactory(),
}


def predict(weights: Any, x: fl.ops.Tensor, training: bool) -> fl.ops.Tensor:
    (w1, b1, w2, b2, w3, b3), _ = weights
    return fl.ops.relu(fl.ops.relu(x @ w1 + b1) @ w2 + b2) @ w3 + b3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {list(AGGREGATORS)}".replace("%", "%%"))
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    if args.rounds < 1 or not set(args.names) <= set(AGGREGATORS):
        parser.error(f"--rounds must be positive, and the names among {list(AGGREGATORS)}")

    rng = np.random.default_rng(0)
    weights = []
    for shape in itertools.pairwise(WIDTHS):
        weights += [fl.nn.glorot_uniform(shape, rng), np.zeros(shape[1])]
    loss = fl.learning.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = fl.learning.models.FunctionalModel((weights, []), predict, loss)
    rows = zip(rng.random((CLIENTS, 10, 784), "f"), rng.integers(0, 10, (CLIENTS, 10)), strict=True)
    clients = {i: fl.data.Dataset.from_tensor_slices(own).batch(10) for i, own in enumerate(rows)}

    sgd = fl.learning.optimizers.build_sgdm(0.05)
    processes = {
        name: fl.learning.algorithms.build_weighted_fed_avg(
            model, sgd, model_aggregator=AGGREGATORS[name], seed=0
        )
        for name in args.names or AGGREGATORS
    }
    times: dict[str, list[float]] = {name: [] for name in processes}
    with fl.backends.local(threads=1) as backend:
        clock = cpu_clock(backend.workers[0].pid)
        states = {name: process.initialize() for name, process in processes.items()}
        # They take turns, so that a busy spell slows them all.
        for _ in range(1 + args.rounds):
            for name, process in processes.items():
                start = clock()
                states[name], _ = process.next(states[name], clients)
                times[name].append(clock() - start)
    for name, seconds in times.items():
        print(f"{name:28}{1000 * statistics.median(seconds[1:]):6.0f} ms")


if __name__ == "__main__":
    main()
