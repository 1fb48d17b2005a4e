"""The federated operators against NumPy, and the rounds that they become."""

import shlex

import numpy as np
import pytest

import fedlane as fl
from core.common import F32, I32, at_clients, at_server, floats, rows_of
from fedlane.errors import DataError
from runtime.processes import WORKER

VALUES = np.random.default_rng(0).normal(size=(37, 5)).astype(F32)


def test_all_merges_share_one_round(jobs):
    @fl.federated_computation(at_clients(floats(5)), at_clients(I32))
    def statistics(x, n):
        return (
            *(merge((x, n)) for merge in (fl.federated_sum, fl.federated_min, fl.federated_max)),
            fl.federated_mean(x),
            fl.federated_mean(x, n),
        )

    counts = np.arange(3, 40)
    total, least, most, mean, weighted = statistics(VALUES, counts)
    exact = VALUES.astype(np.float64)
    np.testing.assert_allclose(total[0], exact.sum(0), atol=1e-5)
    np.testing.assert_array_equal([least[0], most[0]], [VALUES.min(0), VALUES.max(0)])
    assert (total[1], least[1], most[1]) == (counts.sum(), 3, 39)
    np.testing.assert_allclose(mean, exact.mean(0), atol=1e-6)
    np.testing.assert_allclose(weighted, np.average(exact, 0, counts), atol=1e-6)
    assert len(jobs) == 1


def test_placing_and_zipping():
    @fl.federated_computation(at_server(F32), at_clients(I32))
    def place(x, n):
        shared = fl.federated_broadcast(x)
        seven = fl.federated_eval(fl.computation(lambda: 7), fl.CLIENTS)
        return shared, fl.federated_zip({"x": shared, "n": n}), seven, fl.federated_sum(shared)

    assert str(place.type_signature.result) == (
        "<float32@CLIENTS,{<x=float32,n=int32>}@CLIENTS,{int32}@CLIENTS,float32@SERVER>"
    )
    assert place(1.5, [1, 2]) == (1.5, [{"x": 1.5, "n": 1}, {"x": 1.5, "n": 2}], [7, 7], 3)


@fl.federated_computation(at_clients(floats(2, 2)))
def product(matrices):
    matmul = fl.computation(lambda a, b: a @ b)
    return fl.federated_aggregate(matrices, np.eye(2), matmul, matmul, lambda m: m.T)


@pytest.mark.parametrize("count", [0, 1, 2, 5, 64, 101])
def test_a_merge_gets_the_clients_in_order_on_any_number_of_threads(count):
    matrices = np.eye(2) + np.random.default_rng(count).normal(0, 0.1, (count, 2, 2))
    expected = np.eye(2)
    for matrix in matrices:
        expected = expected @ matrix
    result = product(matrices)
    np.testing.assert_allclose(result, expected.T, atol=1e-5)
    if count == 101:
        for threads in (1, 5):
            with fl.backends.local(threads=threads):
                np.testing.assert_array_equal(product(matrices), result)


def test_a_merge_may_close_over_a_value_and_may_fail():
    look_up = fl.computation(lambda table, a, b: fl.ops.take(table, a + b))

    @fl.federated_computation(fl.TensorType(I32, [4]), at_clients(I32))
    def run(table, x):
        merge = fl.federated_computation(lambda a, b: look_up(table, a, b), I32, I32)
        return fl.federated_aggregate(x, 0, lambda a, b: a + b, merge, lambda a: a)

    assert run([3, 2, 1, 0], [1, 1]) == 1
    with pytest.raises(fl.errors.FedlaneError, match="index"):
        run([3, 2, 1, 0], [5, 5])


def test_no_client_is_left_out():
    @fl.federated_computation(at_clients(fl.SequenceType(F32)))
    def run(data):
        sums = fl.sequence_sum(data)
        count = fl.federated_sum(fl.federated_map(lambda _: 1, sums))
        return count, fl.federated_mean(sums), fl.federated_max(sums)

    assert run([[], [3.0, 3.0]]) == (2, 3, 6)
    np.testing.assert_array_equal(run([[1.0], [np.nan], [2.0]]), [3, np.nan, np.nan])


