"""Losses against Keras's formulas in float64."""

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, FedlaneWarning, ModelError
from fedlane.learning import losses, models
from learning import small
from learning.reference import log_softmax

rng = np.random.default_rng(0)
Z = rng.normal(0, 2, (6, 5))
LOG_P = log_softmax(Z)
LABELS = np.array([0, 4, 2, 2, 1, 3])
ONE_HOT = np.eye(5)[LABELS]
SIGMOID = 1 / (1 + np.exp(-Z))
TARGETS = rng.uniform(size=(6, 5))
WEIGHTS = np.array([0.5, 2, 0, 1, 3, 0.25])
ERRORS = np.abs(Z - TARGETS)
CROSS_ENTROPY = -(ONE_HOT * LOG_P).sum(1)
SMOOTHED = -((0.8 * ONE_HOT + 0.04) * LOG_P).sum(1)


def binary(y):
    return -(y * np.log(SIGMOID) + (1 - y) * np.log(1 - SIGMOID)).mean(1)


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


Sparse, Categorical = losses.SparseCategoricalCrossentropy, losses.CategoricalCrossentropy
LOGITS, SMOOTH = {"from_logits": True}, {"label_smoothing": 0.2}


@pytest.mark.parametrize(
    ("kind", "options", "y_true", "y_pred", "expected"),
    [
        (Sparse, LOGITS, LABELS, Z, CROSS_ENTROPY),
        (Sparse, {}, LABELS[:, None] * 1.0, 3 * np.exp(LOG_P), CROSS_ENTROPY),
        (Sparse, LOGITS | {"axis": 0}, LABELS, Z.T, CROSS_ENTROPY),
        (Sparse, LOGITS | SMOOTH, LABELS, Z, SMOOTHED),
        (Sparse, SMOOTH, LABELS, np.exp(LOG_P), SMOOTHED),
        (Categorical, LOGITS, ONE_HOT, Z, CROSS_ENTROPY),
        (Categorical, SMOOTH, ONE_HOT, np.exp(LOG_P), SMOOTHED),
        (Categorical, LOGITS | {"axis": 0}, ONE_HOT.T, Z.T, CROSS_ENTROPY),
        (losses.BinaryCrossentropy, LOGITS, TARGETS, Z, binary(TARGETS)),
        (losses.BinaryCrossentropy, SMOOTH, ONE_HOT > 0, SIGMOID, binary(0.8 * ONE_HOT + 0.1)),
        (losses.MeanSquaredError, {}, TARGETS, Z, (ERRORS**2).mean(1)),
        (losses.MeanSquaredError, {}, TARGETS[:, 0], Z[:, :1], ERRORS[:, 0] ** 2),
        (losses.MeanAbsoluteError, {}, TARGETS, Z, ERRORS.mean(1)),
        (losses.MeanAbsoluteError, {}, TARGETS[:, :1], Z[:, 0], ERRORS[:, 0]),
        (
            losses.Huber,
            {"delta": 1.5},
            TARGETS,
            Z,
            np.where(ERRORS <= 1.5, ERRORS**2 / 2, 1.5 * ERRORS - 1.5**2 / 2).mean(1),
        ),
    ],
)
def test_formula_and_reductions(kind, options, y_true, y_pred, expected):
    def loss(weights=None, **reduction):
        return kind(**options, **reduction)(y_true, y_pred, weights)

    assert_close(loss(reduction="none"), expected)
    assert_close(loss(), expected.mean())
    assert_close(loss(2.0), 2 * expected.mean())
    assert_close(loss(WEIGHTS), (WEIGHTS * expected).mean())
    assert_close(loss(WEIGHTS[:, None], reduction="sum"), WEIGHTS @ expected)
    assert_close(
        loss(WEIGHTS, reduction="mean_with_sample_weight"), WEIGHTS @ expected / WEIGHTS.sum()
    )


