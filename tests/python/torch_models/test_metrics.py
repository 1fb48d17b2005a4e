"""Metrics on outputs in torch's layouts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedlane.learning import metrics
from torch_models import harness
from torch_models.harness import Net, floats, integers


def predicted(module, x, axis):
    return module(torch.tensor(x)).argmax(axis).numpy()


def own_loss(output, label):
    return F.cross_entropy(output, label)


# With as many classes as pixels a side, only the loss tells where the classes are.
@pytest.mark.parametrize(
    ("loss", "side"), [(nn.CrossEntropyLoss(), 3), (F.cross_entropy, 5), (own_loss, 5)]
)
def test_segmentation_has_its_classes_on_axis_1(loss, side):
    module, x, y = nn.Conv2d(2, 3, 1), floats(9, 2, side, side), integers(3, 9, side, side)
    given = [
        metrics.SparseCategoricalAccuracy(),
        metrics.ConfusionMatrix(),
        metrics.SparseCategoricalCrossentropy(name="last", from_logits=True),
        metrics.SparseCategoricalCrossentropy(name="first", from_logits=True, axis=1),
        metrics.MeanMetricWrapper(lambda y, scores: scores.argmax(axis=1) == y, name="own"),
    ]
    found = harness.evaluate(module, loss, [(x, y)], metrics=given)
    classes = predicted(module, x, 1)
    for name in ("sparse_categorical_accuracy", "own"):
        assert found[name] == pytest.approx(np.mean(classes == y))
    for name in ("first", "last"):
        assert found[name] == pytest.approx(found["loss"], rel=1e-5)
    pairs = np.bincount((3 * y + classes).ravel(), minlength=9)
    np.testing.assert_array_equal(found["confusion_matrix"], pairs.reshape(3, 3))


def test_one_hot_maps_have_their_classes_on_axis_1():
    module, x, y = nn.Conv1d(2, 3, 1), floats(9, 2, 5), integers(3, 9, 5)
    batch, given = (x, np.eye(3)[y].transpose(0, 2, 1)), [metrics.CategoricalAccuracy]
    found = harness.evaluate(module, F.cross_entropy, [batch], metrics=given)
    assert found["categorical_accuracy"] == pytest.approx(np.mean(predicted(module, x, 1) == y))


def test_sequences_keep_their_classes_on_the_last_axis():
    def loss(output, label):
        return F.cross_entropy(output.transpose(1, 2), label)

    module, x, y = nn.Linear(2, 3), floats(9, 3, 2), integers(3, 9, 3)
    found = harness.evaluate(module, loss, [(x, y)], metrics=[metrics.SparseCategoricalAccuracy])
    expected = np.mean(predicted(module, x, -1) == y)
    assert found["sparse_categorical_accuracy"] == pytest.approx(expected)


def test_a_squeezed_batch_of_one_example_counts():
    module = Net(lambda self, x: self.head(x).squeeze(), head=nn.Linear(2, 3))
    x = floats(5, 2)
    y = predicted(module, x, 1)
    y[:3] = (y[:3] + 1) % 3
    batches, given = [(x[:4], y[:4]), (x[4:], y[4:])], [metrics.SparseCategoricalAccuracy]
    found = harness.evaluate(module, F.cross_entropy, batches, metrics=given)
    assert found["sparse_categorical_accuracy"] == pytest.approx(2 / 5)
