"""Random ops, by their statistics. Bounds are five standard errors, and the seeds are fixed."""

import math

import numpy as np
import pytest

from fedlane import nn, ops
from fedlane._src.ops.primitives import emit
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import Trace, current_trace
from fedlane.errors import ModelError
from ops import references
from ops.harness import assert_matches, floats, positive, traced_ops

N = 100_000


def assert_distributed(draws, cdf):
    """Kolmogorov and Smirnov's test, at a level of about one in a million."""
    distance = np.abs(cdf(np.sort(draws.ravel())) - (np.arange(draws.size) + 0.5) / draws.size)
    assert distance.max() < 2.7 / math.sqrt(draws.size)


def assert_uncorrelated(a, b):
    assert abs(np.corrcoef(a, b)[0, 1]) < 5 / math.sqrt(len(a))


def assert_share(flags, p):
    assert abs(flags.mean() - p) <= 5 * math.sqrt(p * (1 - p) / flags.size)


def test_uniform_fills_its_interval_evenly():
    unit, wide = evaluate(lambda: (ops.random.uniform(size=N), ops.random.uniform(-2, 6, (N, 1))))
    assert (unit.dtype, wide.shape) == (np.float32, (N, 1))
    assert unit.min() >= 0 and unit.max() < 1
    assert_distributed(unit, lambda x: x)
    assert_distributed(wide, lambda x: (x + 2) / 8)
    assert_uncorrelated(unit[1:], unit[:-1])
    assert traced_ops(lambda: ops.random.uniform(size=3)) == ["random_uniform"]


def test_normal_is_gaussian_out_to_its_tails():
    draws = evaluate(lambda: ops.random.normal(3, 2, N))
    assert_distributed(draws, lambda x: (1 + references.erf((x - 3) / 2 / math.sqrt(2))) / 2)
    assert_share(np.abs(draws - 3) > 6, math.erfc(3 / math.sqrt(2)))


def test_bernoulli_follows_a_traced_probability():
    p = np.float32([0, 0.1, 0.5, 1])
    draws = evaluate(lambda p: ops.random.bernoulli(p, (N, 4)), p)
    assert draws.dtype == bool
    for column, expected in zip(draws.T, p, strict=True):
        assert_share(column, expected)


def test_the_shape_comes_from_the_parameters_unless_it_is_given():
    assert ops.random.normal().shape == ()
    assert ops.random.normal(floats(3, 1), positive(2)).shape == (3, 2)
    assert ops.random.uniform(size=(0, 2)).shape == (0, 2)


def test_a_seed_repeats_itself_while_seeds_and_ops_are_independent():
    def two_draws():
        return ops.random.uniform(size=N), ops.random.uniform(size=N)

    first, second = evaluate(two_draws, seed=1)
    np.testing.assert_array_equal(evaluate(two_draws, seed=1), (first, second))
    assert_uncorrelated(first, second)
    for seed in (2, 1 + 2**32):
        for other in evaluate(two_draws, seed=seed):
            assert_uncorrelated(first, other)
            assert_uncorrelated(second, other)


def test_a_draw_does_not_depend_on_which_others_are_used():
    def draws():
        return [ops.random.uniform(size=9) for _ in range(2)]

    np.testing.assert_array_equal(evaluate(lambda: draws()[1]), evaluate(draws)[1])


def test_a_folded_key_gives_a_stream_of_its_own():
    def draw(number):
        trace = current_trace()
        key = trace.random_key
        trace.random_key = emit("fold_key", [key, number], key.dtype, key.shape)
        return ops.random.uniform(size=N)

    np.testing.assert_array_equal(evaluate(draw, 1), evaluate(draw, 1))
    assert_uncorrelated(evaluate(draw, 0), evaluate(draw, 1))
    assert_uncorrelated(evaluate(draw, 0), evaluate(lambda: ops.random.uniform(size=N)))


def test_eager_calls_draw_anew():
    assert not np.array_equal(ops.random.uniform(size=9), ops.random.uniform(size=9))


def test_gradients_reach_the_parameters_of_a_draw():
    def total(loc, scale):
        draws = ops.random.normal(loc, scale, 9)
        return draws.sum(), draws

    (by_loc, by_scale), draws = evaluate(ops.grad(total, (0, 1), has_aux=True), 1.0, 2.0)
    assert_matches(by_loc, 9.0)
    assert_matches(by_scale, ((draws - 1) / 2).sum())


def test_dropout_keeps_the_mean_and_uses_one_mask_both_ways():
    def total(x):
        y = nn.dropout(x, 0.25, training=True)
        return y.sum(), y

    x = positive(N)
    gradient, y = evaluate(ops.grad(total, has_aux=True), x)
    assert_share(y == 0, 0.25)
    assert_matches(y, np.where(y == 0, 0, x / 0.75))
    assert_matches(gradient, (y != 0) / 0.75)


def test_dropout_shares_its_mask_along_the_noise_shape():
    y = evaluate(lambda x: nn.dropout(x, 0.5, True, noise_shape=(1000, 1)), np.ones((1000, 7)))
    assert (y == y[:, :1]).all()
    assert_share(y[:, 0] == 0, 0.5)


def test_dropout_at_its_extremes():
    x = floats(9)
    assert traced_ops(lambda x: nn.dropout(x, 0.5, training=False), x) == []
    assert traced_ops(lambda x: nn.dropout(x, 0, training=True), x) == []
    assert_matches(nn.dropout(x, 1.0, True), np.zeros(9))


def test_a_trace_without_a_key_refuses_random_ops():
    with Trace(), pytest.raises(ModelError, match="normal: random ops cannot be used here"):
        ops.random.normal(size=3)
