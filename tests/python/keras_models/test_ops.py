"""`keras.ops`, and the backend's own functions, inside a custom layer."""

import re

import keras
import numpy as np
import pytest

import fedlane as fl
from fedlane._src.keras_models.supported import supported
from keras_models.harness import BACKEND, floats, from_keras_model
from keras_models.op_cases import BACKEND_CALLS, KERAS_OPS


class Applying(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.factor = self.add_weight(shape=(4, 6), initializer="ones")
        self.built = True

    def call(self, x):
        results = keras.tree.flatten(self.function(x * self.factor))
        flat = [keras.ops.reshape(keras.ops.cast(y, "float32"), (-1,)) for y in results]
        self.shapes = [tuple(y.shape) for y in results]
        # The last term gives every case a gradient, and shows a result of the wrong shape.
        sizes = sum((i + 1) * n for shape in self.shapes for i, n in enumerate(shape))
        return keras.ops.concatenate(flat) + keras.ops.mean(self.factor) * sizes / 100


def uneven_loss(y_true, y_pred):
    return keras.ops.mean(keras.ops.multiply(y_pred, floats(y_pred.shape[0])))


def assert_agrees(function):
    model = from_keras_model(Applying(function), uneven_loss)
    batch = floats(3, 4, 6), np.zeros(3, "float32")
    assert fl.learning.models.check(model, batch, tolerance=1e-4).ok


@pytest.mark.parametrize("name", KERAS_OPS)
def test_keras_ops_have_their_values_and_gradients(name):
    assert_agrees(KERAS_OPS[name])


@pytest.mark.parametrize("name", BACKEND_CALLS)
def test_calls_of_the_backend_have_their_values_and_gradients(name):
    assert_agrees(BACKEND_CALLS[name])


def words(names):
    return {word for name in names for word in re.findall(r"\w+", name)}


def test_every_supported_op_has_a_case():
    names = supported()
    assert set(names["keras.ops"] + names["keras.ops.image"]) - words(KERAS_OPS) == set()
    if BACKEND == "tensorflow":
        own = [n for n in names["TensorFlow in Keras layers"] if not re.search("random|dropout", n)]
        assert {name.rpartition(".")[2] for name in own} - words(BACKEND_CALLS) == set()
