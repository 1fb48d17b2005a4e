"""Any number of workers, of any mix, give what one local worker gives."""

import functools
import platform

import numpy as np
import pytest

import fedlane as fl
from learning import small
from learning.every_algorithm import CASES
from runtime import experiment
from runtime.as_local import (
    MAIN_CASES,
    assert_as_local,
    compute_with_federated_core,
    observe,
    train,
    unweighted_fed_avg,
)
from runtime.marks import CAN_EMULATE
from runtime.pools import Workers, single_threaded
from runtime.processes import PATIENCE, WORKER, in_thread, probe


@pytest.fixture(scope="module")
def workers():
    """Five, of which the second is emulated where that is possible."""
    is_x86 = platform.machine() == "x86_64"
    best, avx2 = [WORKER], [WORKER, "--isa", "avx2"] if is_x86 else [WORKER]
    emulated = ["qemu-x86_64", "-cpu", "Broadwell", WORKER] if CAN_EMULATE else avx2
    kinds = [(best, 2), (emulated, 1), (avx2, 3), (best, 1), (avx2, 1)]
    with Workers(*([*command, "--threads", str(n)] for command, n in kinds)) as started:
        yield started


@pytest.fixture(scope="module")
def pools(workers):
    addresses = workers.addresses
    chosen = {1: addresses[1:2], 2: addresses[:2], 5: addresses, "native": addresses[2:]}
    backends = {size: fl.backends.remote(each) for size, each in chosen.items()}
    yield backends
    for backend in backends.values():
        backend.close()


def test_the_pool_is_mixed(pools):
    if probe()["isa"] != "avx512" or not CAN_EMULATE:
        pytest.skip("without AVX-512 and qemu-x86_64, the pools here mix only thread counts")
    assert [w.isa for w in pools[5].workers] == ["avx512", "avx2", "avx2", "avx512", "avx2"]


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("name", MAIN_CASES)
def test_mixed_workers(local, pools, name, size):
    assert_as_local(local, pools[size], functools.partial(train, name))


@pytest.mark.parametrize(
    "name",
    [name for name in CASES if not (name in MAIN_CASES or name.startswith("optimizer"))]
    + ["optimizer-own"],
)
def test_every_other_algorithm(local, pools, name):
    assert_as_local(local, pools["native"], functools.partial(train, name))


@pytest.mark.parametrize("size", [1, 2, 5])
def test_federated_core(local, pools, size):
    assert_as_local(local, pools[size], compute_with_federated_core)


def test_per_client_results_keep_their_clients(local, pools):
    run = functools.partial(train, "fed_avg", per_client="weights")
    _, metrics = assert_as_local(local, pools[5], run)[-1]
    assert list(metrics["per_client"]) == ["a", "b", "d", "e", "f", "g"]


@pytest.mark.parametrize("count", [0, 1, 2, 3, 13, 64, 301])
@pytest.mark.parametrize("aggregator", [None, fl.aggregators.MedianFactory()])
def test_cohort_sizes(local, pools, count, aggregator):
    sizes = np.random.default_rng(count).integers(0, 12, count)
    clients = small.clients(*sizes.tolist())
    process = unweighted_fed_avg(aggregator)
    assert_as_local(local, pools["native"], lambda: process.next(process.initialize(), clients))


@pytest.mark.parametrize("aggregator", [None, fl.aggregators.MedianFactory()])
@pytest.mark.large
def test_sixty_four_workers(local, aggregator):
    process = unweighted_fed_avg(aggregator)
    clients = small.clients(*np.random.default_rng(0).integers(1, 40, 700).tolist())

    def run():
        state = process.initialize()
        for count in (700, 3, 64, 65, 700):
            state, metrics = process.next(state, clients[:count])
        return state, metrics

    with single_threaded(64) as many, many.backend() as pool:
        assert len(pool.workers) == 64
        actual = run()
    small.assert_same_bits(actual, observe(local, run)[0])


def test_all_clients_left_out(local, pools):
    process, clients = small.fed_avg(), small.clients(*[0] * 9)
    assert_as_local(local, pools[5], lambda: process.next(process.initialize(), clients))


def test_subtrees_larger_than_a_parcel(local, pools):
    process = small.fed_avg(small.network(initial_weights=(small.network_weights(260_000), [])))
    clients = small.clients(*[1] * 7)
    assert_as_local(local, pools["native"], lambda: process.next(process.initialize(), clients))


def test_an_embedding_of_which_each_client_moves_a_few_rows(local, pools):
    # Rows that nobody moves show the sign of their sum's zero.
    table = np.full((30_000, small.CLASSES), -0.0, np.float32)
    model = small.network(
        initial_weights=([table], []),
        predict_on_batch_fn=lambda weights, x, training: weights[0][0][x].mean(axis=1),
    )
    rng = np.random.default_rng(0)
    clients = [
        small.dataset(rng.integers(500, size=(n, 5)), rng.integers(small.CLASSES, size=n))
        for n in rng.integers(1, 30, 13)
    ]
    assert_as_local(local, pools[5], lambda: small.train_once(model, clients))


def test_bad_data_names_the_client_that_a_local_run_names(local, pools):
    def client(size, bad, passes=1):
        x, y = small.rows(size)
        y[-1] = 99 if bad else 0
        good = small.dataset(x[:-1], y[:-1]).repeat(passes)
        return good.concatenate(small.dataset(x[-1:], y[-1:]))

    # The client of rank 0 takes longest to reach its bad label.
    clients = [client(5, True), client(9, False), client(9, True, 3000), client(7, True)] * 3
    process = small.fed_avg()

    def run():
        with pytest.raises(fl.errors.DataError, match=r"^client 2: ") as caught:
            process.next(process.initialize(), clients)
        return str(caught.value), process.next(process.initialize(), small.clients(5, 6, 7, 8))

    assert_as_local(local, pools["native"], run)


def test_threads_share_a_pool(pools, expected):
    fl.backends.set_default(pools["native"])
    futures = [in_thread(experiment.train) for _ in range(4)]
    assert [future.result(PATIENCE) for future in futures] == [expected] * 4


def test_profiles_add_up(local, pools):
    process, clients = small.fed_avg(), small.clients(*[8] * 20)

    def most_calls():
        state = process.initialize()
        with fl.backends.profile() as profile:
            process.next(state, clients)
        return {kernel.name: kernel.calls for kernel in profile.kernels if kernel.calls >= 20}

    alone, shared = (observe(backend, most_calls)[0] for backend in (local, pools["native"]))
    assert alone == shared
    assert alone["batching and summing"] == 20
