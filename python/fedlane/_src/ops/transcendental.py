"""Exponentials, logarithms, and the circular and hyperbolic functions. All give floats."""

from __future__ import annotations

import math

from fedlane._src.ops.arithmetic import power, sqrt
from fedlane._src.ops.logic import clip, isfinite, where
from fedlane._src.ops.primitives import TensorLike, elementwise, floating
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor


@operation
def exp(x: TensorLike) -> Tensor:
    """`e ** x`."""
    return elementwise("exp", floating(x))


@operation
def expm1(x: TensorLike) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return elementwise("expm1", floating(x))


@operation
def exp2(x: TensorLike) -> Tensor:
    """`2 ** x`."""
    return power(2.0, x)


@operation
def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    return elementwise("log", floating(x))


@operation
def log1p(x: TensorLike) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return elementwise("log1p", floating(x))


@operation
def log2(x: TensorLike) -> Tensor:
    """The logarithm to base 2."""
    return log(x) / math.log(2)


@operation
def log10(x: TensorLike) -> Tensor:
    """The logarithm to base 10."""
    return log(x) / math.log(10)


@operation
def logaddexp(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    a, b = floating(x1), floating(x2)
    # Either branch is the exact formula, so that, unlike with abs, a tie has the right derivatives.
    rising = a < b
    high, low = where(rising, b, a), where(rising, a, b)
    same_infinity = (low == high) & ~isfinite(high)
    return high + log1p(exp(where(same_infinity, 0.0, low - high)))


@operation
def erf(x: TensorLike) -> Tensor:
    """The error function."""
    return elementwise("erf", floating(x))


@operation
def sin(x: TensorLike) -> Tensor:
    """The sine of radians."""
    return elementwise("sin", floating(x))


@operation
def cos(x: TensorLike) -> Tensor:
    """The cosine of radians."""
    return elementwise("cos", floating(x))


@operation
def tan(x: TensorLike) -> Tensor:
    """The tangent of radians."""
    x = floating(x)
    return sin(x) / cos(x)


@operation
def arctan2(x1: TensorLike, x2: TensorLike) -> Tensor:
    """The angle of the point whose ordinate is `x1` and whose abscissa is `x2`, in [-pi, pi]."""
    return elementwise("atan2", floating(x1), floating(x2))


@operation
def arctan(x: TensorLike) -> Tensor:
    """The inverse tangent."""
    return arctan2(x, 1.0)


@operation
def arcsin(x: TensorLike) -> Tensor:
    """The inverse sine."""
    x = floating(x)
    return arctan2(x, sqrt((1 - x) * (1 + x)))


@operation
def arccos(x: TensorLike) -> Tensor:
    """The inverse cosine."""
    x = floating(x)
    return arctan2(sqrt((1 - x) * (1 + x)), x)


@operation
def sinh(x: TensorLike) -> Tensor:
    """The hyperbolic sine."""
    x = floating(x)
    return 0.5 * (expm1(x) - expm1(-x))


@operation
def cosh(x: TensorLike) -> Tensor:
    """The hyperbolic cosine."""
    x = floating(x)
    return 0.5 * (exp(x) + exp(-x))


@operation
def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return elementwise("tanh", floating(x))


@operation
def arcsinh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic sine."""
    x = floating(x)
    side = where(x < 0, -1.0, 1.0)
    size = side * x
    # The ratio has reached 1 long before the cap, which keeps the square finite.
    capped = clip(size, None, 1e9)
    ratio = capped / (1 + sqrt(1 + capped * capped))
    return side * log1p(size + size * ratio)


@operation
def arccosh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic cosine."""
    x = floating(x)
    excess = x - 1
    return log1p(excess + sqrt(excess) * sqrt(x + 1))


@operation
def arctanh(x: TensorLike) -> Tensor:
    """The inverse hyperbolic tangent."""
    x = floating(x)
    return 0.5 * (log1p(x) - log1p(-x))
