"""Scaled dot-product attention. Inputs and weights have Keras's layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fedlane._src.nn import layers
from fedlane._src.ops import reductions
from fedlane._src.ops.activations import softmax
from fedlane._src.ops.arguments import Shape, broadcasts_to, listed
from fedlane._src.ops.creation import arange
from fedlane._src.ops.joining import repeat
from fedlane._src.ops.logic import where
from fedlane._src.ops.primitives import TensorLike, floating, tensor
from fedlane._src.ops.products import contract, matmul, tensordot
from fedlane._src.ops.shapes import expand_dims, swapaxes
from fedlane._src.specs import BOOL, FLOAT32
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError


@operation
def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    *,
    mask: TensorLike | None = None,
    bias: TensorLike | None = None,
    causal: bool = False,
    scale: TensorLike | None = None,
    dropout: float = 0.0,
    training: bool | None = None,
    return_weights: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head.

    The result has shape (..., queries, heads, value width). A query that may attend to no key gets
    zeros.

    Args:
        query: Of shape (..., queries, heads, width).
        key: Of shape (..., keys, heads, width). With fewer heads than `query`, each serves a group
            of neighbouring ones.
        value: Of shape (..., keys, heads, value width), with the heads of `key`.
        mask: True where a query may attend to a key. It broadcasts to (..., heads, queries, keys).
        bias: Is added to the scores, and broadcasts likewise. -inf masks a key.
        causal: Whether query `i` may attend only to keys up to `i`.
        scale: `1 / sqrt(width)` by default.
        dropout: The rate at which attention weights are dropped.
        training: Whether to drop any. It must be given with a rate.
        return_weights: Whether to return a pair, with the weights after dropout, of shape
            (..., heads, queries, keys), in second place.
    """
    query, key, value = _heads_first(floating(query), floating(key), floating(value))
    scale = floating(1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale)
    if scale.ndim:
        raise ModelError(f"scale must be a scalar, but has shape {scale.shape}")
    query = query * scale
    batch, width = range(query.ndim - 2), [query.ndim - 1]
    weights = _weights(contract(query, key, width, width, batch, batch), mask, bias, causal)
    weights = layers.dropout(weights, dropout, layers.is_training(training, dropout))
    result = swapaxes(matmul(weights, value), -3, -2)
    return (result, weights) if return_weights else result


@operation
def multi_head_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    kernels: Sequence[TensorLike],
    biases: Sequence[TensorLike | None] | None = None,
    *,
    mask: TensorLike | None = None,
    bias: TensorLike | None = None,
    causal: bool = False,
    scale: TensorLike | None = None,
    dropout: float = 0.0,
    training: bool | None = None,
    return_weights: bool = False,
) -> Any:
    """Projects sequences (..., length, features) to heads, attends, and projects the result back.

    `kernels` are those of the query, the key and the value, each of shape (features, heads, width),
    and that of the output, (heads, width, outputs). `biases` have shape (heads, width) and
    (outputs,), or are None. A `mask` or `bias` with as many axes as `query` is (..., queries,
    keys), and counts for all heads. The other arguments are those of `dot_product_attention`.
    """
    matrices = [floating(kernel) for kernel in kernels]
    offsets = [None] * 4 if biases is None else biases
    if len(matrices) != 4 or len(offsets) != 4 or any(kernel.ndim != 3 for kernel in matrices):
        raise ModelError(
            "needs four kernels of three axes, and four biases if any: for the query, the key, the "
            f"value and the output. The kernels have shapes {listed([w.shape for w in matrices])}."
        )
    query = floating(query)
    heads = [
        layers.add_bias(tensordot(x, kernel, 1), offset, kernel, axes=2)
        for x, kernel, offset in zip((query, key, value), matrices, offsets, strict=False)
    ]
    attended, weights = dot_product_attention(
        heads[0],
        heads[1],
        heads[2],
        mask=_for_all_heads(mask, query),
        bias=_for_all_heads(bias, query),
        causal=causal,
        scale=scale,
        dropout=dropout,
        training=training,
        return_weights=True,
    )
    result = layers.add_bias(tensordot(attended, matrices[3], 2), offsets[3], matrices[3])
    return (result, weights) if return_weights else result


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three in shape (..., heads, length, width), with equally many heads."""
    if not (
        query.ndim == key.ndim >= 3
        and query.shape[:-3] == key.shape[:-3]
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[-1] == key.shape[-1]
        and key.shape[-2] > 0
        and query.shape[-2] % key.shape[-2] == 0
    ):
        raise ModelError(
            "the query, key and value must have shapes (..., queries, heads, width), "
            "(..., keys, heads, width) and (..., keys, heads, value width), not "
            f"{listed([query.shape, key.shape, value.shape])}"
        )
    query, key, value = (swapaxes(x, -3, -2) for x in (query, key, value))
    if (sharing := query.shape[-3] // key.shape[-3]) != 1:
        key, value = repeat(key, sharing, -3), repeat(value, sharing, -3)
    return query, key, value


def _weights(
    scores: Tensor, mask: TensorLike | None, bias: TensorLike | None, causal: bool
) -> Tensor:
    conditions = []
    if causal:
        conditions.append(arange(scores.shape[-1]) <= arange(scores.shape[-2])[:, None])
    if mask is not None:
        mask = _fitted(tensor(mask), "mask", scores.shape)
        if mask.dtype == FLOAT32:
            raise ModelError(
                "the mask must be bools, true where a query may attend; pass floats that are to be "
                "added to the scores as bias"
            )
        conditions.append(tensor(mask, BOOL))
    if bias is not None:
        bias = _fitted(floating(bias), "bias", scores.shape)
        scores = scores + bias
        conditions.append(bias != -math.inf)
    if not conditions:
        return softmax(scores)
    allowed = conditions.pop()
    for condition in conditions:
        allowed = allowed & condition
    if mask is None and bias is None:
        return softmax(where(allowed, scores, -math.inf))
    # A row of nothing but -inf would have a softmax, and a gradient, of NaN.
    attends = reductions.any(allowed, -1, keepdims=True) if allowed.ndim else allowed
    return where(attends, softmax(where(allowed, scores, where(attends, -math.inf, 0.0))), 0.0)


def _fitted(x: Tensor, name: str, shape: Shape) -> Tensor:
    if not broadcasts_to(x.shape, shape):
        raise ModelError(
            f"a {name} of shape {x.shape} does not broadcast to (..., heads, queries, keys), which "
            f"is {shape}"
        )
    return x


def _for_all_heads(x: TensorLike | None, query: Tensor) -> Tensor | None:
    if x is None:
        return None
    x = tensor(x)
    return expand_dims(x, -3) if x.ndim == query.ndim >= 2 else x
