"""Models and data whose gradients can be worked out on paper."""

import numpy as np

import fedlane as fl
from fedlane.learning import models


def slope(start):
    """A model with one weight, whose gradient is the mean of the batch's x."""
    return models.FunctionalModel(
        ([np.float32(start)], []), lambda w, x, training: w[0][0] * x, lambda output, label: output
    )


def constant_rows(value, count):
    return [(np.full(count, value, np.float32), np.zeros(count))] if count else []


def half_squared_error(output, label):
    return fl.ops.mean(0.5 * (output - label) ** 2)


def ramp():
    """The client of TFF's tests of client work."""
    x = np.array([[0.0, 0.0], [1.0, 0.0], [2.0, 0.0], [3.0, 0.0]])
    y = np.array([[0.0], [0.0], [1.0], [1.0]])
    return fl.data.Dataset.from_tensor_slices((x, y)).repeat(2).batch(3)
