"""The rounds that are timed: weighted FedAvg, one local epoch, cross-entropy, server SGD 1."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import fedlane as fl

Shard = tuple[np.ndarray, np.ndarray]
LEARNING_RATE = 0.01


def fashion_mnist(clients: int, examples: int) -> list[Shard]:
    (images, labels), _ = fl.simulation.datasets.fashion_mnist.load_arrays()
    x = images[: clients * examples].reshape(clients, examples, -1).astype(np.float32) / 255
    y = labels[: clients * examples].reshape(clients, examples).astype(np.int64)
    return list(zip(x, y, strict=True))


@dataclass(frozen=True)
class Workload:
    """A dense network with ReLU between its layers, and its clients."""

    widths: tuple[int, ...]
    clients: int
    examples: int
    batch_size: int
    load: Callable[[int, int], list[Shard]] = fashion_mnist

    def initial_weights(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        weights = []
        for inputs, outputs in itertools.pairwise(self.widths):
            weights += [fl.nn.glorot_uniform((inputs, outputs), rng), np.zeros(outputs, np.float32)]
        return weights

    def gflop(self) -> float:
        """Three products a layer, less the first layer's gradient for its input."""
        sizes = [inputs * outputs for inputs, outputs in itertools.pairwise(self.widths)]
        return 2 * (3 * sum(sizes) - sizes[0]) * self.clients * self.examples / 1e9


WORKLOADS = {
    "softmax": Workload((784, 10), clients=10, examples=600, batch_size=20),
    "2nn": Workload((784, 200, 200, 10), clients=10, examples=600, batch_size=10),
}
