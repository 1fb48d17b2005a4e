"""Computations on several workers."""

import numpy as np

import fedlane as fl
from core.common import at_clients, build_fed_avg, floats, rows_of
from learning import small
from runtime.pools import single_threaded


@fl.federated_computation(at_clients(fl.SequenceType(floats(2, 2))))
def two_exchanges(data):
    def matmul(a, b):
        return a @ b

    own = fl.sequence_reduce(data, np.eye(2), matmul)
    product = fl.federated_aggregate(own, np.eye(2), matmul, matmul, lambda matrix: matrix)
    noisy = fl.federated_map(
        lambda a, b: a - b + fl.ops.random.normal(), (own, fl.federated_broadcast(product))
    )
    return noisy, fl.federated_min(noisy), fl.federated_mean(noisy)


def test_several_workers_give_the_bits_of_one():
    rng = np.random.default_rng(0)
    matrices = [rows_of(np.eye(2) + rng.normal(0, 0.1, (n % 5, 2, 2))) for n in range(23)]
    cohort = small.clients(9, 30, 17, 5, 22)
    fed_avg = build_fed_avg(
        small.network(), cohort[0].element_spec, fl.learning.optimizers.build_sgdm(0.1)
    )

    def run():
        return two_exchanges.with_seed(1)(matrices), fed_avg.next(fed_avg.initialize(), cohort)

    expected = run()
    with single_threaded(3) as workers, workers.backend():
        small.assert_same_bits(run(), expected)
