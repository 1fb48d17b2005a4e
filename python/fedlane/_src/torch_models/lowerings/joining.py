"""Functions that copy elements to new places."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src.ops.arguments import as_axis, with_rank
from fedlane._src.ops.primitives import known, sliced
from fedlane._src.torch_models.lowerings.table import along, lower_unary, lowers, sizes_of
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.torch_models.stand_ins import SHAPED_BY_VALUES
from fedlane._src.tracing.tensor import Tensor

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}

lower_unary(
    {
        "fliplr": lambda x: ops.flip(x, 1),
        "flipud": lambda x: ops.flip(x, 0),
        "__reversed__": lambda x: ops.flip(x, 0),
    }
)


@lowers("cat concat concatenate")
def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor:
    # torch lets an empty vector stand for no tensor at all.
    return ops.concatenate([x for x in tensors if x.shape != (0,)] or tensors, dim)


@lowers("stack")
def _stack(tensors: list[Any], dim: int = 0) -> Tensor:
    return ops.stack(tensors, dim)


def _with_rank(x: Any, rank: int) -> Tensor:
    x = ops.asarray(x)
    return ops.reshape(x, with_rank(x.shape, rank))


@lowers("hstack")
def _hstack(tensors: list[Any]) -> Tensor:
    parts = [_with_rank(x, 1) for x in tensors]
    return ops.concatenate(parts, min(parts[0].ndim - 1, 1))


@lowers("vstack row_stack")
def _vstack(tensors: list[Any]) -> Tensor:
    return ops.concatenate([_with_rank(x, 2) for x in tensors], 0)


@lowers("column_stack")
def _column_stack(tensors: list[Tensor]) -> Tensor:
    return ops.concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in tensors], 1)


@lowers("repeat tile", takes_sizes=True)
def _repeat(input: Tensor, *counts: Any, repeats: Any = None, dims: Any = None) -> Tensor:
    return ops.tile(input, sizes_of(counts, repeats or dims))


@lowers("repeat_interleave")
def _repeat_interleave(
    input: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    counts: Any = known(repeats)
    refuse_unless(not isinstance(counts, Tensor), SHAPED_BY_VALUES)
    return ops.repeat(input, counts, dim)


@lowers("flip")
def _flip(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    return ops.flip(input, sizes_of(axes, dims))


@lowers("roll", takes_sizes=True)
def _roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    return ops.roll(input, shifts, dims)


@lowers("rot90")
def _rot90(input: Tensor, k: int = 1, dims: Any = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        input = ops.swapaxes(ops.flip(input, dims[1]), *dims)
    return input


@lowers("tril")
def _tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return ops.tril(input, diagonal)


@lowers("triu")
def _triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return ops.triu(input, diagonal)


@lowers("diag_embed")
def _diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    rows = ops.pad(input, [(0, 0)] * (input.ndim - 1) + [(max(-offset, 0), max(offset, 0))])
    on_diagonal = ops.eye(rows.shape[-1], k=offset, dtype=bool)
    matrices = ops.where(on_diagonal, rows[..., None], ops.zeros((), input.dtype))
    return ops.moveaxis(matrices, (-2, -1), (dim1, dim2))


@lowers("diag")
def _diag(input: Tensor, diagonal: int = 0) -> Tensor:
    return _diag_embed(input, diagonal) if input.ndim == 1 else ops.diagonal(input, diagonal)


@lowers("fill_diagonal")
def _fill_diagonal(input: Tensor, fill_value: Any) -> Tensor:
    refuse_unless(input.ndim == 2, "of more than two axes")
    on_diagonal = ops.eye(len(input), input.shape[1], dtype=bool)
    return ops.where(on_diagonal, ops.astype(fill_value, input.dtype), input)


@lowers("pad", takes_sizes=True)
def _pad(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Tensor:
    pairs = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[
        ::-1
    ]
    widths = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "constant":
        padded = ops.pad(input, widths, constant_values=value)
    else:
        refuse_unless(mode in _PAD_MODES, f"with {mode=}")
        refuse_unless(mode != "circular" or widths == pairs, "with negative circular padding")
        padded = ops.pad(input, widths, _PAD_MODES[mode])
    kept = {
        axis: range(max(-before, 0), padded.shape[axis] + min(after, 0))
        for axis, (before, after) in enumerate(pairs)
    }
    return sliced(padded, kept)


@lowers("pixel_shuffle")
def _pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = input.shape, upscale_factor
    blocks = input.reshape(math.prod(batch), channels // r**2, r, r, height, width)
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(*batch, -1, height * r, width * r)


@lowers("pixel_unshuffle")
def _pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    (*batch, channels, height, width), r = input.shape, downscale_factor
    blocks = input.reshape(math.prod(batch), channels, height // r, r, width // r, r)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(*batch, -1, height // r, width // r)


@lowers("channel_shuffle")
def _channel_shuffle(input: Tensor, groups: int) -> Tensor:
    grouped = input.reshape(len(input), groups, -1, *input.shape[2:])
    return grouped.swapaxes(1, 2).reshape(input.shape)


@lowers("index_fill")
def _index_fill(input: Tensor, dim: int, index: Any, value: Any) -> Tensor:
    axis = as_axis(dim, input.shape)
    positions = ops.take(np.arange(input.shape[axis]), ops.ravel(index))
    chosen = ops.any(positions[:, None] == np.arange(input.shape[axis]), 0)
    return ops.where(along(chosen, axis, input.ndim), ops.astype(value, input.dtype), input)


@lowers("masked_scatter")
def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = ops.broadcast_to(mask, input.shape)
    ranks = ops.maximum(ops.cumsum(chosen) - 1, 0).reshape(input.shape)
    return ops.where(chosen, ops.take(source, ranks), input)
