"""FedSGD against gradient descent on the pooled rows, in float64."""

import numpy as np
import pytest

import fedlane as fl
from fedlane.learning import algorithms, models, optimizers
from learning import papers, reference, small
from learning.known_gradients import half_squared_error


def test_a_round_is_one_step_on_the_pooled_rows():
    process = algorithms.build_fed_sgd(small.network, optimizers.build_adam(0.01))
    state, x, adam = process.initialize(), papers.first_weights(), reference.Adam(0.01)
    for ids in papers.ROUNDS:
        state, metrics = process.next(state, papers.cohort(ids))
        loss, gradient = papers.loss_and_gradient(x, papers.pooled(*papers.cohort(ids).values()))
        x = x - adam.step(gradient)
        papers.assert_close(metrics["client_work"]["train"]["loss"], loss)
        papers.assert_close(papers.trainable(state), x)


def test_an_unweighted_aggregator_and_the_default_rate():
    mean = fl.aggregators.UnweightedMeanFactory()
    state = papers.run(
        algorithms.build_fed_sgd(small.network, model_aggregator=mean), rounds=["ab"]
    )
    x = papers.first_weights()
    gradients = [papers.gradient(x, papers.pooled(papers.DATA[k])) for k in "ab"]
    papers.assert_close(papers.trainable(state), x - 0.1 * np.mean(gradients, axis=0))


@pytest.mark.parametrize(("others", "share"), [(0, 1), (1, 8 / 9)])
def test_the_update_and_weight_of_tffs_fed_sgd_test(others, share):
    model = models.FunctionalModel(
        ([np.zeros((2, 1)), np.float32(0), np.float32(0)], []),
        lambda weights, x, training: x @ weights[0][0] + weights[0][1],
        half_squared_error,
    )
    client = small.dataset(np.tile([1.0, 0.0], (8, 1)), np.ones((8, 1)), batch=3)
    # It has a weight of 1, and no gradient.
    other = [(np.zeros((1, 2)), np.zeros((1, 1)))]
    process = algorithms.build_fed_sgd(model, optimizers.build_sgdm(1.0))
    state, _ = process.next(process.initialize(), [client] + [other] * others)
    np.testing.assert_allclose(-papers.trainable(state), [-share, 0, -share, 0], atol=1e-6)


SGD = optimizers.build_sgdm(0.1, 0.5)


@pytest.mark.parametrize(
    "build",
    [algorithms.build_fed_sgd, algorithms.build_fed_nova, algorithms.build_weighted_mime_lite],
)
def test_assigned_weights_are_averaged_after_one_pass(build):
    state = papers.run(build(small.counting_network(), SGD), rounds=["bc"])
    papers.assert_close(state.global_model_weights.non_trainable[1], (6 * 2 + 17 * 5) / 23)
