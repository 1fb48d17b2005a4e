"""Algorithms, aggregators and conditions go together, or are refused with a reason."""

import functools

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import ModelError
from fedlane.learning import ClientWeighting, algorithms
from fedlane.simulation import faults
from learning import small
from learning.every_algorithm import (
    AGGREGATORS,
    COHORTS,
    POPULATION,
    SEED,
    functional_model,
    momentum,
)

# Those with one builder for both kinds of aggregator, and their usual weighting.
BUILDERS = {
    "fed_nova": (algorithms.build_fed_nova, {}, ClientWeighting.NUM_EXAMPLES),
    "scaffold": (algorithms.build_scaffold, {"num_clients": POPULATION}, ClientWeighting.UNIFORM),
    "fed_buff": (
        algorithms.build_fed_buff,
        {"concurrency": 4, "buffer_size": 3},
        ClientWeighting.UNIFORM,
    ),
    "dp_sgd": (
        algorithms.build_fed_avg_with_dp_sgd,
        {"noise_multiplier": 1, "l2_norm_clip": 1},
        ClientWeighting.NUM_EXAMPLES,
    ),
}
REFUSED = {
    ("fed_nova", "secure_preset"): "numbers of steps",
    ("fed_nova", "dp_tree"): "numbers of steps",
    ("scaffold", "secure_preset"): "control variates",
    ("scaffold", "dp_tree"): "control variates",
    ("fed_buff", "top_k"): "no error feedback",
    ("fed_buff", "dp_tree"): "no private aggregator",
}
FIELD = fl.simulation.Conditions(
    speed=fl.simulation.distributions.lognormal(1, 0.5),
    dropout=0.1,
    deadline=30,
    stragglers=0.4,
    partial_work="keep",
    faults=[
        faults.flipped_signs(["a"]),
        faults.noisy_updates(["b"], 0.01),
        faults.flipped_labels(["c"], small.CLASSES),
    ],
)


def build(name, **arguments):
    builder, needed, _ = BUILDERS[name]
    return builder(functional_model(name != "dp_sgd"), momentum(), seed=SEED, **needed, **arguments)


def trained(process):
    state = process.initialize()
    for cohort in COHORTS[:2]:
        state, _ = process.next(state, cohort)
    weights = process.get_model_weights(state)
    return np.concatenate([np.ravel(it) for it in (*weights.trainable, *weights.non_trainable)])


@pytest.mark.parametrize("aggregator", ["krum", "top_k", "hadamard", "secure_preset", "dp_tree"])
@pytest.mark.parametrize("name", BUILDERS)
def test_under_conditions(name, aggregator):
    make = functools.partial(build, name, model_aggregator=AGGREGATORS[aggregator].make)
    if (name, aggregator) in REFUSED:
        with pytest.raises(ModelError, match=REFUSED[name, aggregator]):
            make()
        return
    weights, first = trained(FIELD.apply(make())), small.network_weights()[0].ravel()
    assert np.isfinite(weights).all()
    assert not np.array_equal(weights[: first.size], first)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_weighting_is_the_papers_unless_the_aggregator_takes_no_weights(name):
    mean, plain = fl.aggregators.MeanFactory(), fl.aggregators.UnweightedMeanFactory()
    by = {each: trained(build(name, client_weighting=each)) for each in ClientWeighting}
    assert not np.allclose(*by.values(), atol=1e-5)
    for aggregator, weighting in (mean, BUILDERS[name][2]), (plain, ClientWeighting.UNIFORM):
        found = trained(build(name, model_aggregator=aggregator))
        np.testing.assert_allclose(found, by[weighting], atol=1e-6)
    with pytest.raises(ModelError, match="would ignore client_weighting"):
        build(name, model_aggregator=plain, client_weighting=ClientWeighting.NUM_EXAMPLES)
