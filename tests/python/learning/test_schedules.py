"""Rates that are functions of the round or of the step."""

import math

import numpy as np
import pytest

import fedlane as fl
from fedlane.errors import DataError, ModelError
from fedlane.learning import algorithms
from fedlane.learning.optimizers import (
    build_adam,
    build_sgdm,
    clip_gradients,
    schedule_learning_rate,
)
from learning import small
from learning.known_gradients import constant_rows, slope


def weights_by_round(client, server=None, batches=1, rounds=4):
    """Of one weight, which starts at 1 and has a gradient of 1."""
    process = algorithms.build_weighted_fed_avg(slope(1), client, server)
    state, weights = process.initialize(), []
    for _ in range(rounds):
        state, _ = process.next(state, [constant_rows(1, 1) * batches])
        weights.append(state.global_model_weights.trainable[0])
    return weights


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def drop(step):
    return 0.1 if step < 2 else 0.01


def test_client_and_server_rates_take_a_function_of_the_round():
    client, server = build_sgdm(lambda r: 0.1 * 0.5**r), build_sgdm(lambda r: 1 + r)
    moves = [2 * 0.1 * 0.5**r * (1 + r) for r in range(4)]
    assert_close(weights_by_round(client, server, batches=2), 1 - np.cumsum(moves))


def test_a_function_of_the_round_equals_setting_the_rate_before_each():
    rates = [0.5, 0.125, 0.25]
    scheduled = small.fed_avg(rate=rates.__getitem__, server=build_adam(lambda r: 0.1 * r))
    plain = small.fed_avg(server=build_adam(1.0))
    state, expected = scheduled.initialize(), plain.initialize()
    for number, rate in enumerate(rates):
        hparams = {
            "client_work": {"learning_rate": rate},
            "finalizer": {"learning_rate": 0.1 * number},
        }
        expected, _ = plain.next(plain.set_hparams(expected, hparams), small.clients(9, 5))
        state, _ = scheduled.next(state, small.clients(9, 5))
        small.assert_same_bits(state, expected)
    with pytest.raises(ModelError, match="cannot hold 'learning_rate'"):
        scheduled.set_hparams(state, hparams)
    falling = small.fed_avg(rate=lambda r: 0.5 - r)
    with pytest.raises(ModelError, match="In round 1, learning_rate must be at least 0"):
        falling.next(falling.next(falling.initialize(), []).state, [])


def test_any_hyperparameter_takes_a_function_of_the_round():
    client = clip_gradients(build_sgdm(1, momentum=lambda r: r / 4), value=lambda r: 0.1 / (1 + r))
    moves = [0.1 / (1 + r) * (2 + r / 4) for r in range(4)]
    assert_close(weights_by_round(client, batches=2), 1 - np.cumsum(moves))


def test_the_values_in_tffs_own_test():
    optimizer = schedule_learning_rate(build_sgdm(1.0), drop)
    state, weight = optimizer.initialize(np.float32), 1.0
    for expected in [0.9, 0.8, 0.79, 0.78]:
        state, weight = optimizer.next(state, weight, 1.0)
        assert_close(weight, expected)
    assert state == {"round_num": 4, "optimizer": {"learning_rate": np.float32(0.01)}}


def test_the_server_counts_rounds_and_a_client_counts_each_rounds_batches():
    optimizer = schedule_learning_rate(build_sgdm(1.0), drop)
    assert_close(weights_by_round(build_sgdm(1.0), optimizer), [0.9, 0.8, 0.79, 0.78])
    assert_close(weights_by_round(optimizer, batches=3, rounds=2), [0.79, 0.58])