def test_an_empty_cohort_has_a_sum_but_no_mean():
    assert fl.federated_computation(fl.federated_sum, at_clients(F32))([]) == 0
    for merge in (fl.federated_mean, fl.federated_min, fl.federated_max):
        with pytest.raises(DataError, match=f"{merge.__name__} has no value"):
            fl.federated_computation(merge, at_clients(F32))([])


def test_secure_sums_are_exact_or_fail():
    @fl.federated_computation(at_clients((I32, (I32, [2]))))
    def bounded(x):
        return fl.federated_secure_sum(x, (2**31 - 1, 5))

    bits = fl.federated_computation(
        lambda x: fl.federated_secure_sum_bitwidth(x, 3), at_clients(I32)
    )
    large, small = bounded([(2**30, [1, 5]), (2**30 - 1, [0, 5])])
    assert (large, list(small), bits([7, 7, 0]), bits([])) == (2**31 - 1, [1, 10], 14, 0)
    for call in (lambda: bits([1, 8]), lambda: bits([-1]), lambda: bounded([(0, [6, 0])])):
        with pytest.raises(DataError, match="below 0 or above its limit"):
            call()
    with pytest.raises(DataError, match="does not fit int32"):
        bounded([(2**30, [0, 0])] * 5)


def test_standardization_takes_two_rounds_and_moves_no_rows(jobs):
    data_type = fl.SequenceType(floats(None, 5))

    @fl.computation(data_type, floats(5))
    def moments(data, center):
        def step(sums, x):
            return sums[0] + len(x), sums[1] + x.sum(0), sums[2] + ((x - center) ** 2).sum(0)

        return data.reduce((0.0, np.zeros(5), np.zeros(5)), step)

    @fl.federated_computation(at_clients(data_type))
    def standardize(data):
        origin = fl.federated_value(np.zeros(5), fl.CLIENTS)
        count, total, _ = fl.federated_sum(fl.federated_map(moments, (data, origin)))
        mean = fl.federated_map(lambda total, count: total / count, (total, count))
        squares = fl.federated_map(moments, (data, fl.federated_broadcast(mean)))[2]
        return mean, fl.federated_map(
            lambda squares, count: fl.ops.sqrt(squares / count), (fl.federated_sum(squares), count)
        )

    x = 100 + 3 * VALUES
    mean, deviation = standardize([rows_of(part).batch(4) for part in np.split(x, [0, 9, 30])])
    np.testing.assert_allclose(mean, x.astype(np.float64).mean(0), rtol=1e-6)
    np.testing.assert_allclose(deviation, x.astype(np.float64).std(0), rtol=1e-5)
    assert len(jobs) == 2
    assert not [name for _, result in jobs for name in result.outputs if "clients" in name]


def test_tensors_may_differ_in_shape_from_client_to_client(jobs):
    @fl.federated_computation(at_clients({"x": floats(None, None), "scale": F32}))
    def center(data):
        scaled = fl.federated_map(lambda x, scale: x * scale, data)
        total, count = fl.federated_sum(fl.federated_map(lambda x: (x.sum(0), len(x)), scaled))
        mean = fl.federated_map(lambda total, count: total / count, (total, count))
        largest = fl.federated_aggregate(
            scaled, 0, lambda most, x: np.maximum(most, len(x)), fl.ops.maximum, lambda most: most
        )
        return fl.federated_map(lambda x, m: x - m, (scaled, fl.federated_broadcast(mean))), largest

    parts = np.split(VALUES, [0, 1, 9, 30])
    centered, largest = center([{"x": part, "scale": 2} for part in parts])
    assert ([len(part) for part in centered], largest) == ([0, 1, 8, 21, 7], 21)
    np.testing.assert_allclose(np.concatenate(centered), 2 * (VALUES - VALUES.mean(0)), atol=1e-6)
    assert len(jobs) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x + fl.ops.random.normal(), "random numbers"), (lambda x, d: x, "a sequence too")],
)
def test_tensors_of_differing_shapes_go_with_no_random_op_or_sequence(function, message):
    @fl.federated_computation(at_clients(floats(None)), at_clients(fl.SequenceType(F32)))
    def run(x, data):
        return fl.federated_map(function, x if "random" in message else (x, data))

    with pytest.raises(DataError, match=message):
        run([[1], [1, 2]], [[], []])


