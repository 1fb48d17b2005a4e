"""Transposes are composed and moved while tracing: to good effect, and changing nothing."""

import math

import numpy as np
import pytest

import fedlane as fl
from fedlane import nn, ops
from fedlane._src.tracing.evaluate import evaluate
from fedlane._src.tracing.trace import current_trace
from ops.harness import assert_matches, floats, ints, traced_ops

CHANNELS = 6


def channels_first(layer, x, *args, **kwargs):
    """As a front end wraps each layer."""
    return ops.moveaxis(layer(ops.moveaxis(x, 1, -1), *args, **kwargs), -1, 1)


def conv(x):
    kernel = floats(*[3] * (x.ndim - 2), x.shape[1], CHANNELS)
    return channels_first(nn.conv, x, kernel, floats(CHANNELS), padding=1)


def per_channel(x, seed=0):
    return ops.asarray(floats(x.shape[1], seed=seed)).reshape(-1, *[1] * (x.ndim - 2))


def spatial(x):
    return tuple(range(2, x.ndim))


def batch_norm(x):
    scale, offset, mean, variance = (ops.asarray(floats(x.shape[1], seed=i)) for i in range(4))
    current_trace().allow_assign([mean, variance])
    return nn.batch_norm(x, scale, offset, mean, variance, True, axis=1)


def group_norm_by_hand(x):
    groups = x.reshape(len(x), 2, -1, *x.shape[2:])
    groups = nn.layer_norm(groups, axis=range(2, groups.ndim))
    return groups.reshape(x.shape) * per_channel(x)


def pad(x, *args, **kwargs):
    return ops.pad(x, [(0, 0), (0, 0), *[(1, 2)] * (x.ndim - 2)], *args, **kwargs)


BETWEEN_LAYERS = {
    "nothing": lambda x: x,
    "scale and shift": lambda x: x * per_channel(x) + per_channel(x, 1),
    "activations": lambda x: nn.gelu(nn.relu6(nn.leaky_relu(x, per_channel(x)))),
    "cast": lambda x: (x > 0).astype(np.float32),
    "zeros": lambda x: ops.maximum(ops.zeros_like(x), x),
    "batch norm": batch_norm,
    "group norm": lambda x: nn.group_norm(x, floats(CHANNELS), groups=2, axis=1),
    "group norm by hand": group_norm_by_hand,
    "layer norm": lambda x: nn.layer_norm(x, floats(CHANNELS), axis=1),
    "softmax": lambda x: ops.softmax(x, 1),
    "residual": lambda x: ops.relu(x + conv(x)),
    "gate": lambda x: x * ops.sigmoid(x.mean(spatial(x), keepdims=True)),
    "broadcast gate": lambda x: ops.broadcast_to(x.max(spatial(x), keepdims=True), x.shape) * x,
    "channel dropout": lambda x: nn.dropout(x, 0.5, True, noise_shape=per_channel(x).shape),
    "zero pad": pad,
    "constant pad": lambda x: pad(x, constant_values=1.5),
    "reflecting pad": lambda x: pad(x, "reflect"),
    "slice": lambda x: x[:, 1:5, ::2],
    "concatenate": lambda x: ops.concatenate([x, conv(x)], 1),
    "repeat": lambda x: ops.repeat(x, 2, -1),
    "max pool": lambda x: channels_first(nn.max_pool, x, 2),
    "adaptive pool": lambda x: channels_first(nn.adaptive_avg_pool, x, 3),
    "resize": lambda x: channels_first(nn.resize, x, 7, "bilinear"),
}


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 5, 4), (1, 3, 5, 4), (2, 3, 4, 5, 4)], ids=str)
@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_a_channels_first_model_transposes_only_its_input(name, shape):
    def model(x):
        return conv(BETWEEN_LAYERS[name](conv(x))).mean(spatial(x))

    found = traced_ops(model, floats(*shape))
    assert (found[0], found.count("transpose")) == ("transpose", 1)


