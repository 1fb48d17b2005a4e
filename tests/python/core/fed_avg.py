"""Compares the example's FedAvg in Federated Core with the built-in one."""

import numpy as np
import pytest

import fedlane as fl
from core.common import build_fed_avg
from fedlane.learning import algorithms, optimizers

SGD = optimizers.build_sgdm(0.1)


def assert_matches_built_in(model, cohort, optimizer=SGD):
    built_in = algorithms.build_weighted_fed_avg(model, optimizer, seed=3)
    own = build_fed_avg(model, cohort[0].element_spec, optimizer)
    state, weights = built_in.initialize(), own.initialize()
    for number in range(3):
        state, expected = built_in.next(state, cohort)
        weights, metrics = own.next.with_seed(3, number)(weights, cohort)
        assert metrics["loss"] == pytest.approx(expected["client_work"]["train"]["loss"], abs=1e-6)
    moved = fl.tree.map(lambda a, b: not np.array_equal(a, b), weights, model.initial_weights)
    assert any(fl.tree.leaves(moved))
    fl.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=1e-6),
        weights,
        built_in.get_model_weights(state),
    )
