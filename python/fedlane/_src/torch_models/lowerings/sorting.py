"""Order statistics, which torch returns together with their positions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fedlane import ops
from fedlane._src.specs import FLOAT32
from fedlane._src.torch_models.lowerings.reductions import accumulate
from fedlane._src.torch_models.lowerings.table import along, lowers
from fedlane._src.tracing.tensor import Tensor


def _picked(name: str, x: Tensor, positions: Tensor, dim: int, keepdim: bool = True) -> Any:
    """The gradient goes to the chosen position alone, even in a tie."""
    pair = [ops.take_along_axis(x, positions, dim), positions]
    return getattr(torch.return_types, name)(pair if keepdim else [y.squeeze(dim) for y in pair])


def _extreme(name: str, of_pair: Callable[[Any, Any], Tensor]) -> Callable[..., Any]:
    def extreme(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Tensor):
            return of_pair(input, dim if other is None else other)
        if dim is None:
            return getattr(ops, name)(input)
        positions = getattr(ops, f"arg{name}")(input, dim, keepdims=True)
        return _picked(name, input, positions, dim, keepdim)

    return extreme


# Here a constant scalar must not be taken for an axis.
lowers("max", keeps_scalars=True)(_extreme("max", ops.maximum))
lowers("min", keeps_scalars=True)(_extreme("min", ops.minimum))


@lowers("argsort")
def _argsort(
    input: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Tensor:
    if descending:
        return ops.top_k(input, input.shape[dim], dim)[1]
    return ops.argsort(input, dim)


@lowers("sort")
def _sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    return _picked("sort", input, _argsort(input, dim, descending), dim)


@lowers("topk", takes_sizes=True)
def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    keys = input if largest else -input if input.dtype == FLOAT32 else ~input
    return _picked("topk", input, ops.top_k(keys, k, dim)[1], dim)


def _ranked(name: str, x: Tensor, rank: int, dim: int, keepdim: bool) -> Any:
    return _picked(name, x, ops.take(ops.argsort(x, dim), [rank], dim), dim, keepdim)


@lowers("kthvalue")
def _kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    return _ranked("kthvalue", input, k - 1, dim, keepdim)


@lowers("median")
def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(ops.ravel(input), 0).values
    return _ranked("median", input, (input.shape[dim] - 1) // 2, dim, keepdim)


@lowers("bucketize")
def _bucketize(
    input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    values = ops.expand_dims(input, -1)
    return ops.sum(values >= boundaries if right else values > boundaries, -1)


def _running_extreme(name: str, beats: Callable[[Any, Any], Tensor]) -> Callable[..., Any]:
    def running(input: Tensor, dim: int) -> Any:
        def better(earlier: Tensor, later: Tensor) -> Tensor:
            old, new = (ops.take_along_axis(rows, i, 0) for i in (earlier, later))
            return ops.where(beats(new, old), later, earlier)

        rows = ops.moveaxis(input, dim, 0)
        positions = ops.broadcast_to(along(ops.arange(len(rows)), 0, rows.ndim), rows.shape)
        return _picked(name, input, ops.moveaxis(accumulate(positions, 0, better), 0, dim), dim)

    return running


lowers("cummax")(_running_extreme("cummax", ops.greater_equal))
lowers("cummin")(_running_extreme("cummin", ops.less_equal))
