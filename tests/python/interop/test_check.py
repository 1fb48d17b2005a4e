"""`models.check`, which compares a traced model with its framework."""

import itertools

import keras
import numpy as np
import pytest
import torch
from torch import nn

import fedlane as fl
from fedlane.errors import DataError, ModelError
from fedlane.learning import models
from interop.networks import BATCH, X, Y, keras_net, torch_net, wrap
from learning import small

each_with_batch_norm = pytest.mark.parametrize(
    "make",
    [lambda: torch_net(nn.BatchNorm1d(6)), lambda: keras_net(keras.layers.BatchNormalization())],
    ids=["torch", "keras"],
)


@each_with_batch_norm
def test_a_right_trace_passes_and_the_model_is_untouched(make, capsys):
    net = make()
    before = models.ModelWeights.from_model(net)
    weights = np.linspace(0.5, 2, len(Y))
    result = models.check(wrap(net, class_weight={1: 3.0}), {"x": X, "y": Y, "weight": weights})
    assert result.ok and result.training
    assert len(result.gradients) == 6
    assert max(result.outputs, result.loss, *result.gradients.values()) < 1e-5
    printed = capsys.readouterr().out
    assert "12 example(s) in training mode" in printed and "They agree" in printed
    small.assert_same_bits(models.ModelWeights.from_model(net), before)


@pytest.mark.parametrize(
    "make", [lambda: torch_net(nn.Dropout()), lambda: keras_net(keras.layers.Dropout(0.5))]
)
def test_dropout_is_turned_off_and_the_report_says_so(make, capsys):
    model = wrap(make())
    result = models.check(model, BATCH)
    assert result.ok and not result.training
    assert "dropout is off" in capsys.readouterr().out
    assert not models.check(model, BATCH, training=True).ok
    assert "differences are expected" in capsys.readouterr().out


CALLS = itertools.count(1)


class Drifting(nn.Module):
    """Reads Python state, which a trace freezes."""

    def forward(self, x):
        return x * (1 + next(CALLS) % 7)


def test_a_trace_that_froze_python_state_is_caught(capsys):
    result = models.check(wrap(torch_net(Drifting())), BATCH)
    assert not result.ok and result.outputs > 1e-3 and result.gradients["0.weight"] > 1e-3
    assert "DIFFER" in capsys.readouterr().out


@each_with_batch_norm
def test_a_wrong_gradient_is_caught_although_the_outputs_agree(make, monkeypatch, capsys):
    model = wrap(make())
    forward = model._forward

    def losing_one(weights, batch, training):
        first, *rest = weights.trainable
        cut = weights._replace(trainable=[fl.ops.stop_gradient(first), *rest])
        return forward(cut, batch, training)

    monkeypatch.setattr(model, "_forward", losing_one)
    result = models.check(model, BATCH)
    (name, wrong), *others = result.gradients.items()
    assert not result.ok and wrong > 1e-2
    assert max(result.outputs, result.loss, *dict(others).values()) < 1e-5
    marked = [line for line in capsys.readouterr().out.splitlines() if "too large" in line]
    assert len(marked) == 1 and f"gradient of {name}" in marked[0]


def test_check_names_what_it_cannot_take():
    with pytest.raises(ModelError, match="FunctionalModel has none"):
        models.check(small.network(), BATCH)
    with pytest.raises(DataError, match=r"next\(iter\(dataset\)\)"):
        models.check(wrap(torch_net()), small.dataset(X, Y))
    with pytest.raises(DataError, match="single array"):
        models.check(wrap(torch_net()), X)


def test_a_loss_that_cancels_to_nothing_is_no_false_alarm():
    net = torch_net()
    with torch.no_grad():
        offset = float(net(torch.as_tensor(X, dtype=torch.float32)).exp().mean()) + 1e-7
    model = models.from_torch_module(net, lambda output, _: (output.exp() - offset).mean())
    result = models.check(model, BATCH)
    assert result.loss < 1e-6
    assert result.ok
