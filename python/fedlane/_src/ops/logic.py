"""Comparisons, logic, and choosing between values."""

from __future__ import annotations

import numpy as np

from fedlane._src.ops.primitives import TensorLike, elementwise, floating, promote, tensor
from fedlane._src.specs import BOOL, FLOAT32, INT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_LARGEST = float(np.finfo(np.float32).max)


@operation
def equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 == x2`, element by element."""
    return elementwise("equal", *promote(x1, x2), dtype=BOOL)


@operation
def not_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 != x2`, element by element."""
    return logical_not(equal(x1, x2))


@operation
def less(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 < x2`, element by element."""
    return elementwise("less", *promote(x1, x2, at_least=INT32), dtype=BOOL)


@operation
def less_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 <= x2`, element by element."""
    return elementwise("less_equal", *promote(x1, x2, at_least=INT32), dtype=BOOL)


@operation
def greater(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 > x2`, element by element."""
    return less(x2, x1)


@operation
def greater_equal(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 >= x2`, element by element."""
    return less_equal(x2, x1)


@operation
def logical_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Where both are non-zero."""
    return elementwise("and", tensor(x1, BOOL), tensor(x2, BOOL))


@operation
def logical_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Where either is non-zero."""
    return elementwise("or", tensor(x1, BOOL), tensor(x2, BOOL))


@operation
def logical_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    """Where exactly one is non-zero."""
    return elementwise("xor", tensor(x1, BOOL), tensor(x2, BOOL))


@operation
def logical_not(x: TensorLike) -> Tensor:
    """Where `x` is zero."""
    x = tensor(x)
    return logical_xor(x, True) if x.dtype == BOOL else equal(x, 0)


@operation
def bitwise_and(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 & x2`, of bools or integers."""
    return _bitwise("and", x1, x2)


@operation
def bitwise_or(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 | x2`, of bools or integers."""
    return _bitwise("or", x1, x2)


@operation
def bitwise_xor(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 ^ x2`, of bools or integers."""
    return _bitwise("xor", x1, x2)


@operation
def invert(x: TensorLike) -> Tensor:
    """`~x`, of bools or integers."""
    x = tensor(x)
    return _bitwise("xor", x, True if x.dtype == BOOL else -1)


@operation
def isfinite(x: TensorLike) -> Tensor:
    """Where `x` is neither infinite nor NaN."""
    return elementwise("is_finite", floating(x), dtype=BOOL)


@operation
def isnan(x: TensorLike) -> Tensor:
    """Where `x` is NaN."""
    x = tensor(x)
    return not_equal(x, x)


@operation
def isinf(x: TensorLike) -> Tensor:
    """Where `x` is infinite, of either sign."""
    return equal(elementwise("abs", floating(x)), np.inf)


@operation
def where(
    condition: TensorLike, x: TensorLike | None = None, y: TensorLike | None = None
) -> Tensor:
    """`x` where the condition holds, else `y`.

    Both sides are computed. An infinite derivative on the side not taken still makes the gradient
    NaN, so guard that side's input too: `where(x > 0, log(where(x > 0, x, 1)), 0)`.
    """
    if x is None or y is None:
        raise ModelError(
            "needs both x and y, because the number of true elements is not known while tracing"
        )
    return elementwise("select", tensor(condition, BOOL), *promote(x, y))


@operation
def clip(
    a: TensorLike,
    a_min: TensorLike | None = None,
    a_max: TensorLike | None = None,
    *,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
) -> Tensor:
    """Limits `a` to the bounds, which may be None. At a bound the gradient for `a` is 1."""
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ModelError("min and max are other names for a_min and a_max; give each bound once")
    low, high = a_min if min is None else min, a_max if max is None else max
    a = tensor(a)
    if low is not None:
        a = where(less(a, low), low, a)
    if high is not None:
        a = where(greater(a, high), high, a)
    return a


@operation
def nan_to_num(
    x: TensorLike, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, by default with zero and the largest finite numbers."""
    x = tensor(x)
    if x.dtype != FLOAT32:
        return x
    above, below = _LARGEST if posinf is None else posinf, -_LARGEST if neginf is None else neginf
    return where(isfinite(x), x, where(x > 0, above, where(x < 0, below, nan)))


@operation
def isclose(a: TensorLike, b: TensorLike, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    """Where `|a - b| <= atol + rtol * |b|`. An infinity is close to itself only."""
    a, b = floating(a), floating(b)
    return ((abs(a - b) <= atol + rtol * abs(b)) & isfinite(b)) | equal(a, b)


def _bitwise(op: str, x1: TensorLike, x2: TensorLike) -> Tensor:
    a, b = promote(x1, x2)
    if a.dtype == FLOAT32:
        raise ModelError("takes bools or integers, not floats; write `(a > 0) & (b > 0)`")
    return elementwise(op, a, b)
