"""Runs to compare between a pool and one local worker."""

import warnings

import numpy as np

import fedlane as fl
from core.common import at_clients
from learning import small
from learning.every_algorithm import CASES, torch_model

# Ranks differ from positions, some tie, and the empty client's is the last.
SIZES = {"a": 9, "b": 30, "c": 0, "d": 17, "e": 30, "f": 5, "g": 22, "broken": 12}
MAIN_CASES = (
    "fed_avg",
    "scaffold",
    "aggregator-dp_adaptive",
    "aggregator-median",
    "fed_buff",
    "fed_eval",
)


def cohort():
    rows = {name: small.rows(size, seed) for seed, (name, size) in enumerate(SIZES.items())}
    rows["broken"][0][3] = np.nan
    return {name: small.dataset(*fields).shuffle(4) for name, fields in rows.items()}


def observe(backend, run):
    """What `run` returns on it, and its warnings."""
    fl.backends.set_default(backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return run(), [str(warning.message) for warning in caught]


def assert_as_local(local, pool, run):
    (expected, expected_warnings), (actual, warned) = observe(local, run), observe(pool, run)
    assert warned == expected_warnings, (warned, expected_warnings)
    small.assert_same_bits(actual, expected)
    return actual


def train(name, **options):
    case = CASES[name]
    network = small.network(predict_on_batch_fn=small.predict_with_dropout)
    process = case.make(torch_model() if case.needs_torch else network)
    state, clients, seen = process.initialize(), cohort(), []
    for _ in range(3):
        state, metrics = process.next(state, clients, **options)
        # Client state and the like show in the rounds that follow.
        seen.append((state.global_model_weights, metrics))
    return seen


def compute_with_federated_core():
    @fl.federated_computation(
        at_clients(fl.SequenceType(np.float32)), at_clients(fl.TensorType(np.float32, [2, 2]))
    )
    def compute(data, matrices):
        sums = fl.sequence_sum(data)
        mean = fl.federated_broadcast(fl.federated_mean(sums))
        centred = fl.federated_map(fl.computation(lambda x, m: x - m), (sums, mean))
        # This merge does not commute.
        matmul = fl.computation(lambda a, b: a @ b)
        product = fl.federated_aggregate(matrices, np.eye(2), matmul, matmul, lambda m: m)
        return centred, fl.federated_min(centred), fl.federated_sum(centred), product

    rng = np.random.default_rng(0)
    data = [rng.normal(size=count).tolist() for count in rng.integers(0, 9, 23)]
    matrices = np.eye(2) + rng.normal(0, 0.1, (23, 2, 2))
    return compute(data, matrices)


def unweighted_fed_avg(aggregator):
    return fl.learning.algorithms.build_unweighted_fed_avg(
        small.network(), fl.learning.optimizers.build_sgdm(0.1), model_aggregator=aggregator, seed=0
    )
