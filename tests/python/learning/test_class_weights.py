"""Class weights are sample weights of the training loss, and of nothing else."""

import numpy as np
import pytest

from fedlane.errors import ModelError
from fedlane.learning import losses, metrics
from learning import small

X, Y = small.rows(18)
CLASS_WEIGHT = {0: 4.0, np.int64(1): 0.25}
# Class 2 is not listed.
WEIGHTS = np.array([4.0, 0.25, 1.0])[Y]
GIVEN = np.linspace(0.5, 1.5, len(Y))
SPARSE = losses.SparseCategoricalCrossentropy(from_logits=True)


def train(fields, **arguments):
    weights, results = small.train_once(small.network(**arguments), [small.dataset(*fields)])
    return weights, results["loss"]


@pytest.mark.parametrize(
    ("x", "y", "loss", "weights"),
    [
        (X, Y, SPARSE, WEIGHTS),
        (X, Y[:, None] * 1.0, SPARSE, WEIGHTS),
        (X, np.eye(3)[Y], losses.CategoricalCrossentropy(True), WEIGHTS),
        (X, np.eye(3, dtype=int)[Y], losses.CategoricalCrossentropy(True), WEIGHTS),
        # Sequences as long as there are classes, which must not pass for one-hot rows.
        (X.reshape(6, 3, -1), Y.reshape(6, 3), SPARSE, WEIGHTS.reshape(6, 3)),
    ],
    ids=["numbers", "float column", "one-hot", "integer one-hot", "sequences"],
)
def test_class_weights_train_as_sample_weights_do(x, y, loss, weights):
    common = {"loss_fn": loss, "metrics": []}
    found = train((x, y), class_weight=CLASS_WEIGHT, **common)
    small.assert_same_bits(found, train((x, y, weights), **common))
    assert found[1] != train((x, y), **common)[1]


def test_they_multiply_the_sample_weights():
    found = train((X, Y, GIVEN), class_weight=CLASS_WEIGHT)
    small.assert_same_bits(found, train((X, Y, GIVEN * WEIGHTS)))


def test_ignored_labels_stay_ignored():
    padded = np.where(np.arange(len(Y)) % 4, Y, -100)
    common = {"loss_fn": losses.SparseCategoricalCrossentropy(True, -100), "metrics": []}
    found = train((X, padded), class_weight=CLASS_WEIGHT, **common)
    small.assert_same_bits(found, train((X, padded, WEIGHTS), **common))


def test_metrics_and_evaluation_are_not_weighted():
    given = [metrics.SparseCategoricalCrossentropy("entropy", from_logits=True)]
    plain, weighted = (small.network(metrics=given, class_weight=w) for w in (None, CLASS_WEIGHT))
    clients = [small.dataset(X, Y)]
    small.assert_same_bits(small.evaluate(weighted, clients), small.evaluate(plain, clients))
    _, results = small.train_once(weighted, clients, rate=0.0)
    assert results["entropy"] == small.evaluate(plain, clients)["entropy"] != results["loss"]


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ([1, 2], r"dict\(enumerate"),
        ({"cat": 1}, "must be an integer"),
        ({0: -1}, r"class_weight\[0\] must be at least 0"),
    ],
)
def test_bad_class_weights_are_refused(class_weight, message):
    with pytest.raises(ModelError, match=message):
        small.network(class_weight=class_weight)


def test_labels_without_a_clear_class_are_refused():
    with pytest.raises(ModelError, match="one array of labels"):
        train((X, (Y, Y)), class_weight=CLASS_WEIGHT)
    fields = X.reshape(6, 3, -1), np.eye(3)[Y].reshape(6, 3, 3)
    with pytest.raises(ModelError, match="which axis"):
        train(fields, class_weight=CLASS_WEIGHT, loss_fn=losses.MeanSquaredError(), metrics=[])
