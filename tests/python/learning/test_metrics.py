"""Metrics equal their float64 value on the pooled data, however it is split."""

from collections import OrderedDict

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, ModelError
from fedlane.learning import algorithms, metrics
from learning import reference, small

rng = np.random.default_rng(0)
COUNT = 41
Z = rng.normal(0, 2, (COUNT, 7))
LOG_P = reference.log_softmax(Z)
LABELS = rng.integers(7, size=COUNT)
PADDED = np.where(LABELS == 3, -1, LABELS)
ONE_HOT = np.eye(7)[LABELS]
CROSS_ENTROPY = -(ONE_HOT * LOG_P).sum(1)
RANK = ((Z * ONE_HOT).sum(1, keepdims=True) < Z).sum(1)
YES = LABELS % 2
P = 1 / (1 + np.exp(-Z[:, :1]))
BINARY_ENTROPY = -np.log(np.where(YES, P[:, 0], 1 - P[:, 0]))
WEIGHTS = rng.uniform(size=COUNT)
SQUARES = ((Z - ONE_HOT) ** 2).mean(1)


def split(*fields):
    """Three uneven clients, each with another batch size."""
    parts = zip(*[np.split(field, [1, 12]) for field in fields], strict=True)
    return [small.dataset(*part, batch=size) for part, size in zip(parts, (2, 3, 8), strict=True)]


def hinge(y_true, y_pred, margin):
    return fl.ops.relu(margin - (2 * y_true - 1) * y_pred)


CASES = {
    "sparse_categorical_accuracy": (metrics.SparseCategoricalAccuracy, LABELS, Z, RANK == 0),
    "column": (metrics.SparseCategoricalAccuracy("column"), LABELS[:, None] * 1.0, Z, RANK == 0),
    "padded": (
        metrics.SparseCategoricalAccuracy("padded", ignore_class=-1),
        PADDED,
        Z,
        np.ma.array(RANK == 0, mask=PADDED < 0),
    ),
    "categorical_accuracy": (metrics.CategoricalAccuracy, ONE_HOT, Z, RANK == 0),
    "binary_accuracy": (metrics.BinaryAccuracy, YES, P, (Z[:, 0] > 0) == YES),
    "at_1": (metrics.BinaryAccuracy("at_1", threshold=1), YES > 0, Z[:, 0], (Z[:, 0] > 1) == YES),
    "sparse_top_k_categorical_accuracy": (
        metrics.SparseTopKCategoricalAccuracy,
        LABELS,
        Z,
        RANK < 5,
    ),
    "top_k_categorical_accuracy": (metrics.TopKCategoricalAccuracy(2), ONE_HOT, Z, RANK < 2),
    "top_9": (metrics.TopKCategoricalAccuracy(9, "top_9"), ONE_HOT, Z, RANK < 9),
    "mean_squared_error": (metrics.MeanSquaredError, ONE_HOT, Z, SQUARES),
    "root_mean_squared_error": (metrics.RootMeanSquaredError, ONE_HOT, Z, SQUARES),
    "mean_absolute_error": (metrics.MeanAbsoluteError, YES, P, np.abs(P[:, 0] - YES)),
    "sparse_categorical_crossentropy": (
        lambda: metrics.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1),
        PADDED,
        Z,
        np.ma.array(CROSS_ENTROPY, mask=PADDED < 0),
    ),
    "categorical_crossentropy": (
        metrics.CategoricalCrossentropy,
        ONE_HOT,
        np.exp(LOG_P),
        CROSS_ENTROPY,
    ),
    "binary_crossentropy": (metrics.BinaryCrossentropy, YES, P, BINARY_ENTROPY),
    "hinge": (
        metrics.MeanMetricWrapper(hinge, margin=2),
        YES,
        Z[:, :1],
        np.maximum(2 - (2 * YES - 1) * Z[:, 0], 0),
    ),
}


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("name", CASES)
def test_value_on_the_pooled_data(name, weights):
    metric, y_true, y_pred, values = CASES[name]
    fields = (y_pred, y_true) if weights is None else (y_pred, y_true, weights)
    model = small.echo(lambda output, label: 0 * output, metrics=[metric])
    results = small.evaluate(model, split(*fields))

    expected = np.ma.average(values, weights=weights)
    assert list(results) == [name, "loss", "num_examples", "num_batches"]
    assert type(results[name]) is np.float32
    assert results[name] == pytest.approx(expected**0.5 if "root" in name else expected, rel=1e-5)


def test_predictions_that_are_nan_are_in_no_top_k():
    model = small.echo(metrics=[metrics.SparseTopKCategoricalAccuracy(9, "top")])
    assert small.evaluate(model, split(Z * np.nan, LABELS))["top"] == 0