def test_a_sum_of_integers_never_wraps():
    total = fl.federated_computation(fl.federated_sum, at_clients(np.int64))
    assert total([2**31 - 1, 2**31 - 1, -(2**31), 1]) == 2**31 - 1
    for terms in ([2**31 - 1, 1], [-(2**31), -1], [2**30] * 4):
        with pytest.raises(DataError, match="does not fit int32"):
            total(terms)


def test_a_clients_value_outlives_an_exchange_only_if_it_must(jobs):
    @fl.federated_computation(at_clients(floats(5)))
    def run(x):
        early, late = (
            fl.federated_map(fl.computation(lambda x: x * 2), x),
            fl.federated_map(lambda x: x + 1, x),
        )
        mean = fl.federated_broadcast(fl.federated_mean(early))
        return fl.federated_map(lambda a, b, mean: a * b - mean, (early, late, mean))

    np.testing.assert_allclose(
        run(VALUES), 2 * VALUES * (VALUES + 1) - 2 * VALUES.mean(0), atol=1e-5
    )
    assert [sum("clients" in name for name in result.outputs) for _, result in jobs] == [1, 1]


def row_sums(select, rows):
    @fl.federated_computation(at_server(floats(rows, 64)), at_clients((I32, [None])))
    def run(table, keys):
        largest = fl.federated_value(rows - 1, fl.SERVER)
        selected = select(keys, largest, table, lambda table, key: table[key])
        return selected, fl.sequence_sum(selected), fl.federated_map(lambda s: s.stack(6), selected)

    return run


def test_select_gives_each_client_only_its_own_rows(jobs, monkeypatch):
    rng = np.random.default_rng(0)
    table = rng.random((100_000, 64), F32)
    keys = rng.integers(len(table), size=(50, 6))
    # There is room for the server's table, but not for a second one at any client.
    command = [WORKER, "--memory-limit", str(int(1.5 * table.nbytes))]
    monkeypatch.setenv("FEDLANE_WORKER", shlex.join(command))
    with fl.backends.local():
        selected, sums, stacks = row_sums(fl.federated_select, len(table))(table, keys)
        with pytest.raises(fl.errors.WorkerError, match="memory"):
            fl.federated_computation(
                lambda table, keys: fl.federated_map(
                    lambda table, keys: fl.ops.cumsum(table, 0)[keys],
                    (fl.federated_broadcast(table), keys),
                ),
                at_server(floats(*table.shape)),
                at_clients((I32, [6])),
            )(table, keys)
    np.testing.assert_array_equal(selected, table[keys])
    np.testing.assert_array_equal(stacks, table[keys])
    np.testing.assert_allclose(sums, table[keys].sum(1), rtol=1e-6)
    ((_, result),) = jobs
    moved = sum(array.nbytes for name, array in result.outputs.items() if "clients" in name)
    assert moved == table[keys].nbytes + np.asarray(sums).nbytes


@pytest.mark.parametrize("key", [-1, 4])
def test_select_refuses_a_key_out_of_range(key):
    with pytest.raises(DataError, match="federated_secure_select a key below 0 or above max_key"):
        row_sums(fl.federated_secure_select, 4)(np.zeros((4, 64)), [[0, 1], [2, key]])