@pytest.mark.parametrize(("channels", "expected"), [(CHANNELS, 1), (1, 0)])
def test_a_residual_network_transposes_its_input_at_most_once(channels, expected):
    def model(x):
        for _ in range(3):
            x = ops.relu(x + batch_norm(conv(ops.relu(batch_norm(conv(x))))))
            x = channels_first(nn.max_pool, x, 2)
        return nn.flatten(x.mean((2, 3), keepdims=True))

    assert traced_ops(model, floats(2, channels, 8, 8)).count("transpose") == expected


def test_dropout_between_layers_costs_one_transpose_instead_of_two():
    def model(x):
        return conv(nn.dropout(conv(x), 0.5, True)).mean((2, 3))

    # The mask is drawn channels-first, as it was written.
    assert traced_ops(model, floats(2, 3, 5, 4)).count("transpose") == 2


def test_what_cancels_or_fits_into_a_product_leaves_no_transpose():
    cube = floats(3, 4, 5)
    assert traced_ops(lambda x: x.transpose(1, 2, 0).transpose(2, 0, 1), cube) == []
    assert traced_ops(lambda x: x.transpose(1, 2, 0).transpose(1, 2, 0), cube) == ["transpose"]
    assert traced_ops(lambda x, w: x @ w.T, floats(2, 3), floats(4, 3)) == ["matmul"]
    assert traced_ops(lambda x: x.mT @ x, cube) == ["matmul"]
    patches = traced_ops(lambda x: conv(x).reshape(2, CHANNELS, -1).mT, floats(2, 3, 5, 4))
    assert patches.count("transpose") == 1


def test_a_transpose_stays_where_moving_it_would_cost_another():
    assert traced_ops(lambda x, y: x.T + y, floats(3, 4), floats(4, 3)) == ["transpose", "add"]
    assert traced_ops(lambda x, y: x.T + y, floats(3, 4), floats(9, 4, 3)) == ["transpose", "add"]


def test_stacked_recurrent_layers_stay_time_major():
    def model(x):
        for _ in range(3):
            weights = floats(x.shape[-1], 8), floats(2, 8)
            x, _ = nn.bidirectional(nn.lstm, ops.tanh(x), weights, weights)
        return x[:, -1]

    assert traced_ops(model, floats(3, 5, 6)).count("transpose") == 1


def random_step(rng, shape):
    """A function of (NumPy or fl.ops, x) that keeps small whole numbers exact."""
    rank = len(shape)
    axis = int(rng.integers(rank))
    order = rng.permutation(rank).tolist()
    if rank > 2 and rng.random() < 0.4:
        order = [0, rank - 1, *range(1, rank - 1)]
    axes = tuple(rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist())
    lower = [n if rng.random() < 0.6 else 1 for n in shape][rng.integers(2) :]
    other = ints(*lower, low=-2, high=3, seed=axis).astype(np.float32)
    turned = ints(*[shape[i] for i in np.argsort(order)], low=-2, high=3).astype(np.float32)
    widths = rng.integers(0, 2, (rank, 2)).tolist()
    picks = rng.integers(0, shape[axis], 3)
    factor = next((n for n in (2, 3) if shape[axis] % n == 0), 1)
    step = int(rng.choice([-2, -1, 2]))
    steps = [
        *[lambda m, x: m.transpose(x, order)] * 6,
        lambda m, x: x - other,
        lambda m, x: m.where(other > 0, x, -x),
        lambda m, x: m.broadcast_to(other, shape) * x,
        lambda m, x: m.transpose(turned, order) + x,
        lambda m, x: x + (x > 1).astype(np.float32),
        lambda m, x: x - m.max(x, axes, keepdims=True),
        lambda m, x: m.sum(x, axis) if rank > 2 else x,
        lambda m, x: m.pad(x, widths),
        lambda m, x: m.pad(x, widths, constant_values=2),
        lambda m, x: x[(slice(None),) * axis + (slice(None, None, step),)],
        lambda m, x: m.take(x, picks, axis),
        lambda m, x: m.repeat(x, 2, axis),
        lambda m, x: m.concatenate([m.transpose(turned, order), x, m.ones(shape, "f")], axis),
        lambda m, x: m.stack([x, -x], axis) if rank < 5 else x,
        lambda m, x: x.reshape(*shape[:axis], factor, -1, *shape[axis + 1 :]) if rank < 6 else x,
        lambda m, x: x.reshape(*shape[:axis], -1, *shape[axis + 2 :]) if rank > 2 else x,
        lambda m, x: x.reshape(shape[::-1]),
        lambda m, x: x @ m.swapaxes(m.sign(x), -1, -2),
    ]
    return steps[rng.integers(len(steps))]