class ConfusionMatrix(metrics.Metric):
    def sum_batch(self, y_true, y_pred, sample_weight):
        predicted = fl.ops.one_hot(fl.ops.argmax(y_pred, axis=-1), 7)
        return {"counts": fl.ops.one_hot(y_true, 7).T @ predicted}

    def finalize(self, sums):
        return sums["counts"].astype(np.int64)


def test_a_users_own_metric():
    results = small.evaluate(small.echo(metrics=[ConfusionMatrix]), split(Z, LABELS))
    expected = np.zeros((7, 7), np.int64)
    np.add.at(expected, (LABELS, Z.argmax(1)), 1)
    small.assert_same_bits(results["confusion_matrix"], expected)


def test_sums_keep_more_digits_than_float32_has():
    class Total(metrics.Metric):
        def sum_batch(self, y_true, y_pred, sample_weight):
            return y_pred.sum()

        def finalize(self, sums):
            return int(sums)

    x = np.array([2.0**25] + [1.0] * 10)
    results = small.evaluate(small.echo(metrics=[Total()]), [small.dataset(x, x, batch=1)] * 3)
    assert results["total"] == 3 * (2**25 + 10)


def test_metric_functions_carry_a_state_within_each_client():
    def update(state, labels, batch_output, sample_weight):
        largest = fl.ops.maximum(state["largest"], batch_output.predictions.max())
        return {"largest": largest, "clients": 1, "weight": state["weight"] + sample_weight.sum()}

    functions = (
        lambda: {"largest": -100.0, "clients": 0, "weight": 0.0},
        update,
        lambda s: OrderedDict(mean_max=s["largest"] / s["clients"], num_examples=s["weight"]),
    )
    model = small.echo(lambda output, label: 0 * output, metrics_fns=functions)
    results = small.evaluate(model, split(Z, LABELS, WEIGHTS))
    assert list(results) == ["mean_max", "num_examples", "loss", "num_batches"]
    assert results["mean_max"] == pytest.approx(np.mean([z.max() for z in np.split(Z, [1, 12])]))
    assert results["num_examples"] == pytest.approx(WEIGHTS.sum())


@pytest.mark.parametrize(
    ("first", "update", "message"),
    [
        ({"a": 0.0}, lambda state, *_: {"b": 0.0}, "keep the structure"),
        ({"a": 0.0}, lambda state, labels, *_: {"a": labels}, r"shape of state\['a'\] from \(\)"),
        ({"a": 0}, lambda state, *_: {"a": state["a"] + 0.5}, "Initialize it with 0.0"),
    ],
)
def test_metric_functions_must_keep_their_states_types(first, update, message):
    with pytest.raises(ModelError, match=message):
        small.evaluate(small.echo(metrics_fns=(lambda: first, update, dict)), split(Z, LABELS))


@pytest.mark.parametrize(
    ("metric", "y_pred", "label"),
    [
        (metrics.SparseCategoricalAccuracy, Z, 2.5),
        (metrics.SparseCategoricalAccuracy, Z, 7),
        (metrics.SparseTopKCategoricalAccuracy, Z, -1),
        (metrics.SparseCategoricalCrossentropy, np.exp(LOG_P), 7),
        (metrics.BinaryAccuracy, P, 2),
    ],
)
def test_a_bad_label_is_named_with_its_client(metric, y_pred, label):
    labels = np.where(np.arange(COUNT) == 5, label, YES)
    with pytest.raises(DataError, match=f"client 1.*label {label}"):
        small.evaluate(small.echo(metrics=[metric]), split(y_pred, labels))


def test_evaluation_keeps_totals_and_uses_inference_mode():
    process = algorithms.build_fed_eval(
        small.network(predict_on_batch_fn=small.predict_with_dropout)
    )
    state, seen = process.initialize(), []
    for count in (0, 9, 0, 22):
        x, y = small.rows(count)
        state, results = process.next(state, [small.dataset(x, y)] if count else [])
        seen.append((x, y))
        assert list(results.items())[2:] == [
            ("aggregator", OrderedDict(mean_value=(), mean_weight=())),
            ("finalizer", ()),
        ]
        both = results["client_work"]["eval"]
        assert list(both) == ["current_round_metrics", "total_rounds_metrics"]
        pooled = map(np.concatenate, zip(*seen, strict=True))
        for actual, (x, y) in zip(both.values(), (seen[-1], pooled), strict=True):
            log_p = reference.log_softmax(reference.logits(small.network_weights(), np.float64(x)))
            divisor = max(len(x), 1)
            assert actual["num_examples"] == len(x)
            assert actual["loss"] == pytest.approx(-log_p[range(len(x)), y].sum() / divisor)
            accuracy = (log_p.argmax(1) == y).sum() / divisor
            assert actual["sparse_categorical_accuracy"] == pytest.approx(accuracy)
    small.assert_same_bits(process.get_model_weights(state), small.network().initial_weights)
