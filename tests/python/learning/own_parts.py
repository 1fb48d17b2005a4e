"""Parts as users write them, and the builders of the examples."""

import runpy
from pathlib import Path

import numpy as np

from fedlane import ops, tree

EXAMPLES = Path(__file__).parents[3] / "examples"

build_fed_dyn, build_ditto, build_q_fed_avg = (
    runpy.run_path(EXAMPLES / f"{name}.py")[f"build_{name}"]
    for name in ("fed_dyn", "ditto", "q_fed_avg")
)


def zeros(weights):
    return tree.map(ops.zeros_like, weights)


def norm(weights):
    return ops.sqrt(sum(ops.sum(ops.square(w)) for w in tree.leaves(weights)))


def plain(client, start):
    return tree.map(ops.subtract, start, client.train(start))


def sharpness_aware(client, start):
    def uphill(step):
        scale = 0.05 / norm(step.gradients)
        return step.gradients_at(tree.map(lambda w, g: w + scale * g, step.weights, step.gradients))

    return tree.map(ops.subtract, start, client.train(start, gradient_fn=uphill))


def noisy_weights(server, weights):
    return tree.map(lambda w: ops.random.normal(w, 0.01), weights)


def server_momentum(server, weights, aggregate):
    server.state = tree.map(lambda m, u: 0.5 * m + u, server.state, aggregate)
    return tree.map(ops.subtract, weights, server.state)


def lookahead(optimizer, weights, gradients):
    """Its state starts from the weights."""
    rate = optimizer.hparams["learning_rate"]
    optimizer.state = tree.map(lambda z, g: z - rate * g, optimizer.state, gradients)
    return tree.map(lambda w, z: (w + z) / 2, weights, optimizer.state)


def random_half(client, update):
    """Keeps the rest for later."""
    whole = tree.map(ops.add, update, client.state)
    sent = tree.map(lambda u: u * ops.random.bernoulli(0.5, u.shape), whole)
    client.state = tree.map(ops.subtract, whole, sent)
    return sent


def numpy_median(updates, weights):
    return [np.median(layer, axis=0) for layer in zip(*updates.values(), strict=True)]
