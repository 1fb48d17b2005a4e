"""Pooling of inputs (batch, *spatial, channels), over any number of spatial axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from fedlane._src.nn.windows import Padding, Windows, images, per_axis, windows_of
from fedlane._src.ops.arguments import Ints, Shape
from fedlane._src.ops.joining import pad
from fedlane._src.ops.primitives import TensorLike, elementwise, emit, gathered, tensor
from fedlane._src.ops.reductions import mean
from fedlane._src.specs import FLOAT32, INT32, Array
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane._src.tracing.trace import current_trace
from fedlane.errors import ModelError


@operation
def max_pool(
    x: TensorLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    dilations: Ints = 1,
) -> Tensor:
    """The largest element of each window. Among equals, the first takes the gradient.

    `strides` is the window by default. `padding` is that of `conv`, and adds -inf.
    """
    x = images(x)
    windows = windows_of(x, window, window if strides is None else strides, dilations)
    windows = windows.padded(padding, x)
    # A window of nothing but padding must stay -inf, which a ReLU after it would change.
    return _max_pooled(x, windows, reorders=not any(map(any, windows.pads)))


def _max_pooled(x: Tensor, windows: Windows, reorders: bool) -> Tensor:
    """Pools before a ReLU and a bias, which keep the order of values: they then have less to do."""
    node = current_trace().node(x)
    if reorders and node is not None and node.op == "relu":
        return elementwise("relu", _max_pooled(node.inputs[0], windows, reorders))
    if reorders and node is not None and node.op == "add":
        source, bias = node.inputs
        if source.shape == x.shape and math.prod(bias.shape[:-1]) == 1:
            return elementwise("add", _max_pooled(source, windows, reorders=False), bias)
    shape = _pooled_shape(x, windows)
    types = [(FLOAT32, shape), (INT32, shape)]
    return current_trace().add("max_pool", [x], types, windows.attributes())[0]


@operation
def avg_pool(
    x: TensorLike,
    window: Ints,
    *,
    strides: Ints | None = None,
    padding: Padding = "valid",
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window.

    `strides` is the window by default. `padding` is that of `conv`; its zeros take part in the
    mean only with `count_padding`.
    """
    x = images(x)
    windows = windows_of(x, window, window if strides is None else strides, 1).padded(padding, x)
    sums = _sums(x, windows)
    if count_padding or not any(map(any, windows.pads)):
        return sums / float(math.prod(windows.sizes))
    lengths = []
    for axis, (size, stride) in enumerate(zip(windows.sizes, windows.strides, strict=True)):
        starts = np.arange(sums.shape[axis + 1]) * stride - windows.pads[axis][0]
        lengths.append(np.minimum(starts + size, x.shape[axis + 1]) - np.maximum(starts, 0))
        if lengths[-1].min() < 1:
            raise ModelError(f"with padding {padding}, a window of {window} holds only padding")
    return sums / _volumes(lengths)


@operation
def adaptive_avg_pool(x: TensorLike, size: Ints) -> Tensor:
    """The means of the windows that give spatial axes of `size`.

    As in torch, window `i` of `n` runs from `floor(i * length / n)` to
    `ceil((i + 1) * length / n)`.
    """
    x = images(x)
    bounds = _adaptive_bounds(x, size)
    if all(len(starts) == 1 for starts, _ in bounds):
        return mean(x, range(1, x.ndim - 1), keepdims=True)
    x, windows = _side_by_side(x, bounds, fill_with_zeros=True)
    return _sums(x, windows) / _volumes([ends - starts for starts, ends in bounds])


@operation
def adaptive_max_pool(x: TensorLike, size: Ints) -> Tensor:
    """The largest elements of the windows of `adaptive_avg_pool`."""
    x = images(x)
    x, windows = _side_by_side(x, _adaptive_bounds(x, size), fill_with_zeros=False)
    return max_pool(x, windows.sizes)


def _pooled_shape(x: Tensor, windows: Windows) -> Shape:
    return (len(x), *windows.counts(x), x.shape[-1])


def _sums(x: Tensor, windows: Windows) -> Tensor:
    return emit("sum_pool", [x], FLOAT32, _pooled_shape(x, windows), **windows.attributes())


def _volumes(lengths: Sequence[Array]) -> Array:
    """The number of elements in each window, from the windows' lengths along each axis."""
    volumes: Array = functools.reduce(np.multiply.outer, lengths)
    return volumes[..., None].astype(FLOAT32)


def _adaptive_bounds(x: Tensor, size: Ints) -> list[tuple[Array, Array]]:
    """For each spatial axis, where its windows start and end."""
    if 0 in x.shape[1:-1]:
        raise ModelError(f"an input of shape {x.shape} has nothing to pool")
    return [
        (np.arange(n) * length // n, -(np.arange(1, n + 1) * -length // n))
        for n, length in zip(per_axis(size, x, "size"), x.shape[1:-1], strict=True)
    ]


def _side_by_side(
    x: Tensor, bounds: Sequence[tuple[Array, Array]], fill_with_zeros: bool
) -> tuple[Tensor, Windows]:
    """Copies windows that overlap or differ in length into ones that do neither.

    A short window is filled up with zeros, or else with its last element.
    """
    sizes = [int((ends - starts).max()) for starts, ends in bounds]
    for axis, ((starts, ends), size) in enumerate(zip(bounds, sizes, strict=True), 1):
        length = x.shape[axis]
        if length % len(starts) == 0:
            continue
        positions, last = starts[:, None] + np.arange(size), ends[:, None] - 1
        positions = np.where(positions <= last, positions, length if fill_with_zeros else last)
        if positions.max() == length:
            x = pad(x, [(0, int(i == axis)) for i in range(x.ndim)])
        x = gathered(x, tensor(positions.ravel()), axis)
    return x, windows_of(x, sizes, sizes, 1).padded("valid", x)
