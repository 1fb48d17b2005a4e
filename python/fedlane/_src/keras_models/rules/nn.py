"""`keras.ops.nn`: activations, losses, normalisation and attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedlane import nn, ops
from fedlane._src.keras_models.routing import Table
from fedlane._src.keras_models.rules import windows
from fedlane._src.keras_models.session import Refusal
from fedlane._src.keras_models.values import backend, graph_dtype
from fedlane._src.ops.arguments import as_axes
from fedlane._src.ops.primitives import floating
from fedlane._src.tracing.tensor import Tensor

RULES = Table(windows.RULES)

# What Keras puts in the place of a masked attention score.
_MASKED_SCORE = -0.7 * 3.38953e38

RULES.add(
    celu=lambda x, alpha=1.0: alpha * nn.elu(x / alpha),
    elu=lambda x, alpha=1.0: nn.elu(x, alpha),
    gelu=lambda x, approximate=True: nn.gelu(x, approximate),
    hard_shrink=lambda x, threshold=0.5: ops.where(abs(x) > threshold, x, 0.0),
    hard_sigmoid=lambda x: nn.hard_sigmoid(x),
    hard_silu=lambda x: nn.hard_swish(x),
    hard_tanh=lambda x: ops.clip(x, -1.0, 1.0),
    leaky_relu=lambda x, negative_slope=0.2: nn.leaky_relu(x, negative_slope),
    log_sigmoid=lambda x: nn.log_sigmoid(x),
    relu=lambda x: ops.relu(x),
    relu6=lambda x: nn.relu6(x),
    selu=lambda x: nn.selu(x),
    sigmoid=lambda x: ops.sigmoid(x),
    silu=lambda x: nn.silu(x),
    soft_shrink=lambda x, threshold=0.5: x - ops.clip(x, -threshold, threshold),
    softplus=lambda x: nn.softplus(x),
    softsign=lambda x: nn.softsign(x),
    sparse_plus=lambda x: ops.where(x >= 1, x, ops.square(ops.relu(x + 1)) / 4),
    sparse_sigmoid=lambda x: ops.clip((x + 1) / 2, 0.0, 1.0),
    squareplus=lambda x, b=4: (x + ops.sqrt(x * x + b)) / 2,
    tanh_shrink=lambda x: x - ops.tanh(x),
    threshold=lambda x, threshold, default_value: ops.where(x > threshold, x, default_value),
)


def _over_axes(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rule(x: Tensor, axis: Any = -1) -> Tensor:
        if isinstance(axis, int):
            return function(x, axis)
        axes = list(range(x.ndim) if axis is None else axis)
        last = list(range(-len(axes), 0))
        moved = ops.moveaxis(x, axes, last)
        merged = moved.reshape(*moved.shape[: -len(axes)], -1)
        return ops.moveaxis(function(merged, -1).reshape(moved.shape), last, axes)

    return rule


RULES.add(softmax=_over_axes(ops.softmax), log_softmax=_over_axes(ops.log_softmax))


@RULES.rule()
def glu(x: Tensor, axis: int = -1) -> Tensor:
    values, gates = ops.split(x, 2, axis)
    return values * ops.sigmoid(gates)


@RULES.rule()
def sparsemax(x: Tensor, axis: int = -1) -> Tensor:
    x = ops.moveaxis(x, axis, -1)
    ranked = -ops.sort(-x)
    in_support = ranked * np.arange(1, x.shape[-1] + 1) > ops.cumsum(ranked, -1) - 1
    total = ops.sum(ops.where(in_support, ranked, 0.0), -1, keepdims=True)
    level = (total - 1) / ops.sum(in_support, -1, keepdims=True)
    return ops.moveaxis(ops.relu(x - level), -1, axis)


@RULES.rule()
def one_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    if sparse:
        raise Refusal("sparse=True")
    # As in Keras, a number that is out of range gives zeros.
    hits = ops.asarray(x, np.int32)[..., None] == np.arange(num_classes)
    return ops.moveaxis(hits.astype(graph_dtype(dtype or "float32")), -1, axis)


@RULES.rule()
def multi_hot(
    x: Tensor, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    return ops.max(one_hot(x, num_classes, axis, dtype, sparse), int(x.ndim > 1))


@RULES.rule()
def moments(
    x: Tensor, axes: Any, keepdims: bool = False, synchronized: bool = False
) -> tuple[Tensor, Tensor]:
    mean = ops.mean(x, axes, keepdims=True)
    variance = ops.mean(ops.square(x - mean), axes, keepdims=keepdims)
    return mean.reshape(variance.shape), variance


@RULES.rule()
def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    axis: int,
    offset: Any = None,
    scale: Any = None,
    epsilon: float = 1e-3,
) -> Tensor:
    shape = (-1,) + (1,) * (np.ndim(x) - 1 - axis % np.ndim(x))
    factor = ops.rsqrt(variance + epsilon)
    if scale is not None:
        factor = factor * scale
    y = ops.subtract(x, ops.reshape(mean, shape)) * factor.reshape(shape)
    return y if offset is None else y + ops.reshape(offset, shape)


@RULES.rule()
def layer_normalization(
    x: Tensor, gamma: Any = None, beta: Any = None, axis: Any = -1, epsilon: float | None = None
) -> Tensor:
    epsilon = backend().keras.config.epsilon() if epsilon is None else epsilon
    gamma, beta = (_over(weight, x, axis) for weight in (gamma, beta))
    return nn.layer_norm(x, gamma, beta, axis=axis, epsilon=epsilon)


@RULES.rule()
def rms_normalization(
    x: Tensor, scale: Any = None, axis: Any = -1, epsilon: float | None = None
) -> Tensor:
    epsilon = backend().keras.config.epsilon() if epsilon is None else epsilon
    return nn.rms_norm(x, _over(scale, x, axis), axis=axis, epsilon=epsilon)


def _over(weight: Any, x: Tensor, axis: Any) -> Tensor | None:
    """`weight` with only the normalised axes. Keras may have shaped it to broadcast."""
    sizes = [x.shape[i] for i in sorted(as_axes(axis, x.shape))]
    return None if weight is None else ops.reshape(weight, sizes)


@RULES.rule()
def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: Any = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    query, key, value = (floating(x).swapaxes(1, 2) for x in (query, key, value))
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = ops.repeat(key, copies, 1), ops.repeat(value, copies, 1)
    scores = query @ key.mT * (1 / math.sqrt(key.shape[-1]) if scale is None else scale)
    if attn_logits_soft_cap is not None:
        raise Refusal("attn_logits_soft_cap")
    if bias is not None:
        scores = scores + bias
    if is_causal:
        past = np.tri(*scores.shape[-2:], dtype=np.bool_)
        mask = past if mask is None else ops.logical_and(mask, past)
    if mask is not None:
        scores = ops.where(mask, scores, _MASKED_SCORE)
    return ops.swapaxes(ops.softmax(scores) @ value, 1, 2)
