"""Small models and data, and the two ways of training them that the tests compare."""

import keras
import numpy as np

import fedlane as fl

algorithms = fl.learning.algorithms
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}
FEATURES = 4


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def batches(arrays, sizes):
    """Cuts nested arrays into consecutive batches."""
    ends = np.cumsum(sizes)
    return [
        keras.tree.map_structure(lambda a, rows=slice(end - size, end): a[rows], tuple(arrays))
        for size, end in zip(sizes, ends, strict=True)
    ]


def seeded(model):
    rng = np.random.default_rng(7)
    model.set_weights([0.5 * floats(rng, *w.shape) for w in model.weights])
    return model


def dense(units, activation=None, shape=(FEATURES,), **options):
    layers = [keras.Input(shape), keras.layers.Dense(units, activation, **options)]
    return seeded(keras.Sequential(layers))


def masked_tagger():
    """Gives a softmax for each token, masked where the token is 0."""
    layers = [
        keras.Input((5,), dtype="int32"),
        keras.layers.Embedding(6, 4, mask_zero=True),
        keras.layers.Dense(3, "softmax"),
    ]
    return seeded(keras.Sequential(layers))


def padded_tokens(rng, rows):
    tokens = rng.integers(1, 6, size=(rows, 5)).astype(np.int32)
    return tokens * (np.arange(5) < rng.integers(1, 6, size=(rows, 1)))


def two_heads(as_dict=False):
    x = keras.Input((FEATURES,))
    size = keras.layers.Dense(1, name="size")(x)
    kind = keras.layers.Dense(3, "softmax", name="kind")(x)
    return seeded(keras.Model(x, {"size": size, "kind": kind} if as_dict else [size, kind]))


def train(model, clients, optimizer=None):
    """The trainable weights and the metrics after one round."""
    optimizer = optimizer or fl.learning.optimizers.build_sgdm(0.1)
    process = algorithms.build_weighted_fed_avg(model, optimizer, seed=0)
    state, metrics = process.next(process.initialize(), clients)
    return process.get_model_weights(state).trainable, metrics["client_work"]["train"]


def evaluate(model, clients):
    process = algorithms.build_fed_eval(model, seed=0)
    _, metrics = process.next(process.initialize(), clients)
    return metrics["client_work"]["eval"]["current_round_metrics"]


def train_in_keras(model, data, optimizer=None, class_weight=None, **options):
    """The trainable weights and the logs after Keras's own steps, which change `model`."""
    model.compile(optimizer or keras.optimizers.SGD(0.1), run_eagerly=True, **options)
    for batch in data:
        logs = model.train_on_batch(*batch, class_weight=class_weight, return_dict=True)
    return [np.array(w.numpy()) for w in model.trainable_weights], logs


def assert_all_close(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, **TOLERANCE)


def to_numpy(value):
    return keras.ops.convert_to_numpy(value)


def built_ins(module, base):
    """The names of the classes that one of Keras's public modules offers."""
    found = vars(module).values()
    return {c.__name__ for c in found if isinstance(c, type) and issubclass(c, base) and c != base}
