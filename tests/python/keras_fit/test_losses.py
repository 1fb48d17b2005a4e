"""Keras losses, against Keras's own training steps."""

import keras
import numpy as np
import pytest
from keras import losses

import fedlane as fl
from fedlane._src.keras_models.training_support import supported
from keras_fit import common
from keras_fit.common import assert_all_close, batches, floats

from_keras_model = fl.learning.models.from_keras_model
RNG = np.random.default_rng(1)
ROWS, SIZES = 16, [8, 8]
X = floats(RNG, ROWS, 4)
REAL = floats(RNG, ROWS, 3)
CLASSES = RNG.integers(3, size=ROWS).astype(np.int32)
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
BITS = (REAL > 0).astype(np.float32)
WEIGHTS = RNG.uniform(0, 2, ROWS).astype(np.float32)


class Pinball(losses.Loss):
    def __init__(self, quantile):
        super().__init__()
        self.quantile = quantile

    def call(self, y_true, y_pred):
        error = y_true - y_pred
        worst = keras.ops.maximum(self.quantile * error, (self.quantile - 1) * error)
        return keras.ops.mean(worst, axis=-1)


def quartic(y_true, y_pred):
    return keras.ops.mean(0.1 * (y_true - y_pred) ** 4, axis=-1)


def unit_length(x):
    return keras.ops.normalize(x)


def nearly_softmax(x):
    return 0.9 * keras.ops.softmax(x) + 0.02


Sparse = losses.SparseCategoricalCrossentropy
# The loss, the model's last activation, and the labels.
LOSSES = {
    "mse": (losses.MeanSquaredError(), None, REAL),
    "mae": (losses.MeanAbsoluteError(), None, REAL),
    "mape": (losses.MeanAbsolutePercentageError(), None, 20 + REAL),
    "msle": (losses.MeanSquaredLogarithmicError(), "softplus", abs(REAL)),
    "huber": (losses.Huber(0.7), None, REAL),
    "log cosh": (losses.LogCosh(), None, REAL),
    "cosine": (losses.CosineSimilarity(), None, REAL),
    "hinge": (losses.Hinge(), None, BITS),
    "hinge signs": (losses.Hinge(), None, 2 * BITS - 1),
    "squared hinge": (losses.SquaredHinge(), None, BITS),
    "categorical hinge": (losses.CategoricalHinge(), None, ONE_HOT),
    "kld": (losses.KLDivergence(), "softmax", ONE_HOT),
    "poisson": (losses.Poisson(), "exponential", abs(REAL)),
    "dice": (losses.Dice(), "sigmoid", BITS),
    "tversky": (losses.Tversky(0.3, 0.7, axis=-1), "sigmoid", BITS),
    "circle": (losses.Circle(gamma=2.0), unit_length, np.arange(ROWS, dtype=np.int32) % 2),
    "binary": (losses.BinaryCrossentropy(), "sigmoid", BITS),
    "binary clipped": (losses.BinaryCrossentropy(), nearly_softmax, BITS),
    "binary logits": (losses.BinaryCrossentropy(True, label_smoothing=0.2), None, BITS),
    "binary focal": (losses.BinaryFocalCrossentropy(True, 0.3, 1.5), "sigmoid", BITS),
    "binary focal logits": (losses.BinaryFocalCrossentropy(from_logits=True), None, BITS),
    "categorical": (losses.CategoricalCrossentropy(label_smoothing=0.1), "softmax", ONE_HOT),
    "categorical clipped": (losses.CategoricalCrossentropy(), nearly_softmax, ONE_HOT),
    "categorical logits": (losses.CategoricalCrossentropy(True), None, ONE_HOT),
    "categorical focal": (losses.CategoricalFocalCrossentropy(), "softmax", ONE_HOT),
    "generalized": (losses.CategoricalGeneralizedCrossEntropy(0.6), "softmax", CLASSES),
    "sparse": (Sparse(), "softmax", CLASSES),
    "sparse of a sigmoid": (Sparse(), "sigmoid", CLASSES),
    "binary of a softmax": (losses.BinaryCrossentropy(), "softmax", ONE_HOT),
    "sparse clipped": (Sparse(), nearly_softmax, CLASSES),
    "sparse column of floats": (Sparse(True), None, CLASSES[:, None].astype(np.float32)),
    "sparse smoothed": (Sparse(True, label_smoothing=0.2), None, CLASSES),
    "sparse ignore": (Sparse(True, ignore_class=-1), None, CLASSES - 1),
    "sparse ignore softmax": (Sparse(ignore_class=1), "softmax", CLASSES),
    "sparse focal": (
        losses.SparseCategoricalFocalCrossentropy([0.2, 0.3, 0.5], ignore_class=-1),
        "softmax",
        CLASSES - 1,
    ),
    "sum": (losses.Huber(reduction="sum"), None, REAL),
    "mean": (losses.Huber(reduction="mean"), None, REAL),
    "mean with weights": (losses.Huber(reduction="mean_with_sample_weight"), None, REAL),
    "name": ("mean_absolute_error", None, REAL),
    "short name": ("crossentropy", "softmax", CLASSES),
    "keras function": (losses.log_cosh, None, REAL),
    "own function": (quartic, None, REAL),
    "subclass": (Pinball(0.8), None, REAL),
}


