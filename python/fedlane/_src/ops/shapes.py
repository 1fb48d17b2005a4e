"""Rearranges the elements of one tensor."""

from __future__ import annotations

import math

from fedlane._src.ops.arguments import Ints, as_axes, as_axis, as_int, as_ints, as_sizes
from fedlane._src.ops.primitives import (
    TensorLike,
    broadcast,
    concatenated,
    reshaped,
    sliced,
    tensor,
    transposed,
)
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def reshape(a: TensorLike, shape: Ints) -> Tensor:
    """The same elements, in row-major order, in a new shape. One size may be -1."""
    a, asked = tensor(a), as_ints(shape, "shape")
    sizes = asked
    if asked.count(-1) == 1 and (rest := -math.prod(asked)):
        sizes = tuple([a.size // rest if size == -1 else size for size in asked])
    if math.prod(sizes) != a.size or any(size < 0 for size in sizes):
        raise ModelError(f"cannot turn shape {a.shape} into {asked}")
    return reshaped(a, sizes)


@operation
def ravel(a: TensorLike) -> Tensor:
    """The elements as a vector, in row-major order."""
    a = tensor(a)
    return reshaped(a, (a.size,))


@operation
def expand_dims(a: TensorLike, axis: Ints) -> Tensor:
    """Inserts axes of size 1, which the result has at `axis`."""
    a = tensor(a)
    added = len(as_ints(axis, "axis"))
    axes, sizes = as_axes(axis, a.shape, added), iter(a.shape)
    return reshaped(a, tuple([1 if i in axes else next(sizes) for i in range(a.ndim + added)]))


@operation
def squeeze(a: TensorLike, axis: Ints | None = None) -> Tensor:
    """Drops the given axes, or all that have size 1."""
    a = tensor(a)
    ones = [i for i, size in enumerate(a.shape) if size == 1]
    axes = as_axes(ones if axis is None else axis, a.shape)
    if not set(axes) <= set(ones):
        raise ModelError(f"axis {axis} of shape {a.shape} does not have size 1")
    return reshaped(a, tuple([size for i, size in enumerate(a.shape) if i not in axes]))


@operation
def transpose(a: TensorLike, axes: Ints | None = None) -> Tensor:
    """Puts the axes in the given order, or reverses them."""
    a = tensor(a)
    permutation = range(a.ndim)[::-1] if axes is None else as_axes(axes, a.shape)
    if len(permutation) != a.ndim:
        raise ModelError(f"{axes} does not list every axis of shape {a.shape}")
    return transposed(a, permutation)


@operation
def swapaxes(a: TensorLike, axis1: int, axis2: int) -> Tensor:
    """Exchanges two axes."""
    a = tensor(a)
    i, j = as_axis(axis1, a.shape), as_axis(axis2, a.shape)
    return transposed(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@operation
def moveaxis(a: TensorLike, source: Ints, destination: Ints) -> Tensor:
    """Moves axes to new positions. The others keep their order."""
    a = tensor(a)
    sources, destinations = as_axes(source, a.shape), as_axes(destination, a.shape)
    if len(sources) != len(destinations):
        raise ModelError(f"source {source} and destination {destination} differ in length")
    placed = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transposed(a, [placed[i] if i in placed else next(others) for i in range(a.ndim)])


@operation
def broadcast_to(array: TensorLike, shape: Ints) -> Tensor:
    """Repeats `array` along new axes and axes of size 1, to fill `shape`."""
    return broadcast(tensor(array), as_sizes(shape))


@operation
def flip(m: TensorLike, axis: Ints | None = None) -> Tensor:
    """Reverses the order along the given axes, or all."""
    m = tensor(m)
    return sliced(m, {i: range(m.shape[i])[::-1] for i in as_axes(axis, m.shape)})


@operation
def roll(a: TensorLike, shift: Ints, axis: Ints | None = None) -> Tensor:
    """Shifts elements along axes, or along the flattened tensor, with wrap-around."""
    a, shifts = tensor(a), as_ints(shift, "shift")
    if axis is None:
        return reshaped(roll(ravel(a), shifts, 0), a.shape)
    axes = tuple([as_axis(item, a.shape) for item in as_ints(axis, "axis")])
    if len(shifts) == 1:
        shifts *= len(axes)
    if len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise ModelError(f"shift {shift} and axis {axis} differ in length")
    for distance, i in zip(shifts, axes, strict=True):
        positions = range(a.shape[i])
        cut = -distance % max(len(positions), 1)
        a = concatenated([sliced(a, {i: positions[cut:]}), sliced(a, {i: positions[:cut]})], i)
    return a


@operation
def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The diagonals of two axes, as the result's last axis. A positive offset looks above."""
    matrices, offset = moveaxis(a, (axis1, axis2), (-2, -1)), as_int(offset, "offset")
    *batch, rows, columns = matrices.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    positions = range(row * columns + column, rows * columns, columns + 1)[:count]
    return sliced(reshaped(matrices, (*batch, rows * columns)), {len(batch): positions})


def along_axis(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Applies NumPy's rule that no axis means the flattened tensor."""
    return (ravel(a), 0) if axis is None else (a, as_axis(axis, a.shape))
