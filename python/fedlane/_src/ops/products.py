"""Matrix and tensor products."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fedlane._src.ops import layout, reductions
from fedlane._src.ops.arguments import Ints, as_axes, as_int, broadcast_shapes, listed
from fedlane._src.ops.primitives import (
    TensorLike,
    broadcast,
    emit,
    promote,
    reshaped,
    tensor,
    transposed,
)
from fedlane._src.specs import FLOAT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def matmul(x1: TensorLike, x2: TensorLike) -> Tensor:
    """`x1 @ x2`. Leading axes broadcast, and either side may be a vector."""
    a, b = promote(x1, x2)
    if not a.ndim or not b.ndim:
        raise ModelError(f"shapes {listed([a.shape, b.shape])} include a scalar; write `*`")
    inner = max(b.ndim - 2, 0)
    _check_summed_sizes(a, b, [a.ndim - 1], [inner])
    if a.ndim == 1 or b.ndim <= 2:
        return contract(a, b, [a.ndim - 1], [inner])
    try:
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ModelError:
        raise ModelError(
            f"the leading axes of shapes {listed([a.shape, b.shape])} do not broadcast"
        ) from None
    a, b = broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:])
    return contract(a, b, [a.ndim - 1], [b.ndim - 2], range(len(batch)), range(len(batch)))


@operation
def dot(a: TensorLike, b: TensorLike) -> Tensor:
    """Sums over the last axis of `a` and the second to last, or only, axis of `b`."""
    a, b = promote(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


@operation
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The product of every element of `a` with every element of `b`, as a matrix."""
    a, b = promote(a, b)
    return reshaped(a, (a.size, 1)) * reshaped(b, (b.size,))


@operation
def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[Ints] = 2) -> Tensor:
    """Sums over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    a, b = promote(a, b)
    if not isinstance(axes, Sequence):
        count = as_int(axes, "axes")
        if count < 0:
            raise ModelError(f"axes must not be negative, but is {count}")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise ModelError(f"axes must be a number or a pair, but is {axes}")
    summed_a, summed_b = as_axes(axes[0], a.shape), as_axes(axes[1], b.shape)
    _check_summed_sizes(a, b, summed_a, summed_b)
    return contract(a, b, summed_a, summed_b)


def contract(
    a: Tensor,
    b: Tensor,
    summed_a: Sequence[int],
    summed_b: Sequence[int],
    batch_a: Sequence[int] = (),
    batch_b: Sequence[int] = (),
) -> Tensor:
    """Any product of two tensors, as one matmul.

    The result's axes are the batch, then what remains of `a`, then what remains of `b`.
    """
    free_a = [i for i in range(a.ndim) if i not in summed_a and i not in batch_a]
    free_b = [i for i in range(b.ndim) if i not in summed_b and i not in batch_b]
    shape = (*[a.shape[i] for i in (*batch_a, *free_a)], *[b.shape[i] for i in free_b])
    if a.dtype != FLOAT32 or not summed_a:
        left = _grouped(a, batch_a, free_a, summed_a, [])
        right = _grouped(b, batch_b, [], summed_b, free_b)
        # The worker multiplies matrices of floats only, which would round large integers.
        return reshaped(tensor(reductions.sum(left * right, -2), a.dtype), shape)
    left, swap_a = _matrices(a, batch_a, free_a, summed_a)
    right, swap_b = _matrices(b, batch_b, summed_b, free_b)
    sizes = (*left.shape[:-2], left.shape[-1 if swap_a else -2], right.shape[-2 if swap_b else -1])
    product = emit("matmul", [left, right], FLOAT32, sizes, transpose_a=swap_a, transpose_b=swap_b)
    return reshaped(product, shape)


def _matrices(
    x: Tensor, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]
) -> tuple[Tensor, bool]:
    """`x` as matrices, and whether they are the transposes, which is so if that saves a copy."""
    swap = bool(rows and columns) and [*batch, *columns, *rows] == list(range(x.ndim))
    matrices = _grouped(x, batch, *((columns, rows) if swap else (rows, columns)))
    if layout.stored(matrices):
        other_way = transposed(matrices, [*range(len(batch)), len(batch) + 1, len(batch)])
        if not layout.stored(other_way):
            return other_way, not swap
    return matrices, swap


def _grouped(x: Tensor, batch: Sequence[int], *groups: Sequence[int]) -> Tensor:
    """The batch axes, followed by one axis for each group of axes."""
    shape = [x.shape[i] for i in batch] + [math.prod([x.shape[i] for i in g]) for g in groups]
    return reshaped(transposed(x, [i for group in (batch, *groups) for i in group]), tuple(shape))


def _check_summed_sizes(a: Tensor, b: Tensor, axes_a: Sequence[int], axes_b: Sequence[int]) -> None:
    sizes_a, sizes_b = [a.shape[i] for i in axes_a], [b.shape[i] for i in axes_b]
    if sizes_a != sizes_b:
        raise ModelError(
            f"shapes {listed([a.shape, b.shape])} do not fit: the axes to sum over have sizes "
            f"{sizes_a} and {sizes_b}"
        )
