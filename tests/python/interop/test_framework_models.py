"""The losses, metrics and optimizers of one framework, in use with another kind of model."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fedlane as fl
from fedlane.errors import ModelError
from fedlane.learning import algorithms, losses, metrics, models, optimizers
from interop.networks import BATCH, X, Y, keras_net, torch_net, wrap
from learning import small


@pytest.mark.parametrize(
    ("make", "wrapper"), [(torch_net, "from_torch_module"), (keras_net, "from_keras_model")]
)
def test_a_bare_model_is_told_its_wrapper(make, wrapper):
    with pytest.raises(ModelError, match=f"model_fn is a bare.*{wrapper}"):
        algorithms.build_weighted_fed_avg(make(), optimizers.build_sgdm())
    with pytest.raises(ModelError, match=f"model_fn returned a bare.*{wrapper}"):
        algorithms.build_fed_eval(make)
    with pytest.raises(ModelError, match=f"model is a bare.*{wrapper}"):
        models.check(make(), BATCH)


def assert_close(found, expected):
    for ours, theirs in zip(found.trainable, expected.trainable, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [nn.CrossEntropyLoss(), F.cross_entropy, keras.losses.SparseCategoricalCrossentropy(True)],
)
def test_a_functional_model_takes_their_losses_and_metrics(loss):
    given = [keras.metrics.SparseCategoricalAccuracy(name="theirs")]
    model = small.network(loss_fn=loss, metrics=given)
    found, results = small.train_once(model, small.clients(9, 6))
    expected, wanted = small.train_once(small.network(), small.clients(9, 6))
    assert_close(found, expected)
    assert results["theirs"] == pytest.approx(wanted["sparse_categorical_accuracy"])


@pytest.mark.parametrize("make", [torch_net, keras_net])
def test_any_optimizer_trains_any_model(make):
    def train(optimizer):
        process = algorithms.build_weighted_fed_avg(wrap(make()), optimizer, optimizer)
        state = process.next(process.initialize(), small.clients(9, 6)).state
        return process.get_model_weights(state)

    expected = train(optimizers.build_sgdm(0.3, 0.5))
    assert_close(train(lambda params: torch.optim.SGD(params, 0.3, 0.5)), expected)
    assert_close(train(keras.optimizers.SGD(0.3, 0.5)), expected)


@pytest.mark.parametrize("make", [torch_net, keras_net])
def test_class_weights_and_pooled_metrics_with_any_model(make):
    given = [metrics.ConfusionMatrix(), metrics.NumExamplesCounter()]
    model = wrap(make(), class_weight={0: 3.0, 2: 0.5}, metrics=given)
    found, results = small.train_once(model, [small.dataset(X, Y)])
    weighted = small.dataset(X, Y, np.array([3.0, 1.0, 0.5])[Y])
    assert_close(found, small.train_once(wrap(make()), [weighted])[0])
    np.testing.assert_array_equal(results["confusion_matrix"].sum(axis=1), np.bincount(Y))


def test_class_weights_mean_what_they_do_in_fit():
    class_weight = {0: 3.0, 2: 0.5}
    found, _ = small.train_once(wrap(keras_net(), class_weight=class_weight), [small.dataset(X, Y)])
    net = keras_net()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    net.compile(keras.optimizers.SGD(0.1), loss)
    net.fit(X, Y, batch_size=4, shuffle=False, class_weight=class_weight, verbose=0)
    assert_close(found, models.ModelWeights.from_model(net))


def test_logits_of_a_torch_module_taken_for_probabilities_get_a_warning():
    model = models.from_torch_module(torch_net(), losses.SparseCategoricalCrossentropy())
    with pytest.warns(fl.errors.FedlaneWarning, match="from_logits=True"):
        small.evaluate(model, small.clients(4))