def assert_trains_as_keras(model, data, loss, keras_loss=None, class_weight=None, **options):
    wrapped = from_keras_model(model, loss=loss, class_weight=class_weight, **options)
    _, first = common.train(wrapped, [data[:1]])
    weights, _ = common.train(wrapped, [data])
    options.update(loss=keras_loss or loss, class_weight=class_weight)
    _, logs = common.train_in_keras(model, data[:1], **options)
    assert_all_close([first["loss"]], [logs["loss"]])
    assert_all_close(weights, common.train_in_keras(model, data[1:], **options)[0])


@pytest.mark.parametrize("name", LOSSES)
def test_a_clients_round_equals_keras_steps(name):
    loss, activation, labels = LOSSES[name]
    # Dice is one number for the batch, which leaves nothing to weigh. The other two stand for
    # batches without weights.
    fields = (X, labels) if name in ("dice", "mse", "sparse") else (X, labels, WEIGHTS)
    assert_trains_as_keras(common.dense(3, activation), batches(fields, SIZES), loss)


def test_ctc():
    labels = np.array([[1, 2, 0], [3, 3, 1], [2, 0, 0], [0, 0, 0]] * 2, np.int32)
    data = batches((floats(np.random.default_rng(0), 8, 6, 4), labels), [4, 4])
    assert_trains_as_keras(common.dense(4, shape=(6, 4)), data, losses.CTC())


def test_every_built_in_is_in_the_table_and_listed():
    expected = common.built_ins(losses, losses.Loss)
    assert expected <= {type(loss).__name__ for loss, _, _ in LOSSES.values()} | {"CTC"}
    assert expected == set(supported()["Keras losses"])


@pytest.mark.parametrize(
    "loss",
    ["mse", "bce", Pinball(0.8), fl.learning.losses.Huber()],
    ids=lambda loss: getattr(loss, "name", loss),
)
def test_flat_labels_meet_a_column_of_predictions(loss):
    def trained(labels):
        model = from_keras_model(common.dense(1, "sigmoid"), loss=loss)
        return common.train(model, [batches((X, labels), SIZES)])[0]

    assert_all_close(trained(BITS[:, 0]), trained(BITS[:, :1]))


@pytest.mark.parametrize("labels", [CLASSES, ONE_HOT], ids=["sparse", "one-hot"])
def test_class_weights(labels):
    model, data = common.dense(3, "softmax"), batches((X, labels), SIZES)
    assert_trains_as_keras(model, data, "crossentropy", class_weight={0: 0.2, 1: 3.0, 2: 1.0})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", [Sparse, fl.learning.losses.SparseCategoricalCrossentropy])
@pytest.mark.parametrize("options", [{}, {"ignore_class": 2}, {"reduction": "sum"}], ids=str)
def test_masked_steps_do_not_count(kind, options, weighted):
    rng = np.random.default_rng(2)
    fields = [common.padded_tokens(rng, ROWS), rng.integers(3, size=(ROWS, 5))]
    fields += [abs(floats(rng, ROWS, 5))] * weighted
    data = batches(fields, SIZES)
    assert_trains_as_keras(common.masked_tagger(), data, kind(**options), Sparse(**options))


SIZE = REAL[:, :1]
BY_NAME = {"size": "mse", "kind": Sparse()}


