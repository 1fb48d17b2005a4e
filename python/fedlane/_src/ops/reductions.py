"""Sums, extremes and statistics over axes. `axis=None` means all of them."""

from __future__ import annotations

import builtins
import math
from typing import Any

from fedlane._src.ops.arguments import Ints, Shape, as_axes, splice
from fedlane._src.ops.arithmetic import square
from fedlane._src.ops.autodiff import stop_gradient
from fedlane._src.ops.creation import asarray, ones
from fedlane._src.ops.logic import isfinite, logical_not, where
from fedlane._src.ops.primitives import (
    TensorLike,
    concatenated,
    emit,
    floating,
    numeric,
    reduced,
    reshaped,
    sliced,
    tensor,
)
from fedlane._src.ops.shapes import along_axis, moveaxis
from fedlane._src.ops.transcendental import exp, log
from fedlane._src.specs import BOOL, FLOAT32, INT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def sum(
    a: TensorLike, axis: Ints | None = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """The sum. Bools count as integers."""
    return asarray(_reduce("reduce_sum", numeric(asarray(a, dtype)), axis, keepdims), dtype)


@operation
def mean(
    a: TensorLike, axis: Ints | None = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """The mean, float32 by default."""
    x = floating(asarray(a, dtype))
    return asarray(sum(x, axis, keepdims=keepdims) / _count(x, axis), dtype)


@operation
def var(
    a: TensorLike, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """The variance: squared deviations from the mean, summed and divided by `count - ddof`."""
    x = floating(a)
    squares = sum(square(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return squares / builtins.max(_count(x, axis) - ddof, 0)


@operation
def std(
    a: TensorLike, axis: Ints | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Tensor:
    """The standard deviation. Where it is 0, so is its gradient."""
    return _root(var(a, axis, ddof=ddof, keepdims=keepdims), 2)


@operation
def prod(
    a: TensorLike, axis: Ints | None = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """The product."""
    x = numeric(asarray(a, dtype))
    axes = as_axes(axis, x.shape)
    shape, count = _reduced_shape(x.shape, axes, keepdims), _count(x, axes)
    if count == 0:
        return asarray(ones(shape, x.dtype), dtype)
    # Multiplies halves. Unlike a sum of logarithms, that keeps signs, zeros and their gradients.
    rows = reshaped(moveaxis(x, axes, range(len(axes))), (count, math.prod(shape)))
    while (half := len(rows) // 2) > 0:
        odd_row = sliced(rows, {0: range(2 * half, len(rows))})
        rows = concatenated([rows[:half] * rows[half : 2 * half], odd_row], 0)
    return asarray(reshaped(rows, shape), dtype)


@operation
def max(a: TensorLike, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one. Ties share the gradient."""
    return _extreme("reduce_max", tensor(a), axis, keepdims)


@operation
def min(a: TensorLike, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one. Ties share the gradient."""
    return _extreme("reduce_min", tensor(a), axis, keepdims)


@operation
def any(a: TensorLike, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is non-zero."""
    return sum(tensor(a, BOOL), axis, keepdims=keepdims) > 0


@operation
def all(a: TensorLike, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return sum(logical_not(a), axis, keepdims=keepdims) < 1


@operation
def argmax(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element, or of the first NaN."""
    a = numeric(a)
    x, along = along_axis(a, axis)
    _check_not_empty(a, axis)
    positions = emit("argmax", [x], INT32, splice(x.shape, along), axis=along)
    return reshaped(positions, _reduced_shape(a.shape, as_axes(axis, a.shape), keepdims))


@operation
def argmin(a: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element, or of the first NaN."""
    a = numeric(a)
    # ~ reverses the order of integers too, and cannot overflow.
    return argmax(-a if a.dtype == FLOAT32 else ~a, axis, keepdims=keepdims)


@operation
def cumsum(a: TensorLike, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The running sum along an axis, or along the flattened tensor."""
    x, axis = along_axis(numeric(asarray(a, dtype)), axis)
    return asarray(emit("cumsum", [x], x.dtype, x.shape, axis=axis, reverse=0), dtype)


@operation
def logsumexp(a: TensorLike, axis: Ints | None = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(a)))`, without overflow."""
    x = floating(a)
    if x.size == 0:
        return log(sum(x, axis, keepdims=keepdims))
    peak = max(stop_gradient(x), axis, keepdims=True)
    shift = where(isfinite(peak), peak, 0.0)
    total = sum(exp(x - shift), axis, keepdims=keepdims)
    return log(total) + reshaped(shift, total.shape)


@operation
def norm(
    x: TensorLike, ord: float | str | None = None, axis: Ints | None = None, keepdims: bool = False
) -> Tensor:
    """A vector or matrix norm, as `np.linalg.norm`. Where it is 0, so is its gradient.

    By default, the root of the sum of squares over any axes. Matrix norms that need singular
    values (2, -2 and "nuc") are refused.
    """
    x = floating(x)
    axes = as_axes(axis, x.shape)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return _root(sum(square(x), axes, keepdims=keepdims), 2)
    if len(axes) == 1 and not isinstance(ord, str):
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        sums = sum(abs(x), axes[0] if ord in (1, -1) else axes[1], keepdims=True)
        return (max if ord in (1, math.inf) else min)(sums, axes, keepdims=keepdims)
    raise ModelError(f"ord={ord!r} is not supported over {len(axes)} axes of shape {x.shape}")


def _vector_norm(x: Tensor, order: float, axes: Ints, keepdims: bool) -> Tensor:
    if math.isinf(order):
        return (max if order > 0 else min)(abs(x), axes, keepdims=keepdims)
    if order == 0:
        return floating(sum(tensor(x, BOOL), axes, keepdims=keepdims))
    total = sum(abs(x) ** order, axes, keepdims=keepdims)
    return _root(total, order) if order > 1 else total ** (1 / order)


def _root(x: Tensor, degree: float) -> Tensor:
    """A root whose gradient at 0 is 0, not infinite."""
    is_zero = x == 0
    safe = where(is_zero, 1.0, x)
    return where(is_zero, 0.0, safe ** (1 / degree))


def _reduce(op: str, x: Tensor, axis: Ints | None, keepdims: bool) -> Tensor:
    axes = as_axes(axis, x.shape)
    shape = _reduced_shape(x.shape, axes, keepdims)
    if _count(x, axes) != 1:
        x = reduced(op, x, axes)
    return reshaped(x, shape)


def _extreme(op: str, x: Tensor, axis: Ints | None, keepdims: bool) -> Tensor:
    _check_not_empty(x, axis)
    return tensor(_reduce(op, numeric(x), axis, keepdims), x.dtype)


def _check_not_empty(x: Tensor, axis: Ints | None) -> None:
    if _count(x, axis) == 0:
        raise ModelError(f"shape {x.shape} has no elements to choose from along axis={axis}")


def _count(x: Tensor, axis: Ints | None) -> int:
    return math.prod([x.shape[i] for i in as_axes(axis, x.shape)])


def _reduced_shape(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if i in axes else size for i, size in enumerate(shape)])
    return tuple([size for i, size in enumerate(shape) if i not in axes])
