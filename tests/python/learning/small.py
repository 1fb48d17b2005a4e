"""Small models and clients, and short ways to train and compare them."""

import numpy as np

import fedlane as fl
from fedlane._src import structure
from fedlane.learning import algorithms, losses, metrics, models, optimizers

FEATURES, HIDDEN, CLASSES = 13, 17, 3


def network_weights(hidden=HIDDEN):
    rng = np.random.default_rng(0)
    shapes = [(FEATURES, hidden), (hidden,), (hidden, CLASSES), (CLASSES,)]
    return [rng.normal(0, 0.3, shape).astype(np.float32) for shape in shapes]


def predict(weights, x, training):
    (w1, b1, w2, b2), _ = weights
    return fl.ops.tanh(x @ w1 + b1) @ w2 + b2


def predict_with_dropout(weights, x, training):
    return predict(weights, fl.nn.dropout(x, 0.3, training), training)


def network(**overrides):
    arguments = {
        "initial_weights": (network_weights(), []),
        "predict_on_batch_fn": predict,
        "loss_fn": losses.SparseCategoricalCrossentropy(from_logits=True),
        "metrics": [metrics.SparseCategoricalAccuracy()],
    }
    return models.FunctionalModel(**arguments | overrides)


def counting_network():
    """The network, with a non-trainable weight that counts its steps."""

    def counting(weights, x, training):
        if training:
            fl.ops.assign(weights[1][1], weights[1][1] + 1)
        return predict(weights, x, training)

    weights = (network_weights(), [np.ones(3), np.float32(0)])
    return network(initial_weights=weights, predict_on_batch_fn=counting)


def linear(loss_fn=None, features=2, bias=0.0, **arguments):
    """`x @ a + b` with one output, from `a = 0`."""
    return models.FunctionalModel(
        initial_weights=([np.zeros((features, 1)), np.float32(bias)], []),
        predict_on_batch_fn=lambda weights, x, training: x @ weights[0][0] + weights[0][1],
        loss_fn=loss_fn or losses.MeanSquaredError(),
        **arguments,
    )


def echo(loss_fn=lambda output, label: 0.0, **arguments):
    """A model without weights, whose predictions are its inputs."""
    return models.FunctionalModel(([], []), lambda weights, x, training: x, loss_fn, **arguments)


def rows(count, seed=0):
    rng = np.random.default_rng([seed, count])
    x = rng.normal(size=(count, FEATURES)).astype(np.float32)
    return x, x[:, :CLASSES].argmax(axis=1)


def dataset(*fields, batch=4):
    return fl.data.Dataset.from_tensor_slices(fields).batch(batch)


def clients(*counts):
    return [dataset(*rows(count, seed)) for seed, count in enumerate(counts)]


def fed_avg(model=None, rate=0.1, server=None, **arguments):
    return algorithms.build_weighted_fed_avg(
        model or network(), optimizers.build_sgdm(rate), server, **{"seed": 0} | arguments
    )


def train_once(model, cohort, rate=0.1, **arguments):
    """The weights and the training metrics after one round."""
    process = fed_avg(model, rate, **arguments)
    state, results = process.next(process.initialize(), cohort)
    return process.get_model_weights(state), results["client_work"]["train"]


def evaluate(model, cohort):
    process = algorithms.build_fed_eval(model)
    results = process.next(process.initialize(), cohort).metrics
    return results["client_work"]["eval"]["current_round_metrics"]


def assert_same_bits(actual, expected):
    (leaves, nesting), (wanted, wanted_nesting) = map(structure.flatten, (actual, expected))
    assert nesting == wanted_nesting
    for path, a, b in zip(nesting.paths(), leaves, wanted, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), path
