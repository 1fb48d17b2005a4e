"""Pooling and unpooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.nn.windows import Windows
from fedlane._src.ops.arguments import Shape
from fedlane._src.ops.checks import check_index
from fedlane._src.specs import Array
from fedlane._src.torch_models.lowerings.indexing import put
from fedlane._src.torch_models.lowerings.table import (
    along,
    channels_first,
    channels_last,
    lowers,
    per_axis,
)
from fedlane._src.tracing.tensor import Tensor


def _windows(
    x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Windows:
    rank = x.ndim - 2
    sizes, steps, gaps = (per_axis(v, rank) for v in (kernel_size, stride or kernel_size, dilation))
    windows = Windows(sizes, steps, gaps)
    pads = []
    axes = zip(x.shape[1:-1], windows.spans, windows.strides, per_axis(padding, rank), strict=True)
    for size, span, step, pad in axes:
        last_start = -((span - size - 2 * pad) // step) * step
        # A last, partial window counts only if it starts before the padding at the end.
        is_extended = ceil_mode and last_start < size + pad
        pads.append((pad, last_start + span - size - pad if is_extended else pad))
    return windows._replace(pads=tuple(pads))


def _positions_of_maxima(x: Tensor, taps: list[Array]) -> Tensor:
    """Flat positions. `taps` has each axis's coordinates, of shape (windows, window size)."""
    rank, sizes = len(taps), x.shape[1:-1]
    flat: Array = np.zeros((), int)
    inside: Array = np.ones((), bool)
    for axis, (coordinates, size) in enumerate(zip(taps, sizes, strict=True)):
        others = [i for i in range(2 * rank) if i not in (axis, rank + axis)]
        coordinates = np.expand_dims(coordinates, others)
        flat, inside = flat * size + coordinates, inside & (coordinates >= 0) & (coordinates < size)
    counts = flat.shape[:rank]
    flat, inside = (a.reshape(math.prod(counts), -1) for a in (np.where(inside, flat, 0), inside))
    values = ops.take(x.reshape(len(x), -1, x.shape[-1]), flat, 1)
    best = ops.argmax(ops.where(inside[..., None], values, -math.inf), 2)
    return ops.take_along_axis(flat[None], best, 2).reshape(len(x), *counts, -1)


def _max_pool(rank: int) -> Callable[..., Any]:
    def max_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        x = channels_last(input, rank)
        w = _windows(x, kernel_size, stride, padding, dilation, ceil_mode)
        y = nn.max_pool(x, w.sizes, strides=w.strides, padding=w.pads, dilations=w.dilations)
        if not return_indices:
            return channels_first(y, input)
        taps = [
            np.arange(count)[:, None] * step + np.arange(size) * gap - before
            for count, size, step, gap, (before, _) in zip(y.shape[1:-1], *w, strict=True)
        ]
        return channels_first(y, input), channels_first(_positions_of_maxima(x, taps), input)

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def avg_pool(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        x = channels_last(input, rank)
        w = _windows(x, kernel_size, stride, padding, 1, ceil_mode)
        y = nn.avg_pool(x, w.sizes, strides=w.strides, padding=w.pads, count_padding=True)
        divisors = np.ones((), int)
        for axis, (size, step, (pad, _)) in enumerate(
            zip(w.sizes, w.strides, w.pads, strict=True), 1
        ):
            starts, margin = np.arange(y.shape[axis]) * step - pad, pad if count_include_pad else 0
            lengths = np.minimum(starts + size, x.shape[axis] + margin) - np.maximum(
                starts, -margin
            )
            divisors = divisors * along(lengths, axis, x.ndim)
        factors = math.prod(w.sizes) / np.asarray(divisor_override or divisors)
        return channels_first(y if np.all(factors == 1) else y * factors, input)

    return avg_pool


def _output_size(x: Tensor, output_size: Any) -> Shape:
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * (x.ndim - 2)
    return tuple(
        [old if new is None else new for old, new in zip(x.shape[1:-1], sizes, strict=True)]
    )


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def adaptive_avg_pool(input: Tensor, output_size: Any) -> Tensor:
        x = channels_last(input, rank)
        return channels_first(nn.adaptive_avg_pool(x, _output_size(x, output_size)), input)

    return adaptive_avg_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def adaptive_max_pool(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        x = channels_last(input, rank)
        y = nn.adaptive_max_pool(x, _output_size(x, output_size))
        if not return_indices:
            return channels_first(y, input)
        taps = []
        for size, count in zip(x.shape[1:-1], y.shape[1:-1], strict=True):
            steps = np.arange(count)[:, None]
            starts, ends = steps * size // count, -(-(steps + 1) * size // count)
            taps.append(np.minimum(starts + np.arange((ends - starts).max()), ends - 1))
        return channels_first(y, input), channels_first(_positions_of_maxima(x, taps), input)

    return adaptive_max_pool


def _with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: pool(*args, **kwargs | {"return_indices": True})


def _max_unpool(input: Tensor, indices: Tensor, output_size: Any, *geometry: Any) -> Tensor:
    """In 3-D torch also passes strides and pads, but only to check them."""
    planes, size = input.shape[: -len(output_size)], math.prod(output_size)
    starts = np.arange(math.prod(planes)).reshape(planes + (1,) * len(output_size)) * size
    return put(
        ops.zeros((*planes, *output_size)), check_index(indices, size, "index") + starts, input
    )


lowers("max_unpool2d max_unpool3d")(_max_unpool)
for _rank in (1, 2, 3):
    lowers(f"avg_pool{_rank}d")(_avg_pool(_rank))
    lowers(f"{'F.' * (_rank > 1)}adaptive_avg_pool{_rank}d")(_adaptive_avg_pool(_rank))
    lowers(f"max_pool{_rank}d")(_max_pool(_rank))
    for _name, _pool in (("max_pool", _max_pool), ("adaptive_max_pool", _adaptive_max_pool)):
        lowers(f"F.{_name}{_rank}d")(_pool(_rank))
        lowers(f"F.{_name}{_rank}d_with_indices")(_with_indices(_pool(_rank)))