@pytest.mark.parametrize(
    ("schedule", "same_in_python"),
    [
        (lambda n: 1, None),
        (lambda n: 10 ** -(n // 2), None),
        (lambda n: 0.05 * (1 + math.cos(math.pi * min(n, 4) / 4)), None),
        (lambda n: [0.3, 0.2, 0.1][n // 2], None),
        (lambda n: 0.1 * (1 - n / 5), None),
        (lambda n: np.where(n < 2, 0.1, 0.3 * np.exp(-n)), None),
        (lambda n: fl.ops.where(n < 2, 0.1, 0.01), drop),
        (lambda n: 0.1 * fl.ops.exp(-n / 3) + 0.9**n, lambda n: 0.1 * math.exp(-n / 3) + 0.9**n),
    ],
    ids=["integer", "power", "math", "list", "linear", "numpy", "where", "ops"],
)
def test_ordinary_ways_to_write_a_schedule(schedule, same_in_python):
    optimizer = schedule_learning_rate(build_sgdm(), schedule)
    distance = sum(map(same_in_python or schedule, range(6)))
    assert_close(weights_by_round(optimizer, batches=6, rounds=1), [1 - distance])


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda n: [0.3, 0.2, 0.1][n], r"schedule_fn\(3\) gave no rate \(IndexError"),
        (lambda n: 0.1 * (1 - n / 2), r"schedule_fn\(3\) .* at least 0"),
    ],
    ids=["short", "negative"],
)
def test_a_step_without_a_rate_fails_only_when_it_is_reached(schedule, message):
    optimizer = schedule_learning_rate(build_sgdm(), schedule)
    assert_close(weights_by_round(optimizer, batches=3)[0], 1 - sum(map(schedule, range(3))))
    with pytest.raises(DataError, match=message):
        weights_by_round(optimizer, batches=4)
    with pytest.raises(DataError, match=message):
        weights_by_round(build_sgdm(), optimizer)


def test_only_a_traced_schedule_has_no_last_step():
    def step_at(number, schedule):
        optimizer = schedule_learning_rate(build_sgdm(), schedule)
        state = optimizer.initialize(np.float32) | {"round_num": np.int32(number)}
        return optimizer.next(state, 1.0, 1.0)[1]

    assert_close(step_at(99_999, drop), 0.99)
    assert_close(step_at(10**9, lambda n: fl.ops.where(n < 2, 0.1, 0.01)), 0.99)
    with pytest.raises(DataError, match=r"without fl\.ops serves for 100,000 steps"):
        step_at(100_000, drop)


def test_a_schedule_keeps_its_optimizers_slots_and_other_hparams():
    inner = clip_gradients(build_adam(0.3), norm=0.5)
    scheduled = schedule_learning_rate(inner, drop)
    state, plain = scheduled.initialize(np.float32), inner.initialize(np.float32)
    state = scheduled.set_hparams(state, {"optimizer": {"beta_1": 0.5}})
    assert "learning_rate" not in scheduled.get_hparams(state)["optimizer"]
    weight = expected = 1.0
    for step, gradient in enumerate([1.0, -0.2, 0.4, 3.0]):
        plain = inner.set_hparams(plain, {"learning_rate": drop(step), "beta_1": 0.5})
        plain, expected = inner.next(plain, expected, gradient)
        state, weight = scheduled.next(state, weight, gradient)
    assert (weight, dict(state["optimizer"])) == (expected, dict(plain))


def test_settings_tell_schedules_apart():
    def settings(schedule):
        return small.fed_avg(server=schedule_learning_rate(build_sgdm(), schedule))._settings()

    assert settings(drop) == settings(lambda n: drop(n))
    assert settings(drop) != settings(lambda n: drop(n // 900))


@pytest.mark.parametrize(
    ("optimizer", "schedule", "message"),
    [
        (build_sgdm(), 0.1, "must be a function of the step"),
        (build_sgdm(), lambda n: n**-0.5, "ZeroDivisionError.*count from 0"),
        (build_sgdm(), lambda n: "fast", "must be a number"),
        (build_sgdm(), lambda n: fl.ops.ones(2), "one number"),
        (build_sgdm(), lambda n: 0.1 if n < 2 else fl.ops.exp(-n), "all of it is traced.*where"),
        (build_sgdm(drop), drop, "already a function"),
        (schedule_learning_rate(build_sgdm(), drop), drop, "already a function"),
    ],
)
def test_schedules_that_are_refused(optimizer, schedule, message):
    with pytest.raises(ModelError, match=message):
        schedule_learning_rate(optimizer, schedule)


def test_algorithms_that_need_one_rate_for_a_round_refuse_a_schedule():
    optimizer = schedule_learning_rate(build_sgdm(), drop)
    with pytest.raises(ModelError, match="one rate"):
        algorithms.build_scaffold(slope(1), optimizer, num_clients=2)
    with pytest.raises(ModelError, match="one rate"):
        algorithms.build_fed_nova(slope(1), optimizer)