def test_sequences_take_a_weight_for_each_example_or_each_step():
    loss, expected = Sparse(from_logits=True), CROSS_ENTROPY.reshape(2, 3)
    sequences = LABELS.reshape(2, 3), Z.reshape(2, 3, 5)
    assert_close(loss(*sequences, WEIGHTS[:2]), (expected * WEIGHTS[:2, None]).mean())
    assert_close(loss(*sequences, WEIGHTS.reshape(2, 3)), (CROSS_ENTROPY * WEIGHTS).mean())


def test_ignored_labels_leave_the_sum_and_the_divisor():
    loss, kept = Sparse(from_logits=True, ignore_class=-1), LABELS != 2
    labels = np.where(kept, LABELS, -1)
    assert_close(loss(labels, Z), CROSS_ENTROPY[kept].mean())
    assert_close(loss(labels, Z, WEIGHTS), (CROSS_ENTROPY * WEIGHTS)[kept].mean())
    assert loss(np.full(6, -1), Z) == 0


def test_probabilities_are_clipped():
    assert_close(Sparse()([1], [[1.0, 0.0]]), -np.log(1e-7))
    assert_close(losses.BinaryCrossentropy()([1], [0.0]), -np.log(1e-7))


def bias_model(bias, activation, loss):
    return models.FunctionalModel(([bias], []), lambda w, x, _: activation(x + w[0][0]), loss)


@pytest.mark.parametrize(
    ("loss", "activation", "bias", "label", "gradient"),
    [
        (Sparse(), fl.ops.softmax, [40.0, 0.0], [1], [1, -1]),
        (Categorical(), fl.ops.softmax, [40.0, 0.0], [[0, 1]], [1, -1]),
        (losses.BinaryCrossentropy(), fl.ops.sigmoid, [40.0], [0], [1]),
        (losses.BinaryCrossentropy(), lambda z: fl.ops.sigmoid(z).reshape(-1), [40.0], [0], [1]),
    ],
)
def test_logits_are_recovered_from_the_activation(loss, activation, bias, label, gradient):
    model = bias_model(np.array(bias), activation, loss)
    weights, metrics = small.train_once(model, [[(np.zeros((1, 1)), np.array(label))]], rate=1.0)
    assert_close(metrics["loss"], 40)
    assert_close(bias - weights.trainable[0], gradient)


@pytest.mark.parametrize(
    ("loss", "bias", "label", "gradient"),
    [
        (losses.BinaryCrossentropy(from_logits=True), 0.0, 1.0, -0.5),
        (losses.Huber(), 1.0, 0.0, 1.0),
        (losses.Huber(), 0.0, 0.0, 0.0),
        (losses.Huber(0.5), -3.0, 0.0, -0.5),
    ],
)
def test_gradients_where_the_formula_changes(loss, bias, label, gradient):
    cohort = [[(np.zeros((1, 2)), np.array([label]))]]
    weights, _ = small.train_once(small.linear(loss, bias=bias), cohort, rate=1.0)
    assert_close(bias - weights.trainable[1], gradient)


@pytest.mark.parametrize(
    ("loss", "activation"),
    [(Sparse(True), fl.ops.softmax), (losses.BinaryCrossentropy(True), fl.ops.sigmoid)],
)
@pytest.mark.filterwarnings("ignore:With one score")
def test_probabilities_declared_as_logits_warn(loss, activation):
    with pytest.warns(FedlaneWarning, match=f"comes from {activation.__name__}") as caught:
        small.train_once(bias_model(np.zeros(1), activation, loss), [[(Z[:, :1], 0 * LABELS)]])
    assert caught[0].filename == small.__file__


