"""FedProx against its paper (Li et al., 2020) in float64."""

import numpy as np
import pytest

from fedlane.errors import ModelError
from fedlane.learning import algorithms, optimizers
from learning import papers, reference, small
from learning.known_gradients import half_squared_error, ramp


def fed_prox(strength, optimizer=None, model=small.network):
    optimizer = optimizer or optimizers.build_sgdm(0.1)
    return algorithms.build_weighted_fed_prox(model, strength, optimizer, seed=0)


@pytest.mark.parametrize(
    ("build", "shares"),
    [
        (algorithms.build_weighted_fed_prox, papers.ROWS),
        (algorithms.build_unweighted_fed_prox, None),
    ],
)
def test_it_follows_the_paper(build, shares):
    def one_round(x, ids):
        ends = [
            papers.descend(x, papers.DATA[k], reference.Sgd(0.1, 0.5), lambda w: 0.7 * (w - x))
            for k in ids
        ]
        return x + 0.8 * (papers.mean(ends, ids, shares) - x)

    x = papers.first_weights()
    for ids in papers.ROUNDS:
        x = one_round(x, ids)
    process = build(small.network, 0.7, optimizers.build_sgdm(0.1, 0.5), optimizers.build_sgdm(0.8))
    papers.assert_close(papers.trainable(papers.run(process)), x)


def delta_on_the_ramp(strength, rate):
    process = fed_prox(strength, optimizers.build_sgdm(rate), small.linear(half_squared_error))
    return -papers.trainable(process.next(process.initialize(), [ramp()]).state)


def test_the_term_pulls_towards_the_global_weights():
    # On the data of TFF's proximal_client_work_test.py, derived in float64 with the paper's sign.
    # TFF's sign gives 9.96082, 4.83206 and (-0.2869456, 0, -0.1146811).
    norms = [np.linalg.norm(delta_on_the_ramp(strength, 1.0)) for strength in (0.01, 1.0)]
    np.testing.assert_allclose(norms, [10.07941, 16.69266], rtol=1e-6)
    np.testing.assert_allclose(delta_on_the_ramp(0.1, 0.1), [-0.2838456, 0, -0.1133256], atol=1e-6)


@pytest.mark.parametrize("optimizer", [optimizers.build_sgdm(0.1), optimizers.build_adam(0.01)])
def test_without_strength_it_is_fed_avg(optimizer):
    fed_avg = algorithms.build_weighted_fed_avg(small.network, optimizer, seed=0)
    small.assert_same_bits(
        papers.run(fed_prox(0, optimizer)).global_model_weights,
        papers.run(fed_avg).global_model_weights,
    )


def test_the_term_is_no_part_of_the_reported_loss():
    process, x = fed_prox(5.0), papers.first_weights()
    metrics = process.next(process.initialize(), papers.cohort("b")).metrics
    first, second = papers.DATA["b"]
    loss, gradient = papers.loss_and_gradient(x, first)
    total = 4 * loss + 2 * papers.loss_and_gradient(x - 0.1 * gradient, second)[0]
    papers.assert_close(metrics["client_work"]["train"]["loss"], total / 6)


def test_the_strength_is_a_hyperparameter():
    process = fed_prox(0.0)
    state = process.set_hparams(process.initialize(), {"client_work": {"proximal_strength": 0.5}})
    small.assert_same_bits(papers.run(process, state), papers.run(fed_prox(0.5)))
    with pytest.raises(ModelError, match="proximal_strength must be at least 0"):
        process.set_hparams(state, {"client_work": {"proximal_strength": -1}})


@pytest.mark.parametrize("strength", [-0.1, np.nan, "1", optimizers.build_sgdm(0.1)])
def test_a_bad_strength_is_refused(strength):
    with pytest.raises(ModelError, match="proximal_strength must be"):
        fed_prox(strength)
