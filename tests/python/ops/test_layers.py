"""What the table of cases cannot see: assignments, extreme losses and initialisers."""

import numpy as np
import pytest

from fedlane import nn, ops
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import current_trace
from ops.harness import assert_matches, floats, positive


def assigned_by(step, *weights):
    """The new value of each weight, or None."""

    def run(*weights):
        current_trace().allow_assign(weights)
        step(*weights)
        return [current_trace().assigned(weight) for weight in weights]

    return evaluate(run, *weights)


def test_the_last_assignment_counts_and_the_weight_reads_as_before():
    def step(count, untouched, total):
        latest = ops.assign(count, count + 1)
        ops.assign(count, latest * 10 + count)
        ops.assign(total, [1, 2])

    count, untouched, total = assigned_by(step, 3, 0.5, floats(2))
    assert_matches(count, 43)
    assert untouched is None
    assert_matches(total, [1.0, 2.0])


@pytest.mark.parametrize("uses", [1, 2])
def test_batch_norm_moves_its_statistics_each_time_it_trains(uses):
    x, old_mean, old_variance = floats(6, 3, 5), floats(3), positive(3)

    def step(mean, variance):
        for _ in range(uses):
            nn.batch_norm(x, None, None, mean, variance, True, axis=1, momentum=0.9)

    mean, variance = assigned_by(step, old_mean, old_variance)
    kept = 0.9**uses
    assert_matches(mean, kept * old_mean + (1 - kept) * x.mean((0, 2), np.float64))
    assert_matches(variance, kept * old_variance + (1 - kept) * x.var((0, 2), np.float64))


def test_batch_norm_assigns_nothing_outside_training():
    def step(mean, variance):
        nn.batch_norm(floats(6, 3), None, None, mean, variance, False)

    assert assigned_by(step, floats(3), positive(3)) == [None, None]


def test_normalisation_keeps_its_digits_far_from_zero():
    x = np.float32([[9999, 10000, 10001]])
    assert_matches(nn.layer_norm(x, epsilon=0), np.sqrt(1.5) * np.array([[-1, 0, 1]]))


def test_a_masked_class_adds_nothing_to_the_cross_entropy():
    logits = np.float32([0, -np.inf, 0])
    loss, gradient = ops.value_and_grad(nn.softmax_cross_entropy)(logits, [1, 0, 0])
    assert_matches(loss, np.log(2))
    assert_matches(gradient, [-0.5, 0, 0.5])
    assert nn.softmax_cross_entropy(logits, [0, 1, 0]) == np.inf


def test_sigmoid_cross_entropy_is_accurate_for_confident_logits():
    losses = nn.sigmoid_cross_entropy([30, -30, 1e30, -1e30], [1, 0, 0, 1])
    np.testing.assert_allclose(losses, [np.exp(-30), np.exp(-30), 1e30, 1e30], rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "fan_in", "fan_out"), [((300, 500), 300, 500), ((3, 3, 64, 256), 576, 2304)]
)
def test_initialisers_have_the_variance_of_their_papers(shape, fan_in, fan_out):
    glorot, he = nn.glorot_uniform(shape, 0), nn.he_normal(shape, 0)
    for kernel, variance in ((glorot, 2 / (fan_in + fan_out)), (he, 2 / fan_in)):
        assert (kernel.shape, kernel.dtype) == (shape, np.float32)
        assert kernel.var() == pytest.approx(variance, rel=0.02)
        assert abs(kernel.mean()) < 5 * np.sqrt(variance / kernel.size)
    assert np.abs(glorot).max() == pytest.approx(np.sqrt(6 / (fan_in + fan_out)), rel=1e-3)
    assert np.abs(he).max() == pytest.approx(2 / 0.87962566 * np.sqrt(2 / fan_in), rel=1e-3)


@pytest.mark.parametrize("initialiser", [nn.glorot_uniform, nn.he_normal])
def test_a_seed_repeats_and_a_generator_moves_on(initialiser):
    generator = np.random.default_rng(4)
    np.testing.assert_array_equal(initialiser((3, 4), generator), initialiser((3, 4), seed=4))
    assert not np.array_equal(initialiser((3, 4), generator), initialiser((3, 4), seed=4))
    assert [initialiser(shape).shape for shape in ((), 3, (0, 2))] == [(), (3,), (0, 2)]


@pytest.mark.parametrize("shape", [(5, 5), (3, 12), (12, 3), (2, 3, 4)], ids=str)
def test_orthogonal_has_orthonormal_rows_or_columns(shape):
    kernel = nn.orthogonal(shape, seed=0)
    assert (kernel.shape, kernel.dtype) == (shape, np.float32)
    singular_values = np.linalg.svd(kernel.reshape(-1, shape[-1]), compute_uv=False)
    np.testing.assert_allclose(singular_values, 1, rtol=1e-6)


def test_orthogonal_favours_no_sign():
    rng = np.random.default_rng(0)
    assert np.abs(np.mean([nn.orthogonal((3, 3), rng) for _ in range(400)], 0)).max() < 0.12
