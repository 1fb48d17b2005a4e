"""Reads and writes a strided view of a traced tensor.

torch describes every view by sizes, strides and an offset. Working from those covers all of its
view functions at once, and collapses any chain of them to one slice and one transpose.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fedlane import ops
from fedlane._src.ops.arguments import Shape
from fedlane._src.ops.primitives import broadcast, emit, gathered, reshaped, sliced, transposed
from fedlane._src.specs import Array
from fedlane._src.torch_models.refusal import Refusal
from fedlane._src.tracing.tensor import Tensor


class Layout(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int


class _Box(NamedTuple):
    """A view as a slice of the reshaped base, whose axes are the view's `axes` in that order."""

    factors: Shape
    ranges: list[range]
    axes: list[int]


def read(base: Tensor, view: Layout) -> Tensor:
    if 0 in view.shape:
        return ops.zeros(view.shape, base.dtype)
    box = _as_box(base.size, view)
    if box is None:
        return gathered(ops.ravel(base), ops.asarray(_positions(view)), 0)
    if box.axes == sorted(box.axes) and _is_whole(box):
        part = base
    else:
        part = sliced(reshaped(base, box.factors), dict(enumerate(box.ranges)))
        part = reshaped(part, tuple([view.shape[axis] for axis in box.axes]))
        part = transposed(part, [box.axes.index(axis) for axis in sorted(box.axes)])
    distinct = tuple([size if axis in box.axes else 1 for axis, size in enumerate(view.shape)])
    return broadcast(reshaped(part, distinct), view.shape)


def write(base: Tensor, view: Layout, value: Tensor) -> Tensor:
    """`base`, with `value` in the place of the view."""
    if value.size == 0:
        return base
    box = _as_box(base.size, view)
    if box is None or math.prod(map(len, box.ranges)) != value.size:
        return _write_by_position(base, view, value)
    others = [axis for axis in range(value.ndim) if axis not in box.axes]
    part = transposed(value, box.axes + others)
    if _is_whole(box):
        return reshaped(part, base.shape)
    placed = emit(
        "unslice",
        [reshaped(part, tuple(map(len, box.ranges)))],
        base.dtype,
        box.factors,
        starts=[positions.start for positions in box.ranges],
        steps=[positions.step for positions in box.ranges],
        shape=box.factors,
    )
    inside = ops.asarray(True)
    for axis, (size, positions) in enumerate(zip(box.factors, box.ranges, strict=True)):
        if len(positions) < size:
            line = np.isin(np.arange(size), positions)
            inside = inside & line.reshape(size, *[1] * (len(box.factors) - axis - 1))
    return reshaped(ops.where(inside, placed, reshaped(base, box.factors)), base.shape)


def _write_by_position(base: Tensor, view: Layout, value: Tensor) -> Tensor:
    sources = np.full(base.size, -1)
    sources[_positions(view).ravel()] = np.arange(value.size)
    if np.count_nonzero(sources >= 0) < value.size:
        raise Refusal("writing to a view whose elements overlap, as those of expand() do")
    spread = gathered(ops.ravel(value), ops.asarray(np.maximum(sources, 0)), 0)
    return reshaped(ops.where(sources >= 0, spread, ops.ravel(base)), base.shape)


def _as_box(total: int, view: Layout) -> _Box | None:
    shape, strides, offset = view
    axes = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    axes.sort(key=lambda axis: -strides[axis])
    extent = sum((shape[axis] - 1) * strides[axis] for axis in axes)
    factors, ranges, block = [], [], total
    for axis in axes:
        unit = math.gcd(block, strides[axis])
        extent -= (shape[axis] - 1) * strides[axis]
        start, offset = divmod(offset, unit)
        if offset + extent >= unit:
            return None
        step = strides[axis] // unit
        factors.append(block // unit)
        ranges.append(range(start, start + shape[axis] * step, step))
        block = unit
    if block > 1:
        factors.append(block)
        ranges.append(range(offset, offset + 1))
    return _Box(tuple(factors), ranges, axes)


def _is_whole(box: _Box) -> bool:
    return tuple(map(len, box.ranges)) == box.factors


def _positions(view: Layout) -> Array:
    positions = np.array(view.offset)
    for size, stride in zip(view.shape, view.strides, strict=True):
        positions = positions[..., None] + stride * np.arange(size)
    return positions