def test_a_subclass_gets_weighting_and_reduction():
    class Cubic(losses.Loss):
        def call(self, y_true, y_pred):
            return fl.ops.abs(y_pred - y_true) ** 3

    assert Cubic().name == "cubic"
    assert_close(Cubic()(TARGETS, Z, WEIGHTS), (ERRORS**3 * WEIGHTS[:, None]).mean())


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, label: (output[:, 0] - label) ** 2,
        lambda output, label: (output - label) ** 2,
        lambda output, label, sample_weight: ((output - label) ** 2 * sample_weight).mean(),
        lambda output, label, *, sample_weight=None: (output[:, 0] - label) ** 2 * sample_weight,
        lambda output, label, sample_weight=None: (output - label) ** 2,
        lambda output, label, w: w * label * label + w * output * (output - 2 * label),
    ],
)
@pytest.mark.parametrize("label_shape", [(6,), (6, 1)])
def test_a_function_weights_each_example_once(loss, label_shape):
    batch = Z[:, :1], TARGETS[:, 0].reshape(label_shape), WEIGHTS
    expected = (ERRORS[:, 0] ** 2 * WEIGHTS).mean()
    assert_close(small.evaluate(small.echo(loss), [[batch]])["loss"], expected)
    assert_close(small.echo(loss).loss(*batch), expected)


def test_a_pairwise_loss_broadcasts_as_written():
    def loss(output, label):
        return ((output - output[:, 0]) - (label[:, None] - label)) ** 2

    gap = Z[:, 0] - TARGETS[:, 0]
    assert_close(small.echo(loss).loss(Z[:, :1], TARGETS[:, 0]), ((gap[:, None] - gap) ** 2).mean())


@pytest.mark.parametrize(
    "picked",
    [
        lambda logs, label: logs[np.arange(len(label)), label],
        lambda logs, label: logs[np.arange(len(label))[:, None], label],
        lambda logs, label: (fl.ops.one_hot(label, 5) * logs).sum(-1),
        lambda logs, label: (fl.ops.eye(5)[label] * logs).sum(-1),
    ],
)
@pytest.mark.parametrize("label_shape", [(6,), (6, 1)])
def test_a_handwritten_cross_entropy_pairs_each_label_with_its_own_row(picked, label_shape):
    model = small.echo(lambda output, label: -picked(fl.nn.log_softmax(output), label))
    assert_close(model.loss(Z, LABELS.reshape(label_shape)), CROSS_ENTROPY.mean())


def test_a_triplet_loss_broadcasts_as_written():
    def loss(output, label):
        return (label == label.T)[:, None, :] * (output @ output.T)

    column = LABELS[:, None]
    assert_close(small.echo(loss).loss(Z, column), loss(Z, column).mean())


@pytest.mark.parametrize("label_shape", [(6,), (6, 1)])
def test_a_loss_that_flattens_labels_against_a_column_warns(label_shape):
    model = small.echo(lambda output, label: (output - label.reshape(-1)) ** 2)
    with pytest.warns(FedlaneWarning, match=r"to \(6,\) .* shape \(6, 1\), which broadcasts"):
        model.loss(Z[:, :1], TARGETS[:, 0].reshape(label_shape))


@pytest.mark.parametrize(("logit_shape", "label_shape"), [((6, 1), (6,)), ((6,), (6, 1))])
def test_sigmoid_cross_entropy_takes_labels_of_either_shape(logit_shape, label_shape):
    y, p = TARGETS[:, 0], SIGMOID[:, 0]
    model = small.echo(fl.nn.sigmoid_cross_entropy)
    actual = model.loss(Z[:, 0].reshape(logit_shape), y.reshape(label_shape))
    assert_close(actual, -(y * np.log(p) + (1 - y) * np.log(1 - p)).mean())


def test_a_function_in_keras_order_warns():
    with pytest.warns(FedlaneWarning, match="the predictions come first"):
        small.echo(lambda y_true, y_pred: y_true - y_pred)


