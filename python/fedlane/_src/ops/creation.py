"""Makes tensors, converts them, and masks them by position."""

from __future__ import annotations

from typing import Any

import numpy as np

from fedlane._src.ops.arguments import Ints, as_axis, as_int, as_sizes
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.logic import equal, where
from fedlane._src.ops.primitives import TensorLike, broadcast, operand, reshaped, tensor
from fedlane._src.ops.shapes import expand_dims
from fedlane._src.tracing import dtypes
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def asarray(a: TensorLike, dtype: Any = None) -> Tensor:
    """A tensor from an array, a number, or nested lists of those and of tensors."""
    return tensor(a, None if dtype is None else dtypes.narrow(dtype))


@operation
def astype(x: TensorLike, dtype: Any) -> Tensor:
    """Converts `x`. Every float dtype means float32, and every integer dtype int32."""
    return tensor(x, dtypes.narrow(dtype))


@operation
def cast(x: TensorLike, dtype: Any) -> Tensor:
    """TensorFlow's and Keras's name for `astype`."""
    return astype(x, dtype)


@operation
def full(shape: Ints, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    """A tensor filled with one value, which may be traced."""
    return broadcast(asarray(fill_value, dtype), as_sizes(shape))


@operation
def zeros(shape: Ints, dtype: Any = None) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(shape, 0.0, dtype)


@operation
def ones(shape: Ints, dtype: Any = None) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(shape, 1.0, dtype)


@operation
def full_like(a: TensorLike, fill_value: TensorLike, dtype: Any = None) -> Tensor:
    """One value, in the shape and by default the dtype of `a`."""
    like = operand(a)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype)


@operation
def zeros_like(a: TensorLike, dtype: Any = None) -> Tensor:
    """Zeros, in the shape and by default the dtype of `a`."""
    return full_like(a, 0, dtype)


@operation
def ones_like(a: TensorLike, dtype: Any = None) -> Tensor:
    """Ones, in the shape and by default the dtype of `a`."""
    return full_like(a, 1, dtype)


@operation
def arange(start: float, stop: float | None = None, step: float = 1, dtype: Any = None) -> Tensor:
    """Evenly spaced values from `start`, or 0, up to but without `stop`. None may be traced."""
    if any(isinstance(bound, Tensor) for bound in (start, stop, step)):
        raise ModelError("its size must be known while tracing; write `start + arange(count)`")
    if step == 0:
        raise ModelError("step must not be 0")
    return asarray(
        np.arange(0, start, step) if stop is None else np.arange(start, stop, step), dtype
    )


@operation
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """An N by M matrix with ones on its k-th diagonal, float32 by default."""
    rows, columns = _diagonal_grid(as_sizes((N, N if M is None else M)), k)
    return astype(equal(rows, columns), float if dtype is None else dtype)


@operation
def tril(m: TensorLike, k: int = 0) -> Tensor:
    """Zeroes what lies above the k-th diagonal of the last two axes."""
    m = tensor(m)
    rows, columns = _diagonal_grid(m.shape, k)
    return where(columns <= rows, m, tensor(0, m.dtype))


@operation
def triu(m: TensorLike, k: int = 0) -> Tensor:
    """Zeroes what lies below the k-th diagonal of the last two axes."""
    m = tensor(m)
    rows, columns = _diagonal_grid(m.shape, k)
    return where(columns >= rows, m, tensor(0, m.dtype))


@operation
def one_hot(indices: TensorLike, num_classes: int, axis: int = -1, dtype: Any = None) -> Tensor:
    """Adds an axis with a 1 at each index, float32 by default.

    An index that is not a whole number in [0, num_classes) is a DataError.
    """
    (count,) = as_sizes([num_classes], "num_classes")
    x = check_index(indices, count, "class")
    axis = as_axis(axis, x.shape, added=1)
    classes = reshaped(arange(count), (count,) + (1,) * (x.ndim - axis))
    return astype(equal(expand_dims(x, axis), classes), float if dtype is None else dtype)


def _diagonal_grid(shape: tuple[int, ...], k: int) -> tuple[Tensor, Tensor]:
    """A column and a row that are equal on the k-th diagonal. Neither is as large as a mask."""
    if not shape:
        raise ModelError("needs at least one axis, but got shape ()")
    rows, columns = shape[-2:] if len(shape) > 1 else shape * 2
    return tensor(np.arange(rows)[:, None] + as_int(k, "k")), arange(columns)
