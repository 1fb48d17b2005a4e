"""`grad` and `value_and_grad`, and the gradients at kinks, where differences cannot tell."""

from collections import namedtuple

import numpy as np
import pytest

from fedlane import nn, ops
from fedlane._src.tracing.evaluate import evaluate
from fedlane.errors import ModelError
from ops import references
from ops.harness import assert_matches, floats, traced_ops

X = floats(5)


def slope(function, x):
    return evaluate(ops.grad(lambda x: function(x).sum()), np.float32(x))


def test_the_gradient_has_the_structure_of_the_argument():
    Layer = namedtuple("Layer", ["kernel", "bias"])
    weights = {"z": [Layer(X, 2.0)], "a": (floats(2), None)}
    gradient = ops.grad(lambda w: (w["z"][0].kernel ** 2).sum() * w["z"][0].bias)(weights)
    assert list(gradient) == ["z", "a"]
    assert_matches(gradient["z"][0].kernel, 4 * X)
    assert_matches(gradient["z"][0].bias, (X**2).sum())
    assert_matches(gradient["a"][0], np.zeros(2))
    assert gradient["a"][1] is None


def test_argnums_choose_the_arguments_and_the_others_pass_through():
    def function(a, mode, b, *, scale):
        return scale * (a * b * b).sum() if mode == "product" else 0.0

    value, (by_b, by_a) = ops.value_and_grad(function, (-1, 0))(X, "product", 3.0, scale=2)
    assert_matches(value, 18 * X.sum())
    assert_matches(by_b, 12 * X.sum())
    assert_matches(by_a, np.full(5, 18.0))
    assert_matches(ops.grad(function)(X, "constant", 3.0, scale=2), np.zeros(5))


def test_aux_comes_back_beside_the_gradient():
    def function(x):
        return (x * x).sum(), {"best": x.argmax()}

    gradient, aux = ops.grad(function, has_aux=True)(X)
    (value, same_aux), _ = ops.value_and_grad(function, has_aux=True)(X)
    assert_matches(gradient, 2 * X)
    assert_matches(value, (X * X).sum())
    assert aux == same_aux == {"best": X.argmax()}


def test_an_argument_without_leaves_has_an_empty_gradient():
    assert ops.value_and_grad(lambda nothing, x: ops.sum(x))([], [1.0, 2.0]) == (3.0, [])


def test_gradients_nest():
    assert_matches(ops.grad(ops.grad(ops.grad(ops.sin)))(0.3), -np.cos(0.3))


def test_a_closure_over_the_same_tensor_is_a_constant_to_the_inner_gradient():
    def outer(x):
        return x * ops.grad(lambda y: x * y)(x)

    assert_matches(ops.grad(outer)(3.0), 6.0)
    assert traced_ops(ops.grad(ops.sin), floats()) == ["identity", "sin", "gradient"]


def test_differentiating_through_a_training_step():
    def loss(w):
        return (w**4).sum()

    def after_one_step(w):
        return loss(w - 0.01 * ops.grad(loss)(w))

    x = X.astype(np.float64)
    assert_matches(ops.grad(after_one_step)(X), 4 * (x - 0.04 * x**3) ** 3 * (1 - 0.12 * x**2))


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: x * ops.stop_gradient(x), [2, 3], [2, 3]),
        (lambda x: x.astype(int) * x, [2.5], [2]),
        (ops.relu, [-1, 0, 1], [0, 0, 1]),
        (ops.abs, [-1, 0, 1], [-1, 0, 1]),
        (lambda x: ops.clip(x, -1, 1), [-2, -1, 1, 2], [0, 1, 1, 0]),
        (lambda x: ops.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: ops.minimum(x, 1), [0, 1, 2], [1, 0.5, 0]),
        (ops.max, [2, 1, 2], [0.5, 0, 0.5]),
        (ops.min, [1, 1, 1, 1], [0.25] * 4),
        (ops.norm, [0, 0], [0, 0]),
        (lambda x: ops.norm(x, 3), [0, 0], [0, 0]),
        (ops.std, [4, 4], [0, 0]),
        (lambda x: x**2, [0], [0]),
        (lambda x: x**0, [0], [0]),
        (lambda x: x**2.5, [0], [0]),
        (lambda x: 0.0**x, [2], [0]),
        (ops.logsumexp, [-np.inf, 1000, 1000], [0, 0.5, 0.5]),
        (lambda x: ops.logaddexp(x, -np.inf), [3], [1]),
        (ops.nan_to_num, [np.nan, np.inf, 1], [0, 0, 1]),
        (nn.relu6, [0, 3, 6], [0, 1, 0]),
        (nn.leaky_relu, [0], [0.01]),
        (nn.elu, [0], [1]),
        (nn.softsign, [0], [1]),
        (nn.gelu, [0], [0.5]),
        (nn.silu, [0], [0.5]),
        (nn.hard_swish, [0], [0.5]),
    ],
)
def test_the_gradient_at_a_kink_or_a_tie(function, x, expected):
    assert_matches(slope(function, x), np.float64(expected))


@pytest.mark.parametrize(
    ("name", "options", "far_left", "far_right"),
    [
        ("relu6", {}, 0, 0),
        ("leaky_relu", {}, 0.01, 1),
        ("elu", {}, 0, 1),
        ("selu", {}, 0, 1.0507009873554805),
        ("gelu", {}, 0, 1),
        ("gelu", {"approximate": True}, 0, 1),
        ("silu", {}, 0, 1),
        ("softplus", {}, 0, 1),
        ("log_sigmoid", {}, 1, 0),
        ("softsign", {}, 0, 0),
        ("mish", {}, 0, 1),
        ("hard_sigmoid", {}, 0, 0),
        ("hard_swish", {}, 0, 1),
        ("sigmoid", {}, 0, 0),
    ],
)
def test_an_activation_is_right_far_from_zero(name, options, far_left, far_right):
    def function(x):
        return getattr(nn, name)(x, **options)

    x = np.float32([-1e38, -1e20, -1e4, 1e4, 1e20, 1e38])
    expected = getattr(references, name)(x.astype(np.float64), **options)
    np.testing.assert_allclose(function(x), expected, rtol=1e-6)
    assert_matches(slope(function, x), np.repeat([far_left, far_right], 3).astype(float))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: ops.grad(ops.sin)(X), r"float scalar.*shape=\(5,\)"),
        (lambda: ops.grad(ops.argmax)(X), "float scalar.*int32"),
        (lambda: ops.grad(lambda x: (x.sum(), x))(X), "has_aux=True"),
        (lambda: ops.grad(ops.sum, has_aux=True)(X), "must return a pair"),
        (lambda: ops.grad(ops.sum)(np.arange(3)), "only by floats.*int32"),
        (lambda: ops.grad(ops.sum, 1)(X), r"argnums \(1,\).* 1 positional"),
        (lambda: ops.grad(ops.sum, (0, -1))(X), "distinct"),
    ],
)
def test_what_cannot_be_differentiated_is_refused(function, message):
    with pytest.raises(ModelError, match=message):
        function()
