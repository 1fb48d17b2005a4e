"""`check`, and the objects of one framework in use with another kind of model."""

import itertools

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, ModelError
from fedlane.learning import algorithms, losses, metrics, models, optimizers
from learning import small

torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")
nn, F = torch.nn, torch.nn.functional

BATCH = X, Y = small.rows(12)


def torch_net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(13, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def keras_net(*middle):
    keras.utils.set_random_seed(0)
    first = keras.layers.Dense(6, kernel_regularizer="l2", name="first")
    return keras.Sequential([keras.Input((13,)), first, *middle, keras.layers.Dense(3)])


def wrap(net, **arguments):
    if isinstance(net, keras.Model):
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return models.from_keras_model(net, loss=loss, **arguments)
    return models.from_torch_module(net, nn.CrossEntropyLoss(), **arguments)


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


def test_a_loss_that_cancels_to_nothing_is_no_false_alarm():
    net = torch_net()
    with torch.no_grad():
        offset = float(net(torch.as_tensor(X, dtype=torch.float32)).exp().mean()) + 1e-7
    model = models.from_torch_module(net, lambda output, _: (output.exp() - offset).mean())
    result = models.check(model, BATCH)
    assert result.loss < 1e-6
    assert result.ok