@pytest.mark.parametrize(
    ("as_dict", "fields", "loss", "loss_weights"),
    [
        (False, [(SIZE, CLASSES)], ["mse", Sparse()], None),
        (False, [(SIZE, CLASSES), WEIGHTS], ["mse", Sparse()], [0.3, 2.0]),
        (False, [(SIZE, CLASSES), WEIGHTS], BY_NAME, {"size": 0.3, "kind": 2.0}),
        (False, [{"size": SIZE, "kind": CLASSES}], BY_NAME, None),
        (False, [(SIZE, ONE_HOT)], "mae", None),
        (False, [(SIZE, CLASSES)], [None, Sparse()], None),
        (True, [{"size": SIZE, "kind": CLASSES}], BY_NAME, {"size": 0.3, "kind": 2.0}),
        (True, [{"size": SIZE, "kind": CLASSES}], [Sparse(), "mse"], None),
        (True, [{"size": SIZE}], {"size": "mse"}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_several_outputs(as_dict, fields, loss, loss_weights):
    data = batches((X, *fields), SIZES)
    assert_trains_as_keras(common.two_heads(as_dict), data, loss, loss_weights=loss_weights)


@pytest.mark.parametrize(("loss_weights", "total"), [(None, 2.0), ([0.1, 0.2, 0.3], 0.5)])
def test_tffs_values_for_three_outputs(loss_weights, total):
    x = keras.Input((2,))
    heads = [keras.layers.Dense(1, kernel_initializer="zeros")(x) for _ in range(3)]
    loss = [losses.MeanSquaredError() for _ in heads]
    model = from_keras_model(keras.Model(x, heads), loss=loss, loss_weights=loss_weights)
    labels = (np.zeros((2, 1)), np.ones((2, 1)), np.ones((2, 1)))
    assert common.evaluate(model, [[(np.ones((2, 2)), labels)]])["loss"] == pytest.approx(total)


def test_tffs_values_for_a_linear_model():
    linear = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, None, True, "zeros")])
    batch = (np.array([[0.0, 0.0], [1.0, 1.0]]), np.array([[0.0], [1.0]]))
    result = common.evaluate(from_keras_model(linear, loss=losses.MeanSquaredError()), [[batch]])
    assert result == {"loss": 0.5, "num_examples": 2, "num_batches": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": ["mse"] * 3}, "loss has 3 entries.*size.*kind"),
        ({"loss": {"sise": "mse"}}, "sise.*size"),
        ({"loss": "mse", "loss_weights": [1.0]}, "loss_weights has 1 entries"),
        ({"loss": "mse", "loss_weights": [1.0, "a"]}, "loss_weights must be a number"),
        ({"loss": [None, None]}, "no output has a loss"),
        ({"loss": "msee"}, "msee"),
        ({"loss": 3}, "int"),
        ({"loss": losses.Huber(reduction=None)}, "reduction"),
    ],
)
def test_bad_losses_are_named(options, message):
    with pytest.raises(fl.errors.ModelError, match=message):
        common.train(from_keras_model(common.two_heads(), **options), [[(X, (SIZE, REAL))]])


def test_labels_of_another_shape_are_named():
    with pytest.raises(fl.errors.DataError, match=r"client 0.*y.*\(16, 2\).*\(16, 3\)"):
        common.train(from_keras_model(common.dense(3), loss="mse"), [[(X, REAL[:, :2])]])


def test_a_function_may_use_fedlanes_ops():
    def own(y_true, y_pred):
        return fl.ops.mean(fl.ops.square(fl.ops.tanh(y_pred) - y_true), axis=-1)

    def in_keras(y_true, y_pred):
        return losses.mean_squared_error(y_true, keras.ops.tanh(y_pred))

    assert_trains_as_keras(common.dense(3), batches((X, REAL, WEIGHTS), SIZES), own, in_keras)


def test_a_missing_label_is_named():
    model = from_keras_model(common.two_heads(), loss=BY_NAME)
    with pytest.raises(fl.errors.DataError, match="kind"):
        common.train(model, [[(X, {"size": SIZE})]])


@pytest.mark.parametrize("label", [2.5, 3, -1])
@pytest.mark.parametrize(
    "loss",
    [
        Sparse(),
        losses.SparseCategoricalFocalCrossentropy(),
        losses.CategoricalGeneralizedCrossEntropy(),
    ],
    ids=lambda loss: loss.name,
)
def test_a_bad_label_is_named(loss, label):
    model = from_keras_model(common.dense(3, "softmax"), loss=loss)
    with pytest.raises(fl.errors.DataError, match=f"label.*{label}"):
        common.train(model, [[(X[:2], np.array([1, label], np.float32))]])


@pytest.mark.parametrize(
    ("activation", "loss", "label"),
    [
        ("softmax", Sparse(), 1),
        ("softmax", "categorical_crossentropy", [0, 1]),
        ("sigmoid", "binary_crossentropy", [0, 1]),
    ],
)
def test_the_logits_behind_probabilities_are_used(activation, loss, label):
    model = common.dense(2, activation, shape=(1,))
    model.set_weights([np.array([[40.0, -40.0]]), np.zeros(2)])
    batch = (np.ones((1, 1)), np.array([label]))
    result = common.evaluate(from_keras_model(model, loss=loss), [[batch]])
    assert result["loss"] == pytest.approx(80 if activation == "softmax" else 40)


def test_softmax_declared_as_logits_warns():
    model = common.dense(3, "softmax")
    expected = common.evaluate(from_keras_model(model, loss=Sparse()), [[(X, CLASSES)]])
    with pytest.warns(fl.errors.FedlaneWarning, match="from_logits"):
        found = common.evaluate(from_keras_model(model, loss=Sparse(True)), [[(X, CLASSES)]])
    assert found == expected


@pytest.mark.parametrize("name", ["huber", "sparse ignore", "mean with weights", "subclass"])
def test_works_with_a_model_that_is_not_keras(name):
    loss, _, labels = LOSSES[name]
    source, data = common.dense(3), batches((X, labels, WEIGHTS), SIZES)
    model = fl.learning.models.FunctionalModel(
        (source.get_weights(), []), lambda w, x, training: x @ w[0][0] + w[0][1], loss
    )
    weights, _ = common.train(model, [data])
    assert_all_close(weights, common.train_in_keras(source, data, loss=loss)[0])
