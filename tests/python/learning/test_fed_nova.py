"""FedNova against its paper (Wang et al., 2020) in float64."""

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, ModelError
from fedlane.learning import ClientWeighting, algorithms, optimizers
from learning import papers, reference, small

SHARES = dict(zip("abcde", [3, 1, 0.5, 2, 7], strict=True))


def fed_nova(optimizer, **arguments):
    return algorithms.build_fed_nova(small.network, optimizer, seed=0, **arguments)


def in_float64(rho, shares=papers.ROWS, rate=lambda number: 0.1):
    """The last weights, and the last round's effective number of steps."""
    x = papers.first_weights()
    for number, ids in enumerate(papers.ROUNDS):
        steps = np.array([len(list(papers.DATA[k])) for k in ids])
        norms = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        ends = [papers.descend(x, papers.DATA[k], reference.Sgd(rate(number), rho)) for k in ids]
        effective = papers.mean(norms, ids, shares)
        x = x - effective * papers.mean((x - ends) / norms[:, None], ids, shares)
    return x, effective


@pytest.mark.parametrize(
    ("momentum", "weighting", "shares"),
    [
        (0.0, ClientWeighting.NUM_EXAMPLES, papers.ROWS),
        (0.9, ClientWeighting.NUM_EXAMPLES, papers.ROWS),
        (0.5, ClientWeighting.UNIFORM, None),
        (0.5, SHARES, SHARES),
    ],
)
def test_it_follows_the_paper(momentum, weighting, shares):
    process = fed_nova(optimizers.build_sgdm(0.1, momentum), client_weighting=weighting)
    state = papers.run(process, rounds=papers.ROUNDS[:-1])
    state, metrics = process.next(state, papers.cohort(papers.ROUNDS[-1]))
    x, effective = in_float64(momentum, shares)
    papers.assert_close(papers.trainable(state), x)
    papers.assert_close(metrics["client_work"]["effective_steps"], effective)


def test_it_follows_a_rate_and_a_momentum_that_change():
    def rate(number):
        return 0.1 / (1 + number)

    process = fed_nova(optimizers.build_sgdm(rate, 0.2))
    state = process.set_hparams(process.initialize(), {"client_work": {"momentum": 0.7}})
    papers.assert_close(papers.trainable(papers.run(process, state)), in_float64(0.7, rate=rate)[0])


@pytest.mark.parametrize("momentum", [0.0, 0.9, 1.0])
def test_with_equal_steps_it_is_fed_avg(momentum):
    optimizer, rounds = optimizers.build_sgdm(0.1, momentum), ["ae"] * 3
    fed_avg = algorithms.build_weighted_fed_avg(small.network, optimizer)
    papers.assert_close(
        papers.trainable(papers.run(fed_nova(optimizer), rounds=rounds)),
        papers.trainable(papers.run(fed_avg, rounds=rounds)),
    )


def test_nesterovs_momentum_goes_further():
    clipped = optimizers.clip_gradients(optimizers.build_sgdm(0.1, 0.9, nesterov=True), norm=1)
    process = fed_nova(clipped)
    metrics = process.next(process.initialize(), papers.cohort("b")).metrics
    # The velocities of the two steps are 1 and 1.9.
    papers.assert_close(metrics["client_work"]["effective_steps"], (1 + 0.9) + (1 + 0.9 * 1.9))


def test_clipping_and_weight_decay_change_no_count_of_steps():
    def steps(optimizer):
        process = fed_nova(optimizer)
        metrics = process.next(process.initialize(), papers.cohort("b")).metrics
        return metrics["client_work"]["effective_steps"]

    optimizer = optimizers.build_sgdm(0.1, 0.5, nesterov=True, weight_decay=0.1)
    assert steps(optimizers.clip_gradients(optimizer, norm=1)) == steps(optimizer) == 1.5 + 1.75


def test_an_empty_cohort_takes_no_steps():
    process = fed_nova(optimizers.build_sgdm(0.1))
    state, metrics = process.next(process.initialize(), [])
    assert metrics["client_work"]["effective_steps"] == 0
    small.assert_same_bits(state.global_model_weights.trainable, small.network_weights())


def test_mistakes_are_refused():
    sgd = optimizers.build_sgdm(0.1)
    by_step = optimizers.schedule_learning_rate(sgd, lambda n: 0.1 * fl.ops.exp(-n / 2))
    for optimizer in (optimizers.build_adam(0.1), by_step):
        with pytest.raises(ModelError, match="must be SGD"):
            fed_nova(optimizer)
    with pytest.raises(ModelError, match="FedNova's numbers of steps would reach the server"):
        fed_nova(sgd, model_aggregator=fl.learning.secure_aggregator())
    with pytest.raises(ModelError, match=r"client_weighting\['a'\] must be at least 0"):
        fed_nova(sgd, client_weighting={"a": -1})
    process = fed_nova(sgd, client_weighting={"a": 1})
    for cohort, message in [(small.clients(4), "need ids"), (papers.cohort("ab"), "client 'b'")]:
        with pytest.raises(DataError, match=message):
            process.next(process.initialize(), cohort)
    assert process._settings() != fed_nova(sgd, client_weighting={"a": 2})._settings()


def test_weights_by_number_serve_for_the_ids_of_a_client_data():
    def after(shares):
        process = fed_nova(optimizers.build_sgdm(0.1), client_weighting=shares)
        cohort = dict(zip("12", papers.cohort("ab").values(), strict=True))
        return process.next(process.initialize(), cohort).state.global_model_weights

    small.assert_same_bits(after({1: 1, 2: 5}), after({"1": 1, "2": 5}))
