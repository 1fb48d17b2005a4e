"""What the table of cases cannot check of recurrent layers and attention: dropout and errors."""

import numpy as np
import pytest

from fedlane import nn, ops
from fedlane._src.tracing.evaluate import evaluate
from fedlane.errors import ModelError
from ops import layer_references
from ops.harness import assert_matches, floats, traced_ops

GATES = {"lstm": 4, "gru": 3, "simple_rnn": 1}


def weights_of(name, features, units):
    columns = GATES[name] * units
    return floats(features, columns) / 3, floats(units, columns, seed=1) / 3


@pytest.mark.parametrize("name", GATES)
def test_dropout_keeps_its_features_and_units_for_a_whole_sequence_and_its_gradient(name):
    x, (kernel, recurrent) = np.repeat(floats(1, 5, 2), 800, 0), weights_of(name, 2, 2)
    rates = {"dropout": 0.25, "recurrent_dropout": 0.5}

    def total(x):
        outputs, _ = getattr(nn, name)(x, kernel, recurrent, **rates, training=True)
        return outputs.sum(), outputs

    gradient, outputs = evaluate(ops.grad(total, has_aux=True), x)
    explained = np.zeros(len(x), bool)
    # Each sequence must have run with one of these, as if on kernels without the dropped rows.
    for features in np.ndindex(2, 2):
        for units in np.ndindex(2, 2) if any(features) else [(0, 0)]:
            thinned = kernel * np.c_[list(features)] / 0.75, recurrent * np.c_[list(units)] / 0.5
            expected, _ = getattr(layer_references, name)(x[:1], *thinned)
            matching = np.abs(outputs - expected).max((1, 2)) < 1e-5
            explained |= matching
            chance = np.where(features, 0.75, 0.25).prod() / (4 if any(features) else 1)
            assert abs(matching.mean() - chance) < 4 * (chance / len(x)) ** 0.5
            assert ((gradient[matching] != 0) == np.array(features, bool)).all()
    assert explained.all()


@pytest.mark.parametrize("name", GATES)
def test_a_recurrent_layer_projects_all_steps_at_once_and_drops_nothing_in_evaluation(name):
    def layer(x):
        rates = {"dropout": 0.5, "recurrent_dropout": 0.5}
        return getattr(nn, name)(x, *weights_of(name, 4, 2), **rates, training=False)

    found = [
        op for op in traced_ops(layer, floats(3, 50, 4)) if op not in ("reshape", "broadcast_to")
    ]
    assert found == ["transpose", "matmul", "scan", "transpose"]


def test_a_long_wide_lstm_matches_numpy():
    x, weights = floats(13, 40, 19), [w / 4 for w in weights_of("lstm", 19, 37)]
    assert_matches(nn.lstm(x, *weights)[0], layer_references.lstm(x, *weights)[0])


@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_a_query_without_keys_gets_zeros_and_no_gradient(kind):
    allowed = np.array([[True, False, True], [False, False, False]])
    option = {kind: allowed if kind == "mask" else np.where(allowed, 0, -np.inf)}

    def total(query, key):
        result = nn.dot_product_attention(query, key, key, **option)
        return (result**2).sum(), result

    both = ops.grad(total, (0, 1), has_aux=True)
    (by_query, by_key), result = evaluate(both, floats(2, 1, 4), floats(3, 1, 4))
    assert np.isfinite(by_key).all()
    assert [x.any((1, 2)).tolist() for x in (result, by_query)] == [[True, False]] * 2
    assert by_key.any((1, 2)).tolist() == [True, False, True]


def test_attention_drops_weights_at_its_rate_and_with_one_mask_forwards_and_backwards():
    query, value = floats(60, 2, 3), floats(60, 2, 3, seed=1)

    def total(value):
        result, weights = nn.dot_product_attention(
            query, query, value, dropout=0.2, training=True, return_weights=True
        )
        return result.sum(), (result, weights)

    gradient, (result, weights) = evaluate(ops.grad(total, has_aux=True), value)
    _, whole = layer_references.dot_product_attention(query, query, value, return_weights=True)
    assert abs((weights == 0).mean() - 0.2) < 0.02
    assert_matches(weights, whole * (weights != 0) / 0.8)
    assert_matches(result, np.einsum("hqk,khd->qhd", weights, value))
    assert_matches(gradient[..., 0], weights.sum(1).T)


X, LSTM, GRU = floats(2, 5, 3), weights_of("lstm", 3, 4), weights_of("gru", 3, 4)
HEADS = floats(2, 5, 3, 4)


def attend(**options):
    return nn.dot_product_attention(HEADS, HEADS, HEADS, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.lstm(X[0], *LSTM), r"lstm: .*\(batch, time, features\)"),
        (lambda: nn.lstm(X, *GRU), r"\(units, 4 \* units\), not \(4, 12\)"),
        (lambda: nn.lstm(X, LSTM[0].T, LSTM[1]), r"need a kernel of shape \(3, 16\)"),
        (lambda: nn.lstm(X, *LSTM, floats(4)), r"bias of shape \(4,\)"),
        (lambda: nn.lstm(X, *LSTM, initial_state=floats(2, 4)), r"pair \(h, c\)"),
        (lambda: nn.lstm(X, *LSTM, mask=np.ones((5, 2))), r"mask must have shape \(2, 5\)"),
        (lambda: nn.lstm(X, *LSTM, recurrent_dropout=0.1), "needs training=True or"),
        (lambda: nn.lstm(X, *LSTM, dropout=2, training=True), r"in \[0, 1\]"),
        (lambda: nn.lstm(X, *LSTM, activation="relu"), "must be a function"),
        (lambda: nn.gru(X, *GRU, floats(12)), r"reset_after=True .* shape \(2, 12\)"),
        (lambda: nn.gru(X, *GRU, initial_state=floats(4)), r"must have shape \(2, 4\)"),
        (lambda: nn.bidirectional(nn.gru, X, GRU, GRU, merge_mode="max"), "'max' is not one of"),
        (lambda: nn.bidirectional(nn.gru, X, GRU, GRU, reverse=True), "reverse has no meaning"),
        (lambda: nn.dot_product_attention(HEADS, HEADS, HEADS[:, 1:]), "must have shapes"),
        (lambda: attend(mask=np.zeros((5, 5))), "pass floats .* as bias"),
        (lambda: attend(mask=np.ones((2, 5, 5), bool)), r"which is \(2, 3, 5, 5\)"),
        (lambda: attend(dropout=0.1), "needs training=True or"),
        (lambda: attend(scale=np.ones(4)), "scale must be a scalar"),
        (lambda: nn.multi_head_attention(X, X, X, [floats(3, 3)] * 4), "four kernels of three"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ModelError, match=message):
        call()
