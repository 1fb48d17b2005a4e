"""Trains a Keras model for one round in Fedlane and for the same steps in Keras."""

import keras
import numpy as np

import fedlane as fl

BACKEND = keras.backend.backend()
RATE = 0.1
SIZES = (3, 2)

from_keras_model = fl.learning.models.from_keras_model


class Scale(keras.layers.Layer):
    """Put before a layer, it shows that layer's gradient for its input."""

    def build(self, shape):
        self.factor = self.add_weight(shape=[n or 1 for n in shape[1:]], initializer="ones")
        self.supports_masking = True

    def call(self, x):
        return x * self.factor


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def ids(*shape, limit=7, seed=0):
    """With zeros at the start, in the middle and at the end of rows."""
    rng = np.random.default_rng(seed)
    return (rng.integers(1, limit, shape) * (rng.random(shape) < 0.65)).astype("int32")


def shake(model):
    """Moves the weights off their initial zeros and ones, which hide mistakes."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in weight.dtype:
            weight.assign(numpy(weight) + rng.uniform(0, 0.2, weight.shape).astype("float32"))
    for layer in model.layers:
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    return model


def numpy(value):
    return keras.tree.map_structure(keras.ops.convert_to_numpy, value)


def split(data, sizes=SIZES):
    ends = np.cumsum(sizes)
    return [
        keras.tree.map_structure(lambda a, end=end, size=size: a[end - size : end], data)
        for end, size in zip(ends, sizes, strict=True)
    ]


def one_round(model, batches, rate=RATE, seed=0):
    """The weights and the metrics after one client's round."""
    optimizer = fl.learning.optimizers.build_sgdm(rate)
    process = fl.learning.algorithms.build_weighted_fed_avg(model, optimizer, seed=seed)
    state, metrics = process.next(process.initialize(), [batches])
    return process.get_model_weights(state), metrics["client_work"]["train"]


def evaluation(model, batches):
    process = fl.learning.algorithms.build_fed_eval(model)
    metrics = process.next(process.initialize(), [batches])[1]
    return metrics["client_work"]["eval"]["current_round_metrics"]


def assert_close(ours, theirs, name="", tolerance=1e-4):
    for a, b in zip(keras.tree.flatten(ours), keras.tree.flatten(numpy(theirs)), strict=True):
        assert a.shape == b.shape, name
        assert np.isfinite(b).all(), name
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_trains_as_keras(
    model, batches, loss="mse", rate=RATE, fit=None, compare_steps=True, **options
):
    """Trains `model` itself last, and returns Fedlane's metrics."""
    wrapped = from_keras_model(model, loss, **options, **(fit or {}))
    x = batches[0][0]
    expected = model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
    assert_close(wrapped.predict_on_batch(x, training=False), expected, "outputs")
    weights, metrics = one_round(wrapped, batches, rate)
    options.pop("input_spec", None)
    # A compiled step takes longer to make than to run, but JAX compiles each eager op as well.
    model.compile(keras.optimizers.SGD(rate), loss, **options, run_eagerly=BACKEND != "jax")
    for batch in batches:
        model.train_on_batch(*batch, **(fit or {}))
    variables = model.trainable_weights + model.non_trainable_weights
    for ours, variable in zip(weights.trainable + weights.non_trainable, variables, strict=True):
        assert_close(ours, variable, variable.path)
    # Some steps are hardly larger than that tolerance, so they are compared as well.
    ours, theirs, start = (
        np.concatenate([w.ravel() for w in group])
        for group in (weights.trainable, numpy(model.trainable_weights), wrapped.initial_weights[0])
    )
    assert not compare_steps or np.abs(ours - theirs).max() < 5e-3 * np.abs(theirs - start).max()
    return metrics


def batches_for(model, x):
    """Batches of `x`, with made-up targets for every output."""
    outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
    y = keras.tree.map_structure(lambda output: floats(*output.shape, seed=1), outputs)
    return split((x, y))


def around(function, *inputs):
    """A model of `function` and its batches. An input is a row's shape, or an array of ids."""
    x = [
        item if isinstance(item, np.ndarray) else floats(sum(SIZES), *item, seed=i)
        for i, item in enumerate(inputs)
    ]
    symbols = [keras.Input(a.shape[1:], dtype=a.dtype.name) for a in x]
    outputs = function(*[Scale()(s) if s.dtype == "float32" else s for s in symbols])
    outputs = [Scale()(keras.ops.cast(y, "float32")) for y in keras.tree.flatten(outputs)]
    if len(x) == 1:
        symbols, x = symbols[0], x[0]
    model = shake(keras.Model(symbols, outputs if len(outputs) > 1 else outputs[0]))
    return model, batches_for(model, x)


def assert_function_trains(function, *inputs):
    model, batches = around(function, *inputs)
    assert_trains_as_keras(model, batches, ["mse"] * len(model.outputs))
