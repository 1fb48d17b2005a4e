"""The settings and expected values here are from TFF 0.87's tests, unless a comment says not."""

from collections import OrderedDict

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import FedlaneWarning
from fedlane.learning import ClientWeighting, algorithms, models, optimizers
from learning import small
from learning.known_gradients import constant_rows, half_squared_error, ramp, slope

optimizer_values = pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optimizers.build_sgdm(0.01), [0.98, 0.96, 0.94, 0.92]),
        (optimizers.build_sgdm(0.01, momentum=0.5), [0.98, 0.95, 0.915, 0.8775]),
        (optimizers.build_adam(0.1, 0.9, 0.999, epsilon=0.0), [0.9, 0.8, 0.7, 0.6]),
    ],
    ids=["sgd", "momentum", "adam"],
)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@optimizer_values
def test_client_optimizer_on_a_constant_gradient(optimizer, expected):
    process = algorithms.build_weighted_fed_avg(slope(1), optimizer)
    start = process.initialize()
    states = [process.next(start, [constant_rows(2, 1) * steps]).state for steps in (1, 2, 3, 4)]
    assert_close([state.global_model_weights.trainable[0] for state in states], expected)


@optimizer_values
def test_server_optimizer_on_a_constant_gradient(optimizer, expected):
    process = small.fed_avg(slope(1), rate=1.0, server=optimizer)
    state = process.initialize()
    for weight in expected:
        state, _ = process.next(state, [constant_rows(2, 1)])
        assert_close(state.global_model_weights.trainable[0], weight)


@pytest.mark.parametrize(("counts", "mean"), [((3, 2, 1), 10 / 6), ((6, 3, 1), 1.5)])
def test_weighted_mean(counts, mean):
    weights, _ = small.train_once(slope(0), list(map(constant_rows, (1, 2, 3), counts)), rate=1.0)
    assert_close(-weights.trainable[0], mean)


def test_weighted_mean_without_weight_is_not_finite():
    process = small.fed_avg(slope(1))
    with pytest.warns(FedlaneWarning):
        state, metrics = process.next(process.initialize(), [[], [], []])
    assert metrics["finalizer"]["update_non_finite"] == 1
    assert state.global_model_weights.trainable == [1]


LOSS_ACCUMULATOR = (
    lambda: [0.0, 0],
    lambda state, labels, batch, sample_weight: [
        state[0] + batch.loss * batch.num_examples,
        state[1] + batch.num_examples,
    ],
    lambda state: OrderedDict(accumulator=state),
)
ZEROS_AND_ONES = [[(np.array([[0.0, 0.0], [1.0, 1.0]]), np.array([[0.0], [1.0]]))]]


def test_linear_model_on_one_batch():
    metrics = small.evaluate(
        small.linear(half_squared_error, metrics_fns=LOSS_ACCUMULATOR), ZEROS_AND_ONES
    )
    assert (metrics["loss"], metrics["accumulator"]) == (0.25, [0.5, 2])


def test_mean_squared_error_on_one_batch():
    metrics = small.evaluate(small.linear(), ZEROS_AND_ONES)
    assert metrics == {"loss": 0.5, "num_examples": 2, "num_batches": 1}


@pytest.mark.parametrize(("factors", "total"), [((1, 1, 1), 2), ((0.1, 0.2, 0.3), 0.5)])
def test_losses_of_three_outputs(factors, total):
    def loss(outputs, labels):
        terms = map(fl.learning.losses.MeanSquaredError(), labels, outputs)
        return sum(factor * term for factor, term in zip(factors, terms, strict=True))

    zero, one = np.zeros((1, 1)), np.ones((1, 1))
    metrics = small.evaluate(small.echo(loss), [[((zero, zero, zero), (zero, one, one))]])
    assert_close(metrics["loss"], total)


# Derived from the formulas in float64. TFF's test asks only that each norm exceed 0.1.
RAMP_DELTA_A, RAMP_DELTA_B, RAMP_LOSS_SUM = [[-0.2853889], [0]], -0.114, 1.1590309


def test_model_delta_of_one_client():
    model = small.linear(half_squared_error, metrics_fns=LOSS_ACCUMULATOR)
    ((a, b), _), metrics = small.train_once(model, [ramp()])
    assert_close(-a, RAMP_DELTA_A)
    assert_close(-b, RAMP_DELTA_B)
    assert_close(metrics["accumulator"], [RAMP_LOSS_SUM, 8])
    assert metrics["num_examples"] == 8


@pytest.mark.parametrize(
    ("weighting", "weight"), [(ClientWeighting.NUM_EXAMPLES, 8), (ClientWeighting.UNIFORM, 1)]
)
def test_weight_of_a_model_delta(weighting, weight):
    # The second client has weight 1 either way, and no update.
    cohort = [ramp(), [(np.zeros((1, 2)), np.zeros((1, 1)))]]
    weights, _ = small.train_once(
        small.linear(half_squared_error), cohort, client_weighting=weighting
    )
    assert_close(-weights.trainable[1], RAMP_DELTA_B * weight / (weight + 1))


@pytest.mark.parametrize("bias", [np.nan, np.inf])
def test_a_bias_that_is_not_finite_gives_no_update_and_no_metrics(bias):
    model = small.linear(half_squared_error, bias=bias, metrics_fns=LOSS_ACCUMULATOR)
    with pytest.warns(FedlaneWarning, match=r"the state's weight trainable\[1\]"):
        weights, metrics = small.train_once(model, [ramp()])
    small.assert_same_bits(weights, model.initial_weights)
    assert (metrics["accumulator"], metrics["num_examples"]) == ([0, 0], 0)


def test_evaluation_counts_values_above_a_weight():
    model = models.FunctionalModel(
        initial_weights=([np.float32(0)], []),
        predict_on_batch_fn=lambda weights, x, training: x > weights[0][0],
        loss_fn=lambda output, label: 0.0,
        metrics_fns=(
            lambda: OrderedDict(num_over=0.0),
            lambda state, labels, batch, _: {
                "num_over": state["num_over"] + batch.predictions.sum()
            },
            lambda state: state,
        ),
    )
    values = [[[1, 10, 2, 7], [6, 11]], [[9, 12, 13]], [[1], [22, 23]]]
    cohort = [[(np.float32(x), np.zeros(len(x))) for x in client] for client in values]
    process = algorithms.build_fed_eval(model)
    state, metrics = process.next(
        process.set_model_weights(process.initialize(), ([5], [])), cohort
    )

    for results in metrics["client_work"]["eval"].values():
        assert results["num_over"] == 9
    assert process.get_model_weights(state).trainable == [5]
