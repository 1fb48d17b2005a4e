"""Labels and predictions of each kind, and a model that hands them to metrics as they are."""

import numpy as np

import fedlane as fl
from keras_fit.common import batches, floats

RNG = np.random.default_rng(3)
ROWS = 40
X = floats(RNG, ROWS, 4)
REAL = floats(RNG, ROWS, 4)
CLASSES = RNG.integers(4, size=ROWS).astype(np.int32)
ONE_HOT = np.eye(4, dtype=np.float32)[CLASSES]
BITS = (REAL + X > 0).astype(np.float32)
# Whole numbers, because Keras's IoU counts in integers.
WEIGHTS = RNG.integers(4, size=ROWS).astype(np.float32)
CHANCES = 1 / (1 + np.exp(-X))
SHARES = CHANCES / CHANCES.sum(axis=1, keepdims=True)
GUESSES = X.argmax(axis=1).astype(np.float32)
# Scores with ties. Adding 0 clears negative zeros, which Keras ranks below the others.
LEVELS = X.round() + 0


def echo(metrics):
    """A model that predicts its input, and is not Keras's."""
    return fl.learning.models.FunctionalModel(
        ([np.ones(())], []),
        lambda weights, x, training: x * weights[0][0],
        lambda output, label: output.reshape(len(output), -1).sum(axis=1),
        metrics=metrics,
    )


def uneven_clients(*fields):
    data = batches(fields, [13, 13, 1, 13])
    return [data[:3], data[3:]]