def test_categorical_accuracy_of_one_score_warns():
    model = small.echo(metrics=[fl.learning.metrics.CategoricalAccuracy()])
    with pytest.warns(FedlaneWarning, match="accuracy always 1"):
        small.evaluate(model, [[(Z[:, :1], ONE_HOT[:, :1])]])


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, label: output.argmax(-1) != label,
        lambda output, label: fl.ops.stop_gradient(output) ** 2,
    ],
)
def test_a_loss_without_a_gradient_warns(loss):
    with pytest.warns(FedlaneWarning, match="training will change nothing"):
        small.train_once(small.network(loss_fn=loss), small.clients(4))


def test_a_column_of_labels_is_not_taken_for_data_batched_twice():
    model = small.echo(lambda output, label: fl.ops.take_along_axis(output, label[:, None], 1))
    with pytest.raises(DataError, match=r"y has shape \(6, 1\), but the model takes \S+ The model"):
        small.evaluate(model, [[(Z, LABELS)], [(Z, LABELS[:, None])]])


def test_a_loss_that_spreads_labels_of_either_shape_is_refused():
    model = small.echo(lambda output, label: (output - label).sum() + (output[:, 0] - label).sum())
    with pytest.raises(ModelError, match="broadcasts each example against all the others"):
        small.evaluate(model, [[(Z[:, :1], TARGETS[:, 0])]])


@pytest.mark.parametrize(
    "loss",
    [
        lambda output, label: ((output - label) ** 2).mean(),
        lambda output, label, sample_weight=None: ((output - label) ** 2).mean(),
    ],
)
def test_sample_weights_are_never_dropped(loss):
    with pytest.raises(ModelError, match=r"has sample weights, but the loss .* does not use them"):
        small.evaluate(small.echo(loss), [[(Z, TARGETS, WEIGHTS)]])


@pytest.mark.parametrize(
    ("loss", "fields", "message"),
    [
        (Sparse(), (ONE_HOT,), r"y has shape \(6, 5\).* need labels of shape \(6,\).*one-hot"),
        (Categorical(), (LABELS,), r"y has shape \(6,\).* have shape \(6, 5\).*Sparse"),
        (losses.MeanSquaredError(), (Z[:, :1],), r"y has shape \(6, 1\).* have shape \(6, 5\)"),
        (Sparse(), (LABELS, TARGETS), r"weight has shape \(6, 5\).* have shape \(6,\)"),
        (losses.BinaryCrossentropy(), (ONE_HOT * 2 - 1,), "binary label -1"),
        (losses.BinaryCrossentropy(), (ONE_HOT * 2,), "binary label 2"),
    ],
)
def test_labels_that_do_not_fit_are_named(loss, fields, message):
    with pytest.raises(DataError, match=f"client 'ann'.*{message}"):
        small.evaluate(small.echo(loss), {"ann": [(SIGMOID, *fields)]})


def test_a_batch_of_single_scores_is_not_taken_for_classes():
    model = small.echo(losses.CategoricalCrossentropy())
    with pytest.raises(ModelError, match=r"one value for each example.*BinaryCrossentropy"):
        small.evaluate(model, [small.dataset(np.full(4, 0.5), np.array([0.0, 1, 1, 0]))])


@pytest.mark.parametrize(
    ("head", "source"),
    [
        (lambda z: z, "a linear layer"),
        (fl.ops.log_softmax, "log_softmax"),
        (fl.ops.softmax, None),
        (lambda z: (fl.ops.softmax(z) + fl.ops.softmax(-z)) / 2, None),
        (lambda z: fl.ops.softmax(z @ z.T) @ fl.ops.softmax(z), None),
    ],
)
def test_logits_taken_for_probabilities_get_a_warning(head, source, recwarn):
    model = small.network(
        predict_on_batch_fn=lambda *given: head(small.predict(*given)),
        loss_fn=losses.SparseCategoricalCrossentropy(),
    )
    small.evaluate(model, small.clients(4))
    messages = [str(warning.message) for warning in recwarn]
    assert len(messages) == (source is not None)
    assert all(f"from {source}" in text and "from_logits=True" in text for text in messages)
