"""Sums, statistics and norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src.ops.arguments import as_axes, as_axis
from fedlane._src.torch_models.lowerings.table import cast, lowers
from fedlane._src.torch_models.refusal import refuse_unless
from fedlane._src.tracing.tensor import Tensor


def axes_of(input: Tensor, dim: Any) -> Any:
    """In torch an empty list means all axes, and a scalar has an axis 0."""
    return None if dim in ((), []) or input.ndim == 0 else dim


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        input: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Tensor:
        return function(cast(input, dtype), axes_of(input, dim), keepdims=keepdim)

    return reduce


def _nansum(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return ops.sum(ops.where(ops.isnan(x), 0, x), axis, keepdims=keepdims)


def _count_nonzero(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return ops.sum(x != 0, axis, keepdims=keepdims)


def _nanmean(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return _nansum(x, axis, keepdims) / _count_nonzero(~ops.isnan(x), axis, keepdims)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "all": ops.all,
    "amax": ops.max,
    "amin": ops.min,
    "any": ops.any,
    "argmax": ops.argmax,
    "argmin": ops.argmin,
    "count_nonzero": _count_nonzero,
    "logsumexp special_logsumexp": ops.logsumexp,
    "mean": ops.mean,
    "nanmean": _nanmean,
    "nansum": _nansum,
    "prod": ops.prod,
    "sum": ops.sum,
}
for _names, _function in _REDUCTIONS.items():
    lowers(_names)(_reduction(_function))


def _spread(function: Callable[..., Tensor], with_mean: bool) -> Callable[..., Any]:
    def spread(
        input: Tensor,
        dim: Any = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        axes, lost = axes_of(input, dim), int(unbiased) if correction is None else correction
        result = function(input, axes, ddof=lost, keepdims=keepdim)
        return (result, ops.mean(input, axes, keepdims=keepdim)) if with_mean else result

    return spread


for _name, _function in (("var", ops.var), ("std", ops.std)):
    lowers(_name)(_spread(_function, with_mean=False))
    lowers(f"{_name}_mean")(_spread(_function, with_mean=True))


@lowers("cumsum")
def _cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return ops.cumsum(cast(input, dtype), dim)


def accumulate(x: Tensor, dim: int, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combines each element with all before it, in passes of doubling reach."""
    rows, reach = ops.moveaxis(x, dim, 0), 1
    while reach < len(rows):
        rows = ops.concatenate([rows[:reach], combine(rows[:-reach], rows[reach:])])
        reach *= 2
    return ops.moveaxis(rows, 0, dim)


@lowers("cumprod")
def _cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    return accumulate(cast(input, dtype) * 1, dim, ops.multiply)


@lowers("logcumsumexp")
def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return accumulate(input, dim, ops.logaddexp)


@lowers("diff")
def _diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    parts = [part for part in (prepend, input, append) if part is not None]
    x, before = ops.concatenate(parts, dim), (slice(None),) * as_axis(dim, input.shape)
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later ^ earlier if x.dtype == np.bool_ else later - earlier
    return x


@lowers("trace")
def _trace(input: Tensor) -> Tensor:
    return ops.sum(ops.diagonal(input))


@lowers("linalg_vector_norm")
def vector_norm(
    input: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = cast(input, dtype)
    axes = as_axes(axes_of(x, dim), x.shape)
    if ord == 2:
        return ops.norm(x, None, axes, keepdim)
    lines = ops.moveaxis(x, axes, range(-len(axes), 0))
    kept = lines.shape[: x.ndim - len(axes)]
    norms = ops.norm(lines.reshape(*kept, math.prod(lines.shape[len(kept) :])), ord, -1)
    return ops.expand_dims(norms, axes) if keepdim else norms


@lowers("linalg_norm")
def _linalg_norm(
    input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    is_matrix = len(as_axes(dim, input.shape)) == 2
    refuse_unless(not is_matrix or ord not in (2, -2, "nuc"), f"of a matrix with {ord=}")
    return ops.norm(cast(input, dtype), ord, dim, keepdim)


@lowers("linalg_matrix_norm")
def _matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    return _linalg_norm(input, ord, dim, keepdim, dtype=dtype)


@lowers("norm_except_dim")
def _norm_except_dim(v: Tensor, pow: float = 2, dim: int = 0) -> Tensor:
    if dim == -1:
        return vector_norm(v, pow)
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    return vector_norm(v, pow, others, keepdim=True) if others else abs(v)


@lowers("_weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / _norm_except_dim(v, 2, dim))


@lowers("dist")
def _dist(input: Tensor, other: Any, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


@lowers("cdist")
def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@lowers("pdist")
def _pdist(input: Tensor, p: float = 2.0) -> Tensor:
    first, second = np.triu_indices(len(input), 1)
    return vector_norm(input[first] - input[second], p, -1)


@lowers("pairwise_distance")
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


@lowers("cosine_similarity")
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = np.broadcast_shapes(x1.shape, x2.shape)
    a, b = (ops.broadcast_to(x, shape) for x in (x1, x2))
    a, b = (x / ops.clip(vector_norm(x, 2, dim, keepdim=True), eps) for x in (a, b))
    return ops.sum(a * b, dim)
