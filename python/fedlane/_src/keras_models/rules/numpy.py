"""`keras.ops.numpy`. The parameters have the names that Keras's backends give them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedlane import ops
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.session import Refusal
from fedlane._src.keras_models.values import graph_dtype
from fedlane._src.ops.checks import check_index
from fedlane._src.ops.primitives import floating, numeric
from fedlane._src.tracing.tensor import Tensor

RULES = Table()

_UNARY = """
    abs arccos arccosh arcsin arcsinh arctan arctanh cos cosh exp exp2 expm1 isfinite isinf isnan
    log log10 log1p log2 logical_not negative ravel reciprocal sign sin sinh sqrt square tan tanh
    trunc
"""
_BINARY = """
    add arctan2 divide dot equal floor_divide greater greater_equal less less_equal logaddexp
    logical_and logical_or logical_xor matmul maximum minimum mod multiply not_equal outer power
    subtract
"""


def unary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x: function(x)


def binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x1, x2: function(x1, x2)


def reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims=keepdims)


def _extreme(function: Callable[..., Tensor], pair: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Any, axis: Any = None, keepdims: bool = False, initial: Any = None) -> Tensor:
        result = function(x, axis, keepdims=keepdims)
        return result if initial is None else pair(result, initial)

    return reduce


def _at_least(rank: int, arrays: Sequence[Any]) -> list[Tensor]:
    return [ops.reshape(x, (1,) * (rank - np.ndim(x)) + np.shape(x)) for x in arrays]


def _keeping_dtype(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dtype=None: function(x, graph_dtype(dtype))


RULES.add(**{name: unary(getattr(ops, name)) for name in _UNARY.split()})
RULES.add(**{name: binary(getattr(ops, name)) for name in _BINARY.split()})
RULES.add(
    **{
        name: reduction(getattr(ops, name))
        for name in ("all", "any", "argmax", "argmin", "mean", "std", "sum", "var")
    }
)
RULES.add(
    absolute=unary(ops.abs),
    amax=reduction(ops.max),
    amin=reduction(ops.min),
    append=lambda x1, x2, axis=None: ops.concatenate([x1, x2], axis),
    argsort=lambda x, axis=-1: ops.argsort(x, axis),
    array=_keeping_dtype(ops.asarray),
    broadcast_to=lambda x, shape: ops.broadcast_to(x, shape),
    ceil=lambda x: ops.ceil(floating(x)),
    clip=lambda x, x_min, x_max: ops.clip(x, x_min, x_max),
    concatenate=lambda xs, axis=0: ops.concatenate(xs, axis),
    copy=unary(ops.asarray),
    count_nonzero=lambda x, axis=None: ops.sum(ops.not_equal(x, 0), axis),
    cumsum=lambda x, axis=None, dtype=None: ops.cumsum(x, axis, graph_dtype(dtype)),
    deg2rad=lambda x: x * (math.pi / 180),
    diagonal=lambda x, offset=0, axis1=0, axis2=1: ops.diagonal(x, offset, axis1, axis2),
    einsum=lambda subscripts, *operands, optimize=True: ops.einsum(subscripts, *operands),
    expand_dims=lambda x, axis: ops.expand_dims(x, axis),
    fabs=lambda x: ops.abs(floating(x)),
    flip=lambda x, axis=None: ops.flip(x, axis),
    fliplr=lambda x: ops.flip(x, 1),
    flipud=lambda x: ops.flip(x, 0),
    floor=lambda x: ops.floor(floating(x)),
    full=lambda shape, fill_value, dtype=None: ops.full(
        shape, fill_value, graph_dtype(dtype or "float32")
    ),
    full_like=lambda x, fill_value, dtype=None: ops.full_like(x, fill_value, graph_dtype(dtype)),
    heaviside=lambda x1, x2: ops.where(ops.equal(x1, 0), x2, floating(ops.greater(x1, 0))),
    hstack=lambda xs: ops.concatenate(_at_least(1, xs), int(np.ndim(xs[0]) > 1)),
    hypot=lambda x1, x2: ops.sqrt(ops.square(x1) + ops.square(x2)),
    inner=lambda x1, x2: ops.tensordot(x1, x2, (-1, -1)),
    isneginf=lambda x: ops.isinf(x) & (x < 0),
    isposinf=lambda x: ops.isinf(x) & (x > 0),
    max=_extreme(ops.max, ops.maximum),
    min=_extreme(ops.min, ops.minimum),
    moveaxis=lambda x, source, destination: ops.moveaxis(x, source, destination),
    nan_to_num=lambda x, nan=0.0, posinf=None, neginf=None: ops.nan_to_num(
        x, nan=nan, posinf=posinf, neginf=neginf
    ),
    ndim=lambda x: np.ndim(x),
    ones_like=_keeping_dtype(ops.ones_like),
    prod=lambda x, axis=None, keepdims=False, dtype=None: ops.prod(
        x, axis, graph_dtype(dtype), keepdims=keepdims
    ),
    ptp=lambda x, axis=None, keepdims=False: (
        ops.max(x, axis, keepdims=keepdims) - ops.min(x, axis, keepdims=keepdims)
    ),
    rad2deg=lambda x: x * (180 / math.pi),
    repeat=lambda x, repeats, axis=None: ops.repeat(x, repeats, axis),
    reshape=lambda x, newshape: ops.reshape(x, newshape),
    roll=lambda x, shift, axis=None: ops.roll(x, shift, axis),
    round=lambda x, decimals=0: ops.round(x, decimals),
    size=lambda x: np.size(x),
    sort=lambda x, axis=-1: ops.sort(x, axis),
    split=lambda x, indices_or_sections, axis=0: ops.split(x, indices_or_sections, axis),
    squeeze=lambda x, axis=None: ops.squeeze(x, axis),
    stack=lambda x, axis=0: ops.stack(x, axis),
    swapaxes=lambda x, axis1, axis2: ops.swapaxes(x, axis1, axis2),
    take=lambda x, indices, axis=None: ops.take(x, indices, axis),
    take_along_axis=lambda x, indices, axis=None: ops.take_along_axis(x, indices, axis),
    tensordot=lambda x1, x2, axes=2: ops.tensordot(x1, x2, axes),
    tile=lambda x, repeats: ops.tile(x, repeats),
    trace=lambda x, offset=0, axis1=0, axis2=1: ops.diagonal(x, offset, axis1, axis2).sum(-1),
    transpose=lambda x, axes=None: ops.transpose(x, axes),
    tril=lambda x, k=0: ops.tril(x, k),
    triu=lambda x, k=0: ops.triu(x, k),
    true_divide=binary(ops.divide),
    vdot=lambda x1, x2: ops.dot(ops.ravel(x1), ops.ravel(x2)),
    vstack=lambda xs: ops.concatenate(_at_least(2, xs), 0),
    zeros_like=_keeping_dtype(ops.zeros_like),
)


@RULES.rule()
def average(x: Any, axis: Any = None, weights: Any = None) -> Tensor:
    if weights is None:
        return ops.mean(x, axis)
    x, weights = floating(x), floating(weights)
    if weights.shape != x.shape:
        shape = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]
        weights = ops.broadcast_to(weights.reshape(shape), x.shape)
    return ops.sum(x * weights, axis) / ops.sum(weights, axis)


@RULES.rule()
def bincount(x: Any, weights: Any = None, minlength: int = 0, sparse: bool = False) -> Tensor:
    """The result cannot grow with the values, so one that needs it to is a DataError."""
    if sparse or not minlength:
        raise Refusal("it needs a minlength, and sparse=False")
    hits = ops.equal(check_index(x, minlength, "bin")[..., None], np.arange(minlength))
    return ops.sum(hits if weights is None else hits * ops.expand_dims(weights, -1), -2)


@RULES.rule()
def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    x = numeric(ops.asarray(x, graph_dtype(dtype)))
    x = x.ravel() if axis is None else ops.moveaxis(x, axis, 0)
    reach = 1
    while reach < len(x):
        x = ops.concatenate([x[:reach], x[reach:] * x[:-reach]])
        reach *= 2
    product: Tensor = x if axis is None else ops.moveaxis(x, 0, axis)
    return product


@RULES.rule()
def diag(x: Tensor, k: int = 0) -> Tensor:
    if x.ndim != 1:
        return ops.diagonal(x, k)
    square = ops.where(np.eye(len(x), dtype=bool), x, ops.zeros_like(x))
    above, below = max(k, 0), max(-k, 0)
    return ops.pad(square, [(below, above), (above, below)])


@RULES.rule()
def diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    a = ops.moveaxis(a, axis, 0)
    for _ in range(n):
        a = a[1:] - a[:-1]
    return ops.moveaxis(a, 0, axis)


@RULES.rule()
def digitize(x: Any, bins: Any) -> Tensor:
    return searchsorted(bins, x, "right")  # type: ignore[no-any-return]


@RULES.rule()
def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    passed = ops.greater if side == "left" else ops.greater_equal
    return ops.sum(passed(ops.expand_dims(values, -1), sorted_sequence), -1)


@RULES.rule()
def divide_no_nan(x1: Any, x2: Any) -> Tensor:
    if not isinstance(x2, Tensor) and np.all(x2):
        return ops.divide(x1, x2)
    is_zero = ops.equal(x2, 0)
    return ops.where(is_zero, 0.0, ops.divide(x1, ops.where(is_zero, 1, x2)))


@RULES.rule()
def isclose(
    x1: Any, x2: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    close = ops.isclose(x1, x2, rtol, atol)
    return close | (ops.isnan(x1) & ops.isnan(x2)) if equal_nan else close


@RULES.rule()
def median(x: Tensor, axis: Any = None, keepdims: bool = False) -> Tensor:
    axes = list(range(x.ndim)) if axis is None else np.ravel(axis).tolist()
    lines = ops.moveaxis(x, axes, list(range(-len(axes), 0)))
    lines = ops.sort(floating(lines).reshape(*lines.shape[: x.ndim - len(axes)], -1))
    count = lines.shape[-1]
    middle = (lines[..., (count - 1) // 2] + lines[..., count // 2]) / 2
    return ops.expand_dims(middle, axes) if keepdims else middle


@RULES.rule()
def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    axes = list(range(len(x)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [np.size(x[axis]) for axis in axes]
    return [
        ops.broadcast_to(ops.reshape(line, [-1 if i == axis else 1 for i in sorted(axes)]), shape)
        for line, axis in zip(x, axes, strict=True)
    ]


@RULES.rule()
def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    fill = constant_values if mode == "constant" else None
    return ops.pad(x, np.asarray(pad_width).tolist(), mode, constant_values=fill)


@RULES.rule()
def rot90(array: Tensor, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        array = ops.swapaxes(ops.flip(array, axes[1]), axes[0], axes[1])
    return array


@RULES.rule()
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = ops.where(condition, choice, default)
    return default


@RULES.rule()
def where(condition: Any, x1: Any = None, x2: Any = None) -> Tensor:
    if x1 is None or x2 is None:
        raise Refusal("with one argument, the result's shape depends on the values")
    return ops.where(condition, x1, x2)
