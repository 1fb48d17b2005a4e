"""Random layers cannot draw Keras's numbers, but they draw from the same distribution."""

import sys

import keras
import numpy as np
import pytest
from keras import layers as L

import fedlane as fl
from fedlane._src.tracing.evaluate import evaluate
from keras_models.harness import BACKEND, Scale, assert_close, from_keras_model, numpy, one_round
from keras_models.random_cases import NOISE_CASES, RANDOM_CASES

ROWS = 3000
# These draw once for a whole batch.
PER_BATCH = ("RandomCrop",)


def sample(model, x, seed=0):
    wrapped = fl.learning.models.functional_model_from_keras(model, "mse")
    return evaluate(wrapped.predict_on_batch, wrapped.initial_weights, x, seed=seed)


def assert_same_distribution(ours, theirs):
    """Each element's first two moments, and its products with its neighbour, agree."""
    ours, theirs = (np.float64(y).reshape(len(y), -1) for y in (ours, theirs))
    assert ours.std(0).max() > 1e-3
    centre = theirs.mean(0)
    for shift in (None, 0, 1):
        a, b = (
            y if shift is None else (y - centre) * np.roll(y - centre, shift, 1)
            for y in (ours, theirs)
        )
        error = np.sqrt((a.var(0) + b.var(0)) / len(a))
        assert np.all(np.abs(a.mean(0) - b.mean(0)) <= 5 * error + 1e-5)


@pytest.mark.parametrize("name", RANDOM_CASES)
def test_a_random_layer_has_the_distribution_that_keras_gives_it(name):
    keras.utils.set_random_seed(0)
    make, shape = RANDOM_CASES[name]
    model = keras.Sequential([keras.Input(shape), make()])
    row = np.random.default_rng(0).uniform(0.1, 0.9, (1, *shape)).astype("float32")
    if name in PER_BATCH:
        ours = np.concatenate([sample(model, row, seed) for seed in range(60)])
        theirs = np.concatenate([numpy(model(row, training=True)) for _ in range(60)])
    else:
        x = np.repeat(row, ROWS, 0)
        ours, theirs = sample(model, x), numpy(model(x, training=True))
    assert_same_distribution(ours, theirs)
    inference = from_keras_model(model, "mse").predict_on_batch(row, training=False)
    assert_close(inference, model(row, training=False))


class Drawing(L.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.seeds = draw, keras.random.SeedGenerator(1)

    def call(self, x):
        return keras.ops.cast(self.draw(x, self.seeds), "float32")


R, library = keras.random, sys.modules[BACKEND]
DRAWS = {
    "normal": lambda x, seed: R.normal(x.shape, 1.0, 2.0, seed=seed),
    "uniform": lambda x, seed: R.uniform(x.shape, -1.0, 2.0, seed=seed),
    "truncated_normal": lambda x, seed: R.truncated_normal(x.shape, 1.0, 2.0, seed=seed),
    "randint": lambda x, seed: R.randint(x.shape, -2, 3, seed=seed),
    "categorical": lambda x, seed: R.categorical(x, 3, seed=seed),
    "shuffle": lambda x, seed: R.shuffle(keras.ops.cumsum(x * 0 + 1 / ROWS, 0), seed=seed),
    "dropout": lambda x, seed: R.dropout(x, 0.3, seed=seed),
}
if BACKEND == "tensorflow":
    DRAWS |= {
        "tf.normal": lambda x, _: library.random.normal(library.shape(x), x, 2.0),
        "tf.uniform": lambda x, _: library.random.uniform(x.shape, 1, 4, library.int32),
        "tf.truncated_normal": lambda x, _: library.random.truncated_normal(x.shape),
        "tf.categorical": lambda x, _: library.random.categorical(x, 2),
        "tf.dropout": lambda x, _: library.nn.dropout(x, 0.3),
        "K.random_normal": lambda x, _: library.keras.backend.random_normal(library.shape(x)),
    }
if BACKEND == "torch":
    DRAWS |= {
        "torch.randn": lambda x, _: library.randn(*x.shape),
        "torch.rand_like": lambda x, _: library.rand_like(x),
    }


@pytest.mark.parametrize("name", DRAWS)
def test_a_random_op_has_its_distribution_and_follows_the_seed(name):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([Drawing(DRAWS[name])])
    x = np.tile(np.float32([0.1, 1.0, 2.0]), (ROWS, 1))
    theirs = numpy(model(x))
    assert_same_distribution(sample(model, x), theirs)
    assert np.array_equal(sample(model, x, 1), sample(model, x, 1))
    assert not np.array_equal(sample(model, x, 1), sample(model, x, 2))


def test_an_integer_seed_repeats_the_numbers_as_in_keras():
    model = keras.Sequential(
        [Drawing(lambda x, _: R.dropout(x + R.normal((3,), seed=4), 0.5, seed=5))]
    )
    x = np.ones((4, 3), "float32")
    theirs = model(x)
    assert_close(sample(model, x), theirs)


@pytest.mark.parametrize("name", [name for name in NOISE_CASES if "Alpha" not in name])
def test_the_gradient_uses_the_noise_of_the_forward_pass(name):
    make, shape = NOISE_CASES[name]
    model = keras.Sequential([keras.Input(shape), Scale(), make()])
    wrapped = from_keras_model(model, lambda _, y: keras.ops.sum(y * y) / 2)
    ones = np.ones((1, *shape), "float32")
    weights, metrics = one_round(wrapped, [(ones, ones)], rate=1.0, seed=3)
    gradient = 1 - weights.trainable[0]
    # The output is m for a factor m, with the gradient m²; or 1 + n, which is then its gradient.
    squares = gradient**2 if name == "GaussianNoise" else gradient
    assert np.ptp(gradient) > 0.1
    assert squares.sum() / 2 == pytest.approx(metrics["loss"], rel=1e-5)


def test_recurrent_dropout_keeps_one_mask_forwards_and_backwards():
    keras.utils.set_random_seed(0)
    layer = L.Bidirectional(L.LSTM(3, dropout=0.3, recurrent_dropout=0.5))
    model = keras.Sequential([keras.Input((4, 2)), layer])
    wrapped = from_keras_model(model, "mse")
    batches = [(np.ones((3, 4, 2), "float32"), np.ones((3, 6), "float32"))]
    start = wrapped.initial_weights.trainable
    after = one_round(wrapped, batches, rate=1.0)[0].trainable
    gradient = [a - b for a, b in zip(start, after, strict=True)]

    def loss_at(step):
        moved = [w + step * g for w, g in zip(start, gradient, strict=True)]
        fl.learning.models.ModelWeights(moved, []).assign_weights_to(wrapped)
        return one_round(wrapped, batches)[1]["loss"]

    slope = (loss_at(0.02) - loss_at(-0.02)) / 0.04
    assert slope == pytest.approx(sum(np.sum(g * g) for g in gradient), rel=2e-3)


def test_each_step_draws_anew_and_no_seed_is_a_weight():
    model = keras.Sequential([keras.Input((200,)), Scale(), L.Dropout(0.5, seed=1)])
    wrapped = from_keras_model(model, lambda _, y: keras.ops.sum(y))
    ones = np.ones((1, 200), "float32")
    weights, _ = one_round(wrapped, [(ones, ones)] * 2, rate=0.5)
    assert weights.non_trainable == []
    assert set(np.unique(weights.trainable[0])) == {-1, 0, 1}