def random_program(seed):
    rng = np.random.default_rng(seed)
    first = ints(*rng.integers(1, 5, rng.integers(2, 5)), low=-3, high=4).astype(np.float32)
    x, steps = first, []
    while len(steps) < 10:
        step = random_step(rng, x.shape)
        if (y := step(np, x)).size < 3000 and np.abs(y).max() < 1000:
            x, steps = y, [*steps, step]
    return first, steps, x


def opaque(x):
    """The same values, from an op that no transpose is moved across."""
    return ops.cumsum(x[None], 0)[0]


@pytest.mark.parametrize("batch", range(10))
def test_random_programs_keep_their_values_and_gradients_exactly(batch):
    programs = [random_program(25 * batch + i) for i in range(25)]

    def run(x, steps, after_each):
        def weighted(x):
            for step in steps:
                x = after_each(step(ops, x))
            return (x * ints(*x.shape, low=-2, high=3)).sum(), x

        return ops.grad(weighted, has_aux=True)(x)

    def both_ways(*inputs):
        return [
            [run(x, steps, after_each) for after_each in (ops.asarray, opaque)]
            for x, (_, steps, _) in zip(inputs, programs, strict=True)
        ]

    results = evaluate(both_ways, *[first for first, _, _ in programs])
    for (moved, in_place), (_, _, expected) in zip(results, programs, strict=True):
        np.testing.assert_array_equal(moved[1], expected, strict=True)
        # Ties in a maximum share the gradient in fractions, which round.
        assert_matches(moved[0], in_place[0])


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: nn.dropout(x, 0.5, True),
        lambda x: nn.dropout(x, 0.5, True, noise_shape=(2, 5, 1, 4)),
        lambda x: ops.random.normal(x, 2.0),
        lambda x: ops.random.bernoulli(ops.sigmoid(x)),
    ],
)
def test_each_element_gets_the_same_random_number_however_it_is_stored(draw):
    images = floats(2, 3, 4, 5)
    moved = evaluate(lambda x: draw(ops.moveaxis(x, -1, 1)), images, seed=3)
    np.testing.assert_array_equal(moved, evaluate(draw, np.moveaxis(images, -1, 1), seed=3))


def test_the_gradient_by_a_transposed_tensor_has_its_layout():
    x, weights = floats(3, 4), floats(4, 3, seed=1)
    gradient = evaluate(lambda x: ops.grad(lambda y: (y * y * weights).sum())(x.T), x)
    assert_matches(gradient, 2 * x.T * weights)


@pytest.mark.parametrize("shape", [(2, 4, 3), (2, 4, 3, 1)], ids=str)
def test_a_loss_finds_the_logits_behind_a_moved_sigmoid(shape):
    def loss(logits):
        probabilities = ops.sigmoid(logits.mT).reshape(shape)
        return fl.learning.losses.BinaryCrossentropy()(ops.zeros(shape), probabilities)

    # Clipped probabilities would give 16.
    assert math.isclose(evaluate(loss, np.full((2, 3, 4), 40.0)), 40, rel_tol=1e-6)
