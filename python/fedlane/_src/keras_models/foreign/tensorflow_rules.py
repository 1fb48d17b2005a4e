"""TensorFlow's functions, by their path after `tf.`, written with `fl.ops` and `fl.nn`.

A rule takes the first parameters of its function, in their order and without `name`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models.foreign import tensorflow_images
from fedlane._src.keras_models.routing import Rule, Table
from fedlane._src.keras_models.rules import core, image, math, numpy, random, training, windows
from fedlane._src.keras_models.rules import nn as keras_nn
from fedlane._src.keras_models.session import Refusal
from fedlane._src.keras_models.values import backend, graph_dtype
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

RULES = Table(tensorflow_images.RULES)

_UNARY = """
    abs ceil cos cosh erf exp expm1 floor log log1p logical_not negative reciprocal round rsqrt
    sigmoid sign sin sinh sqrt square tan tanh
"""
_BINARY = """
    add divide equal greater greater_equal less less_equal logical_and logical_or logical_xor
    maximum minimum multiply not_equal subtract
"""
_RENAMED_UNARY = {
    **{f"math.a{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{f"math.is_{name}": f"is{name}" for name in ("finite", "inf", "nan")},
    "identity": "asarray",
    "stop_gradient": "stop_gradient",
}
_RENAMED_BINARY = {
    "__operators__.add": "add",
    "__operators__.eq": "equal",
    "__operators__.ne": "not_equal",
    "broadcast_to": "broadcast_to",
    "expand_dims": "expand_dims",
    "math.atan2": "arctan2",
    "math.floordiv": "floor_divide",
    "math.floormod": "mod",
    "math.pow": "power",
    "math.truediv": "divide",
    "reshape": "reshape",
    "reverse": "flip",
    "stack": "stack",
    "concat": "concatenate",
    "tile": "tile",
    "transpose": "transpose",
}
_REDUCTIONS = {
    **{name: name for name in ("all", "any", "logsumexp", "max", "mean", "min", "prod", "std")},
    "sum": "sum",
    "variance": "var",
}
_ACTIVATIONS = "elu relu relu6 selu softplus softsign"


def _add(rules: dict[str, Callable[..., Any]]) -> None:
    RULES.add(**rules)


def _constant(value: Any, dtype: Any) -> Any:
    return backend().keras.ops.convert_to_tensor(np.array(value), dtype or "int32")


def _last_axis(axis: int | None) -> int:
    return -1 if axis is None else axis


_add({f"math.{name}": numpy.unary(getattr(ops, name)) for name in _UNARY.split()})
_add({f"math.{name}": numpy.binary(getattr(ops, name)) for name in _BINARY.split()})
_add({name: numpy.unary(getattr(ops, own)) for name, own in _RENAMED_UNARY.items()})
_add({name: numpy.binary(getattr(ops, own)) for name, own in _RENAMED_BINARY.items()})
_add({f"math.reduce_{n}": numpy.reduction(getattr(ops, own)) for n, own in _REDUCTIONS.items()})
_add({f"nn.{name}": numpy.unary(keras_nn.RULES[name].function) for name in _ACTIVATIONS.split()})
_add(
    {
        "__operators__.getitem": lambda x, key: ops.asarray(x)[key],
        "argsort": lambda x, axis, direction, stable: ops.argsort(
            x if direction == "ASCENDING" else -x, axis
        ),
        "clip_by_value": lambda x, low, high: ops.clip(x, low, high),
        "einsum": lambda equation, inputs, options: ops.einsum(equation, *inputs),
        "fill": lambda shape, value: ops.full(shape, value),
        "image.flip_left_right": lambda x: ops.flip(x, -2),
        "image.flip_up_down": lambda x: ops.flip(x, -3),
        "linalg.diag": lambda x: ops.where(np.eye(x.shape[-1], dtype=bool), x[..., None], 0),
        "linalg.diag_part": lambda x: ops.diagonal(x, 0, -2, -1),
        "linalg.matrix_transpose": lambda x: x.mT,
        "linalg.matvec": lambda a, b: ops.matmul(a, ops.expand_dims(b, -1))[..., 0],
        "linalg.trace": lambda x: ops.diagonal(x, 0, -2, -1).sum(-1),
        "math.add_n": lambda inputs: sum(inputs[1:], ops.asarray(inputs[0])),
        "math.argmax": lambda x, axis, dtype: ops.argmax(x, axis or 0),
        "math.argmin": lambda x, axis, dtype: ops.argmin(x, axis or 0),
        "math.count_nonzero": lambda x, axis, keepdims, dtype: ops.sum(
            x != 0, axis, graph_dtype(dtype), keepdims=bool(keepdims)
        ),
        "math.divide_no_nan": numpy.divide_no_nan,
        "math.log_sigmoid": numpy.unary(nn.log_sigmoid),
        "math.scalar_mul": lambda scalar, x: ops.multiply(scalar, x),
        "math.squared_difference": lambda a, b: ops.square(ops.subtract(a, b)),
        "math.unsorted_segment_sum": lambda x, ids, count: training.segment_sum(x, ids, count),
        "nn.batch_normalization": lambda x, mean, variance, offset, scale, epsilon: (
            ops.subtract(x, mean) * ops.rsqrt(variance + epsilon) * (1 if scale is None else scale)
            + (0 if offset is None else offset)
        ),
        "nn.bias_add": lambda x, bias, data_format: ops.add(
            x, ops.reshape(bias, (-1,) + (1,) * (np.ndim(x) - 2) * _is_first(data_format))
        ),
        "nn.dropout": lambda x, rate, noise_shape, seed: random.dropout(x, rate, noise_shape),
        "nn.embedding_lookup": lambda table, ids: ops.take(table, ids, 0),
        "nn.gelu": lambda x, approximate: nn.gelu(x, approximate),
        "nn.l2_loss": lambda x: ops.sum(x * x) / 2,
        "nn.leaky_relu": lambda x, alpha: nn.leaky_relu(x, alpha),
        "nn.log_softmax": lambda x, axis: ops.log_softmax(x, _last_axis(axis)),
        "nn.moments": lambda x, axes, shift, keepdims: keras_nn.moments(x, axes, keepdims),
        "nn.sigmoid_cross_entropy_with_logits": lambda y, x: nn.sigmoid_cross_entropy(x, y),
        "nn.silu": lambda x, beta: x * ops.sigmoid(beta * x),
        "nn.softmax": lambda x, axis: ops.softmax(x, _last_axis(axis)),
        "nn.softmax_cross_entropy_with_logits": lambda y, x, axis: nn.softmax_cross_entropy(
            x, y, axis
        ),
        "nn.sparse_softmax_cross_entropy_with_logits": lambda y, x: nn.sparse_softmax_cross_entropy(
            x, y
        ),
        "nn.weighted_cross_entropy_with_logits": lambda y, x, weight: (
            -(nn.log_sigmoid(x) * y * weight + nn.log_sigmoid(-x) * (1 - y))
        ),
        "ones_like": lambda x, dtype: ops.ones_like(x, graph_dtype(dtype)),
        "random.categorical": lambda x, count, dtype, seed: random.categorical(x, count),
        "random.normal": lambda shape, mean, stddev, dtype, seed: random.normal(
            shape, mean, stddev
        ),
        "random.shuffle": lambda x, seed: random.shuffle(x),
        "random.truncated_normal": lambda shape, mean, stddev, dtype, seed: random.truncated_normal(
            shape, mean, stddev
        ),
        "rank": lambda x: _constant(np.ndim(x), None),
        "repeat": lambda x, repeats, axis: ops.repeat(x, repeats, axis),
        "roll": lambda x, shift, axis: ops.roll(x, shift, axis),
        "shape": lambda x, dtype: _constant(np.shape(x), dtype),
        "size": lambda x, dtype: _constant(np.size(x), dtype),
        "slice": core.slice_,
        "sort": lambda x, axis, direction: (
            ops.sort(x, axis) if direction == "ASCENDING" else -ops.sort(-x, axis)
        ),
        "squeeze": lambda x, axis: ops.squeeze(x, axis),
        "tensordot": lambda a, b, axes: ops.tensordot(a, b, axes),
        "unstack": core.unstack,
        "where": numpy.where,
        "zeros_like": lambda x, dtype: ops.zeros_like(x, graph_dtype(dtype)),
    }
)
RULES.update(
    cast=Rule(lambda x, dtype: core.convert(x, dtype), raw=True),
    convert_to_tensor=Rule(lambda x, dtype, hint: core.convert(x, dtype), raw=True),
    cond=Rule(core.cond, raw=True),
)


def _is_first(data_format: str | None) -> bool:
    return (data_format or "").startswith("NC")


@RULES.rule()
def ensure_shape(x: Tensor, shape: Sequence[int | None]) -> Tensor:
    if len(shape) != x.ndim or any(m not in (None, n) for m, n in zip(shape, x.shape, strict=True)):
        raise ModelError(f"a tensor of shape {x.shape} is declared to have shape {shape}")
    return x


@RULES.rule()
def matmul(a: Any, b: Any, flip_a: bool, flip_b: bool, adjoint_a: bool, adjoint_b: bool) -> Tensor:
    a, b = ops.asarray(a), ops.asarray(b)
    return ops.matmul(a.mT if flip_a or adjoint_a else a, b.mT if flip_b or adjoint_b else b)


@RULES.rule()
def split(x: Tensor, parts: Any, axis: int, num: Any) -> Any:
    if np.ndim(parts):
        sizes = np.array(parts)
        sizes[sizes == -1] = x.shape[axis] - sizes.sum() - 1
        parts = np.cumsum(sizes)[:-1]
    return ops.split(x, np.asarray(parts).tolist(), axis)


@RULES.rule()
def gather(x: Any, indices: Any, validate: Any, axis: int | None, batch_dims: int) -> Tensor:
    if not batch_dims:
        return ops.take(x, indices, axis or 0)
    x, indices = ops.asarray(x), ops.asarray(indices)
    batch_dims += indices.ndim if batch_dims < 0 else 0
    if axis is not None and axis % x.ndim != batch_dims:
        raise Refusal("an axis other than batch_dims")
    rows = np.indices(indices.shape, sparse=True)[:batch_dims]
    picked: Tensor = x[(*rows, indices)]
    return picked


@RULES.rule()
def gather_nd(x: Any, indices: Any) -> Tensor:
    return ops.asarray(x)[tuple(ops.moveaxis(indices, -1, 0))]


@RULES.rule()
def pad(x: Tensor, widths: Any, mode: str, fill: Any) -> Any:
    return numpy.pad(x, widths, mode.lower(), fill)


@RULES.rule()
def one_hot(indices: Any, depth: int, on: Any, off: Any, axis: int | None, dtype: Any) -> Tensor:
    hits = keras_nn.one_hot(indices, int(depth), _last_axis(axis), "bool")
    result = ops.where(hits, 1.0 if on is None else on, 0 if off is None else off)
    return ops.asarray(result, graph_dtype(dtype))


@RULES.rule()
def sequence_mask(lengths: Tensor, longest: Any, dtype: Any) -> Tensor:
    if longest is None or isinstance(longest, Tensor):
        raise Refusal("without a fixed maxlen, the result's shape depends on the values")
    return (lengths[..., None] > np.arange(longest)).astype(graph_dtype(dtype))


@RULES.rule()
def norm(x: Tensor, order: Any, axis: Any, keepdims: bool | None) -> Tensor:
    if order == "euclidean" or (order == 2 and axis is None):
        return ops.sqrt(ops.sum(x * x, axis, keepdims=bool(keepdims)))
    if axis is None:
        return ops.norm(x.ravel(), order).reshape((1,) * x.ndim if keepdims else ())
    return ops.norm(x, order, axis, bool(keepdims))


@RULES.rule("linalg.normalize")
def normalize(x: Tensor, order: Any, axis: Any) -> tuple[Tensor, Tensor]:
    length = norm(x, order, axis, True)
    return x / length, length


@RULES.rule()
def clip_by_norm(x: Any, limit: Any, axes: Any) -> Tensor:
    squares = ops.sum(ops.square(x), axes, keepdims=True)
    return ops.multiply(x, limit) * ops.rsqrt(ops.maximum(squares, ops.square(limit)))


@RULES.rule()
def boolean_mask(x: Any, mask: Any, axis: int | None) -> Tensor:
    if isinstance(mask, Tensor):
        raise Refusal("the result's shape depends on the mask's values (multiply by the mask)")
    picked: Tensor = x[(slice(None),) * (axis or 0) + np.nonzero(mask)]
    return picked


@RULES.rule("math.l2_normalize")
def l2_normalize(x: Tensor, axis: Any, epsilon: float) -> Tensor:
    return x * ops.rsqrt(ops.maximum(ops.sum(x * x, axis, keepdims=True), epsilon))


@RULES.rule("math.cumsum")
def cumsum(x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    x = ops.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        x = ops.concatenate([ops.zeros_like(x[:1]), x[:-1]])
    return ops.moveaxis(ops.cumsum(x, 0)[:: -1 if reverse else 1], 0, axis)


@RULES.rule("math.bincount")
def bincount(
    x: Tensor, weights: Any, least: Any, most: Any, dtype: Any, axis: Any, is_binary: bool
) -> Tensor:
    if least is None or least != most or axis not in (-1, None):
        raise Refusal("it needs equal minlength and maxlength")
    hits = keras_nn.one_hot(x.ravel() if axis is None else x, int(most))
    if weights is not None:
        hits = hits * ops.reshape(weights, (*hits.shape[:-1], 1))
    counts = hits.max(-2) if is_binary else hits.sum(-2)
    return ops.asarray(counts, graph_dtype(dtype) if weights is None else None)


@RULES.rule("math.top_k")
def top_k(x: Tensor, k: int, is_sorted: bool) -> Any:
    return math.TopK(*ops.top_k(x, k))


@RULES.rule("linalg.band_part")
def band_part(x: Tensor, below: int, above: int) -> Tensor:
    x = x if below < 0 else ops.triu(x, -below)
    return x if above < 0 else ops.tril(x, above)


@RULES.rule("random.uniform")
def uniform(shape: Any, low: Any, high: Any, dtype: Any, seed: Any) -> Any:
    if dtype is not None and graph_dtype(dtype) == np.int32:
        return random.randint(shape, low, high)
    return random.uniform(shape, low, 1.0 if high is None else high)


@RULES.rule("image.resize")
def resize(x: Tensor, size: Any, method: str, keeps_ratio: bool, antialias: bool) -> Any:
    if keeps_ratio:
        raise Refusal("preserve_aspect_ratio=True")
    return image.resize(x, size, method, antialias, data_format="channels_last")


def _spatial(x: Any, sizes: Any, data_format: str | None) -> Any:
    """TensorFlow takes one size, one for each spatial axis, or one for each axis."""
    sizes = np.ravel(1 if sizes is None else sizes).tolist()
    if len(sizes) == np.ndim(x):
        return sizes[2:] if _is_first(data_format) else sizes[1:-1]
    return sizes[0] if len(sizes) == 1 else sizes


def _layout(padding: Any, data_format: str | None) -> tuple[str, str]:
    if not isinstance(padding, str):
        raise Refusal("explicit padding")
    return padding.lower(), "channels_first" if _is_first(data_format) else "channels_last"


def _convolution(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Any, kernel: Any, strides: Any, padding: Any, order: Any, dilations: Any) -> Tensor:
        strides, dilations = _spatial(x, strides, order), _spatial(x, dilations, order)
        return function(x, kernel, strides, *_layout(padding, order), dilations)

    return rule


def _pooling(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Any, window: Any, strides: Any, padding: Any, order: Any) -> Tensor:
        window, strides = _spatial(x, window, order), _spatial(x, strides, order)
        return function(x, window, strides, *_layout(padding, order))

    return rule


_add({"nn.depthwise_conv2d": _convolution(windows.depthwise_conv)})
for _name in ("conv1d", "conv2d", "conv3d", "convolution"):
    _add({f"nn.{_name}": _convolution(windows.conv)})
for _rank in ("", "1d", "2d", "3d"):
    _add({f"nn.max_pool{_rank}": _pooling(windows.RULES["max_pool"].function)})
    _add({f"nn.avg_pool{_rank}": _pooling(windows.RULES["average_pool"].function)})
