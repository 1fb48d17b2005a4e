"""Fedlane's own losses and metrics, against those of Keras with the same names."""

import keras
import pytest

import fedlane as fl
from keras_fit import common
from keras_fit.common import assert_all_close, to_numpy
from keras_fit.predictions import (
    BITS,
    CHANCES,
    CLASSES,
    LEVELS,
    ONE_HOT,
    REAL,
    SHARES,
    WEIGHTS,
    X,
    echo,
    uneven_clients,
)

OWN_LOSSES = [
    ("MeanSquaredError", {}, REAL, X),
    ("MeanSquaredError", {"reduction": "sum"}, REAL[:, 0], X[:, :1]),
    ("MeanAbsoluteError", {"reduction": "mean_with_sample_weight"}, REAL, X),
    ("Huber", {"delta": 0.5, "reduction": None}, REAL, X),
    ("BinaryCrossentropy", {"label_smoothing": 0.1}, BITS, CHANCES),
    ("BinaryCrossentropy", {}, BITS, CHANCES.round()),
    ("BinaryCrossentropy", {"from_logits": True}, BITS[:, 0], X[:, :1]),
    ("CategoricalCrossentropy", {"label_smoothing": 0.1}, ONE_HOT, CHANCES),
    ("CategoricalCrossentropy", {"from_logits": True}, ONE_HOT, X),
    ("SparseCategoricalCrossentropy", {"label_smoothing": 0.1}, CLASSES, CHANCES),
    ("SparseCategoricalCrossentropy", {"from_logits": True, "ignore_class": 2}, CLASSES, X),
]
OWN_METRICS = [
    ("SparseCategoricalAccuracy", {}, CLASSES, LEVELS),
    ("CategoricalAccuracy", {}, ONE_HOT, X),
    ("BinaryAccuracy", {"threshold": 0.4}, BITS, CHANCES),
    ("SparseTopKCategoricalAccuracy", {"k": 2}, CLASSES, LEVELS),
    ("TopKCategoricalAccuracy", {"k": 3}, ONE_HOT, X),
    ("MeanSquaredError", {}, REAL, X),
    ("RootMeanSquaredError", {}, REAL, X),
    ("MeanAbsoluteError", {}, REAL[:, 0], X[:, :1]),
    ("SparseCategoricalCrossentropy", {}, CLASSES, SHARES),
    ("CategoricalCrossentropy", {"label_smoothing": 0.1}, ONE_HOT, SHARES),
    ("BinaryCrossentropy", {"from_logits": True}, BITS, X),
    ("Precision", {}, BITS, CHANCES),
    ("Precision", {"top_k": 2, "class_id": 1}, ONE_HOT, SHARES),
    ("Recall", {"thresholds": [0.3, 0.6]}, BITS[:, 0], CHANCES[:, :1]),
    ("AUC", {}, BITS, CHANCES),
    ("AUC", {"curve": "PR", "from_logits": True}, BITS, X),
    ("F1Score", {}, ONE_HOT, SHARES),
    ("F1Score", {"average": "weighted", "threshold": 0.5}, BITS, CHANCES),
]


@pytest.mark.parametrize("weights", [[], [WEIGHTS]], ids=["plain", "weighted"])
@pytest.mark.parametrize(("name", "options", "labels", "predictions"), OWN_LOSSES)
def test_fedlanes_losses_equal_keras(name, options, labels, predictions, weights):
    own, theirs = (getattr(m, name)(**options) for m in (fl.learning.losses, keras.losses))
    given = (labels, predictions, *weights)
    assert own.name == theirs.name
    assert_all_close([own(*given)], [to_numpy(theirs(*given))])


@pytest.mark.parametrize("weights", [[], [WEIGHTS]], ids=["plain", "weighted"])
@pytest.mark.parametrize(("name", "options", "labels", "predictions"), OWN_METRICS)
def test_fedlanes_metrics_equal_keras(name, options, labels, predictions, weights):
    own, theirs = (getattr(m, name)(**options) for m in (fl.learning.metrics, keras.metrics))
    found = common.evaluate(echo([own]), uneven_clients(predictions, labels, *weights))
    assert theirs.name.rstrip("_0123456789") == own.name
    assert_all_close([found[own.name]], [to_numpy(theirs(labels, predictions, *weights))])
