"""Activation functions. Their values and gradients stay finite for all finite inputs."""

from __future__ import annotations

import math

from fedlane._src.ops.activations import relu, sigmoid
from fedlane._src.ops.logic import clip, where
from fedlane._src.ops.primitives import TensorLike, floating
from fedlane._src.ops.transcendental import erf, exp, expm1, log1p, tanh
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

# From Klambauer et al., "Self-Normalizing Neural Networks".
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@operation
def relu6(x: TensorLike) -> Tensor:
    """`min(max(x, 0), 6)`. Its gradient at 0 and at 6 is 0."""
    x = floating(x)
    return where(x >= 6, 6.0, relu(x))


@operation
def leaky_relu(x: TensorLike, negative_slope: TensorLike = 0.01) -> Tensor:
    """`x` above 0, else `negative_slope * x`. The slope may be a weight."""
    x = floating(x)
    return where(x > 0, x, x * negative_slope)


@operation
def elu(x: TensorLike, alpha: TensorLike = 1.0) -> Tensor:
    """`x` above 0, else `alpha * (exp(x) - 1)`."""
    x = floating(x)
    positive = x > 0
    return where(positive, x, expm1(where(positive, 0.0, x)) * alpha)


@operation
def selu(x: TensorLike) -> Tensor:
    """The `elu` whose scale and alpha keep a layer's outputs at mean 0 and variance 1."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


@operation
def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""
    if not isinstance(approximate, bool):
        raise ModelError(f"approximate must be True or False, not {approximate!r}")
    x = floating(x)
    if not approximate:
        return x * (0.5 + 0.5 * erf(x * math.sqrt(0.5)))
    # The gate is 0 or 1 well inside these bounds, which keep the cube finite.
    z = clip(x, -20.0, 20.0)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    return x * sigmoid(math.sqrt(8 / math.pi) * z * (1 + 0.044715 * (z * z)))


@operation
def silu(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    x = floating(x)
    return x * sigmoid(x)


@operation
def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`."""
    ramp, bend = softplus_terms(floating(x))
    return ramp + bend


@operation
def log_sigmoid(x: TensorLike) -> Tensor:
    """`log(sigmoid(x))`."""
    return -softplus(-floating(x))


@operation
def softsign(x: TensorLike) -> Tensor:
    """`x / (1 + |x|)`."""
    x = floating(x)
    return x / (1 + abs(x))


@operation
def mish(x: TensorLike) -> Tensor:
    """`x * tanh(softplus(x))`."""
    x = floating(x)
    return x * tanh(softplus(x))


@operation
def hard_sigmoid(x: TensorLike) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return relu6(floating(x) + 3) / 6


@operation
def hard_swish(x: TensorLike) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    x = floating(x)
    return x * hard_sigmoid(x)


def softplus_terms(x: Tensor) -> tuple[Tensor, Tensor]:
    """`max(x, 0)` and `log1p(exp(-|x|))`.

    Both take the same side at 0, so that their sum has the right derivatives there.
    """
    negative = x < 0
    return where(negative, 0.0, x), log1p(exp(where(negative, x, -x)))
